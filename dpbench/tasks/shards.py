"""Lists the files of a data set that is given as a directory of Parquet shards or as a glob pattern."""

import glob
import os
from pathlib import Path

from dpbench.errors import UsageError
from dpbench.tasks.image_directories import walk_files
from dpbench.tasks.splits import find_split
from dpbench.tasks.text_files import get_format_suffix

# Other files beside the shards, such as README.md and dataset_info.json, are metadata.
OTHER_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx")


def list_shards(path: Path) -> list[Path]:
    """Returns the files in sorted order, or nothing if `path` is neither such a directory nor a matching pattern."""
    if not path.exists():
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)
        return sorted(file for file in map(Path, matches) if file.is_file())
    if not path.is_dir():
        return []
    # Spark keeps markers and incomplete output under names with a leading underscore.
    files = [file for file in walk_files(path) if not any(part[0] == "_" for part in file.relative_to(path).parts)]
    shards = [file for file in files if file.suffix.lower() == ".parquet"]
    if shards and (other := next((file for file in files if get_format_suffix(file) in OTHER_DATA_SUFFIXES), None)):
        raise UsageError(f"'{path}' has both Parquet files and '{other.name}'; give a glob pattern for those to read")
    return shards


def group_by_split(shards: list[Path], source: str) -> dict[str, list[Path]]:
    """Returns the shards of each split, or nothing if their paths do not distinguish splits."""
    root = os.path.commonpath([shard.absolute().parent for shard in shards])
    groups: dict[str, list[Path]] = {}
    for shard in shards:
        splits = filter(None, map(find_split, shard.absolute().relative_to(root).parts))
        groups.setdefault(next(splits, ""), []).append(shard)
    if len(groups) == 1:
        return {}
    if "" in groups:
        raise UsageError(
            f"'{source}' has files that are named as splits, but '{groups[''][0]}' is in none; "
            "give a glob pattern for each split, as task.path and task.eval_path"
        )
    return groups

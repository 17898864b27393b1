"""Streams a user's rows from a file, a set of shards, an image directory or the hub."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dpbench.errors import UsageError, first_line
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import SourceRow
from dpbench.tasks.columns import find_schema_columns, normalize_name
from dpbench.tasks.image_directories import find_split_directories, list_subdirectories, read_image_directory
from dpbench.tasks.json_files import read_json
from dpbench.tasks.shards import group_by_split, list_shards
from dpbench.tasks.sheets import read_delimited, read_plain_text
from dpbench.tasks.splits import choose_split
from dpbench.tasks.text_files import DECOMPRESSORS, get_format_suffix
from dpbench.tasks.workbooks import read_workbook

type Reader = Callable[[Path, TaskSettings], Iterator[SourceRow]]

PARQUET_BATCH_ROWS = 256


def read_source(source: str, split: str, settings: TaskSettings) -> Iterator[SourceRow]:
    """Yields the rows of `source`. `split` matters only if `source` has several splits."""
    path = Path(source).expanduser()
    with _reporting_os_errors(source):
        if path.is_file():
            yield from _read_file(path, settings)
        elif shards := list_shards(path):
            if groups := group_by_split(shards, source):
                shards = groups[choose_split(split, groups, source)]
            yield from _read_shards(shards, settings)
        elif path.is_dir() and settings.kind == "images":
            yield from read_image_directory(path, split, settings)
        elif path.exists():
            raise UsageError(f"'{source}' has no Parquet files; give a file, or a glob pattern such as 'data/*.csv'")
        elif not _get_reader(path) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.exists():
            yield from _read_hub(source, split, settings)
        else:
            raise UsageError(
                f"there is no '{source}'; give a file, a directory, a glob pattern, or a hub id as owner/name"
            )


def has_evaluation_split(source: str, settings: TaskSettings) -> bool:
    """Whether `source` is local and has a labelled evaluation split beside its training split."""
    path = Path(source).expanduser()
    with _reporting_os_errors(source):
        if shards := list_shards(path):
            return bool(group_by_split(shards, source))
        if path.is_dir() and settings.kind == "images":
            splits = find_split_directories(path, settings)
            return any(list_subdirectories(directory) for split, directory in splits.items() if split != "train")
    return False


@contextmanager
def _reporting_os_errors(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read '{error.filename or source}' ({error.strerror or first_line(error)})") from error


def _read_file(path: Path, settings: TaskSettings) -> Iterator[SourceRow]:
    if not (reader := _get_reader(path)):
        raise UsageError(
            f"'{path}' is not a {', '.join(TEXT_READERS | BINARY_READERS)} file; save it as one "
            f"(text files may be compressed as {', '.join(DECOMPRESSORS)})"
        )
    return reader(path, settings)


def _get_reader(path: Path) -> Reader | None:
    return BINARY_READERS.get(path.suffix.lower()) or TEXT_READERS.get(get_format_suffix(path))


def _read_shards(shards: list[Path], settings: TaskSettings) -> Iterator[SourceRow]:
    expected_names: list[str] = []
    for shard in shards:
        for index, row in enumerate(_read_file(shard, settings)):
            if index == 0:
                names = list(map(normalize_name, row.column_names))
                expected_names = expected_names or names
                if names != expected_names:
                    raise UsageError(f"'{shard}' has other columns than the files before it; give all the same columns")
            yield row


def _read_parquet(path: Path, settings: TaskSettings) -> Iterator[SourceRow]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = find_schema_columns(file.schema_arrow.names, settings, f"'{path}'")
            rows = (row for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=names) for row in batch.to_pylist())
            for row_number, row in enumerate(rows, start=1):
                yield SourceRow(f"row {row_number} of '{path}'", [row[name] for name in names], names)
    except pyarrow.ArrowException as error:
        raise UsageError(f"'{path}' is not a whole Parquet file ({first_line(error)})") from error


def _read_hub(name: str, split: str, settings: TaskSettings) -> Iterator[SourceRow]:
    import datasets

    try:
        rows = datasets.load_dataset(**settings.hub | {"path": name}, split=split)
    except Exception as error:  # the hub's client raises many unrelated types
        raise UsageError(
            f"'{name}' is no file, and the hub gave no split '{split}' of it ({first_line(error)[:160]}); "
            "check task.path, task.eval_split and task.hub.name"
        ) from error
    names = find_schema_columns(rows.column_names, settings, name)
    label, rows = rows.features[names[-1]], rows.select_columns(names)
    if settings.kind == "images":
        rows = rows.cast_column(names[0], datasets.Image(decode=False))
    for row_number, row in enumerate(rows, start=1):
        values = [row[each] for each in names]
        if isinstance(label, datasets.ClassLabel):  # −1 stands for a label that is withheld
            values[-1] = label.int2str(values[-1]) if values[-1] not in (None, -1) else None
        yield SourceRow(f"row {row_number} of {name}'s split '{split}'", values, names)


TEXT_READERS: dict[str, Reader] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_plain_text,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
}
BINARY_READERS: dict[str, Reader] = {".parquet": _read_parquet, ".xlsx": read_workbook}

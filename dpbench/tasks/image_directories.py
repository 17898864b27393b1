"""Reads images from `root/class/...` or `root/split/class/...`."""

from collections.abc import Iterator
from pathlib import Path

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import SourceRow
from dpbench.tasks.splits import SPLIT_ALIASES, choose_split, find_split

IGNORED_NAMES = ("thumbs.db", "desktop.ini", "__macosx")


def read_image_directory(root: Path, split: str, settings: TaskSettings) -> Iterator[SourceRow]:
    if splits := find_split_directories(root, settings):
        root = splits[choose_split(split, splits, str(root))]
    if not settings.labels:
        _check_top_level_is_classes(root)
    for class_number, directory in enumerate(_list_entries(root), start=1):
        if not directory.is_dir():
            raise UsageError(
                f"'{directory}' is in no class; give each class a subdirectory of '{root}', and keep nothing else there"
            )
        label_location = f"subdirectory {class_number} (in sorted order) of '{root}'"
        for path in walk_files(directory):
            yield SourceRow(f"'{path}'", [{"bytes": path.read_bytes()}, directory.name], [], label_location)


def find_split_directories(root: Path, settings: TaskSettings) -> dict[str, Path]:
    """Returns the directory of each split, or nothing if the subdirectories of `root` are classes.

    Classes may be named 'train' or 'test_tube', so a name alone does not make a split.
    """
    directories = list_subdirectories(root)
    undeclared = [directory for directory in directories if directory.name not in settings.labels]
    named = {directory: split for directory in undeclared if (split := find_split(directory.name))}
    exact = {SPLIT_ALIASES.get(directory.name.lower()) for directory in undeclared} - {None}
    split_count, has_classes = len(set(named.values())), any(map(list_subdirectories, named))
    if not (split_count == len(directories) or len(exact) > 1 or (has_classes and split_count > 1)):
        return {}
    splits: dict[str, Path] = {}
    for directory, split in named.items():
        if splits.setdefault(split, directory) != directory:
            raise UsageError(
                f"'{splits[split]}' and '{directory}' are both {split} splits; "
                "give the directories to use as task.path and task.eval_path"
            )
    return splits


def _check_top_level_is_classes(root: Path) -> None:
    """Refuses splits that are not recognized by name: '2024/cat' beside '2025/cat', or 'train/cat' beside 'extra'."""
    children = {each.name: {child.name for child in list_subdirectories(each)} for each in list_subdirectories(root)}
    has_same_children = len(children) > 1 and len(set.intersection(*children.values())) > 1
    if has_same_children or any(names and name.lower() in SPLIT_ALIASES for name, names in children.items()):
        raise UsageError(
            f"the subdirectories of '{root}' look like splits that contain the classes; give one split as task.path, "
            "or if they are classes and every image in them is for training, declare them in task.labels"
        )


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in _list_entries(directory) if path.is_dir()]


def walk_files(directory: Path) -> Iterator[Path]:
    for path in _list_entries(directory):
        yield from walk_files(path) if path.is_dir() else [path]


def _list_entries(directory: Path) -> list[Path]:
    entries = sorted(directory.iterdir())
    return [path for path in entries if not path.name.startswith(".") and path.name.lower() not in IGNORED_NAMES]

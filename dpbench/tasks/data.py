"""Finds a task's rows: in `data_dir`, in an installed package, or on the Hugging Face hub."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from dpbench.errors import UsageError, first_line
from dpbench.settings import TaskSettings
from dpbench.tasks.shelf import Rows


def read_rows(settings: TaskSettings, data_dir: str | None, evaluation: bool) -> Any:
    """A `datasets` table with the task's columns, checked so that training cannot stop on a row."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    split = settings.eval_split if evaluation else "train"
    rows = _digits(evaluation) if settings.name == "digits" else _stored(settings, data_dir, split)
    rows = _checked(rows, settings, f"the {split} split of {settings.name}")
    return first_rows(rows, settings, evaluation)


def first_rows(rows: Any, settings: TaskSettings, evaluation: bool) -> Any:
    most = settings.eval_examples if evaluation else settings.train_examples
    return rows if most is None else rows.select(range(min(most, len(rows))))


def fingerprint(rows: Any) -> str:
    if isinstance(rows, Rows):
        return rows.shelf.fingerprint
    digest = hashlib.sha256()
    for chunk in rows.with_format("arrow").iter(4096):
        digest.update(repr(chunk.to_pydict()).encode())
    return digest.hexdigest()[:16]


def _stored(settings: TaskSettings, data_dir: str | None, split: str) -> Any:
    import datasets

    folder = Path(data_dir or "DATA").expanduser() / settings.folder
    if data_dir and not folder.parent.is_dir():
        raise UsageError(
            f"data_dir '{data_dir}' is not a folder; correct it (or DPBENCH_DATA), or unset it to use the hub"
        )
    if data_dir and folder.is_dir():
        files = sorted([*folder.glob(f"{split}.parquet"), *folder.glob(f"{split}-*.parquet")])
        if not files:
            raise UsageError(f"{folder / split}.parquet is missing; fetch it from the hub's {settings.hub['path']}")
        return datasets.Dataset(_read_parquet(files))
    try:
        return datasets.load_dataset(**settings.hub, split=split)
    except Exception as error:  # the hub's client raises many unrelated types
        raise UsageError(
            f"no data for task={settings.name}: fetch {settings.hub['path']} from the Hugging Face hub as "
            f"{folder / split}.parquet and set data_dir, or try task=digits (the hub said: {first_line(error)[:120]})"
        ) from error


def _read_parquet(files: list[Path]) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.concat_tables(map(pyarrow.parquet.read_table, files))
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {', '.join(map(str, files))} ({first_line(error)}); fetch it again") from error


def _digits(evaluation: bool) -> Any:
    """The 1,797 handwritten digits of Alpaydin and Kaynak (UCI, 1998) in scikit-learn. Every fifth is held out."""
    import datasets
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    chosen = (np.arange(len(digits.target)) % 5 == 0) == evaluation
    images = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images[chosen]]
    return datasets.Dataset.from_dict({"img": images, "label": digits.target[chosen]})


def _checked(rows: Any, settings: TaskSettings, where: str) -> Any:
    import datasets

    labelled = settings.kind != "generation" and not settings.attributes
    wanted = settings.columns + settings.attributes + [settings.label] * labelled
    if absent := [name for name in wanted if name not in rows.column_names]:
        raise UsageError(
            f"{where} has no column '{absent[0]}', only {rows.column_names}; rename it, or set task.columns"
        )
    if not len(rows):
        raise UsageError(f"{where} has no rows; fetch it again")
    rows = rows.select_columns(wanted)
    table = rows.with_format("arrow")[:]
    for name in wanted:
        if table[name].null_count:
            raise UsageError(f"row {table[name].to_pylist().index(None)} of {where} has no '{name}'; fill or remove it")
    if labelled:
        for row, label in enumerate(table[settings.label].to_pylist()):
            if not isinstance(label, int) or not 0 <= label < settings.classes:
                raise UsageError(f"row {row} of {where} has label {label!r}; use 0 to {settings.classes - 1}")
    for name in settings.attributes:
        if not set(table[name].unique().to_pylist()) <= {-1, 0, 1}:
            raise UsageError(f"'{name}' in {where} is no attribute; use true or 1, and false, 0 or -1")
    kind = datasets.Image() if settings.kind == "images" else datasets.Value("string")
    for name in settings.columns:
        rows = rows if rows.features[name] == kind else rows.cast_column(name, kind)
    return rows

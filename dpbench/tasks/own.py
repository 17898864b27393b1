"""A user's own data: validated row by row before training, and never held in memory."""

import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks import holdout
from dpbench.tasks.cells import SourceRow, join_prompt, open_image, parse_image, parse_text
from dpbench.tasks.labels import DeclaredLabels, InferredLabels, LabelSet
from dpbench.tasks.origins import has_evaluation_split, read_source
from dpbench.tasks.shelf import Rows, Shelf

MAX_ROWS = 10**8
LABEL = "label"


class OwnData(NamedTuple):
    train: Rows
    held: Rows | None
    inputs: list[str]  # the names of the columns in `train` and `held`, beside LABEL
    labels: list[str]
    input_columns: list[str]  # as named in the user's file; empty for an image directory
    label_column: str | None  # None for generation and for an image directory


class _Table(NamedTuple):
    row_store: Shelf
    row_hashes: np.ndarray  # uint64, of each row's inputs
    column_names: list[str]


def read_own(
    settings: TaskSettings, image_size: int | None, positional_holdout: bool = False, legacy_cells: bool = False
) -> OwnData:
    """Reads and validates `settings.path`, and the evaluation data if there is any.

    The two flags reproduce the data of version 0.1.0, and are only for resuming its checkpoints.

    Args:
        settings: The task, with `path` set.
        image_size: The side to which images are resized, or None for text.
        positional_holdout: Selects the rows of `settings.holdout` by index instead of by content.
        legacy_cells: Strips the whitespace around prompts and completions, and ignores transparency.
    """
    assert settings.path
    parser = _RowParser(settings, image_size, legacy_cells)
    table = parser.read_table(settings.path, "train")
    labels = parser.label_set.finalize(settings.path) if parser.label_set else []

    class_indices = {label: index for index, label in enumerate(labels)}
    inputs = [f"input {index}" for index in range(len(table.row_store[0]) - bool(labels))]
    columns: dict[str, Callable[[tuple[Any, ...]], Any]] = {name: itemgetter(i) for i, name in enumerate(inputs)}
    if image_size:
        columns[inputs[0]] = lambda row: open_image(row[0], image_size, composite=not legacy_cells)
    columns[LABEL] = lambda row: class_indices[row[-1]]

    train, held = Rows(table.row_store, np.arange(len(table.row_store)), columns), None
    if settings.holdout:
        mask = _select_holdout(table.row_hashes, settings.holdout, positional_holdout)
        train, held = train.select(np.flatnonzero(~mask)), train.select(np.flatnonzero(mask))
    elif row_store := _read_evaluation(parser, table, settings):
        held = Rows(row_store, np.arange(len(row_store)), columns)

    names = table.column_names
    input_columns, label_column = (names[:-1], names[-1]) if labels and names else (names, None)
    return OwnData(train, held, inputs, labels, input_columns, label_column)


def _select_holdout(row_hashes: np.ndarray, fraction: float, positional: bool) -> np.ndarray:
    if positional:
        mask = holdout.select_by_position(len(row_hashes), fraction)
    else:
        mask = holdout.select_by_content(row_hashes, fraction)
    if mask.all() or not mask.any():
        raise UsageError(
            f"task.holdout={fraction:g} leaves no {'training' if mask.all() else 'evaluation'} rows, out of "
            f"{len(mask)} ({len(np.unique(row_hashes))} distinct); change it, or use task.eval_path"
        )
    return mask


def _read_evaluation(parser: "_RowParser", train: _Table, settings: TaskSettings) -> Shelf | None:
    """Reads `settings.eval_path`, or else the evaluation split of a directory that has one."""
    assert settings.path
    if not settings.eval_path and not has_evaluation_split(settings.path, settings):
        return None
    source = settings.eval_path or settings.path
    try:
        table = parser.read_table(source, settings.eval_split)
        if len(table.row_store[0]) != len(train.row_store[0]):
            raise UsageError(f"'{source}' has other columns than '{settings.path}'; give both the same columns")
        holdout.check_overlap(train.row_hashes, table.row_hashes, source)
    except UsageError as error:
        if settings.eval_path:
            raise
        raise UsageError(f"{error}; to ignore the evaluation split, set task.path to the training split") from error
    if not settings.eval_path:
        print(f"dpbench: evaluating on the held-out split of '{source}', which is not protected", file=sys.stderr)
    return table.row_store


class _RowParser:
    """Converts the rows of the training and evaluation data to stored tuples, against one label set."""

    def __init__(self, settings: TaskSettings, image_size: int | None, legacy_cells: bool) -> None:
        self._settings, self._image_size, self._legacy_cells = settings, image_size, legacy_cells
        self.label_set: LabelSet | None = None
        if settings.kind != "generation":
            self.label_set = DeclaredLabels(settings.labels) if settings.labels else InferredLabels()

    def read_table(self, source: str, split: str) -> _Table:
        row_hashes = array("Q")
        column_names: list[str] = []

        def parse_rows(rows: Iterable[SourceRow]) -> Iterator[tuple[Any, ...]]:
            for row in rows:
                if len(row_hashes) == MAX_ROWS:
                    raise UsageError(f"'{source}' has more than {MAX_ROWS:,} rows; give a part of it")
                if not row_hashes:
                    column_names.extend(row.column_names)
                inputs, row_hash = self._parse_inputs(row)
                row_hashes.append(row_hash)
                yield *inputs, *self._parse_label(row)

        row_store = Shelf(parse_rows(read_source(source, split, self._settings)))
        if not row_hashes:
            raise UsageError(f"'{source}' has no rows")
        return _Table(row_store, np.frombuffer(row_hashes, dtype=np.uint64), column_names)

    def _parse_inputs(self, row: SourceRow) -> tuple[list[Any], int]:
        """Returns the inputs and their content hash."""
        if self._image_size:
            stored, image = parse_image(row.cells[0], self._image_size, row.location, not self._legacy_cells)
            return [stored], holdout.hash_image(image)
        if self.label_set:
            texts = [parse_text(cell, "text", row.location) for cell in row.cells[:-1]]
        elif len(row.cells) == 1:
            texts = [parse_text(row.cells[0], "text", row.location)]
        else:
            texts = [join_prompt(row.cells[:-1], row.location), parse_text(row.cells[-1], "completion", row.location)]
        if self.label_set or self._legacy_cells:
            texts = [text.strip() for text in texts]
        return texts, holdout.hash_texts(texts)

    def _parse_label(self, row: SourceRow) -> list[str]:
        if not self.label_set:
            return []
        # Typed labels vary in case by accident. Directory names do not.
        fold_case = bool(row.column_names)
        return [self.label_set.parse_label(row.cells[-1], row.label_location or row.location, fold_case)]

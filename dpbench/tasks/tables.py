"""Finds the header of a CSV file or worksheet, and validates the rows below it.

The first rows may be data, so no message quotes them, except for cells that are well-known column names.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import SourceRow
from dpbench.tasks.columns import KNOWN_NAMES, MissingColumnError, find_columns, normalize_name
from dpbench.tasks.labels import normalize_label

MAX_TITLE_ROWS = 20
MAX_SUSPECTS, MAX_SUSPECT_LENGTH = 2**16, 200
NO_HEADER_ADVICE = "if the file has no header row, set task.header=false and select columns by number, from 1"


class TableRow(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[Any]
    lines: Sequence[str] = ()  # of a text file


class Header(NamedTuple):
    row_number: int  # 0 under task.header=false
    names: list[str]


class LabelMonitor:
    """Raises an error if a value from outside the label column's data is also a label, which shows a misread row."""

    def __init__(self) -> None:
        self._labels: set[str] = set()
        self._suspects: dict[str, str] = {}

    def add_suspect(self, value: Any, message: str) -> None:
        suspect = normalize_label(str(value))
        if suspect in self._labels:
            raise UsageError(message)
        if 0 < len(suspect) <= MAX_SUSPECT_LENGTH and len(self._suspects) < MAX_SUSPECTS:
            self._suspects.setdefault(suspect, message)

    def add_label(self, value: Any) -> None:
        label = normalize_label(str(value))
        if label in self._suspects:
            raise UsageError(self._suspects[label])
        if label:
            self._labels.add(label)


def count_filled(cells: Iterable[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def find_header(first_rows: Sequence[TableRow], settings: TaskSettings) -> Header | None:
    """Returns the first row that names the task's columns, even if ambiguously."""
    if not settings.header:
        return Header(0, [str(index + 1) for index in range(len(first_rows[0].cells))]) if first_rows else None
    for index, row in enumerate(first_rows):
        names = [str(cell).strip() for cell in row.cells]
        try:
            match_count = len(find_columns(names, settings, ""))
        except MissingColumnError:
            continue
        except UsageError:  # reported when the rows are read
            match_count = _count_known(names, settings)
        # A single match could be a cell of the data, unless all rows above are narrower.
        if match_count > 1 or all(count_filled(above.cells) < count_filled(names) for above in first_rows[:index]):
            return Header(row.number, names)
    return None


def make_header_error(first_rows: Sequence[TableRow], settings: TaskSettings, location: str) -> UsageError:
    """Explains why `find_header` found nothing, from the row that most resembles a header."""
    if not first_rows:
        return UsageError(f"{location} has no rows")
    names = max(([str(cell) for cell in row.cells] for row in first_rows), key=lambda row: _count_known(row, settings))
    try:
        find_columns(names, settings, location)
    except MissingColumnError as error:
        return UsageError(f"{error}; {NO_HEADER_ADVICE}")
    except UsageError:
        pass
    return UsageError(
        f"{location} does not start with a header that fits task.columns; set task.columns; {NO_HEADER_ADVICE}"
    )


def _count_known(names: Iterable[str], settings: TaskSettings) -> int:
    expected = KNOWN_NAMES | {normalize_name(name) for name in (*settings.columns, settings.label) if name}
    return len(expected.intersection(map(normalize_name, names)))


def find_table_columns(header: Header, settings: TaskSettings, location: str) -> list[int]:
    try:
        return find_columns(header.names, settings, location)
    except MissingColumnError as error:  # only under task.header=false
        raise UsageError(f"{error}; under task.header=false the columns are named 1 to {len(header.names)}") from None


def read_body(
    rows: Iterable[TableRow], header: Header, settings: TaskSettings, location: str, monitor: LabelMonitor
) -> Iterator[SourceRow]:
    """Yields the selected cells of the rows below `header`. `rows` has every non-blank row of the table."""
    indices = find_table_columns(header, settings, location)
    column_names = [header.names[index] for index in indices]
    width = max(index + 1 for index, name in enumerate(header.names) if name)
    has_label, max_cell_count = settings.kind != "generation", 0
    if has_label and settings.header and not KNOWN_NAMES.intersection(map(normalize_name, header.names)):
        monitor.add_suspect(
            column_names[-1],
            f"row {header.row_number} of {location} looks like data, since task.label is also a value of its column; "
            f"if it is the header, rename that column; {NO_HEADER_ADVICE}",
        )
    title_locations = []
    for row in rows:
        row_location = f"row {row.number} of {location}"
        cells = [row.cells[index] if index < len(row.cells) else "" for index in indices]
        if row.number < header.row_number:
            title_locations.append(row_location)
            if has_label and count_filled(cells) == len(cells):
                problem = f"{row_location} has a label but is above the header"
                monitor.add_suspect(cells[-1], f"{problem}; move the header to the top, or {NO_HEADER_ADVICE}")
        elif row.number > header.row_number:
            # A separator in unquoted text shifts the cells after it.
            max_cell_count = max_cell_count or max(len(header.names), len(row.cells))
            if len(row.cells) > max_cell_count or count_filled(row.cells[width:]):
                raise UsageError(
                    f"{row_location} has more cells than the {'header' if settings.header else 'first row'}; "
                    "quote any text that contains the separator, and name every column"
                )
            if settings.header and [str(cell).strip() for cell in row.cells[:width]] == header.names[:width]:
                raise UsageError(f"{row_location} repeats the header; remove it")
            if has_label:
                monitor.add_label(cells[-1])
            yield SourceRow(row_location, cells, column_names)
    for row_location in title_locations:
        print(f"dpbench: {row_location} is above the header, and is not read as data", file=sys.stderr)

"""Reads CSV, TSV and plain text files. Rows are numbered as a spreadsheet shows them."""

import csv
import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import SourceRow
from dpbench.tasks.columns import KNOWN_NAMES, normalize_name
from dpbench.tasks.stray_quotes import QUOTE_ADVICE, StrayQuoteDetector
from dpbench.tasks.tables import (
    MAX_TITLE_ROWS,
    Header,
    LabelMonitor,
    TableRow,
    count_filled,
    find_header,
    find_table_columns,
    make_header_error,
    read_body,
)
from dpbench.tasks.text_files import get_format_suffix, read_lines

SEPARATORS = ",;\t|"
MAX_CELL_LENGTH = 2**24


def read_delimited(path: Path, settings: TaskSettings) -> Iterator[SourceRow]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    location, monitor = f"'{path}'", LabelMonitor()
    separator, header, first_rows = _find_separator(path, settings)
    has_padded_header, has_padded_rows = _find_padding(first_rows, header, separator)
    is_generation = settings.kind == "generation"
    label_index = None if is_generation else find_table_columns(header, settings, location)[-1]
    detector = StrayQuoteDetector(location, separator, has_padded_rows, len(header.names), label_index, monitor)
    # For generation, spaces after a separator are the indentation of a completion, unless every row has them.
    is_padded = settings.header and has_padded_header and has_padded_rows
    rows = _parse_rows(path, separator, settings, skip_spaces=is_padded or not is_generation)
    if not settings.multiline_cells:
        rows = detector.check_rows(rows)
    yield from read_body(rows, header, settings, location, monitor)


def read_plain_text(path: Path, settings: TaskSettings) -> Iterator[SourceRow]:
    """Yields each non-blank line as an example for generation, unless the file is a table that a spreadsheet saved."""
    if settings.kind != "generation" or settings.columns or _starts_with_header(path, settings):
        yield from read_delimited(path, settings)
        return
    for line_number, line in enumerate(read_lines(path, settings.encoding), start=1):
        if line.strip():
            yield SourceRow(f"line {line_number} of '{path}'", [line.removesuffix("\n")], ["text"])


def _starts_with_header(path: Path, settings: TaskSettings) -> bool:
    """A single column name counts only beside a tab, since prose may have such a word between commas."""
    first_line = next((line for line in read_lines(path, settings.encoding) if line.strip()), "")
    names = {normalize_name(name).strip('"') for name in re.split(f"[{SEPARATORS}]", first_line)}
    return settings.header and len(names & KNOWN_NAMES) >= (1 if "\t" in first_line.strip() else 2)


def _parse_rows(path: Path, separator: str, settings: TaskSettings, skip_spaces: bool) -> Iterator[TableRow]:
    """Yields the non-blank rows. Parsing is strict, since an unclosed quote would consume the rows after it."""
    record_lines: list[str] = []

    def record_each_line() -> Iterator[str]:
        for line in read_lines(path, settings.encoding):
            record_lines.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if settings.quotes else csv.QUOTE_NONE
    reader = csv.reader(
        record_each_line(), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=skip_spaces
    )
    for row_number in count(1):
        record_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f"row {row_number} of '{path}' is malformed ({error}); {QUOTE_ADVICE}") from error
        if count_filled(cells):
            yield TableRow(row_number, cells, tuple(record_lines))


def _find_separator(path: Path, settings: TaskSettings) -> tuple[str, Header, list[TableRow]]:
    """Returns the separator under which the header is earliest and widest, that header, and the first rows."""
    default = "," if get_format_suffix(path) == ".csv" else "\t"
    candidates, all_rows, errors = [], [], []
    for separator in sorted(SEPARATORS, key=lambda each: each != default):
        rows: list[TableRow] = []
        try:
            rows += islice(_parse_rows(path, separator, settings, skip_spaces=True), MAX_TITLE_ROWS + 1)
        except UsageError as error:  # the separator may be the wrong one
            errors.append(error)
        all_rows += rows
        if header := find_header(rows, settings):
            candidates.append((separator, header, rows))
    if not candidates:
        raise errors[0] if errors and not all_rows else make_header_error(all_rows, settings, f"'{path}'")
    if settings.header:
        return min(candidates, key=lambda each: (each[1].row_number, -len(each[1].names)))
    # Without a header, the first separator that splits every row is used.
    return max(candidates, key=lambda each: (min(len(row.cells) for row in each[2]) > 1, len(each[2])))


def _find_padding(first_rows: list[TableRow], header: Header, separator: str) -> tuple[bool, bool]:
    """Whether the header has a space after a separator, as in 'a, b', and whether every unquoted cell below does."""
    header_text, *row_texts = (
        re.sub('"[^"]*"', '""', "".join(row.lines)) for row in first_rows if row.number >= header.row_number
    )
    unpadded_cell = re.compile(rf'[{separator}][^\s"{separator}]')
    has_padding = any(f"{separator} " in text for text in (header_text, *row_texts))
    return f"{separator} " in header_text, has_padding and not any(map(unpadded_cell.search, row_texts))

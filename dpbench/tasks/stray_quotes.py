"""Detects two stray quotes that merge the rows between them into one valid, multi-line CSV record."""

from collections.abc import Iterable, Iterator

from dpbench.errors import UsageError
from dpbench.tasks.tables import LabelMonitor, TableRow

QUOTE_ADVICE = (
    "enclose a cell that contains a quote in quotes and double that quote, "
    "or if no cell of the file is enclosed in quotes, set task.quotes=false"
)
# Without labels, two-line records that resemble rows are accepted up to this fraction of all multi-line records.
MAX_ROW_LIKE_FRACTION = 0.1


class StrayQuoteDetector:
    """Tests whether the lines of a multi-line record are each a complete row when quotes are ignored."""

    def __init__(
        self, location: str, separator: str, is_padded: bool, width: int, label_index: int | None, monitor: LabelMonitor
    ) -> None:
        self._location, self._separator, self._is_padded = location, separator, is_padded
        self._width, self._label_index, self._monitor = width, label_index, monitor

    def check_rows(self, rows: Iterable[TableRow]) -> Iterator[TableRow]:
        """Yields `rows` unchanged."""
        multiline_count, row_like_count, first_message = 0, 0, ""
        for row in rows:
            lines = [line.rstrip("\n").split(self._separator) for line in row.lines if line.strip()]
            if len(lines) > 1 and self._width > 1:
                multiline_count += 1
                message = (
                    f"row {row.number} of {self._location} opens a quote that takes in further rows; {QUOTE_ADVICE}; "
                    "if a program wrote the file and its quotes are all correct, set task.multiline_cells=true"
                )
                self._check_labels(row, lines, message)
                # Commas are common in text, so where there are labels, those alone decide.
                if (self._label_index is None or self._separator == "\t") and self._resembles_rows(lines):
                    if len(lines) > 2:
                        raise UsageError(message)
                    row_like_count, first_message = row_like_count + 1, first_message or message
            yield row
        if row_like_count > MAX_ROW_LIKE_FRACTION * multiline_count:
            raise UsageError(first_message)

    def _check_labels(self, row: TableRow, lines: list[list[str]], message: str) -> None:
        """In merged rows, a line other than the one with the record's own label has a label too."""
        if self._label_index is None or any(len(fields) <= max(1, self._label_index) for fields in lines):
            return
        label_line_index = sum(cell.count("\n") for cell in row.cells[: self._label_index])
        for line_index, line in enumerate(row.lines):
            if line_index == label_line_index or not line.strip():
                continue
            fields = line.rstrip("\n").split(self._separator)
            # Separators in the text shift a label that follows the text.
            shift = max(0, len(fields) - self._width) if label_line_index else 0
            if not self._continues_text(field := fields[self._label_index + shift]):
                self._monitor.add_suspect(field.strip('"'), message)

    def _resembles_rows(self, lines: list[list[str]]) -> bool:
        """All lines are complete rows, or most of several are: a separator in a merged text spoils that line."""
        complete_count = sum(map(self._is_complete_row, lines))
        return complete_count == len(lines) or complete_count > max(2, len(lines) / 2)

    def _is_complete_row(self, fields: list[str]) -> bool:
        return len(fields) == self._width and sum(map(bool, fields)) > 1 and not any(map(self._continues_text, fields))

    def _continues_text(self, field: str) -> bool:
        """A space follows a comma in prose, but a separator only in a file that pads every separator."""
        return field.startswith(" ") and not self._is_padded

"""Reads Excel workbooks. The format cannot be streamed, so their size is limited."""

import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import SourceRow
from dpbench.tasks.columns import format_names
from dpbench.tasks.tables import (
    MAX_TITLE_ROWS,
    LabelMonitor,
    TableRow,
    count_filled,
    find_header,
    make_header_error,
    read_body,
)

MAX_UNCOMPRESSED_BYTES, MAX_CELLS = 2**28, 2**24
FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^>]*(?<!/)>""")


def read_workbook(path: Path, settings: TaskSettings) -> Iterator[SourceRow]:
    """Reads the one visible worksheet whose header fits the task."""
    import python_calamine as calamine

    try:
        _check_size(path)
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            first_rows = {
                sheet.name: list(islice(_read_rows(workbook, sheet.name), MAX_TITLE_ROWS + 1))
                for sheet in workbook.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet and sheet.visible == calamine.SheetVisibleEnum.Visible
            }
            headers = {name: header for name, rows in first_rows.items() if (header := find_header(rows, settings))}
            if not headers:
                raise make_header_error([row for rows in first_rows.values() for row in rows], settings, f"'{path}'")
            if len(headers) > 1:
                raise UsageError(
                    f"'{path}' has several worksheets that fit ({format_names(headers)}); "
                    "save the rows to read as a workbook with one worksheet"
                )
            ((name, header),) = headers.items()
            if sum(map(bool, first_rows.values())) > 1:
                print(f"dpbench: only the worksheet {name!r} of '{path}' is read", file=sys.stderr)
            yield from read_body(_read_rows(workbook, name), header, settings, f"'{path}'", LabelMonitor())
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError):  # their messages may quote a cell
        raise UsageError(f"'{path}' is not a whole, unencrypted Excel workbook; save it again") from None


def _check_size(path: Path) -> None:
    """A worksheet is loaded as a dense array, so a single distant cell could exhaust the memory."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        if sum(member.file_size for member in members) > MAX_UNCOMPRESSED_BYTES:
            raise UsageError(f"'{path}' has more than {MAX_UNCOMPRESSED_BYTES:,} bytes uncompressed; save it as CSV")
        for member in members:
            row_count, last_column = 0, (0, b"")
            for match in FILLED_CELL.finditer(archive.read(member)):
                row_count, last_column = max(row_count, int(match[2])), max(last_column, (len(match[1]), match[1]))
            column_count = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(last_column[1][::-1]))
            if row_count * column_count > MAX_CELLS:
                raise UsageError(f"a worksheet of '{path}' spans more than {MAX_CELLS:,} cells; save it as CSV")


def _read_rows(workbook: Any, name: str) -> Iterator[TableRow]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    for row_number, cells in enumerate(sheet.iter_rows(preserve_errors=True), start=1):
        if count_filled(cells):
            yield TableRow(row_number, list(map(_convert_cell, cells)))


def _convert_cell(cell: Any) -> Any:
    """Returns what a CSV export would have: 3 for 3.0, TRUE for True, and the code of a formula error."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return getattr(cell, "value", cell)

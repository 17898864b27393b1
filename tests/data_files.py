"""Writes small data files, and reads them as a run would."""

import csv
import io
import zipfile
from xml.sax.saxutils import escape

from dpbench.settings import TaskSettings
from dpbench.tasks.own import LABEL, read_own

# Each label has the 10 rows that an undeclared label needs.
ROWS = [("a fine film", "good"), ('dull, "very"; dull', "bad"), ("two\nlines é", "good"), ("007", "bad")] * 5
OFFICE = "http://schemas.openxmlformats.org"


def format_csv(rows=ROWS, header=("text", "label"), **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([header, *rows] if header else rows)
    return text.getvalue()


def read_data(path, content=None, kind="sentences", **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_own(TaskSettings(kind=kind, path=str(path), **options), 8 if kind == "images" else None)


def get_rows(data, rows=None):
    """Returns each row's inputs, followed by its label if the data has labels."""
    rows = data.train if rows is None else rows
    labels = [[data.labels[index] for index in rows[LABEL]]] if data.labels else []
    return list(zip(*(rows[name] for name in data.inputs), *labels))


def format_xlsx(*worksheets):
    """Returns a workbook. Each worksheet is a list of rows, or a dict from row number to row. None is no cell."""
    numbers = range(1, len(worksheets) + 1)
    sheets = "".join(f'<sheet name="Sheet{n}" sheetId="{n}" r:id="id{n}"/>' for n in numbers)
    relation = f'<Relationship Id="id{{}}" Type="{OFFICE}/officeDocument/2006/relationships/{{}}" Target="{{}}"/>'
    relations = f'<Relationships xmlns="{OFFICE}/package/2006/relationships">{{}}</Relationships>'
    members = {
        "_rels/.rels": relations.format(relation.format(1, "officeDocument", "xl/workbook.xml")),
        "xl/_rels/workbook.xml.rels": relations.format(
            "".join(relation.format(n, "worksheet", f"worksheets/sheet{n}.xml") for n in numbers)
        ),
        "xl/workbook.xml": f'<workbook xmlns:r="{OFFICE}/officeDocument/2006/relationships">'
        f"<sheets>{sheets}</sheets></workbook>",
    }
    for number, rows in zip(numbers, worksheets):
        numbered = rows.items() if isinstance(rows, dict) else enumerate(rows, start=1)
        body = "".join(f'<row r="{n}">{"".join(_format_cells(n, row))}</row>' for n, row in numbered)
        members[f"xl/worksheets/sheet{number}.xml"] = f"<worksheet><sheetData>{body}</sheetData></worksheet>"
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def _format_cells(row_number, row):
    for column, value in zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", row):
        reference = f'r="{column}{row_number}"'
        if value == "#N/A":
            yield f'<c {reference} t="e"><v>{value}</v></c>'
        elif isinstance(value, str):
            yield f'<c {reference} t="inlineStr"><is><t xml:space="preserve">{escape(value)}</t></is></c>'
        elif value is not None:
            yield f'<c {reference} t="{"b" if isinstance(value, bool) else "n"}"><v>{value + 0}</v></c>'

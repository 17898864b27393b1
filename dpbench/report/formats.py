"""A table as Markdown, HTML, CSV and LaTeX. In each, a user's text stays text."""

import csv
import html
import io
import math
import re
from typing import Any

from pandas import DataFrame

from dpbench.privacy.rounding import round_bound

LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--", "§": r"\S{}"}
LATEX |= {sign: f"${sign}$" for sign in "<>|"} | {"[": "{[}", "]": "{]}", "*": "{*}", "⁻": "$^-$"}
LATEX |= {sign: f"$^{digit}$" for digit, sign in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
SYMBOLS = {"ε": "varepsilon", "δ": "delta", "α": "alpha", "β": "beta", "×": "times", "÷": "div", "±": "pm"}
LATEX |= {sign: f"$\\{name}$" for sign, name in (SYMBOLS | {"≤": "le", "∞": "infty"}).items()}
LATEX_TRANSLATION = str.maketrans(LATEX)
# The titles of the columns that hold a bound, and whether it is an upper bound.
BOUND_COLUMNS = dict.fromkeys(("ε", "δ", "True ε", "privacy.epsilon", "privacy.delta"), True) | {"Audited ε": False}
TEXT_DIGITS, CSV_DIGITS = 3, 9


def _text(value: Any) -> str:
    if not isinstance(value, int | float):
        return " ".join(str(value).split())
    if not math.isfinite(value):
        return "∞" * math.isinf(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{TEXT_DIGITS}g}"


def _list_rows(table: DataFrame, digits: int) -> list[list[Any]]:
    """The header and the rows, with each bound rounded to `digits` significant digits on its safe side."""

    def round_cell(title: str, value: Any) -> Any:
        is_bound = title in BOUND_COLUMNS and isinstance(value, float)
        return round_bound(value, digits, upper=BOUND_COLUMNS[title]) if is_bound else value

    titles = list(table.columns)
    return [titles, *(list(map(round_cell, titles, row)) for row in table.itertuples(index=False))]


def _cells(table: DataFrame) -> list[list[str]]:
    return [list(map(_text, row)) for row in _list_rows(table, TEXT_DIGITS)]


def plain(text: str) -> str:
    """For Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def markdown(table: DataFrame) -> str:
    head, *rows = (map(plain, row) for row in _cells(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * table.shape[1], *rows))


def web(table: DataFrame) -> str:
    tags = ["th", *["td"] * len(table)]
    rows = ("".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in row) for tag, row in zip(tags, _cells(table)))
    return "<div class=wide><table>" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table></div>"


def latex(table: DataFrame) -> str:
    """It needs the booktabs package."""
    head, *rows = (" & ".join(text.translate(LATEX_TRANSLATION) for text in row) + r" \\" for row in _cells(table))
    sides = "".join("r" if kind.kind in "if" else "l" for kind in table.dtypes)
    return "\n".join(
        [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *rows, r"\bottomrule", "\\end{tabular}\n"]
    )


def comma_separated(table: DataFrame) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run one that starts like a formula
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value
        return "" if math.isnan(value) else f"{value:.{CSV_DIGITS}g}"

    rows = (map(cell, row) for row in _list_rows(table, CSV_DIGITS))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


TABLES = {"md": markdown, "csv": comma_separated, "tex": latex}

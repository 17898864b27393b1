"""An exhibit is one table, and the charts that are drawn from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pandas import DataFrame, Series


@dataclass(frozen=True)
class Chart:
    """Names columns of the table. Each hardware gets panels of its own."""

    kind: str  # "lines", "points", or "bars", which lie along x for each value of y
    x: str
    y: str
    series: str | None = None
    panels: Sequence[str] = ()
    log: str = ""  # the axes: "x", "y" or "xy"
    spread: Sequence[str] = ()  # of the measured value: a standard error, or the least and the most
    predicted: str | None = None


@dataclass(frozen=True)
class Exhibit:
    name: str
    title: str
    caption: str
    experiment: str
    table: Callable[[DataFrame], DataFrame]  # of the runs
    charts: Sequence[Chart] = ()


def titled(table: DataFrame, **titles: str) -> DataFrame:
    """These columns alone, after the hardware, and sorted from the left."""
    titles = ({"hardware": "Hardware"} if "hardware" in table else {}) | titles
    shown = table.reindex(columns=list(titles)).rename(columns=titles)
    return shown.sort_values(list(shown.columns)[:4], kind="stable", key=_comparable)


def _comparable(column: Series) -> Series:
    return column.astype(str) if column.dtype == object else column

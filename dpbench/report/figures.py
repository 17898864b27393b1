"""Draws a chart, in the one style of the report."""

import io
import math
import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from pandas import DataFrame
from PIL import Image

from dpbench.privacy.rounding import format_delta
from dpbench.report.exhibit import Chart

# Okabe and Ito's colours, which stay apart under each kind of colour blindness. Markers repeat the distinction.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#555555", "#F0E442")
MARKERS = "osD^vPX*"
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "errorbar.capsize": 2,
    "text.parse_math": False,  # a name may hold dollar signs
}
WIDTH_IN, DPI, BAR_IN = 8.4, 110, 0.15
MAX_PANELS, MAX_SERIES, MAX_BARS = 24, 32, 128


def is_drawable(table: DataFrame, chart: Chart) -> bool:
    """A larger figure is illegible, and the time of its layout grows faster than its size."""
    keys = _get_panel_columns(table, chart)
    panel_count = table.groupby(keys).ngroups if keys else 1
    series_count = table[chart.series].nunique() if chart.series else 1
    bar_count = len(table) if chart.kind == "bars" else 0
    return panel_count <= MAX_PANELS and series_count <= MAX_SERIES and bar_count <= MAX_BARS


def _get_panel_columns(table: DataFrame, chart: Chart) -> list[str]:
    return [*chart.panels, "Hardware"] if "Hardware" in table else list(chart.panels)


def draw(table: DataFrame, chart: Chart) -> dict[str, bytes]:
    """The file's content, for each suffix."""
    keys = _get_panel_columns(table, chart)
    panels = list(table.groupby(keys)) if keys else [((), table)]
    names = list(dict.fromkeys(table[chart.series])) if chart.series else [""]
    bars = chart.kind == "bars"
    columns = 1 if bars else min(len(panels), 3 if len(panels) > 4 else 2)
    rows = math.ceil(len(panels) / columns)
    heights = (
        [0.9 + BAR_IN * (len(panel) + 1.2 * panel[chart.y].nunique()) for _, panel in panels] if bars else [3] * rows
    )
    with mpl.rc_context(STYLE):
        figure = Figure((WIDTH_IN, sum(heights) + 0.4), DPI, layout="constrained")
        grid = figure.add_gridspec(rows, columns, height_ratios=heights)
        legend: dict[str, Any] = {}
        for place, (values, panel) in enumerate(panels):
            axes = figure.add_subplot(grid[place])
            legend |= (_bars if bars else _curves)(axes, panel, chart, names)
            parts = [_format_panel_value(key, value) for key, value in zip(keys, values)]
            title = "\n".join(textwrap.fill(part, (80 if bars else 110) // columns) for part in parts)
            axes.set(title=title, xlabel=chart.x, ylabel="" if bars else chart.y)
            axes.grid(axis="x" if bars else "both")
        if legend.pop("", None) is not None or legend:
            order = sorted(legend, key=lambda name: names.index(name) if name in names else len(names))
            across = max(1, min(len(legend), 110 // (max(map(len, legend), default=0) + 8)))
            figure.legend([legend[name] for name in order], order, loc="outside lower center", ncols=across)
        return _files(figure)


def _format_panel_value(key: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"δ = {format_delta(value)}" if key == "δ" else f"{key} = {value:g}"


def _files(figure: Figure) -> dict[str, bytes]:
    raw, png, pdf = io.BytesIO(), io.BytesIO(), io.BytesIO()
    ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.07).execute(figure)  # once, where saving would do it for each file
    figure.set_layout_engine(None)
    figure.savefig(raw, format="rgba")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    pixels = Image.frombytes("RGBA", figure.canvas.get_width_height(), raw.getvalue())
    pixels.convert("RGB").quantize(255, Image.Quantize.FASTOCTREE).save(png, format="png")  # a third of the size
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def _series(panel: DataFrame, chart: Chart, names: list[str]) -> list[tuple[str, DataFrame, str, str]]:
    parts = [(name, panel[panel[chart.series] == name] if chart.series else panel) for name in names]
    return [
        (name, rows, COLOURS[place % len(COLOURS)], MARKERS[(place + place // len(COLOURS)) % len(MARKERS)])
        for place, (name, rows) in enumerate(parts)
        if len(rows)
    ]


def _spread(rows: DataFrame, value: str, columns: Any) -> Any:
    if len(columns) == 2:
        return np.clip([rows[value] - rows[columns[0]], rows[columns[1]] - rows[value]], 0, None)
    return rows[columns[0]] if columns else None


def _bars(axes: Any, panel: DataFrame, chart: Chart, names: list[str]) -> dict[str, Any]:
    """A group for each value of y, as tall as it has bars."""
    group = panel.groupby(chart.y, sort=False).ngroup()
    order = panel[chart.series].map(names.index) if chart.series else group
    panel = panel.assign(group=group, order=order).sort_values(["group", "order"], kind="stable")
    panel = panel.assign(place=np.arange(len(panel)) + 1.2 * panel["group"])
    legend = {}
    for name, rows, colour, _ in _series(panel, chart, names):
        spread = {"xerr": _spread(rows, chart.x, chart.spread), "error_kw": {"elinewidth": 0.8, "capthick": 0.8}}
        legend[name] = axes.barh(rows["place"], rows[chart.x], 0.95, color=colour, **spread)
    if chart.predicted and (marks := panel[chart.predicted]).notna().any():
        if len(panel) > 1 and (marks == marks.iloc[0]).all():
            legend[chart.predicted] = axes.axvline(marks.iloc[0], color="k", linestyle=":")
        else:
            (legend[chart.predicted],) = axes.plot(marks, panel["place"], "kD", markerfacecolor="w")
    middles = panel.groupby(chart.y)["place"].mean()
    axes.set_yticks(middles, [textwrap.fill(str(name), 46) for name in middles.index])
    axes.set_ylim(panel["place"].max() + 1, -1)
    return legend


def _tick(value: float, _: Any) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:g}"


def _curves(axes: Any, panel: DataFrame, chart: Chart, names: list[str]) -> dict[str, Any]:
    legend, dotted = {}, {"color": "k", "linestyle": ":", "linewidth": 1.2, "zorder": 3}
    panel = panel[panel[chart.y] > 0] if "y" in chart.log else panel
    for name, rows, colour, marker in _series(panel.sort_values(chart.x), chart, names):
        style = {
            "color": colour,
            "marker": marker,
            "linestyle": "-" if chart.kind == "lines" else "",
            "elinewidth": 0.8,
        }
        legend[name] = axes.errorbar(rows[chart.x], rows[chart.y], _spread(rows, chart.y, chart.spread), **style)
        if chart.predicted:
            (legend[chart.predicted],) = axes.plot(rows[chart.x], rows[chart.predicted], **dotted)
    for letter in chart.log if len(panel) else "":
        axes.set(**{f"{letter}scale": "log"})
        axis, (low, high) = getattr(axes, f"{letter}axis"), getattr(axes, f"get_{letter}lim")()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 60 * low else (1,)))
        axis.set_major_formatter(FuncFormatter(_tick))
        axis.set_minor_formatter(NullFormatter())
    return legend

"""The report's text, written as Markdown and as one self-contained page at once."""

import base64
import html
import re

from pandas import DataFrame

from dpbench.report.formats import markdown, plain, web

MOST_ROWS = 16  # a longer table is linked, or folded
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 90em; margin: auto; padding: 1em }
img { display: block; max-width: 100%; margin: 1em 0 } h2 { border-bottom: 1px solid #ccc; margin-top: 2em }
.wide { overflow-x: auto } table { border-collapse: collapse; font-size: 14px; margin: .5em 0 }
th, td { border-bottom: 1px solid #ddd; padding: .3em .6em; text-align: left; vertical-align: top }
td:first-child { min-width: 4.5em } nav a { margin-right: 1em } summary { cursor: pointer; color: #0072b2 }
code { background: #f2f2f2; padding: 0 .2em }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._title, self._links = title, ""
        self._markdown: list[str] = [f"# {title}"]
        self._html: list[str] = []

    def heading(self, level: int, text: str) -> None:
        anchor = f"part-{len(self._html)}"
        self._markdown.append(f"{'#' * level} {plain(text)}")
        self._html.append(f"<h{level} id={anchor}>{html.escape(text)}</h{level}>")
        self._links += f"<a href=#{anchor}>{html.escape(text)}</a> " * (level == 2)

    def paragraph(self, text: str) -> None:
        """Of the report's own words, with code in backticks."""
        self._markdown.append(text)
        self._html.append("<p>" + re.sub("`([^`]*)`", r"<code>\1</code>", html.escape(text)) + "</p>")

    def table(self, table: DataFrame, stem: str | None = None, folded: bool = False) -> None:
        """`stem` is the path of its files, without a suffix."""
        folded = folded or (len(table) > MOST_ROWS and bool(stem))
        links = f"Table: [Markdown]({stem}.md), [CSV]({stem}.csv), [LaTeX]({stem}.tex)"
        self._markdown += [markdown(table).rstrip()] * (not folded) + [links] * bool(stem)
        self._html.append(f"<details><summary>Table</summary>{web(table)}</details>" if folded else web(table))

    def figure(self, path: str, png: bytes, description: str) -> None:
        self._markdown.append(f"![{plain(description)}]({path})")
        self._html.append(
            f'<img alt="{html.escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        )

    def as_markdown(self) -> str:
        return "\n\n".join(self._markdown) + "\n"

    def as_html(self) -> str:
        head = f'<meta charset=utf-8><meta name=viewport content="width=device-width"><title>{self._title}</title>'
        top = f"<!doctype html><html lang=en>{head}<style>{STYLE}</style><h1>{self._title}</h1><nav>{self._links}</nav>"
        return "\n".join([top, *self._html, "</html>\n"])

"""`dpbench report`: records in; the ledger, the tables, the figures and the page out."""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pandas import DataFrame

from dpbench.errors import UsageError
from dpbench.files import replacing
from dpbench.records import Record, digest, read_all
from dpbench.report.exhibit import Exhibit
from dpbench.report.exhibits import SECTIONS
from dpbench.report.figures import draw, is_drawable
from dpbench.report.formats import TABLES
from dpbench.report.ledger import ledger
from dpbench.report.page import Page
from dpbench.report.runs import hardware_of, tabulate
from dpbench.report.sweeps import sweeps
from dpbench.report.verdicts import VERDICTS
from dpbench.settings import Settings

COMMITTED, OWN = Path("results"), Path(Settings.results_dir)
READING = (
    "Each verdict is computed from the records by the test beside it. A claim is `reproduced` only at the paper's "
    "scale, which for training and timing means its models and sizes on a GPU. One that is `contradicted` at reduced "
    "scale may still hold at the paper's. Runs that are too small to decide are shown, and count as `not run`. "
    "A score's ± is a standard error, over the test rows and any repeated seeds. A range is over runs or steps."
)


def build(folder: Path | None) -> list[str]:
    """Without a folder, the project's own report, or if there is none, that of the user's runs. Says what it wrote."""
    folder = folder or (COMMITTED if _read(COMMITTED) else OWN)
    if not (records := _read(folder)):
        raise UsageError(
            f"'{folder}' holds no records; give the results_dir of a run, or start with `dpbench reproduce`"
        )
    own = folder.resolve() != COMMITTED.resolve()
    report = Report(folder, folder / "plots" if own else Path("plots"), records)
    counts = report.write_ledger()
    report.write_sections(SECTIONS | ({"Every sweep": list(sweeps(records))} if own else {}))
    report.write_failures()
    hint = [f"your own runs are left out; `dpbench report {OWN}` reports on them"] * (not own and OWN.is_dir())
    return [counts, *(f"report: {path}" for path in report.close()), *hint]


def _read(folder: Path) -> list[Record]:
    """With those one folder down, but for a user's own runs below the project's."""
    folders = [folder, *(each for each in sorted(folder.glob("*/")) if each.resolve() != OWN.resolve())]
    return [record for each in folders for record in read_all(each)]


class Report:
    def __init__(self, folder: Path, plots: Path, records: list[Record]) -> None:
        self._folder, self._plots, self._records = folder, plots, records
        self._runs, self._page = tabulate(records), Page("Three papers on private training, reproduced")

    def write_ledger(self) -> str:
        table = ledger(self._runs)
        verdicts = list(table.drop_duplicates("Claim")["Verdict"])
        counts = f"Of {len(verdicts)} claims: " + ", ".join(f"{verdicts.count(each)} {each}" for each in VERDICTS) + "."
        self._page.paragraph(f"{counts} `dpbench report` built this from {len(self._records)} records.")
        self._page.heading(2, "The ledger")
        self._page.paragraph(READING)
        self._page.table(table)
        self._store("ledger", table)
        return counts

    def write_sections(self, sections: dict[str, list[Exhibit]]) -> None:
        exhibits = [exhibit for section in sections.values() for exhibit in section]
        tables = {each.name: each.table(self._runs) for each in exhibits}
        with ProcessPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            drawn = {
                each.name: [pool.submit(draw, table, chart) for chart in each.charts]
                for each in exhibits
                if len(table := tables[each.name]) and all(is_drawable(table, chart) for chart in each.charts)
            }
        for title, section in sections.items():
            self._page.heading(2, title)
            for exhibit in section:
                self._write_exhibit(
                    exhibit, tables[exhibit.name], [job.result() for job in drawn.get(exhibit.name, ())]
                )

    def _write_exhibit(self, exhibit: Exhibit, table: DataFrame, figures: list[dict[str, bytes]]) -> None:
        self._page.heading(3, exhibit.title)
        if table.empty:
            self._page.paragraph(f"No data yet. It comes from `dpbench reproduce {exhibit.experiment}`.")
            return
        self._page.paragraph(exhibit.caption)
        if exhibit.charts and not figures:
            self._page.paragraph("There are too many runs for a figure; the table has them all.")
        for number, (chart, files) in enumerate(zip(exhibit.charts, figures), start=1):
            stem = self._plots / (exhibit.name + f"-{number}" * (len(figures) > 1))
            for suffix, content in files.items():
                _write(Path(f"{stem}.{suffix}"), content)
            self._page.figure(os.path.relpath(f"{stem}.png", self._folder), files["png"], f"{chart.y}; {chart.x}")
        table = table.dropna(axis=1, how="all")
        self._page.table(table, self._store(exhibit.name, table), folded=bool(figures))

    def write_failures(self) -> None:
        rows = []
        successful_configs = {digest(record["config"]) for record in self._records if record["status"] == "ok"}
        for record in self._records:
            if record["status"] != "ok" and digest(record["config"]) not in successful_configs:
                config, cause = record["config"], record.get("error") or record["status"]
                names = [config.get(key, {}).get("name") for key in ("model", "task")] + [config.get("mech")]
                run = " ".join(filter(None, [record["job"], *names, config["engine"]]))
                rows.append({"Run": run, "Hardware": hardware_of(record), "Cause": cause[:200]})
        if rows:
            self._page.heading(2, "Runs without a result")
            self._page.table(DataFrame(rows).drop_duplicates())

    def close(self) -> list[Path]:
        texts = {
            self._folder / "REPORT.md": self._page.as_markdown(),
            self._folder / "report.html": self._page.as_html(),
        }
        for path, text in texts.items():
            _write(path, text.encode())
        return list(texts)

    def _store(self, name: str, table: DataFrame) -> str:
        for suffix, form in TABLES.items():
            _write(self._folder / "tables" / f"{name}.{suffix}", form(table).encode())
        return f"tables/{name}"


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(
            f"cannot write '{path}' ({error.strerror}); make room, or copy the records elsewhere"
        ) from error

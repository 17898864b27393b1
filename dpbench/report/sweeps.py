"""Tables and figures of any sweep, along the settings that differ between its records."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import pandas as pd
from pandas import DataFrame

from dpbench.records import Record
from dpbench.report.exhibit import Chart, Exhibit
from dpbench.report.runs import hardware_of
from dpbench.report.tables import labels

MOST_SWEEPS, MOST_SERIES = 12, 8
SCORES = {"accuracy": "Accuracy", "perplexity": "Perplexity", "bleu": "BLEU"}
METRICS = {
    "speed": {
        "examples_per_s": "Examples/s",
        "peak_memory_bytes": "Peak memory (GiB)",
        "speed_ratio": "Speed ÷ non-private",
    },
    "train": SCORES,
    "factorize": {"error": "Error", "setup_s": "Set-up (s)"},
    "audit": {"audited_epsilon": "Audited ε"},
}
RANGE = {"examples_per_s_min": "Least examples/s", "examples_per_s_max": "Most examples/s"}


def sweeps(records: list[Record]) -> Iterator[Exhibit]:
    """One for each job and task, the latest first."""
    groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record["finished"], reverse=True):
        if record["status"] == "ok" and record["job"] in METRICS:
            groups[record["job"], record["config"].get("task", {}).get("name", "")].append(record)
    for number, ((job, task), group) in enumerate(list(groups.items())[:MOST_SWEEPS], start=1):
        table, settings = _table(group)
        title = f"job={job}" + f" task={task}" * bool(task)
        charts = list(_charts(table, settings, list(METRICS[job].values())))
        yield Exhibit(
            f"sweep-{number}", title, "Every run, by the settings that differ.", "", partial(_constant, table), charts
        )


def _constant(table: DataFrame, _: DataFrame) -> DataFrame:
    return table


def _table(records: list[Record]) -> tuple[DataFrame, list[str]]:
    settings = DataFrame(labels(records))
    for name in settings:
        if (numbers := pd.to_numeric(settings[name], errors="coerce")).notna().all():
            settings[name] = numbers
    titles = METRICS[records[0]["job"]] | RANGE
    metrics = DataFrame([record["metrics"] for record in records], columns=list(titles)).astype(float)
    if "peak_memory_bytes" in metrics:
        metrics["peak_memory_bytes"] /= 2**30
    for title, name in {"ε": "epsilon", "δ": "delta"}.items():
        metrics[title] = pd.Series([record["privacy"][name] for record in records], dtype=object).astype(float)
    table = pd.concat([settings, metrics.rename(columns=titles).dropna(axis=1, how="all")], axis=1)
    table.insert(0, "Hardware", list(map(hardware_of, records)))
    return table.sort_values(["Hardware", *settings]), list(settings)


def _charts(table: DataFrame, settings: list[str], metrics: list[str]) -> Iterator[Chart]:
    """Lines along the numeric setting with the most values, if there is one; otherwise bars."""
    numeric = [name for name in settings if pd.api.types.is_numeric_dtype(table[name]) and name != "seed"]
    x = max(numeric, key=lambda name: table[name].nunique(), default=None)

    def name_runs(keys: list[str]) -> None:
        table["Run"] = [" ".join(f"{key}={row[key]}" for key in keys) for row in table.to_dict("records")]

    name_runs([name for name in settings if name != x])
    if not (lines := x and table[x].nunique() > 1 and table["Run"].nunique() <= MOST_SERIES):
        name_runs(settings)
    for metric in metrics:
        spread = list(RANGE.values()) * (metric == "Examples/s")
        if metric in table and len(table) > 1:
            if lines and x:
                yield Chart(
                    "lines", x, metric, "Run", log="x" * bool(table[x].max() >= 4 * table[x].min() > 0), spread=spread
                )
            elif len(table) <= 4 * MOST_SERIES:
                yield Chart("bars", metric, "Run", spread=spread)

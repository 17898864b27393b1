"""dpbench against its peers, and its own combinations."""

from pandas import DataFrame

from dpbench.report.exhibit import Chart, Exhibit, titled
from dpbench.report.exhibits.bitfit import ERROR, RANGE, SCORE
from dpbench.report.leads import PEERS
from dpbench.report.runs import scores, where


def _peers(runs: DataFrame) -> DataFrame:
    steps = where(runs, job="speed", engine=[*PEERS, *(f"{peer}, sorted" for peer in PEERS)])
    lead = {"dpbench_lead": "dpbench's lead (×)", "dpbench_lead_min": "Least", "dpbench_lead_max": "Most"}
    return titled(steps, method="Method", work="Work", engine="Peer", **lead, sum_error="The peer's error")


def _fastest(runs: DataFrame) -> DataFrame:
    table = _peers(runs)
    table = table[~table["Peer"].str.endswith("sorted")].sort_values("dpbench's lead (×)")
    table = table.drop_duplicates(["Hardware", "Method", "Work"]).assign(**{"level with the peer": 1.0})
    return table.sort_values(["Hardware", "Work", "Method"])


def _crossed(runs: DataFrame) -> DataFrame:
    table = where(scores(runs), amplified=True).groupby(["hardware", "work", "budget"])
    table = table.filter(lambda each: min(each["method"].nunique(), each["noise"].nunique()) >= 3)
    return titled(table, work="Run", method="Method", noise="Noise", budget="ε", **SCORE)


EXHIBITS = [
    Exhibit(
        "lead",
        "Against the fastest peer",
        "In interleaved steps. Work that names a task has real batches. A peer counts even where its sum is wrong.",
        "peers",
        _fastest,
        [Chart("bars", "dpbench's lead (×)", "Work", "Method", spread=RANGE, predicted="level with the peer")],
    ),
    Exhibit(
        "peers",
        "Against each peer",
        "A sorted peer was given dpbench's micro-batches. Its error is that of its clipped sum, against a loop.",
        "peers",
        _peers,
    ),
    Exhibit(
        "crossed",
        "Every tuning with every noise",
        "On a model that trains from scratch, all tunings but the full one adapt random features.",
        "crossed",
        _crossed,
        [Chart("bars", "Accuracy (%)", "Method", "Noise", ["Run"], spread=ERROR)],
    ),
]

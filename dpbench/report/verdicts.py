"""What a claim is, and how records decide it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from pandas import DataFrame

from dpbench.report.runs import privacy_of, where

VERDICTS = REPRODUCED, REDUCED, CONTRADICTED, NOT_RUN = (
    "reproduced",
    "reproduced at reduced scale",
    "contradicted",
    "not run",
)
MOST_ERROR = 2.5  # points; a difference of scores that is less certain must clear its target by two errors
LEAST_STEPS = 16  # fewer leave a score to chance, which one run's error does not show
ANY_HARDWARE = ("count", "lmo", "bsr", "factorize")  # no paper ran these on a GPU


class Finding(NamedTuple):
    ours: str
    holds: bool | None  # None where the runs are too small to tell
    seen: float = 0  # examples, over all the training that it rests on


@dataclass(frozen=True)
class Claim:
    id: str
    published: str
    source: str
    test: str  # in words, with its tolerance
    measure: Callable[[DataFrame], Finding | None]  # of one hardware's runs
    experiment: str
    needs: str
    setup: dict[str, Any] = field(default_factory=dict)  # the paper's scale is every combination of these
    borrows: str = ""  # a job of analyses, which never run on a GPU, that it needs beside the training runs


class Judgement(NamedTuple):
    verdict: str
    ours: str = ""
    hardware: str = ""
    scale: str = ""


def judge(claim: Claim, runs: DataFrame) -> list[Judgement]:
    """One for each hardware that has something new to say, the most telling first."""
    found = []
    for hardware, own in runs.groupby("hardware"):
        borrowed_only = None
        if own["gpu"].any() and len(borrowed := where(runs, job=claim.borrows)):
            own, borrowed_only = pd.concat([own, borrowed]), (claim.measure(borrowed) or Finding("", None)).ours
        eligible = own[own["recipe"] & (own["gpu"] | own["job"].isin(ANY_HARDWARE))]
        setup = where(eligible, **claim.setup)
        other_jobs = ~eligible["job"].isin(setup["job"])
        covered = len(setup.drop_duplicates(list(claim.setup))) == math.prod(map(len, claim.setup.values()))
        whole = claim.measure(eligible[other_jobs | eligible.index.isin(setup.index)]) if covered else None
        whole = None if whole and whole.holds is None else whole
        if (finding := whole or claim.measure(own)) and finding.ours != borrowed_only:
            verdict = {True: REPRODUCED if whole else REDUCED, False: CONTRADICTED, None: NOT_RUN}[finding.holds]
            rank = verdict != NOT_RUN, bool(whole), finding.seen, bool(own["gpu"].any()), own["finished"].max()
            found.append((rank, Judgement(verdict, finding.ours, hardware, "the paper's" if whole else "reduced")))
    first, *rest = [judgement for _, judgement in sorted(found, reverse=True)] or [Judgement(NOT_RUN)]
    return [first, *(each for each in rest if each.verdict != NOT_RUN and each.ours != first.ours)]


def near(found: Any, published: Any, share: float) -> bool:
    return bool(all(abs(each / target - 1) <= share for each, target in zip(found, published, strict=True)))


def span(values: Any, digits: int = 2) -> str:
    low, high = (f"{each:.{digits}f}" for each in (min(values), max(values)))
    return low if low == high else f"{low}–{high}"


def beside(table: DataFrame, column: str, first: Any, second: Any, on: Sequence[str]) -> DataFrame:
    """The rows of `first`, each with its twin's columns under names that end in _other."""
    one, other = (where(table, **{column: each}) for each in (first, second))
    return one.merge(other, on=list(on), suffixes=("", "_other"))


def lead(table: DataFrame, column: str, first: Any, second: Any, least: float, **options: Any) -> Finding | None:
    """Whether `first` scores at least `least` points more than `second`.

    That is in the worst of the runs that follow a paper, or else in the longest.
    It fails only if it falls short by two standard errors.
    """
    on = options.get("on") or [each for each in ("work", "method", "noise", "amplified", "budget") if each != column]
    pairs = beside(table, column, first, second, on)
    if pairs.empty:
        return None
    pairs = pairs.assign(seen=pairs["seen"] * pairs["runs"])
    behind = (pairs["score_other"] - pairs["score"])[pairs["recipe"]]
    pair = pairs.loc[behind.idxmax()] if len(behind) else pairs.sort_values("seen", kind="stable").iloc[-1]
    gap, error = pair["score"] - pair["score_other"], math.hypot(pair["error"], pair["error_other"])
    confirmed = gap - 2 * error * (error > MOST_ERROR) >= least
    holds = False if gap + 2 * error < least else (True if confirmed else None)
    holds = None if pair["steps"] < LEAST_STEPS else holds
    sides = [f"{pair[f'score{end}']:.1f} ± {pair[f'error{end}']:.1f} ({pair[column + end]})" for end in ("", "_other")]
    budgets = dict.fromkeys(privacy_of(pair.get(name, pair["budget"])) for name in ("budget", "budget_other"))
    return Finding(f"{' against '.join(sides)}; {pair['work']}, {' against '.join(budgets)}", holds, pair["seen"])


def together(*findings: Finding | None) -> Finding | None:
    """One that fails decides, and one that is missing leaves the rest undecided."""
    if not (made := [each for each in findings if each]):
        return None
    outcomes = [each.holds if each else None for each in findings]
    holds = False if False in outcomes else (None if None in outcomes else True)
    return Finding(". ".join(each.ours for each in made), holds, max(each.seen for each in made))


def against(table: DataFrame, keys: list[str], published: dict[Any, float], points: float) -> Finding | None:
    """Of the runs that follow a paper. It fails only if one falls short by `points` and two standard errors."""
    rows = [row for row in where(table, recipe=True).to_dict("records") if tuple(row[key] for key in keys) in published]
    if not rows:
        return None
    gaps = [row["score"] - published[tuple(row[key] for key in keys)] for row in rows]
    worst = max(range(len(rows)), key=lambda place: abs(gaps[place]))
    row = rows[worst]
    ours = f"{len(rows)} of {len(published)} entries; the furthest is {row['score']:.1f} ± {row['error']:.1f}"
    short = any(gap + 2 * each["error"] < -points for gap, each in zip(gaps, rows))
    holds = False if short else (True if abs(gaps[worst]) <= points else None)
    return Finding(f"{ours}, off by {gaps[worst]:+.1f} ({row['work']})", holds, row["seen"])

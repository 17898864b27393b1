"""BSR's tables and figures."""

import math

from pandas import DataFrame

from dpbench.privacy.rounding import format_delta
from dpbench.report.claims.bsr import by_kind
from dpbench.report.exhibit import Chart, Exhibit, titled
from dpbench.report.exhibits.bitfit import ERROR, SCORE
from dpbench.report.runs import analysis, exponent, privacy_of, scores, where
from dpbench.report.tables import AMPLIFIED_DELTA

KINDS = {"identity": "DP-SGD", "workload": "noise on iterates", "sqrt": "whole root", "toeplitz": "Toeplitz"}
KINDS |= {"normalised": "Toeplitz, with equal columns"}
ERRORS = {"kind": "Factorization", "steps": "Steps", "error": "Error", "lower_bound": "lower bound"}
PUBLISHED = {("Gaussian", True): 44.6, ("BSR", True): 49.8, ("Toeplitz", True): 50.0, ("BISR", True): 61.8}
PUBLISHED |= {("Gaussian", False): 39.0, ("BISR", False): 56.2}


def _named(rows: DataFrame) -> DataFrame:
    return rows.assign(kind=[KINDS.get(kind, kind.upper()) for kind in rows.get("kind", ())])


def _errors(runs: DataFrame) -> DataFrame:
    rows = _named(analysis(runs, "bsr", "errors"))
    cases = [
        (
            "once" if row.separation == row.steps else f"every {row.separation} steps",
            f"α = {row.decay:g}, β = {row.momentum:g}",
        )
        for row in rows.itertuples()
    ]
    return titled(rows.assign(case=list(map("; ".join, cases))), case="Taking part; workload", **ERRORS)


def _growth(runs: DataFrame) -> DataFrame:
    rows = _named(analysis(runs, "bsr", "growth"))
    if rows.empty:
        return rows
    powers = {key: exponent(each["steps"], each["error"]) for key, each in rows.groupby(["decay", "kind"])}
    rows = rows.assign(power=[round(powers[key], 2) for key in zip(rows["decay"], rows["kind"])])
    return titled(rows, decay="Weight decay α", **ERRORS, power="Fitted exponent")


def _over_aof(runs: DataFrame, name: str, x: str) -> DataFrame:
    if (rows := by_kind(analysis(runs, "bsr", name))).empty:
        return rows
    kinds = [kind for kind in ("bsr", "bisr", "toeplitz", "normalised") if kind in rows]
    rows = _named(rows.melt([x, "aof"], kinds, "kind"))
    return titled(
        rows.assign(ratio=rows["value"] / rows["aof"]), kind="Factorization", **{x: x.title()}, ratio="Error ÷ AOF's"
    )


def _setup(runs: DataFrame) -> DataFrame:
    solved = where(runs, job="factorize", noise=("BSR", "AOF", "Toeplitz"))
    solved = solved[(solved["bands"] == 100) | (solved["method"] == "scs")]
    by = (
        solved["engine"]
        .map({"dpbench": "", "jax-privacy": " by JAX Privacy"})
        .where(solved["method"] != "scs", " by SCS")
    )
    samples = [metrics["setup_samples_s"] for metrics in solved["metrics"]]
    solved = solved.assign(
        name=[*map("".join, zip(solved["noise"], by))], least=[*map(min, samples)], most=[*map(max, samples)]
    )
    solved = solved.drop_duplicates(["hardware", "name", "steps"], keep="last")
    return titled(solved, name="Factorization", steps="Steps", setup_s="Set-up (s)", least="Least", most="Most")


def _amplified(runs: DataFrame) -> DataFrame:
    if (rows := analysis(runs, "bsr", "amplified")).empty:
        return rows
    least = rows.groupby("epsilon")["error"].transform("min")
    budgets = [f"{privacy_of(epsilon)}, δ = {format_delta(AMPLIFIED_DELTA)}" for epsilon in rows["epsilon"]]
    rows = rows.assign(budget=budgets, ratio=rows["error"] / least)
    return titled(rows, budget="Budget", bands="Bands", error="Error", ratio="Error ÷ the least")


def _cifar(runs: DataFrame) -> DataFrame:
    table = where(scores(runs), task="cifar10", model="convnet", budget=(9, math.inf))
    table = table[~table["noise"].str.contains("LMO")]
    keys = zip(table["noise"], table["amplified"], table["seen"] == 500_000)
    table = table.assign(
        published=[
            PUBLISHED.get((noise, amplified), math.nan) if alike else math.nan for noise, amplified, alike in keys
        ],
        noise=table["noise"].replace({"none": "not private", "Gaussian": "DP-SGD"}),
        order=table["amplified"].map({True: "sampled", False: "fixed order"}),
    )
    return titled(table, series="Run", noise="Noise", order="Batches", **SCORE, published="BISR's paper")


def _ratios(x: str) -> list[Chart]:
    return [Chart("lines", x, "Error ÷ AOF's", "Factorization", log="x")]


EXHIBITS = [
    Exhibit(
        "errors",
        "Error against steps",
        "The root mean square error of an iterate, at a noise multiplier of 1. The bands equal the separation.",
        "factorizations",
        _errors,
        [Chart("lines", "Steps", "Error", "Factorization", ["Taking part; workload"], "xy", predicted="lower bound")],
    ),
    Exhibit(
        "bands",
        "The ratio to AOF, from 2 bands to all",
        "With one participation, and AOF at the same bands. BISR has only its inverse banded, so it may do better.",
        "factorizations",
        lambda runs: _over_aof(runs, "bands", "bands"),
        _ratios("Bands"),
    ),
    Exhibit(
        "sixteen-bands",
        "The ratio to AOF, with 16 bands",
        "An example takes part every 16 steps.",
        "factorizations",
        lambda runs: _over_aof(runs, "sixteen_bands", "steps"),
        _ratios("Steps"),
    ),
    Exhibit(
        "growth",
        "Growth rates",
        "With one participation and no momentum.",
        "factorizations",
        _growth,
        [Chart("lines", "Steps", "Error", "Factorization", ["Weight decay α"], "xy", predicted="lower bound")],
    ),
    Exhibit(
        "setup",
        "Set-up time",
        "With 100 bands, and 10 for SCS. It includes the sensitivity and the error.",
        "factorizations",
        _setup,
        [Chart("lines", "Steps", "Set-up (s)", "Factorization", log="xy", spread=["Least", "Most"])],
    ),
    Exhibit(
        "amplified",
        "The best number of bands under amplification",
        "BSR, for ten epochs of cyclic Poisson sampling. One band is DP-SGD.",
        "factorizations",
        _amplified,
        [Chart("lines", "Bands", "Error ÷ the least", "Budget", log="x")],
    ),
    Exhibit(
        "schedules",
        "Learning-rate schedules",
        "For ten epochs in fixed order.",
        "factorizations",
        lambda runs: titled(_named(analysis(runs, "bsr", "schedules")), schedule="Schedule", **ERRORS),
        [Chart("bars", "Error", "Factorization", "Schedule", predicted="lower bound")],
    ),
    Exhibit(
        "cifar",
        "CIFAR-10 from scratch, at ε = 9",
        "Sampling amplifies privacy. The published figures are by another recipe. The non-private rate is untuned.",
        "cifar",
        _cifar,
        [Chart("bars", "Accuracy (%)", "Noise", "Batches", ["Run"], spread=ERROR, predicted="BISR's paper")],
    ),
]

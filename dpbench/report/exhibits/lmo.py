"""LMO-DP's tables and figures."""

import pandas as pd
from pandas import DataFrame

from dpbench.privacy.rounding import round_bound
from dpbench.report.claims.lmo import LMO, steps_to_accuracy
from dpbench.report.exhibit import Chart, Exhibit, titled
from dpbench.report.exhibits.bitfit import ERROR, SCORE
from dpbench.report.formats import TEXT_DIGITS
from dpbench.report.runs import analysis, curves, privacy_of, where

USES = {"scalar": "one number, released once", "run": "the gradients of the paper's run"}


def _noise(runs: DataFrame) -> DataFrame:
    rows = [
        row | {"use": words, "noise": noise, "std": row[f"{use}_{noise.lower()}_std"]}
        for row in analysis(runs, "lmo", "least_noise").to_dict("records")
        for use, words in USES.items()
        for noise in ("LMO", "Gaussian")
    ]
    titles = {"target": "True ε", "delta": "δ", "std": "Deviation (clipping norms)"}
    return titled(DataFrame(rows), use="Protects", noise="Noise", **titles)


def _labels(runs: DataFrame) -> DataFrame:
    if (released := analysis(runs, "lmo", "released")).empty:
        return released
    names = {"bound_epsilon": "the run: proven", "limit_epsilon": "the run: limit", "scalar_epsilon": "one number once"}
    released = where(released, reading="mean")
    released = released.assign(limit_epsilon=_round_lower_bounds(released["limit_epsilon"]))
    computed = released.rename(columns=names).melt(["label", "delta"], list(names.values()), "what")
    audits = where(runs, job="audit", noise=LMO[0], steps=1, method="mean").drop_duplicates("label", keep="last")
    audited = audits[["label", "delta"]].assign(
        what="one step: audited", value=_round_lower_bounds(audits["audited_epsilon"])
    )
    return titled(pd.concat([computed, audited]), what="Of", label="The paper's label", value="ε", delta="δ")


def _round_lower_bounds(values: pd.Series) -> list[float]:
    """For a column titled "ε", whose values are otherwise rounded up."""
    return [round_bound(value, TEXT_DIGITS, upper=False) for value in values]


def _ablation(runs: DataFrame) -> DataFrame:
    rows = analysis(runs, "lmo", "ablation")
    names = {"usefulness": "P(|noise| ≤ 0.9)", "mean_absolute": "Mean absolute noise"}
    rows = rows.assign(label=[f"label {label:g}" for label in rows.get("label", ())])
    return titled(rows, label="Set", parts="Parts", **names).astype({"Mean absolute noise": float})


def _coverage(runs: DataFrame) -> DataFrame:
    rows = analysis(runs, "lmo", "coverage").reindex(columns=["noise", "kl", "l2", "earth_movers"])
    rows = rows.rename(columns={"kl": "KL", "l2": "L2", "earth_movers": "earth mover's"}).melt("noise")
    return titled(rows, noise="Noise", variable="Measure", value="Distance to the nearest member")


def _training(runs: DataFrame, pretrained: bool) -> DataFrame:
    trained = where(runs, job="train", pretrained=pretrained, noise=(*LMO, "Gaussian", "none"))
    evaluated = (
        trained[[len(metrics.get("curve", ())) > 3 for metrics in trained["metrics"]]] if len(trained) else trained
    )
    points = curves(evaluated.groupby(["hardware", "work"]).filter(lambda each: each["noise"].isin(LMO).any()))
    names = [f"{noise}, {privacy_of(budget)}" for noise, budget in zip(points["noise"], points["budget"])]
    points = points.assign(name=[name.removeprefix("none, ") for name in names])
    return titled(points, work="Run", name="Noise", step="Step", method="Method", **SCORE)


def _steps(runs: DataFrame) -> DataFrame:
    names = {"budget": "ε", "noise": "Noise", "target": "Accuracy (%)", "step": "Steps to reach it"}
    return titled(steps_to_accuracy(runs), work="Run", **names)


CURVES = [Chart("lines", "Step", "Accuracy (%)", "Noise", ["Run"], spread=ERROR)]
EXHIBITS = [
    Exhibit(
        "lmo-noise",
        "The least noise against ε",
        "LMO noise is smaller for one number, and larger for training.",
        "lmo",
        _noise,
        [Chart("lines", "True ε", "Deviation (clipping norms)", "Noise", ["Protects", "δ"], "xy")],
    ),
    Exhibit(
        "lmo-labels",
        "Label, true ε and audited ε",
        "Of the released sets, as their sampler draws them. An audit is a lower bound at 99% confidence.",
        "lmo audit",
        _labels,
        [Chart("lines", "The paper's label", "ε", "Of", ["δ"], log="xy", predicted="The paper's label")],
    ),
    Exhibit(
        "lmo-ablation",
        "The three parts, alone and together",
        "Each is scaled so that one number costs the label.",
        "lmo",
        _ablation,
        [Chart("bars", "P(|noise| ≤ 0.9)", "Parts", "Set")],
    ),
    Exhibit(
        "lmo-coverage",
        "How near the family comes to other noises",
        "At a mean absolute value of 1.",
        "lmo",
        _coverage,
        [Chart("bars", "Distance to the nearest member", "Noise", "Measure")],
    ),
    Exhibit(
        "lmo-training",
        "Fine-tuning",
        "Every ε is the true one.",
        "lmo scale=standard",
        lambda runs: _training(runs, True),
        CURVES,
    ),
    Exhibit(
        "lmo-scratch",
        "Vision, from scratch",
        "Every ε is the true one.",
        "lmo",
        lambda runs: _training(runs, False),
        CURVES,
    ),
    Exhibit(
        "lmo-steps",
        "Steps to accuracy",
        "To nine tenths of the gain that every noise reaches at that ε.",
        "lmo",
        _steps,
    ),
]

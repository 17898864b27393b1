"""DP-BiTFiT's tables and figures."""

import math
from itertools import pairwise

import numpy as np
from pandas import DataFrame, Series

from dpbench.report.claims.bitfit import BITFIT, CELEBA, CIFAR, E2E, GLUE, TASKS, bias_shares
from dpbench.report.exhibit import Chart, Exhibit, titled
from dpbench.report.runs import exponent, privacy_of, scores, timed, where
from dpbench.report.verdicts import beside

MIB = 2**20
SCORE = {"score": "Accuracy (%)", "error": "Standard error", "runs": "Runs"}
ERROR, RANGE = ["Standard error"], ["Least", "Most"]
PARTS = {"weight": "weights", "gradient": "gradients", "optimizer": "optimiser state", "activation": "activations"}


def _shares(runs: DataFrame) -> DataFrame:
    counts = bias_shares(runs).drop(columns="hardware")
    counts = counts.assign(millions=counts["pretrained_parameters"] / 1e6)
    return titled(counts, model="Model", millions="Parameters (millions)", share="Biases (%)", published="published")


def _compared(runs: DataFrame) -> DataFrame:
    """Work that GhostClip, and so the paper's comparison, has been run on."""
    steps = timed(runs)
    return steps.groupby(["hardware", "work"]).filter(lambda each: {"GhostClip", BITFIT} <= set(each["method"]))


def _complexity(runs: DataFrame) -> DataFrame:
    steps = _compared(runs[runs["batch"] != "max"])
    pairs = steps.merge(where(steps, method="GhostClip"), on=["hardware", "work"], suffixes=("", "_full"))
    ratios = {name: pairs[name] / pairs[f"nonprivate.{name}_full"] for name in ("formula_flops", "flops", "step_s")}
    plain = pairs["batch_size"] / pairs["nonprivate.step_s_full"]
    pairs = pairs.assign(**ratios, least=plain / pairs["examples_per_s_max"], most=plain / pairs["examples_per_s_min"])
    names = {"formula_flops": "formula", "flops": "Counted FLOPs", "step_s": "Time ÷ non-private full"}
    return titled(pairs, work="Work", method="Method", **names, least="Least", most="Most")


def _scaling(runs: DataFrame) -> DataFrame:
    steps = where(timed(runs), task="synthetic")
    steps = steps.groupby(["hardware", "series", "method"]).filter(lambda each: each["length"].nunique() >= 3)
    return steps.assign(
        extra=(steps["flops"] - steps["nonprivate.flops"]) / 1e6,
        mib=steps["peak_tensor_bytes"] / MIB,
        least=steps["batch_size"] / steps["examples_per_s_max"],
        most=steps["batch_size"] / steps["examples_per_s_min"],
    )


def _lengths(runs: DataFrame) -> DataFrame:
    steps = _scaling(runs).assign(fit=math.nan)
    for _, each in steps[steps["extra"] > 0].groupby(["hardware", "series", "method"]):
        shape = each["length"] ** exponent(each["length"], each["extra"])
        steps.loc[each.index, "fit"] = shape * np.exp(np.log(each["extra"] / shape).mean())
    costs = {"step_s": "Step (s)", "least": "Least", "most": "Most", "mib": "Tensors (MiB)"}
    extra = {"extra": "Privacy's extra MFLOP", "fit": "fitted power law"}
    return titled(steps, series="Work", method="Method", length="Tokens or pixels a side", **costs, **extra)


def _exponents(runs: DataFrame) -> DataFrame:
    rows = []
    for (hardware, series, method), each in (steps := _scaling(runs)).groupby(["hardware", "series", "method"]):
        row = {name: exponent(each["length"], each[name]) for name in ("extra", "step_s", "mib")}
        if method == "book-keeping":
            pairs = beside(where(steps, hardware=hardware, series=series), "method", method, "per-example", ["length"])
            row["crossover"] = _crossover(pairs["length"], pairs["mib"] / pairs["mib_other"])
            row["crossover_s"] = _crossover(pairs["length"], pairs["step_s"] / pairs["step_s_other"])
        rows.append({"hardware": hardware, "series": series, "method": method} | row)
    names = {"extra": "Extra FLOPs", "step_s": "Time", "mib": "Memory"}
    names |= {"crossover": "Crossover in memory", "crossover_s": "Crossover in time"}
    return titled(DataFrame(rows), series="Work", method="Method", **names)


def _crossover(lengths: Series, ratios: Series) -> float:
    """Where the ratio first passes 1 between two measured lengths, on logarithmic axes."""
    points = sorted(zip(np.log(lengths), np.log(ratios)))
    passing = [(x0, y0, x1, y1) for (x0, y0), (x1, y1) in pairwise(points) if y0 < 0 <= y1]
    return next((math.exp(x0 - y0 * (x1 - x0) / (y1 - y0)) for x0, y0, x1, y1 in passing), math.nan)


def _sizes(runs: DataFrame) -> DataFrame:
    steps = where(timed(runs), batch="max")
    pairs = beside(steps, "method", list(set(steps["method"]) - {BITFIT}), BITFIT, ["hardware", "work"])
    speeds = {"examples_per_s": "Examples/s", "examples_per_s_min": "Least", "examples_per_s_max": "Most"}
    own = {"examples_per_s_other": "DP-BiTFiT's examples/s", "batch_size_other": "DP-BiTFiT's largest batch"}
    return titled(pairs, work="Work", method="Method", **speeds, batch_size="Largest batch", **own)


def _split(runs: DataFrame) -> DataFrame:
    steps = _compared(runs[runs["batch"] != "max"])
    parts = steps.melt(["hardware", "work", "method"], [f"{name}_bytes" for name in PARTS], "part")
    parts = parts.assign(part=parts["part"].map(lambda name: PARTS[name[:-6]]), value=parts["value"] / MIB)
    return titled(parts, work="Work", method="Method", part="Part", value="Tensors at the peak (MiB)")


def _private(runs: DataFrame, metric: str = "accuracy") -> DataFrame:
    return where(scores(runs, metric), noise=("Gaussian", "none"))


def _trade(runs: DataFrame) -> DataFrame:
    trained = where(_private(runs), task=TASKS, pretrained=True, budget=8)
    trained = trained.sort_values("seen").drop_duplicates(["hardware", "model", "task", "method"], keep="last")
    pairs = trained.merge(_compared(runs), on=["hardware", "model", "method"], suffixes=("", "_timed"))
    pairs = pairs.assign(mib=pairs["peak_tensor_bytes"] / MIB)
    costs = {"mib": "Tensors (MiB)", "examples_per_s": "Examples/s"}
    return titled(pairs, work="Training", work_timed="Timed on", method="Method", **SCORE, **costs)


def _accuracies(runs: DataFrame, tasks: tuple[str, ...]) -> DataFrame:
    table = where(_private(runs), task=tasks, pretrained=True)
    table = table[~table["method"].str.contains("(", regex=False) & (table["budget"].isin((1, 2, 4, 8, math.inf)))]
    known = {(*key, 8, BITFIT): score for key, score in GLUE.items()} | {(*k, BITFIT): s for k, s in CIFAR.items()}
    known |= {("resnet18", "celeba", 8, *method): score for method, score in CELEBA.items()}
    keys = table[["model", "task", "budget", "method"]].itertuples(index=False, name=None)
    published = [known.get(key, math.nan) if whole else math.nan for key, whole in zip(keys, table["recipe"])]
    names = [f"{work}, {privacy_of(budget)}" for work, budget in zip(table["work"], table["budget"])]
    table = table.assign(published=published, run=names)
    return titled(table, run="Run", method="Method", **SCORE, published="published")


def _e2e(runs: DataFrame) -> DataFrame:
    trained = where(runs, job="train", task="e2e")
    means = trained.groupby(["hardware", "work", "method", "noise", "budget"])[
        ["rouge_l", "cider", "perplexity"]
    ].mean()
    table = scores(trained, "bleu").merge(means.reset_index())
    paper = (table["method"] == BITFIT) & table["recipe"] & (table["budget"] == 8)
    table = table.assign(published=table["model"].map(lambda model: E2E.get((model,), math.nan)).where(paper))
    others = {"rouge_l": "ROUGE-L", "cider": "CIDEr", "perplexity": "Perplexity", "published": "Published BLEU"}
    names = SCORE | {"score": "BLEU"} | others
    return titled(table, work="Run", method="Method", noise="Noise", budget="ε", **names)


def _which_biases(runs: DataFrame) -> DataFrame:
    table = _private(runs)
    table = table[table["method"].str.startswith(BITFIT)].groupby(["hardware", "work", "budget"])
    table = table.filter(lambda each: each["method"].str.contains("(", regex=False).any())
    biases = table["method"].map(lambda method: method.partition("(")[2][:-1] or "all")
    control = biases.str.startswith("random").map({True: "as many, at random", False: "those biases"})
    table = table.assign(biases=biases.str.removeprefix("random, as many as "), control=control)
    return titled(table, work="Run", biases="Biases", control="Trained", **SCORE)


def _across_models(runs: DataFrame) -> DataFrame:
    table = where(_private(runs), task="sst2", budget=8, method=(BITFIT, "DP full", "DP-LoRA"))
    table = table.assign(model=table["work"].map(lambda work: work.partition(", sst2")[0]))
    table = table.groupby(["hardware", "series"]).filter(lambda each: each["model"].nunique() > 1)
    return titled(table, series="Run", model="Model", method="Method", **SCORE)


LENGTH = "Tokens or pixels a side"
EXHIBITS = [
    Exhibit(
        "biases",
        "The share of biases",
        "Of the pretrained parameters, without a new classifier.",
        "biases",
        _shares,
        [Chart("bars", "Biases (%)", "Model", predicted="published")],
    ),
    Exhibit(
        "complexity",
        "Formula, counted FLOPs and time",
        "Each is divided by that of non-private full fine-tuning. The formula is the paper's Table 2.",
        "methods",
        _complexity,
        [Chart("bars", "Time ÷ non-private full", "Method", None, ["Work"], spread=RANGE, predicted="formula")],
    ),
    Exhibit(
        "length",
        "Cost against length and image size",
        "Extra FLOPs are over the non-private step on the same parameters. Book-keeping takes ghost norms everywhere.",
        "length",
        _lengths,
        [
            Chart("lines", LENGTH, "Privacy's extra MFLOP", "Method", ["Work"], "xy", predicted="fitted power law"),
            Chart("lines", LENGTH, "Step (s)", "Method", ["Work"], "xy", RANGE),
            Chart("lines", LENGTH, "Tensors (MiB)", "Method", ["Work"], "xy"),
        ],
    ),
    Exhibit(
        "exponents",
        "Fitted exponents, and the crossover",
        "In tokens, the paper predicts 0 for BiTFiT's extra FLOPs and 2 for ghost norms; in an image's side, 0 and 4. "
        "Past a crossover, ghost norms cost more than per-example gradients. It is blank outside the measured range.",
        "length",
        _exponents,
    ),
    Exhibit(
        "sizes",
        "Throughput and largest batch across models",
        "Each method at its largest batch. A point below the diagonal is worse than DP-BiTFiT.",
        "methods scale=standard",
        _sizes,
        [
            Chart(
                "points", "DP-BiTFiT's examples/s", "Examples/s", "Method", (), "xy", RANGE, "DP-BiTFiT's examples/s"
            ),
            Chart(
                "points",
                "DP-BiTFiT's largest batch",
                "Largest batch",
                "Method",
                (),
                "xy",
                (),
                "DP-BiTFiT's largest batch",
            ),
        ],
    ),
    Exhibit(
        "memory",
        "Where the memory goes",
        "Activations include per-example gradients.",
        "methods",
        _split,
        [Chart("bars", "Tensors at the peak (MiB)", "Method", "Part", ["Work"])],
    ),
    Exhibit(
        "trade",
        "Accuracy against memory and speed",
        "At ε = 8. The costs are from speed runs of the same model.",
        "methods glue",
        _trade,
        [
            Chart("points", cost, "Accuracy (%)", "Method", ["Training", "Timed on"], spread=ERROR)
            for cost in ("Tensors (MiB)", "Examples/s")
        ],
    ),
    Exhibit(
        "glue",
        "Accuracy on GLUE",
        "A published figure stands only beside a run of the paper's length.",
        "glue",
        lambda runs: _accuracies(runs, TASKS),
        [Chart("bars", "Accuracy (%)", "Run", "Method", spread=ERROR, predicted="published")],
    ),
    Exhibit("e2e", "Generation on E2E", "By beam search, against all references.", "e2e scale=standard", _e2e),
    Exhibit(
        "vision",
        "Accuracy of pretrained image models",
        "On CIFAR and CelebA.",
        "vision",
        lambda runs: _accuracies(runs, ("cifar10", "cifar100", "celeba")),
        [Chart("bars", "Accuracy (%)", "Run", "Method", spread=ERROR, predicted="published")],
    ),
    Exhibit(
        "which-biases",
        "Which biases matter",
        "The control trains as many numbers, in biases drawn from the whole model.",
        "glue scale=standard",
        _which_biases,
        [Chart("bars", "Accuracy (%)", "Biases", "Trained", ["Run"], spread=ERROR)],
    ),
    Exhibit(
        "models",
        "No biases, and weaker pretraining",
        "On SST-2 at ε = 8. A Llama has no biases, so BiTFiT adds them.",
        "glue scale=standard",
        _across_models,
        [Chart("bars", "Accuracy (%)", "Model", "Method", ["Run"], spread=ERROR)],
    ),
]

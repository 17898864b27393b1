"""LMO-DP (Yang et al.; arXiv 2405.18776). Noises are compared at equal true ε."""

from pandas import DataFrame

from dpbench.privacy.rounding import format_guarantee, round_down, round_up
from dpbench.report.claims.bitfit import ROBERTAS, TASKS
from dpbench.report.runs import analysis, curves, scores, where
from dpbench.report.verdicts import Claim, Finding, against, beside, lead, span

LMO, GAUSSIAN = ("released LMO", "LMO"), "Gaussian"
REDUCTIONS = {0.3: 95.13, 0.7: 92.19, 2: 87.71, 3: 87.31}
LEAST_EVALUATIONS = 10
BASELINE_SIGMA = 22.73
MODELS = (*ROBERTAS, "bert-base", "bert-large")


def _headline(runs: DataFrame) -> Finding | None:
    if (released := analysis(runs, "lmo", "released")).empty:
        return None
    least = where(released, reading="mean").sort_values("scalar_run_epsilon").iloc[0]
    guarantee = format_guarantee(least["scalar_run_epsilon"], least["delta"])
    ours = f"the most private released noise costs {guarantee} over that run for one number,"
    ours += f" and {round_down(least['limit_epsilon'])} to {round_up(least['bound_epsilon'])} for a gradient"
    if least["scalar_run_epsilon"] > 1.1 * 0.3:
        return Finding(ours, False)
    table = where(scores(runs), noise=LMO, budget=0.3)
    return against(table, ["model", "task"], {("roberta-large", "sst2"): 92.2}, 1) or Finding(ours, None)


def _reduction(runs: DataFrame) -> Finding | None:
    if (rows := analysis(runs, "lmo", "reduction")).empty:
        return None
    rows = where(rows, set="plotted")
    shares = 100 * rows["as_published"]
    ours = f"{', '.join(f'{share:.1f}' for share in shares)}% against the paper's baseline; against Gaussian noise of"
    ours += f" the same true ε in training it is {span(-100 * rows['whole_run'], 0)}% larger"
    return Finding(ours, bool((shares - rows["label"].map(REDUCTIONS)).abs().max() <= 1))


def _beats_gaussian(runs: DataFrame) -> Finding | None:
    table = where(scores(runs), task=TASKS)
    if not (finding := lead(table, "noise", LMO, GAUSSIAN, 5)):
        return None
    baseline = table[(table["noise"] != GAUSSIAN) | (table["multiplier"] == BASELINE_SIGMA)]
    labelled = lead(baseline, "noise", LMO[0], GAUSSIAN, 5, on=["work", "method"])
    ending = f". Against the paper's baseline, which has a far smaller ε: {labelled.ours}" if labelled else ""
    return finding._replace(ours=finding.ours + ending)


def _tenth_of_the_budget(runs: DataFrame) -> Finding | None:
    table = where(scores(runs), task="sst2")
    wanted = table["budget"] == table["noise"].map({"LMO": 0.16, GAUSSIAN: 1.4})
    return lead(table[wanted], "noise", "LMO", GAUSSIAN, 0, on=["work", "method"])


def steps_to_accuracy(runs: DataFrame) -> DataFrame:
    """The first evaluation at which each noise has nine tenths of the gain that all noises reach at that ε."""
    points = curves(where(runs, job="train", noise=(*LMO, GAUSSIAN)))
    rows = []
    for _, group in points.groupby(["hardware", "work", "method", "budget"]):
        start = where(group, step=0)["score"].mean()
        target = start + 0.9 * (group.groupby("noise")["score"].max().min() - start)
        if group["noise"].nunique() > 1 and group["step"].nunique() > 3 and target > start + 2:
            reached = group[group["score"] >= target].sort_values("step").drop_duplicates("noise")
            rows += reached.assign(target=target, evaluations=group["step"].nunique()).to_dict("records")
    return DataFrame(rows, columns=[*points.columns, "target", "evaluations"])


def _fewer_steps(runs: DataFrame) -> Finding | None:
    pairs = beside(steps_to_accuracy(where(runs, task=TASKS)), "noise", LMO, GAUSSIAN, ["work", "method", "budget"])
    if pairs.empty:
        return None
    saved = 100 * (1 - pairs["step"] / pairs["step_other"])
    ours = f"{span(100 - saved, 0)}% of Gaussian noise's steps, on {', '.join(sorted(set(pairs['task'])))}"
    return Finding(ours, bool(saved.mean() >= 10) if pairs["evaluations"].min() >= LEAST_EVALUATIONS else None)


def _generation(runs: DataFrame) -> Finding | None:
    pairs = beside(where(scores(runs, "cider"), task="e2e"), "noise", LMO, GAUSSIAN, ["work", "method", "budget"])
    if (pairs := pairs[pairs[["score", "score_other"]].max(axis=1) >= 50]).empty:
        return None
    ratios = pairs["score"] / pairs["score_other"]
    return Finding(f"{span(ratios)}× the CIDEr of Gaussian noise", bool(ratios.max() >= 1.25))


def _llama(runs: DataFrame) -> Finding | None:
    table = where(scores(runs), noise=LMO, task="sst2", pretrained=True)
    if (table := table[table["model"].str.contains("llama", case=False) & (table["budget"] <= 1)]).empty:
        return None
    row = table.sort_values("seen").iloc[-1]
    ours = f"{row['score']:.1f} ± {row['error']:.1f}; {row['work']}, ε = {row['budget']:g}"
    return Finding(ours, bool(row["score"] >= 80) if row["recipe"] or row["score"] >= 80 else None)


ANALYSES = {"job": ["lmo"], "steps": [192]}
CLAIMS = [
    Claim(
        "lmo-1",
        "RoBERTa-large reaches 92.20 on SST-2 at a total ε of 0.3 and δ = 10⁻¹⁰.",
        "abstract",
        "a released noise, as its sampler draws it, costs at most 0.33, and the accuracy is within 1 point",
        _headline,
        "lmo",
        "seconds for the ε, and GPU hours for the accuracy",
        ANALYSES,
        borrows="lmo",
    ),
    Claim(
        "lmo-2",
        "The noise is 95.13, 92.19, 87.71 and 87.31% smaller than Gaussian noise, at the labels 0.3, 0.7, 2 and 3.",
        "the authors' reply to the reviews",
        "within 1 point, compared as the paper did",
        _reduction,
        "lmo",
        "seconds",
        ANALYSES,
    ),
    Claim(
        "lmo-3",
        "On GLUE it is better than DP-SGD, and over 80 where that gets about 50.",
        "Figs. 2, 3",
        "a lead of 5 points at equal true ε; the level of 80 is not tested",
        _beats_gaussian,
        "lmo",
        "GPU days, and all of GLUE",
        {"job": ["train"], "model": MODELS, "task": TASKS, "batch": [2048], "noise": (LMO[0], GAUSSIAN)},
    ),
    Claim(
        "lmo-4",
        "On SST-2, ε = 0.16 beats all earlier methods at ε = 1.4.",
        "Table 3, as the reviews quote it",
        "no lower than Gaussian noise at 1.4, with both ε true",
        _tenth_of_the_budget,
        "lmo",
        "GPU hours",
        {"model": ["roberta-large"], "task": ["sst2"], "batch": [2048], "budget": (0.16, 1.4)},
    ),
    Claim(
        "lmo-5",
        "Up to 50% fewer steps to a fixed accuracy.",
        "Fig. 4",
        "10% fewer on average, on GLUE at equal true ε, in runs with at least 10 evaluations",
        _fewer_steps,
        "lmo",
        "GPU days, and MNLI",
        {"job": ["train"], "model": MODELS, "task": ["mnli"], "batch": [2048], "noise": (LMO[0], GAUSSIAN)},
    ),
    Claim(
        "lmo-6",
        "GPT-2 on E2E at ε < 0.2 is up to 50% better than DP-SGD in CIDEr.",
        "Table 2",
        "25% better at equal true ε, where one of the two reaches 0.5",
        _generation,
        "lmo",
        "GPU hours, and E2E",
        {"model": ["gpt2"], "task": ["e2e"], "budget": [0.2], "noise": ("LMO", GAUSSIAN)},
    ),
    Claim(
        "lmo-7",
        "Llama-2 fine-tunes accurately under strong privacy. No figure was available.",
        "arXiv abstract",
        "80 on SST-2 at a true ε of at most 1, which is our reading",
        _llama,
        "lmo",
        "a GPU of 80 GB, and access to Llama-2",
        {"model": ["llama2-7b"], "task": ["sst2"], "noise": ["LMO"]},
    ),
]

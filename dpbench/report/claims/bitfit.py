"""DP-BiTFiT (Bu, Wang, Zha and Karypis; arXiv 2210.00036)."""

import math
from statistics import geometric_mean

from pandas import DataFrame

from dpbench.report.runs import exponent, scores, timed, where
from dpbench.report.verdicts import Claim, Finding, against, beside, lead, near, span, together

BITFIT, FULL, GHOST, LAST = "DP-BiTFiT", "DP full", "GhostClip", "DP last layer"
LENGTHS = (32, 64, 128, 256, 512)
BASELINES = ("per-example", GHOST)
BIAS_SHARES = {"vgg16": 0.009, "resnet18": 0.043, "resnet50": 0.113, "vit-small": 0.238, "vit-base": 0.120}
BIAS_SHARES |= {"vit-large": 0.090, "gpt2": 0.082, "gpt2-medium": 0.076, "gpt2-large": 0.066}
BIAS_SHARES |= {"roberta-base": 0.083, "roberta-large": 0.077}
TASKS, ROBERTAS = ("sst2", "qnli", "qqp", "mnli"), ("roberta-base", "roberta-large")
GPTS, RESNETS = ("gpt2", "gpt2-medium", "gpt2-large"), ("resnet50", "resnet101", "resnet152")
GLUE = {
    (model, task): score
    for model, row in zip(ROBERTAS, ((92.4, 86.9, 85.6, 82.9), (94.5, 91.1, 86.9, 88.3)))
    for task, score in zip(TASKS, row)
}
E2E = {("gpt2",): 60.56, ("gpt2-medium",): 61.02, ("gpt2-large",): 65.21}
CIFAR = {
    ("vit-large", task, budget): score
    for task, row in {"cifar10": (98.9, 99.0, 99.0, 99.0), "cifar100": (90.2, 91.2, 91.8, 92.3)}.items()
    for budget, score in zip((1, 2, 4, 8), row)
}
CELEBA = {(LAST,): 83.67, (BITFIT,): 86.87, ("DP-BiTFiT-Add",): 87.3, (FULL,): 88.38}


def bias_shares(runs: DataFrame) -> DataFrame:
    counts = where(runs, job="count", model=list(BIAS_SHARES), method=BITFIT).drop_duplicates("model")
    share = 100 * counts["pretrained_biases"] / counts["pretrained_parameters"]
    return counts.assign(share=share, published=counts["model"].map(BIAS_SHARES).astype(float))


def _shares(runs: DataFrame) -> Finding | None:
    if (counts := bias_shares(runs)).empty:
        return None
    ours = f"{span(counts['share'], 3)}% over {len(counts)} models"
    furthest = (counts["share"] / counts["published"] - 1).abs().max()
    return Finding(f"{ours}, at most {furthest:.0%} from the table", bool(furthest <= 0.1))


def _flat_overhead(runs: DataFrame) -> Finding | None:
    own = where(timed(runs), method=BITFIT).groupby("series").filter(lambda each: each["length"].nunique() >= 3)
    if own.empty:
        return None
    # Plus one, so that an overhead of nothing is flat too.
    powers = [
        exponent(each["length"], each["flops"] - each["nonprivate.flops"] + 1) for _, each in own.groupby("series")
    ]
    speed, memory = own["speed_ratio"], own["peak_tensor_bytes"] / own["nonprivate.peak_tensor_bytes"]
    ours = f"extra FLOPs grow with an exponent of at most {max(powers):z.2f};"
    ours += f" {geometric_mean(speed):.2f} ({span(speed)}) of the speed"
    holds = all(power <= 0.1 for power in powers) and geometric_mean(speed) >= 0.9 and geometric_mean(memory) <= 1.1
    return Finding(f"{ours} and {span(memory)} of the memory", holds)


def _twins(runs: DataFrame, *others: str) -> DataFrame:
    """DP-BiTFiT beside other methods on the same work, with how many times better it does for one example."""
    pairs = beside(timed(runs), "method", BITFIT, others, ["work"])
    examples = pairs["batch_size"] / pairs["batch_size_other"]
    return pairs.assign(
        faster=pairs["examples_per_s"] / pairs["examples_per_s_other"],
        leaner=pairs["peak_tensor_bytes_other"] / pairs["peak_tensor_bytes"] * examples,
        fewer=pairs["flops_other"] / pairs["flops"] * examples,
        fewer_than_plain=pairs["nonprivate.flops_other"] / pairs["flops"] * examples,
    )


def _best(runs: DataFrame, works: DataFrame, column: str, words: str) -> str:
    pairs = where(_twins(runs, FULL), work=list(works["work"]))
    return f"; against today's best full fine-tuning, {span(pairs[column])}× {words}" if len(pairs) else ""


def _operations(runs: DataFrame) -> Finding | None:
    if (pairs := _twins(runs, GHOST)).empty:
        return None
    ours = f"{span(pairs['fewer_than_plain'])}× fewer FLOPs than non-private, {span(pairs['fewer'])}× than GhostClip"
    holds = geometric_mean(pairs["fewer_than_plain"]) >= 1.35 and geometric_mean(pairs["fewer"]) >= 1.8
    return Finding(ours + _best(runs, pairs, "fewer", "fewer"), holds)


def _savings(runs: DataFrame) -> Finding | None:
    if (pairs := _twins(runs, *BASELINES)).empty:
        return None
    pairs = largest if len(largest := where(pairs, batch="max")) else pairs
    ours = f"{span(pairs['faster'], 1)}× faster and {span(pairs['leaner'], 1)}× leaner than per-example gradients and"
    ours += f" GhostClip, at {'the largest' if len(largest) else 'equal'} batches"
    holds = min(geometric_mean(pairs["faster"]), geometric_mean(pairs["leaner"])) >= 1.8
    return Finding(ours + _best(runs, pairs, "faster", "faster"), holds)


def _on_roberta(runs: DataFrame) -> DataFrame:
    return runs[runs["model"].str.contains("roberta") & (runs["batch"] != "max")]


def _epoch_time(runs: DataFrame) -> Finding | None:
    if (pairs := _twins(_on_roberta(runs), GHOST)).empty:
        return None
    ours = f"{span(pairs['faster'])}× as fast as GhostClip" + _best(runs, pairs, "faster", "as fast")
    return Finding(ours, geometric_mean(pairs["faster"]) >= 0.75 * 119 / 63)


def _among_methods(runs: DataFrame) -> Finding | None:
    others = (GHOST, "DP-LoRA", "DP-Adapter")
    pairs = _twins(_on_roberta(runs), *others).groupby("work").filter(lambda each: len(each) == len(others))
    if pairs.empty:
        return None
    means = pairs.groupby("method_other")[["leaner", "faster"]].agg(geometric_mean)
    ours = ", ".join(
        f"{row.leaner:.1f}× leaner and {row.faster:.2f}× as fast as {row.Index}" for row in means.itertuples()
    )
    return Finding(ours, bool(means["leaner"].min() >= 2.25 and means["faster"].drop("DP-Adapter").min() >= 0.9))


def _fine_tuned(runs: DataFrame, tasks: tuple[str, ...], metric: str = "accuracy") -> DataFrame:
    return where(scores(runs, metric), task=tasks, pretrained=True, noise="Gaussian")


def _glue(runs: DataFrame) -> Finding | None:
    table = where(_fine_tuned(runs, TASKS), budget=8, head=False)
    return against(where(table, method=BITFIT), ["model", "task"], GLUE, 1) or lead(table, "method", BITFIT, FULL, -2)


def _e2e(runs: DataFrame) -> Finding | None:
    table = where(_fine_tuned(runs, ("e2e",), "bleu"), budget=8)
    trained = table.groupby("work").filter(lambda each: each["score"].max() >= 30)
    return against(where(table, method=BITFIT), ["model"], E2E, 2) or lead(trained, "method", BITFIT, FULL, -5)


def _shrinking_gap(runs: DataFrame) -> Finding | None:
    findings = []
    for table in (_fine_tuned(runs, TASKS), _fine_tuned(runs, ("e2e",), "bleu")):
        pairs = beside(table, "method", BITFIT, FULL, ["work", "series", "budget"]).sort_values("parameters")
        pairs = pairs[pairs["model"].str.contains("roberta|gpt2")].assign(gap=pairs["score_other"] - pairs["score"])
        findings += [each.iloc[[0, -1]] for _, each in pairs.groupby(["series", "budget"]) if len(each) > 1]
    if not findings:
        return None
    small, large = (sum(each["gap"].iloc[end] for each in findings) / len(findings) for end in (0, 1))
    error = math.hypot(*(value for each in findings for value in (*each["error"], *each["error_other"]))) / len(
        findings
    )
    tasks = ", ".join(sorted({each["task"].iloc[0] for each in findings}))
    ours = f"the gap goes from {small:.1f} to {large:.1f} points (± {error:.1f}), on {tasks}"
    return Finding(ours, None if abs(small - large) <= error else bool(large < small))


def _cifar(runs: DataFrame) -> Finding | None:
    table = _fine_tuned(runs, ("cifar10", "cifar100"))
    published = against(where(table, method=BITFIT), ["model", "task", "budget"], CIFAR, 1)
    return together(*[published] * bool(published), *(lead(table, "method", BITFIT, each, -1) for each in (LAST, FULL)))


def _celeba(runs: DataFrame) -> Finding | None:
    return against(where(_fine_tuned(runs, ("celeba",)), model="resnet18", budget=8), ["method"], CELEBA, 1)


def _counts_predict_time(runs: DataFrame) -> Finding | None:
    if (pairs := _twins(runs[runs["batch"] != "max"], GHOST)).empty:
        return None
    plain_flops, plain_s = pairs["nonprivate.flops_other"], pairs["nonprivate.step_s_other"]
    counted = [geometric_mean(pairs[name] / plain_flops) for name in ("flops_other", "flops")]
    seconds = [pairs[name] / plain_s for name in ("step_s_other", "step_s")]
    as_counted = 0.9 * 8 / 6 <= counted[0] <= 1.1 * 10 / 6 and near(counted[1:], [4 / 6], 0.1)
    ours = "FLOPs {:.2f}× and {:.2f}×; time {}× and {}×".format(*counted, *map(span, seconds))
    return Finding(ours, as_counted and near(map(geometric_mean, seconds), counted, 0.25))


ON_GPTS = {"job": ["speed"], "model": GPTS, "method": (BITFIT, FULL, GHOST)}
ON_ROBERTA = {"job": ["speed"], "model": ["roberta-large"], "batch": [20]}
CLAIMS = [
    Claim(
        "bitfit-1",
        "Biases are 0.009% to 0.238% of the parameters of 11 models.",
        "Table 1",
        "each share within a tenth of the table's",
        _shares,
        "biases",
        "seconds",
        {"job": ["count"], "model": list(BIAS_SHARES)},
    ),
    Claim(
        "bitfit-2",
        "Privacy's overhead does not depend on length, and speed and memory match non-private BiTFiT.",
        "Table 2, Fig. 3",
        "an exponent of at most 0.1, and mean speed and tensor memory within 10%",
        _flat_overhead,
        "length",
        "one GPU",
        {"job": ["speed"], "model": ("roberta-base", "resnet50"), "method": [BITFIT], "length": LENGTHS},
    ),
    Claim(
        "bitfit-3",
        "By operation count, 1.5× as fast as non-private and over 2× as fast as private full fine-tuning.",
        "§3.2",
        "counted FLOPs at least 0.9 of each factor",
        _operations,
        "methods",
        "one GPU",
        ON_GPTS,
    ),
    Claim(
        "bitfit-4",
        "2–30× faster and 2–8× less memory than private full fine-tuning.",
        "abstract, Fig. 4",
        "mean factors of at least 1.8, in tensor memory for one example",
        _savings,
        "methods",
        "one GPU for two hours",
        ON_GPTS | {"model": GPTS + RESNETS, "batch": ["max"], "method": (BITFIT, FULL, *BASELINES)},
    ),
    Claim(
        "bitfit-5",
        "An epoch of RoBERTa-large on QQP takes 63 minutes, where GhostClip takes 119: 1.89×.",
        "§3",
        "at least 0.75 of that factor",
        _epoch_time,
        "methods",
        "one GPU, and QQP",
        ON_ROBERTA | {"task": ["qqp"], "method": (BITFIT, FULL, GHOST)},
    ),
    Claim(
        "bitfit-6",
        "About 3× less memory than the other private methods, of which only DP-Adapter is faster.",
        "Fig. 1",
        "2.25× less tensor memory than each, and 0.9 of the others' speed, all on today's engine",
        _among_methods,
        "methods",
        "one GPU, and MNLI",
        ON_ROBERTA | {"task": ["mnli"], "method": (BITFIT, GHOST, "DP-LoRA", "DP-Adapter")},
    ),
    Claim(
        "bitfit-7",
        "GLUE at ε = 8: 92.4 / 86.9 / 85.6 / 82.9 with RoBERTa-base, and 94.5 / 91.1 / 86.9 / 88.3 with large.",
        "Table 3",
        "within 1 point; in shorter runs, at most 2 points below private full fine-tuning",
        _glue,
        "glue",
        "GPU days, and all of GLUE",
        {"job": ["train"], "model": ROBERTAS, "task": TASKS, "method": [BITFIT], "budget": [8], "noise": ["Gaussian"]},
    ),
    Claim(
        "bitfit-8",
        "E2E at ε = 8: BLEU 60.56 / 61.02 / 65.21 with GPT-2 small, medium and large.",
        "Table 4",
        "within 2 points; in shorter runs that reach 30, at most 5 below private full fine-tuning",
        _e2e,
        "e2e",
        "GPU hours, and E2E",
        {"job": ["train"], "model": GPTS, "task": ["e2e"], "method": [BITFIT], "budget": [8], "noise": ["Gaussian"]},
    ),
    Claim(
        "bitfit-9",
        "The gap to full fine-tuning shrinks as the model grows.",
        "Tables 3, 4",
        "it shrinks by more than a standard error",
        _shrinking_gap,
        "glue",
        "GPU days, and all of GLUE",
        {"job": ["train"], "model": ROBERTAS, "task": TASKS, "method": (BITFIT, FULL)},
    ),
    Claim(
        "bitfit-10",
        "ViT-large at ε = 1 to 8: 98.9–99.0 on CIFAR-10 and 90.2–92.3 on CIFAR-100, no worse than last-layer or full.",
        "§4.3",
        "at most 1 point below either, and on ViT-large within 1 point of the table",
        _cifar,
        "vision",
        "GPU hours, and both CIFARs",
        {
            "model": ["vit-large"],
            "task": ("cifar10", "cifar100"),
            "method": (BITFIT, LAST, FULL),
            "budget": (1, 2, 4, 8),
        },
    ),
    Claim(
        "bitfit-11",
        "ResNet-18 on CelebA at ε = 8: last layer 83.67, BiTFiT 86.87, BiTFiT-Add 87.3, full 88.38.",
        "§3.4",
        "within 1 point, by our own recipe",
        _celeba,
        "vision",
        "GPU hours, and CelebA",
        {"model": ["resnet18"], "task": ["celeba"], "method": [method for (method,) in CELEBA], "budget": [8]},
    ),
    Claim(
        "bitfit-12",
        "GhostClip costs 10/6 and BiTFiT 4/6 of non-private full training, and the counts predict the time.",
        "the authors' reply to the reviews",
        "counted FLOPs within 10% (our GhostClip skips a product, so 8/6 will do), and times within 25% of them",
        _counts_predict_time,
        "methods",
        "one GPU",
        ON_ROBERTA | {"method": (BITFIT, GHOST)},
    ),
]

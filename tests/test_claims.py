"""Each verdict follows from the runs: made-up runs that bear a claim out, and the same with one figure changed."""

from itertools import product

import pytest

from dpbench.report.claims import CLAIMS, bitfit, bsr, lmo
from dpbench.report.runs import frame
from dpbench.report.verdicts import CONTRADICTED, NOT_RUN, REDUCED, REPRODUCED, judge

BY_ID = {claim.id: claim for claim in CLAIMS}
RUN = {"hardware": "a GPU", "gpu": True, "recipe": True, "engine": "dpbench", "noise": "Gaussian", "amplified": True}
COSTS = {"DP-BiTFiT": 4, "DP full": 7, "GhostClip": 10, "per-example": 12, "DP-LoRA": 12, "DP-Adapter": 12}


def speeds(models, cost=4, task="synthetic", batch=20, lengths=(64,)):
    """`cost` is DP-BiTFiT's, where non-private full fine-tuning's is 6."""
    for model, length, (method, own) in product(models, lengths, (COSTS | {"DP-BiTFiT": cost}).items()):
        plain = 4 if method == "DP-BiTFiT" else 6
        names = {"model": model, "task": task, "batch": batch, "method": method, "length": length, "series": model}
        costs = dict.fromkeys(("flops", "step_s", "peak_tensor_bytes"), own)
        costs |= {f"nonprivate.{name}": plain for name in costs} | {
            "examples_per_s": 1 / own,
            "speed_ratio": plain / own,
        }
        yield RUN | names | costs | {"job": "speed", "work": f"{model} {length}", "batch_size": 20}


def trained(model, task, score, metric="accuracy", **others):
    sizes = {"examples": 50000, "epochs": 10, "eval_examples": 10**5, "parameters": 1 + ("large" in model), "seed": 0}
    names = {"job": "train", "model": model, "task": task, "work": f"{model} {task}", "series": task, "metrics": {}}
    return RUN | sizes | names | {metric: score / 100, "method": "DP-BiTFiT", "budget": 8, "pretrained": True} | others


def noises(gain, metric="accuracy", curve=False):
    for model, task, noise in product(lmo.MODELS, bitfit.TASKS, ("released LMO", "Gaussian")):
        pace = 1 + gain * (noise != "Gaussian")
        points = [{"step": step, "accuracy": 0.5 + 0.03 * min(10, step * pace)} for step in range(11 * curve)]
        yield trained(model, task, 60 + pace, metric, noise=noise, batch=2048, metrics={"curve": points})


def convnets(scores, seeds=1, **others):
    common = {"method": "DP full", "budget": 9, "batch": 500} | others
    return [
        trained("convnet", "cifar10", scores[each], noise=each, seed=seed, **common)
        for each in scores
        for seed in range(seeds)
    ]


def analysed(job, **rows):
    return [
        RUN | {"job": job, "gpu": False, "hardware": "a CPU", "steps": {"lmo": 192, "bsr": 2000}[job], "metrics": rows}
    ]


def errors(sizes=(200, 2000), **kinds):
    """Each kind's error, at the first size and at the second."""
    fixed = {"separation": 100, "decay": 1, "lower_bound": 1}
    return [
        fixed | {"kind": kind, "steps": steps, "error": each}
        for kind in kinds
        for steps, each in zip(sizes, kinds[kind])
    ]


def repeated(error):
    return analysed("bsr", errors=errors(bsr=(1.2, error), aof=(1.1, 1.1), identity=(9, 9), workload=(9, 9)))


def released(epsilon):
    epsilons = dict.fromkeys(("scalar_run_epsilon", "limit_epsilon", "bound_epsilon"), epsilon)
    return analysed("lmo", released=[epsilons | {"reading": "mean"}])


def notebook(off):
    runs = convnets(bsr.NOTEBOOK | {"BISR": 48.61 + off}, amplified=False, batch=512, examples=40000)
    return runs + analysed("bsr", notebook=[{"sensitivity": each} for each in bsr.NOTEBOOK_SENSITIVITIES])


# From one figure to runs; a value that bears the claim out; and one that does not.
CASES = {
    "bitfit-1": (
        lambda factor: [
            RUN
            | {
                "job": "count",
                "method": "DP-BiTFiT",
                "model": model,
                "pretrained_parameters": 100,
                "pretrained_biases": share * factor,
            }
            for model, share in bitfit.BIAS_SHARES.items()
        ],
        1.09,
        1.11,
    ),
    "bitfit-2": (lambda cost: speeds(("roberta-base", "resnet50"), cost, lengths=bitfit.LENGTHS), 4.3, 4.5),
    "bitfit-3": (lambda cost: speeds(bitfit.GPTS, cost), 4.4, 4.5),
    "bitfit-4": (lambda cost: speeds(bitfit.GPTS + bitfit.RESNETS, cost, batch="max"), 6, 6.2),
    "bitfit-5": (lambda cost: speeds(["roberta-large"], cost, "qqp"), 7, 7.1),
    "bitfit-6": (lambda cost: speeds(["roberta-large"], cost, "mnli"), 4.4, 4.5),
    "bitfit-7": (lambda off: [trained(*key, score + off) for key, score in bitfit.GLUE.items()], -0.9, -1.3),
    "bitfit-8": (
        lambda off: [trained(*key, "e2e", score + off, "bleu") for key, score in bitfit.E2E.items()],
        1.9,
        -2.1,
    ),
    "bitfit-9": (
        lambda gap: [
            trained(model, task, 90 - behind * (method == "DP-BiTFiT"), method=method)
            for (model, behind), task, method in product(zip(bitfit.ROBERTAS, (2, gap)), bitfit.TASKS, COSTS)
        ],
        1,
        3,
    ),
    "bitfit-10": (
        lambda off: [
            trained(*key[:2], score + off, budget=key[2], method=method)
            for (key, score), method in product(bitfit.CIFAR.items(), ("DP-BiTFiT", "DP full", "DP last layer"))
        ],
        -0.9,
        -1.3,
    ),
    "bitfit-11": (
        lambda off: [trained("resnet18", "celeba", score + off, method=key) for (key,), score in bitfit.CELEBA.items()],
        0.9,
        -1.3,
    ),
    "bitfit-12": (lambda cost: speeds(["roberta-large"], cost), 4.3, 4.5),
    "lmo-1": (
        lambda epsilon: [*released(epsilon), trained("roberta-large", "sst2", 92, noise="LMO", budget=0.3)],
        0.32,
        0.34,
    ),
    "lmo-2": (
        lambda off: analysed(
            "lmo",
            reduction=[
                {"set": "plotted", "label": label, "as_published": (share + off) / 100, "whole_run": -1}
                for label, share in lmo.REDUCTIONS.items()
            ],
        ),
        0.9,
        1.1,
    ),
    "lmo-3": (noises, 5.1, 4),
    "lmo-4": (
        lambda score: [
            trained("roberta-large", "sst2", each, noise=noise, budget=budget, batch=2048)
            for each, noise, budget in ((score, "LMO", 0.16), (90, "Gaussian", 1.4))
        ],
        90.1,
        89,
    ),
    "lmo-5": (lambda gain: noises(gain, curve=True), 1, 0.1),
    "lmo-6": (
        lambda score: [
            trained("gpt2", "e2e", each, "cider", noise=noise, budget=0.2)
            for each, noise in ((score, "LMO"), (100, "Gaussian"))
        ],
        126,
        124,
    ),
    "lmo-7": (lambda score: [trained("llama2-7b", "sst2", score, noise="LMO", budget=1)], 81, 79),
    "bsr-1": (lambda off: analysed("bsr", root=[{"residual": off, "setup_s": 1, "steps": 10**4}]), 1e-10, 1e-8),
    "bsr-2": (
        lambda off: analysed("bsr", sensitivities=[{"formula": 1 - off, "brute_force": 1, "patterns": 9}]),
        1e-10,
        1e-8,
    ),
    "bsr-3": (
        lambda last: analysed("bsr", growth=errors(sqrt=(1, last), identity=(2, 9), workload=(2, 9))),
        1.04,
        1.06,
    ),
    "bsr-4": (repeated, 1.9, 2.1),
    "bsr-5": (repeated, 1.37, 1.38),
    "bsr-6": (
        lambda time: [
            RUN | {"job": "factorize", "noise": "AOF", "method": "lbfgs", "steps": 700, "bands": 100, "setup_s": time}
        ],
        9000,
        8000,
    ),
    "bsr-7": (lambda score: convnets({"BSR": score, "AOF": 50}, seeds=5, amplified=False), 48.1, 47),
    "bsr-8": (notebook, -2.9, -3.6),
    "bsr-9": (
        lambda last: analysed(
            "bsr", sixteen_bands=errors((64, 16384), bsr=(1.1, 1.25), normalised=(1.02, last), aof=(1, 1))
        ),
        1.002,
        1.004,
    ),
    "bsr-10": (lambda score: convnets({"Gaussian": 45, "BSR": 50, "BISR": score}), 52.1, 51),
}


def verdict(name, rows):
    return judge(BY_ID[name], frame(rows))[0].verdict


def test_the_ledger_has_every_claim_once():
    counts = {"bitfit": 12, "lmo": 7, "bsr": 10}
    assert [claim.id for claim in CLAIMS] == [
        f"{paper}-{each + 1}" for paper in counts for each in range(counts[paper])
    ]


@pytest.mark.parametrize("name", BY_ID)
def test_each_verdict_can_flip(name):
    rows, good, bad = CASES[name]
    assert verdict(name, rows(good)) == REPRODUCED
    assert verdict(name, rows(bad)) == CONTRADICTED
    assert verdict(name, []) == NOT_RUN


@pytest.mark.parametrize("name", BY_ID)
def test_a_cpu_or_a_shorter_run_is_never_the_papers(name):
    rows, good, _ = CASES[name]
    assert verdict(name, [row | {"recipe": False} for row in rows(good)]) in (REDUCED, NOT_RUN)
    if any(row["job"] in ("speed", "train") for row in rows(good)):
        assert verdict(name, [row | {"gpu": False, "hardware": "a CPU"} for row in rows(good)]) == REDUCED


def test_part_of_a_table_is_a_reduced_scale():
    assert verdict("bitfit-7", CASES["bitfit-7"][0](0)[:-1]) == REDUCED


def test_too_few_test_rows_decide_nothing():
    for score in (48, 56):
        assert verdict("bsr-10", convnets({"Gaussian": 45, "BSR": 50, "BISR": score}, eval_examples=100)) == NOT_RUN


def test_runs_on_two_machines_are_never_compared():
    rows = [row | {"hardware": row["method"]} for row in speeds(["roberta-large"], task="qqp")]
    assert verdict("bitfit-5", rows) == NOT_RUN

"""`job=bsr`: the analyses of BSR's paper and of its reviews. docs/correlated-noise.md describes each."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, pairwise, product
from typing import Any

import numpy as np
from numpy.linalg import norm
from scipy.signal import convolve

from dpbench.privacy.factorizations.factorize import factorize
from dpbench.privacy.factorizations.strategies import Banded
from dpbench.privacy.planning import plan
from dpbench.settings import Settings

NO_RELEASE = "none: these analyses use no data"
WORKLOADS = ((1.0, 0.0), (0.999, 0.0), (1.0, 0.9))  # weight decay α and momentum β
CLOSED_FORMS = ("identity", "workload", "sqrt", "bsr")
EPOCHS = 20  # of the longest run, so that 2,000 steps have the paper's separation of 100
SMALL_STEPS = 12  # for trying every pattern

Rows = Iterator[dict[str, Any]]


def run(settings: Settings) -> dict[str, Any]:
    steps = settings.steps
    assert steps
    analyses = {
        "root": _root(5 * steps),
        "sensitivities": _sensitivities(),
        "notebook": _notebook(),
        "errors": _errors(steps),
        "growth": _growth(steps),
        "bands": _bands(steps // 4),
        "sixteen_bands": _sixteen_bands(8 * steps),
        "amplified": _amplified(steps // 2),
        "schedules": _schedules(steps // 2),
    }
    metrics = {name: list(rows) for name, rows in analyses.items()}
    return {"metrics": metrics, "privacy": {"epsilon": None, "delta": None, "accountant": NO_RELEASE}}


def _row(kind: str, **options: Any) -> dict[str, Any]:
    found = factorize(kind, **options)
    return {"kind": kind, **options, "error": found.error, "lower_bound": found.lower_bound}


def _root(steps: int) -> Rows:
    for decay, momentum in WORKLOADS:
        start = time.perf_counter()
        found = factorize("bsr", steps=steps, bands=steps, decay=decay, momentum=momentum)
        root, _, seconds = found.strategy.coefficients, found.error, time.perf_counter() - start  # type: ignore[attr-defined]
        powers = np.arange(1, steps + 1)
        column = (decay**powers - momentum**powers) / (decay - momentum)
        residual = float(np.abs(convolve(root, root)[:steps] - column).max() / column.max())
        yield {"decay": decay, "momentum": momentum, "steps": steps, "residual": residual, "setup_s": seconds}


def _sensitivities() -> Rows:
    """CᵀC has no negative entry, so equal unit gradients are the worst for every pattern."""
    for (decay, momentum), bands, (separation, most) in product(WORKLOADS, (2, 5, SMALL_STEPS), ((2, 6), (3, 2))):
        options: dict[str, Any] = {"decay": decay, "momentum": momentum, "bands": bands, "separation": separation}
        found = factorize("bsr", steps=SMALL_STEPS, participations=most, **options)
        subsets = (each for count in range(most) for each in combinations(range(SMALL_STEPS), count + 1))
        patterns = [each for each in subsets if all(later - step >= separation for step, later in pairwise(each))]
        matrix = found.matrix()
        worst = max(float(norm(matrix[:, each].sum(1))) for each in patterns)
        yield options | {"patterns": len(patterns), "formula": found.sensitivity, "brute_force": worst}


def _notebook() -> Rows:
    for kind in ("identity", "bsr", "bisr"):
        found = factorize(kind, steps=781, separation=78, participations=11, bands=4, momentum=0.9, decay=0.9999)
        yield {"kind": kind, "sensitivity": found.sensitivity}


def _errors(longest: int) -> Rows:
    for (decay, momentum), tenths, once in product(WORKLOADS, (1, 2, 5, 10), (False, True)):
        steps = longest * tenths // 10
        options = {"steps": steps, "separation": steps if once else longest // EPOCHS}
        optimised = ["aof"] * (not once or tenths <= 2)  # with every band, its work grows as steps³
        for kind in [*CLOSED_FORMS, *optimised]:
            yield _row(kind, **options, decay=decay, momentum=momentum)


def _growth(steps: int) -> Rows:
    for decay, factor, kind in product((1.0, 0.99), (1, 10, 100), CLOSED_FORMS[:3]):
        yield _row(kind, steps=steps * factor, decay=decay)


def _bands(steps: int) -> Rows:
    counts = [2**power for power in range(1, (steps - 1).bit_length())]
    for bands, kind in product([*counts, steps], ("bsr", "toeplitz", "bisr", "aof")):
        yield _row(kind, steps=steps, separation=steps, bands=bands)


def _sixteen_bands(least: int) -> Rows:
    """McKenna's Figure 1a, in which an example takes part every 16 steps."""
    longest = 1 << (least - 1).bit_length()
    for steps in (longest // shorter for shorter in (256, 64, 16, 4, 1) if longest > 16 * shorter):
        for kind in ("bsr", "toeplitz", "aof"):
            yield (row := _row(kind, steps=steps, bands=16))
        # His Toeplitz matrix then has its last columns scaled up to the norm of the others.
        found = factorize("toeplitz", steps=steps, bands=16)
        band = found.strategy.coefficients[:, None] * (np.arange(16)[:, None] + np.arange(steps) < steps)  # type: ignore[attr-defined]
        yield row | {"kind": "normalised", "error": replace(found, strategy=Banded(band / norm(band, axis=0))).error}


def _amplified(steps: int) -> Rows:
    """Ten epochs of cyclic Poisson sampling."""
    batches = steps // 10
    counts = [2**power for power in range((batches - 1).bit_length())]
    for epsilon, bands in product((1.0, 9.0), [*counts, batches]):
        sizes: dict[str, Any] = {"examples": 500 * batches, "batch_size": 500, "steps": steps}
        spent = plan(**sizes, epsilon=epsilon, delta=1e-5, noise="bsr", bands=bands).spent(steps)
        yield {"epsilon": epsilon, "steps": steps, "bands": bands, "error": spent["expected_error"]}


def _schedules(steps: int) -> Rows:
    for schedule, kind in product(("constant", "linear"), ("identity", "bsr", "bisr", "blt", "toeplitz", "aof")):
        yield _row(kind, steps=steps, separation=steps // 10, schedule=schedule)

"""`job=lmo`: the analyses of LMO-DP's paper, and what its noise guarantees. docs/lmo.md describes each."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import combinations, product
from typing import Any

from dpbench.privacy.accounting import calibrate, gaussian_bound
from dpbench.privacy.lmo import search
from dpbench.privacy.lmo.coverage import NOISES, least_distances
from dpbench.privacy.lmo.family import Mixture
from dpbench.privacy.lmo.published import PLOTTED, READINGS, TRAINED, read
from dpbench.privacy.lmo.scalar import formula_epsilon, pld_epsilon, pure_epsilon
from dpbench.settings import Settings

PARTS = {"gamma": ("gamma",), "exponential": ("exponential",), "uniform": ("floor", "width")}
NO_RELEASE = "none: these analyses use no data"

Rows = Iterator[dict[str, Any]]


def run(settings: Settings) -> dict[str, Any]:
    delta, epsilon = settings.privacy.delta, settings.privacy.epsilon
    assert delta and settings.steps and settings.task.train_examples
    rate, targets = settings.batch_size / settings.task.train_examples, [epsilon] if epsilon else list(TRAINED)
    start = time.perf_counter()
    points, _ = search.grid(delta)
    metrics = {
        "grid_points": len(points),
        "grid_s": time.perf_counter() - start,
        "released": list(_released(rate, settings.steps, delta)),
        "reduction": list(_reduction(delta)),
        "search": list(_searches(targets, delta)),
        "least_noise": list(_least_noise(targets, rate, settings.steps, delta)),
        "ablation": list(_ablation()),
        "coverage": [{"noise": name} | least_distances(noise) for name, noise in NOISES.items()],
    }
    return {"metrics": metrics, "privacy": {"epsilon": None, "delta": None, "accountant": NO_RELEASE}}


def _gaussian_sigma(epsilon: float, delta: float, rate: float = 1.0, steps: int = 1) -> float:
    return calibrate(lambda sigma: gaussian_bound(sigma, rate, steps, delta).epsilon, epsilon)


def _released(rate: float, steps: int, delta: float) -> Rows:
    for reading, label in product(READINGS, TRAINED):
        mixture = Mixture.from_paper(*read(TRAINED[label], reading))
        sigmas = {"limit": mixture.information**-0.5, "bound": 1 / mixture.kappa, "gaussian": mixture.std}
        yield {
            "label": label,
            "reading": reading,
            "std": mixture.std,
            "limit_sigma": sigmas["limit"],
            "bound_sigma": sigmas["bound"],
            **{f"{name}_epsilon": gaussian_bound(sigma, rate, steps, delta).epsilon for name, sigma in sigmas.items()},
            "formula_epsilon": float(formula_epsilon(mixture, delta)),
            "scalar_epsilon": pld_epsilon(mixture, delta),
            "scalar_run_epsilon": pld_epsilon(mixture, delta, rate, steps),
        }


def _reduction(delta: float) -> Rows:
    """The share by which the mean absolute noise, as the released sampler draws it, is below that of Gaussian noise."""
    for (name, sets), label in product({"plotted": PLOTTED, "trained": TRAINED}.items(), TRAINED):
        mixture = Mixture.from_paper(*read(sets[label], "mean"))
        true, size = pld_epsilon(mixture, delta), mixture.absolute_moment(1)
        sigmas = {
            "as_published": math.sqrt(2 * math.log(1.25 / delta)) / label,
            "analytic": _gaussian_sigma(label, delta),
            "at_scalar_epsilon": _gaussian_sigma(true, delta),
            "whole_run": 1 / mixture.kappa,
        }
        row = {"set": name, "label": label, "scalar_epsilon": true, "mean_absolute": size}
        yield row | {against: 1 - size / (sigma * math.sqrt(2 / math.pi)) for against, sigma in sigmas.items()}


def _searches(targets: list[float], delta: float) -> Rows:
    for epsilon in targets:
        found = {
            "grid, largest ε": search.on_grid(epsilon, delta, by_usefulness=False),
            "grid, most useful": search.on_grid(epsilon, delta, by_usefulness=True),
            "continuous": search.most_useful(epsilon, delta),
        }
        for method, mixture in found.items():
            row = {"target": epsilon, "method": method}
            if mixture:
                row |= {"formula_epsilon": float(formula_epsilon(mixture, delta))}
                row |= {"usefulness": float(search.usefulness(mixture))} | asdict(mixture)
            yield row


def _least_noise(targets: list[float], rate: float, steps: int, delta: float) -> Rows:
    """Standard deviations at the same true ε, for one number released once and for the run's gradients."""
    best = search.least_noise()
    for epsilon in targets:
        sigma = _gaussian_sigma(epsilon, delta, rate, steps)
        yield {
            "target": epsilon,
            "scalar_lmo_std": search.scaled_to(best, pure_epsilon, epsilon).std,
            "scalar_gaussian_std": _gaussian_sigma(epsilon, delta),
            "run_lmo_std": sigma * best.std * best.kappa,
            "run_gaussian_std": sigma,
        }


def _ablation() -> Rows:
    """Each trained set with some parts left out, and scaled so that one scalar release costs its label."""
    for label, count in product(TRAINED, (1, 2, 3)):
        for kept in combinations(PARTS, count):
            dropped = {term: 0.0 for part in PARTS.keys() - kept for term in PARTS[part]}
            mixture = search.scaled_to(replace(Mixture.from_paper(*TRAINED[label]), **dropped), pure_epsilon, label)
            yield {
                "label": label,
                "parts": "+".join(kept),
                "usefulness": float(search.usefulness(mixture)),
                "mean_absolute": mixture.absolute_moment(1),
                "std_over_gaussian": mixture.std * mixture.kappa,
            }

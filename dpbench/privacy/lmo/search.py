"""Finds the member of the family that is best by some measure: on the paper's grid, or by a continuous optimiser."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cache
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy.optimize import brentq, minimize

from dpbench.privacy.lmo.family import Mixture
from dpbench.privacy.lmo.scalar import formula_epsilon

WEIGHTS = [tenths / 10 for tenths in range(1, 10)]
GAMMAS = [(2, 1), (2, 2), (2, 3), (1, 5), (0.5, 9), (1, 7.5), (1, 0.5)]  # k, θ
RATES = [0.1, 0.5, 1, 5]
INTERVALS = [(0, 1), (1, 2)]
START = Mixture(1.0, 2.0, 1.0, 1.0, 1.0)
TERMS = ("gamma", "exponential", "width", "floor")
REACH = 12.0  # of the optimiser, in the logarithm of each parameter
AS_GOOD = 1e-6


def usefulness(mixture: Mixture) -> Any:
    """The paper's measure: P(|X| ≤ 0.9)."""
    return -np.expm1(mixture.log_mgf(-0.9))


@cache
def grid(delta: float) -> tuple[np.ndarray, np.ndarray]:
    """The paper's points [n, 8], with λ as a rate, and the ε that its formula gives each."""
    choices = product(product(WEIGHTS, repeat=3), GAMMAS, RATES, INTERVALS)
    points = np.array([(*weights, *gamma, rate, *interval) for weights, gamma, rate, interval in choices])
    pieces = (Mixture.from_paper(*piece.T[..., None]) for piece in np.array_split(points, 64))
    return points, np.concatenate([formula_epsilon(piece, delta) for piece in pieces])


def on_grid(epsilon: float, delta: float, by_usefulness: bool) -> Mixture | None:
    """Of the points within `epsilon`, the one with the largest ε, or the most useful."""
    points, epsilons = grid(delta)
    merits = usefulness(Mixture.from_paper(*points.T)) if by_usefulness else epsilons
    best = np.where(epsilons <= epsilon, merits, -np.inf).argmax()
    return Mixture.from_paper(*points[best].tolist()) if epsilons[best] <= epsilon else None


def most_useful(epsilon: float, delta: float) -> Mixture | None:
    """Within `epsilon` by the paper's formula. It starts from the grid's best, so it does at least as well."""
    if formula_epsilon(Mixture(floor=math.exp(-REACH)), delta) >= epsilon:
        return None

    def within(mixture: Mixture) -> Mixture:
        return scaled_to(mixture, lambda each: formula_epsilon(each, delta), epsilon)

    start = on_grid(epsilon, delta, by_usefulness=True) or START
    return within(minimise(lambda mixture: -usefulness(within(mixture)), start))


@cache
def least_noise() -> Mixture:
    """The least variance at a given κ, and so at any (ε, δ) of any run."""
    return minimise(lambda mixture: mixture.std * mixture.kappa, START)


def scaled_to(mixture: Mixture, epsilon_of: Callable[[Mixture], float], epsilon: float) -> Mixture:
    unit = mixture.scaled(mixture.mean_rate)
    log_scale = brentq(lambda each: min(epsilon_of(unit.scaled(math.exp(each))) / epsilon, 2) - 1, -12, 24, xtol=1e-10)
    return unit.scaled(math.exp(log_scale + 1e-9))


def minimise(cost: Callable[[Mixture], float], start: Mixture) -> Mixture:
    """By Nelder and Mead's method. A logarithm never reaches zero, so the terms that do not help are dropped after."""

    def member(logs: np.ndarray) -> Mixture:
        return Mixture(*np.exp(logs.clip(-REACH, REACH)).tolist())

    first = np.log(np.maximum(astuple(start), math.exp(-REACH)))
    options = {"initial_simplex": first + np.eye(6, 5), "fatol": AS_GOOD, "xatol": math.inf, "maxfev": 1000}
    found = member(minimize(lambda logs: cost(member(logs)), first, method="Nelder-Mead", options=options).x)
    simpler = [
        replace(found, **dict.fromkeys(dropped, 0.0))
        for count in (3, 2, 1, 0)
        for dropped in combinations(TERMS, count)
    ]
    costs = [cost(each) for each in simpler]
    best = next(each for each, own in zip(simpler, costs) if own <= min(costs) + AS_GOOD)
    return best if best.gamma else replace(best, shape=1.0)

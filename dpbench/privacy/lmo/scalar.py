"""What LMO noise guarantees for one number that an example moves by at most 1. A gradient is not that."""

import math
from typing import Any

import numpy as np

from dpbench.privacy.accounting import ROUNDING
from dpbench.privacy.lmo.family import Mixture

ORDERS = np.arange(2, 129)
LOSSES = 2**12  # grid points on each side of zero
FAR = 1e12


def formula_epsilon(mixture: Mixture, delta: float) -> Any:
    """The paper's bound on one release, over the orders where M is finite. Arrays need a last axis of length 1."""
    order = ORDERS
    sides = np.log(order) + mixture.log_mgf(order - 1.0), np.log(order - 1) + mixture.log_mgf(-1.0 * order)
    divergences = (np.logaddexp(*sides) - np.log(2 * order - 1)) / (order - 1)
    return (divergences + np.log1p(-1 / order) - np.log(delta * order) / (order - 1)).min(-1)


def pure_epsilon(mixture: Mixture) -> float:
    """Exact for one release at δ = 0: the loss is largest at the density's peak."""
    return float(_loss(mixture, 0.0))


def pld_epsilon(mixture: Mixture, delta: float, rate: float = 1.0, steps: int = 1) -> float:
    """A tight upper bound for `steps` releases, each of which holds the example with probability `rate`."""
    from dp_accounting.pld.pld_pmf import create_pmf_pessimistic_connect_dots_fixed_gap as connect_dots
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

    largest = math.log1p(rate * math.expm1(pure_epsilon(mixture)))
    if delta < ROUNDING * steps:
        return steps * largest
    grid = largest / LOSSES
    epsilons = grid * np.arange(-LOSSES, LOSSES + 1)
    removal = -np.expm1(epsilons)
    reachable = removal < rate
    removal[reachable] = rate * _hockey_stick(mixture, np.log1p(-removal[reachable] / rate))
    possible = epsilons < -math.log1p(rate * math.expm1(-pure_epsilon(mixture)))  # beyond, there is only rounding
    curves = removal, _mirrored(epsilons, removal[::-1]) * possible
    step = PrivacyLossDistribution(*(connect_dots(grid, -LOSSES, LOSSES, _falling(each)) for each in curves))
    return min(steps * largest, float(step.self_compose(steps).get_epsilon_for_delta(delta)))


def _falling(deltas: np.ndarray) -> np.ndarray:
    """Evens out rounding, upwards."""
    return np.maximum.accumulate(deltas[::-1])[::-1].clip(0, 1)


def _loss(mixture: Mixture, x: Any) -> Any:
    return mixture.log_density(x) - mixture.log_density(x - 1)


def _mirrored(epsilons: np.ndarray, opposite: np.ndarray) -> np.ndarray:
    """δ(ε) of Q against P, from δ(−ε) of P against Q."""
    return np.exp(epsilons) * opposite - np.expm1(epsilons)


def _hockey_stick(mixture: Mixture, epsilons: np.ndarray) -> np.ndarray:
    """δ(ε) of X against X + 1. The loss rises up to 0 and then falls, so it exceeds |ε| on one interval about 0."""
    level, ends = np.abs(epsilons), []
    for sign, limit in ((-1, FAR), (1, 0.5)):
        inside, outside = np.zeros_like(level), np.full_like(level, math.log1p(limit))
        for _ in range(48):
            middle = (inside + outside) / 2
            above = _loss(mixture, sign * np.expm1(middle)) > level
            inside, outside = np.where(above, middle, inside), np.where(above, outside, middle)
        ends.append(sign * np.expm1(inside))
    own, other = (mixture.tail(shift - ends[1]) - mixture.tail(shift - ends[0]) for shift in (0, 1))
    deltas = own - np.exp(level) * other
    return np.where(epsilons < 0, _mirrored(epsilons, deltas), deltas)

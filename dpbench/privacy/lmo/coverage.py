"""How near the family comes to other noises. Each is symmetric, and scaled to a mean absolute value of 1."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import xlogy

from dpbench.privacy.lmo.family import Mixture
from dpbench.privacy.lmo.search import START, minimise

NOISES = {
    "laplace": stats.laplace(),
    "gaussian": stats.norm(scale=math.sqrt(math.pi / 2)),
    "logistic": stats.logistic(scale=1 / math.log(4)),
    "student-3": stats.t(3, scale=math.pi / math.sqrt(12)),
    "uniform": stats.uniform(-2, 4),
}
# Cells of the positive half-line, one of which ends where the uniform noise does.
EDGES = np.concatenate([np.linspace(0, 4, 400, endpoint=False), np.geomspace(4, 4000, 400)])
POINTS, WIDTHS = (EDGES[1:] + EDGES[:-1]) / 2, np.diff(EDGES)


def distances_from(noise: Any) -> dict[str, Callable[[Mixture], float]]:
    density, tail = noise.pdf(POINTS), noise.sf(POINTS)

    def integral(values: np.ndarray) -> float:
        return float(2 * values @ WIDTHS)

    return {
        "kl": lambda mixture: integral(xlogy(density, density) - density * mixture.log_density(POINTS)),
        "l2": lambda mixture: math.sqrt(integral((density - np.exp(mixture.log_density(POINTS))) ** 2)),
        "earth_movers": lambda mixture: integral(np.abs(tail - mixture.tail(POINTS))),
    }


def least_distances(noise: Any) -> dict[str, float]:
    """To the nearest member that the optimiser finds, for each measure anew."""
    start = START.scaled(START.mean_rate)
    return {name: distance(minimise(distance, start)) for name, distance in distances_from(noise).items()}

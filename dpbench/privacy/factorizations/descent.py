"""L-BFGS, stopped by an estimate of the gap to the optimum."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

LEAST_ITERATIONS, MOST_ITERATIONS = 12, 2000
FIRST_STRIDE = 0.01  # SciPy's first step has length 1, which would leave the strategies that have a stable inverse
WORST = 1e3
BLAS = ThreadpoolController()


def descend(
    log_error: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, tolerance: float, memory: int
) -> tuple[np.ndarray, float]:
    """The point reached, and the relative gain of the later half of the iterations, which is the estimate.

    It bounds the gap if doubling the iterations at least halves the gap.
    """
    values: list[float] = []

    def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            value, gradient = log_error(FIRST_STRIDE * point.reshape(start.shape))
        usable = np.isfinite(value) and np.isfinite(gradient).all()
        return (value, FIRST_STRIDE * gradient.ravel()) if usable else (WORST, np.zeros_like(point))

    def gap() -> float:
        return float(np.expm1(values[len(values) // 2] - values[-1])) if values else 0.0

    def watch(intermediate_result: Any) -> None:
        values.append(intermediate_result.fun)
        if len(values) >= LEAST_ITERATIONS and gap() < tolerance:
            raise StopIteration

    options = {"maxcor": memory, "maxiter": MOST_ITERATIONS, "maxls": 50, "ftol": 1e-13, "gtol": 0}
    # NumPy and SciPy each bring a BLAS, whose idle threads spin and hold up the other's.
    with BLAS.limit(limits=1, user_api="blas"):
        found = minimize(
            scaled, start.ravel() / FIRST_STRIDE, jac=True, method="L-BFGS-B", callback=watch, options=options
        )
    return FIRST_STRIDE * found.x.reshape(start.shape), gap()

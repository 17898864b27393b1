"""The approximately optimal factorization: the banded C with unit columns that has the least ‖A·C⁻¹‖_F."""

import warnings

import numpy as np

from dpbench.errors import UsageError
from dpbench.privacy.factorizations.bands import energy_and_gradient
from dpbench.privacy.factorizations.descent import descend
from dpbench.privacy.factorizations.sensitivity import Pattern
from dpbench.privacy.factorizations.strategies import Banded
from dpbench.privacy.factorizations.toeplitz import best_banded
from dpbench.privacy.factorizations.workloads import Workload

TOLERANCE, MEMORY = 1e-3, 8


def by_lbfgs(workload: Workload, bands: int) -> tuple[Banded, float]:
    """With the estimated gap. The problem is convex in CᵀC, so it has no other local optimum."""
    inside = np.arange(bands)[:, None] + np.arange(workload.steps) < workload.steps

    def log_error(point: np.ndarray) -> tuple[float, np.ndarray]:
        norms = np.linalg.norm(point, axis=0)
        band = point / norms
        energy, gradient = energy_and_gradient(band, workload)
        gradient *= inside
        gradient -= band * np.einsum("ji,ji->i", band, gradient)
        return float(np.log(energy)) / 2, gradient / (2 * energy * norms)

    steady = Workload(workload.steps, workload.momentum, workload.decay)
    start = best_banded(steady, Pattern(workload.steps, 1), bands, 10 * TOLERANCE)[0].coefficients[:, None] * inside
    point, gap = descend(log_error, start / np.linalg.norm(start, axis=0), TOLERANCE, MEMORY)
    return Banded(point / np.linalg.norm(point, axis=0)), gap


def by_scs(workload: Workload, bands: int, time_limit_s: float) -> Banded:
    """As Kalinin and Lampert (2024) solve it: a semidefinite program for S = CᵀC, then a floor on S's eigenvalues.

    The floor can break both constraints, so C comes back with all its bands.
    """
    try:
        import cvxpy
    except ModuleNotFoundError as error:
        raise UsageError("solver=scs needs CVXPY; pip install '.[scs]' in the checkout") from error
    steps = workload.steps
    gram, (rows, columns) = cvxpy.Variable((steps, steps), symmetric=True), np.triu_indices(steps, bands)
    constraints = [cvxpy.diag(gram) == 1] + ([gram[rows, columns] == 0] if len(rows) else [])
    problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.matrix_frac(workload.apply(np.eye(steps)), gram)), constraints)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an inaccurate solution, which the status tells
        try:
            problem.solve(solver=cvxpy.SCS, time_limit_secs=time_limit_s)
        except cvxpy.SolverError:
            gram.value = None
    if gram.value is None or problem.status != cvxpy.OPTIMAL:
        raise UsageError(f"SCS did not converge within {time_limit_s:g} s; raise time_limit_s, or use solver=lbfgs")
    values, vectors = np.linalg.eigh(np.asarray(gram.value, dtype=float))
    floored = vectors * values.clip(min=steps**-0.5) @ vectors.T
    strategy = np.linalg.cholesky(floored[::-1, ::-1]).T[::-1, ::-1]
    return Banded(np.stack([np.pad(strategy.diagonal(-lag), (0, lag)) for lag in range(steps)]))

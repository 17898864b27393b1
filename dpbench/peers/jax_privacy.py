"""JAX Privacy's optimisers at their defaults. What they return is scored by the code that scores ours."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dpbench.errors import UsageError
from dpbench.peers.packages import package_of
from dpbench.privacy.factorizations.factorize import Factorization
from dpbench.privacy.factorizations.strategies import Banded, BandedToeplitz, Strategy


def solver(own: Factorization) -> Callable[[], Factorization]:
    """For the problem that `own` solves. A call includes JAX's compilation, which depends on the problem's size."""
    workload, bands = own.workload, own.bands
    if own.kind not in ("aof", "toeplitz") or workload.momentum or workload.decay < 1 or workload.rates is not None:
        raise UsageError(
            "engine=jax-privacy is set up for noise=aof or toeplitz, without momentum, decay or a schedule"
        )
    library = package_of("jax-privacy").matrix_factorization

    def solve() -> Factorization:
        strategy: Strategy
        if own.kind == "toeplitz":
            coefficients = library.toeplitz.optimize_banded_toeplitz(workload.steps, bands)
            strategy = BandedToeplitz(np.asarray(coefficients, dtype=float), workload.steps)
        else:
            band = np.asarray(library.banded.optimize(workload.steps, bands=bands).params, dtype=float).T
            band = band * (np.arange(bands)[:, None] + np.arange(workload.steps) < workload.steps)
            strategy = Banded(band / np.linalg.norm(band, axis=0))
        return replace(own, strategy=strategy, gap=None)

    return solve

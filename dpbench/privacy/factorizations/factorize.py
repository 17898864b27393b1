"""`dpbench.factorize`."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpbench.errors import UsageError, require_count, require_positive
from dpbench.privacy.factorizations import aof, toeplitz
from dpbench.privacy.factorizations.kinds import BLT_BUFFERS, MOST_BLT_BUFFERS, MOST_MATRIX_STEPS, check_size
from dpbench.privacy.factorizations.sensitivity import Pattern, Sensitivity
from dpbench.privacy.factorizations.strategies import BandedInverse, BandedToeplitz, Strategy
from dpbench.privacy.factorizations.workloads import Schedule, Workload, relative_rates


@dataclass(frozen=True, eq=False)
class Factorization:
    kind: str
    strategy: Strategy
    workload: Workload
    pattern: Pattern
    gap: float | None = None  # an optimiser's estimate of how far, relatively, `error` is above its kind's least

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return self.strategy.sensitivity(self.pattern)

    @property
    def sensitivity(self) -> float:
        return math.sqrt(self._sensitivity.squared)

    @property
    def sensitivity_is_exact(self) -> bool:
        """Otherwise `sensitivity` is an upper bound."""
        return self._sensitivity.exact

    @property
    def bands(self) -> int:
        return self.strategy.bands

    @cached_property
    def error(self) -> float:
        """sensitivity · ‖A·C⁻¹‖_F / √steps: the root mean square error of an iterate, at a noise multiplier of 1."""
        return self.sensitivity * math.sqrt(self.strategy.energy(self.workload) / self.workload.steps)

    @cached_property
    def lower_bound(self) -> float:
        """On the error of every factorization A = BC.

        The steps split into m patterns, so sensitivity² ≥ ‖C‖_F² / m, and ‖B‖_F·‖C‖_F ≥ ‖A‖_*.
        Also ‖B‖_F · sensitivity ≥ ‖Ax‖, where x marks the steps of any pattern.
        """
        steps, (separation, participations) = self.workload.steps, self.pattern
        patterns = min(steps, separation * math.ceil(steps / (separation * participations)))
        earliest = np.zeros(steps)
        earliest[: separation * participations : separation] = 1
        spread = self.workload.least_nuclear_norm() / math.sqrt(patterns)
        return max(spread, float(np.linalg.norm(self.workload.apply(earliest)))) / math.sqrt(steps)

    def matrix(self) -> np.ndarray:
        """C"""
        if self.workload.steps > MOST_MATRIX_STEPS:
            raise UsageError(f"matrix() is for at most {MOST_MATRIX_STEPS:,} steps; `strategy` holds C in less memory")
        return self.strategy.matrix()


def factorize(
    kind: str,
    *,
    steps: int,
    bands: int | None = None,
    separation: int | None = None,
    participations: int | None = None,
    momentum: float = 0.0,
    decay: float = 1.0,
    schedule: Schedule = "constant",
    buffers: int = BLT_BUFFERS,
    solver: str = "lbfgs",
    time_limit_s: float = 60.0,
) -> Factorization:
    """For an example that takes part at most `participations` times, at steps at least `separation` apart.

    `bands` and `separation` default to each other, and without either the example takes part once.
    """
    given = {"steps": steps, "bands": bands, "separation": separation, "participations": participations}
    for name, count in given.items():
        if count is not None:
            require_count(name, count)
    require_count("buffers", buffers, MOST_BLT_BUFFERS)
    require_positive("time_limit_s", time_limit_s)
    if not (0 <= momentum < 1 and 0 < decay <= 1):
        raise UsageError(f"momentum must lie in [0, 1) and decay in (0, 1], not {momentum:g} and {decay:g}")
    steps = int(steps)  # NumPy's integers would overflow
    separation = int(min(separation or (max(1, steps // participations) if participations else bands or steps), steps))
    bands, most = int(min(bands or separation, steps)), math.ceil(steps / separation)
    pattern = Pattern(separation, int(min(participations or most, most)))
    check_size(kind, steps, bands, not isinstance(schedule, str) or schedule != "constant", solver)
    if kind in ("aof", "toeplitz") and bands > separation and pattern.participations > 1:
        raise UsageError(f"{kind} takes no more bands than the separation of {separation}, not {bands}; or use bsr")

    workload = Workload(steps, momentum, decay, relative_rates(schedule, steps))
    strategy: Strategy
    gap = None
    if kind == "aof" and solver == "scs":
        strategy = aof.by_scs(workload, bands, time_limit_s)
    elif kind == "aof":
        strategy, gap = aof.by_lbfgs(workload, bands)
    elif kind == "toeplitz":
        strategy, gap = toeplitz.best_banded(workload, pattern, bands)
    elif kind == "blt":
        strategy, gap = toeplitz.best_buffered(workload, pattern, buffers)
    elif kind in ("identity", "bsr"):
        strategy = BandedToeplitz(workload.power(0.5, bands if kind == "bsr" else 1), steps)
    elif kind == "workload":
        strategy = BandedInverse(workload.power(-1, min(steps, 3 if momentum else 2)), steps)
    else:
        strategy = BandedInverse(workload.power(-0.5, bands if kind == "bisr" else steps), steps)
    return Factorization(kind, strategy, workload, pattern, gap)

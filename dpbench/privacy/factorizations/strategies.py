"""The forms that the strategy C takes. Step i's noise is row i of C⁻¹Z, for independent draws Z."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import toeplitz

from dpbench.privacy.factorizations import sensitivity
from dpbench.privacy.factorizations.bands import energy_and_gradient
from dpbench.privacy.factorizations.sensitivity import MOST_GRAM_STEPS, MOST_GRAM_WORK, Pattern, Sensitivity
from dpbench.privacy.factorizations.series import padded, reciprocal
from dpbench.privacy.factorizations.workloads import Workload


class Strategy(ABC):
    @property
    @abstractmethod
    def bands(self) -> int:
        """Of C, or of C⁻¹ if that is the banded one."""

    @property
    def buffers(self) -> int:
        """How many vectors of the parameters' size the noise keeps."""
        return self.bands - 1

    def as_drawn(self) -> "Strategy":
        """With the coefficients that float32 noise really uses, where their rounding would be amplified."""
        return self

    @abstractmethod
    def matrix(self) -> np.ndarray: ...

    @abstractmethod
    def sensitivity(self, pattern: Pattern) -> Sensitivity: ...

    @abstractmethod
    def energy(self, workload: Workload) -> float:
        """‖A·C⁻¹‖_F²"""

    @abstractmethod
    def periodic_sums(self, period: int) -> np.ndarray:
        """[steps, period]: for each i, the sum of columns i, i + period, i + 2·period and so on of |C|."""


class Toeplitz(Strategy):
    steps: int

    @property
    @abstractmethod
    def column(self) -> np.ndarray:
        """The first column of C."""

    @property
    @abstractmethod
    def inverse(self) -> np.ndarray:
        """The first column of C⁻¹."""

    def matrix(self) -> np.ndarray:
        return toeplitz(self.column, np.zeros(self.steps))

    def sensitivity(self, pattern: Pattern) -> Sensitivity:
        column = self.column
        found = sensitivity.of_toeplitz(column, self.steps - int(np.argmax(column[::-1] != 0)), pattern)
        if found.exact or self.steps > MOST_GRAM_STEPS or self.steps**2 * pattern.participations > MOST_GRAM_WORK:
            return found
        return min(found, sensitivity.of_any(self.matrix(), pattern))

    def energy(self, workload: Workload) -> float:
        return workload.energy(self.inverse)

    def periodic_sums(self, period: int) -> np.ndarray:
        return toeplitz(sensitivity.earliest_sum(np.abs(self.column), Pattern(period, self.steps)), np.zeros(period))


@dataclass(eq=False)
class BandedToeplitz(Toeplitz):
    coefficients: np.ndarray
    steps: int

    @property
    def bands(self) -> int:
        return len(self.coefficients)

    @property
    def column(self) -> np.ndarray:
        return padded(self.coefficients, self.steps)

    @property
    def inverse(self) -> np.ndarray:
        return reciprocal(self.coefficients, self.steps)

    def row(self, step: int) -> np.ndarray:
        """C[step, step − j] for each band j."""
        return self.coefficients


@dataclass(eq=False)
class BandedInverse(Toeplitz):
    """`coefficients` are those of C⁻¹, so the noise is a moving sum of draws."""

    coefficients: np.ndarray
    steps: int

    @property
    def bands(self) -> int:
        return len(self.coefficients)

    def as_drawn(self) -> Strategy:
        return BandedInverse(_rounded(self.coefficients), self.steps)

    @cached_property
    def column(self) -> np.ndarray:  # type: ignore[override]
        return reciprocal(self.coefficients, self.steps)

    @property
    def inverse(self) -> np.ndarray:
        return padded(self.coefficients, self.steps)


@dataclass(eq=False)
class Buffered(Toeplitz):
    """BLT: c₀ = 1 and cⱼ = Σₘ scalesₘ · decaysₘ^(j − 1), with positive scales."""

    scales: np.ndarray
    decays: np.ndarray
    steps: int

    @property
    def bands(self) -> int:
        return self.steps

    @property
    def buffers(self) -> int:
        return len(self.scales)

    def as_drawn(self) -> Strategy:
        return Buffered(_rounded(self.scales), _rounded(self.decays), self.steps)

    @cached_property
    def powers(self) -> np.ndarray:
        return _powers(self.decays, self.steps - 1)

    @property
    def column(self) -> np.ndarray:
        return np.append(1, self.scales @ self.powers)

    @property
    def inverse(self) -> np.ndarray:
        # The buffers of C⁻¹ evolve by diag(decays) − 1·scalesᵀ, which is similar to this symmetric matrix.
        roots = np.sqrt(self.scales)
        decays, basis = np.linalg.eigh(np.diag(self.decays) - np.outer(roots, roots))
        return np.append(1, -np.square(roots @ basis) @ _powers(decays, self.steps - 1))


def _rounded(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(float)


def _powers(bases: np.ndarray, count: int) -> np.ndarray:
    """[bases, count], as an outer product of short tables, and without the slow numbers that underflow makes."""
    width = int(count**0.5) + 1
    low, high = (bases[:, None] ** (np.arange(width) * stride) for stride in (1, width))
    low, high = (np.where(np.abs(each) < 1e-100, 0, each) for each in (low, high))
    return (high[:, :, None] * low[:, None, :]).reshape(len(bases), -1)[:, :count]


@dataclass(eq=False)
class Banded(Strategy):
    """`band` holds C[i + j, i] at [j, i], and zero where that is past the last step."""

    band: np.ndarray

    @property
    def bands(self) -> int:
        return len(self.band)

    def row(self, step: int) -> np.ndarray:
        lags = np.arange(min(step + 1, self.bands))
        return padded(self.band[lags, step - lags], self.bands)

    def matrix(self) -> np.ndarray:
        return self._scattered(self.band, self.band.shape[1])

    def sensitivity(self, pattern: Pattern) -> Sensitivity:
        if self.bands <= pattern.separation or pattern.participations == 1:
            return sensitivity.of_separate_columns(np.square(self.band).sum(0), pattern)
        return sensitivity.of_any(self.matrix(), pattern)

    def energy(self, workload: Workload) -> float:
        return energy_and_gradient(self.band, workload)[0]

    def periodic_sums(self, period: int) -> np.ndarray:
        return self._scattered(np.abs(self.band), period)

    def _scattered(self, band: np.ndarray, period: int) -> np.ndarray:
        steps = band.shape[1]
        sums, columns = np.zeros((steps, period)), np.arange(steps)
        for lag, values in enumerate(band):
            sums[columns[lag:], columns[: steps - lag] % period] += values[: steps - lag]
        return sums

"""The matrix A that turns a run's gradients into its iterates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft
from scipy.signal import convolve, lfilter

from dpbench.errors import UsageError, require_choice
from dpbench.privacy.factorizations.kinds import SCHEDULES
from dpbench.privacy.factorizations.series import binomial, padded

Schedule = str | Sequence[float] | np.ndarray
WIDEST_RATES = 1e6


def relative_rates(schedule: Schedule, steps: int) -> np.ndarray | None:
    """Each step's learning rate as a share of the highest, or None if they are all the same."""
    if isinstance(schedule, str):
        require_choice("schedule", schedule, SCHEDULES)
        return 1 - np.arange(steps) / steps if schedule == "linear" and steps > 1 else None
    rates = np.asarray(schedule, dtype=float)
    if rates.shape != (steps,) or not np.isfinite(rates).all() or rates.min() < 0 or not rates.any():
        raise UsageError(f"schedule must hold {steps} learning rates, finite, none negative and not all zero")
    # A must have an inverse, so a rate of zero, as at the start of a warm-up, counts as a very small one.
    return None if rates.min() == rates.max() else (rates / rates.max()).clip(min=1 / WIDEST_RATES)


@dataclass(frozen=True, eq=False)
class Workload:
    """SGD: mᵢ = momentum·mᵢ₋₁ + xᵢ and θᵢ = decay·θᵢ₋₁ + ratesᵢ·mᵢ, so that θ = Ax. With `rates`, A is not Toeplitz."""

    steps: int
    momentum: float = 0.0
    decay: float = 1.0
    rates: np.ndarray | None = None

    def apply(self, gradients: np.ndarray) -> np.ndarray:
        """A·x, for each x along the last axis."""
        moments = _accumulate(gradients, self.momentum)
        return _accumulate(moments if self.rates is None else moments * self.rates, self.decay)

    def apply_transposed(self, iterates: np.ndarray) -> np.ndarray:
        moments = _accumulate(iterates[..., ::-1], self.decay)
        return _accumulate(moments if self.rates is None else moments * self.rates[::-1], self.momentum)[..., ::-1]

    def power(self, exponent: float, count: int) -> np.ndarray:
        """The first `count` entries of the first column of A^exponent, at a constant learning rate."""
        return padded(convolve(*(binomial(base, -exponent, count) for base in (self.decay, self.momentum))), count)

    def inverse_bands(self) -> np.ndarray:
        """[3, steps]: A⁻¹[i + j, i] at [j, i]."""
        this = np.ones(self.steps) if self.rates is None else 1 / self.rates
        following = np.append(this[1:], 0)
        return np.stack([this, -self.momentum * this - self.decay * following, self.momentum * self.decay * following])

    def energy(self, column: np.ndarray) -> float:
        """‖A·T‖_F² for the Toeplitz matrix T with this first column."""
        if self.rates is None:
            return float(np.square(self.apply(column)) @ self._repeats)
        return float(column @ self.energy_gradient(column)) / 2

    def energy_gradient(self, column: np.ndarray) -> np.ndarray:
        if self.rates is None:
            return 2 * self.apply_transposed(self.apply(column) * self._repeats)
        return 2 * (self._shifted_gram @ column)

    def independent_error(self) -> float:
        """‖A‖_F / √steps: that of an iterate, under independent noise of variance 1."""
        return (self.energy(padded(np.ones(1), self.steps)) / self.steps) ** 0.5

    def least_nuclear_norm(self) -> float:
        """‖A‖_* ≥ Σ |f*Af| over any orthonormal basis. That of Fourier, shifted half a step, comes close."""
        if self.rates is None:
            diagonals = self.apply(padded(np.ones(1), self.steps)) * self._repeats
        else:
            diagonals = np.zeros(self.steps)
            for step in range(self.steps):
                diagonals[: self.steps - step] += self.apply(np.eye(1, self.steps, step)[0])[step:]
        odd_frequencies = np.abs(fft.rfft(diagonals, 2 * self.steps)[1::2])
        # The negative frequencies mirror these, but for the one that is its own mirror image.
        return float(2 * odd_frequencies.sum() - odd_frequencies[-1] * (self.steps % 2)) / self.steps

    @cached_property
    def _repeats(self) -> np.ndarray:
        return np.arange(self.steps, 0, -1.0)

    @cached_property
    def _shifted_gram(self) -> np.ndarray:
        """Σₖ (AᵀA)[s + k, t + k] at [s, t]."""
        gram = np.empty((self.steps, self.steps))
        for step in reversed(range(self.steps)):
            gram[step] = self.apply_transposed(self.apply(np.eye(1, self.steps, step)[0]))
            if step + 1 < self.steps:
                gram[step, :-1] += gram[step + 1, 1:]
        return gram


def _accumulate(values: np.ndarray, kept: float) -> np.ndarray:
    if kept == 0:
        return values
    return values.cumsum(-1) if kept == 1 else lfilter([1.0], [1.0, -kept], values)

"""Optimised Toeplitz strategies: banded (McKenna, 2024) and buffered (McMahan, Xu and Zhang, 2024)."""

import numpy as np
from scipy import fft
from scipy.special import expit, softmax

from dpbench.privacy.factorizations.descent import descend
from dpbench.privacy.factorizations.sensitivity import Pattern, earliest_sum
from dpbench.privacy.factorizations.strategies import BandedToeplitz, Buffered, Toeplitz
from dpbench.privacy.factorizations.workloads import Workload

TOLERANCE, MEMORY = 1e-4, 30


def _log_error(strategy: Toeplitz, workload: Workload, pattern: Pattern) -> tuple[float, np.ndarray]:
    """Up to a constant, with its gradient in the bands of C. The earliest pattern must be the worst."""
    inverse, bands = strategy.inverse, strategy.bands
    sums = earliest_sum(strategy.column, pattern)
    by_inverse = workload.energy_gradient(inverse)
    energy, squared = inverse @ by_inverse / 2, sums @ sums
    # d(1/c) = −dc/c², so the gradient is a correlation with the square of the inverse.
    size = fft.next_fast_len(2 * workload.steps + bands, real=True)
    by_column = -fft.irfft(fft.rfft(by_inverse, size) * fft.rfft(inverse, size).conj() ** 2, size)[:bands]
    gradient = by_column / (2 * energy) + earliest_sum(sums[::-1], pattern)[::-1][:bands] / squared
    return float(np.log(energy * squared)) / 2, gradient


def best_banded(
    workload: Workload, pattern: Pattern, bands: int, tolerance: float = TOLERANCE
) -> tuple[BandedToeplitz, float]:
    def log_error(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        return _log_error(BandedToeplitz(coefficients, workload.steps), workload, pattern)

    found, gap = descend(log_error, workload.power(0.5, bands), tolerance, MEMORY)
    return BandedToeplitz(found / found[0], workload.steps), gap


def best_buffered(workload: Workload, pattern: Pattern, buffers: int) -> tuple[Buffered, float]:
    """The decays stay in (0, 1) and the scales sum to less than 1, so that the coefficients fall."""

    def strategy_at(point: np.ndarray) -> Buffered:
        return Buffered(softmax(np.append(point[0], 0))[:-1], expit(point[1]), workload.steps)

    def log_error(point: np.ndarray) -> tuple[float, np.ndarray]:
        strategy = strategy_at(point)
        value, by_column = _log_error(strategy, workload, pattern)
        scales, decays = strategy.scales, strategy.decays
        by_scales = strategy.powers @ by_column[1:]
        by_log_decays = scales * (strategy.powers @ (by_column[1:] * np.arange(workload.steps - 1)))
        return value, np.stack([scales * (by_scales - scales @ by_scales), by_log_decays * (1 - decays)])

    memories = np.geomspace(1, max(2, pattern.separation), buffers + 1)[1:]  # in steps
    point, gap = descend(log_error, np.stack([-np.log(memories) / 2, np.log(memories) - 1]), TOLERANCE, MEMORY)
    return strategy_at(point), gap

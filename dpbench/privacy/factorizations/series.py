"""Lower-triangular Toeplitz matrices multiply as the power series of their first columns do."""

import numpy as np
from scipy.signal import lfilter, oaconvolve

DIRECT_WORK = 2**20  # multiplications, below which a plain recurrence beats FFTs


def padded(series: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([series[:count], np.zeros(max(0, count - len(series)))])


def reciprocal(series: np.ndarray, count: int) -> np.ndarray:
    """The first `count` terms of 1 / series, in O(count · log len(series))."""
    series, bands = series[:count], len(series)
    known = count if bands <= 32 else min(count, max(1, DIRECT_WORK // bands))
    inverse = padded(lfilter([1.0], series[:known], padded(np.ones(1), known)), count)
    while known < count:  # Newton's iteration doubles the terms that are known
        more, first = min(known, count - known), max(0, known - bands)
        residual = oaconvolve(series[: known + more], inverse[first:known])[known - first :][:more]
        inverse[known : known + more] = -oaconvolve(inverse[:more], residual)[:more]
        known += more
    return inverse


def binomial(base: float, power: float, count: int) -> np.ndarray:
    """(1 − base·x)^power, without the terms that underflow."""
    if base < 1:
        count = min(count, 1 + int(-700 / np.log(base)) if base else 1)
    index = np.arange(1, count)
    return np.concatenate([[1.0], np.cumprod(base * (index - 1 - power) / index)])

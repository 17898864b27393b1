"""Squared sensitivity: the most that ‖CX‖_F² can be, when X holds one example's gradients, each of norm at most 1.

The example takes part at most `participations` times, in steps that are at least `separation` apart.
"""

from typing import NamedTuple

import numpy as np

MOST_GRAM_STEPS, MOST_GRAM_WORK = 2048, 2**27  # for `of_any`, whose work is steps² × participations


class Pattern(NamedTuple):
    separation: int
    participations: int


class Sensitivity(NamedTuple):
    squared: float
    exact: bool  # otherwise it is an upper bound


def earliest_sum(column: np.ndarray, pattern: Pattern) -> np.ndarray:
    """The sum of a Toeplitz matrix's columns 0, b, 2b and so on, one for each participation."""
    separation, participations = pattern
    sums = np.pad(column, (0, -len(column) % separation)).reshape(-1, separation).cumsum(0)
    sums[participations:] -= sums[:-participations].copy()
    return sums.ravel()[: len(column)]


def of_toeplitz(column: np.ndarray, bands: int, pattern: Pattern) -> Sensitivity:
    """The earliest pattern is the worst if its columns do not overlap, or if the coefficients are non-negative and
    fall (Kalinin and Lampert, 2024, Theorem 2) or rise (each entry of CX then only gains from an earlier step).

    Otherwise, raising |C| entry by entry to such a matrix can only raise the sensitivity.
    """
    apart = bands <= pattern.separation or pattern.participations == 1
    sizes = np.abs(column)
    envelopes = [column] if apart else [np.maximum.accumulate(sizes[::-1])[::-1]]
    if not apart and sizes[-1] >= sizes[0]:
        envelopes.append(np.maximum.accumulate(sizes))
    squared, closest = min(
        (float(np.square(earliest_sum(each, pattern)).sum()), index) for index, each in enumerate(envelopes)
    )
    return Sensitivity(squared, bool(np.abs(envelopes[closest] - column).max() <= 1e-12 * sizes.max()))


def of_separate_columns(squared_norms: np.ndarray, pattern: Pattern) -> Sensitivity:
    """Where no two columns of a pattern overlap."""
    if np.ptp(squared_norms) <= 1e-12 * squared_norms.max():
        most = min(pattern.participations, -(-len(squared_norms) // pattern.separation))
        return Sensitivity(most * float(squared_norms.max()), True)
    return Sensitivity(float(_heaviest(squared_norms, pattern)), True)


def of_any(matrix: np.ndarray, pattern: Pattern) -> Sensitivity:
    """‖CX‖_F² ≤ Σᵢⱼ |CᵀC|ᵢⱼ over the pattern, and each row's part is at most that of the row's own worst pattern.

    Choquette-Choo et al., 2023, (Amplified) Banded Matrix Factorization.
    """
    return Sensitivity(float(_heaviest(_heaviest(np.abs(matrix.T @ matrix), pattern), pattern)), False)


def _heaviest(weights: np.ndarray, pattern: Pattern) -> np.ndarray:
    """The largest sum of non-negative `weights` over any pattern, along the last axis."""
    separation, participations = pattern
    best = np.maximum.accumulate(weights, axis=-1)  # up to each step, with the participations allowed so far
    for _ in range(participations - 1):
        ending = weights.copy()
        ending[..., separation:] += best[..., :-separation]
        best = np.maximum.accumulate(ending, axis=-1)
    return best[..., -1]

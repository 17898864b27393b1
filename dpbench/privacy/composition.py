"""The guarantee of several training runs together."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class RunBudget(NamedTuple):
    """The (ε, δ) that one run spent, without that of any run before it."""

    id: str
    data: str | None  # the fingerprint of its training data, as in its record; None if unknown
    epsilon: float
    delta: float


def compose_runs(runs: Sequence[RunBudget]) -> tuple[float, float]:
    """(Σε, Σδ), by basic composition, which holds for adaptively chosen runs on data that overlaps in any way."""
    return _sum_upward([run.epsilon for run in runs]), min(1.0, _sum_upward([run.delta for run in runs]))


def _sum_upward(values: list[float]) -> float:
    """The least float whose decimal representation is at least the sum of those of `values`."""
    if math.inf in values:
        return math.inf
    exact = sum(Fraction(str(value)) for value in values)
    total = float(exact)
    return total if Fraction(str(total)) >= exact else math.nextafter(total, math.inf)

"""From an attack's error rates to lower bounds on ε."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri

from dpbench.privacy.accounting import gaussian_bound

THRESHOLDS = 256


class Rates(NamedTuple):
    """Of `trials` on each side, the `hits` that a test rightly flags and the `alarms` that it wrongly does."""

    hits: Any
    alarms: Any
    trials: int

    def limits(self, confidence: float) -> tuple[Any, Any]:
        """Clopper and Pearson's: the least rate of hits and the most of alarms, which hold together at `confidence`."""

        def least(count: Any) -> Any:
            return np.where(
                count > 0, betaincinv(np.maximum(count, 1), self.trials - count + 1, (1 - confidence) / 2), 0
            )

        return least(self.hits), 1 - least(self.trials - self.alarms)

    def epsilon(self, delta: float, confidence: float) -> Any:
        """(ε, δ)-privacy means hits ≤ e^ε · alarms + δ, for every test."""
        hits, alarms = self.limits(confidence)
        return np.log(np.maximum((hits - delta) / alarms, 1))

    def shift(self, confidence: float) -> Any:
        """The least μ of Gaussian privacy (Dong, Roth and Su, 2019) that allows these rates."""
        hits, alarms = self.limits(confidence)
        return np.maximum(ndtri(hits) - ndtri(alarms), 0)


def gaussian_epsilon(shift: float, delta: float) -> float:
    """Assumes that the whole trade-off curve is that of two normal distributions."""
    return gaussian_bound(1 / shift, 1.0, 1, delta).epsilon if shift else 0.0


class Tests:
    """Flag a score above a threshold as present, or one below it as absent. The thresholds crowd towards the tails."""

    def __init__(self, absent: np.ndarray, present: np.ndarray) -> None:
        ranks = np.geomspace(1, len(absent), THRESHOLDS).astype(int)
        self._above, self._below = np.sort(absent)[-ranks], np.sort(present)[ranks - 1]

    def flagged(self, scores: np.ndarray, present: bool) -> np.ndarray:
        """[2, tests]: what these scores add to the hits and to the alarms."""
        scores = np.sort(scores)
        above, below = len(scores) - scores.searchsorted(self._above, "right"), scores.searchsorted(self._below)
        none = np.zeros_like(above)
        return np.array([[*above, *none], [*none, *below]] if present else [[*none, *below], [*above, *none]])

"""The audit: some runs choose the attack and its threshold, and fresh runs are scored."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch

from dpbench.audit.attack import Attack, Evidence
from dpbench.audit.bounds import Rates, Tests, gaussian_epsilon
from dpbench.audit.canaries import Canaries
from dpbench.privacy.planning import Plan
from dpbench.privacy.samplers import Fixed, Poisson

PRACTICE_SHARE, MOST_PRACTICE = 0.25, 2**23
LEAST_FITTED = 2**14


def audit(canaries: Canaries, trials: int, confidence: float) -> dict[str, Any]:
    """On at least `trials` present canaries and as many absent ones."""
    plan, evidence = canaries.plan, Evidence(canaries.plan, canaries.width)

    def runs(count: float) -> range:
        return range(math.ceil(count / plan.examples))

    attack = Attack(plan, torch.cat([canaries.observe(False, evidence)[0] for _ in runs(LEAST_FITTED)]))

    def scores(present: bool, count: float) -> Iterator[np.ndarray]:
        return (attack.score(*canaries.observe(present, evidence)).numpy() for _ in runs(count))

    absent, present = (
        np.concatenate(list(scores(side, min(PRACTICE_SHARE * trials, MOST_PRACTICE)))) for side in (False, True)
    )
    tests = Tests(absent, present)
    hits, alarms = tests.flagged(absent, False) + tests.flagged(present, True)
    practice = Rates(hits, alarms, len(absent))
    hits, alarms = reduce(
        np.add, (tests.flagged(each, side) for side in (False, True) for each in scores(side, trials))
    )
    trials = len(runs(trials)) * plan.examples

    def chosen(merits: np.ndarray) -> Rates:
        return Rates(int(hits[merits.argmax()]), int(alarms[merits.argmax()]), trials)

    each = 1 - (1 - confidence) / (1 + _has_gaussian_curve(plan))  # so that the two bounds hold together
    rates, shaped = chosen(practice.epsilon(plan.delta, each)), None
    if _has_gaussian_curve(plan):
        shaped = gaussian_epsilon(float(chosen(practice.shift(each)).shift(each)), plan.delta)
    bounds = {"audited_epsilon": float(rates.epsilon(plan.delta, each)), "gaussian_curve_epsilon": shaped}
    return bounds | rates._asdict() | {"confidence": confidence}


def _has_gaussian_curve(plan: Plan) -> bool:
    """Sampling and LMO noise bend it, and a bound that assumed it could then pass the true ε."""
    sampler = plan.sampler
    unsampled = isinstance(sampler, Fixed) or (isinstance(sampler, Poisson) and sampler.rate == 1)
    return unsampled and plan.lmo is None and plan.noise_scale > 0

"""The learning rate of each step of `job=train`."""

import math
from typing import Any

from dpbench.privacy.planning import Plan
from dpbench.settings import Settings

AGREEMENT = 0.1  # a guess at the norm of a batch's mean clipped gradient, in units of the clipping norm


def sgd_per_adamw(settings: Settings, plan: Plan, numbers: int) -> float:
    """The factor on AdamW's rate at which SGD lets the plan's noise move the `numbers` weights equally far.

    AdamW divides the gradient by the size of its coordinates, which under privacy is mostly that of the noise.
    """
    if not settings.optimizer.match_adamw:
        return 1.0
    shaped = plan.factorization
    assert shaped and settings.privacy.max_norm
    independent = plan.noise_multiplier * shaped.error / shaped.workload.independent_error()
    coordinate = math.hypot(independent / plan.sampler.mean_batch_size, AGREEMENT / math.sqrt(numbers))
    return (1 - settings.optimizer.momentum) / (settings.privacy.max_norm * coordinate)


def group_options(settings: Settings, step: int, steps: int, full_steps: int, factor: float) -> dict[str, Any]:
    options = settings.optimizer
    rate = options.full_lr if step < full_steps else options.lr
    assert rate
    rate *= factor * (1 - step / steps if options.schedule == "linear" else 1)
    # SGD's weight decay passes through the rate and the momentum, where AdamW's does not.
    decay = options.weight_decay * ((1 - options.momentum) / factor if options.match_adamw else 1)
    return {"lr": rate, "weight_decay": decay}

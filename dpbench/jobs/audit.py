"""`job=audit`: an empirical lower bound on the mechanism's ε, and a test of the model's clipping rules."""

import time
from functools import partial
from typing import Any

import numpy as np
import torch

from dpbench.audit.canaries import Canaries
from dpbench.audit.game import LEAST_FITTED, audit
from dpbench.audit.probes import measure_largest_contribution
from dpbench.clipping.batches import Batch
from dpbench.clipping.clipper import Clipper
from dpbench.clipping.rounding import MAX_CONTRIBUTION
from dpbench.jobs import environment
from dpbench.jobs.mechanism import choose_device, make_summer, plan_options
from dpbench.jobs.workload import Workload
from dpbench.privacy.planning import plan
from dpbench.settings import Settings
from dpbench.tasks.examples import MicroBatcher

# Numbers that a step handles and that a run keeps, and that the default trials come to on each side.
STEP_NUMBERS, RUN_NUMBERS, TRIAL_NUMBERS = 2**19, 2**23, 2**28
MATERIALIZED_NUMBERS = 2**21  # every example's gradient spans all the canaries
PROBE_TOKENS = 2  # of a view: one input and one label, so that all of a probe's gradient cancels in one direction


def describe(settings: Settings) -> dict[str, Any]:
    return environment.describe_device(settings, choose_device(settings.device))


def run(settings: Settings) -> dict[str, Any]:
    start, options, steps = time.perf_counter(), settings.audit, settings.steps
    assert options.batches and options.width and steps and settings.privacy.max_norm
    examples = min(STEP_NUMBERS // options.width, RUN_NUMBERS // steps)
    trials = options.trials or TRIAL_NUMBERS // (steps * options.width)
    if settings.clipping.method == "materialize":
        examples = int((MATERIALIZED_NUMBERS * options.batches / options.width) ** 0.5)
        trials = options.trials or examples * max(1, 2**11 // steps)
    batch_size = max(1, min(examples, max(trials, LEAST_FITTED)) // options.batches)
    planned = plan(examples=batch_size * options.batches, batch_size=batch_size, steps=steps, **plan_options(settings))
    device = choose_device(settings.device)
    canaries = Canaries(planned, options.width, settings.privacy.max_norm, partial(make_summer, settings), device)
    metrics = audit(canaries, trials, options.confidence)
    exceeds = max(metrics["audited_epsilon"], metrics["gaussian_curve_epsilon"] or 0) > planned.epsilon
    metrics["largest_contribution"] = contribution = probe_model(settings)
    exceeds = exceeds or (contribution or 0) > MAX_CONTRIBUTION
    metrics |= {"exceeds_reported": exceeds, "audit_s": time.perf_counter() - start}
    return {"metrics": metrics, "privacy": planned.spent(steps)}


def probe_model(settings: Settings) -> float | None:
    """Return the most that a cancelling example adds to the clipped sum of `settings.model`, in clipping norms."""
    if settings.clipping.method == "none" or not settings.audit.probes:
        return None
    workload, rng = Workload(settings), np.random.default_rng(settings.seed)
    clipper, batcher = make_summer(settings, workload.load().module.eval()), MicroBatcher(workload.device)
    assert isinstance(clipper, Clipper)
    workload.check(clipper)

    def draw_example() -> Batch:
        return batcher.serve(workload.task.invent([PROBE_TOKENS], rng), np.arange(1))

    with torch.autocast(workload.device.type, torch.bfloat16, enabled=settings.precision == "bf16"):
        return measure_largest_contribution(clipper, workload.task.loss, draw_example, settings.audit.probes, rng)

"""The plan of a run: its sampler, its noise and its accountant, chosen together."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dpbench.errors import UsageError, require_choice, require_count, require_positive
from dpbench.privacy.accounting import MOST_NOISE, Bound, calibrate
from dpbench.privacy.factorizations.kinds import KINDS, MOST_STEPS, SIZED_BY_BANDS
from dpbench.privacy.keys import Key
from dpbench.privacy.lmo.published import check_released
from dpbench.privacy.rounding import format_guarantee
from dpbench.privacy.samplers import REPEATING, Accountant, Poisson, Sampler, choose_sampler

if TYPE_CHECKING:  # DP-SGD is planned without SciPy's signal processing, which is slow to import
    from dpbench.privacy.factorizations.factorize import Factorization
    from dpbench.privacy.factorizations.workloads import Schedule
    from dpbench.privacy.lmo.shapes import Shape

NOISES = ("gaussian", "lmo", "none", *KINDS)
MOST_REGENERATED = 15  # draws in each step, unless bands are given
MAX_DEFAULT_DELTA = 1e-5
SLOW_PLANNING_S = 5.0
NEIGHBOURS = "one example replaced by a zero gradient; the data set's size is public"


@dataclass(frozen=True)
class Plan:
    """Made by `plan`. Nothing else may pick a sampling rate or a noise scale."""

    examples: int
    batch_size: int
    steps: int
    noise_multiplier: float
    delta: float
    sampler: Sampler
    factorization: "Factorization | None"  # None for DP-SGD
    regenerate: bool
    lmo: "Shape | None"  # None for Gaussian noise
    accountant: Accountant = field(repr=False, compare=False)

    @property
    def sampling_rate(self) -> float:
        """The share of the examples in a batch."""
        return self.sampler.mean_batch_size / self.examples

    @property
    def noise_scale(self) -> float:
        """The factor on a standard normal draw, or on one of `lmo.unit`, in units of the clipping norm."""
        return self.noise_multiplier * (self.factorization.sensitivity if self.factorization else 1)

    @property
    def noise_std(self) -> float:
        """Of one coordinate of one step's fresh draw, in units of the clipping norm."""
        return self.noise_scale * (self.lmo.unit.std if self.lmo else 1)

    @property
    def buffers(self) -> int:
        """How many vectors of the trainable parameters' size the noise keeps between steps."""
        return self.factorization.strategy.buffers if self.factorization and not self.regenerate else 0

    @property
    def epsilon(self) -> float:
        """An upper bound on ε at `delta` for the whole run."""
        return self.spent(self.steps)["epsilon"]

    def spent(self, steps: int) -> dict[str, Any]:
        """The guarantee after `steps` steps, with everything that it assumes."""
        planned = steps <= self.steps or not self.factorization  # a strategy has no rows for further steps
        bound = self.accountant(self.noise_multiplier, steps, self.delta) if planned else Bound(math.inf, "none")
        facts = {"epsilon": bound.epsilon, "delta": self.delta, "accountant": bound.accountant} | self.sampler.facts()
        facts |= {"examples": self.examples, "steps": steps, "noise_multiplier": self.noise_multiplier}
        if shaped := self.factorization:
            facts |= {
                "factorization": shaped.kind,
                "bands": shaped.bands,
                "buffers": self.buffers,
                "sensitivity": shaped.sensitivity,
                "expected_error": self.noise_std / shaped.sensitivity * shaped.error,
            }
        if self.lmo:
            facts |= self.lmo.facts(self.noise_scale) | {"accountant": f"{bound.accountant}, at σ = 1/κ"}
        return facts | {"neighbouring_relation": NEIGHBOURS}

    def sample(self, step: int, key: Key) -> np.ndarray:
        """Indices of the batch of `step`, counted from 0. Every step of a run needs the same `key`."""
        if not 0 <= step < self.steps:
            raise UsageError(f"the plan covers {self.steps} steps and this is step {step + 1}; plan a longer run")
        return self.sampler.sample(step, key)


def plan(
    *,
    examples: int,
    batch_size: int,
    steps: int | None = None,
    epochs: float | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    noise: str = "gaussian",
    sampler: str | None = None,
    bands: int | None = None,
    buffers: int | None = None,
    max_buffers: int | None = None,
    regenerate: bool = False,
    momentum: float = 0.0,
    decay: float = 1.0,
    schedule: "Schedule" = "constant",
    released: float | None = None,
    reading: str = "mean",
) -> Plan:
    """Plans `steps` (or `epochs`) of batches whose expected size is `batch_size`.

    Give `epsilon` or `noise_multiplier`; the other is computed. `delta` defaults to min(1e-5, 1 / (2 · examples)).
    `momentum`, `decay` and `schedule` describe the optimiser that correlated noise is shaped for. They affect only
    the error, never the guarantee. `released` names a set of LMO-DP's parameters by its label, in place of a budget.
    """
    require_choice("noise", noise, NOISES)
    steps = count_steps(examples, batch_size, steps, epochs)
    examples, batch_size = int(examples), int(batch_size)
    delta = min(MAX_DEFAULT_DELTA, 1 / (2 * examples)) if delta is None else delta
    check_budget(epsilon, delta, noise_multiplier)
    check_noise(noise, bands, buffers, regenerate)
    check_released(noise, released, reading, epsilon is not None or noise_multiplier is not None)
    lmo = None
    if noise == "lmo":
        from dpbench.privacy.lmo.shapes import choose_shape

        lmo, own_multiplier = choose_shape(released, reading)
        noise_multiplier = own_multiplier or noise_multiplier
    if noise == "none":
        if noise_multiplier or epsilon not in (None, math.inf):
            raise UsageError("noise='none' means ε = ∞; drop epsilon and noise_multiplier, or use noise='gaussian'")
        noise_multiplier = 0.0
    elif (epsilon is None) == (noise_multiplier is None):
        raise UsageError("give either epsilon or noise_multiplier; the other is computed")

    kind, batches = noise if noise in KINDS else "identity", examples // batch_size
    sampler = choose_sampler(sampler, kind, batches, steps)
    if epochs and sampler in REPEATING:  # a few steps more would cost a whole participation
        steps = count_steps(batches, 1, None, epochs)

    def noise_for(accountant: Accountant, target: float | None = epsilon) -> float:
        if target is None or not 0 < target < math.inf:
            return noise_multiplier or 0.0
        return calibrate(lambda multiplier: accountant(multiplier, steps, delta).epsilon, target)

    drawing: Sampler = Poisson(examples, batch_size)
    factorization, regenerate = None, regenerate or kind == "sqrt"  # the whole root would keep every draw
    searches_bands = noise in SIZED_BY_BANDS and bands is None
    with _log_if_slow(
        f"dpbench: still planning noise={noise} for {examples:,} examples and {steps:,} steps: "
        + ("comparing band counts (set bands to skip this), then " if searches_bands else "")
        + "calibrating the noise multiplier"
    ):
        if noise in KINDS or sampler in REPEATING:
            from dpbench.privacy.shaping import Shaper

            # Band counts compare at equal privacy: without a target, at what the multiplier would give DP-SGD.
            target = epsilon or drawing.accountant(None)(noise_multiplier or 0.0, steps, delta).epsilon
            room = math.inf if max_buffers is None else max(0, max_buffers)
            if regenerate:  # each band then costs a draw in every step, and no memory
                room = math.inf if bands else MOST_REGENERATED
            shaper = Shaper(kind, sampler, examples, batch_size, steps, momentum, decay, schedule, room)
            drawing, factorization = shaper.choose(bands and int(bands), buffers, partial(noise_for, target=target))
        accountant = drawing.accountant(factorization)
        multiplier = float(noise_for(accountant))
    if released and factorization:  # its scale is that of each step, however often an example takes part
        multiplier /= factorization.sensitivity
    return Plan(
        examples, batch_size, steps, multiplier, float(delta), drawing, factorization, regenerate, lmo, accountant
    )


@contextmanager
def _log_if_slow(message: str) -> Iterator[None]:
    """The level is WARNING, because Python's default logging configuration prints nothing below it."""
    timer = threading.Timer(SLOW_PLANNING_S, logging.getLogger(__name__).warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def count_steps(examples: int, batch_size: int, steps: int | None, epochs: float | None) -> int:
    require_count("examples", examples)
    require_count("batch_size", batch_size)
    if batch_size > examples:
        raise UsageError(f"batch_size={batch_size} exceeds the {examples} examples; use at most {examples}")
    if (steps is None) == (epochs is None):
        raise UsageError("give either steps or epochs")
    if steps is None:
        require_positive("epochs", epochs)
        steps = max(1, Fraction(str(epochs)) * examples // batch_size)
    require_count("steps", steps, MOST_STEPS)
    return int(steps)


def check_noise(noise: str, bands: int | None, buffers: int | None, regenerate: bool) -> None:
    """A kind that has no bands or no buffers passes them over, so that one sweep can hold every kind."""
    for name, count in {"bands": bands, "buffers": buffers}.items():
        if count is not None:
            require_count(name, count)
    if regenerate and noise in ("bsr", "aof", "toeplitz", "blt"):
        raise UsageError(f"{noise}'s noise depends on all earlier draws, so it cannot regenerate them; use bisr")


def check_budget(epsilon: float | None, delta: float | None, noise_multiplier: float | None) -> None:
    """Refuses values that no run can meet, whatever its size."""
    if epsilon is not None and not epsilon > 0:
        raise UsageError(f"epsilon must be above 0, not {epsilon:g}; try 3 or 8")
    if delta is not None and not 0 < delta < 1:
        raise UsageError(f"delta must lie between 0 and 1, not {delta:g}; try 1e-5, or anything well below 1/examples")
    if noise_multiplier is not None and not 0 <= noise_multiplier <= MOST_NOISE:
        raise UsageError(f"noise_multiplier must lie between 0 and {MOST_NOISE:g}, not {noise_multiplier:g}; try 1")


def describe_guarantee(planned: Plan) -> str:
    return format_guarantee(planned.epsilon, planned.delta) + caution(planned)


def caution(planned: Plan) -> str:
    weak, label = planned.delta * planned.examples >= 1, planned.lmo and planned.lmo.released
    labelled = f" (the paper's label, {label:g}, is no guarantee)" if label else ""
    return " (a δ of 1/examples or more would allow publishing whole rows; lower it)" * weak + labelled

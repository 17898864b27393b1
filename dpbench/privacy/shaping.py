"""Chooses a run's factorization, with the sampler and the noise multiplier that go with it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from dpbench.errors import UsageError
from dpbench.privacy.factorizations import kinds
from dpbench.privacy.factorizations.factorize import Factorization, factorize
from dpbench.privacy.factorizations.workloads import Schedule, Workload, relative_rates
from dpbench.privacy.samplers import Accountant, Sampler, make_sampler

MOST_TRIED_BANDS = 1024
AS_GOOD = 1.002  # an error this close to the least is not worth more buffers


class Shape(NamedTuple):
    sampler: Sampler
    factorization: Factorization


@dataclass(frozen=True)
class Shaper:
    kind: str
    sampler: str
    examples: int
    batch_size: int
    steps: int
    momentum: float
    decay: float
    schedule: Schedule
    max_buffers: float

    def with_bands(self, bands: int) -> Shape:
        """For BLT, `bands` is one more than its buffers, as it is for the other kinds."""
        bands = min(bands, self.steps) if self.kind in kinds.SIZED_BY_BANDS else bands
        sampler = make_sampler(self.sampler, self.examples, self.batch_size, 1 if self.kind == "identity" else bands)
        factorization = factorize(
            self.kind,
            steps=self.steps,
            bands=bands,
            separation=sampler.separation or self.steps,
            momentum=self.momentum,
            decay=self.decay,
            schedule=self.schedule,
            buffers=bands - 1 if self.kind == "blt" else 1,
        )
        return Shape(
            sampler, replace(factorization, strategy=factorization.strategy.as_drawn(), workload=self._workload)
        )

    @cached_property
    def _workload(self) -> Workload:
        """One for all the band counts tried, since a schedule's holds a steps × steps matrix."""
        return Workload(self.steps, self.momentum, self.decay, relative_rates(self.schedule, self.steps))

    def choose(self, bands: int | None, buffers: int | None, noise_for: Callable[[Accountant], float]) -> Shape:
        """What is not given is chosen for the least error, within `max_buffers`."""
        if self.kind == "blt":
            buffers = buffers or max(1, int(min(kinds.BLT_BUFFERS, self.max_buffers)))
            self._require_room(buffers, f"buffers={self.max_buffers}" if self.max_buffers else "noise=gaussian")
            return self.with_bands(buffers + 1)
        if self.kind not in kinds.SIZED_BY_BANDS:
            self._require_room(2 * (self.kind == "workload"), "another noise")
            return self.with_bands(1)
        if bands is None:
            return self._search(noise_for)
        self._require_room(min(bands, self.steps) - 1, f"bands={self.max_buffers + 1}")
        return self.with_bands(bands)

    def _require_room(self, buffers: int, fitting: str) -> None:
        if buffers > self.max_buffers:
            raise UsageError(
                f"the noise would keep {buffers} copies of the trainable parameters, and there is memory for "
                f"{self.max_buffers}; use {fitting}, train fewer parameters, or use bisr with regenerate=true"
            )

    def _search(self, noise_for: Callable[[Accountant], float]) -> Shape:
        """Doubles the bands while that helps, and then tries the counts halfway to the best one's neighbours."""
        most = int(min(self.steps, self.max_buffers + 1, MOST_TRIED_BANDS))
        if self.kind in kinds.BANDED:
            most = min(most, self.examples // self.batch_size)
        if self.kind == "aof":
            most = min(most, max(1, kinds.most_aof_bands(self.steps)))
        shape_of, errors = cache(self.with_bands), {}

        def measure(bands: int) -> None:
            sampler, factorization = shape_of(bands)
            errors[bands] = factorization.error * noise_for(sampler.accountant(factorization, rough=True))

        def best() -> int:
            return min(bands for bands, error in errors.items() if error <= AS_GOOD * min(errors.values()))

        for bands in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
            measure(bands)
            if bands >= 4 * best():
                break
        for bands in {min(most, round(best() * math.sqrt(2) ** side)) for side in (-1, 1)} - errors.keys():
            measure(bands)
        return shape_of(best())

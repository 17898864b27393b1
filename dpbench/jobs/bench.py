"""A model and one logical batch, and the steps on them that `job=speed` compares."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from dpbench.clipping.unclipped import Unclipped
from dpbench.jobs.mechanism import make_summer, noise_options
from dpbench.jobs.workload import Workload
from dpbench.noise.streams import Noise
from dpbench.peers.engines import ENGINES, Work
from dpbench.privacy.factorizations.kinds import KINDS
from dpbench.privacy.keys import Key
from dpbench.privacy.planning import plan
from dpbench.settings import Settings
from dpbench.tasks.examples import MicroBatcher
from dpbench.training.step import Step

# Synthetic examples are drawn from a pool, so that the data stays small whatever the batch.
POOL = 64
PLANNED_STEPS = 256

Run = Callable[[], None]


class Bench:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.workload = settings, Workload(settings)
        task, size, rng = self.workload.task, settings.batch_size, np.random.default_rng(settings.seed)
        if settings.task.kind == "synthetic":
            self.examples = task.invent([self.workload.seq_len or 1] * min(size, POOL), rng)
        else:
            rows = self.workload.rows(evaluation=False)
            self.examples = task.encode(rows.select(rng.permutation(len(rows))[:size]))
        self.indices = np.arange(size) % len(self.examples.lengths)
        self.device, self.network = self.workload.device, self.workload.load()
        self.summer = make_summer(settings, self.network.module)
        self.noise_multiplier = float(settings.noise.kind != "none")

    @cached_property
    def step(self) -> Step:
        model, settings = self.network.module, self.settings
        options = settings.precision, settings.micro_batch_tokens, settings.cuda_graphs
        step = Step(model, self.workload.task.loss, self.workload.optimizer(model), *options)
        step.frozen_may_change = False
        return step

    def noise(self, private: bool, independent: bool = False) -> Noise:
        """Planned for more steps than it has bands, so that it can be timed once all of them are in use."""
        size, bands = self.settings.batch_size, self.settings.noise.bands or 1
        options = noise_options(self.settings) if private and not independent else {}
        planned = plan(
            examples=size * bands,
            batch_size=size,
            steps=bands + PLANNED_STEPS,
            noise_multiplier=None if "released" in options else self.noise_multiplier * private,
            sampler="fixed" if options.get("noise") in KINDS else None,
            max_buffers=self.workload.max_buffers(self.network.module),
            **options,
        )
        return Noise(planned, Key())

    def own(self, private: bool, noise: Noise | None = None) -> Run:
        noise, step = noise or self.noise(private), self.step
        summer = self.summer if private else Unclipped(self.network.module)
        numbers = cycle(range(noise.plan.steps - PLANNED_STEPS, noise.plan.steps))
        return lambda: step(noise, next(numbers), summer, self.examples, self.indices)

    def peer(self, model: Any) -> Run:
        """The step of `settings.engine`, which takes `model` over."""
        settings, batcher = self.settings, MicroBatcher(self.device, self.settings.micro_batch_tokens)
        autocast = partial(torch.autocast, self.device.type, torch.bfloat16, enabled=settings.precision == "bf16")

        def losses(batch: dict[str, torch.Tensor]) -> torch.Tensor:
            with autocast():
                return self.workload.task.stock_loss(model, batch)

        assert settings.privacy.max_norm
        optimizer = self.workload.optimizer(model)
        work = Work(
            model, losses, optimizer, settings.batch_size, settings.privacy.max_norm, self.noise_multiplier, autocast
        )
        update = ENGINES[settings.engine](work)
        serve = batcher if settings.peer_sorts else batcher.unsorted
        return lambda: update(list(serve(self.examples, self.indices)))

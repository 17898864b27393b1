"""Trial passes before a step is charged, so that a model or a loss function that is refused costs no privacy budget.

They run on fixed examples with a fixed key, so they do not depend on the secret batches, and every rank runs the same.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dpbench.clipping.batches import Batch, count_examples, select_examples
from dpbench.clipping.clipper import Clipper, SlowPathWarning
from dpbench.clipping.forward import trainable_names, watch
from dpbench.clipping.provenance import RetainedTensor
from dpbench.clipping.spectral_norm import PowerIterations
from dpbench.clipping.state import make_write_error
from dpbench.clipping.unclipped import Unclipped
from dpbench.clipping.vetting import require_repeatable_losses
from dpbench.errors import UsageError
from dpbench.generators import secret_randomness
from dpbench.noise.streams import Noise
from dpbench.privacy.keys import Key
from dpbench.privacy.planning import Plan
from dpbench.tasks.examples import Examples
from dpbench.training.sharding import is_sharded
from dpbench.training.step import Step
from dpbench.training.validation import (
    get_micro_batch_size,
    select_evenly,
    validate_optimizer,
    warn_about_unoptimized_parameters,
)

MAX_PROBE_BATCH_SIZE = 8
MAX_PROBED_EXAMPLES = 256  # tried until one has a finite gradient
PROBE_KEY = Key(b"preflight")


class Preflight:
    """Runs before the first step, and again before a step whose configuration is new."""

    def __init__(self, update: Step, examples: Examples) -> None:
        self._update, self._examples = update, examples
        self._is_sharded = is_sharded(update.model)
        self._accepted_configurations: set[tuple[object, ...]] = set()
        self._derivation_count = 0  # that of `RetainedTensor` after the first run

    def run(self, accumulator: Clipper | Unclipped, noise: Noise) -> None:
        """Raise what the step would raise. Weights and optimizer state stay as they are, and `.grad` is cleared."""
        update, is_first_run = self._update, not self._accepted_configurations
        if not is_first_run and self._get_configuration(accumulator) in self._accepted_configurations:
            return
        validate_optimizer(update.optimizer, update.model)
        warn_about_unoptimized_parameters(update.optimizer, update.model)
        if isinstance(accumulator, Clipper):  # a run without clipping has no budget to lose
            self._probe_model(accumulator, noise, is_first_run)
        if is_first_run:
            self._derivation_count = RetainedTensor.derivation_count
        self._accepted_configurations.add(self._get_configuration(accumulator))

    def _probe_model(self, clipper: Clipper, noise: Noise, is_first_run: bool) -> None:
        update = self._update
        update.model.zero_grad()
        if update.layout:  # reuse the gradient buffer, instead of allocating as much again
            update.prepare_gradients(noise, clipper)
        try:
            with warnings.catch_warnings(), update.computing(), PowerIterations(update.model).suspend():
                if not is_first_run:
                    warnings.simplefilter("ignore", SlowPathWarning)
                self._run_probes(clipper, noise.plan, is_first_run)
        finally:
            update.model.zero_grad()
            update.buffer.zero_()
        if self._is_sharded:
            update.require_fast_path(clipper)

    def _get_configuration(self, accumulator: Clipper | Unclipped) -> tuple[object, ...]:
        update = self._update
        trainable = tuple((id(each), each.dtype) for each in update.model.parameters() if each.requires_grad)
        if self._is_sharded:  # every pass is a collective, so only what the ranks share may start one
            return tuple(dtype for _, dtype in trainable)
        optimized = tuple(id(each) for group in update.optimizer.param_groups for each in group["params"])
        modes = tuple(module.training for module in update.model.modules())
        # Code between steps has computed with a tensor kept from a batch, and the loss may now read the result.
        has_derived_tensors = RetainedTensor.derivation_count != self._derivation_count
        return accumulator, type(update.optimizer), trainable, optimized, modes, has_derived_tensors

    def _run_probes(self, clipper: Clipper, plan: Plan, is_first_run: bool) -> None:
        for batch in self._iterate_probe_batches(plan):
            if self._run_probe(clipper, batch) or not is_first_run:
                return
        raise UsageError(
            f"none of {min(plan.examples, MAX_PROBED_EXAMPLES)} evenly spaced examples has a finite gradient, so "
            f"training would add only noise; {self._describe_cause(batch)}"
        )

    def _iterate_probe_batches(self, plan: Plan) -> Iterator[Batch]:
        batcher, indices = self._update.batcher, select_evenly(plan.examples, MAX_PROBED_EXAMPLES)
        max_length = int(self._examples.lengths[indices].max())
        batch_size = min(MAX_PROBE_BATCH_SIZE, get_micro_batch_size(plan, batcher, max_length))
        batch_count = -(-len(indices) // batch_size)
        for offset in range(batch_count):
            with secret_randomness(PROBE_KEY, batcher.device):
                batch = batcher.serve(self._examples, indices[offset::batch_count])
            yield batch

    def _run_probe(self, clipper: Clipper, batch: Batch) -> bool:
        """Return whether some example of `batch` has a finite gradient."""
        model, loss_fn, batcher = self._update.model, self._update.loss_fn, self._update.batcher
        trainable_names(model)  # refuses BatchNorm before it can update its statistics
        with secret_randomness(PROBE_KEY, batcher.device), torch.enable_grad():
            # Before any other pass, which would bring a running maximum to its final value.
            other = batch
            if count_examples(batch) == 1:
                other = batcher.serve(self._examples, np.array([len(self._examples.lengths) - 1]))
            require_repeatable_losses(model, loss_fn, select_examples(batch, [0]), other)
            is_differentiable = watch(model, loss_fn, batch)[1].requires_grad
        buffers = dict(model.named_buffers())
        norms = clipper.accumulate(loss_fn, batch, scale=0.0, key=PROBE_KEY)
        _require_same_buffers(buffers, dict(model.named_buffers()))
        return is_differentiable and bool(norms.isfinite().any())

    def _describe_cause(self, batch: Batch) -> str:
        for name, parameter in self._update.model.named_parameters():
            if not self._is_sharded and not parameter.isfinite().all():
                return f"the parameter {name} holds NaN or infinite values"
        for name, tensor in batch.items():
            if not tensor.isfinite().all():
                return f"the column '{name}' holds NaN or infinite values"
        return "check that loss_fn returns finite losses that are not detached from the trainable parameters"


def _require_same_buffers(before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    """A cache is rebuilt once for an input. A buffer that is rebound to a new value on every pass counts the passes."""
    for name, buffer in after.items():
        if (previous := before.get(name, buffer)) is not buffer and not torch.equal(previous, buffer):
            raise make_write_error(name)

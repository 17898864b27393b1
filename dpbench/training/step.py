"""The one training step. `job=speed` times it and `job=train` trains with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpbench.clipping.batches import LossFn
from dpbench.clipping.clipper import Clipper
from dpbench.clipping.spectral_norm import PowerIterations
from dpbench.clipping.unclipped import Unclipped
from dpbench.errors import UsageError, require_choice
from dpbench.generators import secret_randomness
from dpbench.kernels import fast_kernels
from dpbench.noise.streams import Noise
from dpbench.privacy.keys import Key
from dpbench.tasks.examples import Examples, MicroBatcher
from dpbench.training import ranks
from dpbench.training.replays import Replays, padded
from dpbench.training.sharding import is_sharded

ALIGNMENT = 16  # elements; vectorised optimisers want each gradient to start on such a boundary


class Step:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: torch.optim.Optimizer,
        precision: str = "fp32",
        micro_batch_tokens: int | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        require_choice("precision", precision, ("fp32", "bf16"))
        self.model, self.loss_fn, self.optimizer, self.precision = model, loss_fn, optimizer, precision
        self.device = next(model.parameters()).device
        self._sharded, self._rehearsed = is_sharded(model), False
        # A batch that is served whole is meant to fill the memory, which leaves none for fillers.
        recorded = cuda_graphs and self.device.type == "cuda" and micro_batch_tokens != 0 and not self._sharded
        self.replays = Replays(loss_fn, self.device) if recorded else None
        self.batcher = MicroBatcher(self.device, micro_batch_tokens, recorded)
        self._casts: dict[Any, Tensor] = {}
        self.frozen_may_change = True  # through `.data`, which leaves no trace; a job knows that they do not
        self._gradients: dict[Tensor, Tensor] = {}  # views of the buffer
        self.buffer = torch.empty(0)

    def __call__(
        self,
        noise: Noise,
        step: int,
        accumulator: Clipper | Unclipped,
        examples: Examples,
        indices: np.ndarray,
        charge_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Updates the model by (Σ clipped gradients + noise) / the plan's mean batch size, however many were drawn.

        `charge_step` is called before the first example is read. A failure before the optimizer runs leaves zeros in
        `.grad`, so it exposes neither the noise nor a partial sum.
        """
        scale = 1 / noise.plan.sampler.mean_batch_size
        self.prepare_gradients(noise, accumulator)
        power_iterations = PowerIterations(self.model)
        try:
            # The sum starts from the noise, which spares a pass to zero it and another to add.
            if ranks.rank() == 0:
                noise.draw(step, self.buffer, accumulator.max_norm * scale if isinstance(accumulator, Clipper) else 0.0)
            else:
                self.buffer.zero_()
            charge_step()
            power_iterations.advance(self.device)
            with power_iterations.suspend():
                self._accumulate_batch(accumulator, examples, indices, scale, noise.key.child("step", step))
            ranks.add_up(self.buffer)
        except BaseException:
            self.buffer.zero_()
            raise
        self.optimizer.step()

    def prepare_gradients(self, noise: Noise, accumulator: Clipper | Unclipped) -> None:
        """Make each trainable parameter's `.grad` a view of the buffer."""
        if noise.plan.noise_scale and not isinstance(accumulator, Clipper):
            raise UsageError("noise without clipping protects nothing; pass a Clipper")
        self._attach_gradients(keep_places=noise.correlated)

    def _accumulate_batch(
        self, accumulator: Clipper | Unclipped, examples: Examples, indices: np.ndarray, scale: float, key: Key
    ) -> None:
        if self.replays:  # after the draw, which keeps the GPU busy meanwhile
            self.replays.follow(self.model)
        pieces = self.batcher.pieces(examples, indices)
        # Shards are gathered in every pass, so a rank that has run out of pieces goes through one again, for nothing.
        turns = len(pieces) + self._sharded * (-len(pieces) % ranks.count())
        with self.computing():
            if self._sharded and isinstance(accumulator, Clipper):
                self._require_equal_passes(accumulator, examples)
            for number in range(ranks.rank(), turns, ranks.count()):
                piece, share = pieces[number % len(pieces)], scale * (number < len(pieces))
                with secret_randomness(key.child("augmentation", number), self.device):
                    batch = self.batcher.moved(padded(examples, piece) if self.replays else examples.collate(piece))
                if self.replays:
                    self.replays.accumulate(accumulator, batch, len(piece), share, key.child("dropout", number))
                else:
                    accumulator.accumulate(self.loss_fn, batch, scale=share, key=key.child("dropout", number))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The precision and the kernels that the model runs on."""
        if self.frozen_may_change:
            self._casts.clear()
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")
        with autocast, fast_kernels(self.device, None if self._sharded else self._casts):
            yield

    @property
    def frozen_copies(self) -> list[Tensor]:
        """The frozen weights that are also held in bfloat16."""
        return list(self._casts.values())

    @property
    def layout(self) -> list[Tensor]:
        """The parameters, in the order of their places in the noise."""
        return list(self._gradients)

    def _require_equal_passes(self, clipper: Clipper, examples: Examples) -> None:
        """The clipper's first batch takes extra passes, so all ranks must go through it together."""
        if not self._rehearsed:
            self._rehearsed = True
            pair = np.array([0, len(examples.lengths) - 1])
            clipper.accumulate(self.loss_fn, self.batcher.serve(examples, pair), scale=0.0)
        self.require_fast_path(clipper)

    def require_fast_path(self, clipper: Clipper) -> None:
        if clipper.slow_path:
            raise UsageError(f"a sharded model cannot run its examples one at a time, but {clipper.slow_path}")

    def _attach_gradients(self, keep_places: bool) -> None:
        """Correlated noise ties each place in the buffer to its past, so a parameter must then keep its place."""
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if keep_places and self._gradients:
            if not all(parameter in self._gradients for parameter in trainable):
                raise UsageError("with correlated noise, parameters can be frozen after the first step, but not added")
        elif list(map(id, trainable)) != list(map(id, self._gradients)):
            self.lay_out(trainable)
        # A gradient from elsewhere, on a frozen parameter or on one outside the model, would be applied without noise.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient if parameter.requires_grad else None

    def lay_out(self, trainable: list[nn.Parameter]) -> None:
        if {parameter.dtype for parameter in trainable} not in ({torch.float32}, {torch.float64}):
            raise UsageError(
                "there must be trainable parameters, all in float32; for mixed precision use precision='bf16'"
            )
        if len(devices := {str(parameter.device) for parameter in trainable}) > 1:
            raise UsageError(f"the trainable parameters must be on one device, not on {', '.join(sorted(devices))}")
        for parameter in self._gradients:
            parameter.grad = None
        starts = np.cumsum([0] + [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in trainable])
        self.buffer = trainable[0].new_zeros(int(starts[-1]))
        self._gradients = {
            parameter: self.buffer.as_strided(
                parameter.shape, torch.empty_like(parameter, device="meta").stride(), start
            )
            for parameter, start in zip(trainable, starts.tolist())
        }

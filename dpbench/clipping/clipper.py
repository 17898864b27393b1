"""Sums of clipped per-example gradients."""

import warnings
from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from dpbench.clipping.arguments import require_flag, require_loss_function, require_scale, require_size, require_type
from dpbench.clipping.backward import Backward
from dpbench.clipping.batches import Batch, LossFn, count_examples, select_examples
from dpbench.clipping.forward import device_of, trainable_names, watch
from dpbench.clipping.norms import Chooser
from dpbench.clipping.ownership import Axis, Lost
from dpbench.clipping.provenance import track_retained_tensors
from dpbench.clipping.rounding import use_deterministic_backward
from dpbench.clipping.singles import clip_alone, losses_alone, sums_set_aside
from dpbench.clipping.spectral_norm import PowerIterations
from dpbench.clipping.sums import ClippedSums, Sums
from dpbench.clipping.vetting import gap, identity, require_repeatable_losses
from dpbench.errors import UsageError, require_choice, require_positive
from dpbench.generators import resolve_key, secret_randomness
from dpbench.kernels import fast_kernels
from dpbench.privacy.keys import Key

METHODS = ("auto", "bookkeeping", "ghost", "materialize")
FUNCTIONS = ("abadi", "automatic")
STABILITY = 0.01  # of automatic clipping (Bu et al., 2023)
PLAIN_GAP = 0.01  # a smaller one may be rounding that was amplified, so it costs speed instead of stopping the run
PACKAGE_PREFIXES = (f"{Path(__file__).parents[1]}/",)  # a warning points at the first caller outside these


class SlowPathWarning(UserWarning):
    """The examples are being run one at a time. The result is exact."""


class Clipper:
    """Clips each example's gradient, over all the model's trainable parameters, to `max_norm`.

    `method` changes the cost, and the result only by rounding.
    `function` is "abadi", min(1, C/‖g‖), or "automatic", C/(‖g‖ + 0.01).
    `per_layer` clips each of the L modules that have trainable parameters to C/√L, so the whole is still within C.
    `spare_bytes` is the memory that "auto" may spend on holding gradients where that is faster than ghost norms.
    The model is neither wrapped nor changed.
    """

    def __init__(
        self,
        model: nn.Module,
        max_norm: float = 1.0,
        method: str = "auto",
        function: str = "abadi",
        per_layer: bool = False,
        spare_bytes: int = 2**27,
    ) -> None:
        require_type("model", model, nn.Module, "a torch.nn.Module")
        require_positive("max_norm", max_norm)
        require_choice("clipping method", method, METHODS)
        require_choice("clipping function", function, FUNCTIONS)
        require_flag("per_layer", per_layer)
        require_size("spare_bytes", spare_bytes)
        self.model, self.max_norm, self.method, self.function = model, max_norm, method, function
        self.per_layer, self.spare_bytes = per_layer, spare_bytes
        self.slow_path: str | None = None  # why examples have had to run one at a time, if they have
        self._vetted: dict[Hashable, str | None] = {}
        self._weight_norms: list[float] = []  # of the trainable parameters, at the last power iteration

    def accumulate(self, loss_fn: LossFn, batch: Batch, *, scale: float = 1.0, key: Key | None = None) -> Tensor:
        """Adds scale · Σᵢ clip(gᵢ) to each `.grad` and returns the norms ‖gᵢ‖ [B], which carry no noise.

        An example whose gradient is not finite adds nothing. Dropout draws from `key`, by default a fresh one.
        """
        key, device = resolve_key(key), device_of(self.model)
        require_loss_function(loss_fn)
        require_scale(scale)
        if power_iterations := PowerIterations(self.model):
            self._advance_after_update(power_iterations, device)
        with secret_randomness(key, device), power_iterations.suspend(), track_retained_tensors():
            return self.add(loss_fn, batch, scale)

    def _advance_after_update(self, power_iterations: PowerIterations, device: torch.device) -> None:
        """Advance once for each update of the weights, however many micro-batches the caller makes of a step."""
        weight_norms = torch.stack([each.detach().norm().double() for each in trainable_names(self.model)]).tolist()
        if weight_norms != self._weight_norms:
            self._weight_norms = weight_norms
            power_iterations.advance(device)

    def add(self, loss_fn: LossFn, batch: Batch, scale: float, counted: Tensor | None = None) -> Tensor:
        """`accumulate`, for a caller that keys the generators itself.

        Unless `slow_path` is set afterwards, only the examples that are `counted` [B] have been added.
        """
        examples, names = count_examples(batch), trainable_names(self.model)
        device = next(iter(names)).device
        with sums_set_aside(names) as sums, fast_kernels(device), torch.enable_grad():
            if examples == 0:
                return torch.zeros(0, device=device)
            backward = self._forward(loss_fn, batch, examples, names) if examples > 1 else None
            if backward is None:
                fresh = partial(self._clipped_sums, sums, names, 1, scale)
                return clip_alone(losses_alone(self.model, loss_fn, batch), sums, fresh)
            two_passes = self.method == "ghost"
            clipped = self._clipped_sums(
                sums, names, examples, scale if counted is None else scale * counted, two_passes
            )
            determinism = use_deterministic_backward(device) if two_passes else nullcontext()
            with torch.autocast(device.type, enabled=False), determinism:
                backward.run(clipped.measure, again=two_passes)
                norms = clipped.finish()
                if two_passes:
                    backward.run(clipped.add)
            return norms

    def _clipped_sums(
        self, sums: Sums, names: dict[Tensor, str], examples: int, scale: float | Tensor, two_passes: bool = False
    ) -> ClippedSums:
        groups: dict[Tensor, Hashable] = {
            each: self.per_layer and name.rpartition(".")[0] for each, name in names.items()
        }
        bound = self.max_norm / len(set(groups.values())) ** 0.5

        def factors(norms: Tensor) -> Tensor:
            return scale * bound / (norms + STABILITY if self.function == "automatic" else norms.clamp(min=bound))

        return ClippedSums(sums, groups, factors, Chooser(self.method, examples, self.spare_bytes), two_passes)

    def _forward(self, loss_fn: LossFn, batch: Batch, examples: int, names: dict[Tensor, str]) -> Backward | None:
        """The batch's backward pass, or None if its examples must run one at a time."""
        kind = identity(loss_fn)
        if kind not in self._vetted:  # on a pass of its own, so that two graphs are never held at once
            with secret_randomness(Key(b"vetting"), next(iter(names)).device):  # and so that it shifts no dropout mask
                reason = self._follow(loss_fn, batch, examples, names)[1]
                self._vetted[kind] = self._vet(loss_fn, batch, names, reason)
        backward, reason = self._follow(loss_fn, batch, examples, names)
        reason = reason or self._vetted[kind]
        if reason and not self.slow_path:
            self.slow_path = reason
            message = f"running one example at a time, because {reason}"
            warnings.warn(message, SlowPathWarning, skip_file_prefixes=PACKAGE_PREFIXES)
        return None if reason else backward

    def _follow(
        self, loss_fn: LossFn, batch: Batch, examples: int, names: dict[Tensor, str]
    ) -> tuple[Backward | None, str | None]:
        """The backward pass, or the reason why the fast path cannot be taken."""
        tape, losses = watch(self.model, loss_fn, batch)
        owner = tape.escape or tape.owners.of(losses)
        if isinstance(owner, Lost) and owner.mixed and not tape.escape:
            raise _mixes(owner.reason)
        if isinstance(owner, Lost):
            return None, f"the examples cannot be followed through {owner.reason}"
        if owner != Axis(0, 1, examples):
            return None, "the losses do not come from the batch's tensors"
        if (backward := Backward(losses, tape, names)).uncovered:
            return None, f"no fast rule covers {', '.join(names[parameter] for parameter in backward.uncovered)}"
        return backward, None

    def _vet(self, loss_fn: LossFn, batch: Batch, names: dict[Tensor, str], reason: str | None) -> str | None:
        """Once for each loss function, so that no later batch can stop a run.

        A batch on the slow path is vetted too: running alone is safe, but would silently change a mixing model.
        """
        if reason:
            require_repeatable_losses(self.model, loss_fn, select_examples(batch, [0]), batch)
        sample = batch if reason else select_examples(batch, slice(-2, None))
        found = gap(self.model, loss_fn, sample, None if reason else names)
        if found and found > PLAIN_GAP:
            cause = reason or "something depends on the batch's size or on an example's place in it"
            raise _mixes(f"results differ from those of single examples, and {cause}")
        return None if found == 0 else "the results cannot be shown to be those of single examples"


def _mixes(how: str) -> UsageError:
    return UsageError(
        f"examples mix ({how}), so clipping cannot bound one example's effect; compute each loss from its example alone"
    )

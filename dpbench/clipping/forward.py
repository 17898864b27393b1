"""The forward pass, and the refusal of models that keep the examples in their state."""

import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn, count_examples, require_one_each
from dpbench.clipping.escapes import Exits
from dpbench.clipping.ownership import Lost
from dpbench.clipping.state import ModelState, StateGuard
from dpbench.clipping.tape import Tape
from dpbench.errors import UsageError


def device_of(model: nn.Module) -> torch.device:
    """That of the first trainable parameter."""
    return next((each.device for each in model.parameters() if each.requires_grad), torch.device("cpu"))


def trainable_names(model: nn.Module) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            _require_no_statistics(module, f"{path or 'the model'} ({type(module).__name__})")
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad:
                names.setdefault(parameter, f"{path}.{name}".lstrip("."))
    require_trainable_parameters(names)
    return names


def require_trainable_parameters(names: dict[Tensor, str]) -> None:
    if not names:
        raise UsageError("the model has no trainable parameter; set requires_grad on at least one")
    for parameter, name in names.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} is uninitialized; run the model once on synthetic input first")
        if parameter.dtype not in (torch.float32, torch.float64):
            raise UsageError(
                f"the trainable parameter {name} is {parameter.dtype}; keep trainable parameters in float32, and for "
                "mixed precision use Trainer(precision='bf16') or torch.autocast"
            )


def _require_no_statistics(norm: nn.modules.batchnorm._NormBase, name: str) -> None:
    if isinstance(norm, nn.modules.batchnorm._BatchNorm) and (norm.training or norm.running_mean is None):
        # In evaluation mode, the initial statistics (mean 0, variance 1) would normalize nothing.
        is_pretrained = norm.running_mean is not None and not nn.parameter.is_lazy(norm.running_mean)
        is_pretrained = is_pretrained and bool(norm.running_mean.any())  # type: ignore[union-attr]
        alternative = ", or, if its running statistics come from public data, call .eval() on that layer alone"
        raise UsageError(
            f"{name} mixes examples through its batch statistics; replace it with GroupNorm"
            + (alternative if is_pretrained else "")
        )
    if norm.training and norm.running_mean is not None:
        raise UsageError(
            f"{name} keeps running statistics, which no noise protects; construct it with track_running_stats=False"
        )


def watch(model: nn.Module, loss_fn: LossFn, batch: Batch) -> tuple[Tape, Tensor]:
    """The losses [B], and the tape of the pass that gave them."""
    state = ModelState(model)
    tape = Tape(state, count_examples(batch))
    if hooked := [path for path, module in state.modules if module._backward_hooks or module._backward_pre_hooks]:
        tape.escape = Lost(f"a gradient hook on {hooked[0] or 'the model'}")
    losses = compute_losses(tape, model, loss_fn, batch)
    state.require_unchanged()
    return tape, losses


def compute_losses(guard: StateGuard, model: nn.Module, loss_fn: LossFn, batch: Batch) -> Tensor:
    """Run one pass on a copy of `batch` under a new `guard`, and refuse losses that depend on an earlier pass."""
    inputs = {name: guard.copy_input(tensor) for name, tensor in batch.items()}
    example_count = count_examples(batch)
    with guard, Exits(guard.note_exit, guard.results):
        losses = require_one_each(loss_fn(model, inputs), example_count)
    guard.register_results()
    guard.require_no_stale_use(losses)
    return losses

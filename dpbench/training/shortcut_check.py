"""Checks a task's optimized loss against the loss from the model's own forward pass, on synthetic examples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn
from dpbench.clipping.norms import compute_norm
from dpbench.errors import UsageError
from dpbench.generators import secret_randomness
from dpbench.privacy.keys import Key
from dpbench.tasks.shortcuts import set_disabled
from dpbench.training.exactness import evaluation_mode

LOSS_TOLERANCE = 1e-4  # relative
# Relative to each parameter's gradient norm, plus a share of the total norm for gradients that are zero in theory.
GRADIENT_TOLERANCE, GRADIENT_FLOOR = 1e-2, 1e-5
PERTURBATION_STD = 0.02
PROBE_KEY = Key(b"shortcut check")


def disable_inexact_shortcuts(model: nn.Module, loss_fn: LossFn, batch: Batch, shortcuts: Sequence[str]) -> list[str]:
    """Disables on `model`, and returns, the `shortcuts` that raise or that change the losses or their gradient.

    If all of them are exact, this takes two forward and backward passes over `batch`, and one copy of the gradient.
    """
    with evaluation_mode(model), _perturb_zero_parameters(model), torch.enable_grad():
        enabled = list(shortcuts)
        if not _matches_reference(model, loss_fn, batch, shortcuts, enabled):
            enabled = []
            for shortcut in shortcuts:
                if _matches_reference(model, loss_fn, batch, shortcuts, [*enabled, shortcut]):
                    enabled.append(shortcut)
    disabled = [shortcut for shortcut in shortcuts if shortcut not in enabled]
    set_disabled(model, disabled)
    return disabled


def _matches_reference(
    model: nn.Module, loss_fn: LossFn, batch: Batch, shortcuts: Sequence[str], enabled: Sequence[str]
) -> bool:
    """An exception with all shortcuts disabled is the model's own, and propagates."""
    try:
        set_disabled(model, shortcuts)
        expected_losses = _accumulate_gradient(model, loss_fn, batch, 1.0)
        expected_norms = _compute_gradient_norms(model)
        if not (expected_losses.isfinite().all() and expected_norms.isfinite().all()):
            raise UsageError("the model's loss or gradient is not finite on synthetic examples; check its weights")
        set_disabled(model, set(shortcuts) - set(enabled))
        try:
            losses = _accumulate_gradient(model, loss_fn, batch, -1.0)  # leaves the difference in each .grad
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a shortcut assumes a structure, and another structure can fail in any way
            return False
        limits = GRADIENT_TOLERANCE * expected_norms + GRADIENT_FLOOR * expected_norms.norm()
        are_losses_close = torch.allclose(losses, expected_losses, rtol=LOSS_TOLERANCE, atol=1e-6)
        return are_losses_close and bool((_compute_gradient_norms(model) <= limits).all())
    finally:
        model.zero_grad()


def _accumulate_gradient(model: nn.Module, loss_fn: LossFn, batch: Batch, scale: float) -> Tensor:
    with secret_randomness(PROBE_KEY, next(iter(batch.values())).device):  # the same draws in every pass
        losses = loss_fn(model, batch)
        losses.backward(torch.full_like(losses, scale))
    return losses.detach()


def _compute_gradient_norms(model: nn.Module) -> Tensor:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return torch.tensor([0.0 if gradient is None else compute_norm(gradient) for gradient in gradients])


@contextmanager
def _perturb_zero_parameters(model: nn.Module) -> Iterator[None]:
    """A trainable parameter that starts at zero hides its own term, and the gradients that pass through it."""
    zeros = [parameter.data for parameter in model.parameters() if parameter.requires_grad and not parameter.any()]
    generator = torch.Generator().manual_seed(0)
    for tensor in zeros:
        tensor.copy_(PERTURBATION_STD * torch.randn(tensor.shape, generator=generator))
    try:
        yield
    finally:
        for tensor in zeros:
            tensor.zero_()

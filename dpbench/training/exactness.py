"""Checks, before any private data is touched, that a batch gives what its examples give alone and unpadded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn
from dpbench.clipping.clipper import Clipper
from dpbench.clipping.forward import trainable_names
from dpbench.clipping.norms import compute_norm
from dpbench.errors import UsageError
from dpbench.tasks.examples import Examples, MicroBatcher

# Relative. Rounding can flip a ReLU, and a GPU's convolutions keep only ten bits by default.
TOLERANCE = 0.02


def check_exactness(clipper: Clipper, loss_fn: LossFn, examples: Examples) -> None:
    """`examples` must be synthetic and of unequal lengths. Leaves every `.grad` at None."""
    model = clipper.model
    batcher = MicroBatcher(next(model.parameters()).device, tokens=0)
    order = np.argsort(examples.lengths, kind="stable")
    (together,) = batcher(examples, order)
    alone = [batch for index in order for batch in batcher(examples, np.array([index]))]
    names = trainable_names(model)

    clipper.accumulate(loss_fn, together)  # with dropout, as it will train: this names an operation that mixes
    model.zero_grad()
    with evaluation_mode(model):
        norms = clipper.accumulate(loss_fn, together)
        size = compute_norm(*(parameter.grad for parameter in names))
        # A single example runs on plain autograd. Subtracting in place needs no second copy of the sum.
        expected = torch.cat([clipper.accumulate(loss_fn, batch, scale=-1.0) for batch in alone])
        errors = {name: compute_norm(parameter.grad) for parameter, name in names.items()}
        model.zero_grad()
        agree = torch.allclose(norms, expected, rtol=TOLERANCE, atol=1e-6)
        if not (agree and np.linalg.norm(list(errors.values())) <= TOLERANCE * size + 1e-6 * clipper.max_norm):
            where = _first_difference(model, loss_fn, together, alone[0]) or max(errors, key=errors.__getitem__)
            raise UsageError(
                f"{where} gives another result in a padded batch than on each example alone, so clipping would not "
                "bound one example's effect; make it respect the attention mask and keep examples apart"
            )


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _first_difference(model: nn.Module, loss_fn: LossFn, together: Batch, first: Batch) -> str | None:
    """The earliest module whose output for the first example depends on the rest of the batch."""

    def outputs(batch: Batch) -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}

        def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output, Tensor):
                seen.setdefault(f"{name or 'the model'} ({type(module).__name__})", output.clone())

        hooks = [module.register_forward_hook(partial(note, name)) for name, module in model.named_modules()]
        with torch.no_grad():
            loss_fn(model, batch)
        for hook in hooks:
            hook.remove()
        return seen

    batched = outputs(together)
    for name, expected in outputs(first).items():
        if name in batched and batched[name].ndim == expected.ndim:
            found = batched[name][tuple(map(slice, expected.shape))]
            if found.shape == expected.shape and compute_norm(found - expected) > 1e-3 * compute_norm(expected):
                return name
    return None

"""The slow path. An example that runs alone depends on no other, provided that no state carries over."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn, count_examples, select_examples
from dpbench.clipping.forward import compute_losses
from dpbench.clipping.gradients import Dense
from dpbench.clipping.routes import ancestors
from dpbench.clipping.state import ModelState, StateGuard
from dpbench.clipping.sums import ClippedSums, Sums


@contextmanager
def sums_set_aside(parameters: Iterable[Tensor]) -> Iterator[Sums]:
    """Takes the running sums out of `.grad`, where a backward pass could add to them unclipped."""
    sums = {each: torch.zeros_like(each) if each.grad is None else each.grad for each in parameters}
    for parameter in sums:
        parameter.grad = None
    try:
        yield sums
    finally:
        for parameter, total in sums.items():
            parameter.grad = total


def losses_alone(model: nn.Module, loss_fn: LossFn, batch: Batch) -> Iterator[Tensor]:
    state, example_count = ModelState(model), count_examples(batch)
    for index in range(example_count):
        losses = compute_losses(StateGuard(state), model, loss_fn, select_examples(batch, slice(index, index + 1)))
        if index == example_count - 1:
            state.require_unchanged()
        yield losses


def clip_alone(losses: Iterator[Tensor], sums: Sums, fresh: Callable[[], ClippedSums]) -> Tensor:
    norms = []
    for loss in losses:
        with torch.autocast(loss.device.type, enabled=False):
            if loss.grad_fn:
                leaves = (getattr(node, "variable", None) for node in ancestors(loss.grad_fn, {}))
                with sums_set_aside([leaf for leaf in leaves if leaf is not None and leaf not in sums]):
                    loss.backward(torch.ones_like(loss))
            clipped = fresh()
            for parameter in sums:
                if parameter.grad is not None:
                    gradient, parameter.grad = parameter.grad.to_dense(), None
                    clipped.measure(parameter, [Dense(gradient[None])])
            norms.append(clipped.finish())
    return torch.cat(norms)

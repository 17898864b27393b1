"""Holds a peer's clipped sum against a loop over single examples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from dpbench.peers.engines import ENGINES, Batch, Work


def sum_error(engine: str, model: Any, loss_fn: Callable[[Any, Batch], Tensor], batch: Batch) -> float:
    """‖the engine's sum − the loop's‖ / ‖the loop's‖, in float32, with every example clipped. Uses up `model`."""
    model.eval()
    for layer in model.modules():  # dropout stays off, but the peers' hooks act only in training mode
        trains = any(each.requires_grad for each in layer.parameters(recurse=False))
        layer.training = trains and not isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
    parameters = [each for each in model.parameters() if each.requires_grad]
    examples = len(batch["labels"])
    expected, max_norm = [torch.zeros_like(each) for each in parameters], None
    for index in range(examples):
        alone = {name: tensor[index : index + 1] for name, tensor in batch.items()}
        grads = torch.autograd.grad(loss_fn(model, alone).sum(), parameters, materialize_grads=True)
        max_norm = max_norm or _norm(grads) / 10
        for total, grad in zip(expected, grads):
            total.add_(grad, alpha=1 if engine == "torch" else min(1, max_norm / _norm(grads)))
    assert max_norm

    transposed = {layer.weight for layer in model.modules() if isinstance(layer, Conv1D) and "opacus" in engine}
    work = Work(model, lambda batch: loss_fn(model, batch), torch.optim.SGD(parameters, lr=0), examples, max_norm, 0.0)
    ENGINES[engine](work)([batch])
    errors = []
    for parameter, total in zip(parameters, expected):
        total = total.T if parameter in transposed else total
        errors.append(total if parameter.grad is None else parameter.grad - total)
    return _norm(errors) / _norm(expected)


def _norm(tensors: Any) -> float:
    return sum(float(each.square().sum()) for each in tensors) ** 0.5

"""Tests a real model's clipping rules on examples whose per-token gradients nearly cancel.

A probe is VIEW_COUNT copies of one synthetic example, whose losses have large coefficients that sum to almost zero.
Every layer then sees repeated inputs and opposing output gradients, so rounding errors add up coherently.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn
from dpbench.clipping.clipper import Clipper
from dpbench.clipping.norms import compute_norm

VIEW_COUNT = 32
COEFFICIENTS = "probe coefficients"  # the batch's entry [B, VIEW_COUNT]
MAGNITUDE = 1e6  # of the coefficients, in clipping norms, so that what remains of the gradient must be clipped
LOG_RESIDUAL_RANGE = (-4.0, -2.0)  # of the coefficients' mean over their magnitude; ghost norms fail around √u


def measure_largest_contribution(
    clipper: Clipper, loss_fn: LossFn, draw_example: Callable[[], Batch], probe_count: int, rng: np.random.Generator
) -> float:
    """Return the most that one probe adds to the clipped sum, in clipping norms.

    `probe_count` probes train all parameters. As many train each shape of weight alone, where no other hides an error.
    """
    trainable = [parameter for parameter in clipper.model.parameters() if parameter.requires_grad]
    weight_by_shape = {parameter.shape: parameter for parameter in trainable if parameter.ndim > 1}
    compute_probe_loss, largest = partial(_compute_probe_loss, loss_fn), 0.0
    for parameters in [*([weight] for weight in weight_by_shape.values()), trainable]:
        clipper.model.requires_grad_(False)
        for parameter in parameters:
            parameter.requires_grad_(True)
        for _ in range(probe_count):
            clipper.accumulate(compute_probe_loss, _make_probe(draw_example(), clipper.max_norm, rng))
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            contribution = compute_norm(*gradients) / clipper.max_norm
            largest = max(largest, math.inf if math.isnan(contribution) else contribution)
            clipper.model.zero_grad()
    return largest


def _make_probe(example: Batch, max_norm: float, rng: np.random.Generator) -> Batch:
    """Return a batch of the probe and an example with zero gradient, since a single example takes the slow path."""
    batch = {name: tensor.expand(2, VIEW_COUNT, *tensor.shape[1:]).contiguous() for name, tensor in example.items()}
    pattern = torch.tensor([3.0, -1.0, -1.0, -1.0]).repeat(VIEW_COUNT // 4)
    coefficients = MAGNITUDE * max_norm * (pattern + 10 ** rng.uniform(*LOG_RESIDUAL_RANGE))
    device = next(iter(batch.values())).device
    return batch | {COEFFICIENTS: torch.stack([coefficients, torch.zeros(VIEW_COUNT)]).to(device)}


def _compute_probe_loss(loss_fn: LossFn, model: nn.Module, batch: Batch) -> Tensor:
    views = {name: tensor.flatten(0, 1) for name, tensor in batch.items() if name != COEFFICIENTS}
    losses = loss_fn(model, views).view(-1, VIEW_COUNT)
    # The value is zero, so that its own cancellation does not look like a dependence on the batch.
    return ((losses - losses.detach()) * batch[COEFFICIENTS]).sum(1)

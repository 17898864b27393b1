"""What a batch and its losses must look like."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from dpbench.errors import UsageError

Batch = Mapping[str, Tensor]
LossFn = Callable[[Any, Any], Tensor]


def count_examples(batch: Batch) -> int:
    if not isinstance(batch, Mapping) or not batch:
        raise UsageError("a batch must be a dict of tensors with the examples on axis 0")
    for name, value in batch.items():
        if not isinstance(value, Tensor) or not value.ndim:
            raise UsageError(f"batch['{name}'] must be a tensor with the examples on axis 0")
    sizes = {name: len(value) for name, value in batch.items()}
    if len(set(sizes.values())) > 1:
        raise UsageError(f"the batch's tensors disagree on the number of examples (axis 0): {sizes}")
    return next(iter(sizes.values()))


def select_examples(batch: Batch, indices: slice | list[int]) -> Batch:
    return {name: tensor[indices] for name, tensor in batch.items()}


def require_one_each(losses: Tensor, examples: int) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != (examples,):
        got = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise UsageError(
            f"loss_fn must return one loss per example, of shape [{examples}], not {got}; "
            "use reduction='none', and average within each example"
        )
    if not losses.is_floating_point():
        raise UsageError(f"loss_fn must return floating-point losses, not {losses.dtype}")
    return losses

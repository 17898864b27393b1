"""Checks of a `Trainer`'s data and optimizer that need no forward pass. No message quotes a value of the data."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpbench.clipping.arguments import accepts_arguments
from dpbench.clipping.clipper import PACKAGE_PREFIXES
from dpbench.clipping.forward import require_trainable_parameters
from dpbench.errors import UsageError
from dpbench.generators import secret_randomness
from dpbench.privacy.keys import Key
from dpbench.privacy.planning import Plan
from dpbench.tasks.examples import Examples, Indexed, MicroBatcher, Tensors

MAX_SCAN_BATCH_SIZE = 64
MIN_SCANNED_EXAMPLES = 100_000  # a larger data set is scanned only as far as the run itself will read


def select_evenly(example_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices, including the first and the last."""
    return np.linspace(0, example_count - 1, min(example_count, max_count)).round().astype(np.int64)


def get_micro_batch_size(plan: Plan, batcher: MicroBatcher, length: int) -> int:
    """Return how many examples of `length` tokens a typical micro-batch holds: at least 2 if the batcher allows it."""
    batch_size = max(2, plan.batch_size)
    return min(batch_size, max(1, batcher.tokens // max(1, length))) if batcher.tokens else batch_size


def validate_data(examples: Examples, plan: Plan, batcher: MicroBatcher) -> None:
    """Refuse items that do not collate into a dict of tensors, and a column without any finite value."""
    if not isinstance(examples, Tensors | Indexed):  # a task has validated its own rows
        return
    batch_size = min(MAX_SCAN_BATCH_SIZE, get_micro_batch_size(plan, batcher, int(examples.lengths[0])))
    first_shapes, non_finite_columns = None, set[str]()
    with secret_randomness(Key(b"data validation"), batcher.device):
        for indices in _iterate_scan_batches(plan, batch_size):
            batch = _collate_items(examples, indices)
            # In micro-batches of one, examples may differ in shape.
            shapes = {name: list(tensor.shape[1:]) if batch_size > 1 else None for name, tensor in batch.items()}
            if first_shapes is None:
                first_shapes, non_finite_columns = shapes, set(batch)
            if shapes != first_shapes:
                raise UsageError(
                    f"items 0 and {indices[0]} of the data set differ in their keys or shapes; give every item the "
                    "same keys, and pad its tensors to one fixed shape, with a mask that the loss respects"
                )
            non_finite_columns = {name for name in non_finite_columns if _has_no_finite_value(batch[name])}
            if isinstance(examples, Tensors) and not non_finite_columns:  # its rows all have one shape
                break
    if non_finite_columns:
        name = min(map(str, non_finite_columns))
        raise UsageError(f"the column '{name}' holds only NaN or infinite values; correct it or remove it")


def _iterate_scan_batches(plan: Plan, batch_size: int) -> Iterator[np.ndarray]:
    indices = select_evenly(plan.examples, max(MIN_SCANNED_EXAMPLES, plan.steps * plan.batch_size))
    return (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))


def _collate_items(examples: Examples, indices: np.ndarray) -> Mapping[str, Tensor]:
    requirement = "each item must be a dict of tensors, arrays or numbers, with the same keys and shapes"
    try:
        batch = examples.collate(indices)
    except Exception as error:  # its text could quote a value
        raise UsageError(
            f"cannot read and collate items {indices[0]} to {indices[-1]} of the data set ({type(error).__name__}); "
            + requirement
        ) from error
    if not isinstance(batch, Mapping) or not batch:
        raise UsageError(f"item {indices[0]} of the data set is not a dict, or is empty; {requirement}")
    for name, value in batch.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"the column '{name}' holds lists, text or other objects; {requirement}")
    return batch


def _has_no_finite_value(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0 and not bool(tensor.isfinite().any())


def validate_optimizer(optimizer: Any, model: nn.Module) -> None:
    """Refuse an optimizer that needs more than a dense `.grad`, or that trains other parameters than the model's."""
    optimizer_name = type(optimizer).__name__
    if not (hasattr(optimizer, "param_groups") and hasattr(type(optimizer), "step")):
        raise UsageError(f"optimizer must be a torch.optim.Optimizer instance, not a {optimizer_name}")
    if not accepts_arguments(type(optimizer).step, 1, follow_wrapped=True):
        raise UsageError(
            f"{optimizer_name} needs a closure that re-evaluates the loss, which no noise protects; use an optimizer "
            "that reads only the gradients, such as AdamW or SGD"
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise UsageError("SparseAdam needs sparse gradients, but the noise makes every gradient dense; use Adam")
    trainable_names, optimized = _get_trainable_names(model), _get_optimized_parameters(optimizer)
    require_trainable_parameters(trainable_names)
    if foreign_count := sum(each.requires_grad and each not in trainable_names for each in optimized):
        raise UsageError(
            f"the optimizer holds {foreign_count} trainable parameters that are not in the clipper's model and would "
            "never be updated; give the Clipper a module that holds them all, and build the optimizer from that module"
        )
    if optimized.isdisjoint(trainable_names):
        raise UsageError("the optimizer holds no trainable parameter of the model; build it from model.parameters()")


def warn_about_unoptimized_parameters(optimizer: Any, model: nn.Module) -> None:
    """This is no error, because a second optimizer may apply their noisy `.grad` after the step."""
    optimized = _get_optimized_parameters(optimizer)
    if names := [name for parameter, name in _get_trainable_names(model).items() if parameter not in optimized]:
        warnings.warn(
            f"the optimizer does not update {len(names)} trainable parameters, such as {names[0]}, which still count "
            "towards the clipping norm; add them to it or freeze them, unless a second optimizer updates them",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )


def _get_trainable_names(model: nn.Module) -> dict[Tensor, str]:
    return {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}


def _get_optimized_parameters(optimizer: Any) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}

"""One rule for each operation in which a shared tensor, such as a weight, meets the examples.

A rule lists the shared operands. For each it gives a function from the gradient of the result to the operand's
per-example gradients, holding on to no more than that function needs.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpbench.clipping.flow import BATCH_NORMS, Call
from dpbench.clipping.gradients import Dense, Gradient, Outer, Patches, Rows, precise, widen
from dpbench.clipping.ownership import Axis
from dpbench.kernels import fused


class Use(NamedTuple):
    operand: Tensor | None
    gradient: Callable[[Tensor], Gradient]
    reads: Tensor | None = None  # must still be unchanged in the backward pass
    aligned: Axis | None = None  # set if the operand has a part for each example; `gradient` then gives those parts


def _sum(parts: Tensor, dims: list[int]) -> Tensor:
    """Within each example. Rounding to bfloat16 saves a copy, and is harmless as the norm is taken afterwards."""
    if parts.is_cuda and dims:  # which widens as it reads
        return parts.sum(dims, dtype=precise(parts.dtype))
    parts = widen(parts) if parts.dtype == torch.float16 else parts
    return widen(parts.sum(dims) if dims else parts)


def _sum_to(parts: Tensor, shape: torch.Size | tuple[int, ...]) -> Dense:
    """Undoes the broadcasting of `shape`, within each example's part."""
    padded = (len(parts), *[1] * (parts.ndim - 1 - len(shape)), *shape)
    dims = [dim for dim, size in enumerate(padded) if size != parts.shape[dim]]
    return Dense(_sum(parts, dims).reshape(len(parts), *shape))


def _broadcast(
    operand: object, call: Call, axis: Axis, term: Callable[[Tensor], Tensor], reads: Tensor | None = None
) -> Iterator[Use]:
    """For an operand that is broadcast over the result, and whose gradient there is `term(gradient)`."""
    if not isinstance(operand, Tensor):
        return
    shape, dim = list(operand.shape), axis.dim - call.out.ndim + operand.ndim
    aligned = axis._replace(dim=dim) if dim >= 0 and shape[dim] > 1 else None
    if aligned:
        shape[dim] //= axis.examples
    yield Use(operand, lambda grad: _sum_to(axis.split(term(grad)), tuple(shape)), reads, aligned)


def _scaled(factor: float) -> Callable[[Tensor], Tensor]:
    return lambda grad: grad if factor == 1 else grad * factor


def add(call: Call, axis: Axis) -> Iterator[Use]:
    sign = -1 if call.name == "sub" else 1
    yield from _broadcast(call.args["self"], call, axis, _scaled(1))
    yield from _broadcast(call.args["other"], call, axis, _scaled(sign * call.args["alpha"]))


def multiply(call: Call, axis: Axis) -> Iterator[Use]:
    (name, inputs, _), *_ = call.owned
    operand = call.args["other" if name == "self" else "self"]
    yield from _broadcast(operand, call, axis, lambda grad: grad * inputs, inputs)


def select(call: Call, axis: Axis) -> Iterator[Use]:
    condition = call.args["condition"]
    yield from _broadcast(call.args["self"], call, axis, lambda grad: grad.where(condition, 0), condition)
    yield from _broadcast(call.args["other"], call, axis, lambda grad: grad.masked_fill(condition, 0), condition)


def concatenate(call: Call, axis: Axis) -> Iterator[Use]:
    dim, start = call.args["dim"] % call.out.ndim, 0
    for part in call.args["tensors"]:
        if part.numel():
            window = (*[slice(None)] * dim, slice(start, start := start + part.shape[dim]))
            yield from _broadcast(part, call, axis, lambda grad, window=window: grad[window])  # type: ignore[misc]


def linear(call: Call, axis: Axis) -> Iterator[Use]:
    first, second = call.args["mat1" if call.name == "addmm" else "self"], call.args["mat2"]
    scale = _scaled(call.args.get("alpha", 1))
    if call.name == "addmm":
        yield from _broadcast(call.args["self"], call, axis, _scaled(call.args["beta"]))
    if call.owners.of(first) and axis.dim == 0:
        yield Use(second, lambda grad: Outer(axis.split(first), axis.split(scale(grad))), first)
    if call.owners.of(second) and axis.dim == 1:
        yield Use(first, lambda grad: Outer(axis.split(scale(grad)).mT, axis.split(second).mT), second)


def batched_linear(call: Call, axis: Axis) -> Iterator[Use]:
    """What `einsum` makes of a weight: a stack of matrices, each of which meets every example."""
    first, second = call.args["self"], call.args["mat2"]
    if axis.dim == 0:  # the stack has a part for each example
        yield Use(second, lambda grad: Dense(widen(axis.split(first.mT @ grad))), first, axis)
        yield Use(first, lambda grad: Dense(widen(axis.split(grad @ second.mT))), second, axis)
    if axis.dim == 1:
        yield Use(second, lambda grad: Dense(widen(axis.split(first).mT @ axis.split(grad))), first)
    if axis.dim == 2:
        yield Use(first, lambda grad: Dense(widen(axis.split(grad) @ axis.split(second).mT)), second)


def lookups(ids: Tensor, gradients: Tensor, rows: int, padding_row: int) -> Rows:
    """From ids [B, ...] and the gradients [B, ..., d] of what they looked up."""
    ids, gradients = ids.reshape(len(ids), -1).long(), gradients.reshape(len(ids), -1, gradients.shape[-1])
    if 0 <= padding_row < rows:
        gradients = gradients.masked_fill((ids == padding_row)[..., None], 0)
    return Rows(ids, gradients, rows)


def embedding(call: Call, axis: Axis) -> Iterator[Use]:
    table, ids, padding_row = call.args["weight"], call.args["indices"], call.args["padding_idx"]
    yield Use(table, lambda grad: lookups(axis.split(ids), axis.split(grad), len(table), padding_row), ids)


def _per_channel(operand: Tensor | None, axis: Axis, term: Callable[[Tensor], Tensor], reads: Tensor | None) -> Use:
    def gradient(grad: Tensor) -> Dense:
        parts = axis.split(term(grad))
        return Dense(_sum(parts, [1, *range(3, parts.ndim)]))

    return Use(operand, gradient, reads)


def convolution(call: Call, axis: Axis) -> Iterator[Use]:
    inputs, weight = call.args["input"], call.args["weight"]
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    geometry = {name: call.args[name] for name in names}
    for name in ("stride", "padding", "dilation"):  # one number stands for every dimension
        geometry[name] = list(geometry[name]) * ((weight.ndim - 2) // len(geometry[name]))
    yield Use(weight, lambda grad: Patches(axis.split(inputs), axis.split(grad), weight.shape, geometry), inputs)
    yield _per_channel(call.args["bias"], axis, _scaled(1), None)


def layer_norm(call: Call, axis: Axis) -> Iterator[Use]:
    inputs, shape, eps = call.args["input"], call.args["normalized_shape"], call.args["eps"]
    centred, width = call.name == "native_layer_norm", math.prod(shape)
    normalize = F.layer_norm if centred else F.rms_norm

    def in_one_pass(grad: Tensor) -> Dense:
        parts = (axis.split(each).reshape(axis.examples, -1, width) for each in (grad, inputs))
        return Dense(fused().gain_gradients(*parts, eps, centred).view(-1, *shape))

    if inputs.is_cuda and inputs.dtype != torch.float64 and eps and inputs.numel() and width <= fused().MOST_FEATURES:
        yield Use(call.args["weight"], in_one_pass, inputs)
    else:
        yield from _broadcast(call.args["weight"], call, axis, lambda g: g * normalize(inputs, shape, eps=eps), inputs)
    yield from _broadcast(call.args.get("bias"), call, axis, _scaled(1))


def group_norm(call: Call, axis: Axis) -> Iterator[Use]:
    inputs, groups, eps = call.args["input"], call.args["group"], call.args["eps"]
    yield _per_channel(call.args["weight"], axis, lambda g: g * torch.group_norm(inputs, groups, eps=eps), inputs)
    yield _per_channel(call.args["bias"], axis, _scaled(1), None)


def frozen_batch_norm(call: Call, axis: Axis) -> Iterator[Use]:
    if call.args.get("training"):
        return
    inputs, mean, variance = call.args["input"], call.args["running_mean"], call.args["running_var"]
    eps = call.args["eps" if "eps" in call.args else "epsilon"]
    yield _per_channel(call.args["weight"], axis, lambda g: g * F.batch_norm(inputs, mean, variance, eps=eps), inputs)
    yield _per_channel(call.args["bias"], axis, _scaled(1), None)


RULES: dict[str, Callable[[Call, Axis], Iterator[Use]]] = {
    "add": add,
    "sub": add,
    "mul": multiply,
    "where": select,
    "cat": concatenate,
    "mm": linear,
    "addmm": linear,
    "bmm": batched_linear,
    "embedding": embedding,
    "convolution": convolution,
    "native_layer_norm": layer_norm,
    "_fused_rms_norm": layer_norm,
    "native_group_norm": group_norm,
    **dict.fromkeys(BATCH_NORMS.split(), frozen_batch_norm),
}

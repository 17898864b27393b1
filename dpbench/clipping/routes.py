"""Carries per-example gradients from a shared operand back to the parameters that it was made from.

The operand may be a parameter, its cast or its transpose, a looked-up position, or any function of parameters alone.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from dpbench.clipping.gradients import Dense, Gradient, Outer, widen
from dpbench.clipping.ownership import Axis
from dpbench.clipping.rules import lookups

Node = Any  # torch makes a class for each kind of autograd node at run time
# `_from_parts` costs the square of the number of examples. Past this many elements, the slow path is the faster.
MOST_PARTS_WORK = 2**28


class Route(NamedTuple):
    parameters: Sequence[Tensor]
    carry: Callable[[Gradient], Sequence[Gradient]]  # one for each of the parameters


def route(operand: Tensor, aligned: Axis | None, trainable: Collection[Tensor]) -> Route | None:
    if operand.grad_fn is None:
        return None if aligned or operand not in trainable else Route([operand], lambda gradient: [gradient])
    node, slot = _skip_casts(operand.grad_fn, operand.output_nr)
    if (not aligned or aligned.dim < operand.ndim - 1) and (lookup := _from_lookup(node, aligned, trainable)):
        return lookup
    if any(
        getattr(each, "_saved_sparse", False) or isinstance(each, BackwardCFunction) for each in ancestors(node, {})
    ):
        return None  # neither can be pulled back for many examples at once
    if aligned:
        if copies := _from_copies(node, aligned, trainable):
            return copies
        affordable = aligned.examples * operand.numel() <= MOST_PARTS_WORK
        return _from_parts(GradientEdge(node, slot), aligned, trainable) if affordable else None
    return _keeping_factors(node, operand.ndim, trainable) or _by_autograd(GradientEdge(node, slot), trainable)


def ancestors(root: Node, closed: Mapping[Node, Collection[Node]]) -> Iterator[Node]:
    """The nodes that a backward pass from `root` would reach, if it took no edge that is listed in `closed`."""
    seen, stack = {root}, [root]
    while stack:
        yield (node := stack.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and earlier not in closed.get(node, ()):
                seen.add(earlier)
                stack.append(earlier)


def parameters_of(nodes: Iterator[Node] | list[Node], trainable: Collection[Tensor]) -> list[Tensor]:
    return [parameter for node in nodes if (parameter := _parameter(node, trainable)) is not None]


def _parameter(node: Node, trainable: Collection[Tensor]) -> Tensor | None:
    leaf = getattr(node, "variable", None)
    return leaf if leaf is not None and leaf in trainable else None


def _skip_casts(node: Node, slot: int) -> tuple[Node, int]:
    while node.name() in ("ToCopyBackward0", "CloneBackward0"):
        node, slot = node.next_functions[0]
    return node, slot


def _keeping_factors(node: Node, ndim: int, trainable: Collection[Tensor]) -> Route | None:
    """For a parameter or some of its rows, their transpose, or a matrix with rows added below it."""
    if (parameter := _parameter(node, trainable)) is not None:
        return Route([parameter], lambda gradient: [gradient])
    if lookup := _from_lookup(node, None, trainable):
        return lookup
    undo: Callable[[Gradient], Gradient]
    if ndim == 2 and _transposes(node):
        undo = _transposed
    elif ndim == 2 and (rows := _added_rows(node)):
        undo = partial(_without_last, rows)
    else:
        return None
    inner = _keeping_factors(_skip_casts(*node.next_functions[0])[0], ndim, trainable)
    return inner and Route(inner.parameters, lambda gradient: inner.carry(undo(gradient)))


def _added_rows(node: Node) -> int:
    padding = tuple(node._saved_pad) if node.name() == "ConstantPadNdBackward0" else ()
    return padding[3] if padding[:3] == (0, 0, 0) and 0 < padding[3] < 2**31 else 0  # a negative one reads as unsigned


def _without_last(rows: int, gradient: Gradient) -> Gradient:
    if isinstance(gradient, Outer):
        return Outer(gradient.left[:, :, :-rows], gradient.right)
    return Dense(gradient.dense()[:, :-rows])


def _transposes(node: Node) -> bool:
    if node.name() == "TransposeBackward0":
        return node._saved_dim0 % 2 != node._saved_dim1 % 2
    return node.name() == "TBackward0" or (node.name() == "PermuteBackward0" and node._saved_dims[0] % 2 == 1)


def _transposed(gradient: Gradient) -> Gradient:
    return Outer(gradient.right, gradient.left) if isinstance(gradient, Outer) else Dense(gradient.dense().mT)


def _from_lookup(node: Node, aligned: Axis | None, trainable: Collection[Tensor]) -> Route | None:
    """Rows that the examples did not choose, such as positions."""
    if node.name() != "EmbeddingBackward0" or node._saved_scale_grad_by_freq:
        return None
    if (table := _parameter(_skip_casts(*node.next_functions[0])[0], trainable)) is None:
        return None
    ids, padding_row = node._saved_indices, node._saved_padding_idx

    def carry(gradient: Gradient) -> list[Gradient]:
        values = gradient.dense()
        each = aligned.split(ids) if aligned else ids.expand(len(values), *ids.shape)
        return [lookups(each, values, len(table), padding_row)]

    return Route([table], carry)


def _from_copies(node: Node, aligned: Axis, trainable: Collection[Tensor]) -> Route | None:
    """A tensor that was expanded or repeated for each example, such as a class token."""
    if node.name() not in ("ExpandBackward0", "RepeatBackward0"):
        return None
    source, shape = tuple(node._saved_self_sym_sizes), tuple(node._input_metadata[0].shape)
    padded = (1,) * (len(shape) - len(source)) + source
    if padded[aligned.dim] != 1 or any(size not in (1, full) for size, full in zip(padded, shape)):
        return None
    parameters, carry = _by_autograd(GradientEdge(*node.next_functions[0]), trainable)

    def merge(gradient: Gradient) -> Sequence[Gradient]:
        parts = gradient.dense()
        return carry(Dense(parts.sum_to_size(len(parts), *padded).reshape(len(parts), *source)))

    return Route(parameters, merge)


def _from_parts(edge: GradientEdge, aligned: Axis, trainable: Collection[Tensor]) -> Route:
    """Any other tensor with a part for each example, such as a position bias that was added to a mask."""
    parameters = parameters_of(ancestors(edge.node, {}), trainable)

    def carry(gradient: Gradient) -> list[Gradient]:
        parts, pulled = gradient.dense(), []
        for example, part in enumerate(parts):
            alone = torch.zeros_like(parts)
            alone[example] = part
            pulled.append(torch.autograd.grad([edge], parameters, [aligned.join(alone)], retain_graph=True))
        return [Dense(widen(torch.stack(each))) for each in zip(*pulled)]

    return Route(parameters, carry)


def _by_autograd(edge: GradientEdge, trainable: Collection[Tensor]) -> Route:
    parameters = parameters_of(ancestors(edge.node, {}), trainable)
    if hasattr(edge.node, "variable"):
        return Route(parameters, lambda gradient: [gradient])

    def pull_back(values: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad([edge], parameters, [values], retain_graph=True)

    for_each = torch.vmap(pull_back, randomness="same")  # checkpointing may recompute dropout in there
    return Route(parameters, lambda gradient: [Dense(widen(each)) for each in for_each(gradient.dense())])

"""The forms that one use of a parameter gives its per-example gradients in.

B is the number of examples, T the positions in one, and p × d the shape of a weight.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpbench.clipping.rounding import has_bfloat16_tensor_cores, uses_tf32
from dpbench.kernels import fused

# On a CPU, wide operands, such as the logits' gradient, are worked on in slices of this many columns.
SLICE = 4096
CACHED = 2**19  # numbers; a CPU regroups this many of a convolution's inputs and output gradients at a time
SUM_BLOCK_TOKENS = 384  # the weighted sum adds up at most this many of an example's tokens in sequence


def precise(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(precise(tensor.dtype))


def precise_product(left: Tensor, right: Tensor) -> Tensor:
    """With a result of at least float32. A sum rounded to 16 bits could move by several C when one example leaves."""
    if left.dtype == right.dtype == torch.bfloat16 and has_bfloat16_tensor_cores(left.device):
        return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=torch.float32)
    dtype = precise(torch.promote_types(left.dtype, right.dtype))
    return left.to(dtype) @ right.to(dtype)


class Weights(NamedTuple):
    """Each example's factor in the sum [B], and the examples to leave out [B] (None if known to be none)."""

    factors: Tensor
    dropped: Tensor | None
    everywhere: bool = False  # whether those are left out of every parameter's sum, so that nothing needs their values

    def keep(self, tensor: Tensor) -> Tensor:
        """Masks, because 0 · NaN is NaN."""
        if self.dropped is None:
            return tensor
        if self.everywhere and tensor.is_cuda and fused().span(tensor):
            return fused().clear_(tensor, self.dropped)
        return tensor.masked_fill(_leading(self.dropped, tensor), 0)

    def limit_growth(self, measured_squares: Tensor, current_squares: Tensor) -> "Weights":
        """Return weights for a recomputed gradient, under which it adds no more than the measured one would have."""
        dropped = ~current_squares.isfinite() if self.dropped is None else self.dropped | ~current_squares.isfinite()
        shrinkage = torch.where(current_squares > measured_squares, measured_squares / current_squares, 1).sqrt()
        return Weights(self.factors * shrinkage.to(self.factors.dtype), dropped, self.everywhere)

    def sum(self, rows: Tensor) -> Tensor:
        """[n], of [B, n]."""
        if uses_tf32(rows.device, rows.dtype):  # which would round both operands; a matrix-vector product never does
            return torch.mv(self.keep(rows).T, self.factors.to(rows.dtype))
        return self.factors.to(rows.dtype) @ self.keep(rows)

    def scale(self, tensor: Tensor) -> Tensor:
        """Each example times its factor, rounded once to the type of `tensor`."""
        if tensor.is_cuda and tensor.numel():
            return fused().scale(tensor, self.factors, self.dropped)
        return (self.keep(tensor) * _leading(self.factors, tensor)).to(tensor.dtype)


def _leading(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.ndim - 1))


@dataclass
class Dense:
    """The gradients themselves: [B, *shape]."""

    values: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def dense(self) -> Tensor:
        return self.values

    def rows(self) -> Tensor:
        """[B, n], in the order of memory, so that nothing is copied."""
        return self.values.permute(0, *(dim + 1 for dim in self._order())).reshape(len(self.values), -1)

    def _order(self) -> list[int]:
        return sorted(range(self.values.ndim - 1), key=lambda dim: -self.values.stride(dim + 1))

    def arranged(self, total: Tensor) -> Tensor:
        """A view of `total` in the order of `rows`."""
        return total.view(self.values.shape[1:]).permute(self._order())

    def add_to(self, total: Tensor, weights: Weights) -> None:
        total = self.arranged(total)
        total.add_(weights.sum(self.rows()).view(total.shape))


class Bundle:
    """Small gradients side by side, with the sums that they go to, so that one call does for all."""

    def __init__(self, members: list[tuple[Dense, Tensor]]) -> None:
        self.rows = torch.cat([gradient.rows() for gradient, _ in members], dim=1)
        self._totals = [gradient.arranged(total) for gradient, total in members]

    def add(self, weights: Weights) -> None:
        parts = weights.sum(self.rows).split([total.numel() for total in self._totals])
        torch._foreach_add_(self._totals, [part.view(total.shape) for part, total in zip(parts, self._totals)])


@dataclass
class Outer:
    """Σ_t left[i, t] ⊗ right[i, t], from left [B, T, p] and right [B, T, d]."""

    left: Tensor
    right: Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        """T, p and d."""
        return self.left.shape[1], self.left.shape[2], self.right.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.left.dtype, self.right.dtype)

    @property
    def device(self) -> torch.device:
        return self.left.device

    @property
    def scales_left(self) -> bool:
        """Whether the weighted sum applies the clipping factors to `left`. It scales the narrower operand."""
        return self.left.shape[2] < self.right.shape[2]

    @property
    def sums_in_bfloat16(self) -> bool:
        """Whether the weighted sum rounds the scaled operand to bfloat16."""
        return self.dtype == torch.bfloat16 and has_bfloat16_tensor_cores(self.device)

    @property
    def sum_rounding_count(self) -> int:
        """The most additions that one of an example's terms passes through in the weighted sum."""
        return _count_sum_roundings(self.sizes[0], in_blocks=not self.sums_in_bfloat16)

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right

    def select_examples(self, indices: Tensor) -> "Outer":
        return Outer(self.left[indices], self.right[indices])

    def dense(self) -> Tensor:
        return precise_product(self.left.mT, self.right) if self.left.is_cuda else widen(self.left.mT @ self.right)

    def add_to(self, total: Tensor, weights: Weights) -> None:
        if self.sums_in_bfloat16:
            left, right = self._apply_weights(weights, torch.bfloat16)
            if total.dtype == torch.float32:
                torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
            else:
                total.add_(precise_product(left, right))
            return
        block_count = math.ceil(self.sizes[0] / SUM_BLOCK_TOKENS)
        for block in zip(self.left.chunk(block_count, dim=1), self.right.chunk(block_count, dim=1)):
            left, right = Outer(*block)._apply_weights(weights, precise(self.dtype))
            right = widen(right)
            for rows, columns in zip(total.split(SLICE), left.split(SLICE)):
                rows.add_(precise_product(columns, right))

    def _apply_weights(self, weights: Weights, scaled_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the operands [p, BT] and [BT, d] of the weighted sum."""
        if self.scales_left:
            left, right = weights.scale(self.left.to(scaled_dtype)), weights.keep(self.right)
        else:
            left, right = weights.keep(self.left), weights.scale(self.right.to(scaled_dtype))
        return left.flatten(0, 1).T, right.flatten(0, 1)


def _count_sum_roundings(token_count: int, in_blocks: bool) -> int:
    block_count = math.ceil(token_count / SUM_BLOCK_TOKENS) if in_blocks else 1
    return math.ceil(token_count / block_count) + block_count


@dataclass
class Rows:
    """Σ_t onehot(ids[i, t]) ⊗ right[i, t], for a table of `rows` rows: ids [B, T], right [B, T, d]."""

    ids: Tensor
    right: Tensor
    rows: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.ids.shape[1], self.rows, self.right.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        return self.right.dtype

    def select_examples(self, indices: Tensor) -> "Rows":
        return Rows(self.ids[indices], self.right[indices], self.rows)

    def merge_duplicates(self) -> "Rows":
        """Return the same gradient with each id's sum at its first token, and zero at its others, in at least float32.

        By a matrix multiplication, since a GPU's scatter adds in another order each time.
        """
        if self.ids.shape[1] == 1:
            return replace(self, right=widen(self.right))
        same_id = self.ids[:, :, None] == self.ids[:, None, :]
        is_repeat = same_id.tril(-1).any(2, keepdim=True)
        return replace(self, right=precise_product((same_id & ~is_repeat).to(self.dtype), self.right))

    def dense(self) -> Tensor:
        right = widen(self.right)
        table = right.new_zeros(len(right), self.rows, right.shape[2])
        return table.scatter_add_(1, self.ids[..., None].expand_as(right), right)

    def add_to(self, total: Tensor, weights: Weights) -> None:
        total.index_add_(0, self.ids.flatten(), weights.scale(widen(self.right)).flatten(0, 1).to(total.dtype))


@dataclass
class Patches:
    """A convolution's weight gradient, from inputs [B, m, c, *space] and output gradients [B, m, p, *space']."""

    inputs: Tensor
    outputs: Tensor
    shape: torch.Size
    geometry: dict[str, Any]  # stride, padding, dilation, transposed, output_padding and groups

    @property
    def plain(self) -> bool:
        return self.geometry["groups"] == 1 and not self.geometry["transposed"]

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.outputs.shape[1] * math.prod(self.outputs.shape[3:]), self.shape[0], math.prod(self.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.outputs.dtype

    @property
    def device(self) -> torch.device:
        return self.outputs.device

    @property
    def sums_in_bfloat16(self) -> bool:
        return self.dtype == torch.bfloat16 and has_bfloat16_tensor_cores(self.device)

    @property
    def sum_rounding_count(self) -> int:
        return _count_sum_roundings(self.sizes[0], in_blocks=self._unfolds and not self.sums_in_bfloat16)

    def select_examples(self, indices: Tensor) -> "Patches":
        return replace(self, inputs=self.inputs[indices], outputs=self.outputs[indices])

    @property
    def overlapping(self) -> bool:
        """Whether its windows share so many pixels that comparing pixels is less work than comparing windows."""
        if self.inputs.is_cuda:  # where one kernel compares the windows
            return False
        padded = math.prod(size + 2 * pad for size, pad in zip(self.inputs.shape[3:], self.geometry["padding"]))
        pixels_per_window = padded / math.prod(self.outputs.shape[3:])
        return pixels_per_window <= 3 and pixels_per_window**2 < math.prod(self.shape[2:])

    def factors(self) -> tuple[Tensor, Tensor]:
        """Of a plain convolution, with the kernel's axes before the channels, which no norm can tell."""
        padding = [side for pad in reversed(self.geometry["padding"]) for side in (pad, pad)]
        windows = self.inputs.movedim(2, -1)
        windows = (F.pad(windows, [0, 0, *padding]) if any(padding) else windows).contiguous()
        kernel = zip(self.shape[2:], self.geometry["stride"], self.geometry["dilation"])
        for dim, (size, stride, gap) in enumerate(kernel):
            windows = windows.unfold(2 + dim, gap * (size - 1) + 1, stride)[..., ::gap]
        tokens, p, d = self.sizes
        windows = windows.movedim(len(self.shape), -1)
        return self.outputs.movedim(2, -1).reshape(-1, tokens, p), windows.reshape(-1, tokens, d)

    def dense(self) -> Tensor:
        examples, kernel = len(self.inputs), self.shape[2:]
        if self._unfolds:
            return Outer(*self.factors()).dense().unflatten(2, (*kernel, -1)).movedim(-1, 2)
        values = self.inputs.new_empty(
            examples, self.shape[0], *kernel, self.shape[1], dtype=precise(self.inputs.dtype)
        )
        values = values.movedim(-1, 2)
        each = self.inputs[0].numel() + self.outputs[0].numel()
        count = max(2, CACHED // each) if values.is_cpu else examples
        for part, *operands in zip(values.split(count), self.inputs.split(count), self.outputs.split(count)):
            # The examples become groups of one wide convolution, with its channels last.
            inputs, outputs = (
                each.movedim((0, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1) for each in operands
            )
            part.copy_(self._weight_gradient(inputs, outputs, len(part)).unflatten(0, (len(part), -1)))
        return values

    @property
    def _unfolds(self) -> bool:
        """cuDNN is slow on as many groups as there are examples, and gives no float32 sum of bfloat16 operands."""
        return self.plain and self.inputs.is_cuda

    def add_to(self, total: Tensor, weights: Weights) -> None:
        if self._unfolds:
            summed = total.new_zeros(self.sizes[1:])
            Outer(*self.factors()).add_to(summed, weights)
            total.add_(summed.unflatten(1, (*self.shape[2:], -1)).movedim(-1, 1))
            return
        inputs, outputs = widen(weights.keep(self.inputs)), weights.scale(widen(self.outputs))
        total.add_(self._weight_gradient(inputs.flatten(0, 1), outputs.flatten(0, 1), 1))

    def _weight_gradient(self, inputs: Tensor, outputs: Tensor, copies: int) -> Tensor:
        weight = inputs.new_empty(copies * self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1)
        geometry = self.geometry | {"groups": copies * self.geometry["groups"]}
        wanted = [False, True, False]
        return torch.ops.aten.convolution_backward(outputs, inputs, weight, None, **geometry, output_mask=wanted)[1]


Factored = Outer | Rows | Patches
Gradient = Dense | Factored

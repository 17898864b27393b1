"""Triton kernels, each in place of several passes over a large tensor. Imported only for tensors on a GPU.

B is the number of examples and T the positions in one. Offsets are 64 bits wide wherever they span examples.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

BLOCK = 4096
MOST_FEATURES = 8192  # of a normalisation layer, whose rows must fit in registers
ROWS_AT_ONCE = 16
PREFETCH_BYTES = 48 * 2**10  # of shared memory, which every CUDA device has
GRAM_BLOCK_BYTES, GRAM_STAGES = 128, 4  # of a token's features in one tl.dot; blocks that are loaded ahead
# In a Gram entry: 2 × 64 for a block's truncating additions, 2 for Kahan's sum, and 66 for the sum over a tile.
GRAM_ROUNDING_COUNT = 196
UNDERFLOW_FLOOR = tl.constexpr(2.0**-102)  # float32's smallest normal number over its unit roundoff


@triton.jit
def _add_feature_block(
    first: tl.tensor,
    second: tl.tensor,
    gram: tl.tensor,
    compensation: tl.tensor,
    first_squares: tl.tensor,
    second_squares: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Kahan summation over the blocks keeps the error of a Gram entry independent of the width."""
    term = tl.dot(first, second.T, compensation, input_precision="tf32x3")
    total = gram + term
    first, second = first.to(tl.float32), second.to(tl.float32)
    first_squares += tl.sum(first * first, 1)
    second_squares += tl.sum(second * second, 1)
    return total, term - (total - gram), first_squares, second_squares


@triton.jit
def _compute_gram_tile(
    factor_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    token_count: tl.tensor,
    token_stride: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the inner products of the tokens `rows` with the tokens `columns`, and the norms of both."""
    features = tl.arange(0, DEPTH)[None, :]
    first_ptr = factor_ptr + rows[:, None] * token_stride + features
    second_ptr = factor_ptr + columns[:, None] * token_stride + features
    first_mask, second_mask = rows[:, None] < token_count, columns[:, None] < token_count
    gram = tl.zeros((rows.shape[0], rows.shape[0]), tl.float32)
    compensation = tl.zeros_like(gram)
    first_squares = tl.zeros((rows.shape[0],), tl.float32) + width * UNDERFLOW_FLOOR
    second_squares = first_squares
    aligned_width = width // DEPTH * DEPTH
    for start in range(0, aligned_width, DEPTH):  # without a mask on the features, which would stop wide loads
        first, second = tl.load(first_ptr + start, first_mask, 0.0), tl.load(second_ptr + start, second_mask, 0.0)
        gram, compensation, first_squares, second_squares = _add_feature_block(
            first, second, gram, compensation, first_squares, second_squares
        )
    if aligned_width < width:
        feature_mask = features + aligned_width < width
        first = tl.load(first_ptr + aligned_width, first_mask & feature_mask, 0.0)
        second = tl.load(second_ptr + aligned_width, second_mask & feature_mask, 0.0)
        gram, compensation, first_squares, second_squares = _add_feature_block(
            first, second, gram, compensation, first_squares, second_squares
        )
    return gram, tl.sqrt(first_squares), tl.sqrt(second_squares)


@triton.jit
def _ghost_moments_kernel(
    out_ptr: tl.tensor,
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    left_example_stride: tl.tensor,
    left_token_stride: tl.tensor,
    right_example_stride: tl.tensor,
    right_token_stride: tl.tensor,
    token_count: tl.tensor,
    p: tl.tensor,
    d: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile_count, program = tl.cdiv(token_count, TILE), tl.program_id(0)
    example = (program // (tile_count * tile_count)).to(tl.int64)
    row_tile, column_tile = program // tile_count % tile_count, program % tile_count
    squared_norm, left_moment, right_moment, magnitude = 0.0, 0.0, 0.0, 0.0
    if row_tile <= column_tile:  # the Gram matrices are symmetric
        rows = (row_tile * TILE + tl.arange(0, TILE)).to(tl.int64)
        columns = (column_tile * TILE + tl.arange(0, TILE)).to(tl.int64)
        left_gram, left_row_norms, left_column_norms = _compute_gram_tile(
            left_ptr + example * left_example_stride, rows, columns, token_count, left_token_stride, p, DEPTH
        )
        right_gram, right_row_norms, right_column_norms = _compute_gram_tile(
            right_ptr + example * right_example_stride, rows, columns, token_count, right_token_stride, d, DEPTH
        )
        squared_norm = tl.sum(tl.sum(left_gram * right_gram, 1))
        left_moment = tl.sum(tl.sum(tl.abs(right_gram) * left_column_norms[None, :], 1) * left_row_norms)
        right_moment = tl.sum(tl.sum(tl.abs(left_gram) * right_column_norms[None, :], 1) * right_row_norms)
        magnitude = tl.sum(left_row_norms * right_row_norms) * tl.sum(left_column_norms * right_column_norms)
    multiplicity, moment_stride = tl.where(row_tile == column_tile, 1.0, 2.0), tl.num_programs(0).to(tl.int64)
    tl.store(out_ptr + program, multiplicity * squared_norm)
    tl.store(out_ptr + program + moment_stride, multiplicity * (left_moment + right_moment))
    tl.store(out_ptr + program + 2 * moment_stride, multiplicity * left_moment)
    tl.store(out_ptr + program + 3 * moment_stride, multiplicity * magnitude)


def _tiling(tokens: int) -> tuple[int, int]:
    side = min(64, max(16, triton.next_power_of_2(tokens)))
    return side, triton.cdiv(tokens, side)


# An operation of torch's, so that its FLOPs can be counted.
@torch.library.custom_op("dpbench::compute_ghost_moments", mutates_args=())
def compute_ghost_moments(left: Tensor, right: Tensor) -> Tensor:
    """Return the moments [4, B] that `clipping/ghost.py` defines, of left [B, T, p] and right [B, T, d]."""
    left, right = (factor if factor.stride(2) == 1 else factor.contiguous() for factor in (left, right))
    (example_count, token_count, p), d = left.shape, right.shape[2]
    tile_size, tile_count = _tiling(token_count)
    out = left.new_empty(4, example_count, tile_count**2, dtype=torch.float32)
    strides = *left.stride()[:2], *right.stride()[:2]
    depth = GRAM_BLOCK_BYTES // max(left.element_size(), right.element_size())
    _ghost_moments_kernel[(out[0].numel(),)](
        out, left, right, *strides, token_count, p, d, tile_size, depth, num_stages=GRAM_STAGES
    )
    return out.sum(2, dtype=torch.float64)


@register_flop_formula(torch.ops.dpbench.compute_ghost_moments)
def _ghost_flops(left: torch.Size, right: torch.Size, **_: Any) -> int:
    side, tiles = _tiling(left[1])
    return left[0] * tiles * (tiles + 1) * side**2 * (left[2] + right[2])


def span(tensor: Tensor) -> int | None:
    """The length of the stretch of memory that each example has to itself, if it has one."""
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape[1:], tensor.stride()[1:]))
    return reach if tensor.numel() and reach <= tensor.stride(0) else None


@triton.jit
def _clear(values: tl.tensor, dropped: tl.tensor, stride: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    example = tl.program_id(0).to(tl.int64)
    if tl.load(dropped + example):
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            tl.store(values + example * stride + places, 0.0, places < count)


def clear_(tensor: Tensor, dropped: Tensor) -> Tensor:
    """Zeroes the `span` of each dropped example [B], and touches no other."""
    _clear[(len(tensor),)](tensor, dropped, tensor.stride(0), span(tensor), BLOCK)
    return tensor


@triton.jit
def _scale(
    out: tl.tensor, values: tl.tensor, factors: tl.tensor, dropped: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(count, BLOCK)
    example = (tl.program_id(0) // blocks).to(tl.int64)
    places = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(values + example * count + places, places < count) * tl.load(factors + example)
    tl.store(out + example * count + places, tl.where(tl.load(dropped + example), 0.0, scaled), places < count)


def scale(tensor: Tensor, factors: Tensor, dropped: Tensor) -> Tensor:
    """Each example times its factor [B], rounded once, or zero if it is dropped [B]."""
    tensor = tensor.contiguous()
    out, count = torch.empty_like(tensor), tensor[0].numel()
    _scale[(len(tensor) * triton.cdiv(count, BLOCK),)](out, tensor, factors, dropped, count, BLOCK)
    return out


@triton.jit
def _gains(
    out: tl.tensor,
    grads: tl.tensor,
    inputs: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    parts, part = tl.cdiv(tokens, ROWS), tl.program_id(0).to(tl.int64)
    first, places = part % parts * ROWS, tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for step in tl.range(ROWS, num_stages=STAGES):
        offsets = (part // parts * tokens + first + step) * width + places
        inside = places < tl.where(first + step < tokens, width, 0)
        values = tl.load(inputs + offsets, inside, 0.0).to(tl.float32)
        if CENTRED:
            values = tl.where(inside, values - tl.sum(values) / width, 0.0)
        normalised = values / tl.sqrt(tl.sum(values * values) / width + eps)
        total += tl.where(inside, tl.load(grads + offsets, inside, 0.0) * normalised, 0.0)
    tl.store(out + part * width + places, total, places < width)


def count_gain_stages(row_bytes: int) -> int:
    """Return the depth of the pipeline. Each stage after the first holds a row of both operands in shared memory."""
    return 1 + min(2, PREFETCH_BYTES // row_bytes)


def gain_gradients(grads: Tensor, inputs: Tensor, eps: float, centred: bool) -> Tensor:
    """[B, d]: of a layer norm's weight, or if not `centred` an RMS norm's, from [B, T, d]."""
    examples, tokens, width = inputs.shape
    out = inputs.new_empty(examples, triton.cdiv(tokens, ROWS_AT_ONCE), width, dtype=torch.float32)
    operands, block = (out, grads.contiguous(), inputs.contiguous()), triton.next_power_of_2(width)
    stage_count = count_gain_stages(block * (grads.element_size() + inputs.element_size()))
    _gains[(examples * out.shape[1],)](*operands, tokens, width, eps, centred, ROWS_AT_ONCE, block, stage_count)
    return out.sum(1)


@triton.jit
def _cross_entropy(
    losses: tl.tensor, logits: tl.tensor, targets: tl.tensor, width: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    top, total = float("-inf"), 0.0
    for start in range(0, width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        values = tl.where(places < words, tl.load(logits + places, places < width).to(tl.float32), float("-inf"))
        higher = tl.maximum(top, tl.max(values))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        top, total = higher, total * tl.exp(top - shift) + tl.sum(tl.exp(values - shift))
    normaliser, target = top + tl.log(total), tl.load(targets + row)
    for start in range(0, width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        chances = tl.exp(tl.load(logits + places, places < width).to(tl.float32) - normaliser)
        tl.store(logits + places, tl.where(places < words, chances - (places == target), 0.0), places < width)
    picked = tl.load(losses + row)
    tl.debug_barrier()  # every thread reads it before one overwrites it
    tl.store(losses + row, normaliser - picked)


def cross_entropy_(logits: Tensor, targets: Tensor, words: int) -> Tensor:
    """The losses [..., 1] of `targets` [..., 1] among the first `words` logits, which become their gradient."""
    # Made by torch from both operands, so that the clipper can follow the examples into the result.
    losses = logits.gather(-1, targets).float()
    arguments = losses, logits, targets.contiguous(), logits.shape[-1], words, BLOCK
    with torch._C.DisableTorchFunction():  # the clipper distrusts kernels, and this one keeps to each row
        _cross_entropy[(losses.numel(),)](*arguments, num_warps=8)
    return losses

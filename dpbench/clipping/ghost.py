"""Ghost norms, ‖Σ_t l_t ⊗ r_t‖² = Σ_{t,s} (l_t · l_s)(r_t · r_s), with the error bounds of `rounding.py`.

With L and R for the two Gram matrices, `moments` [4, B] are the sums over all t and s of

    L R,    ‖l_t‖‖l_s‖ |R| + ‖r_t‖‖r_s‖ |L|,    ‖l_t‖‖l_s‖ |R|,    ‖l_t‖‖l_s‖ ‖r_t‖‖r_s‖.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from dpbench.clipping.gradients import Factored, Outer, Patches, Rows, precise, precise_product, widen
from dpbench.clipping.rounding import (
    ACCUMULATION_ERROR,
    NORM_ERROR,
    OPERAND_ERROR,
    SQUARED_NORM,
    TF32_ROUNDOFF,
    bound_matmul_error,
    bound_relative_error,
    get_unit_roundoff,
    has_bfloat16_tensor_cores,
    uses_tf32,
)
from dpbench.kernels import fused

STRIP_TOKENS = 128  # rows of a Gram matrix that are computed together; symmetry gives those above the diagonal
# The error of a ghost norm grows with tokens × block width. This product keeps ordinary gradients within tolerance.
BLOCK_AREA, BLOCK_ALIGNMENT = 20480, 64
SCALAR_ROUNDINGS = 4  # for a clipping factor, the product of two Gram entries, and the addition to a sum
MOMENT_MARGIN = 1.01  # for the rounding of the moments themselves, which are sums of nonnegative terms

GramStrip = Callable[[int, int], Tensor]  # from (start, stop) to the rows start:stop and the columns :stop


def compute_ghost_terms(uses: list[Factored]) -> Tensor:
    """Return the `terms` [4, B] of the sum of `uses`, as `Chooser.choose` gave them. Not all may be `Rows`."""
    products = [use for use in uses if not isinstance(use, Rows)]
    terms = _compute_product_terms(products)
    if isinstance(lookup := uses[-1], Rows):
        _add_lookup_terms(terms, lookup, products)
    return terms


def _compute_product_terms(uses: list[Outer | Patches]) -> Tensor:
    token_count = sum(use.sizes[0] for use in uses)
    device = uses[0].device
    dtype = _get_coarsest_dtype(uses)
    terms, rounding_count = _compute_moments(uses)
    gram_error = bound_relative_error(rounding_count + SCALAR_ROUNDINGS, dtype)
    margin = MOMENT_MARGIN * (1 + gram_error * token_count)  # the moments hold the computed L and R, not the true ones

    operand_roundoff = 0.0
    if any(use.sums_in_bfloat16 for use in uses):
        operand_roundoff = get_unit_roundoff(torch.bfloat16)
    if any(uses_tf32(device, precise(use.dtype)) and not use.sums_in_bfloat16 for use in uses):
        # Both operands are rounded, and (√a + √b)² ≤ 2(a + b).
        terms[OPERAND_ERROR] = terms[NORM_ERROR]
        operand_roundoff = math.sqrt(2) * max(operand_roundoff, TF32_ROUNDOFF)
    sum_roundings = sum(use.sum_rounding_count + SCALAR_ROUNDINGS for use in uses)
    # Tensor cores truncate when they add, and the product of two operands' errors is a further term.
    sum_error = bound_relative_error(sum_roundings * (2 if operand_roundoff else 1), dtype)
    sum_error += TF32_ROUNDOFF**2 if operand_roundoff else 0.0

    terms[NORM_ERROR].mul_(margin * gram_error)
    terms[OPERAND_ERROR].mul_(margin * operand_roundoff**2)
    terms[ACCUMULATION_ERROR].mul_(margin * sum_error**2)
    return terms


def _get_coarsest_dtype(uses: Sequence[Factored]) -> torch.dtype:
    return max((precise(use.dtype) for use in uses), key=get_unit_roundoff)


def _compute_moments(uses: list[Outer | Patches]) -> tuple[Tensor, int]:
    """Return the moments, with the operand that the weighted sum scales as l, and the roundings in a Gram entry."""
    token_count = sum(use.sizes[0] for use in uses)
    _, p, d = uses[0].sizes
    block_width = BLOCK_ALIGNMENT * math.ceil(BLOCK_AREA / BLOCK_ALIGNMENT / token_count)
    # A block's inner product, and then the pairwise sum of the blocks.
    rounding_count = min(block_width, max(p, d)) + math.ceil(math.log2(max(1, max(p, d) / block_width)))
    if len(uses) == 1 and isinstance(patches := uses[0], Patches) and patches.overlapping:
        outputs = patches.outputs.movedim(2, -1).flatten(1, -2)
        window_gram = _compute_window_gram(patches, block_width)
        moments = _reduce_strips(
            partial(_compute_gram_strip, outputs, block_width),
            lambda start, stop: window_gram[:, start:stop, :stop],
            patches.sizes,
        )
        return moments, rounding_count + sum(patches.shape[2:])

    left, right = _concatenate_factors(uses)
    scaled, unscaled = (left, right) if Outer(left, right).scales_left else (right, left)
    if has_bfloat16_tensor_cores(left.device) and left.dtype != torch.float64:
        return fused().compute_ghost_moments(scaled, unscaled), fused().GRAM_ROUNDING_COUNT
    get_scaled_strip = partial(_compute_gram_strip, scaled, block_width)
    get_unscaled_strip = partial(_compute_gram_strip, unscaled, block_width)
    return _reduce_strips(get_scaled_strip, get_unscaled_strip, (token_count, p, d)), rounding_count


def _concatenate_factors(uses: list[Outer | Patches]) -> tuple[Tensor, Tensor]:
    """Several uses of a weight are one use with all their tokens."""
    if len(uses) == 1:
        return uses[0].factors()
    lefts, rights = zip(*(use.factors() for use in uses))
    return torch.cat(lefts, dim=1), torch.cat(rights, dim=1)


def _compute_gram_strip(factor: Tensor, block_width: int, start: int, stop: int) -> Tensor:
    """Sum blocks of features pairwise, since a library may add up a whole inner product in sequence."""
    rows, columns = factor[:, start:stop].split(block_width, dim=2), factor[:, :stop].mT.split(block_width, dim=1)
    return _sum_block_products(list(zip(rows, columns)))


def _sum_block_products(blocks: list[tuple[Tensor, Tensor]]) -> Tensor:
    if len(blocks) == 1:
        rows, columns = blocks[0]
        return torch.bmm(widen(rows), widen(columns))
    middle = len(blocks) // 2
    return _sum_block_products(blocks[:middle]).add_(_sum_block_products(blocks[middle:]))


def _reduce_strips(get_left_strip: GramStrip, get_right_strip: GramStrip, sizes: tuple[int, int, int]) -> Tensor:
    """Return the moments of two Gram matrices, from their lower triangles. Overwrites the strips."""
    token_count, p, d = sizes
    left_norms: list[Tensor] = []
    right_norms: list[Tensor] = []
    strip_sums = []
    for start in range(0, token_count, STRIP_TOKENS):
        stop = min(start + STRIP_TOKENS, token_count)
        left_gram, right_gram = get_left_strip(start, stop), get_right_strip(start, stop)
        left_norms.append(_get_token_norms(left_gram, start, max(p, d)))
        right_norms.append(_get_token_norms(right_gram, start, max(p, d)))
        column_sums = [
            (left_gram * right_gram).sum(1, dtype=torch.float64),
            _sum_weighted_columns(right_gram.abs_(), left_norms),
            _sum_weighted_columns(left_gram.abs_(), right_norms),
        ]
        moments = torch.stack(column_sums)
        moments[:, :, :start].mul_(2)  # these columns also stand for their mirror image
        strip_sums.append(moments.sum(2))
    squared_norm, left_moment, right_moment = reduce(torch.add, strip_sums)
    total_magnitude = (torch.cat(left_norms, dim=1) * torch.cat(right_norms, dim=1)).sum(1, dtype=torch.float64)
    return torch.stack([squared_norm, left_moment + right_moment, left_moment, total_magnitude.square()])


def _get_token_norms(strip: Tensor, start: int, width: int) -> Tensor:
    """Return the norms of a strip's tokens, raised so that a relative error bound also covers underflow."""
    floor = width * torch.finfo(strip.dtype).tiny / get_unit_roundoff(strip.dtype)
    return (strip.diagonal(start, dim1=1, dim2=2) + floor).sqrt_()


def _sum_weighted_columns(strip: Tensor, norms: list[Tensor]) -> Tensor:
    """Return Σ_t norm_t · strip[t, s] · norm_s for each s. `norms` has the tokens of each strip up to this one."""
    return torch.bmm(norms[-1].unsqueeze(1), strip).squeeze(1).mul_(torch.cat(norms, dim=1))


def _compute_window_gram(use: Patches, block_width: int) -> Tensor:
    """Two windows' inner product is the sum of their pixels', so no window need be copied out."""
    pixels = use.inputs.movedim(2, -1).flatten(1, -2)
    grid = (use.inputs.shape[1], *use.inputs.shape[3:])
    gram = _compute_gram_strip(pixels, block_width, 0, pixels.shape[1]).view(-1, *grid, *grid)
    kernel = zip(
        use.shape[2:], use.outputs.shape[3:], *(use.geometry[name] for name in ("stride", "dilation", "padding"))
    )
    for dim, (size, count, stride, dilation, padding) in enumerate(kernel, start=2):
        pair = (dim, dim + len(grid))
        summed = gram.new_zeros([count if axis in pair else length for axis, length in enumerate(gram.shape)])
        for offset in range(-padding, size * dilation - padding, dilation):
            # The windows in which the tap at this offset meets a pixel, and not the padding.
            first, last = max(0, -(offset // stride)), min(count - 1, (gram.shape[dim] - 1 - offset) // stride)
            if first <= last:
                input_span = slice(first * stride + offset, last * stride + offset + 1, stride)
                _slice_axes(summed, pair, slice(first, last + 1)).add_(_slice_axes(gram, pair, input_span))
        gram = summed
    return gram.reshape(len(gram), use.sizes[0], use.sizes[0])


def _slice_axes(tensor: Tensor, axes: tuple[int, int], span: slice) -> Tensor:
    return tensor[tuple(span if axis in axes else slice(None) for axis in range(tensor.ndim))]


def _add_lookup_terms(terms: Tensor, lookup: Rows, products: list[Outer | Patches]) -> None:
    """Add an embedding's rows, which cannot cancel each other, and their cross term with a tied weight's other uses."""
    rows = lookup.right
    row_norms = torch.linalg.vector_norm(rows, dim=2)
    squared_norm = row_norms.square().sum(1, dtype=torch.float64)
    terms[SQUARED_NORM].add_(squared_norm)
    terms[NORM_ERROR].add_(squared_norm, alpha=bound_relative_error(rows.shape[2] + SCALAR_ROUNDINGS, rows.dtype))
    dtype = _get_coarsest_dtype([lookup, *products])
    for product in products:
        left, right = product.factors()
        # [B, S, T]: the product's coefficient at token s on the row that token t looked up.
        coefficients = widen(left.gather(2, lookup.ids[:, None, :].expand(-1, left.shape[1], -1)))
        cross_term = (coefficients * precise_product(right, rows.mT)).sum((1, 2), dtype=torch.float64)
        right_norms = torch.linalg.vector_norm(right, dim=2, dtype=coefficients.dtype)
        magnitude = (coefficients.abs() * right_norms[:, :, None] * row_norms[:, None]).sum((1, 2))
        cross_error = bound_matmul_error(rows.shape[2] + SCALAR_ROUNDINGS, rows.device, dtype)
        terms[SQUARED_NORM].add_(cross_term, alpha=2)
        terms[NORM_ERROR].add_(magnitude, alpha=2 * MOMENT_MARGIN * cross_error)
    # The uses can cancel each other, so the rows' share of the sum's error is not relative to the whole gradient.
    sum_error = bound_relative_error(2 * sum(use.sum_rounding_count + SCALAR_ROUNDINGS for use in products), dtype)
    terms[ACCUMULATION_ERROR].sqrt_().add_(squared_norm.sqrt(), alpha=sum_error).square_()

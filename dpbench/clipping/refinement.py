"""Replaces a ghost norm whose error bound is too wide by the norm of the per-example gradient itself."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dpbench.clipping.gradients import Dense, Factored, Weights
from dpbench.clipping.norms import materialize_gradient, squared_norms
from dpbench.clipping.rounding import BOUND_TOLERANCE, SQUARED_NORM, bound_norm

NEGLIGIBLE_NORM = 1e-9  # the allowance for underflow is not zero even when the gradient is
CHUNK_ELEMENTS = 2**22  # of the gradients that are held at once, unless a single one is larger


class Refinement(NamedTuple):
    """The examples [n] whose gradients of one parameter were materialized, and their squared norms [n]."""

    indices: Tensor
    squares: Tensor

    def add_gradients(self, uses: list[Factored], total: Tensor, weights: Weights) -> None:
        """Add these examples' gradients as dense tensors, and the other examples' as factors."""
        if len(self.indices) < len(weights.factors):
            remaining_weights = weights._replace(factors=weights.factors.index_fill(0, self.indices, 0))
            for use in uses:
                use.add_to(total, remaining_weights)
        for chunk, gradient in _materialize_chunks(uses, self.indices):
            # The gradient was not kept, and its second computation need not round as the first did.
            chunk_weights = Weights(weights.factors[self.indices[chunk]], None)
            gradient.add_to(total, chunk_weights.limit_growth(self.squares[chunk], squared_norms(gradient.rows())))


def find_overclipped_examples(terms: Tensor) -> Tensor:
    """Return the indices of the examples whose bound exceeds their norm by more than the tolerance."""
    tolerated_bound = BOUND_TOLERANCE * terms[SQUARED_NORM].clamp(min=0).sqrt() + NEGLIGIBLE_NORM
    return (bound_norm(terms) > tolerated_bound).nonzero()[:, 0]


def refine_terms(uses: list[Factored], terms: Tensor, indices: Tensor) -> Refinement:
    """Overwrite the `terms` of `uses` with exact ones, for the examples at `indices`."""
    squares = torch.cat([squared_norms(gradient.rows()) for _, gradient in _materialize_chunks(uses, indices)])
    terms[:, indices] = 0
    terms[SQUARED_NORM, indices] = squares
    return Refinement(indices, squares)


def _materialize_chunks(uses: list[Factored], indices: Tensor) -> Iterator[tuple[slice, Dense]]:
    _, p, d = uses[0].sizes
    chunk_size = max(1, CHUNK_ELEMENTS // (p * d))
    for start in range(0, len(indices), chunk_size):
        chunk = slice(start, start + chunk_size)
        yield chunk, materialize_gradient([use.select_examples(indices[chunk]) for use in uses])

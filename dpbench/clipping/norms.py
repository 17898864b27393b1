"""Squared per-example norms of one parameter's gradient, and the choice of how to get them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from dpbench.clipping.ghost import compute_ghost_terms
from dpbench.clipping.gradients import SLICE, Dense, Factored, Gradient, Patches, Rows, precise, widen
from dpbench.clipping.rounding import bound_norm

# Writing one number of a per-example gradient and reading it twice takes as long as about this many multiplications.
TRAFFIC = 100
SHIFTING = 200  # likewise, for adding up one inner product of windows from those of their pixels


@dataclass
class Chooser:
    """Picks, for each parameter, ghost norms or the gradients themselves."""

    method: str
    examples: int
    spare_bytes: int  # what `auto` may still hold beyond the leaner of the two

    def choose(self, uses: list[Gradient]) -> list[Gradient]:
        """The `uses` as factors, with all lookups merged into the last, or their sum as one dense gradient."""
        factored = [use for use in uses if not isinstance(use, Dense) and (not isinstance(use, Patches) or use.plain)]
        if len(factored) < len(uses) or not self._prefers_ghost(factored):
            return [materialize_gradient(uses)]
        lookups = [use for use in uses if isinstance(use, Rows)]
        products = [use for use in uses if not isinstance(use, Rows)]
        return [*products, _merge_lookups(lookups)] if lookups else uses

    def _prefers_ghost(self, uses: list[Factored]) -> bool:
        if self.method != "auto":
            return self.method != "materialize"
        _, p, d = uses[0].sizes
        tokens = sum(use.sizes[0] for use in uses)
        width = d if all(isinstance(use, Rows) for use in uses) else p + d
        if isinstance(only := uses[0], Patches) and len(uses) == 1 and only.overlapping:
            width = p + only.shape[1] + SHIFTING
        extra_bytes = 4 * self.examples * (p * d - tokens * width)
        if extra_bytes <= 0:
            return False
        if tokens**2 * width < TRAFFIC * p * d or extra_bytes > self.spare_bytes:
            return True
        self.spare_bytes -= extra_bytes
        return False


def materialize_gradient(uses: Sequence[Gradient]) -> Dense:
    return Dense(reduce(torch.add, (use.dense() for use in uses)))


def _merge_lookups(lookups: list[Rows]) -> Rows:
    if len(lookups) == 1:
        return lookups[0].merge_duplicates()
    ids, gradients = torch.cat([use.ids for use in lookups], dim=1), torch.cat([use.right for use in lookups], dim=1)
    return Rows(ids, gradients, lookups[0].rows).merge_duplicates()


def get_explicit_values(chosen: list[Gradient]) -> Tensor | None:
    """Return the nonzero entries [B, n] of the gradients that `Chooser.choose` gave, or None if they are factored."""
    if isinstance(chosen[0], Dense):
        return chosen[0].rows()
    return chosen[0].right.flatten(1) if isinstance(chosen[0], Rows) else None


def bound_squared_norms(chosen: list[Gradient]) -> Tensor:
    """Upper bounds [B] on the squared norms of what `Chooser.choose` gave."""
    if (values := get_explicit_values(chosen)) is not None:
        return squared_norms(values)
    return bound_norm(compute_ghost_terms(cast(list[Factored], chosen))).square()


def squared_norms(rows: Tensor) -> Tensor:
    """Of each row of [B, n], in float64. No more than SLICE squares are added up in float32, whose error is bounded."""
    whole = rows.shape[1] // SLICE * SLICE
    squares = widen(rows[:, whole:]).square().sum(1).double()
    if whole:
        blocks = rows[:, :whole].unflatten(1, (-1, SLICE))
        block_norms = torch.linalg.vector_norm(blocks, dim=2, dtype=precise(rows.dtype))
        squares += block_norms.square().sum(1, dtype=torch.float64)
    return squares


def compute_norm(*tensors: Any) -> float:
    """Return the Euclidean norm of all entries of `tensors`, accumulated as in `squared_norms`."""
    return float(sum(squared_norms(tensor.reshape(1, -1)) for tensor in tensors)) ** 0.5

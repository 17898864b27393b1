"""Turns one batch's per-example gradients, as they arrive, into clipped sums."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor

from dpbench.clipping.ghost import compute_ghost_terms
from dpbench.clipping.gradients import Bundle, Dense, Factored, Gradient, Weights
from dpbench.clipping.norms import Chooser, bound_squared_norms, get_explicit_values, squared_norms
from dpbench.clipping.refinement import Refinement, find_overclipped_examples, refine_terms
from dpbench.clipping.rounding import (
    BOUND_TOLERANCE,
    SQUARED_NORM,
    bound_norm,
    has_deterministic_backward,
    use_full_cpu_precision,
)
from dpbench.kernels import suspend_cpu_kernels

Sums = dict[Tensor, Tensor]
BUNDLED = 2**15  # numbers of one example; smaller gradients are joined until they come to as many


@dataclass
class Group:
    """Parameters that share one norm."""

    arrived: int = 0
    squares: list[Tensor] = field(default_factory=list)  # of dense gradients
    terms: list[Tensor] = field(default_factory=list)  # of factored gradients; see rounding.py
    additions: list[Callable[[Weights], None]] = field(default_factory=list)
    small: list[tuple[Dense, Tensor]] = field(default_factory=list)  # with the sum that each goes to
    small_numbers: int = 0

    def sum_terms(self, *extra_terms: Tensor) -> Tensor:
        """Return the sum [4, B] of all that has been measured and of `extra_terms`."""
        total = torch.stack([*self.terms, *extra_terms]).sum(0)
        if self.squares:
            total[SQUARED_NORM].add_(torch.stack(self.squares).sum(0))
        return total


class ClippedSums:
    """A group is added to `sums`, and let go, as soon as it is complete.

    With `two_passes`, nothing is kept or added until `add` is called with the gradients again.
    """

    def __init__(
        self,
        sums: Sums,
        groups: Mapping[Tensor, Hashable],
        factors: Callable[[Tensor], Tensor],
        chooser: Chooser,
        two_passes: bool = False,
    ) -> None:
        self._sums, self._groups, self._factors, self._chooser = sums, groups, factors, chooser
        self._two_passes = two_passes
        self._sizes = Counter(groups.values())
        self._open: dict[Hashable, Group] = defaultdict(Group)
        self._weights: dict[Hashable, Weights] = {}
        self._refinements: dict[Tensor, Refinement] = {}
        first = next(iter(sums))
        # A GPU's second backward pass may round differently, so it is held to each parameter's first squared bound.
        self._remeasures = two_passes and not has_deterministic_backward(first.device)
        self._first_bounds: dict[Tensor, Tensor] = {}
        self._dtype = first.dtype
        self._squares = first.new_zeros(chooser.examples, dtype=torch.float64)

    @use_full_cpu_precision()
    def measure(self, parameter: Tensor, gradients: list[Gradient]) -> None:
        kept, name = self._chooser.choose(gradients), self._groups[parameter]
        group = self._open[name]
        if isinstance(kept[0], Dense) and parameter.numel() < BUNDLED and not self._remeasures:
            group.small.append((kept[0], self._sums[parameter]))
            group.small_numbers += parameter.numel()
        else:
            self._measure_chosen(group, parameter, kept)
            self._hold(group, partial(self._add_chosen, parameter, kept))
        group.arrived += 1
        if group.arrived == self._sizes[name]:
            self._close(name)
        elif group.small_numbers >= BUNDLED:
            self._bundle(group)

    @torch.no_grad()
    @use_full_cpu_precision()
    def finish(self) -> Tensor:
        """Closes the groups in which some parameter went unused, and returns the norms over all groups [B]."""
        for name in list(self._open):
            self._close(name)
        return self._squares.sqrt().to(self._dtype)

    @use_full_cpu_precision()
    def add(self, parameter: Tensor, gradients: list[Gradient]) -> None:
        """Add the gradients of the second pass, in the form in which the first pass measured them."""
        kept, weights = self._chooser.choose(gradients), self._weights[self._groups[parameter]]
        if self._remeasures:
            weights = weights.limit_growth(self._first_bounds.pop(parameter), bound_squared_norms(kept))
        self._add_chosen(parameter, kept, weights)

    def _measure_chosen(self, group: Group, parameter: Tensor, gradients: list[Gradient]) -> None:
        if (values := get_explicit_values(gradients)) is not None:
            group.squares.append(squared_norms(values))
        else:
            uses = cast(list[Factored], gradients)
            with suspend_cpu_kernels():
                terms = compute_ghost_terms(uses)
                # A GPU cannot branch on the terms without making the host wait, so it clips by their bound instead.
                indices = find_overclipped_examples(group.sum_terms(terms)) if terms.is_cpu else None
            if indices is not None and len(indices):
                self._refinements[parameter] = refine_terms(uses, terms, indices)
            group.terms.append(terms)
        if self._remeasures:
            self._first_bounds[parameter] = bound_norm(terms).square() if values is None else group.squares[-1]

    def _add_chosen(self, parameter: Tensor, gradients: list[Gradient], weights: Weights) -> None:
        total = self._sums[parameter]
        # Partial sums can cancel, so a total of lower precision receives only the finished one.
        dtype = reduce(torch.promote_types, (gradient.dtype for gradient in gradients), total.dtype)
        target = total if dtype == total.dtype else torch.zeros_like(total, dtype=dtype)
        if refinement := self._refinements.pop(parameter, None):
            refinement.add_gradients(cast(list[Factored], gradients), target, weights)
        else:
            for gradient in gradients:
                gradient.add_to(target, weights)
        if target is not total:
            total.add_(target)

    def _hold(self, group: Group, addition: Callable[[Weights], None]) -> None:
        if not self._two_passes:
            group.additions.append(addition)

    def _bundle(self, group: Group) -> None:
        if group.small:
            bundle = Bundle(group.small)
            group.small, group.small_numbers = [], 0
            group.squares.append(squared_norms(bundle.rows))
            self._hold(group, bundle.add)

    def _close(self, name: Hashable) -> None:
        self._bundle(group := self._open.pop(name))
        if group.terms:
            terms = group.sum_terms()
            squares = terms[SQUARED_NORM].clamp(min=0)
            norms = torch.maximum(squares.sqrt(), bound_norm(terms) / BOUND_TOLERANCE)
        else:
            squares = torch.stack(group.squares).sum(0)
            norms = squares.sqrt()
        self._squares = self._squares + squares
        dropped = ~norms.square().to(self._dtype).isfinite()  # a larger norm could make its factor subnormal
        # On a GPU, asking whether any was dropped would make the host wait.
        masks = not norms.is_cpu or bool(dropped.any())
        factors = self._factors(norms).to(self._dtype).masked_fill(dropped, 0)
        self._weights[name] = Weights(factors, dropped if masks else None, everywhere=len(self._sizes) == 1)
        while group.additions:
            group.additions.pop()(self._weights[name])

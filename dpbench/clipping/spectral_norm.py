"""Moves spectral normalization's power iteration out of the forward passes, whose number depends on the batch.

The iteration reads only the weights. Run once per step, it is post-processing, and every example of the step sees the
same singular vectors. It updates them in place, so CUDA graph replays read the current values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


class PowerIterations:
    """The power iterations that a forward pass of `model` would run in its current mode."""

    def __init__(self, model: nn.Module) -> None:
        self._norms: list[Any] = []
        self._updates: list[Callable[[], object]] = []
        for module in model.modules():
            if isinstance(module, ParametrizationList):
                norms = [each for each in module if isinstance(each, _SpectralNorm) and each.training]
                self._add_update(module, norms)
            if module._forward_pre_hooks and module.training:
                for hook in module._forward_pre_hooks.values():
                    if isinstance(hook, SpectralNorm):
                        self._add_update(partial(hook.compute_weight, module, do_power_iteration=True), [hook])

    def __bool__(self) -> bool:
        return bool(self._norms)

    def _add_update(self, update: Callable[[], object], norms: list[Any]) -> None:
        # A norm that is suspended has a count of 0, and that of a vector has no count.
        if active_norms := [norm for norm in norms if getattr(norm, "n_power_iterations", 0)]:
            self._norms += active_norms
            self._updates.append(update)

    def advance(self, device: torch.device) -> None:
        """Update the singular vectors as one forward pass would."""
        for update in self._updates:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                update()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Make forward passes use the singular vectors without updating them."""
        counts = [norm.n_power_iterations for norm in self._norms]
        try:
            for norm in self._norms:
                norm.n_power_iterations = 0
            yield
        finally:
            for norm, count in zip(self._norms, counts):
                norm.n_power_iterations = count

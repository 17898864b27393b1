"""A run's noise, step by step: row i of C⁻¹Z, in memory that does not grow with the steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpbench.errors import UsageError
from dpbench.machine import GIB, free_bytes
from dpbench.noise.pcg import draw_pcg_gaussian
from dpbench.noise.variates import draw_gaussian
from dpbench.privacy.keys import Key
from dpbench.privacy.planning import Plan


def buffers_that_fit(numbers: int, device: torch.device, limit_bytes: int | None = None, share: float = 1.0) -> int:
    """Of `numbers` float32 numbers each, beside the gradient and the optimiser's two moments."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_bytes(limit_bytes)
    return max(0, int(share * (free // (4 * numbers) - 3)))


class Noise:
    """The key and the step decide the draw. In order, a step costs one update; any other is replayed from the start."""

    def __init__(self, plan: Plan, key: Key) -> None:
        self.plan, self.key = plan, key
        self._strategy: Any = plan.factorization and plan.factorization.strategy
        self.correlated = bool(self._strategy and self._strategy.buffers and plan.noise_scale)
        self.buffers = torch.empty(0)
        self.first_cipher_step = 0  # earlier steps were taken before a format-1 checkpoint
        self._next: int | None = None  # the step that the buffers are ready for

    def draw(self, step: int, out: Tensor, scale: float) -> None:
        """Overwrites the flat tensor `out` with the noise of `step`, times `scale`."""
        std = self.plan.noise_scale * scale
        if not self.correlated:
            self._fresh(step, out, std)
        elif self.plan.regenerate:
            self._regenerate(step, out, std)
        else:
            first = self._next if self._next is not None and self._next <= step else self._restart(out)
            self._next = None  # an interruption leaves the buffers half updated
            for each in range(first, step + 1):
                self._fresh(each, out)
                self._update()(each, out)
            self._next = step + 1
            out.mul_(std)

    def resume(self, step: int, buffers: Tensor, device: torch.device) -> None:
        """From the buffers that were ready for `step`."""
        self.buffers, self._next = buffers.to(device, copy=True), step

    def _fresh(self, step: int, out: Tensor, std: float = 1.0) -> None:
        key = self.key.child("step", step).child("noise")
        if self.plan.lmo:
            from dpbench.noise.lmo import draw_lmo

            draw_lmo(out, self.plan.lmo.unit, std, key)
        elif step < self.first_cipher_step:  # regenerated noise must repeat the draw that the step really used
            draw_pcg_gaussian(out, std, key)
        else:
            draw_gaussian(out, std, key)

    def _restart(self, out: Tensor) -> int:
        if not self.buffers.numel():
            wanted, fitting = self.plan.buffers, buffers_that_fit(out.nbytes // 4, out.device)
            if wanted > fitting:
                raise UsageError(
                    f"the noise's {wanted} buffers would take {wanted * out.nbytes / GIB:.1f} GiB, and {fitting} fit; "
                    f"plan with max_buffers={fitting}, train fewer parameters, or use bisr with regenerate"
                )
            self.buffers = out.new_empty(wanted, len(out))
        self.buffers.zero_()
        return 0

    def _update(self) -> Callable[[int, Tensor], None]:
        """What turns a fresh draw into the step's noise, in place."""
        from dpbench.privacy.factorizations.strategies import BandedInverse, Buffered

        if isinstance(self._strategy, Buffered):
            return self._decaying
        return self._moving_sum if isinstance(self._strategy, BandedInverse) else self._substitution

    def _substitution(self, step: int, out: Tensor) -> None:
        """Solves row `step` of Cw = z. The buffers hold the latest w, in a ring."""
        row = self._strategy.row(step)
        out.addmv_(self.buffers.T, self._in_ring(row, step), beta=1 / row[0], alpha=-1 / row[0])
        self.buffers[step % len(self.buffers)] = out

    def _moving_sum(self, step: int, out: Tensor) -> None:
        """The buffers hold the latest z, in a ring."""
        row = self._strategy.coefficients
        past = torch.mv(self.buffers.T, self._in_ring(row, step))  # unlike `@`, never in TF32
        self.buffers[step % len(self.buffers)] = out
        out.mul_(row[0]).add_(past)

    def _decaying(self, step: int, out: Tensor) -> None:
        out.addmv_(self.buffers.T, self._tensor(self._strategy.scales), alpha=-1)
        torch.addcmul(out, self.buffers, self._tensor(self._strategy.decays)[:, None], out=self.buffers)

    def _regenerate(self, step: int, out: Tensor, std: float) -> None:
        row, earlier = self._strategy.coefficients, torch.empty_like(out)
        self._fresh(step, out, row[0])
        for lag, coefficient in enumerate(row[1 : step + 1], start=1):
            self._fresh(step - lag, earlier)
            out.add_(earlier, alpha=coefficient)
        out.mul_(std)  # last, so that the coefficients are exactly those accounted for

    def _in_ring(self, row: np.ndarray, step: int) -> Tensor:
        """Each buffer's coefficient, from those of the lags."""
        return self._tensor(np.roll(row[:0:-1], step))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=self.buffers.dtype).to(self.buffers.device, non_blocking=True)

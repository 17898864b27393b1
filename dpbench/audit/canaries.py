"""Trains on canaries with the real trainer. Each has coordinates of its own, so one run is many trials."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from dpbench.clipping.clipper import Clipper
from dpbench.clipping.unclipped import Unclipped
from dpbench.privacy.keys import Key
from dpbench.privacy.planning import Plan
from dpbench.privacy.samplers import Fixed
from dpbench.training.trainer import Trainer

LAYERS = 2  # so that clipping each of them to the whole norm shows
OVERSIZE = 100.0  # the least of the gradients, in clipping norms; they differ, so that a factor on the wrong one shows


def loss(tables: nn.ModuleList, batch: dict[str, Tensor]) -> Tensor:
    """Its gradient is `size` at each of the canary's coordinates."""
    first, second = (table(batch["row"]).sum(1) for table in tables)
    return (first + second) * batch["size"]


class Canaries:
    def __init__(
        self,
        plan: Plan,
        width: int,
        max_norm: float,
        summer: Callable[[nn.Module], Clipper | Unclipped],
        device: torch.device,
    ) -> None:
        self.plan, self.width, self.max_norm = plan, width, max_norm
        self.model = nn.ModuleList(nn.Embedding(plan.examples, width // LAYERS, device=device) for _ in range(LAYERS))
        self.summer = summer(self.model)

    def observe(self, present: bool, evidence: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor | None]:
        """One run's `evidence` [canaries, steps] of the gradients that the optimiser got, in clipping norms.

        An absent canary has a zero gradient. Where the guarantee does not rest on a secret order, the steps at which
        each canary really took part [canaries, steps] come too.
        """
        plan, key = self.plan, Key()
        size = present * OVERSIZE * self.max_norm / self.width**0.5
        data = {"row": torch.arange(plan.examples), "size": size * OVERSIZE ** torch.rand(plan.examples)}
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        trainer = Trainer(self.summer, loss, data, plan, optimizer, micro_batch_tokens=0, key=key)
        seen = []
        for _ in range(plan.steps):
            trainer.step()
            gradients = torch.cat([each.grad for each in self.model.parameters() if each.grad is not None], dim=1)
            seen.append(evidence(gradients.cpu() * (plan.sampler.mean_batch_size / self.max_norm)))
        if not isinstance(plan.sampler, Fixed):
            return torch.stack(seen, dim=1), None
        visits = np.zeros((plan.examples, plan.steps), dtype=np.float32)
        for step in range(plan.steps):
            visits[plan.sample(step, key), step] = 1
        return torch.stack(seen, dim=1), torch.from_numpy(visits)

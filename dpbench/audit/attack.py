"""The likelihood ratio of a canary's presence. The noise's covariance is measured, not taken on trust."""

import math

import numpy as np
import torch
from torch import Tensor

from dpbench.privacy.planning import Plan
from dpbench.privacy.samplers import Poisson

CELLS_PER_SHIFT, REACH = 64, 2**15  # of the table of a coordinate's log-likelihood ratio
RIDGE = 1e-5  # keeps the covariance invertible when draws repeat


class Evidence:
    """Reduces a step's coordinates [canaries, width] to one number, whose mean rises by 1 if the canary took part."""

    def __init__(self, plan: Plan, width: int) -> None:
        self._shift, self._table = width**-0.5, None
        if plan.lmo and plan.noise_scale:
            noise = plan.lmo.unit.scaled(plan.noise_scale)
            x = (np.arange(-REACH, REACH) + 0.5) * self._shift / CELLS_PER_SHIFT
            ratios = noise.log_density(x - self._shift) - noise.log_density(x)
            gain = ratios @ (np.exp(noise.log_density(x - self._shift)) - np.exp(noise.log_density(x))) * (x[1] - x[0])
            self._table = torch.from_numpy(ratios / (gain * width)).float()

    def __call__(self, gradients: Tensor) -> Tensor:
        if self._table is None:
            return gradients.sum(1) * self._shift
        cells = (gradients * (CELLS_PER_SHIFT / self._shift) + REACH).clamp_(0, 2 * REACH - 1)
        return self._table[cells.int()].sum(1)


class Attack:
    """Fitted to the evidence [canaries, steps] of absent canaries, which it takes as jointly normal."""

    def __init__(self, plan: Plan, absent: Tensor) -> None:
        self._sampler, self._mean = plan.sampler, absent.mean(0)
        covariance = absent.double().T.cov().view(plan.steps, -1)
        ridge = RIDGE * max(float(covariance.diagonal().mean()), 1.0)
        self._precision = (covariance + ridge * torch.eye(plan.steps)).inverse().float()

    def score(self, evidence: Tensor, visits: Tensor | None) -> Tensor:
        """The logarithm of the ratio, up to a constant."""
        whitened = (evidence - self._mean) @ self._precision
        if visits is not None:
            return (visits * (whitened - visits @ self._precision / 2)).sum(1)
        sampler = self._sampler
        period = sampler.parts if isinstance(sampler, Poisson) else sampler.separation
        turns = (torch.arange(len(self._mean))[:, None] % period == torch.arange(period)).float()
        if not isinstance(sampler, Poisson):
            return (whitened @ turns - (turns * (self._precision @ turns)).sum(0) / 2).logsumexp(1)
        steps = whitened - self._precision.diagonal() / 2
        if sampler.rate < 1:
            steps = torch.logaddexp(steps + math.log(sampler.rate), torch.tensor(math.log1p(-sampler.rate)))
        return (steps @ turns).logsumexp(1)

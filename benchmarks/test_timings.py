"""`make microbench`. These report times; pytest-benchmark's --benchmark-compare-fail turns them into a gate."""

from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpbench
from dpbench.clipping.clipper import METHODS
from dpbench.noise.streams import Noise
from dpbench.privacy.accounting import gaussian_bound
from dpbench.privacy.lmo import search


@pytest.mark.parametrize("method", METHODS)
def test_clipping(benchmark, method):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1000, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    clipper, batch = dpbench.Clipper(model, method=method), {"ids": torch.randint(1000, (16, 32))}

    def loss_fn(model, batch):
        return F.softplus(model(batch["ids"])).mean((1, 2))

    assert benchmark(clipper.accumulate, loss_fn, batch).shape == (16,)


@pytest.mark.parametrize("kind", ["gaussian", "lmo", "bsr", "bisr", "blt"])
def test_noise(benchmark, kind):
    plan = dpbench.plan(
        examples=16, batch_size=1, steps=4096, noise_multiplier=1, noise=kind, bands=16, sampler="fixed"
    )
    noise, out, steps = Noise(plan, dpbench.Key()), torch.zeros(2**20), cycle(range(plan.steps))
    benchmark(lambda: noise.draw(next(steps), out, 1.0))
    assert out.std() > plan.noise_std / 2


def test_accounting(benchmark):
    assert benchmark(gaussian_bound.__wrapped__, 0.7615, 1000 / 67349, 202, 1 / 134698).epsilon == pytest.approx(
        3, 1e-3
    )


def test_lmo_grid(benchmark):
    assert len(benchmark(search.grid.__wrapped__, 1e-10)[0]) == 40824


@pytest.mark.parametrize("kind", ["bsr", "bisr", "toeplitz", "blt", "aof"])
def test_factorization(benchmark, kind):
    assert benchmark(lambda: dpbench.factorize(kind, steps=500, bands=100).error) < 8

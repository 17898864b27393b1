"""Run by torchrun for test_devices.py. Each rank holds the group's result against what it gets alone."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dpbench


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.dropout = nn.Linear(4, 64), nn.Linear(64, 4), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.narrow(self.dropout(self.wide(x).tanh()))


def loss_fn(blocks, batch):
    x = batch["x"]
    for block in blocks:
        x = block(x)
    return x.square().sum(1)


def trained(noise, examples, seed=0, sharded=False, shift=0, tokens=96):
    data = {"x": torch.arange(4.0 * examples).view(-1, 4).sin().roll(shift, 0)}
    torch.manual_seed(seed)
    model = nn.ModuleList(Block() for _ in range(3))
    biases = [each for each in model.requires_grad_(False).parameters() if each.ndim == 1]
    for bias in biases:
        bias.requires_grad_(True)
    if sharded:
        dpbench.shard(model)
    plan = dpbench.plan(examples=examples, batch_size=examples // 3, steps=9, noise_multiplier=1, noise=noise, bands=2)
    optimizer, key = torch.optim.SGD(biases, lr=0.1), dpbench.Key(b"rank %d" % seed)
    trainer = dpbench.Trainer(
        dpbench.Clipper(model), loss_fn, data, plan, optimizer, micro_batch_tokens=tokens, key=key
    )
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduction:
        for _ in range(plan.steps):
            trainer.step()
    assert reduction.call_count == plan.steps * dist.is_initialized() and trainer.clipper.slow_path is None
    if sharded:
        assert [each.to_local().numel() for each in model.parameters() if each.ndim == 2] == [128] * 6
    return torch.cat(biases).detach(), trainer.privacy


CASES = [("gaussian", 5), ("bsr", 30), ("lmo", 30)]  # with five examples, a rank often draws nothing
alone = [trained(*case) for case in CASES]
dist.init_process_group("gloo")
for case, (expected, privacy) in zip(CASES, alone):
    for options in ({"seed": dist.get_rank()}, {"sharded": True}):
        found, spent = trained(*case, **options)
        torch.testing.assert_close(found, expected)
        assert spent == privacy
with pytest.raises(dpbench.UsageError, match="whole data set"):
    trained("gaussian", 6, shift=dist.get_rank())
with pytest.raises(dpbench.UsageError, match="micro-batches"):
    trained("gaussian", 6, tokens=96 + dist.get_rank())
print("agreed")
dist.destroy_process_group()

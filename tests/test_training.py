"""The step and the trainer: noise scale, sampling, micro-batches and secrets."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import dpbench
from dpbench.clipping.unclipped import Unclipped
from dpbench.generators import fill
from dpbench.noise.streams import Noise
from dpbench.tasks.examples import Sequences, Tensors
from dpbench.training.exactness import check_exactness
from dpbench.training.step import Step
from reference import loop, rows, summed

KEY = dpbench.Key(b"test")


def squares(model, batch):
    return model(batch["x"]).square().sum(1)


def trainer_for(model, data, batch_size, steps=1, sigma=1.0, max_norm=1.0, loss_fn=squares, examples=None, **options):
    examples = examples or len(next(iter(data.values())))
    plan = dpbench.plan(examples=examples, batch_size=batch_size, steps=steps, noise_multiplier=sigma, delta=1e-5)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return dpbench.Trainer(dpbench.Clipper(model, max_norm), loss_fn, data, plan, optimizer, **options)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_noise_has_the_planned_scale_and_reaches_every_parameter_independently():
    model = nn.ModuleList([nn.Linear(200, 200, bias=False) for _ in range(2)])  # the second is never used
    before = weights(model)
    trainer = trainer_for(
        model,
        {"x": torch.zeros(100, 200)},
        10,
        2,
        2.0,
        0.5,
        lambda m, b: squares(m[0], b),
        key=KEY,
        micro_batch_tokens=96,
    )
    trainer.step()
    first = (weights(model) - before).view(2, -1)
    trainer.step()
    draws = torch.cat([first, summed(model).view(2, -1)])
    torch.testing.assert_close(draws.std(1), torch.full((4,), 2.0 * 0.5 / 10), rtol=0.015, atol=0)
    assert (draws.corrcoef() - torch.eye(4)).abs().max() < 0.02


def one_update(data, indices, batch_size, sigma, tokens):
    torch.manual_seed(0)
    model, sizes = nn.Linear(3, 2), []

    def loss_fn(model, batch):
        sizes.append(len(batch["x"]))
        return squares(model, batch)

    plan = dpbench.plan(examples=1000, batch_size=batch_size, steps=1, noise_multiplier=sigma)
    step = Step(model, loss_fn, torch.optim.SGD(model.parameters(), lr=0), micro_batch_tokens=tokens)
    clipper = dpbench.Clipper(model, 0.5)
    clipper.accumulate(loss_fn, data)  # its first call makes extra passes
    sizes.clear()
    step(Noise(plan, KEY), 0, clipper, Tensors(data, 1), np.array(indices))
    return model, summed(model), sorted(sizes)


def test_the_sum_is_divided_by_the_expected_batch_size():
    data = {"x": torch.randn(7, 3)}
    model, found, _ = one_update(data, range(7), batch_size=4, sigma=0, tokens=0)
    gradients = loop(model, squares, [rows(data, [index]) for index in range(7)])
    torch.testing.assert_close(found, (0.5 / gradients.norm(dim=1)).clamp(max=1) @ gradients / 4)


def test_micro_batches_give_the_same_update_with_one_draw():
    data = {"x": torch.randn(8, 3)}
    (_, whole, one), (_, pieces, three) = (one_update(data, range(8), 8, 1.0, tokens) for tokens in (0, 3))
    assert (one, three) == ([8], [2, 3, 3])
    torch.testing.assert_close(pieces, whole)


def test_micro_batches_are_not_steps():
    trainer = trainer_for(nn.Linear(3, 2), {"x": torch.randn(1000, 3)}, 80, steps=5, micro_batch_tokens=320)
    trainer.step()
    assert (trainer.privacy["steps"], trainer.privacy["sampling_rate"]) == (1, 0.08)
    assert trainer.privacy["epsilon"] == trainer.plan.spent(1)["epsilon"] < trainer.plan.epsilon


def test_an_empty_batch_is_a_counted_step_of_noise():
    model = nn.Embedding(5, 3)
    records = [{"x": torch.tensor(index % 5)} for index in range(10)]
    trainer = trainer_for(model, records, 1, steps=20, examples=10, key=KEY)
    assert any(len(trainer.plan.sample(step, KEY)) == 0 for step in range(20))
    for _ in range(20):
        before = weights(model)
        trainer.step()
        assert (weights(model) != before).all()
    assert trainer.privacy["steps"] == 20
    with pytest.raises(dpbench.UsageError, match="covers 20 steps"):
        trainer.step()


class Stream(IterableDataset):
    def __len__(self):
        return 100

    def __iter__(self):
        return iter(range(100))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(range(100), batch_size=10, shuffle=True), "draws its own batches"),
        (DataLoader(range(100), sampler=WeightedRandomSampler([1] * 100, 8)), "draws its own batches"),
        (Stream(), "random access"),
        (iter(range(100)), "random access"),
        ({"x": torch.zeros(99, 3)}, "plan is for 100 examples and the data has 99"),
        ({"x": torch.zeros(100, 3), "y": torch.zeros(99)}, "disagree"),
    ],
)
def test_data_that_the_plan_would_not_describe_is_refused(data, message):
    with pytest.raises(dpbench.UsageError, match=message):
        trainer_for(nn.Linear(3, 2), data, 10, examples=100)


def test_noise_without_clipping_is_refused():
    trainer = trainer_for(nn.Linear(3, 2), {"x": torch.randn(10, 3)}, 5)
    trainer.clipper = Unclipped(trainer.clipper.model)
    with pytest.raises(dpbench.UsageError, match="without clipping"):
        trainer.step()


def test_the_non_private_step_is_plain_autograd():
    model, data = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)), {"x": torch.tensor([0, 3, 3, 1])}
    model[1].weight = model[0].weight
    expected = loop(model, squares, [data])[0] / 4
    plan = dpbench.plan(examples=4, batch_size=4, steps=1, noise="none")
    dpbench.Trainer(Unclipped(model), squares, data, plan, torch.optim.SGD(model.parameters(), lr=0)).step()
    torch.testing.assert_close(summed(model), expected)


def test_a_gradient_from_outside_the_clipper_is_never_applied():
    model, outside = nn.Linear(3, 2), nn.Parameter(torch.ones(1))
    trainer = trainer_for(model, {"x": torch.randn(4, 3)}, 4, 2, loss_fn=lambda m, b: squares(m, b) * outside)
    trainer.update.batcher.tokens = 1  # single examples run on plain autograd
    trainer.step()
    assert outside.grad is None or not outside.grad.any()
    trainer.update.optimizer.add_param_group({"params": [outside.requires_grad_(False)]})
    outside.grad = torch.ones(1)
    trainer.step()
    assert outside.item() == 1


@pytest.mark.parametrize("source", ["noise", "sampling", "dropout"])
def test_the_seed_decides_none_of_the_secrets_and_the_key_decides_all(source):
    def trained(key):
        torch.manual_seed(0)
        np.random.seed(0)
        model, data = nn.Sequential(nn.Dropout(0.5 * (source == "dropout")), nn.Linear(9, 2)), {"x": torch.randn(64, 9)}
        trainer = trainer_for(model, data, 32 if source == "sampling" else 64, sigma=source == "noise", key=key)
        state = torch.get_rng_state()
        trainer.step()
        assert torch.equal(state, torch.get_rng_state())
        return weights(model)

    assert not torch.equal(trained(None), trained(None))
    assert torch.equal(trained(KEY), trained(KEY))


def test_a_data_sets_own_augmentation_is_secret():
    class Jittered(list):
        def __getitem__(self, index):
            return {"x": torch.rand(3)}

    def trained():
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        trainer_for(model, Jittered(range(4)), 4, sigma=0, examples=4).step()
        return weights(model)

    assert not torch.equal(trained(), trained())


def test_the_clipper_alone_keeps_dropout_secret():
    model, batch = nn.Sequential(nn.Dropout(), nn.Linear(64, 2)), {"x": torch.ones(4, 64)}

    def norms():
        torch.manual_seed(0)
        return dpbench.Clipper(model).accumulate(squares, batch)

    assert not torch.equal(norms(), norms())


def test_the_whole_key_reaches_torchs_generator():
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": KEY.words(626)[2:] >> 32, "pos": 624}}
    drawn = torch.empty(700, dtype=torch.int32).random_(generator=fill(torch.Generator(), KEY))
    assert drawn.tolist() == (twister.random_raw(700) % 2**31).tolist()


def test_a_given_key_voids_the_guarantee_and_is_never_shown():
    trainer = trainer_for(nn.Linear(3, 2), {"x": torch.randn(10, 3)}, 5, key=dpbench.Key(b"hunter2"))
    trainer.step()
    assert trainer.privacy["epsilon"] == math.inf
    assert "hunter2" not in repr(vars(trainer)) + repr(trainer.privacy)


@given(lengths=st.lists(st.integers(1, 40), min_size=0, max_size=30), tokens=st.integers(1, 200))
def test_micro_batches_hold_each_example_once_within_the_budget(lengths, tokens):
    examples = Sequences([[7] * length for length in lengths], 0, row=range(len(lengths)))
    step = Step(nn.Linear(1, 1), squares, None, micro_batch_tokens=tokens)
    batches = list(step.batcher(examples, np.arange(len(lengths))))
    assert sorted(row for batch in batches for row in batch["row"].tolist()) == list(range(len(lengths)))
    for batch in batches:
        assert batch["input_ids"].numel() <= tokens or len(batch["row"]) == 1
        assert (batch["input_ids"] == 7).sum(1).tolist() == [lengths[row] for row in batch["row"]]
        assert torch.equal(batch["attention_mask"] * 7, batch["input_ids"])


class Pool(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked

    def forward(self, hidden, mask):
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) if self.masked else hidden.mean(1)


@pytest.mark.parametrize("masked", [True, False])
def test_a_model_that_feels_its_padding_is_stopped_by_name(masked):
    model = nn.ModuleDict({"table": nn.Embedding(9, 4), "pool": Pool(masked), "head": nn.Linear(4, 2)})

    def loss_fn(model, batch):
        return model.head(model.pool(model.table(batch["input_ids"]), batch["attention_mask"])).square().sum(1)

    examples = Sequences([[1, 2], [3, 4, 5, 6, 7], [8, 1, 2]], 0)
    if masked:
        check_exactness(dpbench.Clipper(model), loss_fn, examples)
        assert model.training and all(parameter.grad is None for parameter in model.parameters())
    else:
        with pytest.raises(dpbench.UsageError, match=r"pool \(Pool\) gives another result"):
            check_exactness(dpbench.Clipper(model), loss_fn, examples)


def test_the_documented_examples_run():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/python.md").read_text(), re.S):
        exec(code, names)
    assert 2.99 < names["trainer"].privacy["epsilon"] <= 3
    assert (names["model"](names["data"]["x"]).argmax(1) == names["data"]["y"]).float().mean() > 0.85

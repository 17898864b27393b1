"""NumPy's global generator and `random` are keyed like torch's."""

import random

import numpy as np
import pytest
import torch

import dpbench
from dpbench.generators import secret_randomness
from dpbench.training import ranks
from trainers import EXAMPLE_COUNT, TEST_KEY, compute_squared_loss, make_data, make_linear, make_trainer, run_steps

pytestmark = pytest.mark.filterwarnings("ignore::dpbench.clipping.clipper.SlowPathWarning")
DRAWS = {"numpy": lambda: np.random.randn(), "random": lambda: random.gauss()}
# Every example is in every batch and there is no noise, so only the draws can differ between runs.
NOISELESS_PLAN = dpbench.plan(examples=EXAMPLE_COUNT, batch_size=EXAMPLE_COUNT, steps=2, noise="none")


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)


class RandomDataset(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return EXAMPLE_COUNT

    def __getitem__(self, index):
        return {"x": torch.full((3,), self.draw())}


@pytest.mark.parametrize("location", ["dataset", "loss"])
@pytest.mark.parametrize("source", DRAWS)
def test_key_decides_draws_and_caller_state_is_restored(source, location):
    draw = DRAWS[source]

    def compute_loss(model, batch):
        return compute_squared_loss(model, {"x": batch["x"] + draw()})

    def train_model(seed, key):
        seed_generators(seed)
        expected_draws = [draw(), draw(), draw()]
        seed_generators(seed)
        actual_draws = [draw()]  # leaves the second normal of a pair in the generator's cache
        overrides = {"data": RandomDataset(draw)} if location == "dataset" else {"loss_fn": compute_loss}
        weights = run_steps(make_trainer(make_linear(), plan=NOISELESS_PLAN, key=key, **overrides))
        assert [*actual_draws, draw(), draw()] == expected_draws
        return weights

    assert torch.equal(train_model(0, TEST_KEY), train_model(1, TEST_KEY))
    assert not torch.equal(train_model(0, None), train_model(0, None))


@pytest.mark.parametrize("source", DRAWS)
def test_ranks_with_different_seeds_agree_on_augmented_data(source, monkeypatch):
    compared_values = []
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(ranks, "from_first", lambda value: value)
    monkeypatch.setattr(ranks, "copy_from_first", lambda model: None)
    monkeypatch.setattr(ranks, "agree", lambda value: compared_values.append(value) or True)

    def get_data_digest(seed, draw):
        seed_generators(seed)
        compared_values.clear()
        make_trainer(make_linear(), data=RandomDataset(draw))
        return compared_values[0]

    assert get_data_digest(0, DRAWS[source]) == get_data_digest(1, DRAWS[source]) != get_data_digest(0, lambda: 1.0)


def test_generators_have_distinct_streams():
    with secret_randomness(TEST_KEY, torch.device("cpu")):
        assert random.random() != np.random.random()  # both are MT19937, and agree for one seed array


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("draw_uniform", [random.random, np.random.random])
def test_random_branch_is_not_mistaken_for_mixing(draw_uniform, threshold):
    def compute_loss(model, batch):
        return compute_squared_loss(model, {"x": -batch["x"] if draw_uniform() < threshold else batch["x"]})

    model, batch = make_linear(), make_data()
    candidates = [dpbench.Clipper(model).accumulate(compute_squared_loss, {"x": sign * batch["x"]}) for sign in (1, -1)]
    norms = dpbench.Clipper(model).accumulate(compute_loss, batch)
    assert (norms.isclose(candidates[0]) | norms.isclose(candidates[1])).all()

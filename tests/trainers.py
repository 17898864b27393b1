"""A small regression problem and its `Trainer`, shared by the tests of the Python interface."""

import torch
from torch import nn

import dpbench

EXAMPLE_COUNT = 24
TEST_KEY = dpbench.Key(b"test")
PLAN = dpbench.plan(examples=EXAMPLE_COUNT, batch_size=8, steps=4, noise_multiplier=1.0, delta=1e-5)


def make_data():
    return {"x": torch.randn(EXAMPLE_COUNT, 3, generator=torch.Generator().manual_seed(1))}


def compute_squared_loss(model, batch):
    return model(batch["x"]).flatten(1).square().sum(1)


def make_trainer(model, **overrides):
    """Return a keyed `Trainer` of `model`; `overrides` replace any of its arguments."""
    arguments = {
        "clipper": dpbench.Clipper(model),
        "loss_fn": compute_squared_loss,
        "data": make_data(),
        "plan": PLAN,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "key": TEST_KEY,
    }
    return dpbench.Trainer(**arguments | overrides)


def run_steps(trainer):
    for _ in range(trainer.plan.steps):
        trainer.step()
    return copy_weights(trainer.clipper.model)


def copy_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def make_linear():
    """Return a layer that has the same weights on every call."""
    torch.manual_seed(0)
    return nn.Linear(3, 2)

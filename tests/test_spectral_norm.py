"""Spectral normalization advances once per step, whatever the batch and its micro-batches."""

import pytest
import torch
from torch import nn

import dpbench
from reference import clipped_sum, loop, rows
from trainers import EXAMPLE_COUNT, TEST_KEY, compute_squared_loss, make_data, make_trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore::dpbench.clipping.clipper.SlowPathWarning"),
    pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]),
]


def make_model(normalize):
    torch.manual_seed(0)
    model = normalize(nn.Linear(3, 5), n_power_iterations=2)
    with torch.no_grad():
        for parameter in model.parameters():  # so that the singular vectors are far from converged
            parameter.normal_()
    return model


def copy_buffers(model):
    return torch.cat(list(model.buffers()))


@pytest.mark.parametrize(("batch_size", "tokens"), [(8, None), (8, 64), (8, 1), (1, None)])
def test_step_advances_as_one_forward_pass(normalize, batch_size, tokens):
    plan = dpbench.plan(examples=EXAMPLE_COUNT, batch_size=batch_size, steps=12, noise_multiplier=1.0, delta=1e-5)
    assert batch_size > 1 or any(len(plan.sample(step, TEST_KEY)) == 0 for step in range(plan.steps))
    model, reference = make_model(normalize), make_model(normalize)
    trainer = make_trainer(model, plan=plan, micro_batch_tokens=tokens)
    for _ in range(plan.steps):
        reference.load_state_dict(model.state_dict())
        reference(torch.zeros(1, 3))
        trainer.step()
        assert torch.equal(copy_buffers(model), copy_buffers(reference))


def test_accumulate_matches_loop_with_same_singular_vectors(normalize):
    model, reference, batch = make_model(normalize), make_model(normalize), rows(make_data(), slice(4))
    reference(torch.zeros(1, 3))
    gradients = loop(reference.eval(), compute_squared_loss, [rows(batch, [index]) for index in range(4)])
    actual, _ = clipped_sum(model, compute_squared_loss, batch, 0.5, slow=None)
    torch.testing.assert_close(actual, (0.5 / gradients.norm(dim=1)).clamp(max=1) @ gradients)


def test_accumulate_advances_once_per_weight_update(normalize):
    model, reference = make_model(normalize), make_model(normalize)
    clipper, optimizer = dpbench.Clipper(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for micro_batch_sizes in ([2, 1, 3], [0], [4]):
        reference.load_state_dict(model.state_dict())
        reference(torch.zeros(1, 3))
        for size in micro_batch_sizes:
            clipper.accumulate(compute_squared_loss, rows(make_data(), slice(size)))
        assert torch.equal(copy_buffers(model), copy_buffers(reference))
        optimizer.step()


def test_evaluation_mode_does_not_advance(normalize):
    model = make_model(normalize).eval()
    expected = copy_buffers(model)
    make_trainer(model).step()
    assert torch.equal(copy_buffers(model), expected)

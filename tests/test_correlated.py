"""Correlated noise in a run: the draws, the samplers and their accountants."""

import json
import math
from functools import cache

import dp_accounting
import numpy as np
import pytest
import torch
from scipy import stats
from scipy.signal import lfilter
from scipy.special import logsumexp
from torch import nn

import dpbench
import miniatures
from dpbench.jobs.rates import sgd_per_adamw
from dpbench.noise import streams
from dpbench.noise.streams import Noise
from dpbench.privacy import bins
from dpbench.privacy.bins import BinsAccountant
from dpbench.privacy.factorizations.kinds import KINDS

KEY = dpbench.Key(b"test")


@pytest.fixture(autouse=True)
def few_repeatable_samples(monkeypatch):
    monkeypatch.setattr(bins, "ENTROPY", 0)
    monkeypatch.setattr(bins, "MOST_SAMPLES", 2**17)


def planned(noise, **options):
    defaults = {"examples": 40, "batch_size": 10, "steps": 11, "delta": 1e-3, "bands": 3, "momentum": 0.5}
    budget = {} if "epsilon" in options else {"noise_multiplier": 2.0}
    return dpbench.plan(noise=noise, **defaults | budget | options)


def draws(plan, size=64, steps=None, noise=None):
    noise, rows = noise or Noise(plan, KEY), []
    for step in steps or range(plan.steps):
        noise.draw(step, out := torch.empty(size), 1.0)
        rows.append(out)
    return torch.stack(rows).double().numpy()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def trainer_for(plan, model, x=None):
    data = {"x": torch.zeros(plan.examples, model.in_features) if x is None else x}
    clipper, optimizer = dpbench.Clipper(model, 0.5), torch.optim.SGD(model.parameters(), lr=1.0)
    return dpbench.Trainer(clipper, lambda m, b: (m(b["x"]) * b["x"][:, :1]).sum(1), data, plan, optimizer, key=KEY)


@pytest.mark.parametrize("kind", KINDS)
def test_training_adds_noise_with_the_planned_covariance(kind):
    plan, model = planned(kind, sampler="fixed"), nn.Linear(250, 200)
    trainer, updates = trainer_for(plan, model), []
    for _ in range(plan.steps):
        before = weights(model)
        trainer.step()
        updates.append((before - weights(model)).double().numpy() * plan.batch_size / 0.5)
    whitened = plan.factorization.matrix() @ np.array(updates) / (2.0 * plan.factorization.sensitivity)
    np.testing.assert_allclose(np.cov(whitened), np.eye(plan.steps), atol=0.025)
    with pytest.raises(dpbench.UsageError, match="step 12"):
        trainer.step()
    assert plan.spent(12)["epsilon"] == math.inf


def test_the_inverse_is_applied_and_not_the_strategy():
    plan = planned("bsr", bands=2, momentum=0.0)
    assert plan.factorization.matrix()[:2, 0].tolist() == [1, 0.5]
    variances = draws(plan, 10**6, range(3)).var(1) / plan.noise_std**2
    np.testing.assert_allclose(variances, [1, 1.25, 1.3125], rtol=0.006)


@pytest.mark.parametrize("kind", ["bsr", "aof", "bisr", "blt", "sqrt"])
def test_the_key_and_the_step_decide_the_draw_whatever_came_before(kind, monkeypatch):
    plan = planned(kind, sampler="fixed")
    expected, noise = draws(plan), Noise(plan, KEY)
    np.testing.assert_array_equal(draws(plan, steps=[4, 5, 9, 2], noise=noise), expected[[4, 5, 9, 2]])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(streams, "draw_gaussian", lambda *_: (noise.buffers.fill_(7), 1 / 0))
        draws(plan, steps=[3], noise=noise)
    np.testing.assert_array_equal(draws(plan, steps=[4], noise=noise), expected[[4]])
    assert len(noise.buffers) == plan.buffers == {"blt": 4, "sqrt": 0}.get(kind, 2)


@pytest.mark.parametrize("regenerate", [False, True])
def test_the_sensitivity_is_that_of_the_coefficients_as_float32_rounds_them(regenerate, monkeypatch):
    plan = planned("workload", steps=20_000, sampler="fixed", momentum=0.95, regenerate=regenerate)
    # Draws of 1, 0, 0 come out as the coefficients, scaled by a power of two.
    monkeypatch.setattr(Noise, "_fresh", lambda self, step, out, std=1.0: out.fill_(std * (step == 0)))
    noise, applied = Noise(plan, KEY), torch.empty(3, 1)
    for step, out in enumerate(applied):
        noise.draw(step, out, 1 / plan.noise_std)
    visits = (np.arange(plan.steps) % 4 == 0).astype(float)
    truth = np.linalg.norm(lfilter([1.0], applied[:, 0].double().numpy(), visits))
    assert plan.factorization.sensitivity == pytest.approx(truth, rel=1e-6)


def test_epochs_are_whole_passes_and_the_sum_is_divided_by_the_real_mean_batch():
    plan = dpbench.plan(examples=np.int64(19), batch_size=np.int32(10), epochs=3, noise="none", sampler="fixed")
    assert json.loads(json.dumps(plan.spent(plan.steps)))["steps"] == 3
    trainer_for(plan, model := nn.Linear(1, 1), torch.ones(19, 1)).step()
    assert math.hypot(model.weight.grad.item(), model.bias.grad.item()) == pytest.approx(0.5)


def test_with_a_given_multiplier_the_bands_still_leave_room_for_amplification():
    plan = planned("bsr", examples=6400, batch_size=100, steps=128, bands=None, noise_multiplier=1.0, delta=1e-5)
    assert plan.factorization.bands <= 16
    assert planned("identity").epsilon == planned("gaussian").epsilon and planned("identity").factorization


def test_regenerating_gives_the_same_noise_without_buffers():
    kept, regenerated = (planned("bisr", sampler="fixed", regenerate=each) for each in (False, True))
    noise = Noise(regenerated, KEY)
    np.testing.assert_allclose(draws(regenerated, noise=noise), draws(kept), atol=1e-4)
    assert noise.buffers.numel() == 0


def test_frozen_parameters_leave_the_others_their_noise_and_none_may_join():
    plan, finals = planned("bsr"), []
    for freezes in (False, True):
        torch.manual_seed(0)
        trainer = trainer_for(plan, model := nn.Linear(5, 3))
        for step in range(6):
            model.weight.requires_grad_(not freezes or step < 3)
            trainer.step()
        finals.append(model)
    assert torch.equal(finals[0].bias, finals[1].bias) and not torch.equal(finals[0].weight, finals[1].weight)

    trainer = trainer_for(plan, model := nn.Linear(5, 3))
    model.weight.requires_grad_(False)
    trainer.step()
    model.weight.requires_grad_(True)
    with pytest.raises(dpbench.UsageError, match="not added"):
        trainer.step()


def visits(plan, key=KEY):
    """[steps, examples]"""
    return np.array([np.bincount(plan.sample(step, key), minlength=plan.examples) for step in range(plan.steps)])


@pytest.mark.parametrize("sampler", ["fixed", "balls-in-bins"])
def test_an_example_keeps_to_one_pattern_that_was_accounted_for(sampler):
    plan = planned("bisr", examples=4003, batch_size=1000, sampler=sampler)
    taken, (separation, participations) = visits(plan), plan.factorization.pattern
    assert (separation, participations) == (4, 3) and taken.sum(0).max() == 3
    assert (taken[:4].sum(0) == 1).all() and (taken[4:] == taken[:-4]).all()
    assert not (taken == visits(plan, dpbench.Key(b"other"))).all()


def test_bins_are_drawn_independently():
    plan = planned("blt", examples=12, batch_size=3)
    sizes = [len(plan.sample(0, KEY.child(trial))) for trial in range(3000)]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx(stats.binom(12, 1 / 4).stats(), rel=0.08)


def test_cyclic_sampling_keeps_visits_a_band_apart_and_is_accounted_as_fewer_steps_at_a_higher_rate():
    plan = planned("aof", examples=30_001, batch_size=2000)
    taken = visits(plan)
    assert (sum(taken[part::3].any(0) for part in range(3)) <= 1).all()
    assert taken.sum(1).mean() == pytest.approx(2000, rel=0.02)
    assert (taken[0] & taken[3]).sum() == pytest.approx(2000 * 0.2, rel=0.15)
    event = dp_accounting.PoissonSampledDpEvent(6000 / 30_001, dp_accounting.GaussianDpEvent(2.0))
    assert plan.epsilon == pytest.approx(
        dp_accounting.pld.PLDAccountant().compose(event, 4).get_epsilon(1e-3), rel=2e-3
    )
    assert plan.noise_std == pytest.approx(2.0 * np.linalg.norm(plan.factorization.matrix(), axis=0).max())


def test_fixed_order_is_one_gaussian_release():
    plan = planned("bsr", sampler="fixed", noise_multiplier=0.54, delta=1e-5)
    assert plan.epsilon == pytest.approx(9.10, abs=0.005) and plan.spent(0)["epsilon"] == 0
    assert plan.noise_std == pytest.approx(0.54 * np.linalg.norm(plan.factorization.matrix()[:, ::4].sum(1)))


@cache
def grid():
    axis = np.linspace(-9, 9, 901)
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    return points, stats.norm.pdf(points).prod(1) * (axis[1] - axis[0]) ** 2


def delta_by_quadrature(means, epsilon):
    """Of both directions, for means [2, bins] in units of the noise."""
    points, masses = grid()
    ratios = np.exp(logsumexp(points @ means - np.square(means).sum(0) / 2, axis=1)) / means.shape[1]
    removal, addition = ratios - math.exp(epsilon), 1 - math.exp(epsilon) * ratios
    return max(removal.clip(min=0) @ masses, addition.clip(min=0) @ masses)


@pytest.mark.parametrize("means", [[[1, 0], [0, 1]], [[1, 0.3, 0, 0], [0, 0.7, 0.5, 0]], [[0.6], [0.8]]])
@pytest.mark.parametrize(("sigma", "delta"), [(0.5, 1e-5), (1.0, 1e-8), (3.0, 1e-3), (0.7, 0.1)])
def test_the_monte_carlo_bound_is_above_the_truth_and_close_to_it(means, sigma, delta):
    means = np.array(means, dtype=float)
    epsilon = BinsAccountant(means).bound(sigma, 1, delta).epsilon
    assert delta_by_quadrature(means / sigma, epsilon) <= delta * 1.001
    assert delta_by_quadrature(means / sigma, 0.9 * epsilon - 0.15) > delta


def test_the_bound_on_addition_is_above_the_truth():
    (points, masses), means = grid(), np.array([[1.0, 0.2], [0.0, 0.9]])
    ratios = np.exp(points @ means - np.square(means).sum(0) / 2).mean(1)
    for epsilon in (0, 0.5, 2):
        truth = (1 - math.exp(epsilon) * ratios).clip(min=0) @ masses
        assert truth <= BinsAccountant(means)._addition_delta(1.0, epsilon) <= 3 * truth


def test_too_few_samples_certify_nothing(monkeypatch):
    monkeypatch.setattr(bins, "MOST_SAMPLES", 10)
    assert BinsAccountant(np.eye(50)).bound(1.0, 1, 1e-5).accountant == "analytic Gaussian"


def test_bins_amplify_and_calibration_meets_its_target():
    options = {"examples": 2000, "batch_size": 100, "steps": 60, "epsilon": 4.0, "delta": 1e-5}
    amplified, fixed = planned("bisr", **options), planned("bisr", sampler="fixed", **options)
    assert 3.97 < amplified.epsilon <= 4 and amplified.spent(60)["accountant"] == "Monte Carlo"
    assert amplified.noise_std < 0.85 * fixed.noise_std


@pytest.mark.parametrize(("kind", "sampler"), [("bsr", "cyclic"), ("bisr", "fixed")])
def test_the_default_bands_have_the_least_error_that_memory_allows(kind, sampler):
    options = {"examples": 1200, "batch_size": 100, "steps": 48, "epsilon": 2.0, "sampler": sampler}
    errors = {bands: planned(kind, bands=bands, **options).spent(48)["expected_error"] for bands in range(1, 13)}
    assert planned(kind, bands=None, **options).spent(48)["expected_error"] < 1.02 * min(errors.values())
    assert min(errors, key=errors.get) > 2 == planned(kind, bands=None, max_buffers=1, **options).factorization.bands


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        *[(kind, {"sampler": "cyclic"}, "needs a banded strategy") for kind in ("bisr", "blt", "sqrt", "workload")],
        ("bsr", {"sampler": "poisson"}, "does not hold"),
        ("bsr", {"bands": 5}, "the data has 4"),
        ("bsr", {"max_buffers": 1}, "use bands=2"),
        ("blt", {"buffers": 3, "max_buffers": 2}, "use buffers=2"),
        ("bsr", {"regenerate": True}, "use bisr"),
        ("bisr", {"examples": 10**6, "sampler": "balls-in-bins"}, "sampler=fixed"),
    ],
)
def test_a_plan_that_would_not_hold_or_fit_is_refused(kind, options, message):
    with pytest.raises(dpbench.UsageError, match=message):
        planned(kind, **options)


def test_buffers_that_do_not_fit_are_refused_before_any_update(monkeypatch):
    monkeypatch.setattr(streams, "free_bytes", lambda limit: 4 * 4 * 256)
    before = weights(model := nn.Linear(16, 16, bias=False))
    with pytest.raises(dpbench.UsageError, match="max_buffers=1"):
        trainer_for(planned("bsr"), model).step()
    assert torch.equal(before, weights(model))


def test_sgd_at_the_converted_rate_drifts_as_far_as_adamw_under_independent_noise():
    settings = miniatures.settings("job=train", "noise=bisr", "optimizer.schedule=constant", "privacy.max_norm=0.5")
    assert (settings.optimizer.name, settings.optimizer.match_adamw) == ("sgd", True)
    shaped = planned("bisr", steps=300, sampler="fixed", momentum=0.9)
    factor, drifts = sgd_per_adamw(settings, shaped, 2000), []
    for plan, make in [
        (shaped, lambda each: torch.optim.SGD([each], 0.01 * factor, momentum=0.9)),
        (planned("gaussian", steps=300), lambda each: torch.optim.AdamW([each], 0.01, weight_decay=0)),
    ]:
        optimizer, squares = make(weight := torch.zeros(2000)), []
        for row in draws(plan, 2000):
            weight.grad = torch.tensor(row * 0.5 / plan.batch_size).float()
            optimizer.step()
            squares.append(weight.square().mean().item())
        drifts.append(np.mean(squares) ** 0.5)
    assert drifts[0] == pytest.approx(drifts[1], rel=0.15)

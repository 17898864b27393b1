import math
import time
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

import dpbench
from dpbench.privacy import bins, planning
from dpbench.privacy.accounting import gaussian_bound

KEY = dpbench.Key(b"test")


# σ from dp-accounting's PLD on a fine grid, and ε at that σ from Opacus's PRV accountant, which adds up to 0.01.
@pytest.mark.parametrize(
    ("examples", "batch_size", "steps", "delta", "epsilon", "sigma", "prv"),
    [
        (67349, 1000, 202, 1 / 134698, 8, 0.5438, 8.007),
        (67349, 1000, 202, 1 / 134698, 3, 0.7615, 3.009),
        (42061, 1000, 420, 8e-6, 8, 0.6796, 8.008),
        (50000, 1000, 150, 1e-5, 2, 0.9268, 2.010),
        (67349, 2048, 192, 1e-10, 0.3, 8.1163, 0.310),
    ],
)
def test_reference_values(examples, batch_size, steps, delta, epsilon, sigma, prv):
    run = {"examples": examples, "batch_size": batch_size, "steps": steps, "delta": delta}
    plan = dpbench.plan(**run, epsilon=epsilon)
    assert plan.noise_multiplier == plan.noise_std == pytest.approx(sigma, rel=4e-4)
    assert epsilon * 0.999 < plan.epsilon <= epsilon
    assert dpbench.plan(**run, noise_multiplier=sigma).epsilon == pytest.approx(prv - 0.01, abs=0.003)


def true_delta(epsilon, sigma, rate):
    """Of one step, by integrating the two densities."""

    def excess(x):
        return max(0, (1 - rate - math.exp(epsilon)) * stats.norm.pdf(x, 0, sigma) + rate * stats.norm.pdf(x, 1, sigma))

    start = 0.5 + sigma**2 * math.log((math.exp(epsilon) - 1 + rate) / rate)
    return integrate.quad(excess, start, start + 20 * sigma, epsabs=0, epsrel=1e-9)[0]


@settings(max_examples=12)
@given(sigma=st.floats(0.4, 5), rate=st.sampled_from([0.01, 0.3, 0.9, 1]), delta=st.sampled_from([1e-5, 1e-9]))
def test_one_step_is_a_tight_upper_bound(sigma, rate, delta):
    epsilon = gaussian_bound(sigma, rate, 1, delta).epsilon
    assert true_delta(epsilon, sigma, rate) <= delta * (1 + 1e-6) < true_delta(0.99 * epsilon, sigma, rate)


def test_a_run_is_bounded_where_the_central_limit_estimate_is_not():
    sigma, rate, steps, delta = 3, 0.2, 50, 1e-5
    mu = rate * math.sqrt(steps * math.expm1(sigma**-2))
    estimate = optimize.brentq(lambda epsilon: true_delta(epsilon, 1 / mu, 1) - delta, 1, 5)
    # Importance sampling from a shifted normal, since the losses that matter are rare.
    draws = np.random.default_rng(0).normal(1.9, sigma, size=(100_000, steps))
    absent, present = stats.norm.pdf(draws, 0, sigma), stats.norm.pdf(draws, 1, sigma)
    mixture = (1 - rate) * absent + rate * present
    losses, weights = np.log(mixture / absent).sum(1), np.prod(mixture / stats.norm.pdf(draws, 1.9, sigma), axis=1)

    def simulated(epsilon):
        return np.mean(weights * np.maximum(0, -np.expm1(epsilon - losses)))

    spent = dpbench.plan(examples=1000, batch_size=200, steps=steps, noise_multiplier=sigma, delta=delta).spent(steps)
    assert spent["accountant"] == "PLD"
    assert simulated(spent["epsilon"]) == pytest.approx(delta, rel=0.05)
    assert simulated(estimate) > 1.5 * delta


@pytest.mark.parametrize(("sigma", "epsilon"), [(1, 4.377), (0.2, 33.10)])
def test_large_epsilon(sigma, epsilon):
    found = dpbench.plan(examples=10, batch_size=10, steps=1, noise_multiplier=sigma, delta=1e-5).epsilon
    assert epsilon <= found < epsilon * 1.001


@pytest.mark.parametrize("epsilon", [0.05, 4, 200])
def test_calibration_lands_just_under_the_target(epsilon):
    plan = dpbench.plan(examples=10_000, batch_size=100, steps=300, epsilon=epsilon, delta=1e-5)
    assert 0.998 * epsilon < plan.epsilon <= epsilon
    assert 0 == plan.spent(0)["epsilon"] < plan.spent(150)["epsilon"] < plan.epsilon


def test_a_delta_below_the_rounding_of_the_fft_is_accounted_by_rdp():
    run = {"examples": 10_000, "batch_size": 100, "steps": 300, "noise_multiplier": 1}
    tiny = dpbench.plan(**run, delta=1e-20).spent(300)
    assert tiny["accountant"] == "RDP"
    assert dpbench.plan(**run, delta=1e-10).epsilon < tiny["epsilon"] < math.inf


def test_rounding_never_reads_as_epsilon_zero():
    assert gaussian_bound(1e5, 1e-6, 1000, 1e-14).epsilon > 0
    assert 0.99e-3 < dpbench.plan(examples=10**6, batch_size=100, steps=1000, epsilon=1e-3, delta=1e-12).epsilon <= 1e-3


def test_long_runs_approach_the_central_limit():
    sigma, rate, steps = 50, 0.01, 10**7 - 1
    limit = gaussian_bound(1 / (rate * math.sqrt(steps * math.expm1(sigma**-2))), 1, 1, 1e-5).epsilon
    assert limit * 0.9999 < gaussian_bound(sigma, rate, steps, 1e-5).epsilon < limit * 1.002


def test_no_noise_is_no_privacy():
    run = {"examples": 100, "batch_size": 10, "steps": 5}
    for options in ({"noise_multiplier": 0}, {"noise": "none"}, {"epsilon": math.inf}):
        plan = dpbench.plan(**run, **options)
        assert (plan.noise_std, plan.epsilon) == (0, math.inf)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_multiplier": -1}, "noise_multiplier must"),
        ({"noise_multiplier": math.nan}, "noise_multiplier must"),
        ({"epsilon": 1, "batch_size": 101}, "exceeds the 100 examples"),
        ({"epsilon": 0}, "epsilon must"),
        ({"epsilon": 1, "delta": 0}, "delta must"),
        ({"epsilon": 1, "delta": 1}, "delta must"),
        ({"epsilon": 1e-9, "delta": 1e-30}, "no noise multiplier"),
        ({"epsilon": 1, "noise_multiplier": 1}, "either epsilon or"),
        ({}, "either epsilon or"),
        ({"epsilon": 1, "steps": 2.5}, "whole number"),
        ({"epsilon": 1, "steps": 10**9}, "10,000,000"),
        ({"epsilon": 1, "noise": "none"}, "∞"),
        ({"epsilon": 1, "noise": "gausian"}, "mean 'gaussian'"),
    ],
)
def test_impossible_plans(options, message):
    with pytest.raises(dpbench.UsageError, match=message):
        dpbench.plan(**{"examples": 100, "batch_size": 10, "steps": 5} | options)


@pytest.mark.parametrize(
    ("examples", "batch_size", "epochs", "steps"), [(93, 1, 1, 93), (67349, 1000, 3, 202), (100, 1, 0.29, 29)]
)
def test_no_step_is_lost_to_rounding(examples, batch_size, epochs, steps):
    assert dpbench.plan(examples=examples, batch_size=batch_size, epochs=epochs, noise_multiplier=1).steps == steps


def test_sampling_is_poisson_at_the_accounted_rate():
    plan = dpbench.plan(examples=1000, batch_size=300, steps=2000, noise_multiplier=1)
    assert plan.spent(1)["sampling_rate"] == 0.3
    present = np.zeros((plan.steps, plan.examples))
    for step in range(plan.steps):
        present[step, plan.sample(step, KEY)] += 1
    assert present.max() == 1
    assert present.mean() == pytest.approx(0.3, abs=0.002)
    # Fixed-size batches would have no spread here, and shuffled epochs none in the second.
    assert present.sum(1).var() == pytest.approx(1000 * 0.3 * 0.7, rel=0.15)
    assert present.sum(0).var() == pytest.approx(2000 * 0.3 * 0.7, rel=0.15)
    assert (present[1:] * present[:-1]).mean() == pytest.approx(0.09, abs=0.002)


@pytest.mark.parametrize(("examples", "expected_delta"), [(56, 1e-5), (50_000, 1e-5), (250_000, 2e-6)])
def test_default_delta_is_at_most_1e_minus_5(examples, expected_delta):
    assert dpbench.plan(examples=examples, batch_size=8, steps=1, noise_multiplier=1).delta == expected_delta


def test_slow_planning_is_logged(monkeypatch, caplog):
    arguments = {"examples": 100, "batch_size": 10, "steps": 20, "epsilon": 1, "noise": "bisr", "sampler": "fixed"}
    monkeypatch.setattr(planning, "SLOW_PLANNING_S", 3600)
    dpbench.plan(**arguments)
    assert not caplog.messages

    def calibrate_after_message(epsilon_at, target):
        deadline = time.monotonic() + 5
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.001)
        return 1.0

    monkeypatch.setattr(planning, "SLOW_PLANNING_S", 0)
    monkeypatch.setattr(planning, "calibrate", calibrate_after_message)
    dpbench.plan(**arguments)
    (message,) = caplog.messages
    assert "noise=bisr for 100 examples and 20 steps: comparing band counts" in message


@pytest.mark.parametrize("steps", [3, 12], ids=["rank-deficient", "full-rank"])
def test_monte_carlo_draws_have_the_gram_covariance_and_are_drawn_once(monkeypatch, steps):
    monkeypatch.setattr(bins, "MOST_SAMPLES", 2**15)
    monkeypatch.setattr(bins, "ENTROPY", 0)
    factor_gram = Mock(wraps=bins._factor_gram)
    monkeypatch.setattr(bins, "_factor_gram", factor_gram)
    means = np.tril(np.random.default_rng(0).random((steps, 5))) / 2
    accountant = bins.BinsAccountant(means)
    assert accountant.bound(1.0, steps, 1e-3).epsilon > accountant.bound(2.0, steps, 1e-3).epsilon
    np.testing.assert_allclose(np.cov(accountant._draws[1].T), means.T @ means, atol=0.03)
    assert factor_gram.call_count == 1

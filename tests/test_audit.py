"""The audit holds for every shipped mechanism, and catches each planted fault."""

import numpy as np
import pytest
import torch
from scipy import stats

import miniatures
from dpbench.audit import canaries
from dpbench.audit.bounds import Rates
from dpbench.clipping import clipper, sums
from dpbench.clipping.ghost import compute_ghost_terms
from dpbench.clipping.gradients import Outer
from dpbench.clipping.sums import ClippedSums
from dpbench.jobs.audit import probe_model, run
from dpbench.noise.streams import Noise
from dpbench.privacy import bins
from dpbench.privacy.keys import Key
from dpbench.privacy.samplers import Fixed


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    keys = (Key(b"audit").child(number) for number in range(10**6))
    monkeypatch.setattr(canaries, "Key", keys.__next__)
    monkeypatch.setattr(bins, "MOST_SAMPLES", 2**17)
    monkeypatch.setattr(bins, "ENTROPY", 0)


def audited(overrides, trials=2**16):
    result = run(miniatures.settings("job=audit", f"audit.trials={trials}", "audit.probes=0", *overrides.split()))
    return result["metrics"], float(result["privacy"]["epsilon"])


@pytest.mark.parametrize(("hits", "alarms"), [(0, 0), (700, 20), (1000, 0), (3, 1000)])
def test_the_limits_are_clopper_and_pearsons(hits, alarms):
    intervals = [stats.binomtest(each, 1000).proportion_ci(0.95) for each in (hits, alarms)]
    assert Rates(hits, alarms, 1000).limits(0.95) == pytest.approx((intervals[0].low, intervals[1].high))


def test_the_bound_is_wrong_no_more_often_than_it_says():
    draws = np.random.default_rng(0).binomial(2000, [[0.01 * np.e], [0.01]], (2, 20000))
    bounds = Rates(*draws, 2000).epsilon(0, 0.8)
    assert 0 < (bounds > 1).mean() < 0.2 and np.median(bounds) > 0.4


def test_one_gaussian_release_is_audited_tightly():
    metrics, reported = audited("steps=1", 2**22)
    assert 0.7 < metrics["audited_epsilon"] < metrics["gaussian_curve_epsilon"] <= reported <= 1
    assert metrics["gaussian_curve_epsilon"] > 0.95


@pytest.mark.parametrize(
    "mechanism",
    [
        *(f"mech={mech}" for mech in ("full", "ghost", "lmo", "bsr", "aof", "toeplitz", "bisr", "blt")),
        "mech=persample steps=2 audit.batches=1",
        "clipping.function=automatic clipping.per_layer=true privacy.max_norm=0.1",
        "mech=bsr noise.bands=4",
        "mech=bisr noise.regenerate=true noise.sampler=fixed",
        "noise=sqrt noise.sampler=fixed",
        "noise=workload noise.sampler=fixed",
        "mech=lmo noise.sampler=fixed",
    ],
)
def test_no_mechanism_audits_above_its_epsilon(mechanism):
    metrics, reported = audited(f"{mechanism} privacy.epsilon=2", 2**13 if "persample" in mechanism else 2**15)
    assert 0.1 * reported < metrics["audited_epsilon"] < reported and not metrics["exceeds_reported"]


def test_correlated_noise_is_audited_with_its_correlation():
    assert [miniatures.settings("job=audit", f"mech={each}").noise.bands for each in ("bsr", "bisr")] == [2, 2]


def test_without_noise_the_bound_is_that_of_a_perfect_test():
    metrics, reported = audited("mech=nonprivate steps=1")
    assert (metrics["hits"], metrics["alarms"], reported) == (metrics["trials"], 0, np.inf)


def half_the_noise(patch):
    draw = Noise.draw
    patch.setattr(Noise, "draw", lambda self, step, out, scale: draw(self, step, out, scale / 2))


def a_skipped_clip(patch):
    def unclipped(sums, groups, factors, *rest):
        return ClippedSums(sums, groups, lambda norms: factors(torch.zeros_like(norms)), *rest)

    patch.setattr(clipper, "ClippedSums", unclipped)


def a_neighbours_factor(patch):
    def shifted(sums, groups, factors, *rest):
        return ClippedSums(sums, groups, lambda norms: factors(norms.roll(1)), *rest)

    patch.setattr(clipper, "ClippedSums", shifted)


def a_reused_draw(patch):
    fresh = Noise._fresh
    patch.setattr(Noise, "_fresh", lambda self, step, *rest: fresh(self, 0 if step == 5 else step, *rest))


def a_broken_separation(patch):
    sample = Fixed.sample
    patch.setattr(Fixed, "sample", lambda self, step, key: sample(self, step // 4, key))


@pytest.mark.parametrize(
    ("fault", "mechanism"),
    [
        (half_the_noise, "mech=full"),
        (half_the_noise, "mech=lmo steps=1"),
        (a_skipped_clip, "mech=full"),
        (a_neighbours_factor, "mech=full"),
        (a_reused_draw, "mech=full"),
        (a_reused_draw, "mech=lmo"),
        (a_reused_draw, "mech=bsr noise.sampler=fixed"),
        (a_broken_separation, "mech=bsr noise.sampler=fixed noise.bands=4 steps=16"),
    ],
)
def test_a_planted_fault_is_caught_without_assuming_a_curve(fault, mechanism, monkeypatch):
    fault(monkeypatch)
    metrics, reported = audited(mechanism, 2**19 if fault in (half_the_noise, a_broken_separation) else 2**15)
    assert metrics["audited_epsilon"] > reported and metrics["exceeds_reported"]


def test_one_release_of_the_released_noise_refutes_its_label():
    metrics, reported = audited("mech=lmo noise.released=0.3 steps=1 privacy.delta=1e-10")
    assert 3 * 0.3 < metrics["audited_epsilon"] < reported and metrics["gaussian_curve_epsilon"] is None


def compute_terms_with_diagonal_allowance(uses):
    """A fault: the allowance assumes that the rounding errors of different tokens are independent."""
    terms = compute_ghost_terms(uses)
    left, right = uses[0].factors()
    diagonal = (left.float().square().sum(2) * right.float().square().sum(2)).sum(1)
    terms[0] = terms[0].clamp(min=0) + 2**-21 * diagonal
    terms[1:] = 0
    return terms


def test_probes_catch_an_allowance_that_ignores_coherent_rounding(monkeypatch):
    monkeypatch.setattr(sums, "compute_ghost_terms", compute_terms_with_diagonal_allowance)
    metrics, reported = audited("steps=1 audit.probes=8", 2**10)
    assert metrics["audited_epsilon"] < reported
    assert metrics["largest_contribution"] > 1.1 and metrics["exceeds_reported"]


@pytest.mark.parametrize(
    "overrides",
    [
        "precision=fp32",
        "precision=bf16 mech=ghost privacy.max_norm=0.1",
        "mech=lora clipping.function=automatic",
        "model=convnet image_size=8 clipping=bookkeeping",
    ],
)
def test_probes_reach_the_clipping_norm_and_do_not_exceed_it(overrides):
    assert 0.95 < probe_model(miniatures.settings("job=audit", "audit.probes=2", *overrides.split())) <= 1.001


def test_probes_report_a_sum_that_is_not_finite(monkeypatch):
    def add_nan_for_large_operands(use, total, weights):
        add_to(use, total, weights)
        total.add_(torch.nan if max(use.left.abs().max(), use.right.abs().max()) > 1e3 else 0)

    add_to = Outer.add_to
    monkeypatch.setattr(Outer, "add_to", add_nan_for_large_operands)
    monkeypatch.setattr(sums, "find_overclipped_examples", lambda terms: None)
    assert probe_model(miniatures.settings("job=audit", "audit.probes=1")) == np.inf

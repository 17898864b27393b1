"""LMO noise: its distribution, the bounds on it, the searches and the paper's figures."""

import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import dpbench
import miniatures
from dpbench.jobs import lmo as job
from dpbench.jobs.train import train
from dpbench.noise.lmo import draw_lmo
from dpbench.privacy.lmo import search
from dpbench.privacy.lmo.coverage import NOISES, distances_from, least_distances
from dpbench.privacy.lmo.family import Mixture
from dpbench.privacy.lmo.published import TRAINED, read
from dpbench.privacy.lmo.scalar import formula_epsilon, pld_epsilon, pure_epsilon
from test_training import KEY, squares, weights

LAPLACE = Mixture(floor=1.0)
PEAKED = Mixture(gamma=20.0, shape=0.05, floor=0.3)  # its κ is reached well inside the half-line
RELEASED = [Mixture.from_paper(*read(each, reading)) for reading in ("rate", "mean") for each in TRAINED.values()]
SIZE = st.floats(-3, 2).map(math.exp)
MIXTURES = st.builds(Mixture, SIZE | st.just(0.0), SIZE, SIZE | st.just(0.0), SIZE, SIZE | st.just(0.0))


def printed_mgf(t, a1, a2, a3, k, theta, rate, low, high):
    uniform = (np.exp(a3 * t * high) - np.exp(a3 * t * low)) / (a3 * t * (high - low))
    return (1 - a1 * theta * t) ** -k * rate / (rate - a2 * t) * uniform


def cells(mixture, shift, count=1200):
    """The probabilities of narrow cells under X and X + shift."""
    side = np.geomspace(1e-4, 1e3, count // 4) / mixture.mean_rate
    edges = np.unique([-np.inf, *-side, 0, *side, *shift - side, shift, *shift + side, np.inf])
    return [np.abs(np.diff(mixture.tail(np.clip(edges - each, -1e30, 1e30)))) for each in (0, shift)]


@pytest.mark.parametrize(
    "parameters", [TRAINED[2], read(TRAINED[0.3], "mean"), (0.5, 0.2, 0.9, 3, 9, 0.5, 0, 1)], ids=str
)
def test_draws_follow_the_papers_closed_form(parameters):
    draws, mixture = torch.empty(400_000), Mixture.from_paper(*parameters)
    draw_lmo(draws, mixture, 3.0, KEY)

    def distribution(x):
        return 0.5 + np.sign(x) * (1 - printed_mgf(-np.abs(x), *parameters)) / 2

    x = draws.double().numpy() / 3
    assert stats.kstest(x, distribution).pvalue > 0.01
    assert np.abs(x).mean() == pytest.approx(mixture.absolute_moment(1), rel=0.02)
    assert abs(stats.spearmanr(np.abs(x[1:]), np.abs(x[:-1])).statistic) < 0.006  # no scale is shared


@given(MIXTURES)
@settings(max_examples=15)
def test_density_moments_and_information_agree_with_calculus(mixture):
    x, h = np.geomspace(0.01, 5, 7) / mixture.mean_rate, 1e-5 / mixture.mean_rate
    density = np.exp(mixture.log_density(x))
    assert density == pytest.approx((mixture.tail(x - h) - mixture.tail(x + h)) / (2 * h), rel=1e-5)
    slope = (mixture.log_density(x - h) - mixture.log_density(x + h)) / (2 * h)
    assert mixture.tilted(x)[1] == pytest.approx(slope, rel=1e-4)
    variance = integrate.quad(lambda x: 2 * x**2 * np.exp(mixture.log_density(x)), 0, np.inf)[0]
    assert mixture.std**2 == pytest.approx(variance, rel=1e-4)
    near, shifted = cells(mixture, 1e-4 / mixture.mean_rate, 8000)
    hellinger = np.square(np.sqrt(near) - np.sqrt(shifted)).sum()
    assert mixture.information == pytest.approx(4 * hellinger * (1e4 * mixture.mean_rate) ** 2, rel=0.03)
    assert 2 - 1e-6 <= mixture.std**2 * mixture.information <= (mixture.std * mixture.kappa) ** 2 >= math.pi


def gaussian_shift_needed(first, second):
    """By brute force: the least μ whose trade-off curve lies below that of two discrete distributions."""
    order = np.argsort(-np.log(second + 1e-300) + np.log(first + 1e-300))
    alarms, hits = first[order].cumsum(), second[order].cumsum()
    inside = (alarms > 1e-9) & (hits < 1 - 1e-9)
    return (stats.norm.ppf(hits[inside]) - stats.norm.ppf(alarms[inside])).max()


@given(MIXTURES, st.floats(-4, 1.5))
def test_no_test_beats_kappa_on_one_coordinate(mixture, log_shift):
    shift = math.exp(log_shift) / mixture.mean_rate
    assert gaussian_shift_needed(*cells(mixture, shift)) <= mixture.kappa * shift


@pytest.mark.parametrize("mixture", [LAPLACE, RELEASED[4], PEAKED])
def test_kappa_is_reached_by_small_shifts_and_holds_for_a_vector(mixture):
    shift = 1e-4 / mixture.kappa
    assert 0.995 < gaussian_shift_needed(*cells(mixture, shift, 8000)) / (mixture.kappa * shift) <= 1
    shifts = np.array([0.6, 0.8]) / mixture.kappa
    joint = (np.outer(*pair).ravel() for pair in zip(*(cells(mixture, each, 600) for each in shifts)))
    assert 0.3 < gaussian_shift_needed(*joint) <= 1


def test_kappa_can_lie_above_its_value_at_infinity():
    assert LAPLACE.kappa == pytest.approx(math.sqrt(math.pi / 2), rel=1e-8)
    assert PEAKED.kappa > 1.2 * math.sqrt(math.pi / 2) * PEAKED.mean_rate


def test_the_labels_come_from_orders_outside_the_domain():
    found = [formula_epsilon(each, 1e-10) for each in RELEASED[:4]]
    assert found == pytest.approx([1.308, 1.708, 4.174, 5.127], abs=1e-3)
    for (label, parameters), order in zip(TRAINED.items(), (128, 128, 49, 48)):
        moment = (order * printed_mgf(order - 1, *parameters) + (order - 1) * printed_mgf(-order, *parameters)) / (
            2 * order - 1
        )
        epsilon = (math.log(moment) - math.log(1e-10 * order)) / (order - 1) + math.log1p(-1 / order)
        assert epsilon == pytest.approx(label, rel=0.05)
        assert Mixture.from_paper(*parameters).log_mgf(order - 1.0) == math.inf


@pytest.mark.parametrize(("rate", "steps"), [(1, 1), (1, 30), (0.05, 200)])
def test_scalar_accounting_is_that_of_laplace_noise_for_a_constant_rate(rate, steps):
    run = pld.from_laplace_mechanism(2.0, sampling_prob=rate, value_discretization_interval=1e-5).self_compose(steps)
    assert pld_epsilon(LAPLACE.scaled(2), 1e-6, rate, steps) == pytest.approx(run.get_epsilon_for_delta(1e-6), rel=1e-3)


@pytest.mark.parametrize("mixture", [RELEASED[3], RELEASED[4], PEAKED])
def test_scalar_accounting_is_tight_against_brute_force(mixture):
    absent, present = cells(mixture, 1.0, 1600)
    sampled = 0.7 * absent + 0.3 * present
    epsilon = pld_epsilon(mixture, 1e-2, 0.3, 2)
    pair = [np.outer(each, each) for each in (sampled, absent)]
    delta = max((first - math.exp(epsilon) * second).clip(min=0).sum() for first, second in (pair, pair[::-1]))
    assert 0.99e-2 < delta <= 1e-2
    assert 23 < pld_epsilon(Mixture(floor=12.5), 1e-6, 0.5, 2) < 24
    assert pld_epsilon(mixture, 1e-10) <= pure_epsilon(mixture) < formula_epsilon(mixture, 1e-10)


def test_the_grid_search_is_the_loop_and_the_optimiser_does_better():
    points, epsilons = search.grid(1e-10)
    assert len(np.unique(points, axis=0)) == 9**3 * 7 * 4 * 2
    for point, epsilon in zip(points[::997], epsilons[::997]):
        assert formula_epsilon(Mixture.from_paper(*point), 1e-10) == pytest.approx(epsilon)
    best, useful = (search.on_grid(3, 1e-10, each) for each in (False, True))
    assert formula_epsilon(best, 1e-10) == pytest.approx(epsilons[epsilons <= 3].max())
    assert search.usefulness(useful) == pytest.approx(1 - printed_mgf(-0.9, *points[epsilons <= 3].T).min())
    found = search.most_useful(3, 1e-10)
    assert formula_epsilon(found, 1e-10) <= 3 and search.usefulness(found) > search.usefulness(useful)
    assert search.on_grid(0.3, 1e-10, True) is None and search.most_useful(0.1, 1e-10) is None


def test_the_least_noise_is_plain_laplace_noise():
    gaussian, lmo = (
        dpbench.plan(examples=67349, batch_size=2048, steps=192, epsilon=3, delta=1e-10, noise=each)
        for each in ("gaussian", "lmo")
    )
    assert 2.99 < lmo.epsilon == gaussian.epsilon <= 3
    assert lmo.noise_std / gaussian.noise_std == pytest.approx(math.sqrt(math.pi), rel=1e-6)
    assert astuple(lmo.lmo.unit) == pytest.approx((0, 1, 0, math.sqrt(2 / math.pi), 0))


def test_a_released_set_is_drawn_as_released_and_reports_its_true_epsilon():
    plan = dpbench.plan(examples=67349, batch_size=2048, steps=192, delta=1e-10, noise="lmo", released=3)
    spent = plan.spent(192)
    assert (spent["epsilon"], spent["paper_label"]) == (pytest.approx(134, abs=0.6), 3)
    fixed = dpbench.plan(examples=67349, batch_size=2048, steps=192, noise="lmo", released=3, sampler="fixed")
    for each in (spent, fixed.spent(192)):
        assert tuple(each["mixture"].values()) == pytest.approx(astuple(RELEASED[7]))
    assert fixed.noise_multiplier == pytest.approx(plan.noise_multiplier / math.sqrt(6))


@pytest.mark.parametrize("clipping", ["auto", "ghost"])
def test_a_vision_model_learns_under_lmo_noise(tmp_path, clipping):
    run = miniatures.settings(
        "job=train", "mech=lmo", f"clipping={clipping}", "image_size=8", "steps=12", "privacy.key=a"
    )
    metrics = train(run, tmp_path / "model", tmp_path / "state")["metrics"]
    assert metrics["eval_loss"] < metrics["curve"][0]["eval_loss"]


@pytest.mark.parametrize("options", [{"released": 0.3}, {"epsilon": 2, "sampler": "fixed"}])
def test_the_noise_of_a_step_scales_with_the_clipping_norm(options):
    model = torch.nn.Linear(500, 500, bias=False)
    plan = dpbench.plan(examples=40, batch_size=10, steps=8, noise="lmo", **options)
    data, optimizer, before = {"x": torch.zeros(40, 500)}, torch.optim.SGD(model.parameters(), lr=1), weights(model)
    dpbench.Trainer(dpbench.Clipper(model, 0.25), squares, data, plan, optimizer, key=KEY).step()
    draws = (weights(model) - before) * 10 / 0.25
    assert draws.std() == pytest.approx(plan.noise_std, rel=0.02)
    assert stats.kstest(draws.numpy(), lambda x: 1 - plan.lmo.unit.scaled(plan.noise_scale).tail(x)).pvalue > 0.001


def test_distances_from_other_noises():
    found = {name: distance(LAPLACE) for name, distance in distances_from(NOISES["uniform"]).items()}
    l2 = math.sqrt(1 / 4 + 1 / 4 - (1 - math.exp(-2)) / 2)
    assert (found["kl"], found["l2"]) == pytest.approx((1 - math.log(2), l2), rel=1e-3)
    assert max(least_distances(NOISES["laplace"]).values()) < 1e-3
    assert least_distances(NOISES["gaussian"])["kl"] == pytest.approx(math.log(2 / math.pi) + 0.5, rel=1e-3)


def test_the_job_recomputes_the_table_and_the_claim(monkeypatch):
    monkeypatch.setattr(job, "NOISES", {})
    metrics = job.run(miniatures.settings("job=lmo", "privacy.epsilon=3"))["metrics"]
    names = ("std", "limit_sigma", "bound_sigma", "limit_epsilon", "bound_epsilon", "gaussian_epsilon")
    table = [[row[name] for name in names] for row in metrics["released"]]
    assert table[0] == pytest.approx([7.124, 4.536, 3.627, 0.57, 0.73, 0.35], abs=0.006)
    assert table[2] == pytest.approx([0.831, 0.581, 0.464, 19.3, 34.4, 7.90], rel=0.004)
    assert table[5] == pytest.approx([1.580, 0.900, 0.725, 6.53, 11.0, 2.12], rel=0.004)
    reductions = [row["as_published"] for row in metrics["reduction"] if row["set"] == "plotted"]
    assert reductions == pytest.approx([0.9513, 0.9219, 0.8771, 0.8731], abs=0.02)  # theirs are means of 100 draws
    assert all(row["whole_run"] < 0 for row in metrics["reduction"])
    assert len(metrics["ablation"]) == 4 * 7

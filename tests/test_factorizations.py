"""Factorizations against dense linear algebra, brute force and published figures."""

import math
import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_triangular, sqrtm
from scipy.optimize import approx_fprime
from scipy.signal import lfilter

import dpbench
from dpbench.privacy.factorizations.bands import energy_and_gradient
from dpbench.privacy.factorizations.kinds import KINDS
from dpbench.privacy.factorizations.sensitivity import Pattern
from dpbench.privacy.factorizations.series import reciprocal
from dpbench.privacy.factorizations.strategies import Banded, BandedToeplitz
from dpbench.privacy.factorizations.workloads import Workload


def sgd_matrix(steps, momentum=0.0, decay=1.0, rates=None):
    moment, iterate, rows = np.zeros(steps), np.zeros(steps), []
    for gradient, rate in zip(np.eye(steps), np.ones(steps) if rates is None else rates):
        moment = momentum * moment + gradient
        rows.append(iterate := decay * iterate + rate * moment)
    return np.array(rows)


def patterns(steps, separation, participations):
    for count in range(1, participations + 1):
        yield from (list(each) for each in combinations(range(steps), count) if all(np.diff(each) >= separation))


def worst_vectors(matrix, separation, participations):
    """The largest ‖CX‖² that ascent over unit vectors finds, over every pattern."""
    worst, generator = 0.0, np.random.default_rng(0)
    for pattern in patterns(len(matrix), separation, participations):
        columns, vectors = matrix[:, pattern], generator.normal(size=(len(pattern), len(pattern)))
        gram = columns.T @ columns + 1e-9 * np.eye(len(pattern))
        for _ in range(150):
            vectors = gram @ vectors
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        worst = max(worst, np.square(columns @ vectors).sum(), np.square(columns.sum(1)).sum())
    return worst


@pytest.mark.parametrize(
    ("steps", "decay", "momentum", "sensitivity", "errors"),
    [
        (200, 1, 0, 2.25005, {"bsr": 3.6451, "toeplitz": 3.6337, "aof": 3.5167}),
        (500, 1, 0, 3.55763, {"bsr": 6.9487, "toeplitz": 6.8658, "aof": 6.6949}),
        (1000, 1, 0, 5.03125, {"bsr": 12.1032, "toeplitz": 11.5727, "aof": 11.3388, "sqrt": 15.716}),
        (2000, 1, 0, 7.11527, {"bsr": 22.1895, "toeplitz": 20.2067, "aof": 19.8823}),
        (500, 1, 0.9, 8.88462, {"bsr": 47.9759, "aof": 46.78}),
        (500, 0.999, 0, 3.51574, {"bsr": 6.3754, "aof": 6.214}),
        (1000, 1, 0.9, 12.56475, {"bsr": 88.724, "sqrt": 121.764, "identity": 697.787, "workload": 1937.85}),
    ],
)
def test_reference_errors(steps, decay, momentum, sensitivity, errors):
    found = {kind: dpbench.factorize(kind, steps=steps, bands=100, decay=decay, momentum=momentum) for kind in errors}
    assert found["bsr"].sensitivity == pytest.approx(sensitivity, abs=1e-5)
    for kind, error in errors.items():
        assert found[kind].error == pytest.approx(error, rel=1e-3 if kind == "aof" else 4e-5)


def test_published_sensitivities():
    options = {"steps": 781, "separation": 78, "bands": 4, "momentum": 0.9, "decay": 0.9999}
    found = [dpbench.factorize(kind, **options).sensitivity for kind in ("identity", "bsr", "bisr")]
    assert found == pytest.approx([3.316625, 5.966541, 10.614968], abs=1e-6)


@given(
    kind=st.sampled_from(KINDS),
    steps=st.integers(1, 8),
    separation=st.integers(1, 4),
    participations=st.integers(1, 4),
    bands=st.integers(1, 6),
    momentum=st.sampled_from([0, 0.5, 0.9]),
    decay=st.sampled_from([1, 0.8]),
    scheduled=st.booleans(),
)
@pytest.mark.parametrize("repeat", range(3))
def test_every_kind_against_brute_force(
    repeat, kind, steps, separation, participations, bands, momentum, decay, scheduled
):
    rates = np.random.default_rng(repeat).uniform(0.1, 1, steps) if scheduled else np.ones(steps)
    found = dpbench.factorize(
        kind,
        steps=steps,
        bands=min(bands, separation) if kind in ("aof", "toeplitz") else bands,
        separation=separation,
        participations=participations,
        momentum=momentum,
        decay=decay,
        schedule=rates,
    )
    strategy, workload = found.matrix(), sgd_matrix(steps, momentum, decay, rates / rates.max())
    worst = worst_vectors(strategy, separation, participations)
    assert found.sensitivity**2 >= worst * (1 - 1e-9)
    assert not found.sensitivity_is_exact or found.sensitivity**2 == pytest.approx(worst)
    assert found.error == pytest.approx(
        found.sensitivity * np.linalg.norm(workload @ np.linalg.inv(strategy)) / steps**0.5
    )
    assert found.lower_bound <= found.error * (1 + 1e-9)
    assert found.workload.least_nuclear_norm() <= np.linalg.norm(workload, "nuc") * (1 + 1e-9)


@given(st.integers(0, 10**6), st.integers(2, 7), st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_any_strategy_gets_an_upper_bound(seed, steps, separation, participations, is_toeplitz):
    generator = np.random.default_rng(seed)
    band = generator.normal(size=(generator.integers(1, steps + 1), steps))
    band *= np.arange(len(band))[:, None] + np.arange(steps) < steps
    strategy = BandedToeplitz(band[:, 0], steps) if is_toeplitz else Banded(band)
    found = strategy.sensitivity(Pattern(separation, participations))
    worst = worst_vectors(strategy.matrix(), separation, participations)
    assert found.squared >= worst * (1 - 1e-9) and (not found.exact or found.squared == pytest.approx(worst))
    sums = [np.abs(strategy.matrix())[:, first::separation].sum(1) for first in range(separation)]
    np.testing.assert_allclose(strategy.periodic_sums(separation), np.stack(sums, axis=1), atol=1e-12)


@pytest.mark.parametrize(
    ("coefficients", "steps", "pattern", "least", "most"),
    [
        ([1, 0.5], 4, (2, 2), 2.5, 2.5),
        ([1, 0.5], 4, (1, 2), 3.5, 3.5),
        ([1, 1, -0.5], 3, (1, 3), 7.5, 9.25),
        ([1, -0.5], 2, (1, 2), 3.25, 3.25),
    ],
)
def test_sensitivities_that_are_easy_to_get_wrong(coefficients, steps, pattern, least, most):
    found = BandedToeplitz(np.array(coefficients, dtype=float), steps).sensitivity(Pattern(*pattern))
    assert least - 1e-12 <= found.squared <= most + 1e-12


def test_the_closed_forms_are_what_their_names_say():
    options, workload = {"steps": 40, "bands": 5, "momentum": 0.9, "decay": 0.99}, sgd_matrix(40, 0.9, 0.99)
    matrices, root = {kind: dpbench.factorize(kind, **options).matrix() for kind in KINDS}, sqrtm(workload)
    np.testing.assert_allclose(matrices["workload"], workload, atol=1e-9)
    np.testing.assert_allclose(matrices["sqrt"], root, atol=1e-9)
    np.testing.assert_allclose(matrices["bsr"], np.triu(root, -4), atol=1e-9)
    np.testing.assert_allclose(np.linalg.inv(matrices["bisr"]), np.triu(np.linalg.inv(root), -4), atol=1e-9)


@pytest.mark.parametrize(("bands", "count"), [(1000, 30_000), (3000, 3000), (40, 200_001), (5000, 1500)])
def test_the_fast_reciprocal_is_the_recurrence(bands, count):
    series = Workload(bands, 0.9).power(0.5, bands)
    np.testing.assert_allclose(reciprocal(series, count), lfilter([1], series, np.eye(1, count)[0]), atol=1e-11)


@pytest.mark.parametrize(("steps", "bands"), [(70, 3), (75, 36), (2, 2)])
def test_the_banded_error_and_its_gradient_across_blocks(steps, bands):
    generator = np.random.default_rng(0)
    inside = np.arange(bands)[:, None] + np.arange(steps) < steps
    band = inside * generator.uniform(0.9, 1, (bands, steps)) / (1 + np.arange(bands)[:, None])
    rates, direction = generator.uniform(0.1, 1, steps), inside * generator.normal(size=band.shape)
    matrix = sgd_matrix(steps, 0.9, 0.99, rates)

    def dense(along):
        strategy = Banded(band + along[0] * direction).matrix()
        return np.square(solve_triangular(strategy.T, matrix.T)).sum()

    energy, gradient = energy_and_gradient(band, Workload(steps, 0.9, 0.99, rates))
    assert energy == pytest.approx(dense([0]))
    assert (gradient * direction).sum() == pytest.approx(approx_fprime([0.0], dense)[0], rel=1e-4)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_aof_is_within_its_gap_of_the_semidefinite_optimum(momentum):
    cvxpy = pytest.importorskip("cvxpy")
    gram, workload = cvxpy.Variable((18, 18), symmetric=True), sgd_matrix(18, momentum)
    constraints = [cvxpy.diag(gram) == 1, gram[np.triu_indices(18, 6)] == 0]
    least = cvxpy.Problem(cvxpy.Minimize(cvxpy.matrix_frac(workload.T, gram)), constraints).solve(cvxpy.CLARABEL)
    optimum, found = math.sqrt(3 * least / 18), dpbench.factorize("aof", steps=18, bands=6, momentum=momentum)
    assert optimum * (1 - 1e-6) <= found.error <= optimum * (1 + found.gap + 1e-6) and found.gap < 1e-3


def test_the_papers_solver_floors_the_eigenvalues_and_keeps_to_its_time_limit():
    pytest.importorskip("cvxpy")
    found = dpbench.factorize("aof", steps=9, bands=3, momentum=0.9, solver="scs")
    strategy = found.matrix()
    assert np.linalg.eigvalsh(strategy.T @ strategy).min() == pytest.approx(1 / 3)
    assert found.sensitivity**2 >= worst_vectors(strategy, 3, 3) > 3
    with pytest.raises(dpbench.UsageError, match="did not converge"):
        dpbench.factorize("aof", steps=60, bands=10, momentum=0.9, solver="scs", time_limit_s=1e-3)


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_optimising_helps(schedule):
    errors = {kind: dpbench.factorize(kind, steps=600, bands=30, schedule=schedule).error for kind in KINDS}
    assert errors["aof"] < errors["toeplitz"] < errors["bsr"] < errors["identity"]
    assert errors["blt"] < min(errors["bisr"], errors["sqrt"])


def test_a_million_steps_take_no_square_matrix():
    tracemalloc.start()
    found = dpbench.factorize("bsr", steps=10**6, bands=1000)
    assert found.lower_bound < found.error and tracemalloc.get_traced_memory()[1] < 150e6
    tracemalloc.stop()
    with pytest.raises(dpbench.UsageError, match="at most 16,384"):
        found.matrix()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bsr", {"steps": 10**7 + 1}, "10,000,000"),
        ("aof", {"steps": 10**6, "bands": 2}, "use toeplitz"),
        ("aof", {"steps": 10**4, "bands": 1000}, "at most 419 bands"),
        ("aof", {"steps": 2000, "solver": "scs"}, "lbfgs"),
        ("toeplitz", {"steps": 10**6}, "16,384 bands"),
        ("blt", {"steps": 10**7}, "use bsr"),
        ("bsr", {"steps": 10**5, "schedule": "linear"}, "4,096"),
        ("bsr", {"steps": 3, "schedule": [1, 2]}, "3 learning rates"),
        ("toeplitz", {"steps": 20, "bands": 5, "separation": 4}, "separation of 4"),
        ("bsr", {"steps": 9, "bands": 0}, "whole number"),
        ("bsr", {"steps": 9, "decay": float("nan")}, "decay"),
        ("BSR", {"steps": 9}, "did you mean 'bsr'"),
    ],
)
def test_what_cannot_be_computed_is_refused(kind, options, message):
    with pytest.raises(dpbench.UsageError, match=message):
        dpbench.factorize(kind, **options)

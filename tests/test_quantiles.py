"""Quantile regression, against its linear programme as HiGHS solves it."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.optimize import linprog
from sklearn.linear_model import QuantileRegressor

import gdjax
from gdjax import DataError, fit, quantile
from gdjax.solvers import kinked

ROWS = 500
rng = np.random.default_rng(0)
X, W = rng.normal(size=(ROWS, 3)), rng.lognormal(0, 2, ROWS) * (rng.random(ROWS) > 0.1)
H, NOISE = X @ [1, -2, 0.02], rng.standard_t(3, ROWS)
Y = H + NOISE


def least_cost(columns, y, q, weights=None):
    """By the dual programme, which has a constraint for each column and for the intercept."""
    w = np.ones(len(y)) if weights is None else weights
    A = sparse.hstack([sparse.csr_array(np.ones((len(y), 1))), sparse.csr_array(columns)])
    bounds = np.c_[(q - 1) * w, q * w]
    found = linprog(-y, A_eq=A.T, b_eq=np.zeros(A.shape[1]), bounds=bounds, method="highs-ipm")
    return -found.fun / w.sum()


def cost(residuals, q, weights=None):
    return np.average(np.maximum(q * residuals, (q - 1) * residuals), weights=weights)


CASES = {
    "plain": (Y, 0.5, None),
    "weights": (Y, 0.9, W),
    "extreme": (Y, 1e-4, None),
    "no mean": (H + rng.standard_t(0.6, ROWS), 0.9, None),
    "counts": (rng.poisson(2, ROWS) * 1.0, 0.5, None),
    "mostly zeros": (rng.poisson(0.3, ROWS) * 1.0, 0.9, W),
    "mostly exact": (H + NOISE * (rng.random(ROWS) < 0.1), 0.5, None),
}


@pytest.mark.parametrize("case", CASES)
def test_reaches_the_linear_programme(case):
    y, q, weights = CASES[case]
    found = fit(X, y, loss=quantile(q), weights=weights)
    assert found.converged
    costs = found.cost, cost(y - found.predict(X), q, weights)
    assert_allclose(costs, least_cost(X, y, q, weights), rtol=1e-7)
    assert found.verify(X, y, weights=weights)
    moved = replace(found, theta=found.theta + 0.01)
    assert moved.verify(X, y, weights=weights)["theta"].verdict == "wrong"


def test_units_outliers_and_offsets_change_nothing():
    expected = QuantileRegressor(alpha=0).fit(X, Y)
    theta, median = [expected.intercept_, *expected.coef_], quantile(0.5)
    assert_allclose(fit(X, Y * 1e-30, loss=median).theta * 1e30, theta, atol=1e-7)
    far = fit(X, np.where(NOISE > 3, 1e12, Y), loss=median)
    assert_allclose(far.theta, theta, atol=1e-7)
    assert_allclose(far.stderr, fit(X, Y, loss=median).stderr, rtol=0.05)
    assert_allclose(fit(X, Y + W, loss=median, offset=W).theta, theta, atol=1e-7)


def test_penalties():
    expected = QuantileRegressor(quantile=0.9, alpha=0.05).fit(X, Y, W)
    found = fit(X, Y, loss="quantile(0.9)", l1=0.05, weights=W)
    assert_allclose(found.theta, [expected.intercept_, *expected.coef_], atol=1e-7)
    assert found.verify(X, Y, weights=W)
    ridge = fit(X, Y, loss="quantile:0.9", l2=0.1)
    assert ridge.converged
    assert ridge.verify(X, Y)
    assert replace(ridge, l2=0.11).verify(X, Y)["theta"].verdict == "wrong"


def test_powers():
    found = fit(X[:, 0] + 100, Y, degree=3, loss=quantile(0.9))
    assert_allclose(found.cost, least_cost(X[:, :1] ** [[1, 2, 3]], Y, 0.9), rtol=1e-7)


@pytest.mark.parametrize("levels", [25, 300])
def test_levels_whose_medians_are_not_unique(levels):
    rng, shop = np.random.default_rng(1), np.arange(4 * levels) % levels
    x = rng.normal(size=len(shop))
    y = x + rng.normal(size=levels)[shop] + rng.normal(size=len(shop))
    table = pd.DataFrame({"x": x, "shop": [f"s{each}" for each in shop]})
    found = fit(table, y, loss=quantile(0.5))
    assert found.converged
    assert_allclose(found.cost, least_cost(np.c_[x, np.eye(levels)[shop, 1:]], y, 0.5), rtol=1e-7)


@pytest.mark.parametrize("too_narrow", [False, True])
def test_a_large_table_takes_few_passes(too_narrow, monkeypatch):
    """If rows that were left out cross the fit, that must be noticed."""
    rng, passes = np.random.default_rng(2), []
    x = rng.normal(size=(120_000, 3))
    y = x.sum(axis=1) + np.exp(x[:, 0] / 2) * rng.normal(size=len(x))

    def batches():
        passes.append(1)
        return ((x[at::3], y[at::3]) for at in range(3))

    if too_narrow:
        screened = kinked._screened
        monkeypatch.setattr(kinked, "_screened", lambda *given: screened(*given[:2], given[2] / 64))
    found = fit(batches, loss=quantile(0.9))
    assert found.converged
    assert too_narrow or len(passes) <= 25
    assert found.verify(x, y)


@pytest.mark.parametrize("weighted", [False, True])
def test_errors_match_the_theory_where_the_noise_varies(weighted):
    """The covariance is q(1 − q)·H⁻¹(Σw²xxᵀ)H⁻¹, where H = Σw·density·xxᵀ."""
    rng, q = np.random.default_rng(3), 0.9
    A = np.c_[np.ones(50_000), rng.uniform(0, 2, (50_000, 2))]
    spread, w = 0.2 + A[:, 1], rng.uniform(0.1, 2, len(A)) if weighted else np.ones(len(A))
    found = fit(A[:, 1:], spread * rng.normal(size=len(A)), loss=quantile(q), weights=w)
    bread = np.linalg.inv(A.T * (w * stats.norm.pdf(stats.norm.ppf(q)) / spread) @ A)
    expected = q * (1 - q) * bread @ (A.T * w**2 @ A) @ bread
    assert_allclose(found.stderr, np.sqrt(expected.diagonal()), rtol=0.15)


def test_intervals_cover():
    rng, covered = np.random.default_rng(4), []
    theta = [stats.t(4).ppf(0.9), 1, -2, 0.02]
    for _ in range(40):
        table = fit(X, H + rng.standard_t(4, ROWS), loss=quantile(0.9)).table()
        covered.append((table["lower"] < theta) & (theta < table["upper"]))
    assert 0.89 < np.mean(covered) < 0.995


def test_ties_and_extremes_give_no_false_precision():
    assert (fit(X, CASES["counts"][0], loss=quantile(0.5)).stderr > 0.01).all()
    extreme = fit(X, Y, loss=quantile(1e-4))
    assert np.isnan(extreme.stderr).all()
    assert "too few rows lie beyond this quantile" in extreme.summary()


def test_solve_moves_with_the_rows_that_it_passes_through():
    A, change = np.c_[np.ones(ROWS), X], np.cos(np.arange(ROWS))
    with jax.enable_x64(True):
        solved = jax.vmap(lambda y: gdjax.solve(X, y, loss=quantile(0.5), weights=W).theta)
        thetas, moves = map(
            np.asarray, jax.jvp(solved, (np.stack([Y, -Y]),), (np.stack([change] * 2),))
        )
    residuals = Y - A @ thetas[0]
    assert_allclose(cost(residuals, 0.5, W), least_cost(X, Y, 0.5, W), rtol=1e-7)
    assert_allclose(thetas[1], -thetas[0], atol=1e-7)
    on_fit = np.argsort(abs(residuals))[:4]
    assert_allclose(moves[0], np.linalg.solve(A[on_fit], change[on_fit]), atol=1e-5)


@pytest.mark.parametrize("rows", [np.asarray, BCOO.fromdense])
def test_solve_in_float32(rows):
    solution = gdjax.solve(rows(X), Y + W, loss=quantile(0.9), offset=W)
    assert solution.converged
    assert_allclose(solution.cost, least_cost(X, Y, 0.9), rtol=1e-4)


def test_devices_and_saved_models(tmp_path):
    found = fit(X, Y, loss=quantile(0.9), device=jax.devices())
    assert_allclose(found.cost, least_cost(X, Y, 0.9), rtol=1e-7)
    found.save(tmp_path / "model.json")
    kept = gdjax.load(tmp_path / "model.json")
    assert_array_equal(kept.predict(X), found.predict(X))
    assert_allclose(kept.score(X, Y).loss, found.cost)
    assert "quantile(0.9) loss" in kept.summary()


@pytest.mark.parametrize("q", [0, 1, -0.1, 90, np.nan, None, "0.5", [0.1, 0.9], True])
def test_bad_q(q):
    with pytest.raises(DataError, match="quantile's q must be"):
        quantile(q)

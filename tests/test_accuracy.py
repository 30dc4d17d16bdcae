"""The default fit against certified values and exact arithmetic."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from gdjax.data.dataset import Dataset
from tests.oracles import NIST, conditioned, digits, exact_fit, nist, solve

seeds = st.integers(0, 2**32)


@pytest.mark.parametrize("name", NIST)
def test_nist(data, name):
    X, y, facts = nist(data, name)
    fit = gdjax.fit(X, y, degree=facts["degree"], intercept=facts["intercept"])
    assert fit.converged
    assert digits(fit.theta, facts["coefficients"]) >= 13
    assert digits(fit.stderr, facts["std_errors"]) >= 10
    assert digits(fit.residual_sd, facts["residual_sd"]) >= 10
    assert digits(fit.r2, facts["r_squared"]) >= 10


@pytest.mark.parametrize("name", NIST)
def test_nist_repeated_into_a_large_table(data, name):
    X, y, facts = nist(data, name)
    copies = 200_000 // len(y)
    options = {"degree": facts["degree"], "intercept": facts["intercept"]}
    fit = gdjax.fit(np.repeat(X, copies, axis=0), np.repeat(y, copies), **options)
    spare = (len(y) - len(fit.theta)) / (fit.rows - len(fit.theta))
    theta, stderr = (np.array(facts[name], float) for name in ("coefficients", "std_errors"))
    assert_enough_digits(fit, theta, stderr * np.sqrt(spare))


def assert_enough_digits(fit, theta, stderr):
    """The rule for a large table."""
    assert (abs(fit.theta - theta) <= np.maximum(1e-10 * abs(theta), 1e-8 * stderr)).all()
    assert digits(fit.stderr, stderr) >= 6


def check_exactly(X, y, copies=1, **options):
    theta, stderr, rss = exact_fit(X, y, **options)
    if (weights := options.get("weights")) is not None:
        options["weights"] = np.tile(weights, copies)
    fit = gdjax.fit(np.concatenate([X] * copies), np.tile(y, copies), **options)
    spare = (len(y) - len(theta)) / (fit.rows - len(theta))
    assert fit.converged
    assert_enough_digits(fit, theta, stderr * np.sqrt(spare))
    if copies == 1:
        assert digits(fit.theta, theta) >= 13
        assert digits(fit.stderr, stderr) >= 10
    assert digits(fit.deviance, rss * copies) >= 10


@pytest.mark.parametrize("copies", [1, 2000])
@given(seeds, st.integers(0, 12), st.integers(-8, 6), st.booleans(), st.booleans())
def test_ill_conditioned_columns(copies, seed, condition, noise, intercept, weighted):
    rng = np.random.default_rng(seed)
    X = conditioned(rng, 40, 4, 10.0**condition) * 10.0 ** rng.integers(-6, 7, 4)
    y = X @ (rng.normal(size=4) / X.std(axis=0)) + 10.0**noise * rng.normal(size=40)
    weights = 10 ** rng.uniform(-2, 2, 40) if weighted else None
    check_exactly(X, y, copies, intercept=intercept, weights=weights)


@pytest.mark.parametrize("copies", [1, 2000])
@given(seeds, st.integers(1, 12), st.integers(-1, 6), st.integers(-6, 4), st.booleans())
def test_polynomials_far_from_zero(copies, seed, degree, offset, noise, intercept):
    rng = np.random.default_rng(seed)
    t = rng.uniform(-1, 1, 40)
    y = 1e3 + np.sin(3 * t) + 10.0**noise * rng.normal(size=40)
    check_exactly(t + 10.0**offset, y, copies, degree=degree, intercept=intercept)


@given(seeds, st.integers(0, 5), st.booleans())
def test_cross_terms_far_from_zero(seed, offset, intercept):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 2)) + 10.0**offset * rng.normal(size=2)
    check_exactly(X, rng.normal(size=30), degree=3, intercept=intercept)


@given(seeds, st.integers(0, 3), st.integers(-5, 1))
def test_sorted_columns_of_few_values(seed, condition, noise):
    """Repeating one value makes rounding errors add up instead of cancelling."""
    rng = np.random.default_rng(seed)
    X = conditioned(rng, 8, 3, 10.0**condition)
    y = X @ rng.normal(size=3) + 10.0**noise * rng.normal(size=8)
    theta, stderr, rss = exact_fit(X, y)
    fit = gdjax.fit(np.repeat(X, 30_001, axis=0), np.repeat(y, 30_001))
    assert_enough_digits(fit, theta, stderr * np.sqrt(4 / (fit.rows - 4)))
    assert digits(fit.residual_sd, np.sqrt(rss * 30_001 / (fit.rows - 4))) >= 10


@pytest.mark.parametrize("x_unit", [1e-170, 1, 1e160])
@pytest.mark.parametrize("weight_unit", [1e-200, 1e200])
def test_extreme_units(x_unit, weight_unit):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=30), rng.normal(size=30), rng.uniform(1, 2, 30)
    theta, stderr, _ = exact_fit(x, y, weights=weights)
    fit = gdjax.fit(x * x_unit, y * x_unit, weights=weights * weight_unit)
    assert digits(fit.theta / [x_unit, 1], theta) >= 13
    assert digits(fit.stderr / [x_unit, 1], stderr) >= 13


@pytest.mark.parametrize("size", [1e-170, 1e160])
def test_a_column_that_the_sample_misses(size):
    x = np.zeros(50_000)
    x[1] = size
    fit = gdjax.fit(x, 2 + 3 * (x != 0))
    assert digits(fit.theta, [2, 3 / size]) >= 13


def test_near_exact_fit_has_accurate_errors():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(40, 3))
    check_exactly(X, X @ [1, 2, 3] + 1e-9 * rng.normal(size=40), copies=3000)


def test_exact_fits_have_exact_zeros():
    x = np.arange(5)
    fit = gdjax.fit(x, x**2, degree=2)
    assert fit.theta.tolist() == [0, 0, 1]
    assert (fit.cost, fit.r2) == (0, 1)
    assert fit.costs.min() >= 0


def test_unscaled_line():
    x = np.linspace(0, 1000, 200)
    assert digits(gdjax.fit(x, 3 * x + 7).theta, [7, 3]) >= 13


def test_nearly_parallel_columns():
    t = np.linspace(-1, 1, 2001)
    X = np.column_stack([t, t + 0.02 * np.cos(7 * np.pi * t)])
    y = X[:, 0] - X[:, 1]
    assert digits(gdjax.fit(X, y, intercept=False).theta, [1, -1]) >= 13
    slow = gdjax.fit(X, y, intercept=False, learning_rate=1, steps=1000)
    np.testing.assert_allclose(slow.theta, [0.095, -0.095], atol=5e-4)
    assert slow.cost == pytest.approx(8.2e-5, abs=5e-7)
    assert not slow.converged


def test_ten_million_float32_rows():
    x = np.random.default_rng(0).random(10**7, np.float32)
    assert gdjax.fit(x, 3 * x).theta[1] == pytest.approx(3, abs=1e-9)


def test_float32_gives_the_float64_fit_of_the_same_numbers():
    rng = np.random.default_rng(0)
    X = (conditioned(rng, 40, 4, 1e4) + 5).astype(np.float32)
    check_exactly(X, rng.normal(size=40).astype(np.float32))


def test_spreads_far_apart():
    X = np.random.default_rng(0).normal(size=(1000, 2)) * [1e7, 1]
    fit = gdjax.fit(X, X @ [1, 5])
    assert fit.rank == 3
    np.testing.assert_allclose(fit.theta[1:], [1, 5], rtol=1e-9)


def test_large_offset():
    x = 4.1e9 + 200 * np.arange(100)
    assert gdjax.fit(x, 0.5 * (x - x[0]) + 10).theta.tolist() == [10 - 0.5 * x[0], 0.5]


@pytest.mark.parametrize(("start", "degree"), [(1_700_000_000_000, 1), (1990, 3)])
def test_integers(start, degree):
    x, y = start + np.arange(35), np.random.default_rng(0).normal(size=35)
    check_exactly(x, y, degree=degree)


def test_prediction_stays_accurate_where_raw_powers_cancel():
    t = np.linspace(-1, 1, 64).round(3) // 2**-10 * 2**-10
    fit = gdjax.fit(1e6 + t, t**5 - t, degree=5)
    np.testing.assert_allclose(fit.predict(1e6 + t), t**5 - t, atol=1e-13)


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
@pytest.mark.parametrize("noise", [1e-3, 1])
def test_many_distinct_rows(order, noise):
    """Averaging lets a large table skip extended precision, unless its residuals are systematic."""
    rng = np.random.default_rng(0)
    whole = rng.integers(0, 2**20, 600_000)
    whole = np.sort(whole) if order == "sorted" else whole
    y = np.rint(2**30 * (np.sin(whole / 2**16) + noise * rng.normal(size=len(whole)))).astype(int)
    powers = np.vander(whole.astype(object), 15, increasing=True)
    sums, moments = powers.sum(axis=0), y.astype(object) @ powers[:, :8]
    theta = solve([[*sums[i : i + 8], moments[i]] for i in range(8)])[:, 0].astype(float)
    assert digits(gdjax.fit(whole, y, degree=7).theta, theta) >= 10


def exact_large_fit(X, y):
    """θ and its standard errors, from sums in whole numbers."""
    columns = np.column_stack([np.ones(len(y)), X, y])
    whole = np.array([[int(value) for value in row] for row in (columns * 2.0**120).tolist()])
    gram, p = (whole.T @ whole).tolist(), X.shape[1] + 1
    solved = solve([gram[i] + [int(i == j) for j in range(p)] for i in range(p)])
    rss = gram[p][p] - solved[:, 0] @ np.array(gram[p][:p])
    variances = solved[:, 1:].diagonal() * rss / (len(y) - p)
    return solved[:, 0].astype(float), np.sqrt(variances.astype(float))


@pytest.mark.parametrize(
    ("condition", "noise", "outlier", "passes"),
    [(1, 1, 0, 1), (1e3, 1, 0, 1), (1e5, 1, 0, 1), (1e7, 1, 0, 1), (10, 1e-3, 0, 1),
     (1e5, 1e-9, 0, None), (1e10, 1, 0, None), (1e6, 1, 1e4, None)],
)  # fmt: skip
def test_a_large_table_gets_the_digits_that_it_needs(
    condition, noise, outlier, passes, monkeypatch
):
    rng = np.random.default_rng(0)
    X = conditioned(rng, 30_000, 5, condition) + np.arange(5)
    X[1, 2] += outlier  # in a row that the sample misses
    y = X @ [1, -2, 3, 0, 0.5] + noise * rng.normal(size=len(X))
    reduce, calls = Dataset.reduce, []
    monkeypatch.setattr(Dataset, "reduce", lambda *a, **k: calls.append(1) or reduce(*a, **k))
    fit, (theta, stderr) = gdjax.fit(X, y), exact_large_fit(X, y)
    assert_enough_digits(fit, theta, stderr)
    assert len(calls) == (passes or len(calls))

"""l2 and l1 against scikit-learn, and against the conditions for a minimum."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet, Ridge
from sklearn.preprocessing import PolynomialFeatures

import gdjax
from tests.oracles import conditioned, digits, exact_fit

seeds = st.integers(0, 2**32)


def problem(seed, rows=80, columns=6):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) + rng.normal(size=columns)
    y = X[:, :3] @ [1, -2, 0.5] + 3 + rng.normal(size=rows)
    return X * rng.uniform(0.3, 3, columns), y, rng.uniform(0.5, 2, rows)


def coefficients(model):
    return np.append([model.intercept_] * model.fit_intercept, model.coef_)


@given(seeds, st.sampled_from([1e-4, 0.1, 1e6]), st.sampled_from([4, 80]), st.booleans())
def test_ridge(seed, l2, rows, intercept):
    X, y, w = problem(seed, rows)
    peer = Ridge(l2 * w.sum(), fit_intercept=intercept, solver="svd").fit(X, y, w)
    fit = gdjax.fit(X, y, weights=w, l2=l2, intercept=intercept)
    np.testing.assert_allclose(fit.theta, coefficients(peer), rtol=1e-8)
    data = np.average((peer.predict(X) - y) ** 2, weights=w) / 2
    assert fit.cost == pytest.approx(data + l2 / 2 * peer.coef_ @ peer.coef_)
    assert np.isnan(fit.stderr).all()


def exact_ridge(x, y, degree):
    """At l2 = 1/m the penalty is one more row for each slope, with 0 in the intercept's column."""
    powers = [[Fraction(value) ** d for d in range(degree + 1)] for value in x.tolist()]
    rows = np.array(powers + np.eye(degree + 1, dtype=int)[1:].tolist(), object)
    return exact_fit(rows, np.pad(y, (0, degree)), intercept=False)[0]


@pytest.mark.parametrize("degree", [3, 6])
def test_ridge_on_powers_of_years(degree):
    x, y = np.arange(1990, 2022), np.random.default_rng(0).normal(size=32)
    assert digits(gdjax.fit(x, y, degree=degree, l2=1 / 32).theta, exact_ridge(x, y, degree)) >= 10


@pytest.mark.parametrize(("rows", "degree"), [(4, 6), (8, 12), (8, 20), (32, 12), (32, 16)])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 10), (0, 1e4), (1990, 2022)])
def test_ridge_at_high_degree_is_right_or_says_so(rows, degree, low, high):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(low, high, rows).astype(np.float32), rng.normal(size=rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gdjax.ConvergenceWarning)
        fit = gdjax.fit(x, y, degree=degree, l2=1 / rows)
    scales, expected = float(high) ** np.arange(degree + 1), exact_ridge(x, y, degree)
    error = abs(scales * (fit.theta - expected)).max() / abs(scales * expected).max()
    assert fit.converged != bool(caught)
    assert error < 1e-7 if fit.converged else rows < degree and low == 0


def test_standardize_with_no_intercept_far_from_zero():
    rng = np.random.default_rng(0)
    X, y = rng.normal([1e7, 0], size=(50, 2)), rng.normal(size=50)
    scaled = gdjax.fit(X / X.std(axis=0), y, intercept=False, l2=0.1)
    fit = gdjax.fit(X, y, intercept=False, l2=0.1, standardize=True)
    np.testing.assert_allclose(fit.theta * X.std(axis=0), scaled.theta, rtol=1e-7)


def test_standardize_leaves_a_product_that_is_always_zero_at_zero():
    X = np.eye(3)[np.arange(31) % 3, :2] * 0.3
    fit = gdjax.fit(X, np.arange(31.0) % 3, degree=2, l2=0.1, standardize=True)
    assert fit.theta[fit.names.index("x0*x1")] == pytest.approx(0, abs=1e-12)


@given(seeds, st.sampled_from([0.01, 0.3, 100]), st.sampled_from([0, 0.2]), st.booleans())
def test_lasso_and_elastic_net(seed, l1, l2, intercept):
    X, y, w = problem(seed)
    peer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=intercept, tol=1e-14)
    expected = coefficients(peer.set_params(max_iter=10**6).fit(X, y, w))
    fit = gdjax.fit(X, y, weights=w, l1=l1, l2=l2, intercept=intercept)
    np.testing.assert_allclose(fit.theta, expected, rtol=1e-7)  # so zeros are exact
    np.testing.assert_allclose(fit.predict(X), peer.predict(X), atol=1e-8)
    assert fit.converged


@pytest.mark.parametrize("penalty", [{"l1": 0.3}, {"l2": 0.3}, {"l1": 0.3, "l2": 0.1}])
def test_the_textbook_loop_reaches_the_same_minimum(penalty):
    X, y, _ = problem(0)
    fit, looped = gdjax.fit(X, y, **penalty), gdjax.fit(X, y, learning_rate=0.02, **penalty)
    np.testing.assert_allclose(looped.theta, fit.theta, rtol=1e-6)
    assert looped.costs[-1] == pytest.approx(fit.cost)


@pytest.mark.parametrize("penalty", [{"l1": 0.05}, {"l2": 0.3}])
def test_standardize(penalty):
    X, y, _ = problem(1, columns=3)
    terms = PolynomialFeatures(2, include_bias=False).fit_transform(X)
    scaled = gdjax.fit(terms / terms.std(axis=0), y, **penalty)
    fit = gdjax.fit(X, y, degree=2, standardize=True, **penalty)
    np.testing.assert_allclose(fit.theta[1:] * terms.std(axis=0), scaled.theta[1:])


def assert_optimal(terms, y, fit, l1):
    """The KKT conditions, on centred columns."""
    pull = (terms - terms.mean(axis=0)).T @ (
        y - fit.predict(terms[:, : len(fit.model.design.terms.degrees)])
    )
    pull, slopes = pull / len(y), fit.theta[1:]
    spreads = terms.std(axis=0)
    # Rounding θ to float64 moves the pull by the second term.
    slack = 1e-7 * l1 + 1e-15 * (1 + spreads @ abs(slopes)) * spreads
    assert fit.converged
    assert (abs(pull) <= l1 + slack).all()
    assert (abs(pull - l1 * np.sign(slopes)) <= slack)[slopes != 0].all()


@pytest.mark.parametrize("l1", [1e-6, 1e-3, 1])
def test_lasso_on_a_cubic_in_years(l1):
    x = np.arange(1980.0, 2025)
    y = np.sin((x - 2000) / 9) + np.random.default_rng(0).normal(size=45) / 10
    assert_optimal(np.c_[x, x**2, x**3], y, gdjax.fit(x, y, degree=3, l1=l1), l1)


@given(seeds, st.sampled_from(["wide", "twins", "ill"]), st.sampled_from([1e-4, 0.05]))
def test_lasso_on_awkward_columns(seed, kind, l1):
    rng = np.random.default_rng(seed)
    X = conditioned(rng, 50, 12, 1e6 if kind == "ill" else 3)
    X = {"wide": X[:6], "twins": np.c_[X, X[:, :3], X[:, 0] + X[:, 1]], "ill": X}[kind]
    y = X[:, :5].sum(axis=1) + rng.normal(size=len(X))
    assert_optimal(X, y, gdjax.fit(X, y, l1=l1), l1)

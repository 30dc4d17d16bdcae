"""Dependent columns: the least-norm θ, and one warning that names them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from tests.oracles import with_ones

rng = np.random.default_rng(0)
a, b, noise = rng.normal(size=(3, 1000))


def deficient(X, y, match="rank", **options):
    with pytest.warns(gdjax.RankWarning, match=match) as caught:
        fit = gdjax.fit(X, y, **options)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert fit.converged
    return fit


def least_norm(X, y):
    slopes = np.linalg.pinv(X - X.mean(axis=0), rtol=1e-11) @ (y - y.mean())
    return np.append(y.mean() - X.mean(axis=0) @ slopes, slopes)


def test_all_indicators_with_an_intercept():
    X = np.repeat(np.eye(3), 10, axis=0)
    fit = deficient(X, X @ [1, 2, 6], match="'x0', 'x1', 'x2'")
    np.testing.assert_allclose(fit.theta, [3, -2, -1, 3], rtol=1e-14)
    assert fit.rank == 3


@pytest.mark.parametrize("copies", [1, 200])
def test_twins_share_equally(copies):
    x = np.tile(a, copies)
    fit = deficient(np.column_stack([x, x]), 4 * x)
    np.testing.assert_allclose(fit.theta, [0, 2, 2], atol=1e-14)


@pytest.mark.parametrize("value", [0, 14.62])
def test_a_constant_column_gets_zero(value):
    fit = deficient(np.column_stack([a, np.full(1000, value)]), 1 + 2 * a + noise, match="'x1'")
    assert fit.theta[2] == 0
    np.testing.assert_allclose(fit.theta[:2], np.polyfit(a, 1 + 2 * a + noise, 1)[::-1])


def test_a_tiny_real_column_is_kept():
    fit = gdjax.fit(np.column_stack([a, 1e-12 * b]), a + b)
    np.testing.assert_allclose(fit.theta[1:], [1, 1e12])


def test_large_twins_beside_a_tiny_column():
    fit = deficient(np.column_stack([1e8 * a, 1e8 * a, 1e-8 * b]), 2 * a + b, match="'x0', 'x1'\\.")
    np.testing.assert_allclose(fit.theta[1:], [1e-8, 1e-8, 1e8], rtol=1e-13)


def test_twins_in_units_far_apart():
    fit = deficient(np.column_stack([2.0**-30 * a, 2.0**30 * a]), a)
    np.testing.assert_allclose(fit.theta[1:], [2.0**-90, 2.0**-30], rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("degree", "rank"), [(1, 3), (2, 6)])
def test_a_rounded_sum_is_dependent(dtype, offset, degree, rank):
    first, second = (a + offset).astype(dtype), (b + offset).astype(dtype)
    fit = deficient(np.column_stack([first, second, first + second]), 3 * a + noise, degree=degree)
    assert fit.rank == rank
    assert fit.r2 == pytest.approx(gdjax.fit(np.c_[a, b], 3 * a + noise, degree=degree).r2, 1e-5)


def test_high_powers_of_float32_are_not_dependent():
    assert gdjax.fit(rng.random(500, np.float32), noise[:500], degree=18).rank == 19


def test_one_row():
    fit = deficient([[3.0, 4.0]], [5.0])
    assert (fit.theta.tolist(), fit.cost, fit.rank) == ([5, 0, 0], 0, 1)
    through_origin = deficient([[3.0, 4.0]], [5.0], intercept=False)
    np.testing.assert_allclose(through_origin.theta, [0.6, 0.8])


def test_only_zero_columns():
    fit = deficient(np.zeros((4, 2)), np.ones(4), intercept=False)
    assert (fit.theta.tolist(), fit.cost, fit.rank) == ([0, 0], 0.5, 0)


def test_more_powers_than_distinct_values():
    x = np.tile([1.0, 2.0, 4.0], 5)
    fit = deficient(x, noise[:15], degree=5)
    np.testing.assert_allclose(fit.theta, least_norm(np.vander(x, 6)[:, -2::-1], noise[:15]), 1e-9)


@given(st.integers(0, 2**32), st.sampled_from([3, 6, 50]), st.integers(1, 7))
def test_least_norm(seed, rows, rank):
    rng = np.random.default_rng(seed)
    X = rng.integers(-9, 9, (rows, rank)) @ rng.integers(-9, 9, (rank, 8)) + rng.integers(0, 99, 8)
    y = rng.normal(size=rows)
    fit = deficient(X, y)
    assert fit.rank == np.linalg.matrix_rank(with_ones(X))
    np.testing.assert_allclose(fit.theta, least_norm(X, y), rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(fit.predict(X + 1), with_ones(X + 1) @ fit.theta, atol=1e-10)
    assert fit.cost >= 0


def test_only_identified_coefficients_have_errors():
    y = a + b + noise
    fit, plain = deficient(np.column_stack([a, b, a]), y), gdjax.fit(np.column_stack([a, b]), y)
    assert np.isnan(fit.stderr[[1, 3]]).all()
    np.testing.assert_allclose(fit.stderr[[0, 2]], plain.stderr[[0, 2]])

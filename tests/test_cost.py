import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from tests.five_points import BEST, X, Y


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@st.composite
def problems(draw):
    m, p = draw(st.sampled_from([(1, 1), (1, 4), (7, 1), (3, 8), (50, 5)]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    scale = 10.0 ** draw(st.integers(-30, 30))
    return rng.normal(size=p), scale * rng.normal(size=(m, p)), scale * rng.normal(size=m)


@given(problems())
def test_cost_and_gradient_match_the_hand_formulas(problem):
    theta, X, y = problem
    residual, bound = X @ theta - y, abs(X) @ abs(theta) + abs(y)
    expected_cost, expected_gradient = residual @ residual / (2 * len(y)), X.T @ residual / len(y)
    assert abs(gdjax.cost(theta, X, y) - expected_cost) <= 1e-14 * np.mean(bound**2)
    error = abs(gdjax.gradient(theta, X, y) - expected_gradient)
    assert np.all(error <= 1e-14 * abs(X).T @ bound / len(y))


@given(problems())
def test_a_column_of_targets_never_broadcasts(problem):
    theta, X, y = problem
    assert gdjax.cost(theta, X, y[:, None]) == gdjax.cost(theta, X, y)
    np.testing.assert_allclose(gdjax.cost(theta[:, None], X, y), gdjax.cost(theta, X, y), 1e-12)
    np.testing.assert_array_equal(
        gdjax.gradient(theta, X, y[:, None]), gdjax.gradient(theta, X, y), strict=True
    )


def test_five_point_values():
    x = X[:, 1:]
    assert gdjax.cost([1.0], x, Y) == pytest.approx(1.0515, rel=1e-14)
    assert gdjax.gradient([1], x, Y)[0] == pytest.approx((55 - 35.15) / 5, rel=1e-14)
    assert gdjax.gradient([35.15 / 55], x, Y)[0] == pytest.approx(0, abs=1e-14)
    np.testing.assert_allclose(gdjax.gradient(BEST, X, Y), 0, atol=1e-14)


def test_a_weight_counts_as_repeated_rows():
    weights = np.array([2, 0, 1, 3, 1])
    repeated = gdjax.cost(np.ones(2), X.repeat(weights, axis=0), Y.repeat(weights))
    assert gdjax.cost(np.ones(2), X, Y, weights) == pytest.approx(float(repeated), rel=1e-14)


def test_a_loss_may_be_named():
    expected = np.mean(np.exp(X @ BEST) - Y * (X @ BEST))
    assert gdjax.cost(BEST, X, Y, loss="poisson") == pytest.approx(expected, rel=1e-14)
    with pytest.raises(gdjax.DataError, match=r"unknown loss.*poisson"):
        gdjax.cost(BEST, X, Y, loss="poison")


def test_float32_stays_float32():
    arrays = [np.float32(a) for a in (BEST, X, Y)]
    assert gdjax.cost(*arrays).dtype == gdjax.gradient(*arrays).dtype == np.float32


@pytest.mark.parametrize(
    "arrays",
    [
        (BEST, X, Y[:4]),
        (BEST, X, Y[:1]),
        (BEST, X, Y[None]),
        (BEST[:1], X, Y),
        (BEST, X[:0], Y[:0]),
    ],
)
def test_shapes_that_do_not_match_are_refused(arrays):
    with pytest.raises(gdjax.DataError, match=r"\(\d"):
        gdjax.cost(*arrays)


def test_integers_do_not_overflow():
    theta, X, y = np.uint8([1]), np.uint8([[1], [2]]), np.uint8([5, 30])
    assert gdjax.cost(theta, X, y) == (4**2 + 28**2) / 4

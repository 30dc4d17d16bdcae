from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gdjax import DataError, hand_gradient, normal_equation
from gdjax.verify.oracles import normal_equation_error

X = np.column_stack([np.ones(5), np.arange(1.0, 6.0)])
Y = np.array([1, 2, 1.3, 3.75, 2.25])
rational = np.vectorize(Fraction, otypes=[object])


def exact_solution(X, y):
    """Gauss-Jordan elimination on the normal equation, in rational numbers."""
    table = rational(X).T @ rational(np.column_stack([X, y]))
    for i in range(len(table)):
        pivot = table[i] / table[i, i]
        table = table - np.outer(table[:, i], pivot)
        table[i] = pivot
    return table[:, -1]


def test_five_points():
    np.testing.assert_allclose(normal_equation(X, Y), [0.785, 0.425], rtol=1e-13)
    np.testing.assert_allclose(normal_equation(X[:, 1:], Y), [35.15 / 55], rtol=1e-14)
    np.testing.assert_allclose(hand_gradient([1], X[:, 1:], Y), [(55 - 35.15) / 5], rtol=1e-14)


def test_a_column_of_targets_never_broadcasts():
    flat = hand_gradient([1, 2], X, Y)
    np.testing.assert_array_equal(hand_gradient([1, 2], X, Y[:, None]), flat, strict=True)
    np.testing.assert_array_equal(hand_gradient([[1], [2]], X, Y), flat[:, None], strict=True)
    assert normal_equation(X, Y[:, None]).shape == (2, 1)


def test_several_targets_are_solved_apart():
    targets = np.column_stack([Y, -1e200 * Y])
    expected = [[0.785, -0.785e200], [0.425, -0.425e200]]
    np.testing.assert_allclose(normal_equation(X, targets), expected, rtol=1e-13)
    error = normal_equation_error(X, targets)
    assert (error < 1e-11 * np.abs(expected)).all()
    np.testing.assert_allclose(hand_gradient(np.zeros((2, 2)), X, targets)[0], [-2.06, 2.06e200])


@pytest.mark.parametrize("unit", [1e160, 1e-170])
def test_extreme_units(unit):
    theta = normal_equation(X * [[1, unit]], Y)
    np.testing.assert_allclose(theta, [0.785, 0.425 / unit], rtol=1e-13)


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.integers(1, 7), st.sampled_from([0, 1, 3, 10]))
def test_the_error_bound_holds(seed, columns, shift):
    rng = np.random.default_rng(seed)
    design = np.vander(rng.uniform(-1, 1, 30) + shift, columns) * 10 ** rng.uniform(-9, 9)
    y = design @ rng.normal(size=columns) + rng.normal(size=30)
    bound = normal_equation_error(design, y)
    if shift <= 1:
        assert np.isfinite(bound).all()
    if np.isfinite(bound).all():
        error = rational(normal_equation(design, y)) - exact_solution(design, y)
        assert (abs(error) <= bound).all()


def test_the_oracle_admits_that_it_cannot_solve_filip(data):
    table = np.genfromtxt(data / "nist" / "Filip.csv", delimiter=",", names=True)
    assert np.isinf(normal_equation_error(np.vander(table["x"], 11), table["y"])).all()


@pytest.mark.parametrize("design", [X[:, [0, 1, 1]], X * [[1, 0]], np.c_[X, X @ [0.1, 0.7]]])
def test_dependent_columns(design):
    with pytest.raises(DataError, match="singular"):
        normal_equation(design, Y)
    assert np.isinf(normal_equation_error(design, Y)).all()


@pytest.mark.parametrize(
    ("theta", "design", "y", "message"),
    [
        ([0, 0], X, Y[:4], "X has 5 rows but y has 4"),
        ([0, 0], X[:0], Y[:0], "no rows"),
        ([0], X[:, 1], Y, r"X must have shape \(rows, columns\)"),
        ([0, 0], X, 1.0, "y must have shape"),
        ([0, 0, 0], X, Y, r"theta has shape \(3,\).*need \(2,\)"),
        ([0, 0], X, np.c_[Y, Y], r"need \(2, 2\)"),
        ([0, 0], np.where(X == 3, np.nan, X), Y, "X holds NaN, row 2, column 1"),
        ([0, 0], X, np.where(Y == 2, np.inf, Y), "y holds infinity, row 1"),
        ([0, 0], X * 1j, Y, "X is not an array of real numbers"),
        (["a", "b"], X, Y, "theta is not an array of real numbers"),
    ],
)
def test_bad_input(theta, design, y, message):
    with pytest.raises(DataError, match=message):
        hand_gradient(theta, design, y)

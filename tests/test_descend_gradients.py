"""Descent under grad, and the example scripts."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit, minimize_scalar

from gdjax import DataError, cost, descend
from tests.five_points import ZERO, X, Y, cost_of, iterate

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def derivative(function, at):
    return (function(at + 1e-6) - function(at - 1e-6)) / 2e-6


def ridge(theta, l2):
    return cost(theta, X, Y) + l2 / 2 * jnp.sum(theta**2)


def twelve_steps(*arguments, **options):
    return descend(*arguments, **{"learning_rate": 0.05, "steps": 12} | options)


CASES = {
    "rate": (lambda a: twelve_steps(cost, ZERO, X, Y, learning_rate=a), lambda a: iterate(a, 12)),
    "start": (lambda a: twelve_steps(cost, ZERO + a, X, Y), lambda a: iterate(0.05, 12, ZERO + a)),
    "penalty": (lambda a: twelve_steps(ridge, ZERO, a), lambda a: iterate(0.05, 12, l2=a)),
    "closure": (
        lambda a: twelve_steps(lambda theta: ridge(theta, a), ZERO),
        lambda a: iterate(0.05, 12, l2=a),
    ),
    "optimizer": (
        lambda a: descend(cost, ZERO, X, Y, optimizer=optax.sgd(a), steps=12),
        lambda a: iterate(a, 12),
    ),
    "resumed": (
        lambda a: twelve_steps(ridge, ZERO, a, resume=twelve_steps(ridge, ZERO, a)),
        lambda a: iterate(0.05, 24, l2=a),
    ),
    "resumed from an eager run": (
        lambda a: twelve_steps(ridge, ZERO, a, resume=twelve_steps(ridge, ZERO, 0.1)),
        lambda a: iterate(0.05, 12, iterate(0.05, 12, l2=0.1), l2=a),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_derivative_of_theta_matches_the_closed_form(float64, name):
    descent, closed_form = CASES[name]
    found = jax.grad(lambda a: cost(descent(a).theta, X, Y))(0.1)
    assert found == pytest.approx(derivative(lambda a: cost_of(closed_form(a)), 0.1), rel=1e-6)


def test_histories_of_adam_on_batches_are_differentiable(float64):
    @jax.jit
    def summary(rate):
        options = {"optimizer": optax.adam(rate), "batch_size": 2, "record_every": 5}
        result = descend(cost, ZERO, X, Y, steps=12, **options)
        return jnp.stack([result.costs.sum(), result.path.sum(), result.path_costs.sum()])

    assert_allclose(jax.jacrev(summary)(0.1), derivative(summary, 0.1), rtol=1e-6)


def test_the_backward_pass_keeps_no_copy_of_x_for_each_step():
    def final_cost(rate, X, y):
        return descend(cost, jnp.zeros(100), X, y, learning_rate=rate, steps=100).costs[-1]

    X, y = jnp.ones((1000, 100)), jnp.ones(1000)
    compiled = jax.jit(jax.grad(final_cost)).lower(0.1, X, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * X.nbytes


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda f: jax.grad(jax.jit(f)), {"steps": 5}),
        (jax.grad, {"steps": 5, "optimizer": optax.lbfgs()}),
    ],
)
def test_a_fixed_number_of_searches_refuses_to_be_differentiated(float64, transform, options):
    with pytest.raises(DataError, match="cannot be differentiated"):
        transform(lambda a: descend(lambda t: ridge(t, a), ZERO, **options).theta[0])(0.1)


def test_the_damped_wave_example_agrees_with_scipy():
    def wave(t, cosine, sine, decay, frequency):
        return np.exp(-decay * t) * (cosine * np.cos(frequency * t) + sine * np.sin(frequency * t))

    names = runpy.run_path(str(EXAMPLES / "damped_wave.py"))
    expected = curve_fit(wave, names["t"], names["y"], [2, -1, 0.4, 3])[0]
    assert names["result"].converged
    assert_allclose(jax.tree.leaves(names["result"].theta), expected, rtol=1e-4)


def test_the_penalty_example_agrees_with_the_closed_form():
    names = runpy.run_path(str(EXAMPLES / "tune_penalty.py"))
    (X, y), (X_valid, y_valid) = names["train"], names["valid"]

    def validation_cost(log_l2):
        theta = np.linalg.solve(X.T @ X + len(y) * np.exp(log_l2) * np.eye(20), X.T @ y)
        return np.mean((X_valid @ theta - y_valid) ** 2) / 2

    assert names["slope"] == pytest.approx(derivative(validation_cost, -3.0), rel=0.01)
    assert names["outer"].theta == pytest.approx(minimize_scalar(validation_cost).x, abs=1e-3)

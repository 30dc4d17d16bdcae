"""The derivatives of `solve`, against differences and closed forms, and the examples."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import gdjax
from tests.oracles import with_ones

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
rng = np.random.default_rng(0)
X = rng.normal(size=(14, 3)) * [1, 3, 0.5] + [2, 0, -1]
y, weights = X @ [1, -0.5, 0] + rng.normal(size=14), rng.uniform(0.5, 2, 14)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def outcome(inputs, **options):
    """A number that depends on every part of a solution."""
    solution = gdjax.solve(**inputs, **options)
    theta = solution.theta
    return theta @ jnp.cos(jnp.arange(len(theta))) + solution.cost + solution.predict(X[:1])[0]


CASES = {
    "ridge": ({"y": y, "l2": 0.1}, {"degree": 2, "standardize": True}),
    "lasso": ({"y": y, "l2": 0.05, "l1": 0.3}, {}),
    "logistic": ({"y": 1 / (1 + np.exp(-y)), "l2": 0.1}, {"loss": "logistic", "intercept": False}),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives_in_both_modes(name):
    varied, options = CASES[name]
    inputs = {"X": X, "weights": weights, **varied}

    def along(moves):
        """Each input moves along a line of its own."""
        moved = {
            key: value * (1 + moves[i] * np.cos(np.arange(np.size(value))).reshape(np.shape(value)))
            for i, (key, value) in enumerate(inputs.items())
        }
        return outcome(moved, **options)

    @jax.jit
    def everything(moves):
        def first(moves):
            value, reverse = jax.value_and_grad(along)(moves)
            return (value, reverse), (value, reverse)

        (forward, hessian), (value, reverse) = jax.jacfwd(first, has_aux=True)(moves)
        return {"value": value, "reverse": reverse, "forward": forward, "hessian": hessian}

    def part(key, mix=None):
        return lambda moves: np.dot(1 if mix is None else mix, np.asarray(everything(moves)[key]))

    zero, mix = np.zeros(len(inputs)), np.linspace(1, 2, len(inputs))
    gdjax.assert_gradient(part("value"), zero, grad=part("reverse"))
    gdjax.assert_gradient(part("value"), zero, grad=part("forward"))
    gdjax.assert_gradient(part("reverse", mix), zero, grad=part("hessian", mix))


@pytest.mark.usefixtures("x64")
def test_reverse_over_reverse():
    def slope(l2):
        return gdjax.solve(X[:, 0], y, l2=l2).theta[1]

    (variance, covariance), _ = np.cov(X[:, 0], y, ddof=0)
    expected = 2 * covariance / (variance + 0.5) ** 3
    assert_allclose(jax.jit(jax.grad(jax.grad(slope)))(0.5), expected, rtol=1e-12)


@pytest.mark.usefixtures("x64")
def test_a_zero_of_the_lasso_stays_and_a_zero_weight_or_penalty_has_its_derivative():
    moves = jax.jacfwd(lambda l1: gdjax.solve(X, y, l1=l1).theta)(0.3)
    zero = np.asarray(gdjax.solve(X, y, l1=jnp.array(0.3)).theta == 0)
    assert zero.any()
    assert not moves[zero].any()
    assert moves[~zero].all()

    w, A = np.append(0, weights[1:]), with_ones(X)
    by_weight, by_l2 = jax.jacrev(lambda w, l2: gdjax.solve(X, y, weights=w, l2=l2).theta, (0, 1))(
        w, 0.0
    )
    inverse = np.linalg.inv(A.T * w @ A)
    theta = inverse @ (A.T * w @ y)
    assert_allclose(by_weight, inverse @ A.T * (y - A @ theta), rtol=1e-9)
    assert_allclose(by_l2, -w.sum() * inverse @ (theta * [0, 1, 1, 1]), rtol=1e-9)


@pytest.mark.usefixtures("x64")
def test_the_derivative_in_a_tall_x():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(70_001, 2)), rng.normal(size=70_001)
    found = jax.jit(jax.grad(lambda X: gdjax.solve(X, y).theta[1]))(X)
    A = with_ones(X)
    theta, row = np.linalg.lstsq(A, y)[0], np.linalg.inv(A.T @ A)[1]
    expected = np.outer(y - A @ theta, row) - np.outer(A @ row, theta)
    assert_allclose(found, expected[:, 1:], atol=1e-16)


def test_a_fit_that_fails_has_no_derivative_but_can_be_masked():
    labels = np.stack([np.arange(14) % 2, X[:, 0] > 2]).astype(np.float32)

    def total(scale, mask):
        found = jax.vmap(lambda y: gdjax.solve(scale * X[:, 0], y, loss="logistic"))(labels)
        return jnp.where(found.converged | ~mask, found.theta[:, 1], 0).sum()

    gradient = jax.jit(jax.value_and_grad(total))
    slope, by_scale = gradient(1.0, jnp.bool(True))
    assert float(by_scale) == pytest.approx(-float(slope), rel=1e-4)
    assert np.isnan(gradient(1.0, jnp.bool(False))[1])


@pytest.mark.usefixtures("x64")
def test_a_fixed_run_is_differentiated_through_its_steps_and_a_finished_one_at_its_end():
    def slope(y, **options):
        return gdjax.solve(X, y, learning_rate=0.05, **options).theta[1]

    A = with_ones(X)
    best, decay = np.linalg.pinv(A), np.eye(4) - 0.05 * A.T @ A / 14
    expected = (best - np.linalg.matrix_power(decay, 7) @ best)[1]
    assert_allclose(jax.jit(jax.grad(lambda y: slope(y, steps=7)))(y), expected, rtol=1e-9)
    assert_allclose(jax.jit(jax.grad(slope))(y), best[1], rtol=1e-9)


def test_memory_does_not_grow_with_the_steps():
    def temporaries(steps):
        gradient = jax.grad(lambda X: gdjax.solve(X, y > 2, loss="logistic", steps=steps).theta[1])
        return jax.jit(gradient).lower(X).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(10_000) == temporaries(10)


def test_the_bootstrap_example_agrees_with_robust_errors():
    run = runpy.run_path(str(EXAMPLES / "bootstrap.py"))
    peer = sm.OLS(np.asarray(run["y"]), with_ones(run["x"])).fit(cov_type="HC0")
    assert run["solutions"].converged.all()
    assert_allclose(run["stderr"], peer.bse, rtol=0.1)


def test_the_tuning_example_finds_the_best_penalty():
    run = runpy.run_path(str(EXAMPLES / "tune_ridge.py"))
    X, y, l2 = np.asarray(run["X"], float), np.asarray(run["y"]), float(np.exp(run["log_l2"]))

    def error(l2):
        return np.mean((Ridge(50 * l2).fit(X[:50], y[:50]).predict(X[50:]) - y[50:]) ** 2)

    assert error(l2) < min(error(l2 * 1.02), error(l2 / 1.02))


def test_the_ridge_head_example_learns_its_features():
    run = runpy.run_path(str(EXAMPLES / "ridge_head.py"))
    features, y = np.asarray(run["features"](run["trained"].theta, run["X"]), float), run["y"]
    error = np.mean((Ridge(300 * 1e-5).fit(features, y).predict(features) - np.asarray(y)) ** 2)
    assert run["trained"].costs[-1] == pytest.approx(error, rel=0.01)
    assert error < run["trained"].costs[0] / 20

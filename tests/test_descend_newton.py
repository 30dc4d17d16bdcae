"""The default step, and the derivatives of a run that stops early."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bench.curves import CURVES
from gdjax import DataError, DivergenceError, cost, descend
from gdjax.core import curvature
from tests.five_points import BEST, HESSIAN, ZERO, X, Y


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", ["thermistor", "two decays"])
def test_hard_curves_are_fitted_from_far_at_any_scale_of_the_cost(name):
    curve = CURVES[name]

    def scaled(theta, scale):
        return scale * curve.cost(theta, curve.x, curve.y)

    for start in curve.starts:
        for scale in (1e-20, 1.0, 1e20):
            result = descend(scaled, start, scale)
            assert result.converged
            assert curve.digits(result.theta) > 6


SHAPES = [
    lambda a, b, c: a**2 + (b**2 - 1) ** 2,
    lambda a, b, c: (a * b - 2) ** 2,
    lambda a, b, c: (a * b * c - 2) ** 2,
    lambda a, b, c: 1 + jnp.cos(a),
    lambda a, b, c: abs(a - 1) + abs(b + 0.3) + (c - a) ** 2,
    lambda a, b, c: -((a - 1) ** 2) - jnp.exp(b),
]


def shape(theta, which, scale):
    return scale * jax.lax.switch(which, SHAPES, *theta)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("which", range(5), ids=["saddle", "ab", "abc", "maximum", "kinks"])
def test_saddles_and_kinks_do_not_hold_it(which, scale):
    result = descend(shape, (0.0, 0.0, 0.0), which, scale)
    assert result.converged
    assert result.cost < 1e-8 * scale


def test_a_cost_that_falls_for_ever_has_diverged():
    with pytest.raises(DivergenceError, match="; check that the cost has a minimum"):
        descend(shape, (0.0, 0.0, 0.0), 5, 1.0)


def test_a_cost_with_no_second_derivative_is_minimised_but_not_differentiated():
    curve = CURVES["fast rise"]

    def on_host(theta):
        (a, k), x = np.asarray(theta), curve.x
        residuals, decay = curve.residuals((a, k), x, curve.y), np.exp(-k * x)
        return residuals @ residuals / 2, np.stack([1 - decay, a * x * decay]) @ residuals

    def forward(theta):
        return jax.pure_callback(on_host, (theta[0], theta), theta)

    opaque = jax.custom_vjp(lambda theta: forward(theta)[0])
    opaque.defvjp(forward, lambda grad, weight: (weight * grad,))
    # A callback runs on another thread, which does not see `enable_x64`.
    with jax.enable_x64(False):
        result = descend(opaque, curve.starts[0])
        assert result.converged
        assert curve.digits(result.theta) > 4

        def tilted(slope):
            return descend(lambda t, slope: opaque(t) + slope * t[0], curve.truth, slope).theta[0]

        with pytest.raises(DataError, match="second derivatives"):
            jax.make_jaxpr(jax.grad(tilted))(0.1)


def test_float32_does_not_call_converged_a_valley_that_it_cannot_follow():
    curve, rng = CURVES["two decays"], np.random.default_rng(0)
    verdicts = []
    with jax.enable_x64(False):
        for start in curve.starts.repeat(4, axis=0) * rng.uniform(0.9, 1.1, (8, 5)):
            result = descend(curve.cost, start, curve.x, curve.y, steps=2000, tol=1e-6)
            excess = result.cost / np.mean(curve.residuals(curve.best, curve.x, curve.y) ** 2) * 2
            assert excess < 1.001 or not result.converged
            verdicts.append(result.converged)
    assert any(verdicts)


def test_many_parameters_need_only_products_to_leave_a_saddle_and_be_differentiated():
    n = 5 * curvature.DENSE_LIMIT
    units, wanted = np.logspace(-4, 4, n), np.sin(np.arange(n)) + 2
    chain = np.diff(np.eye(n), axis=0)
    hessian = np.eye(n) + 30 * chain.T @ chain

    def smooth(theta, wanted):
        z = theta["z"] / units
        rough = jnp.sum((z - wanted) ** 2) + 30 * jnp.sum(jnp.diff(z) ** 2)
        return rough + (theta["well"] ** 2 - 1) ** 2

    def first(wanted):
        result = descend(smooth, {"z": np.zeros(n), "well": 0.0}, wanted, steps=100, tol=1e-10)
        return result.theta["z"][0] / units[0], result

    slopes, result = jax.jit(jax.grad(first, has_aux=True))(wanted)
    assert result.converged
    assert abs(result.theta["well"]) == pytest.approx(1, rel=1e-8)
    assert_allclose(result.theta["z"] / units, np.linalg.solve(hessian, wanted), rtol=1e-8)
    assert_allclose(slopes, np.linalg.inv(hessian)[0], atol=1e-10)


def ridge(theta, l2):
    return cost(theta, X, Y) + l2 / 2 * jnp.sum(theta**2)


def ridge_minimum(l2):
    """θ, and its first and second derivatives in l2."""
    inverse = np.linalg.inv(HESSIAN + l2 * np.eye(2))
    theta = inverse @ HESSIAN @ BEST
    return theta, -inverse @ theta, 2 * inverse @ inverse @ theta


def test_an_early_stop_has_the_derivatives_of_the_minimum_unless_it_failed():
    def outputs(l2, rate):
        result = descend(lambda t: ridge(t, l2), ZERO, learning_rate=rate, steps=3000, tol=1e-10)
        return result.theta, result.cost, result.costs[result.steps], result.costs[1]

    rates = np.array([0.1, 1e-5, 1e200])
    mapped = jax.jit(jax.vmap(jax.jacrev(outputs), (None, 0)))
    of_theta, of_cost, of_last, of_early = mapped(0.3, rates)
    theta, slope, _ = ridge_minimum(0.3)
    assert_allclose(of_theta[0], slope, rtol=1e-8)
    assert_allclose([of_cost[0], of_last[0]], theta @ theta / 2, rtol=1e-8)
    assert np.isnan(of_theta[1:]).all()
    assert np.isnan(of_early).all()


def test_the_default_descent_has_second_derivatives():
    found = jax.jit(jax.jacfwd(jax.jacrev(lambda l2: descend(ridge, ZERO, l2).theta)))(0.3)
    assert_allclose(found, ridge_minimum(0.3)[2], rtol=1e-8)


def test_a_converged_run_goes_on_only_for_a_finer_tol_or_new_data():
    first = descend(cost, ZERO + 50, X, Y, tol=1e-2)
    assert descend(cost, ZERO, X, Y, tol=1e-2, resume=first).steps == first.steps
    assert descend(cost, ZERO, X, Y, tol=1e-12, resume=first).steps > first.steps
    assert_allclose(descend(cost, ZERO, X, -Y, tol=1e-2, resume=first).theta, -BEST, rtol=1e-2)

"""Descent under jit and vmap."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gdjax import DataError, Descent, cost, descend
from tests.five_points import BEST, ZERO, X, Y, cost_of, iterate


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_fixed_steps_are_one_scan_that_holds_no_data():
    def theta(X, y):
        return descend(cost, ZERO, X, y, learning_rate=0.05, steps=30).theta

    assert_allclose(jax.jit(theta)(X, Y), iterate(0.05, 30), rtol=1e-12)
    assert "length=30" in str(jax.make_jaxpr(theta)(X, Y))
    assert jax.jit(theta).lower(X, Y).compile().as_text().count(" while(") == 1


def test_a_jitted_early_stop_equals_the_eager_one_padded_with_nan():
    def go(y):
        return descend(cost, ZERO, X, y, learning_rate=0.1, record_every=10)

    eager, traced = go(Y), jax.jit(go)(Y)
    assert (traced.status, traced.steps) == ("converged", eager.steps)
    for name, rows in [("costs", 100_001), ("path", 10_001), ("path_costs", 10_001)]:
        short, padded = getattr(eager, name), np.asarray(getattr(traced, name))
        assert len(padded) == rows
        assert_allclose(padded[: len(short)], short, rtol=1e-12)
        assert np.isnan(padded[len(short) :]).all()


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_each_rate_of_a_batch_ends_in_its_own_way(tol):
    rates = np.array([0.001, 0.1, 5.0, 0.15])

    def go(rate):
        result = descend(cost, ZERO, X, Y, learning_rate=rate, steps=2000, tol=tol)
        return result, jnp.where(result.status == Descent.DIVERGED, -1, 1)

    result, flags = jax.jit(jax.vmap(go))(rates)
    assert list(result.status) == ["step limit", "converged", "diverged", "converged"]
    assert_array_equal(result.status != "converged", ~result.converged)
    assert_array_equal(flags, [1, 1, -1, 1])
    assert "'step limit', 'converged', 'diverged'" in repr(result)
    assert result.steps[2] < 5
    assert (result.steps[3] < result.steps[1] < 2000) == (tol is not None)
    for member in (0, 1, 3):
        steps = int(result.steps[member])
        assert_allclose(result.theta[member], iterate(rates[member], steps), rtol=1e-11)
        assert_allclose(result.costs[member, 7], cost_of(iterate(rates[member], 7)), rtol=1e-11)
        assert np.isfinite(result.costs[member]).sum() == steps + 1
    with pytest.raises(DataError, match="a status is one of"):
        _ = result.status == "done"


def test_a_line_search_maps_over_starts_and_data_sets():
    rng = np.random.default_rng(0)
    starts, ys = rng.normal(size=(3, 2)), rng.normal(size=(3, 5))
    result = jax.vmap(lambda theta0, y: descend(cost, theta0, X, y))(starts, ys)
    assert result.converged.all()
    assert_allclose(result.theta, np.linalg.lstsq(X, ys.T)[0].T, rtol=1e-7)


def test_a_value_that_only_the_cost_or_optimizer_closes_over_is_mapped():
    def by_optimizer(rate):
        return descend(cost, ZERO, X, Y, optimizer=optax.sgd(rate), steps=9).theta

    def by_cost(scale):
        return descend(lambda t: scale * cost(t, X, Y), ZERO, learning_rate=1, steps=9).theta

    for go in (by_optimizer, by_cost):
        thetas = jax.vmap(go)(np.array([0.01, 0.1]))
        assert_allclose(thetas, [iterate(0.01, 9), iterate(0.1, 9)], rtol=1e-12)


def test_seeds_are_mapped_and_a_traced_run_is_resumed():
    def go(seed, steps, resume=None):
        options = {"learning_rate": 0.02, "batch_size": 2, "record_every": 3, "resume": resume}
        return descend(cost, BEST, X, Y, key=seed, steps=steps, **options)

    result = jax.vmap(lambda seed: go(seed, 6, go(seed, 7)))(np.arange(2))
    for seed in range(2):
        unbroken = go(seed, 13)
        for name in ("theta", "steps", "costs", "path", "path_costs"):
            assert_allclose(getattr(result, name)[seed], getattr(unbroken, name), rtol=1e-12)


def test_steps_cannot_be_traced():
    with pytest.raises(DataError, match="static"):
        jax.jit(lambda steps: descend(cost, ZERO, X, Y, learning_rate=0.1, steps=steps))(3)

"""The steps, the result and the arguments of a plain descent."""

import gc
import pickle
import re
import subprocess
import sys
import weakref
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gdjax import DataError, DivergenceError, cost, descend, gradient
from gdjax.core import drivers, solver
from gdjax.core.descent import run
from gdjax.core.gradient_descent import GradientDescent
from tests.five_points import BEST, HESSIAN, ZERO, X, Y, cost_of, iterate


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("steps", [0, 1, 2, 30, 2049])
def test_iterates_and_costs_match_the_closed_form(steps):
    result = descend(cost, ZERO, X, Y, learning_rate=0.002, steps=steps)
    assert (result.steps, result.status, result.converged) == (steps, "step limit", False)
    assert result.path is None
    assert_allclose(result.theta, iterate(0.002, steps), rtol=1e-11, atol=1e-15)
    assert_allclose(result.costs, [cost_of(iterate(0.002, k)) for k in range(steps + 1)], 1e-11)


def test_fixed_steps_go_on_past_the_minimum_and_report_it():
    result = descend(cost, ZERO, X, Y, learning_rate=0.1, steps=200_000)
    assert (result.steps, len(result.costs), result.status) == (200_000, 200_001, "converged")
    assert_allclose(result.theta, BEST, rtol=1e-13)


def test_the_accelerator_form_of_the_loop_takes_the_same_steps(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    result = descend(lambda *a: cost(*a), ZERO, X, Y, learning_rate=0.05, steps=100)
    assert_allclose(result.costs, [cost_of(iterate(0.05, k)) for k in range(101)], rtol=1e-12)


def test_a_pytree_of_integers_is_updated_all_at_once():
    def line_cost(theta, table):
        return jnp.mean((theta["a"] + theta["b"][0] * table["x"] - table["y"]) ** 2) / 2

    theta0 = {"a": 1, "b": [np.array(2)]}
    result = descend(line_cost, theta0, {"x": X[:, 1], "y": Y}, learning_rate=0.05, steps=3)
    assert_allclose([result.theta["a"], *result.theta["b"]], iterate(0.05, 3, np.array([1, 2])))


@pytest.mark.parametrize("options", [{"learning_rate": np.float64(0.1)}, {}])
def test_dtype_and_device_are_kept(options):
    device = jax.devices()[2]
    result = descend(cost, np.float32(ZERO), *jax.device_put((X, Y), device), **options)
    assert result.converged
    assert (result.theta.dtype, result.theta.devices()) == (np.float32, {device})
    assert_allclose(result.theta, BEST, rtol=1e-5)


def test_numpy_inputs_pass_the_transfer_guard():
    with jax.transfer_guard("disallow"):
        theta = descend(cost, ZERO, X, Y, learning_rate=0.05, steps=3).theta
        slope = gradient(ZERO, X, Y)
    assert_allclose(theta, iterate(0.05, 3))
    assert_allclose(slope, -HESSIAN @ BEST)


def test_one_array_serves_both_precisions():
    theta0 = np.zeros(2)

    def theta(rate):
        return descend(cost, theta0, X, Y, learning_rate=rate, steps=1).theta

    with jax.enable_x64(False):
        compiled = jax.jit(theta)
        assert compiled(0.1).dtype == np.float32
    assert_allclose(theta(0.1), iterate(0.1, 1), rtol=1e-14)


def test_rows_may_be_spread_over_devices():
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    data = jax.device_put(
        (np.tile(X, (4, 1)), np.tile(Y, 4)), jax.NamedSharding(mesh, jax.P("rows"))
    )
    result = descend(cost, ZERO, *data, learning_rate=0.05, steps=20)
    assert_allclose(result.theta, iterate(0.05, 20), rtol=1e-12)


@pytest.mark.parametrize(("every", "steps"), [(1, 5), (7, 2100), (7, 2104), (7, 3)])
def test_the_path_holds_every_kth_iterate(every, steps):
    result = descend(cost, ZERO, X, Y, learning_rate=0.002, steps=steps, record_every=every)
    expected = [iterate(0.002, k) for k in range(0, steps + 1, every)]
    assert_allclose(result.path, expected, rtol=1e-11, atol=1e-15)
    assert_allclose(result.path_costs, [cost_of(theta) for theta in expected], rtol=1e-11)


def test_the_result_prints_pickles_and_passes_through_jit():
    result = descend(cost, ZERO, X, Y, learning_rate=0.05, steps=1)
    text = r"Descent\(status='step limit', steps=1, cost=(.+), theta=\[(\S+) +(\S+) *\]\)"
    for copy in (result, pickle.loads(pickle.dumps(result)), jax.jit(lambda r: r)(result)):
        shown = np.array(re.fullmatch(text, repr(copy)).groups(), float)
        assert_allclose(shown, [cost_of(iterate(0.05, 1)), *iterate(0.05, 1)], rtol=1e-6)
        later = descend(cost, ZERO, X, Y, learning_rate=0.05, steps=2, resume=copy)
        assert_allclose(later.theta, iterate(0.05, 3), rtol=1e-13)


@pytest.mark.parametrize("stops_early", [False, True])
def test_new_values_compile_nothing(stops_early):
    traces = []

    def counted(*arguments):
        traces.append(None)
        return cost(*arguments)

    counts = []
    for k in range(1, 6):
        tol = 10.0**-k if stops_early else None
        descend(counted, ZERO + k, X, Y * k, learning_rate=0.01 * k, steps=7 * k, tol=tol)
        counts.append(len(traces))
    assert counts == counts[:1] * 5


def test_fresh_closures_are_not_confused_and_not_kept_for_ever():
    def towards(target):
        return lambda theta: (theta - target) ** 2 / 2

    first = towards(-1.0)
    assert descend(first, 0.0, learning_rate=1.0, steps=1).theta == -1
    first = weakref.ref(first)
    for target in range(drivers.program_for.cache_info().maxsize):
        assert run(towards(target), 0.0, (), learning_rate=1.0, steps=1).theta == target
    gc.collect()
    assert first() is None


def test_an_unhashable_cost_may_change_between_calls():
    @dataclass
    class Parabola:
        centre: float

        def __call__(self, theta):
            return (theta - self.centre) ** 2 / 2

    parabola = Parabola(1.0)
    for parabola.centre in (1.0, 2.0):
        assert descend(parabola, 0.0, learning_rate=1.0, steps=1).theta == parabola.centre


def barely_changes(theta, grad, before, after, tol):
    return before - after < tol * before


def test_until_stops_at_the_first_step_where_it_holds():
    costs = np.array([cost_of(iterate(0.05, k)) for k in range(1000)])
    first = 1 + np.argmax(costs[:-1] - costs[1:] < 1e-7 * costs[:-1])
    options = {"learning_rate": 0.05, "shared": (1e-7,), "until": barely_changes}

    def plain(theta, X, y, weights, tol):
        return cost(theta, X, y, weights)

    result = run(plain, ZERO, (X, Y, None), **options)
    assert (result.steps, result.status) == (first, "converged")
    assert_allclose(result.theta, iterate(0.05, first), rtol=1e-12)
    assert run(plain, ZERO, (X, Y, None), steps=first - 1, **options).status == "step limit"


def test_the_solver_takes_the_same_steps_under_every_driver():
    method = GradientDescent(cost, (X, Y), learning_rate=0.1, tol=1e-6)
    start = method.init(ZERO)
    assert_allclose(solver.scan(method, start, 3).theta, [iterate(0.1, k) for k in (1, 2, 3)])
    end, expected = (
        solver.run(method, start, 5000),
        run(cost, ZERO, (X, Y), learning_rate=0.1, tol=1e-6),
    )
    assert (end.status, end.steps) == (solver.CONVERGED, expected.steps)


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_a_run_without_history_needs_no_memory_for_its_steps(tol):
    def go(y, steps):
        options = {"learning_rate": 0.1, "steps": steps, "tol": tol, "history": False}
        return run(cost, ZERO, (X, jax.lax.stop_gradient(y)), **options)

    result = jax.jit(go, static_argnums=1)(Y, 70)
    assert (result.costs, result.path, result.steps) == (None, None, 70)
    assert_allclose([result.cost, *result.theta], [cost_of(iterate(0.1, 70)), *iterate(0.1, 70)])
    memory = jax.jit(go, static_argnums=1).lower(Y, 10**8).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2**16
    assert not jax.grad(lambda y: go(y, 70).cost)(Y).any()


def test_prox_follows_each_update():
    def shrink(theta, rate, l1):
        return jnp.sign(theta) * jnp.maximum(abs(theta) - rate * l1, 0)

    expected = ZERO
    for _ in range(40):
        moved = expected - 0.05 * HESSIAN @ (expected - BEST)
        expected = moved - moved.clip(-0.05 * 0.5, 0.05 * 0.5)
    options = {"learning_rate": 0.05, "steps": 40, "shared": (0.5,), "prox": shrink}
    result = run(lambda theta, X, y, l1: cost(theta, X, y), ZERO, (X, Y), **options)
    assert_allclose(result.theta, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -0.1}, "learning_rate must be finite and > 0"),
        ({"learning_rate": 0}, "learning_rate"),
        ({"learning_rate": np.nan}, "learning_rate"),
        ({"learning_rate": np.ones(2)}, "learning_rate must be one number"),
        ({"steps": -1}, "steps must be from 0"),
        ({"steps": 2**31}, "steps must be from 0"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"tol": -1e-3}, "tol"),
        ({"record_every": 0}, "record_every"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2, "key": "seed"}, "key"),
        ({"batch_size": 2, "key": 0.5}, "key"),
        ({"optimizer": "adam"}, "not both"),
        ({"optimizer": "adam", "learning_rate": None}, "optax.adam"),
        ({"optimizer": abs}, "optax.adam with a learning_rate"),
        ({"learning_rate": lambda step: jnp.ones(2)}, "schedule must return one real number"),
        ({"resume": ZERO}, "resume"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(DataError, match=message):
        descend(cost, ZERO, X, Y, **{"learning_rate": 0.1} | options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, ZERO), "cost must be a function"),
        ((jnp.square, ZERO), r"one real floating-point number, not f\w+\[2\]"),
        ((lambda theta: (theta, theta), 0.0), "not tuple"),
        ((jnp.sum, {}), "theta0"),
        ((jnp.abs, 1j), "theta0"),
        ((cost, ZERO, X, "y"), "data must hold only numbers"),
        ((cost, ZERO, np.where(X == 4, np.nan, X), Y), r"data\[0\]\[3, 1\] is nan"),
        ((cost, np.array([0, np.inf]), X, Y), r"theta0\[1\] is inf"),
        ((jnp.log, -1.0), "nan at theta0"),
    ],
)
def test_bad_costs_and_data_are_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        descend(*arguments, learning_rate=0.1, steps=3)


@pytest.mark.parametrize("options", [{}, {"steps": 50}])
def test_divergence_is_raised_long_before_overflow(options):
    with pytest.raises(DivergenceError, match=r"rate below 0\.2"):
        descend(cost, ZERO, X, Y, learning_rate=0.2, **options)
    result = run(cost, ZERO, (X, Y), learning_rate=0.2, **options)
    assert result.status == "diverged"
    assert_allclose(result.costs[-1], cost_of(iterate(0.2, result.steps)), rtol=1e-10)
    assert 1e4 < result.costs[-1] < 1e6


def test_a_cost_that_is_not_finite_on_the_way_has_diverged():
    # The first step leaves the domain. The gradient stays finite, and the second comes back.
    result = run(lambda t: t**2 - jnp.log(t), 3.0, (), learning_rate=0.7, steps=2)
    assert (result.status, result.steps) == ("diverged", 1)
    assert_array_equal(np.isnan(result.costs), [False, True])


def test_progress_goes_to_standard_error(capsys):
    descend(cost, ZERO, X, Y, learning_rate=0.1, steps=3000, progress=True)
    out, err = capsys.readouterr()
    assert not out
    shown = re.search(r"step 3,000, J = ([\d.]+)", err)
    assert float(shown[1]) == pytest.approx(cost_of(BEST), rel=1e-5)


def test_ctrl_c_ends_a_long_run_and_optax_is_not_imported():
    # Uninterrupted, these steps would take hours.
    script = """
import os, signal, sys, threading, gdjax, jax.numpy as jnp
cost, theta0 = lambda theta: jnp.sum(jnp.sin(theta)), jnp.ones(100_000)
gdjax.descend(cost, theta0, learning_rate=1e-6, steps=2)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    gdjax.descend(cost, theta0, learning_rate=1e-6, steps=10**8)
except KeyboardInterrupt:
    print("interrupted", "optax" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"interrupted", b"False"]

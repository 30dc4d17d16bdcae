"""Optimisers, batches and resuming."""

from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare, kstest

from gdjax import DataError, DivergenceError, cost, descend, fit, solve
from tests.five_points import BEST, HESSIAN, ZERO, X, Y, cost_of, iterate

ADAM, MOMENTUM, LBFGS = optax.adam(0.3), optax.sgd(0.1, momentum=0.95), optax.lbfgs()


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_momentum_matches_its_recurrence():
    theta, velocity = ZERO, ZERO
    for _ in range(25):
        velocity = 0.95 * velocity + HESSIAN @ (theta - BEST)
        theta = theta - 0.1 * velocity
    assert_allclose(descend(cost, ZERO, X, Y, optimizer=MOMENTUM, steps=25).theta, theta, 1e-12)


@pytest.mark.parametrize("optimizer", [ADAM, MOMENTUM], ids=["adam", "momentum"])
@pytest.mark.parametrize(("theta0", "y"), [(ZERO, Y), (BEST + 1e-7, X @ BEST)], ids=["far", "near"])
def test_rising_costs_on_the_way_are_not_divergence(optimizer, theta0, y):
    result = descend(cost, theta0, X, y, optimizer=optimizer)
    assert np.sum(np.diff(result.costs) > 0) > 10
    assert result.converged
    assert_allclose(result.theta, BEST, rtol=0, atol=np.finfo(float).eps ** 0.5 * BEST.max())


@pytest.mark.parametrize("optimizer", [None, optax.sgd])
def test_a_schedule_sets_the_rate_of_each_step(optimizer):
    options = {"learning_rate": optax.exponential_decay(0.125, 1, 0.5), "optimizer": optimizer}
    expected = ZERO
    for k in range(6):
        expected = iterate(0.125 * 0.5**k, 1, expected)
    first = descend(cost, ZERO, X, Y, steps=2, **options)
    assert_allclose(descend(cost, ZERO, X, Y, steps=4, resume=first, **options).theta, expected)
    assert_allclose(fit(X[:, 1], Y, steps=6, **options).theta, expected)
    if optimizer is None:
        assert_allclose(solve(X[:, 1], Y, steps=6, **options).theta, expected)


def test_an_optimizer_made_from_the_rate_compiles_once_for_all_rates():
    traces = []

    def counted(*arguments):
        traces.append(None)
        return cost(*arguments)

    descend(counted, ZERO, X, Y, optimizer=optax.adam, learning_rate=0.1, steps=9)
    traces.clear()
    result = descend(counted, ZERO, X, Y, optimizer=optax.adam, learning_rate=0.3, steps=9)
    assert not traces
    assert_allclose(result.theta, descend(cost, ZERO, X, Y, optimizer=ADAM, steps=9).theta)


def test_an_optimizer_can_diverge():
    with pytest.raises(DivergenceError, match="smaller learning rate"):
        descend(cost, ZERO, 3 * X, Y, optimizer=MOMENTUM, steps=25)


@pytest.mark.parametrize(("optimizer", "most"), [(LBFGS, 60), (None, 5000)], ids=["lbfgs", "none"])
def test_line_searches_go_down_a_curved_valley(optimizer, most):
    def rosenbrock(theta):
        return 100 * (theta[1] - theta[0] ** 2) ** 2 + (1 - theta[0]) ** 2

    result = descend(rosenbrock, (-1.2, 1.0), optimizer=optimizer, record_every=1)
    assert result.converged
    assert result.steps < most
    assert_allclose(result.theta, 1, rtol=1e-8)
    assert_allclose(result.costs, rosenbrock(result.path), rtol=1e-9, atol=1e-20)
    assert np.all(np.diff(result.costs) <= 1e-6 * result.costs[:-1])


def sum_of_rows(theta, rows):
    return 0 * theta + jnp.sum(rows)


def batches(key, rows=12):
    """The rows of each of the first 12 batches. Row i is 2ⁱ, so a cost spells out its batch."""
    options = {"learning_rate": 0.1, "steps": 11, "batch_size": 4, "key": key}
    costs = descend(sum_of_rows, 0.0, 2.0 ** np.arange(rows), **options).costs
    return [tuple(i for i in range(rows) if int(value) >> i & 1) for value in costs]


@pytest.mark.parametrize("rows", [12, 14])
def test_each_epoch_is_a_fresh_shuffle(rows):
    epochs = np.reshape(batches(jax.random.key(1), rows), (4, 12))
    assert all(len(set(epoch)) == 12 for epoch in epochs)
    assert len(np.unique(epochs, axis=0)) == 4
    assert len(np.unique(epochs)) == rows


@pytest.mark.parametrize("rows", [2, 4, 5])
def test_every_order_is_equally_likely(rows):
    options = {"learning_rate": 0.1, "steps": 6000 * rows - 1, "batch_size": 1}
    epochs = descend(sum_of_rows, 0.0, np.arange(rows * 1.0), **options).costs.reshape(-1, rows)
    orders, counts = np.unique(epochs, axis=0, return_counts=True)
    assert_array_equal(orders, list(permutations(range(rows))))
    assert chisquare(counts).pvalue > 1e-3


def test_batches_of_sorted_rows_vary_as_random_samples_do():
    rows, size = 100_003, 50
    options = {"learning_rate": 0.1, "steps": rows // size - 1, "batch_size": size}
    sums = descend(sum_of_rows, 0.0, np.linspace(-1, 1, rows), **options).costs
    assert kstest(sums / np.sqrt(size / 3), "norm").pvalue > 1e-3


def test_batches_need_no_work_space_for_all_the_rows():
    def go(rows):
        return descend(sum_of_rows, 0.0, rows, learning_rate=0.1, steps=10, batch_size=4)

    memory = jax.jit(go).lower(jax.ShapeDtypeStruct((2**24,), float)).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2**14


def test_batches_depend_only_on_the_key():
    assert batches(jax.random.key(1)) == batches(jax.random.PRNGKey(1)) == batches(1)
    assert batches(None) == batches(0) != batches(1)


def test_a_batch_of_every_row_is_plain_descent():
    result = descend(cost, ZERO, X, Y, learning_rate=0.05, steps=9, batch_size=8)
    assert_allclose(result.theta, iterate(0.05, 9), rtol=1e-12)


def test_scalars_are_not_sliced():
    def ridge(theta, l2, X, y, more):
        return cost(theta, X, y) + (l2 + more["l2"]) / 2 * jnp.sum(theta**2)

    options = {"learning_rate": 0.05, "steps": 9, "batch_size": 5}
    result = descend(ridge, ZERO, 0.25, X, Y, {"l2": np.array(0.5)}, **options)
    assert_allclose(result.theta, iterate(0.05, 9, l2=0.75), rtol=1e-12)
    with pytest.raises(DataError, match="batch_size needs data arrays"):
        descend(ridge, ZERO, 0.25, **options)


def test_batches_need_equal_rows():
    with pytest.raises(DataError, match=r"\(5, 2\), \(4,\)"):
        descend(cost, ZERO, X, Y[:4], learning_rate=0.05, batch_size=2)


def test_batch_noise_neither_stops_nor_diverges():
    options = {"learning_rate": 0.02, "batch_size": 1, "record_every": 1000}
    # One of these starts fits the first batch exactly, so that J and J′ begin at 0.
    for row in range(5):
        theta0 = np.array([Y[row], 0])
        result = descend(cost, theta0, X, Y, **options)
        assert (result.status, result.steps) == ("step limit", 100_000)
    assert_allclose(result.path_costs, [cost_of(theta) for theta in result.path], rtol=1e-12)

    exact = descend(cost, ZERO, X, X @ BEST, **options)
    assert exact.converged
    assert_allclose(exact.theta, BEST, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"learning_rate": 0.05, "tol": 1e-6}, 5000),
        ({"optimizer": ADAM, "batch_size": 2, "key": 3}, 60),
        ({"optimizer": None, "tol": 1e-12}, 500),
    ],
    ids=["early stop", "adam on batches", "newton"],
)
def test_a_resumed_run_equals_an_unbroken_one(options, total):
    def go(steps, resume=None):
        return descend(cost, ZERO, X, Y, steps=steps, resume=resume, record_every=4, **options)

    unbroken, resumed = go(total), go(total - 19, go(14, go(5)))
    assert (resumed.steps, resumed.status) == (unbroken.steps, unbroken.status)
    for name in ("theta", "costs", "path", "path_costs"):
        assert_array_equal(getattr(resumed, name), getattr(unbroken, name))


def test_a_resumed_run_may_change_its_data_and_rate():
    first = descend(cost, ZERO, X, Y, learning_rate=0.05, steps=4)
    second = descend(cost, ZERO, X, -Y, learning_rate=0.1, steps=3, resume=first)
    assert_allclose(second.theta, iterate(0.1, 3, iterate(0.05, 4), -Y), rtol=1e-12)


@pytest.mark.parametrize(
    "options", [{"optimizer": ADAM, "learning_rate": None}, {"batch_size": 2}, {"record_every": 2}]
)
def test_a_resumed_run_cannot_change_its_kind(options):
    first = descend(cost, ZERO, X, Y, learning_rate=0.05, steps=4)
    with pytest.raises(DataError, match="resume needs"):
        descend(cost, ZERO, X, Y, steps=3, resume=first, **{"learning_rate": 0.05} | options)


@pytest.mark.parametrize("estimate", [fit, solve])
def test_a_maker_that_branches_on_its_rate_is_given_the_number(estimate):
    def make(rate):
        return optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 2, 9))

    found = estimate(X[:, 1], Y, optimizer=make, learning_rate=0.1, steps=5)
    assert_allclose(
        found.theta, descend(cost, ZERO, X, Y, optimizer=make(0.1), steps=5).theta, 1e-5
    )

import pickle
import subprocess
import sys
from fractions import Fraction
from functools import partial

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import with_ones

import gdjax
from gdjax.selection import runs
from gdjax.selection.excess import Rounding

RATES = [0.01, 0.1, 0.3]


def problem(seed=0, rows=60):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3)) + 0.3
    return X, 1 + X @ [2, 0, -1] + rng.normal(size=rows)


def plain_path(X, y, rate, steps):
    path = [np.zeros(X.shape[1])]
    for _ in range(steps):
        path.append(path[-1] - rate * X.T @ (X @ path[-1] - y) / len(y))
    return np.array(path)


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(runs, "STRETCH_CELLS", 7 * 4 * len(RATES))


def test_runs_equal_a_plain_loop_beside_diverging_ones():
    X, y = problem()
    A = with_ones(X)
    limit = 2 / np.linalg.eigvalsh(A.T @ A / len(y)).max()
    rates = [0.01, 1e30, 0.5 * limit, 1.001 * limit]
    result = gdjax.sweep(X, y, rates, 20)
    assert result.diverged.tolist() == [False, True, False, True]
    assert result.stable_rate == pytest.approx(limit, rel=1e-12)
    assert result.best == rates[2]
    assert result.costs[1, -1] == result.excess[1, -1] == np.inf
    least = np.linalg.lstsq(A, y)[1][0] / (2 * len(y))
    for i in (0, 2, 3):
        path = plain_path(A, y, rates[i], 20)
        costs = np.square(path @ A.T - y).mean(axis=1) / 2
        assert_allclose(result.thetas[i], path[-1], rtol=1e-11)
        assert_allclose(result.costs[i], costs, rtol=1e-12)
        assert_allclose(result.excess[i], costs - least, rtol=1e-9, atol=1e-14)


def test_excess_follows_exact_arithmetic_far_below_the_rounding_of_the_cost():
    x, y = [1, 2, 3, 4, 5], [1, 2, 1.3, 3.75, 2.25]
    result = gdjax.sweep(x, y, [1 / 16], 40, intercept=False)
    best = sum(a * Fraction(b) for a, b in zip(x, y, strict=True)) / 55
    exact = [float(11 * (best * Fraction(5, 16) ** k) ** 2 / 2) for k in range(41)]
    assert exact[24] < 1e-23
    assert_allclose(result.excess[0, :25], exact[:25], rtol=1e-3)
    assert result.excess[0, -1] < 1e-30


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize(
    "options",
    [
        {"l2": 0.3, "l1": 0.2, "standardize": True, "theta0": [1, 2, 3, 4], "record_every": 4},
        {"batch_size": 16, "seed": 3, "weights": np.arange(60.0)},
        {"loss": "huber", "l2": 0.1},
        {"loss": "huber", "batch_size": 16, "record_every": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_run_equals_the_single_fit(options):
    X, y = problem()
    result = gdjax.sweep(X, y, RATES, 25, **options)
    for i, rate in enumerate(RATES):
        single = gdjax.fit(X, y, learning_rate=rate, steps=25, **options)
        assert_allclose(result.thetas[i], single.theta, rtol=1e-11)
        assert_allclose(result.costs[i], single.costs, rtol=1e-11)
        assert result.least_cost + result.excess[i, -1] == pytest.approx(single.cost, rel=1e-11)
        if "record_every" in options:
            assert_allclose(result.paths[i], single.path, rtol=1e-11)
    assert result.names == single.names


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
def test_tol_stops_each_run_where_the_single_fit_stops():
    X, y = problem()
    result = gdjax.sweep(X, y, RATES, 200, tol=1e-6)
    assert len(set(result.steps)) == 3
    for i, rate in enumerate(RATES):
        single = gdjax.fit(X, y, learning_rate=rate, steps=200, tol=1e-6)
        assert result.steps[i] == single.steps
        assert_allclose(result.thetas[i], single.theta, rtol=1e-11)
        assert_allclose(result.costs[i], np.pad(single.costs, (0, 200 - single.steps), "edge"))


def test_an_optimizer_is_made_for_each_rate():
    X, y = problem()
    result = gdjax.sweep(X, y, [0.1, 3.0], 30, optimizer=optax.adam)
    single = gdjax.fit(X, y, optimizer=optax.adam(3.0), steps=30)
    assert_allclose(result.thetas[1], single.theta, rtol=1e-10)
    assert not result.diverged.any()


def warmed_up(rate):
    """This schedule branches on its rate, which therefore cannot be traced."""
    return optax.sgd(optax.warmup_cosine_decay_schedule(0.0, rate, 3, 20))


@pytest.mark.usefixtures("short_stretches")
def test_every_combination_equals_its_fit():
    (X, y), held_out = problem(), problem(1)
    optimizers = {"adam": optax.adam, "plain": None, "ball": partial(optax.sgd, momentum=0.5)}
    options = {"steps": 12, "l1": 0.05, "record_every": 4}
    axes = {"optimizers": optimizers, "batch_sizes": [16, None], "seeds": [7, 3]}
    result = gdjax.sweep(X, y, RATES, validation=held_out, **axes, **options)
    assert list(result.axes) == ["optimizer", "batch_size", "learning_rate", "seed"]
    assert result.costs.shape == result.validation.shape == (3, 2, 3, 2, 13)
    assert result.steps_per_epoch.tolist() == [3, 1]
    table = pd.DataFrame(result.table())
    for row, at in enumerate(np.ndindex(result.diverged.shape)):
        name, size, rate, seed = (each[i] for each, i in zip(result.axes.values(), at, strict=True))
        update = {"learning_rate": rate, "optimizer": optimizers[name]}
        single = gdjax.fit(X, y, batch_size=size, seed=seed, **update, **options)
        assert_allclose(result.thetas[at], single.theta, rtol=1e-10)
        assert_allclose(result.costs[at], single.costs, rtol=1e-10)
        assert_allclose(result.paths[at], single.path, rtol=1e-10)
        losses = np.square(single.path @ with_ones(held_out[0]).T - held_out[1]).mean(axis=1) / 2
        assert_allclose(result.validation[at][::4], losses, rtol=1e-10)
        assert tuple(table.loc[row, ["optimizer", "seed"]]) == (name, seed)
        assert table.cost[row] == pytest.approx(single.cost, rel=1e-10)
    ends = np.median(result.excess[..., -1], axis=-1)
    assert_array_equal(result.best, np.take(RATES, ends.argmin(axis=-1)))
    assert repr(result).count("best") == 6


def test_an_optimizer_that_needs_its_rate_as_a_number():
    X, y = problem()
    result = gdjax.sweep(X, y, [0.1, 0.3], 8, optimizers={"warm": warmed_up})
    for theta, rate in zip(result.thetas[0], [0.1, 0.3], strict=True):
        expected, A = np.zeros(4), with_ones(X)
        for step in range(8):
            share = step / 3 if step < 3 else (1 + np.cos(np.pi * (step - 3) / 17)) / 2
            expected -= rate * share * A.T @ (A @ expected - y) / len(y)
        assert_allclose(theta, expected, rtol=1e-6)  # Optax computes schedules in float32


def test_only_the_axes_that_were_asked_for_appear():
    X, y = problem()
    plain = gdjax.sweep(X, y, RATES, 20)
    assert (plain.axes, plain.validation) == ({"learning_rate": tuple(RATES)}, None)
    assert list(plain.table()) == ["learning_rate", "steps", "cost", "excess", "diverged"]
    seeded = gdjax.sweep(X, y, RATES, 20, seeds=2, seed=5)
    assert (seeded.axes["seed"], seeded.best) == ((5, 6), plain.best)
    assert_array_equal(seeded.costs, np.stack([plain.costs] * 2, axis=1))


def test_the_contraction_of_plain_descent_and_of_the_heavy_ball():
    # The Hessian is diag(1, 0.3, 1/κ), and y = 0, so θ is its own error.
    kappa, steps = 100, 200
    X = np.diag(np.sqrt(3 * np.array([1, 0.3, 1 / kappa])))
    plain, ball = (kappa - 1) / (kappa + 1), (kappa**0.5 - 1) / (kappa**0.5 + 1)
    plain_rate, ball_rate = 2 / (1 + 1 / kappa), 4 / (1 + kappa**-0.5) ** 2
    rates = [0.9 * plain_rate, plain_rate, 1.005 * plain_rate, ball_rate]
    optimizers = {"plain": None, "ball": partial(optax.sgd, momentum=ball**2)}
    options = {"intercept": False, "theta0": [1, 1, 10], "record_every": 1}
    result = gdjax.sweep(X, np.zeros(3), rates, steps, optimizers=optimizers, **options)
    assert result.diverged.tolist() == [[False, False, False, True], [False] * 4]
    assert result.best[0] == plain_rate
    roots = np.sqrt(result.excess)
    assert_allclose(roots[0, 1, 51:] / roots[0, 1, 50:-1], plain, rtol=1e-10)
    # At both ends of the spectrum the heavy ball has a double root, so θₖ = ±(1 + ck)ρᵏθ₀.
    k = np.arange(steps + 1)
    assert_allclose(result.paths[1, 3, :, 0], (1 + (1 + ball) * k) * (-ball) ** k, rtol=1e-6)
    assert_allclose(result.paths[1, 3, :, 2], 10 * (1 + (1 - ball) * k) * ball**k, rtol=1e-6)
    assert (roots[1, 3, -1] / roots[1, 3, -2]) == pytest.approx(ball, rel=2 / steps)


@pytest.mark.parametrize(("loss", "offset"), [("squared", 0), ("squared", 1e6), ("huber", 0)])
def test_of_rates_that_all_reach_the_minimum_the_fastest_is_best(loss, offset):
    for seed in range(6):
        X, y = problem(seed)
        start = [offset, 0, 0, 0]
        result = gdjax.sweep(X, y + offset, [0.3, 0.5, 0.4], 1000, loss=loss, theta0=start)
        assert result.excess[:, -1].max() < 1e-14
        assert result.best == 0.5


def test_a_tie_goes_to_the_smallest_rate():
    excess = np.array([[1, 0.5, 0.25], [1, 0.5, 0.25 + 1e-16], [1, 0.5, 0.3], [1, 0, 0]])
    rates, diverged = np.array([3.0, 2, 1, 4]), np.array([False, False, False, True])
    for rounding in (Rounding(1e-12, 0), Rounding(0, 1e-13)):
        assert rounding.best_rate(rates, excess, diverged) == 2


def test_validation_on_a_table_with_weights_categories_and_another_loss(monkeypatch):
    monkeypatch.setattr(runs, "FREE_ROWS", 0)
    X, y = problem(rows=90)
    frame = pd.DataFrame({"a": X[:, 0], "kind": list("pqr") * 30, "w": X[:, 1] ** 2, "y": y > 1})
    trained, held_out = frame[:60], frame[60:].replace({"kind": {"p": "unseen"}})
    options = {"loss": "logistic", "weights": "w", "l2": 0.1, "batch_size": 8}
    result = gdjax.sweep(trained, "y", [0.5], 7, validation=held_out[::-1], **options)
    assert np.flatnonzero(~np.isnan(result.validation[0])).tolist() == [0, 3, 6, 7]
    known = held_out[held_out.kind != "unseen"]
    A = np.column_stack([np.ones(20), known.a, known.kind == "q", known.kind == "r"])
    for steps in (3, 7):
        h = A @ gdjax.fit(trained, "y", learning_rate=0.5, steps=steps, **options).theta
        loss = np.average(np.logaddexp(0, h) - known.y * h, weights=known.w)
        assert result.validation[0, steps] == pytest.approx(loss, rel=1e-12)


def test_best_step_is_where_the_validation_loss_turns():
    # θₖ = 2(1 − 0.9ᵏ) passes nearest to the held-out slope, 1, at k = 7.
    result = gdjax.sweep([1.0], [2.0], [0.1], 20, intercept=False, validation=([1.0], [1.0]))
    assert result.best_step.tolist() == result.table()["best_step"].tolist() == [7]


@pytest.mark.parametrize("options", [{"l2": 0.5}, {"l1": 0.4, "l2": 0.1}, {"batch_size": 60}])
def test_excess_is_the_cost_less_its_minimum_and_falls_to_the_rounding_of_theta(options):
    X, y = problem()
    result = gdjax.sweep(X, y, [0.3], 300, theta0=[0, 1, 1, 1], **options)
    assert_allclose(result.excess, result.costs - result.costs[0, -1], atol=1e-13, rtol=0)
    assert 0 <= result.excess.min() <= result.excess[0, -1] < 1e-28


def test_batches_of_another_loss_are_measured_on_all_rows_when_that_is_affordable(monkeypatch):
    monkeypatch.setattr(runs, "FREE_ROWS", 0)
    X, y = problem()
    result = gdjax.sweep(X, y, [0.1], 10, loss="huber", batch_size=4)
    assert np.flatnonzero(~np.isnan(result.excess[0])).tolist() == [0, 4, 8, 10]
    single = gdjax.fit(X, y, loss="huber", batch_size=4, learning_rate=0.1, steps=8)
    assert result.excess[0, 8] == pytest.approx(single.cost - gdjax.fit(X, y, loss="huber").cost)


def test_several_targets_dependent_columns_and_no_steps():
    X, y = problem()
    X, Y = np.column_stack([X, X[:, 0]]), np.column_stack([y, y**2])
    result = gdjax.sweep(X, Y, [0.3], 400)
    assert_allclose(result.thetas[0, :, 1], plain_path(with_ones(X), y**2, 0.3, 400)[-1])
    assert result.excess[0, -1] < 1e-26
    assert_allclose(gdjax.sweep(X, y, 0.3, 0).costs, [[np.mean(y**2) / 2]])


def test_one_pass_and_one_compilation_for_new_rows_and_rates(caplog):
    gdjax.sweep(*problem(), RATES, 20)
    calls = []

    def batches():
        calls.append(1)
        yield problem(1, 50_000)

    with jax.log_compiles():
        gdjax.sweep(batches, learning_rates=[0.2, 0.4, 9], steps=20)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert len(calls) == 1


def test_batches_have_no_stable_limit():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 20)), rng.normal(size=500)
    assert gdjax.sweep(X, y, [0.01, 0.2], 1000).stable_rate > 1
    result = gdjax.sweep(X, y, [0.01, 0.2], 1000, batch_size=1)
    assert result.diverged.tolist() == [False, True]
    assert np.isnan(result.stable_rate)
    assert "stable" not in repr(result)


def test_a_bounded_run_on_another_loss_has_not_diverged():
    # Huber's gradient is bounded, so even far above 2/L θ only jumps back and forth.
    result = gdjax.sweep(*problem(), [0.1, 0.3, 10], 25, loss="huber")
    assert result.costs[2].max() < 100
    assert not result.diverged.any()
    assert np.isnan(result.stable_rate)


def test_separable_classes_take_their_steps():
    x, y = np.array([-2, -1, 1, 3.0]), np.array([0, 0, 1, 1])
    result, A, theta = gdjax.sweep(x, y, [0.5], 10, loss="logistic"), with_ones(x), np.zeros(2)
    for _ in range(10):
        theta = theta - 0.5 * A.T @ (1 / (1 + np.exp(-A @ theta)) - y) / 4
    assert_allclose(result.thetas[0], theta, rtol=1e-12)
    assert (result.steps[0], result.best) == (10, 0.5)


def test_ctrl_c_ends_a_long_sweep():
    # Uninterrupted, these steps would take hours. The first sweep compiles them.
    script = """
import os, signal, threading, gdjax, numpy as np
X = np.random.default_rng(0).normal(size=(100_000, 5))
signal.signal(signal.SIGINT, signal.default_int_handler)
gdjax.sweep(X, X[:, 0], [0.01, 0.1], 20_000, loss="huber", tol=0.5)
threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    gdjax.sweep(X, X[:, 0], [1e-9, 1e-8], 10**7, loss="huber", tol=1e-30)
except KeyboardInterrupt:
    print("interrupted")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=90)
    assert done.stdout.split() == [b"interrupted"]


def test_prints_and_pickles():
    X, y = problem()
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y)
    result = gdjax.sweep(frame, "y", [0.01, 0.3, 9], 20)
    assert result.names == ("intercept", "a", "b", "c")
    lines = repr(result).splitlines()
    assert lines[2].endswith("best")
    assert lines[3].endswith("diverged")
    assert result._repr_html_().count("<tr>") == len(pd.DataFrame(result.table())) + 1
    assert_array_equal(pickle.loads(pickle.dumps(result)).excess, result.excess)
    assert np.isnan(gdjax.sweep(X, y, [7, 8, 9], 20).best)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rates": []}, "one value or more"),
        ({"learning_rates": [0.1, -1]}, "each learning rate must be finite"),
        ({"steps": 10**9}, "steps must be an integer up to"),
        ({"batchsize": 4}, "nearest: 'batch_size'"),
        ({"learning_rate": 0.1}, "nearest: 'learning_rates'"),
        ({"optimizer": optax.sgd(0.1)}, "function of the rate"),
        ({"optimizers": {"sgd": optax.sgd(0.1)}}, "'sgd' must be a function of the rate"),
        ({"optimizers": [optax.sgd]}, "give each a name"),
        ({"batch_sizes": [4], "batch_size": 4}, "not both"),
        ({"batch_sizes": [4, 0]}, "batch_size must be from 1"),
        ({"seeds": 0}, "seeds must be from 1"),
        ({"seeds": 10**8}, "steps must be an integer up to"),
        ({"validation": np.ones((5, 3))}, "validation must be"),
        ({"validation": (np.ones((5, 2)), np.ones(5))}, "validation: the model has 3 input"),
        ({"validation": (np.ones((2, 3)), [1, np.nan])}, "validation: row 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.sweep(*problem(), **({"learning_rates": RATES} | arguments))

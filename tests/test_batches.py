"""A function that yields batches, as X."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from gdjax.data import batches
from tests.oracles import conditioned, digits, exact_fit, with_ones


def problem(rows, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, 1 + X @ np.arange(1, columns + 1) + rng.normal(size=rows)


def batched(size, *parts):
    def function():
        function.calls += 1
        return ([part[at : at + size] for part in parts] for at in range(0, len(parts[0]), size))

    function.calls = 0
    return function


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "BLOCK_CELLS", 2**11)
        yield


def test_a_noisy_squared_loss_takes_one_call():
    X, y = problem(100_000)
    function = batched(7001, X, y)
    fit = gdjax.fit(function)
    assert (function.calls, fit.rows) == (1, len(X))
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(with_ones(X), y)[0], rtol=1e-10)


@pytest.fixture(scope="module")
def drifting():
    rng = np.random.default_rng(1)
    time = np.linspace(0, 1, 1500)
    X = np.column_stack([1e9 + 1e4 * time, rng.normal(size=1500) * 1e6**time, time > 0.99])
    y, weights = X @ [1, 2, 3] + rng.normal(size=1500), rng.random(1500) * (time > 0.4)
    return X, y, weights, exact_fit(X, y, weights=weights)


@given(size=st.just(1) | st.integers(2, 2000), order=st.sampled_from(["time", "y", "back", "any"]))
def test_the_answer_ignores_batch_size_and_row_order(drifting, size, order):
    X, y, weights, (theta, stderr, _) = drifting
    keys = {"time": X[:, 0], "y": y, "back": -X[:, 0], "any": np.sin(y)}[order]
    rows = np.argsort(keys)
    fit = gdjax.fit(batched(size, X[rows], y[rows], weights[rows]))
    assert digits(fit.theta, theta) > 14
    assert digits(fit.stderr, stderr) > 11


@pytest.mark.parametrize("device", [None, jax.devices()])
def test_one_buffer_may_be_refilled(device):
    X, y = problem(40_000)

    def function():
        rows, targets = np.empty((5000, 3)), np.empty(5000)
        for rows[:], targets[:] in batched(5000, X, y)():
            yield rows, targets

    fit = gdjax.fit(function, device=device)
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(with_ones(X), y)[0], rtol=1e-10)


def test_batches_may_be_jax_arrays_of_any_size_among_host_arrays():
    X, y = (part.astype(np.float32) for part in problem(8104))
    by_rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))

    def function():
        yield jax.device_put((X[:4000], y[:4000]), by_rows)
        yield jax.device_put((X[4000:4004], y[4000:4004]), by_rows)
        yield X[4004:4104], y[4004:4104]
        yield jax.device_put((X[4104:], y[4104:]), by_rows)

    fit = gdjax.fit(function)
    assert fit.device == "4 × cpu"
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(with_ones(X), y)[0], rtol=1e-10)
    np.testing.assert_allclose(fit.predict(function), with_ones(X) @ fit.theta, rtol=1e-10)


def test_later_passes_serve_other_losses_and_hard_problems():
    X, y = problem(30_000)
    fit, whole = (
        gdjax.fit(*data, loss="logistic", cov="HC1")
        for data in ([batched(999, X, y > 0)], [X, y > 0])
    )
    np.testing.assert_allclose([fit.theta, fit.stderr], [whole.theta, whole.stderr], rtol=1e-8)
    np.testing.assert_allclose(fit.score(batched(999, X, y > 0)), fit.score(X, y > 0))
    X = conditioned(np.random.default_rng(0), 700, 3, 1e10)
    assert digits(gdjax.fit(batched(9, X, y[:700])).theta, exact_fit(X, y[:700])[0]) > 14


def test_memory_does_not_grow_with_the_rows():
    X, y = problem(20_000)

    def peak(count):
        tracemalloc.start()
        assert gdjax.fit(lambda: ((X, y) for _ in range(count))).rows == count * len(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak(5)
    assert peak(50) < 10 * X.nbytes


@pytest.mark.parametrize("fault", ["exhausted", "unseeded", "other X", "fewer", "wider"])
def test_a_second_pass_must_have_the_same_rows(fault):
    X, y = problem(3000)
    once, rng, calls = batched(500, X, y)(), np.random.default_rng(0), iter(range(99))
    function = {
        "exhausted": lambda: once,
        "unseeded": lambda: [(X, y + rng.normal(size=3000))],
        "other X": lambda: [(rng.permutation(X), y)],
        "fewer": lambda: [(X, y)] * (1 + (next(calls) == 0)),
        "wider": lambda: [(X[:, : 1 + next(calls)], y)],
    }[fault]
    with pytest.raises(gdjax.DataError, match=r"different rows|columns differ"):
        gdjax.fit(function, cov="HC0")


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_give_their_names(frame):
    X, y = problem(100, 2)

    def function(names=("size", "age")):
        for rows, targets in batched(30, X, y)():
            yield frame(dict(zip(names, rows.T, strict=True))), targets

    fit = gdjax.fit(function)
    assert fit.names == ("intercept", "size", "age")
    expected = with_ones(X) @ np.linalg.lstsq(with_ones(X), y)[0]
    np.testing.assert_allclose(fit.predict(function), expected)
    np.testing.assert_allclose(fit.predict(frame({"age": X[:, 1], "size": X[:, 0]})), expected)
    with pytest.raises(gdjax.DataError, match="columns in order"):
        fit.predict(lambda: function(("age", "size")))
    with pytest.raises(gdjax.DataError, match="batch 4: its columns differ"):
        gdjax.fit(lambda: [*function(), *function(("age", "size"))])


X, Y = problem(10)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no batches"),
        (None, "must return an iterator"),
        ([(X[:0], Y[:0])], "no rows"),
        ([X], r"batch 0: it must be \(X, y\)"),
        ([(X, None)], "y has no columns"),
        ([(X, Y), (X, Y[1:])], "batch 1: X has 10 rows, but y has 9"),
        ([(X, Y), (X, Y, Y**2)], "batch 1: its columns differ"),
        ([(X, Y), (X, np.where(np.arange(10) == 3, np.nan, Y))], "row 13, target"),
    ],
)
def test_bad_batches_are_named(given, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.fit(lambda: given)


def test_an_iterator_is_refused_and_the_function_keeps_its_own_errors():
    with pytest.raises(gdjax.DataError, match="pass a function"):
        gdjax.fit(iter([(X, Y)]))

    def failing():
        yield from batched(1000, *problem(10_000))()
        raise TimeoutError("the database is away")

    with pytest.raises(TimeoutError, match="database"):
        gdjax.fit(failing)

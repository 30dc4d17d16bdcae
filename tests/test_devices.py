"""Fits on sharded arrays, and on host rows streamed to devices. Four CPU devices stand in."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import gdjax
from gdjax.data import dataset, devices, program, shards
from gdjax.data.arrays import open_arrays
from gdjax.data.block import Block, Roles
from gdjax.data.hosts import alone
from gdjax.linalg.double_double import widened
from gdjax.model.inference import durbin_watson
from tests.oracles import conditioned, digits, exact_fit, with_ones

ROWS = 40_000
SUM_SHARDS = devices.sum_shards


@cache
def problem():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, 4)) + np.array([[0, 10, 0, 0]])
    return X, X @ [1, -2, 0.5, 1] + 3 + rng.normal(size=ROWS), rng.uniform(0.5, 2, ROWS)


def mesh(shape=(4,), kind=AxisType.Auto):
    grid = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(grid, ("a", "b")[: len(shape)], axis_types=(kind,) * len(shape))


def put(array, spec=("a",), on=None):
    with jax.enable_x64(True):
        return jax.device_put(array, NamedSharding(on or mesh(), P(*spec)))


def least_squares(X, y, weights=None):
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    return np.linalg.lstsq(with_ones(X.astype(float)) * root[:, None], y * root)[0]


@pytest.fixture
def fetched(monkeypatch):
    """The number of rows in each copy from the devices to the host."""
    counts, fetch = [], shards.fetch

    def counting(block, rows):
        found = fetch(block, rows)
        counts.extend([len(found.X)] * isinstance(block.X, jax.Array))
        return found

    monkeypatch.setattr(shards, "fetch", counting)
    monkeypatch.setattr(durbin_watson, "FEW_CELLS", 0)  # or else so small a table is fetched
    return counts


@pytest.fixture
def launched(monkeypatch):
    """The arguments of each program that runs on the devices."""
    calls = []
    monkeypatch.setattr(devices, "sum_shards", lambda *a: calls.append(a) or SUM_SHARDS(*a))
    return calls


def addresses(array):
    return {shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}


@pytest.mark.parametrize(
    ("shape", "kind", "spec", "used"),
    [
        ((4,), AxisType.Auto, ("a",), "4 × cpu"),
        ((4,), AxisType.Explicit, ("a",), "4 × cpu"),
        ((4,), AxisType.Explicit, (), "cpu"),
        ((4,), AxisType.Auto, (None, "a"), "4 × cpu"),
        ((2, 2), AxisType.Explicit, ("a", "b"), "4 × cpu"),
        ((2, 2), AxisType.Auto, (("b", "a"),), "4 × cpu"),
        ((2, 2), AxisType.Explicit, ("b",), "2 × cpu"),
    ],
)
def test_any_sharding_is_summed_where_it_lies(shape, kind, spec, used, fetched, launched):
    X, y, _ = problem()
    on = mesh(shape, kind)
    sharded = put(X, spec, on)
    with jax.set_mesh(on):
        fit = gdjax.fit(sharded, put(y, spec[:1], on))
        assert len(launched) == 1
        assert addresses(launched[0][1].X) <= addresses(sharded)
        assert sum(fetched) < ROWS / 20
        np.testing.assert_allclose(fit.predict(sharded), with_ones(X) @ fit.theta, rtol=1e-12)
    np.testing.assert_allclose(fit.theta, least_squares(X, y), rtol=1e-9)
    assert (fit.rows, fit.device, fit.theta.dtype) == (ROWS, used, np.float64)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "place",
    [
        np.asarray,
        lambda part: put(part, ()),
        lambda part: put(part, on=mesh((1,))),
        lambda part: put(part, on=Mesh(jax.devices()[::-1], ("a",))),
    ],
)
def test_targets_and_weights_may_lie_anywhere(place):
    X, y, weights = problem()
    with jax.set_mesh(mesh((2,), AxisType.Explicit)):
        fit = gdjax.fit(put(X), place(y), weights=place(weights))
    np.testing.assert_allclose(fit.theta, least_squares(X, y, weights), rtol=1e-9)
    np.testing.assert_allclose(gdjax.fit(X, place(y), weights=place(weights)).theta, fit.theta)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool])
def test_narrow_types_are_summed_in_float64(dtype):
    rng = np.random.default_rng(1)
    X = (rng.normal(size=(200_000, 2)) * 20).clip(0).astype(dtype)
    y = (X.astype(float) @ [2, -1] + rng.normal(size=len(X))).astype(np.float32)
    np.testing.assert_allclose(gdjax.fit(put(X), put(y)).theta, least_squares(X, y), rtol=1e-9)


WIDENED = pytest.mark.xfail(
    jax.__version_info__ < (0, 12), reason="the CPU compiler copies bfloat16 to float32 for a loop"
)


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(jnp.bfloat16, marks=WIDENED)])
def test_a_vector_is_not_copied_and_a_long_pass_needs_little_memory(launched, dtype):
    x = np.linspace(0, 1, 2**22 + 4, dtype=np.float32)
    y = (np.cos(1e6 * x) + 1 + x).astype(dtype)
    sharded = put(x), put(y)
    np.testing.assert_allclose(gdjax.fit(*sharded).theta, least_squares(x, y.astype(float)))
    for work, block, *rest in list(launched):
        assert (addresses(block.X), addresses(block.y)) == tuple(map(addresses, sharded))
        with jax.enable_x64(True):
            compiled = program.compiled(work, block, *rest)
        assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8


def test_a_constant_column_sends_no_pass_through_the_host(fetched):
    X, y, _ = problem()
    X = np.column_stack([X[:, :3], np.full(ROWS, 0.1)])
    with pytest.warns(gdjax.RankWarning, match="x3"):
        fit = gdjax.fit(put(X), put(y))
    np.testing.assert_allclose(fit.theta, [*least_squares(X[:, :3], y), 0], atol=1e-9)
    assert sum(fetched) < ROWS / 20


@pytest.mark.parametrize("unit", [np.float32(1e-39), np.float64(1e-307)])
def test_subnormal_values_are_not_read_as_zero(unit):
    X, y, _ = problem()
    tiny = X.astype(unit.dtype) * unit
    expected = least_squares(tiny.astype(float) / float(unit), y)[1:]
    np.testing.assert_allclose(gdjax.fit(put(tiny), put(y)).theta[1:] * float(unit), expected, 1e-9)


def test_rows_of_zero_weight_may_hold_anything():
    X, y, weights = map(np.copy, problem())
    X[::7], y[::7], weights[::7], weights[: ROWS // 4] = np.nan, np.inf, 0, 0
    fit, kept = gdjax.fit(put(X), put(y), weights=put(weights)), weights > 0
    np.testing.assert_allclose(fit.theta, least_squares(X[kept], y[kept], weights[kept]), 1e-9)
    assert fit.rows == kept.sum()


def log_cosh(h, y):
    return jnp.logaddexp(h - y, y - h)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("loss", "cov"),
    [
        ("squared", "HC3"),
        ("huber", "HC1"),
        ("logistic", None),
        ("poisson", "HC2"),
        (log_cosh, None),
    ],
)
def test_losses_and_errors_match_the_host(loss, cov, streamed):
    X, y, weights = problem()
    y = {"logistic": y > y.mean(), "poisson": np.rint(np.exp((y - y.mean()) / 4))}.get(loss, y)
    options = {"loss": loss, "cov": cov or np.arange(ROWS) % 37, "weights": weights}
    expected = gdjax.fit(X, y, **options)
    if streamed:
        fit = gdjax.fit(X, y, device=jax.devices()[1:], **options)
    else:
        fit = gdjax.fit(put(X), put(y), **options)
    assert fit.converged
    assert fit.device == f"{4 - streamed} × cpu"
    for name in ("theta", "stderr", "cost", "r2", "rows"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-8)


@pytest.mark.parametrize("case", ["condition 1e11", "degree 9", "weighted years"])
def test_ill_conditioned_rows_keep_their_digits(case, monkeypatch, launched):
    monkeypatch.setattr(dataset, "HEIGHTS", (16, 16))  # several chunks on each device
    rng, options = np.random.default_rng(2), {}
    if case == "condition 1e11":
        X = conditioned(rng, 192, 4, 1e11)
    elif case == "degree 9":
        X, options = rng.uniform(-9, -3, (192, 1)), {"degree": 9}
    else:
        X, options = rng.uniform(1990, 2020, (192, 1)), {"degree": 3, "weights": rng.random(192)}
    y = np.sin(X).sum(axis=1) + 1e-3 * rng.normal(size=len(X))
    fit, (theta, stderr, _) = gdjax.fit(put(X), put(y), **options), exact_fit(X, y, **options)
    assert digits(fit.theta, theta) > 14.5
    assert digits(fit.stderr, stderr) > 11
    assert any(call[0].keywords.get("slices") for call in launched)


def test_rounding_does_not_grow_with_the_number_of_chunks():
    tenths = shards.send(Block(np.full((2**16, 1), 0.1), np.zeros(2**16)), jax.devices())
    (total,), *_ = devices.sum_blocks(
        lambda b: (b.X.sum(),), [(tenths, True)], (), program.Tiling(1)
    )
    assert total == pytest.approx(0.1 * 2**16, rel=3e-16, abs=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_bad_value_is_named_by_its_row(streamed, monkeypatch, fetched):
    monkeypatch.setattr(shards, "FETCH_CELLS", 5 * 3000)
    X, y, weights = map(np.copy, problem())

    def fit():
        if streamed:
            return gdjax.fit(X, y, weights=weights, device=jax.devices()[1:])
        return gdjax.fit(put(X), put(y), weights=put(weights))

    X[17_001, 2] = np.nan
    with pytest.raises(gdjax.DataError, match="row 17001, column 2"):
        fit()
    X[17_001, 2], weights[5003] = 0, -1
    with pytest.raises(gdjax.DataError, match="row 5003, weights"):
        fit()
    assert max(fetched, default=0) <= 3000


def test_score_intervals_and_the_textbook_update_take_jax_arrays():
    X, y, weights = problem()
    fit = gdjax.fit(X, y)
    np.testing.assert_allclose(fit.score(put(X), put(y), put(weights)), fit.score(X, y, weights))
    np.testing.assert_allclose(fit.predict(put(X), "mean"), fit.predict(X, "mean"))
    assert fit.predict(put(X[:0])).shape == (0,)
    options = {"loss": "huber", "learning_rate": 1e-5, "steps": 5, "weights": weights}
    expected = gdjax.fit(X, y, **options).theta
    np.testing.assert_allclose(gdjax.fit(put(X), put(y), **options).theta, expected)


def test_transformations_are_refused_clearly():
    X, y, _ = problem()
    fit = gdjax.fit(X, y)
    for traced in (
        jax.jit(lambda y: gdjax.fit(X, y).theta),
        jax.jit(lambda _: gdjax.fit(X, y).theta),
        jax.grad(lambda y: gdjax.fit(X, y).cost),
        jax.jit(fit.predict),
    ):
        with pytest.raises(gdjax.DataError, match=r"inside jit.*gdjax\.descend"):
            traced(y)


@pytest.mark.parametrize(
    ("device", "message"),
    [("quantum", "not available"), ([], "devices of this host"), (0, "JAX devices, not 0")],
)
def test_an_unknown_device_is_refused(device, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.fit([1, 2], [1, 2], device=device)


def test_device_moves_the_work(launched):
    X, y, _ = problem()
    for device, used in (("cpu", set()), (jax.devices()[1:], set(jax.devices()[1:]))):
        fit = gdjax.fit(put(X), put(y), device=device)
        np.testing.assert_allclose(fit.theta, least_squares(X, y), rtol=1e-9)
        assert {each for call in launched for each in call[1].X.devices()} == used


@pytest.mark.parametrize("form", [np.asfortranarray, np.longdouble, lambda X: X.astype(">f8")])
def test_any_host_array_can_be_streamed(form):
    X, y, _ = problem()
    fit = gdjax.fit(form(X), y, device=jax.devices()[1:])
    np.testing.assert_allclose(fit.theta, least_squares(X, y), rtol=1e-9)


def test_streaming_runs_a_few_chunks_ahead_in_few_shapes(monkeypatch, launched):
    monkeypatch.setattr(devices, "CHUNK_CELLS", 2**11)
    ahead, wait = [], jax.device_get
    monkeypatch.setattr(
        jax, "device_get", lambda sums: ahead.append(len(launched) - len(ahead)) or wait(sums)
    )
    X, y, _ = problem()
    fit = gdjax.fit(X, y, device=jax.devices())
    np.testing.assert_allclose(fit.theta, least_squares(X, y), rtol=1e-9)
    assert len(launched) == 40
    assert {call[1].X.shape for call in launched} == {(1024, 4)}
    assert set(ahead[:-2]) == {3}


class Pair(NamedTuple):
    left: Any
    right: Any


def nested_sums(block):
    weights = 1 if block.weights is None else block.weights[:, None]
    return Pair({"y": (block.y * weights).sum()}, Pair(None, widened((block.X * weights).sum(0))))


@pytest.mark.parametrize("count", [0, 1, 4])
def test_sums_come_back_in_the_structure_that_the_work_gave_them(count):
    X = np.arange(600_000.0).reshape(-1, 2)
    rows = dataset.Dataset(open_arrays(X, X[:, 0], Roles(), [], alone), 8, jax.devices()[:count])
    sums = rows.reduce(nested_sums)
    assert sums.left == {"y": 299_999 * 300_000}
    assert sums.right.left is None
    assert sums.right.right.hi.tolist() == [299_999 * 300_000, 300_000**2]

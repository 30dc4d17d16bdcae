"""The programs and choices that are made for a GPU, with CPU devices running them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax.data import dataset, devices, known_answer, program, rates, shards
from gdjax.linalg.double_double import power_of_two
from gdjax.solvers import gram, single
from gdjax.solvers.traced import rows as traced_rows
from tests.oracles import conditioned, digits, exact_fit
from tests.test_devices import least_squares, problem, put

ONE = jax.devices()[:1]
FAST, SLOW = rates.CardRates(1e-10, 4e-14, 4e-14), rates.CardRates(1e-10, 8e-12, 1e-13)


@pytest.fixture
def on_gpu(monkeypatch):
    """Makes the CPU devices act as small GPUs, and gives the arguments of their passes."""
    calls = []
    monkeypatch.setattr(shards, "is_accelerator", lambda device: True)
    monkeypatch.setattr(devices, "LEAST_TILE", 2**8)
    monkeypatch.setattr(devices, "WORK_CELLS", 2**14)
    monkeypatch.setattr(devices, "sum_shards", lambda *a: calls.append(a) or program.sum_shards(*a))
    return calls


def names(calls):
    return [call[0].func.__name__ for call in calls]


@pytest.mark.parametrize("case", ["plain", "weights", "targets", "whitened", "close", "degree 2"])
def test_least_squares_in_tiles(on_gpu, case):
    (X, y, weights), options = map(np.copy, problem()), {}
    if case == "weights":
        weights[::7], X[::7], options = 0, np.nan, {"weights": weights}
    elif case == "targets":
        y = y[:, None] * np.arange(1.0, 6)[None] + X[:, :1] ** 2
    elif case == "whitened":
        X[:, 1:] = X[:, :1] + 1e-5 * X[:, 1:]
    elif case == "close":
        y = X @ [1, 2, 3, 4] + 5 + 1e-4 * np.cos(y)
    elif case == "degree 2":
        options = {"degree": 2}
    fit, host = gdjax.fit(put(X), put(y), **options), gdjax.fit(X, y, **options)
    assert on_gpu[0][3].fuses
    assert (on_gpu[0][2][1] is not None) == (case in ("whitened", "close"))  # a pilot
    assert (abs(fit.theta - host.theta) < 1e-10 * abs(host.theta) + 1e-7 * host.stderr).all()
    np.testing.assert_allclose(fit.stderr, host.stderr, rtol=1e-6)
    assert fit.rows == host.rows


def test_refinement_term_by_term_keeps_every_digit(on_gpu, monkeypatch):
    monkeypatch.setattr(devices, "LEAST_TILE", 32)
    monkeypatch.setattr(devices, "ROWS_PER_CELL", 1)
    monkeypatch.setattr(devices, "WORK_CELLS", 7 * 64)
    rng = np.random.default_rng(2)
    X, weights = conditioned(rng, 4 * 139, 4, 1e11), rng.random(4 * 139)
    y = np.sin(X).sum(axis=1) + 1e-3 * rng.normal(size=len(X))
    fit = gdjax.fit(put(X), put(y), weights=weights)
    theta, stderr, _ = exact_fit(X, y, weights=weights)
    assert "residual_sums" in names(on_gpu)
    assert digits(fit.theta, theta) > 14.5
    assert digits(fit.stderr, stderr) > 11


def test_another_loss_in_tiles_starts_from_a_sample_on_the_devices(on_gpu, monkeypatch):
    monkeypatch.setattr(dataset, "THINNED_CELLS", 2**15)
    X, y, weights = problem()
    y, options = y > y.mean(), {"loss": "logistic", "weights": weights}
    fit, host = gdjax.fit(put(X), put(y), **options), gdjax.fit(X, y, **options)
    np.testing.assert_allclose([fit.theta, fit.stderr], [host.theta, host.stderr], rtol=1e-6)
    assert [len(on_gpu[at][1].X) for at in (0, -1)] == [4 * 1429, 40_000]


def test_a_row_with_a_score_but_no_curvature_still_counts(on_gpu):
    X, y, _ = map(np.copy, problem())
    y = y > y.mean()
    X[1, 0], y[1] = -700, True
    fit, host = (gdjax.fit(rows, y, loss="logistic") for rows in (put(X), X))
    assert "convex" not in on_gpu[-1][0].keywords
    np.testing.assert_allclose([fit.theta, fit.stderr], [host.theta, host.stderr], rtol=1e-7)


def test_a_hessian_is_summed_again_if_a_shortcut_fails(on_gpu, monkeypatch):
    X, y, _ = problem()
    y, host = y > y.mean(), gdjax.fit(X, y > y.mean(), loss="logistic")
    monkeypatch.setattr(rates, "of_card", lambda device: SLOW)
    monkeypatch.setattr(dataset, "FEW_PRODUCTS", 1)
    for worst, last_is_rough in ((1e-5, True), (1e-12, False)):
        monkeypatch.setattr(single, "WORST_ERROR", worst)
        fit = gdjax.fit(put(X), put(y), loss="logistic")
        assert ("convex" not in on_gpu[-1][0].keywords) == last_is_rough
        np.testing.assert_allclose([fit.theta, fit.stderr], [host.theta, host.stderr], rtol=1e-6)


def test_solve_surveys_a_sample_unless_a_column_is_empty_there(monkeypatch):
    monkeypatch.setattr(traced_rows, "on_accelerator", lambda: True)
    monkeypatch.setattr(traced_rows, "SURVEY_ROWS", 100)
    X, y = (part[:-3].astype(np.float32) for part in problem()[:2])
    rare = np.column_stack([X[:, :3], 1e25 * (np.arange(len(X)) % 401 == 1)]).astype(np.float32)
    for rows, unit in ((X, 1), (rare, np.array([1, 1, 1, 1e25]))):
        theta = gdjax.solve(rows, y).theta * np.append(1, np.broadcast_to(unit, 4))
        expected = least_squares(rows / np.reshape(unit, (1, -1)), y)
        np.testing.assert_allclose(theta, expected, atol=1e-4)


def test_chunks_shrink_until_their_temporaries_fit(on_gpu, monkeypatch):
    monkeypatch.setattr(devices, "WORK_CELLS", 2**20)
    monkeypatch.setattr(program, "MOST_TEMPORARIES", 2**16)
    X, y, _ = problem()
    X, y = X[4:], y[4:]
    monkeypatch.setattr(program, "AT_ONCE", {"no_such_option": True})
    np.testing.assert_allclose(gdjax.fit(put(X), put(y)).theta, least_squares(X, y), rtol=1e-9)
    with jax.enable_x64(True):
        assert program.compiled(*on_gpu[0]).memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize(("room", "stay"), [(2**22, True), (2**20, False)])
def test_host_rows_that_fit_are_sent_once_through_pinned_memory(on_gpu, monkeypatch, room, stay):
    X, y, _ = problem()
    host, pinned, move = gdjax.fit(X, y, loss="huber"), [], jax.device_put
    known_answer.check(ONE)

    def moving(block, shardings):
        pinned.extend([len(block.X)] * (shardings.X.memory_kind == "pinned_host"))
        return move(block, shardings)

    monkeypatch.setattr(jax, "device_put", moving)
    monkeypatch.setattr(devices, "CHUNK_CELLS", 2**16)
    monkeypatch.setattr(devices, "free_bytes", lambda device: room)
    fit = gdjax.fit(X, y, loss="huber", device=ONE)
    np.testing.assert_allclose(fit.theta, host.theta, rtol=1e-8)
    assert len(on_gpu) > 5
    assert pinned == [8192] * (5 if stay else len(on_gpu))
    on_gpu.clear()
    assert not [array for array in jax.live_arrays() if array.shape == (8192, 4)]


def test_a_device_that_gets_a_known_answer_wrong_is_named(monkeypatch):
    def in_float32_on_the_third(work, block, args, tiling, mesh):
        square, cross = sum_shards(work, block, args, tiling, mesh)
        return square.astype("float32") if third in block.X.devices() else square, cross

    third, sum_shards = jax.devices()[2], program.sum_shards
    monkeypatch.setattr(known_answer, "_trusted", set())
    monkeypatch.setattr(program, "sum_shards", in_float32_on_the_third)
    X, y, _ = problem()
    assert gdjax.fit(X, y).converged
    assert not known_answer._trusted  # the host makes no such check
    with pytest.raises(ArithmeticError, match=r"came out wrong on cpu:2 \(cpu\) under"):
        gdjax.fit(X, y, device=jax.devices()[1:3])


def test_the_known_answer_is_right_in_the_forms_for_a_gpu(on_gpu):
    assert known_answer._is_right(jax.devices())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_of_two_come_from_bits(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.tiny, 1e-20, 0.75, 1, 3, limits.max / 4, np.inf, np.nan], dtype)
    with jax.enable_x64(True):
        assert "pow" not in jax.jit(lambda x: power_of_two(x)).lower(sizes).as_text()
        np.testing.assert_array_equal(jax.jit(power_of_two)(sizes), power_of_two(sizes))


def test_host_work_stays_on_the_cpu_when_jax_has_no_cpu_backend(monkeypatch):
    def absent(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", absent)
    own = devices._host_device.__wrapped__()
    monkeypatch.setattr(devices, "_host_device", lambda: own)
    with devices.float64_on():
        assert jnp.zeros(2).devices() == {own}
    assert own.platform == "cpu"
    assert own.client is not jax.devices()[0].client
    X, y, _ = problem()
    np.testing.assert_allclose(gdjax.fit(X, y).theta, least_squares(X, y), rtol=1e-9)


def test_host_rows_are_sent_only_where_measured_rates_favour_it(monkeypatch):
    monkeypatch.setattr(rates, "SIDE", 64)
    monkeypatch.setattr(rates, "BUS_CELLS", 64)
    assert min(*rates.of_host(), *rates.of_card.__wrapped__(ONE[0])) > 0
    monkeypatch.setattr(rates, "of_host", lambda: rates.HostRates(3e-9, 2e-11))

    def sent(rows, columns, cores=16, gpus=1, card=FAST):
        monkeypatch.setattr(rates, "of_card", lambda device: card)
        return rates.worth_sending(rows, 8 * columns, columns, cores, ONE * gpus)

    assert sent(10**7, 1000)
    assert not sent(10**7, 1000, card=SLOW)
    assert not sent(10**4, 1000, card=None)  # over before a program is compiled
    assert not sent(10**9, 32)  # the bus is slower than the cores
    assert sent(10**9, 32, gpus=8)
    assert sent(10**9, 32, cores=2)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(dataset, "cores", lambda: 1e-6)
    X, y, _ = problem()
    assert gdjax.fit(X, y).device == "cpu"
    monkeypatch.setattr(dataset, "FEW_PRODUCTS", 1)
    assert gdjax.fit(X, y).device == "4 × cpu"


@pytest.mark.parametrize("case", ["easy", "correlated", "constant", "huge"])
def test_slow_float64_takes_curvature_in_float32_where_that_will_do(on_gpu, monkeypatch, case):
    monkeypatch.setattr(rates, "of_card", lambda device: SLOW)
    monkeypatch.setattr(dataset, "FEW_PRODUCTS", 1)
    X, y, _ = map(np.copy, problem())
    X[:, 3] = {"correlated": X[:, 0] + X[:, 3] / 30, "constant": 0.1, "huge": X[:, 3] * 1e25}.get(
        case, X[:, 3]
    )
    with pytest.warns(gdjax.RankWarning) if case == "constant" else np.errstate():
        fit, host = gdjax.fit(put(X), put(y)), gdjax.fit(X, y)
    grams = [call[0].keywords for call in on_gpu if call[0].func is gram.gram_of_block]
    assert grams == [{"rough": True}, {}][: 1 if case == "easy" else 2]
    np.testing.assert_allclose(fit.theta, host.theta, rtol=1e-9)
    np.testing.assert_allclose([*fit.stderr, fit.r2], [*host.stderr, host.r2], rtol=1e-6)

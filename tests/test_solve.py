"""`solve` against exact arithmetic, other libraries and `fit`."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy.linalg import solve_triangular
from scipy.special import expit

import gdjax
from tests.oracles import conditioned, digits, exact_fit, nist, with_ones


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def wine(data):
    table = np.loadtxt(data / "real" / "winequality-red.csv", delimiter=";", skiprows=1)
    return table[:, :-1], table[:, -1]


def problem(rows=200, seed=0):
    """Uncentred, correlated columns in unlike units."""
    rng = np.random.default_rng(seed)
    X = conditioned(rng, rows, 3, 10)
    h = X @ [1, -2, 0] + 0.3
    return X * [1, 100, 0.1] + [2, 500, -3], h, rng


def model(name):
    X, h, rng = problem()
    y, weights = h + rng.standard_t(3, len(h)), rng.integers(0, 3, len(h))
    return X, *{
        "weights": (y, {"weights": weights}),
        "powers": (np.c_[y, 50 - y**2], {"degree": 3, "intercept": False}),
        "ridge": (y, {"degree": {1: 4}, "l2": 0.1}),
        "lasso": (np.c_[y, y**2], {"degree": 2, "l1": 0.03, "l2": 0.01, "standardize": True}),
        "logistic": (rng.random(len(h)) < expit(h), {"loss": "logistic", "weights": weights}),
        "poisson": (rng.poisson(1e3 * np.exp(h)), {"loss": "poisson", "l2": 3, "intercept": False}),
        "huber": (3000 * y + 1e6, {"loss": "huber", "l1": 0.02}),
        "own loss": (y, {"loss": lambda h, y: jnp.log1p((h - y) ** 2), "degree": 2}),
    }[name]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name", ["weights", "powers", "ridge", "lasso", "logistic", "poisson", "huber", "own loss"]
)
def test_it_agrees_with_fit(name):
    X, y, options = model(name)
    solution, fit = gdjax.solve(X, y, **options), gdjax.fit(X, y, **options)
    assert solution.status == "converged"
    assert_allclose(solution.theta, fit.theta, rtol=1e-8)  # so zeros are exact
    assert solution.cost == pytest.approx(fit.cost, rel=1e-10)
    assert_allclose(solution.predict(X[:9] * 1.01), fit.predict(X[:9] * 1.01), rtol=1e-8)


@pytest.mark.usefixtures("x64")
def test_the_wine_arrays_under_jit(wine):
    solution = jax.jit(gdjax.solve)(*wine)
    assert_allclose(solution.theta[np.array([0, -1])], [21.965208449, 0.276197699], rtol=5e-9)
    copy = pickle.loads(pickle.dumps(solution))
    assert_allclose(copy.predict(wine[0]), with_ones(wine[0]) @ np.asarray(solution.theta))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["Filip", "Longley"])
def test_nist(data, name):
    X, y, facts = nist(data, name)
    assert digits(gdjax.solve(X, y, degree=facts["degree"]).theta, facts["coefficients"]) >= 10


def by_qr(X, y):
    Q, R = np.linalg.qr(with_ones(X))  # NumPy would factor float32 in float64
    return solve_triangular(R, Q.T @ y)


def by_float32_qr(X, y):
    Q, R = jnp.linalg.qr(with_ones(X).astype(np.float32))
    return np.asarray(jax.scipy.linalg.solve_triangular(R, Q.T @ y))


def test_float32_wine_is_as_accurate_as_qr(wine):
    X, y = (part.astype(np.float32) for part in wine)
    solution, truth = gdjax.solve(X, y), by_qr(X.astype(float), y.astype(float))
    assert (solution.theta.dtype, solution.status) == (np.float32, "converged")
    assert digits(solution.theta, truth) >= max(3, digits(by_float32_qr(X, y), truth))


@pytest.mark.parametrize(("dtype", "conditions"), [("float32", [1, 3, 4]), ("float64", [5, 9, 12])])
@pytest.mark.usefixtures("x64")
def test_the_error_grows_only_with_the_condition_number(dtype, conditions):
    rng = np.random.default_rng(0)
    for condition in 10.0 ** np.array(conditions):
        X = conditioned(rng, 60, 4, condition).astype(dtype)
        y = (X @ [1, 2, 3, 4] + 5).astype(dtype)
        solution = gdjax.solve(X, y)
        assert (solution.theta.dtype, solution.status) == (dtype, "converged")
        assert_allclose(
            solution.theta, exact_fit(X, y)[0], atol=10 * condition * np.finfo(dtype).eps
        )


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_float32_needs_no_scaling(unit):
    X, y, _ = problem()
    assert_allclose(
        gdjax.solve(X * unit, y).theta * np.array([1, unit, unit, unit]), by_qr(X, y), atol=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("x64")
def test_dependent_columns_give_a_finite_minimiser(dtype):
    X, h, rng = problem(rows=12)
    y, solve = h + rng.normal(size=12), jax.vmap(gdjax.solve, (0, None))
    extras = [np.c_[X, X, X[:, 0] + X[:, 1]], np.c_[X, np.zeros((12, 2)), np.full((12, 2), 14.62)]]
    found = solve(np.stack([np.c_[X, extra, extra] for extra in extras]).astype(dtype), y)
    best = np.mean((with_ones(X) @ by_qr(X, y) - y) ** 2) / 2
    assert found.converged.all()
    assert_allclose(found.cost, best, rtol=1e4 * np.finfo(dtype).eps)
    assert abs(found.theta).max() < 1e3


@pytest.mark.parametrize("on", [False, True])
def test_no_minimum_and_bad_values_are_never_converged(on):
    X, h, rng = problem()
    X[:, 2] = np.arange(200) % 10 == 0
    y = 1.0 * (rng.random(200) < expit(h))
    first = np.arange(200) == 0
    cases = {
        "sound": y,
        "separable": X[:, 0] > 2,
        "one group all 0": y * (1 - X[:, 2]),
        "one group all 1": np.maximum(y, X[:, 2]),
        "all 0": 0 * y,
        "all 1": 0 * y + 1,
        "NaN": np.where(first, np.nan, y),
        "not a label": np.where(first, 2, y),
    }
    with jax.enable_x64(on):
        found = jax.vmap(partial(gdjax.solve, X, loss="logistic"))(np.stack([*cases.values()]))
        assert [name for name, ok in zip(cases, found.converged, strict=True) if ok] == ["sound"]
        assert list(found.status)[-2:] == ["diverged"] * 2


def test_only_rows_that_count_can_spoil_a_fit():
    X, y, _ = problem()
    X[0], weights = np.nan, np.ones((4, 200))
    weights[:, :2] = [[0, 1], [1, 1], [0, -1], [0, np.nan]]
    weights = np.r_[weights, 0 * weights[:1], -weights[:1]]
    found = jax.vmap(lambda w: gdjax.solve(X, y, weights=w))(weights)
    assert list(found.status) == ["converged"] + ["diverged"] * 5
    assert_allclose(found.theta[0], by_qr(X[1:], y[1:]), atol=1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.1},
        {"learning_rate": 0.1, "l1": 0.1, "steps": 20, "theta0": [1, 2, 3, 4]},
        {"optimizer": optax.adam(0.1), "loss": "huber", "steps": 20},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_rate_or_optimizer_takes_the_steps_of_fit(options):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 3)) + 0.5, rng.normal(size=50)
    solution, fit = gdjax.solve(X, y, **options), gdjax.fit(X, y, **options)
    assert_allclose(solution.theta, fit.theta, rtol=1e-8)
    assert solution.converged == fit.converged == ("steps" not in options)


def lowered(function, *shapes):
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))


@pytest.mark.parametrize("options", [{"degree": 2}, {"loss": "logistic"}], ids=str)
def test_a_tall_x_is_not_copied_and_nothing_calls_back(options):
    m = 4_000_037
    program = lowered(lambda X, y, w: gdjax.solve(X, y, weights=w, **options), (m, 8), (m,), (m,))
    assert "callback" not in program.as_text()
    assert program.compile().memory_analysis().temp_size_in_bytes < m * 8 * 4 / 10


@pytest.mark.usefixtures("x64")
def test_blocks_that_overlap_count_each_row_once():
    X, h, rng = problem(rows=70_001)
    y = h + rng.normal(size=len(h))
    assert_allclose(gdjax.solve(X, y).theta, by_qr(X, y), rtol=1e-9)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shards_are_summed_where_they_lie(kind):
    X, h, rng = problem(rows=4000)
    y, weights = 1.0 * (rng.random(4000) < expit(h)), rng.uniform(0.5, 2, 4000)
    mesh = jax.make_mesh((4,), ("rows",), (getattr(jax.sharding.AxisType, kind),))
    placed = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    solve = jax.jit(partial(gdjax.solve, weights=weights, loss="logistic"))
    program = solve.lower(placed, y).compile()
    solution = program(placed, y)
    assert "all-gather" not in program.as_text()
    assert solution.theta.devices() == placed.devices()
    assert_allclose(solution.theta, gdjax.fit(X, y, weights=weights, loss="logistic").theta, 1e-8)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_product_states_the_highest_precision(platform):
    def cost(X, y):
        return gdjax.solve(X, y, degree=2, loss="huber", l1=0.1, l2=0.1, standardize=True).theta[1]

    traced = jax.jit(jax.grad(cost)).trace(jnp.ones((9, 2)), jnp.ones(9))
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot" in line]
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


def test_half_precision_and_integers():
    x = np.arange(8)
    assert_allclose(gdjax.solve(x, 3 * x + 1).theta, [1, 3], rtol=1e-5)
    half = gdjax.solve(jnp.asarray(x, jnp.bfloat16), 3 * x + 1).theta
    assert (half.dtype, half.tolist()) == (jnp.bfloat16, [1, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": np.ones(4)}, "X has 5 rows, but y has 4"),
        ({"X": np.ones((0, 2)), "y": []}, "no rows"),
        ({"X": ["a"] * 5}, "X must be an array of numbers"),
        ({"X": np.ones(5) * 1j}, "real numbers"),
        ({"y": np.ones((5, 2)), "loss": "huber"}, "one target"),
        ({"y": BCOO.fromdense(np.ones(5))}, "y is sparse"),
        ({"l2": -1}, "l2"),
        ({"theta0": [1, 2]}, r"theta0 .*\(3,\)"),
        ({"loss": "hubber"}, "nearest: 'huber'"),
        ({"learning_rate": 0.1, "optimizer": optax.sgd(1)}, "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.solve(**{"X": np.ones((5, 2)), "y": np.ones(5)} | arguments)


@pytest.mark.parametrize("options", [{"degree": 2}, {"loss": "logistic", "l1": 0.01}], ids=str)
def test_it_keeps_to_strict_promotion_and_the_transfer_guard(options):
    X, h, rng = problem()
    y, weights = rng.random(200) < expit(h), rng.integers(0, 3, 200)
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        solution = gdjax.solve(X, y, weights=weights, **options)
    expected = gdjax.fit(X, y, weights=weights, **options).cost
    assert float(solution.cost) == pytest.approx(expected, rel=1e-4)

"""`fit` on arrays: the answer, the textbook iterates, and bad input."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import PolynomialFeatures

import gdjax
from gdjax.data.dataset import Dataset
from tests.oracles import with_ones

x5, y5 = np.arange(1.0, 6), np.array([1, 2, 1.3, 3.75, 2.25])
seeds = st.integers(0, 2**32)


def problem(seed=0, rows=60, columns=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=columns)
    return X, X @ rng.normal(size=columns) + 1 + rng.normal(size=rows)


def test_five_points():
    np.testing.assert_allclose(gdjax.fit(x5, y5).theta, [0.785, 0.425], rtol=1e-15)
    origin = gdjax.fit(x5, y5, intercept=False, theta0=[1])
    assert origin.theta == pytest.approx([35.15 / 55], rel=1e-15)
    assert origin.costs[0] == pytest.approx(1.0515)


def test_five_points_by_the_textbook():
    fit = gdjax.fit(x5, y5, learning_rate=0.05)
    np.testing.assert_allclose(fit.theta, [0.785, 0.425], rtol=1e-8)
    assert fit.converged
    assert len(fit.costs) == fit.steps + 1
    assert fit.costs[0] == pytest.approx(np.mean(y5**2) / 2)


@given(seeds, st.integers(8, 200), st.integers(1, 5), st.booleans())
def test_the_normal_equation_agrees(seed, rows, columns, intercept):
    X, y = problem(seed, rows, columns)
    A = with_ones(X) if intercept else X
    fit = gdjax.fit(X, y, intercept=intercept, record_every=1)
    np.testing.assert_allclose(fit.theta, gdjax.normal_equation(A, y), rtol=1e-8)
    costs = [np.mean((A @ theta - y) ** 2) / 2 for theta in fit.path]
    np.testing.assert_allclose(fit.costs, costs, rtol=1e-10)
    assert fit.cost == fit.costs[-1]


@given(seeds, st.sampled_from([1, 2, 7]), st.booleans())
def test_early_iterates_match_the_closed_form(seed, steps, intercept):
    X, y = problem(seed)
    A = with_ones(X) if intercept else X
    hessian, best = A.T @ A / len(y), np.linalg.lstsq(A, y)[0]
    rate = 1 / np.linalg.norm(hessian, 2)
    decay = np.linalg.matrix_power(np.eye(len(best)) - rate * hessian, steps)
    fit = gdjax.fit(X, y, intercept=intercept, learning_rate=rate, steps=steps)
    np.testing.assert_allclose(fit.theta, best - decay @ best, rtol=1e-9, atol=1e-13)
    assert fit.steps == steps


@given(seeds)
def test_compressed_rows_give_the_iterates_of_the_real_rows(seed):
    X, y = problem(seed, columns=2)
    A, start = PolynomialFeatures(2).fit_transform(X), np.linspace(-1, 1, 6)
    run = {"learning_rate": 1e-3, "steps": 50, "record_every": 5}
    with jax.enable_x64(True):
        plain = gdjax.descend(gdjax.cost, start, A, y, **run)
    fit = gdjax.fit(X, y, degree=2, theta0=start, **run)
    np.testing.assert_allclose(fit.path, plain.path, atol=1e-12)
    np.testing.assert_allclose(fit.costs, plain.costs, rtol=1e-12)
    np.testing.assert_allclose(fit.predict(X), A @ fit.theta, atol=1e-11)


def test_a_large_rate_names_the_limit():
    x = np.linspace(0, 1000, 200)
    with pytest.raises(gdjax.DivergenceError, match=r"5\.98e-06"):
        gdjax.fit(x, 3 * x + 7, learning_rate=0.01)


def test_a_small_rate_names_one_that_works():
    with pytest.warns(gdjax.ConvergenceWarning, match="try learning_rate=0.16"):
        assert not gdjax.fit(x5, y5, learning_rate=1e-7).converged
    assert gdjax.fit(x5, y5, learning_rate=0.16).converged


def test_tol_is_the_textbook_stop():
    with pytest.warns(gdjax.ConvergenceWarning, match="smaller tol"):
        fit = gdjax.fit(x5, y5, learning_rate=0.05, tol=1e-4)
    changes = -np.diff(fit.costs) / fit.costs[:-1]
    assert changes[-1] <= 1e-4 < changes[:-1].min()


def test_no_steps_leave_the_start():
    for rate in (None, 0.01):
        fit = gdjax.fit(x5, y5, theta0=[1, 2], steps=0, learning_rate=rate)
        assert (fit.theta.tolist(), fit.converged) == ([1, 2], False)
        assert fit.cost == pytest.approx(np.mean((1 + 2 * x5 - y5) ** 2) / 2)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.03, momentum=0.9), optax.lbfgs()])
def test_optimizers(optimizer):
    fit = gdjax.fit(x5, y5, optimizer=optimizer)
    np.testing.assert_allclose(fit.theta, [0.785, 0.425], rtol=1e-6)


def test_mini_batches_follow_the_seed():
    X, y = problem(rows=400)
    run = {"learning_rate": 0.02, "steps": 2000, "batch_size": 20}
    first, again, other = (gdjax.fit(X, y, seed=seed, **run) for seed in (1, 1, 2))
    assert first.theta.tolist() == again.theta.tolist() != other.theta.tolist()
    assert first.cost == pytest.approx(np.mean((first.predict(X) - y) ** 2) / 2)
    assert first.cost == pytest.approx(gdjax.fit(X, y).cost, rel=0.1)


def test_terms_are_ordered_and_named():
    X, y = problem(columns=2)
    assert gdjax.fit(X, y, degree=2).names == ("intercept", "x0", "x1", "x0^2", "x0*x1", "x1^2")
    assert gdjax.fit(X, y, degree=0).theta == pytest.approx([y.mean()])
    curved = gdjax.fit(X, y, degree={1: 3})
    assert curved.names == ("intercept", "x0", "x1", "x1^2", "x1^3")
    A = with_ones(np.c_[X, X[:, 1] ** 2, X[:, 1] ** 3])
    np.testing.assert_allclose(curved.theta, np.linalg.lstsq(A, y)[0])
    assert gdjax.fit(X, y, degree={"x0": 0}).names == ("intercept", "x1")


def test_weights_equal_repeated_rows():
    x, y, weights = np.arange(5), np.array([1, 3, 4, 8, 100]), np.array([1, 2, 1, 3, 0])
    fit = gdjax.fit(x, y, weights=weights)
    np.testing.assert_allclose(fit.theta, [0.596774, 2.370968], atol=5e-7)
    np.testing.assert_allclose(fit.theta, gdjax.fit(x.repeat(weights), y.repeat(weights)).theta)
    assert (fit.stderr[0], fit.rows) == (pytest.approx(0.767, abs=5e-4), 4)


def test_an_outlier_of_zero_weight_changes_nothing():
    fit = gdjax.fit([1e200, *x5], [1e200, *y5], weights=[0, 1, 1, 1, 1, 1], degree=2)
    np.testing.assert_allclose(fit.theta, np.polyfit(x5, y5, 2)[::-1])


@pytest.mark.parametrize("options", [{}, {"l1": 0.1}, {"l2": 0.1}, {"learning_rate": 0.1}])
def test_several_targets(options):
    X, y = problem()
    Y = np.column_stack([y, 50 - y**2])
    fit, apart = gdjax.fit(X, Y, **options), [gdjax.fit(X, column, **options) for column in Y.T]
    for name in ("theta", "stderr", "r2", "cov"):
        expected = np.stack([getattr(each, name) for each in apart], axis=-1)
        np.testing.assert_allclose(getattr(fit, name), expected, rtol=1e-6)
    assert fit.cost == pytest.approx(sum(each.cost for each in apart))
    assert fit.predict(X).shape == Y.shape


def test_a_column_of_targets_does_not_broadcast():
    fit = gdjax.fit(x5, y5[:, None])
    np.testing.assert_allclose(fit.theta, [[0.785], [0.425]])
    assert fit.predict(x5).shape == (5, 1)


@pytest.mark.parametrize(
    "form", [np.asfortranarray, jnp.asarray, np.ndarray.tolist, lambda X: X.repeat(2, 1)[:, ::2]]
)
def test_forms_of_array(form):
    X, y = problem(rows=70_001)
    X = X.round() + 100
    expected = np.linalg.lstsq(with_ones(X), y)[0]
    np.testing.assert_allclose(gdjax.fit(form(X), y).theta, expected, rtol=1e-9)


@pytest.mark.parametrize("options", [{}, {"degree": 2}, {"loss": "huber"}, {"learning_rate": 0.1}])
def test_inputs_and_settings_are_left_alone(options):
    X, y = problem()
    weights = np.ones(len(y))
    for array in (X, y, weights):
        array.flags.writeable = False
    fit = gdjax.fit(X, y, weights=weights, **options)
    assert not jax.config.jax_enable_x64
    assert (type(fit.theta), fit.theta.dtype) == (np.ndarray, np.float64)
    copy = pickle.loads(pickle.dumps(fit))
    assert (repr(copy), copy.score(X, y)) == (repr(fit), fit.score(X, y))


def test_twenty_fits_compile_once(caplog):
    def fit_many(numbers):
        for number in numbers:
            X, y = problem(number, rows=50 + 997 * number, columns=11)
            gdjax.fit(X, y)
            gdjax.fit(X, y, learning_rate=0.001 * (1 + number), steps=100)
        return sum("Compiling" in message for message in caplog.messages)

    with jax.log_compiles():
        first = fit_many([0])
        assert 0 < first == fit_many(range(1, 20))


def spoilt(array, at, value):
    array = array.copy()
    array[at] = value
    return array


X, y = problem(rows=100_000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": spoilt(X, (77_777, 2), np.nan)}, "row 77777, column 2 .*NaN"),
        ({"X": spoilt(X, (0, 1), np.inf), "loss": "huber"}, "row 0, column 1 .*infinite"),
        ({"X": spoilt(X, (77_777, 2), np.nan), "loss": "huber"}, "row 77777, column 2 .*NaN"),
        ({"y": spoilt(y, 5, -np.inf)}, "row 5, target 'y'.*infinite"),
        ({"y": np.ma.masked_array(y, np.arange(len(y)) == 4)}, "row 4"),
        ({"weights": spoilt(np.ones(len(y)), 9, -1)}, "row 9, weights"),
        ({"weights": np.zeros(len(y))}, "every weight is 0"),
        ({"y": y[1:]}, "X has 100000 rows, but y has 99999"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"X": X[None]}, "shape"),
        ({"X": X * 1j}, "real numbers"),
        ({"y": None}, "y is missing"),
        ({"y": "price"}, "only a data frame or a file"),
        ({"degree": -1}, "degree"),
        ({"degree": 1.5}, "degree"),
        ({"degree": {"x7": 2}}, "unknown column 'x7'"),
        ({"degree": 0, "intercept": False}, "no terms"),
        ({"X": np.ones((5, 100)), "y": y5, "degree": 10}, "46,897,636,623,981 terms"),
        ({"learning_rate": -0.1}, "learning_rate"),
        ({"l2": -1}, "l2"),
        ({"loss": "hubber"}, "nearest: 'huber'"),
        ({"cov": "HC9"}, "cov must be"),
        ({"theta0": [1, 2]}, r"theta0 .*\(4,\)"),
        ({"batch_size": 5}, "batch_size needs"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.fit(**{"X": X, "y": y} | arguments)


def test_bad_input_to_predict():
    fit = gdjax.fit(X, y)
    with pytest.raises(gdjax.DataError, match="3 input columns, but X has 2"):
        fit.predict(X[:, :2])
    with pytest.raises(gdjax.DataError, match="row 77777, column 2"):
        fit.predict(spoilt(X, (77_777, 2), np.nan))
    assert fit.predict(X[:0]).shape == (0,)


@pytest.mark.parametrize("value", [0, 3, 14.62])
def test_a_constant_target(value):
    fit = gdjax.fit(X[:9], np.full(9, value))
    assert (fit.theta.tolist(), fit.cost, fit.r2) == ([value, 0, 0, 0], 0, 1)


def test_a_fit_of_arrays_predicts_a_file_with_no_names(tmp_path):
    np.savetxt(tmp_path / "new.txt", X[:5])
    fit = gdjax.fit(X, y)
    np.testing.assert_allclose(fit.predict(tmp_path / "new.txt"), with_ones(X[:5]) @ fit.theta)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"steps": np.int8(127)}, {"steps": 127}),
        ({"degree": {np.int64(0): np.int64(2)}}, {"degree": 2}),
        ({"l2": jnp.array(0.5, "float32")}, {"l2": 0.5}),
        ({"l1": np.longdouble(0.25), "seed": np.uint32(2**32 - 1)}, {"l1": 0.25}),
    ],
)
def test_options_may_be_numpy_or_jax_numbers(given, plain):
    assert np.array_equal(gdjax.fit(x5, y5, **given).theta, gdjax.fit(x5, y5, **plain).theta)


@pytest.mark.parametrize(
    "options", [{"seed": jax.random.key(0)}, {"loss": ["huber"]}, {"intercept": np.ones(2)}]
)
def test_an_option_of_the_wrong_type_is_named(options):
    with pytest.raises(gdjax.DataError, match=next(iter(options))):
        gdjax.fit(x5, y5, **options)


def test_predict_blocks_has_the_defaults_of_predict():
    fit = gdjax.fit(x5, y5)
    np.testing.assert_allclose(np.hstack(list(fit.predict_blocks(x5))), [0.785 + 0.425 * x5])
    with pytest.raises(gdjax.DataError, match="level"):
        fit.predict(x5, "mean", None)


def test_the_limit_named_for_batches_is_stable():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 20)), rng.normal(size=500)
    with pytest.raises(gdjax.DivergenceError, match="rates below") as caught:
        gdjax.fit(X, y, batch_size=1, learning_rate=0.2, steps=5000)
    limit = float(str(caught.value).split("below ")[1].split()[0])
    assert limit == pytest.approx(2 / (1 + np.square(X).sum(axis=1).max()), rel=0.01)
    assert gdjax.fit(X, y, batch_size=1, learning_rate=0.99 * limit, steps=5000).cost < 2


def test_the_limit_on_rows_in_memory_is_checked_before_any_pass(monkeypatch):
    monkeypatch.setattr(Dataset, "scan", None)
    monkeypatch.setattr(Dataset, "reduce", None)
    rows = np.broadcast_to(1.0, (2**27, 4))
    with pytest.raises(gdjax.DataError, match="the limit is 536,870,912"):
        gdjax.fit(rows, rows[:, 0], loss="huber", learning_rate=0.1)

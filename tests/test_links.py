"""Losses with a link: gamma, Tweedie and the user's own, against statsmodels and scikit-learn."""

import copy
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_gamma_deviance, r2_score

import gdjax
from gdjax import DataError, Loss, fit, tweedie

ROWS = 500
rng = np.random.default_rng(0)
X, OFFSET, W = rng.normal(size=(ROWS, 3)), rng.normal(size=ROWS), rng.uniform(0.2, 3, ROWS)
Y = np.exp(1 + X @ [0.3, -0.2, 0.1] + OFFSET) * rng.gamma(3, 1 / 3, ROWS)
CLAIMS = Y * (rng.random(ROWS) > 0.3)
A, GIVEN = sm.add_constant(X), {"weights": W, "offset": OFFSET}


def glm(y, columns, power, **options):
    log = sm.families.links.Log()
    families = {2: sm.families.Gamma(log), 3: sm.families.InverseGaussian(log)}
    family = families.get(power) or sm.families.Tweedie(log, power)
    model = sm.GLM(y, columns, family, **options.pop("given", {}))
    return model.fit(tol=1e-12, tol_criterion="params", maxiter=500, **options)


def weighted(y, power, **options):
    return glm(y, A, power, given={"var_weights": W, "offset": OFFSET}, **options)


def own_gamma(h, y):
    return y * jnp.exp(-h) + h


@pytest.mark.parametrize("power", [1.5, 2, 3])
def test_against_statsmodels(power):
    y = CLAIMS if power < 2 else Y
    found, expected = fit(X, y, loss=tweedie(power), **GIVEN), weighted(y, power)
    assert_allclose(found.theta, expected.params, rtol=1e-8)
    assert_allclose(found.stderr, expected.bse, rtol=1e-7)
    assert_allclose([found.dispersion, found.deviance], [expected.scale, expected.deviance])
    assert_allclose(found.predict(X, offset=OFFSET), expected.mu)
    assert_allclose(found.aic, expected.aic if power >= 2 else np.nan)
    robust = fit(X, y, loss=tweedie(power), cov="HC0", **GIVEN)
    assert_allclose(robust.stderr, weighted(y, power, cov_type="HC0").bse, rtol=1e-6)
    assert found.verify(X, y, **GIVEN)
    assert (
        replace(found, theta=found.theta + 1e-4).verify(X, y, **GIVEN)["theta"].verdict == "wrong"
    )


def test_a_power_of_one_is_poisson_with_wider_errors():
    counts = np.rint(CLAIMS)
    quasi, expected = fit(X, counts, loss="tweedie(1)"), sm.GLM(counts, A, sm.families.Poisson())
    expected = expected.fit(scale="X2", tol=1e-13)
    assert_allclose(quasi.theta, expected.params, rtol=1e-7)
    assert_allclose(quasi.stderr, expected.bse, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("power", [1.5, 2])
def test_the_units_of_y_and_of_the_weights_only_move_the_intercept(power, scale):
    expected = weighted(Y, power)
    found = fit(X, Y * scale, loss=tweedie(power), weights=W / 1000, offset=OFFSET)
    assert_allclose(found.theta - [np.log(scale), 0, 0, 0], expected.params, rtol=1e-8)
    assert_allclose(found.stderr, expected.bse, rtol=1e-7)


def test_a_penalty_against_scikit_learn():
    model = TweedieRegressor(power=1.5, alpha=0.3, solver="newton-cholesky", tol=1e-12)
    model.fit(X, CLAIMS, W)
    found = fit(X, CLAIMS, loss="tweedie:1.5", l2=0.3, weights=W)
    assert_allclose(found.theta, [model.intercept_, *model.coef_], rtol=1e-7)


def test_many_levels():
    shop = np.arange(3 * ROWS) % 260
    x, y = np.tile(X[:, 0], 3), np.tile(Y, 3)
    table = pd.DataFrame({"x": x, "shop": [f"{each:03}" for each in shop]})
    found = fit(table, y, loss="gamma", offset=np.tile(OFFSET, 3) + 200)
    columns = np.c_[np.ones(len(x)), x, np.eye(260)[shop, 1:]]
    expected = glm(y, columns, 2, given={"offset": np.tile(OFFSET, 3)})
    assert_allclose(found.theta + 200 * np.eye(261)[0], expected.params, atol=1e-7)
    assert_allclose(found.stderr, expected.bse, rtol=1e-6)
    assert_allclose(found.log_likelihood, expected.llf)


@pytest.mark.parametrize("sparse", [False, True])
def test_solve_has_the_derivative_in_an_offset(sparse):
    """Moving the offset along a column of X moves that column's θ the other way."""
    with jax.enable_x64(True):
        rows = BCOO.fromdense(X) if sparse else X

        def solved(offset):
            solution = gdjax.solve(rows, Y, loss="gamma", weights=W, offset=offset)
            return solution.theta, solution.predict(rows, offset)

        (theta, means), (change, _) = jax.jvp(solved, (OFFSET,), (X[:, 0],))
    expected = weighted(Y, 2)
    assert_allclose(theta, expected.params, rtol=1e-5)
    assert_allclose(means, expected.mu, rtol=1e-5)
    assert_allclose(change, [0, -1, 0, 0], atol=1e-5)


def test_solve_marks_a_y_of_zero_and_needs_the_offset_again():
    both = jax.vmap(lambda y: gdjax.solve(X, y, loss="gamma", offset=OFFSET))(np.stack([Y, CLAIMS]))
    assert_array_equal(both.status == "diverged", [False, True])
    assert_allclose(both.theta[0], glm(Y, A, 2, given={"offset": OFFSET}).params, atol=1e-4)
    with pytest.raises(DataError, match="fitted with an offset"):
        both.predict(X)
    with pytest.raises(DataError, match=r"offset must be a number or have shape \(500,\)"):
        gdjax.solve(X, Y, offset=OFFSET[:9])


def test_an_own_loss_predicts_means(tmp_path):
    found, expected = fit(X, 1e9 * Y, loss=Loss(own_gamma, mean=jnp.exp)), glm(1e9 * Y, A, 2)
    assert_allclose(found.predict(X), expected.mu, rtol=1e-8)
    assert_allclose(found.r2, r2_score(1e9 * Y, expected.mu))
    assert found.verify(X, 1e9 * Y)
    found.save(tmp_path / "own.json")
    for kept in gdjax.load(tmp_path / "own.json"), pickle.loads(pickle.dumps(found)):
        assert_array_equal(kept.predict(X), found.predict(X))


def power_of_two(h):
    return 2**h


def test_any_other_mean_predicts_but_is_not_saved(tmp_path):
    loss = Loss(lambda h, y: own_gamma(h * np.log(2), y), mean=power_of_two)
    found = fit(X, Y, loss=copy.deepcopy(loss))
    assert_allclose(found.predict(X), glm(Y, A, 2).mu, rtol=1e-9)
    assert_array_equal(pickle.loads(pickle.dumps(found)).predict(X), found.predict(X))
    with pytest.raises(DataError, match="cannot keep this loss's mean"):
        found.save(tmp_path / "own.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mean", ["exp", np.exp, lambda h: jnp.exp(h)])
def test_a_known_mean_is_recognised(mean, tmp_path):
    fit(X, Y, loss=Loss(own_gamma, mean)).save(tmp_path / "own.json")
    assert_allclose(gdjax.load(tmp_path / "own.json").predict(X), glm(Y, A, 2).mu, rtol=1e-8)


def test_a_saved_model_keeps_its_loss_and_dispersion(tmp_path):
    for loss, y in (("gamma", Y), (tweedie(1.5), CLAIMS)):
        (found := fit(X, y, loss=loss)).save(tmp_path / "model.json")
        kept = gdjax.load(tmp_path / "model.json")
        assert kept.summary() == found.summary()
        assert kept.dispersion == found.dispersion
        assert kept.score(X, y) == found.score(X, y)
    found = fit(X, Y, loss="gamma")
    assert_allclose(found.score(X, Y).loss, mean_gamma_deviance(Y, found.predict(X)) / 2)


@pytest.mark.parametrize(
    ("loss", "bad", "message"),
    [
        ("gamma", 0, "row 7, target 'y': this loss needs values above 0, not 0"),
        ("tweedie(1.5)", -1, "row 7, target 'y': this loss needs values of 0 or more, not -1"),
        (Loss(own_gamma, "exp", (0, 1e6)), -1, r"row 7, .* from 0 to 1e\+06, not -1"),
        (Loss(own_gamma, "expo"), 1, "unknown mean 'expo'.*exp"),
        (Loss(own_gamma, np.tanh), 1, r"the mean must be a function of \(prediction\)"),
        (Loss(own_gamma, jnp.sum), 1, "the mean must return one value for each row"),
        (Loss(own_gamma, domain=(1, 0)), 1, "domain must be"),
        ("tweedie(0.5)", 1, "power must be 1 or more, not 0.5"),
        ("tweedie(nan)", 1, "power must be 1 or more, not nan"),
        ("tweedie", 1, r"needs one number, as in 'tweedie\(1.5\)'"),
    ],
)
def test_bad_input(loss, bad, message):
    y = np.where(np.arange(ROWS) == 7, bad, Y).astype(np.float32)
    with pytest.raises(DataError, match=message):
        fit(X, y, loss=loss)

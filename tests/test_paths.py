"""Paths of l1 in `select`, against scikit-learn and against `fit` one candidate at a time."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import ElasticNet, LassoCV, lasso_path
from sklearn.model_selection import KFold
from sklearn.preprocessing import PolynomialFeatures

import gdjax
from gdjax.plot.paths import path
from gdjax.selection import auto_l1, validate
from gdjax.selection import lasso_path as following

SHUFFLED = KFold(5, shuffle=True, random_state=0)
TIGHT = {"tol": 1e-14, "max_iter": 10**6}


def problem(rows=120, columns=8):
    """Correlated columns in several units, far from 0, of which half matter."""
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    h = Z[:, ::2] @ rng.normal(size=(columns + 1) // 2)
    return (Z + 5) * rng.uniform(0.5, 3, columns), 10 + h + rng.normal(size=rows)


@pytest.fixture
def tables_only(monkeypatch):
    monkeypatch.delattr(validate, "fit_predictor")


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr("gdjax.selection.select.MOST_COMPACT_TABLED", 0)
    monkeypatch.setattr(auto_l1, "PATH_LENGTH", 3)
    monkeypatch.setattr(auto_l1, "LEAST_SHARE", 0.1)


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize("newton_steps", [following.MOST_STEPS, 0])
def test_an_automatic_path_equals_lasso_cv(monkeypatch, newton_steps):
    monkeypatch.setattr(following, "MOST_STEPS", newton_steps)
    X, y = problem()
    found = gdjax.select(X, y, l1="auto")
    peer = LassoCV(alphas=50, cv=SHUFFLED, **TIGHT).fit(X, y)
    assert_allclose(found.scores.l1, peer.alphas_, rtol=1e-9)
    assert_allclose(found.scores.validation[0, 0], peer.mse_path_, rtol=1e-8)
    assert found.l1 == pytest.approx(peer.alpha_)
    slopes = lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=found.scores.l1, **TIGHT)[1].T
    thetas = np.column_stack([y.mean() - slopes @ X.mean(axis=0), slopes])
    assert_allclose(found.thetas[0, 0], thetas, atol=1e-9)
    assert_array_equal(found.table()["nonzero"], np.count_nonzero(slopes, axis=1))
    assert_array_equal(found.thetas[found.best], gdjax.fit(X, y, l1=found.l1).theta)


@pytest.mark.usefixtures("tables_only")
@pytest.mark.filterwarnings("ignore:Objective did not converge")  # to a tol of 0
@pytest.mark.parametrize("intercept", [True, False])
def test_a_grid_with_weights_and_two_targets_equals_the_elastic_net(intercept):
    X, y = problem(columns=2)
    X, Y, w = X - 5, np.column_stack([y, 30 * np.sin(y)]), np.arange(120.0) % 4
    l2s, l1s = [0, 0.1], [0.01, 0.5, 0, 0.1]
    found = gdjax.select(X, Y, [1, 2], l2s, l1=l1s, weights=w, intercept=intercept)
    assert found.scores.axes == {"degree": (1, 2), "l2": (0, 0.1), "l1": tuple(l1s)} | {
        "fold": (0, 1, 2, 3, 4)
    }
    assert found.names == ("intercept", "x0", "x1", "x0^2", "x0*x1", "x1^2")[1 - intercept :]
    for at in np.ndindex(2, 2, 4):
        A = PolynomialFeatures(at[0] + 1, include_bias=False).fit_transform(X)
        l2, l1 = l2s[at[1]], l1s[at[2]] or 1e-13
        peer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=intercept)
        peer.set_params(tol=0, max_iter=2000)
        train, test = next(SHUFFLED.split(X))
        misses = peer.fit(A[train], Y[train], w[train]).predict(A[test]) - Y[test]
        peer.fit(A, Y, w)
        error = np.average(misses**2, 0, w[test]).mean()
        assert found.scores.validation[at][0] == pytest.approx(error, rel=1e-8)
        theta = np.vstack([peer.intercept_ * np.ones(2), peer.coef_.T, np.zeros((5 - len(A.T), 2))])
        assert_allclose(found.thetas[at], theta[1 - intercept :], atol=1e-8)


def test_one_l1_adds_no_axis_and_a_list_of_one_does():
    X, y = problem()
    lone, listed = (gdjax.select(X, y, 1, [0, 1], l1=l1) for l1 in (np.array(0.1), [0.1]))
    assert (lone.scores.validation.shape, lone.thetas.shape) == ((1, 2, 5), (1, 2, 9))
    assert list(lone.table()) == ["degree", "l2", "train", "validation", "validation_sd", "best"]
    assert_array_equal(listed.scores.validation[:, :, 0], lone.scores.validation)
    assert_array_equal(listed.thetas[:, :, 0], lone.thetas)
    assert lone.l1 == listed.l1 == 0.1


@pytest.mark.parametrize("l2", [0, 2**-10])
def test_thetas_of_raw_powers_of_years_equal_fits(l2):
    x = 1970.0 + np.arange(72)
    y = np.sin(x / 9) + 0.1 * np.random.default_rng(1).normal(size=72)
    found = gdjax.select(x, y, [1, 4, 10], l2)
    for thetas, degree in zip(found.thetas, found.degrees, strict=True):
        theta = gdjax.fit(x, y, degree=degree, l2=l2).theta
        assert_allclose(thetas[0], np.pad(theta, (0, 10 - degree)), rtol=1e-6)


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize("case", ["wide", "repeated"])
def test_dependent_columns_meet_the_optimality_conditions(case):
    X, y = problem(30, 300) if case == "wide" else problem()
    X = X if case == "wide" else np.column_stack([X, X[:, :3], np.full(len(X), 3.0)])
    found = gdjax.select(X, y, l1="auto")
    l1, thetas = np.array(found.scores.l1)[:, None], found.thetas[0, 0]
    assert l1[-1] / l1[0] == pytest.approx(1e-2 if case == "wide" else 1e-3)
    downhill = (y - thetas[:, :1] - thetas[:, 1:] @ X.T) @ X / len(X) / l1
    signs = np.sign(thetas[:, 1:])
    assert_allclose(downhill, np.where(signs, signs, downhill.clip(-1, 1)), atol=1e-8)


@pytest.mark.usefixtures("short")
@pytest.mark.parametrize(
    ("loss", "form", "options"),
    [
        ("squared", "frame", {"standardize": True}),
        ("squared", "array", {"standardize": True, "intercept": False}),
        ("squared", "sparse", {}),
        ("logistic", "frame", {"standardize": True}),
        ("logistic", "sparse", {"intercept": False}),
        ("poisson", "array", {"offset": np.arange(120) % 3 / 4}),
    ],
)
def test_a_path_starts_where_the_last_slope_leaves(loss, form, options):
    (X, y), rng = problem(columns=3), np.random.default_rng(1)
    w, kind = 1.0 + np.arange(120) % 3, np.arange(120) % 4
    y = {"logistic": 1.0 * (y > 10), "poisson": np.floor(abs(y))}.get(loss, y + kind)
    given = X
    if form == "frame":
        given = pd.DataFrame(X, columns=[*"abc"]).assign(kind=np.array([*"pqrs"])[kind], y=y)
        X = np.column_stack([X, np.eye(4)[kind, 1:]])
    if form == "sparse":
        X = np.column_stack([X, rng.random((120, 300)) < 0.03])
        given = sparse.csr_array(X)
    options = options | {"loss": loss, "weights": w}
    rows = given, "y" if form == "frame" else y
    found = gdjax.select(*rows, l1="auto", folds=2, **options)

    first, thetas = int(found.fit.intercept), found.thetas[0, 0]
    assert not thetas[0, first:].any()
    assert thetas[1, first:].any()
    h = first * thetas[0, 0] + options.get("offset", 0)
    scores = {"logistic": expit(h) - y, "poisson": np.exp(h) - y}
    gradient = w * scores.get(loss, h - y) @ X / w.sum()
    spreads = np.cov(X.T, aweights=w, ddof=0).diagonal() ** 0.5 if "standardize" in options else 1
    assert found.scores.l1[0] == pytest.approx(abs(gradient / spreads).max(), rel=1e-6)
    for l1, theta in zip(found.scores.l1[1:], thetas[1:], strict=True):
        assert_allclose(theta, gdjax.fit(*rows, l1=l1, **options).theta, rtol=1e-5, atol=1e-6)
    alone = gdjax.select(*rows, l1=l1, folds=2, **options)
    assert_allclose(found.scores.validation[:, :, -1], alone.scores.validation, rtol=1e-6)


def test_a_stream_is_read_once_for_a_whole_path_and_then_for_the_refit():
    (X, y), calls = problem(), []

    def batches():
        calls.append(1)
        return ((X[at : at + 50], y[at : at + 50]) for at in range(0, len(X), 50))

    found = gdjax.select(batches, l1="auto")
    passes = len(calls)
    gdjax.fit(batches, l1=found.l1)
    assert passes == 1 + (len(calls) - passes)
    assert_allclose(found.thetas, gdjax.select(X, y, l1="auto").thetas, atol=1e-9)


def test_a_set_rate_starts_every_candidate_afresh():
    (X, y), options = problem(), {"learning_rate": 1e-3, "steps": 5}
    found = gdjax.select(X, y, l1=[1, 2], folds=2, **options)
    assert_allclose(found.thetas[0, 0], [gdjax.fit(X, y, l1=l1, **options).theta for l1 in (1, 2)])


def test_ties_go_to_the_larger_l1_and_a_constant_target_has_nothing_to_penalise():
    X, y = problem()
    assert gdjax.select(X, y, l1=[1e4, 1e6, 1e5]).l1 == 1e6
    assert gdjax.select(X, np.ones(len(X)), l1="auto").scores.l1 == (0,)


def test_prints_pickles_and_draws():
    X, y = problem(columns=3)
    frame = pd.DataFrame(X, columns=["_a", "$b$", "c"]).assign(y=y)
    found = gdjax.select(frame, "y", l1=[0.5, 0.2, 1])
    assert "l1 = 0.2\nthat is the least l1 tried" in repr(found)
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)
    ax = found.plot()
    lines = {line.get_label().strip(): line for line in ax.lines}
    assert "_a" in [text.get_text().strip() for text in ax.get_legend().get_texts()]
    assert_array_equal(lines["_a"].get_data(), [[1, 0.5, 0.2], found.thetas[0, 0, [2, 0, 1], 1]])
    errors = found.table()["validation"][[2, 0, 1]]
    assert_allclose(ax.figure.axes[1].lines[-1].get_ydata(), errors)
    ridge = path(gdjax.select(frame, "y", l2=[0, 0.1, 1]), ax=pyplot.figure().add_subplot())
    assert (ridge.get_xlabel(), ridge.get_xscale(), len(ridge.figure.axes)) == ("l2", "symlog", 1)
    with pytest.raises(gdjax.DataError, match="there is no path"):
        path(gdjax.select(frame, "y"))
    pyplot.close("all")


@pytest.mark.parametrize(
    ("l1", "message"),
    [
        ("path", "a list of numbers or 'auto'"),
        ([], "one value or more"),
        (None, "one value or more"),
        ([0.1, -1], "l1 must be finite"),
    ],
)
def test_bad_paths(l1, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.select(*problem(), l1=l1)

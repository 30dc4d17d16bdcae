import pickle
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn import datasets, metrics
from sklearn.linear_model import LogisticRegression

import gdjax
from gdjax import DataError, RankWarning, fit
from tests.oracles import with_ones

WORDS = np.array(["bus", "car", "rail", "walk"])


def made(rows=600, columns=3, classes=4, seed=0):
    """Columns that are uncentred, correlated and of unlike sizes."""
    rng = np.random.default_rng(seed)
    plain = rng.normal(size=(rows, columns))
    h = plain @ rng.normal(size=(columns, classes)) / np.sqrt(columns)
    X = (plain + plain[:, :1] + 5) * np.geomspace(0.1, 30, columns)
    return X, (h + rng.gumbel(size=h.shape)).argmax(axis=1), rng.integers(1, 4, rows)


def gradient(model, A, y, weights=None):
    """Of the mean loss, by hand."""
    gaps = softmax(A @ model.theta, axis=1) - np.eye(model.theta.shape[1])[y]
    weights = np.ones(len(y)) if weights is None else weights
    return A.T @ (gaps * weights[:, None]) / weights.sum()


@pytest.mark.parametrize(
    ("rows", "weighted", "intercept"),
    [(600, False, True), (600, True, True), (600, False, False), (40_000, False, True)],
)
def test_matches_statsmodels(rows, weighted, intercept):
    X, y, weights = made(rows)
    weights = weights if weighted else None
    ours = fit(X, WORDS[y], loss="multinomial", weights=weights, intercept=intercept)
    copies, A = weights if weighted else 1, with_ones(X) if intercept else X
    peer = sm.MNLogit(y.repeat(copies), A.repeat(copies, axis=0)).fit(tol=1e-12, disp=0)
    assert ours.converged
    assert ours.classes == tuple(WORDS)
    assert not ours.theta[:, 0].any()
    assert_allclose(ours.theta[:, 1:], peer.params, rtol=1e-8)
    assert_allclose(ours.stderr[:, 1:], peer.bse, rtol=2e-6)
    assert_allclose(ours.predict(X), peer.predict(A), rtol=1e-8)
    assert_allclose([ours.log_likelihood, ours.mcfadden_r2], [peer.llf, peer.prsquared], rtol=1e-6)
    assert_allclose(ours.aic, 2 * peer.params.size - 2 * peer.llf)


@pytest.mark.parametrize(
    ("shape", "stored"),
    [((600, 3, 4), np.asarray), ((3000, 60, 20), np.asarray), ((900, 300, 3), sparse.csr_array)],
)
@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_l2_matches_scikit_learn(shape, stored):
    X, y, weights = made(*shape)
    X = X / X.std(axis=0) - 3 if stored is np.asarray else (np.quantile(X, 0.9, axis=0) < X) * 1.0
    ours = fit(stored(X), y, loss="multinomial", l2=0.01, weights=weights)
    peer = LogisticRegression(C=100 / weights.sum(), solver="newton-cg", tol=1e-12)
    peer.fit(X, y, weights)
    assert ours.converged
    assert_allclose(ours.theta[1:].T, peer.coef_, atol=1e-6)
    assert_allclose(ours.predict(stored(X)), peer.predict_proba(X), atol=1e-6)
    assert ours.costs[0] == pytest.approx(np.log(shape[2]))


@pytest.mark.parametrize("shape", [(600, 8, 3), (600, 8, 4), (2000, 150, 7)])
def test_l1_meets_its_optimality_conditions(shape):
    X, y, _ = made(*shape)
    ours = fit(X, y, loss="multinomial", l1=0.02, standardize=True)
    pulls = gradient(ours, with_ones(X), y)
    scaled, slopes = pulls[1:] / X.std(axis=0)[:, None], ours.theta[1:]
    assert ours.converged
    assert 0 < np.count_nonzero(slopes) < slopes.size
    assert abs(pulls[0]).max() < 1e-7
    assert_allclose(scaled[slopes != 0], -0.02 * np.sign(slopes[slopes != 0]), atol=1e-6)
    assert abs(scaled[slopes == 0]).max() < 0.02 + 1e-6


def test_every_kind_of_source_and_a_saved_model(tmp_path):
    X, y, _ = made()
    expected = fit(X, y, loss="multinomial")
    frame = pd.DataFrame(X, columns=list("abc")).assign(mode=WORDS[y])
    frame.to_csv(tmp_path / "words.csv", index=False)
    frame.assign(mode=y * 5).to_csv(tmp_path / "numbers.csv", index=False)
    order = np.array_split(y.argsort(), 5)  # so that no batch has every class
    fits = [
        fit(frame, "mode", loss="multinomial"),
        fit(tmp_path / "words.csv", "mode", loss="multinomial"),
        fit(lambda: ((X[at], WORDS[y[at]]) for at in order), loss="multinomial"),
        fit(X, y, loss="multinomial", device=jax.devices()),
        fit(tmp_path / "numbers.csv", "mode", loss="multinomial"),
    ]
    for found in fits:
        assert_allclose(found.theta, expected.theta, rtol=1e-8)
    assert (fits[1].classes, fits[4].classes) == (tuple(WORDS), (0, 5, 10, 15))
    fits[0].save(tmp_path / "model.json")
    for copy in (gdjax.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fits[0]))):
        assert_array_equal(copy.predict(frame), fits[0].predict(frame))
        assert str(copy.summary()) == str(fits[0].summary())
        assert copy.score(frame).accuracy == copy.score(X, WORDS[y]).accuracy
    text = str(fits[0].summary())
    assert "mode = car, against bus" in text
    assert f"McFadden's R² = {expected.mcfadden_r2:.6g}" in text
    assert pd.DataFrame(fits[0].table())["class"].tolist() == list(WORDS.repeat(4))


def test_categories_powers_and_dependent_columns():
    X, y, _ = made(4000)
    frame = pd.DataFrame({"x": X[:, 0], "town": (np.arange(4000) % 20).astype(str), "y": y})
    ours = fit(frame, "y", loss="multinomial", degree=3)
    A = np.column_stack([X[:, :1] ** [0, 1, 2, 3], pd.get_dummies(frame.town)])
    assert abs(A.T @ (ours.predict(frame) - np.eye(4)[y])).max() < 1e-6

    with pytest.warns(RankWarning, match="rank 4 of 5"):
        twice = fit(X[:, [0, 1, 2, 0]], y, loss="multinomial")
    once = fit(X, y, loss="multinomial")
    assert_allclose(twice.theta[[1, 4]], once.theta[[1, 1]] / 2, rtol=1e-7)
    assert_allclose(twice.stderr[2:4], once.stderr[2:4], rtol=1e-7)


def test_a_set_rate_takes_the_textbook_steps():
    X, y, _ = made()
    A, theta = with_ones(X), np.zeros((4, 4))
    for _ in range(7):
        theta -= 1e-5 * A.T @ (softmax(A @ theta, axis=1) - np.eye(4)[y]) / len(y)
    ours = fit(X, y, loss="multinomial", learning_rate=1e-5, steps=7, record_every=7)
    assert_allclose(ours.path[-1], theta, rtol=1e-10)
    assert_allclose(ours.predict(X), softmax(A @ theta, axis=1), rtol=1e-10)
    assert not ours.converged


@pytest.mark.parametrize("table", [False, True])
def test_yes_and_no_for_the_logistic_loss(table):
    X, y, weights = made(classes=2)
    X = X.round()  # so that predictions tie
    words = np.array(["no", "yes"])[y]
    rows = pd.DataFrame(X).assign(said=words) if table else X
    ours = fit(rows, "said" if table else words, loss="logistic")
    peer = sm.Logit(y, with_ones(X)).fit(tol=1e-12, disp=0)
    assert ours.classes == ("no", "yes")
    assert_allclose(ours.theta, peer.params, rtol=1e-8)
    assert_allclose(ours.mcfadden_r2, peer.prsquared, rtol=1e-7)
    found, chances = ours.score(rows, None if table else words, weights), ours.predict(rows)
    assert_allclose(found.auc, metrics.roc_auc_score(y, chances, sample_weight=weights), rtol=1e-6)
    assert_allclose(found.accuracy, np.average((chances > 0.5) == y, weights=weights))
    assert_allclose(found.r2, metrics.r2_score(y, chances, sample_weight=weights))


def test_score_of_many_classes():
    X, y, weights = made()
    ours = fit(X[:300], y[:300], loss="multinomial")
    found, chances = ours.score(X, y, weights), ours.predict(X)
    assert_allclose(found.accuracy, np.average(chances.argmax(axis=1) == y, weights=weights))
    assert_allclose(found.loss, metrics.log_loss(y, chances, sample_weight=weights))
    assert np.isnan(found.auc)
    with pytest.raises(DataError, match=r"row 0, target 'y': the fit saw no class 9"):
        ours.score(X, np.append(9, y[1:]))


@pytest.mark.parametrize("loss", ["logistic", "poisson", "multinomial"])
@pytest.mark.parametrize(("level", "levels"), [("t0", 5), ("t3", 5), ("t3", 30)])
def test_a_level_that_separates_is_named(loss, level, levels):
    X, y, _ = made(6000, classes=3 if loss == "multinomial" else 2)
    frame = pd.DataFrame({"x": X[:, 0], "town": [f"t{i % levels}" for i in range(6000)], "y": y})
    frame.loc[frame.town == level, "y"] = 0
    with pytest.raises(
        DataError, match=f"{6000 // levels:,} rows where 'town' is '{level}'.*Leave"
    ):
        fit(frame, "y", loss=loss)
    assert fit(frame[frame.town != level], "y", loss=loss).converged


def test_a_class_that_is_separable_is_named():
    iris = datasets.load_iris()
    names = iris.target_names[iris.target]
    with pytest.raises(DataError, match=r"class 'setosa' is separable.*Leave out the rows"):
        fit(iris.data, names, loss="multinomial")
    assert fit(iris.data[50:], names[50:], loss="multinomial").converged
    assert fit(iris.data, names, loss="multinomial", l2=1e-8).converged


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (["a"] * 50, {}, "only one class, 'a'"),
        (np.arange(50) / 7, {}, "do not look like classes"),
        ([1, 2, np.nan, 1, 2] * 10, {}, "row 2 has none"),
        (list("abcab") * 10, {"loss": "logistic"}, 'use loss="multinomial"'),
        (list("abcab") * 10, {"offset": np.ones(50)}, "takes no offset"),
    ],
)
def test_bad_labels(y, options, message):
    with pytest.raises(DataError, match=message):
        fit(np.arange(50.0), y, **{"loss": "multinomial"} | options)


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.01, "degree": 2}, {"l1": 0.01, "degree": 2, "standardize": True}],
    ids=str,
)
def test_solve_and_verify_agree_with_fit(options):
    X, y, weights = made(columns=2, classes=3)
    expected = fit(X, y, loss="multinomial", weights=weights, **options)
    with jax.enable_x64(True):
        found = gdjax.solve(X, y, loss="multinomial", weights=weights, **options)
        assert found.converged
        assert_allclose(found.predict(X), expected.predict(X), atol=1e-7)
    assert_allclose(found.theta, expected.theta, rtol=1e-5, atol=1e-8)
    assert expected.verify(X, y, weights=weights)
    assert expected.verify(X, y).verdict == "wrong"
    moved = replace(expected, theta=expected.theta * (1 + 1e-4))
    assert moved.verify(X, y, weights=weights)["theta"].verdict == "wrong"


def test_solve_is_differentiable_and_takes_sparse_rows():
    X, y, _ = made(classes=3)
    X = X / X.std(axis=0) - 3

    def slope(l2, X, marks):
        return gdjax.solve(X, marks, loss="multinomial", l2=l2).theta[1, 0]

    ends = [fit(X, y, loss="multinomial", l2=l2).theta[1, 0] for l2 in (0.0999, 0.1001)]
    with jax.enable_x64(True):
        for rows in (X, BCOO.fromdense(X)):
            value, change = jax.jit(jax.value_and_grad(slope))(0.1, rows, np.eye(3)[y])
            assert_allclose([value, change], [np.mean(ends), np.diff(ends)[0] / 2e-4], rtol=1e-5)


def test_solve_in_float32_and_on_separable_rows():
    X, y, _ = made(150, classes=3)
    found = gdjax.solve(np.float32(X), y, loss="multinomial")
    assert found.converged
    assert_allclose(found.predict(X), fit(X, y, loss="multinomial").predict(X), atol=1e-3)
    iris = datasets.load_iris()
    assert not gdjax.solve(np.float32(iris.data[:, 1:]), iris.target, loss="multinomial").converged

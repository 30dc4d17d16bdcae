import math
import pickle
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, LeaveOneGroupOut, TimeSeriesSplit
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures

import gdjax
from gdjax.selection import folds, validate

SHUFFLED = KFold(5, shuffle=True, random_state=0)


def problem(rows=103, columns=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 3, size=(rows, columns))
    return X, np.sin(2 * X[:, 0]) + X[:, -1] + 0.2 * rng.normal(size=rows)


def expected(splits, degrees, penalties, errors):
    """errors(degree, l2, train, test) for every case, as (2, degree, l2, fold)."""
    splits = list(splits)
    found = [[[errors(d, l2, *split) for split in splits] for l2 in penalties] for d in degrees]
    return np.moveaxis(found, -1, 0)


def by_sklearn(X, y, weights=None, l1=0, standardize=False, intercept=True):
    w = np.ones(len(X)) if weights is None else weights

    def errors(degree, l2, train, test):
        A = PolynomialFeatures(degree, include_bias=False).fit_transform(X)
        if standardize:
            spreads = np.sqrt(np.cov(A[train].T, aweights=w[train], ddof=0).diagonal())
            A = A / np.where(spreads > 0, spreads, 1)
        model = Ridge(l2 * w[train].sum(), solver="svd")
        if l1:
            model = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-14, max_iter=10**6)
        model.set_params(fit_intercept=intercept).fit(A[train], y[train], w[train])
        squares = np.square(model.predict(A) - y)
        return [np.average(squares[at], 0, w[at]).mean() for at in (train, test)]

    return errors


def by_fractions(x, y, intercept=True):
    x, y = (np.array([Fraction(value) for value in each.tolist()]) for each in (x, y))

    def errors(degree, l2, train, test):
        powers = np.arange(0 if intercept else 1, degree + 1)
        A = np.array([x ** int(power) for power in powers]).T
        ridge = np.diag([Fraction(l2) * len(train) * int(power > 0) for power in powers])
        work = np.column_stack([A[train].T @ A[train] + ridge, A[train].T @ y[train]])
        for i in range(len(work)):
            pivot = work[i] / work[i, i]
            work -= np.outer(work[:, i], pivot)
            work[i] = pivot
        squares = (A @ work[:, -1] - y).astype(float) ** 2
        return squares[train].mean(), squares[test].mean()

    return errors


def by_fit(X, y, **options):
    def errors(degree, l2, train, test):
        fit = gdjax.fit(X[train], y[train], degree=degree, l2=l2, **options)
        return [np.mean((fit.predict(X[at]) - y[at]) ** 2) for at in (train, test)]

    return errors


def both(result):
    return np.stack([result.scores.train, result.scores.validation])


@pytest.fixture
def tables_only(monkeypatch):
    monkeypatch.delattr(validate, "fit_predictor")


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"weights": np.arange(103.0) % 4, "standardize": True},
        {"intercept": False, "standardize": True},
        {"l1": 0.02},
        {"l1": 0.02, "intercept": False, "standardize": True},
    ],
    ids="-".join,
)
def test_scores_equal_scikit_learns(options):
    X, y = problem()
    degrees, penalties = [1, 2, 3], [0, 0.01, 1]
    result = gdjax.select(X, y, degrees, penalties, **options)
    truth = expected(SHUFFLED.split(X), degrees, penalties, by_sklearn(X, y, **options))
    assert_allclose(both(result), truth, rtol=1e-9)
    means = truth[1].mean(axis=2)  # l1 can leave two degrees with the same model, and so tied
    i, j = np.argwhere(means <= means.min() * (1 + 1e-9))[0]
    assert (result.degree, result.l2) == (degrees[i], penalties[j])
    refitted = gdjax.fit(X, y, degree=result.degree, l2=result.l2, **options)
    assert_array_equal(result.fit.theta, refitted.theta)


@given(st.integers(20, 300), st.integers(1, 6), st.integers(2, 9), st.integers(0, 2**31 - 999))
def test_any_count_and_seed_give_the_folds_of_kfold(rows, columns, count, seed):
    X, y = problem(rows, columns, seed)
    Y = np.column_stack([y, 1e3 * y**2])
    splits = KFold(count, shuffle=True, random_state=seed).split(X)
    result = gdjax.select(X, Y, [1, 2], 0.1, count, seed=seed)
    assert_allclose(both(result), expected(splits, [1, 2], [0.1], by_sklearn(X, Y)), rtol=1e-9)


def test_labels_forward_folds_and_device_arrays():
    X, y = problem()
    labels = np.array(["b", "c", "a"])[np.arange(103) % 3]
    with jax.enable_x64(True):
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        spread = jax.device_put(X, jax.NamedSharding(mesh, jax.P()))
    for kind, splitter in ((labels, LeaveOneGroupOut()), ("forward", TimeSeriesSplit())):
        groups = None if isinstance(kind, str) else labels
        truth = expected(splitter.split(X, y, groups), [1, 2], [0.1], by_sklearn(X, y))
        assert_allclose(both(gdjax.select(X, y, [1, 2], [0.1], kind)), truth, rtol=1e-9)
    assert_allclose(both(gdjax.select(spread, y, [1, 2], [0.1], kind)), truth, rtol=1e-9)
    axes = gdjax.select(X, y, [1, 2], [0.1], labels).scores.axes
    assert axes == {"degree": (1, 2), "l2": (0.1,), "fold": ("a", "b", "c")}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("years", {}),
        ("years", {"intercept": False}),
        ("years", {"folds": "forward"}),
        ("outlier", {}),
        ("nearly exact", {}),
    ],
)
def test_hard_problems_equal_exact_arithmetic(case, options):
    rng = np.random.default_rng(1)
    x = 1970.0 + np.arange(72)
    y = np.sin(x / 9) + 0.1 * rng.normal(size=72)
    if case == "outlier":
        x[5] = 3000
    if case == "nearly exact":
        y = ((x - 2000) / 30) ** 3 + 1e-8 * rng.normal(size=72)
    splits = (TimeSeriesSplit() if "folds" in options else SHUFFLED).split(x)
    degrees, penalties = [1, 4, 10], [0, 2**-10]
    truth = expected(splits, degrees, penalties, by_fractions(x, y, "intercept" not in options))
    scores = both(gdjax.select(x, y, degrees, penalties, **options))
    assert_allclose(np.sqrt(scores), np.sqrt(truth), rtol=1e-8, atol=1e-13 * y.std())


@pytest.mark.filterwarnings("ignore::gdjax.RankWarning")
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"intercept": False}], ids="-".join)
@pytest.mark.parametrize("case", ["sum", "rare", "constant", "few rows"])
def test_dependent_columns_score_as_fit_does(case, options):
    X, y = problem(12 if case == "few rows" else 60)
    rare = np.arange(len(X)) == 7
    extra = {"rare": rare, "constant": 5.0 + rare, "few rows": y}.get(case, X[:, 0] + X[:, 1])
    X = np.column_stack([X, np.cos(extra) if case == "few rows" else extra])
    truth = expected(SHUFFLED.split(X), [1, 2, 3], [0, 0.01], by_fit(X, y, **options))
    result = gdjax.select(X, y, [1, 2, 3], [0, 0.01], **options)
    assert_allclose(both(result), truth, rtol=1e-8, atol=1e-20)


@pytest.mark.usefixtures("tables_only")
def test_standardize_leaves_alone_a_product_that_is_zero_in_training():
    X, y = problem(60)
    X = np.column_stack([np.arange(60) <= 20, np.arange(60) >= 20]) * (4 + X)
    truth = expected(SHUFFLED.split(X), [2], [0.01], by_sklearn(X, y, standardize=True))
    assert_allclose(both(gdjax.select(X, y, 2, 0.01, standardize=True)), truth, rtol=1e-9)


def test_a_penalty_settles_columns_that_are_dependent_to_the_rounding_of_float32():
    X, y = problem(60)
    X = np.column_stack([X, X.sum(axis=1)]).astype(np.float32)
    truth = expected(SHUFFLED.split(X), [1, 3], [0.01], by_sklearn(X.astype(float), y))
    assert_allclose(both(gdjax.select(X, y, [1, 3], 0.01)), truth, rtol=1e-8)


@pytest.mark.usefixtures("tables_only")
def test_per_column_degrees_beside_crossed_ones():
    X, y = problem()
    degrees = [0, {0: 5}, 2, {0: 3, 1: 0}]
    result = gdjax.select(X, y, degrees, [0, 0.1])
    assert_allclose(both(result), expected(SHUFFLED.split(X), degrees, [0, 0.1], by_fit(X, y)))
    assert result.degree == {0: 5}


@pytest.mark.parametrize("options", [{}, {"steps": 100}, {"folds": "forward"}], ids="-".join)
def test_rows_of_a_category_that_training_lacks_are_left_out_and_counted(options):
    X, y = problem(60, 1)
    kind = np.array(["m", "n"])[np.arange(60) % 2]
    kind[[25, 47]] = "a", "z"  # one would be the reference level
    y = y + (kind == "n")

    def errors(degree, l2, train, test):
        encoder = OneHotEncoder(drop="first", sparse_output=False).fit(kind[train, None])
        known = np.isin(kind, kind[train])
        indicators = encoder.transform(np.where(known, kind, "m")[:, None])
        A = np.column_stack([X ** np.arange(1, degree + 1), indicators])
        return by_sklearn(A, y)(1, l2, train, test[known[test]])

    frame = pd.DataFrame({"x": [*X[:, 0], math.nan], "kind": [*kind, "m"], "y": [*y, 0]})
    result = gdjax.select(frame, "y", [1, 3], [0, 0.1], **options)
    splits = (TimeSeriesSplit() if "folds" in options else SHUFFLED).split(X)
    assert_allclose(both(result), expected(splits, [1, 3], [0, 0.1], errors), rtol=1e-9)
    assert (result.unseen.sum(), result.left_out, result.fit.rows) == (2, 3, 60)
    assert "2 left out for a category" in repr(result)


def test_a_fold_with_nothing_to_validate_on_does_not_count():
    X, y = problem(30, 1)
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "fold": np.arange(30) % 3, "g": np.arange(30) % 5})
    frame["kind"] = np.where(frame.fold == 0, "only", "other")
    result = gdjax.select(frame, "y", [1, 2], folds="fold", features=["x", "kind"], cov="g")
    assert result.unseen.tolist() == [10, 0, 0]
    assert np.isnan(result.scores.validation[..., 0]).all()
    assert_allclose(result.table()["validation"], result.scores.validation[:, 0, 1:].mean(axis=1))
    refitted = gdjax.fit(frame, "y", degree=result.degree, features=["x", "kind"], cov="g")
    assert_array_equal(result.fit.stderr, refitted.stderr)


def test_a_file_that_is_not_long_has_the_folds_of_the_array(tmp_path):
    X, y = problem()
    pd.DataFrame(X, columns=["a", "b"]).assign(y=y).to_csv(tmp_path / "rows.csv", index=False)
    result = gdjax.select(tmp_path / "rows.csv", "y", [1, 2])
    assert_allclose(both(result), both(gdjax.select(X, y, [1, 2])), rtol=1e-12)


@pytest.mark.usefixtures("tables_only")
def test_a_long_stream_is_scored_in_one_pass_whatever_its_blocks(monkeypatch):
    monkeypatch.setattr(folds, "HELD_CELLS", 2**16)
    X, y = problem(200_000)
    calls = []

    def batches(size):
        calls.append(size)
        return ((X[at : at + size], y[at : at + size]) for at in range(0, len(X), size))

    results = [gdjax.select(lambda n=n: batches(n), degrees=[1, 2], l2=0.1) for n in (999, 10**5)]
    assert calls == [999, 999, 10**5, 10**5]  # the second is the refit
    random, labels = np.random.RandomState(0), np.empty((13, folds.WINDOW), int)
    for window in labels:
        for fold, (_, test) in enumerate(KFold(shuffle=True, random_state=random).split(window)):
            window[test] = fold
    splits = LeaveOneGroupOut().split(X, y, labels.ravel()[: len(X)])
    truth = expected(splits, [1, 2], [0.1], by_sklearn(X, y))
    for result in results:
        assert_allclose(both(result), truth, rtol=1e-10)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_another_loss_is_scored_by_its_mean():
    X, y = problem()
    y = 1.0 * (y > 1)

    def errors(degree, l2, train, test):
        A = PolynomialFeatures(degree, include_bias=False).fit_transform(X)
        model = LogisticRegression(C=1 / (l2 * len(train)), solver="newton-cholesky", tol=1e-12)
        model.fit(A[train], y[train])
        return [log_loss(y[at], model.predict_proba(A[at])) for at in (train, test)]

    result = gdjax.select(X, y, [1, 2], 0.05, loss="logistic")
    assert_allclose(both(result), expected(SHUFFLED.split(X), [1, 2], [0.05], errors), rtol=1e-7)


def test_textbook_runs_are_scored_and_one_that_diverges_loses():
    X, y = problem(100)
    options = {"learning_rate": 0.1, "steps": 10}
    with pytest.warns(gdjax.ConvergenceWarning, match="6 fits failed.*stable rate"):
        result = gdjax.select(X, y, [1, 4], **options)
    truth = expected(SHUFFLED.split(X), [1], [0], by_fit(X, y, **options))
    assert_allclose(both(result)[:, :1], truth, rtol=1e-10)
    assert result.table()["validation"][1] == np.inf
    with pytest.raises(gdjax.DivergenceError):
        gdjax.select(X, y, [4], **options)


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize("offset", [0, 1e9])
def test_ties_go_to_the_simpler_model(offset):
    x = problem(200, 1)[0][:, 0]
    assert gdjax.select(x, offset + x - 0.3 * x**2, range(8, 0, -1)).degree == 2
    flat = gdjax.select(x, np.full(200, offset + 0.1), [3, 0, 1], [0, 1, 0.5])
    assert (flat.degree, flat.l2) == (0, 1)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_errors_that_float64_cannot_hold_are_refused(unit):
    X, y = problem()
    with pytest.raises(gdjax.DataError, match="too extreme to square"):
        gdjax.select(X, y * unit, [1, 2])


def test_prints_and_pickles():
    X, y = problem()
    frame = pd.DataFrame({"<b>": X[:, 0], "y": y})
    result = gdjax.select(frame, "y", [1, {"<b>": 3}], [0, 10])
    assert pd.DataFrame(result.table()).query("best").degree.tolist() == ["<b>: 3"]
    assert "best: degree (<b>: 3), l2 = 0" in repr(result)
    assert result._repr_html_().count("&lt;b&gt;") == 3
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"degree": 2}, "nearest: 'degrees'"),
        ({"standardise": True}, "nearest: 'standardize'"),
        ({"degrees": []}, "one value or more"),
        ({"degrees": [1, 2.5]}, "degree must be an integer"),
        ({"l2": [0, -1]}, "l2 must be finite"),
        ({"folds": 1}, "folds must be from 2"),
        ({"folds": 104}, "at most 103"),
        ({"folds": "backward"}, "a count, 'forward' or a label"),
        ({"folds": np.zeros(103)}, "two labels or more"),
        ({"folds": [0, 1]}, "103 rows, but the labels has 2"),
        ({"folds": np.arange(103) % 2, "weights": np.arange(103) % 2}, "no rows to train on"),
        ({"degrees": [1, 2], "theta0": [0, 0, 0]}, "theta0"),
        ({"weights": np.where(np.arange(103) == 50, -1, 1)}, "row 50, weights"),
        ({"weights": np.where(np.arange(103) == 50, np.nan, 1), "loss": "huber"}, "row 50"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.select(*problem(), **arguments)

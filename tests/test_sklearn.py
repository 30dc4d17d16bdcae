import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils import validation
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)

import gdjax
from gdjax.sklearn import GDClassifier, GDRegressor


def problem(rows=80):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 2))
    return X, X[:, 0] ** 2 - X[:, 1] + 0.3 * rng.normal(size=rows)


@pytest.mark.filterwarnings("ignore::gdjax.RankWarning")  # some checks have more columns than rows
def test_passes_scikit_learns_checks():
    check_estimator(GDRegressor())
    check_dataframe_column_names_consistency("GDRegressor", GDRegressor())


def test_the_classifier_passes_scikit_learns_checks():
    check_estimator(GDClassifier())
    check_dataframe_column_names_consistency("GDClassifier", GDClassifier())


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize("edges", [[0.5], [0, 1.5]])
def test_the_classifier_equals_logistic_regression(edges):
    X, y = problem()
    labels = np.array(["low", "mid", "top"])[np.digitize(y, edges)]
    ours = GDClassifier(l2=1 / 80).fit(X, labels)
    peer = LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, labels)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-7)
    assert_allclose(ours.intercept_, peer.intercept_, atol=1e-7)
    assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-7)
    assert_array_equal(ours.predict(X), peer.predict(X))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("targets", [None, 1, 3])
def test_attributes_equal_those_of_linear_regression(targets, intercept):
    X, y = problem()
    y = y if targets is None else y[:, None] ** np.arange(1, targets + 1)
    weights = np.arange(80) % 3
    ours = GDRegressor(intercept=intercept).fit(X, y, weights)
    theirs = LinearRegression(fit_intercept=intercept).fit(X, y, weights)
    assert_allclose(ours.coef_, theirs.coef_, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, strict=True)
    assert_allclose(ours.predict(X), theirs.predict(X), strict=True)
    assert ours.n_iter_ == ours.fit_.steps > 0


def test_in_a_pipeline():
    X, y = problem()
    ours = make_pipeline(StandardScaler(), GDRegressor(degree=3, l2=0.1)).fit(X, y)
    theirs = make_pipeline(StandardScaler(), PolynomialFeatures(3), Ridge(0.1 * len(X))).fit(X, y)
    assert_allclose(ours.predict(X), theirs.predict(X))


def test_a_grid_search_agrees_with_select():
    X, y = problem()
    folds, grid = KFold(shuffle=True, random_state=0), {"degree": [1, 2, 5], "l2": [0, 0.3]}
    search = GridSearchCV(GDRegressor(), grid, cv=folds, scoring="neg_mean_squared_error").fit(X, y)
    selection = gdjax.select(X, y, grid["degree"], grid["l2"])
    assert_allclose(-search.cv_results_["mean_test_score"], selection.table()["validation"])
    assert search.best_params_ == {"degree": 2, "l2": 0}


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frame_keeps_its_names_and_may_hold_text_but_no_gaps(library):
    X, y = problem()
    columns = {"a": X[:, 0], "b": X[:, 1], "kind": ["u", "v"] * 40}
    frame = library.DataFrame(columns)
    model = GDRegressor(degree={"a": 2}).fit(frame, y, sample_weight=2)
    assert_array_equal(model.feature_names_in_, ["a", "b", "kind"])
    assert model.fit_.names == ("intercept", "a", "b", "kind[v]", "a^2")
    terms = np.column_stack([X, np.arange(80) % 2, X[:, 0] ** 2])
    assert_allclose(model.predict(frame), LinearRegression().fit(terms, y).predict(terms))
    gaps = library.DataFrame(columns | {"b": np.where(np.arange(80) < 2, np.nan, X[:, 1])})
    for call in (model.predict, lambda rows: model.fit(rows, y)):
        with pytest.raises(ValueError, match="missing value in 2 rows"):
            call(gaps)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_swapped_columns_are_refused(frame):
    X, y = problem()
    model = GDRegressor().fit(frame({"a": X[:, 0], "b": X[:, 1]}), y)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame({"b": X[:, 1], "a": X[:, 0]}))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_are_neither_copied_nor_scanned_by_scikit_learn(dtype, monkeypatch):
    X = np.random.default_rng(0).normal(size=(2**19, 32)).astype(dtype)
    scanned = []
    monkeypatch.setattr(validation, "_assert_all_finite", lambda a, **_: scanned.append(a.shape))
    monkeypatch.setattr("gdjax.data.threads.cores", lambda: 2)
    tracemalloc.start()
    GDRegressor().fit(X, X[:, 0] + X[:, 1] ** 2).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert scanned == [(len(X),)]

"""`select` and `sweep` with offsets, formulas, labels and each family of loss."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, QuantileRegressor, TweedieRegressor
from sklearn.metrics import log_loss, mean_pinball_loss, mean_tweedie_deviance

import gdjax
from gdjax.selection import auto_l1

ROWS = 90
rng = np.random.default_rng(0)
X, offset = rng.normal(size=(ROWS, 2)) + np.array([0, 3]), rng.normal(size=ROWS) / 2
y = X @ [0.6, -0.3] + rng.normal(size=ROWS) / 2
LABELS = np.array(["low", "mid", "top"])[np.digitize(y + offset, [-1.3, -0.5])]
FOLDS = np.arange(ROWS) % 2
SPLITS = [(fold != FOLDS, fold == FOLDS) for fold in (0, 1)]
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "known": offset, "fold": FOLDS})
FRAME["kind"] = np.array([*"pqr"])[np.arange(ROWS) // 2 % 3]


@pytest.fixture(autouse=True)
def short_paths(monkeypatch):
    monkeypatch.setattr(auto_l1, "PATH_LENGTH", 2)
    monkeypatch.setattr(auto_l1, "LEAST_SHARE", 0.95)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize("loss", ["multinomial", "logistic"])
def test_text_labels_are_scored_by_their_log_loss(loss):
    labels = LABELS if loss == "multinomial" else np.where(LABELS == "mid", "yes", "no")
    found = gdjax.select(X, labels, 1, [0.01, 0.1], FOLDS, loss=loss)
    for at, l2 in enumerate(found.penalties):

        def peer(rows, l2=l2):
            model = LogisticRegression(C=1 / (l2 * rows.sum()), solver="newton-cg", tol=1e-12)
            return model.fit(X[rows], labels[rows])

        losses = [log_loss(labels[held], peer(own).predict_proba(X[held])) for own, held in SPLITS]
        assert_allclose(found.scores.validation[0, at], losses, rtol=1e-6)
        assert_allclose(found.thetas[0, at, 1:], peer(FOLDS >= 0).coef_.T.squeeze(), atol=1e-6)


def test_a_class_that_a_fold_cannot_train_on_is_named():
    labels = np.where(np.arange(ROWS) == 3, "rare", LABELS)
    with pytest.raises(gdjax.DataError, match="fold '1' has no row of class 'rare' to train on"):
        gdjax.select(X, labels, l2=0.1, folds=FOLDS, loss="multinomial")


@pytest.mark.parametrize(
    ("loss", "target"),
    [("multinomial", LABELS), (gdjax.quantile(0.75), y)],
    ids=["multinomial", "quantile"],
)
def test_an_automatic_path_starts_where_the_last_slope_leaves(loss, target):
    found = gdjax.select(X, target, l1="auto", folds=FOLDS, loss=loss)
    assert found.table()["nonzero"].tolist() == [0, 1]
    pyplot.close(found.plot().figure)
    alone = gdjax.fit(X, target, l1=found.scores.l1[1], loss=loss)
    assert_allclose(found.thetas[0, 0, 1], alone.theta, atol=1e-5)


def test_tweedie_and_quantile_scores_equal_scikit_learns():
    amounts = np.exp(y) * (offset < 0.5)
    found = gdjax.select(X, amounts, l2=0.1, folds=FOLDS, loss=gdjax.tweedie(1.5))
    path = gdjax.select(X, y, l1=[0.01, 0.05], folds=FOLDS, loss=gdjax.quantile(0.75))
    for fold, (own, held) in enumerate(SPLITS):
        peer = TweedieRegressor(power=1.5, alpha=0.1, solver="newton-cholesky", tol=1e-12)
        mean = peer.fit(X[own], amounts[own]).predict(X[held])
        deviance = mean_tweedie_deviance(amounts[held], mean, power=1.5)
        assert found.scores.validation[0, 0, fold] == pytest.approx(deviance / 2)
        for at, l1 in enumerate(path.scores.l1):
            h = QuantileRegressor(quantile=0.75, alpha=l1).fit(X[own], y[own]).predict(X[held])
            error = mean_pinball_loss(y[held], h, alpha=0.75)
            assert path.scores.validation[0, 0, at, fold] == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize("formula", ["y ~ a * kind + np.log(b + 5)", "y ~ 0 + kind + a:kind"])
@pytest.mark.parametrize("l1", [0, 0.02])
def test_a_formula_with_an_offset_scores_as_its_fits_do(formula, l1):
    frame = FRAME.assign(kind=FRAME.kind.mask(np.isin(np.arange(ROWS), [4, 8, 20]), "e"))
    options = {"formula": formula, "offset": "known", "l1": l1}
    found = gdjax.select(frame, l2=[0, 0.1], folds="fold", **options)
    assert found.unseen.tolist() == [3, 0]
    for at, l2 in enumerate(found.penalties):
        for fold, (own, held) in enumerate(SPLITS):
            error = gdjax.fit(frame[own], l2=l2, **options).score(frame[held]).rmse ** 2
            assert found.scores.validation[0, at, fold] == pytest.approx(error)
        assert_allclose(found.thetas[0, at], gdjax.fit(frame, l2=l2, **options).theta, atol=1e-9)
    assert found.names == found.fit.names


@pytest.mark.parametrize(
    ("loss", "target", "known"),
    [
        ("squared", y, offset),
        ("logistic", np.where(y > -1, "yes", "no"), 0.5),
        ("multinomial", LABELS, None),
    ],
    ids=["squared", "logistic", "multinomial"],
)
def test_a_sweep_equals_its_fits(loss, target, known):
    own, held = SPLITS[0]
    ours, theirs = (known[rows] if np.ndim(known) else known for rows in (own, held))
    rows, options = (X[own], target[own]), {"loss": loss, "offset": ours, "steps": 20}
    validation = X[held], target[held], None, theirs if np.ndim(known) else None
    runs = gdjax.sweep(*rows, [0.01, 0.05], validation=validation, **options)
    fit = gdjax.fit(*rows, learning_rate=0.05, **options)
    assert_allclose(runs.thetas[1], fit.theta)
    assert runs.validation[1, -1] == pytest.approx(fit.score(*validation[:2], offset=theirs).loss)
    assert runs.least_cost == pytest.approx(gdjax.fit(*rows, loss=loss, offset=ours).cost)
    assert runs.best == 0.05


def test_a_sweep_reads_held_out_rows_through_the_formula_and_asks_for_their_offset():
    own, held = SPLITS[0]
    options = {"formula": "np.exp(y) ~ a * kind", "offset": "known", "steps": 20, "loss": "gamma"}
    runs = gdjax.sweep(FRAME[own], learning_rates=0.05, validation=FRAME[held], **options)
    fit = gdjax.fit(FRAME[own], learning_rate=0.05, **options)
    assert runs.names == fit.names
    assert runs.validation[0, -1] == pytest.approx(fit.score(FRAME[held]).loss)
    with pytest.raises(gdjax.DataError, match="validation needs an offset"):
        gdjax.sweep(X, y, [0.1], offset=offset, validation=(X, y))

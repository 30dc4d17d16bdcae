"""Sparse and coded inputs through select, verify, solve, set rates, files and the estimator."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score

import gdjax
from gdjax.cli import main
from gdjax.sklearn import GDRegressor
from tests.test_large import FEATURES, assert_optimal, counts, dummies, shops


@pytest.fixture(autouse=True)
def never_expanded(monkeypatch):
    for kind in ("Sparse", "Coded"):
        dense = getattr(gdjax.data.compact, kind).dense

        def only_narrow(X, dense=dense):
            assert X.shape[1] < 50 or len(X) == 1
            return dense(X)

        monkeypatch.setattr(f"gdjax.data.compact.{kind}.dense", only_narrow)


def test_select_on_sparse_columns():
    X, targets = counts(m=600, n=11_000)
    y, penalties = targets["squared"], [0.003, 0.1]
    found = gdjax.select(X, y, l2=penalties, folds=3)
    folds = KFold(3, shuffle=True, random_state=0)
    for l2, scores in zip(penalties, found.scores.validation[0], strict=True):
        ridge = Ridge(l2 * 400, tol=1e-12)
        expected = -cross_val_score(ridge, X, y, cv=folds, scoring="neg_mean_squared_error")
        np.testing.assert_allclose(scores, expected, rtol=1e-7)


def test_select_on_many_levels_leaves_out_those_not_trained_on():
    frame = shops(1500, 300)
    found = gdjax.select(frame, "squared", features=FEATURES, l2=[0, 0.001], folds=3)
    for fold, (train, test) in enumerate(KFold(3, shuffle=True, random_state=0).split(frame)):
        rows, held = frame.iloc[train], frame.iloc[test]
        seen = held.shop.isin(rows.shop).to_numpy()
        theta = np.linalg.lstsq(dummies(rows), rows.squared, rcond=1e-10)[0]
        error = np.square(dummies(held) @ theta - held.squared)[seen].mean()
        assert found.scores.validation[0, 0, fold] == pytest.approx(error, rel=1e-8)
        assert found.unseen[fold] == (~seen).sum() > 0


@pytest.mark.parametrize("kind", ["coded", "sparse"])
@pytest.mark.parametrize("options", [{}, {"loss": "poisson", "l1": 1e-3}], ids=str)
def test_verify_passes_a_fit_and_fails_a_changed_one(kind, options):
    loss = options.get("loss", "squared")
    if kind == "coded":
        rows, options = (shops(3000, 270), loss), options | {"features": FEATURES}
    else:
        X, targets = counts(n=11_000)
        rows, options = (X, targets[loss]), options | {"l2": 1e-3}
    fit = gdjax.fit(*rows, **options)
    assert {check.verdict for check in fit.verify(*rows).checks} == {"ok"}
    theta = fit.theta.copy()
    theta[abs(theta[1:]).argmax() + 1] *= 1.001
    verdicts = {c.name: c.verdict for c in replace(fit, theta=theta).verify(*rows).checks}
    assert verdicts["theta"] == "wrong"


@pytest.mark.parametrize("n", [300, 11_000])
def test_a_set_rate_takes_the_textbook_steps(n):
    X, targets = counts(n=n)
    y, theta = targets["squared"], np.zeros(n + 1)
    for _ in range(20):
        r = (X @ theta[1:] + theta[0] - y) / len(y)
        theta -= 0.1 * np.append(r.sum(), X.T @ r + 0.5 * theta[1:])
    for batch_size in (None, len(y)):
        fit = gdjax.fit(X, y, l2=0.5, learning_rate=0.1, steps=20, batch_size=batch_size)
        np.testing.assert_allclose(fit.theta, theta, atol=1e-12)
        np.testing.assert_allclose(fit.predict(X), X @ theta[1:] + theta[0], atol=1e-11)
        assert not fit.converged
    with pytest.raises(gdjax.DivergenceError):
        gdjax.fit(X, y, learning_rate=50)
    assert_optimal(gdjax.fit(X, y, l2=0.5, learning_rate=0.1), X, y, l2=0.5, tolerance=1e-7)


@pytest.mark.parametrize(
    "options", [{"l2": 1e-3}, {"loss": "logistic", "l2": 1e-3, "l1": 1e-3}], ids=str
)
def test_solve_on_bcoo_and_its_derivative(options):
    X, targets = counts(n=20_000)
    y = targets[options.get("loss", "squared")]
    with jax.enable_x64(True):
        matrix, probe = BCOO.from_scipy_sparse(X), np.cos(np.arange(20_001))
        solution = gdjax.solve(matrix, y, **options)
        assert_optimal(replace(solution, theta=np.asarray(solution.theta)), X, y, **options)
        theta = np.asarray(solution.theta)
        np.testing.assert_allclose(
            solution.predict(matrix), solution.loss.mean(X @ theta[1:] + theta[0]), atol=1e-12
        )
        slope = jax.grad(lambda l2: gdjax.solve(matrix, y, **options | {"l2": l2}).theta @ probe)(
            1e-3
        )
    above, below = (gdjax.fit(X, y, **options | {"l2": 1e-3 + h}).theta for h in (1e-7, -1e-7))
    assert slope == pytest.approx((above - below) @ probe / 2e-7, rel=1e-4)


def test_solve_in_float32_with_weights_and_standardized_terms():
    X, targets = counts(n=30)
    options = {"l2": 0.01, "standardize": True, "weights": np.arange(1500) % 3}
    solution = gdjax.solve(BCOO.from_scipy_sparse(X), targets["squared"], **options)
    assert solution.converged
    expected = gdjax.fit(X.toarray(), targets["squared"], **options)
    np.testing.assert_allclose(solution.theta, expected.theta, atol=2e-4)
    assert solution.cost == pytest.approx(expected.cost, rel=1e-5)


def test_cost_and_gradient_on_bcoo():
    X, targets = counts(m=50, n=20)
    theta, y = np.linspace(-1, 1, 20), targets["squared"]
    matrix, r = BCOO.from_scipy_sparse(X), X @ theta - y
    assert jax.jit(gdjax.cost)(theta, matrix, y) == pytest.approx(r @ r / 100, rel=1e-5)
    np.testing.assert_allclose(gdjax.gradient(theta, matrix, y), X.T @ r / 50, atol=1e-5)
    with pytest.raises(gdjax.DataError, match="degree must be 1"):
        gdjax.solve(matrix, y, degree=2)
    with pytest.raises(gdjax.DataError, match="limit here is 10,000"):
        gdjax.solve(jnp.ones((2, 10_001)), y[:2])


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_files(zero_based, tmp_path, capsys):
    X, targets = counts(n=11_000)
    X, y = X[:, : X.indices.max() + 1].astype(float), targets["logistic"]
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    train, test = str(tmp_path / "train.libsvm"), str(tmp_path / "test.svm")
    dump_svmlight_file(X, 2 * y - 1, train, zero_based=zero_based)
    fit = gdjax.fit(train, loss="logistic", l2=0.01)
    assert_optimal(fit, X, y, "logistic", l2=0.01)
    assert fit.score(train) == fit.score(X, y)

    (tmp_path / "test.svm").write_text("1 5:2 99999:1\n")  # the last word is a new one
    fit.save(tmp_path / "model.json")
    h = fit.theta[0] + 2 * fit.theta[5 + zero_based]
    assert gdjax.load(tmp_path / "model.json").predict(test) == pytest.approx(1 / (1 + np.exp(-h)))
    assert main(["fit", train, "--l2", "0.01"]) == 0
    assert main(["predict", str(tmp_path / "model.json"), test]) == 0
    assert f"{1 / (1 + np.exp(-h)):.9f}"[:-1] in capsys.readouterr().out
    (tmp_path / "test.svm").write_text("1 5:two\n")
    with pytest.raises(gdjax.DataError, match=r"test\.svm"):
        fit.predict(test)


def test_the_estimator_takes_sparse_matrices():
    X, targets = counts(n=11_000)
    expected = Ridge(15, tol=1e-12).fit(X, targets["squared"]).predict(X)
    for matrix in (X.tocsc(), BCOO.from_scipy_sparse(X)):
        model = GDRegressor(l2=0.01).fit(matrix, targets["squared"])
        np.testing.assert_allclose(model.predict(matrix), expected, atol=1e-7)

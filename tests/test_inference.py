"""Standard errors, tests, intervals and scores, against statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import metrics

import gdjax
from tests.oracles import with_ones

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 3)) * [1, 30, 0.1] + [5, 0, -1]
y = X @ [1, 0.01, 0] + rng.normal(size=120) * (1 + abs(X[:, 1]) / 30)
w, clusters = rng.uniform(0.2, 5, 120), rng.integers(0, 14, 120)


@pytest.mark.parametrize("weights", [None, w])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"])
def test_against_statsmodels(weights, intercept, cov):
    model = sm.WLS(y, with_ones(X) if intercept else X, 1.0 if weights is None else weights)
    extra = {"cov_kwds": {"groups": clusters}} if cov == "cluster" else {}
    peer = model.fit(cov_type="nonrobust" if cov == "classical" else cov, **extra)
    fit = gdjax.fit(X, y, weights=weights, intercept=intercept, cov=clusters if extra else cov)
    table = fit.table(level=0.9)
    for ours, theirs in [
        (fit.cov, peer.cov_params()),
        (table["stderr"], peer.bse),
        (table["t"], peer.tvalues),
        (table["p"], peer.pvalues),
        (np.c_[table["lower"], table["upper"]], peer.conf_int(0.1)),
        ((fit.r2, fit.adjusted_r2), (peer.rsquared, peer.rsquared_adj)),
        ((fit.log_likelihood, fit.aic, fit.bic), (peer.llf, peer.aic, peer.bic)),
        ((fit.residual_sd**2, fit.condition_number), (peer.scale, peer.condition_number)),
    ]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-8)
    printed = dict(
        line.split(" = ") for line in fit.summary().splitlines() if line[:3] in ("F =", "P>F")
    )
    assert fit.covariance.f_value == pytest.approx(peer.fvalue)
    assert printed["F"] == f"{fit.covariance.f_value[0]:.6g}"
    assert float(printed["P>F"]) == pytest.approx(peer.f_pvalue, rel=5e-6)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_intervals(cov):
    x, new = X[:, 0], np.linspace(0, 9, 7)
    peer = sm.WLS(y, np.vander(x, 3, True), w).fit(cov_type=cov.replace("classical", "nonrobust"))
    expected = peer.get_prediction(np.vander(new, 3, True), weights=np.ones(7))
    fit = gdjax.fit(x, y, degree=2, weights=w, cov=cov)
    for interval in ("mean", "prediction"):
        middle, *ends = fit.predict(new, interval, level=0.8)
        np.testing.assert_allclose(middle, expected.predicted_mean)
        np.testing.assert_allclose(np.transpose(ends), expected.conf_int(interval != "mean", 0.2))


def test_t_does_not_depend_on_units():
    plain, scaled = gdjax.fit(X, y).table(), gdjax.fit(X * [1e-90, 1e90, 1], y * 1e30).table()
    np.testing.assert_allclose(scaled["t"], plain["t"], rtol=1e-12)


@pytest.mark.parametrize("options", [{"l2": 1}, {"l1": 1}, {"learning_rate": 1e-4, "steps": 5}])
def test_no_errors_where_they_do_not_apply(options):
    fit = gdjax.fit(X, y, **options)
    assert "std err" not in fit.summary()
    assert pd.DataFrame(fit.table())[["stderr", "t", "p", "lower"]].isna().all(axis=None)
    with pytest.raises(gdjax.DataError, match="interval needs"):
        fit.predict(X, "mean")


@pytest.mark.parametrize("weighted", [False, True])
def test_score(weighted):
    fit = gdjax.fit(X, y)
    new = np.sort(rng.normal(size=(100_001, 3)), axis=0)
    truth = new[:, 0] + 1e3 + rng.normal(size=len(new))
    weights = rng.integers(0, 3, len(new)) if weighted else None
    pair = {"y_true": truth, "y_pred": with_ones(new) @ fit.theta, "sample_weight": weights}
    square = metrics.mean_squared_error(**pair)
    rows = np.count_nonzero(weights) if weighted else len(new)
    expected = (metrics.r2_score(**pair), square**0.5, square / 2, rows, 0)
    np.testing.assert_allclose(fit.score(new, truth, weights), expected)


def test_frames_carry_names_and_count_rows_left_out():
    frame = pd.DataFrame({"<b>\x1b": X[:, 0], "kind": np.array(["a", "b"])[clusters % 2], "y": y})
    frame.loc[3, "y"] = np.nan
    fit = gdjax.fit(frame.assign(firm=clusters), "y", cov="firm", degree=2)
    assert fit.names == ("intercept", "<b>\x1b", "kind[b]", "<b>\x1b^2")
    assert "119 rows (1 left out" in repr(fit)
    assert "\x1b" not in fit.summary()
    assert "&lt;b&gt;" in fit._repr_html_()
    np.testing.assert_array_equal(fit.predict(frame.iloc[:, ::-1]), fit.predict(frame))
    frame.loc[5, "kind"] = "c"
    assert fit.score(frame)[3:] == (118, 2)
    assert np.flatnonzero(np.isnan(fit.predict(frame, unseen="nan"))).tolist() == [5]
    with pytest.raises(gdjax.DataError, match="'c'"):
        fit.predict(frame)


def test_a_boolean_column_is_an_indicator(tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "lift": clusters > 6, "y": y})
    frame.to_csv(tmp_path / "flats.csv", index=False)
    A = with_ones(np.c_[X[:, 0], clusters > 6, X[:, 0] ** 2])
    for source in (frame, tmp_path / "flats.csv"):
        gdjax.fit(source, "y", degree=2).save(tmp_path / "model.json")
        fit = gdjax.load(tmp_path / "model.json")
        assert fit.names == ("intercept", "x", "lift", "x^2")
        np.testing.assert_allclose(fit.predict(source), A @ np.linalg.lstsq(A, y)[0])


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_score_and_fit_share_one_r2_with_no_intercept(loss):
    fit = gdjax.fit(X, y, weights=w, intercept=False, loss=loss)
    about = 0 if loss == "squared" else np.average(y, weights=w)
    expected = 1 - w @ (y - X @ fit.theta) ** 2 / (w @ (y - about) ** 2)
    np.testing.assert_allclose([fit.r2, fit.score(X, y, w).r2], expected, rtol=1e-9)


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("loss", ["squared", "poisson", "huber"])
def test_a_level_seen_once_has_no_robust_error(loss, cov, tmp_path):
    rows, counts = np.c_[X[:, :2], np.arange(120) == 0], np.round(abs(y)) + 1
    gdjax.fit(rows, counts, loss=loss, cov=cov).save(tmp_path / "model.json")
    fit = gdjax.load(tmp_path / "model.json")
    assert np.isnan(fit.stderr).tolist() == np.isnan(fit.cov[0]).tolist() == [0, 0, 0, 1]
    assert "no standard error for 'x2': a row of leverage 1" in fit.summary()
    assert "F =" not in fit.summary()
    assert np.isnan(fit.predict(rows[:2], "mean")).tolist() == [[0, 0], [1, 0], [1, 0]]
    if loss != "huber":  # the row tells nothing of the other coefficients
        rest = gdjax.fit(X[1:, :2], counts[1:], loss=loss, cov=cov).stderr
        rest *= np.sqrt(120 / 119 if cov == "HC1" else 1)
        np.testing.assert_allclose(fit.stderr[:3], rest, rtol=1e-7)


@pytest.mark.parametrize(
    ("columns", "labels", "lost"),
    [
        ([clusters < 7], clusters < 7, [1, 1]),
        ([X[:, 0], clusters == 3], clusters, [0, 0, 1]),
        ([X[:, 0], clusters < 2], clusters, [0, 0, 0]),
        ([X[:, 0], *(clusters == g for g in range(1, 14))], clusters, [1, 0, *[1] * 13]),
        (X.T, clusters % 3, [1, 1, 1, 1]),
        ([X[:, 0], *(np.arange(120) % 15 == g for g in range(1, 15))], clusters, [0] * 16),
    ],
    ids=["two", "one treated", "two treated", "fixed effects", "too few", "many terms"],
)
def test_a_term_that_one_cluster_fits_has_no_clustered_error(columns, labels, lost):
    rows = np.transpose(columns).astype(float)
    fit = gdjax.fit(rows, y, cov=labels)
    peer = sm.OLS(y, with_ones(rows)).fit(cov_type="cluster", cov_kwds={"groups": 1 * labels})
    expected = np.sqrt(np.where(lost, np.nan, peer.cov_params().diagonal()))
    np.testing.assert_allclose(fit.stderr, expected, rtol=1e-8)
    assert np.isnan(fit.table()["p"]).tolist() == lost
    assert ("one cluster alone" in fit.summary()) == any(lost)

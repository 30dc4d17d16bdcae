"""Newey–West errors, two-way clusters and Durbin–Watson, against statsmodels."""

import tracemalloc
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import sqrtm
from scipy.signal import lfilter
from scipy.special import expit, softmax
from statsmodels.stats.sandwich_covariance import cov_cluster, cov_cluster_2groups
from statsmodels.stats.stattools import durbin_watson

import gdjax
from gdjax import HAC, Cluster
from gdjax.data import dataset
from gdjax.model.inference import dependent
from gdjax.model.inference.arrow import ArrowCovariance
from tests.oracles import with_ones

ROWS = 300
rng = np.random.default_rng(0)
firm, year = rng.integers(20, size=ROWS), np.arange(ROWS) // 20
X = lfilter([1], [1, -0.7], rng.normal(size=(ROWS, 2)), axis=0) + np.sin(firm)[:, None]
h = 0.3 * X @ [1, -0.5] + lfilter([0.4], [1, -0.8], rng.normal(size=ROWS)) + np.cos(firm) / 2
X = X * [1, 30] + [5, 0]
y, w = h + rng.normal(size=ROWS) / 3, rng.uniform(0.2, 5, ROWS)
TARGETS = {"logistic": 1.0 * (rng.random(ROWS) < expit(h)), "poisson": rng.poisson(np.exp(h))}
FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}
# Ours, and the same for statsmodels.
KINDS = {
    "default lags": (HAC(), ("HAC", {"maxlags": None})),
    "no lags": (HAC(0), ("HC0", None)),
    "40 lags": (HAC(40), ("HAC", {"maxlags": 40})),
    "one way": (Cluster(firm), ("cluster", {"groups": firm})),
    "two ways": (Cluster(firm, year), ("cluster", {"groups": np.c_[firm, year]})),
}


def assert_covariance(found, expected, tolerance=1e-8):
    sizes = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    assert_allclose(found / sizes, expected / sizes, atol=tolerance)


def by_hand(scores, cov, count=ROWS, rank=3):
    """The variance of the sum of the scores (m, d), from a weight for every pair of rows."""
    if isinstance(cov, HAC):
        apart = abs(np.subtract.outer(*[np.arange(len(scores))] * 2))
        return scores.T @ (1 - apart / (cov.lags + 1)).clip(0) @ scores
    pairs = 0
    for sign, labels in ((1, firm), (1, year), (-1, firm * 100 + year)):
        pairs += sign * np.equal.outer(labels, labels) / (1 - 1 / len(set(labels)))
    return scores.T @ pairs @ scores * (count - 1) / (count - rank)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "HEIGHTS", (23, 23))
    monkeypatch.setattr(dependent, "FEW_GROUPS", 30)
    monkeypatch.setattr(dependent, "PART_CELLS", 40)


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize(("weights", "intercept"), [(None, True), (w, True), (w, False)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_target_equals_statsmodels(kind, weights, intercept):
    Y, (ours, theirs) = np.c_[y, 1e3 * h**2], KINDS[kind]
    fit = gdjax.fit(X, Y, weights=weights, intercept=intercept, cov=ours)
    for j, target in enumerate(Y.T):
        model = sm.WLS(
            target, with_ones(X) if intercept else X, 1.0 if weights is None else weights
        )
        peer = model.fit("pinv", *theirs)
        assert_covariance(fit.cov[..., j], peer.cov_params())
        assert_allclose(fit.table()["p"].reshape(2, -1)[j], peer.pvalues, rtol=1e-7)
        assert fit.covariance.f_value[j] == pytest.approx(peer.fvalue)
        assert fit.covariance.f_degrees_of_freedom == getattr(
            peer, "df_resid_inference", 298 - intercept
        )
        assert fit.durbin_watson[j] == pytest.approx(durbin_watson(peer.wresid))
        ends = peer.get_prediction(model.exog[:5], weights=np.ones(5)).conf_int()
        assert_allclose(np.array(fit.predict(X[:5], "mean"))[1:, :, j].T, ends, rtol=1e-7)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("kind", ["40 lags", "two ways"])
def test_likelihoods(kind, loss):
    ours, (name, keywords) = KINDS[kind]
    peer = sm.GLM(TARGETS[loss], with_ones(X), FAMILIES[loss])
    peer = peer.fit(tol=1e-13, cov_type=name, cov_kwds=keywords)
    assert_covariance(gdjax.fit(X, TARGETS[loss], loss=loss, cov=ours).cov, peer.cov_params(), 1e-7)
    fit, A = gdjax.fit(X, TARGETS[loss], loss=loss, cov=ours, weights=w), with_ones(X)
    mean = fit.predict(X)
    bread = np.linalg.inv(A.T * w * FAMILIES[loss].variance(mean) @ A)
    meat = by_hand(A * (w * (mean - TARGETS[loss]))[:, None], ours, w.sum())
    assert_covariance(fit.cov, bread @ meat @ bread, 1e-7)
    assert np.isnan(fit.durbin_watson)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("kind", ["40 lags", "two ways"])
def test_gamma_with_weights_and_an_offset(kind):
    ours, (name, keywords) = KINDS[kind]
    family = sm.families.Gamma(sm.families.links.Log())
    peer = sm.GLM(np.exp(y), with_ones(X), family, offset=year / 9, var_weights=w)
    peer = peer.fit(tol=1e-12, tol_criterion="params", cov_type=name, cov_kwds=keywords)
    fit = gdjax.fit(X, np.exp(y), loss="gamma", weights=w, offset=year / 9, cov=ours)
    assert_covariance(fit.cov, peer.cov_params(), 1e-6)


@pytest.mark.parametrize("kind", ["40 lags", "two ways"])
def test_huber_changes_only_the_variance_of_its_scores(kind):
    """Its Hessian is an estimate, which HC0 gives away."""
    plain, fit = (gdjax.fit(X, y, loss=gdjax.huber(0.5), cov=c) for c in ("HC0", KINDS[kind][0]))
    scores = with_ones(X) * (fit.predict(X) - y).clip(-0.5, 0.5)[:, None]
    root = sqrtm(scores.T @ scores)
    bread = np.linalg.inv(root) @ sqrtm(root @ plain.cov @ root) @ np.linalg.inv(root)
    assert_covariance(fit.cov, bread @ by_hand(scores, KINDS[kind][0]) @ bread, 1e-6)


@pytest.mark.parametrize("cov", ["HC0", "HC1", HAC(7), Cluster(firm, year)], ids=[*"abcd"])
def test_classes(cov):
    labels, A = np.digitize(y + np.sin(np.arange(ROWS) ** 2), [-0.5, 0.5]), with_ones(X)
    fit = gdjax.fit(X, labels, loss="multinomial", weights=w, cov=cov)
    p = softmax(A @ fit.theta, axis=1)[:, 1:]
    hessian = np.einsum("m,mkl,mi,mj->kilj", w, p[..., None] * (np.eye(2) - p[:, None]), A, A)
    scores = ((w[:, None] * (p - np.eye(3)[labels, 1:]))[..., None] * A[:, None]).reshape(-1, 6)
    if isinstance(cov, str):
        meat = scores.T / w @ scores * (w.sum() / (w.sum() - 6) if cov == "HC1" else 1)
    else:
        meat = by_hand(scores, cov, w.sum(), 6)
    bread = np.linalg.inv(hessian.reshape(6, 6))
    assert_allclose(fit.stderr[:, 1:].T.ravel() ** 2, (bread @ meat @ bread).diagonal(), rtol=1e-6)


def test_lags_cross_batches_devices_and_rows_that_are_left_out(tmp_path):
    expected = sm.WLS(y, with_ones(X), w).fit("pinv", *KINDS["40 lags"][1])
    gaps = np.repeat([0, 100, 299], 9)
    rows = [np.insert(part, gaps, 0, axis=0) for part in (X, y, w)]
    frame = pd.DataFrame(rows[0], columns=["a", "b"]).assign(y=rows[1], w=rows[2])
    frame.mask(frame.w == 0).to_parquet(tmp_path / "rows.parquet", row_group_size=31)

    def batches(size):
        return (tuple(part[at : at + size] for part in rows) for at in range(0, len(frame), size))

    with jax.enable_x64(True):
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        spread = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    fit = partial(gdjax.fit, cov=HAC(40))
    for found in (
        fit(partial(batches, 7)),
        fit(partial(batches, 150), device=jax.devices()),
        fit(tmp_path / "rows.parquet", "y", weights="w"),
        fit(spread, y, weights=w),
    ):
        assert_covariance(found.cov, expected.cov_params())
        assert found.durbin_watson == pytest.approx(durbin_watson(expected.wresid))


@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("kind", ["default lags", "40 lags", "two ways", "a row for each pair"])
def test_many_levels_and_sparse_columns(kind, loss, short_blocks, monkeypatch, tmp_path):
    monkeypatch.setattr(gdjax.solvers.large.choice, "FEW_TERMS", 8)
    monkeypatch.setattr(dataset, "HEIGHTS", (130, 130))
    monkeypatch.setattr(dataset, "OUTPUT_SHARE", 0)
    shop, target = np.random.default_rng(1).permutation(ROWS) % 50, np.ceil(np.exp(y))
    ways = (firm % 10, year // 2) if kind == "two ways" else (np.arange(ROWS) % 20, year)
    ours, (name, keywords) = (
        KINDS[kind]
        if "lags" in kind
        else (
            Cluster(*ways),
            ("cluster", {"groups": np.transpose(ways)}),
        )
    )
    frame = pd.DataFrame({"a": X[:, 0], "shop": [f"s{each:02}" for each in shop], "y": target})
    A = np.c_[with_ones(X[:, :1]), np.eye(50)[shop, 1:]]
    options = {"weights": w} if loss == "squared" else {"loss": loss}
    peer = sm.WLS(target, A, w) if loss == "squared" else sm.GLM(target, A, FAMILIES[loss])
    expected = peer.fit(cov_type=name, cov_kwds=keywords, tol=1e-13).cov_params()
    positive = np.ix_(*[expected.diagonal() > 0] * 2)
    gdjax.fit(frame, "y", cov=ours, **options).save(tmp_path / "model.json")
    for fit in (
        gdjax.load(tmp_path / "model.json"),
        gdjax.fit(sparse.csr_array(A[:, 1:]), target, cov=ours, **options),
    ):
        assert isinstance(fit.covariance, ArrowCovariance)
        assert_covariance(fit.cov[positive], expected[positive], 1e-6)
        assert_allclose(fit.stderr**2, fit.cov.diagonal())
        assert np.flatnonzero(fit.covariance.conservative).tolist() == [
            *np.flatnonzero(expected.diagonal() <= 0)
        ]


def test_a_two_way_variance_that_is_not_positive_keeps_its_overlap(tmp_path):
    a, b = np.arange(ROWS) % 10, np.arange(ROWS) // 30
    noise = (-1.0) ** (a + b) + np.random.default_rng(2).normal(
        size=ROWS
    ) / 10  # it cancels in each
    x = (-1.0) ** a
    peer = sm.OLS(noise, with_ones(x[:, None])).fit()
    both, *each = (matrix.diagonal() for matrix in cov_cluster_2groups(peer, a, b))
    assert both[0] < 0 < both[1]
    gdjax.fit(x, noise, cov=Cluster(a, b)).save(tmp_path / "model.json")
    fit = gdjax.load(tmp_path / "model.json")
    assert_allclose([fit.stderr**2, fit.cov.diagonal()], [[sum(each)[0], both[1]]] * 2)
    assert "no positive two-way variance for 'intercept': the two" in fit.summary()
    assert "clustered errors (10 and 10 clusters)" in fit.summary()


def test_a_way_within_another_adds_nothing_and_fixed_effects_have_no_errors():
    peer = sm.OLS(y, with_ones(X)).fit()
    assert_covariance(
        gdjax.fit(X, y, cov=Cluster(firm, firm // 2)).cov, cov_cluster(peer, firm // 2)
    )
    fit = gdjax.fit(np.c_[X, firm == 3, year == 4], y, cov=Cluster(firm, year))
    assert np.isnan(fit.stderr).tolist() == [0, 0, 0, 1, 1]
    fit = gdjax.fit(np.c_[X, np.arange(ROWS) == 9], y, cov=HAC(3))
    assert np.isnan(fit.stderr).tolist() == [0, 0, 0, 1]


def test_memory_follows_the_pairs_that_occur():
    rows, rng = 140_000, np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["x", "y"])
    frame = frame.assign(a=np.arange(rows) // 2, b=rng.permutation(rows) // 2)
    tracemalloc.start()
    fit = gdjax.fit(frame, "y", cov=Cluster("a", "b"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * rows  # a byte for every possible pair would take 35 times this
    assert (fit.names, fit.covariance.clusters) == (("intercept", "x"), (70_000, 70_000))
    assert_allclose(fit.stderr, rows**-0.5, rtol=0.03)


def test_the_default_error_of_the_trend_in_co2_is_far_too_small(data, tmp_path):
    t, ppm = np.loadtxt(data / "real" / "co2_mm_mlo.txt", usecols=(2, 3)).T
    waves = [f(2 * np.pi * n * t) for n in (1, 2) for f in (np.sin, np.cos)]
    columns = np.column_stack([t - 1990, *waves])
    plain = gdjax.fit(columns, ppm)
    gdjax.fit(columns, ppm, cov=HAC(24)).save(tmp_path / "model.json")
    fit = gdjax.load(tmp_path / "model.json")
    peer = sm.OLS(ppm, with_ones(columns)).fit(cov_type="HAC", cov_kwds={"maxlags": 24})
    assert_allclose(fit.stderr, peer.bse, rtol=1e-8)
    assert fit.stderr[1] / plain.stderr[1] == pytest.approx(6, abs=0.5)
    assert "HAC errors (24 lags)" in fit.summary()
    for each in (plain, fit):
        assert f"Durbin-Watson = {durbin_watson(peer.resid):.6g}" in each.summary()


def test_durbin_watson_reads_many_rows_again_only_for_hac():
    rng, calls = np.random.default_rng(4), []
    x, noise = rng.normal(size=(2, 100_000))
    target = x + lfilter([1], [1, -0.5], noise)

    def batches():
        calls.append(1)
        return ((x[at : at + 30_000], target[at : at + 30_000]) for at in range(0, len(x), 30_000))

    streamed = gdjax.fit(batches)
    assert len(calls) == 1
    residuals = target - streamed.predict(x)
    for fit, rows in [
        (streamed, streamed.durbin_watson_rows),
        (gdjax.fit(x, target), 65_536),
        (gdjax.fit(batches, cov=HAC()), 100_000),
    ]:
        assert fit.durbin_watson == pytest.approx(durbin_watson(residuals[:rows]))
        assert (f"Durbin-Watson (first {rows:,} rows)" in fit.summary()) == (rows < len(x))
    assert np.isnan(gdjax.fit(X, X @ [1, 2]).durbin_watson)


def test_select_refits_with_the_errors_asked_for():
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "firm": firm, "year": year})
    for cov, folds in ((Cluster("firm", "year"), "year"), (HAC(5), 3)):
        found = gdjax.select(frame, "y", [1, 2], folds=folds, features="x", cov=cov)
        alone = gdjax.fit(frame, "y", degree=found.degree, features="x", cov=cov)
        assert_array_equal(found.fit.stderr, alone.stderr)


@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize(
    ("cov", "message"),
    [
        (lambda: "HAC", r"use cov=gdjax.HAC\(\)"),
        (lambda: "newey-west", r"gdjax.HAC\(lags\)"),
        (lambda: HAC, r"cov=gdjax.HAC\(…\)"),
        (lambda: ["firm", "year"], r"use cov=gdjax.Cluster\('firm', 'year'\)"),
        (lambda: Cluster(("firm", "year")), r"use cov=gdjax.Cluster\('firm', 'year'\)"),
        (lambda: [firm, year], r"gdjax.Cluster\(a, b\)"),
        (lambda: np.c_[firm, year], r"gdjax.Cluster\(a, b\)"),
        (lambda: "robust", "cov must be 'classical', 'HC0'"),
        (lambda: 12, "cov must be"),
        (lambda: HAC(-1), "lags must be from 0"),
        (lambda: HAC(1.5), "lags must be an integer"),
        (lambda: HAC(ROWS), "fewer than the 300 rows"),
        (lambda: Cluster(None), "not None"),
        (lambda: Cluster(firm, 0 * year), "at least 2 clusters"),
    ],
)
def test_a_wrong_cov_names_the_right_call(cov, message, table):
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "firm": firm, "year": year})
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.fit(*((frame, "y") if table else (X, y)), cov=cov())

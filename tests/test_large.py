"""Many levels, sparse columns and wide tables, against dense oracles."""

import tracemalloc
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse
from scipy.special import expit

import gdjax

FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}
FEATURES = ["a", "shop", "year", "day"]


@pytest.fixture(autouse=True)
def never_expanded(monkeypatch, request):
    """No test here may pass by way of dense indicators, unless it says so."""
    if "expands" not in request.fixturenames:
        monkeypatch.setattr("gdjax.model.fit.Problem", None)
        monkeypatch.setattr("gdjax.model.fit.any_loss_minimum", None)


@pytest.fixture
def expands():
    pass


def shops(m=6000, levels=60, seed=0):
    rng = np.random.default_rng(seed)
    shop, day = rng.integers(levels, size=m), rng.integers(7, size=m)
    frame = pd.DataFrame({"a": rng.normal(size=m) + shop / levels})
    frame["shop"] = pd.Categorical([f"s{each:04}" for each in shop])
    frame["year"] = rng.integers(1990, 2020, m).astype(float)
    frame["day"] = np.array(list("MTWRFAS"))[day]
    h = 0.5 * frame.a + 0.4 * np.sin(shop) + 0.1 * day + 0.02 * (frame.year - 2005) - 0.5
    frame["squared"] = frame["huber"] = h + rng.standard_t(4, m) * (1 + day / 7)
    frame["logistic"], frame["poisson"] = rng.random(m) < expit(h), rng.poisson(np.exp(h))
    frame["w"], frame["town"] = rng.integers(0, 4, m), rng.integers(40, size=m)
    return frame


def dummies(frame, features=FEATURES):
    parts = [pd.get_dummies(frame[[name]], drop_first=True, dtype=float) for name in features]
    return np.hstack([np.ones((len(frame), 1)), *parts])


def counts(m=1500, n=400, each=8, seed=0):
    """Word counts: a few columns are common and many are rare."""
    rng = np.random.default_rng(seed)
    words = (n ** rng.random(m * each)).astype(int) - 1 + rng.integers(2, size=m * each)
    X = sparse.csr_array((np.ones(m * each), (np.arange(m).repeat(each), words)), (m, n))
    h = X @ rng.normal(size=n) / 4
    targets = {"squared": h + rng.normal(size=m), "huber": h + rng.standard_t(2, m)}
    return X, targets | {
        "logistic": 1.0 * (rng.random(m) < expit(h)),
        "poisson": rng.poisson(np.exp(h)),
    }


def scores(loss, h, y):
    by_loss = {"logistic": expit(h) - y, "poisson": np.exp(h.clip(max=50)) - y}
    return by_loss.get(loss, (h - y).clip(-1, 1) if loss == "huber" else h - y)


def assert_optimal(fit, X, y, loss="squared", l2=0, l1=0, weights=None, tolerance=1e-9):
    """The optimality conditions of a convex J, by hand."""
    w = np.ones(len(y)) if weights is None else weights
    slopes = fit.theta[1:]
    r = w * scores(loss, X @ slopes + fit.theta[0], y) / w.sum()
    gradient = X.T @ r + l2 * slopes
    excess = np.where(
        slopes == 0, gradient - gradient.clip(-l1, l1), gradient + l1 * np.sign(slopes)
    )
    assert fit.converged
    assert max(abs(excess).max(), abs(r.sum())) < tolerance


@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "HC2", "HC3", "town"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_categories_against_statsmodels(cov, weights):
    frame = shops()
    fit = gdjax.fit(frame, "squared", features=FEATURES, weights=weights, cov=cov)
    used = frame[frame.w > 0] if weights else frame
    kinds = {"classical": {}, "town": {"cov_type": "cluster", "cov_kwds": {"groups": used.town}}}
    model = sm.WLS(used.squared.to_numpy(), dummies(used), used.w if weights else 1.0)
    oracle = model.fit(**kinds.get(cov, {"cov_type": cov}))
    np.testing.assert_allclose(fit.theta, oracle.params, rtol=1e-8)
    np.testing.assert_allclose(fit.stderr, oracle.bse, rtol=1e-7)
    np.testing.assert_allclose(
        fit.cov / np.outer(oracle.bse, oracle.bse),
        oracle.cov_params() / np.outer(oracle.bse, oracle.bse),
        atol=1e-7,
    )
    found = fit.r2, fit.log_likelihood, fit.condition_number, fit.score(used, weights=weights).r2
    expected = oracle.rsquared, oracle.llf, np.linalg.cond(model.wexog), oracle.rsquared
    np.testing.assert_allclose(found, expected, rtol=1e-8)
    if cov != "town":
        np.testing.assert_allclose(fit.covariance.f_value, oracle.fvalue, rtol=1e-6)
    ends = oracle.get_prediction(dummies(frame)[:50]).conf_int()
    for rows in (frame[:50], dummies(frame)[:50, 1:]):
        np.testing.assert_allclose(np.transpose(fit.predict(rows, "mean")[1:]), ends, rtol=1e-7)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("cov", ["classical", "HC0", "town"])
def test_likelihoods_on_categories(loss, cov):
    frame = shops()
    fit = gdjax.fit(frame, loss, features=FEATURES, loss=loss, cov=cov)
    kinds = {"classical": {}, "town": {"cov_type": "cluster", "cov_kwds": {"groups": frame.town}}}
    model = sm.GLM(frame[loss].to_numpy(float), dummies(frame), FAMILIES[loss])
    oracle = model.fit(tol=1e-13, **kinds.get(cov, {"cov_type": cov}))
    np.testing.assert_allclose((fit.theta - oracle.params) / oracle.bse, 0, atol=1e-8)
    np.testing.assert_allclose(fit.stderr, oracle.bse, rtol=1e-6)
    np.testing.assert_allclose([fit.deviance, fit.aic], [oracle.deviance, oracle.aic], rtol=1e-10)
    np.testing.assert_allclose(fit.predict(frame), oracle.mu, rtol=1e-8)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("noise", [1, 20])
def test_huber_on_many_levels_reaches_its_minimum_with_errors_that_cover(noise, cov):
    frame = shops(30_000, 400)
    frame["y"] = noise * np.random.default_rng(1).standard_t(4, len(frame))
    fit = gdjax.fit(frame, "y", features=["a", "shop"], loss="huber", cov=cov)
    X = dummies(frame, ["a", "shop"])[:, 1:]
    assert_optimal(fit, X, frame.y.to_numpy(), "huber")
    shop_means = np.hstack([np.zeros((399, 1)), np.eye(399)])  # each is truly 0
    _, lower, upper = fit.predict(shop_means, "mean")
    assert 0.91 < np.mean((lower < 0) & (upper > 0)) < 0.985


def test_nested_categories_give_the_least_norm_and_name_the_columns():
    frame = shops()
    frame["chain"] = frame.shop.str[-1]
    features = ["a", "chain", "shop", "year"]
    with pytest.warns(gdjax.RankWarning, match=r"rank 62 of 71.*'chain\[1\]'"):
        fit = gdjax.fit(frame, "squared", features=features, categorical=["chain"])
    X = dummies(frame, features)[:, 1:]
    slopes = np.linalg.lstsq(X - X.mean(axis=0), frame.squared, rcond=1e-10)[0]
    np.testing.assert_allclose(fit.theta[1:], slopes, rtol=1e-8)
    plain = gdjax.fit(frame, "squared", features=["a", "shop", "year"])
    shared = [name for name in plain.names if not name.startswith("shop") or name.endswith("0]")]
    known = dict(zip(fit.names, fit.stderr, strict=True))
    assert [name for name, error in known.items() if not np.isnan(error)] == shared
    expected = [plain.stderr[plain.names.index(name)] for name in shared]
    np.testing.assert_allclose([known[name] for name in shared], expected, rtol=1e-7)


@pytest.mark.parametrize("cov", ["HC1", "HC3", "shop", "town", "chain"])
def test_the_same_errors_are_missing_as_with_dense_columns(cov, expands):
    frame = shops()
    frame["shop"] = np.where(frame.index < 3, "t" + frame.index.astype(str), frame.shop)
    frame["chain"] = np.where(frame.shop < "s0010", "one", frame.town.astype(str))
    frame["treated"] = frame.year * (frame.town == 3)
    features = [*FEATURES, "treated"]
    fit = gdjax.fit(frame, "squared", features=features, cov=cov)
    labels = cov if cov.startswith("HC") else frame[cov].to_numpy()
    dense = gdjax.fit(dummies(frame, features)[:, 1:], frame.squared, cov=labels)
    assert 0 < np.isnan(dense.stderr).sum() < len(dense.stderr)
    np.testing.assert_allclose(fit.stderr, dense.stderr, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"degree": {"year": 3}},
        {"degree": 2, "l2": 0.1},
        {"degree": {"day": 0}},
        {"intercept": False},
        {"l2": 0.01, "standardize": True},
        {"l1": 0.002, "l2": 0.001},
        {"l1": 0.01, "standardize": True, "loss": "huber"},
        {"device": "devices", "weights": "w"},
        {"device": "devices", "loss": "huber", "l2": 0.01},
    ],
    ids=str,
)
def test_options_give_what_they_do_on_dense_columns(options, monkeypatch, expands):
    frame = shops(4000, 280)
    if "device" in options:
        options = options | {"device": jax.devices()}
    with monkeypatch.context() as patch:
        patch.setattr("gdjax.model.fit.large_estimate", lambda *_: None)
        dense = gdjax.fit(frame, "squared", features=FEATURES, **options)
    monkeypatch.setattr("gdjax.model.fit._whitened", None)
    fit = gdjax.fit(frame, "squared", features=FEATURES, **options)
    assert (fit.names, fit.rank, fit.device) == (dense.names, dense.rank, dense.device)
    np.testing.assert_allclose(fit.theta, dense.theta, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(fit.stderr, dense.stderr, rtol=1e-6)
    np.testing.assert_allclose([fit.cost, fit.r2], [dense.cost, dense.r2], rtol=1e-8)
    np.testing.assert_allclose(fit.costs[0], dense.costs[0], rtol=1e-10)


def test_a_constant_column_leaves_the_intercept_unidentified():
    with pytest.warns(gdjax.RankWarning, match="'intercept', 'c'"):
        fit = gdjax.fit(shops().assign(c=3.0), "squared", features=["c", "a", "shop"])
    assert np.flatnonzero(np.isnan(fit.stderr)).tolist() == [0, 1]


def test_an_exact_fit_of_several_targets_keeps_its_digits():
    frame = shops()
    X = dummies(frame)
    theta = np.random.default_rng(2).integers(1, 9, (X.shape[1], 2)) * [1, 2.0**-30]
    fit = gdjax.fit(frame[FEATURES], X @ theta, record_every=1)
    np.testing.assert_allclose(fit.theta, theta, rtol=1e-10)
    assert len(fit.path) == len(fit.costs)
    assert not fit.path[0].any()


def test_columns_that_sums_cannot_tell_apart_are_still_fitted(expands):
    frame = shops()
    frame["b"] = frame.a + 1e-7 * np.random.default_rng(3).normal(size=len(frame))
    fit = gdjax.fit(frame, "squared", features=["a", "b", "shop"])
    X = dummies(frame, ["a", "b", "shop"])
    X[:, 2] -= X[:, 1]  # exactly
    assert fit.theta[2] == pytest.approx(
        sm.OLS(frame.squared, X).fit(method="qr").params.iloc[2], rel=1e-7
    )


@pytest.mark.parametrize("level", ["s0000", "s0007"])
def test_a_level_with_one_outcome_is_named(level):
    frame = shops()
    frame.loc[frame.shop == level, "logistic"] = False
    with pytest.raises(gdjax.DataError, match=f"separable.*where 'shop' is '{level}'"):
        gdjax.fit(frame, "logistic", features=FEATURES, loss="logistic")


@pytest.mark.parametrize("loss", ["squared", "huber", "logistic", "poisson"])
@pytest.mark.parametrize("penalty", [{"l2": 1e-4}, {"l1": 1e-3}, {"l1": 2e-4, "l2": 1e-3}], ids=str)
def test_matrix_free_fits_are_optimal(loss, penalty):
    X, targets = counts(n=12_000)
    weights = np.arange(X.shape[0]) % 3.0
    fit = gdjax.fit(X, targets[loss], loss=loss, weights=weights, **penalty)
    assert_optimal(fit, X, targets[loss], loss, weights=weights, **penalty)
    assert np.isnan(fit.stderr).all()
    assert "no standard errors: a fit of over 10,000 terms" in fit.summary()
    assert len(fit.summary().splitlines()) < 220


def test_matrix_free_least_norm():
    X, targets = counts(m=300, n=11_000)
    X = X * np.resize([1, 3, 0.5], X.shape[1])
    with pytest.warns(gdjax.RankWarning, match="least norm"):
        fit = gdjax.fit(X, targets["squared"])
    centred = X.toarray() - X.mean(axis=0)
    expected = np.linalg.lstsq(centred, targets["squared"], rcond=1e-10)[0]
    np.testing.assert_allclose(fit.theta[1:], expected, atol=1e-7)


def test_matrix_free_does_not_claim_what_it_has_not_found(monkeypatch):
    monkeypatch.setattr("gdjax.solvers.large.choice.MOST_PRODUCTS", 5)
    X, targets = counts(n=12_000)
    with pytest.warns(gdjax.ConvergenceWarning):
        assert not gdjax.fit(X, targets["squared"], l2=1e-6).converged


def test_sparse_standard_errors_and_a_column_far_from_zero(tmp_path):
    rng = np.random.default_rng(0)
    X = sparse.random_array((3000, 300), density=0.02, rng=rng)
    X = sparse.hstack([X, 1e7 + rng.normal(size=(3000, 1))], format="csc")
    y = rng.normal(size=3000)
    fit, dense = gdjax.fit(X, y, cov="HC1"), X.toarray()
    dense[:, -1] -= 1e7
    oracle = sm.OLS(y, sm.add_constant(dense)).fit(cov_type="HC1")
    np.testing.assert_allclose(fit.theta[1:], oracle.params[1:], rtol=1e-8)
    np.testing.assert_allclose(fit.stderr[1:], oracle.bse[1:], rtol=1e-7)
    np.testing.assert_allclose(fit.predict(X), oracle.fittedvalues, atol=1e-9)

    fit.save(tmp_path / "model.json")
    loaded = gdjax.load(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < 200 * 300
    np.testing.assert_array_equal(loaded.stderr, fit.stderr)
    with pytest.raises(gdjax.DataError, match="no intervals"):
        loaded.predict(X, "mean")


@pytest.mark.parametrize(
    "form",
    [
        *(
            sparse.csr_matrix,
            sparse.csc_array,
            sparse.coo_array,
            sparse.lil_matrix,
            sparse.dok_array,
        ),
        *(BCOO.from_scipy_sparse, BCSR.from_scipy_sparse),
        lambda X: BCOO.fromdense(X.toarray(), n_batch=1),
        lambda X: BCOO.fromdense(X.toarray(), nse=X.nnz + 9),
        lambda X: sparse.csr_array(
            (X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr), X.shape
        ),
        lambda X: X.astype(np.int8),
    ],
)
def test_every_sparse_form_gives_the_dense_fit(form, expands):
    X, targets = counts(m=200, n=12)
    fit, dense = (
        gdjax.fit(form(X), targets["squared"], l2=0.1),
        gdjax.fit(X.toarray(), targets["squared"], l2=0.1),
    )
    np.testing.assert_allclose(fit.theta, dense.theta, rtol=1e-12)
    np.testing.assert_allclose(dense.predict(form(X)), dense.predict(X.toarray()), atol=1e-12)


def test_sparse_batches_and_bad_values():
    X, targets = counts(n=12_000)
    y = targets["logistic"]
    batches = gdjax.fit(
        lambda: ((X[at : at + 400], y[at : at + 400]) for at in range(0, 1500, 400)),
        loss="logistic",
        l2=0.01,
    )
    assert_optimal(batches, X, y, "logistic", l2=0.01)
    X.data[X.indptr[900]] = np.nan
    place = f"row 900, column {X.indices[X.indptr[900]]} of X"
    with pytest.raises(gdjax.DataError, match=place):
        gdjax.fit(X, y, l2=0.01)
    with pytest.raises(gdjax.DataError, match=place):
        batches.predict(X)


def peak(run):
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_values_stored(tmp_path):
    for m, n in ((2000, 10**6), (20_000, 10**6)):
        X, targets = counts(m, n)
        fit, used = peak(lambda: gdjax.fit(X, targets["squared"], l2=0.1))  # noqa: B023
        assert_optimal(fit, X, targets["squared"], l2=0.1)
        assert used < 400 * (n + X.nnz)
    fit.save(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < 30 * n
    np.testing.assert_array_equal(gdjax.load(tmp_path / "model.json").predict(X), fit.predict(X))


@pytest.mark.parametrize("cov", ["classical", "HC3", "town"])
def test_thousands_of_levels_need_no_square_matrix(cov, tmp_path):
    frame = shops(40_000, 4000)
    fit, used = peak(lambda: gdjax.fit(frame, "squared", features=FEATURES, cov=cov))
    assert used < 8 * 4000**2 / 4
    means = frame.groupby("shop")[["a", "squared"]].transform("mean")
    assert abs((frame.squared - fit.predict(frame)) @ (frame.a - means.a)) < 1e-7
    assert "shop[4,000 levels]" in repr(fit)
    assert len(fit.summary().splitlines()) < 30
    assert len(fit.table()["name"]) == 4008

    fit.save(tmp_path / "model.json")
    loaded = gdjax.load(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < 1000 * 4000
    assert loaded.summary() == fit.summary()
    np.testing.assert_array_equal(
        loaded.predict(frame[:99], "mean"), fit.predict(frame[:99], "mean")
    )


def wide(kind):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(40, 600)) + 5, rng.normal(size=(40, 2))
    if kind == "repeated rows":
        X[:5] = X[5:10]
    if kind == "units":
        X *= 10.0 ** rng.integers(-3, 4, 600)
    if kind == "low rank":
        X = X[:, :7] @ rng.normal(size=(7, 600))
    return X, y, rng.uniform(0.5, 2, 40)


@pytest.mark.parametrize("kind", ["plain", "repeated rows", "units", "low rank"])
@pytest.mark.parametrize("l2", [0, 0.3])
def test_wide_tables_against_the_svd(kind, l2):
    X, y, w = wide(kind)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = gdjax.fit(X, y, weights=w, l2=l2)
    assert [each.category for each in caught] == ([] if l2 else [gdjax.RankWarning])
    root = np.sqrt(w / w.sum())[:, None]
    centred = [root * (each - w @ each / w.sum()) for each in (X, y)]
    left, sizes, right = np.linalg.svd(centred[0], full_matrices=False)
    kept = sizes > 1e-11 * sizes[0]
    slopes = right[kept].T * (sizes / (sizes**2 + l2))[kept] @ left[:, kept].T @ centred[1]
    np.testing.assert_allclose(fit.theta[1:], slopes, atol=1e-10 * abs(slopes).max())
    np.testing.assert_allclose(
        fit.predict(X), X @ slopes + w @ (y - X @ slopes) / w.sum(), atol=1e-9
    )
    assert (fit.rank, fit.converged) == (kept.sum() + 1, True)


def test_a_wide_table_needs_no_terms_by_terms_matrix():
    rng = np.random.default_rng(5)
    X, y = rng.normal(size=(30, 4000)), rng.integers(2, size=30)
    for loss in ("squared", "logistic"):
        fit, used = peak(lambda: gdjax.fit(X, y, loss=loss, l2=0.1))  # noqa: B023
        assert_optimal(fit, X, y, loss, l2=0.1)
        assert used < 8 * 4000**2 / 8


def test_the_repr_of_many_targets_is_short(expands):
    rng = np.random.default_rng(6)
    fit = gdjax.fit(rng.normal(size=(90, 2)), rng.normal(size=(90, 1000)), degree=2)
    names = [line.split()[0] for line in repr(fit).splitlines()[2:8]]
    assert names == ["intercept", "x0", "x0^2", "x0*x1", "x1", "x1^2"]
    assert "and 997 more targets" in repr(fit)
    assert len(fit.summary().splitlines()) < 200
    assert len(fit.table()["theta"]) == 6000

"""Losses other than the squared, against statsmodels, scikit-learn and SciPy."""

import warnings
from dataclasses import dataclass
from decimal import Decimal, localcontext

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import linprog, minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import gdjax
from tests.oracles import conditioned, with_ones

FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}


def problem(loss, rows=300, seed=0):
    rng = np.random.default_rng(seed)
    X = conditioned(rng, rows, 4, 30)
    h = X @ [1, -1, 0.5, 0] + 0.3
    y = {
        "logistic": rng.random(rows) < expit(h),
        "poisson": rng.poisson(np.exp(h)),
        "huber": h + rng.standard_t(2, rows),
    }[loss]
    return X * [1, 100, 0.01, 1] + [0, 500, 0, -3], y.astype(float), rng.uniform(0.5, 2, rows)


def huber_minimum(A, y, delta, w=1.0):
    Q, R = np.linalg.qr(A)

    def cost(z):
        r = Q @ z - y
        clipped = r.clip(-delta, delta)
        return np.sum(w * clipped * (r - clipped / 2)), Q.T @ (w * clipped)

    z = minimize(cost, Q.T @ y, jac=True, method="BFGS", options={"gtol": 1e-12}).x
    for _ in range(3):  # the cost is quadratic near its minimum
        z = z - np.linalg.solve(Q.T * (w * (abs(Q @ z - y) <= delta)) @ Q, cost(z)[1])
    return np.linalg.solve(R, z)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("rows", [300, 60_000])
@pytest.mark.parametrize("weighted", [False, True])
def test_against_statsmodels(loss, rows, weighted):
    X, y, w = problem(loss, rows)
    w = w if weighted else None
    peer = sm.GLM(y, with_ones(X), FAMILIES[loss], freq_weights=w).fit(tol=1e-13)
    fit = gdjax.fit(X, y, loss=loss, weights=w)
    assert fit.converged
    np.testing.assert_allclose(fit.theta, peer.params, rtol=1e-9)
    np.testing.assert_allclose(fit.stderr, peer.bse, rtol=1e-6)
    np.testing.assert_allclose((fit.deviance, fit.aic), (peer.deviance, peer.aic), rtol=1e-10)
    middle, *ends = fit.predict(X[:9], "mean")
    np.testing.assert_allclose(middle, peer.fittedvalues[:9])
    expected = peer.get_prediction(with_ones(X[:9])).conf_int()
    np.testing.assert_allclose(np.transpose(ends), expected, rtol=1e-6)
    score = fit.score(X, y, w)
    assert (score.loss, score.r2) == (pytest.approx(fit.cost), pytest.approx(fit.r2))
    assert fit.costs[0] == pytest.approx(np.log(2) if loss == "logistic" else 1)
    assert "P>|z|" in fit.summary()


@pytest.mark.parametrize("loss", FAMILIES)
def test_robust_errors(loss):
    X, y, _ = problem(loss)
    model, labels = sm.GLM(y, with_ones(X), FAMILIES[loss]), np.arange(len(y)) % 20
    expected = model.fit(tol=1e-13, cov_type="HC0").bse
    np.testing.assert_allclose(gdjax.fit(X, y, loss=loss, cov="HC0").stderr, expected, rtol=1e-6)
    expected = model.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": labels}).bse
    np.testing.assert_allclose(gdjax.fit(X, y, loss=loss, cov=labels).stderr, expected, rtol=1e-6)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "HC2", "HC3", "clustered"])
def test_weights_count_as_repeated_rows(loss, cov):
    X, y, _ = problem(loss, 60)
    copies, labels = np.arange(60) % 5, np.arange(60) % 12

    def fitted(rows, weights):
        kind = labels[rows] if cov == "clustered" else cov
        return gdjax.fit(X[rows], y[rows], loss=loss, weights=weights, cov=kind)

    weighted, repeated = fitted(np.arange(60), copies), fitted(np.arange(60).repeat(copies), None)
    for name in ("cov", "observations", "bic", "aic", "deviance", "adjusted_r2"):
        np.testing.assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-7)


def test_a_table_of_counts():
    x, y, copies = [0, 0, 1, 1, 2, 2], [0, 1] * 3, [40, 10, 25, 25, 15, 35]
    fit = gdjax.fit(x, y, loss="logistic", weights=copies, cov="HC0")
    np.testing.assert_allclose(fit.stderr, [0.295, 0.231], atol=5e-4)
    assert fit.bic == pytest.approx(191.00, abs=5e-3)


@pytest.mark.parametrize("copies", [1, 20_000])
def test_the_deviance_of_large_counts(copies):
    """Each count is one standard deviation from its mean, and Poisson's law is normal here."""
    y = np.tile([1e14 - 1e7, 1e14 + 1e7, 4e14 - 2e7, 4e14 + 2e7], copies)
    fit = gdjax.fit(np.tile([0, 0, 1, 1], copies), y, loss="poisson")
    assert fit.deviance == pytest.approx(len(y), rel=1e-6)
    assert fit.log_likelihood == pytest.approx(-(np.log(2 * np.pi * y) + 1).sum() / 2, rel=1e-7)


def test_the_deviance_of_shares_of_many_trials():
    y = np.array([0.3 - 1e-7, 0.3 + 1e-7, 0.8 - 2e-7, 0.8 + 2e-7])
    fit = gdjax.fit([0, 0, 1, 1], y, loss="logistic", weights=np.full(4, 1e14))
    with localcontext(prec=40):
        shares = np.array([Decimal(share) for share in (*y, *(1 - y))]).reshape(4, 2)
        exact = sum(share * (2 * share / sum(pair)).ln() for pair in shares for share in pair)
    assert fit.deviance == pytest.approx(2e14 * float(exact), rel=1e-6)


def pseudo_huber(h, y):
    return jnp.sqrt(1 + (h - y) ** 2)


@pytest.mark.parametrize("noise", [0.01, 3, 1e6])
def test_hubers_intervals_cover_in_any_units(noise):
    x, rng, covered = np.linspace(50, 200, 101), np.random.default_rng(0), []
    for _ in range(100):
        fit = gdjax.fit(x, 3000 * x + noise * rng.normal(size=101), loss="huber")
        _, lower, upper = fit.predict([80, 170], "mean", level=0.8)
        covered += list((lower < [240e3, 510e3]) & (upper > [240e3, 510e3]))
        assert fit.converged
    assert 0.7 < np.mean(covered) < 0.9  # three standard errors


@pytest.mark.parametrize("loss", ["huber", pseudo_huber])
@pytest.mark.parametrize("cov", ["classical", "HC3", np.arange(4000) % 500])
@pytest.mark.parametrize("weighted", [False, True])
def test_errors_far_above_delta_are_those_of_a_median(loss, cov, weighted):
    """The sandwich for least absolute deviations, with the true density of the noise at 0."""
    rng = np.random.default_rng(0)
    A = with_ones(rng.uniform(0, 1, (4000, 2)))
    w = 1 / (1 + 4 * A[:, 1]) ** 2 if weighted else np.ones(4000)
    sd = 4e4 / np.sqrt(w)
    fit = gdjax.fit(A[:, 1:], sd * rng.normal(size=4000), loss=loss, cov=cov, weights=w)
    bread = np.linalg.inv(A.T * (2 * w / sd / np.sqrt(2 * np.pi)) @ A)
    expected = np.sqrt(np.diag(bread @ (A.T * w**2 @ A) @ bread))
    np.testing.assert_allclose(fit.stderr, expected, rtol=0.2)  # the window holds 500 rows


@pytest.mark.parametrize(("rows", "columns"), [(3, 1), (10, 7)])
def test_hubers_errors_follow_the_noise_with_few_rows_to_spare(rows, columns):
    rng = np.random.default_rng(0)
    for _ in range(5):
        X, y = rng.normal(size=(rows, columns)), 1e6 * rng.normal(size=rows)
        ratio = gdjax.fit(X, y, loss="huber").stderr / gdjax.fit(X, y).stderr
        assert ((ratio > 0.1) & (ratio < 10)).all()


def test_a_flat_minimum_is_converged():
    y = np.array([0, 1e3, 3e3, 9e3, 5e3, 2e4])
    fit = gdjax.fit([0, 0, 0, 0, 1, 1], y, loss="huber")
    first, second = fit.predict([0, 1])
    assert fit.converged
    assert 1e3 < first < 3e3
    assert 5e3 < second < 2e4
    assert (fit.stderr > 1e3).all()


@pytest.mark.parametrize(
    ("loss", "own"),
    [
        ("logistic", lambda h, y: jnp.logaddexp(0, h) - y * h),
        ("poisson", lambda h, y: jnp.exp(h) - y * h),
    ],
)
def test_a_hand_written_likelihood_keeps_its_hessian(loss, own):
    X, y, _ = problem(loss)
    peer = sm.GLM(y, with_ones(X), FAMILIES[loss]).fit(tol=1e-13, cov_type="HC0")
    np.testing.assert_allclose(gdjax.fit(X, y, loss=own, cov="HC0").stderr, peer.bse, rtol=1e-6)


@pytest.mark.parametrize("rows", [300, 60_000])
@pytest.mark.parametrize(("loss", "delta"), [("huber", 1), (gdjax.huber(0.1), 0.1)])
def test_huber(rows, loss, delta):
    X, y, w = problem("huber", rows)
    expected = huber_minimum(with_ones(X), y, delta, w)
    np.testing.assert_allclose(gdjax.fit(X, y, loss=loss, weights=w).theta, expected, rtol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_huber_with_residuals_in_the_thousands(seed):
    X, y, _ = problem("huber", seed=seed)
    y = 3000 * y + 1e6
    fit = gdjax.fit(X, y, loss="huber")
    pull = (fit.predict(X) - y).clip(-1, 1) @ np.linalg.qr(with_ones(X))[0]
    assert fit.converged
    assert abs(pull).max() < 1e-7


def test_a_kinked_loss_converges_or_says_so():
    X, y, _ = problem("huber")
    least = -linprog(-y, A_eq=with_ones(X).T, b_eq=np.zeros(5), bounds=(-1, 1)).fun / len(y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gdjax.ConvergenceWarning)
        fit = gdjax.fit(X, y, loss=lambda h, y: abs(h - y))
    assert fit.converged != bool(caught)
    assert fit.cost == pytest.approx(least, rel=1e-9 if fit.converged else 1e-3)


@pytest.mark.parametrize("loss", [lambda h, y: (h - y) ** 2, gdjax.huber(1e3)])
@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_own_squared_loss_gives_least_squares(loss, cov):
    X, y, w = problem("huber")
    options = {"degree": 2, "weights": w, "cov": cov}
    fit, plain = (
        gdjax.fit(X, y, loss=loss, **options),
        gdjax.fit(X, y, **options),
    )
    np.testing.assert_allclose(fit.theta, plain.theta, rtol=1e-9)
    np.testing.assert_allclose(fit.stderr, plain.stderr, rtol=1e-9)
    np.testing.assert_allclose(fit.table()["p"], plain.table()["p"], rtol=1e-6)


def test_a_loss_that_is_not_convex():
    X, y, _ = problem("huber")
    fit = gdjax.fit(X, y, loss=lambda h, y: jnp.log1p((h - y) ** 2))
    r = fit.predict(X) - y
    assert fit.converged
    assert abs(r / (1 + r**2) @ np.linalg.qr(with_ones(X))[0]).max() < 1e-9


@pytest.mark.parametrize("rows", [300, 30_000])
def test_penalties(rows):
    X, y, _ = problem("poisson", rows)
    peer = PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(gdjax.fit(X, y, loss="poisson", l2=0.1).theta[1:], peer.coef_, 1e-7)
    X, y, _ = problem("logistic", rows)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    peer = LogisticRegression(C=1 / (0.04 * rows), l1_ratio=0.75, solver="saga", tol=1e-11)
    peer.set_params(max_iter=10**4, random_state=0).fit(X, y)
    fit = gdjax.fit(X, y, loss="logistic", l1=0.03, l2=0.01)
    np.testing.assert_allclose(fit.theta[1:], peer.coef_[0], rtol=1e-6)
    assert 0 in fit.theta


def test_powers_of_years_and_dependent_columns():
    rng = np.random.default_rng(0)
    t = rng.integers(-20, 21, 500)
    y = rng.poisson(np.exp(np.sin(t / 10)))
    peer = sm.GLM(y, np.vander(t / 20, 10), FAMILIES["poisson"]).fit(tol=1e-13)
    fit = gdjax.fit(2000 + t, y, degree=9, loss="poisson")
    np.testing.assert_allclose(fit.predict(2000 + t), peer.fittedvalues, rtol=1e-8)
    with pytest.warns(gdjax.RankWarning):
        twins = gdjax.fit(np.c_[t, t], y, loss="poisson")
    np.testing.assert_allclose(twins.theta[1:], gdjax.fit(t, y, loss="poisson").theta[1] / 2)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("oddity", ["rare column", "far outlier", "sorted"])
def test_a_misleading_sample_costs_only_steps(loss, oddity):
    X, y, _ = problem(loss, 100_000)
    if oddity == "rare column":
        X[:, 3], X[1:4, 3], y[1:4] = 0, 1, [0, 1, 1]
    elif oddity == "far outlier":
        X[1, 0], y[1] = 1e6, 1
    else:
        X, y = X[np.argsort(y)], np.sort(y)
    fit = gdjax.fit(lambda: zip(np.split(X, 2), np.split(y, 2), strict=True), loss=loss)
    mean, A = fit.predict(X), with_ones(X)
    curvature = mean * (1 - mean) if loss == "logistic" else mean
    Q = np.linalg.qr(A * np.sqrt(curvature)[:, None], mode="r")
    assert fit.converged
    assert np.linalg.norm(np.linalg.solve(Q.T, A.T @ (mean - y))) < 1e-6  # in standard errors


def test_textbook_steps():
    X, y, w = problem("logistic")
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    theta, A = np.zeros(5), with_ones(X)
    for _ in range(20):
        theta -= 0.5 * A.T @ (w * (expit(A @ theta) - y)) / w.sum()
    fit = gdjax.fit(X, y, loss="logistic", weights=w, learning_rate=0.5, steps=20)
    np.testing.assert_allclose(fit.theta, theta)
    assert (fit.cost, fit.converged) == (pytest.approx(fit.costs[-1]), False)
    assert gdjax.fit(X, y, loss="logistic", learning_rate=2).converged


@pytest.mark.parametrize("rows", [200, 50_000])
@pytest.mark.parametrize("kind", ["complete", "one group", "all alike", "no counts"])
def test_no_minimum(rows, kind):
    X, y, _ = problem("poisson" if kind == "no counts" else "logistic", rows)
    X[:, 3] = np.arange(rows) % 10 == 0
    y = {"complete": X[:, 0] > 0.1, "all alike": 0 * y}.get(kind, y * (1 - X[:, 3]))
    loss = "poisson" if kind == "no counts" else "logistic"
    cause = {"complete": "separable by .*'x0'", "all alike": "every y"}.get(kind, "'x3' is 1")
    with pytest.raises(gdjax.DataError, match=f"no minimum.*{cause}"):
        gdjax.fit(X, y, loss=loss)
    assert kind == "all alike" or gdjax.fit(X, y, loss=loss, l2=1e-4).converged


def test_own_loss_with_no_minimum_is_not_converged():
    x = np.linspace(-1, 1, 20)
    with pytest.warns(gdjax.ConvergenceWarning):
        assert not gdjax.fit(x, np.sign(x), loss=lambda h, y: jnp.exp(-y * h)).converged


@pytest.mark.parametrize(
    ("loss", "value", "message"),
    [
        ("logistic", 2, "row 70001, .*from 0 to 1, not 2"),
        ("poisson", -1, "row 70001, .*0 or more, not -1"),
        (lambda h, y: jnp.mean((h - y) ** 2), 1, "one value for each row"),
        (lambda h, y: jnp.where(y > 5, jnp.sqrt(-abs(h) - 1), h**2), 1, "row 0: the gradient"),
    ],
)
def test_bad_losses_and_labels(loss, value, message):
    X, y, _ = problem("logistic", 80_000)
    y[70_001] = value
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.fit(X, y, loss=loss)


def test_a_bad_label_in_a_file_is_placed_by_the_files_own_rows(tmp_path):
    (tmp_path / "votes.csv").write_text("x,y\n1,0\nNA,1\n3,2\n4,1\n")
    with pytest.raises(gdjax.DataError, match=r"votes.csv.*row 3.*from 0 to 1, not 2"):
        gdjax.fit(tmp_path / "votes.csv", "y", loss="logistic")


@pytest.mark.parametrize("kind", [float, np.atleast_1d])
def test_a_loss_is_read_afresh_at_each_fit(kind):
    def shifted(h, y):
        return (h - y - shift) ** 2

    x = np.arange(5.0)
    for value in (1, 2):
        shift = kind(value)
        np.testing.assert_allclose(gdjax.fit(x, 3 * x, loss=shifted).theta, [value, 3])


def test_a_loss_need_not_be_hashable():
    @dataclass
    class Shifted:
        shift: float

        def __call__(self, h, y):
            return (h - y - self.shift) ** 2

    x = np.arange(5.0)
    np.testing.assert_allclose(gdjax.fit(x, 3 * x, loss=Shifted(2)).theta, [2, 3])


@pytest.mark.parametrize("loss", [lambda h, y: np.cosh(h - y), lambda r: r**2, gdjax.huber])
def test_a_loss_that_cannot_be_traced_is_refused(loss):
    with pytest.raises(gdjax.DataError, match=r"function of \(prediction, y\), written with jax"):
        gdjax.fit([1, 2, 3], [1, 2, 4], loss=loss)


def test_hubers_delta_is_any_positive_number():
    assert gdjax.huber(np.array(0.5)) == gdjax.huber(jnp.array(0.5)) == gdjax.huber(0.5)
    for delta in (None, "1", 0):
        with pytest.raises(gdjax.DataError, match="delta"):
            gdjax.huber(delta)


@pytest.mark.parametrize("dtype", [np.longdouble, ">f8"])
def test_targets_of_types_that_jax_lacks(dtype):
    x = np.arange(256.0)
    fit = gdjax.fit(x, (3 * x + 2).astype(dtype), loss="huber")
    np.testing.assert_allclose(fit.theta, [2, 3])


@pytest.mark.parametrize("options", [{}, {"batch_size": 20}])
def test_a_learning_rate_takes_its_steps_on_separable_data(options):
    x = np.linspace(-1, 1, 20)
    theta, A = np.zeros(2), with_ones(x)
    for _ in range(10):
        theta -= A.T @ (expit(A @ theta) - (x > 0.3)) / 20
    fit = gdjax.fit(x, x > 0.3, loss="logistic", learning_rate=1, steps=10, **options)
    np.testing.assert_allclose(fit.theta, theta)
    assert (fit.steps, fit.converged, fit.cost) == (10, False, pytest.approx(fit.costs[-1]))
    with pytest.warns(gdjax.ConvergenceWarning, match="separable"):
        gdjax.fit(x, x > 0.3, loss="logistic", learning_rate=1, tol=1e-2)

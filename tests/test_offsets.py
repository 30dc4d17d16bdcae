import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import gdjax
from gdjax import DataError, fit
from tests.oracles import with_ones

FAMILIES = {
    "squared": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "logistic": sm.families.Binomial(),
}


def made(loss, rows=400, level=0.0):
    rng = np.random.default_rng(0)
    X, offset = rng.normal(2, 1, (rows, 3)), rng.normal(level, 1, rows)
    h = X @ [0.3, -0.2, 0.1] + offset - level
    draws = {
        "squared": h + rng.normal(size=rows),
        "poisson": rng.poisson(np.exp(h)),
        "logistic": rng.random(rows) < 1 / (1 + np.exp(-h)),
    }
    return X, draws[loss].astype(float), offset, rng.integers(1, 4, rows).astype(float)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("weighted", [False, True])
def test_matches_statsmodels(loss, weighted):
    X, y, offset, weights = made(loss)
    weights = weights if weighted else None
    ours = fit(X, y, loss=loss, offset=offset, weights=weights)
    given = {"var_weights" if loss == "squared" else "freq_weights": weights}
    peer = sm.GLM(y, with_ones(X), FAMILIES[loss], offset=offset, **given).fit(tol=1e-13)
    assert_allclose(ours.theta, peer.params, rtol=1e-8)
    assert_allclose(ours.stderr, peer.bse, rtol=1e-6)
    assert_allclose(ours.deviance, peer.deviance, rtol=1e-9)
    assert_allclose(ours.predict(X, offset=offset), peer.fittedvalues, rtol=1e-7)
    assert_allclose(ours.predict(X, offset=0), peer.predict(with_ones(X)), rtol=1e-7)
    assert_allclose(ours.score(X, y, weights, offset).r2, ours.r2, rtol=1e-7)


@pytest.mark.parametrize("loss", ["poisson", "logistic"])
@pytest.mark.parametrize("level", [-800, 25, 800])
def test_an_offset_far_from_zero_only_moves_the_intercept(loss, level):
    X, y, offset, _ = made(loss)
    near, far = (fit(X, y, loss=loss, offset=offset + by) for by in (0, level))
    assert far.converged
    assert_allclose(far.theta + np.eye(4)[0] * level, near.theta, atol=1e-7)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_every_kind_of_source(loss, tmp_path):
    X, y, offset, weights = made(loss)
    expected = fit(X, y, loss=loss, offset=offset, weights=weights)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, w=weights, exposure=offset)
    frame.to_csv(path := tmp_path / "rows.csv", index=False)

    def batches():
        return ((X[at::4], y[at::4], weights[at::4], offset[at::4]) for at in range(4))

    named = fit(path, "y", loss=loss, offset="exposure", weights="w")
    others = [
        fit(frame, "y", loss=loss, offset=frame.exposure, weights="w"),
        fit(batches, loss=loss),
        fit(sparse.csr_array(X), y, loss=loss, offset=offset, weights=weights),
        fit(X, y, loss=loss, offset=offset, weights=weights, device=jax.devices()),
    ]
    for found in (named, *others):
        assert_allclose(found.theta, expected.theta, rtol=1e-8)
    named.save(tmp_path / "model.json")
    loaded = gdjax.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(frame), expected.predict(X, offset=offset), rtol=1e-7)
    assert_allclose(loaded.score(frame).loss, expected.score(X, y, offset=offset).loss, rtol=1e-7)


def test_many_levels_and_a_set_rate():
    X, y, offset, _ = made("poisson", rows=6000)
    frame = pd.DataFrame({"x": X[:, 0], "y": y + 1, "town": np.arange(6000) % 300})
    ours = fit(frame, "y", categorical="town", loss="poisson", offset=offset)
    gaps = frame.y - ours.predict(frame, offset=offset)
    assert abs(gaps.groupby(frame.town).sum()).max() < 1e-6
    assert abs(gaps @ frame.x) < 1e-5

    A, theta = with_ones(X), np.zeros(4)
    for _ in range(5):
        theta -= 0.01 * A.T @ (np.exp(A @ theta + offset) - y) / len(y)
    stepped = fit(X, y, loss="poisson", offset=offset, learning_rate=0.01, steps=5)
    assert_allclose(stepped.theta, theta, rtol=1e-10)


def test_a_missing_or_bad_offset_is_refused():
    X, y, offset, _ = made("poisson")
    with pytest.raises(DataError, match="fitted with an offset"):
        fit(X, y, loss="poisson", offset=offset).predict(X)
    with pytest.raises(DataError, match="400 rows, but offset has 399"):
        fit(X, y, offset=offset[1:])
    offset[7] = -np.inf
    with pytest.raises(DataError, match="row 7, offset: -inf is not finite"):
        fit(X, y, loss="poisson", offset=offset)

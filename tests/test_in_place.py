"""Predictions, scores, clustered errors and folds of rows that stay on their devices."""

import numpy as np
import pytest

import gdjax
from gdjax.data import devices, shards
from gdjax.model.inference import durbin_watson
from tests.test_devices import ROWS, problem, put


@pytest.fixture(autouse=True)
def whole_fetches(monkeypatch):
    """The blocks whose every row was brought to the host."""
    found, on_host = [], shards.on_host

    def recording(block):
        found.extend([block] * (not isinstance(block.X, np.ndarray)))
        return on_host(block)

    monkeypatch.setattr(shards, "on_host", recording)
    monkeypatch.setattr(durbin_watson, "FEW_CELLS", 0)  # or else so small a table is fetched
    return found


def test_predict_and_score(whole_fetches, monkeypatch):
    monkeypatch.setattr(devices, "WORK_CELLS", 2**17)  # several chunks, and one that overlaps
    X, y, offset = problem()
    fit = gdjax.fit(X, y, offset=offset)
    expected = fit.theta[0] + X @ fit.theta[1:] + offset
    np.testing.assert_allclose(fit.predict(put(X), offset=offset), expected, atol=1e-12)
    assert fit.score(put(X), put(y), offset=offset).r2 == pytest.approx(fit.r2)
    assert not whole_fetches
    X = X.copy()
    X[31_007, 1] = np.nan
    with pytest.raises(gdjax.DataError, match="row 31007, column 1"):
        fit.predict(put(X), offset=offset)


@pytest.mark.parametrize("ways", [1, 2])
def test_clustered_errors(whole_fetches, ways):
    X, y, weights = problem()
    labels = [np.arange(ROWS) % 37, np.arange(ROWS) // 1500][:ways]
    options = {"cov": gdjax.Cluster(*labels), "weights": weights * (labels[0] != 5)}
    y = np.column_stack([y, np.sin(y)])
    found, host = gdjax.fit(put(X), put(y), **options), gdjax.fit(X, y, **options)
    np.testing.assert_allclose(found.stderr, host.stderr, rtol=1e-8)
    assert not whole_fetches


@pytest.mark.parametrize(
    ("options", "stays"),
    [
        ({"degrees": [1, 2], "l2": [0, 1]}, True),
        ({"degrees": [1], "folds": "forward", "weights": problem()[2]}, True),
        ({"degrees": [1], "folds": 2, "loss": "huber"}, True),
        ({"degrees": [1, 12]}, False),  # it needs QR
    ],
)
def test_select(whole_fetches, options, stays):
    X, y, _ = problem()
    found, host = gdjax.select(put(X[:, 0]), put(y), **options), gdjax.select(X[:, 0], y, **options)
    np.testing.assert_allclose(found.scores[:2], host.scores[:2], rtol=1e-7)
    np.testing.assert_allclose(found.fit.theta, host.fit.theta, rtol=1e-7)
    assert (not whole_fetches) == stays

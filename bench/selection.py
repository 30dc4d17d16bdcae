"""`select` against GridSearchCV and LassoCV."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.testing import assert_allclose
from sklearn.linear_model import LassoCV, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import gdjax
from bench.timing import Timing, duration, machine, print_table, race

DEGREES, PENALTIES, FOLDS = list(range(1, 11)), [1e-8, 1e-6, 1e-4, 1e-2, 1.0], 5


def grid_search(X: Any, y: Any) -> Any:
    """Ridge's alpha is l2 times the training rows, whose number varies by one among the folds."""
    alphas = [l2 * len(X) * (FOLDS - 1) / FOLDS for l2 in PENALTIES]
    search = GridSearchCV(
        make_pipeline(PolynomialFeatures(include_bias=False), Ridge()),
        {"polynomialfeatures__degree": DEGREES, "ridge__alpha": alphas},
        scoring="neg_mean_squared_error",
        cv=KFold(FOLDS, shuffle=True, random_state=0),
    )
    return -search.fit(X, y).cv_results_["mean_test_score"]


def compared(rows: str, timings: dict[str, Timing], rtol: float) -> list[str]:
    ours, peer = timings.values()
    assert_allclose(ours.result, peer.result, rtol=rtol)
    times = [duration(seconds) for seconds in (ours.first, ours.warm, peer.warm)]
    difference = abs(ours.result / peer.result - 1).max()
    return [rows, *times, f"{peer.warm / ours.warm:.1f}×", f"{difference:.0e}"]


def selections() -> Iterator[list[str]]:
    for rows in (2**10, 2**18):
        rng = np.random.default_rng(0)
        X = rng.uniform(-2, 2, size=(rows, 1))
        y = np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=rows)

        def ours(X: Any = X, y: Any = y) -> Any:
            return gdjax.select(X, y, DEGREES, PENALTIES, FOLDS).table()["validation"]

        timings = race({"select": ours, "GridSearchCV": partial(grid_search, X, y)}, rounds=2)
        yield compared(f"{rows:,}", timings, rtol=1 / rows)


def path(shared: float) -> list[str]:
    """Columns in many units, far from 0, with this share of their variance from a few factors."""
    rng = np.random.default_rng(0)
    rows, columns = 120_000, 90
    Z = rng.normal(size=(rows, 8)) @ rng.normal(size=(8, columns)) * np.sqrt(shared / 8)
    Z += np.sqrt(1 - shared) * rng.normal(size=(rows, columns))
    y = 2000 + Z @ (rng.normal(size=columns) * (rng.random(columns) < 0.5))
    y += 10 * rng.normal(size=rows)
    X = (Z + rng.uniform(-20, 20, columns)) * rng.uniform(1, 4, columns)
    l1 = abs((y - y.mean()) @ X).max() / rows * np.geomspace(1, 1e-3, 50)

    def ours() -> Any:
        return gdjax.select(X, y, l1=l1, folds=FOLDS).table()["validation"]

    def peer() -> Any:
        folds = KFold(FOLDS, shuffle=True, random_state=0)
        return LassoCV(alphas=l1, cv=folds).fit(X, y).mse_path_.mean(axis=1)

    # LassoCV keeps its default tolerance, which stops it short of the minimum.
    return compared(f"{shared:g}", race({"select": ours, "LassoCV": peer}, rounds=2), rtol=1e-2)


def main() -> None:
    print(machine())
    after = ["speed-up", "largest relative difference"]
    print_table(
        f"{len(DEGREES)} degrees × {len(PENALTIES)} penalties × {FOLDS} folds, refit included",
        ["rows", "select, first call", "select", "GridSearchCV", *after],
        selections(),
    )
    print_table(
        f"50 l1 values × {FOLDS} folds on 120,000 × 90, refit included",
        ["shared variance", "select, first call", "select", "LassoCV", *after],
        map(path, (0.4, 0.8)),
    )


if __name__ == "__main__":
    main()

"""The multinomial loss beside scikit-learn.

    python -m bench.classes

Each of its solvers gets the loosest tolerance with which J comes within 1e-6 of the least.
"""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import gdjax
from bench.timing import duration, machine, print_table, race

SAME_COST = 1e-6
TOLERANCES = [1e-4, 1e-5, 1e-6, 1e-8]
MOST_ITERATIONS = 300  # so that the benchmark ends


def made(rows: int, columns: int, classes: int, correlated: bool) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    if correlated:
        X += rng.normal(size=(rows, 5)) @ rng.normal(size=(5, columns)) / 2
    h = X @ rng.normal(size=(columns, classes)) * 2 / np.sqrt(columns)
    y = (h + rng.gumbel(size=h.shape)).argmax(axis=1)
    return X + rng.uniform(0, 2, columns) * correlated, y


def cases() -> Iterator[tuple[str, Any, Any, float]]:
    yield "digits, l2 = 0.001", *load_digits(return_X_y=True), 1e-3
    for shape, l2 in [((200_000, 50, 10), 0.0), ((50_000, 512, 100), 1e-3)]:
        for correlated in (False, True):
            title = "{:,} × {}, {} classes".format(*shape) + (f", l2 = {l2}" if l2 else "")
            yield (
                f"{title}, {'correlated' if correlated else 'independent'}",
                *made(*shape, correlated),
                l2,
            )


def cost(X: Any, y: Any, l2: float, theta: Any) -> float:
    logs = log_softmax(X @ theta[1:] + theta[0], axis=1)
    return float(-logs[np.arange(len(y)), y].mean() + l2 / 2 * np.square(theta[1:]).sum())


def peer(X: Any, y: Any, l2: float, solver: str, tol: float) -> Any:
    C = 1 / (l2 * len(y)) if l2 else np.inf
    model = LogisticRegression(C=C, solver=solver, tol=tol, max_iter=MOST_ITERATIONS).fit(X, y)
    return np.vstack([model.intercept_, model.coef_.T]), model.n_iter_.max()


def row(title: str, X: Any, y: Any, l2: float) -> list[str]:
    ours = partial(gdjax.fit, X, y, loss="multinomial", l2=l2)
    least = cost(X, y, l2, ours().theta)
    own, times = race({"gdjax": ours}, rounds=1)["gdjax"].warm, {}
    small = X.shape[1] * (y.max() + 1) < 1000
    for solver in ["newton-cg", "lbfgs", *["newton-cholesky"] * int(small)]:
        for tol in TOLERANCES:
            start = time.perf_counter()
            theta, iterations = peer(X, y, l2, solver, tol)
            seconds, reached = time.perf_counter() - start, cost(X, y, l2, theta)
            assert reached > least * (1 - 1e-10)
            if reached <= least * (1 + SAME_COST):
                times[solver] = seconds
            beaten = seconds >= min(times.values(), default=np.inf)
            if beaten or iterations >= MOST_ITERATIONS:
                break
    best = min(times, key=times.__getitem__)
    return [title, duration(own), f"{best}: {duration(times[best])}", f"{times[best] / own:.1f}×"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header = ["table", "gdjax", "scikit-learn", "ratio"]
    print_table(f"Classes ({machine()})", header, (row(*case) for case in cases()))

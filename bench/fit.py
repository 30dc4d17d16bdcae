"""Least squares beside its peers: python -m bench.fit [SECTION…]"""

import statistics
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import Lasso, LinearRegression, Ridge

import gdjax
from bench.problems import HEADER, coefficients, contest, distance, linear, main
from bench.timing import duration, peak_bytes, print_table, race
from gdjax.sklearn import GDRegressor

SHAPES = [(2**23, 4), (2**21, 32), (2**18, 256)]
SHAPES += [(10_000_019, 1), (3_000_017, 11), (500_009, 100), (60_013, 700), (20_011, 2000)]


def peers(X, y, weights=None, without=()):
    models = {
        "Ridge": Ridge(alpha=0, solver="cholesky"),
        "LinearRegression": LinearRegression(),
        "glum": GeneralizedLinearRegressor(family="normal", alpha=0),
    }
    return {
        name: lambda model=model: coefficients(model.fit(X, y, sample_weight=weights))
        for name, model in models.items()
        if name not in without
    }


def theta(X, y, **options):
    return gdjax.fit(X, y, **options).theta


def shapes():
    ratios = []

    def row(shape):
        X, y = linear(*shape)
        ours = partial(theta, X, y)
        others = peers(X, y, without=["LinearRegression"] * (shape[1] > 256))  # far slower there
        result = contest(ours, others, rounds=6, bare=lambda: (X.T @ X, X.T @ y))
        ratios.append(result.ratio)
        bare = result.ours.warm / result.timings["bare"].warm
        memory = peak_bytes(ours) / X.nbytes
        return ("{:,} × {:,}".format(*shape), *result.cells, f"{bare:.2f}", f"{memory:.1%}")

    header = ("float64", *HEADER, "time over bare products", "extra memory over X")
    print_table("Default fit", header, map(row, SHAPES))
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")


def forms():
    def cases():
        X, y = linear(1_500_007, 24)
        yield "float32", X.astype(np.float32), y.astype(np.float32), {}
        yield "int64", (X * 100).astype(np.int64), y, {}
        yield "Fortran order", np.asfortranarray(X), y, {}
        yield "every other row and column", np.repeat(X, 2, axis=1)[::2, ::2], y[::2], {}
        yield "weights", X, y, {"weights": np.random.default_rng(0).uniform(0.5, 2, len(y))}
        yield "offset 1e6", X + 1e6, y, {}
        yield "no noise", *linear(*X.shape, noise=0), {}
        yield "a dependent column", np.c_[X, X[:, 0] + X[:, 1]], y, {}
        yield "JAX array", jax.numpy.asarray(X, np.float32), jax.numpy.asarray(y, np.float32), {}
        yield "pandas frame", pd.DataFrame(X).add_prefix("x"), pd.Series(y), {}
        yield "Polars frame", pl.DataFrame(X), pl.Series(y), {}

    def row(name, X, y, options):
        without = ["glum"] * (name in ("a dependent column", "JAX array"))  # it raises on these
        tolerance = 1e-4 if getattr(X, "dtype", None) == np.float32 else 1e-6
        others = peers(X, y, without=without, **options)
        return (name, *contest(partial(theta, X, y, **options), others, tolerance).cells)

    def rows():
        yield from (row(*case) for case in cases())
        X, y = linear(1_500_007, 24)
        result = contest(lambda: coefficients(GDRegressor().fit(X, y)), peers(X, y))
        yield ("through GDRegressor", *result.cells)

    print_table("Forms of input, 1,500,007 × 24", ("input", *HEADER), rows())


def models():
    def rows():
        x = np.random.default_rng(0).uniform(0, 10, 2**22)
        y = np.sin(x) + np.random.default_rng(1).normal(size=len(x)) / 10
        peer = {"Polynomial.fit": lambda: np.polynomial.Polynomial.fit(x, y, 8).convert().coef}
        yield ("degree 8, 2²² points", *contest(partial(theta, x, y, degree=8), peer).cells)

        X, y = linear(2**20, 64)
        lasso = Lasso(alpha=0.1, precompute=True, tol=1e-8)
        peer = {"Lasso": lambda: coefficients(lasso.fit(X, y))}
        yield ("l1, 2²⁰ × 64", *contest(partial(theta, X, y, l1=0.1), peer).cells)
        ridge = Ridge(alpha=0.1 * len(y), solver="cholesky")
        peer = {"Ridge": lambda: coefficients(ridge.fit(X, y))}
        yield ("l2, 2²⁰ × 64", *contest(partial(theta, X, y, l2=0.1), peer).cells)

        for shape in SHAPES[:3]:
            X, y = linear(*shape)
            fit, model = gdjax.fit(X, y), Ridge(alpha=0).fit(X, y)
            result = contest(partial(fit.predict, X), {"Ridge": partial(model.predict, X)})
            yield ("predict, {:,} × {}".format(*shape), *result.cells)

    print_table("Other models, and predict", ("work", *HEADER), rows())


def small():
    def row(shape):
        X, y = linear(*shape)
        others = peers(X, y, without=["glum"])
        return ("{:,} × {}".format(*shape), *contest(partial(theta, X, y), others, rounds=50).cells)

    sizes = [(100, 3), (2_000, 10), (30_000, 20)]
    print_table("Small tables", ("float64", *HEADER), map(row, sizes))


def textbook():
    X, y = linear(2**20, 32)

    @jax.jit
    def twenty_steps(A, y):
        def step(theta, _):
            slope = jax.grad(lambda theta: ((A @ theta - y) ** 2).mean() / 2)(theta)
            return theta - 0.01 * slope, None

        return jax.lax.scan(step, jax.numpy.zeros(33), length=20)[0]

    with jax.enable_x64(True):
        data = jax.device_put((np.c_[np.ones(len(X)), X], y))
        ours = partial(theta, X, y, learning_rate=0.01, steps=1000)
        fast, plain = race({"gdjax": ours, "scan": partial(twenty_steps, *data)}).values()
    if distance(np.asarray(plain.result), ours(steps=20)) > 1e-10:
        raise SystemExit("the iterates differ")
    times = map(duration, (fast.first, fast.warm, 50 * plain.warm))
    header = ("gdjax first", "gdjax warm", "plain scan, from 20 steps", "speed-up")
    row = (*times, f"{50 * plain.warm / fast.warm:,.0f}×")
    print_table("1,000 textbook steps, 2²⁰ × 32", header, [row])


def scaling():
    runs = {f"{rows:,}": partial(theta, *linear(rows, 16)) for rows in (10**6, 10**7)}
    timings = race(runs, rounds=5)
    rows = [
        (name, duration(timings[name].warm), f"{peak_bytes(run) / 1e6:.1f} MB")
        for name, run in runs.items()
    ]
    print_table("Ten times the rows, 16 columns", ("rows", "time", "extra memory"), rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gdjax.RankWarning)
    main({run.__name__: run for run in (small, shapes, forms, models, textbook, scaling)})

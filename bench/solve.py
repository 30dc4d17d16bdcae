"""`solve` beside other JAX solvers, in float64: python -m bench.solve [SECTION…]"""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from scipy.special import expit

import gdjax
from bench.problems import distance, main
from bench.timing import duration, print_table, race

HEADER = ("work", "peer", "gdjax", "the peer", "speed-up")
FIRST_CALL = """
import time, jax, numpy
from gdjax import solve
jax.config.update("jax_enable_x64", True)
X = jax.device_put(numpy.random.default_rng(0).normal(size=({}, {})))
y = jax.block_until_ready(X[:, 0] + 1)
start = time.perf_counter()
jax.block_until_ready(solve(X, y))
print(time.perf_counter() - start)
"""


def table(*shape):
    """Uncentred, correlated columns, and a linear predictor with a spread of about 1."""
    rng, n = np.random.default_rng(shape), shape[-1]
    Z = rng.normal(size=shape)
    X = Z + 0.5 * rng.normal(size=(*shape[:-1], 1)) + rng.normal(size=n)
    return X, Z @ rng.normal(size=n) / n**0.5, rng


def by_lstsq(A, y):
    return jnp.linalg.lstsq(A, y)[0]


def by_qr(A, y):
    return lineax.linear_solve(lineax.MatrixLinearOperator(A), y, lineax.QR()).value


def by_bfgs(A, y):
    def cost(theta, _):
        return jnp.mean(jnp.logaddexp(0, A @ theta) - y * (A @ theta))

    solver = optimistix.BFGS(rtol=1e-6, atol=1e-6)
    return optimistix.minimise(cost, solver, jnp.zeros(A.shape[1]), throw=False).value


def compare(work, X, y, peers, transform, **options):
    """The peers get their column of ones for free. gdjax returns its whole `Solution`."""
    X, y, A = jax.device_put((X, y, np.insert(X, 0, 1, axis=-1)))
    runners = {name: partial(jax.jit(transform(peer)), A, y) for name, peer in peers.items()}
    ours = partial(jax.jit(transform(partial(gdjax.solve, **options))), X, y)
    found, *others = race({"gdjax": ours, **runners}, rounds=5).values()
    for name, other in zip(peers, others, strict=True):
        error = distance(other.result, found.result.theta)
        if not (error < 1e-6 and found.result.converged.all()):
            raise SystemExit(f"{name} is off by {error:.0e}, or gdjax did not converge")
        times = duration(found.warm), duration(other.warm)
        yield work, name, *times, f"{other.warm / found.warm:.1f}×"


def warm():
    def rows():
        peers = {"jnp.linalg.lstsq": by_lstsq, "Lineax's QR": by_qr}
        for shape in [(2**20, 32), (300_007, 90)]:
            X, h, rng = table(*shape)
            work = "jit, {:,} × {}".format(*shape)
            yield from compare(work, X, h + rng.normal(size=h.shape), peers, lambda f: f)
        for shape in [(10_000, 200, 5), (997, 1500, 12)]:
            X, h, rng = table(*shape)
            work = "vmap, {:,} fits of {:,} × {}".format(*shape)
            yield from compare(work, X, h + rng.normal(size=h.shape), peers, jax.vmap)
            labels, bfgs = 1.0 * (rng.random(h.shape) < expit(h)), {"Optimistix's BFGS": by_bfgs}
            yield from compare("the same, logistic", X, labels, bfgs, jax.vmap, loss="logistic")

    print_table("Warm", HEADER, rows())


def first():
    def row(shape):
        command = [sys.executable, "-c", FIRST_CALL.format(*shape)]
        seconds = min(float(subprocess.check_output(command)) for _ in range(3))
        return "{:,} × {}".format(*shape), duration(seconds)

    shapes = [(200, 5), (1599, 11), (2**20, 32)]
    print_table("The first call in a new process", ("X", "time"), map(row, shapes))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main({run.__name__: run for run in (warm, first)})

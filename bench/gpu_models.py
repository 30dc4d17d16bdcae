"""`solve`, batches of fits, other losses and `sweep` on the default device, for bench.gpu.

Each long table repeats a short one, so the host gives its exact answer in little time.
"""

import jax
import jax.numpy as jnp
import numpy as np

import gdjax
from bench.gpu_timings import timed
from tests.oracles import with_ones

CLASSES, STEPS = 5, 200
RIGHT_IN_FLOAT32 = 1e-4


def cases(small):
    """Yield each case's name, the function to time, its answer and the error that it may have."""
    rows, repeats, n, batch = (2001, 2, 3, 4) if small else (200_001, 100, 32, 10_000)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, n)).astype(np.float32)
    scores = X @ rng.normal(size=(n, CLASSES)) / np.sqrt(n)
    y = (1 + scores[:, 0] + rng.normal(size=rows)).astype(np.float32)
    labels = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1).astype(np.int32)
    A, long_X, long_y = with_ones(X), jnp.tile(X, (repeats, 1)), jnp.tile(y, repeats)
    device = jax.devices()[:1]

    solve = jax.jit(lambda X, y: gdjax.solve(X, y).theta)
    theta = np.linalg.lstsq(A, y)[0]
    yield "solve", lambda: np.asarray(solve(long_X, long_y)), theta, RIGHT_IN_FLOAT32

    drawn = rng.integers(rows, size=(batch, 16 * n))
    tables, solve_each = jax.device_put((X[drawn], y[drawn])), jax.jit(jax.vmap(solve))
    thetas = np.array([np.linalg.lstsq(A[own], y[own])[0] for own in drawn])
    yield f"{batch:,} fits", lambda: np.asarray(solve_each(*tables)), thetas, RIGHT_IN_FLOAT32

    for loss, target in (("logistic", (labels < 2).astype(np.float32)), ("multinomial", labels)):
        long_target = jnp.tile(target, repeats)

        def fit(loss=loss, target=long_target):
            return gdjax.fit(long_X, target, loss=loss, device=device).theta

        yield loss, fit, gdjax.fit(X, target, loss=loss, device="cpu").theta, 1e-6

    def sweep():
        return gdjax.sweep(long_X, long_y, rates, STEPS, device=device).thetas

    # From 0, the textbook update reaches θ* − (I − αH)ᵏθ*.
    rates, hessian = np.geomspace(1e-3, 1, 64), A.T @ A / rows
    left = np.linalg.matrix_power(np.eye(n + 1) - rates[:, None, None] * hessian, STEPS)
    yield f"sweep of {len(rates)} rates", sweep, theta - left @ theta, 1e-6


def run(small):
    for name, case, truth, right in cases(small):
        yield timed(f"gdjax {name}", lambda case=case: case, truth, rounds=2, right=right)

"""One shape and type timed on the default device, beside its floor and its peers, for bench.gpu."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import gdjax
from bench.gpu_peers import PEERS
from bench.timing import race
from gdjax.model.inputs import opened
from gdjax.model.options import Options
from gdjax.solvers.evaluate import Evaluator
from gdjax.solvers.problem import Problem

CHUNKS = 200  # in which rows are made and checked, so that neither needs a second X
RIGHT = 1e-6


def seconds(run):
    return race({"": run})[""].warm


def rates(small):
    """Bytes read and written in a copy, float64 operations and bytes uploaded, each per second."""
    values, side = np.ones(2**18 if small else 2**28), 256 if small else 8192
    placed, square = jnp.asarray(values), jax.random.normal(jax.random.key(0), (side, side))
    product = jax.jit(partial(jnp.matmul, precision="highest"))
    return {
        "copy_bytes_per_s": 2 * values.nbytes / seconds(partial(jax.jit(jnp.negative), placed)),
        "float64_flop_per_s": 2 * side**3 / seconds(partial(product, square, square)),
        "transfer_bytes_per_s": values.nbytes / seconds(partial(jax.device_put, values)),
    }


@partial(jax.jit, static_argnums=(0, 1, 2))
def generate(rows, columns, dtype):
    def chunk(key):
        values = jax.random.normal(key, (rows // CHUNKS, columns + 1), dtype)
        theta = jnp.linspace(1, 2, columns, dtype=dtype)
        return values[:, 1:], 1 + (values[:, 1:] * theta[None]).sum(axis=1) + values[:, 0]

    X, y = jax.lax.map(chunk, jax.random.split(jax.random.key(1), CHUNKS))
    return X.reshape(rows, columns), y.reshape(rows)


@jax.jit
def oracle(X, y, theta):
    """AᵀA, Aᵀy and the Huber gradient at θ, by hand in float64, where A is X after ones."""

    def of_chunk(chunk):
        A, y = jnp.pad(chunk[0].astype(float), [(0, 0), (1, 0)], constant_values=1), chunk[1]
        return A.T @ A, A.T @ y.astype(float), A.T @ (A @ theta - y).clip(-1, 1)

    sums = jax.lax.map(of_chunk, (X.reshape(CHUNKS, -1, X.shape[1]), y.reshape(CHUNKS, -1)))
    return [part.sum(axis=0) / len(X) for part in sums]


def timed(name, make, truth, floor=None, rounds=3, right=RIGHT):
    """One record. `make` returns the function to time, and whatever goes wrong is recorded."""
    try:
        timing = race({name: make()}, rounds)[name]
    except ModuleNotFoundError as error:
        return {"name": name, "skipped": f"{error.name} is not installed"}
    except Exception as error:  # each library has its own for running out of memory
        return {"name": name, "failed": f"{type(error).__name__}: {error}"[:300]}
    error = float(abs(timing.result - truth).max() / abs(truth).max())
    record = {"name": name, "first_s": timing.first, "warm_s": timing.warm}
    record |= {"error": error if np.isfinite(error) else None, "ok": error <= right}
    return record | ({"floor_s": floor, "share_of_floor": floor / timing.warm} if floor else {})


def huber_gradient(X, y, theta):
    """The pass that each step of a Huber fit makes, giving the gradient in the user's units."""
    options = Options(loss="huber")
    with opened(X, y, options) as (dataset, terms):
        problem = Problem.of(dataset, options.specification(terms))
    design, evaluate = problem.design, Evaluator(dataset, problem)
    beta = design.beta(design.tau_of(theta[:, None]))
    to_user = problem.whitening.user_factor(design).T
    return lambda: to_user @ evaluate(beta, False).gradient[:, 0]


def release_peer_memory():
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    if "cupy" in sys.modules:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def run(case, small):
    jax.config.update("jax_enable_x64", True)
    shape, dtype = case.split(":")
    rows, columns = map(int, shape.split("x"))
    X, y = generate(rows, columns, dtype)
    yield {"name": "rates"} | (rate := rates(small))
    away = np.linspace(1, 2, columns + 1)
    square, cross, gradient = jax.device_get(oracle(X, y, away))
    theta = np.linalg.solve(square, cross)
    through_origin = np.linalg.solve(square[1:, 1:], cross[1:])

    # A fit must read every value once, and form one triangle of [X y]ᵀ[X y].
    size = X.nbytes + y.nbytes
    read, transfer = size / rate["copy_bytes_per_s"], size / rate["transfer_bytes_per_s"]
    floor = max(read, rows * (columns + 1) * (columns + 2) / rate["float64_flop_per_s"])

    def fit(*data, **options):
        return lambda: lambda: gdjax.fit(*data, **options).theta

    yield (ours := timed("gdjax fit", fit(X, y), theta, floor))
    yield timed("gdjax Huber gradient", partial(huber_gradient, X, y, away), gradient, read)
    host = jax.device_get((X, y))
    sent = fit(*host, device=jax.devices()[:1])
    yield timed("gdjax fit, sent from the host", sent, theta, transfer, rounds=1)
    yield timed("gdjax fit, left to choose", fit(*host), theta, transfer, rounds=1)
    for name, peer in PEERS.items():
        record = timed(name, partial(peer, X, y), through_origin, rounds=2)
        if "warm_s" in record and "warm_s" in ours:
            record["times_gdjax"] = record["warm_s"] / ours["warm_s"]
        yield record
        release_peer_memory()

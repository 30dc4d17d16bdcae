"""`sweep` against a jitted, vmapped Optax scan written by hand."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose

import gdjax
from bench.timing import duration, machine, print_table, race

OPTIMIZERS = {
    "plain": optax.sgd,
    "momentum": partial(optax.sgd, momentum=0.9),
    "Nesterov": partial(optax.sgd, momentum=0.9, nesterov=True),
    "Adam": optax.adam,
}
ROWS, INPUTS, STEPS, SEEDS = 2**17, 32, 1000, 5
RATES, BATCH_SIZES = np.geomspace(1e-4, 0.05, 8), (32, 256, 1024)
PEER_STEPS = 25  # on all the rows; each step takes as long as any other, so its time is scaled


@partial(jax.jit, static_argnums=(0, 1, 2))
def by_hand(
    make: Any, steps: int, batch_size: int | None, X: Any, y: Any, rates: Any, keys: Any
) -> Any:
    """The last θ and the costs, (rates, seeds, …). Batches are drawn with replacement."""

    def cost(theta: jax.Array, rows: jax.Array | None) -> jax.Array:
        A, b = (X, y) if rows is None else (X[rows], y[rows])
        return jnp.mean((A @ theta - b) ** 2) / 2

    def run(rate: jax.Array, key: jax.Array) -> Any:
        optimizer, theta = make(rate), jnp.zeros(X.shape[1])

        def step(carry: Any, rows: jax.Array | None) -> Any:
            theta, state = carry
            value, grad = jax.value_and_grad(cost)(theta, rows)
            move, state = optimizer.update(grad, state, theta)
            return (optax.apply_updates(theta, move), state), value

        rows = jax.random.randint(key, (steps, batch_size), 0, len(X)) if batch_size else None
        (theta, _), costs = jax.lax.scan(step, (theta, optimizer.init(theta)), rows, steps)
        return theta, costs

    # Without batches nothing depends on the key, so vmap does the work of all the seeds once.
    return jax.vmap(jax.vmap(run, (None, 0)), (0, None))(rates, keys)


def problem(rows: int, inputs: int) -> tuple[Any, Any, Any]:
    """X, y, and the two on the device with a column of ones, which the peer is not timed for."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, inputs))
    y = 1 + X.sum(axis=1) + rng.normal(size=rows)
    return X, y, jax.device_put((np.column_stack([np.ones(rows), X]), y))


def studies(batch_sizes: Any = (None, *BATCH_SIZES)) -> Iterator[list[str]]:
    X, y, placed = problem(ROWS, INPUTS)
    keys = jax.random.split(jax.random.key(0), SEEDS)

    def ours(size: int | None) -> Any:
        options = {"optimizers": OPTIMIZERS, "seeds": SEEDS, "batch_size": size}
        return gdjax.sweep(X, y, RATES, STEPS, **options).costs

    def peer(size: int | None, steps: int) -> Any:
        runs = [by_hand(make, steps, size, *placed, RATES, keys) for make in OPTIMIZERS.values()]
        return np.array([costs for _, costs in runs])

    for size in batch_sizes:
        steps = STEPS if size else PEER_STEPS
        runners = {"sweep": partial(ours, size), "by hand": partial(peer, size, steps)}
        mine, theirs = race(runners, rounds=2).values()
        if size:  # the batches differ, so compare the median cost along each optimizer's runs
            late = [np.median(each.result[:, -1, :, -200:], axis=(1, 2)) for each in (mine, theirs)]
            assert_allclose(*late, rtol=0.2)
        else:
            assert_allclose(mine.result[..., :steps], theirs.result, rtol=1e-9)
        scaled = theirs.warm * STEPS / steps
        first = duration(theirs.first - theirs.warm + scaled)
        times = duration(mine.first), duration(mine.warm), first, duration(scaled)
        yield [f"{size:,}" if size else "all rows", *times, f"{scaled / mine.warm:.1f}×"]


def small() -> Iterator[list[str]]:
    rates, steps, keys = np.geomspace(1e-3, 1, 16), 200, jax.random.split(jax.random.key(0), 1)
    for rows in (2**8, 2**15):
        X, y, placed = problem(rows, 16)
        runners = {
            "sweep": partial(gdjax.sweep, X, y, rates, steps),
            "by hand": partial(by_hand, optax.sgd, steps, None, *placed, rates, keys),
        }
        mine, theirs = race(runners, rounds=5).values()
        assert_allclose(mine.result.thetas, theirs.result[0][:, 0], rtol=1e-9)
        times = map(duration, (mine.first, mine.warm, theirs.first, theirs.warm))
        yield [f"{rows:,} × 16", *times, f"{theirs.warm / mine.warm:.1f}×"]


def main() -> None:
    print(machine())
    columns = ["sweep, first call", "sweep", "by hand, first call", "by hand", "speed-up"]
    with jax.enable_x64(True):
        print_table(
            f"{len(OPTIMIZERS)} optimizers × {len(RATES)} rates × {SEEDS} seeds × {STEPS:,} steps "
            f"on {ROWS:,} × {INPUTS}. On all rows, the scan is timed for {PEER_STEPS} steps and "
            "scaled",
            ["batch", *columns],
            studies(),
        )
        print_table("16 rates × 200 steps", ["rows", *columns], small())


if __name__ == "__main__":
    main()

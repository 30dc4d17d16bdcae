"""Textbook runs at many learning rates, side by side in one compiled `vmap`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.arrays import EPS, matmul
from gdjax.arrays import Loose as Array
from gdjax.core import loop
from gdjax.core.arguments import batch_rows, random_key
from gdjax.core.outcome import DIVERGED, RUNNING
from gdjax.core.step import Inputs, Plan, objective
from gdjax.solvers.gradient_descent import Rules, Textbook

STRETCH_CELLS = 2**17  # of θ's history, over all lanes, that are held at once
FREE_ROWS = 2**24  # that a lane may read only to measure its excess


class Lanes(NamedTuple):
    """Each array has a first axis of rates. A run that has stopped keeps its last values."""

    thetas: Array  # (p, k)
    costs: Array  # (steps + 1,)
    excess: Array  # (steps + 1,)
    paths: Array | None  # (steps // record_every + 1, p, k)
    steps: Array
    diverged: Array


class _Bowl(NamedTuple):
    """The squared cost around its minimum θ*."""

    rows: Array  # R, (r, p), where RᵀR is the Hessian without the penalties
    pull: Array  # −J′(θ*) without the l1 term, which is that term's subgradient, (p, k)

    @staticmethod
    def of(textbook: Textbook, best: Array) -> "_Bowl":
        """`best` is the minimum without penalties, in the frame."""
        minimum, rules = textbook.minimum, textbook.rules
        gap = (best - minimum.course[-1].z) * minimum.design.targets.scale
        pull = (textbook.columns.T @ gap).clip(-rules.l1, rules.l1)
        return _Bowl(textbook.columns, np.where(rules.goal, rules.l1 * np.sign(rules.goal), pull))

    def excess(self, rules: Rules, theta: Array) -> Array:
        """J(θ) − J(θ*), as a sum of terms that are never negative, so that nothing cancels."""
        gap = theta - rules.goal
        squares = jnp.sum(matmul(self.rows, gap) ** 2) + jnp.sum(rules.l2 * gap**2)
        return squares / 2 + jnp.sum(abs(theta) * (rules.l1 - self.pull * jnp.sign(theta)))


class _Schedule(NamedTuple):
    steps: int
    stretch: int  # steps between two looks at the path
    record_every: int | None
    optimizer: Any  # a function from a rate to an Optax transformation, or None


def run_lanes(textbook: Textbook, rates: Array, steps: int, optimizer: Any) -> Lanes:
    options, minimum, start = textbook.options, textbook.minimum, textbook.start
    bowl = _Bowl.of(textbook, minimum.table.best.z) if minimum.table else None
    batch, until, tol = batch_rows(options.batch_size, textbook.data), textbook.until, textbook.tol
    every = 1
    if batch and not bowl:  # each measurement reads every row
        affordable = 1 + minimum.rows * steps // max(FREE_ROWS, 4 * batch * steps)
        every = options.record_every or affordable
    stretch = every * max(1, min(steps, STRETCH_CELLS // (len(rates) * start.size)) // every)
    stops, tests = options.tol is not None, tol is not None
    plan = Plan(textbook.objective, None, batch, every, stops, tests, until, textbook.prox)
    schedule = _Schedule(steps, stretch, options.record_every, optimizer)
    with textbook.context():
        key = random_key(options.seed) if batch else None
        inputs = Inputs(textbook.data, (textbook.rules,), None, tol)
        lanes = jax.tree.map(np.array, _lanes(plan, schedule, inputs, start, key, bowl, rates))

    for history in (lanes.costs, lanes.excess)[: 2 if every == 1 else 1]:
        history[np.isnan(history)] = np.inf
    if not bowl:  # so far, J itself
        least = np.nanmin(lanes.excess, initial=minimum.costs[-1])
        np.maximum(lanes.excess - least, EPS * abs(least), out=lanes.excess)
    return Lanes(*lanes)


@partial(jax.jit, static_argnums=(0, 1))
@partial(jax.vmap, in_axes=(None, None, None, None, None, None, 0))
def _lanes(
    plan: Plan,
    schedule: _Schedule,
    inputs: Inputs,
    start: Array,
    key: Any,
    bowl: _Bowl | None,
    rate: Array,
) -> Lanes:
    """One run, in stretches whose paths are measured and dropped."""
    steps, size, record_every, optimizer = schedule
    every = plan.record_every or 1
    inputs = inputs._replace(learning_rate=rate)
    plan = plan._replace(optimizer=optimizer and optimizer(rate))
    measure = partial(bowl.excess, inputs.shared[0]) if bowl else objective(plan, inputs)

    def stretch(carry: tuple[loop.State, Any], k: Array) -> tuple[Any, tuple[Array, Array]]:
        old, kept = carry
        # One step count for all lanes lets them share their batches and their indexing.
        count = jnp.minimum(size, steps - k)
        state, costs, path = loop.advance(plan, size, inputs, old._replace(steps=k), count)
        state = state._replace(steps=jnp.where(old.code == RUNNING, state.steps, old.steps))
        costs, path = costs[1 : size + 1], path[: size // every]
        if record_every:
            row, off = jnp.divmod(k + jnp.arange(every, size + 1, every), record_every)
            kept = kept.at[jnp.where(off, len(kept), row)].set(path, mode="drop")
        if bowl:
            return (state, kept), (costs, jax.vmap(measure)(path))
        return (state, kept), (costs, lax.map(measure, path) if plan.batch_size else costs)

    first = loop.start(plan, inputs, start, key)
    kept: Any = jnp.stack([start]).repeat(steps // record_every + 1, 0) if record_every else None
    starts = jnp.arange(0, steps, size, dtype=jnp.int32)
    (state, kept), (costs, measured) = lax.scan(stretch, (first, kept), starts)

    theta, last = state.point.theta, state.steps if plan.stops_early else steps
    costs = jnp.append(first.point.cost, costs.ravel()[:steps])
    measured = jnp.append(measure(start), measured.ravel()[: steps // every])
    measured = jnp.full(steps + 1, jnp.nan).at[::every].set(measured)
    before = jnp.arange(steps + 1) < last
    if record_every:
        kept = jnp.where(before[::record_every, None, None], kept, theta[None])
    costs = jnp.where(before, costs, state.point.cost)
    measured = jnp.where(before, measured, measure(theta))
    return Lanes(theta, costs, measured, kept, jnp.asarray(last), state.code == DIVERGED)

"""Gradient descent at many learning rates, side by side in one compiled `vmap`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.arrays import EPS, Bools, Floats, Ints, matmul
from gdjax.core import loop
from gdjax.core.arguments import arrays, batch_rows, random_key
from gdjax.core.drivers import Pace
from gdjax.core.gradient_descent import GradientDescent, State
from gdjax.core.objective import Penalty
from gdjax.core.solver import DIVERGED, RUNNING
from gdjax.solvers.plain_descent import PlainDescent

STRETCH_CELLS = 2**17  # of θ's history, over all runs, that are held at once
FREE_ROWS = 2**24  # that a run may read only to measure its excess

MakeOptimizer = Callable[[Any], Any]  # from a rate to an Optax transformation


class Runs(NamedTuple):
    """Each array has a first axis of rates. A run that has stopped keeps its last values."""

    thetas: Floats  # (p, k)
    costs: Floats  # (steps + 1,)
    excess: Floats  # (steps + 1,)
    paths: Floats | None  # (steps // record_every + 1, p, k)
    steps: Ints
    diverged: Bools


class _Excess(NamedTuple):
    """J(θ) − J(θ*) for the squared loss, as terms that are never negative, so nothing cancels."""

    best: Floats  # θ*, (p, k)
    factor: Floats  # R, (r, p), where RᵀR is the Hessian without the penalties
    subgradient: Floats  # −J′(θ*) without the l1 term, which is that term's subgradient, (p, k)

    @staticmethod
    def of(plain: PlainDescent) -> "_Excess":
        best, lasso, minimum = np.asarray(plain.goal.theta), plain.penalty.lasso, plain.minimum
        gap = (plain.least_squares.best - minimum.end.z) * minimum.problem.design.targets.scale
        subgradient = (plain.factor.T @ gap).clip(-lasso, lasso)
        return _Excess(best, plain.factor, np.where(best, lasso * np.sign(best), subgradient))

    def at(self, theta: jax.Array, penalty: Penalty) -> jax.Array:
        gap = theta - self.best
        smooth = jnp.sum(matmul(self.factor, gap) ** 2) / 2 + penalty.smooth().value(gap)
        return smooth + jnp.sum(abs(theta) * (penalty.lasso - self.subgradient * jnp.sign(theta)))


def run_rates(plain: PlainDescent, rates: Floats, steps: int, make: MakeOptimizer | None) -> Runs:
    """Run in timed stretches, whose paths are measured and then dropped unless asked for."""
    update, start = plain.update, plain.start
    model = _Excess.of(plain) if plain.specification.loss.quadratic else None
    batch, record_every = batch_rows(update.batch_size, plain.data), update.record_every
    every = 1  # steps between two measurements
    if batch and not model:  # each measurement reads every row
        every = record_every or 1 + len(plain.data[0]) * steps // max(FREE_ROWS, 4 * batch * steps)
    size = every * max(1, min(steps, STRETCH_CELLS // (len(rates) * start.size)) // every)
    costs, measured = np.full((2, len(rates), steps + 1), np.nan)
    paths = (
        np.empty((len(rates), steps // record_every + 1, *start.shape)) if record_every else None
    )

    with plain.context():
        solver = GradientDescent(
            plain.objective,
            arrays("data", plain.data),
            (plain.shared,),
            batch_size=batch,
            stops_early=update.stops_early,
            **update.rules(plain.penalty),
        )
        key = random_key(update.seed) if batch else None
        states, measured[:, 0] = _start(rates, solver, make, model, start, key)
        costs[:, 0], done = states.cost, 0
        if paths is not None:
            paths[:, 0] = start
        for count in Pace().stretches(steps, size):
            stretch, values, last = _advance(
                rates, states, solver, make, model, done, count, size, every
            )
            states, rows = stretch.state, np.arange(done // every + 1, (done + count) // every + 1)
            costs[:, done + 1 : done + count + 1] = np.asarray(stretch.costs)[:, 1 : count + 1]
            measured[:, rows * every] = np.asarray(values)[:, : len(rows)]
            if paths is not None and record_every:
                kept = np.flatnonzero(rows * every % record_every == 0)
                paths[:, rows[kept] * every // record_every] = np.asarray(stretch.path)[:, kept]
            done += count
            if solver.stops_early and RUNNING not in np.asarray(states.status):
                break

    thetas = np.array(states.theta)
    taken = np.array(states.steps, np.intp) if solver.stops_early else np.full(len(rates), steps)
    after = np.arange(steps + 1) >= taken[:, None]
    np.copyto(costs, np.asarray(states.cost)[:, None], where=after)
    np.copyto(measured, np.asarray(last)[:, None], where=after)
    if paths is not None:
        np.copyto(paths, thetas[:, None], where=after[:, ::record_every, None, None])
    costs[np.isnan(costs)] = np.inf
    if every == 1:
        measured[np.isnan(measured)] = np.inf
    if not model:  # so far, J itself
        least = np.nanmin(measured, initial=plain.least_cost)
        measured = np.maximum(measured - least, EPS * abs(least))
    return Runs(thetas, costs, measured, paths, taken, np.asarray(states.status) == DIVERGED)


def _at_rate(
    solver: GradientDescent, make: MakeOptimizer | None, rate: jax.Array
) -> GradientDescent:
    return replace(solver, learning_rate=rate, optimizer=make(rate) if make else None)


def _measure(solver: GradientDescent, model: _Excess | None, theta: jax.Array) -> jax.Array:
    """J − J* for the squared loss, and otherwise J on all the rows."""
    return model.at(theta, solver.shared[0].penalty) if model else solver.objective(theta)


@partial(jax.jit, static_argnames="make")
def _start(
    rates: Floats,
    solver: GradientDescent,
    make: MakeOptimizer | None,
    model: _Excess | None,
    theta: Floats,
    key: jax.Array | None,
) -> tuple[State, jax.Array]:
    states = jax.vmap(lambda rate: _at_rate(solver, make, rate).init(theta, key))(rates)
    # All the runs share one shuffle, so that each batch is gathered once.
    round_keys = None if states.round_keys is None else states.round_keys[0]
    return states._replace(round_keys=round_keys), _measure(solver, model, jnp.asarray(theta))


@partial(jax.jit, static_argnames=("make", "size", "every"))
def _advance(
    rates: jax.Array,
    states: State,
    solver: GradientDescent,
    make: MakeOptimizer | None,
    model: _Excess | None,
    done: int,
    count: int,
    size: int,
    every: int,
) -> tuple[loop.Stretch, jax.Array, jax.Array]:
    """`count` more steps of each run, with the measure at each θ of its path and at its last."""
    measure = partial(_measure, solver, model)

    def one_run(rate: jax.Array, old: State) -> tuple[loop.Stretch, jax.Array, jax.Array]:
        first = old._replace(steps=jnp.int32(done), round_keys=states.round_keys)
        new, costs, path = loop.advance(
            _at_rate(solver, make, rate), first, jnp.int32(count), size, every
        )
        steps = jnp.where(old.status == RUNNING, new.steps, old.steps)
        if model:
            values = jax.vmap(measure)(path)
        elif solver.batch_size:
            rows = (done + count) // every - done // every
            values = lax.fori_loop(
                0, rows, lambda i, values: values.at[i].set(measure(path[i])), jnp.zeros(len(path))
            )
        else:
            values = costs[1:]
        new = new._replace(steps=steps, round_keys=None)
        return loop.Stretch(new, costs, path), values, measure(new.theta)

    stretch, values, last = jax.vmap(one_run)(rates, states._replace(round_keys=None))
    state = stretch.state._replace(round_keys=states.round_keys)
    return stretch._replace(state=state), values, last

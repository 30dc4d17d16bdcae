"""Gradient descent for many optimizers, rates and seeds, side by side in one compiled `vmap`."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.arrays import Array, Bools, Floats, Ints
from gdjax.core import loop
from gdjax.core.drivers import Pace
from gdjax.core.gradient_descent import GradientDescent, State
from gdjax.core.solver import DIVERGED, RUNNING
from gdjax.selection.excess import QuadraticExcess
from gdjax.selection.optimizers import MakeOptimizer, Team, one_of

STRETCH_CELLS = 2**18  # of θ's history, over all runs, that are held at once
FREE_ROWS = 2**24  # that a run may read only to be measured


class Runs(NamedTuple):
    """Each array has leading axes of runs. A run that has stopped keeps its last values."""

    thetas: Floats  # (p, k)
    costs: Floats  # (steps + 1,)
    measured: Floats  # (steps + 1,): J − J* for the squared loss, and otherwise J on all the rows
    validation: Floats | None  # (steps + 1,)
    paths: Floats | None  # (steps // record_every + 1, p, k)
    steps: Ints
    diverged: Bools


class Gauges(NamedTuple):
    """What measures a run, besides its own cost."""

    excess: QuadraticExcess | None  # for the squared loss, whose measurements read no rows
    held_out: GradientDescent | None  # its objective is the validation loss

    def of(self, solver: GradientDescent) -> list[Callable[[jax.Array], jax.Array]]:
        """Functions of θ that give `Runs.measured`, and then any `Runs.validation`."""
        penalty = solver.shared[0].penalty
        first = partial(self.excess.at, penalty=penalty) if self.excess else solver.objective
        return [first, self.held_out.objective] if self.held_out else [first]

    def interval(self, solver: GradientDescent, steps: int, record_every: int | None) -> int:
        """The steps between two measurements: more than 1 where they would outweigh the steps."""
        if self.excess or not solver.batch_size:
            return 1
        rows = sum(len(each.data[0]) for each in (solver, self.held_out) if each)
        return record_every or 1 + rows * steps // max(FREE_ROWS, 4 * solver.batch_size * steps)


class _Stretch(NamedTuple):
    """Some steps of every run. Each array has leading axes of seeds and of a team's runs."""

    states: State
    costs: jax.Array  # before the first step and after each
    path: jax.Array | None
    along: list[jax.Array]  # each gauge's values along the path


@lru_cache(maxsize=32)
def _pace(work: object) -> Pace:
    """Kept between calls, so that a small sweep is one stretch."""
    return Pace(work)


def run_team(
    solver: GradientDescent,
    gauges: Gauges,
    team: Team,
    seeds: Ints | None,
    start: Floats,
    steps: int,
    record_every: int | None,
) -> Runs:
    """Runs of shape (seeds, the team's runs), with one seed if there are no batches.

    They advance in timed stretches, whose paths are measured and then dropped unless asked for.
    """
    shape = (1 if seeds is None else len(seeds), len(team.rates))
    every = gauges.interval(solver, steps, record_every)
    room = min(steps, STRETCH_CELLS // (shape[0] * shape[1] * start.size))
    size = every * max(1, room // every)
    costs, *measured = np.full((3 if gauges.held_out else 2, *shape, steps + 1), np.nan)
    paths = np.empty((*shape, steps // record_every + 1, *start.shape)) if record_every else None

    problem = solver, gauges, team.makers, team.choices, team.rates
    states, keys, firsts = _start(*problem, seeds, start)
    for history, first in zip((costs, *measured), (states.cost, *firsts), strict=True):
        history[..., 0] = _or_infinity(first)
    if paths is not None:
        paths[:, :, 0] = start
    leaves, structure = jax.tree.flatten(problem[:2])
    pace = _pace((structure, team.makers, shape, every, *map(np.shape, leaves)))
    done = 0
    for count in pace.stretches(steps, size):
        stretch = _advance(*problem, keys, states, done, count, size, every, paths is not None)
        states = stretch.states
        costs[..., done + 1 : done + count + 1] = np.asarray(stretch.costs)[..., 1 : count + 1]
        due = np.arange(done // every + 1, (done + count) // every + 1) * every
        for history, values in zip(measured, stretch.along, strict=True):
            history[..., due] = _or_infinity(values)[..., : len(due)]
        if paths is not None and record_every:
            kept = np.flatnonzero(due % record_every == 0)
            paths[:, :, due[kept] // record_every] = np.asarray(stretch.path)[:, :, kept]
        done += count
        if solver.stops_early and RUNNING not in np.asarray(states.status):
            break

    thetas = np.asarray(states.theta)
    taken = np.array(states.steps, np.intp) if solver.stops_early else np.full(shape, steps)
    if solver.stops_early or steps % every:  # runs may end between two measurements
        after = np.arange(steps + 1) >= taken[..., None]
        lasts = states.cost, *_measure(solver, gauges, states.theta)
        for history, last in zip((costs, *measured), lasts, strict=True):
            np.copyto(history, _or_infinity(last)[..., None], where=after)
        if paths is not None:
            np.copyto(paths, thetas[:, :, None], where=after[..., ::record_every, None, None])
    validation = measured[1] if gauges.held_out else None
    diverged = np.asarray(states.status) == DIVERGED
    return Runs(thetas, _or_infinity(costs), measured[0], validation, paths, taken, diverged)


def _or_infinity(values: Array) -> Floats:
    """An overflow is infinite, which leaves NaN to mean "not measured"."""
    return np.asarray(np.fmin(np.asarray(values), np.inf))


def _member(
    solver: GradientDescent, makers: tuple[MakeOptimizer, ...], choice: jax.Array, rate: jax.Array
) -> GradientDescent:
    optimizer = one_of(makers, choice, rate) if makers else None
    return replace(solver, learning_rate=rate, optimizer=optimizer)


@partial(jax.jit, static_argnames="makers")
def _start(
    solver: GradientDescent,
    gauges: Gauges,
    makers: tuple[MakeOptimizer, ...],
    choices: jax.Array,
    rates: jax.Array,
    seeds: jax.Array | None,
    theta: jax.Array,
) -> tuple[State, jax.Array | None, list[jax.Array]]:
    """The first states; each seed's shuffle, which its runs share; and the gauges' first values."""

    def one_seed(seed: jax.Array | None) -> State:
        key = None if seed is None else jax.random.key(seed)
        return jax.vmap(lambda *run: _member(solver, makers, *run).init(theta, key))(choices, rates)

    states = jax.vmap(one_seed, axis_size=1 if seeds is None else len(seeds))(seeds)
    keys = None if states.round_keys is None else states.round_keys[:, 0]
    firsts = [gauge(theta) for gauge in gauges.of(solver)]
    return states._replace(round_keys=None), keys, firsts


@jax.jit
def _measure(solver: GradientDescent, gauges: Gauges, thetas: jax.Array) -> list[jax.Array]:
    return [jax.vmap(jax.vmap(gauge))(thetas) for gauge in gauges.of(solver)]


@partial(jax.jit, static_argnames=("makers", "size", "every", "keeps_path"))
def _advance(
    solver: GradientDescent,
    gauges: Gauges,
    makers: tuple[MakeOptimizer, ...],
    choices: jax.Array,
    rates: jax.Array,
    keys: jax.Array | None,
    states: State,
    done: int,
    count: int,
    size: int,
    every: int,
    keeps_path: bool,
) -> _Stretch:
    """`count` more steps of each run, measured at each multiple of `every`."""

    def along(gauge: Callable[[jax.Array], jax.Array], path: jax.Array) -> Any:
        if gauges.excess:
            return jax.vmap(gauge)(path)
        filled = (done + count) // every - done // every
        return lax.fori_loop(
            0, filled, lambda i, values: values.at[i].set(gauge(path[i])), jnp.zeros(len(path))
        )

    def one_run(keys: jax.Array | None, choice: jax.Array, rate: jax.Array, old: State) -> _Stretch:
        first = old._replace(steps=jnp.int32(done), round_keys=keys)
        member = _member(solver, makers, choice, rate)
        new, costs, path = loop.advance(member, first, jnp.int32(count), size, every)
        values = [along(gauge, path) for gauge in gauges.of(solver)]
        if not gauges.excess and not solver.batch_size:  # the run has found J on all the rows
            values[0] = costs[1:]
        steps = jnp.where(old.status == RUNNING, new.steps, old.steps)
        new = new._replace(steps=steps, round_keys=None)
        return _Stretch(new, costs, path if keeps_path else None, values)

    one_seed = jax.vmap(one_run, in_axes=(None, 0, 0, 0))
    return jax.vmap(one_seed, in_axes=(0, None, None, 0))(keys, choices, rates, states)

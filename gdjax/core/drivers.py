"""The two ways to drive the loop: whole under a JAX transform, and in timed stretches outside."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.arrays import Tree
from gdjax.core import loop
from gdjax.core.convergence import is_flat
from gdjax.core.gradient_descent import GradientDescent, State
from gdjax.core.outcome import Descent, is_traced
from gdjax.core.solver import RUNNING

STRETCH_SECONDS = 0.2  # Python sees Ctrl-C only between stretches
SEARCH_SECONDS = 0.04  # a line search may suddenly need many times more evaluations for each step
SHORT, LONG = 2**11, 2**17  # steps that a stretch has room for; each size is compiled separately
PATH_CELLS = 2**20  # of θ's history that a stretch holds

Result = TypeVar("Result")


@dataclass
class Pace:
    """How many steps fit in a stretch, for some kind of work."""

    work: object = None
    steps: int = 1

    def stretches(
        self, total: int, longest: int, seconds: float = STRETCH_SECONDS
    ) -> Iterator[int]:
        """Cut `total` steps into one count or more, timing what the caller does with each."""
        while True:
            count, began = min(self.steps, longest, total), time.perf_counter()
            yield count
            self.steps = max(int(count * seconds / (time.perf_counter() - began)), 1)
            total -= count
            if not total:
                return


class Program:
    """The compiled functions for solvers that differ only in their arrays."""

    def __init__(self, structure: Any) -> None:
        self.structure, self.pace = structure, Pace()
        self.compiled: dict[object, Callable[..., Any]] = {}

    def __call__(
        self, function: Callable[..., Result], solver: GradientDescent, *arrays: Tree, **static: Any
    ) -> Result:
        """`function(solver, *arrays, **static)`, compiled."""
        if function not in self.compiled:
            unflatten = self.structure.unflatten

            def flat(leaves: list[Array], *arrays: Tree, **static: Any) -> Result:
                return function(unflatten(leaves), *arrays, **static)

            self.compiled[function] = jax.jit(flat, static_argnames=tuple(static))
        result: Result = self.compiled[function](jax.tree.leaves(solver), *arrays, **static)
        return result


# A program keeps its cost alive, with any arrays that the cost closes over, so few are kept.
program_for = lru_cache(maxsize=32)(Program)


def in_stretches(
    program: Program,
    solver: GradientDescent,
    state: State,
    past: Descent | None,
    *,
    limit: int,
    every: int | None,
    concludes: bool,
    progress: bool,
) -> Descent | None:
    """Run from Python, keeping histories on the host. Return None if the run proves traced."""
    work = (state.steps.sharding, [np.shape(a) for a in jax.tree.leaves((state.theta, solver))])
    if program.pace.work != work:
        program.pace = Pace(work)
    seconds = SEARCH_SECONDS if searches(solver, state) else STRETCH_SECONDS
    size = SHORT if solver.stops_early or limit <= 2 * SHORT else LONG
    steps = int(past.steps) if past else 0
    costs = [np.asarray(past.costs)[:steps]] if past else []
    if every:
        width = sum(leaf.size for leaf in jax.tree.leaves(state.theta))
        size = min(size, every * max(PATH_CELLS // width, 1))
        start = jax.tree.map(lambda a: np.asarray(a)[None], state.theta)
        paths = [_head(past.path, steps // every + 1) if past else start]

    with _progress_bar(progress, None if solver.stops_early else steps + limit) as show:
        for count in program.pace.stretches(limit, size, seconds):
            stretch = program(
                loop.advance, solver, state, np.int32(count), size=size, record_every=every
            )
            if is_traced(stretch.state):  # an optimizer or a schedule closes over a traced value
                return None
            state, done = stretch.state, steps
            steps, status = int(np.asarray(state.steps)), int(np.asarray(state.status))
            taken = np.asarray(stretch.costs)[: steps - done + 1]
            costs.append(taken[:-1])
            if every:
                paths.append(_head(stretch.path, steps // every - done // every))
            show(steps, taken[-1])
            if status != RUNNING:
                break

    history = np.concatenate([*costs, taken[-1:]])
    if status == RUNNING and concludes:
        # The check is slow to compile, so it waits until J is flat.
        before, eps = history[max(steps - 1, 0)], jnp.finfo(history.dtype).eps
        if is_flat(float(history[0]), float(before), float(history[-1]), float(eps) ** 0.5):
            status = int(program(loop.conclude, solver, state))
    path = path_costs = None
    if every:
        path = jax.tree.map(lambda *parts: np.concatenate(parts), *paths)
        full = program(loop.path_costs, solver, path) if solver.batch_size else history[::every]
        path_costs = np.array(full)
    return Descent(state.theta, history, path, path_costs, steps, status, state, every)


def _head(path: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda a: np.asarray(a)[:rows].copy(), path)


@contextmanager
def _progress_bar(shown: bool, total: int | None) -> Iterator[Callable[[int, float], None]]:
    if not shown:
        yield lambda steps, cost: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = (BarColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=total)
        yield lambda steps, cost: bar.update(
            task, completed=steps, description=f"step {steps:,}, J = {cost:.6g}"
        )


def whole(
    solver: GradientDescent,
    first: State,
    past: Descent | None,
    *,
    limit: int,
    every: int | None,
    concludes: bool,
    history: bool,
) -> Descent:
    """Run as one traced program, with any histories padded to the step limit."""
    state, costs, new_path = loop.advance(solver, first, limit, limit if history else 0, every)
    status = loop.conclude(*lax.stop_gradient((solver, state))) if concludes else state.status
    if not history:
        return Descent(state.theta, None, None, None, state.steps, status, state, None)
    costs = costs[: limit + 1]
    if past:
        costs = _continued(past.costs, costs, first.steps, len(past.costs) + limit)
    last = state.steps if solver.stops_early else first.steps + limit
    costs = _padded(costs, last + 1)
    path = path_costs = None
    if every:
        rows, row = len(costs[::every]), first.steps // every + 1
        old_path = past.path if past else jax.tree.map(lambda a: a[None], first.theta)
        path = jax.tree.map(lambda old, new: _continued(old, new, row, rows), old_path, new_path)
        path_costs = loop.path_costs(solver, path) if solver.batch_size else costs[::every]
        path, path_costs = jax.tree.map(lambda a: _padded(a, last // every + 1), (path, path_costs))
    return Descent(state.theta, costs, path, path_costs, state.steps, status, state, every)


def _continued(old: Array, new: Array, at: Array, rows: int) -> Array:
    """The first `rows` rows of old[:at] followed by `new`, for a traced `at`."""
    return lax.dynamic_update_slice_in_dim(jnp.concatenate([old, new]), new, at, 0)[:rows]


def _padded(history: Array, rows: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(rows.dtype, history.shape, 0) < rows, history, jnp.nan)


def searches(solver: GradientDescent, state: State) -> bool:
    """Whether each step is searched for. Only a descent with an optimizer imports Optax."""
    if not solver.optimizer:
        return solver.is_newton
    from gdjax.core.line_search import has_line_search

    return has_line_search(state.optimizer_state)

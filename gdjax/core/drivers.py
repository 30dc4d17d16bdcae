"""The two ways to drive the loop: whole under a JAX transform, and in timed stretches outside."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.core import loop
from gdjax.core.convergence import is_flat
from gdjax.core.loop import State
from gdjax.core.outcome import RUNNING, Descent, is_traced
from gdjax.core.step import Inputs, Plan, Tree
from gdjax.errors import DataError

STRETCH_SECONDS = 0.2  # Python sees Ctrl-C only between stretches


class Program:
    """The compiled functions for one plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.start = jax.jit(partial(loop.start, plan))
        self.restart = jax.jit(partial(loop.restart, plan))
        self.advance = jax.jit(partial(loop.advance, plan), static_argnums=0)
        self.conclude = jax.jit(partial(loop.conclude, plan))
        self.path_costs = jax.jit(partial(loop.path_costs, plan))
        self.whole = jax.jit(partial(_whole, plan), static_argnums=0)
        self.pace: tuple[Any, int] = (None, 1)  # the last run's work, and its steps per stretch


# A plan keeps its cost alive, with any arrays that the cost closes over, so few are kept.
program_for = lru_cache(maxsize=32)(Program)


def in_stretches(
    program: Program, inputs: Inputs, state: State, limit: int, past: Descent | None, progress: bool
) -> Descent | None:
    """Run from Python, keeping histories on the host. Return None if the run proves traced."""
    plan, every = program.plan, program.plan.record_every
    leaves = jax.tree.leaves((state.point.theta, inputs.data, inputs.shared))
    work = (state.steps.sharding, [getattr(leaf, "shape", ()) for leaf in leaves])
    pace = program.pace[1] if program.pace[0] == work else 1
    # A line search may suddenly need many times more evaluations for each step.
    seconds = STRETCH_SECONDS / (5 if _searches(state) else 1)
    size = 2**11 if plan.stops_early or limit <= 2**12 else 2**17
    if every:  # keep a stretch's path to about a million numbers
        width = sum(leaf.size for leaf in jax.tree.leaves(state.point.theta))
        size = min(size, every * max(2**20 // width, 1))

    steps = int(past.steps) if past else 0
    end, code = steps + limit, RUNNING
    costs = [np.asarray(past.costs)[:steps]] if past else []
    if every:
        paths = [_head(past.path, steps // every + 1) if past else _lone(state.point.theta, np)]
    with _progress_bar(progress, None if plan.stops_early else end) as show:
        while True:
            count, began, done = min(pace, size, end - steps), time.perf_counter(), steps
            stretch = program.advance(size, inputs, state, np.int32(count))
            if plan.optimizer and is_traced(stretch):  # the optimizer closes over a traced value
                return None
            state = stretch.state
            steps, code = int(np.asarray(state.steps)), int(np.asarray(state.code))
            taken = np.asarray(stretch.costs)[: steps - done + 1]
            if every:
                paths.append(_head(stretch.path, steps // every - done // every))
            rate = max(steps - done, 1) / (time.perf_counter() - began)
            pace = max(int(rate * seconds), 1)
            show(steps, taken[-1])
            if code != RUNNING or steps == end:
                break
            costs.append(taken[:-1])
    program.pace = (work, pace)

    history = np.concatenate([*costs, taken]) if costs else taken
    if code == RUNNING and _is_concluded(plan):
        # The test is slow to compile, so it waits until J is flat.
        before, eps = history[max(steps - 1, 0)], jnp.finfo(history.dtype).eps
        if is_flat(float(history[0]), float(before), float(history[-1]), float(eps) ** 0.5):
            code = int(program.conclude(inputs, state, before))
    path = path_costs = None
    if every:
        path = jax.tree.map(lambda *parts: np.concatenate(parts), *paths)
        full = program.path_costs(inputs, path) if plan.batch_size else history[::every]
        path_costs = np.array(full)
    return Descent(state.point.theta, history, path, path_costs, steps, code, state, every)


def _is_concluded(plan: Plan) -> bool:
    """Whether the run is tested for a minimum once, at its end."""
    return plan.tests_minimum and not plan.stops_early and not plan.batch_size


def _head(path: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda a: np.asarray(a)[:rows].copy(), path)


def _lone(theta: Tree, xp: Any) -> Tree:
    return jax.tree.map(lambda a: xp.asarray(a)[None], theta)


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


def _whole(plan: Plan, limit: int, inputs: Inputs, first: State, past: Descent | None) -> Descent:
    """Run as one traced program, with histories padded to the step limit."""
    state, new_costs, new_path = loop.advance(plan, limit, inputs, first, limit)
    costs = new_costs[: limit + 1]
    if past:
        costs = _continued(past.costs, costs, first.steps, len(past.costs) + limit)
    last = state.steps if plan.stops_early else first.steps + limit
    costs = _padded(costs, last + 1)
    if _is_concluded(plan):
        before = costs[jnp.maximum(last - 1, 0)]
        state = state._replace(
            code=loop.conclude(plan, *lax.stop_gradient((inputs, state, before)))
        )
    path = path_costs = None
    if every := plan.record_every:
        rows, row = len(costs[::every]), first.steps // every + 1
        old_path = past.path if past else _lone(first.point.theta, jnp)
        path = jax.tree.map(lambda old, new: _continued(old, new, row, rows), old_path, new_path)
        path_costs = loop.path_costs(plan, inputs, path) if plan.batch_size else costs[::every]
        path, path_costs = jax.tree.map(lambda a: _padded(a, last // every + 1), (path, path_costs))
    result = Descent(
        state.point.theta, costs, path, path_costs, state.steps, state.code, state, every
    )
    if plan.stops_early or _searches(state):
        return _without_derivative(result)
    return result


def _continued(old: jax.Array, new: jax.Array, at: jax.Array, rows: int) -> jax.Array:
    """The first `rows` rows of old[:at] followed by `new`, for a traced `at`."""
    return lax.dynamic_update_slice_in_dim(jnp.concatenate([old, new]), new, at, 0)[:rows]


def _padded(history: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(lax.broadcasted_iota(rows.dtype, history.shape, 0) < rows, history, jnp.nan)


def _searches(state: State) -> bool:
    if state.point.optimizer_state is None:
        return False
    from gdjax.core.line_search import has_line_search

    return has_line_search(state.point.optimizer_state)


@jax.custom_jvp
def _without_derivative(result: Descent) -> Descent:
    return result


@_without_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    # The derivative of the steps taken is not that of the minimiser, however near θ has come.
    raise DataError(
        "a descent that stops early or uses a line search cannot be differentiated: "
        "give `steps` without `tol`, and a learning_rate or an optimizer with no line search"
    )

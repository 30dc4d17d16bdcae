"""The one loop that drives `step`, and the verdict on the steps that it took."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.core import convergence
from gdjax.core.outcome import CONVERGED, DIVERGED, RUNNING
from gdjax.core.solver import any_in_batch
from gdjax.core.step import Inputs, Plan, Point, Tree, evaluate, first_point, objective, step

BLOCK = 32  # the most steps between two checks for a minimum


class State(NamedTuple):
    point: Point
    watch: Any  # a convergence.Watch, if the run is tested for a minimum
    ceiling: Array
    steps: Array
    code: Array


class Stretch(NamedTuple):
    """A run of steps, in arrays of fixed size."""

    state: State
    costs: Array  # J before the first step and after each
    path: Tree  # θ at each later multiple of record_every


def start(plan: Plan, inputs: Inputs, theta0: Tree, key: Any) -> State:
    return _state_at(plan, inputs, first_point(plan, inputs, theta0, key), jnp.int32(0))


def restart(plan: Plan, inputs: Inputs, old: State) -> State:
    """Take up an earlier run exactly where it was, unless its cost or data has changed."""
    new = _state_at(plan, inputs, evaluate(plan, inputs, old.point, old.steps), old.steps)
    rounding = 16 * jnp.finfo(new.point.cost.dtype).eps * abs(old.point.cost)
    same = abs(new.point.cost - old.point.cost) <= rounding
    # Keep the old values to the last bit, with the derivatives of the new.
    cost, grad = jax.tree.map(
        lambda was, now: lax.stop_gradient(was) + (now - lax.stop_gradient(now)),
        (old.point.cost, old.point.grad),
        (new.point.cost, new.point.grad),
    )
    kept: State = _choose(same, old._replace(point=old.point._replace(cost=cost, grad=grad)), new)
    return kept._replace(code=jnp.where(old.code == DIVERGED, old.code, new.code))


def _state_at(plan: Plan, inputs: Inputs, point: Point, steps: Array) -> State:
    watch = convergence.first_watch(point) if plan.tests_minimum else None
    code = jnp.int32(DIVERGED) * ~jnp.isfinite(point.cost)
    return State(point, watch, convergence.ceiling(plan, inputs, point), steps, code)


def advance(plan: Plan, size: int, inputs: Inputs, state: State, count: Any) -> Stretch:
    """Take `count` ≤ `size` steps, or fewer if the run stops early.

    With a Python integer for `count` and no early stop, this is one differentiable `lax.scan`.
    """
    first = state.steps
    rows = size // plan.record_every + 2 if plan.record_every else 0
    path = jax.tree.map(lambda a: jnp.zeros((rows, *a.shape), a.dtype), state.point.theta)

    def block(state: State, path: Tree, k: Array, count: Any, size: int) -> Stretch:
        """Bare steps from step k, then one verdict on them all."""

        def body(i: Array, carry: tuple[Point, Array, Tree]) -> tuple[Point, Array, Tree]:
            point, costs, path = carry
            now = (k + i).astype(k.dtype)
            point = step(plan, inputs, point, now)
            if every := plan.record_every:
                # A row is overwritten until its own step comes, which needs no branch.
                row = now // every - first // every
                path = jax.tree.map(lambda rows, a: _put(rows, a, row), path, point.theta)
            return point, _put(costs, point.cost, i + 1), path

        point, costs, path = _repeat(count, body, (state.point, _blank(state, size), path))
        return Stretch(_judge(plan, inputs, state, point, costs, k, count), costs, path)

    path = path if rows else None
    if not plan.stops_early:
        return block(state, path, first, count, size)

    def unfinished(carry: tuple[Array, Stretch]) -> Array:
        done, stretch = carry
        return jnp.logical_and(done < count, any_in_batch(stretch.state.code == RUNNING))

    def next_block(carry: tuple[Array, Stretch]) -> tuple[Array, Stretch]:
        done, (state, costs, path) = carry
        k = first + done
        length = 1 if plan.until else jnp.minimum(_gap(k) - k % _gap(k), count - done)
        new = block(state, path, k, length, 1 if plan.until else BLOCK)
        # Under vmap, members that have stopped wait unchanged for the others.
        state = _choose(state.code == RUNNING, new.state, state)
        costs = lax.dynamic_update_slice(costs, new.costs[1:], (done + 1,))
        return done + length, Stretch(state, costs, new.path)

    stretch = Stretch(state, _blank(state, size + BLOCK), path)
    return lax.while_loop(unfinished, next_block, (jnp.int32(0), stretch))[1]


def _repeat(count: Any, body: Any, carry: Any) -> Any:
    """`lax.fori_loop`, which is a scan if `count` is a Python integer."""
    if isinstance(count, int):
        return body(0, carry) if count == 1 else lax.fori_loop(0, count, body, carry)
    done = jnp.zeros_like(count)
    if jax.default_backend() != "cpu":
        # An accelerator waits for the host at every turn of a loop of unknown length.
        def whole_block(j: Array, carry: Any) -> Any:
            return lax.fori_loop(0, BLOCK, lambda i, carry: body(j * BLOCK + i, carry), carry)

        carry, done = lax.fori_loop(done, count // BLOCK, whole_block, carry), count - count % BLOCK
    return lax.fori_loop(done, count, body, carry)


def _judge(
    plan: Plan, inputs: Inputs, old: State, point: Point, costs: Array, k: Array, count: Any
) -> State:
    """The state after the `count` steps from step k, which had these costs and reached `point`."""
    numbers = jnp.arange(1, len(costs), dtype=k.dtype)
    bad = convergence.diverging(costs[:-1], costs[1:], old.ceiling)
    seen = jnp.min(jnp.where(bad, numbers, len(costs)), initial=len(costs))
    diverged = (seen <= count) | (old.code == DIVERGED)
    for leaf in jax.tree.leaves(point.theta):
        diverged |= ~jnp.all(jnp.isfinite(leaf))
    steps = jnp.where(old.code == DIVERGED, old.steps, k + jnp.minimum(seen, count))

    converged, watch = jnp.bool(False), old.watch
    if plan.until:
        converged = plan.until(point.theta, point.grad, costs[0], costs[1], *inputs.shared)
    elif plan.stops_early:
        # Checks fall on the same steps however the run is cut into stretches or resumed.
        due = _is_due(plan, inputs, k + count)
        converged, checked = lax.cond(
            any_in_batch(due),
            lambda: convergence.check(plan, inputs, point, old.watch, k + count, costs[count - 1]),
            lambda: (jnp.bool(False), old.watch),
        )
        converged, watch = converged & due, _choose(due, checked, watch)
    code = jnp.where(diverged, DIVERGED, jnp.where(converged, CONVERGED, RUNNING))
    return State(point, watch, old.ceiling, steps, code.astype(old.code.dtype))


def _gap(k: Array) -> Array:
    """The steps between checks near step k: a power of two up to BLOCK, and at most k / 8."""
    return jnp.minimum(1 << (31 - lax.clz(jnp.maximum(k // 8, 1))), BLOCK)


def _is_due(plan: Plan, inputs: Inputs, k: Array) -> Array:
    """Whether step k has a check. A check reads all the data, so batches get one an epoch."""
    due = k % _gap(k) == 0
    if plan.batch_size:
        due &= k % (inputs.rows // plan.batch_size) < _gap(k)
    return due


def conclude(plan: Plan, inputs: Inputs, state: State, before: Array) -> Array:
    """The status at the end of a run of fixed length, whose last step began at J = `before`."""
    found, _ = convergence.check(plan, inputs, state.point, state.watch, state.steps, before)
    return jnp.where(found & (state.code == RUNNING), CONVERGED, state.code)


def path_costs(plan: Plan, inputs: Inputs, path: Tree) -> Array:
    """J on all the data at each θ of a path."""
    costs: Array = lax.map(objective(plan, inputs), path)
    return costs


def _blank(state: State, size: int) -> Array:
    cost = state.point.cost
    return jnp.concatenate([cost[None], jnp.full(size, jnp.nan, cost.dtype)])


def _put(rows: Array, row: Array, index: Any) -> Any:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)


def _choose(flag: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: lax.select(flag, a, b), chosen, otherwise)

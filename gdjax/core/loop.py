"""The compiled loop of a descent, which keeps its history and reviews its steps in blocks."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import Tree
from gdjax.core.convergence import coarsest_eps, tolerance
from gdjax.core.gradient_descent import BLOCK, GradientDescent, State, check_interval
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING, any_in_batch, choose

SAME_COST = 16  # ε: two compilations of one cost may sum in different orders

Carry = TypeVar("Carry")


class Stretch(NamedTuple):
    """A run of steps, in arrays of fixed size."""

    state: State
    costs: Array  # J before the first step and after each
    path: Tree  # θ at each later multiple of record_every


def advance(
    solver: GradientDescent, state: State, count: int | Array, size: int, record_every: int | None
) -> Stretch:
    """Take `count` steps, or fewer if the run stops early, with room for the history of `size`.

    With a Python integer for `count` and no early stop, this is one differentiable `lax.scan`.
    With a `size` of 0, no history is kept.
    """
    first, path = state.steps, None
    if record_every:
        rows = size // record_every + 2
        path = jax.tree.map(lambda a: jnp.zeros((rows, *a.shape), a.dtype), state.theta)

    def update(i: Array, stretch: Stretch) -> Stretch:
        state, path = solver.update(stretch.state), stretch.path
        if record_every:
            # A row is overwritten until its own step comes, which needs no branch.
            row = stretch.state.steps // record_every - first // record_every
            path = jax.tree.map(lambda rows, a: _put(rows, a, row), path, state.theta)
        return Stretch(state, _put(stretch.costs, state.cost, i + 1), path)

    def block(old: State, path: Tree, count: int | Array, size: int) -> Stretch:
        def body(i: Array, stretch: Stretch) -> Stretch:
            # Counting from i spares the loop a second counter.
            state = stretch.state._replace(steps=old.steps + jnp.int32(i))
            return update(i, stretch._replace(state=state))

        new, costs, path = _repeat(count, body, Stretch(old, _blank(old.cost, size), path))
        new = new._replace(steps=old.steps + count)
        return Stretch(solver.review(old, new, costs), costs, path)

    if size and not solver.stops_early:
        return block(state, path, count, size)

    def unfinished(carry: tuple[Array, Stretch]) -> Array:
        done, stretch = carry
        return jnp.logical_and(
            done < count, any_in_batch(solver.terminate(stretch.state) == RUNNING)
        )

    def next_block(carry: tuple[Array, Stretch]) -> tuple[Array, Stretch]:
        done, (state, costs, path) = carry
        # Under vmap, one step count for all members lets them share their batches and indexing.
        steps = first + done
        to_check = check_interval(steps) - steps % check_interval(steps)
        length = 1 if solver.until else jnp.minimum(to_check, count - done)
        new = block(state._replace(steps=steps), path, length, 1 if solver.until else BLOCK)
        # Members that have stopped wait unchanged for the others.
        state = choose(solver.terminate(state) == RUNNING, new.state, state)
        if size:
            costs = lax.dynamic_update_slice(costs, new.costs[1:], (done + 1,))
        return done + length, Stretch(state, costs, new.path)

    stretch = Stretch(state, _blank(state.cost, size + BLOCK), path)
    return lax.while_loop(unfinished, next_block, (jnp.int32(0), stretch))[1]


def _repeat(count: int | Array, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """`lax.fori_loop`, which is a scan if `count` is a Python integer."""
    if isinstance(count, int) and count == 1:
        return body(jnp.int32(0), carry)
    done: int | Array = 0
    if not isinstance(count, int) and jax.default_backend() != "cpu":
        # An accelerator waits for the host at every turn of a loop of unknown length.
        def whole_block(j: Array, carry: Carry) -> Carry:
            return _repeat(BLOCK, lambda i, carry: body(j * BLOCK + i, carry), carry)

        carry = lax.fori_loop(0, count // BLOCK, whole_block, carry)
        done = count - count % BLOCK
    last: Carry = lax.fori_loop(done, count, body, carry)
    return last


def restart(solver: GradientDescent, old: State) -> State:
    """Take up an earlier run exactly where it was, unless its cost or data has changed."""
    new = solver.state_at(old.theta, old.steps, old.optimizer_state, old.round_keys)
    same = abs(new.cost - old.cost) <= SAME_COST * jnp.finfo(new.cost.dtype).eps * abs(old.cost)
    # Keep the old values to the last bit, with the derivatives of the new.
    cost, grad = jax.tree.map(
        lambda was, now: lax.stop_gradient(was) + (now - lax.stop_gradient(now)),
        (old.cost, old.grad),
        (new.cost, new.grad),
    )
    kept = choose(same, old._replace(cost=cost, grad=grad), new)
    ended = old.status == DIVERGED
    if solver.stops_early:  # an unbroken run would have stopped here
        tol = tolerance(solver.tol, coarsest_eps((old.theta, old.cost)))
        ended |= same & (old.status == CONVERGED) & (old.convergence.met_tol <= tol)
    return kept._replace(status=jnp.where(ended, old.status, new.status))


def conclude(solver: GradientDescent, state: State) -> Array:
    """The status of a run of fixed length, after one check for a minimum at its end."""
    found, _ = solver.check_minimum(state)
    return jnp.where(found & (state.status == RUNNING), CONVERGED, state.status)


def path_costs(solver: GradientDescent, path: Tree) -> Array:
    """J on all the data at each θ of a path."""
    costs: Array = lax.map(solver.objective, path)
    return costs


def _blank(first: Array, size: int) -> Array:
    return jnp.concatenate([first[None], jnp.full(size, jnp.nan, first.dtype)])


def _put(rows: Array, row: Array, index: Array) -> Array:
    new: Array = lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)
    return new

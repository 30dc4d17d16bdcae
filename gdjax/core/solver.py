"""What every solver is, and the ways to drive one.

A solver is three pure functions of a state whose shapes never change. So the same step can be
compiled into a loop, or be called from Python when J′ needs a pass over host blocks or files.
"""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.arrays import Tree, namespace

State = TypeVar("State")

# A run that ends while still RUNNING has met its step limit.
RUNNING, CONVERGED, DIVERGED, STALLED = range(4)
STATUSES = ("step limit", "converged", "diverged", "stalled")


class Solver(Protocol[State]):
    def init(self, theta: Tree, /) -> State:
        """The state at the start."""

    def step(self, state: State, /) -> State:
        """Update all of θ at once."""

    def terminate(self, state: State, /) -> Array:
        """RUNNING, or the reason to stop."""


def scan(solver: Solver[State], state: State, steps: int) -> State:
    """Take exactly this many steps in one `lax.scan`. Return the states after each, stacked."""

    def body(state: State, _: None) -> tuple[State, State]:
        state = solver.step(state)
        return state, state

    return lax.scan(body, state, length=steps)[1]


def run(solver: Solver[State], state: State, limit: int) -> State:
    """Step until the solver stops, in one compiled loop that keeps no history."""

    def unfinished(carry: tuple[Array, State]) -> Array:
        count, state = carry
        return (count < limit) & (solver.terminate(state) == RUNNING)

    def body(carry: tuple[Array, State]) -> tuple[Array, State]:
        count, state = carry
        return count + 1, solver.step(state)

    return lax.while_loop(unfinished, body, (jnp.int32(0), state))[1]


def iterate(solver: Solver[State], state: State, limit: int) -> Iterator[State]:
    """`run` from Python, yielding the state after each step."""
    for _ in range(limit):
        if int(solver.terminate(state)) != RUNNING:
            return
        state = solver.step(state)
        yield state


def choose(flag: Array, chosen: State, otherwise: State) -> State:
    """One of two pytrees. In JAX it takes no branch."""
    if namespace(flag) is np:
        return chosen if flag else otherwise
    result: State = jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)
    return result


def repeat(
    unfinished: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, or Python's own loop over a state of NumPy arrays."""
    if namespace(unfinished(state)) is not np:
        return lax.while_loop(unfinished, body, state)
    while unfinished(state):
        state = body(state)
    return state


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """The flag itself or, under `vmap`, whether it is set for any member of the batch.

    Branches and loops on a batched flag run every branch and copy every carried array.
    """
    return flag


@any_in_batch.def_vmap
def _(size: int, batched: Tree, flag: Array) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(flag)), False

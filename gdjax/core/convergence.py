"""When a descent has diverged, and when it is worth asking whether it is at a minimum."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from gdjax.arrays import Tree
from gdjax.core.damped_newton import DampedState
from gdjax.core.optimality import Point, is_minimum, largest, only_if

DEFAULT_TOL = 1e-10  # or, if that is more, FINEST_TOL
FINEST_TOL = 8  # ε: a few roundings of θ
PLAIN_CEILING = 1e4  # × the start; a stable plain update never raises J
NOISY_CEILING = 1e15  # momentum and batches can lift J by many orders and still bring it back
PATIENCE = 8  # steps added to those that a run has to lower its gradient, for short runs
WAIT = 16  # steps added to the wait for a full test by each one that fails

Number = TypeVar("Number", float, Array)


class ConvergenceState(NamedTuple):
    """What the checks remember. Here θ is flattened to a vector."""

    first_theta: Array
    first_cost: Array
    ceiling: Array  # the cost that counts as far above the start
    previous_cost: Array  # before the last step
    lowest_cost: Array  # on all the rows, at any step or at any point that a check has tried
    checked_theta: Array  # at the last check
    checked_cost: Array
    least_gradient: Array  # the smallest max|J′| at any check
    least_at: Array  # the step of that check
    refusals: Array  # how many times θ has proved not to be a minimum
    retry_at: Array  # the first step at which to ask again
    met_tol: Array  # the `tol` at which a check found a minimum, or infinity


def start(
    theta: Tree, cost: Array, grad: Tree, plain_rate: float | Array | None
) -> ConvergenceState:
    """`plain_rate` is α for the plain update on all the rows, and otherwise None."""
    if plain_rate is None:
        ceiling = NOISY_CEILING * jnp.maximum(abs(cost), 1)
    else:
        first_drop = sum(jnp.sum(plain_rate * g * g) for g in jax.tree.leaves(grad))
        ceiling = (PLAIN_CEILING * (abs(cost) + first_drop)).astype(cost.dtype)
    theta, zero = ravel_pytree(theta)[0], jnp.int32(0)
    infinity, no_cost = jnp.full((), jnp.inf, theta.dtype), jnp.full_like(cost, jnp.inf)
    return ConvergenceState(
        theta, cost, ceiling, cost, no_cost, theta, cost, infinity, zero, zero, zero, infinity
    )


def first_divergent_step(costs: Array, ceiling: Array) -> Array:
    """The first step that left J not finite, or raised it from above the ceiling; or len(costs)."""
    before, after = costs[:-1], costs[1:]
    bad = ~jnp.isfinite(after) | ((before > ceiling) & (after > before))
    return jnp.min(jnp.arange(1, len(costs), dtype=jnp.int32), where=bad, initial=len(costs))


def is_flat(first: Number, before: Number, after: Number, tol: Number) -> Array | bool:
    """Whether a step barely changed J. Its first value gives a scale where the minimum is 0."""
    return abs(after - before) <= tol * (abs(after) + abs(first))


def coarsest_eps(tree: Tree) -> float:
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(tree))


def tolerance(tol: float | Array | None, eps: float) -> float | Array:
    return max(DEFAULT_TOL, FINEST_TOL * eps) if tol is None else tol


def check_minimum(
    objective: Callable[[Tree], Array],
    theta: Tree,
    cost: Array,
    grad: Tree,
    steps: Array,
    memory: ConvergenceState,
    tol: float | Array | None,
    stops_early: bool,
    newton: DampedState | None = None,
) -> tuple[Array, ConvergenceState]:
    """Whether θ is at a minimum. Cheap signs come first, and spare most checks the full test.

    `newton` is the state of Newton's method, if that took the steps: it has signs of its own.
    """
    eps = coarsest_eps((theta, cost))
    (theta, unflatten), grad = ravel_pytree(theta), ravel_pytree(grad)[0]
    tol = asked = tolerance(tol, eps)
    loose = jnp.maximum(tol, eps**0.5)

    # Rounding may hold θ short of `tol`. A run that will get no nearer has a looser test.
    least_gradient = jnp.minimum(largest(grad), memory.least_gradient)
    least_at = jnp.where(least_gradient < memory.least_gradient, steps, memory.least_at)
    stalled = jnp.all(theta == memory.checked_theta) | (steps // 2 > least_at + PATIENCE)
    stalled = newton.stalled if newton else stalled
    ended = stalled | (not stops_early)
    tol = jnp.where(ended, loose, tol).astype(theta.dtype)
    point = Point(
        lambda x: objective(unflatten(x)), theta, cost, grad, memory.first_theta, tol, eps
    )

    def turns_uphill() -> Array:
        beyond = jax.grad(point.objective)(theta - point.reach * (grad / largest(grad)))
        return ~(jnp.sum(beyond * (grad / largest(grad))) > 0)

    no, lowest = jnp.bool(False), jnp.fmin(memory.lowest_cost, cost)
    likely = stalled | is_flat(memory.first_cost, memory.previous_cost, cost, loose)
    if newton:
        likely &= newton.may_have_arrived(tol)
    if stops_early:
        likely &= steps >= memory.retry_at
        likely &= stalled | only_if(likely & ~stalled, turns_uphill, no)
    found, lowest = only_if(likely, lambda: is_minimum(point, ended, lowest), (no, lowest))
    # Ever longer waits keep the tests a small part of the work of a run that sits on a saddle.
    refused = likely & ~found
    wait = jnp.minimum(WAIT * (memory.refusals + 1), steps // 4)
    if newton:  # once stalled, it never moves again
        wait = jnp.where(stalled, steps, wait)
    return found, memory._replace(
        lowest_cost=lowest,
        checked_theta=theta,
        checked_cost=cost,
        least_gradient=least_gradient,
        least_at=least_at,
        refusals=jnp.where(refused, memory.refusals + 1, memory.refusals),
        met_tol=jnp.where(found, asked, jnp.inf).astype(theta.dtype),
        retry_at=jnp.where(refused, steps + wait, memory.retry_at),
    )

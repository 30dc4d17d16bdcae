"""When a descent has converged, and when it has diverged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from gdjax.core.step import Inputs, Plan, Point, Tree, objective


class Watch(NamedTuple):
    """What the test for a minimum remembers. Here θ is flattened to a vector."""

    first_theta: Array
    first_cost: Array
    last_theta: Array  # at the last check
    last_cost: Array
    least_slope: Array  # the smallest max|J′| at any check
    least_at: Array  # the step of that check


def ceiling(plan: Plan, inputs: Inputs, start: Point) -> Array:
    """The cost that counts as far above the start."""
    if plan.optimizer or plan.batch_size:
        # Momentum and noise can lift J by many orders of magnitude and still bring it back.
        return 1e15 * jnp.maximum(abs(start.cost), 1)
    first_drop = sum(jnp.sum(inputs.learning_rate * g * g) for g in jax.tree.leaves(start.grad))
    return (1e4 * (abs(start.cost) + first_drop)).astype(start.cost.dtype)


def diverging(before: Array, after: Array, ceiling: Array) -> Array:
    """Whether a step left J not finite, or raised it when it was already far above the start."""
    return ~jnp.isfinite(after) | ((before > ceiling) & (after > before))


def first_watch(start: Point) -> Watch:
    theta = ravel_pytree(start.theta)[0]
    return Watch(
        theta, start.cost, theta, start.cost, jnp.full((), jnp.inf, theta.dtype), jnp.int32(0)
    )


def check(
    plan: Plan, inputs: Inputs, point: Point, watch: Watch, k: Array, before: Array
) -> tuple[Array, Watch]:
    """Whether J barely changes and θ is at a minimum, after k steps. J was `before` at k − 1."""
    theta, unflatten = ravel_pytree(point.theta)
    full_cost = objective(plan, inputs)
    cost, grad = point.cost, point.grad
    if plan.batch_size:
        (cost, grad), before = jax.value_and_grad(full_cost)(point.theta), watch.last_cost
    grad = ravel_pytree(grad)[0]
    eps = max(float(jnp.finfo(a.dtype).eps) for a in jax.tree.leaves((point.theta, cost)))
    tol: Any = max(1e-10, 8 * eps) if inputs.tol is None else inputs.tol
    loose = jnp.maximum(tol, eps**0.5)

    slope = _largest(grad)
    least_at = jnp.where(slope < watch.least_slope, k, watch.least_at)
    # Rounding may hold θ short of `tol`. A run that can get no nearer has a looser test.
    ended = jnp.all(theta == watch.last_theta) | (k // 2 > least_at + 8) | (not plan.stops_early)
    tol = jnp.where(ended, loose, tol)
    # The second term, and the distance that J cannot resolve, serve a minimum at θ = 0.
    reach = tol * (_largest(theta) + tol * _largest(watch.first_theta))
    unresolved = jnp.fmin(eps**0.5, eps * abs(cost) / jnp.sum(abs(grad)))
    reach = jnp.maximum(reach, ended * unresolved).astype(theta.dtype)

    def gradient(theta: Array) -> Array:
        return ravel_pytree(jax.grad(full_cost)(unflatten(theta)))[0]

    flat = abs(cost - before) <= loose * (abs(cost) + abs(watch.first_cost))
    found = when(
        flat | ended & plan.stops_early,
        lambda: _turns_uphill(gradient, theta, grad, theta - watch.first_theta, reach),
    )
    least_slope = jnp.minimum(slope, watch.least_slope)
    return found, Watch(watch.first_theta, watch.first_cost, theta, cost, least_slope, least_at)


def _turns_uphill(
    gradient: Callable[[Array], Array], theta: Array, grad: Array, travel: Array, reach: Array
) -> Array:
    """Whether J′ is small, in the sense that J rises again within `reach` of θ.

    No threshold on J′ itself would do: it depends on the scale of J, and exp(−θ) passes it.
    So J′ is taken a little further on: downhill, downhill in every coordinate alike, and along
    the way travelled. Each slope must be positive, and must outweigh every component of J′.
    """
    directions = jnp.stack([-grad, -jnp.sign(grad), travel])
    # At an exact zero of J′, look both ways along a line that no symmetry is likely to flatten.
    line = jnp.cos(jnp.arange(theta.size)).astype(theta.dtype)
    lengths = jnp.max(abs(directions), axis=1, keepdims=True)
    directions = jnp.where(lengths > 0, directions / lengths, jnp.stack([line, -line, line]))
    beyond = lax.map(lambda direction: gradient(theta + reach * direction), directions)
    uphill = jnp.sum(beyond * directions, axis=1) > 0
    outweighed = abs(grad) <= jnp.max(abs(beyond - grad[None]), axis=0)
    return jnp.all(uphill) & jnp.all(outweighed)


def _largest(vector: Array) -> Array:
    return jnp.max(abs(vector))


def when(needed: Array, test: Callable[[], Array]) -> Array:
    """needed & test(), skipping the test where possible."""
    passed: Array = lax.cond(in_any_lane(needed), test, lambda: jnp.bool(False))
    return needed & passed


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    """The flag itself or, under `vmap`, whether it is set for any member of the batch.

    Branches and loops on a batched flag run every branch and copy every carried array.
    """
    return flag


@in_any_lane.def_vmap
def _(size: int, batched: Tree, flag: Array) -> tuple[Array, bool]:
    return in_any_lane(jnp.any(flag)), False

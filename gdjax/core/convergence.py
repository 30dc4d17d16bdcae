"""When a descent has converged, and when it has diverged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from gdjax.arrays import Tree
from gdjax.core.solver import any_in_batch


class ConvergenceState(NamedTuple):
    """What the checks remember. Here θ is flattened to a vector."""

    first_theta: Array
    first_cost: Array
    ceiling: Array  # the cost that counts as far above the start
    previous_cost: Array  # before the last step
    checked_theta: Array  # at the last check
    checked_cost: Array
    least_gradient: Array  # the smallest max|J′| at any check
    least_at: Array  # the step of that check
    target: Array  # a cost that any check has found further down a valley


def start(theta: Tree, cost: Array, grad: Tree, plain_rate: Any) -> ConvergenceState:
    if plain_rate is None:
        # Momentum and noise can lift J by many orders of magnitude and still bring it back.
        ceiling = 1e15 * jnp.maximum(abs(cost), 1)
    else:
        first_drop = sum(jnp.sum(plain_rate * g * g) for g in jax.tree.leaves(grad))
        ceiling = (1e4 * (abs(cost) + first_drop)).astype(cost.dtype)
    theta = ravel_pytree(theta)[0]
    no_gradient, no_cost = jnp.full((), jnp.inf, theta.dtype), jnp.full_like(cost, jnp.inf)
    return ConvergenceState(
        theta, cost, ceiling, cost, theta, cost, no_gradient, jnp.int32(0), no_cost
    )


def first_divergent_step(costs: Array, ceiling: Array) -> Array:
    """The first step that left J not finite, or raised it from above the ceiling; or len(costs)."""
    before, after = costs[:-1], costs[1:]
    bad = ~jnp.isfinite(after) | ((before > ceiling) & (after > before))
    return jnp.min(jnp.arange(1, len(costs), dtype=jnp.int32), where=bad, initial=len(costs))


def is_flat(first: Any, before: Any, after: Any, tol: Any) -> Any:
    """Whether a step barely changed J. Its first value gives a scale where the minimum is 0."""
    return abs(after - before) <= tol * (abs(after) + abs(first))


class _Point(NamedTuple):
    """A flattened θ under test, with the cost around it."""

    theta: Array
    cost: Array
    grad: Array
    cost_at: Callable[[Array], Array]
    reach: Array  # how near the minimum must be
    eps: float


def check_minimum(
    full_cost: Callable[[Tree], Array],
    theta: Tree,
    cost: Array,
    grad: Tree,
    k: Array,
    memory: ConvergenceState,
    tol: Any,
    stops_early: bool,
) -> tuple[Array, ConvergenceState]:
    """Whether J barely changes and θ is at a minimum, after k steps."""
    eps = max(float(jnp.finfo(a.dtype).eps) for a in jax.tree.leaves((theta, cost)))
    theta, unflatten = ravel_pytree(theta)
    grad, before = ravel_pytree(grad)[0], memory.previous_cost
    tol = max(1e-10, 8 * eps) if tol is None else tol
    loose = jnp.maximum(tol, eps**0.5)

    # Rounding may hold θ short of `tol`. A run that will get no nearer has a looser test.
    least_gradient = jnp.minimum(largest(grad), memory.least_gradient)
    least_at = jnp.where(least_gradient < memory.least_gradient, k, memory.least_at)
    stalled = jnp.all(theta == memory.checked_theta) | (k // 2 > least_at + 8)
    ended = stalled | (not stops_early)
    tol = jnp.where(ended, loose, tol)
    # The second term, and the distance that J cannot resolve, serve a minimum at θ = 0.
    reach = tol * (largest(theta) + tol * largest(memory.first_theta))
    unresolved = jnp.fmin(eps**0.5, eps * abs(cost) / jnp.sum(abs(grad)))
    reach = jnp.maximum(reach, ended * unresolved).astype(theta.dtype)
    point = _Point(theta, cost, grad, lambda theta: full_cost(unflatten(theta)), reach, eps)

    found = stalled | is_flat(memory.first_cost, before, cost, loose)
    travel, no = theta - memory.first_theta, jnp.bool(False)
    found = only_if(found, lambda: _turns_uphill(point, travel), no)
    found, lowest = only_if(found, lambda: _valley_ends(point, ended), (no, memory.target))
    # Rounding hides a valley from a few checks in many, so what one has seen is remembered.
    target = jnp.fmin(memory.target, lowest)
    found &= cost <= target + loose * abs(cost) + eps * abs(memory.first_cost)
    found = only_if(found, lambda: ~_is_saddle(point, largest(memory.first_theta)), no)
    return found, ConvergenceState(*memory[:4], theta, cost, least_gradient, least_at, target)


def _turns_uphill(point: _Point, travel: Array) -> Array:
    """Whether J′ is small, in the sense that J rises again within reach of θ.

    No threshold on J′ itself would do: it depends on the scale of J, and exp(−θ) passes it.
    So J′ is taken a little further on: downhill, downhill in every coordinate alike, downhill in
    units of each coordinate's size, and along the way travelled. Each slope must be positive, and
    must outweigh every component of J′.
    """
    theta, _, grad, cost_at, reach, _ = point
    lines = jnp.stack([-grad, -jnp.sign(grad), -grad * (theta / largest(theta)) ** 2, travel])
    lengths = jnp.max(abs(lines), axis=1, keepdims=True)
    # At an exact zero of J′, look both ways along another line.
    spare = _oblique(theta)
    lines = jnp.where(lengths > 0, lines / lengths, jnp.stack([spare, -spare, spare, spare]))
    beyond = lax.map(lambda line: jax.grad(cost_at)(theta + reach * line), lines)
    uphill = jnp.sum(beyond * lines, axis=1) > 0
    outweighed = abs(grad) < jnp.max(abs(beyond - grad[None]), axis=0)
    unused = (grad == 0) & (travel == 0)
    return jnp.all(uphill) & jnp.all(outweighed | unused)


def _valley_ends(point: _Point, ended: Array) -> tuple[Array, Array]:
    """Whether Newton's step is within reach or, for a run that has ended, finds no lower J.

    In a narrow valley J rises along almost every line, however far off the minimum is. Conjugate
    gradients find the valley's own line. They use differences of J′, as J″ may not exist.
    Also return the lowest J found beyond reach.
    """
    theta, cost, grad, cost_at, reach, eps = point
    span, unit = jnp.maximum(eps ** (1 / 3) * largest(theta), reach), largest(grad)

    def curvature_times(v: Array) -> Array:
        length = jnp.maximum(largest(v), eps**2)
        change: Array = jax.grad(cost_at)(theta + span * (v / length)) - grad
        damping = eps ** (2 / 3) * v  # keeps the step finite along a level valley
        return jnp.add(change / unit * length, damping)

    newton = span * cg(curvature_times, -grad / unit, tol=eps, maxiter=20)[0]
    # Rounding can give a very small curvature the wrong size or sign, so try several lengths.
    length = largest(newton)
    furthest = jnp.minimum(length, span / eps ** (2 / 3))  # beyond it, J itself is too noisy
    shares = furthest / length * (reach / furthest) ** jnp.array([0, 1 / 3, 2 / 3], theta.dtype)
    costs = lax.map(lambda share: cost_at(theta + share * newton), jnp.append(shares, -shares))
    costs += 8 * eps * abs(cost) * (jnp.tile(shares, 2) * length / span * eps ** (1 / 3))  # noise
    lowest = jnp.min(costs, where=(length > reach) & (costs < cost), initial=jnp.inf)
    no_lower = jnp.isfinite(length) & (lowest >= cost - 16 * eps * abs(cost))
    return (unit == 0) | (length <= reach) | (ended & no_lower), lowest


def _is_saddle(point: _Point, first_size: Array) -> Array:
    """Whether J curves downward along some line, which a symmetric start would never follow.

    Conjugate gradients from an oblique line turn until they meet one of negative curvature.
    """
    theta, cost, grad, cost_at, reach, eps = point
    span = jnp.maximum(eps ** (1 / 3) * jnp.maximum(largest(theta), first_size), reach)

    def turn(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        line, residual = carry
        change = jax.grad(cost_at)(theta + span * (line / largest(line))) - grad
        curvature, square = jnp.sum(line * change), jnp.sum(residual**2)
        residual -= square * (change / curvature)
        return jnp.where(
            curvature > 0, residual + jnp.sum(residual**2) / square * line, line
        ), residual

    first = _oblique(theta)
    line = lax.fori_loop(0, min(theta.size - 1, 4), turn, (first, first))[0]
    lines = jnp.stack([line, -line, first])
    rises = lax.map(lambda line: cost_at(theta + span * (line / largest(line))), lines) - cost
    noise = 16 * eps * abs(cost) + 1e-3 * abs(rises[2])  # the second serves a minimum of 0
    return jnp.less(jnp.mean(rises[:2]), -noise)


def _oblique(theta: Array) -> Array:
    """A line that no symmetry is likely to flatten."""
    return jnp.cos(jnp.arange(theta.size)).astype(theta.dtype)


def largest(vector: Array) -> Array:
    return jnp.max(abs(vector))


def only_if(needed: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`lax.cond`, but skipping the work under `vmap` too if no member needs it."""
    computed = lax.cond(any_in_batch(needed), compute, lambda: otherwise)
    return jax.tree.map(lambda a, b: jnp.where(needed, a, b), computed, otherwise)

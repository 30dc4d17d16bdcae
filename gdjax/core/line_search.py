"""Steepest descent with a line search, for batches when no learning rate is given."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from gdjax.arrays import Tree

_SEARCH_STATES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
FIRST_TRIAL = 0.1  # of θ's size: a short first step keeps the descent in the valley where it starts
ALLOWED_RISE = 1e-6  # of J, as in Optax's approximate Wolfe condition
RETREAT = 1e-6  # 2⁻²⁰: a failed search has tried about 20 halvings
_zoom = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")


class SteepestState(NamedTuple):
    """The last step. Here θ is flattened to a vector."""

    grad: Array  # J′ before it
    length: Array  # its largest component
    search: optax.ScaleByZoomLinesearchState


def _init(theta: Tree) -> SteepestState:
    vector = ravel_pytree(theta)[0]
    length = FIRST_TRIAL * jnp.maximum(jnp.max(abs(vector)), 1)
    return SteepestState(jnp.zeros_like(vector), length, _zoom.init(vector))


def _update(
    updates: Tree,
    last: SteepestState,
    theta: Tree,
    *,
    value: Array,
    value_fn: Callable[[Tree], Array],
    **unused: Tree,
) -> tuple[Tree, SteepestState]:
    """Search along −J′. Optax sees J in units of J′, so the scale of J does not matter."""
    vector, unflatten = ravel_pytree(theta)
    grad = ravel_pytree(updates)[0]
    limits = jnp.finfo(vector.dtype)
    unit, last_unit = (jnp.maximum(jnp.max(abs(g)), limits.tiny) for g in (grad, last.grad))
    direction, last_direction = grad / unit, last.grad / last_unit

    # First try the rate that would have been best for the last step (Barzilai and Borwein).
    change = last_direction - grad / last_unit
    growth = jnp.sum(last_direction * change) / jnp.sum(change**2) * (unit / last_unit)
    length = last.length * jnp.where((growth > 0) & (growth < jnp.inf), growth, 1)
    length = jnp.maximum(length, limits.eps * jnp.max(abs(vector)))
    move, search = _zoom.update(
        -length * direction,
        last.search,
        vector,
        value=(value / unit).astype(vector.dtype),
        grad=direction,
        value_fn=lambda trial: (value_fn(unflatten(trial)) / unit).astype(vector.dtype),
    )
    # A search that fails may offer a step uphill, or none. Stay, and try a shorter one next.
    highest = (value + ALLOWED_RISE * abs(value)) / unit
    failed = ~(search.value <= highest) | (search.learning_rate == 0)
    length *= jnp.where(failed, RETREAT, search.learning_rate)
    return unflatten(jnp.where(failed, 0, move)), SteepestState(grad, length, search)


steepest_descent = optax.GradientTransformationExtraArgs(_init, _update)


def has_line_search(state: Tree) -> bool:
    def is_search(node: object) -> bool:
        return isinstance(node, _SEARCH_STATES)

    return any(map(is_search, jax.tree.leaves(state, is_search)))

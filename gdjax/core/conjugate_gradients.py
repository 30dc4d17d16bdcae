"""Solving Hx = b with only products by a symmetric H."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Progress(NamedTuple):
    solution: Array
    residual: Array  # in units of b's largest entry
    direction: Array  # the last that was searched
    positive: Array  # whether H curves up along it
    number: Array
    going: Array


def conjugate_gradients(
    times: Callable[[Array], Array], b: Array, enough: float | Array, most: int
) -> Progress:
    """Progress until the residual's squared length is `enough`, or for `most` products.

    The residual cannot become small unless H is positive, so the iteration stops short, on a
    direction where H is level or curves down, if there is one.
    """
    unit = jnp.max(abs(b))

    def iterate(old: Progress) -> Progress:
        product = times(old.direction)
        curvature, square = jnp.sum(old.direction * product), jnp.sum(old.residual**2)
        residual = old.residual - square * (product / curvature)
        new_square = jnp.sum(residual**2)
        positive = (curvature > 0) & jnp.isfinite(new_square)
        going = positive & (new_square > enough) & (old.number < most)
        solution = old.solution + square * (unit / curvature) * old.direction
        return Progress(
            jnp.where(positive, solution, old.solution),
            jnp.where(positive, residual, old.residual),
            jnp.where(going, residual + new_square / square * old.direction, old.direction),
            positive,
            old.number + 1,
            going,
        )

    side = b / jnp.where(unit == 0, 1, unit)
    first = Progress(jnp.zeros_like(b), side, side, jnp.bool(True), jnp.int32(1), unit > 0)
    return lax.while_loop(lambda state: state.going, iterate, first)

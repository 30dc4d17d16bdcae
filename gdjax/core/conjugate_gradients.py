"""Solving H·x = b from products with H alone, in NumPy or JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import namespace
from gdjax.core.solver import repeat

Map: TypeAlias = Callable[[Any], Any]


class Solved(NamedTuple):
    x: Any  # (p, k)
    least: Any  # the least curvature met, in scaled coordinates; infinite if none was
    products: Any  # with H


class Progress(NamedTuple):
    found: Solved
    residual: Any
    direction: Any  # the last that was searched
    positive: Any  # whether H curves up along it, (k,)
    alignment: Any  # of the residual with its preconditioned self, (k,)
    active: Any  # (k,)


def conjugate_gradients(
    times: Map, precondition: Map, b: Any, sizes: Any, enough: Any, limit: int
) -> Progress:
    """Each column of b (p, k) on its own, until ‖residual / sizes‖ ≤ enough.

    `sizes` (p, 1) scale the coordinates. The residual cannot become small unless H is positive, so
    the search stops short, on a direction where H is level or curves down, if there is one.
    """
    xp = namespace(b)

    def inner(u: Any, v: Any) -> Any:
        return xp.einsum("pk,pk->k", u, v) if xp is np else (u * v).sum(axis=0)

    def unsolved(residual: Any) -> Any:
        scaled = residual / sizes
        return inner(scaled, scaled) > enough**2

    def step(old: Progress) -> Progress:
        (x, least, products), direction = old.found, old.direction
        turned, scaled = times(direction), direction * sizes
        curvature = inner(direction, turned)
        residual = old.residual - old.alignment[None] * (turned / curvature[None])
        positive = (curvature > 0) & xp.isfinite(inner(residual, residual))
        moves = old.active & positive
        residual = xp.where(moves[None], residual, old.residual)
        ahead = precondition(residual)
        alignment = inner(residual, ahead)
        active = moves & unsolved(residual) & (products + 1 < limit)
        least = xp.minimum(least, xp.where(moves, curvature / inner(scaled, scaled), xp.inf).min())
        x = x + xp.where(moves, old.alignment / curvature, 0)[None] * direction
        turn = ahead + (alignment / old.alignment)[None] * direction
        direction = xp.where(active[None], turn, direction)
        positive = xp.where(old.active, positive, old.positive)
        found = Solved(x, least, products + 1)
        return Progress(found, residual, direction, positive, alignment, active)

    ahead, start = precondition(b), Solved(0 * b, xp.asarray(xp.inf, b.dtype), xp.int32(0))
    first = Progress(start, b, ahead, xp.ones(b.shape[1], bool), inner(b, ahead), unsolved(b))
    return repeat(lambda state: state.active.any(), step, first)


class Search(NamedTuple):
    solution: Any
    residual: Any  # in units of b's largest entry
    direction: Any
    positive: Any


def search(times: Map, b: Any, enough: Any, limit: int) -> Search:
    """The same for one vector of any size, until the residual's squared length is `enough`."""
    xp, unit = namespace(b), abs(b).max()
    side = (b / xp.where(unit == 0, 1, unit)).reshape(-1, 1)

    def of_column(x: Any) -> Any:
        return times(x.reshape(b.shape)).reshape(-1, 1)

    last = conjugate_gradients(of_column, lambda r: r, side, 1, enough**0.5, limit)
    parts = unit * last.found.x, last.residual, last.direction
    return Search._make([*(part.reshape(b.shape) for part in parts), last.positive[0]])


def centred_diagonal(totals: Any, diagonal: Any, free: Any) -> Map:
    """The inverse of H's diagonal as it would be were the columns centred, which they never are.

    `totals` and `diagonal` (p, 1) are H's first column, which is the constant's, and its diagonal.
    """
    xp = namespace(totals, diagonal, free)
    first = xp.arange(len(totals))[:, None] == 0
    centres = free[:1] & (diagonal[:1] > 0)
    means = xp.where(centres & free & ~first, totals / xp.where(centres, diagonal[:1], 1), 0)
    variances = xp.maximum(diagonal - means * totals, xp.finfo(totals.dtype).eps * diagonal)
    inverse = xp.where(free & (variances > 0), 1 / xp.where(variances > 0, variances, 1), 0)

    def times(residual: Any) -> Any:
        x = (residual - means * residual[:1]) * inverse
        return xp.concatenate([x[:1] - (means * x).sum(axis=0)[None], x[1:]])

    return times

"""Finding dependent columns, and the coefficients of least norm among those that fit alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, A, Bools, Floats, Ints, namespace
from gdjax.data.block import Column
from gdjax.design.design import Design
from gdjax.linalg.double_double import Precise, dot, rounded, slices_for, widened
from gdjax.linalg.factors import inverse
from gdjax.solvers.gram import Gram

CLEAR = 0.01  # the whitened noise, squared, below which every column is surely independent
HARMLESS_MOVE = 1e-3  # the most that going along a dependence may change the whitened rows
GOAL = 1e-14  # the relative error aimed for in a reduced whitener


class Reduced(NamedTuple):
    """The first fields of a `Whitening`."""

    whitener: Precise
    factor: Floats
    identified: Bools


def noise(design: Design, norms: A, spacing: float | Floats) -> A:
    """How much of each design column may be only the rounding of the inputs, (p,).

    `norms` are the columns' root mean squares. `spacing` is that of each input's type.
    """
    xp, terms = namespace(norms), design.terms
    eps, linear = xp.finfo(norms.dtype).eps, np.flatnonzero(terms.degrees)
    sizes = xp.where(norms > 0, norms, 1)
    unit = np.maximum(np.broadcast_to(spacing, len(terms.degrees))[linear] / 2, 2 * eps)
    unit = unit.astype(norms.dtype)
    # With no intercept the linear terms are not shifted, but the later factors are, to about ±1.
    shifted = sizes[1 : 1 + len(linear)] if design.intercept else 0.5
    share = unit * (1 + abs(design.inputs.centre / design.inputs.scale)[linear] / shifted)
    # Powers of one input share its rounding, which cannot make them depend on each other.
    has = terms.factors[:, linear]
    counts = has & ((has.sum(axis=1, keepdims=True) > 1) | (share > 1)[None])
    higher = xp.where(counts, share[None], 0).sum(axis=1)
    shares = xp.maximum(xp.concatenate([share if design.intercept else unit, higher]), 4 * eps)
    # The constant is exact, which makes it the first pivot.
    found: A = xp.concatenate([xp.full(1, eps / 1024, norms.dtype), shares * sizes[1:]])
    return found


def noise_of(gram: Gram, columns: Sequence[Column]) -> Floats:
    """With no `columns`, the inputs count as float64."""
    spacings = np.repeat([c.eps for c in columns], [c.width for c in columns]) if columns else ()
    return noise(gram.design, gram.norms, np.asarray(spacings) if len(spacings) else EPS)


def independent(
    gram: Gram, matrix: Precise, factor: Floats, noise: Floats, least: bool
) -> Reduced | None:
    """Given a full whitener F and its factor R, a smaller pair if some columns are dependent.

    With `least` it spans the θ of least norm, and otherwise the independent columns.
    """
    design, p = gram.design, len(noise)
    clear = np.square(noise[:, None] * rounded(matrix)).sum() < CLEAR
    if clear and gram.norms.all() and gram.rows >= len(factor):
        return None
    kept, dropped, whitener, shares = _pivot(
        factor[:, design.first :] / noise[design.first :], gram.rows
    )
    if not len(dropped):
        return None
    kept, dropped = kept + design.first, dropped + design.first
    reduced, null = np.zeros((p, len(kept))), np.zeros((p, len(dropped)))
    reduced[kept] = whitener / noise[kept, None]
    null[kept] = -shares / noise[kept, None] * noise[dropped]
    null[dropped, range(len(dropped))] = 1

    # An entry that is only rounding would look large once a small column is unscaled.
    allowed = np.linalg.norm(noise[:, None] * null, axis=0) * (gram.norms[dropped] > 0)
    error = np.outer(np.linalg.norm(reduced, axis=1), allowed)
    cleaned = null * (abs(null) > error)
    harmless = np.linalg.norm(factor @ (null - cleaned), axis=0) <= 4 * allowed
    null = np.where(harmless, cleaned, null)
    unshifted = design.unshifted(null, 1)
    error = abs(rounded(design.unshift)) @ (error * harmless * (null != 0) + 4 * EPS * abs(null))
    unshifted *= abs(unshifted) > error

    chosen: Precise = _without(reduced, null, unshifted, design) if least else widened(reduced)
    if (
        not np.linalg.norm(rounded(dot(factor, chosen + -reduced, 1)), axis=0).max(initial=0)
        <= HARMLESS_MOVE
    ):
        chosen = reduced  # going so far along a dependence that is only approximate spoils the fit
    rotation, upper = np.linalg.qr(rounded(dot(factor, chosen, 1)))
    whitener = inverse(upper)
    slices = slices_for(GOAL / max(1, float(np.linalg.norm(gram.norms[:, None] * reduced))))
    matrix = dot(chosen, whitener, slices + 1)
    return Reduced(matrix, rotation.T @ factor, np.asarray(~unshifted.any(axis=1)))


def _pivot(scaled: Floats, most: int) -> tuple[Ints, Ints, Floats, Floats]:
    """Keep columns for as long as each adds more than noise, which has size 1 here.

    Returns the kept and the dropped columns, the inverse factor of the kept ones, and each dropped
    column as a combination of them.
    """
    from scipy.linalg import qr

    upper, order = qr(scaled, mode="r", pivoting=True)
    rank = min(most, int(np.cumprod(abs(upper.diagonal()) > 1).sum()))
    whitener = inverse(upper[:rank, :rank])
    rank = int(np.cumprod(np.linalg.norm(whitener, axis=0) < 1).sum())
    shares = np.linalg.solve(upper[:rank, :rank], upper[:rank, rank:])
    return order[:rank], order[rank:], whitener[:rank, :rank], shares


def _without(reduced: Floats, null: Floats, unshifted_null: Floats, design: Design) -> Precise:
    """Move each column of the whitener along the null vectors, to where its norm is least."""
    from scipy.linalg import qr, solve_triangular

    metric = design.metric
    weighed_null = metric * unshifted_null
    by_size = np.argsort(-abs(weighed_null).max(axis=1))
    rotation, upper, order = qr(weighed_null[by_size], mode="economic", pivoting=True)
    count = np.count_nonzero(upper.diagonal())
    least = widened(reduced)
    for _ in range(3):  # each round gains 16 digits on columns whose units are far apart
        excess = rotation.T @ (metric * design.unshifted(least, 2))[by_size]
        moves = solve_triangular(upper[:count, :count], excess[:count], check_finite=False)
        least = least + dot(null[:, order[:count]], -moves, 2)
    return least

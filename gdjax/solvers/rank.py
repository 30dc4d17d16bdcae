"""Finding dependent columns, and the coefficients of least norm among those that fit alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS
from gdjax.arrays import Loose as Array
from gdjax.data.block import Column
from gdjax.design.design import Design
from gdjax.linalg.double_double import dot, rounded, slices_for, widened
from gdjax.linalg.factors import inverse
from gdjax.solvers.gram import Gram


class Reduced(NamedTuple):
    """New fields for a `Frame`."""

    matrix: Any
    factor: Array
    last: tuple[Array, Array]
    identified: Array


def noise(gram: Gram, columns: Sequence[Column]) -> Array:
    """How much of each basis column may be only the rounding of the inputs, (p,).

    With no `columns`, the inputs count as float64.
    """
    design = gram.design
    linear = np.flatnonzero(design.terms.degrees)
    spacings = [column.eps for column in columns for _ in column.names]
    spacing = np.take(spacings, linear) if spacings else EPS
    sizes = np.where(gram.norms > 0, gram.norms, 1)
    unit = np.maximum(spacing / 2, 2 * EPS)
    # With no intercept the linear terms are not shifted, but the later factors are, to about ±1.
    shifted = sizes[1 : 1 + len(linear)] if design.intercept else 0.5
    share = unit * (1 + abs(design.inputs.centre / design.inputs.scale)[linear] / shifted)
    of_column = dict(zip(linear.tolist(), share.tolist(), strict=True))
    share = share if design.intercept else np.broadcast_to(unit, share.shape)
    # Powers of one input share its rounding, which cannot make them depend on each other.
    higher = [
        sum(of_column[j] for j in set(monomial) if monomial[0] != monomial[-1] or of_column[j] > 1)
        for monomial in design.terms.monomials[1 + len(linear) :]
    ]
    # The constant is exact, which makes it the first pivot.
    return np.concatenate([[EPS / 1024], np.maximum([*share, *higher], 4 * EPS) * sizes[1:]])


def independent(
    gram: Gram, matrix: Any, factor: Array, noise: Array, least: bool
) -> Reduced | None:
    """Given a full frame F and its factor R, a smaller frame if some columns are dependent.

    With `least` it spans the θ of least norm, and otherwise the independent columns.
    """
    design, p = gram.design, len(noise)
    clear = np.square(noise[:, None] * rounded(matrix)).sum() < 0.01
    if clear and gram.norms.all() and gram.rows >= len(factor):
        return None
    kept, dropped, whitener, shares = _pivot(
        factor[:, design.first :] / noise[design.first :], gram.rows
    )
    if not len(dropped):
        return None
    kept, dropped = kept + design.first, dropped + design.first
    frame, null = np.zeros((p, len(kept))), np.zeros((p, len(dropped)))
    frame[kept] = whitener / noise[kept, None]
    null[kept] = -shares / noise[kept, None] * noise[dropped]
    null[dropped, range(len(dropped))] = 1

    # An entry that is only rounding would look large once a small column is unscaled.
    allowed = np.linalg.norm(noise[:, None] * null, axis=0) * (gram.norms[dropped] > 0)
    error = np.outer(np.linalg.norm(frame, axis=1), allowed)
    cleaned = null * (abs(null) > error)
    harmless = np.linalg.norm(factor @ (null - cleaned), axis=0) <= 4 * allowed
    null = np.where(harmless, cleaned, null)
    unshifted = design.unshifted(null, 1)
    error = abs(rounded(design.unshift)) @ (error * harmless * (null != 0) + 4 * EPS * abs(null))
    unshifted *= abs(unshifted) > error

    chosen = _without(frame, null, unshifted, design) if least else widened(frame)
    if not np.linalg.norm(rounded(dot(factor, chosen + -frame, 1)), axis=0).max(initial=0) <= 1e-3:
        chosen = frame  # going so far along a dependence that is only approximate spoils the fit
    rotation, upper = np.linalg.qr(rounded(dot(factor, chosen, 1)))
    whitener = inverse(upper)
    slices = slices_for(1e-14 / max(1, float(np.linalg.norm(gram.norms[:, None] * frame))))
    matrix = dot(chosen, whitener, slices + 1)
    return Reduced(matrix, rotation.T @ factor, (upper, whitener), ~unshifted.any(axis=1))


def _pivot(scaled: Array, most: int) -> tuple[Array, Array, Array, Array]:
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


def _without(frame: Array, null: Array, unshifted_null: Array, design: Design) -> Any:
    """Move each column of the frame along the null vectors, to where its norm is least."""
    from scipy.linalg import qr, solve_triangular

    metric = design.metric[:, None]
    weighed_null = metric * unshifted_null
    by_size = np.argsort(-abs(weighed_null).max(axis=1))
    rotation, upper, order = qr(weighed_null[by_size], mode="economic", pivoting=True)
    count = np.count_nonzero(upper.diagonal())
    least = widened(frame)
    for _ in range(3):  # each round gains 16 digits on columns whose units are far apart
        excess = rotation.T @ (metric * design.unshifted(least, 2))[by_size]
        moves = solve_triangular(upper[:count, :count], excess[:count], check_finite=False)
        least = least + dot(null[:, order[:count]], -moves, 2)
    return least

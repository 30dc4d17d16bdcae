"""The l2 penalty: more rows under the table, whitened together with it."""

import decimal
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS
from gdjax.arrays import Loose as Array
from gdjax.design.design import Design
from gdjax.design.terms import binomial_expansion
from gdjax.linalg.double_double import (
    MAX_SLICES,
    DoubleDouble,
    dot,
    rounded,
    roundoff,
    slices_for,
    widened,
)
from gdjax.linalg.factors import inverse, triangle
from gdjax.solvers.steps import Point, whitened_descent
from gdjax.solvers.whiten import Frame

ROUNDS = 5
MOST_DECIMAL_TERMS = 100


class Directions(NamedTuple):
    """Columns that are orthonormal in the penalised cost, in each of a `Point`'s coordinates."""

    z: Array
    beta: Any
    tau: Array
    slices: int
    error: float


def ridge(
    design: Design, frame: Frame, root: Array, upper: Array, residual: Array, start: Point
) -> tuple[Point, bool]:
    """Minimise ‖upper·(z − start.z) − residual‖² + ‖root·τ‖², for a column `root` (p, 1).

    Also returns whether the point is known to be the minimum.
    """
    # The penalty also decides the directions that the data cannot see.
    unseen = root.any() and frame.rank < len(root) - design.first
    found = _in_floats(design, frame, root, upper, bool(unseen))
    if not found.error <= 1e-13 and root.any() and len(root) <= MOST_DECIMAL_TERMS:
        found = _in_decimals(design, frame, root, upper)
    rows = np.concatenate([upper @ found.z, root * found.tau])
    target = np.concatenate([residual, -root * start.tau])
    step = whitened_descent(rows, np.eye(rows.shape[1]), target)[-1]
    beta = widened(start.beta) + dot(found.beta, step, found.slices)
    point = Point(start.z + found.z @ step, beta, start.tau + found.tau @ step)
    left = residual - upper @ (found.z @ step)
    return point, bool(found.error <= 1e-7) and (
        not unseen or _is_steady(frame, found, point, left)
    )


def _is_steady(frame: Frame, found: Directions, point: Point, residual: Array) -> bool:
    """Whether the table's own rounding leaves β in place along directions that it cannot see."""
    norms = np.linalg.norm(frame.factor, axis=0)[:, None]
    directions, beta = norms * abs(rounded(found.beta)), norms * abs(rounded(point.beta))
    slip = EPS * np.linalg.norm(directions, axis=0) * np.linalg.norm(residual)
    swamped = EPS * np.linalg.norm(beta) > 1e-7 * np.linalg.norm(point.z)
    return bool(not swamped and np.linalg.norm(directions * slip) <= 1e-6 * np.linalg.norm(beta))


def _in_floats(design: Design, frame: Frame, root: Array, upper: Array, unseen: bool) -> Directions:
    """Factor and whiten, again for as long as much cancels."""
    z, beta, slices = np.eye(frame.rank), frame.matrix, frame.slices
    if unseen:
        z, beta = frame.factor[:, design.first :], np.eye(len(root))[:, design.first :]
    tau = design.unshifted(beta, slices)
    for _ in range(ROUNDS):
        rows = np.concatenate([upper @ z, root * tau])
        factor = triangle(rows)
        if not (np.isfinite(factor).all() and factor.diagonal().all()):
            return Directions(z, beta, tau, slices, np.inf)
        whitener = inverse(factor)
        cancelling = abs(np.linalg.norm(rows, axis=0)[:, None] * whitener).max(initial=1)
        terms = abs(root * rounded(design.unshift)) @ (abs(rounded(beta)) @ abs(whitener).sum(1))
        slices = (
            MAX_SLICES if cancelling > 1e3 else max(slices, slices_for(1e-13 / max(1, terms.max())))
        )
        beta = dot(beta, whitener, slices)
        z = rounded(dot(frame.factor, beta, slices)) if unseen else z @ whitener
        tau = design.unshifted(beta, slices)
        if cancelling <= 1e3:
            return Directions(z, beta, tau, slices, roundoff(slices) * terms.max())
    return Directions(z, beta, tau, slices, np.inf)


def _in_decimals(design: Design, frame: Frame, root: Array, upper: Array) -> Directions:
    """Gram–Schmidt with as many digits as it takes.

    A penalty on raw powers of x far from 0, such as years at degree 12, cancels by more than the
    32 digits of `DoubleDouble`.
    """
    exact: Any = np.frompyfunc(decimal.Decimal, 1, 1)
    p, r, centre = len(root), frame.rank, -design.inputs.centre / design.inputs.scale
    span = np.ptp(np.log10([1, *root[root > 0]]))
    span += design.terms.degree * np.log10(2 + 2 * abs(centre).max())
    with decimal.localcontext(prec=60 + 2 * int(span)):
        powers = np.append(1, design.terms.evaluate(*[exact(centre[:, None])] * 2))
        f, e, g, count = binomial_expansion(design.terms, not design.intercept)
        unshift = exact(np.zeros((p, p)))
        unshift[f, e] = powers[g] * count.astype(object)
        z = exact(frame.factor)
        rows = [exact(upper) @ z, exact(root) * unshift]
        columns = np.concatenate([*rows, z, exact(np.eye(p)), unshift]).T[design.first :]
        for j, column in enumerate(columns):
            column /= (column[: r + p] @ column[: r + p]).sqrt()
            columns[j + 1 :] -= np.outer(columns[j + 1 :, : r + p] @ column[: r + p], column)
        z, beta, tau = np.split(columns.T[r + p :], [r, r + p])
        wide = DoubleDouble(beta.astype(float), (beta - exact(beta.astype(float))).astype(float))
    return Directions(z.astype(float), wide, tau.astype(float), 2, 0)

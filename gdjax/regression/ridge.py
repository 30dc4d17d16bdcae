"""The l2 penalty: more rows under the table, whitened together with it."""

import decimal
from typing import Any, NamedTuple

import numpy as np

from gdjax.extended import EPS, MAX_CUTS, Array, Wide, cuts_for, dot, rounded, roundoff, widened
from gdjax.regression.basis import Basis
from gdjax.regression.frame import Frame
from gdjax.regression.steps import Point, whitened_descent
from gdjax.regression.terms import binomial_expansion
from gdjax.regression.triangles import inverse, triangle

ROUNDS = 5
MOST_DECIMAL_TERMS = 100


class Directions(NamedTuple):
    """Columns that are orthonormal in the penalised cost, in each of a `Point`'s coordinates."""

    z: Array
    beta: Any
    tau: Array
    cuts: int
    error: float


def ridge(
    basis: Basis, frame: Frame, root: Array, upper: Array, residual: Array, start: Point
) -> tuple[Point, bool]:
    """Minimise ‖upper·(z − start.z) − residual‖² + ‖root·τ‖², for a column `root` (p, 1).

    Also returns whether the point is known to be the minimum.
    """
    # The penalty also decides the directions that the data cannot see.
    unseen = root.any() and frame.rank < len(root) - basis.first
    found = _in_floats(basis, frame, root, upper, bool(unseen))
    if not found.error <= 1e-13 and root.any() and len(root) <= MOST_DECIMAL_TERMS:
        found = _in_decimals(basis, frame, root, upper)
    rows = np.concatenate([upper @ found.z, root * found.tau])
    target = np.concatenate([residual, -root * start.tau])
    step = whitened_descent(rows, np.eye(rows.shape[1]), target)[-1]
    beta = widened(start.beta) + dot(found.beta, step, found.cuts)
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


def _in_floats(basis: Basis, frame: Frame, root: Array, upper: Array, unseen: bool) -> Directions:
    """Factor and whiten, again for as long as much cancels."""
    z, beta, cuts = np.eye(frame.rank), frame.matrix, frame.cuts
    if unseen:
        z, beta = frame.factor[:, basis.first :], np.eye(len(root))[:, basis.first :]
    tau = basis.unshifted(beta, cuts)
    for _ in range(ROUNDS):
        rows = np.concatenate([upper @ z, root * tau])
        factor = triangle(rows)
        if not (np.isfinite(factor).all() and factor.diagonal().all()):
            return Directions(z, beta, tau, cuts, np.inf)
        whitener = inverse(factor)
        cancelling = abs(np.linalg.norm(rows, axis=0)[:, None] * whitener).max(initial=1)
        terms = abs(root * rounded(basis.unshift)) @ (abs(rounded(beta)) @ abs(whitener).sum(1))
        cuts = MAX_CUTS if cancelling > 1e3 else max(cuts, cuts_for(1e-13 / max(1, terms.max())))
        beta = dot(beta, whitener, cuts)
        z = rounded(dot(frame.factor, beta, cuts)) if unseen else z @ whitener
        tau = basis.unshifted(beta, cuts)
        if cancelling <= 1e3:
            return Directions(z, beta, tau, cuts, roundoff(cuts) * terms.max())
    return Directions(z, beta, tau, cuts, np.inf)


def _in_decimals(basis: Basis, frame: Frame, root: Array, upper: Array) -> Directions:
    """Gram–Schmidt with as many digits as it takes.

    A penalty on raw powers of x far from 0, such as years at degree 12, cancels by more than the
    32 digits of `Wide`.
    """
    exact: Any = np.frompyfunc(decimal.Decimal, 1, 1)
    p, r, centre = len(root), frame.rank, -basis.inputs.centre / basis.inputs.scale
    span = np.ptp(np.log10([1, *root[root > 0]]))
    span += basis.terms.degree * np.log10(2 + 2 * abs(centre).max())
    with decimal.localcontext(prec=60 + 2 * int(span)):
        powers = np.append(1, basis.terms.evaluate(*[exact(centre[:, None])] * 2))
        f, e, g, count = binomial_expansion(basis.terms, not basis.intercept)
        unshift = exact(np.zeros((p, p)))
        unshift[f, e] = powers[g] * count.astype(object)
        z = exact(frame.factor)
        rows = [exact(upper) @ z, exact(root) * unshift]
        columns = np.concatenate([*rows, z, exact(np.eye(p)), unshift]).T[basis.first :]
        for j, column in enumerate(columns):
            column /= (column[: r + p] @ column[: r + p]).sqrt()
            columns[j + 1 :] -= np.outer(columns[j + 1 :, : r + p] @ column[: r + p], column)
        z, beta, tau = np.split(columns.T[r + p :], [r, r + p])
        wide = Wide(beta.astype(float), (beta - exact(beta.astype(float))).astype(float))
    return Directions(z.astype(float), wide, tau.astype(float), 2, 0)

"""The coordinates that steps are taken in: whitened with the l2 penalty, or set up for l1."""

import decimal
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.core.objective import Penalty
from gdjax.core.preconditioned import Point, Preconditioner
from gdjax.design.design import Design
from gdjax.design.terms import binomial_expansion
from gdjax.linalg.double_double import (
    MAX_SLICES,
    DoubleDouble,
    Precise,
    concatenate,
    dot,
    rounded,
    roundoff,
    slices_for,
)
from gdjax.linalg.factors import inverse, triangle
from gdjax.solvers.table import Table
from gdjax.solvers.whiten import Whitening

ROUNDS = 5
MOST_CANCELLING = 1e3  # in a round of whitening that needs no other after it
GOAL = 1e-13  # the relative error aimed for in the penalty's directions
TRUSTED = 1e-7  # and the most that still gives a θ known to be the minimum
MOST_DECIMAL_TERMS = 100


class Coefficients(NamedTuple):
    """One model in three coordinates: the whitened rows', the design's and the scaled user's."""

    z: Floats  # (r, k)
    beta: Precise  # (p, k)
    tau: Floats  # (p, k)


@dataclass(frozen=True)
class Coordinates:
    """q directions that are orthonormal in the squared cost with its l2 penalty.

    With l1 they ignore l2, and a point's θ holds the design's constant and then τ.
    """

    design: Design
    whitening: Whitening
    penalty: Penalty  # on the scaled targets
    z: Floats  # (r, q)
    beta: Precise  # (p, q)
    tau: Floats  # (p, q)
    slices: int  # the precision that products with β need
    error: float = 0.0

    @staticmethod
    def of(design: Design, whitening: Whitening, penalty: Penalty) -> "Coordinates":
        if penalty.l1 is not None:
            penalty = penalty._replace(l1=penalty.l1 / design.targets.scale[None])
        beta, slices = whitening.whitener, whitening.slices
        tau = design.unshifted(beta, slices)
        plain = Coordinates(design, whitening, penalty, np.eye(whitening.rank), beta, tau, slices)
        if penalty.l2 is None or penalty.l1 is not None:
            return plain
        found = _in_floats(plain)
        if not found.error <= GOAL and design.terms.count <= MOST_DECIMAL_TERMS:
            return _in_decimals(plain)
        return found

    @property
    def preconditioner(self) -> Preconditioner:
        if self.penalty.l1 is None:
            return Preconditioner(self.tau, None)
        factor, reshift = self.whitening.factor, rounded(self.design.reshift)
        return Preconditioner(None, np.hstack([factor[:, :1], factor[:, 1:] @ reshift[1:, 1:]]))

    @property
    def unseen(self) -> bool:
        """Whether the data cannot see some directions, which a penalty then decides."""
        return self.whitening.rank < self.design.terms.count - self.design.first

    def point(self, beta: Precise) -> Point:
        """Where β lies. With no penalty, this is the least-norm model that predicts as it does."""
        z = rounded(dot(self.whitening.factor, beta, self.whitening.slices))
        if self.penalty.l1 is not None:
            return Point(z, np.concatenate([rounded(beta)[:1], self.design.tau(beta)[1:]]))
        if self.penalty.l2 is not None:
            ridge = self.penalty.ridge
            z = self.z.T @ z + (ridge * self.tau).T @ (ridge * self.design.tau(beta))
        return Point(z, self.tau @ z + self.design.offset)

    def coefficients(self, point: Point) -> Coefficients:
        z, theta = np.asarray(point.z), np.asarray(point.theta)
        if self.penalty.l1 is None:
            return Coefficients(self.z @ z, dot(self.beta, z, self.slices), theta)
        slices = 2 if self.design.terms.degree > 1 else 0
        beta = concatenate([theta[:1], dot(self.design.reshift[1:, 1:], theta[1:], slices)])
        return Coefficients(z, beta, np.concatenate([self.design.tau(beta)[:1], theta[1:]]))

    def minimise(self, best: Floats) -> tuple[list[Coefficients], bool]:
        """The steps on ‖z − best‖² / 2 plus the penalty, and whether they surely reach its minimum.

        They start at the mean of y: the distance of any other start would only add rounding.
        """
        k = best.shape[1]
        theta = self.design.offset if self.penalty.l1 is None else 0 * self.design.offset
        start = Point(np.zeros((self.z.shape[1], k)), theta)
        points, certain = Table(self.z, best, start, self.preconditioner, self.penalty).descend()
        iterates = [self.coefficients(point) for point in points]
        return iterates, certain and self.resolves(iterates[-1], best - iterates[-1].z)

    def resolves(self, end: Coefficients, residual: Floats) -> bool:
        """Whether rounding leaves β in place, even along directions that the data cannot see."""
        if not self.unseen or self.penalty.l2 is None or self.penalty.l1 is not None:
            return self.error <= TRUSTED
        if np.linalg.norm(residual) < TRUSTED * np.linalg.norm(end.z):
            # The difference is mostly rounding, but the penalty's gradient balances it exactly.
            ridge = self.penalty.ridge
            balance = self.z @ ((ridge * self.tau).T @ (ridge * end.tau))
            residual = np.linalg.solve(self.z @ self.z.T + EPS * np.eye(len(self.z)), balance)
        norms = np.linalg.norm(self.whitening.factor, axis=0)[:, None]
        directions, beta = norms * abs(rounded(self.beta)), norms * abs(rounded(end.beta))
        slip = EPS * np.linalg.norm(directions, axis=0) * np.linalg.norm(residual)
        swamped = EPS * np.linalg.norm(beta) > TRUSTED * np.linalg.norm(end.z)
        steady = np.linalg.norm(directions * slip) <= 10 * TRUSTED * np.linalg.norm(beta)
        return bool(self.error <= TRUSTED and steady and not swamped)


def _in_floats(plain: Coordinates) -> Coordinates:
    """Stack the penalty's rows under the table's, and whiten for as long as much cancels."""
    design, factor, ridge = plain.design, plain.whitening.factor, plain.penalty.ridge
    z, beta, tau, slices = plain.z, plain.beta, plain.tau, plain.slices
    if plain.unseen:
        z, beta = factor[:, design.first :], np.eye(len(ridge))[:, design.first :]
        tau = design.unshifted(beta, slices)
    error = np.inf
    for _ in range(ROUNDS):
        rows = np.concatenate([z, ridge * tau])
        upper = triangle(rows)
        if not (np.isfinite(upper).all() and upper.diagonal().all()):
            break
        whitener = inverse(upper)
        cancelling = abs(np.linalg.norm(rows, axis=0)[:, None] * whitener).max(initial=1)
        terms = abs(ridge * rounded(design.unshift)) @ (abs(rounded(beta)) @ abs(whitener).sum(1))
        slices = max(slices, slices_for(GOAL / max(1, terms.max())))
        if cancelling > MOST_CANCELLING:
            slices = MAX_SLICES
        beta = dot(beta, whitener, slices)
        z = rounded(dot(factor, beta, slices)) if plain.unseen else z @ whitener
        tau = design.unshifted(beta, slices)
        if cancelling <= MOST_CANCELLING:
            error = roundoff(slices) * terms.max()
            break
    return replace(plain, z=z, beta=beta, tau=tau, slices=slices, error=error)


def _in_decimals(plain: Coordinates) -> Coordinates:
    """Gram–Schmidt with as many digits as it takes.

    A penalty on raw powers of x far from 0, such as years at degree 12, cancels by more than the
    32 digits of a double-double.
    """
    design, ridge = plain.design, np.asarray(plain.penalty.ridge)
    exact: Any = np.frompyfunc(decimal.Decimal, 1, 1)
    p, r, centre = len(ridge), plain.whitening.rank, -design.inputs.centre / design.inputs.scale
    span = np.ptp(np.log10([1, *ridge[ridge > 0]]))
    span += design.terms.degree * np.log10(2 + 2 * abs(centre).max())
    with decimal.localcontext(prec=60 + 2 * int(span)):
        powers = np.append(1, design.terms.evaluate(*[exact(centre[:, None])] * 2))
        f, e, g, count = binomial_expansion(design.terms, not design.intercept)
        unshift = exact(np.zeros((p, p)))
        unshift[f, e] = powers[g] * count.astype(object)
        parts = [exact(plain.whitening.factor), exact(ridge) * unshift, exact(np.eye(p)), unshift]
        columns = np.concatenate(parts).T[design.first :]
        for j, column in enumerate(columns):
            column /= (column[: r + p] @ column[: r + p]).sqrt()
            columns[j + 1 :] -= np.outer(columns[j + 1 :, : r + p] @ column[: r + p], column)
        z, _, beta, tau = np.split(columns.T, [r, r + p, r + 2 * p])
        precise = DoubleDouble(beta.astype(float), (beta - exact(beta.astype(float))).astype(float))
    return replace(plain, z=z.astype(float), beta=precise, tau=tau.astype(float), slices=2)

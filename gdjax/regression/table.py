"""Least squares to every digit that the data allows, and the compressed table that results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gdjax.extended import (
    MAX_CUTS,
    Array,
    concatenate,
    dot,
    namespace,
    rounded,
    widened,
)
from gdjax.regression.basis import Basis, combine
from gdjax.regression.frame import Frame
from gdjax.regression.gram import Gram, row_squares
from gdjax.regression.rounding import Errors, Rounding
from gdjax.regression.steps import Point, whitened_descent
from gdjax.rows.block import Block
from gdjax.rows.devices import Sums
from gdjax.rows.passes import Passes

MAX_REFINEMENTS = 8


@dataclass(frozen=True)
class Table:
    """All that the squared loss needs: 2J = ‖z − best.z‖² + residual, for each scaled target."""

    gram: Gram
    frame: Frame
    course: list[Point]  # the steps that found the minimum
    residual: Array  # the mean squared residual there, (k,)
    error: float  # of the worst coefficient there, relative

    @property
    def best(self) -> Point:
        return self.course[-1]

    def mean_square(self, z: Array) -> Array:
        """Of the residuals at z, for each scaled target."""
        return self.residual + np.square(z - self.best.z).sum(axis=0)

    def cost(self, z: Array) -> float:
        scale = self.gram.basis.targets.scale
        return float((self.mean_square(z) * scale * scale).sum() / 2)

    def r2(self, z: Array) -> Array:
        """Centred only if there is an intercept. A constant y has 1 if it is fitted, else 0."""
        explained = np.square(self.best.z[1 - self.gram.basis.first :]).sum(axis=0)
        missed = np.square(z - self.best.z).sum(axis=0)
        total = explained + self.residual
        return np.where(total > 0, (explained - missed) / total, missed == 0)

    def as_rows(self) -> tuple[Array, Array]:
        """X (p + 1, p) and y (p + 1, k) in the user's units, with the cost of the real rows."""
        basis, factor = self.gram.basis, self.frame.factor
        p, k = self.best.tau.shape
        X, y = np.zeros((p + 1, p)), np.zeros((p + 1, k))
        X[: len(factor)] = factor @ rounded(basis.reshift) / basis.units.T
        y[: len(factor)] = self.best.z * basis.targets.scale + factor[:, :1] * basis.targets.centre
        y[-1] = np.sqrt(self.residual) * basis.targets.scale
        return np.sqrt(p + 1) * X[:, basis.first :], np.sqrt(p + 1) * y


def residuals(block: Block, basis: Basis, beta: Any, cuts: int) -> tuple[Any, Any]:
    """The terms (p − 1, b), and the scaled targets less the model's values (k, b)."""
    terms, targets = basis.expand(block.X, cuts > 0), basis.targets.apply(block.y, cuts > 0)
    fitted = combine(terms, -beta, cuts)
    return terms, (widened(fitted) if cuts else fitted) + targets


def residual_sums(block: Block, basis: Basis, beta: Any, cuts: int) -> Sums:
    """AᵀWr (p, k), which is the gradient in extended precision; its square; and Σwr² (k,)."""
    block = basis.weighed(block)
    terms, residual = residuals(block, basis, beta, cuts)
    weighed = residual if block.weights is None else residual * block.weights[None]
    ones = namespace(rounded(terms)).ones((1, len(block.X)))
    if cuts:
        slope = dot(concatenate([ones, terms]), weighed.T, cuts)
    else:
        slope = concatenate([dot(ones, weighed.T, 0), dot(terms, weighed.T, 0)])
    if block.weights is None:
        return slope, rounded(slope) ** 2, row_squares(rounded(residual))
    return slope, rounded(slope) ** 2, (rounded(weighed) * rounded(residual)).sum(axis=1)


def least_squares(passes: Passes, gram: Gram, frame: Frame, tau0: Array) -> Table:
    """Descend on the compressed rows, then on their residuals for as long as digits are missing."""
    basis, rounding = gram.basis, Rounding(gram, frame)
    beta0 = basis.beta(tau0)
    start = Point(frame.factor @ beta0, beta0, tau0)
    target = rounded(dot(frame.matrix.T, gram.cross, frame.cuts))
    _, rough, z = whitened_descent(*frame.last, target, start.z)
    z = z * (gram.targets > 0)  # a constant y leaves nothing for rounding to be small beside
    beta = dot(frame.matrix, z, frame.cuts)
    point = Point(z, beta, basis.tau(beta))
    course = [start, point._replace(z=rough), point]
    residual = np.maximum(gram.targets - np.square(z).sum(axis=0), 0)
    errors = rounding.of_gram(point)

    fewest = 0
    for _ in range(MAX_REFINEMENTS):
        if rounding.allows(errors, point, residual):
            break
        cuts = max(fewest, rounding.cuts_for(point, residual * (residual > errors.residual)))
        slope, swing, squares = passes.exact.sum(residual_sums, basis, point.beta, cuts=cuts)
        target = rounded(dot(frame.matrix.T, slope, frame.cuts and cuts)) / gram.weight
        step = whitened_descent(*frame.last, target)[-1]
        beta = widened(point.beta) + dot(frame.matrix, step, frame.cuts)
        point = Point(point.z + step, beta, basis.tau(beta))
        course.append(point)
        residual = np.maximum(squares / gram.weight - np.square(step).sum(axis=0), 0)
        floor = rounding.of_pass(point, residual, cuts, swing / gram.weight**2)
        left = rounding.of_step(step)
        errors = Errors(floor.tau + left.tau, floor.residual + left.residual)
        if (left.tau <= floor.tau).all() and (left.residual <= floor.residual).all():
            if cuts == MAX_CUTS:
                break
            fewest = cuts + 1  # this precision has nothing more to give

    # What is smaller than its own error is 0, as in an exact fit.
    relative = errors.tau / np.maximum(abs(point.tau), rounding.natural).clip(1e-300)
    tau = np.where((abs(point.tau) <= errors.tau) & (relative < 1e-10), 0, point.tau)
    course[-1] = point._replace(tau=tau)
    residual = residual * (residual > errors.residual)
    return Table(gram, frame, course, residual, float(relative.max()))

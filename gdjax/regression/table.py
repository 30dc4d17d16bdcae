"""Least squares to every digit that the data allows, and the compressed table that results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gdjax.extended import (
    EPS,
    MAX_CUTS,
    Array,
    concatenate,
    dot,
    namespace,
    rounded,
    roundoff,
    widened,
)
from gdjax.regression.basis import Basis, combine
from gdjax.regression.frame import Accuracy, Frame
from gdjax.regression.gram import Gram, row_squares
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
    """AᵀWr (p, k), which is the gradient in extended precision, and Σwr² (k,)."""
    block = basis.weighed(block)
    terms, residual = residuals(block, basis, beta, cuts)
    weighed = residual if block.weights is None else residual * block.weights[None]
    ones = namespace(rounded(terms)).ones((1, len(block.X)))
    if cuts:
        slope = dot(concatenate([ones, terms]), weighed.T, cuts)
    else:
        slope = concatenate([dot(ones, weighed.T, 0), dot(terms, weighed.T, 0)])
    if block.weights is None:
        return slope, row_squares(rounded(residual))
    return slope, (rounded(weighed) * rounded(residual)).sum(axis=1)


class _Errors:
    """Estimates of the error in τ (p, k) and in the mean squared residual (k,)."""

    def __init__(self, gram: Gram, frame: Frame) -> None:
        self.gram, self.frame, self.goal = gram, frame, Accuracy.of(gram)
        axes = gram.basis.unshifted(frame.matrix, frame.cuts)
        self.lengths = np.sqrt(np.square(axes).sum(axis=1, keepdims=True))
        self.response = np.square(axes @ rounded(frame.matrix).T)  # of τ to the gradient, squared
        self.size = np.sqrt(gram.targets)
        # The τ at which a term alone would be as large as y.
        self.natural = self.size / np.where(gram.norms > 0, gram.norms, 1)[:, None]

    def of_gram(self, point: Point) -> tuple[Array, Array]:
        """For a solution from the first pass alone, whose entries err independently."""
        gram, beta = self.gram, np.square(rounded(point.beta))
        slope = np.square(gram.error(gram.square, gram.norms, gram.norms)) @ beta
        slope += np.square(gram.error(gram.cross, gram.norms, self.size))
        residual = (
            np.sqrt((slope * beta).sum(axis=0)) + (4 + gram.drift) * gram.roundoff * gram.targets
        )
        return np.sqrt(self.response @ slope), residual

    def floor(self, point: Point, residual: Array, cuts: int) -> tuple[Array, Array]:
        """What the rounding of a residual pass leaves."""
        norms, spread = self.gram.norms, np.sqrt(residual)
        unit = roundoff(cuts) * (1 + self.gram.drift * (cuts < MAX_CUTS))
        noise = roundoff(cuts) * (np.sqrt(norms**2 @ np.square(rounded(point.beta))) + self.size)
        slope = unit * np.sqrt(self.response @ norms**2)[:, None] * spread
        return self.lengths * noise + slope, noise * (2 * spread + noise)

    def of_step(self, step: Array) -> tuple[Array, Array]:
        """What a step leaves because the frame is not quite orthonormal."""
        length, error = np.sqrt(np.square(step).sum(axis=0)), self.frame.error + 4 * EPS
        return error * self.lengths * length, error * length**2

    def within(self, errors: tuple[Array, Array], point: Point, residual: Array) -> bool:
        goal = self.goal
        tau = goal.theta * np.maximum(abs(point.tau), goal.negligible * self.natural)
        square = goal.spread * np.maximum(residual, (goal.negligible * self.size) ** 2)
        return bool((errors[0] <= tau).all() and (errors[1] <= square).all())


def least_squares(passes: Passes, gram: Gram, frame: Frame, tau0: Array) -> Table:
    """Descend on the compressed rows, then on their residuals for as long as digits are missing."""
    basis, estimate = gram.basis, _Errors(gram, frame)
    beta0 = basis.beta(tau0)
    start = Point(frame.factor @ beta0, beta0, tau0)
    target = rounded(dot(frame.matrix.T, gram.cross, frame.cuts))
    _, rough, z = whitened_descent(frame.rows, target, start.z)
    z = z * (gram.targets > 0)  # a constant y leaves nothing for rounding to be small beside
    beta = dot(frame.matrix, z, frame.cuts)
    point = Point(z, beta, basis.tau(beta))
    course = [start, point._replace(z=rough), point]
    residual = np.maximum(gram.targets - np.square(z).sum(axis=0), 0)
    errors = estimate.of_gram(point)

    for _ in range(MAX_REFINEMENTS):
        if estimate.within(errors, point, residual):
            break
        likely = np.maximum(residual, errors[1])
        enough = (
            cuts
            for cuts in range(frame.cuts, MAX_CUTS)
            if estimate.within(estimate.floor(point, likely, cuts), point, residual)
        )
        cuts = next(enough, MAX_CUTS)
        slope, squares = passes.exact.sum(residual_sums, basis, point.beta, cuts=cuts)
        target = rounded(dot(frame.matrix.T, slope, frame.cuts and cuts)) / gram.weight
        step = whitened_descent(frame.rows, target)[-1]
        beta = widened(point.beta) + dot(frame.matrix, step, frame.cuts)
        point = Point(point.z + step, beta, basis.tau(beta))
        course.append(point)
        residual = np.maximum(squares / gram.weight - np.square(step).sum(axis=0), 0)
        floor, left = estimate.floor(point, residual, cuts), estimate.of_step(step)
        errors = (floor[0] + left[0], floor[1] + left[1])
        if cuts == MAX_CUTS and (left[0] <= floor[0]).all() and (left[1] <= floor[1]).all():
            break

    # What is smaller than its own error is 0, as in an exact fit.
    relative = errors[0] / np.maximum(abs(point.tau), estimate.natural).clip(1e-300)
    tau = np.where((abs(point.tau) <= errors[0]) & (relative < 1e-10), 0, point.tau)
    course[-1] = point._replace(tau=tau)
    return Table(gram, frame, course, residual * (residual > errors[1]), float(relative.max()))

"""Least squares to every digit that the data allows, and the compressed table that results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.arrays import namespace
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.devices import Sums
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import MAX_SLICES, concatenate, dot, rounded, widened
from gdjax.solvers.gram import Gram, row_squares
from gdjax.solvers.rounding import Errors, Rounding
from gdjax.solvers.steps import Point, whitened_descent
from gdjax.solvers.whiten import Frame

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
        scale = self.gram.design.targets.scale
        return float((self.mean_square(z) * scale * scale).sum() / 2)

    def r2(self, z: Array) -> Array:
        """Centred only if there is an intercept. A constant y has 1 if it is fitted, else 0."""
        explained = np.square(self.best.z[1 - self.gram.design.first :]).sum(axis=0)
        missed = np.square(z - self.best.z).sum(axis=0)
        total = explained + self.residual
        return np.where(total > 0, (explained - missed) / total, missed == 0)

    def as_rows(self) -> tuple[Array, Array]:
        """X (p + 1, p) and y (p + 1, k) in the user's units, with the cost of the real rows."""
        design, factor = self.gram.design, self.frame.factor
        p, k = self.best.tau.shape
        X, y = np.zeros((p + 1, p)), np.zeros((p + 1, k))
        X[: len(factor)] = factor @ rounded(design.reshift) / design.units.T
        y[: len(factor)] = (
            self.best.z * design.targets.scale + factor[:, :1] * design.targets.centre
        )
        y[-1] = np.sqrt(self.residual) * design.targets.scale
        return np.sqrt(p + 1) * X[:, design.first :], np.sqrt(p + 1) * y


def residuals(block: Block, design: Design, beta: Any, slices: int) -> tuple[Any, Any]:
    """The terms (p − 1, b), and the scaled targets less the model's values (k, b)."""
    terms, targets = design.expand(block.X, slices > 0), design.targets.apply(block.y, slices > 0)
    fitted = combine(terms, -beta, slices)
    return terms, (widened(fitted) if slices else fitted) + targets


def residual_sums(block: Block, design: Design, beta: Any, slices: int) -> Sums:
    """AᵀWr (p, k), which is the gradient in extended precision; its square; and Σwr² (k,)."""
    block = design.weighed(block)
    terms, residual = residuals(block, design, beta, slices)
    weighed = residual if block.weights is None else residual * block.weights[None]
    ones = namespace(rounded(terms)).ones((1, len(block.X)))
    if slices:
        slope = dot(concatenate([ones, terms]), weighed.T, slices)
    else:
        slope = concatenate([dot(ones, weighed.T, 0), dot(terms, weighed.T, 0)])
    if block.weights is None:
        return slope, rounded(slope) ** 2, row_squares(rounded(residual))
    return slope, rounded(slope) ** 2, (rounded(weighed) * rounded(residual)).sum(axis=1)


def least_squares(dataset: Dataset, gram: Gram, frame: Frame, tau0: Array) -> Table:
    """Descend on the compressed rows, then on their residuals for as long as digits are missing."""
    design, rounding = gram.design, Rounding(gram, frame)
    beta0 = design.beta(tau0)
    start = Point(frame.factor @ beta0, beta0, tau0)
    target = rounded(dot(frame.matrix.T, gram.cross, frame.slices))
    _, rough, z = whitened_descent(*frame.last, target, start.z)
    z = z * (gram.targets > 0)  # a constant y leaves nothing for rounding to be small beside
    beta = dot(frame.matrix, z, frame.slices)
    point = Point(z, beta, design.tau(beta))
    course = [start, point._replace(z=rough), point]
    residual = np.maximum(gram.targets - np.square(z).sum(axis=0), 0)
    errors = rounding.of_gram(point)

    fewest = 0
    for _ in range(MAX_REFINEMENTS):
        if rounding.allows(errors, point, residual):
            break
        slices = max(fewest, rounding.slices_for(point, residual * (residual > errors.residual)))
        slope, swing, squares = dataset.exact.reduce(
            residual_sums, design, point.beta, slices=slices
        )
        target = rounded(dot(frame.matrix.T, slope, frame.slices and slices)) / gram.weight
        step = whitened_descent(*frame.last, target)[-1]
        beta = widened(point.beta) + dot(frame.matrix, step, frame.slices)
        point = Point(point.z + step, beta, design.tau(beta))
        course.append(point)
        residual = np.maximum(squares / gram.weight - np.square(step).sum(axis=0), 0)
        floor = rounding.of_pass(point, residual, slices, swing / gram.weight**2)
        left = rounding.of_step(step)
        errors = Errors(floor.tau + left.tau, floor.residual + left.residual)
        if (left.tau <= floor.tau).all() and (left.residual <= floor.residual).all():
            if slices == MAX_SLICES:
                break
            fewest = slices + 1  # this precision has nothing more to give

    # What is smaller than its own error is 0, as in an exact fit.
    relative = errors.tau / np.maximum(abs(point.tau), rounding.natural).clip(1e-300)
    tau = np.where((abs(point.tau) <= errors.tau) & (relative < 1e-10), 0, point.tau)
    course[-1] = point._replace(tau=tau)
    residual = residual * (residual > errors.residual)
    return Table(gram, frame, course, residual, float(relative.max()))

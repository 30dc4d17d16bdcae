"""How much rounding a least-squares solution may hold, and whether that is little enough."""

import math
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS
from gdjax.arrays import Loose as Array
from gdjax.linalg.double_double import MAX_SLICES, rounded, roundoff
from gdjax.solvers.gram import Gram
from gdjax.solvers.steps import Point
from gdjax.solvers.whiten import Accuracy, Frame

MANY_ROWS = 2**19  # enough blocks for their sums to show whether residuals are only noise
RUN_ERROR = 32  # roundings of its own size that one block's sum may hold


class Errors(NamedTuple):
    tau: Array  # (p, k)
    residual: Array  # of the mean square, (k,)


class Rounding:
    """Estimates that take separate roundings to be independent."""

    def __init__(self, gram: Gram, frame: Frame) -> None:
        self.gram, self.frame, self.goal = gram, frame, Accuracy.of(gram)
        self._axes = np.square(gram.design.unshifted(frame.matrix, frame.slices))
        self._frame = np.square(rounded(frame.matrix)).T
        self.lengths = np.sqrt(self._axes.sum(axis=1, keepdims=True))
        self.size = np.sqrt(gram.targets)
        # The τ at which a term alone would be as large as y.
        self.natural = self.size / np.where(gram.norms > 0, gram.norms, 1)[:, None]

    def _response(self, squares: Array) -> Array:
        """The error in τ, from the squared errors in the gradient."""
        return np.sqrt(self._axes @ (self._frame @ squares))

    def of_gram(self, point: Point) -> Errors:
        """For a solution from the first pass alone."""
        gram, beta = self.gram, np.square(rounded(point.beta))
        slope = np.square(gram.error(gram.square, gram.norms, gram.norms)) @ beta
        slope += np.square(gram.error(gram.cross, gram.norms, self.size))
        own = (4 + gram.drift) * gram.roundoff * gram.targets
        return Errors(self._response(slope), np.sqrt((slope * beta).sum(axis=0)) + own)

    def of_pass(self, point: Point, residual: Array, slices: int, swing: Array = 0) -> Errors:
        """What a residual pass leaves. `swing` is Σ(each block's share of the gradient)²."""
        gram, unit, spread = self.gram, roundoff(slices), np.sqrt(residual)
        beta = rounded(point.beta)
        noise = bias = np.sqrt(gram.norms**2 @ np.square(beta)) + self.size  # in each residual
        slope = gram.norms[:, None] * spread
        drift = slope * gram.drift * (slices < MAX_SLICES)
        if not slices and gram.rows >= MANY_ROWS:  # most rounding averages out over many rows
            share = RUN_ERROR / math.sqrt(gram.rows)
            bias = noise * min(1, share + gram.drift) + self.size + abs(beta[0])
            slope = np.maximum(share * slope, RUN_ERROR * np.sqrt(swing))
        tau = self.lengths * bias + self._response(np.square(slope + drift))
        return Errors(unit * tau, unit * noise * (2 * spread + unit * noise))

    def of_step(self, step: Array) -> Errors:
        """What a step leaves because the frame is not quite orthonormal."""
        length, error = np.sqrt(np.square(step).sum(axis=0)), self.frame.error + 4 * EPS
        return Errors(error * self.lengths * length, error * length**2)

    def allows(self, errors: Errors, point: Point, residual: Array) -> bool:
        goal = self.goal
        tau = goal.theta * np.maximum(abs(point.tau), goal.negligible * self.natural)
        square = goal.spread * np.maximum(residual, (2 * goal.negligible * self.size) ** 2)
        return bool((errors.tau <= tau).all() and (errors.residual <= square).all())

    def slices_for(self, point: Point, residual: Array) -> int:
        """The least precision at which a residual pass would be enough."""
        for slices in range(self.frame.slices, MAX_SLICES):
            if self.allows(self.of_pass(point, residual, slices), point, residual):
                return slices
        return MAX_SLICES

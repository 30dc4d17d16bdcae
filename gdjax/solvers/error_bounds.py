"""How much rounding a least-squares solution may hold, and whether that is little enough."""

import math
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Array, Floats
from gdjax.linalg.double_double import MAX_SLICES, rounded, roundoff
from gdjax.solvers.coordinates import Coefficients
from gdjax.solvers.gram import Gram
from gdjax.solvers.pilot import Pilot
from gdjax.solvers.whiten import Accuracy, Whitening

MANY_ROWS = 2**19  # enough blocks for their sums to show whether residuals are only noise
RUN_ERROR = 32  # roundings of its own size that one block's sum may hold


class Errors(NamedTuple):
    tau: Floats  # (p, k)
    residual: Floats  # of the mean square, (k,)


class ErrorBounds:
    """Estimates that take separate roundings to be independent."""

    def __init__(self, gram: Gram, whitening: Whitening) -> None:
        self.gram, self.whitening, self.goal = gram, whitening, Accuracy.of(gram)
        self._axes = np.square(gram.design.unshifted(whitening.whitener, whitening.slices))
        self._whitener = np.square(rounded(whitening.whitener)).T
        self.lengths = np.sqrt(self._axes.sum(axis=1, keepdims=True))
        self.size = np.sqrt(gram.targets)
        # The τ at which a term alone would be as large as y.
        self.natural = self.size / np.where(gram.norms > 0, gram.norms, 1)[:, None]

    def _response(self, squares: Floats) -> Floats:
        """The error in τ, from the squared errors in the gradient."""
        return np.asarray(np.sqrt(self._axes @ (self._whitener @ squares)))

    def of_gram(self, at: Coefficients) -> Errors:
        """For a solution from the first pass alone."""
        gram, beta = self.gram, np.square(rounded(at.beta))
        gradient = np.square(gram.error(gram.square, gram.norms, gram.norms)) @ beta
        gradient += np.square(gram.error(gram.cross, gram.norms, self.size))
        own = (4 + gram.drift) * gram.roundoff * gram.targets
        return Errors(self._response(gradient), np.sqrt((gradient * beta).sum(axis=0)) + own)

    def of_pass(
        self, at: Coefficients, residual: Floats, slices: int, block_squares: Array | float = 0
    ) -> Errors:
        """What a residual pass leaves. `block_squares` is Σ(each block's gradient)²."""
        gram, unit, spread = self.gram, roundoff(slices), np.sqrt(residual)
        beta = rounded(at.beta)
        noise = bias = np.sqrt(gram.norms**2 @ np.square(beta)) + self.size  # in each residual
        gradient = gram.norms[:, None] * spread
        drift = gradient * gram.drift * (slices < MAX_SLICES)
        if not slices and gram.rows >= MANY_ROWS:  # most rounding averages out over many rows
            share = RUN_ERROR / math.sqrt(gram.rows)
            bias = noise * min(1, share + gram.drift) + self.size + abs(beta[0])
            gradient = np.maximum(share * gradient, RUN_ERROR * np.sqrt(block_squares))
        tau = self.lengths * bias + self._response(np.square(gradient + drift))
        return Errors(unit * tau, unit * noise * (2 * spread + unit * noise))

    def of_pilot(self, pilot: Pilot, residual: Floats, step: Floats, slack: float) -> Errors:
        """For a step from a pilot's fit. `slack` is the error of the pass's own factor."""
        gram, spread, root = self.gram, np.sqrt(residual), math.sqrt(self.gram.rows)
        noise = np.sqrt(gram.norms**2 @ np.square(pilot.beta)) + self.size  # in each residual
        bias = noise * min(1, RUN_ERROR / root + gram.drift) + self.size + abs(pilot.beta[0])
        length = np.linalg.norm(step, axis=0)
        # Whitening rounds each row's columns, but the residuals average that out.
        whitened = 0 if pilot.whitener is None else self.whitening.cancelling(gram) / root
        moved = EPS * (bias + whitened * (spread + length)) + slack * length
        moved += math.sqrt(EPS * slack) * spread
        return Errors(
            self.lengths * moved, (2 * (spread + length) + moved) * moved + (EPS * noise) ** 2
        )

    def of_step(self, step: Floats) -> Errors:
        """What a step leaves because the whitening is not quite orthonormal."""
        length, error = np.sqrt(np.square(step).sum(axis=0)), self.whitening.error + 4 * EPS
        return Errors(error * self.lengths * length, error * length**2)

    def blur(self, residual: Floats) -> Floats:
        """The τ below which its standard error, and not its size, sets the digits it needs."""
        stderr = self.lengths * np.sqrt(residual.clip(0) / self.gram.rows)
        return np.asarray(stderr * self.goal.of_stderr / self.goal.theta)

    def allows(self, errors: Errors, at: Coefficients, residual: Floats) -> bool:
        goal = self.goal
        tau = goal.theta * np.maximum(abs(at.tau), goal.negligible * self.natural)
        tau = np.maximum(tau, goal.theta * self.blur(residual - errors.residual))
        square = goal.residual * np.maximum(residual, (2 * goal.negligible * self.size) ** 2)
        return bool((errors.tau <= tau).all() and (errors.residual <= square).all())

    def slices_for(self, at: Coefficients, residual: Floats) -> int:
        """The least precision at which a residual pass would be enough."""
        for slices in range(self.whitening.slices, MAX_SLICES):
            if self.allows(self.of_pass(at, residual, slices), at, residual):
                return slices
        return MAX_SLICES

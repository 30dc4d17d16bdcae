"""Whitening: coordinates in which the columns are orthonormal, so that α = 1 is right."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Array, Bools, Floats, matmul
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import Precise, dot, rounded, roundoff, slices_for
from gdjax.linalg.factors import cholesky
from gdjax.solvers import rank
from gdjax.solvers.gram import Gram, root_weights

ROUNDS = 4
SMALL_CELLS = 2**17


class Accuracy(NamedTuple):
    """The relative errors that a fit aims for."""

    theta: float
    spread: float  # of variances, and of the residual sum of squares
    negligible: float  # a share of y so small that it needs no digits of its own

    @staticmethod
    def of(gram: Gram) -> "Accuracy":
        """A small table can always afford the last digit."""
        small = gram.rows * len(gram.square) <= SMALL_CELLS
        return Accuracy(1e-15, 1e-12, 1e-17) if small else Accuracy(1e-10, 1e-10, 1e-10)


@dataclass(frozen=True)
class Whitening:
    """β = Fz, where the r columns of AF are orthonormal, and the first is any intercept's.

    Where columns are dependent, F spans the coefficients of least norm, unless a penalty chooses.
    """

    whitener: Precise  # F, (p, r), a double-double where its columns cancel heavily
    factor: Floats  # R, (r, p): the compressed rows, with RᵀR = AᵀWA / Σw and RF = I
    identified: Bools  # (p,), whether the data fixes each θ
    error: float = 0  # how far AF may be from orthonormal
    slices: int = 0  # the precision that products with F need

    @property
    def rank(self) -> int:
        return len(self.factor)

    def cancelling(self, gram: Gram) -> float:
        """How much cancels in AF, which is about the condition number of the scaled columns."""
        squares = np.square(gram.norms[:, None] * rounded(self.whitener)).sum(axis=1)
        return math.sqrt(squares.max(initial=1))

    def user_factor(self, design: Design) -> Floats:
        """R for the θ in use, in the user's units."""
        return np.asarray(self.factor @ rounded(design.reshift) / design.units.T)[:, design.first :]


def whitened_square(block: Block, design: Design, whitener: Precise, slices: int) -> Array:
    block = design.weighed(block)
    columns: Array = rounded(combine(design.expand(block.X, slices > 0), whitener, slices))
    if block.weights is not None:
        columns = columns * root_weights(block)[None]
    return matmul(columns, columns.T)


def whiten(dataset: Dataset, gram: Gram, penalised: bool) -> Whitening:
    """Factor the Gram matrix, and factor again on whitened rows for as long as that is needed.

    A penalty settles near dependence by itself, so the inputs then count as exact.
    """
    design, goal = gram.design, Accuracy.of(gram).spread
    used, p = slice(design.first, None), len(gram.square)
    noise = rank.noise_of(gram, () if penalised else dataset.source.columns)

    factor, whitener, slack, sizes = cholesky(gram.square[used, used], gram.roundoff)
    padding = np.zeros((design.first, len(factor)))
    found = Whitening(
        np.vstack([padding, whitener]), np.hstack([padding.T, factor]), np.ones(p, bool)
    )
    slack += gram.roundoff * gram.drift
    error = slack * float(np.square(sizes[:, None] * whitener).sum())
    before, decided = np.diag(sizes), False
    for number in range(ROUNDS):
        # One pass cannot tell dependence from a condition number of 1e8.
        if not decided and (number or error <= goal):
            decided = True
            if least := rank.independent(gram, found.whitener, found.factor, noise, not penalised):
                found = Whitening(*least)
                stretch = np.square(before @ rounded(found.whitener)[used]).sum()
                error = slack * stretch + 4 * EPS * found.cancelling(gram)
        slices = slices_for(goal / 16 / found.cancelling(gram))
        if error <= goal or number == ROUNDS - 1:
            break
        square = dataset.exact.reduce(whitened_square, design, found.whitener, slices=slices)
        factor, whitener, slack, sizes = cholesky(np.asarray(square) / gram.weight, EPS)
        before = sizes[:, None] * found.factor[:, used]
        found = Whitening(
            dot(found.whitener, whitener, slices), factor @ found.factor, found.identified
        )
        stretch = np.square(sizes[:, None] * whitener).sum()
        error = slack * stretch + roundoff(slices) * found.cancelling(gram)
    return replace(found, error=error, slices=slices)

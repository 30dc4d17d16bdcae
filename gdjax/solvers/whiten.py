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
WORST_PILOTED = 1e-3  # a pilot that leaves a greater error was no help in judging the rank
SMALL_CELLS = 2**17


class Accuracy(NamedTuple):
    """The relative errors that a fit aims for."""

    theta: float
    of_stderr: float  # or else this share of θ's own standard error
    variance: float
    residual: float  # of the residual sum of squares
    negligible: float  # a share of y so small that it needs no digits of its own

    @staticmethod
    def of(gram: Gram) -> "Accuracy":
        return SMALL_TABLE if gram.rows * len(gram.square) <= SMALL_CELLS else LARGE_TABLE


SMALL_TABLE = Accuracy(1e-15, 0, 1e-12, 1e-12, 1e-17)  # it can always afford the last digit
LARGE_TABLE = Accuracy(1e-10, 1e-8, 1e-7, 1e-10, 1e-10)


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
    design, accuracy = gram.design, Accuracy.of(gram)
    goal = accuracy.residual if penalised else accuracy.variance  # a penalty is solved on R alone
    goal = math.inf if gram.rough else goal
    used = slice(design.first, None)
    noise = rank.noise_of(gram, () if penalised else dataset.source.columns)

    by_pilot = _by_pilot(gram)
    found, error, slack, before = by_pilot or _by_sums(gram)
    decided = False
    for number in range(ROUNDS):
        # One pass cannot tell dependence from a condition number of 1e8.
        if not decided and (error <= goal or number or by_pilot):
            decided = True
            if least := rank.independent(gram, found.whitener, found.factor, noise, not penalised):
                found = Whitening(*least)
                stretch = np.square(before @ rounded(found.whitener)[used]).sum()
                error = slack * stretch + 4 * EPS * found.cancelling(gram)
        # The rank is judged at the rounding of the inputs, so its pass must round far less.
        slices = slices_for((goal if decided else accuracy.residual) / 16 / found.cancelling(gram))
        if error <= goal or number == ROUNDS - 1:
            break
        square = dataset.exact.reduce(whitened_square, design, found.whitener, slices=slices)
        found, error, slack, before = _again(gram, found, np.asarray(square) / gram.weight, slices)
    return replace(found, error=error, slices=slices)


class _Round(NamedTuple):
    whitening: Whitening
    error: float
    slack: float  # of the matrix that was factored, relative to its diagonal
    before: Floats  # from β to that matrix's scaled columns


def _by_sums(gram: Gram) -> _Round:
    first = gram.design.first
    factor, whitener, slack, sizes = cholesky(gram.square[first:, first:], gram.roundoff)
    padding, identified = np.zeros((first, len(factor))), np.ones(len(gram.square), bool)
    found = Whitening(np.vstack([padding, whitener]), np.hstack([padding.T, factor]), identified)
    slack += gram.roundoff * gram.drift
    error = slack * float(np.square(sizes[:, None] * whitener).sum())
    return _Round(found, error, slack, np.diag(sizes))


def _by_pilot(gram: Gram) -> _Round | None:
    """If the pass whitened its rows, and no column was lost in the rounding of that."""
    pilot, used = gram.pilot, slice(gram.design.first, None)
    if not (pilot and gram.piloted) or pilot.whitener is None:
        return None
    start = Whitening(pilot.whitener[:, used], pilot.factor[used], np.ones(len(gram.square), bool))
    found = _again(gram, start, gram.piloted.square[used, used], 1, gram.drift)
    error = found.error + EPS * found.whitening.cancelling(gram)
    return found._replace(error=error) if error <= WORST_PILOTED else None


def _again(gram: Gram, last: Whitening, square: Floats, slices: int, drift: float = 0) -> _Round:
    """A better whitening, from the means of the products of whitened rows."""
    factor, whitener, slack, sizes = cholesky(square, EPS)
    found = Whitening(dot(last.whitener, whitener, slices), factor @ last.factor, last.identified)
    slack += EPS * drift
    stretch = np.square(sizes[:, None] * whitener).sum()
    error = slack * stretch + roundoff(slices) * found.cancelling(gram)
    return _Round(found, error, slack, sizes[:, None] * last.factor[:, gram.design.first :])

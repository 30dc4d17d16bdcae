"""Whitening: coordinates in which the columns are orthonormal, so that α = 1 is right."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS, matmul
from gdjax.arrays import Loose as Array
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.devices import Sums
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import dot, rounded, roundoff, slices_for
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
class Frame:
    """β = Fz, where the r columns of AF are orthonormal, and the first is any intercept's.

    Where columns are dependent, F spans the coefficients of least norm, unless a penalty chooses.
    """

    matrix: Any  # F, (p, r), `DoubleDouble` where its columns cancel heavily
    factor: Array  # R, (r, p): the compressed rows, with RᵀR = AᵀWA / Σw and RF = I
    last: tuple[Array, Array]  # the latest factor and its inverse, which descent runs on
    error: float  # how far AF may be from orthonormal
    slices: int  # the precision that products with F need
    identified: Array  # (p,), whether the data fixes each θ

    @property
    def rank(self) -> int:
        return len(self.factor)

    def cancelling(self, gram: Gram) -> float:
        """How much cancels in AF, which is about the condition number of the scaled columns."""
        squares = np.square(gram.norms[:, None] * rounded(self.matrix)).sum(axis=1)
        return math.sqrt(squares.max(initial=1))


def whitened_square(block: Block, design: Design, frame: Any, slices: int) -> Sums:
    block = design.weighed(block)
    columns = rounded(combine(design.expand(block.X, slices > 0), frame, slices))
    if block.weights is not None:
        columns = columns * root_weights(block)[None]
    return (matmul(columns, columns.T),)


def whiten(dataset: Dataset, gram: Gram, penalised: bool) -> Frame:
    """Factor the Gram matrix, and factor again on whitened rows for as long as that is needed.

    A penalty settles near dependence by itself, so the inputs then count as exact.
    """
    design, goal = gram.design, Accuracy.of(gram).spread
    used, p = slice(design.first, None), len(gram.square)
    noise = rank.noise(gram, () if penalised else dataset.source.columns)

    factor, whitener, slack, sizes = cholesky(gram.square[used, used], gram.roundoff)
    shape = (p, len(factor))
    frame = Frame(np.zeros(shape), np.zeros(shape).T, (factor, whitener), 0, 0, np.ones(p, bool))
    frame.matrix[used], frame.factor[:, used] = whitener, factor
    slack += gram.roundoff * gram.drift
    error = slack * float(np.square(sizes[:, None] * whitener).sum())
    before, decided = np.diag(sizes), False
    for number in range(ROUNDS):
        # One pass cannot tell dependence from a condition number of 1e8.
        if not decided and (number or error <= goal):
            decided = True
            if least := rank.independent(gram, frame.matrix, frame.factor, noise, not penalised):
                frame = replace(frame, **least._asdict())
                stretch = np.square(before @ rounded(frame.matrix)[used]).sum()
                error = slack * stretch + 4 * EPS * frame.cancelling(gram)
        slices = slices_for(goal / 16 / frame.cancelling(gram))
        if error <= goal or number == ROUNDS - 1:
            break
        (square,) = dataset.exact.reduce(whitened_square, design, frame.matrix, slices=slices)
        factor, whitener, slack, sizes = cholesky(square / gram.weight, EPS)
        before = sizes[:, None] * frame.factor[:, used]
        matrix = dot(frame.matrix, whitener, slices)
        frame = replace(frame, matrix=matrix, factor=factor @ frame.factor, last=(factor, whitener))
        stretch = np.square(sizes[:, None] * whitener).sum()
        error = slack * stretch + roundoff(slices) * frame.cancelling(gram)
    return replace(frame, error=error, slices=slices)

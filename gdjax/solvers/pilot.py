"""A fit of a sample, which lets one pass over an ill-conditioned table keep its digits.

Sums of products square the condition number, and hide a small residual in a large y. So the pass
first whitens each block by the sample's factor, and takes the sample's fit away from y. Any
invertible factor and any fit would be correct: a sample that misleads costs only further passes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS, Floats, namespace
from gdjax.linalg.double_double import dot, rounded
from gdjax.linalg.factors import cholesky

ROWS_PER_TERM, LEAST_ROWS = 20, 512
LEAST_SHARE = 20  # a table must be this many times its sample, for the sample to cost little
WORST_SLIP = 1e-8  # of a standard error, as in `LARGE_TABLE`
WORST_LEFT = 1e-9  # the error of a factor with which one step from the pilot's fit is enough
WORST_CANCELLING = 1e-11  # in the residual sum of squares


class Pilot(NamedTuple):
    whitener: Floats | None  # F₀, (p, p), which keeps the constant; None if it is not needed
    factor: Floats  # R₀ = F₀⁻¹
    beta: Floats  # (p, k)

    @property
    def matrix(self) -> Any:
        """From the columns [A Y] to [AF₀, Y − Aβ]."""
        xp, (p, k) = namespace(self.beta), self.beta.shape
        whitener = xp.eye(p) if self.whitener is None else self.whitener
        return xp.block([[whitener, -self.beta], [xp.zeros((k, p)), xp.eye(k)]])


def pilot_rows(rows: int, terms: int) -> int:
    """The size of the sample, or 0 if the table is too short for one."""
    size = max(LEAST_ROWS, ROWS_PER_TERM * terms)
    return size if rows >= LEAST_SHARE * size else 0


def misled(square: Floats, first: int, drift: float) -> bool:
    """Whether the means of products that a pilot left are still too ill-conditioned."""
    _, whitener, slack, sizes = cholesky(square[first:, first:], EPS)
    return bool((slack + EPS * drift) * np.square(sizes[:, None] * whitener).sum() > WORST_LEFT)


def pilot_of(
    square: Floats, cross: Floats, targets: Floats, first: int, share: float, rows: int
) -> Pilot | None:
    """From the means of a sample that is this share of the rows. None if plain sums will do."""
    used, p = slice(first, None), len(square)
    if not square.diagonal().all():
        return None
    factor, whitener = np.eye(p), np.eye(p)
    factor[used, used], whitener[used, used], _, sizes = cholesky(square[used, used], EPS)
    z = whitener[:, used].T @ cross
    beta, spread = whitener[:, used] @ z, np.square(sizes[:, None] * whitener[used, used]).sum()
    squares = square.diagonal() @ beta**2 + targets
    residual = targets - np.square(z).sum(axis=0)
    slips = EPS**2 * spread * squares * rows > WORST_SLIP**2 * residual
    if EPS * spread <= WORST_SLIP * math.sqrt(share):
        needed = slips | (EPS * squares > WORST_CANCELLING * residual)
        return Pilot(None, np.eye(p), beta) if needed.any() else None
    whitener[:, 0] = np.eye(p)[0]
    for _ in range(2):  # R₀ must undo the F₀ that is used, to the last digit
        factor = factor + factor @ rounded(-dot(whitener, factor, 2) + np.eye(p))
    return Pilot(whitener, factor, beta)

"""Least squares with fewer rows than terms, by factoring the rows' side.

The slopes of least norm, or of least l2 penalty, are a combination of the rows: θ = Aᵀα. So
Newton's step needs only the m × m matrix K = AAᵀ, and solves (K + l2·I)·α = y.
"""

import math
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats, matmul
from gdjax.data.block import Block, joined
from gdjax.data.compact import densely
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, Shift
from gdjax.design.scaling import check_rows
from gdjax.errors import DataError
from gdjax.solvers import statistics
from gdjax.solvers.gram import GREATEST_SQUARE, LEAST_SQUARE, TOO_WIDE_A_RANGE
from gdjax.solvers.problem import Estimate, Extent, Specification

WORST_CONDITION = 1e10  # of K, scaled, for two steps with its Cholesky factor to keep 10 digits
INVOLVED = 1e-9  # a column with so little of its square outside the rows' span is identified


def all_rows(dataset: Dataset, most: int) -> Block | None:
    """Every host's rows as one block, unless there are more than `most`."""
    if dataset.rows_at_hand > most:
        return None
    blocks, rows = [], 0
    for block in dataset.read():
        blocks.append(block)
        if (rows := rows + len(block.y)) > most:
            break
    if sum(dataset.gather(rows)) > most:
        return None
    return joined([block for share in dataset.gather(blocks) for block in share])


class _Solution(NamedTuple):
    slopes: Floats  # (p − 1, k)
    rank: int
    identified: Bools  # (p − 1,)
    error: float


def wide_minimum(dataset: Dataset, rows: Block, wanted: Specification, extent: Extent) -> Estimate:
    """For the squared loss with no l1, from θ = 0."""
    terms, intercept = wanted.terms, wanted.intercept
    if rows.weights is not None:
        rows = rows.take(rows.weights != 0)
    weights = np.ones(len(rows.y)) if rows.weights is None else np.asarray(rows.weights, float)
    if not (len(weights) and (weights > 0).all()):
        check_rows(dataset, wanted.loss)
    largest = weights.max()
    counts = statistics.Counts(
        len(weights), (weights / largest).sum(), np.log(weights / largest).sum()
    )
    shares, x = weights / largest / counts.weight, np.asarray(densely(rows.X), float).T

    # Centred and weighted, the mean loss is ‖Aθ − y‖² / 2.
    root = np.sqrt(shares)
    A, centre = _centred(terms.evaluate(x, x).T, shares, intercept)
    y, level = _centred(np.asarray(rows.y, float), shares, intercept)
    metric = np.ones(terms.count - 1)
    if wanted.standardize and wanted.l2:
        spreads = np.sqrt(shares @ _centred(A, shares, True)[0] ** 2)
        A /= (metric := np.where(spreads > 0, spreads, 1))
    y *= root[:, None]
    if rows.weights is None:
        A *= root[0]
    else:
        A *= root[:, None]

    spacing = max(column.eps for column in dataset.source.columns)
    constant = root if intercept else None
    found = _by_cholesky(A, y, constant, wanted.l2)
    if found is None:
        if not (np.isfinite(A).all() and np.isfinite(y).all()):
            check_rows(dataset, wanted.loss)
            raise DataError(TOO_WIDE_A_RANGE)
        found = _by_rotation(A, y, centre / metric, wanted.l2, EPS if wanted.l2 else spacing)

    slopes, total = found.slopes / metric[:, None], np.square(y).sum(axis=0)
    missed = np.square(y - matmul(A, found.slopes)).sum(axis=0)
    cost = float(missed.sum() + wanted.l2 * np.square(found.slopes).sum()) / 2
    beta = np.concatenate([(level - centre @ slopes)[None], slopes])
    theta, n = beta[0 if intercept else 1 :], len(terms.degrees)
    unshifted = Shift.of(np.zeros(n), np.ones(n)), Shift.of(0 * level, np.ones(len(level)))
    design = Design(terms, intercept, *unshifted, np.asarray(largest))
    if intercept and terms.degree < 2:  # predictions then lose nothing to a far origin
        shifts = np.zeros(n)
        shifts[terms.linear], beta = centre, np.concatenate([level[None], slopes])
        design = Design(
            terms, True, Shift.of(shifts, np.ones(n)), unshifted[1], design.weight_scale
        )
    costs = np.array([(total + level**2).sum() / 2, cost])
    r2 = statistics.share_explained(missed, total)
    return Estimate(
        design=design,
        beta=beta,
        theta=theta,
        history=extent.history(costs, [0 * theta, theta][:: extent.record_every]),
        error=found.error,
        rank=found.rank + intercept,
        identified=np.append(not (centre * ~found.identified).any(), found.identified),
        counts=counts,
        statistics=statistics.of_squares(cost, r2, missed, design, counts),
    )


def _centred(values: Floats, shares: Floats, intercept: bool) -> tuple[Floats, Floats]:
    """A copy, and what was taken from it. A constant column becomes exactly 0."""
    if not intercept:
        return values.copy(), np.zeros(values.shape[1])
    centred = values - values[0]
    centred -= (mean := shares @ centred)
    return centred, mean + values[0]


def _by_cholesky(A: Floats, y: Floats, constant: Floats | None, l2: float) -> _Solution | None:
    """None unless the rows are clearly independent, but for their centring."""
    from scipy.linalg.lapack import dpocon, dpotrf, dpotrs

    square = matmul(A, A.T)
    size = square.trace() / len(square)
    if not (LEAST_SQUARE < size < GREATEST_SQUARE and np.isfinite(y).all()):
        return None
    if constant is not None:  # centring left K singular along it
        square += size * np.outer(constant, constant)
    upper, failed = dpotrf(square)
    condition = 1 / dpocon(upper, abs(square).sum(axis=0).max())[0] if not failed else math.inf
    if not condition < WORST_CONDITION:
        return None
    identified = np.zeros(A.shape[1], bool)
    if l2:
        square[np.diag_indices(len(square))] += l2
        upper = dpotrf(square)[0]
    else:
        identified = _leverages(A, upper) > 1 - INVOLVED
    alpha = dpotrs(upper, y)[0]
    slopes = matmul(A.T, alpha)
    slopes += matmul(A.T, dpotrs(upper, y - matmul(A, slopes) - l2 * alpha)[0])
    error = EPS * (math.sqrt(condition) + EPS * condition**2)
    return _Solution(slopes, len(A) - (constant is not None), identified, error)


def _leverages(A: Floats, upper: Floats) -> Floats:
    """Of each column, but 0 where a random direction already shows that it is below 1."""
    from scipy.linalg import cho_solve, solve_triangular

    probe = np.cos(np.arange(A.shape[1]) ** 2)
    lost = probe - matmul(A.T, cho_solve((upper, False), matmul(A, probe), check_finite=False))
    near, leverages = abs(lost) < INVOLVED**0.5, np.zeros(len(probe))
    leverages[near] = np.square(solve_triangular(upper, A[:, near], trans=1)).sum(axis=0)
    return leverages


def _by_rotation(A: Floats, y: Floats, centre: Floats, l2: float, spacing: float) -> _Solution:
    """For any rows. Their rank is judged against each column's own rounding, whatever its units."""
    from scipy.linalg import qr, solve_triangular

    norms = np.hypot.reduce(A, axis=0)
    scaled = A / np.where(norms > 0, np.hypot(norms, centre), 1)
    turn, sizes, _ = np.linalg.svd(np.asarray(np.linalg.qr(scaled.T, mode="r")).T)
    noise = 4 * EPS * sizes[0] * math.sqrt(len(A)) + spacing * math.sqrt(A.shape[1] / len(A))
    rank = int(np.count_nonzero(sizes > noise))
    if not rank:
        return _Solution(np.zeros((A.shape[1], y.shape[1])), 0, np.zeros(A.shape[1], bool), 0.0)
    # l2 is one more column for each row. Taking large ones first keeps the digits of small ones.
    columns = np.concatenate([A.T @ turn[:, :rank], math.sqrt(l2) * np.eye(rank)])
    by_size = np.argsort(-abs(columns).max(axis=1))
    rotation, upper, order = qr(columns[by_size], mode="economic", pivoting=True)
    rotation = rotation[np.argsort(by_size)][: A.shape[1]]
    slopes = rotation @ solve_triangular(upper, (turn[:, :rank].T @ y)[order], trans=1)
    identified = np.square(rotation).sum(axis=1) > 1 - INVOLVED
    condition = min(sizes[0] / sizes[rank - 1], abs(upper[0, 0] / upper[-1, -1]))
    return _Solution(slopes, rank, identified, EPS * condition)

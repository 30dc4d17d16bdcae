"""The variance of J′ at the minimum, from the scores of rows or of clusters.

Between two inverse Hessians it is the sandwich estimate of θ's covariance. It is blind along any
direction that one row or cluster fits by itself, since the scores there are 0 whatever the noise.
"""

from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Array, Floats, Ints, matmul, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.errors import DataError
from gdjax.linalg.double_double import Precise, rounded
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.gram import root_weights
from gdjax.solvers.least_squares import residuals
from gdjax.solvers.problem import Minimum

LEVERAGE_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}  # of 1 − leverage, in a score
# A leverage this near to 1 is 1. A whitener has 10 digits, and a Hessian on many rows about 6.
LEVERAGE_ERROR, LEVERAGE_ERROR_BY_HESSIAN = 1e-9, 1e-5
ONE_CLUSTER = 1e-12  # a mean squared residual of the marks below this is rounding
FEW_CLUSTERS = 10  # with fewer, 95% intervals cover under 92% even for a single coefficient


class Meat(NamedTuple):
    """In the whitened coordinates that it was asked for."""

    variance: Floats  # (k, r, r)
    blind: Floats  # (r, j), orthonormal directions that it says nothing about
    degrees_of_freedom: float


def can_estimate(loss: Loss, kind: str, observations: float, rank: int) -> bool:
    """Whether there are rows enough. A likelihood has no scale that needs any to spare."""
    needs_spare = kind in ("HC1", "clustered") or not loss.likelihood
    return rank > 0 and (observations > rank or not needs_spare)


def wald(z: Floats, variance: Floats) -> float:
    """F, for the hypothesis that all of z is 0. NaN if its covariance is singular."""
    if np.linalg.matrix_rank(variance, hermitian=True) < len(z):
        return np.nan
    return float(z @ np.linalg.solve(variance, z) / len(z))


def leverage_error(curved: bool) -> float:
    return LEVERAGE_ERROR_BY_HESSIAN if curved else LEVERAGE_ERROR


def by_leverage(
    scores: Array,
    shares: Array,
    lengths: Array,
    block: Block,
    design: Design,
    loss: Loss,
    power: float,
    error: float,
) -> tuple[Any, Any]:
    """The scores over (1 − leverage) to a power, and the shares of only the rows of leverage 1.

    A row's leverage is its share of the Hessian times its squared length in the inverse Hessian.
    """
    xp = namespace(scores)
    if loss.likelihood and block.weights is not None:  # a row stands for this many, each its own
        copies = xp.where(block.weights > 0, block.weights * design.weight_scale, 1)
        scores, shares = scores / xp.sqrt(copies)[None], shares / xp.maximum(copies, 1)
    spare = 1 - shares * lengths
    alone = spare < error
    return scores / xp.where(alone, 1, spare)[None] ** power, xp.where(alone, shares, 0)


def cluster_marks(dataset: Dataset) -> Floats:
    return np.random.default_rng(0).uniform(-1, 1, len(dataset.source.groups))


def cluster_correction(clusters: int, observations: float, rank: int) -> float:
    if clusters < 2:
        raise DataError("clustered errors need at least 2 clusters")
    return clusters / (clusters - 1) * (observations - 1) / (observations - rank)


def too_few(clusters: int, directions: int) -> bool:
    return clusters <= directions and clusters < FEW_CLUSTERS


class _Rows(NamedTuple):
    columns: Array  # whitened, (r, b)
    scores: Array  # each row's weighted first derivative, (k, b)
    curvatures: Array  # its weight in the sum that the columns are whitened for, (b,)


def _rows(
    block: Block,
    design: Design,
    beta: Precise,
    whitener: Precise,
    loss: Loss,
    curved: bool,
    slices: int,
) -> _Rows:
    weights = root_weights(block) ** 2
    if loss.quadratic:
        terms, residual = residuals(block, design, beta, max(slices, 1))
        scores, curvatures = -rounded(residual) * weights[None], weights
    else:
        terms = design.expand(block.X, slices > 0)
        h = rounded(combine(terms, beta, slices))[0]
        found = differentiate(h, block, np.zeros(()), loss, curved)
        scores, curvatures = found.scores[None], found.curvatures if curved else weights
    return _Rows(rounded(combine(terms, whitener, slices)), scores, curvatures)


class _RowSums(NamedTuple):
    squares: Array  # of the scores along the columns, (k, r, r)
    alone: Array  # the projection on the rows of leverage 1, (r, r)


def _row_sums(
    block: Block,
    design: Design,
    beta: Precise,
    whitener: Precise,
    weight: Array,
    *,
    loss: Loss,
    curved: bool,
    power: float,
    slices: int,
) -> _RowSums:
    block = design.weighed(block)
    columns, scores, curvatures = _rows(block, design, beta, whitener, loss, curved, slices)
    xp, lengths = namespace(columns), (columns * columns).sum(axis=0)
    scores, alone = by_leverage(
        scores, curvatures / weight, lengths, block, design, loss, power, leverage_error(curved)
    )
    projection = xp.zeros((len(columns), len(columns)))
    if xp is not np or alone.any():
        projection = matmul(columns * alone[None], columns.T)
    along = (columns * score[None] for score in scores)
    squares = xp.stack([matmul(each, each.T) for each in along])
    return _RowSums(squares, projection)


def by_rows(minimum: Minimum, whitener: Precise, curved: bool, kind: str) -> Meat:
    """`curved` says whether the whitener is for the Hessian, or for the weights alone."""
    problem, count = minimum.problem, minimum.observations
    sums = problem.dataset.exact.reduce(
        _row_sums,
        *(problem.design, minimum.end.beta, whitener, np.asarray(minimum.weight)),
        loss=problem.loss,
        curved=curved,
        power=LEVERAGE_POWERS[kind],
        slices=problem.whitening.slices,
    )
    spare = count - problem.whitening.rank
    variance = (
        np.asarray(sums.squares) / minimum.weight**2 * (count / spare if kind == "HC1" else 1)
    )
    blind = np.zeros((len(sums.alone), 0))
    if sums.alone.any():
        values, vectors = np.linalg.eigh(sums.alone)
        blind = vectors[:, values > 1 / 2]  # a projection's are 0 or 1
    return Meat(variance, blind, spare)


def by_clusters(minimum: Minimum, whitener: Precise, curved: bool) -> Meat:
    """Each cluster gets a random mark, to find the directions that lie within one of them.

    Such a direction is only scaled when each row is multiplied by its mark, so it stays within
    the span of the columns. Any other leaves a residual.
    """
    problem, count = minimum.problem, minimum.observations
    dataset, design, rank = problem.dataset, problem.design, problem.whitening.rank
    marks = cluster_marks(dataset)

    def of_block(block: Block) -> tuple[Ints, Floats, Floats]:
        block = design.weighed(block)
        columns, scores, curvatures = _rows(
            block,
            design,
            minimum.end.beta,
            whitener,
            problem.loss,
            curved,
            problem.whitening.slices,
        )
        groups = np.asarray(block.groups)
        present, codes = np.unique(groups, return_inverse=True)
        sums = [[np.bincount(codes, column * score) for column in columns] for score in scores]
        rooted = np.asarray(columns) * np.sqrt(abs(np.asarray(curvatures)) / minimum.weight)
        marked = rooted * marks[groups]
        products = [matmul(rooted, rooted.T), matmul(rooted, marked.T), matmul(marked, marked.T)]
        return present, np.array(sums), np.array(products)

    totals = np.zeros((len(design.targets.scale), rank, len(marks)))
    seen, moments = np.zeros(len(marks), bool), np.zeros((3, rank, rank))
    for present, sums, products in dataset.scan(of_block):
        totals[:, :, present] += sums
        seen[present] = True
        moments += products
    totals = np.sum(dataset.gather(totals), axis=0)
    plain, crossed, marked = np.sum(dataset.gather(moments), axis=0)
    clusters = int(np.count_nonzero(np.any(dataset.gather(seen), axis=0)))
    correction = cluster_correction(clusters, count, rank)

    values, vectors = np.linalg.eigh(marked - crossed @ np.linalg.solve(plain, crossed))
    blind = vectors[:, values < ONE_CLUSTER]
    if too_few(clusters, rank - blind.shape[1]):
        blind = np.eye(rank)
    return Meat(totals @ totals.mT / minimum.weight**2 * correction, blind, clusters - 1.0)

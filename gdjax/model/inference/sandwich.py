"""The variance of J′ at the minimum, from the scores of rows, of neighbours or of clusters.

Between two inverse Hessians it is the sandwich estimate of θ's covariance. It is blind along any
direction that one row or cluster fits by itself, since the scores there are 0 whatever the noise.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats, matmul, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Source
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import Precise, rounded
from gdjax.model.inference.dependent import (
    Scored,
    Totals,
    by_cluster,
    clustered,
    newey_west,
    ways_of,
)
from gdjax.model.inference.kinds import HAC, Kind
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.gram import root_weights
from gdjax.solvers.least_squares import residuals
from gdjax.solvers.problem import Minimum

LEVERAGE_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}  # of 1 − leverage, in a score
# A leverage this near to 1 is 1. A whitener has 10 digits, and a Hessian on many rows about 6.
LEVERAGE_ERROR, LEVERAGE_ERROR_BY_HESSIAN = 1e-9, 1e-5
ONE_CLUSTER = 1e-12  # a mean squared residual of the marks below this is rounding
MOST_TOTALS = 2**24  # of clusters times coefficients, that are summed on a device
FEW_CLUSTERS = 10  # with fewer, 95% intervals cover under 92% even for a single coefficient


class Meat(NamedTuple):
    """In the whitened coordinates that it was asked for."""

    variance: Floats  # (k, r, r)
    blind: Floats  # (r, j), unit directions that it says nothing about
    degrees_of_freedom: float
    overlap: Floats | None = None  # (k, r, r): what two ways of clustering count twice
    clusters: tuple[int, ...] = ()


def can_estimate(loss: Loss, kind: Kind, observations: float, rank: int) -> bool:
    """Whether there are rows enough. A loss with no scale to estimate needs none to spare."""
    needs_spare = kind in ("HC1", "clustered") or not loss.counts_rows
    return rank > 0 and (observations > rank or not needs_spare)


def wald(z: Floats, variance: Floats) -> float:
    """F, for the hypothesis that all of z is 0. NaN unless its covariance is positive."""
    values = np.linalg.eigvalsh(variance)
    if not len(z) or not values.min() > EPS * len(z) * values.max():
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
    if loss.counts_rows and block.weights is not None:  # a row stands for this many, each its own
        copies = xp.where(block.weights > 0, block.weights * design.weight_scale, 1)
        scores, shares = scores / xp.sqrt(copies)[None], shares / xp.maximum(copies, 1)
    spare = 1 - shares * lengths
    alone = spare < error
    return scores / xp.where(alone, 1, spare)[None] ** power, xp.where(alone, shares, 0)


def cluster_marks(source: Source) -> Callable[[Array], list[Floats]]:
    """From rows' codes to the random mark of their cluster, for each way of clustering."""
    count = max(len(source.groups), len(source.second_groups))
    marks = np.random.default_rng(0).uniform(-1, 1, count)
    return lambda codes: [marks[way] for way in ways_of(source, np.asarray(codes))]


def too_few(clusters: tuple[int, ...], directions: int) -> bool:
    return max(clusters) <= directions and max(clusters) < FEW_CLUSTERS


class Rows(NamedTuple):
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
) -> Rows:
    weights = root_weights(block) ** 2
    if loss.quadratic:
        terms, residual = residuals(block, design, beta, max(slices, 1))
        scores, curvatures = -rounded(residual) * weights[None], weights
    else:
        terms = design.expand(block.X, slices > 0)
        h = rounded(combine(terms, beta, slices))[0]
        found = differentiate(h, block, np.zeros(()), loss, curved)
        scores, curvatures = found.scores[None], found.curvatures if curved else weights
    return Rows(rounded(combine(terms, whitener, slices)), scores, curvatures)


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
    return Meat(variance, _spanned(np.asarray(sums.alone)), spare)


def _spanned(projection: Floats) -> Floats:
    if not projection.any():
        return np.zeros((len(projection), 0))
    values, vectors = np.linalg.eigh(projection)
    return np.asarray(vectors[:, values > 1 / 2])  # a projection's are 0 or 1


def by_dependent_rows(minimum: Minimum, whitener: Precise, curved: bool, kind: Kind) -> Meat:
    problem, whitening = minimum.problem, minimum.problem.whitening
    design, loss, beta = problem.design, problem.loss, minimum.end.beta

    def rows_of(block: Block) -> Rows:
        return _rows(block, design, beta, whitener, loss, curved, whitening.slices)

    sample = Sample(problem.dataset, design, loss, minimum.weight, minimum.observations)
    source = problem.dataset.source
    count = len(source.groups) * max(1, len(source.second_groups))
    output = count * whitening.rank * len(design.targets.scale)
    if isinstance(kind, HAC) or output > MOST_TOTALS or not problem.dataset.in_place:
        return sample.meat(rows_of, kind, whitening.rank, curved)
    codes = np.arange(count)
    marks = cluster_marks(source)(codes)
    totals, counts, moments = problem.dataset.resized(problem.dataset.width, output).reduce(
        _cluster_sums,
        *(design, beta, whitener, np.asarray(minimum.weight), loss, marks),
        curved=curved,
        slices=whitening.slices,
    )
    cells = Totals(codes[counts > 0], list(totals[counts > 0].swapaxes(0, 1)))
    return sample.of_totals(cells, moments, whitening.rank)


def _cluster_sums(
    block: Block,
    design: Design,
    beta: Precise,
    whitener: Precise,
    weight: Array,
    loss: Loss,
    marks: list[Array],
    *,
    curved: bool,
    slices: int,
) -> tuple[Array, Array, Any]:
    """On a device: the total scores (G, k, r) and the rows of every code, and the moments."""
    block = design.weighed(block)
    rows, codes = _rows(block, design, beta, whitener, loss, curved, slices), block.groups
    total = partial(jax.ops.segment_sum, segment_ids=jnp.asarray(codes), num_segments=len(marks[0]))
    scores = rows.scores.T[:, :, None] / weight * rows.columns.T[:, None]
    counts = (root_weights(block) != 0).astype(int)
    return total(scores), total(counts), _moments(rows, [way[codes] for way in marks], weight)


def _moments(rows: Rows, marks: Sequence[Array], weight: Array | float) -> Any:
    """Sums of products of the columns: with no marks, and with each way's marks once and twice."""
    xp = namespace(rows.columns)
    rooted = rows.columns * xp.sqrt(xp.abs(rows.curvatures) / weight)[None]
    marked = [rooted * way[None] for way in marks]
    products = [(matmul(rooted, each.T), matmul(each, each.T)) for each in marked]
    return matmul(rooted, rooted.T), products


class Sample(NamedTuple):
    """Rows that may depend on each other."""

    dataset: Dataset
    design: Design
    loss: Loss
    weight: float  # Σw, of the scaled weights
    observations: float

    def meat(self, rows_of: Callable[[Block], Rows], kind: Kind, rank: int, curved: bool) -> Meat:
        """For clusters, or a `HAC` whose lags are set. `rows_of` gets weighed blocks.

        Where a row has a score for each of K classes they are joined, so the variance is
        (1, K·r, K·r). `rank` counts the free coefficients.
        """
        if isinstance(kind, HAC):
            return self._by_neighbours(rows_of, kind.lags or 0, rank, curved)
        return self._by_clusters(rows_of, rank)

    def _along(self, rows: Rows) -> list[Floats]:
        scores = np.asarray(rows.scores[:, None] / self.weight * rows.columns[None])
        return [np.concatenate(scores).T] if self.loss.per_class else [own.T for own in scores]

    def _by_neighbours(
        self, rows_of: Callable[[Block], Rows], lags: int, rank: int, curved: bool
    ) -> Meat:
        def score(block: Block) -> Scored:
            columns, scores, curvatures = rows = rows_of(block := self.design.weighed(block))
            lengths, shares = (columns * columns).sum(axis=0), curvatures / self.weight
            error = leverage_error(curved)
            alone = by_leverage(scores, shares, lengths, block, self.design, self.loss, 0, error)[1]
            rooted = columns[:, alone > 0] * np.sqrt(alone[alone > 0])
            return Scored(self._along(rows), None, matmul(rooted, rooted.T))

        variances, projection = newey_west(self.dataset, score, lags)
        return Meat(np.stack(variances), _spanned(projection), self.observations - rank)

    def _by_clusters(self, rows_of: Callable[[Block], Rows], rank: int) -> Meat:
        """Each cluster gets a random mark, to find the directions that lie within one of them.

        Such a direction is only scaled when each row is multiplied by its mark, so it stays within
        the span of the columns. Any other leaves a residual.
        """
        marks_of = cluster_marks(self.dataset.source)

        def score(block: Block) -> Scored:
            rows = rows_of(block := self.design.weighed(block))
            moments = _moments(rows, marks_of(np.asarray(block.groups)), self.weight)
            return Scored(self._along(rows), block.groups, moments)

        return self.of_totals(*by_cluster(self.dataset, score), rank)

    def of_totals(self, cells: Totals, moments: Any, rank: int) -> Meat:
        found = clustered(cells, self.dataset.source, self.observations, rank)
        plain, products = moments
        within = []
        for crossed, marked in products:
            values, vectors = np.linalg.eigh(marked - crossed @ np.linalg.solve(plain, crossed))
            within.append(vectors[:, values < ONE_CLUSTER])
        blind = np.hstack(within)
        if too_few(found.clusters, len(plain) - blind.shape[1]):
            blind = np.eye(len(plain))
        variance = np.stack([matmul(rows.T, rows) for rows in found.added])
        overlap = np.stack([matmul(r.T, r) for r in found.overlap]) if found.overlap else None
        return Meat(variance, blind, min(found.clusters) - 1.0, overlap, found.clusters)

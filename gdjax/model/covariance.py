"""The sampling covariance of θ: classical, robust to unequal variances, or clustered."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.arrays import matmul, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.errors import DataError
from gdjax.linalg.double_double import dot, rounded
from gdjax.linalg.factors import cholesky, inverse
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.least_squares import residuals
from gdjax.solvers.problem import Minimum


@dataclass(frozen=True)
class Covariance:
    """Target j's θ has covariance (axes·Sⱼ)(axes·Sⱼ)ᵀ. Keeping the factors keeps the digits."""

    kind: str
    axes: Array  # (p, r), over the θ in use
    frame: Array  # the same directions for β, (p, r), with the intercept's row in any case
    roots: Array  # each S: (k, r, r), or (k, 1, 1) for a multiple of the identity
    freedom: float  # of Student's t; infinite for the normal distribution
    identified: Array  # (p,), whether the data fixes each θ
    f_value: Array  # Wald's F that every slope is 0, (k,)
    f_freedom: float  # of its denominator

    def spread(self, directions: Array) -> Array:
        """directions (j, r) times each S: (k, j, r)."""
        return directions * self.roots if self.roots.shape[1] == 1 else directions @ self.roots

    def deviations(self, directions: Array) -> Array:
        """The standard error along each direction, (j, k)."""
        size = abs(directions).max(axis=1, keepdims=True, initial=1e-300)  # squares may overflow
        if self.roots.shape[1] == 1:
            return size * np.linalg.norm(directions / size, axis=1)[:, None] * self.roots[:, 0].T
        return size * np.hypot.reduce(self.spread(directions / size), axis=2).T


def covariance(minimum: Minimum, kind: str) -> Covariance | None:
    """At the minimum of a cost with no penalty. None if no row is left to estimate it from."""
    dataset, loss = minimum.problem.dataset, minimum.problem.loss
    design, frame = minimum.problem.design, minimum.problem.whitening
    rows, rank, z = minimum.rows, frame.rank, minimum.end.z
    if not rank or (rows <= rank and not loss.likelihood):
        return None
    matrix = frame.whitener
    if minimum.hessian is not None:
        upper = cholesky(minimum.hessian, 0).factor
        matrix, z = dot(matrix, inverse(upper), frame.slices), upper @ z
    freedom = f_freedom = float(rows - rank)
    slopes = slice(1 - design.first, None)
    if kind == "classical":
        roots = minimum.deviation[:, None, None]
        wald = np.square(z[slopes]).sum(axis=0) / minimum.deviation**2
    else:
        variances, f_freedom = _sandwich(dataset, minimum, matrix, loss, kind)
        values, vectors = np.linalg.eigh(variances)
        roots = vectors * np.sqrt(values.clip(0))[:, None]
        wald = np.array(
            [_wald(b[slopes], v[slopes, slopes]) for b, v in zip(z.T, variances, strict=True)]
        )
    return Covariance(
        kind,
        (design.unshifted(matrix, frame.slices) * design.units)[design.first :],
        rounded(matrix),
        roots * design.targets.scale[:, None, None],
        freedom if kind == "classical" and loss.quadratic else math.inf,
        frame.identified[design.first :],
        wald / len(z[slopes]),
        f_freedom,
    )


def _wald(z: Array, variance: Array) -> float:
    if not len(z) or np.linalg.matrix_rank(variance, hermitian=True) < len(z):
        return math.nan
    return float(z @ np.linalg.solve(variance, z))


def _scores(
    block: Block, design: Design, beta: Any, frame: Any, loss: Loss, slices: int
) -> tuple[Any, ...]:
    """Whitened columns (r, b), and each row's weighted slope (k, b) and curvature (b,)."""
    if loss.quadratic:
        terms, residual = residuals(block, design, beta, max(slices, 1))
        ones = namespace(block.X).ones(len(block.X))
        curvature = ones if block.weights is None else block.weights
        slope = -rounded(residual) * curvature[None]
    else:
        terms = design.expand(block.X, slices > 0)
        h = rounded(combine(terms, beta, slices))[0]
        _, slope, curvature = differentiate(h, block, np.zeros(()), loss, True)
        slope = slope[None]
    return rounded(combine(terms, frame, slices)), slope, curvature


def _meat(
    block: Block,
    design: Design,
    beta: Any,
    frame: Any,
    weight: Array,
    *,
    loss: Loss,
    power: float,
    slices: int,
) -> tuple[Any, ...]:
    columns, slopes, curvature = _scores(design.weighed(block), design, beta, frame, loss, slices)
    xp = namespace(columns)
    if power:
        spare = 1 - curvature * (columns * columns).sum(axis=0) / weight  # 1 − leverage
        # A row that fixes its own prediction has no residual to learn from.
        slopes = xp.where(spare[None] > 1e-12, slopes / spare[None] ** power, 0)
    scores = (columns * slope[None] for slope in slopes)
    return (xp.stack([matmul(score, score.T) for score in scores]),)


def _sandwich(
    dataset: Dataset, minimum: Minimum, frame: Any, loss: Loss, kind: str
) -> tuple[Array, float]:
    """The covariance of the whitened coefficients (k, r, r), and its degrees of freedom."""
    design, beta, slices = (
        minimum.problem.design,
        minimum.end.beta,
        minimum.problem.whitening.slices,
    )
    rows, rank, weight = minimum.rows, minimum.problem.whitening.rank, np.asarray(minimum.weight)
    freedom = max(1, rows - rank)
    if kind != "clustered":
        power = {"HC2": 0.5, "HC3": 1.0}.get(kind, 0.0)
        arguments = (design, beta, frame, weight)
        (meat,) = dataset.exact.reduce(_meat, *arguments, loss=loss, power=power, slices=slices)
        return meat / weight**2 * (rows / freedom if kind == "HC1" else 1), freedom

    def by_cluster(block: Block) -> tuple[Array, Array]:
        block = design.weighed(block)
        columns, slopes, _ = _scores(block, design, beta, frame, loss, slices)
        present, codes = np.unique(np.asarray(block.groups), return_inverse=True)
        sums = [[np.bincount(codes, column * slope) for column in columns] for slope in slopes]
        return present, np.array(sums)

    totals = np.zeros((len(minimum.deviation), rank, len(dataset.source.groups)))
    seen = np.zeros(len(dataset.source.groups), bool)
    for present, sums in dataset.scan(by_cluster):
        totals[:, :, present] += sums
        seen[present] = True
    totals = np.sum(dataset.gather(totals), axis=0)
    clusters = np.count_nonzero(sum(dataset.gather(seen)))
    if clusters < 2:
        raise DataError("clustered errors need at least 2 clusters")
    correction = clusters / (clusters - 1) * (rows - 1) / freedom
    return totals @ totals.mT / weight**2 * correction, clusters - 1.0

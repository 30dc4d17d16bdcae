"""The covariance of each class's θ, for the multinomial loss."""

import math

import numpy as np

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.errors import DataError
from gdjax.model.inference.covariance import marking_conservative
from gdjax.model.inference.kinds import HAC, Kind, for_rows, lags_of, name_of
from gdjax.model.inference.sandwich import Meat, Rows, Sample, can_estimate
from gdjax.model.inference.whitened import WhitenedCovariance, roots_of
from gdjax.solvers.classes.descent import ClassMinimum
from gdjax.solvers.classes.passes import differentiate
from gdjax.solvers.large.passes import row_weights


def class_covariance(found: ClassMinimum, centred: bool, kind: Kind) -> WhitenedCovariance | None:
    """Of θ less its mean over the classes if `centred`, and else less the first class's."""
    if kind in ("HC2", "HC3"):
        raise DataError(f"{kind} needs one leverage for each row: for classes, use 'HC0' or 'HC1'")
    problem, coordinates = found.objective.problem, found.objective.coordinates
    design, (r, classes) = problem.design, found.objective.shaped(found.z).shape
    first, count = design.first, float(problem.weight * design.weight_scale)
    rank, kind = found.estimate.rank * (classes - 1), for_rows(kind, found.estimate.counts.rows)
    if found.inverse is None or not can_estimate(problem.wanted.loss, kind, count, rank):
        return None
    whitener = np.asarray(coordinates.whitener @ np.eye(r))[:, first:]
    inverse = found.inverse.reshape(r, classes, r, classes)[first:, :, first:]
    contrasts = np.eye(classes) - (1 / classes if centred else np.eye(classes)[:1])
    bread = np.einsum("ck,ikjl->cilj", contrasts, inverse, optimize=True)

    def around(variance: Floats) -> Floats:
        flat = bread.reshape(classes, r - first, -1)
        return roots_of(flat @ variance @ flat.mT)

    meat, overlap = None, None
    if kind == "classical":
        roots = roots_of(np.einsum("cilj,cl->cij", bread, contrasts) / count)
    else:
        meat = _meat(found, whitener, kind, count, rank)
        roots = around(meat.variance)
        overlap = None if meat.overlap is None else around(meat.overlap)
    known = WhitenedCovariance(
        name_of(kind),
        math.inf,
        found.estimate.identified[first:],
        np.full(classes, np.nan),
        math.nan,
        ((problem.unshift @ whitener)[problem.slots] * design.units)[first:],
        whitener[problem.slots],
        roots,
        meat.blind if meat and meat.blind.size else None,
        overlap,
        clusters=meat.clusters if meat else (),
        lags=lags_of(kind),
    )
    return marking_conservative(known)


def _meat(found: ClassMinimum, whitener: Floats, kind: Kind, count: float, rank: int) -> Meat:
    problem, beta = found.objective.problem, found.objective.beta(found.z)
    design, independent = problem.design, kind in ("HC0", "HC1")

    def rows_of(block: Block) -> Rows:
        matrix, weights = design.matrix(block.X), row_weights(block)
        scores = differentiate(matrix.matvec(beta), block).scores
        if independent and block.weights is not None:  # a row stands for this many, each its own
            scores = scores / np.sqrt(weights * design.weight_scale)
        return Rows(matrix.matvec(whitener), scores, weights)

    dataset = found.objective.dataset.resized(found.z.size + found.objective.dataset.width)
    sample = Sample(dataset, design, problem.wanted.loss, problem.weight, count)
    meat = sample.meat(rows_of, HAC(0) if independent else kind, rank, curved=False)
    return meat._replace(variance=meat.variance * (count / (count - rank) if kind == "HC1" else 1))

"""The minimum of a fit's cost, in the same form for every loss, and finding it for the squared."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.terms import Terms
from gdjax.model.options import Options
from gdjax.solvers.gram import compress
from gdjax.solvers.penalty import Penalty, minimise
from gdjax.solvers.refine import Table, least_squares
from gdjax.solvers.steps import Point
from gdjax.solvers.whiten import Frame, whiten


class Quality(NamedTuple):
    """How well a model fits its rows. Arrays are (k,), and NaN where the loss has no such thing."""

    cost: float
    r2: Array
    log_likelihood: Array
    deviance: Array  # for the squared loss, Σwr²


@dataclass(frozen=True)
class Minimum:
    design: Design
    frame: Frame
    penalty: Penalty
    course: list[Point]  # from the start to the minimum
    costs: list[float]  # J along the course
    error: float  # in the last θ, relative; infinite if it is not known to be the minimum
    rows: int
    weight: float  # Σw, of the scaled weights
    upper: Array  # U, (r, r), where UᵀU is the Hessian of the mean loss in the frame
    deviation: Array  # (k,): the classical covariance of z is deviation² (UᵀU)⁻¹
    assess: Callable[[Point], Quality]
    table: Table | None = None  # for the squared loss


def squared_minimum(dataset: Dataset, terms: Terms, options: Options) -> Minimum:
    gram = compress(dataset, terms, bool(options.intercept))
    design = gram.design
    penalty = Penalty.of(dataset, gram, options.l2, options.l1, options.standardize)
    frame = whiten(dataset, gram, bool(penalty))
    tau0 = design.tau_of(options.start(*gram.cross.shape))
    table = least_squares(dataset, gram, frame, tau0)
    course, error, identity = table.course, table.error, np.eye(frame.rank)
    if penalty:
        # The mean of y is a better origin than θ₀, whose distance would only add rounding.
        zero = np.zeros_like(tau0)
        origin = Point(np.zeros_like(table.best.z), zero, design.tau(zero))
        steps, certain = minimise(design, frame, penalty, identity, table.best.z, origin)
        course, error = [course[0], *steps], min(error, frame.error) if certain else math.inf

    def cost(point: Point) -> float:
        return table.cost(point.z) + penalty.cost(design, point.tau)

    def assess(point: Point) -> Quality:
        square, scale = table.mean_square(point.z) * gram.weight, design.targets.scale
        log_variance = np.log(2 * math.pi * square / gram.rows) + 2 * np.log(scale)
        log_likelihood = (gram.log_weight - gram.rows * (log_variance + 1)) / 2
        deviance = square * design.weight_scale * scale * scale
        return Quality(cost(point), table.r2(point.z), log_likelihood, deviance)

    deviation = np.sqrt(table.residual / max(1, gram.rows - frame.rank))
    sizes = gram.rows, gram.weight
    costs = [cost(point) for point in course]
    return Minimum(
        design, frame, penalty, course, costs, error, *sizes, identity, deviation, assess, table
    )

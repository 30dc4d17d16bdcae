"""What is to be minimised, made ready by one pass over the rows; and the form of the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import TINY, Array, Bools, Floats
from gdjax.core.losses import Loss
from gdjax.core.objective import Penalty
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.terms import Terms
from gdjax.linalg.double_double import Precise, rounded, slices_for
from gdjax.solvers.coordinates import Coefficients, Coordinates
from gdjax.solvers.gram import Gram, compress
from gdjax.solvers.statistics import Counts, Statistics, share_explained
from gdjax.solvers.whiten import Whitening, whiten

CONVERGED = 1e-6  # the relative distance from the minimiser that `Fit.converged` claims
PREDICTION_ERROR = 1e-11  # the relative error that `predict` aims for


class Specification(NamedTuple):
    """All that defines J, apart from the rows."""

    terms: Terms
    intercept: bool
    loss: Loss
    l2: float
    l1: float
    standardize: bool

    def penalty(self, dataset: Dataset, gram: Gram | None = None) -> Penalty:
        """On θ in the user's units, with a row for the intercept whether or not there is one."""
        metric = np.minimum(np.arange(self.terms.count, dtype=float), 1)[:, None]
        if self.standardize and (self.l2 or self.l1):
            if gram is None or not self.intercept:  # standard deviations need centred columns
                gram = compress(dataset, self.terms, True)
            spreads = gram.spreads[:, None]
            metric = np.where(spreads > 0, spreads / gram.design.units, metric)
        return self.penalty_with(metric)

    def penalty_with(self, metric: Floats) -> Penalty:
        return Penalty(self.l2 or None, self.l1 or None, metric)


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    loss: Loss
    gram: Gram
    whitening: Whitening
    penalty: Penalty  # on τ times the targets' scale

    @staticmethod
    def of(dataset: Dataset, specification: Specification) -> "Problem":
        terms, intercept, loss, l2, l1, _ = specification
        gram = compress(dataset, terms, intercept, loss, piloted=loss.quadratic and not (l2 or l1))
        penalty = specification.penalty(dataset, gram)
        penalty = penalty._replace(metric=penalty.metric * gram.design.units)
        whitening = whiten(dataset, gram, penalty.applies)
        return Problem(dataset, specification.loss, gram, whitening, penalty)

    @property
    def design(self) -> Design:
        return self.gram.design

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates.of(self.design, self.whitening, self.penalty)

    def penalty_at(self, coefficients: Coefficients) -> float:
        return float(self.penalty.value(coefficients.tau * self.design.targets.scale))


def curved_share(total: Array, squares: Array, weight: float) -> float:
    """The share of the rows that hold the curvature, were it equal among them."""
    return float(total / squares * total / weight) if total > 0 else 0.0


class LossSums(NamedTuple):
    """Weighted sums over rows, traced or not. Those after `outside` come only with the Hessian."""

    loss: Any
    weight: Any
    rows: Any  # not weighted
    outside: Any  # rows whose y or weight is not allowed; not weighted
    curvature: Any = 0.0  # the loss's second derivative
    loss_at_zero: Any = 0.0
    target: Any = 0.0  # of y less a pivot near its mean
    target_squared: Any = 0.0
    missed_squared: Any = 0.0  # of y less the mean response
    # Only for a likelihood: see `Likelihood`.
    excess: Any = 0.0
    saturated: Any = 0.0
    pearson: Any = 0.0  # see `Dispersion`
    # Only for other losses.
    weight_squared: Any = 0.0  # Σw²
    score_squared: Any = 0.0  # of the loss's derivative
    curvature_squared: Any = 0.0
    curvature_change: Any = 0.0  # its distance from the curvature that a y at its mean would have

    @property
    def curved_share(self) -> float:
        return curved_share(self.curvature, self.curvature_squared, self.weight)

    def variance(self, loss: Loss, scale: Array, rank: int) -> float:
        """Times the inverse Hessian, the classical covariance.

        A loss that is not a likelihood has its scale estimated, as σ² is for the squared loss.
        """
        if loss.dispersion:
            return float(self.pearson / self.weight / max(1, self.rows - rank))
        if loss.likelihood:
            return float(1 / (self.weight * scale))
        return float(self.score_squared / self.curvature / max(1, self.rows - rank))

    def statistics(
        self, cost: float, missed: float, excess: float, scale: Array, pivot: Array
    ) -> Statistics:
        """At a point with these `missed_squared` and `excess`, for weights of this scale."""
        total = self.target_squared - self.target**2 / self.weight
        figures = share_explained(np.array(missed), total), -(excess + self.saturated) * scale
        more = 2 * excess * scale, pivot + self.target / self.weight
        return Statistics(cost, *(np.reshape(each, 1) for each in (*figures, *more)))


class Extent(NamedTuple):
    """How much of the default descent is wanted."""

    steps: int | None
    record_every: int | None

    def history(self, costs: Floats, path: list[Floats]) -> "History":
        """Given θ at every `record_every` steps."""
        if not self.record_every:
            return History(costs, None, None)
        return History(costs, np.stack(path), costs[:: self.record_every])


class History(NamedTuple):
    costs: Floats  # J after 0, 1, … steps
    path: Floats | None  # θ after 0, record_every, … steps
    path_costs: Floats | None  # J on all the rows at each of those

    @property
    def steps(self) -> int:
        return len(self.costs) - 1


class Estimate(NamedTuple):
    """Where a descent ended, and all that is said of it but its standard errors."""

    design: Design
    beta: Precise  # (p, k)
    theta: Floats  # (p, k), over the θ in use
    history: History
    error: float  # in θ, relative; infinite if it is not known to be the minimum
    rank: int
    identified: Bools  # (p,)
    counts: Counts
    statistics: Statistics
    slices: int = 0  # the precision that predictions need


@dataclass(frozen=True)
class Minimum:
    """Where the default descent ended, in the same form for every loss."""

    problem: Problem
    iterates: list[Coefficients]  # from the start to the end
    costs: list[float]  # J at each
    error: float  # in the last θ, relative; infinite if it is not known to be the minimum
    rows: int
    weight: float  # Σw, of the scaled weights
    hessian: Floats | None  # of the mean loss in z, (r, r); None for the identity
    deviation: Floats  # (k,): the classical covariance of z is deviation² / hessian
    statistics: Callable[[Coefficients], Statistics]
    separation: str | None = None  # why J has no minimum, if it has none
    sums: LossSums | None = None  # at the end; None for the squared loss
    information: Floats | None = None  # what classical errors use for the Hessian, if it differs

    @property
    def end(self) -> Coefficients:
        return self.iterates[-1]

    def estimate(self, end: Coefficients, theta: Floats, history: History) -> Estimate:
        """For a descent on the same problem that ended anywhere."""
        problem, whitening = self.problem, self.problem.whitening
        largest_term = abs(rounded(end.beta)).T @ np.linalg.norm(whitening.factor, axis=0)
        cancelling = (largest_term / np.linalg.norm(end.z, axis=0).clip(TINY)).max()
        return Estimate(
            design=problem.design,
            beta=end.beta,
            theta=theta,
            history=history,
            error=self.error,
            rank=whitening.rank,
            identified=whitening.identified,
            counts=Counts(self.rows, self.weight, problem.gram.log_weight),
            statistics=self.statistics(end),
            slices=slices_for(PREDICTION_ERROR / max(1, cancelling)),
        )

    @property
    def observations(self) -> float:
        return observations(self.problem.loss, self.problem.design, self.rows, self.weight)


def observations(loss: Loss, design: Design, rows: int, weight: float) -> float:
    """The size of the sample."""
    return float(weight * design.weight_scale if loss.counts_rows else rows)

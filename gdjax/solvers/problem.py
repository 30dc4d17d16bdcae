"""What is to be minimised, made ready by one pass over the rows; and the form of the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Floats
from gdjax.core.losses import Loss
from gdjax.core.objective import Penalty
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.terms import Terms
from gdjax.solvers.coordinates import Coefficients, Coordinates
from gdjax.solvers.gram import Gram, compress
from gdjax.solvers.whiten import Whitening, whiten

CONVERGED = 1e-6  # the relative distance from the minimiser that `Fit.converged` claims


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
        gram = compress(dataset, specification.terms, specification.intercept, specification.loss)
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
    # Only for other losses.
    weight_squared: Any = 0.0  # Σw²
    score_squared: Any = 0.0  # of the loss's derivative
    curvature_squared: Any = 0.0
    curvature_change: Any = 0.0  # its distance from the curvature that y = h would have


class Statistics(NamedTuple):
    """How well a model fits its rows. Arrays are (k,), and NaN where the loss has no such thing."""

    cost: float
    r2: Floats
    log_likelihood: Floats
    deviance: Floats  # for the squared loss, Σwr²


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

    @property
    def end(self) -> Coefficients:
        return self.iterates[-1]

    @property
    def observations(self) -> float:
        """The size of the sample. A likelihood's weights count repeated rows."""
        if self.problem.loss.likelihood:
            return float(self.weight * self.problem.design.weight_scale)
        return float(self.rows)

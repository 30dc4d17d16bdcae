"""How far a run is above the minimum, J − J*, and which rate ends lowest beyond rounding."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.arrays import EPS, Bools, Floats, matmul
from gdjax.core.objective import Penalty
from gdjax.errors import DataError
from gdjax.solvers.classes.descent import class_minimum
from gdjax.solvers.plain_descent import PlainDescent
from gdjax.solvers.problem import Extent

THETA_ROUNDING = 1e-12  # relative: rounding may hold a slow run this far from θ*
COST_ROUNDING = 256 * EPS  # of a mean over many rows, relative to the size of its terms


class QuadraticExcess(NamedTuple):
    """J(θ) − J(θ*) for the squared loss, as terms that are never negative, so nothing cancels."""

    best: Floats  # θ*, (p, k)
    factor: Floats  # R, (r, p), where RᵀR is the Hessian without the penalties
    subgradient: Floats  # −J′(θ*) without the l1 term, which is that term's subgradient, (p, k)

    @staticmethod
    def of(plain: PlainDescent) -> "QuadraticExcess":
        best, lasso, minimum = np.asarray(plain.goal.theta), plain.penalty.lasso, plain.minimum
        gap = (plain.least_squares.best - minimum.end.z) * minimum.problem.design.targets.scale
        subgradient = (plain.factor.T @ gap).clip(-lasso, lasso)
        return QuadraticExcess(
            best, plain.factor, np.where(best, lasso * np.sign(best), subgradient)
        )

    def at(self, theta: jax.Array, penalty: Penalty) -> jax.Array:
        gap = theta - self.best
        # With θ on the left, `vmap` makes this one product of stacked rows, and transposes nothing.
        # The barrier keeps XLA from fusing that product with its neighbours, which is slower.
        whitened = lax.optimization_barrier(matmul(gap.T, self.factor.T))
        smooth = jnp.sum(whitened**2) / 2 + penalty.smooth().value(gap)
        if penalty.l1 is None:
            return smooth
        return smooth + jnp.sum(abs(theta) * (penalty.lasso - self.subgradient * jnp.sign(theta)))


def least_cost(plain: PlainDescent) -> float:
    """J*, or where J has no minimum the lowest that was found."""
    if not plain.specification.loss.per_class:
        return plain.least_cost
    try:
        found = class_minimum(plain.dataset, plain.specification, None, Extent(None, None))
    except DataError as error:
        if type(error) is not DataError:  # another host has stopped
            raise
        return math.inf  # such as for separable classes; the runs' own costs then give J*
    return found.estimate.statistics.cost


class Rounding(NamedTuple):
    """The changes in an excess that rounding alone can make."""

    of_root: float  # in its square root, where it comes from θ − θ*
    of_value: float  # in itself, where it is a difference of two costs

    @staticmethod
    def of(plain: PlainDescent, least_cost: float) -> "Rounding":
        least, loss = abs(least_cost), plain.specification.loss
        if loss.likelihood:  # its terms are of order 1 even where they cancel
            return Rounding(0, COST_ROUNDING * (least + 1))
        minimum = plain.minimum
        theta = minimum.problem.design.theta(minimum.end.tau)
        size = float(np.linalg.norm(abs(plain.factor) @ abs(theta)))  # of a prediction's terms
        if minimum.sums is None:
            return Rounding(THETA_ROUNDING * (size + math.sqrt(least)), 0)
        slope = math.sqrt(minimum.sums.score_squared / minimum.sums.weight)
        return Rounding(0, COST_ROUNDING * (least + slope * size))

    def best_rate(self, rates: Floats, excess: Floats, diverged: Bools) -> float:
        """The rate whose excess (rates, steps + 1) ends lowest; NaN if every one diverged.

        Of those that end level to rounding, it is the first to get there, and then the smallest.
        """
        if diverged.all():
            return math.nan
        rates, excess = rates[~diverged], excess[~diverged]
        lowest = excess[:, -1].min()
        level = max(lowest, (np.sqrt(lowest) + self.of_root) ** 2) + self.of_value
        last_above = np.where(excess > level, np.arange(excess.shape[1]), -1).max(axis=1)
        return float(rates[np.lexsort((rates, last_above))[0]])

"""The squared loss: descend on the compressed table, then on the rows while digits are missing."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, TINY, Array, Floats, namespace
from gdjax.data.block import Block
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import MAX_SLICES, Precise, concatenate, dot, rounded, widened
from gdjax.linalg.factors import cholesky
from gdjax.linalg.fusion import fusing
from gdjax.solvers.coordinates import Coefficients
from gdjax.solvers.error_bounds import ErrorBounds, Errors
from gdjax.solvers.gram import Gram, row_squares
from gdjax.solvers.pilot import Pilot
from gdjax.solvers.problem import Minimum, Problem
from gdjax.solvers.statistics import Counts, Statistics, of_squares
from gdjax.solvers.table import Table

MAX_REFINEMENTS = 8
SURELY_ZERO = 1e-10  # a θ within its error of 0 is called 0, if that error is relatively this small


@dataclass(frozen=True)
class LeastSquares:
    """All that the squared loss needs: 2J = ‖z − best‖² + residual, for each scaled target."""

    problem: Problem
    iterates: list[Coefficients]  # from the start to the minimum without a penalty
    residual: Floats  # the mean squared residual there, (k,)
    error: float  # of the worst coefficient there, relative

    @property
    def best(self) -> Floats:
        return self.iterates[-1].z

    def mean_square(self, z: Floats) -> Floats:
        """Of the residuals at z, for each scaled target."""
        return np.asarray(self.residual + np.square(z - self.best).sum(axis=0))

    def cost(self, at: Coefficients) -> float:
        scale = self.problem.design.targets.scale
        return float((self.mean_square(at.z) * scale * scale).sum() / 2) + self.problem.penalty_at(
            at
        )

    def statistics(self, at: Coefficients) -> Statistics:
        """R² is centred only if there is an intercept. A constant y has 1 if it is fitted."""
        gram, design = self.problem.gram, self.problem.design
        explained = np.square(self.best[1 - design.first :]).sum(axis=0)
        missed, total = np.square(at.z - self.best).sum(axis=0), explained + self.residual
        r2 = np.where(total > 0, (explained - missed) / total, missed == 0)
        counts = Counts(gram.rows, gram.weight, gram.log_weight)
        return of_squares(self.cost(at), r2, self.mean_square(at.z), design, counts)

    def as_rows(self) -> tuple[Floats, Floats]:
        """X (p + 1, p) and y (p + 1, k) in the user's units, with the cost of the real rows."""
        design, factor = self.problem.design, self.problem.whitening.factor
        (r, p), targets = factor.shape, design.targets
        X, y = np.zeros((p + 1, p - design.first)), np.zeros((p + 1, len(self.residual)))
        X[:r] = self.problem.whitening.user_factor(design)
        y[:r] = self.best * targets.scale + factor[:, :1] * targets.centre
        y[-1] = np.sqrt(self.residual) * targets.scale
        return np.sqrt(p + 1) * X, np.sqrt(p + 1) * y

    def minimum(self) -> Minimum:
        """With the penalty, if there is one."""
        problem, iterates, error = self.problem, self.iterates, self.error
        if problem.penalty.applies:
            steps, certain = problem.coordinates.minimise(self.best)
            iterates = [iterates[0], *steps]
            error = min(error, problem.whitening.error) if certain else math.inf
        rows, weight = problem.gram.rows, problem.gram.weight
        deviation = np.sqrt(self.residual / max(1, rows - problem.whitening.rank))
        costs = [self.cost(each) for each in iterates]
        return Minimum(
            problem, iterates, costs, error, rows, weight, None, deviation, self.statistics
        )


def least_squares(problem: Problem, theta0: Floats | None = None) -> LeastSquares:
    """To every digit that the data allows, or that a large table needs."""
    gram, design, whitening = problem.gram, problem.design, problem.whitening
    bounds, identity = ErrorBounds(gram, whitening), np.eye(whitening.rank)
    tau0 = np.zeros_like(gram.cross) if theta0 is None else design.tau_of(theta0)
    beta0 = design.beta(tau0)
    start = Coefficients(whitening.factor @ beta0, beta0, tau0)

    if gram.pilot and gram.piloted and whitening.rank == len(gram.square) - design.first:
        steps, residual, errors = _from_pilot(gram.pilot, gram.piloted, bounds)
    else:
        steps, residual, errors = _on_table(start, bounds)
    iterates, end = [start, *steps], steps[-1]

    fewest = 0
    for _ in range(MAX_REFINEMENTS):
        if bounds.allows(errors, end, residual):
            break
        slices = max(fewest, bounds.slices_for(end, residual * (residual > errors.residual)))
        sums = problem.dataset.exact.reduce(residual_sums, design, end.beta, slices=slices)
        targets = rounded(dot(whitening.whitener.T, sums.downhill, whitening.slices and slices))
        step = Table.unpenalised(identity, targets / gram.weight).descend()[0][-1].z
        beta = widened(end.beta) + dot(whitening.whitener, step, whitening.slices)
        iterates.append(end := Coefficients(end.z + step, beta, design.tau(beta)))
        residual = np.maximum(sums.squares / gram.weight - np.square(step).sum(axis=0), 0)
        floor = bounds.of_pass(end, residual, slices, sums.downhill_squares / gram.weight**2)
        left = bounds.of_step(step)
        errors = Errors(floor.tau + left.tau, floor.residual + left.residual)
        if (left.tau <= floor.tau).all() and (left.residual <= floor.residual).all():
            if slices == MAX_SLICES:
                break
            fewest = slices + 1  # this precision has nothing more to give

    # What is smaller than its own error is 0, as in an exact fit.
    relative = errors.tau / np.maximum(abs(end.tau), bounds.natural).clip(TINY)
    zero = (abs(end.tau) <= errors.tau) & (relative < SURELY_ZERO)
    iterates[-1] = end._replace(tau=np.where(zero, 0, end.tau))
    residual = residual * (residual > errors.residual)
    error = np.minimum(relative, errors.tau / bounds.blur(residual).clip(TINY)).max()
    return LeastSquares(problem, iterates, residual, float(error))


def _on_table(
    start: Coefficients, bounds: ErrorBounds
) -> tuple[list[Coefficients], Floats, Errors]:
    """The steps, the mean squared residual after them, and the errors of both."""
    gram, whitening = bounds.gram, bounds.whitening
    # Whitened, the compressed table's columns are those of the identity.
    targets = rounded(dot(whitening.whitener.T, gram.cross, whitening.slices))
    (rough, point), _ = Table.unpenalised(np.eye(whitening.rank), targets, start.z).descend()
    z = point.z * (gram.targets > 0)  # a constant y leaves nothing for rounding to be small beside
    beta = dot(whitening.whitener, z, whitening.slices)
    end = Coefficients(z, beta, gram.design.tau(beta))
    residual = np.maximum(gram.targets - np.square(z).sum(axis=0), 0)
    return [end._replace(z=rough.z), end], residual, bounds.of_gram(end)


def _from_pilot(
    pilot: Pilot, piloted: Gram, bounds: ErrorBounds
) -> tuple[list[Coefficients], Floats, Errors]:
    """The same, by a step from the pilot's fit on the table of what it left."""
    design, used = piloted.design, slice(piloted.design.first, None)
    _, whitener, slack, sizes = cholesky(piloted.square[used, used], EPS)
    targets = whitener.T @ piloted.cross[used]
    step = Table.unpenalised(np.eye(len(targets)), targets).descend()[0][-1].z
    move: Precise = np.vstack([np.zeros((design.first, step.shape[1])), whitener @ step])
    beta = widened(pilot.beta) + (move if pilot.whitener is None else dot(pilot.whitener, move, 1))
    z = rounded(dot(bounds.whitening.factor, beta, int(pilot.whitener is not None)))
    residual = np.maximum(piloted.targets - np.square(step).sum(axis=0), 0)
    slack = (slack + EPS * piloted.drift) * np.square(sizes[:, None] * whitener).sum()
    errors = bounds.of_pilot(pilot, residual, step, slack)
    return [Coefficients(z, beta, design.tau(beta))], residual, errors


class ResidualSums(NamedTuple):
    downhill: Precise  # AᵀWr, (p, k): −J′ in extended precision, and so not from autodiff
    downhill_squares: Array  # of each block's share, which shows whether residuals are only noise
    squares: Array  # Σwr², (k,)


def residuals(block: Block, design: Design, beta: Precise, slices: int) -> tuple[Precise, Precise]:
    """The terms (p − 1, b), and the scaled targets less the model's values (k, b)."""
    terms, targets = design.expand(block.X, slices > 0), design.targets.apply(block.y, slices > 0)
    fitted = combine(terms, -beta, slices)
    return terms, (widened(fitted) if slices else fitted) + targets


def residual_sums(block: Block, design: Design, beta: Precise, slices: int) -> ResidualSums:
    block = design.weighed(block)
    terms, residual = residuals(block, design, beta, slices)
    weighed = residual if block.weights is None else residual * block.weights[None]
    ones: Array = namespace(rounded(terms)).ones((1, len(block.X)))
    if slices and not fusing():  # the residuals are then sliced only once
        downhill = dot(concatenate([ones, terms]), weighed.T, slices)
    else:
        downhill = concatenate([dot(part, weighed.T, slices) for part in (ones, terms)])
    if block.weights is None:
        squares = row_squares(rounded(residual))
    else:
        squares = (rounded(weighed) * rounded(residual)).sum(axis=1)
    return ResidualSums(downhill, rounded(downhill) ** 2, squares)

"""The minimum of the multinomial J, by truncated Newton steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.core import solver
from gdjax.core.newton import STEP_LIMIT
from gdjax.core.truncated_newton import Local, Settings, State, TruncatedNewton
from gdjax.data.compact import Compact
from gdjax.data.dataset import Dataset
from gdjax.errors import DataError
from gdjax.linalg.arrow import Arrow
from gdjax.solvers import separation
from gdjax.solvers.classes import passes
from gdjax.solvers.classes.coordinates import scaled, whitened
from gdjax.solvers.classes.objective import ClassObjective, inverse_of, weight_of
from gdjax.solvers.large import dependence
from gdjax.solvers.large.choice import FEW_TERMS, MOST_PRODUCTS
from gdjax.solvers.large.minimum import matrix_free
from gdjax.solvers.large.problem import LargeProblem
from gdjax.solvers.problem import CONVERGED, Estimate, Extent, Specification
from gdjax.solvers.statistics import Counts, Statistics, share_explained

MOST_COEFFICIENTS = 2**26  # terms × classes
MOST_WHITENED = 2048  # terms
MOST_COVARIED = 2048  # terms × classes, for standard errors
MOST_SUMMED = 1024  # terms × classes, for a Hessian that is summed at each step
SAMPLE_ROWS, SAMPLE_SHARE, ROWS_EACH = 2**13, 1 / 16, 16  # the last, for each coefficient
SAMPLE_STEPS = 8
# The relative distances to aim for: with exact Hessians, without, and on a sample.
EXACT_TOL, TOL, SAMPLE_TOL = 1e-10, 2e-7, 0.1
ASSUMED_CURVATURE = {True: 0.1, False: 1e-3}  # of the typical, by whether z is whitened


class ClassMinimum(NamedTuple):
    estimate: Estimate
    objective: ClassObjective
    z: Floats
    inverse: Floats | None  # of the mean loss's Hessian in z, if there are standard errors


def class_minimum(
    dataset: Dataset, wanted: Specification, theta0: Floats | None, extent: Extent
) -> ClassMinimum:
    p, classes = wanted.terms.count, len(dataset.source.reading.classes)
    if p * classes > MOST_COEFFICIENTS:
        raise DataError(
            f"{p:,} terms and {classes:,} classes make {p * classes:,} coefficients, and the limit "
            f"is {MOST_COEFFICIENTS:,}"
        )
    diagonal_suits = wanted.l2 and p > FEW_TERMS and isinstance(dataset.sample(1).X, Compact)
    whitens = p <= MOST_WHITENED and not (wanted.l1 or diagonal_suits)
    problem = LargeProblem.of(dataset, wanted, factored=whitens)
    return _Descent(problem, classes, extent).minimum(theta0)


@dataclass(frozen=True)
class _Descent:
    problem: LargeProblem
    classes: int
    extent: Extent

    @cached_property
    def dataset(self) -> Dataset:
        rows = self.problem.passes.dataset
        return rows.resized(rows.width + 2 * self.classes, len(self.problem.sizes) * self.classes)

    @cached_property
    def shares(self) -> Floats:
        """Of the weight, for each class."""
        found = self.dataset.reduce(passes.class_weights, self.problem.design, classes=self.classes)
        for k in np.flatnonzero(found == 0)[:1]:
            label = self.dataset.source.reading.classes[k]
            raise DataError(f"every row of class {label!r} has weight 0: leave those rows out")
        return np.asarray(found / found.sum())

    @property
    def curvature(self) -> float:
        """A typical class's, at the start."""
        return float((self.shares * (1 - self.shares)).mean())

    @cached_property
    def dependence(self) -> dependence.Dependence:
        problem, gram = self.problem, self.problem.gram
        if problem.penalised:
            return dependence.unexamined(problem)
        if not isinstance(gram, Arrow):
            return matrix_free(problem, MOST_PRODUCTS).dependence
        factor = gram.factor(problem.used)
        if not (found := dependence.by_factor(problem, factor)):
            term = int(np.flatnonzero(problem.slots == factor.dropped[0])[0])
            name = problem.design.terms.name(term, self.dataset.source.columns)
            raise DataError(
                f"{name!r} depends on the other terms to over 5 digits, but not exactly, which the "
                "multinomial loss cannot resolve: leave it out, or add a penalty such as l2=1e-4"
            )
        return found

    @cached_property
    def objective(self) -> ClassObjective:
        problem, free, rows = self.problem, self.dependence.free, self.dataset
        if isinstance(problem.gram, Arrow):
            coordinates = whitened(problem, problem.gram, free, self.curvature)
        else:
            coordinates = scaled(problem, free)
        count, sample = len(coordinates.free) * self.classes, None
        if count <= MOST_SUMMED:
            size = max(SAMPLE_ROWS, ROWS_EACH * count)
            sample = rows if problem.sums.rows <= 2 * size else rows.of(rows.sample(size))
            sample = sample if sample is rows or weight_of(sample, problem) else None
        return ClassObjective(problem, coordinates, rows, problem.weight, sample)

    @cached_property
    def free(self) -> Bools:
        return self.objective.coordinates.free.repeat(self.classes, axis=0)

    def newton(self, objective: ClassObjective, tol: float) -> TruncatedNewton:
        problem, coordinates, l1 = self.problem, objective.coordinates, self.problem.wanted.l1
        lasso = (l1 * problem.metric / problem.sizes).repeat(self.classes, axis=0) if l1 else None
        least_ridge = coordinates.ridge[1:][coordinates.free[1:]].min(initial=self.curvature)
        settings = Settings(
            sizes=np.ones((1, 1)),
            free=self.free,
            lasso=lasso,
            unit=np.ones(1),
            assumed=ASSUMED_CURVATURE[coordinates.variances is not None] * self.curvature,
            known=least_ridge,
            tol=tol,
            near=CONVERGED,
            quadratic=False,
            steady=True,
        )
        return TruncatedNewton(objective.evaluate, objective, settings)

    def cost(self, z: Floats, local: Local) -> float:
        """`local` holds all but l1."""
        lasso = self.newton(self.objective, 0).settings.lasso
        return float(local.value + (0 if lasso is None else (lasso * abs(z)).sum()))

    def start(self, theta0: Floats | None) -> tuple[Floats, Local]:
        """θ₀ if there is one. Else the fit of a sample, if it beats the classes' shares."""
        objective, rows = self.objective, self.dataset
        z = np.zeros((len(objective.coordinates.free), self.classes))
        if theta0 is not None:
            z = objective.coordinates.factor @ self.problem.beta(theta0)
        elif self.extent.steps != 0:
            z[0] = np.log(self.shares) * self.problem.design.intercept
        z = objective.centred(z)
        size = int(max(SAMPLE_ROWS, SAMPLE_SHARE * rows.rows_at_hand))
        worth = rows.rows_at_hand >= 4 * size and size >= ROWS_EACH / 2 * len(z)
        if theta0 is None and self.extent.steps != 0 and worth:
            sample = rows.of(rows.sample(size))
            if weight := weight_of(sample, self.problem):
                on_sample = replace(objective, dataset=sample, weight=weight, sample=None)
                newton = self.newton(on_sample, SAMPLE_TOL)
                first = newton.init(z)
                *_, end = first, *solver.iterate(newton, first, SAMPLE_STEPS)
                local = objective.evaluate(end.beta)
                if self.cost(end.beta, local) < -self.shares @ np.log(self.shares):
                    return end.beta, local
        return z, objective.evaluate(z)

    def states(self, theta0: Floats | None) -> Iterator[State]:
        """At the start, and after each step that is kept."""
        objective = self.objective
        newton = self.newton(objective, EXACT_TOL if objective.sample is self.dataset else TOL)
        yield (before := newton.start(*self.start(theta0)))
        for count, state in enumerate(solver.iterate(newton, before, STEP_LIMIT), 1):
            if state.steps > before.steps:
                yield state
                if separation.is_due(count) and state.error > before.error / 10:
                    self.refuse_separation(state.beta, state.beta - before.beta)
            if state.products > MOST_PRODUCTS:
                return
            before = state

    def refuse_separation(self, z: Floats, step: Floats) -> None:
        problem, rows, loss = self.problem, self.dataset, self.problem.wanted.loss
        if problem.penalised:
            return
        if self.level_at_fault:
            raise DataError(self.level_at_fault)
        for direction in map(self.objective.beta, (z, step)):
            sums = rows.reduce(passes.opposition, problem.design, direction)
            unopposed = (sums.against <= separation.UNOPPOSED * sums.moved) & (sums.moved > 0)
            for k in np.flatnonzero(unopposed)[:1]:
                one = [k] if k < self.classes and not unopposed[-1] else slice(None)
                sizes = (abs(direction[:, one]).max(axis=1) * problem.sizes[:, 0])[problem.slots]
                label = rows.source.reading.classes[k] if isinstance(one, list) else None
                names = problem.design.terms.names(rows.source.names)
                raise DataError(separation.explained(loss, names, sizes, label))

    @cached_property
    def level_at_fault(self) -> str | None:
        return separation.level_at_fault(
            self.dataset, self.problem.design, self.problem.wanted.loss
        )

    def theta(self, beta: Floats) -> Floats:
        """Without a penalty, the first class is the reference. With one, intercepts sum to 0."""
        theta = self.problem.theta(beta)
        if self.problem.penalised and self.problem.design.intercept:
            theta[0] -= theta[0].mean()
        return theta if self.problem.penalised else theta - theta[:, :1]

    def minimum(self, theta0: Floats | None) -> ClassMinimum:
        problem, objective, (limit, every) = self.problem, self.objective, self.extent
        costs: list[float] = []
        path: list[Floats] = []

        def record(z: Floats, cost: float) -> None:
            if every and len(costs) % every == 0:
                path.append(self.theta(objective.beta(z)))
            costs.append(cost)

        if theta0 is None and limit != 0:
            record(np.zeros(self.free.shape), math.log(self.classes))
        for end in self.states(theta0):
            record(end.beta, self.cost(end.beta, end.local))
            if limit is not None and len(costs) > limit:
                break
        z, inverse = end.beta, None
        if end.error <= CONVERGED and not problem.penalised and len(z) <= MOST_COVARIED:
            exact = objective.sample is self.dataset
            dtype = np.float64 if exact else objective.coordinates.dtype
            inverse = inverse_of(objective.summed(self.dataset, z, dtype), self.free)(
                np.eye(len(z))
            )
            if limit is None:  # with the true Hessian at hand, a last step costs nothing
                z = z - inverse @ end.local.gradient
        beta = self.dependence.least_norm(objective.beta(z)) if limit != 0 else objective.beta(z)
        error = math.inf if beta is None else float(end.error)
        beta = objective.beta(z) if beta is None else beta
        estimate = Estimate(
            design=problem.design,
            beta=beta[problem.slots],
            theta=self.theta(beta),
            history=self.extent.history(np.array(costs), path),
            error=error,
            rank=self.dependence.rank,
            identified=self.dependence.identified[problem.slots],
            counts=Counts(int(problem.sums.rows), problem.weight, 0.0),
            statistics=self.statistics(costs[-1], *end.local.details),
        )
        return ClassMinimum(estimate, objective, z, inverse)

    def statistics(self, cost: float, loss: float, weight: float, missed: float) -> Statistics:
        r2 = share_explained(np.array([missed / weight]), np.array(self.classes * self.curvature))
        total = np.array([loss * self.problem.design.weight_scale])
        return Statistics(cost, r2, -total, 2 * total, self.shares)

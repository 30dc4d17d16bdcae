"""Python drives truncated Newton steps over passes, and keeps their history."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Floats
from gdjax.core import means, solver
from gdjax.core.narrowing import STAGE_LIMIT, Narrowing, Solved, Stage, by_truncated_newton
from gdjax.core.newton import STEP_LIMIT
from gdjax.core.truncated_newton import Local, Settings, State, TruncatedNewton
from gdjax.data.devices import float64_on
from gdjax.design.scaling import check_rows
from gdjax.errors import DataError
from gdjax.linalg.arrow import Arrow
from gdjax.solvers import separation, statistics
from gdjax.solvers.any_loss import NOT_FINITE
from gdjax.solvers.dispersion import with_dispersion
from gdjax.solvers.large.dependence import Dependence
from gdjax.solvers.large.hessians import Factored, MatrixFree
from gdjax.solvers.large.problem import SUM_ROUNDING, LargeProblem, survey_sample
from gdjax.solvers.problem import CONVERGED, Estimate, Extent, LossSums
from gdjax.solvers.whiten import LARGE_TABLE

REFINED_TOL = 1e-14  # the relative distance to aim for on the rows, where their sums fall short
GRID = 64  # a step along indicators that separate the rows is whole on a grid this fine


class Method(NamedTuple):
    hessian: Factored | MatrixFree
    dependence: Dependence
    least_curvature: float  # of the scaled columns, as far as it is known or assumed
    tol: float


@dataclass
class LargeDescent:
    problem: LargeProblem
    method: Method
    extent: Extent
    products: int
    costs: list[float] = field(default_factory=list)
    path: list[Floats] = field(default_factory=list)

    def run(self, theta0: Floats | None) -> State:
        problem, loss = self.problem, self.problem.wanted.loss
        start = problem.beta(np.zeros_like(self._zero_theta) if theta0 is None else theta0)
        if loss.quadratic:
            return self._least_squares(start, guessing=theta0 is None)
        if loss.likelihood and self.extent.steps != 0:
            self._refuse_separation(self._lone_columns())
        if loss.kinked and self.extent.steps != 0:
            return self._narrow(start, self._guess() if theta0 is None else start)
        if theta0 is None and self.extent.steps != 0:
            guess = self._guess()
            first = self._on_rows(guess)
            self._record(start, first.details.loss_at_zero / first.details.weight)
            return self._descend(self._on_rows, guess, self.method.tol, first)
        return self._descend(self._on_rows, start, self.method.tol)

    @property
    def _zero_theta(self) -> Floats:
        return np.zeros(self.problem.design.offset[self.problem.design.first :].shape)

    # The smooth part of J. For the squared loss it is of the scaled targets, and a point's
    # details are the mean squared residuals. For any other they are its `LossSums`.

    def _penalised(self, beta: Floats, local: Local) -> Local:
        if self.problem.ridge is None:
            return local
        pull = self.problem.ridge @ beta
        return local._replace(
            value=local.value + (beta * pull).sum() / 2, gradient=local.gradient + pull
        )

    def _squared(self, beta: Floats, squares: Floats, downhill: Floats) -> Local:
        local = Local(squares.sum() / 2, -downhill, self.problem.gram, squares.clip(0))
        return self._penalised(beta, local)

    def _on_table(self, beta: Floats) -> Local:
        problem = self.problem
        cross, gram = np.asarray(problem.sums.downhill) / problem.weight, problem.gram
        downhill = cross - gram @ beta if isinstance(gram, Arrow) else cross
        squares = problem.sums.squares / problem.weight - (beta * (cross + downhill)).sum(axis=0)
        return self._squared(beta, squares, downhill)

    def _on_rows(self, beta: Floats, width: float | None = None) -> Local:
        problem, weight = self.problem, self.problem.weight
        if problem.wanted.loss.quadratic:
            if not beta.any():
                return self._on_table(beta)
            squares = problem.passes.squares(beta)
            return self._squared(
                beta, *(np.asarray(s) / weight for s in (squares.squares, squares.downhill))
            )
        loss = problem.wanted.loss.smoothed(width)
        found, rows = problem.passes.derivatives(beta, self._mean_y, loss)
        sums, hessian = (
            LossSums(*found.of_loss),
            problem.passes.hessian(found.products, weight, rows),
        )
        if sums.outside:
            check_rows(problem.passes.dataset, problem.wanted.loss)
        return self._penalised(
            beta, Local(sums.loss / weight, found.gradient / weight, hessian, sums)
        )

    @cached_property
    def _mean_y(self) -> Floats:
        return np.asarray(self.problem.sums.downhill[0, 0] / self.problem.weight)

    @cached_property
    def _variances(self) -> Floats:
        """Of the scaled targets, about 0 if there is no intercept."""
        problem = self.problem
        centres = problem.sums.downhill[0] / problem.weight * problem.design.intercept
        return np.asarray(problem.sums.squares / problem.weight - centres**2).clip(0)

    def _least_squares(self, start: Floats, guessing: bool) -> State:
        if guessing and self.extent.steps != 0:  # β = 0 is near the mean of y, and needs no pass
            self._record(start, self._constant_cost(start))
            start = 0 * start
        if not isinstance(self.problem.gram, Arrow):
            return self._descend(self._on_rows, start, self.method.tol)
        end = self._descend(self._on_table, start, self.method.tol)
        if end.status != solver.CONVERGED or self._table_suffices(end):
            return end
        self._forget_last()
        return self._descend(self._on_rows, end.beta, REFINED_TOL)

    def _constant_cost(self, beta: Floats) -> float:
        """Of the squared loss, where only the constant has a coefficient."""
        problem, level = self.problem, beta[0]
        mean, square = (
            problem.sums.downhill[0] / problem.weight,
            problem.sums.squares / problem.weight,
        )
        return float(
            ((square - 2 * level * mean + level**2) * problem.design.targets.scale**2).sum() / 2
        )

    def _table_suffices(self, end: State) -> bool:
        """Whether the rounding of its sums is lost in the standard errors and in the residuals."""
        problem, residual = self.problem, end.local.details
        squares = problem.gram.diagonal @ end.beta**2 + problem.sums.squares / problem.weight
        slip = SUM_ROUNDING * np.sqrt(squares / self.method.least_curvature)
        by_errors = slip <= LARGE_TABLE.of_stderr * np.sqrt(residual / problem.sums.rows)
        return bool((by_errors & (SUM_ROUNDING * squares <= LARGE_TABLE.residual * residual)).all())

    def _guess(self) -> Floats:
        """The best of the constants that suit the usual losses: 0, the mean of y, and its log."""
        guess, mean = np.zeros_like(self.problem.sizes), self._mean_y[()]
        if self.problem.design.intercept:
            sample = survey_sample(self.problem.passes.dataset)
            given = np.asarray([] if sample.offset is None else sample.offset, float)
            offsets = given[np.isfinite(given)] if np.isfinite(given).any() else np.zeros(1)
            levels = means.levels(mean, np.zeros(1))
            with float64_on():
                costs = np.asarray(self.problem.wanted.loss(levels, np.full(3, mean)))  # type: ignore[arg-type]
            guess[0] = means.levels(mean, offsets)[np.nan_to_num(costs, nan=np.inf).argmin()]
        return guess

    def _settings(self, tol: float, first: Local) -> Settings:
        problem, wanted = self.problem, self.problem.wanted
        free, scale = self.method.dependence.free[:, None], problem.design.targets.scale[None]
        unit = np.ones(1) if wanted.loss.linked else np.sqrt(self._variances)
        typical = float(first.curvature.diagonal[0]) or 1.0
        ridge = wanted.l2 * (problem.metric / problem.sizes)[1:][free[1:]] ** 2
        return Settings(
            sizes=problem.sizes,
            free=free,
            lasso=wanted.l1 * problem.metric / scale if wanted.l1 else None,
            unit=np.where(unit > 0, unit, 1),
            assumed=self.method.least_curvature * typical,
            known=0.0 if isinstance(problem.gram, Arrow) else ridge.min(initial=typical),
            tol=tol,
            near=CONVERGED,
            quadratic=wanted.loss.quadratic,
            steady=bool(wanted.loss.quadratic or wanted.loss.likelihood),
        )

    def _descend(
        self,
        evaluate: Callable[[Floats], Local],
        beta: Floats,
        tol: float,
        first: Local | None = None,
    ) -> State:
        first = first or evaluate(beta)
        newton = TruncatedNewton(evaluate, self.method.hessian, self._settings(tol, first))
        state = newton.start(beta, first)
        if state.status == solver.DIVERGED:
            check_rows(self.problem.passes.dataset, self.problem.wanted.loss)
            raise DataError(NOT_FINITE)
        self._record(beta, self._cost(state))
        for count in range(1, STEP_LIMIT + 1):
            limit = self.extent.steps
            spent = state.products > self.products or (
                limit is not None and len(self.costs) > limit
            )
            if spent or state.status != solver.RUNNING:
                break
            before, state = state, newton.step(state)
            if state.steps == before.steps:
                continue
            self._record(state.beta, self._cost(state))
            if separation.is_due(count) and state.error > before.error / 10:
                step = state.beta - before.beta
                whole = np.rint(GRID * step / abs(step).max())
                self._refuse_separation(np.hstack([state.beta, step, whole]))
        return state

    def _narrow(self, start: Floats, guess: Floats) -> State:
        """For a loss with a kink. The stages of its smoothing count as one step."""
        settings = self._settings(0.0, first := self._on_rows(start))
        newton = TruncatedNewton(self._on_rows, self.method.hessian, settings)
        self._record(start, self._cost(newton.start(start, first)))

        def minimise(stage: Stage, beta: Floats) -> Solved:
            smooth = newton._replace(evaluate=partial(self._on_rows, width=stage.width))
            return by_truncated_newton(smooth, stage, beta, STEP_LIMIT, self.products)

        narrowing = Narrowing(minimise, first.details.rows, settings.unit[0])
        path = narrowing.init(guess, np.float64(0), np.float64(self._cost(newton.init(guess))))
        *_, path = solver.iterate(narrowing, path, STAGE_LIMIT)
        end = newton.init(path.point)
        self._record(end.beta, self._cost(end))
        return end._replace(error=0.0 if path.status == solver.CONVERGED else math.inf)

    def _cost(self, state: State) -> float:
        """J in the user's units."""
        problem, wanted, details = self.problem, self.problem.wanted, state.local.details
        scale = problem.design.targets.scale
        loss = (
            (details * scale**2).sum() / 2
            if wanted.loss.quadratic
            else details.loss / details.weight
        )
        if not problem.penalised:
            return float(loss)
        penalty = wanted.penalty_with(problem.metric)
        return float(loss + penalty.value(problem.unshift @ state.beta * scale))

    def _record(self, beta: Floats, cost: float) -> None:
        every = self.extent.record_every
        if every and len(self.costs) % every == 0:
            self.path.append(self.problem.theta(beta))
        self.costs.append(float(cost))

    def _forget_last(self) -> None:
        self.costs.pop()
        every = self.extent.record_every
        if every and len(self.costs) % every == 0:
            self.path.pop()

    def _lone_columns(self) -> Floats:
        """A direction along all the columns whose rows have y at one end of its range."""
        problem, (low, high) = self.problem, self.problem.wanted.loss.domain
        cross, means = problem.sums.downhill[:, 0] / problem.weight, problem.means
        at_high, at_low = np.abs(cross - np.outer([high, low], means)) <= SUM_ROUNDING * means
        ends = np.where(at_high, 1.0, 0.0) - np.where(at_low, 1.0, 0.0)
        return np.asarray((ends * problem.used)[:, None])

    def _refuse_separation(self, directions: Floats) -> None:
        """A penalty leaves only the intercept free to grow."""
        problem, design, loss = self.problem, self.problem.design, self.problem.wanted.loss
        directions = directions[problem.slots]
        if problem.penalised:
            directions[1:] = 0
        if not (loss.likelihood and directions.any()):
            return
        dataset = problem.passes.dataset
        for direction in directions.T[separation.separates(dataset, design, loss, directions)]:
            check_rows(dataset, loss)
            sizes = abs(direction) * np.sqrt(problem.gram.diagonal[problem.slots])
            names = design.terms.names(dataset.source.names)
            level = separation.level_at_fault(dataset, design, loss)
            raise DataError(level or separation.explained(loss, names, sizes))

    def estimate(self, end: State) -> Estimate:
        problem, design, found = self.problem, self.problem.design, self.method.dependence
        sums, details, cost = problem.sums, end.local.details, self.costs[-1]
        counts = statistics.Counts(int(sums.rows), problem.weight, float(sums.log_weight))
        if problem.wanted.loss.quadratic:
            r2 = statistics.share_explained(details, self._variances)
            figures = statistics.of_squares(cost, r2, details, design, counts)
        else:
            excess = details.excess if problem.wanted.loss.likelihood else math.nan
            figures = details.statistics(
                cost, details.missed_squared, excess, design.weight_scale, self._mean_y
            )
            rows = problem.passes.dataset, design, problem.wanted.loss
            figures = with_dispersion(figures, details, found.rank, *rows)
        return Estimate(
            design=design,
            beta=end.beta[problem.slots],
            theta=problem.theta(end.beta),
            history=self.extent.history(np.array(self.costs), self.path),
            error=end.error,
            rank=found.rank,
            identified=found.identified[problem.slots],
            counts=counts,
            statistics=figures,
        )

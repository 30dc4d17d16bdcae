"""Python drives Newton's step, with a pass over the rows for each, and watches for separation."""

import math
from typing import NamedTuple

import jax
import numpy as np

from gdjax.arrays import Floats
from gdjax.core import solver
from gdjax.core.narrowing import Stage
from gdjax.core.newton import (
    STEP_LIMIT,
    Newton,
    NewtonState,
    QuadraticModel,
    Settings,
    advance,
    first_state,
)
from gdjax.core.preconditioned import Point
from gdjax.linalg.double_double import rounded
from gdjax.solvers import separation
from gdjax.solvers.compiled import on_host
from gdjax.solvers.evaluate import Evaluation, Evaluator


class _HostNewton(Newton):
    """The pass is made from Python, and the rest of the step is compiled."""

    def step(self, state: NewtonState) -> NewtonState:
        found = self.evaluate(state.trial, state.needs_hessian)
        return on_host(advance, len(state.point.theta), self.settings, state, found)


class Start(NamedTuple):
    cost: float
    point: Point
    evaluation: Evaluation


class Run(NamedTuple):
    points: list[Point]
    costs: list[float]
    evaluation: Evaluation  # of the last point that was evaluated and kept
    error: float
    separating: Floats | None  # a β along which the cost falls for ever
    status: int


def evaluated(evaluate: Evaluator, point: Point, second: bool) -> Start:
    at = evaluate.problem.coordinates.coefficients(point)
    evaluation = evaluate(at.beta, second)
    return Start(evaluation.loss + evaluate.problem.penalty_at(at), point, evaluation)


def descend(
    evaluate: Evaluator,
    start: Start,
    unit: float,
    tol: float,
    hessian: Floats | None = None,
    estimates: bool = False,
    stage: Stage | None = None,
) -> Run:
    """`hessian` is an estimate, which serves if the start has none."""
    coordinates, kept, latest = evaluate.problem.coordinates, start.evaluation, start.evaluation
    penalty, into = coordinates.penalty, coordinates.z.T

    def turned(hessian: Floats | None) -> Floats:
        if hessian is None:
            return np.zeros((len(into), len(into)))
        return hessian if penalty.l2 is None else into @ hessian @ into.T

    def model(found: Evaluation) -> QuadraticModel:
        return QuadraticModel._make([found.loss, into @ found.gradient, turned(found.hessian)])

    def on_rows(point: Point, second: jax.Array) -> QuadraticModel:
        nonlocal latest
        latest = evaluate(coordinates.coefficients(point).beta, bool(second))
        return model(latest)

    bounded = penalty.applies or stage is not None
    settings = Settings(coordinates.preconditioner, penalty, unit, tol, bounded, estimates, stage)
    newton = _HostNewton(on_rows, settings)
    terms, estimate = len(start.point.theta), None if hessian is None else turned(hessian)
    state = on_host(first_state, terms, settings, start.point, estimate)
    state = on_host(advance, terms, settings, state, model(start.evaluation))
    points, costs = [start.point], [start.cost]
    for count, after in enumerate(solver.iterate(newton, state, STEP_LIMIT), 1):
        if after.model.value == latest.loss:
            kept = latest
        if after.steps - (after.status == solver.CONVERGED) > state.steps:
            points.append(state.trial)
            costs.append(latest.loss + float(penalty.value(state.trial.theta)))
        state = after
        due = state.slow and separation.is_due(count)
        if due and (separating := _separating(evaluate, state)) is not None:
            return Run(points, costs, kept, math.inf, separating, solver.DIVERGED)
    if state.status == solver.CONVERGED:
        points, costs = [*points, state.point], [*costs, float(state.cost)]
    return Run(points, costs, kept, float(state.error), None, int(state.status))


def _separating(evaluate: Evaluator, state: NewtonState) -> Floats | None:
    """θ or its step, if J falls for ever along it. A penalty leaves only the intercept free."""
    problem = evaluate.problem
    if not problem.loss.likelihood:
        return None
    here, there = (problem.coordinates.coefficients(at).beta for at in (state.point, state.trial))
    directions = np.hstack([rounded(here), rounded(there + -here)])
    if problem.penalty.applies:
        directions[1:] = 0
    separating = separation.separates(evaluate.dataset, problem.design, problem.loss, directions)
    found = directions[:, separating]
    return found[:, :1] if found.size else None


def why_no_minimum(evaluate: Evaluator, direction: Floats) -> str:
    problem = evaluate.problem
    names = problem.design.terms.names(evaluate.dataset.source.names)
    sizes = abs(direction[:, 0]) * np.linalg.norm(problem.whitening.factor, axis=0)
    return separation.explained(problem.loss, names, sizes)

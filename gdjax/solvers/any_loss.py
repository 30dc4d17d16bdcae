"""The minimum for any loss but the squared: where to start Newton's steps, and what they found.

A sample is fitted first. It gives the start and an estimate of the Hessian, so few passes remain.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.core import means
from gdjax.core.losses import expected as expected_loss
from gdjax.core.preconditioned import Point
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import combine
from gdjax.design.scaling import first_fault, survey_all
from gdjax.errors import DataError
from gdjax.linalg.double_double import Precise, rounded
from gdjax.solvers import continuation
from gdjax.solvers.coordinates import Coefficients
from gdjax.solvers.dispersion import with_dispersion
from gdjax.solvers.evaluate import Evaluator, differentiate
from gdjax.solvers.host_newton import Run, descend, evaluated, why_no_minimum
from gdjax.solvers.kinked import kinked_run
from gdjax.solvers.problem import CONVERGED, Minimum, Problem, Specification
from gdjax.solvers.statistics import Statistics

WARM_START_ROWS = 2**14
USEFUL_ROWS = WARM_START_ROWS // 4  # a smaller sample is not worth fitting
SAMPLE_CELLS = 2**21  # up to this, a sample grows to a 32nd of the rows
MANY_ROWS = 2**15  # above which passes are worth saving
# The relative length of the last step, which squares the error: on few rows, many, and a sample.
TOL, MANY_ROWS_TOL, SAMPLE_TOL = 1e-10, 2e-6, 1e-2
WORST_CONDITION = 1e7  # of a Hessian in a sample's coordinates; beyond it they do not suit the rows
SAME_COST = 1e-9  # the relative difference within which two starts are equally good
NOT_FINITE = "the loss is NaN or infinite at the start: check it, or give another theta0"


def any_loss_minimum(
    dataset: Dataset, specification: Specification, theta0: Floats | None
) -> Minimum:
    terms, loss = specification.terms, specification.loss
    share = min(dataset.rows_at_hand // 32, SAMPLE_CELLS // terms.count)
    sample = dataset.sample(max(WARM_START_ROWS, 16 * terms.count, share))
    if first_fault(sample, dataset.source, loss):
        survey_all(dataset, loss)  # raises, with the row's true number
    sample = sample if sample.weights is None else sample.take(sample.weights != 0)

    # Where a sample has full rank so have all the rows, and whitening by it saves a pass.
    plain = terms.degree < 2 and not specification.standardize and not loss.kinked
    if plain and len(sample.X) >= USEFUL_ROWS:
        evaluate = Evaluator(dataset, Problem.of(dataset.of(sample), specification))
        if evaluate.problem.whitening.identified.all() and not evaluate.whitens_rows:
            run = _minimise(evaluate, sample, theta0)
            if run.separating is not None or _condition(run.evaluation.hessian) < WORST_CONDITION:
                return _minimum(evaluate, run, theta0)
    evaluate = Evaluator(dataset, Problem.of(dataset, specification))
    return _minimum(evaluate, _minimise(evaluate, sample, theta0), theta0)


def _condition(hessian: Floats | None) -> float:
    """With the diagonal scaled to 1. It is 0 for a Hessian that no coordinates make positive."""
    if hessian is None or not (hessian.diagonal() > 0).all():
        return 0
    sizes = np.sqrt(hessian.diagonal())
    return float(1 / np.linalg.eigvalsh(hessian / sizes / sizes[:, None]).min(initial=1))


def _minimise(evaluate: Evaluator, sample: Block, theta0: Floats | None) -> Run:
    dataset, problem = evaluate.dataset, evaluate.problem
    design, coordinates = problem.design, problem.coordinates
    y = sample.y.astype(float) if len(sample.y) and not problem.loss.linked else np.zeros(1)
    distances = abs(y - np.median(y))
    unit = float(np.median(distances) or distances.mean()) or 1.0
    on_sample = replace(evaluate, dataset=dataset.of(sample)) if len(sample.X) else evaluate

    tau0 = np.zeros_like(problem.gram.cross) if theta0 is None else design.tau_of(theta0)
    points = [coordinates.point(design.beta(tau0, problem.whitening.slices))]
    hessian, expected, stretches = None, math.inf, []
    if theta0 is None:
        betas = _guesses(problem, sample)
        guesses = [evaluated(on_sample, coordinates.point(beta), False) for beta in betas]
        if guesses := [guess for guess in guesses if guess.evaluation.finite]:
            expected, point, _ = min(guesses, key=lambda guess: guess.cost)
            points = [point, *points]
        if problem.loss.kinked:
            large = len(sample.X) >= USEFUL_ROWS and dataset.rows_at_hand >= 2 * MANY_ROWS
            return kinked_run(evaluate, on_sample if large else None, points[0], unit)
        if guesses and not problem.loss.linked:
            stretches = continuation.stretches(evaluated(on_sample, point, True).evaluation.sums)
        if stretches:
            points = [
                continuation.follow(partial(_stage, evaluate, unit), point, stretches),
                *points,
            ]
        elif guesses and len(sample.X) >= USEFUL_ROWS:
            run = descend(on_sample, evaluated(on_sample, point, True), unit, SAMPLE_TOL)
            if run.error < math.inf:
                run = _on_more_rows(evaluate, run, unit)
                points, hessian = [run.points[-1], *points], run.evaluation.hessian

    elif problem.loss.kinked:
        start, run = (
            evaluated(evaluate, points[0], False),
            kinked_run(evaluate, None, points[0], unit),
        )
        return run._replace(points=[start.point, *run.points], costs=[start.cost, *run.costs])

    best = None
    for point in points:  # a row outside the sample may make its fit a poor start
        start = evaluated(evaluate, point, hessian is None)
        if start.evaluation.sums.outside or not start.evaluation.finite:
            survey_all(dataset, problem.loss)
        elif best is None or start.cost < best.cost:
            best = start
        if best and best.cost <= expected + SAME_COST * abs(expected):
            break
    if best is None:
        raise _not_finite(evaluate, coordinates.coefficients(points[-1]).beta)
    if hessian is None or (rows := best.evaluation.sums.rows) < MANY_ROWS:
        run = descend(evaluate, best, unit, TOL, hessian)
    else:  # rows that must be read again cost more than a Hessian does
        run = descend(evaluate, best, unit, MANY_ROWS_TOL, hessian, rows <= dataset.rows_at_hand)
    if run.error > CONVERGED and (problem.loss.delta or stretches) and not problem.penalty.applies:
        distance = continuation.distance_to_flat_minimum(run.evaluation)
        return run._replace(error=distance / max(float(np.linalg.norm(run.points[-1].z[1:])), unit))
    return run


def _on_more_rows(evaluate: Evaluator, run: Run, unit: float) -> Run:
    """An accelerator can afford a far larger sample, whose better Hessian saves whole passes."""
    if (thinned := evaluate.dataset.thinned()) is None:
        return run
    evaluate = replace(evaluate, dataset=thinned)
    if not (start := evaluated(evaluate, run.points[-1], True)).evaluation.finite:
        return run
    closer = descend(evaluate, start, unit, SAMPLE_TOL)
    return closer if closer.error < math.inf else run


def _stage(evaluate: Evaluator, unit: float, stretch: float, point: Point) -> Point:
    evaluate = replace(evaluate, stretch=stretch)
    start = evaluated(evaluate, point, True)
    return descend(evaluate, start, unit, TOL).points[-1] if start.evaluation.finite else point


def _guesses(problem: Problem, sample: Block) -> list[Floats]:
    """Starts for β that suit the usual losses: constants, and least squares."""
    cross, whitener = problem.gram.cross, rounded(problem.whitening.whitener)
    ones = np.eye(len(whitener), 1)
    if not problem.design.intercept:  # the terms may still add up to a constant
        ones = whitener @ (whitener.T @ problem.gram.square[:, :1])
    offsets = np.zeros(1) if sample.offset is None or not len(sample.X) else sample.offset
    levels = means.levels(cross[0, 0], np.asarray(offsets, float))
    betas = [level * ones for level in levels[np.isfinite(levels)]]
    if not problem.loss.likelihood:
        betas.append(whitener @ (whitener.T @ cross) + levels[0] * ones)
    return betas


def _not_finite(evaluate: Evaluator, beta: Precise) -> DataError:
    def inspect(block: Block) -> Bools:
        block = block._replace(weights=None if block.weights is None else 1.0 * (block.weights > 0))
        h = combine(evaluate.problem.design.expand(block.X), beta, 0)[0]
        found = differentiate(h, block, evaluate.pivot, evaluate.problem.loss, True)
        return np.asarray(np.isfinite(np.asarray(found.scores + found.curvatures)))

    seen = 0
    for finite in evaluate.dataset.scan(inspect):
        if not finite.all():
            return DataError(
                f"row {seen + finite.argmin()}: the gradient of the loss is NaN or infinite at the "
                "start. Look for a sqrt, log or division in the loss, even in a branch of `where` "
                "that is not taken, or give another theta0"
            )
        seen += len(finite)
    return DataError(NOT_FINITE)


def _minimum(evaluate: Evaluator, run: Run, theta0: Floats | None) -> Minimum:
    problem = replace(evaluate.problem, dataset=evaluate.dataset)
    loss, scale = problem.loss, problem.design.weight_scale
    iterates = [evaluate.problem.coordinates.coefficients(point) for point in run.points]
    costs, end = run.costs, iterates[-1]
    last = run.evaluation if run.evaluation.hessian is not None else evaluate(end.beta, True)
    sums, rank, fisher = last.sums, problem.whitening.rank, None
    if loss.dispersion:
        fisher = replace(evaluate, loss=expected_loss(loss))(end.beta, True)
        sums = sums._replace(pearson=fisher.sums.pearson)
    if theta0 is None and iterates[0].z.any():
        zero = Coefficients(0 * end.z, 0 * end.tau, 0 * end.tau)
        iterates, costs = [zero, *iterates], [sums.loss_at_zero / sums.weight, *costs]

    def statistics(at: Coefficients) -> Statistics:
        found = last if at is end else evaluate(at.beta, True)
        excess = math.nan
        if loss.likelihood:  # the last step was too short to be evaluated, but may still count
            move = problem.whitening.factor @ rounded(at.beta + -found.beta)
            change = np.vdot(found.gradient + np.asarray(found.hessian) @ move / 2, move)
            excess = max(found.sums.excess + change * sums.weight, 0)
        cost = costs[-1] if at is end else found.loss + problem.penalty_at(at)
        own = fisher.sums if fisher and at is end else found.sums
        figures = sums.statistics(cost, own.missed_squared, excess, scale, evaluate.pivot)
        return with_dispersion(figures, own, rank, problem.dataset, problem.design, loss)

    return Minimum(
        problem,
        iterates,
        costs,
        run.error,
        int(sums.rows),
        float(sums.weight),
        last.hessian,
        np.sqrt([sums.variance(loss, scale, rank)]),
        statistics,
        None if run.separating is None else why_no_minimum(evaluate, run.separating),
        sums,
        fisher.hessian if fisher else None,
    )

"""The minimum for any loss: fit a sample first, so that few passes over all the rows remain."""

import math
from dataclasses import replace

import jax
import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.core.losses import Loss
from gdjax.core.objective import total_loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.devices import float64_on
from gdjax.design.design import combine
from gdjax.design.scaling import first_fault, survey_all
from gdjax.design.terms import Terms
from gdjax.errors import DataError
from gdjax.linalg.double_double import dot, rounded
from gdjax.model.options import Options
from gdjax.solvers.evaluate import Measure, Surface, differentiate
from gdjax.solvers.gram import Gram, compress
from gdjax.solvers.minimum import Minimum, Quality
from gdjax.solvers.newton import Outcome, Walk
from gdjax.solvers.penalty import Penalty
from gdjax.solvers.steps import Point
from gdjax.solvers.whiten import whiten

SAMPLE_ROWS = 2**14
MANY_ROWS = 2**15  # above which passes are worth saving
SAMPLE_CELLS = 2**21  # up to this, a sample grows to a 32nd of the rows


def general_minimum(dataset: Dataset, terms: Terms, options: Options) -> Minimum:
    loss = options.row_loss
    if len(dataset.source.targets) > 1:
        raise DataError(f"the {loss.name} loss takes one target, not {len(dataset.source.targets)}")
    with float64_on():
        column = np.zeros(8)
        jax.eval_shape(lambda h, y: total_loss(h, y, None, loss), column, column)
    share = min(dataset.rows_at_hand // 32, SAMPLE_CELLS // terms.count)
    sample = dataset.sample(max(SAMPLE_ROWS, 16 * terms.count, share))
    if first_fault(sample, dataset.source, loss):
        survey_all(dataset, loss)  # raises, with the row's true number
    sample = sample if sample.weights is None else sample.take(sample.weights != 0)

    # Where a sample has full rank so have all the rows, and its frame saves a pass.
    if terms.degree < 2 and not options.standardize and len(sample.X) >= SAMPLE_ROWS // 4:
        walk, gram = prepare(dataset.of(sample), sample, terms, options)
        if walk.surface.frame.identified.all() and not walk.surface.whiten_rows:
            walk = walk._replace(surface=replace(walk.surface, dataset=dataset))
            outcome = _solve(walk, gram, sample, options)
            if outcome.curvature.condition < 1e7 or outcome.curvature.condition == math.inf:
                return _minimum(walk, outcome, options)
    walk, gram = prepare(dataset, sample, terms, options)
    return _minimum(walk, _solve(walk, gram, sample, options), options)


def prepare(dataset: Dataset, sample: Block, terms: Terms, options: Options) -> tuple[Walk, Gram]:
    loss = options.row_loss
    gram = compress(dataset, terms, bool(options.intercept), loss)
    penalty = Penalty.of(dataset, gram, options.l2, options.l1, options.standardize)
    frame = whiten(dataset, gram, bool(penalty))
    pivot = np.asarray(gram.cross[0, 0])
    surface = Surface(dataset, gram.design, frame, loss, pivot, frame.cancelling(gram) > 300)
    y = sample.y.astype(float) if len(sample.y) and not loss.likelihood else np.zeros(1)
    unit = float(np.median(abs(y - np.median(y)))) or 1.0
    return Walk(surface, penalty, unit, tol=1e-10, thrifty=False), gram


def _solve(walk: Walk, gram: Gram, sample: Block, options: Options) -> Outcome:
    surface, design = walk.surface, gram.design
    tau0 = design.tau_of(options.start(len(gram.square), 1))
    starts = [_point(surface, design.beta(tau0, surface.frame.slices), bool(walk.penalty))]
    hessian, expected = None, math.inf
    if options.theta0 is None:
        on_sample = surface.dataset.of(sample) if len(sample.X) else surface.dataset
        trial = walk._replace(surface=replace(surface, dataset=on_sample), tol=1e-2)
        guesses = [(each, trial.surface.measure(each.beta, False)) for each in _guesses(walk, gram)]
        guesses = [guess for guess in guesses if guess[1].finite]
        if guesses:
            point, measure = min(guesses, key=lambda guess: walk.cost(*guess))
            starts, expected = [point, *starts], walk.cost(point, measure)
        if guesses and len(sample.X) >= SAMPLE_ROWS // 4:
            outcome = trial.descend(point, trial.surface.measure(point.beta, True), None)
            if outcome.error < math.inf:
                starts, hessian = [outcome.course[-1], *starts], outcome.measure.hessian

    best: tuple[Point, Measure] | None = None
    for point in starts:  # a row outside the sample may make its fit a poor start
        measure = surface.measure(point.beta, hessian is None)
        if measure.tally.outside or not measure.finite:
            survey_all(surface.dataset, surface.loss)
        elif best is None or walk.cost(point, measure) < walk.cost(*best):
            best = point, measure
        if best and walk.cost(*best) <= expected + 1e-9 * abs(expected):
            break
    if best is None:
        raise _not_finite(surface, starts[-1])
    if hessian is not None and (rows := best[1].tally.rows) >= MANY_ROWS:
        # The last step squares this error in θ. Rows that must be read cost more than a Hessian.
        walk = walk._replace(tol=2e-6, thrifty=rows <= surface.dataset.rows_at_hand)
    return walk.descend(*best, hessian)


def _point(surface: Surface, beta: Array, keep: bool = False) -> Point:
    """The model of least norm that predicts as β does, unless β itself is to be kept."""
    frame = surface.frame
    z = rounded(dot(frame.factor, beta, frame.slices))
    beta = beta if keep else dot(frame.matrix, z, frame.slices)
    return Point(z, beta, surface.design.tau(beta))


def _guesses(walk: Walk, gram: Gram) -> list[Point]:
    """Starts that suit the usual losses: constants, and least squares."""
    mean, matrix = gram.cross[0, 0], rounded(walk.surface.frame.matrix)
    constants = [0, mean, np.log(mean)] if gram.design.intercept and mean > 0 else [0]
    betas = [value * np.eye(len(matrix), 1) for value in constants]
    if not walk.surface.loss.likelihood:
        betas.append(matrix @ (matrix.T @ gram.cross))
    return [_point(walk.surface, beta) for beta in betas]


def _not_finite(surface: Surface, point: Point) -> DataError:
    def inspect(block: Block) -> Array:
        block = block._replace(weights=None if block.weights is None else 1.0 * (block.weights > 0))
        h = combine(surface.design.expand(block.X), point.beta, 0)[0]
        _, slope, curvature = differentiate(h, block, surface.pivot, surface.loss, True)
        return np.isfinite(slope + curvature)

    seen = 0
    for finite in surface.dataset.scan(inspect):
        if not finite.all():
            return DataError(
                f"row {seen + finite.argmin()}: the gradient of the loss is NaN or infinite at the "
                "start. Look for a sqrt, log or division in the loss, even in a branch of `where` "
                "that is not taken, or give another theta0"
            )
        seen += len(finite)
    return DataError("the loss is NaN or infinite at the start: check it, or give another theta0")


def _no_minimum(surface: Surface, direction: Array) -> DataError:
    design = surface.design
    names = design.terms.names(surface.dataset.source.names)
    sizes = abs(direction[:, 0]) * np.linalg.norm(surface.frame.factor, axis=0)
    leading = [
        repr(names[j]) for j in np.argsort(-sizes)[:4] if j and sizes[j] > 1e-6 * sizes.max()
    ]
    if not leading:
        return DataError(f"the {surface.loss.name} cost has no minimum: every y is the same")
    return DataError(
        f"the {surface.loss.name} cost has no minimum: the data is separable by "
        f"{', '.join(leading)}, so θ would grow for ever. Add a penalty such as l2=1e-4"
    )


def _minimum(walk: Walk, outcome: Outcome, options: Options) -> Minimum:
    surface, loss = walk.surface, walk.surface.loss
    if outcome.endless is not None:
        raise _no_minimum(surface, outcome.endless)
    course, costs, last = outcome.course, outcome.costs, outcome.measure
    last = last if last.hessian is not None else surface.measure(course[-1].beta, True)
    tally, rank = last.tally, surface.frame.rank
    if options.theta0 is None and course[0].z.any():
        zero = _point(surface, np.zeros_like(course[0].tau))
        course, costs = [zero, *course], [tally.loss_at_zero / tally.weight, *costs]

    def assess(point: Point) -> Quality:
        measure = last if point is course[-1] else surface.measure(point.beta, True)
        cost = costs[-1] if point is course[-1] else walk.cost(point, measure)
        mean_loss = cost - walk.penalty.cost(surface.design, point.tau)
        return Quality(cost, *_statistics(surface, loss, measure, mean_loss))

    # A loss that is not a likelihood has its scale estimated, as σ² is for the squared loss.
    variance = 1 / (tally.weight * surface.design.weight_scale)
    if not loss.likelihood:
        variance = tally.slope_squared / tally.curvature / max(1, tally.rows - rank)
    sizes = outcome.error, int(tally.rows), float(tally.weight)
    spread = outcome.curvature.upper, np.sqrt([variance])
    return Minimum(
        surface.design, surface.frame, walk.penalty, course, costs, *sizes, *spread, assess
    )


def _statistics(surface: Surface, loss: Loss, measure: Measure, mean_loss: float) -> list[Array]:
    tally, scale = measure.tally, surface.design.weight_scale
    total = tally.target_squared - tally.target**2 / tally.weight
    r2 = 1 - tally.missed_squared / total if total > 0 else float(tally.missed_squared == 0)
    summed = mean_loss * tally.weight if loss.likelihood else math.nan
    values = (r2, -(summed + tally.constant) * scale, 2 * (summed - tally.least) * scale)
    return [np.array([value]) for value in values]

"""Linear and polynomial regression in one call."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Floats
from gdjax.core.arguments import Schedule
from gdjax.core.losses import RowLoss
from gdjax.data.block import MOST_SPANNED, SPANNED_ROWS, Source, singly, spans_of
from gdjax.data.compact import Coded, densely
from gdjax.data.dataset import Dataset
from gdjax.design.terms import MOST_FACTORED, Degree, Terms
from gdjax.errors import ConvergenceWarning, DataError, RankWarning, warn
from gdjax.linalg.double_double import dot, rounded, widened
from gdjax.model.inference.classes import class_covariance
from gdjax.model.inference.covariance import Covariance
from gdjax.model.inference.durbin_watson import durbin_watson
from gdjax.model.inference.kinds import HAC, Kind
from gdjax.model.inference.large import large_covariance
from gdjax.model.inference.whitened import whitened_covariance
from gdjax.model.inputs import has_target_axis, opened, outputs_of
from gdjax.model.options import Options
from gdjax.model.predictor import Predictor
from gdjax.model.result import Fit
from gdjax.solvers.any_loss import any_loss_minimum
from gdjax.solvers.classes.descent import ClassMinimum, class_minimum
from gdjax.solvers.classes.plain_descent import ClassPlainDescent
from gdjax.solvers.coordinates import Coefficients
from gdjax.solvers.large.choice import cannot_compress, judged, large_estimate
from gdjax.solvers.large.minimum import Found
from gdjax.solvers.large.plain_descent import LargePlainDescent
from gdjax.solvers.least_squares import least_squares
from gdjax.solvers.plain_descent import PlainDescent
from gdjax.solvers.problem import CONVERGED, Estimate, Extent, Minimum, Problem, observations
from gdjax.solvers.separation import level_at_fault

USUAL_ERROR = 1e-9  # a least-squares θ with a greater relative error gets a warning
MOST_NAMED = 20  # dependent columns in a warning


def fit(
    X: Any,
    y: Any = None,
    *,
    formula: Any = None,
    features: Any = None,
    categorical: Any = None,
    degree: Degree = 1,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    loss: str | RowLoss = "squared",
    l2: float = 0.0,
    l1: float = 0.0,
    standardize: bool = False,
    cov: Any = "classical",
    learning_rate: float | Schedule | None = None,
    steps: int | None = None,
    tol: float | None = None,
    theta0: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    record_every: int | None = None,
    device: Any = None,
) -> Fit:
    """Minimise J(θ) = Σw·loss(h(x), y) / Σw + (l2 / 2)·‖θ₁…‖² + l1·‖θ₁…‖₁ by gradient descent.

    Args:
        X: an array (m,) or (m, n), which may be sparse; a data frame, path, glob or `File`; or a
            function that returns a fresh iterator of (X, y[, weights[, offset]]) batches.
        y: an array (m,) or (m, k), or the name or names of a table's target columns.
        formula: for a table, the target and the terms, as in "np.log(y) ~ x * group".
        features: a table's input columns; by default, all the others.
        categorical: a table's numeric columns to treat as categories.
        degree: for all numeric columns with their cross terms, or per column, as in {"hour": 3}.
        weights: one for each row, or the name of their column. Rows of weight 0 are left out.
        offset: a known part of each row's h, such as the log of an exposure; or its column's name.
        loss: "squared", "huber", `huber(delta)`, "logistic", "multinomial", "poisson", "gamma",
            `tweedie(power)`, `quantile(q)`, a JAX function loss(prediction, y) that returns one
            value for each row, or such a function with its mean, as a `Loss`.
        standardize: penalise terms scaled to unit standard deviation.
        cov: "classical", "HC0" to "HC3", `HAC(lags)` for a time series, or `Cluster(a)` or
            `Cluster(a, b)`, where each is labels or a column's name. `a` alone means `Cluster(a)`.
        learning_rate: α, for θ := θ − αJ′(θ) on the user's own columns. Without it or an
            optimizer, descent is preconditioned and needs no tuning.
        steps: with a rate or optimizer, exactly this many unless `tol` is given; else the most.
        tol: with a rate or optimizer, stop once J changes by less than this share of itself.
        theta0: the start, shaped like θ; zeros by default.
        optimizer: an Optax transformation to use in place of that update.
        batch_size: rows for each step, reshuffled every epoch from `seed`.
        record_every: keep θ at every multiple of this many steps, in `path`.
        device: "cpu", "gpu", "tpu" or JAX devices. By default, rows are summed where they lie.

    Raises:
        DataError: the data or an option cannot be used.
        DivergenceError: the learning rate is too large.
    """
    options = Options(**{name: value for name, value in locals().items() if name not in ("X", "y")})
    with opened(X, y, options) as (dataset, terms):
        return fit_rows(dataset, terms, options, has_target_axis(dataset.source, y))


def fit_rows(dataset: Dataset, terms: Terms, options: Options, matrix: bool) -> Fit:
    """`matrix` says whether y had an axis of targets, which the results then keep."""
    (estimate, converged, covariance), source = _descend(dataset, terms, options), dataset.source
    design, statistics = estimate.design, estimate.statistics
    penalised = bool(options.l2 or options.l1)
    source.reading.spans = source.reading.spans or _spans(dataset)
    if not np.isfinite(estimate.theta).all():
        raise DataError("θ is beyond the range of float64 in these units: rescale the columns")
    if estimate.rank < len(estimate.theta) and not penalised:
        _warn_of_rank(estimate, source, options)
    has_errors = converged and not penalised and terms.count - 1 <= MOST_FACTORED

    per_class, model = options.row_loss.per_class, _predictor(estimate, source, options)
    every_row = isinstance(options.cov, HAC)
    serial, serial_rows = durbin_watson(dataset, model, estimate.counts.rows, every_row)

    def shaped(values: Any) -> Any:
        return values if values is None or (matrix and not per_class) else values[..., 0][()]

    def shaped_theta(theta: Any) -> Any:
        return theta if per_class else shaped(theta)

    return Fit(
        theta=shaped_theta(estimate.theta),
        targets=source.targets,
        rows=estimate.counts.rows,
        observations=observations(options.row_loss, design, *estimate.counts[:2]),
        left_out=sum(dataset.gather(source.left_out.missing)),
        rank=estimate.rank,
        cost=statistics.cost,
        costs=estimate.history.costs,
        path=shaped_theta(estimate.history.path),
        path_costs=estimate.history.path_costs,
        record_every=options.record_every,
        steps=estimate.history.steps,
        converged=converged,
        r2=shaped(statistics.r2),
        log_likelihood=shaped(statistics.log_likelihood),
        deviance=shaped(statistics.deviance),
        mcfadden_r2=_mcfadden(estimate, source, options),
        estimated_dispersion=math.nan
        if statistics.dispersion is None
        else float(statistics.dispersion[0]),
        durbin_watson=shaped(serial),
        durbin_watson_rows=serial_rows,
        l2=float(options.l2),
        l1=float(options.l1),
        standardize=bool(options.standardize),
        device=dataset.device,
        model=model,
        covariance=covariance(options.covariance) if has_errors else None,
    )


def _spans(dataset: Dataset) -> dict[str, list[float]]:
    numeric = [column for column in dataset.source.columns if column.kind != "category"]
    if dataset.source.reading.formula or sum(column.count for column in numeric) > MOST_SPANNED:
        return {}
    sample = dataset.sample(SPANNED_ROWS)
    X = sample.X.numbers if isinstance(sample.X, Coded) else densely(sample.X)
    rows = slice(None) if sample.weights is None else sample.weights != 0
    return spans_of([column.name for column in singly(numeric)], X[rows])


def _mcfadden(estimate: Estimate, source: Source, options: Options) -> float:
    """One less the log-likelihood over that of predicting each class's share for every row."""
    loss, statistics = options.row_loss, estimate.statistics
    if loss.labels == "never" or statistics.mean is None or source.reading.offset:
        return math.nan
    shares = statistics.mean if loss.per_class else np.append(statistics.mean, 1 - statistics.mean)
    null = observations(loss, estimate.design, *estimate.counts[:2]) * shares @ np.log(shares)
    return float(1 - statistics.log_likelihood[0] / null)


def fit_predictor(dataset: Dataset, terms: Terms, options: Options) -> tuple[Predictor, Floats]:
    """Only what predicts, and θ (p, k), without standard errors and their passes."""
    estimate = _descend(dataset, terms, options).estimate
    return _predictor(estimate, dataset.source, options), estimate.theta


class _Run(NamedTuple):
    estimate: Estimate
    converged: bool
    covariance: Callable[[Kind], Covariance | None]  # of a kind; it may take passes


def _descend(dataset: Dataset, terms: Terms, options: Options) -> _Run:
    specification = options.specification(terms)
    theta0 = options.start(terms.count, outputs_of(dataset.source, options))
    if options.sets_update:
        if specification.loss.per_class:
            return _plain_large(ClassPlainDescent(dataset, specification, theta0, options.update))
        if cannot_compress(dataset, terms):
            return _plain_large(LargePlainDescent(dataset, specification, theta0, options.update))
        return _plain(PlainDescent(dataset, specification, theta0, options.update))
    extent = Extent(options.steps, options.record_every)
    if specification.loss.per_class:
        run = _classes(class_minimum(dataset, specification, theta0, extent), centred=False)
        if options.steps is None:
            _warn_if_short(run.estimate, exact=False)
        return run
    if found := large_estimate(dataset, specification, theta0, extent):
        if options.steps is None:
            _warn_if_short(found.estimate, exact=False)
        return _large(found)
    if specification.loss.quadratic:
        minimum = least_squares(Problem.of(dataset, specification), theta0).minimum()
    else:
        minimum = any_loss_minimum(dataset, specification, theta0)
    return _whitened(minimum, extent)


def _large(found: Found) -> _Run:
    estimate, landing = found
    covariance = partial(large_covariance, landing) if landing else lambda kind: None
    return _Run(estimate, estimate.error <= CONVERGED, covariance)


def _classes(found: ClassMinimum, centred: bool) -> _Run:
    estimate = found.estimate
    return _Run(estimate, estimate.error <= CONVERGED, partial(class_covariance, found, centred))


def _whitened(minimum: Minimum, extent: Extent) -> _Run:
    """The default descent, as far as `steps` lets it go."""
    if minimum.separation:
        dataset, loss = minimum.problem.dataset, minimum.problem.loss
        raise DataError(level_at_fault(dataset, minimum.problem.design, loss) or minimum.separation)
    design, length = minimum.problem.design, None if extent.steps is None else extent.steps + 1
    iterates, costs = minimum.iterates[:length], np.array(minimum.costs[:length])
    end, every = iterates[-1], extent.record_every
    path = [design.theta(each.tau) for each in iterates[::every]] if every else []
    estimate = minimum.estimate(end, design.theta(end.tau), extent.history(costs, path))
    arrived = True
    if length is None:
        _warn_if_short(estimate, exact=minimum.problem.loss.quadratic)
    else:
        gap = np.linalg.norm(end.z - minimum.end.z)
        arrived = bool(gap <= CONVERGED / 100 * np.linalg.norm(minimum.end.z))
    converged = bool(arrived and minimum.error <= CONVERGED)
    return _Run(estimate, converged, partial(whitened_covariance, minimum))


def _warn_if_short(estimate: Estimate, exact: bool) -> None:
    """`exact` says whether the method aims for every digit."""
    if exact and estimate.error > USUAL_ERROR:
        digits = max(0, -np.log10(estimate.error))
        warn(
            f"θ may have only {digits:.0f} correct digits: the terms are too nearly dependent",
            ConvergenceWarning,
        )
    elif estimate.error > CONVERGED:
        warn(
            f"descent stopped after {estimate.history.steps} steps at a θ not known to be the "
            "minimum. The terms may be nearly dependent, or the loss may have kinks, too little "
            "curvature or no minimum; an l2 penalty, or a smooth loss such as huber, helps",
            ConvergenceWarning,
        )


def _plain(plain: PlainDescent) -> _Run:
    """Descend with the user's rate or optimizer, and then see how near the minimum that came."""
    theta, history = plain.descend()
    minimum = plain.minimum
    distance = np.inf if minimum.separation else plain.goal.distance(theta)
    converged = bool(distance <= CONVERGED and minimum.error <= CONVERGED)
    if not converged and plain.update.stops_early:
        warn(
            minimum.separation
            or f"after {history.steps:,} steps θ is still {distance:.2g} of its size from the "
            f"minimum; {plain.advice()}",
            ConvergenceWarning,
        )
    tau = minimum.problem.design.tau_of(theta)
    beta = minimum.problem.design.beta(tau, slices=2)
    end = Coefficients(rounded(dot(minimum.problem.whitening.factor, beta, 1)), beta, tau)
    estimate = minimum.estimate(end, theta, history)
    return _Run(estimate, converged, partial(whitened_covariance, minimum))


def _plain_large(plain: LargePlainDescent) -> _Run:
    """The same, judged by the gradient where it ended."""
    theta, history = plain.descend()
    if plain.specification.loss.per_class:
        at = class_minimum(plain.dataset, plain.specification, theta, Extent(0, None))
        run = _classes(at, centred=True)
    else:
        run = _large(judged(plain.dataset, plain.specification, theta))
    run = run._replace(estimate=run.estimate._replace(theta=theta, history=history))
    if not run.converged and plain.update.stops_early:
        warn(
            f"after {history.steps:,} steps θ is not known to be the minimum; run more steps, or "
            "leave the optimizer, rate and batch size out",
            ConvergenceWarning,
        )
    return run


def _predictor(estimate: Estimate, source: Source, options: Options) -> Predictor:
    beta, loss = widened(estimate.beta), options.row_loss
    return Predictor(source.columns, estimate.design, beta, estimate.slices, loss, source.reading)


def _warn_of_rank(estimate: Estimate, source: Source, options: Options) -> None:
    design = estimate.design
    dependent = np.flatnonzero(~estimate.identified[design.first :]) + design.first
    named = (design.terms.name(at, source.columns) for at in dependent[:MOST_NAMED].tolist())
    listed = ", ".join(map(repr, named))
    if len(dependent) > MOST_NAMED:
        listed += f" and {len(dependent) - MOST_NAMED} more"
    choice = "one of many" if options.sets_update else "the one of least norm among those"
    warn(
        f"rank {estimate.rank} of {len(estimate.theta)}: the data cannot tell apart the effects of "
        f"{listed}. θ is {choice} that fit equally well",
        RankWarning,
    )

"""Linear and polynomial regression in one call."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.core.losses import RowLoss
from gdjax.data.dataset import Dataset
from gdjax.design.terms import Degree, Terms
from gdjax.errors import ConvergenceWarning, DataError, RankWarning, warn
from gdjax.linalg.double_double import dot, rounded, slices_for, widened
from gdjax.model.covariance import uncertainty
from gdjax.model.options import Options
from gdjax.model.predictor import Predictor
from gdjax.model.problem import find_minimum, has_target_axis, opened
from gdjax.model.result import Fit
from gdjax.solvers.gradient_descent import CONVERGED, Textbook
from gdjax.solvers.minimum import Minimum
from gdjax.solvers.steps import Point


def fit(
    X: Any,
    y: Any = None,
    *,
    features: Any = None,
    categorical: Any = None,
    degree: Degree = 1,
    intercept: bool = True,
    weights: Any = None,
    loss: str | RowLoss = "squared",
    l2: float = 0.0,
    l1: float = 0.0,
    standardize: bool = False,
    cov: Any = "classical",
    learning_rate: float | None = None,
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
        X: an array (m,) or (m, n); a data frame, path, glob or `File`; or a function that returns
            a fresh iterator of (X, y) or (X, y, weights) batches.
        y: an array (m,) or (m, k), or the name or names of a table's target columns.
        features: a table's input columns; by default, all the others.
        categorical: a table's numeric columns to treat as categories.
        degree: for all numeric columns with their cross terms, or per column, as in {"hour": 3}.
        weights: one for each row, or the name of their column. Rows of weight 0 are left out.
        loss: "squared", "huber", `huber(delta)`, "logistic", "poisson", or a JAX function
            loss(prediction, y) that returns one value for each row.
        standardize: penalise terms scaled to unit standard deviation.
        cov: "classical", "HC0" to "HC3", or cluster labels: an array, or a column's name.
        learning_rate: α, for the textbook update on the user's own columns. Without it or an
            optimizer, descent runs in whitened coordinates and needs no tuning.
        steps: with a rate or optimizer, exactly this many unless `tol` is given; else the most.
        tol: with a rate or optimizer, stop once J changes by less than this share of itself.
        theta0: the start, shaped like θ; zeros by default.
        optimizer: an Optax transformation to use in place of the textbook update.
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
    return _result(dataset, *_solve(dataset, terms, options), options, matrix)


def fit_model(dataset: Dataset, terms: Terms, options: Options) -> Predictor:
    """Only what predicts, without the statistics and their passes."""
    return _model(dataset, *_solve(dataset, terms, options), options)


class _Run(NamedTuple):
    point: Point
    theta: Array  # (p, k), over the θ in use
    costs: Array
    path: Array | None
    converged: bool


def _solve(dataset: Dataset, terms: Terms, options: Options) -> tuple[Minimum, _Run]:
    minimum = find_minimum(dataset, terms, options)
    run = _textbook(dataset, minimum, options) if options.textbook else _whitened(minimum, options)
    return minimum, run


def _whitened(minimum: Minimum, options: Options) -> _Run:
    design, length = minimum.design, None if options.steps is None else options.steps + 1
    course, costs = minimum.course[:length], minimum.costs[:length]
    gap = np.linalg.norm(course[-1].z - minimum.course[-1].z) if length else 0
    arrived = length is None or gap <= CONVERGED / 100 * np.linalg.norm(minimum.course[-1].z)
    converged = bool(arrived and minimum.error <= CONVERGED)
    if options.steps is None and minimum.error > (1e-9 if minimum.table else CONVERGED):
        warn(_shortfall(minimum), ConvergenceWarning)

    def theta(point: Point) -> Array:
        return design.theta(point.tau)[design.first :]

    every = options.record_every
    path = np.stack([theta(point) for point in course[::every]]) if every else None
    return _Run(course[-1], theta(course[-1]), np.array(costs), path, converged)


def _shortfall(minimum: Minimum) -> str:
    if minimum.table:
        digits = max(0, -np.log10(minimum.error))
        return f"θ may have only {digits:.0f} correct digits: the terms are too nearly dependent"
    return (
        f"descent stopped after {len(minimum.course) - 1} steps at a θ not known to be the "
        "minimum. The loss may have kinks, too little curvature or no minimum; a smooth loss such "
        "as huber, or an l2 penalty, helps"
    )


def _textbook(dataset: Dataset, minimum: Minimum, options: Options) -> _Run:
    textbook, rate = Textbook(dataset, minimum, options), options.learning_rate
    if rate is not None and textbook.compressed and rate >= textbook.stable_rate:
        raise textbook.divergence()
    descent = textbook.descend()
    if descent.status == "diverged":
        raise textbook.divergence(descent.steps)
    theta, costs, path = jax.tree.map(np.array, (descent.theta, descent.costs, descent.path))
    distance = textbook.rules.distance(theta)
    converged = bool(distance <= CONVERGED and minimum.error <= CONVERGED)
    if not converged and (options.steps is None or options.tol is not None):
        warn(
            f"after {descent.steps:,} steps θ is still {distance:.2g} of its size from the "
            f"minimum; {textbook.advice()}",
            ConvergenceWarning,
        )
    design, frame = minimum.design, minimum.frame
    tau = design.tau_of(np.pad(theta, [(design.first, 0), (0, 0)]))
    beta = design.beta(tau, 2)
    return _Run(
        Point(rounded(dot(frame.factor, beta, 1)), beta, tau), theta, costs, path, converged
    )


def _model(dataset: Dataset, minimum: Minimum, run: _Run, options: Options) -> Predictor:
    z, beta, _ = run.point
    largest_term = abs(rounded(beta)).T @ np.linalg.norm(minimum.frame.factor, axis=0)
    cancelling = (largest_term / np.linalg.norm(z, axis=0).clip(1e-300)).max()
    slices = slices_for(1e-11 / max(1, cancelling))
    source = dataset.source
    return Predictor(
        source.columns, minimum.design, widened(beta), slices, options.row_loss, source.reading
    )


def _result(dataset: Dataset, minimum: Minimum, run: _Run, options: Options, matrix: bool) -> Fit:
    rows, design, frame, loss = dataset.source, minimum.design, minimum.frame, options.row_loss
    names = design.terms.names(rows.names)[design.first :]
    if not np.isfinite(run.theta).all():
        raise DataError("θ is beyond the range of float64 in these units: rescale the columns")
    if frame.rank < len(names) and not minimum.penalty:
        _warn_of_rank(names, frame.identified[design.first :], frame.rank, options)
    known = None
    if run.converged and not minimum.penalty:
        known = uncertainty(dataset, minimum, loss, options.covariance)
    quality = minimum.assess(run.point)

    def shaped(values: Any) -> Any:
        return values if values is None or matrix else values[..., 0][()]

    return Fit(
        theta=shaped(run.theta),
        names=names,
        targets=rows.targets,
        rows=minimum.rows,
        left_out=sum(dataset.gather(rows.left_out.missing)),
        rank=frame.rank,
        cost=quality.cost,
        costs=run.costs,
        path=shaped(run.path),
        steps=len(run.costs) - 1,
        converged=run.converged,
        r2=shaped(quality.r2),
        log_likelihood=shaped(quality.log_likelihood),
        deviance=shaped(quality.deviance),
        l2=float(options.l2),
        l1=float(options.l1),
        standardize=bool(options.standardize),
        device=dataset.device,
        model=_model(dataset, minimum, run, options),
        uncertainty=known,
    )


def _warn_of_rank(names: tuple[str, ...], identified: Array, rank: int, options: Options) -> None:
    dependent = [repr(name) for name, fixed in zip(names, identified, strict=True) if not fixed]
    listed = ", ".join(dependent[:20]) + f" and {len(dependent) - 20} more" * (len(dependent) > 20)
    choice = "one of many" if options.textbook else "the one of least norm among those"
    warn(
        f"rank {rank} of {len(names)}: the data cannot tell apart the effects of {listed}. "
        f"θ is {choice} that fit equally well",
        RankWarning,
    )

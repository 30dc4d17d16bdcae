"""Linear and polynomial regression in one call."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.core.losses import RowLoss
from gdjax.errors import ConvergenceWarning, DataError, RankWarning, warn
from gdjax.extended import Array, cuts_for, dot, rounded, widened
from gdjax.regression.minimum import Minimum
from gdjax.regression.model import Model
from gdjax.regression.options import Options
from gdjax.regression.problem import find_minimum, has_target_axis, opened
from gdjax.regression.result import Fit
from gdjax.regression.steps import Point
from gdjax.regression.terms import Degree, Terms
from gdjax.regression.textbook import CONVERGED, Textbook
from gdjax.regression.uncertainty import uncertainty
from gdjax.rows.passes import Passes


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
    with opened(X, y, options) as (passes, terms):
        return fit_rows(passes, terms, options, has_target_axis(passes.rows, y))


def fit_rows(passes: Passes, terms: Terms, options: Options, matrix: bool) -> Fit:
    """`matrix` says whether y had an axis of targets, which the results then keep."""
    return _result(passes, *_solve(passes, terms, options), options, matrix)


def fit_model(passes: Passes, terms: Terms, options: Options) -> Model:
    """Only what predicts, without the statistics and their passes."""
    return _model(passes, *_solve(passes, terms, options), options)


class _Run(NamedTuple):
    point: Point
    theta: Array  # (p, k), over the θ in use
    costs: Array
    path: Array | None
    converged: bool


def _solve(passes: Passes, terms: Terms, options: Options) -> tuple[Minimum, _Run]:
    minimum = find_minimum(passes, terms, options)
    run = _textbook(passes, minimum, options) if options.textbook else _whitened(minimum, options)
    return minimum, run


def _whitened(minimum: Minimum, options: Options) -> _Run:
    basis, length = minimum.basis, None if options.steps is None else options.steps + 1
    course, costs = minimum.course[:length], minimum.costs[:length]
    gap = np.linalg.norm(course[-1].z - minimum.course[-1].z) if length else 0
    arrived = length is None or gap <= CONVERGED / 100 * np.linalg.norm(minimum.course[-1].z)
    converged = bool(arrived and minimum.error <= CONVERGED)
    if options.steps is None and minimum.error > (1e-9 if minimum.table else CONVERGED):
        warn(_shortfall(minimum), ConvergenceWarning)

    def theta(point: Point) -> Array:
        return basis.theta(point.tau)[basis.first :]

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


def _textbook(passes: Passes, minimum: Minimum, options: Options) -> _Run:
    textbook, rate = Textbook(passes, minimum, options), options.learning_rate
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
    basis, frame = minimum.basis, minimum.frame
    tau = basis.tau_of(np.pad(theta, [(basis.first, 0), (0, 0)]))
    beta = basis.beta(tau, 2)
    return _Run(
        Point(rounded(dot(frame.factor, beta, 1)), beta, tau), theta, costs, path, converged
    )


def _model(passes: Passes, minimum: Minimum, run: _Run, options: Options) -> Model:
    z, beta, _ = run.point
    largest_term = abs(rounded(beta)).T @ np.linalg.norm(minimum.frame.factor, axis=0)
    cancelling = (largest_term / np.linalg.norm(z, axis=0).clip(1e-300)).max()
    cuts = cuts_for(1e-11 / max(1, cancelling))
    return Model(passes.rows.columns, minimum.basis, widened(beta), cuts, options.row_loss)


def _result(passes: Passes, minimum: Minimum, run: _Run, options: Options, matrix: bool) -> Fit:
    rows, basis, frame, loss = passes.rows, minimum.basis, minimum.frame, options.row_loss
    names = basis.terms.names(rows.names)[basis.first :]
    if not np.isfinite(run.theta).all():
        raise DataError("θ is beyond the range of float64 in these units: rescale the columns")
    if frame.rank < len(names) and not minimum.penalty:
        _warn_of_rank(names, frame.identified[basis.first :], frame.rank, options)
    known = None
    if run.converged and not minimum.penalty:
        known = uncertainty(passes, minimum, loss, options.covariance)
    quality = minimum.assess(run.point)

    def shaped(values: Any) -> Any:
        return values if values is None or matrix else values[..., 0][()]

    return Fit(
        theta=shaped(run.theta),
        names=names,
        targets=rows.targets,
        rows=minimum.rows,
        left_out=sum(passes.gather(rows.left_out.missing)),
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
        device=passes.device,
        model=_model(passes, minimum, run, options),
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

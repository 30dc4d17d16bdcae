"""Linear and polynomial regression in one call."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.core.arguments import Schedule
from gdjax.core.losses import RowLoss
from gdjax.data.dataset import Dataset
from gdjax.design.terms import Degree, Terms
from gdjax.errors import ConvergenceWarning, DataError, RankWarning, warn
from gdjax.linalg.double_double import dot, rounded, slices_for, widened
from gdjax.model.covariance import covariance
from gdjax.model.inputs import has_target_axis, opened
from gdjax.model.options import Options
from gdjax.model.predictor import Predictor
from gdjax.model.result import Fit
from gdjax.solvers.any_loss import any_loss_minimum
from gdjax.solvers.coordinates import Coefficients
from gdjax.solvers.least_squares import TINY, least_squares
from gdjax.solvers.plain_descent import PlainDescent
from gdjax.solvers.problem import CONVERGED, Minimum, Problem

USUAL_ERROR = 1e-9  # a least-squares θ with a greater relative error gets a warning
PREDICTION_ERROR = 1e-11  # the relative error that `predict` aims for
MOST_NAMED = 20  # dependent columns in a warning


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
    run = _descend(dataset, terms, options)
    source, minimum = dataset.source, run.minimum
    design, whitening = minimum.problem.design, minimum.problem.whitening
    names, penalised = terms.names(source.names)[design.first :], minimum.problem.penalty.applies
    if not np.isfinite(run.theta).all():
        raise DataError("θ is beyond the range of float64 in these units: rescale the columns")
    if whitening.rank < len(names) and not penalised:
        _warn_of_rank(names, whitening.identified[design.first :], whitening.rank, options)
    known = covariance(minimum, options.covariance) if run.converged and not penalised else None
    statistics = minimum.statistics(run.end)

    def shaped(values: Any) -> Any:
        return values if values is None or matrix else values[..., 0][()]

    return Fit(
        theta=shaped(run.theta),
        names=names,
        targets=source.targets,
        rows=minimum.rows,
        observations=minimum.observations,
        left_out=sum(dataset.gather(source.left_out.missing)),
        rank=whitening.rank,
        cost=statistics.cost,
        costs=run.costs,
        path=shaped(run.path),
        path_costs=run.path_costs,
        record_every=options.record_every,
        steps=len(run.costs) - 1,
        converged=run.converged,
        r2=shaped(statistics.r2),
        log_likelihood=shaped(statistics.log_likelihood),
        deviance=shaped(statistics.deviance),
        l2=float(options.l2),
        l1=float(options.l1),
        standardize=bool(options.standardize),
        device=dataset.device,
        model=_predictor(run),
        covariance=known,
    )


def fit_predictor(dataset: Dataset, terms: Terms, options: Options) -> Predictor:
    """Only what predicts, without the statistics and their passes."""
    return _predictor(_descend(dataset, terms, options))


class _Run(NamedTuple):
    minimum: Minimum
    end: Coefficients
    theta: Floats  # (p, k), over the θ in use
    costs: Floats
    path: Floats | None
    path_costs: Floats | None
    converged: bool


def _descend(dataset: Dataset, terms: Terms, options: Options) -> _Run:
    specification = options.specification(terms)
    theta0 = options.start(terms.count, len(dataset.source.targets))
    if options.sets_update:
        return _plain(PlainDescent(dataset, specification, theta0, options.update))
    if specification.loss.quadratic:
        minimum = least_squares(Problem.of(dataset, specification), theta0).minimum()
    else:
        minimum = any_loss_minimum(dataset, specification, theta0)
    return _preconditioned(minimum, options)


def _preconditioned(minimum: Minimum, options: Options) -> _Run:
    """The default descent, as far as `steps` lets it go."""
    if minimum.separation:
        raise DataError(minimum.separation)
    design, length = minimum.problem.design, None if options.steps is None else options.steps + 1
    iterates, costs = minimum.iterates[:length], np.array(minimum.costs[:length])
    end, every = iterates[-1], options.record_every
    gap = np.linalg.norm(end.z - minimum.end.z)
    arrived = length is None or gap <= CONVERGED / 100 * np.linalg.norm(minimum.end.z)
    if length is None:
        _warn_if_short(minimum)
    path = np.stack([design.theta(each.tau) for each in iterates[::every]]) if every else None
    converged = bool(arrived and minimum.error <= CONVERGED)
    path_costs = costs[::every] if every else None
    return _Run(minimum, end, design.theta(end.tau), costs, path, path_costs, converged)


def _warn_if_short(minimum: Minimum) -> None:
    if minimum.problem.loss.quadratic and minimum.error > USUAL_ERROR:
        digits = max(0, -np.log10(minimum.error))
        warn(
            f"θ may have only {digits:.0f} correct digits: the terms are too nearly dependent",
            ConvergenceWarning,
        )
    elif minimum.error > CONVERGED:
        warn(
            f"descent stopped after {len(minimum.iterates) - 1} steps at a θ not known to be the "
            "minimum. The loss may have kinks, too little curvature or no minimum; a smooth loss "
            "such as huber, or an l2 penalty, helps",
            ConvergenceWarning,
        )


def _plain(plain: PlainDescent) -> _Run:
    """Descend with the user's rate or optimizer, and then see how near the minimum that came."""
    descent = plain.descend()
    theta, costs, path = jax.tree.map(np.array, (descent.theta, descent.costs, descent.path))

    minimum = plain.minimum
    distance = np.inf if minimum.separation else plain.goal.distance(theta)
    converged = bool(distance <= CONVERGED and minimum.error <= CONVERGED)
    if not converged and (plain.update.steps is None or plain.update.tol is not None):
        warn(
            minimum.separation
            or f"after {descent.steps:,} steps θ is still {distance:.2g} of its size from the "
            f"minimum; {plain.advice()}",
            ConvergenceWarning,
        )
    tau = minimum.problem.design.tau_of(theta)
    beta = minimum.problem.design.beta(tau, slices=2)
    end = Coefficients(rounded(dot(minimum.problem.whitening.factor, beta, 1)), beta, tau)
    return _Run(minimum, end, theta, costs, path, descent.path_costs, converged)


def _predictor(run: _Run) -> Predictor:
    problem, (z, beta, _) = run.minimum.problem, run.end
    largest_term = abs(rounded(beta)).T @ np.linalg.norm(problem.whitening.factor, axis=0)
    cancelling = (largest_term / np.linalg.norm(z, axis=0).clip(TINY)).max()
    slices, source = slices_for(PREDICTION_ERROR / max(1, cancelling)), problem.dataset.source
    return Predictor(
        source.columns, problem.design, widened(beta), slices, problem.loss, source.reading
    )


def _warn_of_rank(names: tuple[str, ...], identified: Bools, rank: int, options: Options) -> None:
    dependent = [repr(name) for name, fixed in zip(names, identified, strict=True) if not fixed]
    listed = ", ".join(dependent[:MOST_NAMED])
    if len(dependent) > MOST_NAMED:
        listed += f" and {len(dependent) - MOST_NAMED} more"
    choice = "one of many" if options.sets_update else "the one of least norm among those"
    warn(
        f"rank {rank} of {len(names)}: the data cannot tell apart the effects of {listed}. "
        f"θ is {choice} that fit equally well",
        RankWarning,
    )

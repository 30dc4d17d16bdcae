"""The default descent as one JAX program: whiten, step, and give the minimum its derivative."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import matmul
from gdjax.core import active_set, newton, solver
from gdjax.core.implicit import differentiable, with_derivative_of
from gdjax.core.losses import logistic
from gdjax.core.matrices import factored, floored, plus_diagonal
from gdjax.core.narrowing import STAGE_LIMIT, Narrowing, Solved, Stage
from gdjax.core.newton import Newton, QuadraticModel, Settings
from gdjax.core.objective import Penalty, objective
from gdjax.core.preconditioned import DescentState, Point, PreconditionedDescent, Preconditioner
from gdjax.design.design import Design
from gdjax.solvers.least_squares import MAX_REFINEMENTS
from gdjax.solvers.plain_descent import ROUNDINGS, Goal, arrived_within
from gdjax.solvers.traced.rows import Rows, Whitener
from gdjax.solvers.traced.whiten import Whitening, whiten

SQUARED_TOL = 1e-12  # in z; θ's smaller entries then keep about 9 digits
SMOOTH_TOL = 1e-7  # the length of a last step whose square is about the rounding of θ
LEAST_LOSS = 1e-2  # the share of the loss at the start below which the table has too few digits
MOST_ROUNDINGS = 1e4  # in the whitening, for a Hessian to be summed before it is whitened


class Result(NamedTuple):
    """Where the descent ended. Nothing here has a derivative."""

    point: Point  # see `Coordinates`
    mean_loss: Array
    whitening: Whitening
    hessian: Array | None  # of the loss in z, unless the loss is quadratic
    steps: Array
    status: Array
    width: Array | None = None  # of the smoothing that a kinked loss ended with


class Coordinates(NamedTuple):
    """What a point's θ holds: β above τ or, with l1, the design's constant above τ's slopes."""

    design: Design
    penalty: Penalty  # on τ

    @property
    def sparse(self) -> bool:
        return self.penalty.l1 is not None

    def _slopes_times(self, matrix: Array, x: Array) -> Array:
        if self.design.terms.degree < 2:
            return x
        return jnp.concatenate([x[:1], matmul(matrix[1:, 1:], x[1:])])

    def beta(self, theta: Array) -> Array:
        if self.sparse:
            return self._slopes_times(self.design.reshift, theta)
        return theta[: self.design.terms.count]

    def theta(self, beta: Array) -> Array:
        penalised = self._slopes_times(self.design.unshift, beta)
        if self.sparse or self.design.terms.degree < 2:
            return penalised
        return jnp.concatenate([beta, penalised])

    def tau(self, theta: Array) -> Array:
        level = matmul(self.design.unshift[:1], self.beta(theta)) + self.design.offset[:1]
        return jnp.concatenate([level, theta[len(theta) - self.design.terms.count + 1 :]])

    def for_steps(self, whitening: Whitening) -> tuple[Preconditioner, Penalty]:
        if self.sparse:
            columns = self.beta(jnp.eye(len(whitening.factor), dtype=whitening.factor.dtype))
            return Preconditioner(None, matmul(whitening.factor, columns)), self.penalty
        whitener, metric = self.theta(whitening.whitener), self.penalty.metric
        metric = jnp.pad(metric, [(len(whitener) - len(metric), 0), (0, 0)])
        return Preconditioner(whitener, None), self.penalty._replace(metric=metric)


class Minimiser(NamedTuple):
    """Where the default descent ended, on dense or on sparse rows."""

    at: Callable[[Array], tuple[Array, Array]]  # τ and β, with derivatives if this flag is set
    goal: Callable[[], Goal]
    mean_loss: Array
    steps: Array
    status: Array


def minimiser(
    rows: Rows, penalty: Penalty, beta0: Array | None, steps: int | None, tol: Array | float | None
) -> Minimiser:
    result, coordinates = (
        minimise(rows, penalty, beta0, steps, tol),
        Coordinates(rows.design, penalty),
    )

    def at(converged: Array) -> tuple[Array, Array]:
        smooth = replace(rows, loss=rows.loss.smoothed(result.width))
        theta = at_minimum(smooth, penalty, result, converged)
        return coordinates.tau(theta), coordinates.beta(theta)

    def goal() -> Goal:
        theta = rows.design.theta(coordinates.tau(result.point.theta))
        return _goal_at(theta, rows, result.whitening)

    return Minimiser(at, goal, result.mean_loss, result.steps, result.status)


def _goal_at(theta: Array, rows: Rows, whitening: Whitening) -> Goal:
    """The gauge ignores dependent directions, since any minimiser will do."""
    design, used = rows.design, slice(rows.design.first, None)
    factor = (matmul(whitening.factor, design.reshift) / design.units.T)[:, used]
    axes = (matmul(design.unshift, whitening.whitener) * design.units)[used]
    sizes = jnp.linalg.norm(factor, axis=0)[:, None]
    y = jnp.linalg.norm(whitening.gradient, axis=0) if rows.loss.quadratic else 1
    floor = ROUNDINGS * jnp.finfo(theta.dtype).eps / arrived_within(theta) * y
    size = jnp.maximum(abs(sizes * theta).max(axis=0), floor).clip(jnp.finfo(theta.dtype).tiny)
    return Goal(theta, sizes * matmul(axes, factor), size)


def minimise(
    rows: Rows, penalty: Penalty, beta0: Array | None, steps: int | None, tol: Array | float | None
) -> Result:
    rows, penalty, beta0, tol = lax.stop_gradient((rows, penalty, beta0, tol))
    coordinates, ridge = Coordinates(rows.design, penalty), None
    if penalty.l2 is not None and not coordinates.sparse:
        ridge = penalty.ridge * rows.design.unshift
    whitening = whiten(rows, ridge)

    def point_at(beta: Array) -> Point:
        z = matmul(whitening.factor, beta)
        return Point(z, coordinates.theta(matmul(whitening.whitener, z)))

    if rows.loss.quadratic:  # the first step arrives from anywhere, and from 0 it needs no pass
        zero = jnp.zeros_like(rows.design.offset)
        start = Point(zero, coordinates.theta(zero))
        if beta0 is not None and steps == 0:
            start = point_at(beta0)
        return _squared(rows, coordinates, whitening, start, steps, tol)
    start = point_at(_best_guess(rows, coordinates, whitening) if beta0 is None else beta0)
    return _any_loss(rows, coordinates, whitening, start, steps, tol)


def _squared(
    rows: Rows,
    coordinates: Coordinates,
    whitening: Whitening,
    start: Point,
    steps: int | None,
    tol: Array | float | None,
) -> Result:
    def evaluate(state: DescentState) -> tuple[Array, Array]:
        def on_rows() -> tuple[Array, Array]:
            value, gradient = rows.value_and_gradient(coordinates.beta(state.point.theta))
            return value, matmul(whitening.whitener.T, gradient)

        on_table = whitening.value, whitening.gradient
        found: tuple[Array, Array] = lax.cond(
            solver.any_in_batch(state.steps > 0), on_rows, lambda: on_table
        )
        return found

    eps = float(jnp.finfo(start.z.dtype).eps)
    # A step on the rows restores what cancels in the table: in θ after a second round of
    # whitening or among powers, and in the loss of a close fit.
    close = jnp.sum(whitening.gradient**2) / 2 > (1 - LEAST_LOSS) * whitening.value
    cancels = close | (whitening.rounds > 1) | (rows.design.terms.degree > 1)
    goal = max(SQUARED_TOL, eps) if tol is None else tol
    contraction = jnp.maximum(whitening.error, jnp.where(cancels, eps**0.5, 0))
    descent = PreconditionedDescent(evaluate, *coordinates.for_steps(whitening), contraction, goal)
    end = solver.run(descent, descent.init(start), MAX_REFINEMENTS if steps is None else steps)
    loss = rows.mean_loss(coordinates.beta(start.theta)) if steps == 0 else end.loss.clip(0)
    return Result(end.point, loss, whitening, None, end.steps, end.status)


def _best_guess(rows: Rows, coordinates: Coordinates, whitening: Whitening) -> Array:
    """Of the starts that suit the usual losses: 0, the mean of y, its log, and least squares."""
    fitted, design = -matmul(whitening.whitener, whitening.gradient), rows.design
    plain = rows.block.offset is None
    if rows.loss == logistic and design.intercept and plain:  # Newton's step from 0 is never long
        return 4 * fitted.at[0].add(-0.5)
    guesses = [jnp.zeros_like(fitted)]
    if not rows.loss.of_residual:
        ones = jnp.zeros_like(fitted).at[0].set(1)
        if not design.intercept:  # the terms may still add up to a constant
            totals = rows.squares().hessian[:, :1]
            ones = matmul(whitening.whitener, matmul(whitening.whitener.T, totals))
        guesses = [ones * level[None] for level in rows.levels]
    if not rows.loss.likelihood:
        guesses.append(fitted)

    def cost(beta: Array) -> Array:
        if rows.loss.likelihood and design.intercept and plain:
            # It is linear in y, but for a term with no h, so y's mean is enough to rank constants.
            return rows.loss(beta[0], rows.y_mean)[0]
        return objective(
            rows.mean_loss(beta), coordinates.penalty, coordinates.tau(coordinates.theta(beta))
        )

    stacked = jnp.stack(guesses)
    costs = lax.map(cost, stacked)
    return stacked[jnp.argmin(jnp.where(jnp.isnan(costs), jnp.inf, costs))]


def _any_loss(
    rows: Rows,
    coordinates: Coordinates,
    whitening: Whitening,
    start: Point,
    steps: int | None,
    tol: Array | float | None,
) -> Result:
    eps = float(jnp.finfo(start.z.dtype).eps)
    ill = solver.any_in_batch((whitening.rounds > 1) | (whitening.error > MOST_ROUNDINGS * eps))
    rest = jnp.where(ill, jnp.eye(len(start.z), dtype=start.z.dtype), whitening.whitener)
    dropped = ~whitening.whitener.any(axis=0)

    def evaluate(rows: Rows, point: Point, _: Array) -> QuadraticModel:
        beta = coordinates.beta(point.theta)
        value, gradient, hessian = rows.model(beta, Whitener(whitening.whitener, ill))
        hessian = matmul(rest.T, matmul(hessian, rest))
        # No step moves along a dropped direction, so any curvature will do there.
        filler = jnp.where(dropped, abs(hessian).max() + jnp.where(dropped.all(), 1, 0), 0)
        return QuadraticModel(value, matmul(rest.T, gradient), plus_diagonal(hessian, filler))

    preconditioner, penalty = coordinates.for_steps(whitening)
    unit = jnp.where((rows.y_spread[0] > 0) & (not rows.loss.linked), rows.y_spread[0], 1)
    bounded = jnp.bool(False)
    if penalty.applies:  # it bounds the slopes, but the intercept runs away if y is all at one end
        low, high = map(float, rows.loss.domain)
        bounded = jnp.asarray(sum(jax.tree.leaves((penalty.l2, penalty.l1))) > 0)
        if rows.loss.likelihood and rows.design.intercept:
            bounded &= rows.any_y(lambda y: y > low) & rows.any_y(lambda y: y < high)
    if tol is None:  # a smooth loss's last step squares the error, where a kink's may not
        tol = max(eps**0.5 / 2, SMOOTH_TOL if rows.loss.likelihood else 0)
    goal = jnp.asarray(tol, unit.dtype)
    settings = Settings(preconditioner, penalty, unit, goal, bounded, jnp.bool(False))
    if rows.loss.kinked:
        return _kinked(rows, coordinates, whitening, start, steps, evaluate, settings)
    method = Newton(partial(evaluate, rows), settings)
    end = solver.run(method, method.init(start), newton.STEP_LIMIT if steps is None else steps + 1)
    loss = end.cost - penalty.value(end.point.theta)
    return Result(end.point, loss, whitening, end.model.hessian, end.steps, end.status)


def _kinked(
    rows: Rows,
    coordinates: Coordinates,
    whitening: Whitening,
    start: Point,
    steps: int | None,
    evaluate: Callable[[Rows, Point, Array], QuadraticModel],
    settings: Settings,
) -> Result:
    """Each step narrows the smoothing of the loss."""

    def smoothed(width: Array) -> Rows:
        return replace(rows, loss=rows.loss.smoothed(width))

    def minimise(stage: Stage, point: Point) -> Solved:
        own = settings._replace(tol=0.0, bounded=True, stage=stage)
        method = Newton(partial(evaluate, smoothed(stage.width)), own)
        end = solver.run(method, method.init(point), newton.STEP_LIMIT)
        return Solved(end.point, size(end.point), end.cost, end.steps, end.status)

    def size(point: Point) -> Array:
        return jnp.asarray(jnp.linalg.norm(point.z) + settings.unit)  # y has been shifted

    def mean_loss(point: Point) -> Array:
        return rows.mean_loss(coordinates.beta(point.theta))

    method = Narrowing(minimise, len(rows.block.y), settings.unit)
    first = method.init(start, size(start), mean_loss(start) + settings.penalty.value(start.theta))
    end = solver.run(method, first, STAGE_LIMIT if steps is None else steps)
    hessian = evaluate(smoothed(end.width), end.point, jnp.bool(True)).hessian
    return Result(
        end.point, mean_loss(end.point), whitening, hessian, end.steps, end.status, end.width
    )


def at_minimum(rows: Rows, penalty: Penalty, result: Result, converged: Array) -> Array:
    """The result's point θ, made differentiable in the rows and the penalty."""
    coordinates, found = Coordinates(rows.design, penalty), result.point.theta
    p = rows.design.terms.count
    free = jnp.ones(found[:p].shape, bool)
    if coordinates.sparse:  # a zero stays a zero under a small change
        free = (found != 0) | (penalty.lasso == 0)

    def whole(unknown: Array) -> Array:
        return jnp.where(free, unknown, 0) if coordinates.sparse else coordinates.theta(unknown)

    def gradient(unknown: Array) -> Array:
        def parts(unknown: Array) -> tuple[Array, Array]:
            theta = whole(unknown)
            return coordinates.beta(theta), penalty.value(theta[-p:])

        (beta, value), pull_back = jax.vjp(parts, unknown)
        (total,) = pull_back((rows.value_and_gradient(beta)[1], jnp.ones_like(value)))
        return jnp.where(free, total, unknown)

    inverse = _inverse_hessian(lax.stop_gradient(coordinates), result, free)
    moving = whole(differentiable(found[:p], gradient, inverse, converged))
    return with_derivative_of(moving, found)


def _inverse_hessian(
    coordinates: Coordinates, result: Result, free: Array
) -> Callable[[Array], Array]:
    """J″⁻¹ over the free coefficients, as the last step saw it."""

    def times(b: Array) -> Array:
        preconditioner, penalty = coordinates.for_steps(result.whitening)
        upper = inverse = jnp.eye(len(b), dtype=b.dtype)
        if result.hessian is not None:
            hessian = newton.smooth_hessian(result.hessian, preconditioner, penalty)
            upper, inverse = factored(floored(hessian, 1.0))
        if preconditioner.factor is None:
            axes = matmul(result.whitening.whitener, inverse)
            return matmul(axes, matmul(axes.T, b))
        table = [matmul(upper, preconditioner.factor), jnp.diag(penalty.ridge[:, 0])]
        X, norms = active_set.unit_columns(jnp.concatenate(table))
        floor = jnp.finfo(b.dtype).eps ** -0.5  # dependent columns must not give a long step here

        def of_target(each: tuple[Array, Array]) -> Array:
            return active_set.newton_on(each[0], X, each[1] / norms, floor) / norms

        return jnp.where(free, lax.map(of_target, (free.T, b.T)).T, b)

    return times

"""Preconditioned descent for any loss, whose curvature changes from place to place.

Each step goes to the minimum of a quadratic model of J within a trust region, and is kept only if
it lowers J. A Hessian costs far more than a gradient, so an estimate can serve in its place, and
is corrected after each step (BFGS). Only the true Hessian certifies the end.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gdjax.arrays import matmul
from gdjax.core import preconditioned
from gdjax.core.matrices import ROUNDINGS, diagonal, factored, floored, plus_diagonal
from gdjax.core.narrowing import Stage
from gdjax.core.objective import Penalty, objective
from gdjax.core.preconditioned import Point, Preconditioner
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING, STALLED, choose

STEP_LIMIT = 500
DAMPING_TRIALS = 40
SLOW = 1 / 3  # steps that shrink by less than this call for the true Hessian
FIRST_RATE = 0.1  # by which the first step is expected to shrink the error
LEAST_RADIUS = 450  # roundings of θ; at this radius only a kink can be stopping the descent
WORST_CONDITION = 1 / 450  # times 1/ε: a Hessian beyond it has too few digits to certify anything


class QuadraticModel(NamedTuple):
    """A function near a point: f(z + δ) ≈ value + gradient·δ + δᵀ·hessian·δ / 2."""

    value: Array
    gradient: Array  # (r, k)
    hessian: Array  # (r, r)

    def change(self, move: Array) -> Array:
        return jnp.sum((self.gradient + matmul(self.hessian, move) / 2) * move)


class Settings(NamedTuple):
    """What stays the same from step to step."""

    preconditioner: Preconditioner
    penalty: Penalty
    unit: ArrayLike  # a typical size of a prediction
    tol: ArrayLike  # the relative length of a last step
    bounded: ArrayLike  # whether J is known to have a minimum, so that a flat direction is harmless
    estimates: ArrayLike  # whether to use an estimated Hessian for as long as it serves
    stage: Stage | None = None  # if this is only one of several descents, which sets its own ends


class NewtonState(NamedTuple):
    point: Point  # the best so far
    cost: Array  # J there
    model: QuadraticModel  # of the mean loss there
    exact: Array  # whether its Hessian is the true one
    trial: Point  # to be evaluated next
    needs_hessian: Array  # at the trial
    radius: Array  # of the trust region, in z
    length: Array  # of the last undamped step
    slow: Array  # whether that was damped, or little shorter than the one before
    error: Array  # of the point, relative; infinite if it is not known to be near a minimum
    steps: Array
    status: Array


class Newton(NamedTuple):
    """`evaluate(point, needs_hessian)` gives the loss's model. A Hessian not needed is ignored."""

    evaluate: Callable[[Point, Array], QuadraticModel]
    settings: Settings

    def init(self, point: Point) -> NewtonState:
        return first_state(self.settings, point)

    def step(self, state: NewtonState) -> NewtonState:
        return advance(self.settings, state, self.evaluate(state.trial, state.needs_hessian))

    def terminate(self, state: NewtonState) -> Array:
        return state.status


def first_state(settings: Settings, point: Point, hessian: Array | None = None) -> NewtonState:
    """The first trial is the start itself. `hessian` is an estimate to begin with."""
    z, no = point.z, jnp.bool(False)
    unknown = jnp.array(jnp.inf, z.dtype)
    estimate = jnp.zeros((len(z), len(z)), z.dtype) if hessian is None else hessian
    radius = 4 * jnp.maximum(jnp.linalg.norm(z), settings.unit)
    return NewtonState(
        point,
        unknown,
        QuadraticModel(unknown, jnp.zeros_like(z), estimate),
        exact=no,
        trial=point,
        needs_hessian=jnp.bool(hessian is None),
        radius=settings.stage.radius if settings.stage else radius,
        length=unknown,
        slow=no,
        error=unknown,
        steps=jnp.int32(0),
        status=jnp.int32(RUNNING),
    )


def advance(settings: Settings, state: NewtonState, found: QuadraticModel) -> NewtonState:
    """The rest of a step, once the trial has been evaluated."""
    state, recheck = _accept_or_reject(settings, state, found)
    # A step that an estimated Hessian got wrong is tried again with the true one.
    again = state._replace(trial=state.point, needs_hessian=jnp.bool(True))
    return choose(recheck | (state.status != RUNNING), again, _propose(settings, state))


def _accept_or_reject(
    settings: Settings, state: NewtonState, found: QuadraticModel
) -> tuple[NewtonState, Array]:
    """Move to the trial if J is lower there. Also say whether the Hessian is in doubt."""
    eps, move = jnp.finfo(state.cost.dtype).eps, state.trial.z - state.point.z
    length, cost = (
        jnp.linalg.norm(move),
        objective(found.value, settings.penalty, state.trial.theta),
    )
    estimate = _bfgs(state.model.hessian, move, found.gradient - state.model.gradient)
    found = found._replace(hessian=jnp.where(state.needs_hessian, found.hessian, estimate))
    finite = jnp.isfinite(cost + found.gradient.sum() + found.hessian.sum())

    # Near the minimum the change in J is lost in rounding, but the gradients still show it.
    penalty_change = _penalty_change(settings.penalty, state.point.theta, state.trial.theta)
    by_gradients = jnp.sum((state.model.gradient + found.gradient) * move) / 2 + penalty_change
    visible = abs(cost - state.cost) > eps ** (2 / 3) * abs(state.cost)
    change = jnp.where(visible, cost - state.cost, by_gradients)
    as_forecast = change < (state.model.change(move) + penalty_change) / 4

    moved = length > 0
    radius = jnp.where(as_forecast, jnp.maximum(state.radius, 2 * length), length)
    accepted = state._replace(
        point=state.trial,
        cost=cost,
        model=found,
        exact=state.needs_hessian,
        radius=jnp.where(moved, radius, state.radius),
        steps=state.steps + moved.astype(jnp.int32),
    )
    stuck = (state.error < eps**0.5) | (_relative(settings, length, state) < 3 * LEAST_RADIUS * eps)
    status = jnp.where(state.exact & stuck, STALLED, state.status)
    rejected = state._replace(
        radius=jnp.where(state.exact, length / 3, state.radius),
        status=jnp.where(finite | moved, status, DIVERGED),
    )
    better = finite & ((change < 0) | ~(moved | state.exact))
    return choose(better, accepted, rejected), ~better & ~state.exact


def _propose(settings: Settings, state: NewtonState) -> NewtonState:
    """Choose the next trial, or take a last step that is too short to need checking."""
    search = _trust_region_step(settings, state)
    length, trial = search.newton_length, search.trial
    error = jnp.where(state.exact & search.trusted, _relative(settings, length, state), jnp.inf)
    rate = jnp.where(jnp.isfinite(state.length), length / state.length, FIRST_RATE)
    slow = ~(rate <= SLOW) | (length > state.radius)
    # A step with the true Hessian squares the error, and others shrink it at the last rate.
    share = _relative(settings, jnp.linalg.norm(trial.z - state.point.z), state)
    closing = share * jnp.where(state.exact, jnp.minimum(rate, share), rate) * 2 <= settings.tol
    going_on = state._replace(
        trial=trial,
        needs_hessian=jnp.logical_not(settings.estimates) | slow | closing,
        length=length,
        slow=slow,
        error=error,
    )
    change = state.model.change(trial.z - state.point.z)
    change += _penalty_change(settings.penalty, state.point.theta, trial.theta)
    arrived = going_on._replace(
        point=trial,
        cost=state.cost + change,
        error=error**2,
        steps=state.steps + 1,
        status=jnp.int32(CONVERGED),
    )
    last = error <= settings.tol
    if settings.stage:
        last |= (length <= state.radius) & (-change < settings.stage.enough)
    return choose(last, arrived, going_on)


class _Search(NamedTuple):
    """For the damping that gives a step of about the trust radius."""

    trials: Array
    damping: Array  # to try next
    too_little: Array
    too_much: Array
    trial: Point  # the last that lay within the radius
    done: Array
    newton_length: Array  # with no damping; infinite if the Hessian is not positive
    trusted: Array  # whether that length is the distance to a minimum


def _trust_region_step(settings: Settings, state: NewtonState) -> _Search:
    """Newton's step if it is within the radius. Else add to the curvature until it is."""
    point, (_, gradient, hessian), radius = state.point, state.model, state.radius
    penalty, eps = settings.penalty, jnp.finfo(hessian.dtype).eps
    hessian = smooth_hessian(hessian, settings.preconditioner, penalty)
    sizes, scale = abs(diagonal(hessian)), jnp.linalg.norm(gradient) / radius
    scale = jnp.where(scale > 0, scale, sizes.max() + jnp.sqrt(jnp.finfo(hessian.dtype).tiny))
    hessian = floored(hessian, scale)
    # The minimum may have no curvature, or nearly none, where l1 holds θ at 0 or J has a facet.
    if penalty.l1 is not None or settings.stage:
        size = jnp.where(sizes.any(), sizes.max(), scale)
        enough = jnp.isfinite(factored(plus_diagonal(hessian, eps**0.75 * size))[0]).all()
        hessian = plus_diagonal(hessian, jnp.where(enough, eps**0.75, eps**0.5) * size)

    def attempt(search: _Search) -> _Search:
        upper, inverse = factored(plus_diagonal(hessian, search.damping))
        positive = jnp.isfinite(inverse).all()
        curvature = jax.tree.map(lambda a: jnp.where(positive, a, 0), (upper, inverse))
        trial, certified = preconditioned.step(
            point, gradient, settings.preconditioner, penalty, curvature
        )
        length = jnp.linalg.norm(trial.z - point.z)
        length = jnp.where(positive & ~jnp.isnan(length), length, jnp.inf)
        first, within = search.trials == 0, length <= radius

        too_little = jnp.where(within, search.too_little, search.damping)
        too_much = jnp.where(within, search.damping, search.too_much)
        ratio = jnp.where(positive, length / radius, 1)
        damping = search.damping * jnp.where(within, ratio.clip(eps**0.5) / 4, ratio.clip(4, 1e6))
        bracketed = (too_little > 0) & (too_much < jnp.inf)
        damping = jnp.where(bracketed, jnp.sqrt(too_little) * jnp.sqrt(too_much), damping)
        trusted = positive & certified & (settings.bounded | _has_digits(sizes, inverse))
        return _Search(
            search.trials + 1,
            jnp.where(first, scale, damping),
            too_little,
            too_much,
            choose(within, trial, search.trial),
            within & (first | (length >= radius / 2) | (too_much < 1.1 * too_little)),
            jnp.where(first, length, search.newton_length),
            jnp.where(first, trusted, search.trusted),
        )

    zero, no = jnp.zeros_like(radius), jnp.bool(False)
    start = _Search(jnp.int32(0), zero, zero, zero + jnp.inf, point, no, zero, no)
    return lax.while_loop(lambda s: ~s.done & (s.trials < DAMPING_TRIALS), attempt, start)


def smooth_hessian(hessian: Array, preconditioner: Preconditioner, penalty: Penalty) -> Array:
    """The loss's Hessian in z, with l2's added unless the step for l1 will add it."""
    if penalty.l2 is None or preconditioner.whitener is None:
        return hessian
    rows = preconditioner.whitener * penalty.ridge
    return jnp.add(hessian, matmul(rows.T, rows))


def _has_digits(sizes: Array, inverse: Array) -> Array:
    """Whether no curvature is lost in the rounding of the others, as it is where θ runs away."""
    eps, spread = jnp.finfo(inverse.dtype).eps, (inverse**2).sum(axis=1)
    scaled = jnp.max(jnp.where(sizes > 0, sizes * spread, jnp.inf)) * eps < WORST_CONDITION
    return jnp.logical_and(scaled, sizes.max() * spread.max() * eps**1.5 < 1)


def _relative(settings: Settings, length: Array, state: NewtonState) -> Array:
    """A length against θ's, where a large intercept counts only for its rounding."""
    z, unit = state.point.z, settings.unit
    whole, slopes = jnp.linalg.norm(z), jnp.linalg.norm(z[1:])
    scale = jnp.maximum(jnp.maximum(slopes, jnp.minimum(whole, unit)), jnp.minimum(unit, 1) / 1000)
    return jnp.maximum(length - ROUNDINGS * jnp.finfo(z.dtype).eps * whole, 0) / scale


def _penalty_change(penalty: Penalty, before: Array, after: Array) -> Array:
    """By the midpoint rule, which is exact for l2. Subtracting two values would cancel."""
    change = jnp.sum(jax.grad(penalty.smooth().value)((before + after) / 2) * (after - before))
    if penalty.l1 is not None:
        change += jnp.sum(penalty.lasso * (abs(after) - abs(before)))
    return change


def _bfgs(hessian: Array, move: Array, turn: Array) -> Array:
    """A Hessian that agrees with how the gradient turned over a move."""
    expected = matmul(hessian, move)
    seen, foreseen = jnp.sum(turn * move), jnp.sum(expected * move)
    updated = hessian + turn * turn.T / seen - expected * expected.T / foreseen
    return jnp.where((seen > 0) & (foreseen > 0), updated, hessian)

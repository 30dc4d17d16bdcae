"""The default step on any cost: θ := θ − (|J″| + μD²)⁻¹·J′, with Levenberg's damping μ.

D is each parameter's scale, about √|J″ᵢᵢ|, so the units of θ and J do not matter. |J″| has the
eigenvalues of the scaled Hessian made positive, so every step leads downhill and away from
saddles. A step is kept only if it lowers J, and μ follows how well the fall was forecast.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.core.curvature import DENSE_LIMIT, Dense, Hessian, Products, measure
from gdjax.core.implicit import Map
from gdjax.core.matrices import ROUNDINGS
from gdjax.core.optimality import largest, only_if
from gdjax.core.solver import choose

FIRST_DAMPING = 1.0  # as large as the curvature: a cautious start stays in the valley it is in
RAISE, LOWER = 4, 3  # the damping's factors after a refused step, and at most after a kept one
EXACT, LOWER_IF_EXACT = 1e-6, 100  # a forecast this good shows that J is quadratic
LEAST_GAIN = 1e-4  # the share of the forecast fall that a step must achieve
TRIALS = 100  # for one step, over which the damping grows by 1e60
MEMORY, MOST_MEMORY = 0.9, 1e4  # a scale keeps this much of itself, up to this times its measure
SIZE_WEIGHT = 0.1  # of a parameter's own size in its scale, as tuned on far starts of curve fits
# Where the Hessian comes from: J″ itself, or differences of J′ over ε to one of these powers. The
# wide span lies between rounding and truncation, and the narrow one closes in on a kink.
SOURCES = AUTODIFF, WIDE, NARROW = range(3)
WIDE_SPAN, NARROW_SPAN = 0.4, 0.75
ESCAPE_AT, STALLED_AT = 3, 5  # idle steps; three in a row have tried every source
FAINT = 100  # ε of the greatest curvature; one below this has few digits
ESCAPE_LENGTHS = 24  # each four times the last, up to the size of θ


class DampedState(NamedTuple):
    scale: Array  # D
    damping: Array  # μ
    source: Array  # of the Hessian
    lowest_cost: Array
    least_slope: Array  # the least of max|J′ / D| since J last fell visibly
    idle: Array  # steps since either of those two fell
    distance: Array  # the length of the next undamped step relative to θ's, where it is known
    crept: Array  # whether J has ever fallen along a direction of faint curvature
    singular: Array  # whether some curvature is now lost in rounding

    @property
    def stalled(self) -> Array:
        """Whether no step can lower J, so that θ will not move again."""
        return self.idle >= STALLED_AT

    def may_have_arrived(self, tol: Array) -> Array:
        """A level valley is a minimum. But one that fell until rounding hid it may fall further."""
        return (self.stalled | (self.distance <= tol)) & ~(self.crept & self.singular)


class Iterate(NamedTuple):
    """Here θ is flattened to a vector."""

    theta: Array
    cost: Array
    grad: Array


class DampedNewton(NamedTuple):
    objective: Map
    exact: bool  # whether autodiff gives J″
    eps: float  # of the least precise of θ's parts and J

    def step(self, at: Iterate, state: DampedState) -> tuple[Iterate, DampedState]:
        """After an idle step, try what may unblock the next: no damping, and another Hessian.

        Differences of J′ see kinks, which J″ does not.
        """
        retry = state.idle > 0
        state = state._replace(
            damping=jnp.where(retry, 0, state.damping),
            source=jnp.where(retry, (state.source + 1) % len(SOURCES), state.source),
        )
        curvature, scale = measure(
            self._hessian(at, state), state.scale, lambda own: _scale(own, at, state)
        )
        new, damping = self._search(at, curvature, scale, state.damping)
        new = only_if(
            state.idle == ESCAPE_AT, lambda: self._escape(new, curvature.way_out() / scale), new
        )
        # There is no way on without J′, and the run is to say so.
        new = new._replace(theta=jnp.where(jnp.isfinite(at.grad).all(), new.theta, jnp.nan))

        slope = largest(new.grad / scale)
        fell = new.cost < state.lowest_cost - self._rounding(at, scale)
        flatter = (slope < state.least_slope / 2) & jnp.any(new.theta != at.theta)
        progress = (new.cost < state.lowest_cost) | flatter
        if isinstance(curvature, Dense):
            state = self._survey(at, new, curvature, scale, state)
        return new, state._replace(
            scale=scale,
            damping=damping,
            lowest_cost=jnp.minimum(new.cost, state.lowest_cost),
            least_slope=jnp.where(
                fell | flatter | jnp.isinf(state.least_slope), slope, state.least_slope
            ),
            idle=jnp.where(progress, 0, state.idle + 1),
        )

    def _survey(
        self, old: Iterate, new: Iterate, curvature: Dense, scale: Array, state: DampedState
    ) -> DampedState:
        """Note what the eigenvalues say of the way that is left."""
        ahead, _ = curvature.step(new.grad / scale, jnp.asarray(self.eps, scale.dtype))
        fall, square = old.cost - new.cost, jnp.sum((scale * (new.theta - old.theta)) ** 2)
        is_faint = fall.astype(scale.dtype) < FAINT * self.eps * largest(curvature.values) * square
        return state._replace(
            distance=largest(ahead) / largest(scale * new.theta),
            crept=state.crept | (is_faint & (fall > self._rounding(old, scale))),
            singular=jnp.where(state.source == AUTODIFF, curvature.is_singular, state.singular),
        )

    def _hessian(self, at: Iterate, state: DampedState) -> Hessian:
        size = jnp.maximum(largest(state.scale * at.theta), _root(at.cost, at.theta))
        span = jnp.where(state.source == NARROW, self.eps**NARROW_SPAN, self.eps**WIDE_SPAN)
        reach = span * jnp.where(size > 0, size, 1) / state.scale
        differenced = Hessian.differenced(self.objective, at.theta, reach)
        if not self.exact:
            return differenced
        return Hessian.exact(self.objective, at.theta).unless(state.source != AUTODIFF, differenced)

    def _search(
        self, at: Iterate, curvature: Dense | Products, scale: Array, damping: Array
    ) -> tuple[Iterate, Array]:
        """Raise the damping until a step lowers J. Return where it leads, and the next damping."""
        dtype, rounding = at.theta.dtype, self._rounding(at, scale)

        def attempt(search: _Search) -> _Search:
            z, forecast = curvature.step(at.grad / scale, search.damping)
            theta = at.theta + z / scale
            trial = Iterate(theta, *jax.value_and_grad(self.objective)(theta))
            # Near the minimum the fall in J is lost in rounding, but the gradients still show it.
            fall = at.cost - trial.cost
            by_gradients = -jnp.sum((at.grad + trial.grad) / scale * z) / 2
            gain = jnp.where(abs(fall) <= rounding, by_gradients, fall.astype(dtype)) / forecast
            kept = (gain > LEAST_GAIN) & jnp.isfinite(trial.grad).all() | (trial.cost == -jnp.inf)

            # Nielsen's rule: a gain of ½ leaves the damping as it is.
            factor = jnp.maximum(1 - (2 * gain - 1) ** 3, 1 / LOWER)
            factor = jnp.where(abs(gain - 1) < EXACT, 1 / LOWER_IF_EXACT, factor)
            too_short = largest(z) <= self.eps * largest(scale * at.theta)
            return _Search(
                choose(kept, trial, at),
                search.damping * jnp.where(kept, factor, RAISE),
                search.trials + 1,
                kept | too_short | (search.trials == TRIALS),
            )

        damping = jnp.maximum(damping, ROUNDINGS * self.eps)
        found = lax.while_loop(
            lambda search: ~search.done,
            attempt,
            _Search(at, damping, jnp.int32(1), jnp.bool(False)),
        )
        return found.best, found.damping

    def _escape(self, at: Iterate, line: Array) -> Iterate:
        """Leave a saddle: go just far enough along a line, either way, for J to fall clearly."""
        line /= largest(line)
        size, whole = largest(line * at.theta), largest(at.theta)
        size = jnp.where(size > self.eps**0.5 * whole, size, jnp.maximum(whole, 1))

        def attempt(carry: tuple[Array, Iterate]) -> tuple[Array, Iterate]:
            k, _ = carry
            length = jnp.ldexp(jnp.where(k % 2 == 0, size, -size), 2 * (k // 2 - ESCAPE_LENGTHS))
            theta = at.theta + length * line
            return k + 1, Iterate(theta, *jax.value_and_grad(self.objective)(theta))

        def falls(trial: Iterate) -> Array:
            is_lower: Array = trial.cost < at.cost - self.eps**0.5 * abs(at.cost)
            return is_lower & jnp.isfinite(trial.grad).all()

        def going(carry: tuple[Array, Iterate]) -> Array:
            k, trial = carry
            return (k // 2 <= ESCAPE_LENGTHS) & ~falls(trial) & jnp.isfinite(line).all()

        _, trial = lax.while_loop(going, attempt, (jnp.int32(0), at))
        return choose(falls(trial), trial, at)

    def _rounding(self, at: Iterate, scale: Array) -> Array:
        """Of J. A sum of small residuals also carries the rounding of the predictions."""
        root = _root(at.cost, at.theta)
        error: Array = ROUNDINGS * self.eps * root * (root + largest(scale * at.theta))
        return error.astype(at.cost.dtype)


class _Search(NamedTuple):
    best: Iterate
    damping: Array
    trials: Array
    done: Array


def first_state(at: Iterate) -> DampedState:
    return DampedState(
        rough_scale(at),
        jnp.asarray(FIRST_DAMPING, at.theta.dtype),
        source=jnp.int32(AUTODIFF),
        lowest_cost=at.cost,
        least_slope=jnp.asarray(jnp.inf, at.theta.dtype),
        idle=jnp.int32(0),
        distance=jnp.zeros((), at.theta.dtype),
        crept=jnp.bool(False),
        singular=jnp.bool(False),
    )


def rough_scale(at: Iterate) -> Array:
    """From J′ alone, as if moving any parameter by its own size changed J alike."""
    sizes = jnp.where(at.theta == 0, 1, abs(at.theta))
    change = largest(at.grad * sizes)
    root = jnp.where(change > 0, jnp.sqrt(change), _root(at.cost, at.theta))
    return jnp.where(root > 0, root, 1) / sizes


def _scale(own: Array, at: Iterate, state: DampedState) -> Array:
    """D, from the parameters' `own` curvatures.

    One that J hardly feels, as the rate of a term that has died away, would be flung ever further
    out. So its size and its earlier scale hold it back, unless the last step was idle.
    """
    by_size = SIZE_WEIGHT * jnp.sqrt(largest(at.grad * at.theta)) / abs(at.theta)
    held = own
    if own.size <= DENSE_LIMIT:  # among many parameters, some are near 0 by chance
        held = jnp.maximum(own, jnp.where(jnp.isfinite(by_size), by_size, 0))
    # Before the first step there is no slope yet, and the scale is only a guess.
    remembered = jnp.where(jnp.isfinite(state.least_slope), MEMORY * state.scale, 0)
    held = jnp.clip(remembered, held, MOST_MEMORY * held)
    scale = jnp.where(state.idle > 0, own, held)
    return jnp.where(scale > 0, scale, jnp.where(held > 0, held, rough_scale(at)))


def _root(cost: Array, like: Array) -> Array:
    """√|J|, which is in the units of Dθ."""
    return jnp.sqrt(abs(cost)).astype(like.dtype)

"""Newton's step where the Hessian is too large to whiten by, in NumPy or JAX.

The step solves (H + μ·S²)·move = −J′ only as accurately as progress needs, where S holds the
columns' sizes. The damping μ = ‖J′‖ / radius keeps it within that radius, and vanishes with J′.
With l1, no coefficient crosses zero within a step: it stops there, and the others make up for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gdjax.arrays import Tree, namespace
from gdjax.core.active_set import FEWEST_ENTERING
from gdjax.core.conjugate_gradients import Solved
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING, STALLED, choose, repeat

FORCING = 0.1  # the greatest share of the gradient that a solve may leave
WIDENING = 8  # of the radius, after a step that went as forecast
CLIPPINGS = 6  # solves in one step, each of which holds at zero what crossed it in the last
PATIENCE, PATIENCE_WHEN_NEAR = 12, 2  # steps that lower neither J nor its gradient
ENOUGH_PROGRESS = 0.5  # the share of the gradient that a step may leave, and still count


class Local(NamedTuple):
    """The smooth part of J at a point."""

    value: Any
    gradient: Any  # (p, k)
    curvature: Tree  # whatever `Hessian` needs
    details: Tree = None  # and whatever the caller wants to know of the point that is kept


class Hessian(Protocol):
    def times(self, curvature: Tree, move: Any, /) -> Any:
        """H·move."""

    def solve(self, curvature: Tree, b: Any, free: Any, damping: Any, enough: Any, /) -> Solved:
        """(H + diag(damping))⁻¹·b over the free coefficients, to a scaled residual of `enough`."""


class Settings(NamedTuple):
    sizes: Any  # (p, 1), positive: the scaled coordinates are sizes · β
    free: Any  # (p, 1): the coefficients that may move
    lasso: Any  # (p, 1) or (p, k): the l1 penalty is Σ lasso·|β|; None if there is none
    unit: Any  # (k,): a typical size of a prediction
    assumed: Any  # the least scaled curvature to assume, where steps have shown no smaller
    known: Any  # and the least that there can be
    tol: Any  # the relative distance from the minimum to aim for
    near: Any  # and the most that counts as converged
    quadratic: bool
    steady: bool  # whether curvature changes smoothly, so that what a solve met still holds


class State(NamedTuple):
    beta: Any
    local: Local
    radius: Any
    least: Any  # the least scaled curvature that solves have met
    latest: Any  # that which the last step met
    first: Any  # the gradient's length at the start, (k,)
    best: Any  # and the least share of that since
    idle: Any  # steps without progress
    error: Any  # the relative distance from the minimum, as ‖J′‖ / curvature
    steps: Any
    products: Any
    status: Any


class TruncatedNewton(NamedTuple):
    evaluate: Callable[[Any], Local]
    hessian: Hessian
    settings: Settings

    def init(self, beta: Any) -> State:
        return self.start(beta, self.evaluate(beta))

    def start(self, beta: Any, local: Local) -> State:
        """`init`, for a point that has been evaluated."""
        xp, settings = namespace(beta), self.settings
        never, none = xp.asarray(xp.inf, beta.dtype), xp.int32(0)
        length = _norm(self._downhill(beta, local) / settings.sizes)
        radius = 4 * xp.maximum(_norm(beta * settings.sizes), settings.unit).max()
        if settings.quadratic and settings.lasso is None:
            radius = never
        state = State(
            beta, local, radius, never, never, length, never, none, never, none, none, none
        )
        finite = xp.isfinite(local.value + length.sum())
        return choose(finite, self._judged(state), state._replace(status=xp.int32(DIVERGED)))

    def terminate(self, state: State) -> Any:
        return state.status

    def step(self, state: State) -> State:
        settings, (beta, local, *_) = self.settings, state
        xp, downhill = namespace(beta), self._downhill(beta, local)
        pull = _norm(downhill / settings.sizes)
        solved = self._move(state, downhill, pull)
        trial, length = beta + solved.x, _norm(solved.x * settings.sizes)
        found = self.evaluate(trial)

        # Near the minimum the change in J is lost in rounding, but the gradients still show it.
        eps = xp.finfo(beta.dtype).eps
        visible = abs(found.value - local.value) > eps ** (2 / 3) * abs(local.value)
        by_gradients = ((local.gradient + found.gradient) * solved.x).sum() / 2
        change = xp.where(visible, found.value - local.value, by_gradients)
        if settings.lasso is not None:
            change = change + (settings.lasso * (abs(trial) - abs(beta))).sum()
        better = (change < 0) & xp.isfinite(found.value + found.gradient.sum())
        as_forecast = better & (change < -(downhill * solved.x).sum() / 8)

        longest = length.max()
        shorter = xp.minimum(state.radius, xp.where(longest > 0, longest, state.radius)) / 2
        moved = length > 0
        met = xp.where(moved, pull / xp.where(moved, length, 1), xp.inf).min()
        state = state._replace(
            radius=xp.where(as_forecast, WIDENING * state.radius, shorter),
            least=xp.minimum(state.least, solved.least) if settings.steady else state.least,
            idle=xp.where(visible & xp.isfinite(longest), 0, state.idle + 1).astype(xp.int32),
            products=state.products + solved.products,
        )
        accepted = state._replace(beta=trial, local=found, latest=met, steps=state.steps + 1)
        return self._judged(choose(better, accepted, state))

    def _downhill(self, beta: Any, local: Local) -> Any:
        """−J′ or, at a zero of l1, as much of it as the penalty does not hold back."""
        xp, lasso, gradient = namespace(beta), self.settings.lasso, local.gradient
        if lasso is not None:
            at_zero = gradient - xp.clip(gradient, -lasso, lasso)
            gradient = xp.where(beta == 0, at_zero, gradient + lasso * xp.sign(beta))
        return xp.where(self.settings.free, -gradient, 0)

    def _scale(self, state: State) -> tuple[Any, Any]:
        """The size of each target's β, and the curvature that makes a gradient a distance."""
        xp, settings = namespace(state.beta), self.settings
        size = xp.maximum(_norm(state.beta * settings.sizes), settings.unit / 1000)
        seen = xp.minimum(xp.minimum(state.least, state.latest), settings.assumed)
        return size, xp.maximum(seen, settings.known)

    def _judged(self, state: State) -> State:
        xp, settings = namespace(state.beta), self.settings
        pull = _norm(self._downhill(state.beta, state.local) / settings.sizes)
        size, curvature = self._scale(state)
        error = (pull / size).max() / curvature
        share = (pull / xp.where(state.first > 0, state.first, 1)).max()
        progress = share < ENOUGH_PROGRESS * state.best
        idle = xp.where(progress, 0, state.idle).astype(xp.int32)
        near = error <= settings.near
        stuck = idle >= xp.where(near, PATIENCE_WHEN_NEAR, PATIENCE)
        status = xp.where(stuck, xp.where(near, CONVERGED, STALLED), RUNNING)
        status = xp.where(error <= settings.tol, CONVERGED, status).astype(xp.int32)
        best = xp.where(progress, share, state.best)
        return state._replace(best=best, idle=idle, error=error, status=status)

    def _move(self, state: State, downhill: Any, pull: Any) -> Solved:
        settings, beta, curvature = self.settings, state.beta, state.local.curvature
        xp, lasso = namespace(beta), settings.lasso
        size, least = self._scale(state)
        damping = pull.max() / state.radius * settings.sizes**2
        enough = settings.tol / 2 * least * xp.maximum(size, pull / 4)
        if lasso is not None or not settings.quadratic:  # J's model is not exact, so spare work
            share = xp.sqrt(pull / xp.where(state.first > 0, state.first, 1))
            enough = xp.maximum(enough, xp.minimum(share, FORCING) * pull)
        enough = xp.minimum(enough, FORCING * pull)
        if lasso is None:
            return self.hessian.solve(curvature, downhill, settings.free, damping, enough)

        # The zeros with the steepest gradients enter, up to as many as are already in.
        waiting = xp.where(beta == 0, abs(downhill) / settings.sizes, 0)
        room = xp.maximum(xp.count_nonzero(beta, axis=0), FEWEST_ENTERING).clip(0, len(beta))
        bar = xp.take_along_axis(xp.sort(waiting, axis=0), (len(beta) - room)[None], axis=0)
        entering = (waiting > 0) & (waiting >= bar)
        signs = xp.where(lasso > 0, xp.sign(xp.where(beta == 0, downhill, beta)), 0)

        def clip(last: _Clipping) -> _Clipping:
            b = downhill - damping * last.solved.x - self.hessian.times(curvature, last.solved.x)
            again = self.hessian.solve(curvature, b * last.free, last.free, damping, enough)
            return clipped(last, again)

        def clipped(last: _Clipping, more: Solved) -> _Clipping:
            move, products = last.solved.x + more.x, last.solved.products + more.products
            crossing = (beta + move) * signs < 0
            least = xp.minimum(last.solved.least, more.least)
            solved = Solved(xp.where(crossing, -beta, move), least, products)
            return _Clipping(solved, last.free & ~crossing, crossing.any(), last.count + 1)

        free = settings.free & ((beta != 0) | entering | (lasso == 0))
        nothing = Solved(0 * beta, xp.asarray(xp.inf, beta.dtype), xp.int32(0))
        whole = self.hessian.solve(curvature, downhill * free, free, damping, enough)
        start = clipped(_Clipping(nothing, free, None, xp.int32(0)), whole)
        return repeat(lambda c: c.crossed & (c.count < CLIPPINGS), clip, start).solved


class _Clipping(NamedTuple):
    solved: Solved
    free: Any  # (p, k)
    crossed: Any
    count: Any


def _norm(x: Any) -> Any:
    return namespace(x).linalg.norm(x, axis=0)

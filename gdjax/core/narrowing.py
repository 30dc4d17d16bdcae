"""The minimum of a loss with a kink, such as a quantile's, in NumPy or JAX.

Such a J is all flat facets, so Newton's step has no curvature to use. Rounding the kink off over
a width gives it some. The minimum is followed as the width narrows, until it is lost in rounding.
Once only the rows that the fit passes through lie within the width, θ is linear in it, and the last
two minima foretell the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gdjax.arrays import Tree, namespace
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING, STALLED, choose, repeat
from gdjax.core.truncated_newton import State, TruncatedNewton

STAGE_LIMIT = 100
EASING, MOST_EASING = 4.0, 256.0  # of the width from stage to stage; it grows while they are easy
LAST_WIDTH = 1e-10  # over J, which is then above its minimum by less than this share
LEAST_WIDTH = 64  # roundings of a prediction
CENTRING = 0.01  # of one row's share of the width: a fall in J that is not worth another step
REACH = 4.0  # widths: how far a first step is trusted


class Stage(NamedTuple):
    """What is asked of Newton's steps."""

    width: Any
    radius: Any  # to begin with
    enough: Any  # a step that lowers J by less is the last


class Solved(NamedTuple):
    point: Tree
    size: Any  # of a prediction there
    cost: Any
    steps: Any
    status: Any  # Newton's; a stall is at the rounding of θ, which is near enough


class Path(NamedTuple):
    point: Tree  # the minimum for this width
    width: Any
    slope: Tree  # of the point in the width
    size: Any
    cost: Any
    easing: Any
    steps: Any
    status: Any


class Narrowing(NamedTuple):
    """A solver whose step is a whole descent, `minimise(stage, start)`, on a smoothed loss."""

    minimise: Callable[[Stage, Tree], Solved]
    rows: Any
    unit: Any  # a spread of y that outliers do not sway, as they do J

    def init(self, point: Tree, size: Any = 0.0, cost: Any = 0.0) -> Path:
        """J at the start is a typical residual, and so the first width."""
        xp = namespace(cost)
        width = xp.where(cost > 0, cost, xp.finfo(cost.dtype).eps * self.unit)
        level = jax.tree.map(lambda part: 0 * part, point)
        easing = xp.ones_like(cost)
        return Path(point, width, level, size, cost, easing, xp.int32(0), xp.int32(RUNNING))

    def step(self, path: Path) -> Path:
        xp = namespace(path.width)
        least, rounding = self._least(path)
        width = xp.maximum(path.width / path.easing, least / 2)
        start = jax.tree.map(lambda at, by: at + by * (width - path.width), path.point, path.slope)
        enough = xp.maximum(CENTRING * width / self.rows, 16 * rounding * (rounding / width))
        found = self.minimise(Stage(width, REACH * width, enough), start)

        gap = xp.where(width < path.width, width - path.width, 1)
        slope = jax.tree.map(lambda new, old: (new - old) / gap, found.point, path.point)
        slope = choose(width < path.width, slope, path.slope)
        faster = xp.minimum(path.easing * EASING, MOST_EASING)
        easing = xp.where(found.steps > 1, EASING, faster)
        path = Path(
            found.point, width, slope, found.size, found.cost, easing, path.steps + 1, path.status
        )
        status = xp.where(width <= self._least(path)[0], CONVERGED, RUNNING)
        status = xp.where(found.status == RUNNING, STALLED, status)  # it ran out of steps
        status = xp.where(found.status == DIVERGED, DIVERGED, status)
        return path._replace(status=status.astype(xp.int32))

    def terminate(self, path: Path) -> Any:
        return path.status

    def _least(self, path: Path) -> tuple[Any, Any]:
        """The width to end at, and the rounding of a residual."""
        xp = namespace(path.width)
        eps = xp.finfo(path.width.dtype).eps
        rounding = eps * xp.maximum(path.size, eps * self.unit)
        last = LAST_WIDTH * xp.minimum(path.cost, self.unit)
        return xp.maximum(last, LEAST_WIDTH * rounding), rounding


def by_truncated_newton(
    newton: TruncatedNewton, stage: Stage, beta: Any, limit: int, products: int
) -> Solved:
    """One stage, of at most `limit` steps and about so many products with the Hessian."""
    xp, sizes, lasso = namespace(beta), newton.settings.sizes, newton.settings.lasso

    def unfinished(carry: tuple[Any, State]) -> Any:
        count, state = carry
        return (count < limit) & (state.products <= products) & (state.status == RUNNING)

    def step(carry: tuple[Any, State]) -> tuple[Any, State]:
        count, before = carry
        after = newton.step(before)
        move = after.beta - before.beta
        change = (before.local.gradient * move).sum()
        if lasso is not None:
            change += (lasso * (abs(after.beta) - abs(before.beta))).sum()
        undamped = xp.linalg.norm(move * sizes) < before.radius / 2
        last = (after.steps > before.steps) & undamped & (-change < stage.enough)
        return count + 1, after._replace(status=xp.where(last, CONVERGED, after.status))

    count, end = repeat(
        unfinished, step, (xp.int32(0), newton.init(beta)._replace(radius=stage.radius))
    )
    cost = end.local.value + (0 if lasso is None else (lasso * abs(end.beta)).sum())
    return Solved(end.beta, xp.linalg.norm(end.beta * sizes), cost, count, end.status)

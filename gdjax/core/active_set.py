"""The minimum of a quadratic with an l1 penalty, by the active-set method.

Preconditioning would destroy the proximal step, so Newton's step is taken on the coefficients
that are not zero. A coefficient leaves that set when it reaches zero, and enters when its
gradient outweighs its penalty. When none can enter, the optimality (KKT) conditions hold.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import matmul
from gdjax.core import solver
from gdjax.core.solver import CONVERGED, RUNNING

GRADIENT_ROUNDING = 32  # the roundings that a gradient may hold, and still count as optimal
FLOOR = 45  # roundings added to the factor: dependent columns give a long step, which 0 cuts short
FEWEST_ENTERING = 32  # may enter at once, or as many as are active: so the set can double
LONGER_STEPS = (0.1, 0.3, 1.0)  # shares of Newton's step, tried beyond the first zero


class ActiveSetState(NamedTuple):
    theta: Array  # (p,)
    residual: Array  # (n,)
    entering: Array  # (p,), the zeros that the next step moves too
    settled: Array  # the full steps taken since the set last changed
    status: Array


class ActiveSet(NamedTuple):
    """Minimises ‖X(θ − θ₀) − residual‖² / 2 + Σ l1·|θ|, where X (n, p) has unit columns."""

    X: Array
    residual: Array  # at θ₀, (n,)
    l1: Array  # (p,)

    def init(self, theta: Array) -> ActiveSetState:
        none = jnp.zeros(theta.shape, bool)
        return ActiveSetState(theta, self.residual, none, jnp.int32(0), jnp.int32(RUNNING))

    def step(self, state: ActiveSetState) -> ActiveSetState:
        theta, residual, entering, settled, _ = state
        downhill = matmul(residual, self.X)
        signs = jnp.sign(jnp.where(entering, downhill, theta))
        move = newton_on(signs != 0, self.X, downhill - self.l1 * signs)

        # A coefficient that would enter with the wrong sign stays out, and the step is retried.
        backwards = entering & (move * signs <= 0)
        retry = backwards.any()
        crossing = (theta + move) * signs < 0
        moved = jnp.where(retry, theta, self._stop_at_zeros(state, move, crossing))
        residual = residual - matmul(self.X, moved - theta)
        full_steps = jnp.where(crossing.any(), 0, jnp.where(entering.any(), 1, settled + 1))
        settled = jnp.where(retry, settled, full_steps)
        violators = self._violators(moved, residual) & (settled > 0)
        entering = jnp.where(retry, entering & ~backwards, violators)

        done = (settled > 1) & ~entering.any()  # the second step removed the rounding of the first
        status = jnp.where(done | ~jnp.isfinite(moved).all(), CONVERGED, state.status)
        return ActiveSetState(moved, residual, entering, settled, status)

    def terminate(self, state: ActiveSetState) -> Array:
        return state.status

    def _stop_at_zeros(self, state: ActiveSetState, move: Array, crossing: Array) -> Array:
        """The best of a few shares of the move, where what would cross zero stays at zero."""
        theta = state.theta
        zero_at = jnp.where(crossing, -theta / move, jnp.inf)
        first = jnp.minimum(zero_at.min(), 1)
        shares = jnp.maximum(jnp.array([0, *LONGER_STEPS], theta.dtype), first)[:, None]
        trials = jnp.where(zero_at[None] <= shares, 0, theta[None] + shares * move[None])
        misses = matmul(trials - theta[None], self.X.T) - state.residual[None]
        return trials[jnp.argmin((misses**2).sum(axis=1) / 2 + matmul(abs(trials), self.l1))]

    def _violators(self, theta: Array, residual: Array) -> Array:
        """The zeros whose gradient most outweighs their penalty."""
        size = jnp.linalg.norm(self.residual) + abs(theta).sum()
        rounding = GRADIENT_ROUNDING * jnp.finfo(theta.dtype).eps * size
        excess = jnp.where(theta == 0, abs(matmul(residual, self.X)) - self.l1 - rounding, 0)
        active, rows = jnp.count_nonzero(theta), jnp.count_nonzero(self.X.any(axis=1))
        room = jnp.minimum(jnp.maximum(active, FEWEST_ENTERING), rows - active).clip(1)
        return (excess > 0) & (jnp.argsort(jnp.argsort(-excess)) < room)


def newton_on(active: Array, X: Array, downhill: Array, floor: float = FLOOR) -> Array:
    """(XᵀX)⁻¹·downhill over the active columns, and 0 elsewhere.

    Shapes are fixed, so the work is done at the least of a few sizes that holds those columns.
    """
    order = jnp.argsort(~active)

    def at_size(size: int) -> Array:
        columns = order[:size]
        used = active[columns]
        diagonal = jnp.where(used, floor * jnp.finfo(X.dtype).eps, 1).astype(X.dtype)
        rows = jnp.concatenate([jnp.where(used[None], X[:, columns], 0), jnp.diag(diagonal)])
        factor = jnp.linalg.qr(rows, mode="r")
        move = jax.scipy.linalg.cho_solve((factor, False), jnp.where(used, downhill[columns], 0))
        return jnp.zeros_like(downhill).at[columns].set(jnp.where(used, move, 0))

    sizes = [*(4**power for power in range(3, 8) if 2 * 4**power <= len(active)), len(active)]
    smallest = jnp.argmax(jnp.count_nonzero(active) <= jnp.array(sizes))
    move: Array = lax.switch(smallest, [partial(at_size, size) for size in sizes])
    return move


def unit_columns(X: Array) -> tuple[Array, Array]:
    """X with each column scaled to length 1, and the lengths. A column of zeros counts as 1."""
    largest = abs(X).max(axis=0, initial=jnp.finfo(X.dtype).tiny)  # squares might overflow
    norms = largest * jnp.linalg.norm(X / largest[None], axis=0)
    norms = jnp.where(norms > 0, norms, 1)
    return X / norms[None], norms


def lasso(X: Array, residual: Array, theta: Array, l1: Array) -> tuple[Array, Array]:
    """`ActiveSet`'s minimum for each target, and whether all were certified.

    X is (n, p), `residual` is (n, k), θ is (p, k), and l1 is (p, 1) or (p, k).
    """
    X, norms = unit_columns(X)

    def of_target(columns: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        residual, theta, l1 = columns
        method = ActiveSet(X, residual, l1 / norms)
        end = solver.run(method, method.init(theta * norms), limit=200 + 40 * len(theta))
        return end.theta / norms, end.status == CONVERGED

    thetas, certified = lax.map(
        of_target, (residual.T, theta.T, jnp.broadcast_to(l1, theta.shape).T)
    )
    return thetas.T, certified.all()

"""Preconditioned descent: θ := θ − P·J′(θ), the step that every default fit takes.

P = WWᵀ, where the whitener W makes the columns orthonormal. In the whitened coordinates z, with
θ = Wz, the step is plain gradient descent at α = 1. For the squared loss P is the inverse Hessian,
so the step is Newton's: the first arrives, and any others remove its rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.arrays import matmul
from gdjax.core.active_set import lasso
from gdjax.core.objective import Penalty
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING, STALLED


class Point(NamedTuple):
    """One model in two coordinates. Both are kept, since going between them would lose digits."""

    z: Any  # whitened, (r, k): where the loss is evaluated
    theta: Any  # (p, k): what the penalty sees


class Preconditioner(NamedTuple):
    """It whitens the loss together with l2 or, where there is l1, the loss alone."""

    whitener: Any  # W, (p, r), from z to θ; None with l1
    factor: Any  # R, (r, p), from θ to z; None without l1


def step(
    point: Point,
    gradient: Array,
    preconditioner: Preconditioner,
    penalty: Penalty,
    curvature: tuple[Array, Array] | None = None,
) -> tuple[Point, Array]:
    """Go to the minimum of J's quadratic model, and say whether it was surely found.

    `gradient` (r, k) is the loss's, in z. Where the Hessian in z is not the identity, `curvature`
    holds its factor U and U⁻¹.
    """
    whitener, factor = preconditioner
    if penalty.l1 is None:
        if penalty.l2 is not None:
            gradient += matmul(whitener.T, jax.grad(penalty.value)(point.theta))
        move = -gradient
        if curvature:
            move = matmul(curvature[1], matmul(curvature[1].T, move))
        return Point(point.z + move, point.theta + matmul(whitener, move)), jnp.bool(True)

    X, residual = factor, -gradient
    if curvature:
        X, residual = matmul(curvature[0], X), matmul(curvature[1].T, residual)
    if penalty.l2 is not None:  # l2 is one more row for each coefficient
        X = jnp.concatenate([X, jnp.diag(penalty.ridge[:, 0])])
        residual = jnp.concatenate([residual, -penalty.ridge * point.theta])
    theta, certified = lasso(X, residual, point.theta, penalty.lasso)
    return Point(point.z + matmul(factor, theta - point.theta), theta), certified


class DescentState(NamedTuple):
    point: Point
    loss: Array  # the mean loss there, as the last step foresaw it
    length: Array  # of the last step in z, for each target
    certain: Array  # whether that step surely found the minimum of its model
    steps: Array
    status: Array


class PreconditionedDescent(NamedTuple):
    """The solver for the squared loss, whose Hessian never changes."""

    evaluate: Callable[[DescentState], tuple[Array, Array]]  # the loss and its gradient in z
    preconditioner: Preconditioner
    penalty: Penalty
    contraction: Array | float = 0.0  # the share of a step that is left over, as P is not exact
    tol: Array | float = 0.0  # the relative error at which to stop

    def init(self, point: Point) -> DescentState:
        never = jnp.full(point.z.shape[1], jnp.inf, point.z.dtype)
        return DescentState(
            point, never[0], never, jnp.bool(True), jnp.int32(0), jnp.int32(RUNNING)
        )

    def step(self, state: DescentState) -> DescentState:
        loss, gradient = self.evaluate(state)
        point, certified = step(state.point, gradient, self.preconditioner, self.penalty)
        move = point.z - state.point.z
        loss += jnp.sum((gradient + move / 2) * move)
        if self.penalty.l1 is None:  # then some of that curvature was l2's
            loss -= self.penalty.value(point.theta - state.point.theta)

        length = jnp.linalg.norm(move, axis=0)
        contraction = jnp.where(length > 0, jnp.maximum(self.contraction, length / state.length), 0)
        arrived = contraction * length <= self.tol * jnp.linalg.norm(point.z, axis=0)
        only_rounding = (state.steps > 1) & (length > state.length / 2)
        status = jnp.where((arrived | only_rounding).all(), CONVERGED, RUNNING)
        status = jnp.where(certified, status, STALLED)
        status = jnp.where(jnp.isfinite(length).all(), status, DIVERGED)
        return DescentState(
            point, loss, length, certified, state.steps + 1, status.astype(jnp.int32)
        )

    def terminate(self, state: DescentState) -> Array:
        return state.status

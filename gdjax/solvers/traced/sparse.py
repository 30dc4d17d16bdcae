"""The default descent on a sparse X as one JAX program, matrix-free and on the user's columns."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gdjax.arrays import Tree
from gdjax.core import solver
from gdjax.core.conjugate_gradients import Solved, centred_diagonal, conjugate_gradients
from gdjax.core.implicit import differentiable
from gdjax.core.losses import Loss
from gdjax.core.narrowing import STAGE_LIMIT, Narrowing, Stage, by_truncated_newton
from gdjax.core.newton import STEP_LIMIT
from gdjax.core.objective import Penalty, total_loss
from gdjax.core.sparse import BCOO
from gdjax.core.truncated_newton import Local, Settings, TruncatedNewton
from gdjax.data.block import Block
from gdjax.design.design import Design, Shift
from gdjax.solvers.plain_descent import Goal
from gdjax.solvers.problem import CONVERGED, Specification
from gdjax.solvers.traced.minimise import Minimiser
from gdjax.solvers.traced.rows import SPREAD_ROUNDING, has_y, levels

MOST_PRODUCTS = 2000  # with the Hessian, in one solve


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """Nothing is shifted or scaled, so β is θ with a row for the intercept."""

    X: BCOO
    y: Array  # (m, k)
    shares: Array  # the weights over their sum, (m,)
    design: Design
    loss: Loss
    offset: Array | None  # (m,)

    @staticmethod
    def of(block: Block, wanted: Specification, dtype: DTypeLike) -> "SparseRows":
        X, y = block.X.astype(dtype), jnp.asarray(block.y, dtype)
        weights = (
            jnp.ones(len(y), dtype) if block.weights is None else jnp.asarray(block.weights, dtype)
        )
        offset = None if block.offset is None else jnp.asarray(block.offset, dtype)
        if block.weights is not None:  # a row of zero weight may hold anything
            counts = weights != 0
            X = _with_values(
                X, jnp.where(counts[X.indices[:, 0]] | jnp.isfinite(X.data), X.data, 0)
            )
            y = jnp.where(counts[:, None] | jnp.isfinite(y), y, 0)
            if offset is not None:
                offset = jnp.where(counts | jnp.isfinite(offset), offset, 0)

        def unshifted(n: int) -> Shift:
            return Shift(jnp.zeros(n, dtype), jnp.ones(n, dtype), moves=False, scales=False)

        shifts, one = (unshifted(X.shape[1]), unshifted(y.shape[1])), jnp.ones((), dtype)
        shares = jnp.where(weights < 0, jnp.nan, weights) / weights.sum()
        design = Design(wanted.terms, wanted.intercept, *shifts, one)
        return SparseRows(X, y, shares, design, wanted.loss, offset)

    def matvec(self, beta: Array) -> Array:
        return jnp.asarray(self.X @ beta[1:] + beta[:1])

    def rmatvec(self, rows: Array, X: BCOO | None = None) -> Array:
        return jnp.concatenate([rows.sum(axis=0)[None], (self.X if X is None else X).T @ rows])

    def diagonal(self, weights: Array) -> Array:
        """Of AᵀWA, (p, 1)."""
        X = self.X if self.X.unique_indices else self.X.sum_duplicates(self.X.nse, False)
        return self.rmatvec(weights, _with_values(X, X.data**2))

    def loss_at(self, h: Array) -> Array:
        one = (slice(None), 0) if h.shape[1] == 1 else ...  # a loss need only take vectors
        h = h if self.offset is None else h + self.offset[:, None]
        return total_loss(h[one], self.y[one], self.shares, self.loss)

    def mean_loss(self, beta: Array) -> Array:
        return self.loss_at(self.matvec(beta))

    def known_loss(self, beta: Array, value: Array) -> Array:
        return self.mean_loss(beta)

    def any_y(self, test: Any) -> Array:
        return has_y(self.y, self.shares, test)

    def spreads(self) -> Array:
        """Each column's standard deviation, or 0 if it is constant, (p, 1)."""
        squares = self.diagonal(self.shares[:, None])
        variances = squares - self.rmatvec(self.shares[:, None]) ** 2
        real = variances > SPREAD_ROUNDING * jnp.finfo(squares.dtype).eps * squares
        return jnp.where(real, jnp.sqrt(jnp.where(real, variances, 1)), 0)

    def metric(self, standardize: bool) -> Array:
        metric: Array = self.design.metric
        if not standardize:
            return metric
        spreads = self.spreads()
        return jnp.where(spreads > 0, spreads, metric) * metric


def _with_values(X: BCOO, values: Array) -> BCOO:
    return type(X)((values, X.indices), shape=X.shape, unique_indices=X.unique_indices)


@dataclass(frozen=True)
class _Hessian:
    """Its curvature is each row's weighted second derivative, (m, 1)."""

    rows: SparseRows
    ridge: Array  # l2's part of the diagonal, (p, 1)
    sizes: Array

    def times(self, curvature: Array, move: Array) -> Array:
        return self.rows.rmatvec(curvature * self.rows.matvec(move)) + self.ridge * move

    def solve(self, curvature: Array, b: Array, free: Array, damping: Any, enough: Any) -> Solved:
        def times(move: Array) -> Array:
            return jnp.where(free, self.times(curvature, move) + damping * move, 0)

        diagonal = self.rows.diagonal(curvature) + self.ridge + damping
        precondition = centred_diagonal(self.rows.rmatvec(curvature), diagonal, free)
        return conjugate_gradients(times, precondition, b, self.sizes, enough, MOST_PRODUCTS).found


def sparse_minimiser(
    rows: SparseRows, penalty: Penalty, beta0: Array | None, steps: int | None, tol: Tree
) -> Minimiser:
    fixed, held, beta0, tol = lax.stop_gradient((rows, penalty, beta0, tol))
    design, loss, shares = fixed.design, fixed.loss, fixed.shares[:, None]
    eps, norms = float(jnp.finfo(shares.dtype).eps), jnp.sqrt(fixed.diagonal(shares))
    spreads = fixed.spreads() * design.intercept
    sizes = jnp.where(spreads > 0, spreads, jnp.where(norms > 0, norms, 1))
    free = (norms > 0) & (jnp.arange(len(norms)) >= design.first)[:, None]
    hessian = _Hessian(fixed, held.ridge**2, sizes)

    def evaluate(beta: Array, width: Array | None = None) -> Local:
        smooth = replace(fixed, loss=loss.smoothed(width))
        h = fixed.matvec(beta)
        both = jax.jvp(jax.value_and_grad(smooth.loss_at), (h,), (jnp.ones_like(h),))
        (value, scores), (_, curvatures) = both
        own, pull = jax.value_and_grad(held.smooth().value)(beta)
        return Local(value + own, fixed.rmatvec(scores) + pull, curvatures[:, :1].clip(0))

    mean = (shares * fixed.y).sum(axis=0)
    start = jnp.zeros_like(design.offset) if beta0 is None else beta0
    if beta0 is None and design.intercept and steps != 0:
        guesses = levels(mean, fixed.offset, fixed.shares)
        costs = lax.map(
            lambda level: fixed.loss_at(jnp.broadcast_to(level, fixed.y.shape)), guesses
        )
        start = start.at[0].set(guesses[jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin()])
    first = evaluate(start)
    typical = jnp.where(first.curvature.any(), first.curvature.sum(), 1)
    unit = jnp.sqrt((shares * (fixed.y - mean[None]) ** 2).sum(axis=0))
    settings = Settings(
        sizes=sizes,
        free=free,
        lasso=None if held.l1 is None else held.lasso,
        unit=jnp.where((unit > 0) & (not loss.linked), unit, 1),
        assumed=eps**0.25 * typical,
        known=jnp.minimum(
            (hessian.ridge / sizes**2)[1:].min(where=free[1:], initial=jnp.inf), typical
        ),
        tol=eps**0.5 if tol is None else tol,
        near=max(CONVERGED, 3 * eps**0.5),
        quadratic=loss.quadratic,
        steady=bool(loss.quadratic or loss.likelihood),
    )
    newton, width = TruncatedNewton(evaluate, hessian, settings), None
    end = newton.start(start, first)
    if loss.kinked:

        def minimise(stage: Stage, beta: Array) -> Any:
            own = TruncatedNewton(
                partial(evaluate, width=stage.width), hessian, settings._replace(tol=0)
            )
            return by_truncated_newton(own, stage, beta, STEP_LIMIT, STEP_LIMIT * MOST_PRODUCTS)

        method = Narrowing(minimise, len(shares), settings.unit[0])
        path = method.init(start, settings.unit[0], fixed.mean_loss(start) + held.value(start))
        path = solver.run(method, path, STAGE_LIMIT if steps is None else steps)
        width, local = path.width, evaluate(path.point, path.width)
        end = end._replace(beta=path.point, local=local, steps=path.steps, status=path.status)
    else:
        end = solver.run(newton, end, STEP_LIMIT if steps is None else steps)
    moving = free if held.l1 is None else free & ((end.beta != 0) | (held.lasso == 0))

    def gradient(beta: Array) -> Array:
        def whole(beta: Array) -> Array:
            beta = jnp.where(moving, beta, 0)
            return replace(rows, loss=loss.smoothed(width)).mean_loss(beta) + penalty.value(beta)

        return jnp.where(moving, jax.grad(whole)(beta), beta)

    def inverse_hessian(b: Array) -> Array:
        own = jnp.where(moving, b, 0)
        enough = eps**0.5 * jnp.linalg.norm(own / sizes, axis=0)
        return jnp.where(moving, hessian.solve(end.local.curvature, own, moving, 0, enough).x, b)

    def at(converged: Array) -> tuple[Array, Array]:
        beta = differentiable(end.beta, gradient, inverse_hessian, converged)
        return beta, beta

    def goal() -> Goal:
        theta, gauge = end.beta[design.first :], norms[design.first :]
        return Goal(theta, gauge, jnp.maximum(abs(gauge * theta).max(axis=0), eps * settings.unit))

    return Minimiser(at, goal, end.local.value, end.steps, end.status)

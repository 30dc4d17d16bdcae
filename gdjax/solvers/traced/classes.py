"""The default descent for the multinomial loss, as one JAX program. y is one-hot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import Tree, matmul
from gdjax.core import solver
from gdjax.core.conjugate_gradients import Map, Solved, centred_diagonal, conjugate_gradients
from gdjax.core.implicit import differentiable
from gdjax.core.matrices import diagonal, factored, plus_diagonal
from gdjax.core.newton import STEP_LIMIT
from gdjax.core.objective import Penalty
from gdjax.core.truncated_newton import Local, Settings, TruncatedNewton
from gdjax.solvers.plain_descent import Goal
from gdjax.solvers.problem import CONVERGED
from gdjax.solvers.traced.minimise import Minimiser
from gdjax.solvers.traced.rows import Rows
from gdjax.solvers.traced.sparse import MOST_PRODUCTS, SparseRows


@dataclass(frozen=True)
class _Hessian:
    """The solver sees the coefficients (p, K) as one column. Its curvature is the point itself."""

    gradient: Map
    inverse: Callable[[Array], Map]  # of one class's typical Hessian with a damping, on (p, K)
    centred: Map
    sizes: Array  # (p·K, 1)
    classes: int

    def times(self, point: Array, move: Array) -> Array:
        product: Array = jax.jvp(self.gradient, (point,), (move,))[1]
        return product

    def solve(self, point: Array, b: Array, free: Array, damping: Any, enough: Any) -> Solved:
        inverse = self.inverse(damping[:: self.classes])

        def times(move: Array) -> Array:
            return jnp.where(free, self.centred(self.times(point, move) + damping * move), 0)

        def precondition(b: Array) -> Array:
            return jnp.where(free, self.centred(inverse(b.reshape(-1, self.classes))), 0)

        return conjugate_gradients(times, precondition, b, self.sizes, enough, MOST_PRODUCTS).found


def class_minimiser(
    rows: Rows | SparseRows, penalty: Penalty, beta0: Array | None, steps: int | None, tol: Tree
) -> Minimiser:
    """It moves β or, with l1, β's intercept and τ's slopes, so that zeros can be exact."""
    fixed, held, beta0, tol = lax.stop_gradient((rows, penalty, beta0, tol))
    design, (p, classes) = fixed.design, fixed.design.offset.shape
    eps, typical = float(jnp.finfo(design.offset.dtype).eps), (1 - 1 / classes) / classes
    first = jnp.arange(p)[:, None] == 0
    curved = design.terms.degree > 1

    def to_beta(v: Array) -> Array:
        v = v.reshape(p, -1)
        return (
            v.at[1:].set(matmul(design.reshift[1:, 1:], v[1:]))
            if curved and held.l1 is not None
            else v
        )

    def to_tau(v: Array) -> Array:
        tau = matmul(design.unshift, to_beta(v)) if isinstance(fixed, Rows) else to_beta(v)
        return tau if held.l1 is None else tau.at[1:].set(v.reshape(p, -1)[1:])

    def centred(v: Array) -> Array:
        """The same change to every class changes no prediction, and so is left out."""
        v = v.reshape(p, classes)
        return (v - jnp.where(first | (held.l1 is None), v.mean(axis=1)[:, None], 0)).reshape(-1, 1)

    def smooth(v: Array) -> Array:
        return fixed.mean_loss(to_beta(v)) + held.smooth().value(to_tau(v))

    def evaluate(v: Array) -> Local:
        value, gradient = jax.value_and_grad(smooth)(v)
        return Local(value, centred(gradient), v)

    if isinstance(fixed, Rows):
        into, pulls = (
            to_beta(eye := jnp.eye(p, dtype=design.offset.dtype)),
            held.ridge * to_tau(eye),
        )
        gram = matmul(into.T, matmul(fixed.squares().hessian, into))
        squares, whole = diagonal(gram)[:, None], typical * gram + matmul(pulls.T, pulls)
    else:
        squares, totals = (each(fixed.shares[:, None]) for each in (fixed.diagonal, fixed.rmatvec))
    used = (squares > 0) & (design.intercept | ~first)

    def inverse(damping: Array) -> Map:
        if isinstance(fixed, SparseRows):
            own = typical * squares + held.ridge**2 + damping
            return centred_diagonal(typical * totals, own, used)
        extra = jnp.where(used, damping + eps**0.75 * diagonal(whole)[:, None], 1)[:, 0]
        root = factored(plus_diagonal(jnp.where(used & used.T, whole, 0), extra))[1]
        return lambda b: matmul(root, matmul(root.T, b))

    sizes, free = (a.repeat(classes, axis=0) for a in (jnp.where(used, squares, 1) ** 0.5, used))
    hessian = _Hessian(jax.grad(smooth), inverse, centred, sizes, classes)
    settings = Settings(
        sizes=sizes,
        free=free,
        lasso=None if held.l1 is None else held.lasso.repeat(classes, axis=0),
        unit=jnp.ones(1, sizes.dtype),
        assumed=eps**0.25 * typical,
        known=0,
        tol=eps**0.6 if tol is None else tol,
        near=max(CONVERGED, 3 * eps**0.5),
        quadratic=False,
        steady=True,
    )
    start = jnp.zeros_like(design.offset) if beta0 is None else beta0
    if curved and held.l1 is not None:
        start = start.at[1:].set(matmul(design.unshift, start)[1:])
    newton = TruncatedNewton(evaluate, hessian, settings)
    end = solver.run(newton, newton.init(centred(start)), STEP_LIMIT if steps is None else steps)
    moving = free if held.l1 is None else free & ((end.beta != 0) | (settings.lasso == 0))

    def gradient(v: Array) -> Array:
        def whole(v: Array) -> Array:
            v = jnp.where(moving, centred(v), 0)
            return rows.mean_loss(to_beta(v)) + penalty.value(to_tau(v))

        return jnp.asarray(jax.grad(whole)(v) + v - jnp.where(moving, centred(v), 0))

    def inverse_hessian(b: Array) -> Array:
        own = jnp.where(moving, centred(b), 0)
        enough = eps**0.5 * jnp.linalg.norm(own / sizes, axis=0)
        return jnp.asarray(hessian.solve(end.beta, own, moving, 0 * sizes, enough).x + b - own)

    def at(converged: Array) -> tuple[Array, Array]:
        v = differentiable(end.beta, gradient, inverse_hessian, converged)
        return levelled(to_tau(v)), to_beta(v)

    def levelled(tau: Array) -> Array:
        return jnp.asarray(tau.at[0].add(-tau[0].mean()))

    def goal() -> Goal:
        theta = design.theta(levelled(to_tau(end.beta)))
        gauge = (jnp.sqrt(squares) / design.units)[design.first :]
        return Goal(theta, gauge, jnp.full(classes, jnp.maximum(abs(gauge * theta).max(), eps)))

    mean_loss = end.local.value - held.smooth().value(to_tau(end.beta))
    return Minimiser(at, goal, mean_loss, end.steps, end.status)

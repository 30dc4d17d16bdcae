"""The derivatives of a descent whose steps cannot be differentiated.

The derivative of the steps taken is not that of the minimiser, however near θ has come. So a run
that stops early gets the minimiser's own, and any other such run refuses.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import Tree
from gdjax.core.curvature import Hessian, has_second_derivative, measure
from gdjax.core.damped_newton import Iterate, rough_scale
from gdjax.core.gradient_descent import GradientDescent, State, flat
from gdjax.core.implicit import differentiable, with_derivative_of
from gdjax.core.outcome import Descent
from gdjax.core.solver import choose
from gdjax.errors import DataError

NO_SECOND_DERIVATIVE = (
    "a descent that stops early cannot be differentiated unless its cost has second derivatives"
)
SEARCHED_STEPS = (
    "a fixed number of Newton steps or line searches cannot be differentiated: give `tol` too, "
    "for the derivative of the minimum, or else a learning_rate, for that of the steps"
)


def at_minimum(solver: GradientDescent, first: State, result: Descent) -> Descent:
    """The result, with the derivatives of the minimiser in θ and of the minimum in J.

    They are NaN unless the run converged. So are those of the earlier steps in its histories.
    """
    if not has_second_derivative(solver.objective, first.theta):
        return refusing(NO_SECOND_DERIVATIVE, result, first.grad)
    result = lax.stop_gradient(result)
    # A θ that has overflowed would spread NaN to the derivatives of other runs under `vmap`.
    usable = choose(result.converged, result.theta, lax.stop_gradient(first.theta))
    moving = _minimiser(solver, usable, result.converged)
    theta = jax.tree.map(with_derivative_of, moving, result.theta)
    cost = with_derivative_of(solver.batch_objective(moving, result.state), result.cost)

    def undefined(history: Array) -> Array:
        causes = (first.cost, first.theta, solver.learning_rate)
        cause = sum(jnp.sum(leaf).astype(history.dtype) for leaf in jax.tree.leaves(causes))
        return differentiable(history, lambda z: z - cause, lambda b: b, jnp.bool(False))

    costs, path, path_costs = jax.tree.map(
        undefined, (result.costs, result.path, result.path_costs)
    )
    return replace(
        result,
        theta=theta,
        costs=costs.at[result.steps].set(cost),
        path=path,
        path_costs=path_costs,
        state=result.state._replace(theta=theta, cost=cost),
    )


def _minimiser(solver: GradientDescent, theta: Tree, converged: Array) -> Tree:
    vector, unflatten = flat(theta)

    def objective(vector: Array) -> Array:
        return solver.objective(unflatten(vector))

    def inverse_hessian(b: Array) -> Array:
        guess = rough_scale(Iterate(vector, *jax.value_and_grad(objective)(vector)))
        curvature, scale = measure(
            Hessian.exact(objective, vector), guess, lambda own: jnp.where(own > 0, own, guess)
        )
        return curvature.inverse_times(b / scale) / scale

    return unflatten(differentiable(vector, jax.grad(objective), inverse_hessian, converged))


def refusing(reason: str, result: Descent, *causes: Tree) -> Descent:
    """The result. A derivative that reaches it, or any of its causes, raises `DataError`."""

    def refuse(primals: Tree, tangents: Tree) -> Tree:
        raise DataError(reason)

    unchanged = jax.custom_jvp(lambda result, causes: result)
    unchanged.defjvp(refuse)
    same: Descent = unchanged(result, causes)
    return same

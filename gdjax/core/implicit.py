"""The derivative of a minimiser, which needs none of the steps that found it.

At the minimum J′(θ) = 0 whatever the inputs are, so a change in them moves θ by −J″⁻¹·dJ′.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

Map: TypeAlias = Callable[[Array], Array]


def differentiable(theta: Array, gradient: Map, inverse_hessian: Map, converged: Array) -> Array:
    """θ, with derivatives of every order in whatever `gradient` closes over.

    `inverse_hessian` multiplies by an estimate of J″⁻¹, and is not itself differentiated. Where θ
    has not converged the formula does not hold, so the derivative is NaN.
    """

    def refined(hessian: Map, b: Array) -> Array:
        x = inverse_hessian(b)
        x += inverse_hessian(b - hessian(x))
        # A change of exactly 0 stays 0, so that a caller can mask out the fits that failed.
        return jnp.where(converged, x, jnp.where(b.any(), jnp.nan, b))

    def tangent_solve(hessian: Map, b: Array) -> Array:
        x: Array = lax.custom_linear_solve(hessian, b, refined, symmetric=True)
        return x

    root: Array = lax.custom_root(gradient, theta, lambda _, found: found, tangent_solve)
    return root


def with_derivative_of(moving: Array, value: Array) -> Array:
    """`value` to the last bit, with the derivatives of an array that is nearly equal to it."""
    return lax.stop_gradient(value) + (moving - lax.stop_gradient(moving))

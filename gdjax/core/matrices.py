"""Small square matrices in JAX."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

ROUNDINGS = 8  # that one sum may hold


def floored(hessian: Array, scale: Array | float) -> Array:
    """Lets a Hessian that is singular to rounding be factored. `scale` serves where it is 0."""
    sizes, eps = abs(diagonal(hessian)), jnp.finfo(hessian.dtype).eps
    floor = jnp.where(sizes > 0, ROUNDINGS * len(sizes) ** 0.5 * sizes, scale)
    return plus_diagonal(hessian, eps * floor)


def diagonal(square: Array) -> Array:
    """As a slice, which compiles in a fraction of the time that `jnp.diagonal` takes."""
    return lax.slice(square.ravel(), (0,), (square.size,), (len(square) + 1,))


def plus_diagonal(square: Array, values: Array) -> Array:
    on_diagonal = np.eye(len(square), dtype=bool)
    return jnp.where(on_diagonal, square + jnp.reshape(values, (-1, 1)), square)


def factored(square: Array) -> tuple[Array, Array]:
    """The upper triangular U with UᵀU = square, and U⁻¹. Both are NaN unless it is positive."""
    upper = lax.linalg.cholesky(square, symmetrize_input=False).T
    identity = jnp.eye(len(square), dtype=square.dtype)
    return upper, lax.linalg.triangular_solve(upper, identity, left_side=True)

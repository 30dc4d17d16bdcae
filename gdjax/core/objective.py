"""The cost J, written once. Every gradient is autodiff of it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gdjax.core.losses import RowLoss, squared
from gdjax.errors import DataError, refuse_fork


def total_loss(h: jax.Array, y: jax.Array, weights: ArrayLike | None, loss: RowLoss) -> jax.Array:
    """Σwᵢ·loss(hᵢ, yᵢ) for predictions h and targets y, both (m,) or both (m, k)."""
    values = loss(h, y)
    if jnp.shape(values) != h.shape:
        raise DataError(
            f"the loss must return one value for each row: given predictions of shape {h.shape}, "
            f"it returned shape {jnp.shape(values)}"
        )
    if weights is not None:
        values = values * jnp.reshape(weights, (-1,) + (1,) * (h.ndim - 1))
    return jnp.sum(values)


def cost(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    loss: RowLoss = squared,
) -> jax.Array:
    """J(θ) = Σwᵢ·loss(xᵢθ, yᵢ) / Σw, which is ‖Xθ − y‖² / 2m by default.

    X is (m, p), with any ones column included. θ is (p,) with y (m,) or (m, 1), or θ is (p, k)
    with y (m, k), and then J is the sum over the k targets.
    """
    refuse_fork()
    theta, X, y = jnp.asarray(theta), jnp.asarray(X), jnp.asarray(y)
    if X.ndim != 2 or theta.ndim not in (1, 2) or X.shape[1] != len(theta):
        raise DataError(f"X must be (m, p) and theta (p,) or (p, k), not {X.shape}, {theta.shape}")
    theta = theta.astype(jnp.result_type(theta, float))  # integer squares would overflow
    h = jnp.matmul(X, theta, precision="highest")
    if y.shape[:1] != h.shape[:1] or y.size != h.size or not len(X):
        raise DataError(f"y has shape {y.shape}, but X @ theta has shape {h.shape}, with m ≥ 1")
    total_weight = float(len(X)) if weights is None else jnp.sum(weights)
    return total_loss(h, y.reshape(h.shape), weights, loss) / total_weight


def gradient(theta: ArrayLike, X: ArrayLike, y: ArrayLike) -> jax.Array:
    """J′(θ), by autodiff of `cost`. It has the shape of θ."""
    refuse_fork()
    theta = jnp.asarray(theta)
    slope: jax.Array = jax.grad(cost)(theta.astype(jnp.result_type(theta, float)), X, y)
    return slope

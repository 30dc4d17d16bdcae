"""The objective J, written once: a mean loss and a penalty. Every gradient is autodiff of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gdjax.arrays import A, Array, namespace
from gdjax.core.losses import RowLoss, as_loss, squared
from gdjax.core.sparse import as_bcoo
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
    loss: str | RowLoss = squared,
) -> jax.Array:
    """J(θ) = Σwᵢ·loss(xᵢθ, yᵢ) / Σw, which is ‖Xθ − y‖² / 2m by default.

    X is (m, p), dense or BCOO, with any ones column included. θ is (p,) with y (m,) or (m, 1),
    or θ is (p, k) with y (m, k), and then J is the sum over the k targets. `loss` is a name or a
    function.
    """
    refuse_fork()
    loss = loss if callable(loss) else as_loss(loss)
    sparse = as_bcoo(X)
    theta, X, y = jnp.asarray(theta), jnp.asarray(X) if sparse is None else sparse, jnp.asarray(y)
    if X.ndim != 2 or theta.ndim not in (1, 2) or X.shape[1] != len(theta):
        raise DataError(f"X must be (m, p) and theta (p,) or (p, k), not {X.shape}, {theta.shape}")
    theta = theta.astype(jnp.result_type(theta, float))  # integer squares would overflow
    h = jnp.matmul(X, theta, precision="highest") if sparse is None else sparse @ theta
    if y.shape[:1] != h.shape[:1] or y.size != h.size or not len(h):
        raise DataError(f"y has shape {y.shape}, but X @ theta has shape {h.shape}, with m ≥ 1")
    total_weight = float(len(h)) if weights is None else jnp.sum(weights)
    return total_loss(h, y.reshape(h.shape), weights, loss) / total_weight


def gradient(theta: ArrayLike, X: ArrayLike, y: ArrayLike) -> jax.Array:
    """J′(θ), by autodiff of `cost`. It has the shape of θ."""
    refuse_fork()
    with jax.transfer_guard("allow"):
        theta = jnp.asarray(theta)
        result: jax.Array = jax.grad(cost)(theta.astype(jnp.result_type(theta, float)), X, y)
    return result


class Penalty(NamedTuple):
    """(l2 / 2)·‖metric·θ‖² + l1·‖metric·θ‖₁, for θ (p, k). A part that is None is absent."""

    l2: float | Array | None
    l1: float | Array | None  # one number, or (1, k)
    metric: Array  # (p, 1): 0 for the intercept, and 1 or a standard deviation for the others

    @property
    def applies(self) -> bool:
        return self.l2 is not None or self.l1 is not None

    @property
    def ridge(self) -> Any:
        """The l2 part is ‖ridge·θ‖² / 2, so it can be added to a table as one row for each θ."""
        return self.metric * (0 if self.l2 is None else self.l2**0.5)

    @property
    def lasso(self) -> Any:
        """The l1 part is Σ lasso·|θ|."""
        return self.metric * (0 if self.l1 is None else self.l1)

    def value(self, theta: A) -> A:
        """One value for each θ, if several are stacked on leading axes."""
        xp, each = namespace(theta, self.metric), (-2, -1)
        total: Any = xp.zeros((), theta.dtype)
        if self.l2 is not None:
            total = total + self.l2 * xp.sum((self.metric * theta) ** 2, axis=each) / 2
        if self.l1 is not None:  # unlike abs, this has the derivative 0 at 0
            total = total + xp.sum(self.lasso * theta * xp.sign(theta), axis=each)
        value: A = total
        return value

    def smooth(self) -> "Penalty":
        """The part that has a gradient everywhere."""
        return self._replace(l1=None)

    def prox(self, theta: jax.Array, rate: jax.Array) -> jax.Array:
        """The proximal step for l1: each θ moves towards 0, and stops there."""
        return theta - jnp.clip(theta, -rate * self.lasso, rate * self.lasso)


def objective(
    mean_loss: jax.Array, penalty: Penalty, theta: jax.Array, proximal: bool = False
) -> jax.Array:
    """J(θ). With `proximal`, l1 adds no gradient, because `Penalty.prox` takes its place."""
    if not proximal or penalty.l1 is None:
        return mean_loss + penalty.value(theta)
    lasso = jax.lax.stop_gradient(penalty._replace(l2=None).value(theta))
    return mean_loss + penalty.smooth().value(theta) + lasso

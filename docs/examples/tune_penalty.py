"""Choose a ridge penalty by differentiating the validation cost through a descent."""

import jax
import jax.numpy as jnp
import numpy as np

import gdjax


def ridge(theta, X, y, l2):
    return gdjax.cost(theta, X, y) + l2 / 2 * jnp.sum(theta**2)


def validation_cost(log_l2, train, valid):
    # These steps are differentiated. With no rate and no steps, the minimum itself would be.
    l2 = jnp.exp(log_l2)
    inner = gdjax.descend(ridge, jnp.zeros(20), *train, l2, learning_rate=0.3, steps=500)
    return gdjax.cost(inner.theta, *valid)


rng = np.random.default_rng(0)
X = rng.normal(size=(240, 20))
y = X @ rng.normal(size=20) + 3 * rng.normal(size=240)
train, valid = (X[:40], y[:40]), (X[40:], y[40:])

slope = jax.grad(validation_cost)(-3.0, train, valid)
print(f"at log l2 = -3 the validation cost has slope {slope:.4f}")

outer = gdjax.descend(validation_cost, -3.0, train, valid, learning_rate=0.5, steps=60)
print(f"l2 = {jnp.exp(outer.theta):.4f}")
print(f"validation cost: {outer.costs[0]:.4f} before, {outer.costs[-1]:.4f} after")

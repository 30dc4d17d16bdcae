"""A network whose last layer is not trained but solved: a ridge regression on its features."""

import jax
import jax.numpy as jnp
import optax

import gdjax

for_x, for_weights = jax.random.split(jax.random.key(0))
X = jax.random.uniform(for_x, (300, 2), minval=-2, maxval=2)
y = jnp.sin(2 * X[:, 0]) * X[:, 1]
layer = {"weights": jax.random.normal(for_weights, (2, 12)) / 2, "biases": jnp.zeros((1, 12))}


def features(layer, X):
    return jnp.tanh(X @ layer["weights"] + layer["biases"])


def cost(layer, X, y):
    """The best that any head can do with these features. Its gradient passes through `solve`."""
    head = gdjax.solve(features(layer, X), y, l2=1e-5)
    return jnp.mean((head.predict(features(layer, X)) - y) ** 2)


trained = gdjax.descend(cost, layer, X, y, optimizer=optax.adam(0.03), steps=300)
print("mean squared error:", trained.costs[0], "→", trained.costs[-1])

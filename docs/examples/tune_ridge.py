"""Choose a ridge penalty by following the gradient of the validation error."""

import jax
import jax.numpy as jnp

import gdjax

for_x, for_theta, for_noise = jax.random.split(jax.random.key(0), 3)
X = jax.random.normal(for_x, (400, 30))
y = X @ jax.random.normal(for_theta, (30,)) / 5 + jax.random.normal(for_noise, (400,))
train, held_out = slice(50), slice(50, None)


def validation_error(log_l2):
    solution = gdjax.solve(X[train], y[train], l2=jnp.exp(log_l2))
    return jnp.mean((solution.predict(X[held_out]) - y[held_out]) ** 2)


gradient, log_l2 = jax.jit(jax.grad(validation_error)), jnp.array(-3.0)
for _ in range(100):
    log_l2 -= 2 * gradient(log_l2)
print("l2:", jnp.exp(log_l2))

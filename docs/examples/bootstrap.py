"""A bootstrap of 1,000 resamples in one call: `vmap` over the weights."""

import jax
import jax.numpy as jnp

import gdjax

rows = 400
for_x, for_noise, for_resamples = jax.random.split(jax.random.key(0), 3)
x = jax.random.uniform(for_x, (rows,), maxval=10)
y = 1 + 2 * x + x * jax.random.normal(for_noise, (rows,))  # the noise grows with x


def resample(key):
    """A resample is a weight for each row: the number of times that it was drawn."""
    drawn = jax.random.randint(key, (rows,), 0, rows)
    return gdjax.solve(x, y, weights=jnp.bincount(drawn, length=rows))


solutions = jax.jit(jax.vmap(resample))(jax.random.split(for_resamples, 1000))
stderr = solutions.theta.std(axis=0)
print("converged:", solutions.converged.all(), "standard errors:", stderr)

"""Fit a hypothesis that is not linear in θ, with θ held in a dictionary."""

import jax.numpy as jnp
import numpy as np

import gdjax


def wave(theta, t):
    phase = theta["frequency"] * t
    cosine, sine = theta["amplitudes"]
    return jnp.exp(-theta["decay"] * t) * (cosine * jnp.cos(phase) + sine * jnp.sin(phase))


def cost(theta, t, y):
    return jnp.mean((wave(theta, t) - y) ** 2) / 2


t = np.linspace(0, 6, 200)
truth = {"amplitudes": (2.0, -1.0), "decay": 0.4, "frequency": 3.0}
y = wave(truth, t) + 0.05 * np.random.default_rng(0).normal(size=len(t))

theta0 = {"amplitudes": (1.0, 0.0), "decay": 1.0, "frequency": 2.5}
result = gdjax.descend(cost, theta0, t, y)
print(result)

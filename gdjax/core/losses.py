"""Losses: functions of (prediction, y) that return one value for each row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

import jax
import jax.numpy as jnp

from gdjax.errors import DataError, suggestion

RowLoss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Loss:
    """A loss, with what a fit needs to know about it."""

    name: str
    function: RowLoss = field(repr=False)
    domain: tuple[float, float] = (-math.inf, math.inf)  # of y
    likelihood: bool = False  # it is −log p(y), with no scale left to estimate
    delta: float | None = None

    def __call__(self, prediction: jax.Array, y: jax.Array) -> jax.Array:
        return self.function(prediction, y)


squared = Loss("squared", lambda h, y: (h - y) ** 2 / 2)
logistic = Loss("logistic", lambda h, y: jnp.logaddexp(0, h) - y * h, (0, 1), likelihood=True)
poisson = Loss("poisson", lambda h, y: jnp.exp(h) - y * h, (0, math.inf), likelihood=True)


@cache
def huber(delta: float = 1.0) -> Loss:
    """The loss r²/2 for residuals |r| ≤ δ, and δ(|r| − δ/2) beyond, which resists outliers."""
    if not 0 < delta < math.inf:
        raise DataError(f"huber's delta must be a positive number, not {delta!r}")

    def loss(h: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(abs(h - y) <= delta, (h - y) ** 2 / 2, delta * (abs(h - y) - delta / 2))

    return Loss("huber", loss, delta=float(delta))


def as_loss(loss: str | RowLoss) -> Loss:
    """Look up a built-in loss by name, or wrap the user's own."""
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return Loss("custom", loss)
    known = {each.name: each for each in (squared, huber(1.0), logistic, poisson)}
    if loss not in known:
        raise DataError(f"unknown loss {loss!r}; {suggestion(str(loss), known)}")
    return known[loss]

"""Losses: functions of (prediction, y) that return one value for each row."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy

from gdjax.arrays import A, namespace
from gdjax.core.arguments import real_number
from gdjax.errors import DataError, suggestion

RowLoss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


class Likelihood(NamedTuple):
    """What else is known of a loss that is −log p(y), with no scale left to estimate."""

    mean: Callable[[Any], Any]  # of y, given the prediction; for NumPy or JAX
    least: Callable[[jax.Array], jax.Array]  # the lowest loss that any prediction has for this y
    constant: Callable[[jax.Array], jax.Array]  # −log p(y) less the loss


@dataclass(frozen=True)
class Loss:
    """A loss, with what a fit needs to know about it."""

    name: str
    function: RowLoss = field(repr=False)
    domain: tuple[float, float] = (-math.inf, math.inf)  # of y
    likelihood: Likelihood | None = field(default=None, repr=False)
    delta: float | None = None
    quadratic: bool = False  # whether its Hessian never changes, so that one pass gives all of J
    trace: Hashable = field(default=None, repr=False)  # what the user's function now computes

    def __call__(self, prediction: jax.Array, y: jax.Array) -> jax.Array:
        return self.function(prediction, y)

    def mean(self, prediction: A) -> A:
        """The mean response: a probability, a rate, or the prediction itself."""
        return self.likelihood.mean(prediction) if self.likelihood else prediction

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.name, self.delta)


def _exp(h: A) -> A:
    result: A = namespace(h).exp(h)
    return result


squared = Loss("squared", lambda h, y: (h - y) ** 2 / 2, quadratic=True)
logistic = Loss(
    "logistic",
    lambda h, y: jnp.logaddexp(0, h) - y * h,
    domain=(0, 1),
    likelihood=Likelihood(
        lambda h: 1 / (1 + _exp(-h)), lambda y: -xlogy(y, y) - xlogy(1 - y, 1 - y), jnp.zeros_like
    ),
)
poisson = Loss(
    "poisson",
    lambda h, y: jnp.exp(h) - y * h,
    domain=(0, math.inf),
    likelihood=Likelihood(_exp, lambda y: y - xlogy(y, y), lambda y: gammaln(y + 1)),
)


def huber(delta: float = 1.0) -> Loss:
    """The loss r²/2 for residuals |r| ≤ δ, and δ(|r| − δ/2) beyond, which resists outliers."""
    if delta is None or isinstance(delta, jax.core.Tracer):
        raise DataError(f"huber's delta must be a number, not {delta}")
    return _huber(real_number("huber's delta", delta))


@cache
def _huber(delta: float) -> Loss:
    def loss(h: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(abs(h - y) <= delta, (h - y) ** 2 / 2, delta * (abs(h - y) - delta / 2))

    return Loss("huber", loss, delta=delta)


def as_loss(loss: str | RowLoss) -> Loss:
    """Look up a built-in loss by name, or wrap the user's own."""
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return Loss(
            "custom", loss if isinstance(loss, Hashable) else partial(loss), trace=_trace(loss)
        )
    known = {each.name: each for each in (squared, huber(1.0), logistic, poisson)}
    if not isinstance(loss, str) or loss not in known:
        raise DataError(f"unknown loss {loss!r}; {suggestion(str(loss), known)}")
    return known[loss]


def _trace(loss: RowLoss) -> Hashable:
    """The loss's operations and constants, so that a change in a value it reads compiles anew."""
    try:
        with jax.enable_x64(True):  # JAX keeps the trace of a function that it has seen
            traced = jax.make_jaxpr(lambda h, y: loss(h, y))(np.zeros(8), np.zeros(8))
    except (TypeError, DataError) as error:
        raise DataError(
            "the loss must be a function of (prediction, y), written with jax.numpy: "
            + str(error).partition("\n")[0]
        ) from error
    if traced.out_avals[0].shape != (8,) or len(traced.out_avals) > 1:
        raise DataError(
            "the loss must return one value for each row: given predictions of shape (8,), "
            f"it returned shape {traced.out_avals[0].shape}"
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise DataError("the loss reads a traced value: use gdjax.descend for such a cost")
    return str(traced), *(np.asarray(constant).tobytes() for constant in traced.consts)


def restored(name: str, delta: float | None) -> Loss:
    """A loss from its description. The user's own function is not kept, and gives NaN."""
    if name == "custom":
        return Loss(name, lambda h, y: jnp.full_like(h, jnp.nan))
    return as_loss(name) if delta is None else huber(delta)

"""Losses: functions of (prediction, y) that return one value for each row."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlog1py, xlogy

from gdjax.arrays import A, namespace
from gdjax.core.arguments import real_number
from gdjax.errors import DataError, suggestion

RowLoss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

STIRLING_FROM = 30  # the count from which three terms of Stirling's series give 14 digits


class Likelihood(NamedTuple):
    """What else is known of a loss that is −log p(y), with no scale left to estimate."""

    mean: Callable[[Any], Any]  # of y, given the prediction; for NumPy or JAX
    excess: RowLoss  # the loss less its least value for this y, which is half the deviance
    saturated: Callable[[jax.Array], jax.Array]  # −log p(y) where the loss is least


@dataclass(frozen=True)
class Loss:
    """A loss, with what a fit needs to know about it."""

    name: str
    function: RowLoss = field(repr=False)
    domain: tuple[float, float] = (-math.inf, math.inf)  # of y
    likelihood: Likelihood | None = field(default=None, repr=False)
    delta: float | None = None
    of_residual: bool = False  # whether it depends only on h − y, so that both may be shifted
    quadratic: bool = False  # whether its Hessian never changes, so that one pass gives all of J
    labels: Literal["never", "if text", "always"] = "never"  # when y names classes
    trace: Hashable = field(default=None, repr=False)  # what the user's function now computes

    def __call__(self, prediction: jax.Array, y: jax.Array) -> jax.Array:
        return self.function(prediction, y)

    @property
    def per_class(self) -> bool:
        """Whether a row has a prediction for each class, along the last axis."""
        return self.labels == "always"

    def mean(self, prediction: A) -> A:
        """The mean response: a probability, a rate, or the prediction itself."""
        return self.likelihood.mean(prediction) if self.likelihood else prediction

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.name, self.delta)


def _exp(h: A) -> A:
    result: A = namespace(h).exp(h)
    return result


def _poisson_excess(h: jax.Array, y: jax.Array) -> jax.Array:
    """μ − y − y·log(μ / y) for μ = eʰ. Near μ = y, the logarithm must come from μ − y."""
    gap, divisor = jnp.exp(h) - y, jnp.where(y > 0, y, 1)
    log_ratio = jnp.where(abs(gap) < y / 2, jnp.log1p(gap / divisor), h - jnp.log(divisor))
    return gap - y * log_ratio


def _poisson_saturated(y: jax.Array) -> jax.Array:
    """log y! − y·log y + y, whose terms cancel for a large count."""
    n = jnp.maximum(y, STIRLING_FROM)
    series = jnp.log(2 * math.pi * n) / 2 + 1 / (12 * n) - 1 / (360 * n**3) + 1 / (1260 * n**5)
    return jnp.where(y < STIRLING_FROM, gammaln(y + 1) - xlogy(y, y) + y, series)


def _logistic_excess(h: jax.Array, y: jax.Array) -> jax.Array:
    """A share y is two counts, of successes and of failures. Labels 0 and 1 need less work."""

    def of_shares() -> jax.Array:
        successes = _poisson_excess(jax.nn.log_sigmoid(h), y)
        return successes + _poisson_excess(jax.nn.log_sigmoid(-h), 1 - y)

    labels = ((y == 0) | (y == 1)).all()
    excess: jax.Array = jax.lax.cond(labels, lambda: jnp.logaddexp(0, (1 - 2 * y) * h), of_shares)
    return excess


squared = Loss("squared", lambda h, y: (h - y) ** 2 / 2, of_residual=True, quadratic=True)
logistic = Loss(
    "logistic",
    lambda h, y: jnp.logaddexp(0, h) - y * h,
    domain=(0, 1),
    labels="if text",
    likelihood=Likelihood(
        lambda h: 1 / (1 + _exp(-h)), _logistic_excess, lambda y: -xlogy(y, y) - xlog1py(1 - y, -y)
    ),
)
poisson = Loss(
    "poisson",
    lambda h, y: jnp.exp(h) - y * h,
    domain=(0, math.inf),
    likelihood=Likelihood(_exp, _poisson_excess, _poisson_saturated),
)


def _softmax(h: A) -> A:
    odds = _exp(h - h.max(axis=-1, keepdims=True))
    shares: A = odds / odds.sum(axis=-1, keepdims=True)
    return shares


def _cross_entropy(h: jax.Array, y: jax.Array) -> jax.Array:
    """For h and y (m, K), where y is 1 at the row's class. Its sum over the classes is the loss."""
    return -y * jax.nn.log_softmax(h)


multinomial = Loss(
    "multinomial",
    _cross_entropy,
    likelihood=Likelihood(_softmax, _cross_entropy, jnp.zeros_like),
    labels="always",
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

    return Loss("huber", loss, delta=delta, of_residual=True)


def as_loss(loss: str | RowLoss) -> Loss:
    """Look up a built-in loss by name, or wrap the user's own."""
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return Loss(
            "custom", loss if isinstance(loss, Hashable) else partial(loss), trace=_trace(loss)
        )
    known = {each.name: each for each in (squared, huber(1.0), logistic, multinomial, poisson)}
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

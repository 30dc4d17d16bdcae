"""Inverse links, which turn the model's value h into the mean of y. They serve NumPy and JAX."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import namespace
from gdjax.errors import DataError, suggestion

Mean: TypeAlias = Callable[[Any], Any]


def identity(h: Any) -> Any:
    return h


def exp(h: Any) -> Any:
    return namespace(h).exp(h)


def sigmoid(h: Any) -> Any:
    return 1 / (1 + exp(-h))


def softplus(h: Any) -> Any:
    return namespace(h).logaddexp(0, h)


def reciprocal(h: Any) -> Any:
    return 1 / h


def square(h: Any) -> Any:
    return h**2


def softmax(h: Any) -> Any:
    odds = exp(h - h.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


# The means that a saved model can hold, each with JAX's own ways to write it.
SPELLINGS: dict[Mean, tuple[Mean, ...]] = {
    identity: (),
    exp: (),
    sigmoid: (jax.nn.sigmoid,),
    softplus: (jax.nn.softplus,),
    reciprocal: (jnp.reciprocal,),
    square: (jnp.square,),
}
NAMED = {mean.__name__: mean for mean in SPELLINGS}


def levels(y_mean: Any, offsets: Any, counts: Any = True) -> Any:
    """Constants that suit the usual losses: for h plus the offset to be 0, y's mean, or its log."""
    xp = namespace(y_mean, offsets)
    middle, top = offsets.mean(where=counts), offsets.max(where=counts, initial=-np.inf)
    log_exposure = top + xp.log(xp.exp(offsets - top).mean(where=counts))
    return xp.stack([0 * y_mean - middle, y_mean - middle, xp.log(y_mean) - log_exposure])


@dataclass(frozen=True)
class OwnMean:
    """Any other function, which is given float64 where the predictions are NumPy's."""

    function: Mean = field(compare=False)
    trace: Hashable = field(repr=False)

    def __call__(self, h: Any) -> Any:
        if namespace(h) is not np:
            return self.function(h.ravel()).reshape(h.shape)
        with jax.enable_x64(True):
            return np.asarray(self.function(jnp.asarray(h.ravel()))).reshape(h.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_mean, (self.function,)


def as_mean(mean: str | Mean) -> Mean:
    """A known mean is recognised by its name, or by doing the very same operations."""
    if isinstance(mean, OwnMean):
        mean = mean.function
    if isinstance(mean, np.ufunc) and mean.__name__ in NAMED:
        mean = mean.__name__
    if not callable(mean):
        if not isinstance(mean, str) or mean not in NAMED:
            raise DataError(f"unknown mean {mean!r}; {suggestion(str(mean), NAMED)}")
        return NAMED[mean]
    if any(mean is known for known in SPELLINGS):
        return mean
    found = trace(mean, "the mean", "prediction")
    for known, others in SPELLINGS.items():
        if any(found == trace(each, "the mean", "prediction") for each in (known, *others)):
            return known
    return OwnMean(mean, found)


def trace(function: Callable[..., Any], what: str, *arguments: str) -> Hashable:
    """A row function's operations and constants, so that a change in what it reads is seen."""
    try:
        with jax.enable_x64(True):  # JAX keeps the trace of a function that it has seen
            traced = jax.make_jaxpr(lambda *rows: function(*rows))(*np.zeros((len(arguments), 8)))
    except (TypeError, DataError) as error:
        raise DataError(
            f"{what} must be a function of ({', '.join(arguments)}), written with jax.numpy: "
            + str(error).partition("\n")[0]
        ) from error
    if [each.shape for each in traced.out_avals] != [(8,)]:
        raise DataError(
            f"{what} must return one value for each row: given predictions of shape (8,), it "
            f"returned shape {' and '.join(str(each.shape) for each in traced.out_avals) or None}"
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise DataError(f"{what} reads a traced value: use gdjax.descend for such a cost")
    return str(traced), *(np.asarray(constant).tobytes() for constant in traced.consts)

"""Losses: functions of (prediction, y) that return one value for each row."""

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache, lru_cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.core import likelihoods, means
from gdjax.core.arguments import real_number
from gdjax.core.likelihoods import Dispersion, Likelihood
from gdjax.core.likelihoods import RowLoss as RowLoss
from gdjax.errors import DataError, suggestion

ANY_NUMBER = (-math.inf, math.inf)
POSITIVE = (np.finfo(float).tiny, math.inf)  # a NumPy number, so that float32 cannot round it to 0


@dataclass(frozen=True)
class Loss:
    """A loss, with what a fit needs to know about it.

    Args:
        value: a JAX function of (h, y) that returns one value for each row.
        mean: what turns h into a prediction of y: a JAX function, or one of "identity", "exp",
            "sigmoid", "softplus", "reciprocal" and "square". Only those six can be saved.
        domain: the least and the greatest y that the loss takes.
    """

    value: Callable[..., jax.Array] = field(repr=False)
    mean: Any = field(default=means.identity, repr=False)
    domain: tuple[float, float] = ANY_NUMBER
    _: KW_ONLY
    name: str = "custom"
    parameter: float | None = None  # Huber's δ, Tweedie's power or a quantile's q
    likelihood: Likelihood | None = field(default=None, repr=False)
    dispersion: Dispersion | None = field(default=None, repr=False)
    of_residual: bool = False  # whether it depends only on h − y, so that both may be shifted
    quadratic: bool = False  # whether its Hessian never changes, so that one pass gives all of J
    kinked: bool = False  # whether it is two straight lines, which `smoothed` can join
    labels: Literal["never", "if text", "always"] = "never"  # when y names classes
    trace: Hashable = field(default=None, repr=False)  # what the user's function now computes
    width: Any = field(default=None, repr=False)  # see `smoothed`; the pytree's only leaf

    def __call__(self, prediction: jax.Array, y: jax.Array) -> jax.Array:
        if self.width is None:
            return self.value(prediction, y)
        return self.value(prediction, y, self.width)

    def smoothed(self, width: Any) -> "Loss":
        """With the kink rounded off over residuals of about this size."""
        return replace(self, width=width)

    @property
    def delta(self) -> float | None:
        return self.parameter if self.name == "huber" else None

    @property
    def label(self) -> str:
        """The text that names it, such as "quantile(0.9)"."""
        return self.name if self.parameter is None else f"{self.name}({self.parameter!r})"

    @property
    def per_class(self) -> bool:
        """Whether a row has a prediction for each class, along the last axis."""
        return self.labels == "always"

    @property
    def linked(self) -> bool:
        """Whether h has a scale of its own, and not that of y."""
        return self.mean is not means.identity

    @property
    def counts_rows(self) -> bool:
        """Whether weights count repeated rows, as they do where there is no scale to estimate."""
        return bool(self.likelihood) and not self.dispersion

    def __reduce__(self) -> tuple[Any, ...]:
        if self.name != "custom":
            return as_loss, (self.label,)
        if self.trace is None:  # as the user made it, and not as a model keeps it
            return Loss, (self.value, self.mean, self.domain)
        return _without_value, (self.mean, self.domain)

    def __deepcopy__(self, memo: object) -> "Loss":
        return self


jax.tree_util.register_dataclass(
    Loss, ["width"], [each.name for each in fields(Loss) if each.name != "width"]
)


def _cross_entropy(h: jax.Array, y: jax.Array) -> jax.Array:
    """For h and y (m, K), where y is 1 at the row's class. Its sum over the classes is the loss."""
    h = h - jax.lax.stop_gradient(h.max(axis=-1, keepdims=True))  # so that no exp overflows
    return y * (jnp.log(jnp.exp(h).sum(axis=-1, keepdims=True)) - h)


squared = Loss(lambda h, y: (h - y) ** 2 / 2, name="squared", of_residual=True, quadratic=True)
logistic = Loss(
    lambda h, y: jnp.logaddexp(0, h) - y * h,
    means.sigmoid,
    (0, 1),
    name="logistic",
    likelihood=likelihoods.BINOMIAL,
    labels="if text",
)
multinomial = Loss(
    _cross_entropy,
    means.softmax,
    name="multinomial",
    likelihood=Likelihood(_cross_entropy, jnp.zeros_like),
    labels="always",
)
poisson = Loss(
    lambda h, y: jnp.exp(h) - y * h,
    means.exp,
    (0, math.inf),
    name="poisson",
    likelihood=likelihoods.POISSON,
)


def huber(delta: float = 1.0) -> Loss:
    """The loss r²/2 for residuals |r| ≤ δ, and δ(|r| − δ/2) beyond, which resists outliers."""
    return _huber(real_number("huber's delta", _number("huber's delta", delta)))


@cache
def _huber(delta: float) -> Loss:
    def loss(h: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(abs(h - y) <= delta, (h - y) ** 2 / 2, delta * (abs(h - y) - delta / 2))

    return Loss(loss, name="huber", parameter=delta, of_residual=True)


def tweedie(power: float) -> Loss:
    """Half the deviance of a y with mean μ = eʰ and variance φ·μ^power.

    A power of 1 is for counts that vary more than Poisson's, one between 1 and 2 is for amounts
    that are often exactly 0, 2 is the gamma distribution, and 3 is the inverse Gaussian.
    """
    if not 1 <= (power := _number("tweedie's power", power)) < math.inf:
        raise DataError(
            f"tweedie's power must be 1 or more, not {power:g}: no distribution has a power "
            'between 0 and 1, and 0 is loss="squared"'
        )
    return _tweedie(power)


@cache
def _tweedie(power: float) -> Loss:
    value = partial(likelihoods.tweedie_excess, power=power)
    return Loss(
        value,
        means.exp,
        POSITIVE if power >= 2 else (0, math.inf),
        name="gamma" if power == 2 else "tweedie",
        parameter=None if power == 2 else power,
        likelihood=Likelihood(value, jnp.zeros_like),
        dispersion=likelihoods.tweedie_dispersion(power),
    )


def quantile(q: float) -> Loss:
    """The loss q·r for residuals r = y − h above 0 and (q − 1)·r below: h is then a quantile."""
    if not 0 < (q := _number("quantile's q", q)) < 1:
        raise DataError(f"quantile's q must be above 0 and below 1, such as 0.9, not {q:g}")
    return _quantile(q)


@cache
def _quantile(q: float) -> Loss:
    def loss(h: jax.Array, y: jax.Array, width: jax.Array | None = None) -> jax.Array:
        r = y - h
        value = r * jnp.where(r > 0, q, q - 1)
        if width is None:
            return value
        # This is (√(r² + width²) − |r|) / 2, with the same side of the kink as above at r = 0.
        size = jnp.where(r > 0, r, -r) / width
        return value + width / 2 / (jnp.sqrt(size**2 + 1) + size)

    return Loss(loss, name="quantile", parameter=q, of_residual=True, kinked=True)


def _number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise DataError(f"{name} must be a number that is not traced, not {value}")
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise DataError(f"{name} must be a number, not {value!r}")
    return float(value)


_PLAIN = {
    each.name: each for each in (squared, huber(), logistic, multinomial, poisson, tweedie(2))
}
_MAKERS: dict[str, Callable[[float], Loss]] = {f.__name__: f for f in (huber, quantile, tweedie)}


def as_loss(loss: str | RowLoss) -> Loss:
    """Look up a built-in loss by its text, or check and wrap the user's own."""
    if isinstance(loss, Loss) and (loss.name != "custom" or loss.trace):
        return loss
    if not callable(loss):
        return _named(loss)
    own = loss if isinstance(loss, Loss) else Loss(loss)
    return Loss(
        own.value if isinstance(own.value, Hashable) else partial(own.value),
        means.as_mean(means.identity if own.mean is None else own.mean),
        _domain(own.domain),
        trace=means.trace(own.value, "the loss", "prediction", "y"),
    )


def _named(text: Any) -> Loss:
    """From a name, or a name with its parameter: "quantile(0.9)" or "quantile:0.9"."""
    name = text if isinstance(text, str) else None
    if name in _PLAIN:
        return _PLAIN[name]
    parts = re.fullmatch(r"(\w+)(?:\((.*)\)|:(.*))?", name or "")
    if not parts or parts[1] not in _MAKERS:
        raise DataError(f"unknown loss {text!r}; {suggestion(str(text), _PLAIN | _MAKERS)}")
    try:
        parameter = float(parts[2] or parts[3] or "")
    except ValueError:
        example = f"{parts[1]}({0.5 if parts[1] == 'quantile' else 1.5})"
        raise DataError(f"the loss {text!r} needs one number, as in {example!r}") from None
    return _MAKERS[parts[1]](parameter)


def _domain(domain: Any) -> tuple[float, float]:
    ends = np.asarray(domain, object)
    if ends.shape != (2,) or not _number("a domain's end", ends[0]) < _number(
        "a domain's end", ends[1]
    ):
        raise DataError(f"a loss's domain must be (least y, greatest y), not {domain!r}")
    return float(ends[0]), float(ends[1])


@lru_cache(maxsize=32)
def expected(loss: Loss) -> Loss:
    """A loss whose curvature is that of a likelihood if y were its mean: Fisher's information."""
    return replace(loss, value=lambda h, y: loss(h, jax.lax.stop_gradient(loss.mean(h))))


def described(loss: Loss) -> dict[str, Any]:
    """What a saved model keeps of its loss, which is no code."""
    if loss.name != "custom":
        return {"loss": loss.name if loss.delta else loss.label, "delta": loss.delta}
    if loss.mean not in means.SPELLINGS:
        raise DataError(
            "a model file holds no code, so it cannot keep this loss's mean. It can keep "
            f"{', '.join(means.NAMED)}: give one of those, as in Loss(value, mean='exp')"
        )
    domain = list(map(str, loss.domain))  # JSON has no infinity
    return {"loss": loss.name, "delta": None, "own": {"mean": loss.mean.__name__, "domain": domain}}


def restored(name: str, delta: float | None, own: dict[str, Any] | None = None) -> Loss:
    """The inverse of `described`."""
    if name != "custom":
        return _named(name) if delta is None else huber(delta)
    low, high = map(float, own["domain"] if own else ANY_NUMBER)
    return _without_value(means.as_mean(own["mean"] if own else "identity"), (low, high))


def _without_value(mean: means.Mean, domain: tuple[float, float]) -> Loss:
    """The user's own function is not kept, and gives NaN."""
    return Loss(lambda h, y: jnp.full_like(h, jnp.nan), mean, domain, trace="lost")

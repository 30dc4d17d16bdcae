"""The formulas of the losses that are −log p(y), each written so that nothing cancels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlog1py, xlogy

from gdjax.arrays import Floats, namespace

RowLoss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

STIRLING_FROM = 30  # the count from which three terms of Stirling's series give 14 digits


class Likelihood(NamedTuple):
    """What else is known of a loss that is −log p(y), given a dispersion of 1."""

    excess: RowLoss  # the loss less its least value for this y, which is half the deviance
    saturated: Callable[[jax.Array], jax.Array]  # −log p(y) where the loss is least


class Dispersion(NamedTuple):
    """What a likelihood needs if y has the variance φ·V(μ) / w, with φ to be estimated."""

    pearson: RowLoss  # (y − μ)² / V(μ)
    saturated: Callable[[Floats, Any], Floats] | None  # given y and φ / w; None if it is a series


def _stirling(n: Any) -> Any:
    """log n! − n·log n + n, whose terms cancel for a large n."""
    n = namespace(n).maximum(n, STIRLING_FROM)
    series = 1 / (12 * n) - 1 / (360 * n**3) + 1 / (1260 * n**5)
    return namespace(n).log(2 * math.pi * n) / 2 + series


def _poisson_excess(h: jax.Array, y: jax.Array) -> jax.Array:
    """μ − y − y·log(μ / y) for μ = eʰ. Near μ = y, the logarithm must come from μ − y."""
    gap, divisor = jnp.exp(h) - y, jnp.where(y > 0, y, 1)
    log_ratio = jnp.where(abs(gap) < y / 2, jnp.log1p(gap / divisor), h - jnp.log(divisor))
    return gap - y * log_ratio


def _poisson_saturated(y: jax.Array) -> jax.Array:
    return jnp.where(y < STIRLING_FROM, gammaln(y + 1) - xlogy(y, y) + y, _stirling(y))


def _logistic_excess(h: jax.Array, y: jax.Array) -> jax.Array:
    """A share y is two counts, of successes and of failures. Labels 0 and 1 need less work."""

    def of_shares() -> jax.Array:
        successes = _poisson_excess(jax.nn.log_sigmoid(h), y)
        return successes + _poisson_excess(jax.nn.log_sigmoid(-h), 1 - y)

    labels = ((y == 0) | (y == 1)).all()
    excess: jax.Array = jax.lax.cond(labels, lambda: jnp.logaddexp(0, (1 - 2 * y) * h), of_shares)
    return excess


POISSON = Likelihood(_poisson_excess, _poisson_saturated)
BINOMIAL = Likelihood(_logistic_excess, lambda y: -xlogy(y, y) - xlog1py(1 - y, -y))


def tweedie_excess(h: jax.Array, y: jax.Array, power: float) -> jax.Array:
    """Half the deviance, ∫(t − y) / tᵖ dt from y to μ = eʰ. In μ / y, it suits y of any size."""

    def box_cox(exponent: float, log: jax.Array) -> jax.Array:
        return jnp.expm1(exponent * log) / exponent if exponent else log

    log_y = jnp.log(jnp.where(y > 0, y, 1))
    value = box_cox(2 - power, h - log_y) - box_cox(1 - power, h - log_y)
    if power == 2:
        return value
    value *= jnp.exp((2 - power) * log_y)
    if power > 2:
        return value
    # The second term is 0, but gives θ its derivative in a y of 0.
    at_zero = jnp.exp((2 - power) * h) / (2 - power) - y * box_cox(1 - power, h)
    return jnp.where(y > 0, value, at_zero)


def tweedie_dispersion(power: float) -> Dispersion:
    def pearson(h: jax.Array, y: jax.Array) -> jax.Array:
        return (y / jnp.exp(h) - 1) ** 2 * jnp.exp((2 - power) * h)

    return Dispersion(pearson, {2.0: _gamma_saturated, 3.0: _wald_saturated}.get(power))


def _gamma_saturated(y: Floats, dispersion: Any) -> Floats:
    from scipy.special import gammaln

    shape = 1 / dispersion
    plain = gammaln(shape + 1) - shape * np.log(shape) + shape
    return np.asarray(np.log(y / shape) + np.where(shape < STIRLING_FROM, plain, _stirling(shape)))


def _wald_saturated(y: Floats, dispersion: Any) -> Floats:
    """Of the inverse Gaussian distribution."""
    return np.asarray((np.log(2 * math.pi * dispersion) + 3 * np.log(y)) / 2)

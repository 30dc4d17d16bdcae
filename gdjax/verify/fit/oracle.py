"""A fit's cost and its derivatives by the textbook formulas, each with a bound on its rounding.

The columns are raw powers, and the arithmetic is NumPy's float64. Nothing here comes from the
fit's basis, compressed table or extended precision.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.devices import float64_on
from gdjax.data.sums import add
from gdjax.design.scaling import Survey
from gdjax.model.result import Fit
from gdjax.verify.oracles import EPSILON, Floats


def derivatives(loss: Loss, h: Floats, y: Floats) -> tuple[Any, ...]:
    """Each row's loss, and its first and second derivative in h. By hand, if it is built in."""
    r = h - y
    if loss.name == "squared":
        return r * r / 2, r, np.ones_like(r)
    if loss.delta:
        slope = r.clip(-loss.delta, loss.delta)
        return slope * (r - slope / 2), slope, 1.0 * (slope == r)
    if loss.name == "poisson":
        rate = np.exp(h)
        return rate - y * h, rate - y, rate
    if loss.name == "logistic":
        up, down = np.logaddexp(0, h), np.logaddexp(0, -h)
        slope = (1 - y) * np.exp(-down) - y * np.exp(-up)
        return (1 - y) * up + y * down, slope, np.exp(-up - down)
    with float64_on():
        at, targets = jnp.asarray(h[:, 0]), jnp.asarray(y[:, 0])
        slopes = jax.grad(lambda h: loss(h, targets).sum())
        parts = loss(at, targets), *jax.jvp(slopes, (at,), (jnp.ones_like(at),))
    return tuple(np.asarray(part)[:, None] for part in parts)


class Means(NamedTuple):
    """Weighted means over the rows at one θ. A holds the terms, and C the centred terms."""

    cost: Any  # (k,), without the penalty
    cost_size: Any  # of |loss|
    cost_error: Any  # from the rounding of h
    gradient: Any  # Cᵀ·loss′, (p, k)
    gradient_size: Any  # |C|ᵀ|loss′|
    gradient_error: Any  # from the rounding of the terms
    slope_error: Any  # |loss″|·(the rounding of h)², (k,)
    hessian: Any  # Cᵀ·loss″·C, (p, p); only its diagonal, where that is enough
    stiffness: Any  # |loss″|·C², (p,)
    shift: Any  # A less its centre, (p,)
    square: Any  # of that
    target_square: Any  # (k,)


@dataclass(frozen=True)
class Oracle:
    """Works on inputs and targets divided by powers of two, which changes no digit."""

    fit: Fit
    dataset: Dataset
    survey: Survey  # only its origins and sizes are used, and any others would do

    @cached_property
    def scales(self) -> Floats:
        """Of the inputs and then the targets."""
        scales: Floats = np.ldexp(1.0, np.frexp(abs(self.survey.mean) + self.survey.reach)[1])
        if self.fit.loss != "squared":
            scales[-1] = 1
        return scales

    @property
    def inputs(self) -> int:
        return len(self.fit.model.design.terms.degrees)

    @cached_property
    def monomials(self) -> list[tuple[int, ...]]:
        return self.fit.model.design.terms.monomials[not self.fit.intercept :]

    def terms(self, X: Floats) -> Floats:
        """(b, n) becomes (b, p)."""
        columns, terms = np.ascontiguousarray(X.T), np.ones((len(self.monomials), len(X)))
        for term, monomial in zip(terms, self.monomials, strict=True):
            for column in monomial:
                term *= columns[column]
        return terms.T

    @cached_property
    def term_scales(self) -> Floats:
        return self.terms(self.scales[None, : self.inputs]).T

    @property
    def target_scales(self) -> Floats:
        return self.scales[self.inputs :]

    def scaled(self, theta: Floats) -> Floats:
        """θ for the scaled columns, (p, k)."""
        return theta.reshape(len(theta), -1) / self.target_scales * self.term_scales

    @cached_property
    def centre(self) -> Any:
        """The terms at the mean input, and 0 for the intercept, (p,)."""
        centre = self.terms((self.survey.mean / self.scales)[None, : self.inputs])[0]
        return centre * np.array(list(map(bool, self.monomials)))

    @cached_property
    def noise(self) -> Floats:
        """The relative error of each term. Dependence holds only to the inputs' own rounding."""
        degrees = np.array(list(map(len, self.monomials)))
        noise: Floats = (degrees - 1).clip(0) * EPSILON
        if self.fit.rank < len(degrees):
            stored = max(column.eps for column in self.fit.model.columns)
            noise += 2 * degrees * (EPSILON if self.fit.l2 or self.fit.l1 else stored)
        return noise

    def rows(self, block: Block) -> tuple[Block, Floats, Floats, Floats]:
        """The rows that count, and their scaled terms, targets and weights."""
        weights = np.ones(len(block.X)) if block.weights is None else block.weights
        if not weights.all():
            block, weights = block.take(weights != 0), weights[weights != 0]
        terms = self.terms(block.X.astype(float) / self.scales[: self.inputs])
        shares = weights.astype(float) / self.survey.weight
        return block, terms, block.y.astype(float) / self.target_scales, shares

    def rounding_of_h(self, terms: Floats, theta: Floats) -> Any:
        errors = (self.noise[:, None] + (len(theta) + 4) * EPSILON / 2) * abs(theta)
        return np.abs(terms) @ errors

    def at(self, theta: Floats, *, minimise: bool) -> "Measure":
        """One pass. With `minimise`, centre the terms if the model allows, and sum the Hessian."""
        centre = self.centre * (minimise and self.fit.intercept)

        def sums(block: Block) -> tuple[Any, ...]:
            _, A, y, w = self.rows(block)
            h, C, moved = A @ theta, A - centre, A - self.centre
            value, slope, curvature = derivatives(self.fit.model.loss, h, y)
            wobble = self.rounding_of_h(A, theta) + 4 * EPSILON * self._own_rounding(h, y)
            pull, bend = w[:, None] * slope, w * curvature[:, 0]
            stiffness = abs(bend) @ C**2
            means = Means(
                w @ value,
                w @ abs(value),
                w @ (wobble * (abs(slope) + abs(curvature) * wobble)),
                C.T @ pull,
                abs(C.T) @ abs(pull),
                self.noise[:, None] * (abs(A.T) @ abs(pull)),
                abs(bend) @ wobble**2,
                (C.T * bend) @ C if minimise else stiffness,
                stiffness,
                w @ moved,
                w @ moved**2,
                w @ y**2,
            )
            return len(w), len(w) ** 2, 1, w.sum(), *means

        rows, squares, blocks, weight, *means = total(self.dataset, sums)
        # No sum has more terms in a row than the tallest block and the number of blocks.
        tallest = min(rows, 2 * squares / rows)
        rounding = (tallest + blocks + len(theta) + 8) * EPSILON / 2
        return Measure(self, theta, centre, rows, rounding, Means(*(m / weight for m in means)))

    def _own_rounding(self, h: Floats, y: Floats) -> Any:
        """The loss's own rounding, as a multiple of ε that could have been added to h."""
        return 1 + abs(h) if self.fit.model.loss.likelihood else abs(h - y)


def total(dataset: Dataset, sums: Any) -> tuple[Any, ...]:
    """Add tuples over the blocks of every host, plainly and in NumPy."""
    mine = reduce(lambda a, b: add(a, b) if a else b, dataset.scan(sums), ())
    return reduce(add, filter(None, dataset.gather(mine)))


@dataclass(frozen=True)
class Measure:
    """The cost and its derivatives at one θ, in the oracle's scaled units."""

    oracle: Oracle
    theta: Floats
    centre: Floats  # what was taken from the terms
    rows: int
    rounding: float  # of a sum, relative to the sum of its terms' sizes
    means: Means

    @property
    def cost_error(self) -> Any:
        return self.means.cost_error + self.rounding * self.means.cost_size

    @property
    def gradient_error(self) -> Any:
        """All but the part that comes from the rounding of h."""
        return self.means.gradient_error + self.rounding * self.means.gradient_size

    @property
    def norms(self) -> Any:
        """The root mean square of each term, (p, 1)."""
        means, centre = self.means, self.oracle.centre
        return np.sqrt(abs(means.square + centre * (2 * means.shift + centre)))[:, None]

    @cached_property
    def penalty(self) -> tuple[Any, Any, Any]:
        """The factors of θ²/2 (p, 1) and of |θ| (p, k), and their relative error (p, 1)."""
        oracle, fit, means = self.oracle, self.oracle.fit, self.means
        metric, error = 1 / oracle.term_scales, np.zeros_like(oracle.term_scales)
        if fit.standardize:
            variance = (means.square - means.shift**2)[:, None]
            doubt = 4 * self.rounding * means.square[:, None]
            doubt += 2 * oracle.noise[:, None] * self.norms * np.sqrt(means.square[:, None])
            metric = np.where(variance > doubt, np.sqrt(variance), metric)
            error = np.where(variance > doubt, doubt / variance, 0)
        metric[: int(fit.intercept)] = 0
        l2 = np.square(math.sqrt(fit.l2) * metric)
        return l2, fit.l1 * metric / oracle.target_scales, error + 4 * EPSILON

"""A fit's cost and its derivatives by the textbook formulas, each with a bound on its rounding.

The columns are raw powers, and the arithmetic is NumPy's float64. Nothing here comes from the
fit's basis, compressed table or extended precision.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.compact import Compact, SciPyMatrix, Sparse, densely
from gdjax.data.dataset import Dataset
from gdjax.data.devices import float64_on
from gdjax.data.sums import add
from gdjax.design.scaling import Survey, check_rows, survey_all
from gdjax.design.terms import MOST_FACTORED
from gdjax.model.result import Fit


def derivatives(loss: Loss, h: Floats, y: Floats) -> tuple[Floats, ...]:
    """Each row's loss, and its first and second derivative in h. By hand, if it is built in."""
    r = h - y
    if loss.name == "squared":
        return r * r / 2, r, np.ones_like(r)
    if loss.delta:
        first = r.clip(-loss.delta, loss.delta)
        return first * (r - first / 2), first, np.where(first == r, 1.0, 0.0)
    if loss.name == "poisson":
        rate = np.exp(h)
        return rate - y * h, rate - y, rate
    if loss.name == "logistic":
        up, down = np.logaddexp(0, h), np.logaddexp(0, -h)
        first = (1 - y) * np.exp(-down) - y * np.exp(-up)
        return (1 - y) * up + y * down, first, np.exp(-up - down)
    if loss.name == "quantile" and (q := loss.parameter):
        return np.maximum(-q * r, (1 - q) * r), np.where(r < 0, -q, 1 - q), np.zeros_like(r)
    if loss.name in ("gamma", "tweedie"):
        return _tweedie(loss.parameter or 2, h, y)
    with float64_on():
        at, targets = jnp.asarray(h[:, 0]), jnp.asarray(y[:, 0])
        gradient = jax.grad(lambda h: loss(h, targets).sum())
        parts = loss(at, targets), *jax.jvp(gradient, (at,), (jnp.ones_like(at),))
    return tuple(np.asarray(part)[:, None] for part in parts)


def _tweedie(p: float, h: Floats, y: Floats) -> tuple[Floats, ...]:
    from scipy.special import xlogy

    rising, falling = np.exp((2 - p) * h), y * np.exp((1 - p) * h)
    if p == 1:
        value = xlogy(y, y) - y * h - y + rising
    elif p == 2:
        value = h - np.log(y) + falling - 1
    else:
        value = y ** (2 - p) / ((1 - p) * (2 - p)) - falling / (1 - p) + rising / (2 - p)
    return value, rising - falling, (2 - p) * rising + (p - 1) * falling


class Means(NamedTuple):
    """Weighted means over the rows at one θ. A holds the terms, and C the centred terms."""

    cost: Floats  # (k,), without the penalty
    cost_size: Floats  # of |loss|
    cost_error: Floats  # from the rounding of h
    gradient: Floats  # Cᵀ·loss′, (p, k)
    gradient_size: Floats  # |C|ᵀ|loss′|
    gradient_error: Floats  # from the rounding of the terms
    h_error: Floats  # |loss″|·(the rounding error of h)², (k,)
    hessian: Floats  # Cᵀ·loss″·C, (p, p); only its diagonal, where that is enough
    diagonal: Floats  # |loss″|·C², (p,)
    shift: Floats  # A less its centre, (p,)
    square: Floats  # of that
    target_square: Floats  # (k,)
    curvature: Any  # |loss″|, a number


class Oracle:
    """Works on inputs and targets divided by powers of two, which changes no digit."""

    def __init__(self, fit: Fit, dataset: Dataset, survey: Survey) -> None:
        """The survey gives only origins and sizes, and any others would do."""
        self.fit, self.dataset, self.survey = fit, dataset, survey
        terms = fit.model.design.terms
        self.inputs = len(terms.degrees)
        # Linear terms come first, and there may be millions.
        self.linear = np.flatnonzero(terms.degrees)
        self.higher = terms.monomials[1 + len(self.linear) :] if terms.degree > 1 else []
        degrees = np.array(
            [0] * fit.intercept + [1] * len(self.linear) + list(map(len, self.higher))
        )
        self.has_hessian = terms.count - 1 <= MOST_FACTORED
        # A power of two above each input, and then above each target.
        self.scales: Floats = np.ldexp(1.0, np.frexp(abs(survey.mean) + survey.reach)[1])
        if fit.loss != "squared":
            self.scales[-1] = 1
        self.target_scales: Floats = self.scales[self.inputs :]
        self.term_scales: Floats = self.terms(self.scales[None, : self.inputs]).T
        # The terms at the mean input, and 0 for the intercept.
        centre = self.terms((survey.mean / self.scales)[None, : self.inputs])[0]
        self.centre: Floats = np.where(degrees > 0, centre, 0)
        # The relative error of each term. Dependence holds only to the inputs' own rounding.
        self.noise = (degrees - 1).clip(0) * EPS
        if fit.rank < len(degrees):
            stored = max(column.eps for column in fit.model.columns)
            self.noise += 2 * degrees * (EPS if fit.l2 or fit.l1 else stored)

    def terms(self, X: Floats) -> Floats:
        """The terms (b, p) of b rows of inputs (b, n)."""
        columns = np.ascontiguousarray(X.T)
        products = np.ones((len(self.higher), len(X)))
        for term, monomial in zip(products, self.higher, strict=True):
            for column in monomial:
                term *= columns[column]
        return np.concatenate(
            [np.ones((int(self.fit.intercept), len(X))), columns[self.linear], products]
        ).T

    def sparse_terms(self, X: Compact) -> SciPyMatrix:
        """The same for compact inputs, which it also scales."""
        from scipy import sparse

        inputs = as_sparse(X).multiply(1 / self.scales[None, : self.inputs]).tocsc()
        factors = ([inputs[:, [column]] for column in monomial] for monomial in self.higher)
        ones = sparse.csc_array(np.ones((len(X), int(self.fit.intercept))))
        products = (reduce(operator.mul, each) for each in factors)
        return sparse.hstack([ones, inputs[:, self.linear], *products], format="csr")

    def scaled(self, theta: Floats) -> Floats:
        """θ for the scaled columns, (p, k)."""
        return theta.reshape(len(theta), -1) / self.target_scales * self.term_scales

    def rows(self, block: Block) -> tuple[Block, Any, Floats, Floats]:
        """The rows that count, and their scaled terms, targets and weights."""
        weights = np.ones(len(block.X)) if block.weights is None else block.weights
        if not weights.all():
            block, weights = block.take(weights != 0), weights[weights != 0]
        if stays_sparse(self.fit, block):
            terms = self.sparse_terms(block.X)
        else:
            terms = self.terms(np.asarray(densely(block.X), float) / self.scales[: self.inputs])
        shares = np.asarray(weights, float) / self.survey.weight
        return block, terms, np.asarray(block.y, float) / self.target_scales, shares

    def rounding_of_h(self, terms: Floats, theta: Floats) -> Floats:
        """A bound on the rounding error of h = terms @ θ."""
        errors = (self.noise[:, None] + (len(theta) + 4) * EPS / 2) * abs(theta)
        return np.asarray(abs(terms) @ errors)

    def at(self, theta: Floats, *, minimise: bool) -> "Evaluation":
        """One pass. With `minimise`, centre the terms if the model allows, and sum the Hessian."""
        centre = self.centre if minimise and self.fit.intercept else np.zeros(len(theta))
        loss = self.fit.model.loss

        def sums(block: Block) -> tuple[Any, ...]:
            block, A, y, w = self.rows(block)
            h, C, moved = A @ theta, _less(A, centre), _less(A, self.centre)
            h = h if block.offset is None else h + block.offset[:, None]
            value, first, second = derivatives(loss, h, y)
            # The loss's own rounding counts as a further error in h.
            own = 1 + abs(h) if loss.linked else abs(h - y)
            h_error = self.rounding_of_h(A, theta) + 4 * EPS * own
            score, curvature = w[:, None] * first, w * second[:, 0]
            diagonal = abs(curvature) @ C**2
            means = Means(
                w @ value,
                w @ abs(value),
                w @ (h_error * (abs(first) + abs(second) * h_error)),
                C.T @ score,
                abs(C.T) @ abs(score),
                self.noise[:, None] * (abs(A.T) @ abs(score)),
                abs(curvature) @ h_error**2,
                (C.T * curvature) @ C if minimise and self.has_hessian else diagonal,
                diagonal,
                w @ moved,
                w @ moved**2,
                w @ y**2,
                abs(curvature).sum(),
            )
            return len(w), len(w) ** 2, 1, w.sum(), *means

        rows, squares, blocks, weight, *means = total(self.dataset, sums)
        # No sum has more terms in a row than the tallest block and the number of blocks.
        tallest = min(rows, 2 * squares / rows)
        rounding = (tallest + blocks + len(theta) + 8) * EPS / 2
        return Evaluation(self, theta, centre, rows, rounding, Means(*(m / weight for m in means)))


def total(dataset: Dataset, sums: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Add tuples over the blocks of every host, plainly and in NumPy."""
    mine: tuple[Any, ...] = reduce(lambda a, b: add(a, b) if a else b, dataset.scan(sums), ())
    mine = tuple(each.toarray() if hasattr(each, "toarray") else each for each in mine)
    return reduce(add, filter(None, dataset.gather(mine)))


def stays_sparse(fit: Fit, block: Block | None) -> bool:
    """Whether the oracle keeps these rows compact, as the fit did."""
    compact = block is not None and isinstance(block.X, Compact)
    return compact and fit.model.design.dense_columns is not None


def as_sparse(X: Compact) -> SciPyMatrix:
    """All the columns of X."""
    from scipy import sparse

    if isinstance(X, Sparse):
        return X.as_scipy()
    rows, categories = np.nonzero(X.codes)
    columns = np.array(X.starts)[categories] + X.codes[rows, categories] - 1
    values = np.ones(len(rows)) if X.values is None else X.values[rows, categories]
    places = sparse.eye_array(X.shape[1], format="csr")[list(X.dense_columns)]
    return (
        sparse.csr_array((values, (rows, columns)), X.shape) + sparse.csr_array(X.numbers) @ places
    )


def _less(terms: Any, centre: Floats) -> Any:
    """Each row less the centre, which is 0 wherever a sparse matrix has few values."""
    if isinstance(terms, np.ndarray):
        return terms - centre
    from scipy import sparse

    return terms - sparse.csr_array(np.ones((terms.shape[0], 1))) @ sparse.csr_array(centre[None])


def sparse_survey(dataset: Dataset, fit: Fit) -> Survey:
    """Of the dense columns and y. The others count as lying within 1 of 0."""
    design = fit.model.design
    assert design.dense_columns is not None
    dense, n = design.dense_columns, len(design.terms.degrees)
    check_rows(dataset, fit.model.loss)
    numbers = dataset.changed(lambda blocks: (b._replace(X=b.X.split(dense)[0]) for b in blocks))
    found = survey_all(numbers, fit.model.loss)
    figures = np.zeros((3, n + len(fit.targets)))
    figures[1:] = 0.5
    figures[:, [*dense, *range(n, figures.shape[1])]] = found[2:]
    return Survey(found.weight, found.share, *figures)


@dataclass(frozen=True)
class Evaluation:
    """The cost and its derivatives at one θ, in the oracle's scaled units."""

    oracle: Oracle
    theta: Floats
    centre: Floats  # what was taken from the terms
    rows: int
    rounding: float  # of a sum, relative to the sum of its terms' sizes
    means: Means

    @property
    def cost_error(self) -> Floats:
        return self.means.cost_error + self.rounding * self.means.cost_size

    @property
    def gradient_error(self) -> Floats:
        """All but the part that comes from the rounding of h."""
        return self.means.gradient_error + self.rounding * self.means.gradient_size

    @property
    def norms(self) -> Floats:
        """The root mean square of each term, (p, 1)."""
        means, centre = self.means, self.oracle.centre
        return np.sqrt(abs(means.square + centre * (2 * means.shift + centre)))[:, None]

    @cached_property
    def penalty(self) -> tuple[Floats, Floats, Floats]:
        """The factors of θ²/2 (p, 1) and of |θ| (p, k), and their relative error (p, 1)."""
        oracle, fit, means = self.oracle, self.oracle.fit, self.means
        metric, error = 1 / oracle.term_scales, np.zeros_like(oracle.term_scales)
        if fit.standardize:
            variance = (means.square - means.shift**2)[:, None]
            doubt = 4 * self.rounding * means.square[:, None]
            doubt += 2 * oracle.noise[:, None] * self.norms * np.sqrt(means.square[:, None])
            metric = np.where(variance > doubt, np.sqrt(variance), metric)
            error = np.where(variance > doubt, doubt / variance, 0)
        if fit.intercept:
            metric[0] = 0
        l2 = np.square(np.sqrt(fit.l2) * metric)
        return l2, fit.l1 * metric / oracle.target_scales, error + 4 * EPS

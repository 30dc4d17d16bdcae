"""Traced rows in a well-scaled design, and the mean loss over them with its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag
from jax.typing import DTypeLike

from gdjax.arrays import Tree, matmul
from gdjax.core import means
from gdjax.core.losses import Loss, squared
from gdjax.core.matrices import diagonal
from gdjax.core.newton import QuadraticModel
from gdjax.core.objective import total_loss
from gdjax.core.solver import any_in_batch
from gdjax.data.block import Block
from gdjax.data.sums import Sums
from gdjax.design.design import Design, Shift
from gdjax.linalg.double_double import power_of_two
from gdjax.solvers.problem import Specification
from gdjax.solvers.traced.sums import on_accelerator, sum_rows

SURVEY_ROWS, LEAST_STRIDE = 2**16, 16
LEAST_MEAN = 1e-50  # below it, the columns may be far larger than their mean
SPREAD_ROUNDING = 16  # roundings of a term's size, below which its spread counts as 0


class Whitener(NamedTuple):
    matrix: Array  # W, (p, p)
    applies: Array  # whether each block is multiplied by it, which keeps digits but takes time


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Each method is one pass."""

    block: Block
    design: Design
    centre: Array  # of the inputs, whether or not the design shifts them
    y_mean: Array  # (k,)
    y_spread: Array  # (k,), roughly; 0 if it was not needed
    loss: Loss

    @staticmethod
    def of(block: Block, wanted: Specification, dtype: DTypeLike) -> "Rows":
        """Choose the design. The minimiser does not depend on it, so it has no derivative."""
        terms, loss, fixed = wanted.terms, wanted.loss, lax.stop_gradient(block)
        n, width = block.X.shape[1], block.X.shape[1] + block.y.shape[1]
        if fixed.weights is None:
            weight, (centre, size) = jnp.array(len(block.X), dtype), _survey(fixed, dtype)
        else:
            weight, zeros = jnp.sum(fixed.weights, dtype=dtype), jnp.zeros(width, dtype)
            centre, size, _ = sum_rows(_deviations, fixed, width, weight, zeros, zeros + 1)
        scale, spread = power_of_two(size), jnp.zeros_like(size)
        if terms.degree > 1 or not (loss.quadratic or loss.likelihood):
            spread = scale * jnp.sqrt(sum_rows(_deviations, fixed, width, weight, centre, scale)[2])
            scale = jnp.where(spread > 0, power_of_two(spread), scale)  # or powers might underflow
        shifted = np.greater(terms.degrees, 1) | wanted.intercept
        inputs = Shift(jnp.where(shifted, centre[:n], 0), scale[:n])
        level = centre[n:] if wanted.intercept and loss.of_residual else jnp.zeros_like(centre[n:])
        targets = Shift(level, jnp.ones_like(level), scales=False)
        design = Design(terms, wanted.intercept, inputs, targets, weight)
        return Rows(block, design, centre[:n], centre[n:], spread[n:], loss)

    def _mean(self, work: Callable[..., tuple[Sums, Array]], *args: Tree) -> Sums:
        width = self.design.terms.count + self.block.y.shape[1]
        sums, weight = sum_rows(work, self.block, width, self.design, *args)
        found: Sums = jax.tree.map(lambda total: total / weight, sums)
        return found

    def mean_loss(self, beta: Array) -> Array:
        return self._mean(_loss, beta, self.loss)

    def known_loss(self, beta: Array, value: Array) -> Array:
        """`mean_loss` where its value is known, so that only a derivative needs a pass."""
        known: Array = _known_loss(self, beta, value)
        return known

    def value_and_gradient(self, beta: Array) -> tuple[Array, Array]:
        return self._mean(_value_and_gradient, beta, self.loss)

    def model(self, beta: Array, whitener: Whitener) -> QuadraticModel:
        """The mean loss near β: in the design's coordinates, unless the whitener applies."""
        return self._mean(_model, beta, whitener, self.loss)

    def squares(self, whitener: Whitener | None = None) -> QuadraticModel:
        """The squared loss near β = 0, whose Hessian is the Gram matrix."""
        return self._mean(_squares, whitener)

    def any_y(self, test: Callable[[Array], Array]) -> Array:
        return has_y(jnp.asarray(self.block.y, self.centre.dtype), self.block.weights, test)

    @property
    def levels(self) -> Array:
        """Starts for the intercept, (3, k)."""
        return levels(self.y_mean, self.block.offset, self.block.weights)

    def metric(self, standardize: bool) -> Array:
        """The penalty's weights on τ, (p, 1)."""
        metric: Array = self.design.metric
        if not standardize:
            return metric
        inputs = replace(self.design.inputs, centre=self.centre)
        centred = replace(self.design, intercept=True, inputs=inputs)
        gram, reshift = replace(self, design=centred).squares().hessian, centred.reshift
        variances = (matmul(gram - gram[:1].T * gram[:1], reshift) * reshift).sum(axis=0)
        sizes = matmul(jnp.sqrt(diagonal(lax.stop_gradient(gram)))[1:], abs(reshift[1:]))
        real = (variances > SPREAD_ROUNDING * jnp.finfo(gram.dtype).eps * sizes**2) & (sizes > 0)
        return jnp.where(real, jnp.sqrt(jnp.where(real, variances, 1)), metric[:, 0])[:, None]


def has_y(y: Array, weights: Tree, test: Callable[[Array], Array]) -> Array:
    """Whether the y of any row that counts passes a test."""
    return jnp.any(test(y[:, 0]) if weights is None else test(y[:, 0]) & (weights != 0))


def levels(y_mean: Array, offset: Tree, weights: Tree) -> Array:
    offsets = jnp.zeros(1, y_mean.dtype) if offset is None else offset.astype(y_mean.dtype)
    counts = None if offset is None or weights is None else weights != 0
    return jnp.asarray(means.levels(y_mean, offsets, counts))


@jax.custom_jvp
def _known_loss(rows: Rows, beta: Array, value: Array) -> Array:
    return value


@_known_loss.defjvp
def _(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    loss, change = jax.jvp(Rows.mean_loss, primals[:2], tangents[:2])
    return loss, change


def _survey(block: Block, dtype: DTypeLike) -> tuple[Array, Array]:
    """A centre and a size for each column of unweighted X and y. The centre of y is its mean.

    An accelerator saves a read of a long X by taking a sample, unless a column is all 0 there.
    """
    stride = len(block.X) // SURVEY_ROWS | 1  # odd, so not in step with alternating rows
    if not on_accelerator() or stride < LEAST_STRIDE or jax.typeof(block.X).sharding.mesh.size > 1:
        return _mean_and_size(block, dtype)
    sample = lax.optimization_barrier(block.X[::stride])
    found = _mean_and_size(block._replace(X=sample), dtype)
    of_all = jax.named_scope("survey_of_all")(lambda: _mean_and_size(block, dtype))
    either: tuple[Array, Array] = lax.cond(any_in_batch(~found[1].all()), of_all, lambda: found)
    return either


def _mean_and_size(block: Block, dtype: DTypeLike) -> tuple[Array, Array]:
    """XLA reduces a whole array fastest, and copies none of it."""
    y_mean = jnp.mean(block.y, axis=0, dtype=dtype)
    mean = jnp.append(jnp.mean(block.X, axis=0, dtype=dtype), y_mean)

    def size() -> Array:  # no value is over 2m times as large; y is not scaled
        top = jnp.append(jnp.max(block.X, axis=0).astype(dtype), jnp.ones_like(y_mean))
        return jnp.maximum(abs(mean), abs(top))

    if jnp.finfo(dtype).bits < 64:
        return mean, size()
    # In float64's range, even a mean that is only rounding is near enough to a column's size.
    return mean, lax.cond(any_in_batch((abs(mean) < LEAST_MEAN).any()), size, lambda: abs(mean))


def _weights(block: Block, new: Array | None, scale: Array) -> Array | None:
    """Each row's weight, 0 if it has been counted before, and NaN if it is negative."""
    if block.weights is None:
        return None if new is None else new.astype(scale.dtype)
    weights = jnp.asarray(block.weights, scale.dtype)
    weights = jnp.where(weights < 0, jnp.nan, weights / scale)
    return weights if new is None else jnp.where(new, weights, 0)


def _deviations(
    block: Block, new: Array | None, total: Array, centre: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """Σwu, Σw|u| and Σwu², where u is X beside y, less a centre and over a scale."""
    values = jnp.concatenate([block.X.astype(total.dtype), block.y.astype(total.dtype)], axis=1)
    weights = _weights(block, new, total)
    weights = jnp.ones(len(values), total.dtype) if weights is None else weights
    shares = weights / total if block.weights is None else weights
    u = jnp.where(shares[None] != 0, (values.T - centre[:, None]) / scale[:, None], 0)
    return matmul(u, shares), matmul(abs(u), shares), matmul(u**2, shares)


class _Columns(NamedTuple):
    """One block, in the design."""

    terms: Array  # (b, p − 1)
    y: Array  # (b, k), shifted
    weights: Array | None  # (b,)
    offset: Array | None  # (b,)

    @staticmethod
    def of(block: Block, new: Array | None, design: Design, beta: Array, loss: Loss) -> "_Columns":
        def expanded(X: Array, y: Array, offset: Array | None) -> _Columns:
            targets = design.targets.apply(y, exact=False).T
            return _Columns(design.expand(X).T, targets, weights, offset)

        X, y = jnp.asarray(block.X, beta.dtype), jnp.asarray(block.y, beta.dtype)
        weights = _weights(block, new, jnp.asarray(design.weight_scale))
        offset = None if block.offset is None else jnp.asarray(block.offset, beta.dtype)
        if block.weights is None:
            return expanded(X, y, offset)
        # A row of zero weight may hold anything. It stays if it can, for the weight's derivative.
        raw, beta = lax.stop_gradient((expanded(X, y, offset), beta))
        sizes = (loss(raw.predictions(beta), raw.y) ** 2).sum(axis=1) + (raw.terms**2).sum(axis=1)
        kept = jnp.logical_or(weights != 0, jnp.isfinite(sizes))[:, None]
        centres = design.inputs.centre[None], design.targets.centre[None]
        offset = None if offset is None else jnp.where(kept[:, 0], offset, 0)
        return expanded(jnp.where(kept, X, centres[0]), jnp.where(kept, y, centres[1]), offset)

    @property
    def weight(self) -> Array:
        return jnp.array(len(self.y), self.y.dtype) if self.weights is None else self.weights.sum()

    def predictions(self, beta: Array) -> Array:
        if on_accelerator() and beta.shape[1] == 1:  # so XLA shifts X in the sum, and copies none
            h = (self.terms * beta[1:].T).sum(axis=1, keepdims=True) + beta[:1]
        else:
            h = matmul(self.terms, beta[1:]) + beta[:1]
        return h if self.offset is None else h + self.offset[:, None]

    def total_loss(self, h: Array, loss: Loss) -> Array:
        if h.shape[1] == 1:  # a loss need only take vectors
            return total_loss(h[:, 0], self.y[:, 0], self.weights, loss)
        return total_loss(h, self.y, self.weights, loss)

    def beside(self, extra: Array, design: Design) -> Array:
        """[A extra], where A (b, p) is the constant and the terms."""
        constant = jnp.full((len(extra), 1), design.intercept, extra.dtype)
        return jnp.concatenate([constant, self.terms, extra], axis=1)


def _whitened(use: Callable[[Array], Array], columns: Array, whitener: Whitener | None) -> Array:
    """`use([A extra])`, with A whitened if that applies. Outside the branch, it would be copied."""
    if whitener is None:
        return use(columns)
    extra = jnp.eye(columns.shape[1] - len(whitener.matrix), dtype=columns.dtype)
    matrix = block_diag(whitener.matrix, extra)
    whitened = jax.named_scope("whitened_rows")(lambda columns: use(matmul(columns, matrix)))
    used: Array = lax.cond(whitener.applies, whitened, use, columns)
    return used


def _loss(
    block: Block, new: Array | None, design: Design, beta: Array, loss: Loss
) -> tuple[Array, Array]:
    """Σw·loss, and Σw."""
    columns = _Columns.of(block, new, design, beta, loss)
    return columns.total_loss(columns.predictions(beta), loss), columns.weight


def _value_and_gradient(
    block: Block, new: Array | None, design: Design, beta: Array, loss: Loss
) -> tuple[tuple[Array, Array], Array]:
    differentiated = jax.value_and_grad(_loss, 3, has_aux=True)
    (value, weight), gradient = differentiated(block, new, design, beta, loss)
    return (value, gradient), weight


def _squares(
    block: Block, new: Array | None, design: Design, whitener: Whitener | None
) -> tuple[QuadraticModel, Array]:
    columns = _Columns.of(block, new, design, jnp.zeros_like(design.offset), squared)
    both, p = columns.beside(columns.y, design), design.terms.count
    weights = None if columns.weights is None else columns.weights[:, None]
    if block.weights is None and weights is not None:  # each is 0 or 1, so one factor serves twice
        both, weights = both * weights, None
    few = both.shape[1] <= 2 * p  # the products of a few targets cost less than leaving them out

    def product(both: Array) -> Array:
        weighed = both if weights is None else both * weights
        return matmul((weighed if few else weighed[:, :p]).T, both)

    products = _whitened(product, both, whitener)
    value = diagonal(products)[p:].sum() / 2 if few else columns.total_loss(0 * columns.y, squared)
    return QuadraticModel(value, -products[:p, p:], products[:p, :p]), columns.weight


def _model(
    block: Block, new: Array | None, design: Design, beta: Array, whitener: Whitener, loss: Loss
) -> tuple[QuadraticModel, Array]:
    """Autodiff gives each row's derivatives in its prediction, and the columns carry them back."""
    columns = _Columns.of(block, new, design, beta, loss)
    h, summed = (
        columns.predictions(beta),
        jax.value_and_grad(partial(columns.total_loss, loss=loss)),
    )
    (value, scores), (_, curvatures) = jax.jvp(summed, (h,), (jnp.ones_like(h),))
    is_term = np.arange(len(beta) + 1)[None] < len(beta)
    products = _whitened(
        lambda both: matmul(both.T, both * jnp.where(is_term, curvatures, 1)),
        columns.beside(scores, design),
        whitener,
    )
    return QuadraticModel(value, products[:-1, -1:], products[:-1, :-1]), columns.weight

"""Traced rows in a well-scaled design, and the mean loss over them with its derivatives."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.arrays import matmul
from gdjax.core.losses import Loss, squared
from gdjax.core.matrices import diagonal
from gdjax.core.newton import QuadraticModel
from gdjax.core.objective import total_loss
from gdjax.data.block import Block
from gdjax.design.design import STATIC, Design, Shift, combine
from gdjax.linalg.double_double import power_of_two
from gdjax.solvers.problem import Specification
from gdjax.solvers.traced.sums import sum_rows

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
    y_spread: Array  # (k,), roughly; 0 if it was not needed
    loss: Loss = field(metadata=STATIC)

    @staticmethod
    def of(block: Block, wanted: Specification, dtype: Any) -> "Rows":
        """Choose the design. The minimiser does not depend on it, so it has no derivative."""
        terms, loss, fixed = wanted.terms, wanted.loss, lax.stop_gradient(block)
        n, width = block.X.shape[1], block.X.shape[1] + block.y.shape[1]
        weight = (
            jnp.array(len(block.X), dtype)
            if fixed.weights is None
            else fixed.weights.sum(dtype=dtype)
        )
        centre, size = sum_rows(_means, fixed, width, weight)
        scale, spread = power_of_two(size), jnp.zeros_like(size)
        if terms.degree > 1 or not (loss.quadratic or loss.likelihood):
            spread = scale * jnp.sqrt(sum_rows(_variances, fixed, width, weight, centre, scale))
            scale = jnp.where(spread > 0, power_of_two(spread), scale)  # or powers might underflow
        shifted = np.greater(terms.degrees, 1) | wanted.intercept
        inputs = Shift(jnp.where(shifted, centre[:n], 0), scale[:n])
        level = centre[n:] if wanted.intercept and loss.of_residual else jnp.zeros_like(centre[n:])
        targets = Shift(level, jnp.ones_like(level), scales=False)
        design = Design(terms, wanted.intercept, inputs, targets, weight)
        return Rows(block, design, centre[:n], spread[n:], loss)

    def _mean(self, work: Any, *args: Any) -> Any:
        width = self.design.terms.count + self.block.y.shape[1]
        sums, weight = sum_rows(work, self.block, width, self.design, *args)
        return jax.tree.map(lambda total: total / weight, sums)

    def mean_loss(self, beta: Array) -> Array:
        mean: Array = self._mean(partial(_loss, loss=self.loss), beta)
        return mean

    def gradient(self, beta: Array) -> Array:
        gradient: Array = self._mean(partial(_gradient, loss=self.loss), beta)
        return gradient

    def model(self, beta: Array, whitener: Whitener | None = None) -> QuadraticModel:
        """The mean loss near β: in the design's coordinates, unless a whitener applies."""
        model: QuadraticModel = self._mean(partial(_model, loss=self.loss), beta, whitener)
        return model

    def squares(self, whitener: Whitener | None = None) -> QuadraticModel:
        """The squared loss near β = 0, whose Hessian is the Gram matrix."""
        return replace(self, loss=squared).model(jnp.zeros_like(self.design.offset), whitener)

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


def _shares(block: Block, new: Array, weight: Array) -> tuple[Array, Array]:
    """Each row's share of the weight, and its X and y side by side, or zeros if it has no share."""
    values = jnp.concatenate([block.X.astype(weight.dtype), block.y.astype(weight.dtype)], axis=1)
    if block.weights is None:
        return jnp.where(new, 1 / weight, 0), values
    shares = jnp.where(new, block.weights.astype(weight.dtype) / weight, 0)
    return shares, jnp.where(shares[:, None] != 0, values, 0)


def _means(block: Block, new: Array, weight: Array) -> tuple[Array, Array]:
    shares, values = _shares(block, new, weight)
    return matmul(shares, values), matmul(shares, abs(values))


def _variances(block: Block, new: Array, weight: Array, centre: Array, scale: Array) -> Array:
    shares, values = _shares(block, new, weight)
    return matmul(shares, ((values - centre[None]) / scale[None]) ** 2)


class _Columns(NamedTuple):
    terms: Array  # (p − 1, b)
    y: Array  # (b, k), shifted
    weights: Array  # (b,), and NaN for a row that the loss does not allow


def _columns(block: Block, new: Array, design: Design, beta: Array, loss: Loss) -> _Columns:
    def expanded(X: Any, y: Any) -> tuple[Array, Array]:
        return design.expand(X), design.targets.apply(y, exact=False).T

    X, y, dtype = block.X.astype(beta.dtype), block.y.astype(beta.dtype), beta.dtype
    weights = jnp.full(len(X), 1 / design.weight_scale, dtype)
    if block.weights is not None:
        weights = block.weights.astype(dtype) / design.weight_scale
        # A row of zero weight may hold anything. It stays if it can, for the weight's derivative.
        terms, targets = lax.stop_gradient(expanded(X, y))
        values = loss(combine(terms, lax.stop_gradient(beta), 0).T, targets).sum(axis=1)
        kept = (weights != 0) | jnp.isfinite(values**2 + (terms**2).sum(axis=0))
        X = jnp.where(kept[:, None], X, design.inputs.centre[None])
        y = jnp.where(kept[:, None], y, design.targets.centre[None])
        weights = jnp.where(block.weights.astype(dtype) < 0, jnp.nan, weights)
    if loss.likelihood:
        outside = ((y < loss.domain[0]) | (y > loss.domain[1])).any(axis=1)
        weights = jnp.where(outside & (weights != 0), jnp.nan, weights)
    return _Columns(*expanded(X, y), jnp.where(new, weights, 0))


def _loss(block: Block, new: Array, design: Design, beta: Array, loss: Loss) -> tuple[Array, Array]:
    """Σw·loss, and Σw."""
    terms, y, weights = _columns(block, new, design, beta, loss)
    return total_loss(combine(terms, beta, 0).T, y, weights, loss), weights.sum()


def _gradient(
    block: Block, new: Array, design: Design, beta: Array, loss: Loss
) -> tuple[Array, Array]:
    gradient, weight = jax.grad(_loss, 3, has_aux=True)(block, new, design, beta, loss)
    return gradient, weight


def _model(
    block: Block, new: Array, design: Design, beta: Array, whitener: Whitener | None, loss: Loss
) -> tuple[QuadraticModel, Array]:
    """Autodiff gives each row's derivatives in its prediction, and the columns carry them back."""
    terms, y, weights = _columns(block, new, design, beta, loss)
    h = combine(terms, beta, 0).T
    summed = jax.value_and_grad(lambda h: total_loss(h, y, weights, loss))
    (value, scores), (_, curvatures) = jax.jvp(summed, (h,), (jnp.ones_like(h),))
    columns = jnp.concatenate([jnp.full((1, len(h)), design.intercept, h.dtype), terms])
    if whitener is not None:
        whiten = partial(matmul, whitener.matrix.T)
        columns = lax.cond(whitener.applies, whiten, lambda columns: columns, columns)
    hessian = matmul(columns * curvatures[:, :1].T, columns.T)
    return QuadraticModel(value, matmul(columns, scores), hessian), weights.sum()

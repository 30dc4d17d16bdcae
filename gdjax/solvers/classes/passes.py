"""Sums over rows for the multinomial loss. β is (P, K), and y holds each row's class.

As for any loss, autodiff gives the derivatives in each row's predictions, and BLAS carries them
back through the linear model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Array, matmul, namespace
from gdjax.core.losses import multinomial
from gdjax.core.objective import total_loss
from gdjax.data.block import Block
from gdjax.data.devices import float64_on
from gdjax.design.design import Design
from gdjax.design.matrix import DesignMatrix
from gdjax.solvers.large.passes import row_weights

Gauge: TypeAlias = Literal["none", "totals", "diagonal"]  # how much of the curvature to sum
LEAST_ROWS = 256  # blocks are padded to a power of two from this on, so few shapes are compiled


class Derivatives(NamedTuple):
    sums: Array  # Σw·loss, Σw, and Σw‖y − p‖²
    scores: Array  # each row's weighted first derivatives, (b, K)
    curvatures: Array  # and the diagonal of its second


def _total(h: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
    marks = jax.nn.one_hot(y.astype(int), h.shape[1], dtype=h.dtype)
    return total_loss(h, marks, weights.astype(h.dtype), multinomial)


@partial(jax.jit, static_argnames="second")
def _differentiate(h: jax.Array, y: jax.Array, weights: jax.Array, second: bool) -> Derivatives:
    value, scores = jax.value_and_grad(_total)(h, y, weights)
    sizes = abs(scores) / jnp.where(weights > 0, weights, 1)[:, None]  # p, or 1 − p
    sums = jnp.stack([value, weights.sum(), (abs(scores) * sizes).sum()])
    return Derivatives(sums, scores, abs(scores) * (1 - sizes) if second else scores[:, :0])


@jax.jit
def _bend(both: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
    """How the scores change, for predictions beside their changes, (b, 2K)."""
    h, change = jnp.split(both, 2, axis=1)
    bent: jax.Array = jax.jvp(lambda h: jax.grad(_total)(h, y, weights), (h,), (change,))[1]
    return bent


def _on_rows(function: Callable[..., Any], h: Array, block: Block) -> Any:
    """A compiled function of the predictions. Host rows are padded with rows of zero weight."""
    parts = [h, block.y[:, 0].astype(float), row_weights(block)]
    if namespace(h) is not np:
        return function(*parts)
    if extra := max(LEAST_ROWS, 2 ** (len(h) - 1).bit_length()) - len(h):
        parts = [np.concatenate([a, np.zeros((extra, *a.shape[1:]), a.dtype)]) for a in parts]
    with float64_on():
        found = jax.tree.map(np.asarray, function(*parts))
    return jax.tree.map(lambda part: part[: len(h)] if part.ndim == 2 else part, found)


def differentiate(h: Array, block: Block, second: bool = False) -> Derivatives:
    """At the predictions h (b, K)."""
    found: Derivatives = _on_rows(partial(_differentiate, second=second), h, block)
    return found


class ClassSums(NamedTuple):
    of_loss: Array  # as `Derivatives.sums`
    gradient: Array  # (P, K)
    totals: Array | None  # of each column, weighted by each class's curvature, (P, K)
    diagonal: Array | None  # and of its square


def class_sums(block: Block, design: Design, beta: Array, gauge: Gauge) -> ClassSums:
    block = design.weighed(block)
    matrix = design.matrix(block.X)
    sums, scores, curvatures = differentiate(matrix.matvec(beta).T, block, gauge != "none")
    totals = None if gauge == "none" else matrix.rmatvec(curvatures.T)
    diagonal = matrix.squared().rmatvec(curvatures.T) if gauge == "diagonal" else None
    return ClassSums(sums, matrix.rmatvec(scores.T), totals, diagonal)


def class_weights(block: Block, design: Design, classes: int) -> Array:
    """Σw for each class."""
    block = design.weighed(block)
    counted = namespace(block.y).bincount
    size = {"minlength" if namespace(block.y) is np else "length": classes}
    weights: Array = counted(block.y[:, 0].astype(int), row_weights(block), **size)
    return weights


def _matrix(block: Block, design: Design, dtype: Any) -> DesignMatrix:
    matrix = design.matrix(block.X)
    return matrix._replace(dense=matrix.dense.astype(dtype, copy=False))


def hessian_times(block: Block, design: Design, both: Array) -> Array:
    """H·move, (P, K), for β beside the move. It works in their precision."""
    block = design.weighed(block)
    matrix = _matrix(block, design, both.dtype)
    product: Array = matrix.rmatvec(_on_rows(_bend, matrix.matvec(both).T, block).T)
    return product.astype(float)


def pair_sums(block: Block, design: Design, beta: Array, whitener: Array, dtype: Any) -> Array:
    """Σw·pₖ·pₗ·aaᵀ over whitened rows a, for each two classes: (K·r, K·r), summed in `dtype`."""
    block = design.weighed(block)
    matrix, xp = design.matrix(block.X), namespace(block.y, beta)
    shares = multinomial.mean(matrix.matvec(beta).T).T * xp.sqrt(row_weights(block))[None]
    shares, columns = (
        a.astype(dtype, order="C") if xp is np else a.astype(dtype)
        for a in (shares * (shares > xp.finfo(dtype).eps ** 2), matrix.matvec(whitener))
    )
    rows = (shares[:, None] * columns[None]).reshape(-1, shares.shape[1])
    products: Array = matmul(rows, rows.T).astype(float)
    return products


class Opposition(NamedTuple):
    """Sums of squared moves: for each class against the rest, and last for all at once."""

    against: Array
    moved: Array


def opposition(block: Block, design: Design, direction: Array) -> Opposition:
    """The loss falls for ever along a direction only if no row's own class falls behind."""
    block = design.weighed(block)
    moves, xp = design.matrix(block.X).matvec(direction), namespace(block.y, direction)
    moves = moves * (row_weights(block) != 0)[None]
    marks = xp.arange(len(moves))[:, None] == block.y.T
    own = (moves * marks).sum(axis=0)
    against = xp.where(marks, moves.clip(None, 0), moves.clip(0)), (moves.max(axis=0) - own)[None]
    moved = moves, (own - moves.min(axis=0))[None]
    return Opposition(*((xp.concatenate(parts) ** 2).sum(axis=1) for parts in (against, moved)))

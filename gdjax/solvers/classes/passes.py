"""Sums over rows for the multinomial loss. β is (P, K), and y holds each row's class.

As for any loss, autodiff gives the gradient in each row's predictions, and BLAS carries it back
through the linear model. Curvature comes from a row's probabilities p, as diag(p) − ppᵀ.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Array, matmul, namespace
from gdjax.core.losses import multinomial
from gdjax.data.block import Block
from gdjax.data.devices import float64_on
from gdjax.design.design import Design
from gdjax.solvers.evaluate import padded
from gdjax.solvers.large.passes import row_weights

Gauge: TypeAlias = Literal["none", "totals", "diagonal"]  # how much of the curvature to sum


class Derivatives(NamedTuple):
    sums: Array  # Σw·loss, Σw, and Σw‖y − p‖²
    scores: Array  # each row's weighted first derivatives, (K, b)


@jax.jit
def _differentiate(h: jax.Array, y: jax.Array, weights: jax.Array) -> Derivatives:
    marks = 1.0 * (y[None] == jnp.arange(len(h))[:, None])
    by_columns = jax.vmap(multinomial, 1, 1)  # XLA is far quicker along rows than along classes

    def total(h: jax.Array) -> jax.Array:
        return (weights * by_columns(h, marks).sum(axis=0)).sum()

    value, scores = jax.value_and_grad(total)(h)
    missed = (scores**2).sum(axis=0) / jnp.where(weights > 0, weights, 1)
    return Derivatives(jnp.stack([value, weights.sum(), missed.sum()]), scores)


def differentiate(h: Array, block: Block) -> Derivatives:
    """At the predictions h (K, b). Host rows are padded with rows of zero weight."""
    parts, rows = [h, block.y[:, 0].astype(float), row_weights(block)], h.shape[1]
    if namespace(h) is not np:
        return Derivatives(*_differentiate(*parts))
    parts = list(map(padded, parts))
    with float64_on():
        sums, scores = map(np.asarray, _differentiate(*parts))
    return Derivatives(sums, scores[:, :rows])


def probabilities(h: Array) -> Any:
    """(K, b), as h is."""
    return multinomial.mean(h.T).T


class ClassSums(NamedTuple):
    of_loss: Array  # as `Derivatives.sums`
    gradient: Array  # (P, K)
    totals: Array | None  # of each column, weighted by each class's curvature, (P, K)
    diagonal: Array | None  # and of its square


def class_sums(block: Block, design: Design, beta: Array, gauge: Gauge) -> ClassSums:
    block = design.weighed(block)
    matrix = design.matrix(block.X)
    sums, scores = differentiate(h := matrix.matvec(beta), block)
    totals = diagonal = None
    if gauge != "none":
        shares = probabilities(h)
        curvatures = shares * (1 - shares) * row_weights(block)[None]
        totals = matrix.rmatvec(curvatures)
        diagonal = matrix.squared().rmatvec(curvatures) if gauge == "diagonal" else None
    return ClassSums(sums, matrix.rmatvec(scores), totals, diagonal)


def class_weights(block: Block, design: Design, classes: int) -> Array:
    """Σw for each class."""
    block = design.weighed(block)
    counted = namespace(block.y).bincount
    size = {"minlength" if namespace(block.y) is np else "length": classes}
    weights: Array = counted(block.y[:, 0].astype(int), row_weights(block), **size)
    return weights


def hessian_times(block: Block, design: Design, both: Array) -> Array:
    """H·move, (P, K), for β beside the move. It works in their precision."""
    block = design.weighed(block)
    matrix = design.matrix(block.X)
    matrix = matrix._replace(dense=matrix.dense.astype(both.dtype, copy=False))
    h, changes = namespace(both, block.y).split(matrix.matvec(both), 2)
    shares = probabilities(h)
    bent = shares * (changes - (shares * changes).sum(axis=0)[None])
    bent = bent if block.weights is None else bent * block.weights.astype(both.dtype)[None]
    product: Array = matrix.rmatvec(bent)
    return product.astype(float)


def pair_sums(block: Block, design: Design, beta: Array, whitener: Array, dtype: Any) -> Array:
    """Σw·pₖ·pₗ·aaᵀ over whitened rows a, for each two classes: (K·r, K·r), summed in `dtype`."""
    block = design.weighed(block)
    matrix, xp = design.matrix(block.X), namespace(block.y, beta)
    shares = probabilities(matrix.matvec(beta)) * xp.sqrt(row_weights(block))[None]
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

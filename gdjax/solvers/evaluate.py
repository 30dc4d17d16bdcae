"""The cost of any loss over all the rows, with its gradient and Hessian by autodiff.

Autodiff gives each row's first and second derivative in the prediction, and BLAS carries them
back through the linear model while the block is still in cache.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.arrays import matmul, namespace
from gdjax.core.losses import Loss
from gdjax.core.objective import total_loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.devices import Sums, float64_on
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import rounded
from gdjax.solvers.gram import bordered
from gdjax.solvers.whiten import Frame

CELLS = 2**20  # large blocks, since each costs a call into XLA


class Tally(NamedTuple):
    """Weighted sums over rows. Those after `outside` come only with the Hessian."""

    loss: Any
    weight: Any
    rows: Any  # not weighted
    outside: Any  # rows whose y or weight is not allowed; not weighted
    slope_squared: Any = 0.0
    curvature: Any = 0.0
    loss_at_zero: Any = 0.0
    target: Any = 0.0  # of y less a pivot near its mean
    target_squared: Any = 0.0
    missed_squared: Any = 0.0  # of y less the mean response
    least: Any = 0.0
    constant: Any = 0.0


@partial(jax.jit, static_argnames=("loss", "second"))
def _differentiate(
    h: Array, y: Array, weights: Array, pivot: Array, loss: Loss, second: bool
) -> tuple[Array, Array, Array]:
    """A `Tally` as a vector, and each row's weighted first and second derivatives."""
    y = y.astype(h.dtype)
    counts = weights != 0

    def counted(values: Array) -> Array:
        return jnp.where(counts, values, 0)

    def total(h: Array) -> Array:
        return total_loss(h, y, weights, lambda h, y: counted(loss(h, y)))

    allowed = (y >= loss.domain[0]) & (y <= loss.domain[1]) & jnp.isfinite(y) & (weights > 0)
    sizes = weights.sum(), counts.sum(dtype=h.dtype), counted(~allowed).sum(dtype=h.dtype)
    if not second:
        value, slope = jax.value_and_grad(total)(h)
        return jnp.stack([value, *sizes]), counted(slope), jnp.zeros(0)
    (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(total), (h,), (jnp.ones_like(h),))
    rowwise = [loss(0 * h, y), y - pivot, (y - pivot) ** 2, (y - loss.mean(h)) ** 2]
    rowwise += [loss.likelihood.least(y), loss.likelihood.constant(y)] if loss.likelihood else []
    rowwise = [slope**2 / weights, curvature, *(weights * each for each in rowwise)]
    sums = [value, *sizes, *(counted(each).sum() for each in rowwise)]
    return jnp.stack(sums), counted(slope), counted(curvature)


def differentiate(h: Array, block: Block, pivot: Array, loss: Loss, second: bool) -> Sums:
    """`_differentiate` for a block. On the host, padding keeps the compiled shapes few."""
    rows, xp = len(h), namespace(h)
    parts = [h, block.y[:, 0], xp.ones(rows) if block.weights is None else block.weights]
    if xp is not np:
        return tuple(_differentiate(*parts, pivot, loss, second))
    parts = [np.asarray(part, float) for part in parts]
    if extra := max(256, 2 ** (rows - 1).bit_length()) - rows:
        parts = [np.concatenate([part, np.zeros(extra)]) for part in parts]
    with float64_on():
        tally, slope, curvature = map(np.asarray, _differentiate(*parts, pivot, loss, second))
    return tally, slope[:rows], curvature[:rows]


def loss_sums(
    block: Block,
    design: Design,
    beta: Any,
    frame: Any,
    pivot: Array,
    *,
    loss: Loss,
    second: bool,
    slices: int,
) -> Sums:
    """A tally, the gradient and perhaps the Hessian, in the basis or else in the given frame."""
    block = design.weighed(block)
    terms = design.expand(block.X, slices > 0)
    h = rounded(combine(terms, beta, slices))[0]
    tally, slope, curvature = differentiate(h, block, pivot, loss, second)
    columns = terms if frame is None else rounded(combine(terms, frame, slices))
    sums = (tally, slope.sum(), matmul(columns, slope))
    if not second:
        return sums
    if namespace(curvature) is np and (curvature >= 0).all():
        left = right = columns * np.sqrt(curvature)  # a symmetric product is half the work
    else:
        left, right = columns * curvature[None], columns
    return (*sums, matmul(left, right.T), matmul(columns, curvature))


class Measure(NamedTuple):
    """The mean loss at a point, with its derivatives in the frame."""

    loss: float
    gradient: Array  # (r, 1)
    hessian: Array | None  # (r, r)
    tally: Tally

    @property
    def finite(self) -> bool:
        parts = (self.loss, self.gradient, 0 if self.hessian is None else self.hessian)
        return all(np.isfinite(part).all() for part in parts)


@dataclass(frozen=True)
class Surface:
    dataset: Dataset
    design: Design
    frame: Frame
    loss: Loss
    pivot: Array  # a typical y
    whiten_rows: bool  # whether the basis is too ill-conditioned to sum a Hessian in

    def measure(self, beta: Any, second: bool) -> Measure:
        frame, slices = self.frame.matrix, self.frame.slices * self.whiten_rows
        arguments = (self.design, beta, frame if self.whiten_rows else None, self.pivot)
        sums = self.dataset.exact.reduce(
            loss_sums, *arguments, loss=self.loss, second=second, slices=slices, cells=CELLS
        )
        tally = Tally(*sums[0])
        into_frame = np.eye(self.frame.rank + 1)[1:] if self.whiten_rows else rounded(frame).T
        gradient = into_frame @ np.append(sums[1], sums[2])[:, None] / tally.weight
        hessian = None
        if second:
            hessian = into_frame @ bordered(sums[3], sums[4], tally.curvature) @ into_frame.T
            hessian /= tally.weight
        return Measure(float(tally.loss / tally.weight), gradient, hessian, tally)

    def endless(self, directions: Array) -> Array:
        """Whether every row's loss falls for ever, or stays level, along each direction (p, j)."""
        against, moved = self.dataset.exact.reduce(
            _opposition, self.design, directions, domain=self.loss.domain
        )
        return (against <= 1e-20 * moved) & (moved > 0)


def _opposition(
    block: Block, design: Design, directions: Array, domain: tuple[float, float]
) -> Sums:
    """A prediction can rise for ever only where y is at its upper end, and likewise fall."""
    block = design.weighed(block)
    moves = combine(design.expand(block.X), directions, 0)
    if block.weights is not None:
        moves = moves * (block.weights != 0)[None]
    y = block.y.T
    blocked = namespace(moves).where(moves > 0, y < domain[1], y > domain[0])
    return (blocked * moves**2).sum(axis=1), (moves**2).sum(axis=1)

"""The mean of any loss over all the rows, with its gradient and Hessian by autodiff.

Autodiff gives each row's first and second derivative in the prediction, and BLAS carries them
back through the linear model while the block is still in cache.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats, matmul, namespace
from gdjax.core.losses import Loss
from gdjax.core.objective import total_loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.devices import float64_on
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import Precise, dot, rounded
from gdjax.linalg.fusion import fusing
from gdjax.solvers import single
from gdjax.solvers.gram import bordered, side_by_side
from gdjax.solvers.problem import LossSums, Problem

CELLS = 2**20  # large blocks, since each costs a call into XLA
LEAST_ROWS = 256  # blocks are padded to a power of two from this on, so few shapes are compiled
LEAST_CURVATURE = 1e-100  # beside a score, so that their ratio cannot overflow
MOST_CANCELLING = 300  # beyond it a Hessian summed in the design would keep under 11 digits


class Derivatives(NamedTuple):
    sums: Array  # `LossSums` as one vector, which leaves XLA in one transfer
    scores: Array  # (b,), each row's weighted first derivative
    curvatures: Array  # (b,), and its second; empty unless asked for


@partial(jax.jit, static_argnames="second")
def _differentiate(
    h: jax.Array, y: jax.Array, weights: jax.Array, pivot: jax.Array, loss: Loss, second: bool
) -> Derivatives:
    y = y.astype(h.dtype)
    counts = weights != 0

    def counted(values: jax.Array) -> jax.Array:
        return jnp.where(counts, values, 0)

    def total(h: jax.Array) -> jax.Array:
        return total_loss(h, y, weights, lambda h, y: counted(loss(h, y)))

    allowed = (y >= loss.domain[0]) & (y <= loss.domain[1]) & jnp.isfinite(y) & (weights > 0)
    sizes = weights.sum(), counts.sum(dtype=h.dtype), (counts & ~allowed).sum(dtype=h.dtype)
    if not second:
        value, scores = jax.value_and_grad(total)(h)
        return Derivatives(jnp.stack([value, *sizes]), counted(scores), jnp.zeros(0))
    ones = jnp.ones_like(h)
    (value, scores), (_, curvatures) = jax.jvp(jax.value_and_grad(total), (h,), (ones,))

    def summed(values: jax.Array) -> jax.Array:
        return counted(weights * values).sum()

    sums = LossSums(
        value,
        *sizes,
        curvature=counted(curvatures).sum(),
        loss_at_zero=summed(loss(0 * h, y)),
        target=summed(y - pivot),
        target_squared=summed((y - pivot) ** 2),
        missed_squared=summed((y - loss.mean(h)) ** 2),
    )
    if loss.likelihood:
        excess, saturated = loss.likelihood.excess(h, y), loss.likelihood.saturated(y)
        sums = sums._replace(excess=summed(excess), saturated=summed(saturated))
        if loss.dispersion:
            sums = sums._replace(pearson=summed(loss.dispersion.pearson(h, y)))
    else:
        _, if_exact = jax.jvp(jax.grad(lambda at: loss(at, loss.mean(h)).sum()), (h,), (ones,))
        sums = sums._replace(
            weight_squared=summed(weights),
            score_squared=summed((scores / weights) ** 2),
            curvature_squared=summed((curvatures / weights) ** 2),
            curvature_change=summed(abs(curvatures / weights - if_exact)),
        )
    return Derivatives(jnp.array(sums), counted(scores), counted(curvatures))


def padded(part: Array) -> Floats:
    """Host values in float64, with zeros added along the last axis, which is that of the rows."""
    values, rows = np.asarray(part, float), part.shape[-1]
    if extra := max(LEAST_ROWS, 2 ** (rows - 1).bit_length()) - rows:
        return np.concatenate([values, np.zeros((*values.shape[:-1], extra))], axis=-1)
    return values


def differentiate(h: Array, block: Block, pivot: Array, loss: Loss, second: bool) -> Derivatives:
    """Of the loss at h (b,) plus any offset, on the host or on a device."""
    rows, xp = len(h), namespace(h)
    h = h if block.offset is None else h + block.offset
    parts = [h, block.y[:, 0], xp.ones(rows) if block.weights is None else block.weights]
    if xp is not np:
        return Derivatives(*_differentiate(*parts, pivot, loss, second))
    parts = list(map(padded, parts))
    with float64_on():
        sums, scores, curvatures = map(np.asarray, _differentiate(*parts, pivot, loss, second))
    return Derivatives(sums, scores[:rows], curvatures[:rows])


class _Sums(NamedTuple):
    """The derivatives along the constant, and along the other columns."""

    of_loss: Array
    score: Array
    gradient: Array
    hessian: Array | None = None
    sides: Array | None = None
    probed: Array | None = None  # see `single.times`
    left_out: Array | None = None  # the derivatives of rows that were wrongly taken as convex


def loss_sums(
    block: Block,
    design: Design,
    beta: Precise,
    whitener: Precise | None,
    pivot: Array,
    stretch: Array | None,
    loss: Loss,
    probes: Array | None = None,
    *,
    second: bool,
    slices: int,
    convex: bool = False,
) -> _Sums:
    """In the design's columns or, given a whitener, in the whitened ones.

    Two shortcuts serve a GPU, and the caller checks both. With `probes` the Hessian is summed in
    float32. With `convex` every curvature should be above 0, so one product gives all.
    """
    block = design.weighed(block)
    terms = design.expand(block.X, slices > 0)
    h = rounded(combine(terms, beta, slices))[0]
    if stretch is not None:
        y = block.y[:, 0].astype(h.dtype)
        y = y if block.offset is None else y - block.offset
        h = y + (h - y) / stretch
    sums, scores, curvatures = differentiate(h, block, pivot, loss, second)
    columns = terms if whitener is None else rounded(combine(terms, whitener, slices))
    if convex and fusing():
        curves = curvatures > LEAST_CURVATURE * jnp.abs(scores)
        root = jnp.sqrt(jnp.where(curves, curvatures, 0))
        both = side_by_side(columns, (scores / jnp.where(curves, curvatures, 1))[None], root)
        square = matmul(both.T, both)[1:-1]
        missed = jnp.where(curves, 0, jnp.abs(curvatures) + jnp.abs(scores)).sum()
        hessian, sides = square[:, 1:-1], square[:, 0]
        return _Sums(sums, scores.sum(), square[:, -1], hessian, sides, left_out=missed)
    found = _Sums(sums, scores.sum(), _along(columns, scores))
    if not second:
        return found
    if probes is not None:
        hessian = single.square(columns * curvatures[None], columns)
        probed = single.times(columns, curvatures, probes)
        return found._replace(hessian=hessian, sides=_along(columns, curvatures), probed=probed)
    if namespace(curvatures) is np and (curvatures >= 0).all():
        left = right = columns * np.sqrt(curvatures)  # a symmetric product is half the work
    else:
        left, right = columns * curvatures[None], columns
    return found._replace(hessian=matmul(left, right.T), sides=_along(columns, curvatures))


def _along(columns: Array, values: Array) -> Array:
    return dot(columns, values[:, None], 0)[:, 0] if fusing() else matmul(columns, values)


class Evaluation(NamedTuple):
    """The mean loss at a point, with its derivatives in z."""

    loss: float
    gradient: Floats  # (r, 1)
    hessian: Floats | None  # (r, r)
    sums: LossSums
    beta: Precise  # the point

    @property
    def finite(self) -> bool:
        parts = (self.loss, self.gradient, 0 if self.hessian is None else self.hessian)
        return all(np.isfinite(part).all() for part in parts)


@dataclass(frozen=True)
class Evaluator:
    """Each call is one pass. The rows may be other than those that the problem was made from."""

    dataset: Dataset
    problem: Problem
    stretch: float = 1.0  # k, for the loss k²·loss(y + (h − y) / k, y): Huber's with kδ for δ
    loss: Loss | None = None  # in place of the problem's

    @cached_property
    def whitens_rows(self) -> bool:
        return self.problem.whitening.cancelling(self.problem.gram) > MOST_CANCELLING

    @property
    def pivot(self) -> Floats:
        """A typical y."""
        return np.asarray(self.problem.gram.cross[0, 0])

    def __call__(self, beta: Precise, second: bool) -> Evaluation:
        design, whitening = self.problem.design, self.problem.whitening
        whitener, slices, into_z = None, 0, rounded(whitening.whitener).T
        if self.whitens_rows:
            whitener, slices = whitening.whitener, whitening.slices
            into_z = np.eye(whitening.rank + 1)[1:]
        stretch = None if self.stretch == 1 else np.asarray(self.stretch)
        arguments = design, beta, whitener, self.pivot, stretch, self.loss or self.problem.loss
        dataset = self.dataset.exact
        summed = partial(
            dataset.reduce, loss_sums, *arguments, cells=CELLS, second=second, slices=slices
        )
        found = None
        if second and whitener is None and dataset.slow_float64:
            probes = single.probes(into_z.T)
            rough = summed(probes, most_rows=single.TILE_ROWS)
            found = rough if _will_do(rough, probes, into_z) else None
        if found is None:
            found = summed(convex=second and self.problem.loss.likelihood is not None)
        sums = LossSums(*found.of_loss)
        if found.left_out is not None and not found.left_out <= EPS * abs(sums.curvature):
            found = summed()
        gradient = into_z @ np.append(found.score, found.gradient)[:, None] / sums.weight
        hessian = into_z @ _hessian(found) @ into_z.T / sums.weight if second else None
        loss = float(sums.loss / sums.weight) * self.stretch**2
        return Evaluation(loss, gradient * self.stretch, hessian, sums, beta)


def _hessian(found: _Sums) -> Floats:
    assert found.hessian is not None
    assert found.sides is not None
    return bordered(found.hessian, found.sides, LossSums(*found.of_loss).curvature)


def _will_do(rough: _Sums, probes: Floats, into_z: Floats) -> bool:
    """Whether a Hessian from float32 is good enough even where it curves least."""
    hessian = _hessian(rough)
    if not np.isfinite(hessian).all():
        return False
    least = np.linalg.eigvalsh(into_z @ hessian @ into_z.T).min()
    exact = np.asarray(rough.probed)
    return least > 0 and single.will_do(hessian / least, exact / least, probes, into_z.T)

"""Whitening with fixed shapes: Cholesky, again on whitened rows while digits are missing.

A dependent direction is not removed. Its column of the whitener is zero, so no step moves along it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.arrays import matmul
from gdjax.core.matrices import diagonal, factored, plus_diagonal
from gdjax.core.solver import any_in_batch, choose
from gdjax.solvers import rank
from gdjax.solvers.traced.rows import Rows, Whitener
from gdjax.solvers.whiten import ROUNDS

SUM_ROUNDING = 4  # roundings of its diagonal that a Gram matrix is taken to hold
SHIFT_GROWTH, MOST_SHIFT = 32, 0.1


class Whitening(NamedTuple):
    whitener: Array  # W, (p, p), with β = Wz
    factor: Array  # R, with z = Rβ
    value: Array  # of the squared loss at β = 0
    gradient: Array  # of that, in z
    error: Array  # how far the whitened columns may be from orthonormal
    noise: Array  # (p,), the part of each column that may be only rounding
    shift: Array  # the share of the diagonal that is added, so that Cholesky succeeds
    rounds: Array


def whiten(rows: Rows, ridge: Array | None) -> Whitening:
    """`ridge` (p, p) holds the rows that l2 adds to the table, if they are to be whitened too."""
    design, (p, k), dtype = rows.design, rows.design.offset.shape, rows.design.offset.dtype
    eps = spacing = float(jnp.finfo(dtype).eps)
    if jnp.issubdtype(rows.block.X.dtype, jnp.floating):
        spacing = float(jnp.finfo(rows.block.X.dtype).eps)

    def another_round(last: Whitening) -> Whitening:
        value, gradient, gram = rows.squares(Whitener(last.whitener, any_in_batch(last.rounds > 0)))
        noise = rank.noise(design, jnp.sqrt(diagonal(gram)), spacing)
        noise = jnp.where(last.rounds > 0, last.noise, noise)
        # Rows of the size of the rounding stop the whitener from blowing it up into a column.
        extra = noise[:, None] * last.whitener
        if ridge is not None:
            extra = jnp.concatenate([extra, matmul(ridge, last.whitener)])
        gram += matmul(extra.T, extra)
        sizes = diagonal(gram)
        upper, inverse = factored(plus_diagonal(gram, jnp.where(sizes == 0, 1, last.shift * sizes)))
        found = Whitening(
            matmul(last.whitener, inverse),
            matmul(upper, last.factor),
            value,
            matmul(inverse.T, gradient),
            (last.shift + SUM_ROUNDING * eps) * (sizes[:, None] * inverse**2).sum(),
            noise,
            last.shift,
            last.rounds + 1,
        )
        # Rounding may leave the matrix short of positive. If it is NaN, no shift will help.
        failed = jnp.isnan(found.error) & jnp.isfinite(sizes.sum()) & (last.shift < MOST_SHIFT)
        return choose(failed, last._replace(shift=SHIFT_GROWTH * last.shift), found)

    def unfinished(last: Whitening) -> Array:
        return jnp.asarray(any_in_batch((last.error > eps**0.25) & (last.rounds < ROUNDS)))

    start, zeros = np.diag(np.arange(p) >= design.first).astype(dtype), np.zeros((p, k), dtype)
    shift = np.array(eps * p**0.5, dtype)
    one = np.ones((), dtype)
    first = Whitening._make([start, start, one, zeros, one, zeros[:, 0], shift, np.int32(0)])
    found = lax.while_loop(unfinished, another_round, first)
    doubt = ((found.noise[:, None] * found.whitener) ** 2).sum()
    kept = found._replace(error=found.error + doubt)
    reduced: Whitening = lax.cond(
        any_in_batch(doubt > rank.CLEAR), _independent, lambda _: kept, found
    )
    return reduced


def _independent(found: Whitening) -> Whitening:
    """Drop the directions that are more rounding than data.

    The whitener has blown those up until they swamp its other columns, so it is made anew from R.
    """
    eps = jnp.finfo(found.noise.dtype).eps
    noise = found.noise.at[0].set(SUM_ROUNDING * eps)
    turn, sizes, axes = jnp.linalg.svd(found.factor / noise[None])
    rounding = 1 + eps * sizes[0]  # of the columns, and of this factorisation
    kept = sizes > 2 * rounding
    turn = jnp.where(kept[:, None], turn.T, 0)
    return found._replace(
        whitener=jnp.where(kept[None], axes.T / sizes[None] / noise[:, None], 0),
        factor=matmul(turn, found.factor),
        gradient=matmul(turn, found.gradient),
        error=found.error + rounding / sizes.min(where=kept, initial=jnp.inf),
    )

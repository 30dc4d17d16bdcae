"""Whitening with fixed shapes: Cholesky, again on whitened rows while digits are missing.

A dependent direction is not removed. Its column of the whitener is zero, so no step moves along it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import matmul
from gdjax.core.newton import factored
from gdjax.core.solver import any_in_batch
from gdjax.solvers import rank
from gdjax.solvers.traced.rows import Rows, Whitener
from gdjax.solvers.whiten import ROUNDS

SUM_ROUNDING = 4  # roundings of its diagonal that a Gram matrix is taken to hold
SHIFTS = 12  # tries at factoring, each with 16 times more added to the diagonal


class Whitening(NamedTuple):
    whitener: Array  # W, (p, p), with β = Wz
    factor: Array  # R, with z = Rβ
    gradient: Array  # of the squared loss at β = 0, in z
    error: Array  # how far the whitened columns may be from orthonormal
    noise: Array  # (p,), the part of each column that may be only rounding
    rounds: Array


def whiten(rows: Rows, ridge: Array | None) -> Whitening:
    """`ridge` (p, p) holds the rows that l2 adds to the table, if they are to be whitened too."""
    design, zeros = rows.design, jnp.zeros_like(rows.design.offset)
    p, eps = len(zeros), jnp.finfo(zeros.dtype).eps
    identity, used = jnp.eye(p, dtype=zeros.dtype), jnp.arange(p) >= design.first
    spacing = eps
    if jnp.issubdtype(rows.block.X.dtype, jnp.floating):
        spacing = jnp.finfo(rows.block.X.dtype).eps

    def another_round(last: Whitening) -> Whitening:
        _, gradient, gram = rows.squares(Whitener(last.whitener, last.rounds > 0))
        norms = jnp.sqrt(gram.diagonal())
        noise = jnp.where(last.rounds > 0, last.noise, rank.noise(design, norms, float(spacing)))
        # Rows of the size of the rounding stop the whitener from blowing it up into a column.
        for extra in (
            noise[:, None] * last.whitener,
            *([] if ridge is None else [matmul(ridge, last.whitener)]),
        ):
            gram += matmul(extra.T, extra)
        upper, inverse, error = _shifted_cholesky(gram)
        whitener, factor = matmul(last.whitener, inverse), matmul(upper, last.factor)
        return Whitening(
            whitener, factor, matmul(inverse.T, gradient), error, noise, last.rounds + 1
        )

    def unfinished(last: Whitening) -> Array:
        return jnp.logical_and(any_in_batch(last.error > eps**0.25), last.rounds < ROUNDS)

    start = jnp.where(used[None], identity, 0)
    first = Whitening(start, start, zeros, jnp.ones((), zeros.dtype), zeros[:, 0], jnp.int32(0))
    found = lax.while_loop(unfinished, another_round, first)
    doubt = ((found.noise[:, None] * found.whitener) ** 2).sum()
    kept = found._replace(error=found.error + doubt)
    reduced: Whitening = lax.cond(
        any_in_batch(doubt > rank.CLEAR), _independent, lambda _: kept, found
    )
    return reduced


def _shifted_cholesky(gram: Array) -> tuple[Array, Array, Array]:
    """U, U⁻¹ and their error, for a matrix that rounding may have left short of positive."""
    sizes = jnp.where(gram.diagonal() == 0, 1, gram.diagonal())
    rounding = SUM_ROUNDING * jnp.finfo(gram.dtype).eps
    gram += jnp.diag(sizes - gram.diagonal())

    def attempt(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count = last[0] + 1
        return count, *factored(gram + jnp.diag(rounding * (16 ** last[0] - 1) * sizes))

    def failed(last: tuple[Array, Array, Array]) -> Array:
        return ~jnp.isfinite(last[2]).all() & (last[0] < SHIFTS)

    unknown = jnp.full_like(gram, jnp.nan)
    count, upper, inverse = lax.while_loop(
        failed, attempt, (jnp.zeros((), gram.dtype), unknown, unknown)
    )
    return upper, inverse, rounding * 16 ** (count - 1) * (sizes[:, None] * inverse**2).sum()


def _independent(found: Whitening) -> Whitening:
    """Drop the directions that are more rounding than data, and whiten the rest without it."""
    noise = found.noise[:, None] * found.whitener
    shares, axes = jnp.linalg.eigh(matmul(noise.T, noise))
    data = jnp.sqrt(1 - shares.clip(0, 0.5))
    turn, back = (jnp.where((shares < 0.5)[None], axes * s[None], 0) for s in (1 / data, data))
    return found._replace(
        whitener=matmul(found.whitener, turn),
        factor=matmul(back.T, found.factor),
        gradient=matmul(turn.T, found.gradient),
    )

"""The rows of a mini-batch, in time and memory that do not grow with the number of rows."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

ROUNDS = 8


def round_keys(key: Array) -> Array:
    """The random numbers that fix the order of every epoch."""
    return jax.random.bits(key, (ROUNDS,), jnp.uint32)


def batch(keys: Array, rows: int, size: int, k: Array) -> Array:
    """The rows of batch k. An epoch is ⌊rows / size⌋ batches from a fresh permutation.

    The permutation is computed only where it is read. A Feistel network permutes the cells of a
    square that holds all the rows, and is applied again to a cell that lands beyond the last row.
    """
    epoch, place = jnp.divmod(k.astype(jnp.uint32), rows // size)
    side = math.isqrt(rows - 1) // 2 * 2 + 2  # an odd side would give only even permutations
    keys = scramble(keys + epoch)

    def permute(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        cells, pending = carry
        left, right = jnp.divmod(cells, side)
        for key in keys:
            left, right = right, (left + (scramble(right ^ key) >> 1)) % side
        cells = jnp.where(pending, left * side + right, cells)
        return cells, cells >= rows

    start = place * size + jnp.arange(size, dtype=jnp.uint32), jnp.ones(size, bool)
    return lax.while_loop(lambda carry: carry[1].any(), permute, start)[0]


def scramble(x: Array) -> Array:
    """Each bit of the result depends on every bit of x."""
    for _ in range(2):
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)

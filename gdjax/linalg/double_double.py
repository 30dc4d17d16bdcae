"""Double-double arithmetic, and matrix products to any precision up to it, for NumPy and JAX.

Every step uses only sums and products that are exact, so a compiler that fuses a multiply with
an add cannot change the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.arrays import EPS, A, Array, matmul, namespace
from gdjax.linalg.fusion import by_rows, finished, fusing

MAX_SLICES = 3
THIN = 4  # up to this many rows or columns, a GPU takes a product term by term
SHORT_SUM = 16  # rows; a longer double-double sum needs shared memory, and then is not fused
MOST_TERMS = 2**15  # in one sum, for `roundoff` to hold


def power_of_two(size: A) -> A:
    """The least power of two above each size, or 1 for a size of 0."""
    power: Any
    if namespace(size) is np:
        power = np.ldexp(np.ones_like(size), np.frexp(size)[1])
    else:  # from the exponent's bits, since `jnp.ldexp` may call a `pow` that rounds
        whole = np.dtype(f"i{size.itemsize}")
        below = (size.view(whole) & np.array(np.inf, size.dtype).view(whole)).view(size.dtype)
        above = jnp.maximum(2 * below, np.finfo(size.dtype).tiny)
        power = jnp.where(jnp.not_equal(size, 0) & jnp.isfinite(size), above, 1)
    return cast(A, power)


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class DoubleDouble:
    """The unevaluated sum hi + lo, with about 32 digits. `hi` is the nearest float64."""

    hi: Any  # arrays of either library
    lo: Any

    __array_ufunc__ = None  # stops NumPy from treating it as one element

    def __getitem__(self, index: Any) -> "DoubleDouble":
        return DoubleDouble(self.hi[index], self.lo[index])

    @property
    def T(self) -> "DoubleDouble":
        return DoubleDouble(self.hi.T, self.lo.T)

    def __neg__(self) -> "DoubleDouble":
        return DoubleDouble(-self.hi, -self.lo)

    def __add__(self, other: "Precise") -> "DoubleDouble":
        total = exact_sum(self.hi, rounded(other))
        rest = self.lo + other.lo if isinstance(other, DoubleDouble) else self.lo
        return _renormalised(total.hi, total.lo + rest)

    def __mul__(self, other: "Precise") -> "DoubleDouble":
        (a, a_low), (b, b_low) = _halves(self.hi), _halves(rounded(other))
        top = _renormalised(a * b, a * b_low + a_low * b)
        rest = top.lo + a_low * b_low + self.lo * rounded(other)
        return _renormalised(
            top.hi, rest + self.hi * other.lo if isinstance(other, DoubleDouble) else rest
        )

    def sum(self) -> "DoubleDouble":
        """Σ over the rows of a NumPy matrix, as one row."""
        columns = np.concatenate([self.hi, self.lo]).T.tolist()
        hi = [math.fsum(column) for column in columns]
        lo = [math.fsum([*column, -total]) for column, total in zip(columns, hi, strict=True)]
        return DoubleDouble(np.array([hi]), np.array([lo]))

    __radd__ = __add__
    __rmul__ = __mul__


Precise: TypeAlias = Array | DoubleDouble  # in whichever precision was needed


def rounded(x: Precise) -> Any:
    return x.hi if isinstance(x, DoubleDouble) else x


def widened(x: Precise) -> DoubleDouble:
    return x if isinstance(x, DoubleDouble) else DoubleDouble(x, namespace(x).zeros_like(x))


def each_part(move: Callable[[Any], Any], x: Precise) -> Any:
    """Apply a linear map that does not round, such as a scaling by powers of two."""
    return DoubleDouble(move(x.hi), move(x.lo)) if isinstance(x, DoubleDouble) else move(x)


def concatenate(pieces: Sequence[Precise], axis: int = 0) -> Any:
    join = partial(namespace(*map(rounded, pieces)).concatenate, axis=axis)
    if not any(isinstance(piece, DoubleDouble) for piece in pieces):
        return join(pieces)
    wide = [widened(piece) for piece in pieces]
    return DoubleDouble(join([x.hi for x in wide]), join([x.lo for x in wide]))


def total_along(x: DoubleDouble, axis: int) -> DoubleDouble:
    """Σ along an axis in JAX. XLA fuses a sum of complex numbers, but not one of pairs."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        both = DoubleDouble(a.real, a.imag) + DoubleDouble(b.real, b.imag)
        return lax.complex(both.hi, both.lo)

    def along(terms: jax.Array, axis: int) -> jax.Array:
        return finished(lax.reduce(by_rows(terms), np.complex128(0), add, (axis,)))

    terms = lax.complex(x.hi, x.lo)
    if axis == 0 and len(terms) % SHORT_SUM == 0:
        terms = along(terms.reshape(len(terms) // SHORT_SUM, SHORT_SUM, *terms.shape[1:]), 1)
    total = along(terms, axis)
    return DoubleDouble(total.real, total.imag)


def exact_sum(a: Array, b: Array) -> DoubleDouble:
    """a + b with its rounding error (Knuth)."""
    total = a + b
    b_share = total - a
    return DoubleDouble(total, (a - (total - b_share)) + (b - b_share))


def _renormalised(large: Array, small: Array) -> DoubleDouble:
    total = large + small
    return DoubleDouble(total, small - (total - large))


def _halves(x: Any) -> tuple[Array, Array]:
    """Two parts of 26 bits each, whose products are exact."""
    high = ((x.view(np.int64) + (1 << 26)) & -(1 << 27)).view(np.float64)
    return high, x - high


def roundoff(slices: int) -> float:
    """The error of `dot`, relative to its largest term."""
    return max(EPS * 2.0 ** (-19 * slices), EPS**2)


def slices_for(error: float) -> int:
    """The fewest slices whose roundoff is below an error, or else the most that help."""
    return next((slices for slices in range(MAX_SLICES) if roundoff(slices) <= error), MAX_SLICES)


def dot(a: Precise, b: Precise, slices: int) -> Any:
    """The product of matrices a (i, n) and b (n, j): float64 for 0 slices, or else double-double.

    Each slice takes the next 19 bits or more off both factors, on a grid so coarse that BLAS
    multiplies and sums those slices without rounding (Ozaki's scheme).
    """
    empty = not rounded(a).size or not rounded(b).size
    if fusing() and not empty and min(len(rounded(a)), rounded(b).shape[1]) <= THIN:
        return _term_by_term(a, b, slices > 0)
    if not slices or empty:
        return matmul(rounded(a), rounded(b))
    xp = namespace(rounded(a), rounded(b))
    # Moving b's sizes into a puts each row's grid at its largest term.
    largest = xp.abs(rounded(b)).max(axis=1, keepdims=True)
    balance = power_of_two(largest)
    into_a = (balance * (largest > 0)).T
    a, b = each_part(lambda x: x * into_a, a), each_part(lambda x: x / balance, b)
    bits = (53 - math.ceil(math.log2(len(balance)))) // 2
    a_slices, a_rests = _sliced(a, 1, bits, slices)
    b_slices, b_rests = _sliced(b, 0, bits, slices)

    small = matmul(a_rests[-1], rounded(b))
    for a_slice, b_rest in zip(a_slices, reversed(b_rests), strict=True):
        small = small + matmul(a_slice, b_rest)
    exact = [matmul(a_slices[i], b_slices[n - i]) for n in range(slices) for i in range(n + 1)]
    total = exact_sum(exact[0], small) if slices == 1 else exact_sum(exact[0], exact[1])
    for term in [*exact[2:], small] if slices > 1 else []:
        total = total + term
    return total


def _term_by_term(a: Precise, b: Precise, precise: bool) -> Any:
    """`dot` on a GPU, where a factor is thin. XLA computes the other inside such a sum.

    For a matrix product it would write that factor out, and each of its slices too.
    """
    (height, length), width = rounded(a).shape, rounded(b).shape[1]
    if height < width:
        return _term_by_term(b.T, a.T, precise).T
    a, b = (widened(a), b) if precise else (rounded(a), rounded(b))

    def total(terms: Any, axis: int) -> Any:
        return total_along(terms, axis) if precise else finished(by_rows(terms).sum(axis))

    # The longer axis runs over the rows. With it first, there is no transpose to write out.
    if height >= length:
        return concatenate([total(a * b.T[j : j + 1], 1)[:, None] for j in range(width)], 1)
    totals = total(concatenate([a.T * b[:, j : j + 1] for j in range(width)], 1), 0)
    return each_part(lambda x: x.reshape(width, height).T, totals)


def _sliced(x: Precise, axis: int, bits: int, slices: int) -> tuple[list[Array], list[Array]]:
    """Leading slices of x on ever finer grids, and what remains after each."""
    rest = rounded(x)
    top = power_of_two(abs(rest).max(axis=axis, keepdims=True))
    pieces, rests = [], []
    for cut in range(1, slices + 1):
        anchor = top * (1.5 * 2.0 ** (52 - bits * cut))  # adding it rounds to the grid
        piece = rest + anchor
        piece -= anchor
        pieces.append(piece)
        rest = rest - piece
        rests.append(rest + x.lo if isinstance(x, DoubleDouble) else rest)
    return pieces, rests

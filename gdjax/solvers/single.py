"""Sums of products in float32, for the many cards whose float64 is 32 or 64 times slower.

Only curvature is taken so. Its product with a few random vectors is also taken in float64, which
costs little, and shows whether it is as good as a fit needs. If not, it is taken again in float64.
"""

import numpy as np

from gdjax.arrays import Array, Floats, matmul
from gdjax.linalg.double_double import THIN, dot

ROUNDOFF = 2.0**-24
TILE_ROWS = 2**10  # that are summed in float32; the tiles are summed in float64
WORST_ERROR = 1e-6  # in a variance, which leaves a standard error over 6 digits


def square(left: Array, right: Array) -> Array:
    """left · rightᵀ, for columns (p, b)."""
    return matmul(left.astype(np.float32), right.astype(np.float32).T).astype(float)


def probes(whitener: Floats) -> Floats:
    """Random directions (p, j), which weigh every whitened axis alike."""
    return matmul(whitener, np.random.default_rng(0).normal(size=(whitener.shape[1], THIN)))


def times(terms: Array, weights: Array, directions: Array) -> Array:
    """The rows of AᵀWA · directions that belong to the terms, in float64."""
    moves = dot(terms.T, directions[1:], 0) + directions[:1]
    product: Array = dot(terms, moves * weights[:, None], 0)
    return product


def will_do(square: Floats, exact: Floats, directions: Floats, whitener: Floats) -> bool:
    """`exact` is `times` at the directions. The constant's row was not taken in float32."""
    missed = whitener[1:].T @ (square[1:] @ directions - exact)
    return bool(np.sqrt(np.square(missed).mean(axis=1)).max(initial=0) <= WORST_ERROR)

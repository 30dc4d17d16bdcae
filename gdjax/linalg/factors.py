"""Triangular factors of small matrices."""

from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Floats

LEAF = 32  # the half-width below which LAPACK's general inverse is as quick
WORST_ERROR = 0.1  # of a whitener; beyond it the factor is mostly rounding, and is shifted


class Cholesky(NamedTuple):
    factor: Floats  # upper triangular U, with UᵀU ≈ the matrix
    whitener: Floats  # U⁻¹
    slack: float  # the error of UᵀU, relative to the diagonal
    sizes: Floats  # the roots of the diagonal


def inverse(upper: Floats) -> Floats:
    """By halves, which takes an eighth of the work of a general inverse."""
    half = len(upper) // 2
    if half < LEAF:
        return np.asarray(np.linalg.inv(upper), float)
    result = np.zeros_like(upper)
    top = result[:half, :half] = inverse(upper[:half, :half])
    bottom = result[half:, half:] = inverse(upper[half:, half:])
    result[:half, half:] = -top @ (upper[:half, half:] @ bottom)
    return result


def cholesky(square: Floats, roundoff: float) -> Cholesky:
    """Factor a matrix that may be singular to rounding, by adding to its diagonal if need be.

    A column of zeros stays zero in U, and is left alone by the whitener.
    """
    sizes = np.sqrt(square.diagonal())
    divisor = np.where(sizes > 0, sizes, 1)
    scaled = square / divisor / divisor[:, None]
    for shift in (0.0, *(8 * EPS * np.sqrt(len(square)) * 16.0**step for step in range(12))):
        np.fill_diagonal(scaled, 1 + shift)
        try:
            factor = np.asarray(np.linalg.cholesky(scaled, upper=True), float)
        except np.linalg.LinAlgError:
            continue
        whitener = inverse(factor)
        if shift or roundoff * np.square(whitener).sum() < WORST_ERROR:
            return Cholesky(
                factor * sizes, whitener / divisor[:, None], shift + 4 * roundoff, sizes
            )
    raise ArithmeticError("a matrix of sums of squares is not positive")


def triangle(rows: Floats) -> Floats:
    """R of a QR factorisation. Taking large rows first keeps the digits of small ones."""
    by_size = np.argsort(-abs(rows).max(axis=1, initial=0))
    return np.asarray(np.linalg.qr(rows[by_size], mode="r"))

"""Symmetric matrices that are diagonal but for a border of full rows and columns.

The sums of products of a design have this form, since no row has two levels of one category.
With P columns, s of them in the border, factoring takes P·s² operations in place of P³.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gdjax.arrays import Bools, Floats, Ints

DEPENDENT = 1e-11  # the share of its square, or less, that a dependent column adds to the others


@dataclass(frozen=True)
class Arrow:
    diagonal: Floats  # (P,)
    side: Floats  # the border's columns, (P, s)
    border: Ints  # (s,), starting with 0

    @cached_property
    def spine(self) -> Bools:
        """The columns outside the border."""
        spine = np.ones(len(self.diagonal), bool)
        spine[self.border] = False
        return spine

    def __matmul__(self, x: Floats) -> Floats:
        outside = x * self.spine[:, None]
        product: Floats = self.side @ x[self.border] + self.diagonal[:, None] * outside
        product[self.border] += self.side.T @ outside
        return product

    def plus(self, other: Any) -> "Arrow":
        """With a SciPy sparse matrix added, which has this form too."""
        side = self.side + other.tocsc()[:, self.border].toarray()
        return Arrow(self.diagonal + other.diagonal(), side, self.border)

    def factor(self, free: Bools, extra: Floats | float = 0.0) -> "ArrowFactor":
        """Of the free rows and columns, with `extra` (P,) added to the diagonal."""
        from scipy.linalg.lapack import dpstrf

        diagonal = self.diagonal + extra
        free = free & (diagonal > 0)
        inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=free & self.spine)
        used = free[self.border]
        columns, side = self.border[used], self.side if used.all() else self.side[:, used]
        roots, sizes = side * np.sqrt(inverse)[:, None], np.sqrt(diagonal[columns])
        rest = side[columns]
        np.fill_diagonal(rest, diagonal[columns])
        if inverse.any():
            rest -= roots.T @ roots
        rest /= sizes
        rest /= sizes[:, None]
        order, rank = np.zeros(0, int), 0
        if len(rest):
            rest, order, rank, _ = dpstrf(rest.T, tol=DEPENDENT, overwrite_a=True)
            order = order - 1
        upper = np.triu(rest[:rank]) * sizes[order]
        kept, dropped = np.split(columns[order], [rank])
        return ArrowFactor(inverse, side, columns, upper, kept, dropped)


@dataclass(frozen=True)
class ArrowFactor:
    """H⁻¹ = diag(inverse) + axes·axesᵀ, over the columns that do not depend on others."""

    inverse: Floats  # (P,): of the diagonal in the spine, and 0 elsewhere
    side: Floats  # (P, free columns of the border)
    columns: Ints  # those columns
    upper: Floats  # the Cholesky factor of what the spine leaves of them: (kept, kept + dropped)
    kept: Ints
    dropped: Ints

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.inverse)) + len(self.kept)

    def _completed(self, x: Floats) -> Floats:
        """Directions in the border, less what the spine can stand in for."""
        return np.asarray(x - self.inverse[:, None] * (self.side @ x[self.columns]))

    def _over_kept(self, b: Floats, transposed: bool = False) -> Floats:
        from scipy.linalg import solve_triangular

        upper = self.upper[:, : len(self.kept)]
        return np.asarray(solve_triangular(upper, b, int(transposed), check_finite=False))

    def solve(self, b: Floats) -> Floats:
        own, left, x = self.inverse[:, None] * b, b.copy(), np.zeros_like(b)
        left[self.columns] -= self.side.T @ own
        x[self.kept] = self._over_kept(self._over_kept(left[self.kept], transposed=True))
        return own + self._completed(x)

    @cached_property
    def axes(self) -> Floats:
        """(P, kept)."""
        x = np.zeros((len(self.inverse), len(self.kept)))
        x[self.kept] = self._over_kept(np.eye(len(self.kept)))
        return self._completed(x) if self.inverse.any() else x

    @property
    def variances(self) -> Floats:
        """The diagonal of H⁻¹."""
        return np.asarray(self.inverse + np.einsum("pr,pr->p", self.axes, self.axes))

    def null_space(self) -> Floats:
        """Each dropped column less the combination of the others that equals it, (P, dropped)."""
        x = np.zeros((len(self.inverse), len(self.dropped)))
        x[self.kept] = -self._over_kept(self.upper[:, len(self.kept) :])
        x[self.dropped, range(len(self.dropped))] = 1
        return self._completed(x)

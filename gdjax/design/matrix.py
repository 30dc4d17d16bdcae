"""One block's design matrix A, as a constant, dense terms and a compact rest, in that order."""

from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Array, Ints, matmul, namespace
from gdjax.data.compact import Compact, SciPyMatrix


class Products(NamedTuple):
    """All of AᵀWA that need not be zero. No row has two of the columns outside the border."""

    diagonal: Array  # (P,)
    side: Array  # the columns of the border, (P, s)


class DesignMatrix(NamedTuple):
    """It has P columns: those of the model's p terms, and any of the rest that have degree 0."""

    dense: Array  # (d, b)
    rest: Compact
    slots: Ints  # (p,): the column of each coefficient
    width: int  # P

    @property
    def border(self) -> Ints:
        """The columns that may share a row with any other."""
        exclusive, first = self.rest.exclusive, 1 + len(self.dense)
        return np.delete(
            np.arange(self.width), slice(first + exclusive.start, first + exclusive.stop)
        )

    def placed(self, beta: Array) -> Any:
        """Coefficients (p, k) as those of the columns, (P, k)."""
        xp = namespace(beta, self.dense)
        if xp is not np:
            return xp.zeros((self.width, beta.shape[1])).at[self.slots].set(beta)
        placed = np.zeros((self.width, beta.shape[1]))
        placed[self.slots] = beta
        return placed

    def matvec(self, beta: Array) -> Any:
        """(Aβ)ᵀ, (k, b)."""
        first = 1 + len(self.dense)
        values = matmul(beta[1:first].T, self.dense) + beta[:1].T
        return values + self.rest.times(beta[first:]) if first < self.width else values

    def rmatvec(self, rows: Array) -> Any:
        """Aᵀ · rowsᵀ, (P, k), for `rows` (k, b)."""
        parts = rows.sum(axis=1)[None], matmul(self.dense, rows.T), self.rest.transposed_times(rows)
        return namespace(rows).concatenate(parts)

    def diagonal(self, weights: Array) -> Any:
        """Of AᵀWA, (P,)."""
        return self.squared().rmatvec(weights[None])[:, 0]

    def squared(self) -> "DesignMatrix":
        return self._replace(dense=self.dense**2, rest=self.rest.squared())

    def sandwich(self, weights: Array) -> Products:
        xp, first = namespace(weights), 1 + len(self.dense)
        left = self.rmatvec(xp.concatenate([weights[None], self.dense * weights[None]]))
        squared = self.rest.squared()  # an indicator is its own square
        of_rest = (
            left[first:] if squared is self.rest else squared.transposed_times(weights[None])
        )[:, 0]
        right = xp.concatenate([left[self.border[first:]].T, self.rest.products(weights, of_rest)])
        diagonal = xp.concatenate([left[:first].diagonal(), of_rest])
        return Products(diagonal, xp.concatenate([left, right], axis=1))

    def as_scipy(self) -> SciPyMatrix:
        """A, (b, P), on the host."""
        from scipy.sparse import csr_array, hstack

        front = np.concatenate([np.ones((1, self.dense.shape[1])), self.dense]).T
        return hstack([csr_array(front), self.rest.as_scipy()], format="csr")

"""Inputs that are mostly zeros: categories kept as codes, and sparse matrices.

Each stands for a matrix (b, n) that is never formed. It splits into a few dense columns and a
rest, and multiplies by that rest in a time that follows the values which it stores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import numpy as np

from gdjax.arrays import STATIC, Array, Bools, namespace

SciPyMatrix: TypeAlias = Any  # SciPy has no types


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Coded:
    """Numbers beside categories, in NumPy or JAX. The rest is the categories' indicators."""

    numbers: Any  # (b, d)
    codes: Any  # (b, c): the number of the row's indicator from 1, or 0 if it has none
    values: Any  # (b, c): what that indicator holds; None for 1
    counts: tuple[int, ...] = field(metadata=STATIC)  # of each category's indicators
    starts: tuple[int, ...] = field(metadata=STATIC)  # the column of the first of them

    ndim = 2

    @staticmethod
    def without_categories(numbers: Array) -> "Coded":
        return Coded(numbers, namespace(numbers).zeros((len(numbers), 0), np.int32), None, (), ())

    @staticmethod
    def joined(parts: Sequence["Coded"]) -> "Coded":
        whole: Coded = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        return whole

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Array) -> "Coded":
        values = None if self.values is None else self.values[rows]
        return Coded(self.numbers[rows], self.codes[rows], values, self.counts, self.starts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.numbers.shape[1] + sum(self.counts)

    @property
    def stored(self) -> int:
        """Values for each row."""
        return int(self.numbers.shape[1] + len(self.counts))

    @property
    def dense_columns(self) -> tuple[int, ...]:
        dense = np.ones(self.shape[1], bool)
        for start, count in zip(self.starts, self.counts, strict=True):
            dense[start : start + count] = False
        return tuple(np.flatnonzero(dense).tolist())

    @property
    def exclusive(self) -> range:
        """Columns of the rest of which no row has two: the indicators of the largest category."""
        ends = list(accumulate(self.counts, initial=0))
        return max(map(range, ends, ends[1:]), key=len, default=range(0))

    def finite_rows(self) -> Bools:
        stored = self.numbers if self.values is None else np.hstack([self.numbers, self.values])
        return np.asarray(np.isfinite(stored).all(axis=1))

    def dense(self) -> Array:
        xp, rows, used = namespace(self.codes), [], 0
        for j, (start, count) in enumerate(zip(self.starts, self.counts, strict=True)):
            before = start - sum(self.counts[:j])
            marks = self.codes[:, j][None] == xp.arange(1, count + 1)[:, None]
            rows += [self.numbers.T[used:before], self._scaled(marks, j)]
            used = before
        matrix: Array = xp.concatenate([*rows, self.numbers.T[used:]]).T
        return matrix

    def split(self, dense_columns: tuple[int, ...]) -> tuple[Array, "Coded"]:
        return self.numbers, self

    def times(self, table: Array) -> Any:
        """(rest · table)ᵀ, (k, b)."""
        xp, total = namespace(self.codes), 0
        for j, end in enumerate(accumulate(self.counts)):
            own = xp.concatenate([xp.zeros_like(table[:1]), table[end - self.counts[j] : end]])
            total = total + self._scaled(xp.take(own.T, self.codes[:, j], axis=1), j)
        return total

    def transposed_times(self, rows: Array) -> Any:
        """restᵀ · rowsᵀ, for `rows` (k, b)."""
        sums = [
            _sum_by(self.codes[:, j], self._scaled(rows, j), count + 1)[1:]
            for j, count in enumerate(self.counts)
        ]
        return namespace(rows).concatenate([rows[:, :0].T, *sums])

    def squared(self) -> "Coded":
        return self if self.values is None else replace(self, values=self.values**2)

    def products(self, weights: Array, diagonal: Array) -> Any:
        """restᵀ · W · rest, given its diagonal, but for the `exclusive` columns."""
        xp, counts = namespace(weights), self.counts
        largest = counts.index(max(counts)) if counts else None

        def pair(i: int, j: int) -> Any:
            if i == j:
                return xp.diag(diagonal[sum(counts[:i]) : sum(counts[: i + 1])])
            shares = self._scaled(self._scaled(weights[None], i), j)
            cells = self.codes[:, i].astype(np.int64) * (counts[j] + 1) + self.codes[:, j]
            sums = _sum_by(cells, shares, (counts[i] + 1) * (counts[j] + 1))
            return sums.reshape(counts[i] + 1, -1)[1:, 1:]

        blocks: dict[tuple[int, int], Any] = {}
        columns = [xp.zeros((sum(counts), 0))]
        for j in (j for j in range(len(counts)) if j != largest):
            for i in range(len(counts)):
                blocks[i, j] = blocks[j, i].T if (j, i) in blocks else pair(i, j)
            columns.append(xp.concatenate([blocks[i, j] for i in range(len(counts))]))
        return xp.concatenate(columns, axis=1)

    def as_scipy(self) -> SciPyMatrix:
        """The rest, on the host."""
        from scipy.sparse import csr_array

        marked = self.codes > 0
        columns = self.codes + np.cumsum([-1, *self.counts])[:-1]
        values = np.ones(marked.sum()) if self.values is None else self.values[marked]
        ends = np.append(0, marked.sum(axis=1).cumsum())
        return csr_array((values, columns[marked], ends), (len(self), sum(self.counts)))

    def _scaled(self, rows: Array, j: int) -> Any:
        return rows if self.values is None else rows * self.values[:, j][None]


def _sum_by(codes: Array, rows: Array, size: int) -> Any:
    """For each code, the sum of each of `rows` (k, b) where it has that code: (size, k)."""
    if namespace(codes, rows) is not np:
        return jax.ops.segment_sum(rows.T, codes, size)
    codes = codes.astype(np.intp, copy=False)
    return np.array([np.bincount(codes, row, size) for row in rows], float).T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """Compressed sparse rows, on the host. Unlike SciPy's, a run of them copies no values."""

    values: Any  # float64, with no place given twice
    columns: Any
    ends: Any  # (b + 1,): where each row's values start, and where the last row's end
    width: int = field(metadata=STATIC)
    dtype: str = field(default="float64", metadata=STATIC)  # that the values were given in

    ndim, exclusive = 2, range(0)

    @staticmethod
    def of(matrix: SciPyMatrix) -> "Sparse":
        rows = matrix.tocsr().astype(float, copy=False)
        if not rows.has_canonical_format:
            rows = rows.copy()  # the user's own matrix must not change
            rows.sum_duplicates()
        values, columns = rows.data[: rows.nnz], rows.indices[: rows.nnz]
        return Sparse(values, columns, rows.indptr, rows.shape[1], matrix.dtype.name)

    @staticmethod
    def joined(parts: Sequence["Sparse"]) -> "Sparse":
        from scipy.sparse import vstack

        return Sparse.of(vstack([part.as_scipy() for part in parts]))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, rows: slice | Array) -> "Sparse":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            return Sparse.of(self.as_scipy()[np.arange(len(self))[rows]])
        start, stop, _ = rows.indices(len(self))
        ends = self.ends[start : stop + 1]
        held = slice(ends[0], ends[-1])
        return Sparse(self.values[held], self.columns[held], ends - ends[0], self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def stored(self) -> int:
        """Values for each row, on average."""
        return -(-len(self.values) // max(1, len(self)))

    def _rows(self) -> Array:
        return np.arange(len(self)).repeat(np.diff(self.ends))

    def finite_rows(self) -> Bools:
        finite = np.ones(len(self), bool)
        finite[self._rows()[~np.isfinite(self.values)]] = False
        return finite

    def dense(self) -> Array:
        matrix = np.zeros(self.shape)
        matrix[self._rows(), self.columns] = self.values
        return matrix

    def split(self, dense_columns: tuple[int, ...]) -> tuple[Array, "Sparse"]:
        if not dense_columns:
            return np.empty((len(self), 0)), self
        matrix, others = self.as_scipy(), np.delete(np.arange(self.width), dense_columns)
        return Sparse.of(matrix[:, list(dense_columns)]).dense(), Sparse.of(matrix[:, others])

    def times(self, table: Array) -> Any:
        return (self.as_scipy() @ table).T

    def transposed_times(self, rows: Array) -> Any:
        return self.as_scipy(transposed=True) @ rows.T

    def squared(self) -> "Sparse":
        return replace(self, values=self.values**2)

    def products(self, weights: Array, diagonal: Array) -> Any:
        weighed = replace(self, values=self.values * weights.repeat(np.diff(self.ends)))
        return (self.as_scipy(transposed=True).tocsr() @ weighed.as_scipy()).toarray()

    def as_scipy(self, transposed: bool = False) -> SciPyMatrix:
        from scipy.sparse import csc_array, csr_array

        matrix = csc_array(self.shape[::-1]) if transposed else csr_array(self.shape)
        # Given these, the constructor would copy a short view of a long array.
        matrix.data, matrix.indices, matrix.indptr = self.values, self.columns, self.ends
        return matrix


Compact: TypeAlias = Coded | Sparse


def densely(X: Array | Compact) -> Any:
    """X as an array. Callers keep a compact block short enough for that."""
    return X.dense() if isinstance(X, Compact) else X

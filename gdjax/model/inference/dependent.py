"""The variance of a sum of row scores, where rows depend on their neighbours or their clusters.

Nothing here knows what made the scores. Each matrix of them has a row for each row of the data and
a column for each direction, and is a NumPy array or a SciPy sparse matrix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from gdjax.arrays import Floats, Ints
from gdjax.data.block import Block, Source
from gdjax.data.compact import Sparse
from gdjax.data.dataset import Dataset
from gdjax.errors import DataError
from gdjax.solvers.evaluate import CELLS

Matrix: TypeAlias = Any

PART_CELLS = 2**21  # of work space, as sparse scores are taken in parts
FEW_GROUPS = 2**12  # totals that may wait to be merged, beyond as many as have been


class Scored(NamedTuple):
    """One block's rows, without those of zero weight."""

    scores: Sequence[Matrix]  # one for each target
    groups: Any  # their codes, if they are clustered
    sums: Any  # any pytree of sums that the caller wants from the same pass


class Clustered(NamedTuple):
    """For each target, rows T with TᵀT the variance: those that add to it, and those that take."""

    added: list[Matrix]
    overlap: list[Matrix]  # empty with one way of clustering
    clusters: tuple[int, ...]  # for each way


def newey_west(
    dataset: Dataset, score: Callable[[Block], Scored], lags: int
) -> tuple[list[Matrix], Any]:
    """For each target Σ (1 − |i − j| / (lags + 1))·sᵢsⱼᵀ over rows within `lags`; and the sums."""

    def stretch(scored: Scored) -> list[_Stretch]:
        return [_Stretch.of(rows, lags) for rows in scored.scores]

    def join(earlier: list[_Stretch], later: list[_Stretch]) -> list[_Stretch]:
        return [a.then(b, lags) for a, b in zip(earlier, later, strict=True)]

    whole, sums = _in_order(dataset, score, stretch, join, max(CELLS, 4 * lags * dataset.width))
    return [stretch.variance for stretch in whole], sums


class _Stretch(NamedTuple):
    """Consecutive rows: the variance of their sum, and the rows that neighbours can reach."""

    variance: Matrix
    head: Matrix
    tail: Matrix

    @staticmethod
    def of(rows: Matrix, lags: int) -> "_Stretch":
        return _Stretch(_variance(rows, lags), rows[:lags].copy(), _last(rows, lags).copy())

    def then(self, later: "_Stretch", lags: int) -> "_Stretch":
        seam = _variance(_stacked([self.tail, later.head]), lags)
        across = seam - _variance(self.tail, lags) - _variance(later.head, lags)
        head, tail = _stacked([self.head, later.head]), _stacked([self.tail, later.tail])
        return _Stretch(self.variance + (later.variance + across), head[:lags], _last(tail, lags))


def _last(rows: Matrix, count: int) -> Matrix:
    return rows[max(0, rows.shape[0] - count) :]


def _variance(rows: Matrix, lags: int) -> Matrix:
    """Two rows share lags + 1 − |i − j| windows of lags + 1 rows, so dense lags add no work."""
    if isinstance(rows, np.ndarray):
        windows = _window_sums(rows.T, lags)
        return windows @ windows.T / (lags + 1)
    from scipy.sparse import csr_array, diags_array

    # A column with an entry in most windows is quicker to take as dense.
    height, width = rows.shape
    is_rare = np.bincount(rows.indices, minlength=width) * (lags + 1) <= height
    common, step = np.flatnonzero(~is_rare), max(1, PART_CELLS // (height + 2 * lags + 1))
    side, columns = np.zeros((width, len(common))), rows.T.tocsr()
    for at in range(0, len(common), step):
        twice = _window_sums(_window_sums(columns[common[at : at + step]].toarray(), lags), lags)
        side[:, at : at + step] = columns @ twice[:, lags : lags + height].T / (lags + 1)
    side[common] /= 2
    places = np.ones(len(common)), (np.arange(len(common)), common)
    half = csr_array(side) @ csr_array(places, (len(common), width))

    rare, step = rows @ diags_array(1.0 * is_rare), max(1, PART_CELLS // (lags + 1))
    for at in range(0, height if rare.nnz else 0, step):
        own, near = rare[at : at + step], rare[at : at + step + lags]
        offsets = np.arange(min(lags + 1, near.shape[0]))
        weights = np.where(offsets, 1 - offsets / (lags + 1), 1 / 2)
        band = diags_array(weights, offsets=offsets, shape=(own.shape[0], near.shape[0]))
        half += own.T.tocsr() @ (band.tocsr() @ near)
    return half + half.T


def _window_sums(columns: Floats, lags: int) -> Floats:
    """From (d, b) to (d, b + lags): the sum of each run of lags + 1 rows that holds any."""
    width, height = columns.shape
    totals = np.zeros((width, height + 2 * lags + 1))
    np.cumsum(columns, axis=1, out=totals[:, lags + 1 : lags + 1 + height])
    totals[:, lags + 1 + height :] = totals[:, lags + height, None]
    return np.asarray(totals[:, lags + 1 :] - totals[:, : -lags - 1])


def ways_of(source: Source, codes: Ints) -> list[Ints]:
    """The code in each way of clustering."""
    second, first = np.divmod(np.asarray(codes, np.int64), len(source.groups))
    return [first, second] if source.second_groups else [first]


def by_cluster(dataset: Dataset, score: Callable[[Block], Scored]) -> tuple["Totals", Any]:
    """The total scores of the rows that share every label; and the sums."""

    def totals(scored: Scored) -> list[Totals]:
        return [Totals(np.asarray(scored.groups, np.int64), list(scored.scores)).merged()]

    def join(earlier: list[Totals], later: list[Totals]) -> list[Totals]:
        parts = earlier + later
        waiting = sum(len(part.codes) for part in parts[1:])
        return parts if waiting < max(FEW_GROUPS, len(parts[0].codes)) else [Totals.of(parts)]

    parts, sums = _in_order(dataset, score, totals, join, CELLS)
    return Totals.of(parts), sums


def clustered(cells: "Totals", source: Source, observations: float, rank: int) -> Clustered:
    """Two ways count twice the rows that share both labels, which is their overlap.

    Each set of G totals is scaled by G / (G − 1) · (n − 1) / (n − rank), as a variance.
    """

    def corrected(found: Totals) -> list[Matrix]:
        if (count := len(found.codes)) < 2:
            raise DataError("clustered errors need at least 2 clusters")
        factor = math.sqrt(count / (count - 1) * (observations - 1) / (observations - rank))
        return [rows * factor for rows in found.rows]

    ways = [Totals(codes, cells.rows).merged() for codes in ways_of(source, cells.codes)]
    added = [_stacked(own) for own in zip(*map(corrected, ways), strict=True)]
    overlap = corrected(cells) if len(ways) > 1 else []
    return Clustered(added, overlap, tuple(len(way.codes) for way in ways))


class Totals(NamedTuple):
    """Only the codes that occur have a row, since two ways of clustering allow very many."""

    codes: Ints
    rows: list[Matrix]

    @staticmethod
    def of(parts: list["Totals"]) -> "Totals":
        codes, rows = zip(*parts, strict=True)
        return Totals(np.concatenate(codes), list(map(_stacked, zip(*rows, strict=True)))).merged()

    def merged(self) -> "Totals":
        from scipy.sparse import csc_array

        codes, places = np.unique(self.codes, return_inverse=True)
        entries = np.ones(len(places)), places, np.arange(len(places) + 1)
        adder = csc_array(entries, (len(codes), len(places))).tocsr()
        return Totals(codes, [adder @ rows for rows in self.rows])


def _stacked(parts: Sequence[Matrix]) -> Matrix:
    from scipy.sparse import vstack

    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else vstack(parts, "csr")


def _in_order(
    dataset: Dataset,
    score: Callable[[Block], Scored],
    digest: Callable[[Scored], list[Any]],
    join: Callable[[list[Any], list[Any]], list[Any]],
    cells: int,
) -> tuple[list[Any], Any]:
    """One pass: the blocks' digests joined in row order, host after host; and the sums."""
    own: list[Any] = []

    def work(block: Block) -> tuple[list[Any], Any]:
        scored = score(block)
        return digest(scored), scored.sums

    def sums() -> Iterator[Any]:
        for found, block_sums in dataset.scan(work, cells):
            own[:] = join(own, found) if own else found
            yield block_sums

    total = dataset.total(sums())
    shares = dataset.gather(jax.tree.map(_sendable, own))
    return reduce(join, map(_received, filter(None, shares))), total


def _sendable(part: Matrix) -> Any:
    """SciPy's matrices cannot travel between hosts."""
    return part if isinstance(part, np.ndarray) else Sparse.of(part)


def _received(share: list[Any]) -> list[Any]:
    def restore(part: Any) -> Matrix:
        return part.as_scipy() if isinstance(part, Sparse) else part

    found: list[Any] = jax.tree.map(restore, share, is_leaf=lambda part: isinstance(part, Sparse))
    return found

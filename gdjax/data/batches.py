"""A function that yields batches, as rows."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import jax
import numpy as np

from gdjax.data import shards
from gdjax.data.arrays import as_block, describe
from gdjax.data.block import Block, Column, Source, joined
from gdjax.data.compact import Sparse
from gdjax.data.cores import single_threaded_blas
from gdjax.data.hosts import Gather
from gdjax.errors import DataError

BLOCK_CELLS = 2**18  # the least in a block that is not the last
CHECKED_ROWS = 64  # of each block, to notice that a later pass has other rows


class _Batches:
    """Calls the function once for each pass, and holds it to the same rows every time."""

    def __init__(self, function: Callable[[], Iterable[Any]], gather: Gather) -> None:
        self.function, self.gather = function, gather
        self.layout: tuple[Any, ...] | None = None
        self.columns: tuple[Column, ...] = ()
        self.targets: tuple[str, ...] = ()
        self.digest: bytes | None = None
        blocks = self._checked()
        first = _users_next(blocks)  # to learn the columns; the first pass goes on from it
        self.opened = [chain([] if first is None else [first], blocks)]

    def read(self) -> Iterator[Block]:
        digest = hashlib.blake2b()
        blocks = _regrouped(self.opened.pop() if self.opened else self._checked())
        while block := _users_next(blocks):
            digest.update(b"%d" % len(block.X))
            for part in jax.tree.leaves(shards.spread(block, CHECKED_ROWS)):
                digest.update(part.astype(float).tobytes())
            yield block
        self.digest = self.digest or digest.digest()
        if self.digest != digest.digest():
            raise DataError(
                "this fit needs another pass, but the function gave different rows: each call "
                "must return a fresh iterator over the same batches (seed it inside the function)"
            )

    def _checked(self) -> Iterator[Block]:
        batches = self.function()
        if not isinstance(batches, Iterable):
            raise DataError(f"the function must return an iterator of batches, not {batches!r:.80}")
        for number, batch in enumerate(batches):
            try:
                block = self._as_block(batch)
            except DataError as error:
                raise DataError(f"batch {number}: {error}") from None
            if len(block.X):
                yield block

    def _as_block(self, batch: Any) -> Block:
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise DataError("it must be (X, y) or (X, y, weights)")
        X, y, weights = (*batch, None)[:3]
        block = as_block(X, y, weights, None, self.gather)
        names = tuple(map(str, getattr(X, "column_names", getattr(X, "columns", ()))))
        layout = (*shards.widths(block), weights is None, names, isinstance(block.X, Sparse))
        if self.layout is None:
            self.layout, (self.columns, self.targets) = layout, describe(block)
            if names:
                self.columns = tuple(Column(name, eps=self.columns[0].eps) for name in names)
        elif layout != self.layout:
            raise DataError("its columns differ from those of the first batch")
        return block


def open_batches(function: Callable[[], Iterable[Any]], gather: Gather) -> Source:
    """Rows from a function that returns a fresh iterator of (X, y) or (X, y, weights).

    If it yields nothing, they have no columns.
    """
    batches = _Batches(function, gather)
    return Source(batches.read, batches.columns, batches.targets, calls_user=True)


def _users_next(blocks: Iterator[Block]) -> Block | None:
    """The function runs with the user's own limit on BLAS."""
    with single_threaded_blas(False):
        return next(blocks, None)


def _regrouped(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join small batches. Host rows are copied at once, since their buffer may be refilled."""
    held: list[Block] = []
    cells = 0
    for block in blocks:
        width = shards.row_cells(block)
        if isinstance(block.X, jax.Array) and len(block.X) * width >= BLOCK_CELLS:
            yield from [joined(held), block] if held else [block]
            held, cells = [], 0
            continue
        for piece in shards.fetch(block, slice(None)).pieces(4 * BLOCK_CELLS // (width + 1) + 1):
            held.append(piece.map(np.copy))
            cells += len(piece.X) * (width + 1)
            if cells >= BLOCK_CELLS:
                yield joined(held)
                held, cells = [], 0
    if held:
        yield joined(held)

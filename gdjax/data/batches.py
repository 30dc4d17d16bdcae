"""A function that yields batches, as rows."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeAlias

import jax
import numpy as np

from gdjax.data import labels, shards
from gdjax.data.arrays import as_block, describe
from gdjax.data.block import Block, Column, Labels, Reading, Source, joined
from gdjax.data.compact import Sparse
from gdjax.data.cores import single_threaded_blas
from gdjax.data.hosts import Gather
from gdjax.errors import DataError

BLOCK_CELLS = 2**18  # the least in a block that is not the last
CHECKED_ROWS = 64  # of each block, to notice that a later pass has other rows

Batches: TypeAlias = Callable[[], Iterable[Any]]


class _Batches:
    """Calls the function once for each pass, and holds it to the same rows every time."""

    def __init__(self, function: Batches, kind: Labels, classes: list[Any], gather: Gather) -> None:
        self.function, self.kind, self.classes, self.gather = function, kind, classes, gather
        self.has_offset = False
        self.layout: tuple[Any, ...] | None = None
        self.columns: tuple[Column, ...] = ()
        self.targets: tuple[str, ...] = ()
        self.digest: bytes | None = None
        given = self._given()
        if kind != "never" and not classes:
            head = _users_next(given)
            given = chain([] if head is None else [head], given)
            if any(gather(head is not None and labels.names_classes(head.y, kind))):
                self.classes, given = self._find_classes(given), self._given()
        blocks = self._checked(given)
        first = _users_next(blocks)  # to learn the columns; the first pass goes on from it
        self.opened = [chain([] if first is None else [first], blocks)]

    def read(self) -> Iterator[Block]:
        digest = hashlib.blake2b()
        blocks = _regrouped(self.opened.pop() if self.opened else self._checked(self._given()))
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

    def _given(self) -> Iterator[Block]:
        batches = self.function()
        if not isinstance(batches, Iterable):
            raise DataError(f"the function must return an iterator of batches, not {batches!r:.80}")
        for number, batch in enumerate(batches):
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3, 4):
                raise DataError(
                    f"batch {number}: it must be (X, y) or (X, y, weights), or with an offset "
                    "(X, y, weights, offset)"
                )
            weights, offset = (*batch[2:], None, None)[:2]
            yield Block(batch[0], batch[1], weights, None, offset)

    def _find_classes(self, given: Iterator[Block]) -> list[Any]:
        """In a pass of its own."""
        found: list[Any] = []
        rows = 0
        for number, batch in enumerate(iter(lambda: _users_next(given), None)):
            with _in_batch(number):
                y = labels.as_labels(batch.y, "y")
            y = y[labels.counted(batch.weights, len(y))]
            found, rows = [np.unique(np.concatenate([*found, y]))], rows + len(y)
            if len(found[0]) > labels.MOST_CLASSES:
                break
        classes = labels.plain_classes(labels.distinct((*found, np.zeros(0))[0], self.gather))
        if classes:
            labels.check_classes(classes, self.kind, sum(self.gather(rows)), "y")
        return classes

    def _checked(self, given: Iterator[Block]) -> Iterator[Block]:
        for number, batch in enumerate(given):
            with _in_batch(number):
                block = self._as_block(batch)
            if len(block.X):
                yield block

    def _as_block(self, batch: Block) -> Block:
        X, y, weights, _, offset = batch
        if self.classes and labels.names_classes(y, self.kind):
            batch = batch._replace(y=labels.class_codes(y, self.classes, weights))
        block, self.has_offset = as_block(batch, self.gather), offset is not None
        names = tuple(map(str, getattr(X, "column_names", getattr(X, "columns", ()))))
        absent = weights is None, offset is None
        layout = (*shards.widths(block), absent, names, isinstance(block.X, Sparse))
        if self.layout is None:
            self.layout, (self.columns, self.targets) = layout, describe(block)
            if names:
                self.columns = tuple(Column(name, eps=self.columns[0].eps) for name in names)
        elif layout != self.layout:
            raise DataError("its columns differ from those of the first batch")
        return block


def open_batches(function: Batches, kind: Labels, classes: list[Any], gather: Gather) -> Source:
    """Rows from a function that returns a fresh iterator of (X, y[, weights[, offset]]).

    If it yields nothing, they have no columns. `classes` are those of any earlier fit.
    """
    batches = _Batches(function, kind, classes, gather)
    reading = Reading(offset=batches.has_offset, classes=batches.classes)
    return Source(batches.read, batches.columns, batches.targets, reading=reading, calls_user=True)


@contextmanager
def _in_batch(number: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"batch {number}: {error}") from None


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

"""Turn the batches of a table into blocks of float64 rows."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import Bools, Floats, Ints
from gdjax.data.block import ANY_NUMBER, Block, Column, Domain, LeftOut, outside
from gdjax.data.compact import Coded
from gdjax.data.threads import prefetch
from gdjax.io.parts import Batch, listed
from gdjax.io.scan import Table
from gdjax.io.values import NO_LEVEL, UNSEEN, Values, as_labels, coder

KEEP_BYTES = 2**26
Unseen: TypeAlias = Literal["error", "nan", "skip"]


class Layout(Protocol):
    columns: tuple[Column, ...]

    def __call__(self, batch: Batch, codes: Sequence[Ints]) -> Floats | Coded:
        """X, from a batch and the codes of the encoding's categories."""


class Decoded(NamedTuple):
    block: Block
    left_out: LeftOut


@dataclass(frozen=True)
class Encoding:
    """Which columns of a table become which parts of a block. With no targets, every row stays."""

    columns: tuple[Column, ...]
    targets: tuple[Column, ...]
    weights: str | None = None
    groups: tuple[Column, ...] = ()
    unseen: Unseen = "error"
    domain: Domain = ANY_NUMBER
    offset: str | None = None
    layout: Layout | None = None  # a formula's, which then makes X

    @property
    def classes(self) -> tuple[Column, ...]:
        """The target, if it holds labels."""
        return tuple(column for column in self.targets if column.kind == "category")

    @cached_property
    def labelled(self) -> list[Column]:
        """The categories, then the groups, then any classes."""
        categories = [column for column in self.columns if column.kind == "category"]
        return [*categories, *self.groups, *self.classes]

    @cached_property
    def _coders(self) -> list[Callable[[Values], Ints]]:
        return [coder(column.levels) for column in self.labelled]

    def batches(self, table: Table) -> Generator[Batch, None, None]:
        labels = [column.name for column in self.labelled]
        if table.dialect.earlier.date_format:  # under which 01022024 may be a date
            labels += [column.name for column in self.columns if column.kind == "date"]
        names = [*(column.name for column in (*self.columns, *self.targets)), *labels]
        return table.batches([*names, *filter(None, (self.weights, self.offset))], labels)

    def numbers(self, batch: Batch) -> tuple[Block, Bools]:
        """The numeric parts of a batch, and which of its rows miss a value in them."""
        missing = np.zeros(batch.rows, bool)

        def matrix(columns: Sequence[Column]) -> Floats:
            joined = _side_by_side([batch.numbers(c.name, c.kind) for c in columns], batch.rows)
            if not np.isfinite(joined).all():
                for row, i in np.argwhere(np.isinf(joined))[:1].tolist():
                    raise batch.error(columns[i].name, row, f"{joined[row, i]} is not finite")
                missing[np.isnan(joined).any(axis=1)] = True
            return joined

        X = matrix([column for column in self.columns if column.kind != "category"])
        y = matrix(() if self.classes else self.targets)
        offset = None if self.offset is None else matrix([Column(self.offset)])[:, 0]
        if self.domain != ANY_NUMBER:
            for row, i in np.argwhere((y < self.domain[0]) | (y > self.domain[1]))[:1].tolist():
                raise batch.error(self.targets[i].name, row, outside(self.domain, y[row, i]))
        if self.weights is None:
            return Block(X, y, offset=offset), missing
        weights = matrix([Column(self.weights)])[:, 0]
        for row in np.flatnonzero(weights < 0)[:1].tolist():
            raise batch.error(self.weights, row, f"the weight {weights[row]} is negative")
        return Block(X, y, weights, offset=offset), missing

    def decode(self, batch: Batch) -> Decoded:
        block, missing = self.numbers(batch)
        codes = [batch.get(c.name, f) for c, f in zip(self.labelled, self._coders, strict=True)]
        for code in codes:
            missing |= code == NO_LEVEL
        unusable = missing.copy()
        for column, code in zip(self.labelled, codes, strict=True):
            unseen = (code == UNSEEN) & ~missing
            if (self.unseen == "error" or column in self.classes) and unseen.any():
                row, text = int(unseen.argmax()), batch.get(column.name, as_labels)
                label = text.distinct[text.codes[row]]
                if column in self.classes:
                    known = listed(column.levels)
                    raise batch.error(
                        column.name, row, f"the fit saw no class {label!r}, only {known}"
                    )
                raise batch.error(
                    column.name,
                    row,
                    f"the fit saw no category {label!r}: "
                    'set the option unseen="nan" to get NaN for such rows',
                )
            unusable |= unseen
        if self.classes:
            block = block._replace(y=codes.pop()[:, None].astype(float))
        if self.groups:
            second = codes.pop() * len(self.groups[0].levels) if len(self.groups) > 1 else 0
            block = block._replace(groups=codes.pop() + second)
        X = self.layout(batch, codes) if self.layout else self._inputs(block.X, codes)
        block = block._replace(
            X=_blanked(X, unusable) if unusable.any() and not self.targets else X
        )
        if not (self.targets and unusable.any()):
            return Decoded(block, LeftOut())
        left_out = LeftOut(int(missing.sum()), int((unusable & ~missing).sum()))
        return Decoded(block.take(np.flatnonzero(~unusable)), left_out)

    def _inputs(self, numbers: Floats, codes: list[Ints]) -> Floats | Coded:
        if not codes:
            return numbers
        starts = accumulate((column.width for column in self.columns), initial=0)
        placed = [(c, at) for c, at in zip(self.columns, starts, strict=False) if c.levels]
        marks = np.array(codes, np.int32).T
        marks += [int(not column.reference) for column, _ in placed]
        counts = tuple(column.width for column, _ in placed)
        return Coded(numbers, marks, None, counts, tuple(at for _, at in placed))


def _blanked(X: Floats | Coded, rows: Bools) -> Floats | Coded:
    """With NaN in these rows."""

    def blank(values: Floats) -> Floats:
        return np.where(rows[:, None], np.nan, values)

    if not isinstance(X, Coded):
        return blank(X)
    values = blank(np.ones(X.codes.shape) if X.values is None else X.values)
    return replace(X, numbers=blank(X.numbers), codes=X.codes * ~rows[:, None], values=values)


def _side_by_side(columns: Sequence[NDArray[Any]], rows: int) -> Floats:
    """Columns as a float64 matrix: a view, if they are evenly spaced in one float64 array."""
    if columns and (first := columns[0]).base is not None:
        layout = (first.dtype, first.strides)
        if all(c.base is first.base and (c.dtype, c.strides) == layout for c in columns):
            gaps = set(np.diff([column.__array_interface__["data"][0] for column in columns]))
            if len(gaps) <= 1 and (gap := int(max(gaps, default=first.itemsize))) > 0:
                shape, strides = (rows, len(columns)), (first.strides[0], gap)
                view = np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False)
                return view.astype(np.float64, copy=False)
    return np.array(columns, np.float64).reshape(len(columns), rows).T


class BlockReader:
    """Calling it starts a pass. A small table that took work to read is kept after the first."""

    def __init__(self, table: Table, encoding: Encoding) -> None:
        self.table, self.encoding = table, encoding
        self.left_out = LeftOut()
        self._kept: list[Block] | None = None

    def __call__(self) -> Iterator[Block]:
        if self._kept is not None:
            self.table.check_unchanged()
            yield from self._kept
            return
        kept: list[Block] = []
        size = missing = unseen = 0
        costly = self.table.from_files or self.encoding.labelled or self.encoding.layout
        room = KEEP_BYTES if costly else -1
        with closing(prefetch(self.encoding.decode, self.encoding.batches(self.table))) as batches:
            for decoded in batches:
                missing += decoded.left_out.missing
                unseen += decoded.left_out.unseen
                if len((block := decoded.block).X):
                    size += sum(part.nbytes for part in jax.tree.leaves(block))
                    kept = [*kept, block] if size <= room else []
                    yield block
        self.left_out.missing, self.left_out.unseen = missing, unseen
        if size <= room:
            self._kept = kept

"""Turn the pieces of a table into blocks of float64 rows."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.data.block import ANY_NUMBER, Block, Column, Domain, LeftOut, outside
from gdjax.data.threads import prefetch
from gdjax.io.parts import Piece, piece_rows
from gdjax.io.scan import Table
from gdjax.io.values import NO_LEVEL, UNSEEN, as_codes, as_days, as_labels, as_numbers

KEEP_BYTES = 2**26


class Decoded(NamedTuple):
    """A piece before its categories become indicators, which can take far more room."""

    block: Block  # X holds only the numbers and dates
    codes: list[Array]  # for each category
    unknown: Array | None  # rows to predict as NaN
    left_out: LeftOut


@dataclass(frozen=True)
class Encoding:
    """Which columns of a table become which parts of a block. With no targets, every row stays."""

    columns: tuple[Column, ...]
    targets: tuple[str, ...]
    weights: str | None = None
    groups: Column | None = None
    unseen: Literal["error", "nan", "skip"] = "error"
    domain: Domain = ANY_NUMBER

    @cached_property
    def labelled(self) -> list[Column]:
        """The categories, and then the groups."""
        categories = [column for column in self.columns if column.kind == "category"]
        return [*categories, self.groups] if self.groups else categories

    @cached_property
    def _levels(self) -> list[dict[str, int]]:
        return [{level: i for i, level in enumerate(c.levels)} for c in self.labelled]

    def pieces(self, table: Table) -> Generator[Piece, None, None]:
        labels = [column.name for column in self.labelled]
        names = [*(column.name for column in self.columns), *self.targets, *labels]
        return table.pieces([*names, self.weights] if self.weights else names, labels)

    def numbers(self, piece: Piece) -> tuple[Block, Array]:
        """The numeric parts of a piece, and which of its rows miss a value in them."""
        missing = np.zeros(piece.rows, bool)

        def matrix(columns: Sequence[Column]) -> Array:
            values = [
                piece.get(c.name, as_days if c.kind == "date" else as_numbers) for c in columns
            ]
            joined = _side_by_side(values, piece.rows)
            if not np.isfinite(joined).all():
                for row, i in np.argwhere(np.isinf(joined))[:1].tolist():
                    raise piece.error(columns[i].name, row, f"{joined[row, i]} is not finite")
                missing[np.isnan(joined).any(axis=1)] = True
            return joined

        X = matrix([column for column in self.columns if column.kind != "category"])
        y = matrix([Column(name) for name in self.targets])
        if self.domain != ANY_NUMBER:
            for row, i in np.argwhere((y < self.domain[0]) | (y > self.domain[1]))[:1].tolist():
                raise piece.error(self.targets[i], row, outside(self.domain, y[row, i]))
        if self.weights is None:
            return Block(X, y), missing
        weights = matrix([Column(self.weights)])[:, 0]
        for row in np.flatnonzero(weights < 0)[:1].tolist():
            raise piece.error(self.weights, row, f"the weight {weights[row]} is negative")
        return Block(X, y, weights), missing

    def decode(self, piece: Piece) -> Decoded:
        block, missing = self.numbers(piece)
        codes = [
            piece.get(column.name, partial(as_codes, levels=levels))
            for column, levels in zip(self.labelled, self._levels, strict=True)
        ]
        for code in codes:
            missing |= code == NO_LEVEL
        unusable = missing.copy()
        for column, code in zip(self.labelled, codes, strict=True):
            unseen = (code == UNSEEN) & ~missing
            if self.unseen == "error" and unseen.any():
                row, text = int(unseen.argmax()), piece.get(column.name, as_labels)
                raise piece.error(
                    column.name,
                    row,
                    f"the fit saw no category {text.distinct[text.codes[row]]!r}: "
                    'set the option unseen="nan" to get NaN for such rows',
                )
            unusable |= unseen
        if self.groups:
            block = block._replace(groups=codes.pop())
        if not unusable.any():
            return Decoded(block, codes, None, LeftOut())
        if not self.targets:
            return Decoded(block, codes, unusable, LeftOut())
        left_out = LeftOut(int(missing.sum()), int((unusable & ~missing).sum()))
        kept = np.flatnonzero(~unusable)
        return Decoded(block.take(kept), [code[kept] for code in codes], None, left_out)

    def blocks(self, decoded: Decoded) -> Iterator[Block]:
        width = sum(len(column.names) for column in self.columns)
        rows = len(decoded.block.X)
        count = -(-rows // (2 * piece_rows(width)))
        for i in range(count):
            span = slice(rows * i // count, rows * (i + 1) // count)
            block = decoded.block.take(span)
            if decoded.codes or decoded.unknown is not None:
                X = np.zeros((len(block.X), width), order="F")
                numbers, codes, at = iter(block.X.T), iter(decoded.codes), 0
                for column in self.columns:
                    if column.kind == "category":
                        code = next(codes)[span] - int(column.reference)
                        marked = np.flatnonzero(code >= 0)
                        X[marked, at + code[marked]] = 1
                        at += len(column.levels) - int(column.reference)
                    else:
                        X[:, at] = next(numbers)
                        at += 1
                if decoded.unknown is not None:
                    X[decoded.unknown[span]] = np.nan
                block = block._replace(X=X)
            yield block


def _side_by_side(columns: Sequence[Array], rows: int) -> Array:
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


class Reader:
    """Calling it starts a pass. A small file is kept once a pass has been through all of it."""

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
        room = KEEP_BYTES if self.table.from_files else -1
        with closing(prefetch(self.encoding.decode, self.encoding.pieces(self.table))) as pieces:
            for decoded in pieces:
                missing += decoded.left_out.missing
                unseen += decoded.left_out.unseen
                for block in self.encoding.blocks(decoded):
                    size += sum(part.nbytes for part in block if part is not None)
                    kept = [*kept, block] if size <= room else []
                    yield block
        self.left_out.missing, self.left_out.unseen = missing, unseen
        if size <= room:
            self._kept = kept

"""One frame or file of a table, and the batches of consecutive rows that it is read in."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gdjax.data.block import Kind
from gdjax.errors import DataError, suggestion
from gdjax.io.cells import label, plain_spaces
from gdjax.io.dialect import Dialect
from gdjax.io.values import (
    Arrow,
    BadCell,
    Text,
    Values,
    as_dates,
    as_durations,
    as_numbers,
    from_arrow,
    kind_of,
)

T = TypeVar("T")
BATCH_CELLS = 2**20  # 8 MiB as float64


class Request(NamedTuple):
    """What one pass wants of a part."""

    positions: Sequence[int]
    as_written: Collection[int]  # those that must not be parsed
    dialect: Dialect


class RawBatch(NamedTuple):
    columns: Sequence[Values | Arrow]  # in the order asked for
    rows: int
    done: float  # the share of the file that has been read


# A part with much to do for each batch yields a function instead, to be run on a thread.
RawBatches: TypeAlias = Generator[RawBatch | Callable[[], RawBatch], None, None]


@dataclass(frozen=True)
class Part:
    label: str
    names: Sequence[str]  # "" for an empty column with no name
    read: Callable[[Request], RawBatches]
    first_row: int = 1  # messages count a file's rows from 1, and an array's or frame's from 0
    numbered: bool = False  # the header is absent or in doubt, so columns go by number too
    unlisted: Collection[str] = ()  # columns that are features only if asked for, such as an index
    # These three describe a text file.
    separator: str | None = None
    head: Sequence[Sequence[str]] = ()  # its first rows
    aliases: Mapping[str, int] = field(default_factory=dict)  # further names for positions

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            positions.setdefault(loosely(name), []).append(i)
        return {loosely(name): [i] for name, i in self.aliases.items()} | positions

    def has(self, name: str) -> bool:
        return loosely(name) in self._positions

    def find(self, name: str) -> int:
        """A column's position: by its exact name, or else ignoring case and surrounding space."""
        similar = self._positions.get(loosely(name), [])
        found = [i for i in similar if self.names[i] == name] or similar
        if len(found) > 1:
            numbers = ", ".join(str(i + self.first_row) for i in found)
            raise DataError(
                f"{self.label} has {len(found)} columns named {name!r} (columns {numbers}): "
                "rename them, or leave them out of features"
            )
        if found and name:
            return found[0]
        if self.numbered and name.isdecimal() and int(name) < len(self.names):
            return int(name)
        advice = suggestion(name, filter(None, self.names))
        if self.numbered:
            advice += (
                ". It seems to have no header row, so its columns go by number from 0; if that is "
                "wrong, set the option header, skip or separator"
            )
        raise DataError(f"{self.label} has no column {name!r}; {advice}")


def loosely(name: str) -> str:
    return plain_spaces(label(name)).casefold()


def batch_rows(columns: int) -> int:
    return max(BATCH_CELLS // max(columns, 1), 256)


def sliced(columns: Sequence[Values | Arrow], rows: int) -> RawBatches:
    """Columns that are in memory, in batches."""
    step = batch_rows(len(columns))
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield RawBatch([c[start:stop] for c in columns], stop - start, stop / rows)


@dataclass(frozen=True)
class Batch:
    """Consecutive rows with their columns by name, and their place for messages."""

    columns: dict[str, Values | Arrow]
    rows: int
    label: str
    start: int  # the number that messages give its first row
    dialect: Dialect

    def get(self, name: str, convert: Callable[[Values], T]) -> T:
        column = self.columns[name]
        try:
            return convert(column if isinstance(column, np.ndarray | Text) else from_arrow(column))
        except BadCell as bad:
            raise self.error(name, *bad.args) from None

    def kind(self, name: str) -> Kind | None:
        return self.get(name, partial(kind_of, date_format=self.dialect.reading.date_format))

    def numbers(self, name: str, kind: Kind = "number") -> NDArray[Any]:
        """A column of any kind but a category, with NaN where it has no value."""
        if kind == "date":
            return self.get(name, partial(as_dates, date_format=self.dialect.date_format))
        if kind == "duration":
            return self.get(name, as_durations)
        return self.get(name, partial(as_numbers, decimal=self.dialect.decimal))

    def error(self, name: str, row: int, problem: str) -> DataError:
        return DataError(f"{self.label}, row {self.start + row}, column {name!r}: {problem}")


def listed(names: Iterable[str], most: int = 6) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= most else [*shown[:most], "…"])

"""One frame or file of a table, and the pieces of consecutive rows that it is read in."""

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gdjax.errors import DataError, suggestion
from gdjax.io.cells import label
from gdjax.io.values import BadCell, Text, Values, from_arrow

T = TypeVar("T")
PIECE_CELLS = 2**20  # 8 MiB as float64


class Stretch(NamedTuple):
    """Consecutive rows, as a reader yields them."""

    columns: Sequence[Any]  # NumPy arrays, Arrow arrays or Text, in the order asked for
    rows: int
    done: float  # the share of the file that has been read


# A reader with much to do for each stretch yields a function instead, to be run on a thread.
Stretches: TypeAlias = Generator[Stretch | Callable[[], Stretch], None, None]


@dataclass(frozen=True)
class Part:
    """`read(positions, as_written)` yields those columns, and parses none in `as_written`."""

    label: str
    names: Sequence[str]  # "" for an empty column with no name
    read: Callable[[Sequence[int], Collection[int]], Stretches]
    first_row: int = 1  # messages count a file's rows from 1, and an array's or frame's from 0
    numbered: bool = False  # the header is absent or in doubt, so columns go by number too

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            positions.setdefault(loosely(name), []).append(i)
        return positions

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
    return label(name).casefold()


def piece_rows(columns: int) -> int:
    return max(PIECE_CELLS // max(columns, 1), 256)


def sliced(columns: Sequence[Any], rows: int) -> Stretches:
    """Columns that are in memory, as stretches."""
    step = piece_rows(len(columns))
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield Stretch([column[start:stop] for column in columns], stop - start, stop / rows)


@dataclass(frozen=True)
class Piece:
    """A stretch with its columns by name, and its place for messages."""

    columns: dict[str, Any]
    rows: int
    label: str
    start: int  # the number that messages give its first row

    def get(self, name: str, convert: Callable[[Values], T]) -> T:
        column = self.columns[name]
        try:
            return convert(column if isinstance(column, np.ndarray | Text) else from_arrow(column))
        except BadCell as bad:
            raise self.error(name, *bad.args) from None

    def error(self, name: str, row: int, problem: str) -> DataError:
        return DataError(f"{self.label}, row {self.start + row}, column {name!r}: {problem}")


def listed(names: Iterable[str], most: int = 6) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most] + ["…"] * (len(shown) > most))

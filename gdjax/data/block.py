"""What every source of data becomes: rows that can be read, and read again, in blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from gdjax.arrays import EPS, Array
from gdjax.core.losses import POSITIVE
from gdjax.data.compact import Compact

Domain: TypeAlias = tuple[float, float]  # the least and the greatest y that a loss takes
Kind: TypeAlias = Literal["number", "boolean", "date", "duration", "category"]
Labels: TypeAlias = Literal["never", "if text", "always"]  # when y names classes

ANY_NUMBER: Domain = (-np.inf, np.inf)
MOST_SPANNED, SPANNED_ROWS = 100, 256  # the inputs whose spans a model keeps, and from how many


def outside(domain: Domain, value: float) -> str:
    low, high = domain
    span = f"from {low:g} to {high:g}" if high < np.inf else f"of {low:g} or more"
    span = "above 0" if domain == POSITIVE else span
    return f"this loss needs values {span}, not {value:g}"


class Block(NamedTuple):
    """Consecutive rows, in any real dtype and memory order."""

    X: Any  # (b, n): an `Array`, or `Compact` if it is mostly zeros
    y: Array  # (b, k); k is 0 when there is no target
    weights: Array | None = None  # (b,)
    groups: Array | None = None  # (b,) integer codes from 0: clusters or folds
    offset: Array | None = None  # (b,), added to each prediction before the loss

    def map(self, change: Callable[[Any], Any]) -> "Block":
        """The same change to each array."""
        changed: Block = jax.tree.map(change, self)
        return changed

    def take(self, rows: slice | Array) -> "Block":
        return Block._make(None if part is None else part[rows] for part in self)

    def pieces(self, height: int) -> Iterator["Block"]:
        """Views of at most `height` rows each."""
        return (self.take(slice(at, at + height)) for at in range(0, len(self.X), height))


def joined(blocks: Sequence[Block]) -> Block:
    """Host blocks as one."""
    if len(blocks) == 1:
        return blocks[0]
    X, *others = zip(*blocks, strict=True)
    join: Any = type(X[0]).joined if isinstance(X[0], Compact) else np.concatenate
    rest = (None if part[0] is None else np.concatenate(part) for part in others)
    return Block._make([join(X), *rest])


@dataclass(frozen=True)
class Column:
    """A column of the source, and how it turns into columns of X.

    A date becomes days since 1970-01-01 UTC, and a duration becomes days. A category becomes one
    indicator for each level but its reference.
    """

    name: str
    kind: Kind = "number"
    levels: tuple[str, ...] = ()
    eps: float = EPS  # relative spacing of the type that the values were stored in
    reference: bool = True  # whether a category's first level has no indicator
    count: int = 1  # above 1, it stands for that many columns of an array: name0, name1, …
    crossed: bool = False  # a formula's product with a category: `levels` names its columns

    @property
    def width(self) -> int:
        """The number of its columns in X."""
        return len(self.levels) - int(self.reference) if self.kind == "category" else self.count

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its columns in X."""
        if self.crossed:
            return self.levels
        if self.kind == "category":
            return tuple(f"{self.name}[{level}]" for level in self.levels[int(self.reference) :])
        if self.kind in ("date", "duration"):
            return (f"{self.name}[days]",)
        return tuple(default_names(self.name, self.count))


def singly(columns: Sequence[Column]) -> tuple[Column, ...]:
    """With one for each column of an array."""
    groups = ([c] if c.count == 1 else [Column(n, eps=c.eps) for n in c.names] for c in columns)
    return tuple(column for group in groups for column in group)


def names_in(columns: Sequence[Column]) -> tuple[str, ...]:
    """The names of the columns of X."""
    return tuple(name for column in columns for name in column.names)


def name_at(columns: Sequence[Column], at: int) -> str:
    """Of one column of X."""
    for column in columns:
        if at < column.width:
            return f"{column.name}{at}" if column.count > 1 else column.names[at]
        at -= column.width
    raise IndexError(at)


def spans_of(names: Sequence[str], sample: Array) -> dict[str, list[float]]:
    """Each column's least, middle and greatest value in some rows, for plots to go by.

    They are rounded to two digits of the range, so that a saved model gives no row away.
    """
    spans = {}
    for name, column in zip(names, np.sort(np.asarray(sample, float), axis=0).T, strict=True):
        if len(known := column[np.isfinite(column)]):
            low, middle, high = known[[0, len(known) // 2, -1]].tolist()
            digits = 1 - math.floor(
                math.log10(high / 2 - low / 2 or abs(low) / 2 or 1) + math.log10(2)
            )
            with suppress(OverflowError):  # at the very end of float64's range
                spans[name] = [round(value, digits) for value in (low, middle, high)]
    return spans


def default_names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{j}" for j in range(count)]


@dataclass
class LeftOut:
    """Rows that the latest complete pass left out."""

    missing: int = 0  # a used column had no value
    unseen: int = 0  # a category was not among the known levels


@dataclass
class Reading:
    """How a table was read, which a model keeps so that it can read later ones alike."""

    decimal: str | None = None  # each is None until an option or a cell has settled it
    date_format: str | None = None
    separator: str | None = None  # of a text file
    options: dict[str, Any] = field(default_factory=dict)  # those given in `File`
    files: list[str] = field(default_factory=list)  # a digest of each file they were given for
    first_index: int | None = None  # of a LIBSVM file's columns
    offset: str | bool = False  # the name of its column, or True if it was given as values
    classes: list[Any] = field(default_factory=list)  # if y held labels: y is now a position here
    formula: dict[str, Any] | None = None  # with all that it learnt from the rows
    spans: dict[str, list[float]] = field(default_factory=dict)  # see `spans_of`


class Roles(NamedTuple):
    """What is asked of a source. Weights, offset and groups are names of columns, or values."""

    features: Any = None
    categorical: Any = None
    formula: Any = None
    weights: Any = None
    offset: Any = None
    groups: tuple[Any, ...] = ()  # up to two ways to group the rows
    domain: Domain = ANY_NUMBER
    labels: Labels = "never"
    intercept: bool = True


@dataclass(frozen=True)
class Source:
    """A source. Each call of `read` starts a new pass over the same rows, in the same order."""

    read: Callable[[], Iterator[Block]]
    columns: tuple[Column, ...]
    targets: tuple[str, ...]
    groups: tuple[str, ...] = ()  # the label of each code in `Block.groups`
    left_out: LeftOut = field(default_factory=LeftOut)
    reading: Reading = field(default_factory=Reading)
    # The labels of a second grouping. A row's code is then first + len(groups) · second.
    second_groups: tuple[str, ...] = field(default=(), kw_only=True)
    calls_user: bool = field(default=False, kw_only=True)  # whether `read` runs the user's code

    @property
    def names(self) -> tuple[str, ...]:
        return names_in(self.columns)

    @property
    def inputs(self) -> int:
        """The number of columns of X."""
        return sum(column.width for column in self.columns)

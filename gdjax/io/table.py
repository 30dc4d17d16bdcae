"""Frames and files as a `Source`: choose the columns by name, then read them in blocks."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from gdjax.data.block import ANY_NUMBER, Column, Domain, Reading, Source, default_names, singly
from gdjax.data.hosts import Gather, alone
from gdjax.errors import DataError, warn
from gdjax.io.cells import by_value
from gdjax.io.encode import BlockReader, Encoding
from gdjax.io.file import File
from gdjax.io.frames import is_frame
from gdjax.io.parts import Batch, Part, listed, loosely
from gdjax.io.scan import Table
from gdjax.io.schema import Named, find_columns, with_levels
from gdjax.io.values import as_labels, as_text, is_level

COMPARED_ROWS = (16, 10_000)  # to tell a column from another of the same name: quickly, and surely
_UNNAMED = re.compile(r"Unnamed: \d+")


def is_table(source: object) -> bool:
    """Whether a source is a frame, or names one or more files."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(item, str | os.PathLike) for item in source)
    return isinstance(source, str | os.PathLike | File) or is_frame(source)


def open_table(
    source: Any,
    target: Any,
    features: Any = None,
    categorical: Any = None,
    weights: Any = None,
    groups: Any = None,
    gather: Gather = alone,
    domain: Domain = ANY_NUMBER,
    intercept: bool = True,
) -> Source:
    """A table's complete rows, for a fit.

    `target`, `weights` and `groups` each name columns or hold values for each row. `features`
    defaults to the other columns. `gather` returns every host's value of its argument.
    """
    table = Table(source)
    roles = _choose(table, target, features, categorical, weights, groups)
    names, *others = gather(roles.features)  # host 0 gives their order and spelling
    for other in others:
        if differing := _not_in_both(names, other):
            raise DataError(f"not every host has {differing}: list the columns to use in features")
    named = [name for name in names if table.name(name) in roles.categorical]
    table.use([n for n in (*names, *roles.targets, roles.weights) if n and n not in named])
    marks = filter(None, gather(table.dialect.reading.decimal))  # any host's files may show it
    table.dialect.reading.decimal = next(marks, None)
    unlisted = set(names if features is None else ())
    found = find_columns(table, [*names, *roles.targets], named, unlisted, gather)
    columns, targets = found[: len(names)], _as_targets(found[len(names) :])
    first = next((column for column in columns if column.kind == "category"), None)
    if not intercept:  # the first category's indicators take the intercept's place
        columns = tuple(replace(c, reference=False) if c is first else c for c in columns)
    grouping = Column(roles.groups, "category") if roles.groups else None
    encoding = Encoding(columns, targets, roles.weights, grouping, domain=domain)
    return _rows(table, with_levels(table, encoding, Named(named, unlisted), gather), roles.targets)


def open_like(
    source: Any,
    columns: tuple[Column, ...],
    reading: Reading | None = None,
    target: Any = None,
    weights: Any = None,
    unseen: Literal["error", "nan", "skip"] = "error",
    domain: Domain = ANY_NUMBER,
) -> Source:
    """A table as the columns of an earlier fit.

    With a target, rows that cannot be used are left out and counted. With none, they stay, as
    rows of NaN. `unseen` says whether a new category is an error or makes its row unusable.
    """
    if unseen not in ("error", "nan", "skip"):
        raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
    table = Table(source, reading)
    targets = {} if target is None else _targets(table, target)
    weights = _single(table, weights, "weights")
    columns = singly(columns)
    names = [column.name for column in columns]
    others = [name for name in table.parts[0].names if name not in (*targets, weights)]
    if names == default_names("x", len(others)) and others == list(map(str, range(len(others)))):
        columns = tuple(map(Column, others))  # neither side has names, so positions match
    for column in columns:
        table.name(column.name)
    numeric = [column.name for column in columns if column.kind != "category"]
    table.use([name for name in (*numeric, *targets, weights) if name])
    batch = _first_batch(table, list(targets)) if targets else None
    found = [Column(name, (batch and batch.kind(name)) or "number") for name in targets]
    encoding = Encoding(columns, _as_targets(found), weights, None, unseen, domain)
    return _rows(table, encoding, targets)


def text_columns(source: Any, names: Sequence[str]) -> Iterator[Any]:
    """The named columns as written, in Arrow record batches, with a row for each row of a table."""
    import pyarrow as pa

    table = Table(source)
    found = [table.name(name) for name in names]
    with closing(table.batches(found, found)) as batches:
        for batch in batches:
            texts = [batch.get(name, as_text) for name in found]
            arrays = [pa.array(text.distinct, pa.string()).take(text.codes) for text in texts]
            yield pa.record_batch(arrays, names=found)


def _rows(table: Table, encoding: Encoding, targets: dict[str, str]) -> Source:
    read = BlockReader(table, encoding)
    labels = encoding.groups.levels if encoding.groups else ()
    return Source(
        read,
        encoding.columns,
        tuple(targets.values()),
        labels,
        read.left_out,
        table.dialect.reading,
    )


def _as_targets(columns: Sequence[Column]) -> tuple[Column, ...]:
    """A target is a duration or else a number."""
    return tuple(c if c.kind == "duration" else Column(c.name) for c in columns)


def _first_batch(table: Table, names: Sequence[str]) -> Batch | None:
    with closing(table.batches(names, nested=True)) as batches:
        return next(batches, None)


class _Roles(NamedTuple):
    features: list[str]
    categorical: list[str]
    targets: dict[str, str]  # the name of each, by its key in a batch
    weights: str | None
    groups: str | None


def _choose(
    table: Table, target: Any, features: Any, categorical: Any, weights: Any, groups: Any
) -> _Roles:
    if target is None:
        columns = listed(filter(None, table.parts[0].names), 12)
        raise DataError(f"name the target, the column to predict: {table.label} has {columns}")
    targets = _targets(table, target)
    weights, groups = _single(table, weights, "weights"), _single(table, groups, "groups")
    if features is None:
        features = _other_columns(table, {*targets, weights, groups, *_passed_again(table)})
    else:
        features = _names(table, features)
    categorical = [] if categorical is None else _names(table, categorical)
    for name in set(features) & set(targets):
        raise DataError(f"{name!r} is both the target and a feature")
    for name in set(categorical) - set(features):
        raise DataError(f"{name!r} is named in categorical, but is not a feature")
    return _Roles(features, categorical, targets, weights, groups)


def _is_name(value: object) -> bool:
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def _names(table: Table, names: Any) -> list[str]:
    found = [table.name(name) for name in ([names] if _is_name(names) else names)]
    for name, count in Counter(found).items():
        if count > 1:
            raise DataError(f"the column {name!r} is listed {count} times")
    return found


def _targets(table: Table, target: Any) -> dict[str, str]:
    named = _is_name(target)
    if isinstance(target, list | tuple) and target and all(map(_is_name, target)):
        # Whole numbers are values, unless each names a column of its own and some are left.
        labels = set(map(str, target))
        named = any(isinstance(name, str) for name in target) or (
            len(labels) == len(target) and labels < set(table.parts[0].names)
        )
    return {name: name for name in _names(table, target)} if named else table.attach(target, "y")


def _single(table: Table, value: Any, role: str) -> str | None:
    if value is None:
        return None
    keys = [table.name(value)] if _is_name(value) else list(table.attach(value, role))
    if len(keys) != 1:
        raise DataError(f"{role} must have one value for each row, not {len(keys)}")
    return keys[0]


def _passed_again(table: Table) -> list[str]:
    """Columns that were also passed as values, as in `weights=frame.w` or `frame.y.to_numpy()`.

    Such values are a view of a column, or have its name and its first rows.
    """
    own = [name for name, count in Counter(table.parts[0].names).items() if count == 1]
    own = [name for name in own if name in table.attached.values() or not table.from_files]
    if not (table.attached and own and (batch := _first_batch(table, [*table.attached, *own]))):
        return []

    def memory(name: str) -> object:
        with suppress(DataError):  # from a type that cannot be used, which is refused later
            if isinstance(values := batch.get(name, lambda values: values), np.ndarray):
                return values.ctypes.data, values.strides
        return name

    def labels(name: str, rows: int) -> list[str]:
        text = batch.get(name, lambda values: as_labels(values[:rows]))
        distinct = [by_value(label) if is_level(label, text) else "" for label in text.distinct]
        return [distinct[code] for code in text.codes]

    def same(key: str, name: str) -> bool:
        return all(labels(key, rows) == labels(name, rows) for rows in COMPARED_ROWS)

    views = set(map(memory, table.attached))
    copies = [n for key, n in table.attached.items() if n in own and same(key, n)]
    return copies + [name for name in own if memory(name) in views]


def _not_in_both(names: Sequence[str], others: Sequence[str]) -> str:
    shared = set(map(loosely, names)) & set(map(loosely, others))
    return listed(name for name in (*names, *others) if loosely(name) not in shared)


def _other_columns(table: Table, taken: set[str | None]) -> list[str]:
    def usable(part: Part) -> list[str]:
        return [n for n in part.names if n and n not in part.unlisted and not _UNNAMED.fullmatch(n)]

    first, *others = table.parts
    for part in others:
        if differing := _not_in_both(usable(first), usable(part)):
            raise DataError(
                f"{first.label} and {part.label} do not both have {differing}: "
                "list the columns to use in features"
            )
    if unnamed := [name for name in first.names if _UNNAMED.fullmatch(name) and name not in taken]:
        warn(
            f"{first.label}: left out {listed(unnamed)}, since a column with no name usually "
            "labels the rows; list it in features to use it",
            UserWarning,
        )
    return _names(table, [name for name in usable(first) if name not in taken])

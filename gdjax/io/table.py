"""Frames and files as a `Source`: choose the columns by name, then read them in blocks."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from gdjax.data.block import Column, Labels, Reading, Roles, Source, default_names, singly
from gdjax.data.hosts import Gather, alone
from gdjax.errors import DataError, warn
from gdjax.io.cells import BOOLEANS, by_value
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


def open_table(source: Any, target: Any, wanted: Roles, gather: Gather = alone) -> Source:
    """A table's complete rows, for a fit.

    The features default to the columns that have no other role. `gather` returns every host's
    value of its argument.
    """
    table = Table(source)
    roles = _choose(table, target, wanted)
    names, *others = gather(roles.features)  # host 0 gives their order and spelling
    for other in others:
        if differing := _not_in_both(names, other):
            raise DataError(f"not every host has {differing}: list the columns to use in features")
    named = [name for name in names if table.name(name) in roles.categorical]
    always = list(roles.targets) if wanted.labels == "always" else []
    used = (*names, *roles.targets, roles.weights, roles.offset)
    table.use([name for name in used if name and name not in (*named, *always)])
    marks = filter(None, gather(table.dialect.reading.decimal))  # any host's files may show it
    table.dialect.reading.decimal = next(marks, None)
    unlisted = set(names if wanted.features is None else ())
    found = find_columns(table, [*names, *roles.targets], [*named, *always], unlisted, gather)
    columns, targets = found[: len(names)], _as_targets(found[len(names) :], wanted.labels)
    first = next((column for column in columns if column.kind == "category"), None)
    if not wanted.intercept:  # the first category's indicators take the intercept's place
        columns = tuple(replace(c, reference=False) if c is first else c for c in columns)
    groups = tuple(Column(name, "category") for name in roles.groups)
    encoding = Encoding(
        columns, targets, roles.weights, groups, "error", wanted.domain, roles.offset
    )
    encoding = with_levels(table, encoding, Named(named, unlisted, wanted.labels), gather)
    reading = table.dialect.reading
    reading.offset = roles.offset in table.attached or roles.offset or False
    reading.classes = [label for c in encoding.classes for label in _as_classes(c.levels)]
    return _rows(table, encoding, roles.targets)


def open_like(
    source: Any,
    columns: tuple[Column, ...],
    reading: Reading,
    target: Any,
    wanted: Roles,
    unseen: Literal["error", "nan", "skip"] = "error",
) -> Source:
    """A table as the columns of an earlier fit.

    With a target, rows that cannot be used are left out and counted. With none, they stay, as
    rows of NaN. `unseen` says whether a new category is an error or makes its row unusable.
    """
    if unseen not in ("error", "nan", "skip"):
        raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
    table = Table(source, reading)
    targets = {} if target is None else _targets(table, target)
    weights = _single(table, wanted.weights, "weights")
    offset = _single(table, wanted.offset, "offset")
    columns = singly(columns)
    names = [column.name for column in columns]
    others = [name for name in table.parts[0].names if name not in (*targets, weights, offset)]
    if names == default_names("x", len(others)) and others == list(map(str, range(len(others)))):
        columns = tuple(map(Column, others))  # neither side has names, so positions match
    for column in columns:
        table.name(column.name)
    numeric = [column.name for column in columns if column.kind != "category"]
    numeric += [] if reading.classes else targets
    table.use([name for name in (*numeric, weights, offset) if name])
    batch = _first_batch(table, list(targets)) if targets else None
    found = [Column(name, (batch and batch.kind(name)) or "number") for name in targets]
    if reading.classes and (wanted.labels == "always" or any(c.kind == "category" for c in found)):
        levels = tuple(str(c).lower() if isinstance(c, bool) else str(c) for c in reading.classes)
        found = [Column(name, "category", levels) for name in targets]
    as_targets = _as_targets(found, wanted.labels if reading.classes else "never")
    table.dialect.reading.offset, table.dialect.reading.classes = bool(offset), reading.classes
    encoding = Encoding(columns, as_targets, weights, (), unseen, wanted.domain, offset)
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
    first, second = (*(column.levels for column in encoding.groups), (), ())[:2]
    return Source(
        read,
        encoding.columns,
        tuple(targets.values()),
        first,
        read.left_out,
        table.dialect.reading,
        second_groups=second,
    )


def _as_targets(columns: Sequence[Column], labels: Labels) -> tuple[Column, ...]:
    """A target is a duration, a category if the loss takes labels, or else a number."""
    labelled = labels != "never" and len(columns) == 1
    kept = ("duration", "category") if labelled else ("duration",)
    return tuple(c if c.kind in kept else Column(c.name) for c in columns)


def _as_classes(levels: Sequence[str]) -> Sequence[Any]:
    """Levels are text. Those that spell numbers or booleans become such again."""
    if all(level in BOOLEANS for level in levels):
        return [bool(BOOLEANS[level]) for level in levels]
    for kind in (int, float):
        with suppress(ValueError):
            numbers = list(map(kind, levels))
            spelt = [str(number).removesuffix(".0") for number in numbers]
            if spelt == list(levels) and all(map(math.isfinite, numbers)):
                return numbers
    return levels


def _first_batch(table: Table, names: Sequence[str]) -> Batch | None:
    with closing(table.batches(names, nested=True)) as batches:
        return next(batches, None)


class _Chosen(NamedTuple):
    """The columns that fill the roles."""

    features: list[str]
    categorical: list[str]
    targets: dict[str, str]  # the name of each, by its key in a batch
    weights: str | None
    offset: str | None
    groups: list[str]


def _choose(table: Table, target: Any, wanted: Roles) -> _Chosen:
    features, categorical = wanted.features, wanted.categorical
    if target is None:
        columns = listed(filter(None, table.parts[0].names), 12)
        raise DataError(f"name the target, the column to predict: {table.label} has {columns}")
    targets = _targets(table, target)
    weights = _single(table, wanted.weights, "weights")
    offset = _single(table, wanted.offset, "offset")
    ways = zip(wanted.groups, ("groups", "second groups"), strict=False)
    groups = [str(_single(table, values, role)) for values, role in ways]
    if features is None:
        features = _other_columns(
            table, {*targets, weights, offset, *groups, *_passed_again(table)}
        )
    else:
        features = _names(table, features)
    categorical = [] if categorical is None else _names(table, categorical)
    for name in set(features) & set(targets):
        raise DataError(f"{name!r} is both the target and a feature")
    for name in set(categorical) - set(features):
        raise DataError(f"{name!r} is named in categorical, but is not a feature")
    return _Chosen(features, categorical, targets, weights, offset, groups)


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

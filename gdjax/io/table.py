"""Frames and files as a `Source`: choose the columns by name, then read them in blocks."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from gdjax.data.block import Column, Domain, Labels, Reading, Roles, Source, default_names, singly
from gdjax.data.hosts import Gather, alone
from gdjax.errors import DataError
from gdjax.io.cells import BOOLEANS
from gdjax.io.choose import Chosen, choose, choose_one, choose_targets, first_batch, on_every_host
from gdjax.io.encode import BlockReader, Encoding, Unseen
from gdjax.io.file import File
from gdjax.io.frames import is_frame
from gdjax.io.scan import Table
from gdjax.io.schema import Named, find_columns, with_levels
from gdjax.io.values import as_text


def is_table(source: object) -> bool:
    """Whether a source is a frame, or names one or more files."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(item, str | os.PathLike) for item in source)
    return isinstance(source, str | os.PathLike | File) or is_frame(source)


def open_table(source: Any, target: Any, wanted: Roles, gather: Gather = alone) -> Source:
    """A table's complete rows, for a fit. `gather` returns every host's value of its argument."""
    table = Table(source)
    roles = choose(table, target, wanted)
    names = on_every_host(roles.features, gather)
    categorical = [name for name in names if table.name(name) in roles.categorical]
    named = Named(categorical, set(names if wanted.features is None else ()), wanted.labels)
    always = list(roles.targets) if wanted.labels == "always" else []
    found = settled_columns(
        table, [*names, *roles.targets], [*categorical, *always], named.unlisted, roles, gather
    )
    columns, targets = found[: len(names)], found[len(names) :]
    first = next((column for column in columns if column.kind == "category"), None)
    if not wanted.intercept:  # the first category's indicators take the intercept's place
        columns = tuple(replace(c, reference=False) if c is first else c for c in columns)
    encoding = new_encoding(table, columns, targets, roles, wanted.domain, named, gather)
    return rows_of(table, encoding, roles.targets)


def settled_columns(
    table: Table,
    names: Sequence[str],
    categorical: Collection[str],
    unlisted: Collection[str],
    roles: Chosen,
    gather: Gather,
) -> tuple[Column, ...]:
    """Settle the decimal mark, and then find what the named columns hold."""
    used = (*names, roles.weights, roles.offset)
    table.use([name for name in used if name and name not in categorical])
    marks = filter(None, gather(table.dialect.reading.decimal))  # any host's files may show it
    table.dialect.reading.decimal = next(marks, None)
    return find_columns(table, names, categorical, unlisted, gather)


def new_encoding(
    table: Table,
    columns: tuple[Column, ...],
    targets: Sequence[Column],
    roles: Chosen,
    domain: Domain,
    named: Named,
    gather: Gather,
) -> Encoding:
    """With the levels of its categories, groups and classes."""
    groups = tuple(Column(name, "category") for name in roles.groups)
    targets = _as_targets(targets, named.labels)
    encoding = Encoding(columns, targets, roles.weights, groups, "error", domain, roles.offset)
    encoding = with_levels(table, encoding, named, gather)
    reading = table.dialect.reading
    reading.offset = roles.offset in table.attached or roles.offset or False
    reading.classes = [label for c in encoding.classes for label in _as_classes(c.levels)]
    return encoding


def open_like(
    source: Any,
    columns: tuple[Column, ...],
    reading: Reading,
    target: Any,
    wanted: Roles,
    unseen: Unseen = "error",
) -> Source:
    """A table as the columns of an earlier fit.

    With a target, rows that cannot be used are left out and counted. With none, they stay, as
    rows of NaN. `unseen` says whether a new category is an error or makes its row unusable.
    """
    table = Table(source, reading)
    return rows_of(table, *encoding_like(table, columns, reading, target, wanted, unseen))


def encoding_like(
    table: Table,
    columns: tuple[Column, ...],
    reading: Reading,
    target: Any,
    wanted: Roles,
    unseen: Unseen,
) -> tuple[Encoding, dict[str, str]]:
    """With the name of each target, by its key in a batch."""
    if unseen not in ("error", "nan", "skip"):
        raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
    targets = {} if target is None else choose_targets(table, target)
    weights = choose_one(table, wanted.weights, "weights")
    offset = choose_one(table, wanted.offset, "offset")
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
    batch = first_batch(table, list(targets)) if targets else None
    found = [Column(name, (batch and batch.kind(name)) or "number") for name in targets]
    if reading.classes and (wanted.labels == "always" or any(c.kind == "category" for c in found)):
        levels = tuple(str(c).lower() if isinstance(c, bool) else str(c) for c in reading.classes)
        found = [Column(name, "category", levels) for name in targets]
    as_targets = _as_targets(found, wanted.labels if reading.classes else "never")
    table.dialect.reading.offset, table.dialect.reading.classes = bool(offset), reading.classes
    return Encoding(columns, as_targets, weights, (), unseen, wanted.domain, offset), targets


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


def rows_of(table: Table, encoding: Encoding, targets: dict[str, str]) -> Source:
    read = BlockReader(table, encoding)
    first, second = (*(column.levels for column in encoding.groups), (), ())[:2]
    return Source(
        read,
        encoding.layout.columns if encoding.layout else encoding.columns,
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

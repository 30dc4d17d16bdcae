"""Find what each column holds and the levels of each category, alike on every host."""

import re
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import EPS
from gdjax.data.block import Column, Kind, Labels
from gdjax.data.hosts import Gather
from gdjax.data.labels import check_classes
from gdjax.data.threads import prefetch
from gdjax.errors import DataError
from gdjax.io import cells
from gdjax.io.encode import Encoding
from gdjax.io.parts import Batch, listed
from gdjax.io.scan import Table
from gdjax.io.values import Text, Values, as_labels, is_level, kind_of

MOST_LEVELS = 1_000  # for a column that is a feature only by default
MOST_NAMED_LEVELS = 10**7  # for one that is listed in `features` or `categorical`
FEW_LEVELS = 20  # so few are categories, however few rows each has
_LEAVE_OUT = "leave it out by listing the other columns in features"

_Kinds: TypeAlias = dict[str, tuple[Kind | None, float]]  # with the spacing of the stored type
_Levels: TypeAlias = dict[str, list[str]]


def find_columns(
    table: Table,
    names: Sequence[str],
    categorical: Collection[str],
    unlisted: Collection[str],
    gather: Gather,
) -> tuple[Column, ...]:
    """The columns, without levels. The `unlisted` ones are features only by default."""
    hosts = gather(
        _find_kinds(table, [name for name in names if name not in categorical], unlisted)
    )
    return tuple(
        Column(name, "category") if name in categorical else _agree(name, hosts, table.label)
        for name in names
    )


def _find_kinds(table: Table, names: Sequence[str], unlisted: Collection[str]) -> _Kinds:
    """Each column's kind and spacing, from the first batch in which it has a value.

    A column with no values has the kind None. A table with no rows has no entries.
    """
    found: _Kinds = {}
    with closing(table.batches(names)) as batches:
        for batch in batches:
            for name in names:
                if name not in found or found[name][0] is None:
                    found[name] = (batch.kind(name), batch.get(name, _spacing))
                    if name in unlisted and found[name][0] == "number":
                        _refuse_row_numbers(batch, name)
            if all(kind for kind, _ in found.values()):
                break
    return found


def _spacing(values: Values) -> float:
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.itemsize < 8:
        return float(np.finfo(values.dtype).eps)
    return EPS


def _refuse_row_numbers(batch: Batch, name: str) -> None:
    if re.fullmatch(r"(?i:(.*[_ .])?id)|.*[a-z]I[dD]", name) and batch.rows > 2:
        values = batch.numbers(name)
        if (values == np.round(values)).all() and len(np.unique(values)) == batch.rows:
            raise DataError(
                f"{batch.label}: column {name!r} looks like an identifier, with a whole number of "
                f"its own in each row: {_LEAVE_OUT}, or list it there to use it"
            )


def _agree(name: str, hosts: Sequence[_Kinds], label: str) -> Column:
    seen = [host[name] for host in hosts if name in host]
    if not seen:
        raise DataError(f"{label} has no rows")
    kinds = sorted({kind for kind, _ in seen if kind})
    if not kinds:
        raise DataError(f"{label}: column {name!r} has no values, so no row is complete")
    if kinds == ["boolean", "number"]:  # booleans with gaps are read as numbers
        kinds = ["number"]
    if len(kinds) > 1:
        raise DataError(f"the hosts differ on what column {name!r} holds: {listed(kinds)}")
    return Column(name, kinds[0], eps=max(eps for _, eps in seen))


class Named(NamedTuple):
    """What the user has said of columns."""

    categorical: Collection[str]
    unlisted: Collection[str]  # features only by default
    labels: Labels = "never"


def with_levels(table: Table, encoding: Encoding, named: Named, gather: Gather) -> Encoding:
    """Fill in the levels of the categories and groups, from one pass over the complete rows."""
    if not encoding.labelled:
        return encoding
    hosts = gather(_find_levels(table, encoding, named))
    rows = sum(count for count, _, _ in hosts)
    if not rows:
        raise DataError(f"{table.label} has no rows with a value in every used column")

    def filled(column: Column) -> Column:
        levels = sorted({level for _, found, _ in hosts for level in found[column.name]})
        declared = dict.fromkeys(level for _, _, orders in hosts for level in orders[column.name])
        if declared.keys() >= set(levels):
            levels = list(filter(set(levels).__contains__, declared))
        elif all(cells.NUMBER.fullmatch(level.replace(",", ".")) for level in levels):
            levels.sort(key=lambda level: Decimal(level.replace(",", ".")))
        return replace(column, levels=tuple(levels))

    columns = tuple(filled(c) if c.kind == "category" else c for c in encoding.columns)
    for column in columns:
        _check_levels(column.name, len(column.levels), rows, named, table.label)
    targets = tuple(map(filled, encoding.classes)) or encoding.targets
    for column in targets[: len(encoding.classes)]:
        check_classes(column.levels, named.labels, rows, column.name.strip("<>"))
    groups = tuple(map(filled, encoding.groups))
    return replace(encoding, columns=columns, targets=targets, groups=groups)


def _check_levels(
    name: str, levels: int, rows: int, named: Named, label: str, final: bool = True
) -> None:
    problem = f"{label}: column {name!r} has {levels:,} different values in {rows:,} rows"
    if levels > MOST_NAMED_LEVELS:
        raise DataError(f"{problem}, and a category can have {MOST_NAMED_LEVELS:,}")
    unique = final and (levels == rows > 2 or levels > max(FEW_LEVELS, rows / 2))
    if name not in named.categorical and (
        unique or (name in named.unlisted and levels > MOST_LEVELS)
    ):
        raise DataError(
            f"{problem}, so it looks like an identifier: {_LEAVE_OUT}, "
            "or name it in categorical if these are categories"
        )


def _find_levels(table: Table, encoding: Encoding, named: Named) -> tuple[int, _Levels, _Levels]:
    """The number of complete rows, the levels in them, and the order that a type declares."""
    features = {column.name for column in encoding.columns if column.kind == "category"}
    levels: dict[str, set[str]] = {column.name: set() for column in encoding.labelled}
    orders: dict[str, dict[str, None]] = {name: {} for name in levels}
    typed = set[str]()  # the columns that are not from text files

    def in_batch(batch: Batch) -> tuple[int, dict[str, tuple[Text, list[str]]]]:
        complete = ~encoding.numbers(batch)[1]
        texts = {name: batch.get(name, as_labels) for name in levels}
        for text in texts.values():
            complete &= np.array([is_level(label, text) for label in text.distinct])[text.codes]
        found = {}
        for name, text in texts.items():
            used = np.flatnonzero(np.bincount(text.codes[complete]))
            found[name] = text, [text.distinct[code] for code in used]
            # Numbers may start only after the batch that gave the column its kind.
            guessed = name in features and name not in named.categorical
            if guessed and len(used) > FEW_LEVELS and kind_of(text) == "number":
                raise DataError(
                    f"{batch.label}: column {name!r} has words at first, but numbers by row "
                    f"{batch.start + batch.rows - 1}: correct the words, or name it in categorical"
                )
        return int(complete.sum()), found

    rows = 0
    with closing(prefetch(in_batch, encoding.batches(table))) as batches:
        for count, found in batches:
            rows += count
            for name, (text, labels) in found.items():
                levels[name].update(map(cells.plain_spaces, labels))
                if text.origin != "file":
                    typed.add(name)
                if text.origin == "ordered":
                    orders[name] |= dict.fromkeys(map(cells.plain_spaces, text.distinct))
                if name in features:
                    _check_levels(name, len(levels[name]), rows, named, table.label, False)

    for name in levels.keys() - typed:
        if all(map(cells.is_value, levels[name])):
            levels[name] = set(map(cells.as_level, levels[name]))
    return rows, {n: list(s) for n, s in levels.items()}, {n: list(o) for n, o in orders.items()}

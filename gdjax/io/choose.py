"""Which columns of a table are the target, the features, the weights and so on."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gdjax.data.block import Roles
from gdjax.data.hosts import Gather
from gdjax.errors import DataError, warn
from gdjax.io.cells import by_value
from gdjax.io.parts import Batch, Part, listed, loosely
from gdjax.io.scan import Table
from gdjax.io.values import as_labels, is_level

COMPARED_ROWS = (16, 10_000)  # to tell a column from another of the same name: quickly, and surely
_UNNAMED = re.compile(r"Unnamed: \d+")


def first_batch(table: Table, names: Sequence[str]) -> Batch | None:
    with closing(table.batches(names, nested=True)) as batches:
        return next(batches, None)


class Chosen(NamedTuple):
    """The columns that fill the roles."""

    features: list[str]
    categorical: list[str]
    targets: dict[str, str]  # the name of each, by its key in a batch
    weights: str | None
    offset: str | None
    groups: list[str]


def choose(table: Table, target: Any, wanted: Roles, spent: Sequence[str] = ()) -> Chosen:
    """The features default to the columns that have no other role, and are not `spent`."""
    features, categorical = wanted.features, wanted.categorical
    if target is None:
        columns = listed(filter(None, table.parts[0].names), 12)
        raise DataError(f"name the target, the column to predict: {table.label} has {columns}")
    targets = choose_targets(table, target)
    weights = choose_one(table, wanted.weights, "weights")
    offset = choose_one(table, wanted.offset, "offset")
    ways = zip(wanted.groups, ("groups", "second groups"), strict=False)
    groups = [str(choose_one(table, values, role)) for values, role in ways]
    if features is None:
        features = _other_columns(
            table, {*targets, weights, offset, *groups, *spent, *_passed_again(table)}
        )
    else:
        features = choose_names(table, features)
    categorical = [] if categorical is None else choose_names(table, categorical)
    for name in set(features) & set(targets):
        raise DataError(f"{name!r} is both the target and a feature")
    for name in set(categorical) - set(features):
        raise DataError(f"{name!r} is named in categorical, but is not a feature")
    return Chosen(features, categorical, targets, weights, offset, groups)


def _is_name(value: object) -> bool:
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def choose_names(table: Table, names: Any) -> list[str]:
    found = [table.name(name) for name in ([names] if _is_name(names) else names)]
    for name, count in Counter(found).items():
        if count > 1:
            raise DataError(f"the column {name!r} is listed {count} times")
    return found


def choose_targets(table: Table, target: Any) -> dict[str, str]:
    named = _is_name(target)
    if isinstance(target, list | tuple) and target and all(map(_is_name, target)):
        # Whole numbers are values, unless each names a column of its own and some are left.
        labels = set(map(str, target))
        named = any(isinstance(name, str) for name in target) or (
            len(labels) == len(target) and labels < set(table.parts[0].names)
        )
    return (
        {name: name for name in choose_names(table, target)} if named else table.attach(target, "y")
    )


def choose_one(table: Table, value: Any, role: str) -> str | None:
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
    if not (table.attached and own and (batch := first_batch(table, [*table.attached, *own]))):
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


def on_every_host(features: list[str], gather: Gather) -> list[str]:
    """In host 0's order and spelling."""
    names, *others = gather(features)
    for other in others:
        if differing := _not_in_both(names, other):
            raise DataError(f"not every host has {differing}: list the columns to use in features")
    return list(names)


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
    return choose_names(table, [name for name in usable(first) if name not in taken])

"""Telling the kinds of source apart."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from gdjax.data.arrays import open_arrays
from gdjax.data.batches import open_batches
from gdjax.data.block import Column, Reading, Roles, Source, default_names, names_in
from gdjax.data.hosts import Gather, alone
from gdjax.data.offsets import is_constant, with_constant
from gdjax.errors import DataError
from gdjax.io.formula.source import open_formula, open_formula_like
from gdjax.io.frames import check_indexes
from gdjax.io.libsvm import libsvm_paths, read_libsvm
from gdjax.io.table import is_table, open_like, open_table

_NO_BATCHES = "there are no rows: the function yielded no batches"
_YIELD = "with a function as X, yield (X, y) or (X, y, weights) or (X, y, weights, offset)"


def open_source(X: Any, y: Any, roles: Roles, gather: Gather = alone) -> Source:
    """The rows of a fit, from anything that `fit` takes as X."""
    if is_constant(roles.offset):
        return with_constant(open_source(X, y, roles._replace(offset=None), gather), roles.offset)
    beside = (roles.weights, roles.offset, *roles.groups)
    _check_indexes(X, y, roles)
    by_name = any(part is not None for part in (roles.features, roles.categorical, roles.formula))
    if paths := libsvm_paths(X):
        if y is not None or by_name:
            raise DataError(
                f"{paths[0]} holds its own target, and has no columns to choose by name"
            )
        X, y, read = read_libsvm(paths, roles.domain, gather, Reading())
        rows = open_source(X, y, roles, gather)
        return replace(rows, reading=replace(rows.reading, first_index=read.first_index))
    if is_table(X) and roles.formula is not None:
        return open_formula(X, y, roles, gather)
    if is_table(X):
        return open_table(X, y, roles, gather)
    if by_name or str in map(type, (y, *beside)):
        raise DataError("only a data frame or a file has columns to choose by name")
    if callable(X):
        if any(part is not None for part in (y, *beside)):
            raise DataError(_YIELD + " and no labels")
        rows = open_batches(X, roles.labels, [], gather)
    elif isinstance(X, Iterator):
        raise DataError("X is an iterator, which can be read once: pass a function that makes it")
    elif y is None:
        raise DataError("y is missing: an array X needs an array of targets")
    else:
        rows = open_arrays(X, y, roles, [], gather)
    rows = _agreed(rows, gather)
    if not rows.targets:
        raise DataError("y has no columns")
    return rows


def _agreed(rows: Source, gather: Gather) -> Source:
    """The same columns on every host, with the coarsest rounding that any of them has."""
    shares = [share for share in gather((rows.columns, rows.targets), "columns") if any(share)]
    if not shares:
        raise DataError(_NO_BATCHES)
    columns, targets = max(shares, key=lambda share: [column.eps for column in share[0][:1]])
    for theirs, their_targets in shares:
        if theirs is not columns and (names_in(theirs), their_targets) != (
            names_in(columns),
            targets,
        ):
            raise DataError(
                f"the hosts differ in their columns: one has {list(names_in(columns))!r:.200} and "
                f"{len(targets)} of y, another {list(names_in(theirs))!r:.200} and "
                f"{len(their_targets)}"
            )
    return replace(rows, columns=columns, targets=targets)


def _check_indexes(X: Any, y: Any, roles: Roles) -> None:
    check_indexes(X, y=y, weights=roles.weights, offset=roles.offset)
    for labels in roles.groups:
        check_indexes(X, groups=labels)


def open_as(
    X: Any,
    columns: tuple[Column, ...],
    reading: Reading,
    y: Any,
    roles: Roles,
    unseen: Literal["error", "nan", "skip"] = "error",
) -> Source:
    """Rows with the columns of an earlier fit: by name from a table, by position otherwise."""
    if is_constant(constant := roles.offset):
        rest = replace(reading, offset=False), y, roles._replace(offset=None), unseen
        return with_constant(open_as(X, columns, *rest), constant)
    if roles.offset is None and isinstance(reading.offset, str) and is_table(X):
        roles = roles._replace(offset=reading.offset)
    rows = _open_as(X, columns, reading, y, roles, unseen)
    if reading.offset and not rows.reading.offset:
        raise DataError(
            "the model was fitted with an offset: give these rows theirs with offset=, or use "
            "offset=0 for none"
        )
    return rows


def _open_as(
    X: Any,
    columns: tuple[Column, ...],
    reading: Reading,
    y: Any,
    roles: Roles,
    unseen: Literal["error", "nan", "skip"],
) -> Source:
    _check_indexes(X, y, roles)
    if reading.formula:
        return open_formula_like(X, reading, y, roles, unseen)
    inputs = sum(column.width for column in columns)
    if paths := libsvm_paths(X):
        X, own, _ = read_libsvm(paths, roles.domain, alone, reading, inputs)
        y = own if isinstance(y, list) and y == ["y"] else y
    if is_table(X):
        return open_like(X, columns, reading, y, roles, unseen)
    roles = roles if reading.classes else roles._replace(labels="never")
    if not callable(X):
        rows = open_arrays(X, y, roles, reading.classes, alone)
    elif roles.weights is None and roles.offset is None:
        rows = open_batches(X, roles.labels, reading.classes, alone)
    else:
        raise DataError(_YIELD)
    if callable(X) and not rows.columns:
        raise DataError(_NO_BATCHES)
    if rows.inputs != inputs:
        hint = "; one row has shape (1, n)" if rows.inputs == 1 else ""
        raise DataError(f"the model has {inputs} input columns, but X has {rows.inputs}{hint}")
    if callable(X) and rows.names not in (names_in(columns), tuple(default_names("x", inputs))):
        expected = list(names_in(columns))
        raise DataError(f"the batches must have the model's columns in order: {expected!r:.200}")
    return rows

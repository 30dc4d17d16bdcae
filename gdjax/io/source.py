"""Telling the kinds of source apart."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from gdjax.data.arrays import open_arrays
from gdjax.data.batches import open_batches
from gdjax.data.block import ANY_NUMBER, Column, Domain, Reading, Source, default_names, names_in
from gdjax.data.hosts import Gather, alone
from gdjax.errors import DataError
from gdjax.io.frames import check_indexes
from gdjax.io.libsvm import libsvm_paths, read_libsvm
from gdjax.io.table import is_table, open_like, open_table

_NO_BATCHES = "there are no rows: the function yielded no batches"


def open_source(
    X: Any,
    y: Any,
    features: Any = None,
    categorical: Any = None,
    weights: Any = None,
    groups: Any = None,
    gather: Gather = alone,
    domain: Domain = ANY_NUMBER,
    intercept: bool = True,
) -> Source:
    """The rows of a fit, from anything that `fit` takes as X."""
    check_indexes(X, y=y, weights=weights, groups=groups)
    if paths := libsvm_paths(X):
        if not (y is None and features is None and categorical is None):
            raise DataError(
                f"{paths[0]} holds its own target, and has no columns to choose by name"
            )
        X, y, read = read_libsvm(paths, domain, gather, Reading())
        return replace(open_source(X, y, None, None, weights, groups, gather), reading=read)
    if is_table(X):
        return open_table(X, y, features, categorical, weights, groups, gather, domain, intercept)
    if features is not None or categorical is not None or str in map(type, (y, weights, groups)):
        raise DataError("only a data frame or a file has columns to choose by name")
    if callable(X):
        if not (y is None and weights is None and groups is None):
            raise DataError("with a function as X, yield (X, y) or (X, y, weights) and no labels")
        rows = open_batches(X, gather)
    elif isinstance(X, Iterator):
        raise DataError("X is an iterator, which can be read once: pass a function that makes it")
    elif y is None:
        raise DataError("y is missing: an array X needs an array of targets")
    else:
        rows = open_arrays(X, y, weights, groups, gather)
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


def open_as(
    X: Any,
    columns: tuple[Column, ...],
    reading: Reading,
    y: Any = None,
    weights: Any = None,
    unseen: Literal["error", "nan", "skip"] = "error",
    domain: Domain = ANY_NUMBER,
) -> Source:
    """Rows with the columns of an earlier fit: by name from a table, by position otherwise."""
    check_indexes(X, y=y, weights=weights)
    inputs = sum(column.width for column in columns)
    if paths := libsvm_paths(X):
        X, own, _ = read_libsvm(paths, domain, alone, reading, inputs)
        y = own if isinstance(y, list) and y == ["y"] else y
    if is_table(X):
        return open_like(X, columns, reading, y, weights, unseen, domain)
    rows = open_batches(X, alone) if callable(X) else open_arrays(X, y, weights, None, alone)
    if callable(X) and not rows.columns:
        raise DataError(_NO_BATCHES)
    if rows.inputs != inputs:
        hint = "; one row has shape (1, n)" if rows.inputs == 1 else ""
        raise DataError(f"the model has {inputs} input columns, but X has {rows.inputs}{hint}")
    if callable(X) and rows.names not in (names_in(columns), tuple(default_names("x", inputs))):
        expected = list(names_in(columns))
        raise DataError(f"the batches must have the model's columns in order: {expected!r:.200}")
    return rows

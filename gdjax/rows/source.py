"""Telling the kinds of source apart."""

from collections.abc import Iterator
from typing import Any, Literal

from gdjax.errors import DataError
from gdjax.rows.arrays import open_arrays, open_batches
from gdjax.rows.block import Column, Rows
from gdjax.rows.hosts import Gather, alone
from gdjax.rows.table import is_table, open_like, open_table


def open_source(
    X: Any,
    y: Any,
    features: Any = None,
    categorical: Any = None,
    weights: Any = None,
    groups: Any = None,
    gather: Gather = alone,
) -> Rows:
    """The rows of a fit, from anything that `fit` takes as X."""
    if is_table(X):
        return open_table(
            X,
            y,
            features=features,
            categorical=categorical,
            weights=weights,
            groups=groups,
            gather=gather,
        )
    if features is not None or categorical is not None or str in map(type, (y, weights, groups)):
        raise DataError("only a data frame or a file has columns to choose by name")
    if callable(X):
        if not (y is None and weights is None and groups is None):
            raise DataError("with a function as X, yield (X, y) or (X, y, weights) and no labels")
        rows = open_batches(X)
    elif isinstance(X, Iterator):
        raise DataError("X is an iterator, which can be read once: pass a function that makes it")
    elif y is None:
        raise DataError("y is missing: an array X needs an array of targets")
    else:
        rows = open_arrays(X, y, weights, groups, gather)
    if not rows.targets:
        raise DataError("y has no columns")
    if len(set(shapes := gather((len(rows.columns), len(rows.targets))))) > 1:
        raise DataError(f"the hosts differ in their numbers of columns and targets: {shapes}")
    return rows


def open_as(
    X: Any,
    columns: tuple[Column, ...],
    y: Any = None,
    weights: Any = None,
    unseen: Literal["error", "nan", "skip"] = "error",
) -> Rows:
    """Rows with the columns of an earlier fit: by name from a table, by position otherwise."""
    if is_table(X):
        return open_like(X, columns, target=y, weights=weights, unseen=unseen)
    rows = open_batches(X) if callable(X) else open_arrays(X, y, weights, None, alone)
    expected = sum(len(column.names) for column in columns)
    if len(rows.columns) != expected:
        raise DataError(
            f"the model has {expected} input columns, but X has {len(rows.columns)}"
            + "; one row has shape (1, n)" * (len(rows.columns) == 1)
        )
    return rows

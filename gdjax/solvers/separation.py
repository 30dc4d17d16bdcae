"""Directions along which a likelihood's cost falls for ever, so that it has no minimum."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Array, Bools, Floats, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Column, singly
from gdjax.data.compact import Coded, Compact
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design

FIRST_TEST, TEST_EVERY = 6, 3  # in steps, while progress is slow
UNOPPOSED = 1e-20  # the share of a direction's squared moves that is put down to rounding
NAMED_SHARE = 1e-6  # of the largest term, for a term to be blamed
MOST_NAMED = 4


def is_due(steps: int) -> bool:
    return steps >= FIRST_TEST and steps % TEST_EVERY == 0


def separates(dataset: Dataset, design: Design, loss: Loss, directions: Floats) -> Bools:
    """Whether every row's loss falls for ever, or stays level, along each direction (p, j)."""
    sums = dataset.exact.reduce(_opposition, design, directions, domain=loss.domain)
    return np.asarray((sums.against <= UNOPPOSED * sums.moved) & (sums.moved > 0))


class _Moves(NamedTuple):
    against: Array
    moved: Array


def _opposition(
    block: Block, design: Design, directions: Array, domain: tuple[float, float]
) -> _Moves:
    """A prediction can rise for ever only where y is at its upper end, and likewise fall."""
    block = design.weighed(block)
    moves = design.values(block.X, directions, 0)
    if block.weights is not None:
        moves = moves * (block.weights != 0)[None]
    y = block.y.T
    blocked = namespace(moves).where(moves > 0, y < domain[1], y > domain[0])
    return _Moves((blocked * moves**2).sum(axis=1), (moves**2).sum(axis=1))


def explained(loss: Loss, names: Sequence[str], sizes: Floats, label: Any = None) -> str:
    """`sizes` (p,) says how far each term moves along a direction that separates the rows.

    `label` is that of a class, if only its rows are set apart.
    """
    order = np.argsort(-sizes)[:MOST_NAMED]
    leading = [j for j in order if j and sizes[j] > NAMED_SHARE * sizes.max()]
    if not leading:
        return f"the {loss.name} cost has no minimum: every y is the same"
    what, remedy = "the data", "Add"
    if label is not None:
        what, remedy = f"class {label!r}", "Leave out the rows of that class, or add"
    return (
        f"the {loss.name} cost has no minimum: {what} is separable by "
        f"{', '.join(repr(names[j]) for j in leading)}, so θ would grow for ever. {remedy} a "
        "penalty such as l2=1e-4"
    )


def level_at_fault(dataset: Dataset, design: Design, loss: Loss) -> str | None:
    """Which rows to leave out, if a level of a category or of a 0/1 column separates the data."""
    classes = dataset.source.reading.classes
    outcomes = len(classes) if loss.per_class else 3
    counts = dataset.total(dataset.scan(partial(_tally, loss=loss, outcomes=outcomes)))
    found = []
    for where, rows in _levels(dataset.source.columns, design, counts):
        if not rows.any():
            continue
        if loss.per_class and not rows.all():
            found.append((where, rows.sum(), f"none is of class {classes[rows.argmin()]!r}"))
        elif not loss.per_class and rows[:2].max() == rows.sum():
            value = loss.domain[rows.argmax()]
            same = repr(classes[int(value)]) if classes else f"{value:g}"
            found.append((where, rows.sum(), f"y is always {same}"))
    if not found or sum(count for _, count, _ in found) >= counts[-1, :-1].sum():
        return None  # no rows would be left
    (where, count, fault), *others = found
    more = "; ".join(where for where, _, _ in others[:MOST_NAMED])
    more += f"; and {len(others) - MOST_NAMED:,} more" if len(others) > MOST_NAMED else ""
    return (
        f"the {loss.name} cost has no minimum: the data is separable, since in the {count:,.0f} "
        f"rows where {where}, {fault}. Leave those rows out"
        + (f" (and those where {more})" if others else "")
        + ", or add a penalty such as l2=1e-4"
    )


def _tally(block: Block, loss: Loss, outcomes: int) -> Floats:
    """For each column of X and last for all rows, how many of each outcome have a 1 there.

    The last entry counts values other than 0 and 1. A number's outcomes are low, high and other.
    """
    from scipy import sparse

    block = block if block.weights is None else block.take(block.weights != 0)
    y, X, (low, high) = np.asarray(block.y[:, 0]), block.X, loss.domain
    codes = y.astype(int) if loss.per_class else np.select([y == low, y == high], [0, 1], 2)
    marks = sparse.csr_array((np.ones(len(y)), (np.arange(len(y)), codes)), (len(y), outcomes + 1))
    dense = X.dense_columns if isinstance(X, Coded) else ()
    parts: Any = X.split(dense) if isinstance(X, Compact) else (X,)
    parts = [a.as_scipy() if isinstance(a, Compact) else sparse.csr_array(1.0 * a) for a in parts]
    matrix = sparse.hstack([*parts, sparse.csr_array(np.ones((len(y), 1)))], format="csr")
    counts = (matrix.T @ marks).toarray()
    counts[:, -1] = np.bincount(matrix.indices, ~np.isin(matrix.data, (0, 1)), len(counts))
    order = np.append(dense, np.delete(np.arange(len(counts)), dense))
    return np.asarray(counts[order.argsort()])


def _levels(
    columns: Sequence[Column], design: Design, counts: Floats
) -> Iterator[tuple[str, Floats]]:
    """For each level that the model can single out, its words and its rows of each outcome."""
    usable, at, total = design.terms.linear & (counts[:-1, -1] == 0), 0, counts[-1, :-1]
    for column in singly(columns):
        own, at = slice(at, at + column.width), at + column.width
        rows, category = counts[own, :-1], column.kind == "category"
        if not usable[own].all():
            continue
        levels = list(map(repr, column.levels)) if category else ["0", "1"]
        if column.reference and design.intercept:
            yield f"{column.name!r} is {levels[0]}", total - rows.sum(axis=0)
        for level, each in zip(levels[int(column.reference) :], rows, strict=False):
            yield f"{column.name!r} is {level}", each

"""Summaries of all of a column's values, in a fixed amount of memory.

Each is made of every batch and then merged, so the cuts between batches and hosts do not matter.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gdjax.arrays import Bools, Floats, Ints

T = TypeVar("T")
MOST_TALLIED = 2**16  # distinct values; a column with more takes a second pass for its quantiles


class Summary(NamedTuple):
    """What is wanted of one pass."""

    of: Callable[[Floats], Any]  # a batch's finite values, of which there is at least one
    merge: Callable[[Any, Any], Any]


# It yields a Summary for each pass that it needs, and is sent that summary of all the values.
Learner: TypeAlias = Generator[Summary, Any, T]


class Points(NamedTuple):
    """Distinct values in order, with how often each occurs."""

    values: Floats
    counts: Floats


def _counted(values: Floats, counts: Floats | None = None) -> Points:
    if counts is None:
        values, times = np.unique(values + 0.0, return_counts=True)  # the sum turns −0 into 0
        return Points(values, times.astype(float))
    order = np.argsort(values, kind="stable")  # quick on runs that are in order already
    values = values[order]
    starts = np.flatnonzero(np.diff(values, prepend=-np.inf))
    return Points(values[starts], np.add.reduceat(counts[order], starts))


def _pooled(a: Points, b: Points) -> Points:
    return _counted(np.append(a.values, b.values), np.append(a.counts, b.counts))


def recurrence(points: Points, count: int) -> tuple[Floats, Floats]:
    """a and b, of bₖ₊₁pₖ₊₁ = (x − aₖ)pₖ − bₖpₖ₋₁ and p₀ = 1 / b₀, for orthonormal polynomials."""
    x, a, b = points.values, np.zeros(count), np.zeros(count)
    before, now = np.zeros(len(x)), np.sqrt(points.counts)
    for k in range(count):
        b[k] = np.sqrt(np.square(now).sum())
        now = now / b[k]
        a[k] = x[0] + ((x - x[0]) * now**2).sum()
        before, now = now, (x - a[k]) * now - b[k] * before
    return a, b


def moments(degree: int) -> Summary:
    """As `Points`: a Gauss rule, over which polynomials sum as they do over the values.

    Its degree + 1 points are exact up to the power 2·degree + 1. Fewer values stand for themselves.
    """

    def rule(points: Points) -> Points:
        if len(points.values) <= degree + 1:
            return points
        middle = np.average(points.values, weights=points.counts)
        a, b = recurrence(Points(points.values - middle, points.counts), degree + 1)
        nodes, vectors = np.linalg.eigh(np.diag(a) + np.diag(b[1:], -1))
        return Points(nodes + middle, points.counts.sum() * vectors[0] ** 2)

    return Summary(lambda x: rule(_counted(x)), lambda a, b: rule(_pooled(a, b)))


class Tally(NamedTuple):
    """The values, with as many of their last bits cleared as leaves few enough distinct ones."""

    points: Points
    cleared: int
    least: float
    greatest: float


def _coarse(x: Floats, cleared: int) -> Floats:
    """Rounded towards 0, which keeps their order."""
    return (x.view(np.int64) & np.int64(-1 << cleared)).view(np.float64) + 0.0


def _shrunk(tally: Tally, most: int) -> Tally:
    values, counts = tally.points
    if len(values) <= (MOST_TALLIED if tally.cleared else most):
        return tally
    bits, most = values.view(np.uint64), MOST_TALLIED
    cleared = int(np.partition(bits[1:] ^ bits[:-1], -most)[-most]).bit_length()
    return tally._replace(points=_counted(_coarse(values, cleared), counts), cleared=cleared)


def tallied(keep: Callable[[Floats], Bools], most: int = 0) -> Summary:
    """A `Tally` of the values that `keep` marks. It can be exact for `most`, if that is more."""
    most = max(most, MOST_TALLIED)

    def of(x: Floats) -> Tally:
        x = x[keep(x)]
        return _shrunk(Tally(_counted(x), 0, x.min(initial=np.inf), x.max(initial=-np.inf)), most)

    def merge(a: Tally, b: Tally) -> Tally:
        cleared = max(a.cleared, b.cleared)
        both = (Points(_coarse(t.points.values, cleared), t.points.counts) for t in (a, b))
        ends = min(a.least, b.least), max(a.greatest, b.greatest)
        return _shrunk(Tally(_pooled(*both), cleared, *ends), most)

    return Summary(of, merge)


def values_at(positions: Floats, tally: Tally, keep: Callable[[Floats], Bools]) -> Learner[Floats]:
    """The kept values at fractional positions in their sorted order, as `np.quantile` has them.

    While the tally is coarse, another pass tallies only the cells that hold the wanted ranks.
    """

    def within(cells: Floats, cleared: int, x: Floats) -> Bools:
        return keep(x) & np.isin(_coarse(x + 0.0, cleared), cells)

    ranks = np.append(np.floor(positions), np.ceil(positions))
    while True:
        values, counts = tally.points
        cells: Ints = np.searchsorted(counts.cumsum(), ranks, "right")
        if not (tally.cleared and len(ranks)):
            below, above = np.split(values[cells], 2)
            return np.asarray(below + (above - below) * (positions % 1))
        others = counts.copy()
        others[cells] = 0
        ranks = ranks - others.cumsum()[cells]
        tally = yield tallied(partial(within, values[cells], tally.cleared))

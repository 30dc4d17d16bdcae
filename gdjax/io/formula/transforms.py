"""Functions that learn from all the rows: splines, orthogonal polynomials, means and scales.

`learn` takes the arguments that follow the column, and returns a state of plain numbers. `apply`
takes the column and that state. Both raise ValueError for a fault.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.core.arguments import whole_number
from gdjax.io.formula.summaries import (
    Learner,
    Summary,
    moments,
    recurrence,
    tallied,
    values_at,
)

State: TypeAlias = dict[str, Any]
MOST_COLUMNS, MOST_DEGREE = 1000, 20
MOST_DISTINCT = 2**20  # beyond so many values, the knots of `cr` and `cc` count ties
EXTRAPOLATIONS = ("linear", "extend", "clip")


class Transform(NamedTuple):
    learn: Callable[..., Learner[State]]
    apply: Callable[..., Floats]  # (b,) or (b, columns)


def _count(name: str, value: Any, least: int, most: int) -> int:
    return whole_number(name, value, least, most) or least


def _learn_scale(center: Any = True, scale: Any = True, ddof: float = 1) -> Learner[State]:
    x, counts = yield moments(1)
    centre = np.average(x, weights=counts) if center is True else float(center)
    if scale is True:
        if (x == centre).all() or (center is True and len(x) == 1):
            raise ValueError("it has one value, and so no spread to divide by")
        scale = np.sqrt((counts * (x - centre) ** 2).sum() / (counts.sum() - ddof))
    return {"centre": float(centre), "scale": 1.0 if scale is False else float(scale)}


def _learn_center() -> Learner[State]:
    return _learn_scale(scale=False)


def _learn_standardize(center: Any = True, rescale: Any = True, ddof: float = 0) -> Learner[State]:
    return _learn_scale(center, rescale, ddof)


def _scaled(x: Floats, centre: float, scale: float) -> Floats:
    return (x - centre) / scale


def _learn_poly(degree: int = 1, raw: bool = False) -> Learner[State]:
    degree = _count("degree", degree, 1, MOST_DEGREE)
    if raw:
        return {"degree": degree}
    points = yield moments(degree)
    if len(points.values) <= degree:
        raise ValueError(f"degree {degree} needs more than {len(points.values)} distinct values")
    a, b = recurrence(points, degree + 1)
    return {"degree": degree, "a": a.tolist(), "b": b.tolist()}


def _polynomials(
    x: Floats, degree: int, a: Sequence[float] = (), b: Sequence[float] = ()
) -> Floats:
    """Orthonormal over the fitted rows or, with no recurrence, raw powers."""
    if not a:
        return np.array([x**power for power in range(1, min(degree, MOST_DEGREE) + 1)]).T
    rows = [np.zeros(len(x)), np.full(len(x), 1 / b[0])]
    for k in range(degree):
        rows.append(((x - a[k]) * rows[-1] - b[k] * rows[-2]) / b[k + 1])
    return np.array(rows[2:]).T


def _learn_knots(
    count: int | None, knots: Any, lower: float | None, upper: float | None, ties: bool
) -> Learner[Floats]:
    """The two bounds, and between them the given knots or `count` at even quantiles.

    Without `ties`, a value that occurs many times counts once.
    """
    if count is not None and knots is not None:
        raise ValueError("give df or knots, not both")
    low, high = -np.inf if lower is None else lower, np.inf if upper is None else upper

    def bounded(x: Floats) -> Bools:
        return (low <= x) & (x <= high)

    def inside(x: Floats) -> Bools:
        return np.asarray((least < x) & (x < greatest))

    tally = yield tallied(bounded) if ties or not count else tallied(bounded, MOST_DISTINCT)
    least, greatest = tally.least, tally.greatest
    ends = least if lower is None else lower, greatest if upper is None else upper
    if not (least <= greatest and ends[0] < ends[1]):
        raise ValueError("it needs two distinct values or more within its bounds")
    shares = np.linspace(0, 1, (count or 0) + 2)[1:-1]
    if not count:
        inner = np.sort(np.array([] if knots is None else knots, float).ravel())
    elif ties:
        inner = yield from values_at(shares * (tally.points.counts.sum() - 1), tally, bounded)
    elif not tally.cleared:
        inner = np.quantile(tally.points.values, shares)
    else:  # ties are commonest at the ends, as with amounts that are often 0
        tally = yield tallied(inside)
        inner = yield from values_at(shares * (tally.points.counts.sum() + 1) - 1, tally, inside)
    if not ((ends[0] <= inner) & (inner <= ends[1])).all():
        raise ValueError(f"the knots must lie between the bounds, {ends[0]:g} and {ends[1]:g}")
    return np.array([ends[0], *inner, ends[1]], float)


def _learn_bs(
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "linear",
) -> Learner[State]:
    degree = _count("degree", degree, 0, MOST_DEGREE)
    fewest = degree + bool(include_intercept)
    count = None if df is None else _count("df", df, max(fewest, 1), MOST_COLUMNS) - fewest
    if extrapolation not in EXTRAPOLATIONS:
        raise ValueError(f"extrapolation must be one of {EXTRAPOLATIONS}, not {extrapolation!r}")
    low, *inner, high = yield from _learn_knots(count, knots, lower_bound, upper_bound, ties=True)
    inner = [knot for knot in inner if low < knot < high]  # one on a bound adds a column of zeros
    return {
        "knots": [float(knot) for knot in (low, *inner, high)],
        "degree": degree,
        "sums_to_one": bool(include_intercept),
        "extrapolation": extrapolation,
    }


def _b_splines(
    x: Floats, knots: Sequence[float], degree: int, sums_to_one: bool, extrapolation: str
) -> Floats:
    from scipy.interpolate import BSpline

    degree = min(degree, MOST_DEGREE)
    each = np.eye(len(knots) + degree - 1)[:, 0 if sums_to_one else 1 :]
    spline = BSpline(np.pad(knots, degree, "edge"), each, degree)
    if extrapolation == "linear" and degree:
        return _straight_beyond(spline, x, knots)
    return np.asarray(spline(x if extrapolation == "extend" else x.clip(knots[0], knots[-1])))


def _straight_beyond(spline: Callable[..., Floats], x: Floats, knots: Sequence[float]) -> Floats:
    """Beyond the outer knots, it goes on along its tangent."""
    nearest = x.clip(knots[0], knots[-1])
    values, far = spline(nearest), np.flatnonzero(x != nearest)
    if len(far):
        values[far] += spline(nearest[far], 1) * (x[far] - nearest[far])[:, None]
    return values


def _learn_cubic(
    cyclic: bool,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: str | None = None,
) -> Learner[State]:
    if constraints not in (None, "center"):
        raise ValueError(f"constraints must be 'center' or left out, not {constraints!r}")
    if df is None and knots is None:
        raise ValueError("give df or knots")
    spare = cyclic + bool(constraints) - 2  # inner knots, less columns
    count = None if df is None else _count("df", df, 1 if constraints else 2, MOST_COLUMNS) + spare
    found = yield from _learn_knots(count, knots, lower_bound, upper_bound, ties=False)
    if not np.diff(found).all():
        raise ValueError(f"its knots are not distinct: {found.tolist()}")
    state: State = {"knots": found.tolist(), "cyclic": cyclic, "sums_to_one": not constraints}
    if constraints:

        def sums(x: Floats) -> Floats:
            pieces = np.array_split(x, -(-len(x) * len(found) // MOST_DISTINCT))
            return np.asarray(sum(_cubics(piece, **state).sum(axis=0) for piece in pieces))

        state["sums"] = (yield Summary(sums, np.add)).tolist()
    return state


def _cubics(
    x: Floats, knots: Sequence[float], cyclic: bool, sums_to_one: bool, sums: Sequence[float] = ()
) -> Floats:
    """Each is 1 at its own knot and 0 at the others. Given their sums, mixtures that sum to 0."""
    from scipy.interpolate import CubicSpline

    each = np.eye(len(knots) - cyclic)
    if sums:
        each = np.linalg.qr(np.array(sums)[:, None], "complete").Q[:, 1:]
    if cyclic:
        return np.asarray(CubicSpline(knots, [*each, each[0]], bc_type="periodic")(x))
    return _straight_beyond(CubicSpline(knots, each, bc_type="natural"), x, knots)


TRANSFORMS = {
    "center": Transform(_learn_center, _scaled),
    "scale": Transform(_learn_scale, _scaled),
    "standardize": Transform(_learn_standardize, _scaled),
    "poly": Transform(_learn_poly, _polynomials),
    "bs": Transform(_learn_bs, _b_splines),
    "cr": Transform(partial(_learn_cubic, False), _cubics),
    "cc": Transform(partial(_learn_cubic, True), _cubics),
}

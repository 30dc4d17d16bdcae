"""A model's prediction along one input, with the others held still."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.data.block import Block, Column, singly
from gdjax.display import printable
from gdjax.errors import DataError
from gdjax.io.cells import SECONDS_IN_A_DAY
from gdjax.io.formula.formula import formula_inputs
from gdjax.model.result import Fit
from gdjax.plot.canvas import MODEL, MOST_NAMED, Name, axes, class_name, label, legend, position
from gdjax.plot.rows import FitRows, cloud, scatter, use_dates

CURVE_POINTS = 2000  # enough for the seasons of a century
MOST_INPUTS = 10_000
MOST_LEVELS = 60


def along(
    fit: Fit,
    x: Name,
    X: Any = None,
    y: Any = None,
    *,
    span: tuple[Any, Any] | None = None,
    beyond: float = 0.1,
    at: Mapping[str, Any] | None = None,
    weights: Any = None,
    offset: Any = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """The curve along the input `x` with its 95% band, over any rows that are given.

    It covers `span`, or else the data's range and the share `beyond` of that on each side. The
    other inputs take their values in `at`, or else a typical one or their first level. Any offset
    is 0.
    """
    inputs, j = inputs_of(fit), position(target, fit.targets, "target")
    place = position(x, [column.name for column in inputs], "input")
    column, held = inputs[place], _held(fit, inputs, place, at or {})
    reach, rows = fit.model.reading.spans.get(column.name, [np.nan] * 3)[::2], None
    if X is not None and column.kind != "category":
        source = FitRows(fit, X, y, weights, offset, (column,) if fit.model.reading.formula else ())
        first = 0 if fit.model.reading.formula else sum(c.width for c in inputs[:place])
        rows = cloud(source, lambda block: (_column(block, first), np.asarray(block.y)[:, j]))
        reach = [rows.points[0].min(), rows.points[0].max()]
    grid = _grid(column, reach, span, beyond)
    curves = _curves(fit, {**held, column.name: _as_stored(column, grid)}, len(grid), j)

    ax = axes(ax)
    origin = use_dates(ax) if column.kind == "date" else 0.0
    if rows and not fit.model.loss.per_class:
        scatter(ax, rows._replace(points=rows.points + np.array([[origin], [0]])))
    if column.kind == "category":
        _by_level(ax, fit, column, curves)
    else:
        _lines(ax, fit, grid + origin, curves)
    if rows and not fit.model.loss.per_class:
        _keep_in_view(ax, rows.points[1], curves)
    label(ax, column.name, "probability" if fit.model.loss.per_class else fit.targets[j])
    if held:
        ax.set_title(_in_words(held), fontsize="small", parse_math=False, usetex=False, wrap=True)
    legend(ax).set_zorder(0)  # it must not cover a row
    return ax


def inputs_of(fit: Fit) -> tuple[Column, ...]:
    """The columns that the user's rows have."""
    model = fit.model
    if sum(column.count for column in model.columns) > MOST_INPUTS:
        raise DataError(f"a model of over {MOST_INPUTS:,} inputs cannot be drawn along one")
    return formula_inputs(model.reading) if model.reading.formula else singly(model.columns)


def _column(block: Block, at: int) -> Floats:
    if isinstance(block.X, np.ndarray):
        return np.asarray(block.X[:, at], float)
    dense = getattr(block.X, "dense_columns", (at,))
    return np.asarray(block.X.split(dense)[0][:, dense.index(at)])


def _held(
    fit: Fit, inputs: tuple[Column, ...], varied: int, at: Mapping[str, Any]
) -> dict[str, Any]:
    spans, held = fit.model.reading.spans, {}
    for name in at:
        position(name, [column.name for column in inputs], "input")
    for column in (*inputs[:varied], *inputs[varied + 1 :]):
        if column.name in at:
            held[column.name] = at[column.name]
        elif column.kind == "category":
            held[column.name] = column.levels[0]
        elif column.name in spans:
            held[column.name] = _as_stored(column, np.array(spans[column.name]))[1]
        else:
            raise DataError(f"the model keeps no typical value of {column.name!r}: give it in at=")
    return held


def _grid(column: Column, reach: list[float], span: tuple[Any, Any] | None, beyond: float) -> Any:
    """Levels, or numbers, which for dates and durations are days."""
    if column.kind == "category":
        return np.array(column.levels[:MOST_LEVELS], object)
    if span is None:
        if np.isnan(reach).any():
            raise DataError(f"the model keeps no range of {column.name!r}: give rows, or span=")
        margin = beyond * (reach[1] - reach[0] or 1)
        return np.linspace(reach[0] - margin, reach[1] + margin, CURVE_POINTS)
    try:
        ends = np.array(span, "M8[s]").astype(float) if column.kind == "date" else None
        low, high = np.array(span, float) if ends is None else ends / SECONDS_IN_A_DAY
    except (TypeError, ValueError):
        raise DataError(f"span must be two values of {column.name!r}, not {span!r}") from None
    return np.linspace(low, high, CURVE_POINTS)


def _as_stored(column: Column, values: Any) -> Any:
    if column.kind not in ("date", "duration"):
        return values != 0 if column.kind == "boolean" else values
    seconds = np.rint(values * SECONDS_IN_A_DAY).astype(np.int64)
    return seconds.astype("M8[s]" if column.kind == "date" else "m8[s]")


def _curves(fit: Fit, values: dict[str, Any], count: int, target: int) -> Floats:
    """A row for each class; or the prediction, and then the ends of any band."""
    table = {name: np.resize(each, count) for name, each in values.items()}
    options: dict[str, Any] = {"offset": 0 if fit.model.reading.offset else None, "unseen": "nan"}
    if fit.model.loss.per_class:
        return np.asarray(fit.predict(table, **options).T)
    found = (
        fit.predict(table, "mean", **options) if fit.covariance else [fit.predict(table, **options)]
    )
    return np.array(found).reshape(len(found), count, -1)[..., target]


def _lines(ax: Axes, fit: Fit, x: Floats, curves: Floats) -> None:
    if fit.model.loss.per_class:
        for k in np.sort(np.argsort(-np.nanmax(curves, axis=1))[:MOST_NAMED]):
            ax.plot(x, curves[k], label=class_name(fit.classes[k]))
        return
    ax.plot(x, curves[0], color=MODEL, label="fit")
    if len(curves) > 1:
        ax.fill_between(x, *curves[1:], color=MODEL, alpha=0.2, linewidth=0, label=_band(fit))


def _by_level(ax: Axes, fit: Fit, column: Column, curves: Floats) -> None:
    x = np.arange(curves.shape[1])
    if fit.model.loss.per_class:
        for k, curve in enumerate(curves[:MOST_NAMED]):
            ax.plot(x, curve, "o", label=class_name(fit.classes[k]))
    else:
        ax.plot(x, curves[0], "o", color=MODEL, label="fit")
        if len(curves) > 1:
            ax.vlines(x, *curves[1:], color=MODEL, alpha=0.5, label=_band(fit))
    names = list(map(printable, column.levels[: len(x)]))
    ax.set_xticks(x, names, parse_math=False, rotation=30, ha="right")


def _band(fit: Fit) -> str:
    return f"95% band of the {'quantile' if fit.model.loss.kinked else 'mean'}"


def _in_words(held: Mapping[str, Any]) -> str:
    words = [
        f"{name} = {v:.4g}" if isinstance(v, float) else f"{name} = {v}" for name, v in held.items()
    ]
    more = f" and {len(words) - MOST_NAMED} more" if len(words) > MOST_NAMED else ""
    return printable(f"at {', '.join(words[:MOST_NAMED])}{more}")


def _keep_in_view(ax: Axes, data: Floats, curves: Floats) -> None:
    """An overfitted curve may swing so far that the rows would flatten into a line."""
    low, high, span = data.min(), data.max(), np.ptp(data)
    if span and not (np.nanmin(curves) > low - span and np.nanmax(curves) < high + span):
        ax.set_ylim(low - span / 2, high + span / 2)

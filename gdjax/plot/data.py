"""The rows beside the fitted model."""

from typing import Any

import numpy as np
from matplotlib import colormaps, colors, dates
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.data.compact import densely
from gdjax.model.result import Fit
from gdjax.plot.canvas import MODEL, ROWS, Name, axes, label, legend, position
from gdjax.plot.rows import Cloud, FitRows, cloud

CURVE_POINTS = 500
# The pale end of the map would hide a lone outlier.
DENSITY = colors.ListedColormap(colormaps["Blues"](np.linspace(0.55, 1, 64)))


def fit(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """The rows, the fitted curve and its 95% band; with several inputs, observed on predicted."""
    j, source = position(target, fit.targets, "target"), FitRows(fit, X, y, weights)
    columns, name = fit.model.columns, fit.targets[j]
    if len(columns) != 1 or columns[0].count > 1 or columns[0].kind == "category":
        rows = cloud(source, lambda block: (_mean(source, block, j), np.asarray(block.y)[:, j]))
        ax = _scatter(axes(ax), rows)
        ends = [rows.points[0].min(), rows.points[0].max()]
        ax.plot(ends, ends, color=MODEL, label="observed = predicted")
        label(ax, f"predicted {name}", name)
    else:
        rows = cloud(source, lambda block: (densely(block.X)[:, 0], np.asarray(block.y)[:, j]))
        x = np.linspace(rows.points[0].min(), rows.points[0].max(), CURVE_POINTS)
        curves = fit.predict(x, "mean") if fit.covariance else [fit.predict(x)]
        curve, *band = (each.reshape(len(x), -1)[:, j] for each in curves)
        ax, origin = axes(ax), 0.0
        if columns[0].kind == "date":
            origin = _use_dates(ax)
        _scatter(ax, rows._replace(points=rows.points + np.array([[origin], [0]])))
        ax.plot(x + origin, curve, color=MODEL, label="fit")
        if band:
            meaning = "95% band of the mean"
            ax.fill_between(x + origin, *band, color=MODEL, alpha=0.2, linewidth=0, label=meaning)
        _keep_in_view(ax, rows.points[1], np.concatenate([curve, *band]))
        label(ax, columns[0].name, name)
    legend(ax).set_zorder(0)  # it must not cover a row
    return ax


def residuals(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """Observed less predicted, against predicted."""
    j, source = position(target, fit.targets, "target"), FitRows(fit, X, y, weights)

    def place(block: Block) -> tuple[Floats, Floats]:
        predicted = _mean(source, block, j)
        return predicted, np.asarray(block.y)[:, j] - predicted

    rows = cloud(source, place)
    ax = _scatter(axes(ax), rows)
    ax.axhline(0, color=MODEL, linewidth=1)
    label(ax, f"predicted {fit.targets[j]}", "observed − predicted")
    return ax


def _mean(source: FitRows, block: Block, target: int) -> Floats:
    return np.asarray(source.model.loss.mean(source.linear(block)[:, target]))


def _scatter(ax: Axes, rows: Cloud) -> Axes:
    x, y = rows.points
    style: dict[str, Any] = {"label": f"{rows.rows:,} rows", "linewidths": 0}
    if rows.counts is None:
        size = np.clip(300 / np.sqrt(rows.rows), 8, 30)
        ax.scatter(x, y, size, color=ROWS, alpha=0.7, **style)
    else:
        norm = colors.LogNorm(1, max(10, int(rows.counts.max())))
        dots = ax.scatter(x, y, 8, rows.counts, cmap=DENSITY, norm=norm, rasterized=True, **style)
        ax.figure.colorbar(dots, ax=ax, label="rows for each dot")
    return ax


def _use_dates(ax: Axes) -> float:
    """Returns Matplotlib's number for the day that a fit counts from."""
    days: Any = dates
    locator = days.AutoDateLocator(minticks=3, maxticks=8)
    ax.xaxis.axis_date()
    ax.xaxis.set(major_locator=locator, major_formatter=days.ConciseDateFormatter(locator))
    return float(days.date2num(np.datetime64("1970-01-01")))


def _keep_in_view(ax: Axes, data: Floats, curves: Floats) -> None:
    """An overfitted curve may swing so far that the rows would flatten into a line."""
    low, high, span = data.min(), data.max(), np.ptp(data)
    if span and not (curves.min() > low - span and curves.max() < high + span):
        ax.set_ylim(low - span / 2, high + span / 2)

"""The rows beside the fitted model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.along import along, inputs_of
from gdjax.plot.calibration import calibration
from gdjax.plot.canvas import MODEL, Name, axes, label, legend, position
from gdjax.plot.rows import FitRows, cloud, scatter


def fit(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """The rows, the fitted curve and its 95% band.

    With several inputs it draws observed on predicted, or a classifier's calibration.
    """
    j, given = position(target, fit.targets, "target"), {"weights": weights, "offset": offset}
    inputs = inputs_of(fit) if fit.model.reading.formula else fit.model.columns
    alone = len(inputs) == 1 and inputs[0].count == 1 and inputs[0].kind != "category"
    if alone and not fit.model.reading.offset:
        return along(fit, 0, X, y, target=target, beyond=0, ax=ax, **given)
    if fit.classes:
        return calibration(fit, X, y, ax=ax, **given)
    source = FitRows(fit, X, y, weights, offset)
    rows = cloud(source, lambda block: (_mean(source, block, j), np.asarray(block.y)[:, j]))
    ax = scatter(axes(ax), rows)
    ends = [rows.points[0].min(), rows.points[0].max()]
    ax.plot(ends, ends, color=MODEL, label="observed = predicted")
    label(ax, f"predicted {fit.targets[j]}", fit.targets[j])
    legend(ax).set_zorder(0)  # it must not cover a row
    return ax


def residuals(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """Observed less predicted, against predicted."""
    if fit.model.loss.per_class:
        raise DataError("a multinomial fit has no residuals to draw: see its calibration plot")
    j, source = position(target, fit.targets, "target"), FitRows(fit, X, y, weights, offset)

    def place(block: Block) -> tuple[Floats, Floats]:
        predicted = _mean(source, block, j)
        return predicted, np.asarray(block.y)[:, j] - predicted

    rows = cloud(source, place)
    ax = scatter(axes(ax), rows)
    ax.axhline(0, color=MODEL, linewidth=1)
    label(ax, f"predicted {fit.targets[j]}", "observed − predicted")
    return ax


def _mean(source: FitRows, block: Block, target: int) -> Floats:
    return np.asarray(source.model.loss.mean(source.linear(block)[:, target]))

"""Whether a classifier's probabilities come true as often as they say."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.canvas import MODEL, MOST_NAMED, axes, class_name, label, legend
from gdjax.plot.rows import FitRows
from gdjax.solvers.large.passes import row_weights

GROUPS = 10  # of about equal weight
CELLS, FURTHEST = 256, 12  # rows are first counted in cells of their log odds, out to this


def calibration(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The observed share of a class against its predicted probability, in groups of rows."""
    if not fit.classes:
        raise DataError(f"a calibration plot is for a classifier, not for the {fit.loss} loss")
    source, per_class = FitRows(fit, X, y, weights, offset), fit.model.loss.per_class

    def tally(block: Block) -> Floats:
        """Σw, Σwp and Σwy in each cell of each class."""
        chances, y = fit.model.loss.mean(source.linear(block)), np.asarray(block.y, float)
        k = chances.shape[1]
        y = y == np.arange(k) if per_class else y
        odds = (np.log(chances) - np.log1p(-chances)).clip(-FURTHEST, FURTHEST)
        cells = np.rint((odds / FURTHEST + 1) / 2 * (CELLS - 1)).astype(int) + CELLS * np.arange(k)
        parts = (row_weights(block)[:, None] * part for part in (np.ones_like(odds), chances, y))
        return np.array([np.bincount(cells.ravel(), part.ravel(), k * CELLS) for part in parts])

    sums = np.reshape(sum(source.map(tally)), (3, -1, CELLS))
    ax = axes(ax)
    ax.plot([0, 1], [0, 1], ":", color="grey", label="observed = predicted")
    for k in np.sort(np.argsort(-sums[2].sum(axis=1), kind="stable")[:MOST_NAMED]):
        weight = sums[0, k]
        groups = (GROUPS * (weight.cumsum() - weight / 2) / weight.sum()).astype(int)
        grouped = np.array([np.bincount(groups, part) for part in sums[:, k]])
        weight, predicted, observed = grouped[:, grouped[0] > 0]
        name, colour = class_name(fit.classes[k if per_class else 1]), None if per_class else MODEL
        ax.plot(predicted / weight, observed / weight, "o-", color=colour, label=name)
    label(ax, "predicted probability", "observed share")
    legend(ax, fit.targets[0])
    return ax

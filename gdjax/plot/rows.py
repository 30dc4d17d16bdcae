"""A fit's rows in flat memory, and thinning them to what a picture can show."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from matplotlib import colormaps, colors, dates
from matplotlib.axes import Axes

from gdjax.arrays import Floats, Ints
from gdjax.data.block import Block, Column
from gdjax.data.dataset import Dataset
from gdjax.design.scaling import checked
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.canvas import ROWS

Result = TypeVar("Result")

FEW = 5000  # points that are all drawn
GRID = np.array([[320], [240]])  # cells, each smaller than a marker
# The pale end of the map would hide a lone outlier.
DENSITY = colors.ListedColormap(colormaps["Blues"](np.linspace(0.55, 1, 64)))


class FitRows:
    """Passes over the rows of nonzero weight, which refuse any that a fit would refuse."""

    def __init__(
        self, fit: Fit, X: Any, y: Any, weights: Any, offset: Any, inputs: tuple[Column, ...] = ()
    ) -> None:
        """For a formula, `inputs` asks for those columns of the table in place of the terms."""
        self.model, rows = fit.model, fit.rows_of(X, y, weights, offset, inputs)
        self.dataset = fit.model.sized(Dataset(rows, 1, devices=[]))

    def linear(self, block: Block) -> Floats:
        """The linear predictor h of each row and target, with any offset, (b, k)."""
        h = self.model.linear(block.X)
        return h if block.offset is None else h + block.offset[:, None]

    def map(self, work: Callable[[Block], Result]) -> Iterator[Result]:
        def on_weighed(block: Block) -> list[Result]:
            block = self.model.design.weighed(block)
            return [work(block)] if len(block.X) else []

        used = 0
        for results in checked(self.dataset, self.model.loss, on_weighed):
            used += len(results)
            yield from results
        if not used:
            raise DataError("there are no rows to plot")


class Cloud(NamedTuple):
    points: Floats  # (2, n), each a real row's
    counts: Ints | None  # how many rows each stands for, if they were thinned
    rows: int


def cloud(source: FitRows, place: Callable[[Block], tuple[Floats, Floats]]) -> Cloud:
    """Every row's point or, if there are many, one from each occupied cell of a grid.

    A sample would lose the outliers. Here a lone row has a cell to itself.
    """

    def points(block: Block) -> Floats:
        return np.array(place(block), float)

    kept, rows, low, high = [], 0, np.full((2, 1), np.inf), np.full((2, 1), -np.inf)
    for part in source.map(points):
        rows += part.shape[1]
        if rows <= FEW:
            kept.append(part)
        low = np.minimum(low, part.min(axis=1, keepdims=True))
        high = np.maximum(high, part.max(axis=1, keepdims=True))
    if not np.isfinite(high - low).all():
        raise DataError("the predictions for these rows are beyond the range of float64")
    if rows <= FEW:
        return Cloud(np.concatenate(kept, axis=1), None, rows)

    def binned(block: Block) -> tuple[Floats, Ints]:
        part = points(block)
        # Rounding to the nearest keeps the extremes of an axis in its outermost half cells.
        cells = np.rint((part - low) / np.where(high > low, high - low, 1) * (GRID - 1))
        return part, np.ravel_multi_index(cells.astype(int), GRID[:, 0].tolist(), mode="clip")

    shown, counts = np.zeros((2, GRID.prod())), np.zeros(GRID.prod(), int)
    for part, cells in source.map(binned):
        shown[:, cells] = part
        np.add.at(counts, cells, 1)
    order = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
    return Cloud(shown[:, order], counts[order], rows)


def scatter(ax: Axes, rows: Cloud) -> Axes:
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


def use_dates(ax: Axes) -> float:
    """Returns Matplotlib's number for the day that a fit counts from."""
    days: Any = dates
    locator = days.AutoDateLocator(minticks=3, maxticks=8)
    ax.xaxis.axis_date()
    ax.xaxis.set(major_locator=locator, major_formatter=days.ConciseDateFormatter(locator))
    return float(days.date2num(np.datetime64("1970-01-01")))

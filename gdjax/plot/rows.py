"""A fit's rows in flat memory, and thinning them to what a picture can show."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gdjax.arrays import Floats, Ints
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.scaling import checked
from gdjax.errors import DataError
from gdjax.model.result import Fit

Result = TypeVar("Result")

FEW = 5000  # points that are all drawn
GRID = np.array([[320], [240]])  # cells, each smaller than a marker


class FitRows:
    """Passes over the rows of nonzero weight, which refuse any that a fit would refuse."""

    def __init__(self, fit: Fit, X: Any, y: Any, weights: Any) -> None:
        rows = fit.rows_of(X, y, weights)
        self.model = fit.model
        self.dataset = fit.model.sized(Dataset(rows, 1, devices=[]))

    def linear(self, block: Block) -> Floats:
        """The linear predictor h of each row and target, (b, k)."""
        return self.model.linear(block.X)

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

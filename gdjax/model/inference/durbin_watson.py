"""Durbin and Watson's sign of correlation between the residuals of neighbouring rows."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.data.cores import single_threaded_blas
from gdjax.data.dataset import Dataset
from gdjax.model.predictor import Predictor
from gdjax.solvers.gram import root_weights, row_squares

# The statistic must not slow a fit noticeably, so a large table has it from its first rows.
FEW_CELLS = 2**18  # of terms and targets; a table of no more may be read again
LEADING_ROWS = (2**10, 2**16)
MOST_CELLS = 2**22  # at a time
EXACT_FIT = 1e-13  # residuals below this share of y are only rounding


class _Run(NamedTuple):
    """Of the weighted residuals of consecutive rows. Arrays are (k,)."""

    rows: int
    first: Floats
    last: Floats
    squares: Floats
    targets: Floats  # the same for y itself
    changes: Floats  # from one row to the next, squared

    def then(self, later: "_Run") -> "_Run":
        changes = self.changes + later.changes + (later.first - self.last) ** 2
        sizes = self.squares + later.squares, self.targets + later.targets
        return _Run(self.rows + later.rows, self.first, later.last, *sizes, changes)


def durbin_watson(
    dataset: Dataset, model: Predictor, rows: int, every_row: bool
) -> tuple[Floats, int]:
    """Σ(eᵢ − eᵢ₋₁)² / Σeᵢ² of each target's residuals e = √w·r, and how many rows it covers.

    It is NaN but for the squared loss; and for an exact fit, or many rows that lie on devices.
    """
    design, unknown = model.design, (np.full(len(dataset.source.targets), np.nan), 0)
    if not model.loss.quadratic:
        return unknown

    def of_block(block: Block) -> _Run | None:
        if not len((block := design.weighed(block)).y):
            return None
        y = design.targets.apply(block.y, False)
        e = y - design.values(block.X, model.beta, model.slices)
        if block.weights is not None:
            e, y = e * root_weights(block), y * root_weights(block)
        return _Run(e.shape[1], e[:, 0], e[:, -1], *map(row_squares, (e, y, np.diff(e))))

    def joined(runs: Iterable[_Run | None]) -> _Run | None:
        found = [run for run in runs if run]
        return reduce(_Run.then, found) if found else None

    dataset, first = model.sized(dataset), dataset.first
    width = max(dataset.gather(dataset.width))
    leading = min(max(FEW_CELLS // width, LEADING_ROWS[0]), LEADING_ROWS[1])
    pieces: Iterable[Block] = ()
    if first and not isinstance(first.y, jax.Array):
        pieces = first.take(slice(leading)).pieces(max(1, MOST_CELLS // width))
    with single_threaded_blas():
        run = dataset.gather(joined(map(of_block, pieces)))[0]
    if (not run or run.rows < rows) and (every_row or rows * width <= FEW_CELLS):
        run = joined(dataset.gather(joined(dataset.scan(of_block))))
    if not run or run.rows < 2:
        return unknown
    noisy = run.squares > EXACT_FIT**2 * run.targets
    return np.where(noisy, run.changes / run.squares, np.nan), run.rows

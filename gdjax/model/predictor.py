"""Evaluating a fitted model on new rows, in its own basis."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Column, Reading, Roles, Source
from gdjax.data.compact import Compact
from gdjax.data.dataset import Dataset
from gdjax.data.offsets import moved_to_y
from gdjax.data.shards import mesh_of, whole
from gdjax.design.design import Design
from gdjax.design.scaling import check_rows, first_fault
from gdjax.errors import DataError
from gdjax.io.source import open_as
from gdjax.io.table import is_table
from gdjax.linalg.double_double import DoubleDouble


@dataclass(frozen=True)
class Predictor:
    columns: tuple[Column, ...]
    design: Design
    beta: DoubleDouble  # (p, k)
    slices: int  # the precision that its sums need
    loss: Loss
    reading: Reading

    def sized(self, dataset: Dataset) -> Dataset:
        """With blocks that suit the evaluation of this model."""
        cells = self.design.row_cells(dataset.first and dataset.first.X)
        return dataset.resized(cells, 0 if self.design.dense_columns is None else self.beta.hi.size)

    @property
    def centres_r2(self) -> bool:
        """Whether R² is about y's mean. For least squares with no intercept it is about 0."""
        return self.design.intercept or not self.loss.quadratic

    def linear(self, X: Array | Compact) -> Floats:
        """h (b, k) in the user's units."""
        return np.asarray(_linear(X, self.design, self.beta, self.slices))

    def roles(self, weights: Any, offset: Any) -> Roles:
        return Roles(
            weights=weights, offset=offset, domain=self.loss.domain, labels=self.loss.labels
        )

    def labelled(
        self, X: Any, y: Any, weights: Any, offset: Any = None, inputs: tuple[Column, ...] = ()
    ) -> Source:
        """Rows with this model's columns and targets, leaving out those that it cannot predict.

        For a formula, `inputs` asks for those columns of the table in place of the terms.
        """
        if callable(X) and not (y is None and weights is None):
            raise DataError("with a function as X, yield (X, y) or (X, y, weights)")
        if y is None and not callable(X):
            raise DataError("y is missing: an array X needs an array of targets")
        roles = self.roles(weights, offset)._replace(features=inputs)
        rows = open_as(X, self.columns, self.reading, y, roles, "skip")
        rows = moved_to_y(rows) if self.loss.of_residual else rows
        if len(rows.targets) != (k := len(self.design.targets.scale)):
            raise DataError(f"the model has {k} targets, but y has {len(rows.targets)}")
        return rows

    def predictions(
        self,
        X: Any,
        offset: Any,
        unseen: Literal["error", "nan"],
        reach: Callable[[Array | Compact], Floats] | None,
    ) -> Iterator[Floats]:
        """For each block in order, h (1, b, k); or (3, b, k) with h ∓ reach(X)."""
        if unseen not in ("error", "nan"):
            raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
        rows = open_as(X, self.columns, self.reading, None, self.roles(None, offset), unseen)
        gaps_allowed = is_table(X)

        def evaluate(block: Block) -> tuple[Floats, tuple[int, str] | None]:
            h = self.linear(block.X)
            h = h if block.offset is None else h + block.offset[:, None]
            sound = gaps_allowed or math.isfinite(h.sum())
            fault = None if sound else first_fault(block, rows, self.loss)
            if reach is None:
                return h[None], fault
            half_width = reach(block.X)
            return np.stack([h, h - half_width, h + half_width]), fault

        dataset = self.sized(Dataset(rows, 1))
        if reach is None and (block := dataset.in_place) and mesh_of(block).shape["columns"] == 1:
            yield from self._in_place(dataset, block)
            return
        seen = 0
        for ends, fault in dataset.scan(evaluate):
            if fault:
                raise DataError(f"row {seen + fault[0]}, {fault[1]}")
            seen += ends.shape[1]
            yield ends

    def _in_place(self, dataset: Dataset, block: Block) -> Iterator[Floats]:
        """The same, where X lies on devices and stays there."""
        offset, seen, checked = None if block.offset is None else whole(block.offset), 0, False
        for linear in dataset.of_each_row(_linear, self.design, self.beta, slices=self.slices):
            h = np.array(linear)
            h += 0 if offset is None else offset[seen : seen + len(h), None]
            seen += len(h)
            if not (checked or np.isfinite(h).all()):
                check_rows(dataset, self.loss)  # raises if the rows are at fault
                checked = True
            yield h[None]


def _linear(X: Array | Compact, design: Design, beta: DoubleDouble, slices: int) -> Any:
    return design.targets.undo(design.values(X, beta, slices))

"""Evaluating a fitted model on new rows, in its own basis."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gdjax.arrays import Floats
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Column, Reading, Source
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.design.scaling import first_fault
from gdjax.errors import DataError
from gdjax.io.source import open_as
from gdjax.io.table import is_table
from gdjax.linalg.double_double import DoubleDouble, Precise, rounded


@dataclass(frozen=True)
class Predictor:
    columns: tuple[Column, ...]
    design: Design
    beta: DoubleDouble  # (p, k)
    slices: int  # the precision that its sums need
    loss: Loss
    reading: Reading

    @property
    def width(self) -> int:
        """Cells of work space for each row."""
        return sum(self.beta.hi.shape)

    @property
    def centres_r2(self) -> bool:
        """Whether R² is about y's mean. For least squares with no intercept it is about 0."""
        return self.design.intercept or not self.loss.quadratic

    def linear(self, terms: Precise) -> Floats:
        """h (b, k) in the user's units, from the basis columns."""
        return np.asarray(self.design.targets.undo(rounded(combine(terms, self.beta, self.slices))))

    def labelled(self, X: Any, y: Any, weights: Any) -> Source:
        """Rows with this model's columns and targets, leaving out those that it cannot predict."""
        if callable(X) and not (y is None and weights is None):
            raise DataError("with a function as X, yield (X, y) or (X, y, weights)")
        if y is None and not callable(X):
            raise DataError("y is missing: an array X needs an array of targets")
        rows = open_as(X, self.columns, self.reading, y, weights, "skip", self.loss.domain)
        if len(rows.targets) != (k := len(self.design.targets.scale)):
            raise DataError(f"the model has {k} targets, but y has {len(rows.targets)}")
        return rows

    def predictions(
        self,
        X: Any,
        unseen: Literal["error", "nan"],
        reach: Callable[[Floats], Floats] | None,
    ) -> Iterator[Floats]:
        """For each block in order, h (1, b, k); or (3, b, k) with h ∓ reach(basis columns)."""
        if unseen not in ("error", "nan"):
            raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
        rows, gaps_allowed = open_as(X, self.columns, self.reading, unseen=unseen), is_table(X)

        def evaluate(block: Block) -> tuple[Floats, tuple[int, str] | None]:
            terms = self.design.expand(block.X, self.slices > 0)
            h = self.linear(terms)
            sound = gaps_allowed or math.isfinite(h.sum())
            fault = None if sound else first_fault(block, rows, self.loss)
            if reach is None:
                return h[None], fault
            half_width = reach(np.asarray(rounded(terms)))
            return np.stack([h, h - half_width, h + half_width]), fault

        seen = 0
        for ends, fault in Dataset(rows, self.width, devices=[]).scan(evaluate):
            if fault:
                raise DataError(f"row {seen + fault[0]}, {fault[1]}")
            seen += ends.shape[1]
            yield ends

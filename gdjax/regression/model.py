"""Evaluating a fitted model on new rows, in its own basis."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from gdjax.core.losses import Loss
from gdjax.errors import DataError
from gdjax.extended import Array, Wide, rounded
from gdjax.regression.basis import Basis, combine
from gdjax.regression.survey import first_fault
from gdjax.rows.block import Block, Column, Rows
from gdjax.rows.passes import Passes
from gdjax.rows.source import open_as
from gdjax.rows.table import is_table


@dataclass(frozen=True)
class Model:
    columns: tuple[Column, ...]
    basis: Basis
    beta: Wide  # (p, k)
    cuts: int  # the precision that its sums need
    loss: Loss

    @property
    def width(self) -> int:
        """Cells of work space for each row."""
        return sum(self.beta.hi.shape)

    def linear(self, terms: Any) -> Array:
        """h (b, k) in the user's units, from the basis columns."""
        return self.basis.targets.undo(rounded(combine(terms, self.beta, self.cuts)))

    def labelled(self, X: Any, y: Any, weights: Any) -> Rows:
        """Rows with this model's columns and targets, leaving out those that it cannot predict."""
        if callable(X) and not (y is None and weights is None):
            raise DataError("with a function as X, yield (X, y) or (X, y, weights)")
        if y is None and not callable(X):
            raise DataError("y is missing: an array X needs an array of targets")
        rows = open_as(X, self.columns, y, weights, "skip", self.loss.domain)
        if len(rows.targets) != (k := len(self.basis.targets.scale)):
            raise DataError(f"the model has {k} targets, but y has {len(rows.targets)}")
        return rows

    def predictions(
        self,
        X: Any,
        unseen: Literal["error", "nan"],
        *,
        axes: Callable[[Array], Array] | None = None,
    ) -> Iterator[tuple[Array, Array | None]]:
        """For each block in order: h (b, k), and what `axes` makes of the basis columns."""
        if unseen not in ("error", "nan"):
            raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
        rows, gaps_allowed = open_as(X, self.columns, unseen=unseen), is_table(X)

        def evaluate(block: Block) -> tuple[Array, Array | None, tuple[int, str] | None]:
            terms = self.basis.expand(block.X, self.cuts > 0)
            h = self.linear(terms)
            sound = gaps_allowed or math.isfinite(h.sum())
            fault = None if sound else first_fault(block, rows, self.loss)
            return h, None if axes is None else axes(rounded(terms)), fault

        seen = 0
        for h, deviations, fault in Passes(rows, self.width, devices=[]).map(evaluate):
            if fault:
                raise DataError(f"row {seen + fault[0]}, {fault[1]}")
            seen += len(h)
            yield h, deviations

"""Evaluating a fitted model on new rows, in its own basis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gdjax.core.losses import Loss
from gdjax.errors import DataError
from gdjax.extended import Array, Wide, rounded
from gdjax.regression.basis import Basis, combine
from gdjax.regression.surface import differentiate
from gdjax.regression.survey import first_fault
from gdjax.rows.block import Block, Column, Rows
from gdjax.rows.passes import Passes
from gdjax.rows.source import open_as
from gdjax.rows.table import is_table


class Score(NamedTuple):
    """How well a model predicts. With several targets, the first three are arrays."""

    r2: Any  # of the mean response, about the mean of these rows' y
    rmse: Any
    loss: Any  # the mean, without any penalty
    rows: int
    left_out: int  # for a missing value or an unseen category


@dataclass(frozen=True)
class Model:
    columns: tuple[Column, ...]
    basis: Basis
    beta: Wide  # (p, k)
    cuts: int  # the precision that its sums need
    loss: Loss

    def linear(self, terms: Any) -> Array:
        """h (b, k) in the user's units, from the basis columns."""
        h, targets = rounded(combine(terms, self.beta, self.cuts)).T, self.basis.targets
        h = h * targets.scale if targets.scales else h
        return h + targets.centre if targets.moves else h

    def predictions(
        self, X: Any, unseen: Literal["error", "nan"], *, axes: Any = None
    ) -> Iterator[tuple[Array, Array | None]]:
        """For each block in order, h (b, k) and perhaps its standard error along `axes`."""
        if unseen not in ("error", "nan"):
            raise DataError(f"unseen must be 'error' or 'nan', not {unseen!r}")
        rows, gaps_allowed = open_as(X, self.columns, unseen=unseen), is_table(X)

        def evaluate(block: Block) -> tuple[Block, Array, Array | None]:
            terms = self.basis.expand(block.X, self.cuts > 0)
            deviations = None if axes is None else axes(rounded(terms))
            return block._replace(y=block.y[:, :0]), self.linear(terms), deviations

        seen = 0
        for block, h, deviations in self._passes(rows).map(evaluate):
            if not gaps_allowed and not math.isfinite(h.sum()):
                self._check(block, rows, seen)
            seen += len(h)
            yield h, deviations

    def score(self, X: Any, y: Any, weights: Any) -> Score:
        rows = open_as(X, self.columns, y, weights, unseen="skip")
        if len(rows.targets) != len(self.basis.targets.scale):
            given, expected = len(rows.targets), len(self.basis.targets.scale)
            raise DataError(f"the model has {expected} targets, but y has {given}")
        scale = self.basis.targets.scale

        def tally(whole: Block) -> tuple[Block, Array]:
            block = self.basis.weighed(whole)
            w = np.ones(len(block.X)) if block.weights is None else block.weights
            h, y = self.linear(self.basis.expand(block.X, self.cuts > 0)), block.y / scale
            if not len(w):
                return whole, np.zeros((6, len(scale)))
            mean, missed = w @ y / w.sum(), w @ np.square(y - self.loss.mean(h) / scale)
            loss = missed * scale * scale / 2
            if self.loss.name != "squared":
                loss = differentiate(h[:, 0], block, np.zeros(()), self.loss, False)[0][0]
            parts = (len(w), w.sum(), mean, w @ np.square(y - mean), missed, loss)
            return whole, np.array(np.broadcast_arrays(*parts))

        tallies, seen = [np.zeros((6, len(scale)))], 0
        for block, sums in self._passes(rows).map(tally):
            bounded = self.loss.likelihood or block.weights is not None
            if bounded or not np.isfinite(sums).all():
                self._check(block, rows, seen)
            seen += len(block.X)
            tallies.append(sums)
        count, weight, mean, scatter, missed, loss = np.stack(tallies, axis=1)
        left_out = rows.left_out.missing + rows.left_out.unseen
        if not count.any():
            raise DataError(f"there are no rows to score; {left_out} were left out")
        total = weight.sum(axis=0)
        between = weight * np.square(mean - (weight * mean).sum(axis=0) / total)
        scatter, missed = (scatter + between).sum(axis=0), missed.sum(axis=0)
        r2 = np.where(scatter > 0, 1 - missed / np.where(scatter > 0, scatter, 1), missed == 0)
        values = (r2, np.sqrt(missed / total) * scale, loss.sum(axis=0) / total)
        r2, rmse, loss = (float(each[0]) if len(scale) == 1 else each for each in values)
        return Score(r2, rmse, loss, int(count[:, 0].sum()), left_out)

    def _passes(self, rows: Rows) -> Passes:
        return Passes(rows, self.basis.terms.count + len(self.basis.targets.scale), devices=[])

    def _check(self, block: Block, rows: Rows, seen: int) -> None:
        if fault := first_fault(block, rows, self.loss):
            raise DataError(f"row {seen + fault[0]}, {fault[1]}")

"""The training and validation error of one model for every l2, from two tables alone."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from gdjax.arrays import EPS
from gdjax.arrays import Loose as Array
from gdjax.data.block import Column
from gdjax.design.design import Design
from gdjax.linalg.double_double import dot, rounded, slices_for
from gdjax.model.options import Options
from gdjax.selection.fold_tables import gram_of
from gdjax.solvers import rank
from gdjax.solvers.gram import Gram
from gdjax.solvers.penalty import Penalty, minimise
from gdjax.solvers.steps import Point
from gdjax.solvers.whiten import Frame

ACCURACY = 1e-8  # the most that the bound on a root mean square's relative error may be
RESOLUTION = 1e-13  # residuals below this share of y's spread are rounding
TABLE_ERROR = 256 * EPS  # the most that factoring changes a column by
BATCH_CELLS = 2**22


@dataclass(frozen=True)
class Trial:
    """The tables have columns [A Y] in the basis, and the weights of each sum to 1."""

    design: Design
    train: Array
    validation: Array
    rows: int  # of training
    columns: tuple[Column, ...]
    options: Options

    def errors(self, penalties: Array) -> Array:
        """Mean squared errors, (2, l2), or NaN where the tables have too few digits."""
        errors = np.full((2, len(penalties)), np.nan)
        if not (self._gram.in_range and np.isfinite(self.validation.sum() + self._metric.sum())):
            return errors
        if not self.options.l1:
            height = max(1, BATCH_CELLS // self.train.shape[1] ** 2)
            for at in range(0, len(penalties), height):
                errors[:, at : at + height] = self._all_at_once(penalties[at : at + height])
        if (missing := np.isnan(errors[0])).any():
            errors[:, missing] = self._one_by_one(penalties[missing])
        return errors

    @cached_property
    def _gram(self) -> Gram:
        return gram_of(self.train, self.design, self.rows)

    @cached_property
    def _metric(self) -> Array:
        """As in `Penalty`, and NaN where the basis is too far from these rows to give a spread."""
        metric = self.design.metric
        if not self.options.standardize:
            return metric
        ones, columns = self.train[:, :1], self.train[:, 1 : len(metric)]
        reshift = rounded(self.design.reshift)[1:]
        spreads = np.linalg.norm((columns - ones * (ones.T @ columns)) @ reshift, axis=0)
        rounding = TABLE_ERROR * self._gram.norms[1:] @ abs(reshift)
        known = np.where(spreads > 1e5 * rounding, spreads, np.nan)
        return np.where(spreads > rounding, known, metric)

    def _factor(self, rows: Array) -> tuple[Array, Array, Array]:
        """For stacked tables: R (r, p), the whitener F (p, r) and the targets in that frame."""
        first, p = self.design.first, self.design.terms.count
        upper = np.asarray(np.linalg.qr(rows[..., first:], mode="r"))[:, : p - first]
        factor = np.zeros((len(rows), p - first, p))
        factor[..., first:] = upper[..., : p - first]
        whitener, identity = np.zeros_like(factor.mT), np.eye(p - first)
        zeros = identity * (factor[..., first:] == 0)  # they leave F huge, where `inv` would raise
        whitener[:, first:] = np.linalg.inv(np.nan_to_num(factor[..., first:]) + 1e-150 * zeros)
        return factor, whitener, upper[..., p - first :]

    def _with_ridge(self, penalties: Array) -> Array:
        """The l2 penalty is more rows."""
        p, height = self.design.terms.count, len(self.train)
        rows = np.zeros((len(penalties), height + p, self.train.shape[1]))
        ridge = self._metric[:, None] * rounded(self.design.unshift)
        rows[:, :height], rows[:, height:, :p] = (
            self.train,
            np.sqrt(penalties)[:, None, None] * ridge,
        )
        return rows

    def _all_at_once(self, penalties: Array) -> Array:
        """In whitened coordinates, one step at α = 1 goes from 0 to the targets."""
        factor, whitener, target = self._factor(self._with_ridge(penalties))
        noise = rank.noise(self._gram, self.columns)
        independent = np.square(noise[:, None] * whitener).sum(axis=(1, 2)) < 0.01
        errors = self._assess(whitener @ target, whitener, np.linalg.norm(factor, axis=1))
        return np.where(independent, errors, np.nan)

    def _one_by_one(self, penalties: Array) -> Array:
        """With `fit`'s own care for dependent columns, l1, and penalties that cancel heavily."""
        (factor,), (whitener,), (target,) = self._factor(self._with_ridge(np.zeros(1)))
        frame_for = cache(partial(self._frame, factor, whitener))
        errors = np.full((2, len(penalties)), np.nan)
        for at, l2 in enumerate(penalties):
            penalty = Penalty(l2, self.options.l1, self._metric)
            if not (frame := frame_for(bool(penalty))):
                continue
            z = rounded(dot(factor, frame.matrix, 1)).T @ target
            beta, certain = dot(frame.matrix, z, 1), True
            if penalty:
                zero = np.zeros_like(self._gram.cross)
                origin = Point(0 * z, zero, self.design.tau(zero))
                steps, certain = minimise(self.design, frame, penalty, np.eye(len(z)), z, origin)
                beta = steps[-1].beta
            if certain:
                parts = rounded(beta), rounded(frame.matrix), self._gram.norms
                errors[:, at, None] = self._assess(*(part[None] for part in parts))
        return errors

    def _frame(self, factor: Array, whitener: Array, penalised: bool) -> Frame | None:
        """As `whiten` would give it, unless the table has too few digits."""
        gram = self._gram
        noise = rank.noise(gram, () if penalised else self.columns)
        noise[1:] = np.maximum(noise, TABLE_ERROR * gram.norms)[1:]
        frame = Frame(whitener, factor, (factor, whitener), 0, 0, np.ones(len(whitener), bool))
        if reduced := rank.independent(gram, whitener, factor, noise, not penalised):
            frame = replace(frame, **reduced._asdict())
            # Far from the basis's centre, independent powers can look dependent.
            if not gram.centred or (self.design.terms.degree > 1 and not self._spans(frame)):
                return None
        cancelling = frame.cancelling(gram)
        return replace(frame, slices=slices_for(1e-13 / cancelling)) if cancelling < 1e10 else None

    def _spans(self, frame: Frame) -> bool:
        """Whether the validation rows are combinations of the training rows.

        If not, the score rests on the least norm, which raw powers make sensitive to rounding.
        """
        rows = self.validation[:, : self.design.terms.count]
        rest = (rows - rows @ rounded(frame.matrix) @ frame.factor)[:, self.design.first :]
        return bool(np.linalg.norm(rest) <= ACCURACY * np.linalg.norm(rows))

    def _assess(self, beta: Array, whitener: Array, norms: Array) -> Array:
        """The errors of stacked β (p, k), where first-order bounds on their rounding allow it."""
        p, size = self.design.terms.count, np.sqrt(self._gram.targets)
        tables = (self.train, self.validation)
        roots = np.stack([np.linalg.norm(t[:, :p] @ beta - t[:, p:], axis=1) for t in tables])
        condition = np.linalg.norm(norms[..., None] * whitener, axis=(1, 2))[:, None]
        terms = np.linalg.norm(norms[..., None] * beta, axis=1)
        slip = EPS * (size + terms + condition * roots[0])
        leverage = np.linalg.norm(self.validation[:, :p] @ whitener, axis=(1, 2))[:, None]
        own = EPS * np.linalg.norm(self.validation[:, :p], axis=0) @ abs(beta)
        slips = np.stack([slip, leverage * slip + own])
        sound = (slips <= ACCURACY * roots + RESOLUTION * size).all(axis=(0, 2))
        errors = np.square(roots * self.design.targets.scale).mean(axis=2)
        return np.where(sound, errors, np.nan)

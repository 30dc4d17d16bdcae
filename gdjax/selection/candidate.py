"""The training and validation error of one model for every l2, from two tables alone."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.core.objective import Penalty
from gdjax.data.block import Column
from gdjax.design.design import Design
from gdjax.linalg.double_double import dot, rounded, slices_for
from gdjax.selection.fold_tables import gram_of
from gdjax.solvers import rank
from gdjax.solvers.coordinates import Coordinates
from gdjax.solvers.gram import Gram
from gdjax.solvers.table import Table
from gdjax.solvers.whiten import Whitening

ACCURACY = 1e-8  # the most that the bound on a root mean square's relative error may be
RESOLUTION = 1e-13  # residuals below this share of y's spread are rounding
TABLE_ERROR = 256 * EPS  # the most that factoring changes a column by
CLEAR_SPREAD = 1e5  # roundings, for a standard deviation to have digits enough
MOST_CANCELLING = 1e10  # the condition number beyond which a table says too little
NEARLY_ZERO = 1e-150
BATCH_CELLS = 2**22


@dataclass(frozen=True)
class Candidate:
    """The tables have columns [A Y] in the design, and the weights of each sum to 1."""

    design: Design
    train: Floats
    validation: Floats
    rows: int  # of training
    columns: tuple[Column, ...]
    l1: float
    standardize: bool

    def errors(self, penalties: Floats) -> Floats:
        """Mean squared errors, (2, l2), or NaN where the tables have too few digits."""
        errors = np.full((2, len(penalties)), np.nan)
        if not (self._gram.in_range and np.isfinite(self.validation.sum() + self._metric.sum())):
            return errors
        if not self.l1:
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
    def _metric(self) -> Floats:
        """As in `Penalty`, and NaN where the design is too far from these rows to give a spread."""
        metric: Floats = self.design.metric
        if not self.standardize:
            return metric
        ones, columns = self.train[:, :1], self.train[:, 1 : len(metric)]
        reshift = rounded(self.design.reshift)[1:]
        spreads = np.linalg.norm((columns - ones * (ones.T @ columns)) @ reshift, axis=0)
        rounding = TABLE_ERROR * self._gram.norms[1:] @ abs(reshift)
        known = np.where(spreads > CLEAR_SPREAD * rounding, spreads, np.nan)
        return np.where((spreads > rounding)[:, None], known[:, None], metric)

    def _whitener(self, upper: Floats) -> tuple[Floats, Floats]:
        """From stacked triangles over the terms in use: R (r, p) and the whitener F (p, r)."""
        first, (count, _, r) = self.design.first, upper.shape
        factor, whitener = np.zeros((count, r, r + first)), np.zeros((count, r + first, r))
        factor[..., first:] = upper
        zeros = np.eye(r) * (upper == 0)  # they leave F huge, where `inv` would raise
        whitener[:, first:] = np.linalg.inv(np.nan_to_num(upper) + NEARLY_ZERO * zeros)
        return factor, whitener

    def _with_ridge(self, penalties: Floats) -> Floats:
        """The l2 penalty is more rows."""
        p, height = self.design.terms.count, len(self.train)
        rows = np.zeros((len(penalties), height + p, self.train.shape[1]))
        ridge = self._metric * rounded(self.design.unshift)
        rows[:, :height], rows[:, height:, :p] = (
            self.train,
            np.sqrt(penalties)[:, None, None] * ridge,
        )
        return rows

    def _all_at_once(self, penalties: Floats) -> Floats:
        """One table for each l2, whitened by its QR factorisation and descended side by side."""
        rows, p = self._with_ridge(penalties), self.design.terms.count
        whitened, upper = np.linalg.qr(rows[..., self.design.first : p])
        factor, whitener = self._whitener(upper)
        z = Table.unpenalised(whitened, rows[..., p:]).descend()[0][-1].z
        noise = rank.noise_of(self._gram, self.columns)
        independent = np.square(noise[:, None] * whitener).sum(axis=(1, 2)) < rank.CLEAR
        errors = self._assess(whitener @ z, whitener, np.linalg.norm(factor, axis=1))
        return np.where(independent, errors, np.nan)

    def _one_by_one(self, penalties: Floats) -> Floats:
        """With `fit`'s own care for dependent columns, l1, and penalties that cancel heavily."""
        r = self.design.terms.count - self.design.first
        rows = self._with_ridge(np.zeros(1))[..., self.design.first :]
        upper = np.asarray(np.linalg.qr(rows, mode="r"))[:, :r]
        ((factor,), (whitener,)), targets = self._whitener(upper[..., :r]), upper[0, :, r:]
        whitening_for = cache(partial(self._whitening, factor, whitener))
        errors = np.full((2, len(penalties)), np.nan)
        for at, l2 in enumerate(penalties.tolist()):
            penalty = Penalty(l2 or None, self.l1 or None, self._metric)
            if not (whitening := whitening_for(penalty.applies)):
                continue
            best = rounded(dot(factor, whitening.whitener, 1)).T @ targets
            iterates, certain = Coordinates.of(self.design, whitening, penalty).minimise(best)
            if certain:
                parts = rounded(iterates[-1].beta), rounded(whitening.whitener), self._gram.norms
                errors[:, at, None] = self._assess(*(part[None] for part in parts))
        return errors

    def _whitening(self, factor: Floats, whitener: Floats, penalised: bool) -> Whitening | None:
        """As `whiten` would give it, unless the table has too few digits."""
        gram = self._gram
        noise = rank.noise_of(gram, () if penalised else self.columns)
        noise[1:] = np.maximum(noise, TABLE_ERROR * gram.norms)[1:]
        found = Whitening(whitener, factor, np.ones(len(whitener), bool))
        if reduced := rank.independent(gram, whitener, factor, noise, not penalised):
            found = Whitening(*reduced)
            # Far from the design's centre, independent powers can look dependent.
            if not gram.centred or (self.design.terms.degree > 1 and not self._spans(found)):
                return None
        if not (cancelling := found.cancelling(gram)) < MOST_CANCELLING:
            return None
        return replace(found, slices=slices_for(RESOLUTION / cancelling))

    def _spans(self, whitening: Whitening) -> bool:
        """Whether the validation rows are combinations of the training rows.

        If not, the score rests on the least norm, which raw powers make sensitive to rounding.
        """
        rows = self.validation[:, : self.design.terms.count]
        rest = (rows - rows @ rounded(whitening.whitener) @ whitening.factor)[
            :, self.design.first :
        ]
        return bool(np.linalg.norm(rest) <= ACCURACY * np.linalg.norm(rows))

    def _assess(self, beta: Floats, whitener: Floats, norms: Floats) -> Floats:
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
        errors: Floats = np.square(roots * self.design.targets.scale).mean(axis=2)
        return np.where(sound, errors, np.nan)

"""The training and validation error of one model for every penalty, from two tables alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats, Ints
from gdjax.core.objective import Penalty
from gdjax.core.preconditioned import Point
from gdjax.data.block import Column
from gdjax.design.design import Design, Shift
from gdjax.linalg.double_double import dot, rounded, slices_for
from gdjax.selection.fold_tables import gram_of
from gdjax.selection.lasso_path import lasso_path
from gdjax.solvers import rank
from gdjax.solvers.coordinates import Coefficients, Coordinates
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


class Solved(NamedTuple):
    """For each penalty; NaN where the tables have too few digits, or it was not asked for."""

    errors: Floats  # the mean squared errors of training and validation, (2, n)
    thetas: Floats  # (n, p, k)


@dataclass(frozen=True)
class Candidate:
    """The tables have columns [A Y] in the design, and the weights of each sum to 1."""

    design: Design
    train: Floats
    validation: Floats
    rows: int  # of training
    columns: tuple[Column, ...]
    standardize: bool

    def solve(self, penalties: Floats, with_thetas: bool) -> Solved:
        """For each row (l2, l1) of the penalties."""
        design, (l2, l1), count = self.design, penalties.T, len(penalties)
        shape = count * with_thetas, design.terms.count - design.first, len(design.targets.scale)
        errors, thetas = solved = Solved(np.full((2, count), np.nan), np.full(shape, np.nan))
        if not (self._gram.in_range and np.isfinite(self.validation.sum() + self._metric.sum())):
            return solved
        # Going from β to the coefficients of raw powers cancels, which takes `fit`'s own care.
        if not with_thetas or design.terms.degree < 2:
            height = max(1, BATCH_CELLS // self.train.shape[1] ** 2)
            (ridges,) = np.nonzero(l1 == 0)
            for at in (ridges[start : start + height] for start in range(0, len(ridges), height)):
                errors[:, at], beta = self._all_at_once(l2[at])
                if with_thetas:
                    thetas[at] = [design.theta(design.tau(each)) for each in beta]
        if (missing := np.isnan(errors[0])).any():
            for at, own, found in self._one_by_one(penalties, missing):
                errors[:, at] = own
                if with_thetas:
                    thetas[at] = [design.theta(tau) for tau in found]
        return solved

    def zeroing_l1(self) -> float:
        """The least l1 at which every slope is 0, or NaN if the table has too few digits."""
        p, ones = self.design.terms.count, self.train[:, :1]
        residuals = self.train[:, p:] - self.design.intercept * ones @ (ones.T @ self.train[:, p:])
        gradient = rounded(self.design.reshift)[1:, 1:].T @ (self.train[:, 1:p].T @ residuals)
        return float((abs(gradient) * self.design.targets.scale / self._metric[1:]).max(initial=0))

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

    def _all_at_once(self, penalties: Floats) -> tuple[Floats, Floats]:
        """The errors and β for each l2, from tables whitened by QR and descended side by side."""
        rows, p = self._with_ridge(penalties), self.design.terms.count
        whitened, upper = np.linalg.qr(rows[..., self.design.first : p])
        factor, whitener = self._whitener(upper)
        z = Table.unpenalised(whitened, rows[..., p:]).descend()[0][-1].z
        noise = rank.noise_of(self._gram, self.columns)
        independent = np.square(noise[:, None] * whitener).sum(axis=(1, 2)) < rank.CLEAR
        errors = self._assess(whitener @ z, whitener, np.linalg.norm(factor, axis=1))
        return np.where(independent, errors, np.nan), whitener @ z

    def _one_by_one(
        self, penalties: Floats, wanted: Bools
    ) -> Iterator[tuple[Ints, Floats, Floats]]:
        """With `fit`'s own care for dependent columns, l1, and penalties that cancel heavily.

        It yields some of the penalties' places, with their errors and their stacked τ.
        """
        r = self.design.terms.count - self.design.first
        rows = self._with_ridge(np.zeros(1))[..., self.design.first :]
        upper = np.asarray(np.linalg.qr(rows, mode="r"))[:, :r]
        ((factor,), (whitener,)), targets = self._whitener(upper[..., :r]), upper[0, :, r:]
        whitening_for = cache(partial(self._whitening, factor, whitener))
        l2s, l1s = penalties.T
        for l2, sparse in sorted({(l2, l1 > 0) for l2, l1 in penalties[wanted].tolist()}):
            at = np.flatnonzero(wanted & (l2s == l2) & ((l1s > 0) == sparse))
            at = at[np.argsort(-l1s[at])]
            penalty = Penalty(l2 or None, 1.0 if sparse else None, self._metric)
            if not (whitening := whitening_for(penalty.applies)):
                continue
            best = rounded(dot(factor, whitening.whitener, 1)).T @ targets
            coordinates = Coordinates.of(self.design, whitening, penalty)
            if sparse:
                end = _side_by_side(coordinates, list(lasso_path(coordinates, best, l1s[at])))
            else:
                (*_, end), certain = coordinates.minimise(best)
                if not certain:
                    continue
            beta, tau = (
                part.reshape(len(part), -1, best.shape[1]).swapaxes(0, 1)
                for part in (rounded(end.beta), end.tau)
            )
            parts = rounded(whitening.whitener)[None], self._gram.norms[None]
            yield at, self._assess(beta, *parts), tau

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


def _side_by_side(coordinates: Coordinates, thetas: list[Floats]) -> Coefficients:
    """The θ of many points as one model of many targets, which is far quicker than one by one."""
    design, theta = coordinates.design, np.hstack(thetas)
    shift = (np.tile(part, len(thetas)) for part in (design.targets.centre, design.targets.scale))
    wide = replace(coordinates, design=replace(design, targets=Shift.of(*shift)))
    return wide.coefficients(Point(coordinates.preconditioner.factor @ theta, theta))

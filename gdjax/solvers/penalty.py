"""Minimising a quadratic cost with l2 and l1 penalties."""

from dataclasses import dataclass

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.linalg.double_double import concatenate, dot, rounded
from gdjax.solvers.gram import Gram, compress
from gdjax.solvers.lasso import lasso
from gdjax.solvers.ridge import ridge
from gdjax.solvers.steps import Point
from gdjax.solvers.whiten import Frame


@dataclass(frozen=True)
class Penalty:
    """(l2 / 2)·‖metric·τ‖² + l1·‖metric·τ‖₁, with τ in the units of the user's targets."""

    l2: float
    l1: float
    metric: Array  # (p,), and 0 for the intercept

    @staticmethod
    def of(dataset: Dataset, gram: Gram, l2: float, l1: float, standardize: bool) -> "Penalty":
        design = gram.design
        if not (standardize and (l2 or l1)):
            return Penalty(l2, l1, design.metric)
        # Spreads need centred columns, which a basis with no intercept lacks.
        centred = gram if design.intercept else compress(dataset, design.terms, True)
        spreads = centred.spreads * (design.units / centred.design.units)[:, 0]
        return Penalty(l2, l1, np.where(spreads > 0, spreads, design.metric))

    def __bool__(self) -> bool:
        return bool(self.l2 or self.l1)

    def cost(self, design: Design, tau: Array) -> float:
        if not self:
            return 0.0
        weighed = self.metric[:, None] * tau * design.targets.scale
        return float(self.l2 * np.square(weighed).sum() / 2 + self.l1 * abs(weighed).sum())

    def change(self, before: Array, after: Array) -> float:
        """cost(after) − cost(before) for unscaled targets, without the cancellation."""
        if not self:
            return 0.0
        metric = self.metric[:, None]
        ridge = (metric * (after - before)) * (metric * (after + before))
        return float((self.l2 * ridge / 2 + self.l1 * metric * (abs(after) - abs(before))).sum())


def minimise(
    design: Design, frame: Frame, penalty: Penalty, upper: Array, residual: Array, start: Point
) -> tuple[list[Point], bool]:
    """Minimise ‖upper·(z − start.z) − residual‖² / 2 plus the penalty.

    `upper` is (r, r), triangular and regular. Returns the point after each step, and whether the
    last one is known to be the minimum.
    """
    if penalty.l1:
        return _with_l1(design, frame, penalty, upper, residual, start)
    root = np.sqrt(penalty.l2) * penalty.metric[:, None]
    point, certain = ridge(design, frame, root, upper, residual, start)
    return [point], certain


def _with_l1(
    design: Design, frame: Frame, penalty: Penalty, upper: Array, residual: Array, start: Point
) -> tuple[list[Point], bool]:
    """Only the first row involves the intercept, so that row is met exactly, after the rest."""
    rest = slice(1 - design.first, None)
    columns = frame.factor[rest, 1:] @ rounded(design.reshift)[1:, 1:]
    root = np.sqrt(penalty.l2) * penalty.metric[1:]
    extra = len(root) if penalty.l2 else 0
    rows = np.concatenate([upper[rest, rest] @ columns, np.diag(root)[:extra]])
    runs = [
        lasso(
            rows,
            np.append(gap, -(root * tau)[:extra]),
            tau,
            penalty.l1 * penalty.metric[1:] / scale,
        )
        for gap, tau, scale in zip(
            residual[rest].T, start.tau[1:].T, design.targets.scale, strict=True
        )
    ]

    def point(slopes: Array, slices: int) -> Point:
        move = np.zeros_like(start.z)
        move[rest] = columns @ (slopes - start.tau[1:])
        beta, constant = dot(design.reshift[1:, 1:], slopes, slices), np.zeros_like(start.tau[:1])
        if design.intercept:
            move[0] = (residual[0] - upper[0] @ move) / upper[0, 0]
            level = start.z[0] + move[0] - frame.factor[0, 1:] @ rounded(beta)
            constant[0] = level / frame.factor[0, 0]
        beta = concatenate([constant, beta])
        return Point(start.z + move, beta, np.concatenate([design.tau(beta)[:1], slopes]))

    longest = max(2, *(len(course) for course, _ in runs))
    slopes = [
        np.stack([course[min(step, len(course) - 1)] for course, _ in runs], axis=1)
        for step in range(1, longest)
    ]
    slices = 2 * (design.terms.degree > 1)
    return [point(each, slices) for each in slopes], all(certain for _, certain in runs)

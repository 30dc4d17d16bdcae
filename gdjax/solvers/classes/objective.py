"""The multinomial J on some rows, with its Hessian, as `TruncatedNewton` takes them.

That solver sees z (r, K) as one column. Adding the same to every class changes no prediction, so
z is kept centred over the classes, except where l1 decides.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import EPS, Bools, Floats
from gdjax.core.conjugate_gradients import Map, Solved, centred_diagonal, conjugate_gradients
from gdjax.core.truncated_newton import Local
from gdjax.data.dataset import Dataset
from gdjax.solvers.classes import passes
from gdjax.solvers.classes.coordinates import Coordinates
from gdjax.solvers.evaluate import CELLS
from gdjax.solvers.large.problem import LargeProblem

MOST_PRODUCTS = 500  # with the Hessian, in one solve
# The relative changes in z after which a preconditioner is summed again.
STALE, STALE_DIAGONAL = 0.05, 0.3
UNSEEN_CURVATURE = 1e-3  # of the mean, added for what a sample misses


class Curvature(NamedTuple):
    z: Floats
    totals: Floats | None  # of each class's own block of the Hessian, its first column
    diagonal: Floats | None  # and its diagonal


@dataclass
class ClassObjective:
    problem: LargeProblem
    coordinates: Coordinates
    dataset: Dataset
    weight: float  # Σw over its rows
    # Rows whose Hessian is summed whole. It is exact if they are all, and else a preconditioner.
    sample: Dataset | None
    _summed: tuple[Floats, Floats] | None = field(default=None, init=False)  # z, and H there
    _gauged: Curvature = field(default=Curvature(np.full(1, np.nan), None, None), init=False)

    def shaped(self, column: NDArray[Any]) -> NDArray[Any]:
        return column.reshape(len(self.coordinates.free), -1)

    def beta(self, z: Floats) -> Floats:
        return np.asarray(self.coordinates.whitener @ self.shaped(z))

    def centred(self, z: Floats) -> Floats:
        z, rows = self.shaped(z).copy(), self._centred_rows
        z[rows] -= z[rows].mean(axis=1, keepdims=True)
        return z.reshape(-1, 1)

    @property
    def _centred_rows(self) -> slice:
        return slice(1 if self.problem.wanted.l1 else None)

    def _ridge_times(self, beta: Floats) -> Floats:
        return 0 * beta if self.problem.ridge is None else self.problem.ridge @ beta

    def evaluate(self, z: Floats) -> Local:
        beta, back, variances = (
            self.beta(z),
            self.coordinates.whitener.T,
            self.coordinates.variances,
        )
        gauge = "diagonal" if variances is None else "totals"
        gauge = "none" if self.sample or _near(z, self._gauged.z, STALE_DIAGONAL) else gauge
        sums = self.dataset.reduce(
            passes.class_sums, self.problem.design, beta, cells=CELLS, gauge=gauge
        )
        if sums.totals is not None:
            totals, level = back @ sums.totals / self.weight, sums.totals[:1] / self.weight
            if variances is None:
                diagonal = back.power(2) @ sums.diagonal / self.weight
            else:  # as if each class's rows had the spread of all, about a mean of their own
                diagonal = level * variances + totals**2 / level.clip(EPS**2)
            self._gauged = Curvature(z, totals, diagonal)
        pull = self._ridge_times(beta)
        value = sums.of_loss[0] / self.weight + (beta * pull).sum() / 2
        gradient = self.centred(back @ (sums.gradient / self.weight + pull))
        return Local(value, gradient, self._gauged._replace(z=z), sums.of_loss)

    def summed(self, rows: Dataset, z: Floats, dtype: type) -> Floats:
        """The Hessian on these rows, with a curvature filled in where it is blind: (r·K, r·K)."""
        (r, classes), problem = self.shaped(z).shape, self.problem
        whitener = np.asarray(self.coordinates.whitener @ np.eye(r))
        arguments = problem.design, self.beta(z), whitener
        pairs = rows.resized(len(z), len(z) ** 2).reduce(passes.pair_sums, *arguments, dtype=dtype)
        weight = self.weight if rows is self.dataset else weight_of(rows, problem)
        # A row's Hessian is Σ pₖ·pₗ·(eₖ − eₗ)(eₖ − eₗ)ᵀ over pairs, in which nothing cancels.
        hessian = np.asarray(pairs).reshape(classes, r, classes, r).transpose(1, 0, 3, 2) / -weight
        own, blind = np.arange(classes), np.arange(r)[self._centred_rows]
        hessian[:, own, :, own] = 0
        ridge = whitener.T @ self._ridge_times(whitener)
        hessian[:, own, :, own] = ridge - hessian.sum(axis=3).transpose(1, 0, 2)
        hessian[blind, :, blind] += np.einsum("jkjk->j", hessian)[blind, None, None] / classes**2
        return np.asarray(hessian.reshape(len(z), len(z)))

    def _at(self, z: Floats) -> Floats:
        assert self.sample
        exact, kept = self.sample is self.dataset, self._summed
        if not (kept and _near(z, kept[0], 0 if exact else STALE)):
            dtype = np.float64 if exact else self.coordinates.dtype
            self._summed = kept = z, self.summed(self.sample, z, dtype)
        return kept[1]

    def times(self, curvature: Curvature, move: Floats) -> Floats:
        if self.sample is self.dataset:
            return np.asarray(self._at(curvature.z) @ move)
        length = float(np.linalg.norm(move)) or 1.0  # so that float32 can hold it
        change, rows = self.beta(move / length), self.dataset
        both = np.hstack([self.beta(curvature.z), change]).astype(self.coordinates.dtype)
        product = rows.reduce(passes.hessian_times, self.problem.design, both, cells=CELLS)
        product = np.asarray(product) / self.weight + self._ridge_times(change)
        return np.asarray(self.centred(self.coordinates.whitener.T @ product) * length)

    def solve(
        self, curvature: Curvature, b: Floats, free: Bools, damping: Floats, enough: Floats
    ) -> Solved:
        inverse = self._inverse(curvature, free, damping.item())
        if self.sample is self.dataset:
            return Solved(inverse(b), np.inf, np.int32(0))

        def times(move: Floats) -> Floats:
            return np.asarray((self.times(curvature, move) + damping * move) * free)

        return conjugate_gradients(times, inverse, b, 1, enough, MOST_PRODUCTS).found

    def _inverse(self, curvature: Curvature, free: Bools, damping: float) -> Map:
        if curvature.diagonal is not None:
            diagonal = curvature.diagonal + self.coordinates.ridge + damping
            by_class = centred_diagonal(curvature.totals, diagonal, self.shaped(free))
            return lambda b: self.centred(by_class(self.shaped(b)))
        hessian = self._at(curvature.z)
        if self.sample is not self.dataset:
            damping += UNSEEN_CURVATURE * np.median(hessian.diagonal()[free[:, 0]])
        inverse = inverse_of(hessian, free, damping)
        return lambda b: self.centred(inverse(b))


def _near(z: Floats, other: Floats, share: float) -> bool:
    return bool(np.linalg.norm(z - other) <= share * np.linalg.norm(z))


def weight_of(rows: Dataset, problem: LargeProblem) -> float:
    classes = len(rows.source.reading.classes)
    return float(rows.reduce(passes.class_weights, problem.design, classes=classes).sum())


def inverse_of(hessian: Floats, free: Bools, damping: float = 0) -> Map:
    """Over the free rows and columns. More damping is added if rounding makes that necessary."""
    from scipy.linalg import cho_solve
    from scipy.linalg.lapack import dpotrf

    at = np.flatnonzero(free)
    own, share, failed = hessian[at][:, at], EPS, True
    while failed:
        extra = np.diag(damping + share * (own.diagonal() + EPS**2))
        upper, failed = dpotrf(own + extra, overwrite_a=True)
        share, failed = 100 * share, failed and share < 1

    def times(b: Floats) -> Floats:
        x = np.zeros_like(b)
        x[at] = cho_solve((upper, False), b[at], check_finite=False) if len(at) else 0
        return x

    return times

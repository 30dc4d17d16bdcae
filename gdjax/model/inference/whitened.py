"""The covariance of θ from a whitener: classical, or a sandwich of any kind.

The classical one is σ²(XᵀWX)⁻¹ for the squared loss, and H⁻¹ for a likelihood with no scale, where
H is the Hessian of Σw·loss. For the user's own loss, with derivative ψ, it is
H⁻¹ · Σwψ² / Σwψ′ · Σw / (m − rank). If ψ′ depends on the noise, H is the expected Hessian.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdjax.arrays import TINY, Array, Bools, Floats
from gdjax.data.compact import Compact
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import Precise, dot, rounded
from gdjax.linalg.factors import cholesky, inverse
from gdjax.model.inference.covariance import (
    BLIND_SHARE,
    Covariance,
    less_overlap,
    marking_conservative,
    matrix_less_overlap,
)
from gdjax.model.inference.curvature import expected_curvature, is_steady
from gdjax.model.inference.kinds import Kind, for_rows, lags_of, name_of
from gdjax.model.inference.sandwich import Meat, by_dependent_rows, by_rows, can_estimate, wald
from gdjax.solvers.problem import LossSums, Minimum

POOLED_ROWS = 2  # for each term: the rows that a pooled variance counts as, beside the real ones


@dataclass(frozen=True)
class WhitenedCovariance(Covariance):
    """Target j's θ has covariance (axes·Sⱼ)(axes·Sⱼ)ᵀ. Keeping the factors keeps the digits."""

    axes: Floats  # (p, r), over the θ in use
    whitener: Floats  # the same directions for β, (p, r), with the intercept's row in any case
    roots: Floats  # each S: (k, r, r), or (k, 1, 1) for a multiple of the identity
    blind: Floats | None  # (r, j): directions whose variance the residuals cannot show
    overlap: Floats | None = None  # like the roots, of what two ways of clustering count twice

    def stderr(self) -> Floats:
        return np.where(self.identified[:, None], self.deviations(self.axes), np.nan)

    def matrix(self) -> Floats:
        estimated = self.identified & ~self.is_blind(self.axes)
        axes = np.where(estimated[:, None], self.axes, np.nan)

        def of(roots: Floats) -> Floats:
            spread = _spread(axes, roots)
            return np.asarray(np.moveaxis(spread @ spread.mT, 0, -1))

        added = of(self.roots)
        return added if self.overlap is None else matrix_less_overlap(added, of(self.overlap))

    def of_predictions(self, design: Design, X: Array | Compact, slices: int) -> Floats:
        return self.deviations(combine(rounded(design.expand(X, slices > 0)), self.whitener, 0).T)

    def condition_number(self) -> float:
        return float(np.linalg.cond(self.axes))

    @property
    def curves(self) -> bool:
        return not np.isnan(self.roots).all()

    def is_blind(self, directions: Floats) -> Bools:
        """Whether each of the directions (j, r) has no standard error."""
        if self.blind is None:
            return np.zeros(len(directions), bool)
        unit = directions / _sizes(directions)
        lost = np.linalg.norm(unit @ self.blind, axis=1)
        return np.asarray(lost > BLIND_SHARE * np.linalg.norm(unit, axis=1))

    def deviations(self, directions: Floats) -> Floats:
        """The standard error along each direction, (j, k), or NaN."""
        size = _sizes(directions)
        if self.roots.shape[1] == 1:
            found = size * np.linalg.norm(directions / size, axis=1)[:, None] * self.roots[:, 0].T
        else:
            found = size * np.hypot.reduce(directions / size @ self.roots, axis=2).T
        if self.overlap is not None:
            overlap = size * np.hypot.reduce(directions / size @ self.overlap, axis=2, initial=0).T
            found = less_overlap(found, overlap)
        return np.where(self.is_blind(directions)[:, None], np.nan, found)


def _spread(directions: Floats, roots: Floats) -> Floats:
    """directions (j, r) times each S: (k, j, r)."""
    return directions * roots if roots.shape[1] == 1 else directions @ roots


def _sizes(directions: Floats) -> Floats:
    """To divide by, since squares may overflow."""
    return np.asarray(abs(directions).max(axis=1, keepdims=True, initial=TINY))


def whitened_covariance(minimum: Minimum, kind: Kind) -> WhitenedCovariance | None:
    """At the minimum of a cost with no penalty. None if the rows are too few to estimate it."""
    loss, design, whitening = (
        minimum.problem.loss,
        minimum.problem.design,
        minimum.problem.whitening,
    )
    spare = minimum.observations - whitening.rank
    if not can_estimate(loss, kind, minimum.observations, whitening.rank):
        return None
    kind = for_rows(kind, minimum.rows)
    if loss.likelihood or minimum.sums is None or is_steady(minimum.sums):
        whitener, found = _by_hessian(minimum, kind)
    else:
        whitener, found = whitening.whitener, _by_expected_hessian(minimum, minimum.sums, kind)

    slopes = slice(1 - design.first, None)
    f_value = np.full(len(found.roots), np.nan)
    if loss.quadratic and not found.blind.size:
        f_value = _wald(minimum.end.z[slopes], found, slopes)
    scale = design.targets.scale[:, None, None]
    known = WhitenedCovariance(
        name_of(kind),
        spare if kind == "classical" and not loss.likelihood else math.inf,
        whitening.identified[design.first :],
        f_value,
        found.degrees_of_freedom,
        (design.unshifted(whitener, whitening.slices) * design.units)[design.first :],
        np.asarray(rounded(whitener)),
        found.roots * scale,
        found.blind if found.blind.size else None,
        None if found.overlap is None else found.overlap * scale,
        clusters=found.clusters,
        lags=lags_of(kind),
    )
    return marking_conservative(known)


class _Whitened(NamedTuple):
    """The covariance of the whitened coefficients, with fields as in `WhitenedCovariance`."""

    roots: Floats
    blind: Floats
    degrees_of_freedom: float
    overlap: Floats | None = None
    clusters: tuple[int, ...] = ()

    @staticmethod
    def of(meat: Meat, bread: Floats, mean: float = 1.0) -> "_Whitened":
        """Between inverse Hessians of bread / mean."""
        overlap = None if meat.overlap is None else bread @ roots_of(meat.overlap) / mean
        roots, blind = bread @ roots_of(meat.variance) / mean, bread @ meat.blind
        return _Whitened(roots, blind, meat.degrees_of_freedom, overlap, meat.clusters)


def _by_hessian(minimum: Minimum, kind: Kind) -> tuple[Precise, _Whitened]:
    """With a whitener for which the Hessian is the identity."""
    whitening = minimum.problem.whitening
    whitener, curved = whitening.whitener, minimum.hessian is not None
    expected = kind == "classical" and minimum.information is not None
    if (hessian := minimum.information if expected else minimum.hessian) is not None:
        whitener = dot(whitener, inverse(cholesky(hessian, 0).factor), whitening.slices)
    if kind == "classical":
        spare = minimum.observations - whitening.rank
        return whitener, _Whitened(minimum.deviation[:, None, None], np.zeros(0), spare)
    meat = _meat(minimum, whitener, curved, kind)
    return whitener, _Whitened.of(meat, np.eye(whitening.rank))


def _by_expected_hessian(minimum: Minimum, sums: LossSums, kind: Kind) -> _Whitened:
    """For a loss such as Huber's, whose Hessian on these rows is itself noisy."""
    whitener, rank = minimum.problem.whitening.whitener, minimum.problem.whitening.rank
    spare = minimum.observations - rank
    if (curvature := expected_curvature(minimum, sums)) is None:
        return _Whitened(np.full((1, 1, 1), np.nan), np.eye(rank), spare)
    if kind == "classical":
        meat = Meat(_pooled_variance(minimum, sums, curvature.shape), np.zeros((rank, 0)), spare)
    else:
        meat = _meat(minimum, whitener, False, kind)
    return _Whitened.of(meat, np.asarray(np.linalg.inv(curvature.shape), float), curvature.mean)


def _pooled_variance(minimum: Minimum, sums: LossSums, shape: Floats) -> Floats:
    """Of J′, (1, r, r), for noise that depends on nothing but the weights."""
    rank, rows = len(shape), sums.weight**2 / sums.weight_squared
    if minimum.problem.loss.kinked:  # a quantile's score is the same whatever the noise
        shape = np.eye(rank)
    if math.isclose(rows, sums.rows):  # all the weights are equal
        return np.asarray(sums.score_squared / sums.weight / (rows - rank) * shape[None])
    # A bounded score does not shrink as its weight grows, so the rows must show its size.
    variance, blind, *_ = by_rows(minimum, minimum.problem.whitening.whitener, False, "HC2")
    pooled = shape * np.trace(variance[0]) / (np.trace(shape) - np.trace(blind.T @ shape @ blind))
    variance = variance + blind @ (blind.T @ pooled @ blind) @ blind.T
    return np.asarray(variance + min(1, POOLED_ROWS * rank / rows) * (pooled - variance))


def _meat(minimum: Minimum, whitener: Precise, curved: bool, kind: Kind) -> Meat:
    if isinstance(kind, str) and kind != "clustered":
        return by_rows(minimum, whitener, curved, kind)
    return by_dependent_rows(minimum, whitener, curved, kind)


def roots_of(variances: Floats) -> Floats:
    values, vectors = np.linalg.eigh(variances)
    return np.asarray(vectors * np.sqrt(values.clip(0))[:, None])


def _wald(z: Floats, found: _Whitened, slopes: slice) -> Floats:
    """F for each target, from the whitened slopes z (r, k)."""
    roots, overlap = found.roots, found.overlap
    if roots.shape[1] == 1 and overlap is None:
        return np.asarray(np.square(z).sum(axis=0) / roots[:, 0, 0] ** 2 / len(z))
    variances = roots[:, slopes] @ roots[:, slopes].mT
    if overlap is not None:
        variances -= overlap[:, slopes] @ overlap[:, slopes].mT
    return np.array([wald(own, variance) for own, variance in zip(z.T, variances, strict=True)])

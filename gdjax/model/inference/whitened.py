"""The covariance of θ from a whitener: classical, robust to unequal variances, or clustered."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdjax.arrays import TINY, Array, Bools, Floats
from gdjax.data.compact import Compact
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import Precise, dot, rounded
from gdjax.linalg.factors import cholesky, inverse
from gdjax.model.inference.covariance import BLIND_SHARE, Covariance
from gdjax.model.inference.curvature import expected_curvature, is_steady
from gdjax.model.inference.sandwich import Meat, by_clusters, by_rows, can_estimate, wald
from gdjax.solvers.problem import LossSums, Minimum

POOLED_ROWS = 2  # for each term: the rows that a pooled variance counts as, beside the real ones


@dataclass(frozen=True)
class WhitenedCovariance(Covariance):
    """Target j's θ has covariance (axes·Sⱼ)(axes·Sⱼ)ᵀ. Keeping the factors keeps the digits."""

    axes: Floats  # (p, r), over the θ in use
    whitener: Floats  # the same directions for β, (p, r), with the intercept's row in any case
    roots: Floats  # each S: (k, r, r), or (k, 1, 1) for a multiple of the identity
    blind: Floats | None  # (r, j): directions whose variance the residuals cannot show

    def stderr(self) -> Floats:
        return np.where(self.identified[:, None], self.deviations(self.axes), np.nan)

    def matrix(self) -> Floats:
        estimated = self.identified & ~self.is_blind(self.axes)
        roots = self.spread(np.where(estimated[:, None], self.axes, np.nan))
        return np.asarray(np.moveaxis(roots @ roots.mT, 0, -1))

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

    def spread(self, directions: Floats) -> Floats:
        """directions (j, r) times each S: (k, j, r)."""
        return directions * self.roots if self.roots.shape[1] == 1 else directions @ self.roots

    def deviations(self, directions: Floats) -> Floats:
        """The standard error along each direction, (j, k), or NaN."""
        size = _sizes(directions)
        if self.roots.shape[1] == 1:
            found = size * np.linalg.norm(directions / size, axis=1)[:, None] * self.roots[:, 0].T
        else:
            found = size * np.hypot.reduce(self.spread(directions / size), axis=2).T
        return np.where(self.is_blind(directions)[:, None], np.nan, found)


def _sizes(directions: Floats) -> Floats:
    """To divide by, since squares may overflow."""
    return np.asarray(abs(directions).max(axis=1, keepdims=True, initial=TINY))


def whitened_covariance(minimum: Minimum, kind: str) -> WhitenedCovariance | None:
    """At the minimum of a cost with no penalty. None if the rows are too few to estimate it."""
    loss, design, whitening = (
        minimum.problem.loss,
        minimum.problem.design,
        minimum.problem.whitening,
    )
    spare = minimum.observations - whitening.rank
    if not can_estimate(loss, kind, minimum.observations, whitening.rank):
        return None
    if loss.likelihood or minimum.sums is None or is_steady(minimum.sums):
        whitener, found = _by_hessian(minimum, kind)
    else:
        whitener, found = whitening.whitener, _by_expected_hessian(minimum, minimum.sums, kind)

    slopes = slice(1 - design.first, None)
    f_value = np.full(len(found.roots), np.nan)
    if loss.quadratic and not found.blind.size:
        f_value = _wald(minimum.end.z[slopes], found.roots, slopes)
    return WhitenedCovariance(
        kind,
        spare if kind == "classical" and not loss.likelihood else math.inf,
        whitening.identified[design.first :],
        f_value,
        found.degrees_of_freedom,
        (design.unshifted(whitener, whitening.slices) * design.units)[design.first :],
        np.asarray(rounded(whitener)),
        found.roots * design.targets.scale[:, None, None],
        found.blind if found.blind.size else None,
    )


class _Whitened(NamedTuple):
    """The covariance of the whitened coefficients, with fields as in `WhitenedCovariance`."""

    roots: Floats
    blind: Floats
    degrees_of_freedom: float


def _by_hessian(minimum: Minimum, kind: str) -> tuple[Precise, _Whitened]:
    """With a whitener for which the Hessian is the identity."""
    whitening = minimum.problem.whitening
    whitener, curved = whitening.whitener, minimum.hessian is not None
    if minimum.hessian is not None:
        whitener = dot(whitener, inverse(cholesky(minimum.hessian, 0).factor), whitening.slices)
    if kind == "classical":
        spare = minimum.observations - whitening.rank
        return whitener, _Whitened(minimum.deviation[:, None, None], np.zeros(0), spare)
    meat = _meat(minimum, whitener, curved, kind)
    return whitener, _Whitened(_roots(meat.variance), meat.blind, meat.degrees_of_freedom)


def _by_expected_hessian(minimum: Minimum, sums: LossSums, kind: str) -> _Whitened:
    """For a loss such as Huber's, whose Hessian on these rows is itself noisy."""
    whitener, rank = minimum.problem.whitening.whitener, minimum.problem.whitening.rank
    spare = minimum.observations - rank
    if (curvature := expected_curvature(minimum, sums)) is None:
        return _Whitened(np.full((1, 1, 1), np.nan), np.eye(rank), spare)
    if kind == "classical":
        meat = Meat(_pooled_variance(minimum, sums, curvature.shape), np.zeros((rank, 0)), spare)
    else:
        meat = _meat(minimum, whitener, False, kind)
    bread = np.linalg.inv(curvature.shape)
    roots = bread @ _roots(meat.variance) / curvature.mean
    return _Whitened(roots, bread @ meat.blind, meat.degrees_of_freedom)


def _pooled_variance(minimum: Minimum, sums: LossSums, shape: Floats) -> Floats:
    """Of J′, (1, r, r), for noise that depends on nothing but the weights."""
    rank, rows = len(shape), sums.weight**2 / sums.weight_squared
    if math.isclose(rows, sums.rows):  # all the weights are equal
        return np.asarray(sums.score_squared / sums.weight / (rows - rank) * shape[None])
    # A bounded score does not shrink as its weight grows, so the rows must show its size.
    variance, blind, _ = by_rows(minimum, minimum.problem.whitening.whitener, False, "HC2")
    pooled = shape * np.trace(variance[0]) / (np.trace(shape) - np.trace(blind.T @ shape @ blind))
    variance = variance + blind @ (blind.T @ pooled @ blind) @ blind.T
    return np.asarray(variance + min(1, POOLED_ROWS * rank / rows) * (pooled - variance))


def _meat(minimum: Minimum, whitener: Precise, curved: bool, kind: str) -> Meat:
    if kind == "clustered":
        return by_clusters(minimum, whitener, curved)
    return by_rows(minimum, whitener, curved, kind)


def _roots(variances: Floats) -> Floats:
    values, vectors = np.linalg.eigh(variances)
    return np.asarray(vectors * np.sqrt(values.clip(0))[:, None])


def _wald(z: Floats, roots: Floats, slopes: slice) -> Floats:
    """F for each target, from the whitened slopes z (r, k)."""
    if roots.shape[1] == 1:
        return np.asarray(np.square(z).sum(axis=0) / roots[:, 0, 0] ** 2 / len(z))
    variances = roots[:, slopes] @ roots[:, slopes].mT
    return np.array([wald(own, variance) for own, variance in zip(z.T, variances, strict=True)])

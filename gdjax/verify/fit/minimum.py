"""The normal equation, solved for the step from a fit's θ to the minimum.

For the squared loss, θ − H⁻¹J′(θ) solves XᵀXθ = Xᵀy from any θ, and rounds less than a solution
from 0 does. For other losses it is Newton's step, which measures the error of a θ near the minimum.
"""

from typing import Any

import numpy as np

from gdjax.verify.fit.oracle import Measure
from gdjax.verify.oracles import Floats


def minimum(measure: Measure) -> tuple[Floats, Floats]:
    """The minimiser and a bound on its error, each (p, k). The bound may be infinite."""
    solved = [
        _step(measure, target, measure.theta[:, target]) for target in range(measure.theta.shape[1])
    ]
    step, error = np.moveaxis(np.array(solved), 0, -1)
    return measure.theta - step, error + 2 * np.spacing(abs(measure.theta))


def _step(measure: Measure, target: int, theta: Floats) -> tuple[Floats, Floats]:
    """`theta` is the measure's, or that with some coefficients set to 0."""
    means, oracle, zeroed = measure.means, measure.oracle, measure.theta[:, target] - theta
    l2, l1, doubt = measure.penalty
    l2, l1, doubt = l2[:, 0], l1[:, target], doubt[:, 0]
    pull = l2 * theta + l1 * np.sign(theta)
    gradient = means.gradient[:, target] - means.hessian @ zeroed + pull
    gradient_error = measure.gradient_error[:, target] + doubt * (l2 * abs(theta) + l1)
    hessian, norms = means.hessian + np.diag(l2), np.sqrt(means.stiffness + l2)
    # Rounding moves entry (i, j) of the Hessian by at most blurᵢ·normⱼ + normᵢ·blurⱼ.
    raw = np.sqrt(means.stiffness) + abs(measure.centre) * np.sqrt(means.stiffness[0])
    blur = measure.rounding / 2 * norms + oracle.noise * raw + doubt * np.sqrt(l2)
    unknown = np.zeros_like(theta), np.full_like(theta, np.inf)
    if not np.isfinite(hessian + gradient).all():
        return unknown

    free = np.flatnonzero((theta != 0) | (l1 == 0))
    if oracle.fit.rank < len(theta) and not oracle.fit.l2:
        free = _independent(hessian, norms, free, measure)
    inverse, square = np.zeros_like(hessian), np.ix_(free, free)
    units = np.outer(norms, norms)[square]
    try:
        root = np.linalg.inv(np.linalg.cholesky(hessian[square] / units))
    except np.linalg.LinAlgError:
        return unknown
    inverse[square] = root.T @ root / units
    if not (feedback := 2 * blur @ abs(inverse) @ norms) < 0.5:
        return unknown

    # The rounding of h acts like a change of y, so it is amplified less than that of the sums.
    step, wobble = inverse @ gradient, np.sqrt(means.slope_error[target])
    if (crossing := (l1 > 0) & (np.sign(theta) * (theta - step) < 0)).any():
        # The step holds only up to l1's kinks. Stop the coefficients that meet theirs first.
        share = np.where(crossing, theta / step, np.inf)
        return _step(measure, target, theta * (share > np.median(share[crossing])))
    reach, travel = np.sqrt(abs(inverse.diagonal())), abs(step) + abs(zeroed)
    moved = blur * (norms @ travel) + norms * (blur @ travel)
    error = (abs(inverse) @ (gradient_error + moved) + wobble * reach) / (1 - feedback)

    # A coefficient that l1 holds at 0, or that depends on others, must not gain by moving alone.
    held = np.setdiff1d(np.flatnonzero(norms), free)
    left = gradient - hessian @ step
    excess = left - left.clip(-l1 * (theta == 0), l1 * (theta == 0))
    uncertain = gradient_error + moved
    uncertain = uncertain + abs(hessian @ inverse) @ uncertain + wobble * norms
    step[held], error[held] = (np.stack([excess, uncertain]) / norms**2)[:, held]

    # The centred terms have another intercept.
    step += zeroed
    step[0] -= measure.centre @ step
    error[0] += abs(measure.centre) @ (error + measure.rounding * abs(step))
    return step, error


def _independent(hessian: Floats, norms: Floats, free: Any, measure: Measure) -> Any:
    """As many of the free columns as the fit's rank allows, the most distinct first."""
    from scipy.linalg.lapack import dpstrf

    free = free[norms[free] > 0]
    if not len(free):
        return free
    scaled = (hessian / np.outer(norms, norms))[np.ix_(free, free)]
    _, order, rank, _ = dpstrf(scaled, tol=len(free) * measure.rounding)
    fit = measure.oracle.fit
    # Only l1 can leave fewer independent columns free than the rank.
    return free[order[: min(rank, fit.rank) if fit.l1 else fit.rank] - 1]

"""The normal equation, solved for the step from a fit's θ to the minimum.

For the squared loss, θ − H⁻¹J′(θ) solves XᵀXθ = Xᵀy from any θ, and rounds less than a solution
from 0 does. For other losses it is Newton's step, which measures the error of a θ near the minimum.
"""

import numpy as np

from gdjax.arrays import Floats, Ints
from gdjax.verify.fit.oracle import Evaluation
from gdjax.verify.oracles import MOST_FEEDBACK


def minimum(at: Evaluation) -> tuple[Floats, Floats]:
    """The minimiser and a bound on its error, each (p, k). The bound may be infinite."""
    step_of = _step if at.oracle.has_hessian else _steps_alone
    solved = [step_of(at, target, theta) for target, theta in enumerate(at.theta.T)]
    step, error = np.moveaxis(np.array(solved), 0, -1)
    return at.theta - step, error + 2 * np.spacing(abs(at.theta))


def _steps_alone(at: Evaluation, target: int, theta: Floats) -> tuple[Floats, Floats]:
    """With too many terms for a Hessian: how far each θ would move, were the others held."""
    l2, l1, doubt = (part[:, min(target, part.shape[1] - 1)] for part in at.penalty)
    gradient = at.means.gradient[:, target] + l2 * theta + l1 * np.sign(theta)
    excess = gradient - np.where(theta == 0, gradient.clip(-l1, l1), 0)
    # A row that has no curvature at θ, as in Huber's tails, has it once it is fitted.
    curvature = np.maximum(
        at.means.diagonal, at.means.square * bool(at.oracle.fit.model.loss.delta)
    )
    curvature = np.where(curvature + l2 > 0, curvature + l2, 1)
    error = at.gradient_error[:, target] + doubt * (l2 * abs(theta) + l1)
    return excess / curvature, (error + np.sqrt(at.means.h_error[target] * curvature)) / curvature


def _step(at: Evaluation, target: int, theta: Floats) -> tuple[Floats, Floats]:
    """One target's step and its error bound, from the evaluated θ or that with some zeros."""
    means, oracle, zeroed = at.means, at.oracle, at.theta[:, target] - theta
    l2, l1, doubt = at.penalty
    l2, l1, doubt = l2[:, 0], l1[:, target], doubt[:, 0]
    gradient = means.gradient[:, target] - means.hessian @ zeroed
    gradient += l2 * theta + l1 * np.sign(theta)
    gradient_error = at.gradient_error[:, target] + doubt * (l2 * abs(theta) + l1)
    hessian, norms = means.hessian + np.diag(l2), np.sqrt(means.diagonal + l2)
    # Rounding moves entry (i, j) of the Hessian by at most blurᵢ·normⱼ + normᵢ·blurⱼ.
    raw = np.sqrt(means.diagonal) + abs(at.centre) * np.sqrt(means.diagonal[0])
    blur = at.rounding / 2 * norms + oracle.noise * raw + doubt * np.sqrt(l2)
    unknown = np.zeros_like(theta), np.full_like(theta, np.inf)
    if not np.isfinite(hessian + gradient).all():
        return unknown

    free = np.flatnonzero((theta != 0) | (l1 == 0))
    if oracle.fit.rank < len(theta) and not oracle.fit.l2:
        free = _independent(hessian, norms, free, at)
    inverse, square = np.zeros_like(hessian), np.ix_(free, free)
    units = np.outer(norms, norms)[square]
    try:
        root = np.linalg.inv(np.linalg.cholesky(hessian[square] / units))
    except np.linalg.LinAlgError:
        return unknown
    inverse[square] = root.T @ root / units
    if not (feedback := 2 * blur @ abs(inverse) @ norms) < MOST_FEEDBACK:
        return unknown

    # The rounding of h acts like a change of y, so it is amplified less than that of the sums.
    step, h_error = inverse @ gradient, np.sqrt(means.h_error[target])
    if (crossing := (l1 > 0) & (np.sign(theta) * (theta - step) < 0)).any():
        # The step holds only up to l1's kinks. Stop the coefficients that meet theirs first.
        share = np.where(crossing, theta / step, np.inf)
        return _step(at, target, np.where(share > np.median(share[crossing]), theta, 0))
    reach, travel = np.sqrt(abs(inverse.diagonal())), abs(step) + abs(zeroed)
    moved = blur * (norms @ travel) + norms * (blur @ travel)
    error = (abs(inverse) @ (gradient_error + moved) + h_error * reach) / (1 - feedback)

    # Coefficients that l1 holds at 0, or that depend on others, are optimal only if J does not
    # fall when one of them moves alone. Such a move is their step.
    held = np.setdiff1d(np.flatnonzero(norms), free)
    left = gradient - hessian @ step
    excess = left - np.where(theta == 0, left.clip(-l1, l1), 0)
    uncertain = gradient_error + moved
    uncertain = uncertain + abs(hessian @ inverse) @ uncertain + h_error * norms
    step[held], error[held] = (np.stack([excess, uncertain]) / norms**2)[:, held]

    # The centred terms have another intercept.
    step += zeroed
    step[0] -= at.centre @ step
    error[0] += abs(at.centre) @ (error + at.rounding * abs(step))
    return step, error


def _independent(hessian: Floats, norms: Floats, free: Ints, at: Evaluation) -> Ints:
    """As many of the free columns as the fit's rank allows, the most distinct first."""
    from scipy.linalg.lapack import dpstrf

    free = free[norms[free] > 0]
    if not len(free):
        return free
    scaled = (hessian / np.outer(norms, norms))[np.ix_(free, free)]
    _, order, rank, _ = dpstrf(scaled, tol=len(free) * at.rounding)
    fit = at.oracle.fit
    # Only l1 can leave fewer independent columns free than the rank.
    return np.asarray(free[order[: min(rank, fit.rank) if fit.l1 else fit.rank] - 1])

"""The minimum of a table's cost for many l1, each started from the last.

Neighbours on a path have nearly the same zeros. So a few Newton steps on the other coefficients
usually arrive, and the optimality (KKT) conditions show whether they did. Where they did not, the
active-set method that `fit` uses takes over from the same start.
"""

from collections.abc import Iterator

import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.core.active_set import GRADIENT_ROUNDING
from gdjax.core.preconditioned import Point
from gdjax.solvers.coordinates import Coordinates
from gdjax.solvers.table import Table

MOST_STEPS = 200  # for one l1; more suggest that the set of zeros is going round in circles
LEAST_PIVOT = 1e-5  # of unit columns: a Cholesky factor with a smaller one has under 6 digits
SETTLED = 1e-6  # the relative length of a last step, which then leaves an error of its square


def lasso_path(coordinates: Coordinates, best: Floats, l1: Floats) -> Iterator[Floats]:
    """For each l1, the θ (p, k) of a `Point` where ‖z − best‖² / 2 plus the penalty is least.

    l1 counts in multiples of the coordinates' own. θ is NaN where it is not surely the minimum.
    """
    penalty, preconditioner = coordinates.penalty, coordinates.preconditioner
    factor, theta = preconditioner.factor, np.zeros((len(penalty.metric), best.shape[1]))
    X = factor if penalty.l2 is None else np.vstack([factor, np.diag(penalty.ridge[:, 0])])
    Y = np.vstack([best, np.zeros((len(X) - len(best), best.shape[1]))])
    norms = np.linalg.norm(X, axis=0)[:, None]
    norms[norms == 0] = 1
    X = X / norms.T
    square, thresholds = X.T @ X, penalty.lasso / norms
    for each in l1.tolist():
        targets = zip(Y.T, (theta * norms).T, each * thresholds.T, strict=True)
        found = np.transpose([_by_newton(X, square, *target) for target in targets]) / norms
        if not np.isfinite(found).all():
            own, start = penalty._replace(l1=each * np.asarray(penalty.l1)), factor @ theta
            table = Table(coordinates.z, best, Point(start, theta), preconditioner, own)
            points, certain = table.descend()
            found = np.where(certain, points[-1].theta, np.nan)
        theta = found if np.isfinite(found).all() else theta
        yield found


def _by_newton(X: Floats, square: Floats, y: Floats, theta: Floats, l1: Floats) -> Floats:
    """The minimum of ‖Xθ − y‖² / 2 + Σ l1·|θ|, or NaN. X has unit columns, and square is XᵀX."""
    from scipy.linalg.lapack import dpotrf, dpotrs

    signs, factor, settled = np.sign(theta), None, False
    for _ in range(MOST_STEPS):
        downhill = (y - X @ theta) @ X
        if settled or not signs.any():
            rounding = GRADIENT_ROUNDING * EPS * (np.linalg.norm(y) + abs(theta).sum())
            excess = np.where(signs == 0, abs(downhill) - l1 - rounding, 0)
            if not (entering := excess > 0).any():
                return theta
            # More coefficients than rows would have no Newton step.
            entering[np.argsort(-excess)[max(1, len(X) - np.count_nonzero(signs)) :]] = False
            signs, factor = np.where(entering, np.sign(downhill), signs), None
        (active,) = signs.nonzero()
        if factor is None:
            factor, failed = dpotrf(square[active][:, active], clean=False)
            if failed or factor.diagonal().min() < LEAST_PIVOT:
                break
        move = np.zeros_like(theta)
        move[active] = dpotrs(factor, (downhill - l1 * signs)[active])[0]
        crossing = (theta + move) * signs < 0
        settled = not crossing.any() and bool(move @ move <= SETTLED**2 * (theta @ theta))
        if crossing.any():  # go as far as the first zero, so that the cost never rises
            zero_at = np.divide(-theta, move, out=np.full(len(move), np.inf), where=crossing)
            leaving, factor = zero_at == zero_at.min(), None
            theta, signs = np.where(leaving, 0, theta + zero_at.min() * move), signs * ~leaving
        else:
            theta = theta + move
    return np.full_like(theta, np.nan)

"""For a loss such as Huber's when the noise is far above δ, so that J is nearly all flat facets.

Newton's step then learns of one bend at a time. Stretching the loss along the residuals makes it
smooth, and its minimum is followed as the stretch is taken away.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from gdjax.core.preconditioned import Point
from gdjax.solvers.evaluate import Evaluation
from gdjax.solvers.problem import LossSums

FEW_CURVED = 0.05  # the share of rows with curvature below which plain steps are slow
EASING = 4.0  # each stage has this many times less stretch than the last
MOST_STRETCH = 1e14  # beyond it δ is lost in the rounding of the residuals
FLAT = 1e-11  # a curvature or a gradient this small beside its terms is rounding


def stretches(sums: LossSums) -> list[float]:
    """From the one that brings a typical residual within δ, down towards 1. None are for a loss
    that has curvature enough, or has none even where h = y.
    """
    if sums.curvature > 0 and sums.curvature**2 > FEW_CURVED * sums.weight * sums.curvature_squared:
        return []
    if not sums.score_squared > 0:
        return []
    # δ is a typical score over the curvature at h = y.
    first = (
        math.sqrt(sums.missed_squared / sums.score_squared) * sums.curvature_change / sums.weight
    )
    if not EASING < first < math.inf:
        return []
    stages = int(math.log(min(first, MOST_STRETCH), EASING))
    return [EASING**stage for stage in range(stages, 0, -1)]


def follow(minimise: Callable[[float, Point], Point], start: Point, stages: list[float]) -> Point:
    """A start for the unstretched loss. `minimise(stretch, start)` solves one stage."""
    last = None
    for stretch in stages:
        found = start = minimise(stretch, start)
        if last is not None:  # while the same rows are within δ, θ is linear in the stretch
            start = jax.tree.map(lambda new, old: new + (new - old) / EASING, found, last)
        last = found
    return start


def distance_to_flat_minimum(at: Evaluation) -> float:
    """In z, for a convex loss whose minimum may be a whole facet, as a median of two rows is."""
    if at.hessian is None or not at.finite:
        return math.inf
    values, vectors = np.linalg.eigh(at.hessian)
    gradient, curved = vectors.T @ at.gradient[:, 0], abs(values) > FLAT * abs(values).max()
    typical_score = math.sqrt(at.sums.score_squared / at.sums.weight)
    if (values[curved] < 0).any() or (abs(gradient[~curved]) > FLAT * typical_score).any():
        return math.inf
    return float(np.linalg.norm(gradient[curved] / values[curved]))

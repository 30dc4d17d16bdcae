"""The l1 values to try when the user names none."""

from dataclasses import replace

import numpy as np

from gdjax.arrays import Floats
from gdjax.data.dataset import Dataset
from gdjax.design.terms import Terms, shared_terms
from gdjax.model.fit import fit_rows
from gdjax.model.inputs import outputs_of
from gdjax.model.options import Options
from gdjax.solvers.classes.passes import class_sums
from gdjax.solvers.large.passes import derivative_sums
from gdjax.solvers.large.problem import LargeProblem

PATH_LENGTH = 50
# The last l1 as a share of the first. With fewer rows than terms, less would only fit the noise.
LEAST_SHARE, LEAST_SHARE_IF_WIDE = 1e-3, 1e-2
MARGIN = 1e-10  # relative, so that rounding leaves no slope at the first l1
KINK = 1e-5  # relative: how far from a kink the solver surely tells its two sides apart


def path_from(zeroing: float, wide: bool) -> Floats:
    """Evenly spaced in their logarithms, down from the least l1 at which every slope is 0."""
    if not zeroing:
        return np.zeros(1)
    shares = np.geomspace(1, LEAST_SHARE_IF_WIDE if wide else LEAST_SHARE, PATH_LENGTH)
    return zeroing * (1 + MARGIN) * shares


def zeroing_l1(dataset: Dataset, terms: Terms, options: Options) -> float:
    """The least l1 at which every slope is 0: the largest gradient of a slope, at that model."""
    loss, intercept = options.row_loss, options.intercept
    plain = Options(intercept=intercept, loss=loss, standardize=options.standardize)
    problem = LargeProblem.of(dataset, replace(plain, l1=1).specification(terms), factored=False)
    theta = np.zeros((terms.count - problem.design.first, outputs_of(dataset.source, options)))
    cost = 0.0
    if intercept:  # l2 leaves an intercept alone, and spares the passes for standard errors
        constant = shared_terms((0,) * len(terms.degrees), terms.crossed)
        null = fit_rows(dataset, constant, replace(plain, l2=1), True)
        theta[:1], cost = null.theta, null.cost
    gradient = _gradient(problem, theta)
    if loss.kinked and intercept:  # of the slopes at the kink, the one that leaves the intercept
        nudge = KINK * cost * np.eye(len(theta), 1)
        below, above = _gradient(problem, theta - nudge), _gradient(problem, theta + nudge)
        if below[0, 0] < 0 < above[0, 0]:
            gradient = (below * above[0] - above * below[0]) / (above[0] - below[0])
    slopes = problem.slots[1:]
    least = (abs(gradient[slopes]) / problem.metric[slopes]).max(initial=0) / problem.weight
    # With a kink, exactly that l1 has many minima, of which only one is without slopes.
    return float(least * (1 + KINK if loss.kinked else 1))


def _gradient(problem: LargeProblem, theta: Floats) -> Floats:
    """Of the summed loss, (P, k), for τ in the targets' own units."""
    design, rows, loss = problem.design, problem.passes.dataset, problem.wanted.loss
    beta = problem.beta(theta)
    if loss.quadratic:
        return np.asarray(-problem.passes.squares(beta).downhill * design.targets.scale)
    if loss.per_class:
        return np.asarray(rows.reduce(class_sums, design, beta, gauge="none").gradient)
    sums = rows.reduce(derivative_sums, design, beta, np.zeros(()), loss=loss, form="none")
    return np.asarray(sums.gradient)

"""The l1 values to try when the user names none."""

from dataclasses import replace

import numpy as np

from gdjax.arrays import Floats
from gdjax.data.dataset import Dataset
from gdjax.design.terms import Terms, shared_terms
from gdjax.model.fit import fit_rows
from gdjax.model.options import Options
from gdjax.solvers.large.passes import derivative_sums
from gdjax.solvers.large.problem import LargeProblem

PATH_LENGTH = 50
# The last l1 as a share of the first. With fewer rows than terms, less would only fit the noise.
LEAST_SHARE, LEAST_SHARE_IF_WIDE = 1e-3, 1e-2
MARGIN = 1e-10  # relative, so that rounding leaves no slope at the first l1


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
    design, passes = problem.design, problem.passes
    theta = np.zeros((terms.count - design.first, len(design.targets.scale)))
    if intercept:  # l2 leaves an intercept alone, and spares the passes for standard errors
        constant = shared_terms((0,) * len(terms.degrees), terms.crossed)
        theta[:1] = fit_rows(dataset, constant, replace(plain, l2=1), True).theta
    beta = problem.beta(theta)
    if loss.quadratic:
        gradient = passes.squares(beta).downhill * design.targets.scale
    else:
        arguments = design, beta, np.zeros(())
        gradient = passes.dataset.reduce(derivative_sums, *arguments, loss=loss, form="none")[1]
    slopes = problem.slots[1:]
    return float((abs(gradient[slopes]) / problem.metric[slopes]).max(initial=0) / problem.weight)

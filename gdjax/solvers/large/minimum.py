"""The minimum of a problem with many terms, by factored or by matrix-free steps."""

import math
from typing import NamedTuple

from gdjax.arrays import Bools, Floats
from gdjax.core.truncated_newton import Local
from gdjax.linalg.arrow import Arrow, ArrowFactor
from gdjax.solvers.large import dependence
from gdjax.solvers.large.descent import LargeDescent, Method
from gdjax.solvers.large.hessians import Factored, MatrixFree
from gdjax.solvers.large.problem import SUM_ROUNDING, LargeProblem
from gdjax.solvers.problem import CONVERGED, Estimate, Extent

# The relative distance from the minimum to aim for. Each rests on a bound that is seldom near.
FACTORED_TOL, MATRIX_FREE_TOL = 1e-9, 1e-7
ASSUMED_CURVATURE = 1e-4  # of scaled columns, unless conjugate gradients meet less


class Landing(NamedTuple):
    """What standard errors are made from."""

    problem: LargeProblem
    beta: Floats  # (P, k)
    free: Bools  # (P,): columns that span the others
    identified: Bools  # (P,)
    gram: ArrowFactor
    end: Local


class Found(NamedTuple):
    estimate: Estimate
    landing: Landing | None  # None where there are no standard errors


def large_minimum(
    problem: LargeProblem, theta0: Floats | None, extent: Extent, products: int
) -> Found | None:
    """None if the columns are too nearly dependent for their sums to be factored.

    A matrix-free descent gives up after about this many `products` with the Hessian.
    """
    if isinstance(problem.gram, Arrow):
        gram = problem.gram.factor(problem.used)
        method = _factored(problem, problem.gram, gram)
    else:
        gram, method = None, matrix_free(problem, products)
    if method is None:
        return None
    descent = LargeDescent(problem, method, extent, products)
    end = descent.run(theta0)
    beta = end.beta if extent.steps == 0 else method.dependence.least_norm(end.beta)
    error = math.inf if beta is None else float(end.error)
    beta = end.beta if beta is None else beta
    estimate = descent.estimate(end._replace(beta=beta, error=error))
    if gram is None or problem.penalised:
        return Found(estimate, None)
    free, identified = method.dependence.free, method.dependence.identified
    return Found(estimate, Landing(problem, beta, free, identified, gram, end.local))


def _factored(problem: LargeProblem, gram: Arrow, plain: ArrowFactor) -> Method | None:
    factor, diagonal = plain, gram.diagonal
    if problem.ridge is not None:
        whole = gram.plus(problem.ridge)
        factor, diagonal = whole.factor(problem.used), whole.diagonal
        if len(factor.dropped):
            return None
    spread = float(diagonal @ factor.variances)  # the trace of the scaled inverse
    if SUM_ROUNDING * spread > CONVERGED:
        return None
    settled = dependence.unexamined(problem)._replace(rank=plain.rank)
    if not (found := settled if problem.penalised else dependence.by_factor(problem, plain)):
        return None
    return Method(Factored(problem.ridge, (gram, factor)), found, 1 / max(1, spread), FACTORED_TOL)


def matrix_free(problem: LargeProblem, products: int) -> Method:
    hessian = MatrixFree(problem.ridge, problem.passes, problem.weight, problem.sizes, products)
    found = dependence.unexamined(problem)
    if not problem.penalised:
        found = dependence.by_probe(problem, hessian)
    return Method(hessian, found, ASSUMED_CURVATURE, MATRIX_FREE_TOL)

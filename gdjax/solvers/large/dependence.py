"""Dependent columns among many terms, and the coefficients of least norm that fit alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Array, Bools, Floats
from gdjax.core.conjugate_gradients import centred_diagonal, conjugate_gradients
from gdjax.data.block import Block
from gdjax.design.design import Design
from gdjax.linalg.arrow import ArrowFactor
from gdjax.solvers.large.hessians import MatrixFree
from gdjax.solvers.large.passes import Diagonal, row_weights
from gdjax.solvers.large.problem import LargeProblem

INVOLVED = 1e-6  # the least share of a dependence that a column must have to be part of it
EXACT = 1e-9  # the most that a dependence may miss by on the rows, beside the sizes of its terms
RESIDUAL = 1e-13  # relative, of the solves that find what the rows cannot see
PROBE_INVOLVED = 1e-5  # as INVOLVED, of a random direction


class Dependence(NamedTuple):
    rank: int
    identified: Bools  # (P,)
    free: Bools  # (P,): the columns whose coefficients descent moves
    least_norm: Callable[[Floats], Floats | None]  # β, or None if it could not be found


def by_factor(problem: LargeProblem, factor: ArrowFactor) -> Dependence | None:
    """None if columns that the sums cannot tell apart do differ on the rows."""
    norms = np.sqrt(problem.gram.diagonal)[:, None]
    present = problem.used & (norms[:, 0] > 0)
    identified = _apart_from_constants(problem, present)
    if not len(factor.dropped):
        return Dependence(factor.rank, identified, present, lambda beta: beta * present[:, None])
    null = factor.null_space()
    null /= abs(norms * null).max(axis=0)
    null *= abs(norms * null) > INVOLVED / 100
    if not _vanishes(problem, null @ np.cos(np.arange(1, null.shape[1] + 1))[:, None]):
        return None
    unshifted = problem.unshift @ null
    unshifted *= abs(unshifted) > INVOLVED * (abs(problem.unshift) @ abs(null))
    free = present.copy()
    free[factor.dropped] = False

    def least_norm(beta: Floats) -> Floats:
        beta, weighed = beta * present[:, None], problem.metric * unshifted
        lengths = np.linalg.norm(weighed, axis=0)
        excess = problem.metric * (problem.unshift @ beta)
        return np.asarray(beta - null / lengths @ np.linalg.lstsq(weighed / lengths, excess)[0])

    return Dependence(factor.rank, identified & ~unshifted.any(axis=1), free, least_norm)


def _apart_from_constants(problem: LargeProblem, present: Bools) -> Bools:
    """A constant column has been shifted to 0, but in the user's units it shares the intercept."""
    return np.asarray(present & (abs(problem.unshift) @ (problem.used & ~present) == 0))


def _vanishes(problem: LargeProblem, direction: Floats) -> bool:
    design, dataset = problem.design, problem.passes.dataset
    squares = dataset.reduce(_squared_values, design, direction) / problem.weight
    return bool(squares <= EXACT**2 * (problem.gram.diagonal @ direction[:, 0] ** 2))


def _squared_values(block: Block, design: Design, beta: Array) -> Array:
    block = design.weighed(block)
    squares: Array = (row_weights(block) * design.matrix(block.X).matvec(beta)[0] ** 2).sum()
    return squares


def by_probe(problem: LargeProblem, hessian: MatrixFree) -> Dependence:
    """What a solve cannot recover of a random β, from its values on the rows, is a dependence.

    The rank is then only known not to exceed the count given.
    """
    gram, sizes = problem.gram, problem.sizes
    assert isinstance(gram, Diagonal)
    present = problem.used & (gram.diagonal > 0)
    free, totals = present[:, None], gram.totals[:, None]

    def recovered(beta: Floats, diagonal: Floats) -> Floats | None:
        b = hessian.times(gram, beta) * free
        enough = RESIDUAL * np.linalg.norm(b / sizes, axis=0)
        precondition = centred_diagonal(totals, diagonal, free)
        found = conjugate_gradients(
            lambda x: hessian.times(gram, x) * free, precondition, b, sizes, enough, hessian.limit
        ).found
        return found.x if found.products < hessian.limit else None

    probe = np.random.default_rng(0).normal(size=sizes.shape) / sizes * free
    found = recovered(probe, gram.diagonal[:, None])
    lost = probe if found is None else probe - found
    involved = abs(lost * sizes) > PROBE_INVOLVED

    def least_norm(beta: Floats) -> Floats | None:
        if not involved[1:].any():
            return beta * free
        # Where the preconditioner is the norm's own metric, a solve from 0 adds no dependence.
        centring = totals**2 * problem.design.intercept
        squares, among = problem.metric**2, involved & (problem.metric > 0)
        level = np.exp(np.log(sizes[among] ** 2 / squares[among]).mean())
        return recovered(
            beta * free, np.where(among, level * squares + centring, gram.diagonal[:, None])
        )

    rank = min(int(present.sum()) - int(involved.any()), int(problem.sums.rows))
    unshifted = abs(problem.unshift @ (lost * involved) * sizes) > PROBE_INVOLVED
    identified = _apart_from_constants(problem, present) & ~unshifted[:, 0]
    return Dependence(rank, identified, present, least_norm)


def unexamined(problem: LargeProblem) -> Dependence:
    """A penalty settles dependent columns by itself."""
    present = problem.used & (problem.gram.diagonal > 0)
    rank = min(int(present.sum()), int(problem.sums.rows))
    return Dependence(rank, present, present, lambda beta: beta * present[:, None])

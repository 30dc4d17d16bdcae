"""The coordinates z that steps are taken in, which are the same for each class: β = F·z."""

from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.linalg.arrow import Arrow
from gdjax.solvers.large.problem import LargeProblem

SINGLE_RANGE = 1e3  # the most that may cancel in a sum that is taken in float32
SINGLE_SIZES = (1e-12, 1e12)  # of columns whose products float32 can hold


class Coordinates(NamedTuple):
    """Row 0 of z is the intercept's. In a whitening, the columns and l2's Hessian are diagonal."""

    whitener: Any  # F, (P, r): an array, or a diagonal SciPy matrix that only scales
    factor: Any  # its inverse, (r, P)
    free: Bools  # (r, 1): the rows of z that move
    variances: Floats | None  # of the whitened columns, (r, 1); None if they are only scaled
    ridge: Floats  # the diagonal of l2's Hessian, (r, 1)
    dtype: Any  # enough for curvature


def scaled(problem: LargeProblem, free: Bools) -> Coordinates:
    from scipy.sparse import diags_array

    sizes = problem.sizes
    ridge = 0 * sizes if problem.ridge is None else problem.ridge.diagonal()[:, None] / sizes**2
    scaling, inverse = diags_array(free / sizes[:, 0]), diags_array(free * sizes[:, 0])
    return Coordinates(scaling, inverse, free[:, None], None, ridge, np.float64)


def whitened(problem: LargeProblem, gram: Arrow, free: Bools, curvature: float) -> Coordinates:
    """For a Hessian of about `curvature` times the Gram matrix, plus l2's."""
    at, intercept = np.flatnonzero(free[1:]) + 1, problem.design.intercept
    sizes, means = problem.sizes[at], problem.means[at] * intercept
    square = (gram @ np.eye(len(free))[:, at])[at] - np.outer(means, means)
    ridge = 0 * square if problem.ridge is None else problem.ridge[at][:, at].toarray()
    square, ridge = (each / sizes / sizes.T for each in (square, ridge))

    # A penalty may dwarf some columns, so the sum is scaled again.
    whole = square + ridge / curvature
    roots = np.sqrt(whole.diagonal())[:, None]
    values, vectors = np.linalg.eigh(whole / roots / roots.T)
    values = values.clip(np.finfo(float).eps * len(values))
    axes, inverse = vectors / np.sqrt(values) / roots, (vectors * np.sqrt(values) * roots).T
    penalties = np.zeros(len(at))
    if problem.ridge is not None:
        penalties, turn = np.linalg.eigh(axes.T @ ridge @ axes)
        axes, inverse = axes @ turn, turn.T @ inverse

    whitener, factor = np.zeros((len(free), len(at) + 1)), np.zeros((len(at) + 1, len(free)))
    whitener[at, 1:], factor[1:, at] = axes / sizes, inverse * sizes.T
    whitener[0] = np.append(intercept, -means @ whitener[at, 1:])
    factor[0] = problem.means * intercept
    in_range = ((SINGLE_SIZES[0] < sizes) & (sizes < SINGLE_SIZES[1])).all()
    single = in_range and abs(axes).max(initial=1) < SINGLE_RANGE
    return Coordinates(
        whitener,
        factor,
        np.append(intercept, np.ones(len(at), bool))[:, None],
        np.append(0, (axes * (square @ axes)).sum(axis=0).clip(0))[:, None],
        np.append(0, penalties.clip(0))[:, None],
        np.float32 if single else np.float64,
    )

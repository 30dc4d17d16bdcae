"""Descent on a compressed table: a few rows with the same squared cost as all the real ones."""

import math
from typing import NamedTuple

import jax
import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.core import solver
from gdjax.core.objective import Penalty, cost
from gdjax.core.preconditioned import DescentState, Point, PreconditionedDescent, Preconditioner
from gdjax.solvers.compiled import on_host

STEPS = 2  # the first arrives, and the second removes its rounding
ROUND_TO = 16  # tables are padded with zeros to a multiple of this, so that few shapes are compiled


class Table(NamedTuple):
    """J = ‖Xz − y‖² / 2 plus the penalty, in the coordinates z that the preconditioner whitens."""

    X: Floats  # (n, r)
    y: Floats  # (n, k)
    start: Point
    preconditioner: Preconditioner
    penalty: Penalty

    @staticmethod
    def unpenalised(X: Floats, y: Floats, z: Floats | None = None) -> "Table":
        """For orthonormal columns X. Each array may have a first axis of separate tables."""
        *batch, _, r = X.shape

        def empty(*shape: int) -> Floats:
            return np.zeros((*batch, *shape))

        start = Point(empty(r, y.shape[-1]) if z is None else z, empty(0, y.shape[-1]))
        return Table(
            X, y, start, Preconditioner(empty(0, r), None), Penalty(None, None, empty(0, 1))
        )

    def descend(self) -> tuple[list[Point], bool]:
        """The point after each step, and whether the last is known to be the minimum."""
        (X, y, start, preconditioner, penalty), rows = self, (-2,)
        padded = Table(
            _padded(X),
            _padded(y, rows),
            Point(*(_padded(part, rows) for part in start)),
            jax.tree.map(_padded, preconditioner),
            penalty._replace(metric=_padded(penalty.metric, rows)),
        )
        terms = math.prod(padded.X.shape[:-2]) * padded.X.shape[-1]
        z, theta, certain = on_host(_descend if X.ndim == 2 else _descend_each, terms, padded)
        z, theta = z[..., : X.shape[-1], :], theta[..., : start.theta.shape[-2], :]
        points = [Point(z[..., i, :, :], theta[..., i, :, :]) for i in range(STEPS)]
        return points, bool(certain.all())


def _descend(table: Table) -> tuple[jax.Array, jax.Array, jax.Array]:
    def evaluate(state: DescentState) -> tuple[jax.Array, jax.Array]:
        value, gradient = jax.value_and_grad(cost)(state.point.z, table.X, table.y)
        return len(table.X) * value, len(table.X) * gradient

    descent = PreconditionedDescent(evaluate, table.preconditioner, table.penalty)
    states = solver.scan(descent, descent.init(table.start), STEPS)
    return states.point.z, states.point.theta, states.certain[-1]


_descend_each = jax.vmap(_descend)


def _padded(array: Array, axes: tuple[int, ...] = (-2, -1)) -> Floats:
    shape = list(array.shape)
    for axis in axes:
        shape[axis] = ROUND_TO * max(1, math.ceil(shape[axis] / ROUND_TO))
    padded = np.zeros(shape)
    padded[..., : array.shape[-2], : array.shape[-1]] = array
    return padded

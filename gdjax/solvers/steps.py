"""Descent on a whitened table, and the record of where a solver has been."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.arrays import matmul
from gdjax.core.descent import run
from gdjax.core.objective import cost
from gdjax.data.devices import float64_on


class Point(NamedTuple):
    """One model in three coordinates: the frame's, the basis's and the scaled user's."""

    z: Array  # (r, k)
    beta: Any  # (p, k), perhaps `DoubleDouble`
    tau: Array  # (p, k)


def whitened_descent(
    rows: Array, whitener: Array, target: Array, start: Array | None = None
) -> Array:
    """The iterates, (3, r, k), of two steps at α = 1 on ‖rows·whitener·z − target‖² / 2.

    rows·whitener has orthonormal columns, so one step arrives and the next removes its rounding.
    """
    start = np.zeros((whitener.shape[1], target.shape[1])) if start is None else start
    if not start.size:
        return np.stack([start] * 3)
    with float64_on():
        return np.asarray(_two_steps(rows, whitener, target, start))


def _whitened_cost(z: Array, rows: Array, whitener: Array, target: Array) -> Array:
    return len(rows) * cost(matmul(whitener, z), rows, target)


@jax.jit
def _two_steps(rows: Array, whitener: Array, target: Array, start: Array) -> Array:
    data = rows, whitener, target
    return run(_whitened_cost, start, data, learning_rate=1.0, steps=2, record_every=1).path

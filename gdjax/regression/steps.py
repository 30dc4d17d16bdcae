"""Descent on a whitened table, and the record of where a solver has been."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.core.cost import cost
from gdjax.core.descent import run
from gdjax.extended import Array
from gdjax.rows.devices import float64_on


class Point(NamedTuple):
    """One model in three coordinates: the frame's, the basis's and the scaled user's."""

    z: Array  # (r, k)
    beta: Any  # (p, k), perhaps `Wide`
    tau: Array  # (p, k)


def whitened_descent(rows: Array, target: Array, start: Array | None = None) -> Array:
    """The iterates, (3, r, k), of two steps at α = 1 on ‖rows·z − target‖² / 2.

    The columns of `rows` are orthonormal, so one step arrives and the next removes its rounding.
    """
    start = np.zeros((rows.shape[1], target.shape[1])) if start is None else start
    if not start.size:
        return np.stack([start] * 3)
    with float64_on():
        return np.asarray(_two_steps(rows, target, start))


@jax.jit
def _two_steps(rows: Array, target: Array, start: Array) -> Array:
    rate = float(len(rows))  # `cost` takes a mean over the rows
    return run(cost, start, (rows, target), learning_rate=rate, steps=2, record_every=1).path

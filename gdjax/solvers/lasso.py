"""The l1 penalty: whitened steps on the coefficients that are not zero, certified by KKT."""

import numpy as np

from gdjax.arrays import EPS
from gdjax.arrays import Loose as Array
from gdjax.linalg.factors import inverse, triangle
from gdjax.solvers.steps import whitened_descent


def lasso(rows: Array, residual: Array, start: Array, l1: Array) -> tuple[list[Array], bool]:
    """Minimise ‖rows·(τ − start) − residual‖² / 2 + Σ l1ⱼ|τⱼ| over a vector τ.

    Returns τ after each step, and whether the last one meets the conditions for a minimum.
    """
    norms = np.linalg.norm(rows, axis=0)
    norms[norms == 0] = 1
    rows, tau, l1 = rows / norms, start * norms, l1 / norms
    size, course, settled = np.linalg.norm(residual), [start], 0

    def objective(trial: Array) -> float:
        return float(np.square(rows @ (trial - tau) - residual).sum() / 2 + l1 @ abs(trial))

    for _ in range(100 + 20 * len(tau)):
        pull, signs = residual @ rows, np.sign(tau)
        excess = (abs(pull) - l1 - 32 * EPS * (size + abs(tau).sum())) * (tau == 0)
        entering = np.argsort(-excess)[: np.count_nonzero(excess > 0) * (settled > 0)]
        active = np.count_nonzero(tau)
        entering = entering[: max(1, min(max(32, active), len(rows) - active))]
        if settled > 1 and not len(entering):  # the second step removed the rounding of the first
            return course, True
        while True:
            signs[entering] = np.sign(pull[entering])
            direction = _newton(rows, pull - l1 * signs, np.flatnonzero(signs))
            backwards = direction[entering] * signs[entering] <= 0
            if not backwards.any():
                break
            signs[entering[backwards]] = 0
            entering = entering[~backwards]
            if settled > 1 and not len(entering):
                return course, True

        after = tau + direction
        crossing = after * signs < 0
        settled = 0 if crossing.any() else 1 if len(entering) else settled + 1
        if crossing.any():
            reach = np.where(crossing, -tau / np.where(crossing, direction, 1), np.inf)
            lengths = (reach.min(), *(t for t in (0.1, 0.3, 1) if t > reach.min()))
            after = min(
                (np.where(reach <= t, 0, tau + t * direction) for t in lengths), key=objective
            )
        tau, residual = after, residual - rows @ (after - tau)
        course.append(tau / norms)
    return course, False


def _newton(rows: Array, pull: Array, active: Array) -> Array:
    """The step to the minimum over the active coefficients, if none of them changes sign."""
    count, direction = len(active), np.zeros(len(pull))
    if count:
        # With dependent columns, the floor gives a long step that the first zero cuts short.
        factor = triangle(np.concatenate([rows[:, active], 1e-14 * np.eye(count)]))
        whitener = inverse(factor)
        # Padding keeps the shape, and so the compiled loop, the same from step to step.
        size = min(len(pull), max(256, 2 ** count.bit_length()))
        table, target = np.zeros((size, size)), np.zeros((size, 1))
        table[:count, :count], target[:count, 0] = factor @ whitener, pull[active] @ whitener
        direction[active] = whitener @ whitened_descent(table, np.eye(size), target)[-1, :count, 0]
    return direction

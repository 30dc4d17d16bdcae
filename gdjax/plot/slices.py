"""A fit's cost along one or two parameters, with the others held where the fit left them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Floats
from gdjax.core.losses import Loss
from gdjax.core.objective import Penalty
from gdjax.data.block import Block
from gdjax.data.compact import densely
from gdjax.data.devices import float64_on
from gdjax.data.sums import add
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.rows import FitRows
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.problem import Specification

CURVATURE_ROWS = 4096  # sampled for the remainder, which then has an error of about 2%


@dataclass(frozen=True)
class Slice:
    """J(θ + δ) = J(θ) + δᵀJ′(θ) + a remainder, where δ has d entries.

    The first two come from all the rows, and so does the squared loss's remainder, δᵀHδ/2. For
    other losses the remainder comes from a sample, so the minimum still lies where it should.
    """

    theta: Floats  # (d,)
    level: float  # J(θ), less the penalty on these parameters
    gradient: Floats  # (d,), of the mean loss
    hessian: Floats  # (d, d)
    penalty: Penalty  # on these parameters
    loss: Loss
    sample: Floats  # (rows, 3 + d): h, y, the weight and the terms
    rows: int

    @property
    def estimated(self) -> bool:
        return self.loss.name != "squared" and len(self.sample) < self.rows

    def __call__(self, points: Floats) -> Floats:
        """J at each of the points (..., d)."""
        moves = points - self.theta
        if self.loss.name == "squared":
            remainder = (moves @ self.hessian * moves).sum(axis=-1) / 2
        else:
            with float64_on():
                flat = _remainder(moves.reshape(-1, len(self.theta)), self.sample, self.loss)
            remainder = np.asarray(flat).reshape(moves.shape[:-1])
        penalty = self.penalty.value(points[..., None])
        return np.asarray(self.level + moves @ self.gradient + remainder + penalty)


@partial(jax.jit, static_argnames="loss")
def _remainder(moves: jax.Array, sample: jax.Array, loss: Loss) -> jax.Array:
    h, y, weights = sample.T[:3]

    def at(move: jax.Array) -> jax.Array:
        change = sample[:, 3:] @ move
        before, linear = jax.jvp(lambda h: loss(h, y), (h,), (change,))
        return jnp.average(loss(h + change, y) - before - linear, weights=weights)

    return jnp.asarray(jax.lax.map(at, moves))


def cut(fit: Fit, rows: FitRows, chosen: Sequence[int], target: int) -> Slice:
    """One pass over the rows, and one more for a penalty on standardized terms."""
    design, loss = fit.model.design, fit.model.loss
    if loss.per_class:
        raise DataError("the shape of J is not drawn for the multinomial loss")
    monomials = [list(design.terms.monomials[design.first + at]) for at in chosen]

    def evaluate(block: Block) -> tuple[tuple[Any, ...], Floats]:
        h, y = rows.linear(block), block.y[:, target]
        w = np.ones(len(h)) if block.weights is None else block.weights
        X = densely(block.X)
        terms = np.array([X[:, each].prod(axis=1, dtype=float) for each in monomials])
        if loss.name == "squared":
            value, score, curvature = (w @ (h - block.y) ** 2).sum() / 2, w * (h[:, target] - y), w
        else:
            (value, *_), score, curvature = differentiate(
                h[:, 0], block._replace(offset=None), np.zeros(()), loss, True
            )
        sums = len(w), w.sum(), value, terms @ score, terms * curvature @ terms.T
        return sums, np.vstack([h[:, target], y, w, terms]).T

    rng = np.random.default_rng(0)
    total, sample, keys = (0,) * 5, np.zeros((0, 3 + len(chosen))), np.zeros(0)
    for sums, part in rows.map(evaluate):
        total = add(total, sums)
        if loss.name != "squared":  # keep the rows with the smallest random keys
            keys = np.append(keys, rng.random(len(part)))
            kept = np.argpartition(keys, min(CURVATURE_ROWS, len(keys) - 1))[:CURVATURE_ROWS]
            sample, keys = np.concatenate([sample, part])[kept], keys[kept]
    count, weight, value, gradient, hessian = total
    if not (np.isfinite(value) and np.isfinite(hessian).all()):
        lost = ": a saved or pickled model has lost its own loss" if loss.name == "custom" else ""
        raise DataError(f"J is not finite on these rows{lost}")

    wanted = Specification(design.terms, fit.intercept, loss, fit.l2, fit.l1, fit.standardize)
    with np.errstate(all="ignore"):
        penalty = wanted.penalty(rows.dataset)
    theta, metric = fit.theta.reshape(len(fit.theta), -1), penalty.metric[design.first :]
    others = theta.copy()
    others[chosen, target] = 0
    level = value / weight + float(penalty._replace(metric=metric).value(others))
    own = penalty._replace(metric=metric[list(chosen)])
    derivatives = np.asarray(gradient / weight), np.asarray(hessian / weight)
    return Slice(theta[chosen, target], level, *derivatives, own, loss, sample, count)

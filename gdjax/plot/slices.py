"""A fit's cost along one or two parameters, with the others held where the fit left them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.devices import float64_on
from gdjax.data.sums import add
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.rows import Reader
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.gram import compress
from gdjax.solvers.penalty import Penalty

SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Slice:
    """J(θ + δ) = J(θ) + δᵀJ′(θ) + a remainder, where δ has d entries.

    The first two come from all the rows, and so does the squared loss's remainder, δᵀHδ/2. For
    other losses the remainder comes from a sample, so the minimum still lies where it should.
    """

    theta: Array  # (d,)
    level: float  # J(θ), less the penalty on these parameters
    gradient: Array  # (d,), of the mean loss
    hessian: Array  # (d, d)
    l2: Array  # (d,), the factors of θ²/2
    l1: Array  # (d,), and of |θ|
    loss: Loss
    sample: Array  # (rows, 3 + d): h, y, the weight and the terms
    rows: int

    @property
    def estimated(self) -> bool:
        return self.loss.name != "squared" and len(self.sample) < self.rows

    def __call__(self, points: Array) -> Array:
        """J at each of the points (..., d)."""
        moves = points - self.theta
        if self.loss.name == "squared":
            remainder = (moves @ self.hessian * moves).sum(axis=-1) / 2
        else:
            with float64_on():
                flat = _remainder(moves.reshape(-1, len(self.theta)), self.sample, self.loss)
            remainder = np.asarray(flat).reshape(moves.shape[:-1])
        penalty = points**2 @ self.l2 / 2 + abs(points) @ self.l1
        return self.level + moves @ self.gradient + remainder + penalty


@partial(jax.jit, static_argnames="loss")
def _remainder(moves: Array, sample: Array, loss: Loss) -> Array:
    h, y, weights = sample.T[:3]

    def at(move: Array) -> Array:
        change = sample[:, 3:] @ move
        before, linear = jax.jvp(lambda h: loss(h, y), (h,), (change,))
        return jnp.average(loss(h + change, y) - before - linear, weights=weights)

    return jax.lax.map(at, moves)


def cut(fit: Fit, reader: Reader, chosen: Sequence[int], target: int) -> Slice:
    """One pass over the rows, and one more for a penalty on standardized terms."""
    design, loss = fit.model.design, fit.model.loss
    monomials = [list(design.terms.monomials[design.first + at]) for at in chosen]

    def measure(block: Block) -> tuple[tuple[Any, ...], Array]:
        h, y = reader.linear(block), block.y[:, target]
        w = np.ones(len(h)) if block.weights is None else block.weights
        terms = np.array([block.X[:, each].prod(axis=1, dtype=float) for each in monomials])
        if loss.name == "squared":
            value, slope, bend = (w @ (h - block.y) ** 2).sum() / 2, w * (h[:, target] - y), w
        else:
            (value, *_), slope, bend = differentiate(h[:, 0], block, np.zeros(()), loss, True)
        sums = len(w), w.sum(), value, terms @ slope, terms * bend @ terms.T
        return sums, np.vstack([h[:, target], y, w, terms]).T

    rng = np.random.default_rng(0)
    total, sample, keys = (0,) * 5, np.zeros((0, 3 + len(chosen))), np.zeros(0)
    for sums, rows in reader.map(measure):
        total = add(total, sums)
        if loss.name != "squared":  # keep the rows with the smallest random keys
            keys = np.append(keys, rng.random(len(rows)))
            kept = np.argpartition(keys, min(SAMPLE_ROWS, len(keys) - 1))[:SAMPLE_ROWS]
            sample, keys = np.concatenate([sample, rows])[kept], keys[kept]
    count, weight, value, gradient, hessian = total
    if not (np.isfinite(value) and np.isfinite(hessian).all()):
        lost = ": a saved or pickled model has lost its own loss" * (loss.name == "custom")
        raise DataError(f"J is not finite on these rows{lost}")

    theta, metric = fit.theta.reshape(len(fit.theta), -1), _metric(fit, reader)
    others = theta.copy()
    others[chosen, target] = 0
    level = value / weight + Penalty(fit.l2, fit.l1, metric).change(0 * theta, others)
    factors = fit.l2 * metric[chosen] ** 2, fit.l1 * metric[chosen]
    derivatives = gradient / weight, hessian / weight
    return Slice(theta[chosen, target], level, *derivatives, *factors, loss, sample, count)


def _metric(fit: Fit, reader: Reader) -> Array:
    """How the penalty weighs each θ."""
    design = fit.model.design
    if not (fit.standardize and (fit.l2 or fit.l1)):
        return (np.arange(design.terms.count) > 0)[design.first :].astype(float)
    with np.errstate(all="ignore"):
        gram = compress(reader.dataset, design.terms, design.intercept, fit.model.loss)
        penalty = Penalty.of(reader.dataset, gram, fit.l2, fit.l1, True)
    return (penalty.metric / gram.design.units[:, 0])[design.first :]

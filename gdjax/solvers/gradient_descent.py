"""The user's own update, θ := θ − αJ′(θ) or an optimizer's, on the user's own columns."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, matmul
from gdjax.arrays import Loose as Array
from gdjax.core.descent import STEP_LIMIT, Descent, run
from gdjax.core.losses import Loss
from gdjax.core.objective import cost
from gdjax.data.block import Block, joined
from gdjax.data.dataset import Dataset
from gdjax.data.devices import float64_on
from gdjax.errors import DataError, DivergenceError
from gdjax.linalg.double_double import rounded
from gdjax.model.options import Options
from gdjax.solvers.minimum import Minimum

MAX_CELLS = 2**29
CONVERGED = 1e-6  # the relative distance from the minimiser that `Fit.converged` claims
ARRIVED = 1e-9  # where a run stops by itself


class Rules(NamedTuple):
    """What a run needs besides the rows. Vectors are (p, 1), over the θ in use."""

    l2: Array
    l1: Array
    goal: Array  # the minimiser, (p, k)
    gauge: Array  # turns θ − goal into scaled coordinates: a vector, or a matrix if rank is short
    size: Array  # of the goal in those coordinates, (k,)
    tol: Array

    def distance(self, theta: Array) -> Array:
        """From the minimiser, relative, for the worst target."""
        gap = theta - self.goal
        scaled = self.gauge * gap if self.gauge.shape[1] == 1 else matmul(self.gauge, gap)
        return (abs(scaled).max(axis=0) / self.size).max()


@lru_cache(maxsize=32)
def _objective(loss: Loss, l2: bool, l1: bool, proximal: bool) -> Any:
    def objective(theta: Array, X: Array, y: Array, weights: Array, rules: Rules) -> Array:
        value = cost(theta, X, y, weights, loss)
        if l2:
            value += jnp.sum(rules.l2 * theta**2) / 2
        if l1:  # the proximal step takes the place of this term's gradient
            lasso = jnp.sum(rules.l1 * theta * jnp.sign(theta))
            value += jax.lax.stop_gradient(lasso) if proximal else lasso
        return value

    return objective


def _shrink(theta: Array, rate: Array, rules: Rules) -> Array:
    return theta - jnp.clip(theta, -rate * rules.l1, rate * rules.l1)


def _arrived(theta: Array, grad: Array, before: Array, after: Array, rules: Rules) -> Array:
    return rules.distance(theta) <= ARRIVED


def _level(theta: Array, grad: Array, before: Array, after: Array, rules: Rules) -> Array:
    return abs(after - before) <= rules.tol * abs(before)


@dataclass(frozen=True)
class Textbook:
    """A fit's cost as a function of θ in the user's units, with its known minimum."""

    dataset: Dataset
    minimum: Minimum
    options: Options

    @cached_property
    def compressed(self) -> bool:
        return self.minimum.table is not None and not self.options.batch_size

    @cached_property
    def data(self) -> tuple[Array, Array, Array | None]:
        """X, y and the weights: the compressed table, or else every row."""
        if self.minimum.table and self.compressed:
            return *self.minimum.table.as_rows(), None
        design = self.minimum.design
        if (cells := self.minimum.rows * design.terms.count) > MAX_CELLS:
            raise DataError(
                f"mini-batches, and a set rate or optimizer with a loss other than the squared, "
                f"hold every term of every row in memory: {cells:,} values, and the limit is "
                f"{MAX_CELLS:,}. Leave those options out"
            )

        def expand(block: Block) -> Block:
            block = design.weighed(block)
            columns = block.X.T.astype(float)
            X = np.ones((len(block.X), design.terms.count - design.first))
            X[:, 1 - design.first :] = design.terms.evaluate(columns, columns).T
            return Block(X, block.y.astype(float), block.weights)

        shares = self.dataset.gather(list(self.dataset.scan(expand)))
        rows = joined([block for share in shares for block in share])
        return rows.X, rows.y, rows.weights

    @cached_property
    def columns(self) -> Array:
        """The compressed rows in the user's units, (r, p)."""
        design, frame = self.minimum.design, self.minimum.frame
        return (frame.factor @ rounded(design.reshift) / design.units.T)[:, design.first :]

    @cached_property
    def rules(self) -> Rules:
        design, frame, penalty = self.minimum.design, self.minimum.frame, self.minimum.penalty
        used = slice(design.first, None)
        metric = (penalty.metric[:, None] / design.units)[used]
        goal = design.theta(self.minimum.course[-1].tau)[used]
        gauge = sizes = np.hypot.reduce(self.columns, axis=0, initial=0)[:, None]
        if frame.rank < len(goal) and not penalty.l2:  # any minimiser will do
            axes = design.unshifted(frame.matrix, frame.slices) * design.units
            gauge = sizes * axes[used] @ self.columns
        y = np.sqrt(self.minimum.table.gram.targets) if self.minimum.table else 1
        floor = 100 * EPS / ARRIVED * y * design.targets.scale
        size = np.maximum(abs(sizes * goal).max(axis=0), floor).clip(1e-300)
        tol = np.float64(self.options.tol or 0)
        return Rules(penalty.l2 * metric**2, penalty.l1 * metric, goal, gauge, size, tol)

    @cached_property
    def curvatures(self) -> tuple[float, float]:
        """The least and the greatest eigenvalue of the Hessian at the minimum, apart from zeros."""
        rows = self.minimum.upper @ self.columns
        if self.minimum.penalty.l2:
            rows = np.concatenate([rows, np.diag(np.sqrt(self.rules.l2[:, 0]))])
        values = np.linalg.svd(rows, compute_uv=False) ** 2
        return (values[-1], values[0]) if len(values) else (0.0, 0.0)

    @property
    def stable_rate(self) -> float:
        """2/L. For the squared loss, full-batch descent converges just when α is below it."""
        return float(np.divide(2, self.curvatures[1]))

    @property
    def start(self) -> Array:
        design = self.minimum.design
        return self.options.start(design.terms.count, len(self.rules.size))[design.first :]

    @property
    def objective(self) -> Any:
        """J(theta, *data, rules)."""
        options, penalty = self.options, self.minimum.penalty
        proximal = options.optimizer is None
        return _objective(options.row_loss, bool(penalty.l2), bool(penalty.l1), proximal)

    def context(self) -> AbstractContextManager[None]:
        """Float64, on an accelerator only if there are real rows for it to work on."""
        return float64_on(None if self.compressed else next(iter(self.dataset.placement), None))

    @property
    def tol(self) -> float | None:
        """For the test for a minimum, which batches need because their costs are noise."""
        return self.options.tol if self.options.batch_size else None

    @property
    def until(self) -> Any:
        if self.options.tol is None:
            return _arrived if self.options.steps is None else None
        return None if self.options.batch_size else _level

    @property
    def prox(self) -> Any:
        return _shrink if self.minimum.penalty.l1 and self.options.optimizer is None else None

    def descend(self) -> Descent:
        options = self.options
        with self.context():
            return run(
                self.objective,
                self.start,
                self.data,
                learning_rate=options.learning_rate,
                steps=options.steps,
                tol=self.tol,
                optimizer=options.optimizer,
                batch_size=options.batch_size,
                key=options.seed,
                record_every=options.record_every,
                shared=(self.rules,),
                until=self.until,
                prox=self.prox,
            )

    def divergence(self, step: int | None = None) -> DivergenceError:
        rate = self.options.learning_rate
        when = "would diverge" if step is None else f"diverged by step {step}"
        if rate is None:
            return DivergenceError(f"descent {when}: give the optimizer a smaller rate")
        caveat = "" if self.compressed else " on all the rows near the minimum, and less elsewhere"
        return DivergenceError(
            f"descent {when} with learning_rate={rate:g}: the largest stable rate is about "
            f"{self.stable_rate:.3g}{caveat}. Use a smaller one, or leave learning_rate out"
        )

    def advice(self) -> str:
        """What to do about a run that ended short of the minimum."""
        least, greatest = self.curvatures
        needed = np.log(1 / CONVERGED) * np.divide(greatest, 1.9 * least)
        if self.options.learning_rate is None or self.options.batch_size:
            return "run more steps, or leave the optimizer, rate and batch size out"
        best = min(2 / (least + greatest), 1.9 / greatest)
        if needed > STEP_LIMIT:
            return (
                f"the best rate, learning_rate={best:.2g}, would need about {needed:.0e} steps on "
                "columns so unevenly scaled: leave learning_rate out"
            )
        smaller_tol = " and a smaller tol" * (self.options.tol is not None)
        return f"try learning_rate={best:.2g}{smaller_tol}, or leave learning_rate out"

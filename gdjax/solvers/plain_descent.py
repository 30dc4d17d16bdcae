"""The user's own update, θ := θ − αJ′(θ) or an optimizer's, on the user's own columns.

The steps come first. The minimum is found only when it is asked for: to judge where they ended, or
to stop a run that was given no other end.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, TINY, Array, Floats, matmul
from gdjax.core.arguments import Schedule
from gdjax.core.descent import STEP_LIMIT, run
from gdjax.core.losses import Loss
from gdjax.core.objective import Penalty, cost, objective
from gdjax.core.sparse import Entries
from gdjax.data.block import Block, joined
from gdjax.data.compact import densely
from gdjax.data.dataset import Dataset
from gdjax.data.devices import float64_on
from gdjax.design.scaling import first_fault, survey_all
from gdjax.errors import DataError, DivergenceError
from gdjax.solvers.any_loss import any_loss_minimum
from gdjax.solvers.least_squares import LeastSquares, least_squares
from gdjax.solvers.problem import CONVERGED, History, Minimum, Problem, Specification

MAX_CELLS = 2**29
ARRIVED = 1e-9  # the relative distance from the minimiser at which a run stops by itself
ROUNDINGS = 100  # of y, within which no run can place its predictions
SAFE_SHARE = 0.95  # of the stable limit, for a rate that is recommended


class Update(NamedTuple):
    """How to step, and for how long. See `fit`."""

    learning_rate: float | Schedule | None
    optimizer: Any
    steps: int | None
    tol: float | None
    batch_size: int | None
    seed: int
    record_every: int | None

    @property
    def plain_rate(self) -> float | None:
        """α, if every step is θ := θ − αJ′(θ) with the same one."""
        return None if self.optimizer or callable(self.learning_rate) else self.learning_rate

    @property
    def needs_goal(self) -> bool:
        return self.steps is None and self.tol is None

    @property
    def stops_early(self) -> bool:
        return self.steps is None or self.tol is not None

    def rules(self, penalty: Penalty) -> dict[str, Any]:
        """How a run shrinks θ and when it stops, as `GradientDescent` takes them."""
        rules: dict[str, Any] = {}
        if penalty.l1 is not None and self.optimizer is None:
            rules["prox"] = _prox
        if self.needs_goal:
            rules["until"] = _arrived
        elif self.batch_size:  # batch costs are noise, so this needs the test for a minimum
            rules["tol"] = self.tol
        elif self.tol is not None:
            rules["until"] = _levelled
        return rules


class Goal(NamedTuple):
    """The minimiser, and how to measure the distance from it."""

    theta: Array  # (p, k)
    gauge: Array  # turns a gap into scaled coordinates: a column, or a matrix if rank is short
    size: Array  # of θ in those coordinates, (k,)

    def distance(self, theta: Array) -> Any:
        """Relative, for the worst target."""
        gap = theta - self.theta
        scaled = self.gauge * gap if self.gauge.shape[1] == 1 else matmul(self.gauge, gap)
        return (abs(scaled).max(axis=0) / self.size).max()


class Shared(NamedTuple):
    """What a run needs besides the rows."""

    penalty: Penalty  # on the θ in use
    goal: Goal | None
    tol: Any


@lru_cache(maxsize=32)
def _objective(loss: Loss, proximal: bool, offset: bool) -> Callable[..., jax.Array]:
    """An offset is a last column of X, whose coefficient stays at 1."""

    def value(theta: jax.Array, X: Any, y: Array, w: Array | None, shared: Shared) -> jax.Array:
        whole = jnp.concatenate([theta, jnp.ones_like(theta[:1])]) if offset else theta
        X = X.as_bcoo(len(y), len(whole)) if isinstance(X, Entries) else X
        return objective(cost(whole, X, y, w, loss), shared.penalty, theta, proximal)

    return value


def _prox(theta: jax.Array, rate: jax.Array, shared: Shared) -> jax.Array:
    return shared.penalty.prox(theta, rate)


def arrived_within(theta: Array) -> float:
    return max(ARRIVED, ROUNDINGS * float(np.finfo(theta.dtype).eps))


def _arrived(theta: Array, grad: Array, before: Array, after: Array, shared: Shared) -> Any:
    return shared.goal and shared.goal.distance(theta) <= arrived_within(theta)


def _levelled(
    theta: Array, grad: Array, before: jax.Array, after: jax.Array, shared: Shared
) -> Any:
    return abs(after - before) <= shared.tol * abs(before)


@dataclass(frozen=True)
class PlainDescent:
    dataset: Dataset
    specification: Specification
    theta0: Floats | None  # over the θ in use
    update: Update

    @property
    def compressed(self) -> bool:
        """Whether the steps are taken on the compressed table, which gives the same iterates."""
        return self.specification.loss.quadratic and not self.update.batch_size

    @cached_property
    def least_squares(self) -> LeastSquares:
        return least_squares(Problem.of(self.dataset, self.specification))

    @cached_property
    def data(self) -> tuple[Array, Array, Array | None]:
        """X, y and the weights: the compressed table, or else every row."""
        if self.compressed:
            return *self.least_squares.as_rows(), None
        return self.dense_rows()

    def dense_rows(self) -> tuple[Array, Array, Array | None]:
        dataset, (terms, intercept, loss, *_) = self.dataset, self.specification
        check_size(dataset.rows_at_hand * terms.count)

        def expand(block: Block) -> Block | None:
            if first_fault(block, dataset.source, loss):
                return None
            block = block if block.weights is None else block.take(block.weights != 0)
            columns, X = (
                np.asarray(densely(block.X), float).T,
                np.empty((len(block.X), terms.count)),
            )
            X[:, 0], X[:, 1:] = 1, terms.evaluate(columns, columns).T
            X = X if block.offset is None else np.column_stack([X, block.offset])
            weights = None if block.weights is None else block.weights.astype(float)
            return Block(X if intercept else X[:, 1:], block.y.astype(float), weights)

        blocks, cells = [], 0
        for block in dataset.scan(expand):
            blocks.append(block)
            check_size(cells := cells + (block.X.size if block else 0))
        check_size(sum(dataset.gather(cells)))
        blocks = [block for share in dataset.gather(blocks) for block in share]
        if not all(blocks) or not any(len(block.X) for block in blocks if block):
            dataset.sample(1)  # between them, these two raise with the cause and the place
            survey_all(dataset, loss)
        X, y, weights, *_ = joined([block for block in blocks if block])
        return X, y, None if weights is None else weights / weights.max()

    @cached_property
    def penalty(self) -> Penalty:
        gram = self.least_squares.problem.gram if self.compressed else None
        penalty = self.specification.penalty(self.dataset, gram)
        return penalty._replace(metric=penalty.metric[0 if self.specification.intercept else 1 :])

    @property
    def start(self) -> Floats:
        shape = len(self.penalty.metric), len(self.dataset.source.targets)
        return np.zeros(shape) if self.theta0 is None else self.theta0

    @property
    def objective(self) -> Callable[..., jax.Array]:
        """J(theta, *data, shared)."""
        loss = self.specification.loss
        offset = bool(self.dataset.source.reading.offset) and not loss.of_residual
        return _objective(loss, self.update.optimizer is None, offset)

    @property
    def shared(self) -> Shared:
        return Shared(self.penalty, self.goal if self.update.needs_goal else None, self.update.tol)

    @property
    def rules(self) -> dict[str, Any]:
        return self.update.rules(self.penalty)

    def context(self) -> AbstractContextManager[None]:
        """Float64, on an accelerator only if there are real rows for it to work on."""
        return float64_on(None if self.compressed else next(iter(self.dataset.placement), None))

    def descend(self) -> tuple[Floats, History]:
        """The last θ, and the way there."""
        update, data, shared = self.update, self.data, self.shared
        with self.context():
            descent = run(
                self.objective,
                self.start,
                data,
                learning_rate=update.learning_rate,
                steps=update.steps,
                optimizer=update.optimizer,
                batch_size=update.batch_size,
                key=update.seed,
                record_every=update.record_every,
                shared=(shared,),
                **self.rules,
            )
        if descent.status == "diverged":
            raise self.divergence(f"diverged by step {descent.steps}")
        if self.compressed and update.plain_rate and update.plain_rate >= self.stable_rate:
            raise self.divergence("is diverging")
        parts = descent.theta, descent.costs, descent.path, descent.path_costs
        theta, *history = jax.tree.map(np.array, parts)
        return theta, History(*history)

    # The rest is diagnosis.

    @cached_property
    def minimum(self) -> Minimum:
        if self.specification.loss.quadratic:
            return self.least_squares.minimum()
        return any_loss_minimum(self.dataset, self.specification, self.theta0)

    @property
    def least_cost(self) -> float:
        """J*. Where J has no minimum, it is the lowest J that the search for one came to."""
        return float(self.minimum.costs[-1])

    @cached_property
    def factor(self) -> Floats:
        """The compressed rows in the user's units, (r, p)."""
        return self.minimum.problem.whitening.user_factor(self.minimum.problem.design)

    @cached_property
    def goal(self) -> Goal:
        if self.minimum.separation:
            raise DataError(self.minimum.separation)
        problem = self.minimum.problem
        design, whitening = problem.design, problem.whitening
        theta = design.theta(self.minimum.end.tau)
        gauge = sizes = np.asarray(np.hypot.reduce(self.factor, axis=0, initial=0))[:, None]
        if whitening.rank < len(theta) and not self.specification.l2:  # any minimiser will do
            axes = design.unshifted(whitening.whitener, whitening.slices) * design.units
            gauge = sizes * axes[design.first :] @ self.factor
        y = np.sqrt(problem.gram.targets) if problem.loss.quadratic else 1
        floor = ROUNDINGS * EPS / ARRIVED * y * design.targets.scale
        return Goal(theta, gauge, np.maximum(abs(sizes * theta).max(axis=0), floor).clip(TINY))

    @cached_property
    def curvatures(self) -> tuple[float, float]:
        """The least and the greatest eigenvalue of the Hessian at the minimum, apart from zeros."""
        rows = self.factor
        if self.minimum.hessian is not None:
            values, vectors = np.linalg.eigh(self.minimum.hessian)
            rows = np.sqrt(abs(values))[:, None] * vectors.T @ rows
        if self.specification.l2:
            rows = np.concatenate([rows, np.diag(self.penalty.ridge[:, 0])])
        values = np.linalg.svd(rows, compute_uv=False) ** 2
        return (values[-1], values[0]) if len(values) else (0.0, 0.0)

    @property
    def stable_rate(self) -> float:
        """2/L. For the squared loss, full-batch descent converges just when α is below it."""
        return np.nan if self.minimum.separation else float(np.divide(2, self.curvatures[1]))

    def divergence(self, what: str) -> DivergenceError:
        rate = self.update.plain_rate
        if rate is None:
            return DivergenceError(f"descent {what}: give the optimizer or schedule a smaller rate")
        limit = ""
        if self.compressed:
            limit = f": the largest stable rate is about {self.stable_rate:.3g}"
        elif self.specification.loss.quadratic:  # no batch curves more than its longest row
            steepest = np.square(self.data[0]).sum(axis=1).max() + self.penalty.ridge.max() ** 2
            limit = f": with batches of any size, rates below {2 / steepest:.3g} are stable"
        elif rate >= self.stable_rate:
            limit = f": no rate above {self.stable_rate:.3g} can settle at the minimum"
        return DivergenceError(
            f"descent {what} with learning_rate={rate:g}{limit}. Use a smaller rate, or leave "
            "learning_rate out"
        )

    def advice(self) -> str:
        """What to do about a run that ended short of the minimum."""
        if self.update.plain_rate is None or self.update.batch_size:
            return "run more steps, or leave the optimizer, rate and batch size out"
        least, greatest = self.curvatures
        best = min(2 / (least + greatest), 2 * SAFE_SHARE / greatest)
        needed = np.log(1 / CONVERGED) * np.divide(greatest, 2 * SAFE_SHARE * least)
        if needed > STEP_LIMIT:
            return (
                f"the best rate, learning_rate={best:.2g}, would need about {needed:.0e} steps on "
                "columns so unevenly scaled: leave learning_rate out"
            )
        smaller_tol = "" if self.update.tol is None else " and a smaller tol"
        return f"try learning_rate={best:.2g}{smaller_tol}, or leave learning_rate out"


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise DataError(
            f"mini-batches, and a set rate or optimizer with a loss other than the squared, "
            f"hold every term of every row in memory: {cells:,} values or more, and the limit is "
            f"{MAX_CELLS:,}. Leave those options out"
        )

"""`solve`: a fit as a pure JAX function, for use under `jit`, `vmap` and `grad`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gdjax.arrays import STATIC
from gdjax.core.arguments import Schedule, check_update, rate, real_number, with_fixed_rate
from gdjax.core.implicit import with_derivative_of
from gdjax.core.losses import ANY_NUMBER, Loss, RowLoss
from gdjax.core.objective import Penalty, objective
from gdjax.core.outcome import Status, status_of
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING
from gdjax.core.sparse import as_bcoo
from gdjax.data.arrays import check_shapes, refuse_sparse
from gdjax.data.block import Block, Column
from gdjax.data.labels import as_labels, check_classes
from gdjax.design.design import Design, combine
from gdjax.design.terms import Degree, check_factorable
from gdjax.errors import DataError, refuse_fork
from gdjax.model.inputs import NO_OFFSET, terms_of
from gdjax.model.options import Options
from gdjax.solvers import problem
from gdjax.solvers.plain_descent import Update
from gdjax.solvers.traced import plain_descent
from gdjax.solvers.traced.classes import class_minimiser
from gdjax.solvers.traced.minimise import Minimiser, minimiser
from gdjax.solvers.traced.rows import Rows
from gdjax.solvers.traced.sparse import SparseRows, sparse_minimiser


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. It is a pytree, so `jit` and `vmap` can return it."""

    theta: Array  # (p,), or (p, k) if y had an axis of targets
    cost: Array  # J there, penalty included
    steps: Array
    code: Array = field(repr=False)  # the status, as an integer
    design: Design = field(repr=False)  # predictions use the scaled columns, where nothing cancels
    beta: Array = field(repr=False)
    loss: Loss = field(repr=False, metadata=STATIC)
    has_offset: bool = field(repr=False, metadata=STATIC)

    @property
    def status(self) -> str | Status:
        """One of "converged", "step limit", "stalled" and "diverged"."""
        return status_of(self.code)

    @property
    def converged(self) -> Array:
        return self.code == CONVERGED

    def predict(self, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The mean response for each row of X. A batch of solutions gives a batch of these."""
        if jnp.ndim(self.code):
            return jnp.asarray(jax.vmap(lambda solution: solution.predict(X, offset))(self))
        if self.has_offset and offset is None:
            raise DataError("the model was fitted with an offset: pass offset=, or offset=0")
        rows, n = _numbers(X, "X"), len(self.design.terms.degrees)
        rows = rows[:, None] if rows.ndim == 1 else rows
        if rows.shape[1:] != (n,):
            raise DataError(f"the model has {n} input columns, but X has shape {np.shape(X)}")
        design = self.design
        if isinstance(rows, jax.Array):
            h = design.targets.undo(combine(design.expand(rows), self.beta, 0))
        elif set(design.terms.degrees) - {1}:
            raise DataError("a sparse X needs a model of degree 1")
        else:
            theta = jnp.pad(self.theta.reshape(len(self.theta), -1), [(design.first, 0), (0, 0)])
            h = rows @ theta[1:] + theta[:1]
        if offset is not None:
            h += _offsets(offset, len(h)).astype(h.dtype)[:, None]
        mean: Array = self.loss.mean(h if self.theta.ndim == 2 else h[:, 0])
        return mean.astype(self.theta.dtype)


def solve(
    X: ArrayLike,
    y: ArrayLike,
    *,
    degree: Degree = 1,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    loss: str | RowLoss = "squared",
    l2: ArrayLike = 0.0,
    l1: ArrayLike = 0.0,
    standardize: bool = False,
    learning_rate: ArrayLike | Schedule | None = None,
    optimizer: Any = None,
    steps: int | None = None,
    tol: ArrayLike | None = None,
    theta0: ArrayLike | None = None,
) -> Solution:
    """Minimise the same J as `fit`, in pure JAX: in X's dtype, and on its device or shards.

    X is (m,), (m, n) or a sparse BCOO, and y is (m,) or (m, k). The options are `fit`'s. The
    arrays, `l2`, `l1`, `learning_rate` and `tol` may be traced. θ is differentiable in X, y, the
    weights, the offset and the penalties. Bad values, or a J with no minimum, show in its `status`.

    Raises:
        DataError: an option or a shape cannot be used.
    """
    refuse_fork()
    options = Options(
        degree=degree, intercept=intercept, loss=loss, standardize=standardize, steps=steps
    )
    if l2 is None or l1 is None:
        raise DataError("l2 and l1 must be numbers, not None")
    if options.row_loss.per_class:
        y = _by_class(y, offset)
    given = {"X": X, "y": y, "weights": weights, "theta0": theta0}
    *parts, start = (None if a is None else _numbers(a, name) for name, a in given.items())
    check_shapes(block := Block._make([*parts, None, None]))
    if offset is not None:
        block = block._replace(offset=_offsets(offset, len(block.y)))
    n, k = (int(np.prod(part.shape[1:])) for part in (block.X, block.y))
    if not (len(block.y) and k):
        raise DataError(f"there are no rows or no targets: y has shape {block.y.shape}")
    terms = terms_of((Column("x", count=n),), 1 if options.row_loss.per_class else k, options)
    if isinstance(block.X, jax.Array):
        check_factorable(terms)
    elif set(terms.degrees) - {1}:
        raise DataError("with a sparse X, degree must be 1: build any other terms beforehand")
    if start is not None:
        start = options.shaped_start(start, terms.count, k)

    numbers = {
        name: real_number(name, value, zero=True)
        for name, value in {"l2": l2, "l1": l1, "tol": tol}.items()
    }
    numbers["learning_rate"] = rate(learning_rate)
    check_update(numbers["learning_rate"], optimizer)
    numbers["learning_rate"], optimizer = with_fixed_rate(numbers["learning_rate"], optimizer)
    for name in ("l2", "l1"):  # a penalty that is known to be 0 is not compiled in
        if isinstance(numbers[name], float) and not numbers[name]:
            numbers[name] = None
    wanted, numbers = options.specification(terms), jax.device_put(numbers)
    solution: Solution = _solve(block, start, numbers, wanted, optimizer, options.steps)
    return solution


def _numbers(values: Any, name: str) -> Any:
    """A JAX array or, for X, perhaps a BCOO matrix."""
    if name == "X" and (sparse := as_bcoo(values)) is not None:
        if sparse.ndim != 2 or jnp.iscomplexobj(sparse.data):
            raise DataError(f"a sparse X must be real, with shape (m, n), not {sparse!r}")
        return sparse
    refuse_sparse(values, name)
    try:
        array = (
            values if isinstance(values, jax.Array) else jax.device_put(np.asarray(values).view())
        )
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of numbers: {error}") from None
    if jnp.iscomplexobj(array):
        raise DataError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _by_class(y: Any, offset: ArrayLike | None) -> Any:
    """With a column for each class, in the sorted order of the labels."""
    if offset is not None:
        raise DataError(NO_OFFSET)
    if np.shape(y)[1:] > (1,):
        return y
    if isinstance(y, jax.core.Tracer):
        raise DataError(
            "traced labels do not show how many classes there are: pass jax.nn.one_hot(y, classes)"
        )
    classes, codes = np.unique(as_labels(y, "y"), return_inverse=True)
    check_classes(classes.tolist(), "always", len(codes), "y")
    return codes[:, None] == np.arange(len(classes))


def _offsets(offset: ArrayLike, rows: int) -> Array:
    """One for each row, from those or from one number."""
    values = _numbers(offset, "offset")
    if values.shape not in ((), (rows,)):
        raise DataError(f"offset must be a number or have shape ({rows},), not {values.shape}")
    return jnp.broadcast_to(values, (rows,))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _solve(
    block: Block,
    start: Array | None,
    numbers: dict[str, Any],
    wanted: problem.Specification,
    optimizer: Any,
    steps: int | None,
) -> Solution:
    X, y = block.X, block.y
    given = X.dtype if jnp.issubdtype(X.dtype, jnp.floating) else jnp.result_type(float)
    dtype = given if jnp.finfo(given).bits >= 32 else jnp.float32  # fewer bits cannot hold a sum
    start, numbers = jax.tree.map(lambda a: a.astype(dtype), (start, numbers))
    block = block._replace(X=X[:, None] if X.ndim == 1 else X, y=y[:, None] if y.ndim == 1 else y)
    if (has_offset := block.offset is not None) and wanted.loss.of_residual:
        moved = block.y.astype(dtype) - block.offset.astype(dtype)[:, None]
        block = block._replace(y=moved, offset=None)
    rows = (Rows if isinstance(X, jax.Array) else SparseRows).of(block, wanted, dtype)
    penalty = Penalty(numbers["l2"], numbers["l1"], rows.metric(False))
    if wanted.standardize and penalty.applies:
        penalty = penalty._replace(metric=rows.metric(True))

    update = Update(numbers["learning_rate"], optimizer, steps, numbers["tol"], None, 0, None)
    descend = _preconditioned if optimizer is None and update.learning_rate is None else _plain
    tau, beta, mean_loss, taken, code = descend(rows, penalty, start, update)

    theta, cost = rows.design.theta(tau), objective(mean_loss, penalty, tau)
    sound = jnp.isfinite(theta).all()
    if rows.loss.domain != ANY_NUMBER:
        low, high = map(float, rows.loss.domain)
        low = max(low, float(jnp.finfo(dtype).tiny)) if low > 0 else low  # or it may round to 0
        sound &= ~rows.any_y(lambda y: (y < low) | (y > high))
    for strength in jax.tree.leaves((penalty.l2, penalty.l1)):
        sound &= strength >= 0
    theta, code = theta.astype(given), jnp.where(sound, code, DIVERGED)
    theta = theta if y.ndim == 2 else theta[:, 0]
    return Solution(
        theta, cost.astype(given), taken, code, rows.design, beta, wanted.loss, has_offset
    )


class _End(NamedTuple):
    tau: Array
    beta: Array
    mean_loss: Array
    steps: Array
    status: Array


def _minimiser(
    rows: Rows | SparseRows, penalty: Penalty, start: Array | None, steps: int | None, tol: Any
) -> Minimiser:
    beta0 = None if start is None else rows.design.beta(rows.design.tau_of(start))
    if rows.loss.per_class:
        return class_minimiser(rows, penalty, beta0, steps, tol)
    if isinstance(rows, SparseRows):
        return sparse_minimiser(rows, penalty, beta0, steps, tol)
    return minimiser(rows, penalty, beta0, steps, tol)


def _preconditioned(
    rows: Rows | SparseRows, penalty: Penalty, start: Array | None, update: Update
) -> _End:
    found = _minimiser(rows, penalty, start, update.steps, update.tol)
    tau, beta = found.at(found.status == CONVERGED)
    if rows.loss.per_class and not penalty.applies:  # the first class is the reference
        tau = tau - tau[:, :1]
    return _End(tau, beta, rows.known_loss(beta, found.mean_loss), found.steps, found.status)


def _plain(rows: Rows | SparseRows, penalty: Penalty, start: Array | None, update: Update) -> _End:
    """The same with a rate or optimizer. The default descent only judges where the steps end."""
    design, best = rows.design, _minimiser(rows, penalty, start, None, None)
    goal = best.goal()
    start = jnp.zeros_like(goal.theta) if start is None else start
    descent = plain_descent.descend(rows, penalty, start, update, goal)

    near = max(problem.CONVERGED, float(jnp.finfo(start.dtype).eps) ** 0.5)
    converged = (best.status == CONVERGED) & (goal.distance(descent.theta) <= near)
    tau = design.tau_of(descent.theta)
    if update.stops_early:  # the derivative of the steps is not that of the minimiser
        tau = with_derivative_of(best.at(converged)[0], tau)
    code = jnp.where(descent.code == DIVERGED, DIVERGED, jnp.where(converged, CONVERGED, RUNNING))
    beta = design.beta(tau)
    return _End(tau, beta, rows.mean_loss(beta), descent.steps, code.astype(jnp.int32))

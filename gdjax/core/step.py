"""One step of descent: a pure function that neither loops nor compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core import shuffle
from gdjax.errors import DataError

Tree: TypeAlias = Any  # a pytree of arrays


class Plan(NamedTuple):
    """What a compiled descent is specialised to, apart from shapes."""

    cost: Callable[..., Any]
    optimizer: Any  # an Optax transformation, or None for θ := θ − αJ′(θ)
    batch_size: int | None
    record_every: int | None
    stops_early: bool
    tests_minimum: bool
    until: Callable[..., Any] | None
    prox: Callable[..., Any] | None


class Inputs(NamedTuple):
    """What may change from one descent to the next without compiling again."""

    data: tuple[Tree, ...]
    shared: tuple[Tree, ...]
    learning_rate: Any
    tol: Any

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.data)[0])


class Point(NamedTuple):
    """θ, with J and J′ on the rows that the next step uses."""

    theta: Tree
    cost: Array
    grad: Tree
    optimizer_state: Tree
    salts: Array | None  # what sets the shuffles, if there are batches


def objective(plan: Plan, inputs: Inputs, rows: Array | None = None) -> Callable[[Tree], Array]:
    """J as a function of θ alone, on the given rows or on all."""
    data = inputs.data if rows is None else jax.tree.map(lambda a: a[rows], inputs.data)

    def cost(theta: Tree) -> Array:
        value = plan.cost(theta, *data, *inputs.shared)
        if not isinstance(value, Array | float) or jnp.shape(value) or not is_real(value):
            found = jax.typeof(value) if isinstance(value, Array) else type(value).__name__
            raise DataError(f"the cost must return one real floating-point number, not {found}")
        return jnp.asarray(value, jnp.result_type(value))

    return cost


def is_real(value: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(value), jnp.floating))


def first_point(plan: Plan, inputs: Inputs, theta0: Tree, key: Any) -> Point:
    theta = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a, float)), theta0)
    salts = shuffle.draw_salts(key) if plan.batch_size else None
    state = plan.optimizer.init(theta) if plan.optimizer else None
    return evaluate(plan, inputs, Point(theta, jnp.zeros(()), None, state, salts), jnp.int32(0))


def evaluate(plan: Plan, inputs: Inputs, point: Point, k: Array) -> Point:
    """Fill in J and J′ for the θ that k steps reached."""
    rows = _batch(plan, inputs, point, k)
    cost, grad = jax.value_and_grad(objective(plan, inputs, rows))(point.theta)
    return point._replace(cost=cost, grad=grad)


def step(plan: Plan, inputs: Inputs, point: Point, k: Array) -> Point:
    """Go from the point after k steps to the next, updating all of θ at once."""
    theta, cost, grad, state, salts = point
    if plan.optimizer is None:
        moved = jax.tree.map(lambda t, g: t - inputs.learning_rate * g, theta, grad)
    else:
        import optax

        value_fn = objective(plan, inputs, _batch(plan, inputs, point, k))
        updates, new_state = optax.with_extra_args_support(plan.optimizer).update(
            grad, state, theta, value=cost, grad=grad, value_fn=value_fn
        )
        moved, state = optax.apply_updates(theta, updates), _cast_like(new_state, state)
        last = state[-1] if type(state) is tuple and state else None
        if isinstance(last, optax.ScaleByZoomLinesearchState) and salts is None and not plan.prox:
            # The line search of L-BFGS has already evaluated the new θ.
            return Point(moved, last.value.astype(cost.dtype), last.grad, state, salts)
    if plan.prox:
        moved = plan.prox(moved, inputs.learning_rate, *inputs.shared)
    moved = _cast_like(moved, theta)
    return evaluate(plan, inputs, Point(moved, cost, grad, state, salts), k + 1)


def _cast_like(tree: Tree, model: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), tree, model)


def _batch(plan: Plan, inputs: Inputs, point: Point, k: Array) -> Array | None:
    if point.salts is None or plan.batch_size is None:
        return None
    return shuffle.batch(point.salts, inputs.rows, plan.batch_size, k)

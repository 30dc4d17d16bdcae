"""Gradient descent, θ := θ − αJ′(θ), as a solver: pure functions that neither loop nor compile."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from gdjax.arrays import Tree
from gdjax.core import convergence, damped_newton, shuffle
from gdjax.core.arguments import Schedule, is_transformation
from gdjax.core.convergence import ConvergenceState
from gdjax.core.curvature import has_second_derivative
from gdjax.core.damped_newton import DampedNewton, Iterate
from gdjax.core.optimality import only_if
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING
from gdjax.errors import DataError

BLOCK = 32  # the most steps between two checks for a minimum
STATIC = {"static": True}  # a field that compiled code is specialised to


class State(NamedTuple):
    theta: Tree
    cost: Array  # J(θ), on the rows that the next step uses
    grad: Tree  # J′(θ), on the same rows
    steps: Array
    optimizer_state: Tree
    round_keys: Array | None  # what sets the shuffles, if there are batches
    convergence: ConvergenceState
    status: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientDescent:
    """Minimises J(θ) = `cost(theta, *data, *shared)`. `descent.run` describes the options.

    A `step` is an `update` and its `review`. A compiled loop saves time by making many updates
    and reviewing them together.
    """

    cost: Callable[..., Array] = field(metadata=STATIC)
    data: tuple[Tree, ...] = ()
    shared: tuple[Tree, ...] = ()
    learning_rate: float | Array | Schedule | None = None  # see `arguments.rate`
    tol: float | Array | None = None
    optimizer: Any = field(default=None, metadata=STATIC)  # from Optax, or a function of the rate
    batch_size: int | None = field(default=None, metadata=STATIC)
    prox: Callable[..., Tree] | None = field(default=None, metadata=STATIC)
    until: Callable[..., Array] | None = field(default=None, metadata=STATIC)
    stops_early: bool = field(default=True, metadata=STATIC)

    @property
    def is_newton(self) -> bool:
        return self.learning_rate is None and self.optimizer is None

    def update(self, state: State) -> State:
        """θ := θ − αJ′(θ) for all of θ at once, or an optimizer's step, or else Newton's."""
        if self.optimizer:
            return self._optax_update(state)
        if self.is_newton:
            new: State = only_if(~state.optimizer_state.stalled, lambda: self._newton(state), state)
            return new._replace(steps=state.steps + 1)
        rate = self._rate(state.steps)
        theta = jax.tree.map(lambda t, g: t - _cast_like(rate, g) * g, state.theta, state.grad)
        return self._move(state, theta)

    def init(self, theta: Tree, key: Array | None = None) -> State:
        """Batches need a `key` for their shuffles."""
        theta = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a, float)), theta)
        return self.state_at(
            theta,
            jnp.int32(0),
            self._transformation.init(theta) if self.optimizer else None,
            None if key is None else shuffle.round_keys(key),
        )

    def step(self, state: State) -> State:
        new = self.update(state)
        return self.review(state, new, jnp.stack([state.cost, new.cost]))

    def terminate(self, state: State) -> Array:
        return state.status

    def objective(self, theta: Tree, rows: Array | None = None) -> Array:
        """J(θ), on the given rows or on all."""
        data = self.data
        if rows is not None:
            data = jax.tree.map(lambda a: a[rows] if jnp.ndim(a) else a, data)
        value = self.cost(theta, *data, *self.shared)
        is_number = isinstance(value, Array | float) and not jnp.shape(value)
        if not is_number or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            found = jax.typeof(value) if isinstance(value, Array) else type(value).__name__
            raise DataError(f"the cost must return one real floating-point number, not {found}")
        return jnp.asarray(value, jnp.result_type(value))

    def batch_objective(self, theta: Tree, state: State) -> Array:
        """J(θ), on the rows that the step from `state` uses."""
        return self.objective(theta, self._batch(state.round_keys, state.steps))

    def state_at(
        self, theta: Tree, steps: Array, optimizer_state: Tree, round_keys: Array | None
    ) -> State:
        """The state of a run that starts from θ with this many steps behind it."""
        cost, grad = jax.value_and_grad(self.objective)(theta, self._batch(round_keys, steps))
        rate = None if self.optimizer or self.batch_size else self.learning_rate
        memory = convergence.start(theta, cost, grad, None if callable(rate) else rate)
        if self.is_newton:
            optimizer_state = damped_newton.first_state(
                Iterate(flat(theta)[0], cost, flat(grad)[0])
            )
        status = jnp.where(jnp.isfinite(cost), RUNNING, DIVERGED).astype(jnp.int32)
        return State(theta, cost, grad, steps, optimizer_state, round_keys, memory, status)

    def review(self, old: State, new: State, costs: Array) -> State:
        """Set the status of `new`. `costs` holds J at `old` and after each update, then padding."""
        count = new.steps - old.steps
        memory = old.convergence._replace(previous_cost=costs[jnp.maximum(count - 1, 0)])
        if not self.batch_size:
            memory = memory._replace(lowest_cost=jnp.fmin(memory.lowest_cost, jnp.nanmin(costs)))
        failed_at = convergence.first_divergent_step(costs, memory.ceiling)
        diverged = (failed_at <= count) | (old.status == DIVERGED)
        for leaf in jax.tree.leaves(new.theta):
            diverged |= ~jnp.all(jnp.isfinite(leaf))
        steps = jnp.where(old.status == DIVERGED, 0, jnp.minimum(failed_at, count)) + old.steps

        converged = jnp.bool(False)
        if self.until:
            before = memory.previous_cost
            converged = self.until(new.theta, new.grad, before, new.cost, *self.shared)
        elif self.stops_early:
            converged, memory = only_if(
                self._check_is_due(new.steps),
                lambda: self.check_minimum(new._replace(convergence=memory)),
                (converged, memory),
            )
        status = jnp.where(diverged, DIVERGED, jnp.where(converged, CONVERGED, RUNNING))
        return new._replace(steps=steps, convergence=memory, status=status.astype(jnp.int32))

    def check_minimum(self, state: State) -> tuple[Array, ConvergenceState]:
        """Whether θ is at a minimum of J on all the rows, and what the next check should know."""
        cost, grad, memory = state.cost, state.grad, state.convergence
        if self.batch_size:
            cost, grad = jax.value_and_grad(self.objective)(state.theta)
            memory = memory._replace(previous_cost=memory.checked_cost)
        newton = state.optimizer_state if self.is_newton else None
        return convergence.check_minimum(
            self.objective,
            state.theta,
            cost,
            grad,
            state.steps,
            memory,
            self.tol,
            self.stops_early,
            newton,
        )

    def _move(self, state: State, theta: Tree) -> State:
        """Go to θ, or to its proximal point, and find J and J′ there."""
        if self.prox:
            theta = self.prox(theta, self._rate(state.steps), *self.shared)
        theta, steps = _cast_like(theta, state.theta), state.steps + 1
        cost, grad = jax.value_and_grad(self.objective)(theta, self._batch(state.round_keys, steps))
        return state._replace(theta=theta, cost=cost, grad=grad, steps=steps)

    def _newton(self, state: State) -> State:
        theta, unflatten = flat(state.theta)
        method = DampedNewton(
            lambda vector: self.objective(unflatten(vector)),
            has_second_derivative(self.objective, state.theta),
            convergence.coarsest_eps((state.theta, state.cost)),
        )
        at = Iterate(theta, state.cost, flat(state.grad)[0])
        (theta, cost, grad), memory = method.step(at, state.optimizer_state)
        return state._replace(
            theta=unflatten(theta), cost=cost, grad=unflatten(grad), optimizer_state=memory
        )

    def _optax_update(self, state: State) -> State:
        import optax

        rows = self._batch(state.round_keys, state.steps)
        updates, memory = optax.with_extra_args_support(self._transformation).update(
            state.grad,
            state.optimizer_state,
            state.theta,
            value=state.cost,
            grad=state.grad,
            value_fn=lambda theta: self.objective(theta, rows),
        )
        theta, memory = (
            optax.apply_updates(state.theta, updates),
            _cast_like(memory, state.optimizer_state),
        )
        state = state._replace(optimizer_state=memory)
        last = memory[-1] if type(memory) is tuple and memory else None
        if isinstance(last, optax.ScaleByZoomLinesearchState) and rows is None and not self.prox:
            # The line search of L-BFGS has already evaluated the new θ.
            cost = last.value.astype(state.cost.dtype)
            return state._replace(theta=theta, cost=cost, grad=last.grad, steps=state.steps + 1)
        return self._move(state, theta)

    def _rate(self, steps: Array) -> Any:
        return self.learning_rate(steps) if callable(self.learning_rate) else self.learning_rate

    @property
    def _transformation(self) -> Any:
        """The optimizer is made inside the compiled code, so a new rate compiles nothing."""
        if is_transformation(self.optimizer):
            return self.optimizer
        return self.optimizer(self.learning_rate)

    @property
    def _rows(self) -> int:
        return next(len(leaf) for leaf in jax.tree.leaves(self.data) if jnp.ndim(leaf))

    def _batch(self, round_keys: Array | None, steps: Array) -> Array | None:
        if round_keys is None or self.batch_size is None:
            return None
        return shuffle.batch(round_keys, self._rows, self.batch_size, steps)

    def _check_is_due(self, steps: Array) -> Array:
        """Checks fall on the same steps however a run is cut up. Batches get one an epoch."""
        due = steps % check_interval(steps) == 0
        if self.batch_size:
            due &= steps % (self._rows // self.batch_size) < check_interval(steps)
        return due


def check_interval(steps: Array) -> Array:
    """The steps between checks for a minimum: a power of two up to BLOCK, and at most steps / 8."""
    return jnp.minimum(1 << (31 - jax.lax.clz(jnp.maximum(steps // 8, 1))), BLOCK)


def flat(tree: Tree) -> tuple[Array, Callable[[Array], Tree]]:
    """One vector of at least 32 bits, as linear algebra needs, and the way back."""
    vector, unflatten = ravel_pytree(tree)
    wide = vector.dtype if jnp.finfo(vector.dtype).bits >= 32 else jnp.float32
    return vector.astype(wide), lambda new: unflatten(new.astype(vector.dtype))


def _cast_like(tree: Tree, model: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), tree, model)

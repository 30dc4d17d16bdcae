"""Gradient descent on any scalar cost of any pytree."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from gdjax.core import arguments
from gdjax.core.drivers import Program, in_stretches, program_for
from gdjax.core.loop import State
from gdjax.core.outcome import DIVERGED, Descent, is_traced
from gdjax.core.step import Inputs, Plan, Tree
from gdjax.errors import DataError, DivergenceError, refuse_fork

__all__ = ["STEP_LIMIT", "Descent", "descend", "run"]

STEP_LIMIT = 100_000


def descend(
    cost: Callable[..., Any],
    theta0: Tree,
    *data: Tree,
    learning_rate: Any = None,
    steps: int | None = None,
    tol: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Any = None,
    record_every: int | None = None,
    resume: Descent | None = None,
    progress: bool = False,
) -> Descent:
    """Minimise the pure function `cost(theta, *data)` by θ := θ − αJ′(θ), starting at `theta0`.

    Args:
        learning_rate: α. With neither this nor an optimizer, a line search sets each step.
        steps: alone, the exact number of steps, and the run can be differentiated. With `tol`,
            the most steps; the default limit is 100,000.
        tol: stop once a minimum is within this distance, relative to θ's largest entry.
            The default is 1e-10 in float64 and about 1e-6 in float32.
        optimizer: an Optax transformation to use in place of the plain update.
        batch_size: rows of `data` for each step, reshuffled every epoch.
        key: a JAX key or an integer seed for the shuffles; 0 by default.
        record_every: keep θ and the full-data cost at every multiple of this many steps.
        resume: an earlier result to continue, in place of `theta0`. `steps` counts further steps.
        progress: show the step and the cost on standard error, unless traced.

    Raises:
        DivergenceError: J grew without bound. Under a JAX transform, `status` reports it instead.
    """
    refuse_fork()
    result = run(
        cost,
        theta0,
        data,
        learning_rate=learning_rate,
        steps=steps,
        tol=tol,
        optimizer=optimizer,
        batch_size=batch_size,
        key=key,
        record_every=record_every,
        resume=resume,
        progress=progress,
        test_last_step=True,
    )
    if isinstance(result.code, int) and result.code == DIVERGED:
        raise _failure(result, theta0, data, learning_rate)
    return result


def run(
    cost: Callable[..., Any],
    theta0: Tree,
    data: tuple[Tree, ...],
    *,
    learning_rate: Any = None,
    steps: int | None = None,
    tol: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Any = None,
    record_every: int | None = None,
    resume: Descent | None = None,
    progress: bool = False,
    shared: tuple[Tree, ...] = (),
    until: Callable[..., Any] | None = None,
    prox: Callable[..., Any] | None = None,
    test_last_step: bool = False,
) -> Descent:
    """`descend` on `cost(theta, *data, *shared)`, reporting divergence only in the status.

    Args:
        shared: further arguments, which batches do not slice.
        until: `until(theta, grad, cost_before, cost_after, *shared)` replaces the test for a
            minimum. The run stops after the first step where it holds.
        prox: `prox(theta, learning_rate, *shared)` gives the θ to keep after each update.
        test_last_step: whether a run of fixed length is tested for a minimum at its end.
    """
    steps = arguments.whole_number("steps", steps, 0)
    inputs = Inputs(
        arguments.arrays("data", data),
        arguments.arrays("shared", shared),
        arguments.real_number("learning_rate", learning_rate),
        arguments.real_number("tol", tol, zero=True),
    )
    stops_early = steps is None or tol is not None or until is not None
    plan = Plan(
        _hashable(cost),
        _update_rule(optimizer, learning_rate),
        arguments.batch_rows(batch_size, inputs.data),
        arguments.whole_number("record_every", record_every, 1),
        stops_early,
        tests_minimum=until is None and (stops_early or test_last_step),
        until=until,
        prox=prox,
    )
    program, limit = program_for(plan), STEP_LIMIT if steps is None else steps
    key = arguments.random_key(key) if plan.batch_size else None
    if resume is None:
        state = program.start(inputs, arguments.parameters(theta0), key)
    else:
        state = _resumed(program, inputs, resume, key)
    if not is_traced((inputs, state)):
        result = in_stretches(program, inputs, state, limit, resume, progress)
        if result is not None:
            return result
    traced: Descent = program.whole(limit, inputs, state, resume)
    return traced


def _hashable(cost: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(cost):
        raise DataError(f"cost must be a function of (theta, *data), not {cost!r:.80}")
    try:
        hash(cost)
    except TypeError:  # it may have changed since the last call, so it is compiled afresh
        return partial(cost)
    return cost


def _update_rule(optimizer: Any, learning_rate: Any) -> Any:
    if optimizer is None and learning_rate is None:
        from gdjax.core.line_search import steepest_descent

        return steepest_descent
    if optimizer is not None and learning_rate is not None:
        raise DataError("give learning_rate or optimizer, not both: an optimizer has its own rate")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise DataError(f"optimizer must be like optax.adam(0.01), not {optimizer!r:.80}")
    return optimizer


def _resumed(program: Program, inputs: Inputs, past: Descent, key: Any) -> State:
    if not isinstance(past, Descent) or np.ndim(past.steps):
        raise DataError(f"resume must be the result of one descent, not {past!r:.80}")
    if past.record_every != program.plan.record_every:
        raise DataError(f"resume needs record_every={past.record_every}, as in the earlier run")
    expected = jax.eval_shape(program.start, inputs, past.theta, key)
    if _layout(expected) != _layout(past.state):
        raise DataError("resume needs the same kind of optimizer, batches and dtype as before")
    state: State = program.restart(inputs, past.state)
    return state


def _layout(tree: Tree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _failure(result: Descent, theta0: Tree, data: Tree, learning_rate: Any) -> Exception:
    first, last = result.costs[0], result.costs[-1]
    if not np.isfinite(last):
        place = arguments.first_not_finite("theta0", theta0) or arguments.first_not_finite(
            "data", data
        )
        if place or not result.steps:
            return DataError(f"the cost is {last}" + (f": {place}" if place else " at theta0"))
    rate = "a smaller learning rate" if learning_rate is None else f"a rate below {learning_rate:g}"
    return DivergenceError(
        f"descent diverged: J went from {first:.6g} to {last:.6g} by step {result.steps}; "
        f"try {rate}, and check that the cost has a minimum and a finite gradient"
    )

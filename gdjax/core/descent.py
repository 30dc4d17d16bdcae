"""Gradient descent on any scalar cost of any pytree."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.lax import stop_gradient

from gdjax.arrays import Array, Tree
from gdjax.core import arguments, derivatives, loop
from gdjax.core.arguments import Schedule
from gdjax.core.drivers import in_stretches, program_for, searches, whole
from gdjax.core.gradient_descent import GradientDescent
from gdjax.core.outcome import Descent, is_traced
from gdjax.core.solver import DIVERGED
from gdjax.errors import DataError, DivergenceError, refuse_fork

__all__ = ["STEP_LIMIT", "Descent", "descend", "run"]

STEP_LIMIT = 100_000


@jax.transfer_guard("allow")
def descend(
    cost: Callable[..., Any],
    theta0: Tree,
    *data: Tree,
    learning_rate: float | Array | Schedule | None = None,
    steps: int | None = None,
    tol: float | Array | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: int | Array | None = None,
    record_every: int | None = None,
    resume: Descent | None = None,
    progress: bool = False,
) -> Descent:
    """Minimise the pure function `cost(theta, *data)` by steps θ := θ − P·J′(θ) from `theta0`.

    Args:
        learning_rate: a number α to serve as P, or an Optax schedule for it. With neither this
            nor an optimizer, each step is Newton's, damped; with batches, a line search sets it.
        steps: alone, the exact number of steps. With `tol`, the most steps; the default limit is
            100,000. A run that stops early has the derivatives of the minimiser.
        tol: stop once a minimum is within this distance, relative to each parameter's size.
            The default is 1e-10 in float64 and about 1e-6 in float32.
        optimizer: an Optax transformation to use in place of the plain update, or a function
            such as `optax.adam` that makes one from `learning_rate`.
        batch_size: rows of `data` for each step, reshuffled every epoch. Scalars pass whole.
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
        raise _failure(result, theta0, data, learning_rate, optimizer)
    return result


def run(
    cost: Callable[..., Any],
    theta0: Tree,
    data: tuple[Tree, ...],
    *,
    learning_rate: float | Array | Schedule | None = None,
    steps: int | None = None,
    tol: float | Array | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: int | Array | None = None,
    record_every: int | None = None,
    resume: Descent | None = None,
    progress: bool = False,
    shared: tuple[Tree, ...] = (),
    until: Callable[..., Any] | None = None,
    prox: Callable[..., Any] | None = None,
    test_last_step: bool = False,
    history: bool = True,
) -> Descent:
    """`descend` on `cost(theta, *data, *shared)`, reporting divergence only in the status.

    Args:
        shared: further arguments, which batches do not slice.
        until: `until(theta, grad, cost_before, cost_after, *shared)` replaces the test for a
            minimum. The run stops after the first step where it holds.
        prox: `prox(theta, learning_rate, *shared)` gives the θ to keep after each update.
        test_last_step: whether a run of fixed length is tested for a minimum at its end.
        history: if false, the run is one compiled loop whose memory does not grow with its steps.
            The result has `cost` but no `costs` or `path`. Derivatives are the caller's business:
            stop the gradient of whatever goes in.
    """
    steps = arguments.whole_number("steps", steps, 0)
    data, learning_rate = arguments.arrays("data", data), arguments.rate(learning_rate)
    arguments.check_update(learning_rate, optimizer)
    learning_rate, optimizer = arguments.with_fixed_rate(learning_rate, optimizer)
    solver = GradientDescent(
        _hashable(cost),
        data,
        arguments.arrays("shared", shared),
        learning_rate,
        arguments.real_number("tol", tol, zero=True),
        _update_rule(optimizer, learning_rate, batch_size),
        arguments.batch_rows(batch_size, data),
        prox,
        until,
        stops_early=steps is None or tol is not None or until is not None,
    )
    every = arguments.whole_number("record_every", record_every, 1) if history else None
    program = program_for(jax.tree.structure(solver))
    key = arguments.random_key(key) if solver.batch_size else None
    if resume is None:
        state = program(GradientDescent.init, solver, arguments.parameters(theta0), key)
    else:
        _check_resumable(resume, solver, every, key)
        state = program(loop.restart, solver, resume.state)

    plan: dict[str, Any] = {
        "limit": STEP_LIMIT if steps is None else steps,
        "every": every,
        "concludes": test_last_step and not solver.stops_early and not solver.batch_size,
    }
    if history and not is_traced((solver, state)):
        result = in_stretches(program, solver, state, resume, progress=progress, **plan)
        if result is not None:
            return result
    if history and solver.stops_early:
        result = program(whole, *stop_gradient((solver, state, resume)), history=True, **plan)
        return program(derivatives.at_minimum, solver, state, result)
    result = program(whole, solver, state, resume, history=history, **plan)
    if history and searches(solver, state):
        return derivatives.refusing(derivatives.SEARCHED_STEPS, result)
    return result


def _hashable(cost: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(cost):
        raise DataError(f"cost must be a function of (theta, *data), not {cost!r:.80}")
    return arguments.hashable(cost)


def _update_rule(optimizer: Any, learning_rate: Any, batch_size: int | None) -> Any:
    if optimizer is None and learning_rate is None and batch_size is not None:
        # Newton's step would go all the way to the minimum of each batch in turn.
        from gdjax.core.line_search import steepest_descent

        return steepest_descent
    arguments.check_update(learning_rate, optimizer)
    return optimizer


def _check_resumable(
    past: Descent, solver: GradientDescent, every: int | None, key: jax.Array | None
) -> None:
    if not isinstance(past, Descent) or np.ndim(past.steps):
        raise DataError(f"resume must be the result of one descent, not {past!r:.80}")
    if past.record_every != every:
        raise DataError(f"resume needs record_every={past.record_every}, as in the earlier run")
    program = program_for(jax.tree.structure(solver))
    if _layout(program(GradientDescent.init, solver, past.theta, key)) != _layout(past.state):
        raise DataError("resume needs the same kind of optimizer, batches and dtype as before")


def _layout(tree: Tree) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _failure(
    result: Descent, theta0: Tree, data: Tree, learning_rate: Any, optimizer: Any
) -> Exception:
    first, last = result.costs[0], result.costs[-1]
    if not np.isfinite(last):
        place = arguments.first_not_finite("theta0", theta0) or arguments.first_not_finite(
            "data", data
        )
        if place or not result.steps:
            return DataError(f"the cost is {last}" + (f": {place}" if place else " at theta0"))
    advice = "check that the cost has a minimum and a finite gradient"
    if learning_rate is not None and not callable(learning_rate):
        advice = f"try a rate below {learning_rate:g}, and {advice}"
    elif learning_rate is not None or optimizer is not None:
        advice = f"try a smaller learning rate, and {advice}"
    return DivergenceError(
        f"descent diverged: J went from {first:.6g} to {last:.6g} by step {result.steps}; {advice}"
    )

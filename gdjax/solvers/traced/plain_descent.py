"""The user's own update on the user's own columns, as one JAX program."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.arrays import matmul
from gdjax.core.descent import Descent, run
from gdjax.core.newton import QuadraticModel
from gdjax.core.objective import Penalty, objective
from gdjax.design.design import Design
from gdjax.solvers.plain_descent import ROUNDINGS, Goal, Shared, Update, arrived_within
from gdjax.solvers.traced.rows import Rows
from gdjax.solvers.traced.whiten import Whitening


def _cost(
    theta: Array, loss: Rows | QuadraticModel, design: Design, shared: Shared, proximal: bool
) -> Array:
    beta = design.beta(design.tau_of(theta))
    mean_loss = loss.mean_loss(beta) if isinstance(loss, Rows) else loss.value + loss.change(beta)
    return objective(mean_loss, shared.penalty, theta, proximal)


_COSTS = {proximal: partial(_cost, proximal=proximal) for proximal in (False, True)}


def goal_at(theta: Array, rows: Rows, whitening: Whitening) -> Goal:
    """The gauge ignores dependent directions, since any minimiser will do."""
    design, used = rows.design, slice(rows.design.first, None)
    factor = (matmul(whitening.factor, design.reshift) / design.units.T)[:, used]
    axes = (matmul(design.unshift, whitening.whitener) * design.units)[used]
    sizes = jnp.linalg.norm(factor, axis=0)[:, None]
    y = jnp.linalg.norm(whitening.gradient, axis=0) if rows.loss.quadratic else 1
    floor = ROUNDINGS * jnp.finfo(theta.dtype).eps / arrived_within(theta) * y
    size = jnp.maximum(abs(sizes * theta).max(axis=0), floor).clip(jnp.finfo(theta.dtype).tiny)
    return Goal(theta, sizes * matmul(axes, factor), size)


def descend(rows: Rows, penalty: Penalty, start: Array, update: Update, goal: Goal) -> Descent:
    """`penalty` is on τ. One pass gives the whole of the squared loss."""
    design = rows.design
    penalty = penalty._replace(metric=(penalty.metric / design.units)[design.first :])
    rules = update.rules(penalty)
    shared = Shared(penalty, goal if update.needs_goal else None, update.tol)
    inputs = start, (rows.squares() if rows.loss.quadratic else rows, design), shared
    rate = update.learning_rate
    if update.stops_early:
        inputs, rate = jax.lax.stop_gradient((inputs, rate))
    return run(
        _COSTS[update.optimizer is None],
        *inputs[:2],
        shared=inputs[2:],
        learning_rate=rate,
        steps=update.steps,
        optimizer=update.optimizer,
        history=not update.stops_early,
        **rules,
    )

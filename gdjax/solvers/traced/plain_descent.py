"""The user's own update on the user's own columns, as one JAX program."""

from functools import partial
from typing import Any

import jax
from jax import Array

from gdjax.core.descent import Descent, run
from gdjax.core.newton import QuadraticModel
from gdjax.core.objective import Penalty, objective
from gdjax.design.design import Design
from gdjax.solvers.plain_descent import Goal, Shared, Update
from gdjax.solvers.traced.rows import Rows
from gdjax.solvers.traced.sparse import SparseRows


def _cost(theta: Array, loss: Any, design: Design, shared: Shared, proximal: bool) -> Array:
    beta = design.beta(design.tau_of(theta))
    on_table = isinstance(loss, QuadraticModel)
    mean_loss = loss.value + loss.change(beta) if on_table else loss.mean_loss(beta)
    return objective(mean_loss, shared.penalty, theta, proximal)


_COSTS = {proximal: partial(_cost, proximal=proximal) for proximal in (False, True)}


def descend(
    rows: Rows | SparseRows, penalty: Penalty, start: Array, update: Update, goal: Goal
) -> Descent:
    """`penalty` is on τ. One pass gives the whole of the squared loss."""
    design = rows.design
    penalty = penalty._replace(metric=(penalty.metric / design.units)[design.first :])
    rules = update.rules(penalty)
    shared = Shared(penalty, goal if update.needs_goal else None, update.tol)
    loss = rows.squares() if isinstance(rows, Rows) and rows.loss.quadratic else rows
    inputs = start, (loss, design), shared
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

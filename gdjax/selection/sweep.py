"""Many descents on one problem: learning rates, optimizers, batch sizes and seeds."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from gdjax.arrays import EPS, Floats, Ints, Tree
from gdjax.core.arguments import arrays, batch_rows
from gdjax.core.gradient_descent import GradientDescent
from gdjax.data.block import Roles
from gdjax.data.offsets import is_constant, moved_to_y
from gdjax.design.terms import check_factorable
from gdjax.errors import DataError
from gdjax.io.source import open_as
from gdjax.io.table import is_table
from gdjax.model.inputs import has_target_axis, opened, outputs_of
from gdjax.model.options import Options
from gdjax.selection.excess import QuadraticExcess, Rounding, least_cost
from gdjax.selection.grid import AXES, Grid
from gdjax.selection.optimizers import teams
from gdjax.selection.runs import Gauges, Runs, run_team
from gdjax.selection.sweep_result import Sweep
from gdjax.solvers.classes.plain_descent import ClassPlainDescent
from gdjax.solvers.plain_descent import PlainDescent, Update

__all__ = ["Sweep", "sweep"]


def sweep(
    X: Any,
    y: Any = None,
    learning_rates: Any = (),
    steps: int = 1000,
    *,
    optimizers: Any = None,
    batch_sizes: Any = None,
    seeds: Any = None,
    validation: Any = None,
    **options: Any,
) -> Sweep:
    """Run `fit(X, y, learning_rate=rate, steps=steps, **options)` for every rate at once.

    A run that diverges is marked, and raises nothing. Each of the first three arguments below adds
    an axis to the results, in the order (optimizer, batch size, rate, seed).

    Args:
        optimizers: by name, functions that make an Optax transformation from a rate, as in
            {"plain": None, "adam": optax.adam}. `optimizer` takes one such, and adds no axis.
        batch_sizes: rows for each step. None stands for all of them.
        seeds: for the shuffles: a list, or how many to count from `seed`.
        validation: held-out rows, whose mean loss is recorded along each run: (X, y),
            (X, y, weights), (X, y, weights, offset), a table with the same columns, or a function
            that yields batches.
    """
    grid = Grid.of(learning_rates, optimizers, batch_sizes, seeds, options)
    grid.check_steps(steps)
    options = {name: value for name, value in options.items() if name not in AXES[:2]}
    plurals = {"learning_rate": "learning_rates"}
    chosen = Options.of(options, plurals, steps=steps, learning_rate=grid.rates[0])
    labelled = None if validation is None else _labelled(validation, chosen)

    with opened(X, y, chosen) as (dataset, terms):
        theta0 = chosen.start(terms.count, outputs_of(dataset.source, chosen))
        check_factorable(terms)
        kind = ClassPlainDescent if chosen.row_loss.per_class else PlainDescent
        plain = kind(dataset, chosen.specification(terms), theta0, chosen.update)
        held_out = None if labelled is None else _held_out(plain, *labelled)
        runs, steps_per_epoch = _run_grid(plain, held_out, grid)

        excess, least = runs.measured, least_cost(plain)
        if not plain.compressed:  # so far, J itself
            least = float(np.nanmin(excess, initial=least))
            excess = np.maximum(excess - least, EPS * abs(least))
        stable_rate = _mark_unstable(plain, grid, runs)
        best = _best_rates(Rounding.of(plain, least), grid, excess, runs)

    matrix = has_target_axis(dataset.source, y) or chosen.row_loss.per_class
    targets = slice(None) if matrix else 0
    shaped = jax.tree.map(grid.squeezed, runs._replace(measured=excess))
    best, steps_per_epoch = grid.squeezed(best, AXES[:2]), grid.squeezed(steps_per_epoch, AXES[1:2])
    return Sweep(
        axes=grid.axes,
        learning_rates=grid.rates,
        names=terms.names(dataset.source.names)[0 if chosen.intercept else 1 :],
        thetas=shaped.thetas[..., targets],
        costs=shaped.costs,
        excess=shaped.measured,
        validation=shaped.validation,
        paths=None if shaped.paths is None else shaped.paths[..., targets],
        steps=shaped.steps,
        diverged=shaped.diverged,
        best=best if np.ndim(best) else float(best),
        steps_per_epoch=steps_per_epoch,
        stable_rate=stable_rate,
        least_cost=least,
    )


def _labelled(validation: Any, options: Options) -> tuple[Any, Any, Any, Any]:
    """X, y, the weights and the offset. A lone table has these in columns of the same names."""
    if is_table(validation):
        named = isinstance(options.weights, str | int)
        validation = validation, None, options.weights if named else None
    elif callable(validation):
        validation = validation, None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3, 4):
        raise DataError(
            "validation must be (X, y), (X, y, weights), (X, y, weights, offset), a table or a "
            f"function that yields batches, not {validation!r:.80}"
        )
    X, y, weights, offset = (*validation, None, None)[:4]
    if offset is None and is_constant(options.offset):
        offset = options.offset
    elif offset is None and np.ndim(options.offset) and not callable(X):
        raise DataError("validation needs an offset too: give (X, y, weights or None, offset)")
    return X, y, weights, offset


def _held_out(plain: PlainDescent, X: Any, y: Any, weights: Any, offset: Any) -> PlainDescent:
    """The same model without a penalty on other rows, which for the squared loss are compressed."""
    like, unpenalised = plain.dataset.source, plain.specification._replace(l2=0.0, l1=0.0)
    y = list(like.targets) if y is None and is_table(X) else y
    try:
        if y is None and not callable(X):
            raise DataError("y is missing")
        loss = unpenalised.loss
        roles = Roles(weights=weights, offset=offset, domain=loss.domain, labels=loss.labels)
        source = open_as(X, like.columns, replace(like.reading), y, roles, "skip")
        source = moved_to_y(source) if loss.of_residual else source
        if len(source.targets) != len(like.targets):
            raise DataError(f"y has {len(source.targets)} targets, not {len(like.targets)}")
        dataset = replace(plain.dataset, source=source)
        held_out = type(plain)(dataset, unpenalised, None, plain.update)
        _ = held_out.data  # read now, so that a fault is known to be in these rows
    except DataError as error:
        raise DataError(f"validation: {error}") from None
    return held_out


def _run_grid(plain: PlainDescent, held_out: PlainDescent | None, grid: Grid) -> tuple[Runs, Ints]:
    """Runs with all four axes, and the steps in an epoch of each batch size."""
    update, excess = plain.update, QuadraticExcess.of(plain) if plain.compressed else None
    real_rows = replace(plain, update=update._replace(batch_size=1)) if excess else plain

    @cache
    def placed(compressed: bool) -> tuple[Tree, Gauges]:
        gauges = Gauges(excess, _objective(held_out) if held_out else None)
        return arrays("data", (plain if compressed else real_rows).data), gauges

    whole, steps_per_epoch = None, np.ones(len(grid.batch_sizes), np.intp)
    for column, batch_size in enumerate(grid.batch_sizes):
        rows = real_rows if batch_size else plain
        with rows.context():
            data, gauges = placed(rows.compressed)
            if batch := batch_rows(batch_size, data):
                steps_per_epoch[column] = len(data[0]) // batch
            for team in teams(list(grid.optimizers.values()), grid.rates):
                own = update._replace(optimizer=team.makers or None, batch_size=batch)
                runs = run_team(
                    _solver(plain, own, data),
                    gauges,
                    team,
                    np.array(grid.seeds) if batch else None,
                    plain.start,
                    update.steps or 0,
                    update.record_every,
                )
                whole = _filled(whole, grid, runs, team.optimizers, column)
    assert whole is not None
    return whole, steps_per_epoch


def _solver(plain: PlainDescent, update: Update, data: Tree) -> GradientDescent:
    """As `fit` makes it for this update, but with the rate and the optimizer still to be set."""
    return GradientDescent(
        replace(plain, update=update).objective,
        data,
        (plain.shared,),
        batch_size=update.batch_size,
        stops_early=update.stops_early,
        **update.rules(plain.penalty),
    )


def _objective(plain: PlainDescent) -> GradientDescent:
    return GradientDescent(plain.objective, arrays("data", plain.data), (plain.shared,))


def _filled(whole: Runs | None, grid: Grid, runs: Runs, optimizers: list[int], column: int) -> Runs:
    """Put a team's runs in their places. Runs without batches stand for every seed."""
    if whole is None:
        whole = jax.tree.map(lambda part: np.empty(grid.shape + part.shape[2:], part.dtype), runs)
    for into, part in zip(jax.tree.leaves(whole), jax.tree.leaves(runs), strict=True):
        split = part.reshape(len(part), len(optimizers), len(grid.rates), *part.shape[2:])
        into[optimizers, column] = np.moveaxis(split, 0, 2)
    return whole


def _mark_unstable(plain: PlainDescent, grid: Grid, runs: Runs) -> float:
    """Mark the runs at 2/L or above, and return it: NaN if it is no run's true limit."""
    is_plain = np.array([make is None for make in grid.optimizers.values()])
    on_all_rows = np.array([size is None for size in grid.batch_sizes])
    if not (plain.compressed and any(is_plain) and any(on_all_rows)):
        return math.nan
    stable_rate = plain.stable_rate
    runs.diverged[np.ix_(is_plain, on_all_rows, grid.rates >= stable_rate)] = True
    return stable_rate


def _best_rates(rounding: Rounding, grid: Grid, excess: Floats, runs: Runs) -> Floats:
    """(optimizers, batch sizes), by the median over seeds, among rates where no seed diverged."""
    best, diverged = np.empty(grid.shape[:2]), np.asarray(runs.diverged.any(axis=-1))
    for at in np.ndindex(best.shape):
        median = excess[at][:, 0] if len(grid.seeds) == 1 else np.median(excess[at], axis=1)
        best[at] = rounding.best_rate(grid.rates, median, diverged[at])
    return best

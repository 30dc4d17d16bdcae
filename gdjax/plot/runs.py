"""How runs went: J by step, by degree, by the number of inputs and by starting point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gdjax.arrays import Floats, Ints
from gdjax.core.outcome import Descent
from gdjax.data.devices import float64_on
from gdjax.display import printable
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.canvas import (
    MODEL,
    MOST_NAMED,
    ROWS,
    axes,
    by_step,
    drawable,
    label,
    legend,
    log_if_wide,
    trail,
)
from gdjax.selection.result import Selection, degree_name, scored

Run: TypeAlias = Fit | Descent

MANY_WIDTHS = 100  # numbers of inputs that span this ratio get a logarithmic axis


def costs(runs: Run | Mapping[str, Run] | Sequence[Run], *, ax: Axes | None = None) -> Axes:
    """J against the step, for one run, a list of them, or several by name.

    A batched descent has a line for each member. A run on mini-batches shows J on all the rows if
    it was made with `record_every`, and otherwise J on each batch.
    """
    named: Mapping[str, Run]
    if isinstance(runs, Mapping):
        named = runs
    elif isinstance(runs, Sequence):
        named = {f"run {number}": run for number, run in enumerate(runs, 1)}
    else:
        named = {"": runs}
    if not named:
        raise DataError("there are no runs to plot")
    histories = [_history(run) for run in named.values()]
    ax = axes(ax)
    for number, (name, (steps, values)) in enumerate(zip(named, histories, strict=True)):
        colour = f"C{number}" if len(named) > 1 else None
        lines = ax.plot(steps, values.T, "o-" if len(steps) <= 50 else "-", color=colour, ms=4)
        lines[0].set_label(printable(str(name)))
    by_step(ax, "J", np.concatenate([values.ravel() for _, values in histories]))
    if list(named) != [""]:
        legend(ax)
    return ax


def _history(run: Run) -> tuple[Ints, Floats]:
    """The steps, and J at each for each member of the run."""
    if not isinstance(run, Fit | Descent) or run.costs is None:
        raise DataError(f"costs draws the results of fit and descend, not {run!r:.80}")
    values, every = run.costs, 1
    if run.record_every and run.path_costs is not None:
        on_path = np.asarray(run.costs)[..., :: run.record_every]
        if not np.array_equal(on_path, run.path_costs, equal_nan=True):  # those are of batches
            values, every = run.path_costs, run.record_every
    count = np.shape(values)[-1]
    return every * np.arange(count), drawable(values).reshape(-1, count)


def widths(
    inputs: Sequence[int],
    train: Floats,
    validation: Floats,
    *,
    rows: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Training and validation loss, (widths,) or (widths, seeds), against the number of inputs."""
    order = np.argsort(inputs)
    x, ax, medians = np.asarray(inputs)[order], axes(ax), []
    for name, losses, colour in (("training", train, ROWS), ("validation", validation, MODEL)):
        losses = np.reshape(losses, (len(x), -1))[order]
        medians.append(np.median(losses, axis=1))
        ax.plot(x, medians[-1], "o-", markersize=4, color=colour, label=name)
        band = losses.min(axis=1), losses.max(axis=1)
        ax.fill_between(x, *band, color=colour, alpha=0.2, linewidth=0)
    if rows:
        ax.axvline(rows, color="grey", linestyle=":", label="as many as the rows")
    if x[-1] > MANY_WIDTHS * x[0]:
        ax.set_xscale("log")
    if medians[1].min() > 0:  # an exact fit's training loss is only rounding, so it leaves the view
        ax.set(yscale="log", ylim=(medians[1].min() / 10, 3 * np.max(medians)))
    label(ax, "inputs", "mean loss")
    legend(ax)
    return ax


def degrees(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Training and validation error against the degree, at the chosen penalties."""
    tried, (best, *penalty) = list(selection.degrees), selection.best
    at: Any = (slice(None), *penalty)
    train, validation = scored(selection.scores.train)[at], scored(selection.scores.validation)[at]
    whole = all(isinstance(degree, int | np.integer) for degree in tried)
    x = np.array(tried) if whole else np.arange(len(tried))
    order = np.argsort(x)
    ax = axes(ax)
    for name, scores, colour in (("training", train, ROWS), ("validation", validation, MODEL)):
        ax.plot(x[order], scores[order].mean(axis=1), "o-", color=colour, label=name)
    spread = validation[order].min(axis=1), validation[order].max(axis=1)
    ax.fill_between(x[order], *spread, color=MODEL, alpha=0.15, linewidth=0, label="range of folds")
    chosen = f"chosen, with l2 = {selection.l2:g}" if len(selection.penalties) > 1 else "chosen"
    if len(selection.scores.l1) > 1:
        chosen += f", at l1 = {selection.l1:.3g}"
    ax.axvline(float(x[best]), color="grey", linestyle=":", label=chosen)
    if whole:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        names = [printable(degree_name(degree)) for degree in tried]
        ax.set_xticks(x, names, parse_math=False, rotation=30, ha="right")
    log_if_wide(ax, np.array([train.mean(axis=1), validation.mean(axis=1)]))
    loss = selection.fit.loss
    label(ax, "degree", "mean squared error" if loss == "squared" else f"mean {loss} loss")
    legend(ax)
    return ax


def landscape(
    cost: Callable[..., Any],
    descents: Descent | Sequence[Descent],
    *data: Any,
    ax: Axes | None = None,
) -> Axes:
    """cost(θ, *data) of one parameter, with the path of each descent, batched or not."""
    descents = [descents] if isinstance(descents, Descent) else list(descents)
    runs = [run for descent in descents for run in _paths(descent)]
    if not runs:
        raise DataError("there are no descents to plot")
    (leaf,), structure = jax.tree.flatten(descents[0].theta)
    shape = np.shape(leaf)[np.ndim(descents[0].steps) :]

    def heights(points: Floats) -> Floats:
        def at(point: jax.Array) -> Any:
            return cost(jax.tree.unflatten(structure, [point.reshape(shape)]), *data)

        with float64_on():
            return drawable(jax.lax.map(at, points)).ravel()

    # A run that diverged would squeeze the rest of the picture into a point.
    shown = 3 if all(diverged for _, diverged in runs) else 1
    seen = np.concatenate([path[:shown] if diverged else path for path, diverged in runs])
    margin = 0.08 * np.ptp(seen) or max(abs(seen[0]), 1)
    x = np.linspace(seen.min() - margin, seen.max() + margin, 501)
    ax = axes(ax)
    ax.plot(x, heights(x), color="grey")
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    for number, (path, diverged) in enumerate(runs):
        J, colour = heights(path), f"C{number}"
        ending = "diverges" if diverged else f"to {path[-1]:.4g}"
        trail(ax, [path, J], f"from {path[0]:.4g} {ending}", colour)
        if not diverged:
            ax.plot(path[-1], J[-1], "*", color=colour, markersize=12, zorder=5)
    label(ax, "θ", "J")
    if len(runs) <= MOST_NAMED:
        legend(ax)
    return ax


def _paths(descent: Descent) -> list[tuple[Floats, bool]]:
    """Each run's θ from its start to its end, and whether it diverged."""
    if descent.path is None:
        raise DataError("the descent has no path: run it with record_every=1")
    count, leaves = np.size(descent.steps), jax.tree.leaves((descent.path, descent.theta))
    if len(leaves) != 2 or np.size(leaves[1]) != count:
        raise DataError("a landscape needs a cost of one parameter")
    paths = np.hstack([drawable(leaf).reshape(count, -1) for leaf in leaves])
    diverged = np.ravel(descent.status == Descent.DIVERGED)
    return [(path[~np.isnan(path)], bool(each)) for path, each in zip(paths, diverged, strict=True)]

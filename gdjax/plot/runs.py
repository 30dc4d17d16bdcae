"""How runs went: J by step, by learning rate, by degree and by starting point."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gdjax.arrays import Floats
from gdjax.core.outcome import Descent
from gdjax.data.devices import float64_on
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.canvas import MODEL, ROWS, axes, label, legend, trail
from gdjax.selection.select import Selection
from gdjax.selection.sweep import Sweep

MOST_NAMED = 8  # lines in a legend
HUGE = 1e100  # a diverged run is drawn this far, since Matplotlib's ticks overflow further on
BELOW_START, ABOVE_START = 1e-30, 1e4  # the view of J − J*: float64's digits squared, and a rise
WIDE = 30  # values that span this ratio get a logarithmic axis


def costs(run: Fit | Descent, *, ax: Axes | None = None) -> Axes:
    """J against the step, with a line for each run of a batched descent."""
    values = _drawable(run.costs).reshape(-1, np.shape(run.costs)[-1])
    ax = axes(ax)
    ax.plot(values.T, marker="o" if values.shape[1] <= 50 else "", markersize=4)
    _by_step(ax, "J", values)
    return ax


def rates(sweep: Sweep, *, ax: Axes | None = None) -> Axes:
    """J − J* against the step for each learning rate: too small, right and too large."""
    excess, order = _drawable(sweep.excess), np.argsort(sweep.learning_rates)
    named = order[np.linspace(0, len(order) - 1, MOST_NAMED).round().astype(int)]
    reds = iter(colormaps["Reds"](np.linspace(0.6, 1, sweep.diverged.sum())))
    ax = axes(ax)
    for at, shade in zip(order, np.linspace(0.85, 0.15, len(order)), strict=True):
        rate, name = sweep.learning_rates[at], f"α = {sweep.learning_rates[at]:.3g}"
        style: dict[str, Any] = {"color": colormaps["viridis"](shade)}
        if sweep.diverged[at]:
            name, style = f"{name}, diverges", {"color": next(reds), "linestyle": "--"}
        elif rate == sweep.best:
            name, style = f"{name}, best", {"color": "black", "linewidth": 2.5}
        ax.plot(excess[at], label=name if at in named or rate == sweep.best else None, **style)
    _by_step(ax, "J − J*", excess)
    if (start := float(excess[:, 0].max())) > 0:
        ax.set_yscale("log", nonpositive="mask")
        lowest, highest = excess[excess > 0].min(), float(np.nanmax(excess))
        ax.set_ylim(max(lowest, start * BELOW_START) / 3, min(highest, start * ABOVE_START) * 3)
    limit = None if np.isnan(sweep.stable_rate) else f"stable below {sweep.stable_rate:.3g}"
    legend(ax, limit)
    return ax


def degrees(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Training and validation error against the degree, at the chosen penalty."""
    tried, penalty = list(selection.degrees), list(selection.penalties).index(selection.l2)
    scored = ~np.isnan(selection.scores.validation).all(axis=(0, 1))
    train = selection.scores.train[:, penalty, scored]
    validation = selection.scores.validation[:, penalty, scored]
    whole = all(isinstance(degree, int | np.integer) for degree in tried)
    x = np.array(tried) if whole else np.arange(len(tried))
    order, best = np.argsort(x), tried.index(selection.degree)
    ax = axes(ax)
    for name, scores, colour in (("training", train, ROWS), ("validation", validation, MODEL)):
        ax.plot(x[order], scores[order].mean(axis=1), "o-", color=colour, label=name)
    spread = validation[order].min(axis=1), validation[order].max(axis=1)
    ax.fill_between(x[order], *spread, color=MODEL, alpha=0.15, linewidth=0, label="range of folds")
    chosen = f"chosen, with l2 = {selection.l2:g}" if len(selection.penalties) > 1 else "chosen"
    ax.axvline(float(x[best]), color="grey", linestyle=":", label=chosen)
    if whole:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        ax.set_xticks(x, list(map(repr, tried)), parse_math=False, rotation=30, ha="right")
    _log_if_wide(ax, np.array([train.mean(axis=1), validation.mean(axis=1)]))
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
            return _drawable(jax.lax.map(at, points)).ravel()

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
    paths = np.hstack([_drawable(leaf).reshape(count, -1) for leaf in leaves])
    diverged = np.ravel(descent.status == Descent.DIVERGED)
    return [(path[~np.isnan(path)], bool(each)) for path, each in zip(paths, diverged, strict=True)]


def _drawable(values: Any) -> Floats:
    array = np.asarray(values, float)
    return np.where(abs(array) < HUGE * max(1, abs(float(array.flat[0]))), array, np.nan)


def _by_step(ax: Axes, name: str, values: Floats) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    _log_if_wide(ax, values)
    label(ax, "step", name)


def _log_if_wide(ax: Axes, values: Floats) -> None:
    values = values[np.isfinite(values)]
    if len(values) and 0 < WIDE * values.min() < values.max():
        ax.set_yscale("log")

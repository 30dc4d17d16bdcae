"""The curves of a sweep: the median over seeds, with a band from the least to the greatest."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gdjax.arrays import Floats
from gdjax.display import printable
from gdjax.errors import DataError, suggestion
from gdjax.plot.canvas import MOST_NAMED, axes, by_step, drawable, label, legend
from gdjax.selection.grid import AXES
from gdjax.selection.sweep_result import Sweep

BELOW_START, ABOVE_START = 1e-30, 1e4  # the view of J − J*: float64's digits squared, and a rise
DASHES = ("-", "--", ":", "-.")
ALL: Any = ...  # every value of an axis; None is a batch size


class _Curve(NamedTuple):
    at: tuple[int, int, int]  # its optimizer, batch size and rate
    name: str | None
    style: dict[str, Any]


class _Panel(NamedTuple):
    ax: Axes
    shown: Floats  # every run that it draws, (runs, steps + 1)


def rates(
    sweep: Sweep,
    *,
    against: str = "steps",
    optimizer: str = ALL,
    batch_size: int | None = ALL,
    ax: Axes | None = None,
) -> Axes:
    """J − J* against "steps" or "epochs".

    Several optimizers or batch sizes are each drawn at their best rate. With one of each, as
    `optimizer` and `batch_size` can choose, every rate is drawn: too small, right and too large.
    """
    panels = _draw(sweep, sweep.excess, "J − J*", against, optimizer, batch_size, ax)
    for panel, shown in panels:
        if (start := float(shown[:, 0].max())) > 0:
            lowest, highest = shown[shown > 0].min(), float(np.nanmax(shown))
            panel.set_yscale("log", nonpositive="mask")
            view = max(lowest, start * BELOW_START) / 3, min(highest, start * ABOVE_START) * 3
            panel.set_ylim(view)
    return panels[0].ax


def validation(
    sweep: Sweep,
    *,
    against: str = "steps",
    optimizer: str = ALL,
    batch_size: int | None = ALL,
    ax: Axes | None = None,
) -> Axes:
    """The held-out loss of the runs that `rates` would draw, with a dot where each is least."""
    if sweep.validation is None:
        raise DataError("the sweep has no held-out rows: run it with validation=(X, y)")
    chosen = against, optimizer, batch_size, ax
    panels = _draw(sweep, sweep.validation, "validation loss", *chosen, marks_least=True)
    for panel, shown in panels:
        lowest, first = float(np.nanmin(shown)), float(shown[:, 0].max())
        ends = shown[shown[:, -1] < ABOVE_START * abs(first), -1]  # those that have not blown up
        top = max(first + (first - lowest) / 2, ends.max(initial=first))
        if lowest < top < np.nanmax(shown):
            margin = (top - lowest) / 20
            panel.set(yscale="linear", ylim=(lowest - margin, top + margin))
    return panels[0].ax


def _draw(
    sweep: Sweep,
    values: Floats,
    name: str,
    against: str,
    optimizer: Any,
    batch_size: Any,
    ax: Axes | None,
    marks_least: bool = False,
) -> list[_Panel]:
    """One panel, or on a new figure with several optimizers, one for each batch size."""
    if against not in ("steps", "epochs"):
        raise DataError(f"against must be 'steps' or 'epochs', not {against!r}")
    optimizers = _places(sweep, "optimizer", optimizer)
    sizes = _places(sweep, "batch_size", batch_size)
    if ax is None and len(optimizers) > 1 and len(sizes) > 1:
        figure = pyplot.figure(figsize=(4 * len(sizes), 4), layout="constrained")
        layout = list(zip(figure.subplots(1, len(sizes)), [[size] for size in sizes], strict=True))
    else:
        layout = [(axes(ax), sizes)]

    values, panels = sweep.on_all_axes(values), []
    per_epoch = sweep.on_all_axes(sweep.steps_per_epoch, ("batch_size",))
    for panel, group in layout:
        title = None
        if len(optimizers) == len(group) == 1:
            curves, title = _every_rate(sweep, optimizers[0], group[0])
        else:
            curves = _best_rates(sweep, optimizers, group)
            title = _batch_name(sweep, group[0]) if len(group) == 1 else None
        for curve in curves:
            steps = np.flatnonzero(~np.isnan(values[curve.at]).any(axis=0))  # those measured
            x = steps / per_epoch[curve.at[1]] if against == "epochs" else steps
            _median_and_band(panel, x, values[curve.at][:, steps], curve, marks_least)
        shown = drawable(np.concatenate([values[curve.at] for curve in curves]))
        by_step(panel, name, shown)
        if against == "epochs":
            panel.xaxis.set_major_locator(MaxNLocator(6))  # a run may be shorter than one epoch
            label(panel, "epoch")
        legend(panel, title or None)
        panels.append(_Panel(panel, shown))
    return panels


def _median_and_band(ax: Axes, x: Any, runs: Floats, curve: _Curve, marks_least: bool) -> None:
    median = drawable(np.median(runs, axis=0))
    ax.plot(x, median, label=curve.name, **curve.style)
    colour = curve.style["color"]
    if (runs != runs[0]).any():
        band = drawable(runs.min(axis=0)), drawable(runs.max(axis=0))
        ax.fill_between(x, *band, color=colour, alpha=0.2, linewidth=0)
    if marks_least and not np.isnan(median).all():
        least = np.nanargmin(median)
        ax.plot(x[least], median[least], "o", color=colour, markersize=5, zorder=3)


def _places(sweep: Sweep, axis: str, chosen: Any) -> list[int]:
    labels = sweep.axes.get(axis, ())
    if chosen is ALL:
        return list(range(len(labels) or 1))
    if chosen not in labels:
        advice = suggestion(str(chosen), list(map(str, labels))) if labels else "none was swept"
        raise DataError(f"the sweep has no {axis} {chosen!r}; {advice}")
    return [labels.index(chosen)]


def _every_rate(sweep: Sweep, optimizer: int, size: int) -> tuple[list[_Curve], str | None]:
    """A curve for each rate, and a title for their legend."""
    best = sweep.on_all_axes(sweep.best, AXES[:2])[optimizer, size]
    diverged = sweep.on_all_axes(sweep.diverged)[optimizer, size].any(axis=1)
    order = np.argsort(sweep.learning_rates)
    named = order[np.linspace(0, len(order) - 1, MOST_NAMED).round().astype(int)]
    reds = iter(colormaps["Reds"](np.linspace(0.6, 1, diverged.sum())))
    curves = []
    for at, shade in zip(order, np.linspace(0.85, 0.15, len(order)), strict=True):
        rate = sweep.learning_rates[at]
        name = f"α = {rate:.3g}"
        style: dict[str, Any] = {"color": colormaps["viridis"](shade)}
        if diverged[at]:
            name, style = f"{name}, diverges", {"color": next(reds), "linestyle": "--"}
        elif rate == best:
            name, style = f"{name}, best", {"color": "black", "linewidth": 2.5}
        in_legend = at in named or rate == best
        curves.append(_Curve((optimizer, size, at), name if in_legend else None, style))
    title = ", ".join(filter(None, [_optimizer_name(sweep, optimizer), _batch_name(sweep, size)]))
    if not title and not np.isnan(sweep.stable_rate):
        title = f"stable below {sweep.stable_rate:.3g}"
    return curves, title or None


def _best_rates(sweep: Sweep, optimizers: list[int], sizes: list[int]) -> list[_Curve]:
    """Colours tell optimizers apart, and dashes batch sizes. If every rate diverged, the least."""
    best, curves = sweep.on_all_axes(sweep.best, AXES[:2]), []
    for optimizer, (number, size) in product(optimizers, enumerate(sizes)):
        found = best[optimizer, size]
        rate = sweep.learning_rates.min() if np.isnan(found) else found
        parts = [
            _optimizer_name(sweep, optimizer),
            _batch_name(sweep, size) if len(sizes) > 1 else "",
            f"α = {rate:.3g}",
            "diverges" if np.isnan(found) else "",
        ]
        style: dict[str, Any] = {"color": f"C{number}", "linewidth": 1.2}
        if len(optimizers) > 1:
            style |= {"color": f"C{optimizer}", "linestyle": DASHES[number % len(DASHES)]}
        at = optimizer, size, sweep.learning_rates.tolist().index(rate)
        curves.append(_Curve(at, ", ".join(filter(None, parts)), style))
    return curves


def _optimizer_name(sweep: Sweep, place: int) -> str:
    return printable(sweep.axes["optimizer"][place]) if "optimizer" in sweep.axes else ""


def _batch_name(sweep: Sweep, place: int) -> str:
    if "batch_size" not in sweep.axes:
        return ""
    size = sweep.axes["batch_size"][place]
    return "all rows" if size is None else f"batches of {size:,}"

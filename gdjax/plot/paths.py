"""How a selection's coefficients and errors change along its path of penalties."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.display import printable
from gdjax.errors import DataError
from gdjax.plot.canvas import MODEL, MOST_NAMED, ROWS, axes, label, legend, log_if_wide
from gdjax.selection.result import Selection, scored

MOST_DRAWN = 200  # coefficients
UNNAMED: dict[str, Any] = {"color": "grey", "linewidth": 0.6, "alpha": 0.5, "zorder": 1}


def path(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """The coefficients against l1, or else against l2, with the other choices at their best.

    The legend names the first to leave 0. A new figure also has the errors, in a panel below.
    """
    scores, best = selection.scores, selection.best
    name, axis = ("l1", 2) if len(scores.l1) > 1 else ("l2", 1)
    x = np.array(scores.axes[name])
    if len(x) < 2:
        raise DataError("there is no path: give select several values of l1 or l2, or l1='auto'")
    order = np.argsort(-x)
    along: Any = (*best[:axis], order, *best[axis + 1 :])
    panels = (
        [ax]
        if ax
        else pyplot.figure(figsize=(6.4, 6.4), layout="constrained").subplots(
            2, sharex=True, height_ratios=(2, 1)
        )
    )
    _coefficients(axes(panels[0]), x[order], selection.thetas[along], selection)
    for panel in panels:
        chosen = f"chosen, {name} = {x[best[axis]]:.3g}" if panel is panels[-1] else None
        panel.axvline(x[best[axis]], color="black", linestyle=":", linewidth=1, label=chosen)
        if x.min() > 0:
            panel.set_xscale("log")
        elif x.any():
            panel.set_xscale("symlog", linthresh=x[x > 0].min())
    if ax is None:
        _errors(panels[1], x[order], scored(scores.train)[along], scored(scores.validation)[along])
        loss = selection.fit.loss
        label(panels[1], name, "mean squared error" if loss == "squared" else f"mean {loss} loss")
    label(panels[0], name if ax else "", "coefficient")
    for panel in panels:
        if panel.get_legend_handles_labels()[0]:
            legend(panel)
    return axes(panels[0])


def _coefficients(ax: Axes, x: Floats, thetas: Floats, selection: Selection) -> None:
    """`thetas` (n, p) or (n, p, k) go from the largest penalty to the least."""
    fit = selection.fit
    first, outputs = int(fit.intercept), getattr(fit, "classes", None) or fit.targets
    k = thetas[0, 0].size
    slopes = thetas[:, first:].reshape(len(x), -1)
    sizes = np.nan_to_num(abs(slopes))
    moving = np.flatnonzero(sizes.any(axis=0))
    entry = (sizes[:, moving] > 0).argmax(axis=0)
    drawn = moving[np.lexsort((-sizes[entry, moving], entry))][:MOST_DRAWN]
    ax.axhline(0, color="black", linewidth=0.6)
    for number, at in enumerate(drawn.tolist()):
        if number >= MOST_NAMED:
            ax.plot(x, slopes[:, at], **UNNAMED)
            continue
        name = selection.names[first + at // k] + (f" for {outputs[at % k]}" if k > 1 else "")
        # Matplotlib leaves out of the legend any name that begins with an underscore.
        shown = printable(f" {name}" if name.startswith("_") else name)
        ax.plot(x, slopes[:, at], color=f"C{number + (number >= 7)}", label=shown)  # C7 is grey
    if len(moving) > MOST_DRAWN:
        ax.set_title(f"the first {MOST_DRAWN} of {len(moving):,} coefficients", fontsize="small")


def _errors(ax: Axes, x: Floats, train: Floats, validation: Floats) -> None:
    means = train.mean(axis=1), validation.mean(axis=1)
    ax.plot(x, means[0], color=ROWS, label="training")
    ax.plot(x, means[1], color=MODEL, label="validation")
    spread = validation.min(axis=1), validation.max(axis=1)
    ax.fill_between(x, *spread, color=MODEL, alpha=0.15, linewidth=0, label="range of folds")
    log_if_wide(ax, np.array(means))

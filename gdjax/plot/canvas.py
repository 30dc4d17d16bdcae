"""What the plots share: axes, labels, paths and saving."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gdjax.arrays import Floats
from gdjax.display import printable
from gdjax.errors import DataError, suggestion

Name: TypeAlias = str | int  # or a position

ROWS, MODEL = "C0", "C3"  # colours
LONGEST_NAME = 40
MOST_MARKERS = 200
MOST_NAMED = 8  # lines in a legend
HUGE = 1e100  # a diverged run is drawn this far, since Matplotlib's ticks overflow further on
WIDE = 30  # values that span this ratio get a logarithmic axis


def axes(ax: Axes | None, projection: str | None = None) -> Axes:
    if ax is None:
        return pyplot.figure(layout="constrained").add_subplot(projection=projection)
    if projection and ax.name != projection:
        raise DataError(f"this plot needs axes made with projection={projection!r}")
    return ax


def label(ax: Any, *names: str) -> None:
    """Name the x, y and perhaps z axis, as plain text whatever the names hold."""
    for letter, name in zip("xyz", map(printable, names), strict=False):
        name = name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"
        getattr(ax, f"set_{letter}label")(name, parse_math=False, usetex=False)


def legend(ax: Any, title: str | None = None) -> Any:
    # Left to its default, "best" warns whenever there are many points.
    drawn = ax.legend(loc="best", title=title, fontsize="small", title_fontsize="small")
    for text in (*drawn.get_texts(), drawn.get_title()):
        text.set(parse_math=False, usetex=False)
    return drawn


def class_name(label: object) -> str:
    return f" {printable(str(label))}"  # a legend would hide one that starts with an underscore


def drawable(values: Any) -> Floats:
    array = np.asarray(values, float)
    return np.where(abs(array) < HUGE * max(1, abs(float(array.flat[0]))), array, np.nan)


def by_step(ax: Axes, name: str, values: Floats) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    log_if_wide(ax, values)
    label(ax, "step", name)


def log_if_wide(ax: Axes, values: Floats) -> None:
    values = values[np.isfinite(values)]
    if len(values) and 0 < WIDE * values.min() < values.max():
        ax.set_yscale("log")


def position(chosen: Name, names: Sequence[str], kind: str) -> int:
    if chosen in names:
        return names.index(chosen)
    if isinstance(chosen, int | np.integer) and 0 <= chosen < len(names):
        return int(chosen)
    raise DataError(f"the fit has no {kind} {chosen!r}; {suggestion(str(chosen), names)}")


def trail(ax: Any, points: Sequence[Floats], name: str, colour: str = MODEL) -> None:
    """A descent's path, with a ring at its start."""
    marker = "o" if len(points[0]) <= MOST_MARKERS else ""
    ax.plot(*points, marker=marker, markersize=3, linewidth=1, color=colour, label=name, zorder=4)
    ax.plot(*(each[:1] for each in points), "o", color=colour, fillstyle="none", zorder=4)


def save(ax: Axes, path: str | PathLike[str]) -> None:
    """Write the figure in the format that the path's suffix names, and close it."""
    figure: Any = ax.figure.figure  # the whole figure, also from a subfigure
    try:
        figure.savefig(path, dpi=150)
    finally:
        pyplot.close(figure)

"""What the plots share: axes, labels, paths and saving."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.display import printable
from gdjax.errors import DataError, suggestion

Name: TypeAlias = str | int  # or a position

ROWS, MODEL = "C0", "C3"  # colours
LONGEST_NAME = 40
MOST_MARKERS = 200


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
    return ax.legend(loc="best", title=title, fontsize="small", title_fontsize="small")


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

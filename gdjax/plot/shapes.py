"""The shape of J around a fit: a parabola, its contours and the bowl."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from gdjax.arrays import Floats
from gdjax.errors import DataError
from gdjax.model.result import Fit
from gdjax.plot.canvas import ROWS, Name, axes, label, legend, position, trail
from gdjax.plot.rows import FitRows
from gdjax.plot.slices import Slice, cut

SINGULAR = 1e-12  # a direction with a smaller share of the curvature is taken as flat
NEAR_ZERO = 1e-6  # a J below this share of its fall during the run gives the view no scale


class _Scene(NamedTuple):
    cost: Slice
    names: list[str]
    path: Floats | None  # (steps, d)
    partial: bool  # whether the fit has other parameters
    low: Floats  # (d,), the corners of the view
    high: Floats

    def grid(self, size: int) -> tuple[Floats, ...]:
        """Each parameter's values, and J."""
        mesh = np.meshgrid(*np.linspace(self.low, self.high, size).T)
        return *mesh, self.cost(np.stack(mesh, axis=-1))

    def finish(self, ax: Axes, heights: bool) -> Axes:
        """Add the path, the fit and the words."""

        def placed(points: Floats) -> list[Floats]:
            return [*points.T, self.cost(points)] if heights else [*points.T]

        if self.path is not None:
            trail(ax, placed(self.path), "descent, projected" if self.partial else "descent")
        ax.plot(*placed(self.cost.theta[None]), "k*", markersize=9, label="fit", zorder=5)
        names = [f"θ: {name}" for name in self.names]
        label(ax, *([*names, "J"] if heights else names))
        notes = ["other parameters held at the fit"] if self.partial else []
        if self.cost.estimated:
            notes.append(f"curvature from {len(self.cost.sample):,} rows")
        if notes:
            ax.set_title("; ".join(notes), fontsize="medium")
        ax.locator_params(nbins=5)
        ax.ticklabel_format(scilimits=(-3, 4))
        legend(ax)
        return ax


def parabola(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    parameter: Name | None = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """J against one parameter, by default the first slope, with any recorded path."""
    chosen = None if parameter is None else [parameter]
    scene = _scene(fit, FitRows(fit, X, y, weights, offset), 1, chosen, target)
    ax = axes(ax)
    ax.plot(*scene.grid(301), color=ROWS)
    return scene.finish(ax, heights=True)


def contour(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    parameters: Sequence[Name] | None = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """Contours of J over two parameters, by default the first two slopes, with any path."""
    scene = _scene(fit, FitRows(fit, X, y, weights, offset), 2, parameters, target)
    *mesh, J = scene.grid(401 if fit.loss == "squared" else 101)
    low, high = J.min(), np.quantile(J[np.isfinite(J)], 0.9)
    # Even steps in the square root space a quadratic's contours evenly.
    levels = np.unique(low + (high - low) * np.linspace(0.04, 1, 11) ** 2)
    ax = axes(ax)
    lines = ax.contour(*mesh, J, levels, colors=ROWS, linewidths=0.8, linestyles="solid")
    digits = int(np.clip(2 + np.log10(abs(levels).max() / np.diff([low, *levels]).max()), 3, 17))
    ax.clabel(lines, levels[2::2], fmt=f"J = %.{digits}g", fontsize="x-small")
    return scene.finish(ax, heights=False)


def bowl(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    parameters: Sequence[Name] | None = None,
    target: Name = 0,
    ax: Axes | None = None,
) -> Axes:
    """`contour` as a surface in three dimensions."""
    scene = _scene(fit, FitRows(fit, X, y, weights, offset), 2, parameters, target)
    space: Any = axes(ax, "3d")
    space.computed_zorder = False  # or the surface would cover the path
    space.plot_surface(*scene.grid(49), cmap="viridis", alpha=0.6, linewidth=0)
    space.view_init(elev=35, azim=-60 if scene.cost.hessian[0, 1] >= 0 else -150)
    space.set_box_aspect(None, zoom=0.9)
    space.xaxis.labelpad = space.yaxis.labelpad = 10
    return scene.finish(space, heights=True)


def _scene(
    fit: Fit, rows: FitRows, count: int, parameters: Sequence[Name] | None, target: Name
) -> _Scene:
    p, j = len(fit.names), position(target, fit.targets, "target")
    if p < count:
        raise DataError("this plot needs two parameters, and the fit has one: use parabola")
    if parameters is None:
        parameters = range(1 if fit.intercept and p > count else 0, p)[:count]
    chosen = [position(each, fit.names, "parameter") for each in parameters]
    if len(chosen) != count or len(set(chosen)) != count:
        raise DataError(f"parameters must name {count} different ones, not {parameters!r}")
    cost = cut(fit, rows, chosen, j)
    path = None if fit.path is None else fit.path.reshape(len(fit.path), p, -1)[:, chosen, j]
    names = [fit.names[at] for at in chosen]
    return _Scene(cost, names, path, fit.theta.size > count, *_view(fit, cost, path))


def _view(fit: Fit, cost: Slice, path: Floats | None) -> tuple[Floats, Floats]:
    """A box around the minimum that holds the fit and the path, or else a whole contour."""
    l2 = np.square(cost.penalty.ridge[:, 0])
    hessian = cost.hessian + np.diag(l2)
    sizes = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
    inverse = np.linalg.pinv(hessian / sizes / sizes[:, None], SINGULAR) / sizes / sizes[:, None]
    centre = cost.theta
    if fit.loss == "squared" and not fit.l1:  # a run may have stopped short of it
        centre = centre - inverse @ (cost.gradient + l2 * cost.theta)
    points = np.vstack([cost.theta, cost.theta if path is None else path])
    reach = 1.15 * abs(points - centre).max(axis=0)

    # The contour is where J is half as large again, unless J has no natural zero or is near it.
    fall = abs(fit.costs[0] - fit.cost)
    rise = (fall / 10 if fit.loss == "poisson" else max(abs(fit.cost), NEAR_ZERO * fall)) or 1.0
    if path is None:
        least = np.sqrt(rise * abs(inverse.diagonal()))
    else:
        least = max((reach * sizes).max() / 4, np.sqrt(rise) / 20) / sizes
    reach = np.maximum(reach, least)
    reach = np.where(reach > 0, reach, np.maximum(abs(centre), 1))
    return centre - reach, centre + reach

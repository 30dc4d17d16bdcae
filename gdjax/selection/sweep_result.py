"""What a sweep returns."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from gdjax.arrays import Bools, Floats, Ints
from gdjax.display import Report, Section
from gdjax.errors import DataError
from gdjax.selection.grid import AXES


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Many runs. In the shapes below, "runs" stands for `axes`: by default, only the rates.

    With k targets, `thetas` and `paths` gain a last axis.
    """

    axes: dict[str, tuple[Any, ...]]  # the labels of optimizer, batch_size, learning_rate and seed
    learning_rates: Floats
    names: tuple[str, ...]
    thetas: Floats  # (runs, p)
    costs: Floats  # (runs, steps + 1), J after 0, 1, … steps; on a batch, if there are batches
    excess: Floats  # (runs, steps + 1), J − J* on all the rows
    validation: Floats | None  # (runs, steps + 1), the mean loss on the held-out rows
    paths: Floats | None  # θ after 0, record_every, … steps
    steps: Ints  # (runs,), those taken; a run that `tol` stops keeps its last values
    diverged: Bools  # (runs,)
    best: Any  # the rate that ends lowest: a number, or one for each optimizer and batch size
    steps_per_epoch: Any  # a number, or one for each batch size
    stable_rate: float  # 2/L, for the plain update on the squared loss of all rows; else NaN
    least_cost: float  # J*

    @property
    def best_step(self) -> Ints:
        """For each run, the first step with its least validation loss: where to stop early."""
        if self.validation is None:
            raise DataError("the sweep has no held-out rows: run it with validation=(X, y)")
        return np.asarray(np.nanargmin(self.validation, axis=-1))

    def on_all_axes(self, values: Any, axes: tuple[str, ...] = AXES) -> Any:
        """A field with every one of its leading `axes`, of length 1 if it was not swept."""
        return np.expand_dims(values, [at for at, name in enumerate(axes) if name not in self.axes])

    def table(self) -> dict[str, Any]:
        """Columns with a row for each run, as `pandas.DataFrame` and Polars take them."""
        labels = zip(*product(*self.axes.values()), strict=True)
        columns: dict[str, Any] = dict(zip(self.axes, map(list, labels), strict=True))
        columns["learning_rate"] = np.array(columns["learning_rate"])
        return columns | {name: values.flatten() for name, values in self._ends().items()}

    def _ends(self) -> dict[str, Any]:
        """What is known of each run as a whole."""
        excess = self.excess[..., -1]
        ends = {"steps": self.steps, "cost": self.least_cost + excess, "excess": excess}
        if self.validation is not None:
            ends["least_validation"] = np.nanmin(self.validation, axis=-1)
            ends["best_step"] = self.best_step
        return ends | {"diverged": self.diverged}

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """The excess against the step, with the options of `plot.rates`. Returns axes."""
        from gdjax import plot

        return plot.rates(self, ax=ax, **options)

    def _report(self) -> Report:
        """A line for each optimizer, batch size and rate, with medians over any seeds."""
        formats = {
            "steps": ("steps", ",.0f"),
            "cost": ("J", ".10g"),
            "excess": ("J − J*", ".3g"),
            "least_validation": ("least validation loss", ".6g"),
            "best_step": ("at step", ",.0f"),
        }
        ends = {name: self.on_all_axes(values) for name, values in self._ends().items()}
        diverged, best = ends.pop("diverged"), self.on_all_axes(self.best, AXES[:2])
        named = [name for name in self.axes if name != "seed"]
        rows = []
        for at in np.ndindex(diverged.shape[:-1]):
            labels = [label_of(name, self.axes[name][at[AXES.index(name)]]) for name in named]
            figures = [format(np.median(ends[name][at]), formats[name][1]) for name in ends]
            verdict = "best" if self.learning_rates[at[2]] == best[at[:2]] else ""
            if diverged[at].any():
                verdict = "diverged" if diverged[at].all() else f"{diverged[at].sum()} diverged"
            rows.append((*labels, *figures, verdict))
        notes = [f"J* = {self.least_cost:.10g}"]
        if "seed" in self.axes:
            notes.append(f"figures are medians over {len(self.axes['seed'])} seeds")
        if not math.isnan(self.stable_rate):
            which = "" if len(named) == 1 else " for the plain update on all the rows"
            notes.append(f"rates below {self.stable_rate:.6g} are stable{which}")
        header = [name.replace("_", " ") for name in named] + [formats[name][0] for name in ends]
        return Report([Section("", (*header, ""), rows, notes)])

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def label_of(axis: str, value: Any) -> str:
    if axis == "batch_size":
        return "all rows" if value is None else f"{value:,}"
    return f"{value:g}" if axis == "learning_rate" else str(value)

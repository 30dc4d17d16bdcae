"""The result of a gradient check, as text, HTML and a plot."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gdjax.arrays import Floats
from gdjax.display import Report, Section
from gdjax.errors import DataError
from gdjax.verify.audit import Judged, Verdict
from gdjax.verify.gradient.layout import Place

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Entry:
    """The evidence for one output along one coordinate, or along one random direction."""

    leaf: str  # such as "x['w']", or "direction 1"
    index: tuple[int, ...]
    verdict: Verdict
    gradient: float = np.nan  # the value under test
    differences: float = np.nan
    autodiff: float = np.nan  # NaN unless a hand-written gradient of a JAX cost is under test
    tolerance: float = np.nan
    part: str = ""  # "Re" or "Im", if the leaf is complex
    output: str = ""  # such as "f(x)['y'][2]"; empty if f returns one real number
    mode: str = ""  # what is under test: "reverse mode", "forward mode", "grad" or "jvp"

    @property
    def place(self) -> str:
        along = str(Place(self.leaf, self.index, self.part))
        if not self.output:
            return along
        return f"∂({self.output})/∂{along}" if "∂" in self.output else f"∂{self.output}/∂{along}"


@dataclass(frozen=True, repr=False, eq=False)
class GradientCheck(Judged):
    """What `check_gradient` found. It is true only if the verdict is "ok"."""

    verdict: Verdict
    diagnosis: str
    entries: tuple[Entry, ...]  # the worst few, worst first
    notes: tuple[str, ...] = ()
    taylor: Floats | None = None  # rows of (step, remainder) along the worst entry

    @property
    def worst(self) -> Entry:
        return self.entries[0]

    def _report(self) -> Report:
        specs = {"gradient": ".12g", "differences": ".12g", "autodiff": ".12g", "tolerance": ".1e"}
        if all(np.isnan(entry.autodiff) for entry in self.entries):
            del specs["autodiff"]
        rows = [
            [e.place, *(format(getattr(e, name), spec) for name, spec in specs.items()), e.verdict]
            for e in self.entries
        ]
        title, blank = Section(f"{self.verdict}: {self.diagnosis}"), Section()
        table = Section(header=["where", *specs, "verdict"], rows=rows)
        return Report([title, blank, table, blank, Section(notes=self.notes)])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot |f(x + h) − f(x) − h·g| against the step h, along the worst entry.

        Above the rounding noise, it falls as h² if g is right and as h if g is wrong.
        """
        if self.taylor is None:
            raise DataError(f"there is no Taylor remainder to plot: {self.diagnosis}")
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        ax.set(xscale="log", yscale="log", xlabel="step h", ylabel="|f(x + h) − f(x) − h·g|")
        steps, remainders = self.taylor[self.taylor[:, 1] > 0].T
        ax.plot(steps, remainders, "o-", markersize=4, label="remainder")
        if len(steps):
            ax.set_ylim(remainders.min() / 30, remainders.max() * 30)
            anchor = 2 * len(steps) // 3
            for power, style, name in [(2, "--", "h², if right"), (1, ":", "h, if wrong")]:
                guide = 3 * remainders[anchor] * (steps / steps[anchor]) ** power
                ax.plot(steps, guide, style, color="grey", label=name)
        ax.set_title(f"{self.verdict}: {self.worst.place}", parse_math=False)
        ax.legend()
        return ax

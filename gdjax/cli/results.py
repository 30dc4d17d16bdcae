"""What commands and configs share: running a task, and its result as text, figures or a plot."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gdjax
from gdjax.errors import DataError
from gdjax.io.formula.syntax import check_formula
from gdjax.model.result import Fit
from gdjax.model.saved import replacing

PATH_PLOTS = {"parabola", "contour", "bowl"}
FULL_COSTS = 100  # points of a mini-batch run's plot, each of which reads every row
FIT_FIELDS = (
    *("targets", "names", "theta", "stderr", "rows", "left_out", "rank"),
    *("loss", "cost", "r2", "steps", "converged", "device"),
)
SUMMARY_FIELDS = ("adjusted_r2", "residual_sd", "deviance", "log_likelihood", "aic", "bic")
SWEEP_FIELDS = ("names", "thetas", "axes", "best", "stable_rate", "least_cost")


@dataclass(frozen=True)
class Findings:
    """A fit, sweep or selection, with the rows that its plots need."""

    task: str
    result: Any
    X: Any
    y: Any
    weights: Any

    @property
    def fit(self) -> Any:
        """The fitted model, or None for a sweep."""
        return self.result if isinstance(self.result, Fit) else getattr(self.result, "fit", None)

    def text(self, summary: bool = False) -> str:
        parts = [] if self.task == "fit" else [self.result]
        parts += [self.fit.summary() if summary else self.fit] if self.fit else []
        return "\n\n".join(map(str, parts))

    def figures(self, summary: bool = False) -> dict[str, Any]:
        result = self.result
        if self.task == "sweep":
            return {name: getattr(result, name) for name in SWEEP_FIELDS} | {"runs": result.table()}
        figures = {name: getattr(self.fit, name) for name in FIT_FIELDS}
        if self.fit.classes:
            figures |= {"classes": self.fit.classes, "mcfadden_r2": self.fit.mcfadden_r2}
        if summary:
            figures |= {name: getattr(self.fit, name) for name in SUMMARY_FIELDS}
            figures["table"] = self.fit.table()
        if self.task == "select":
            figures |= {"degree": result.degree, "l2": result.l2, "l1": result.l1}
            figures["scores"] = result.table()
        return figures

    def draw(self, kind: str, path: str | Path, x: str | None = None) -> None:
        if kind == "epochs":
            write_plot(path, "rates", self.result, against="epochs")
        elif kind in ("rates", "validation", "degrees", "path"):
            write_plot(path, kind, self.result)
        elif kind == "costs":
            write_plot(path, kind, self.fit)
        elif kind == "fit" and x is not None:
            write_plot(path, "along", self.fit, x, self.X, self.y, weights=self.weights)
        else:
            write_plot(path, kind, self.fit, self.X, self.y, weights=self.weights)


def run_task(task: str, X: Any, y: Any, plots: Collection[str] = (), **options: Any) -> Findings:
    """Call `fit`, `sweep` or `select`, keeping the path of θ if a plot will show it."""
    options = for_library(options)
    if PATH_PLOTS.intersection(plots):
        options["record_every"] = 1
    elif "costs" in plots and options.get("batch_size") and options.get("steps"):
        options["record_every"] = max(1, options["steps"] // FULL_COSTS)
    return Findings(task, getattr(gdjax, task)(X, y, **options), X, y, options.get("weights"))


def for_library(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with those that text can only spell out made into the library's values."""
    options = dict(options)
    if "formula" in options:
        check_formula(options["formula"])
    if "delta" in options:
        if options.get("loss") != "huber":
            raise DataError("delta belongs to the huber loss: set loss to huber")
        options["loss"] = gdjax.huber(options.pop("delta"))
    cov = options.get("cov")
    if cov in ("HAC", "hac"):
        options["cov"] = gdjax.HAC(options.pop("lags", None))
    elif "lags" in options:
        raise DataError("lags belongs to Newey–West errors: set cov to HAC")
    elif isinstance(cov, list):
        if not 1 <= len(cov) <= 2:
            raise DataError(f"errors can be clustered by one column or two, not by {cov}")
        options["cov"] = gdjax.Cluster(*cov)
    return options


def write_plot(path: str | Path, kind: str, *arguments: Any, **options: Any) -> None:
    import matplotlib

    from gdjax import plot

    matplotlib.use("agg")  # a file needs no display
    ax = getattr(plot, kind)(*arguments, **options)
    with replacing(path) as draft:
        plot.save(ax, draft)

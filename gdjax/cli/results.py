"""Running a task, and its result as JSON or as a plot: what commands and configs share."""

import json
import math
import os
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import gdjax
from gdjax.errors import DataError
from gdjax.regression.result import Fit
from gdjax.saved import replacing

PATH_PLOTS = {"parabola", "contour", "bowl"}
FIT_FIELDS = (
    *("targets", "names", "theta", "stderr", "rows", "left_out", "rank"),
    *("loss", "cost", "r2", "steps", "converged", "device"),
)
SUMMARY_FIELDS = ("adjusted_r2", "residual_sd", "deviance", "log_likelihood", "aic", "bic")


def solve(
    task: str,
    X: Any,
    y: Any,
    plots: Collection[str] = (),
    delta: float | None = None,
    **options: Any,
) -> Any:
    """Call `fit`, `sweep` or `select`, keeping the path of θ if a plot will show it."""
    if delta is not None:
        if options.get("loss") != "huber":
            raise DataError("delta belongs to the huber loss: set loss to huber")
        options["loss"] = gdjax.huber(delta)
    if PATH_PLOTS.intersection(plots):
        options["record_every"] = 1
    return getattr(gdjax, task)(X, y, **options)


def model_of(result: Any) -> Fit | None:
    return result if isinstance(result, Fit) else getattr(result, "fit", None)


def record(result: Any, summary: bool = False) -> dict[str, Any]:
    """The figures of a fit, sweep or selection."""
    if isinstance(result, Fit):
        fields = {name: getattr(result, name) for name in FIT_FIELDS + SUMMARY_FIELDS * summary}
        return fields | ({"table": result.table()} if summary else {})
    if fit := model_of(result):
        chosen = {"degree": result.degree, "l2": result.l2, "scores": result.table()}
        return record(fit, summary) | chosen
    return {name: getattr(result, name) for name in ("best", "stable_rate")} | result.table()


def as_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""

    def plain(value: Any) -> Any:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(value), indent=indent, allow_nan=False)


def draw(kind: str, result: Any, X: Any, y: Any, path: str | Path) -> None:
    from gdjax import plot

    fit = model_of(result)
    arguments = {"rates": [result], "degrees": [result], "costs": [fit], "landscape": [X, result]}
    ax = getattr(plot, kind)(*arguments.get(kind, [fit, X, y]))
    with replacing(path) as draft:
        plot.save(ax, draft)


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for name in (name for name in outputs if name is not None):
        path = Path(os.path.expanduser(name))
        if other := taken.get(_identity(path)):
            raise DataError(f"the output {name} would overwrite {other}")
        taken[_identity(path)] = "another output"
        if path.is_dir() or name.endswith(os.sep):
            raise DataError(f"cannot write {name!r}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise DataError(f"cannot write {name}: it is read-only")
        if path.is_file() or not path.exists():
            try:
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
            except OSError as error:
                raise DataError(f"cannot write {name}: {error.strerror}") from None


def _identity(path: str | Path) -> object:
    """The same for every name of one file, links included."""
    path = Path(os.path.expanduser(path))
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)

"""`gdjax score`: how well a saved model predicts held-out files."""

from typing import Any

import numpy as np

from gdjax.cli.files import column_names, source
from gdjax.cli.outputs import as_json
from gdjax.display import Report, Section
from gdjax.model.saved import load

TITLES = {"r2": "R²", "rmse": "RMSE", "loss": "mean loss", "accuracy": "accuracy", "auc": "AUC"}


def score(
    model: str,
    files: list[str],
    target: list[str] | None = None,
    weights: str | None = None,
    offset: str | float | None = None,
    json: bool = False,
    **reading: Any,
) -> None:
    fit = load(model)
    file = source(files, reading).as_before(fit.model.reading)
    names = column_names(file, target) if target else None
    found = fit.score(file, names[0] if names and len(names) == 1 else names, weights, offset)
    figures = found._asdict()
    if json:
        print(as_json({"targets": fit.targets, **figures}))
        return
    known = {TITLES[name]: np.ravel(figures[name]) for name in TITLES if name in figures}
    known = {title: values for title, values in known.items() if not np.isnan(values).all()}
    rows = [(name, *(f"{v[j]:.6g}" for v in known.values())) for j, name in enumerate(fit.targets)]
    why = "left out for a missing value or a new category"
    note = f"{found.rows:,} rows" + (f" ({found.left_out:,} {why})" if found.left_out else "")
    print(Report([Section("", ("", *known), rows, [note])]))

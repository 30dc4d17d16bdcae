"""Opening a fit's rows again."""

from typing import Any

from gdjax.errors import DataError
from gdjax.regression.result import Fit
from gdjax.rows.block import Rows
from gdjax.rows.source import open_as
from gdjax.rows.table import is_table


def rows_of(fit: Fit, X: Any, y: Any, weights: Any) -> Rows:
    """Any source, with the fit's columns. In a table, y defaults to the fitted targets."""
    if is_table(X):
        y = list(fit.targets) if y is None else y
    elif callable(X) and not (y is None and weights is None):
        raise DataError("with a function as X, yield (X, y) or (X, y, weights)")
    elif y is None and not callable(X):
        raise DataError("y is missing: an array X needs an array of targets")
    rows = open_as(X, fit.model.columns, y, weights, unseen="skip")
    if len(rows.targets) != len(fit.targets):
        raise DataError(f"the model has {len(fit.targets)} targets, but y has {len(rows.targets)}")
    return rows

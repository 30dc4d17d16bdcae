"""A fit's coefficients and statistics, as columns to export and as text to read."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gdjax.display import Report, Section
from gdjax.errors import DataError

if TYPE_CHECKING:
    from gdjax.model.result import Fit

MOST_NAMED = 5  # coefficients in a note
WHY_BLIND = {
    "HC": "a row of leverage 1, such as a level seen once, leaves no residual to estimate it from",
    "clustered": "there are too few clusters, or a term is fitted by one cluster alone",
}


def critical_value(level: float, degrees_of_freedom: float) -> float:
    """The number of standard errors on each side of a confidence interval."""
    from scipy.special import stdtrit

    if level is None or not 0 < level < 1:
        raise DataError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def coefficient_table(fit: "Fit", level: float) -> dict[str, Any]:
    from scipy.special import stdtr

    degrees_of_freedom = fit.covariance.degrees_of_freedom if fit.covariance else math.inf
    theta, stderr = fit.theta.T.ravel(), fit.stderr.T.ravel()
    with np.errstate(divide="ignore", invalid="ignore"):
        t = theta / stderr
    reach = critical_value(level, degrees_of_freedom) * stderr
    targets = {"target": [target for target in fit.targets for _ in fit.names]}
    return (targets if len(fit.targets) > 1 else {}) | {
        "name": list(fit.names) * len(fit.targets),
        "theta": theta.copy(),
        "stderr": stderr,
        "t": t,
        "p": 2 * stdtr(degrees_of_freedom, -abs(t)),
        "lower": theta - reach,
        "upper": theta + reach,
    }


def summarise(fit: "Fit", level: float | None) -> Report:
    """The full summary or, with no level, only what needs no distribution."""
    columns = {"theta": (fit.theta.T.ravel(), ".11g"), "std err": (fit.stderr.T.ravel(), ".8g")}
    if level is not None and fit.covariance:
        table = coefficient_table(fit, level)
        test = "z" if fit.covariance.degrees_of_freedom == math.inf else "t"
        columns |= {
            test: (table["t"], ".4g"),
            f"P>|{test}|": (table["p"], ".3g"),
            f"[{(1 - level) / 2:g}": (table["lower"], ".6g"),
            f"{(1 + level) / 2:g}]": (table["upper"], ".6g"),
        }
    columns = {title: each for title, each in columns.items() if not np.isnan(each[0]).all()}
    sections = []
    for j, target in enumerate(fit.targets):
        rows = [
            (name, *(_number(values[row], form) for values, form in columns.values()))
            for row, name in enumerate(fit.names, j * len(fit.names))
        ]
        figures = _figures(fit, j, full=level is not None)
        sections.append(Section(f"{target}: {_description(fit)}", ("", *columns), rows, figures))
    left_out = f" ({fit.left_out:,} left out for missing values)" if fit.left_out else ""
    ending = "converged" if fit.converged else "not converged"
    run = f"J = {fit.cost:.10g} after {fit.steps:,} steps, {ending}, on {fit.device}"
    return Report([*sections, Section(notes=[f"{fit.rows:,} rows{left_out}", run, *_notes(fit)])])


def _number(value: float, form: str) -> str:
    return "" if math.isnan(value) else format(value, form)


def _description(fit: "Fit") -> str:
    delta = fit.model.loss.delta
    parts = [f"{fit.loss} loss" + (f" (δ = {delta:g})" if delta else "")]
    parts += [f"{name} = {value:g}" for name, value in (("l2", fit.l2), ("l1", fit.l1)) if value]
    if fit.covariance and fit.covariance.kind != "classical":
        parts.append(f"{fit.covariance.kind} errors")
    return ", ".join(parts)


def _figures(fit: "Fit", j: int, full: bool) -> list[str]:
    figures = {"R²" if fit.model.centres_r2 else "R² (uncentred)": fit.r2}
    if full and fit.covariance:
        from scipy.special import fdtrc

        if fit.model.loss.quadratic:
            f, slopes = fit.covariance.f_value, fit.rank - int(fit.intercept)
            figures |= {"adjusted R²": fit.adjusted_r2, "residual SD": fit.residual_sd, "F": f}
            figures["P>F"] = fdtrc(slopes, fit.covariance.f_degrees_of_freedom, f)
        else:
            figures["deviance"] = fit.deviance
        figures |= {"log-likelihood": fit.log_likelihood, "AIC": fit.aic, "BIC": fit.bic}
        figures["condition number"] = np.full(len(fit.targets), fit.condition_number)
    values = {name: np.ravel(value)[j] for name, value in figures.items()}
    return [f"{name} = {value:.9g}" for name, value in values.items() if not math.isnan(value)]


def _notes(fit: "Fit") -> list[str]:
    notes = []
    if fit.rank < len(fit.names):
        notes.append(f"rank {fit.rank} of {len(fit.names)}: some columns depend on others")
    if not fit.covariance:
        why = "too few rows" if fit.converged else "the run did not converge"
        notes.append(f"no standard errors: {'θ is penalised' if fit.l1 or fit.l2 else why}")
    elif (blind := fit.covariance.is_blind(fit.covariance.axes) & fit.covariance.identified).any():
        names = [repr(name) for name, lost in zip(fit.names, blind, strict=True) if lost]
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        why = WHY_BLIND.get(fit.covariance.kind, WHY_BLIND["HC"])
        if np.isnan(fit.covariance.roots).all():
            why = "on average the loss does not curve upwards, with noise of this size"
        notes.append(f"no standard error for {', '.join(names[:MOST_NAMED])}{more}: {why}")
    return notes

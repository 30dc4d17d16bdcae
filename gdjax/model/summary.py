"""A fit's coefficients and statistics, as columns to export and as text to read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gdjax.arrays import Floats, Ints
from gdjax.design.terms import MOST_FACTORED
from gdjax.display import Report, Section
from gdjax.errors import DataError
from gdjax.model.inference.covariance import Covariance
from gdjax.solvers.classes.descent import MOST_COVARIED

if TYPE_CHECKING:
    from gdjax.model.result import Fit

MOST_IN_REPR, MOST_IN_SUMMARY = (30, 3), (200, 10)  # lines of coefficients, and targets
MOST_LEVELS = 12  # a category with more has one line
MOST_CONDITIONED = 1000  # terms, for a condition number to be worth its time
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


def _tests(theta: Floats, stderr: Floats, freedom: float, level: float) -> dict[str, Floats]:
    from scipy.special import stdtr

    with np.errstate(divide="ignore", invalid="ignore"):
        t = theta / stderr
    reach = critical_value(level, freedom) * stderr
    return {
        "t": t,
        "p": 2 * stdtr(freedom, -abs(t)),
        "lower": theta - reach,
        "upper": theta + reach,
    }


def _outputs(fit: "Fit") -> tuple[str, tuple[Any, ...]]:
    """What the columns of θ are, and their labels."""
    return ("class", fit.classes) if fit.model.loss.per_class else ("target", fit.targets)


def coefficient_table(fit: "Fit", level: float) -> dict[str, Any]:
    freedom = fit.covariance.degrees_of_freedom if fit.covariance else math.inf
    theta, stderr = fit.theta.T.flatten(), fit.stderr.T.ravel()
    kind, labels = _outputs(fit)
    columns = {"name": list(fit.names) * len(labels), "theta": theta, "stderr": stderr}
    if len(labels) > 1:
        columns = {kind: [label for label in labels for _ in fit.names]} | columns
    return columns | _tests(theta, stderr, freedom, level)


def summarise(fit: "Fit", level: float | None) -> Report:
    """The full summary or, with no level, a shorter one that needs no distribution."""
    most_lines, most_targets = MOST_IN_REPR if level is None else MOST_IN_SUMMARY
    (kind, labels), p = _outputs(fit), len(fit.theta)
    k = len(labels)
    theta, stderr = (values.reshape(p, k)[:, :most_targets] for values in (fit.theta, fit.stderr))
    columns = {"theta": (theta, ".6g"), "std err": (stderr, ".6g")}
    if level is not None and fit.covariance:
        tests = _tests(theta, stderr, fit.covariance.degrees_of_freedom, level)
        test = "z" if fit.covariance.degrees_of_freedom == math.inf else "t"
        columns |= {
            test: (tests["t"], ".4g"),
            f"P>|{test}|": (tests["p"], ".3g"),
            f"[{(1 - level) / 2:g}": (tests["lower"], ".6g"),
            f"{(1 + level) / 2:g}]": (tests["upper"], ".6g"),
        }
    columns = {title: each for title, each in columns.items() if not np.isnan(each[0]).all()}
    lines, figures = list(islice(_lines(fit), most_lines)), _figures(fit, full=level is not None)

    def cells(line: _Line, j: int) -> tuple[str, ...]:
        if len(line.rows) > 1:
            span = f"{theta[line.rows, j].min():.6g} to {theta[line.rows, j].max():.6g}"
            return line.name, span, *[""] * (len(columns) - 1)
        return line.name, *(_number(of[line.rows[0], j], form) for of, form in columns.values())

    def notes(j: int) -> list[str]:
        values = {name: np.ravel(value)[j] for name, value in figures.items()}
        return [f"{name} = {value:.6g}" for name, value in values.items() if not math.isnan(value)]

    def section(j: int, title: str, notes: list[str]) -> Section:
        return Section(title, ("", *columns), [cells(line, j) for line in lines], notes)

    shown, target = list(enumerate(labels[:most_targets])), fit.targets[0]
    if kind == "target":
        sections = [section(j, f"{name}: {_description(fit)}", notes(j)) for j, name in shown]
    else:
        against = "" if fit.theta[:, 0].any() or fit.l1 else f", against {labels[0]}"
        sections = [section(j, f"{target} = {c}{against}", []) for j, c in shown[bool(against) :]]
        sections.append(Section(notes=[f"{_description(fit)}, {k:,} classes", *notes(0)]))
    unshown = "targets" if kind == "target" else "classes"
    hidden = {"terms": p - sum(len(line.rows) for line in lines), unshown: k - most_targets}
    more = [f"and {n:,} more {what}: table() has them all" for what, n in hidden.items() if n > 0]
    left_out = f" ({fit.left_out:,} left out for missing values)" if fit.left_out else ""
    ending = "converged" if fit.converged else "not converged"
    run = f"J = {fit.cost:.6g} after {fit.steps:,} steps, {ending}, on {fit.device}"
    ends = [*more, f"{fit.rows:,} rows{left_out}", run, *_notes(fit)]
    return Report([*sections, Section(notes=ends)])


class _Line(NamedTuple):
    name: str
    rows: Sequence[int]  # of θ


def _lines(fit: "Fit") -> Iterator[_Line]:
    """Each column's terms together. A product goes with the first of its columns."""
    design, columns, at = fit.model.design, fit.model.columns, 0
    terms, higher = design.terms, defaultdict(list)
    linear = terms.linear.cumsum()
    for term in range(1 + np.count_nonzero(terms.linear), terms.count):
        higher[terms.monomials[term][0]].append(term)

    def line(term: int) -> _Line:
        return _Line(terms.name(term, columns), [term - design.first])

    if design.intercept:
        yield line(0)
    for column in columns:
        inputs = at + np.flatnonzero(terms.linear[at : at + column.width])
        at += column.width
        if len(column.levels) > MOST_LEVELS and len(inputs):
            rows = (linear[inputs] - design.first).tolist()
            yield _Line(f"{column.name}[{len(column.levels):,} levels]", rows)
        else:
            yield from (
                line(term) for j in map(int, inputs) for term in (int(linear[j]), *higher[j])
            )


def _number(value: float, form: str) -> str:
    return "" if math.isnan(value) else format(value, form)


def _description(fit: "Fit") -> str:
    delta = fit.model.loss.delta
    parts = [f"huber loss (δ = {delta:g})" if delta else f"{fit.model.loss.label} loss"]
    if fit.model.reading.classes and not fit.model.loss.per_class:
        parts.append(f"for the probability of {fit.classes[-1]!r}")
    parts += [f"{name} = {value:g}" for name, value in (("l2", fit.l2), ("l1", fit.l1)) if value]
    if fit.covariance and fit.covariance.kind != "classical":
        parts.append(f"{fit.covariance.kind} errors{_dependence(fit.covariance)}")
    return ", ".join(parts)


def _dependence(known: Covariance) -> str:
    if known.lags is not None:
        return f" ({known.lags:,} {'lag' if known.lags == 1 else 'lags'})"
    counts = " and ".join(f"{count:,}" for count in known.clusters)
    return f" ({counts} clusters)" if counts else ""


def _figures(fit: "Fit", full: bool) -> dict[str, Any]:
    figures = {"R²" if fit.model.centres_r2 else "R² (uncentred)": fit.r2}
    figures["McFadden's R²"] = np.full(len(fit.targets), fit.mcfadden_r2)
    if full and fit.covariance:
        from scipy.special import fdtrc

        if fit.model.loss.quadratic:
            f, slopes = fit.covariance.f_value, fit.rank - int(fit.intercept)
            figures |= {"adjusted R²": fit.adjusted_r2, "residual SD": fit.residual_sd, "F": f}
            figures["P>F"] = fdtrc(slopes, fit.covariance.f_degrees_of_freedom, f)
        else:
            figures |= {"deviance": fit.deviance, "dispersion": fit.estimated_dispersion}
        figures |= {"log-likelihood": fit.log_likelihood, "AIC": fit.aic, "BIC": fit.bic}
        if len(fit.theta) <= MOST_CONDITIONED:
            figures["condition number"] = np.full(len(fit.targets), fit.condition_number)
    if full and (rows := fit.durbin_watson_rows):
        leading = f" (first {rows:,} rows)" if rows < fit.rows else ""
        figures[f"Durbin-Watson{leading}"] = fit.durbin_watson
    return figures


def why_no_errors(fit: "Fit") -> str:
    if fit.model.design.terms.count - 1 > MOST_FACTORED:
        return f"a fit of over {MOST_FACTORED:,} terms is matrix-free"
    if fit.l1 or fit.l2:
        return "θ is penalised"
    if fit.model.loss.per_class and fit.converged:
        return f"terms × classes is over {MOST_COVARIED:,}"
    return "too few rows are left to spare" if fit.converged else "the run did not converge"


def _notes(fit: "Fit") -> list[str]:
    notes, known = [], fit.covariance
    if fit.rank < len(fit.theta):
        notes.append(f"rank {fit.rank} of {len(fit.theta)}: some columns depend on others")
    if not known:
        notes.append(f"no standard errors: {why_no_errors(fit)}")
    elif len(blind := np.flatnonzero(np.isnan(known.stderr()[:, -1]) & known.identified)):
        why = WHY_BLIND.get(known.kind, WHY_BLIND["HC"])
        if not known.curves:
            why = "on average the loss does not curve upwards, with noise of this size"
        if not known.curves and fit.model.loss.kinked:
            why = "too few rows lie beyond this quantile"
        notes.append(f"no standard error for {_some_names(fit, blind)}: {why}")
    if known and known.conservative is not None and known.conservative.any():
        names = _some_names(fit, np.flatnonzero(known.conservative))
        notes.append(f"no positive two-way variance for {names}: the two one-way ones are summed")
    return notes


def _some_names(fit: "Fit", rows: Ints) -> str:
    design, columns = fit.model.design, fit.model.columns
    names = (design.terms.name(at + design.first, columns) for at in rows[:MOST_NAMED].tolist())
    more = f" and {len(rows) - MOST_NAMED} more" if len(rows) > MOST_NAMED else ""
    return ", ".join(map(repr, names)) + more

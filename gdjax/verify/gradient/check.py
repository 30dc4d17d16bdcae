"""Check a gradient with no step and no tolerance from the user."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from gdjax.arrays import Floats
from gdjax.errors import DataError, refuse_fork
from gdjax.verify.gradient.diagnosis import name_doubt, name_slip
from gdjax.verify.gradient.differences import Differences, Lines
from gdjax.verify.gradient.directions import judge_directions
from gdjax.verify.gradient.functions import Cost, Function, Gradient, by_autodiff, by_hand
from gdjax.verify.gradient.judge import Findings, judge
from gdjax.verify.gradient.parameters import Parameters, ShapeMismatch
from gdjax.verify.gradient.report import Entry, GradientCheck, Verdict

__all__ = ["GradientCheck", "assert_gradient", "check_gradient"]

DIRECTIONS_ABOVE = 5000  # parameters
SHOWN = 5


def check_gradient(f: Function, x: Any, *args: Any, grad: Function | None = None) -> GradientCheck:
    """Check `grad(x, *args)` against finite differences of the scalar `f(x, *args)`, and autodiff.

    With no `grad`, check autodiff itself. f and grad may use JAX or NumPy, and x is an array or a
    pytree. Each coordinate is judged against its own error estimate, in float64 where f allows.
    Above 5,000 parameters, seeded random directions take the place of the coordinates.
    """
    refuse_fork()
    if not callable(f) or not (grad is None or callable(grad)):
        raise DataError("f and grad must be functions, called as f(x, *args) and grad(x, *args)")
    parameters = Parameters(x)
    # Steps leave f's domain on purpose, and each is sent from the host.
    with (
        np.errstate(all="ignore"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        cost = Cost(f, parameters, args)
        autodiff = None
        if grad is None:
            try:
                gradient = by_autodiff(f, parameters, args)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise DataError(f"JAX cannot differentiate f, so pass grad=. {reason}") from error
        else:
            try:
                gradient = by_hand(f, grad, parameters, args)
            except ShapeMismatch as mismatch:
                leaf, message = mismatch.args
                return GradientCheck(
                    "wrong", f"wrong shape or type: {message}", (Entry(leaf, (), "wrong"),)
                )
            if cost.is_jax:
                with suppress(Exception):  # a while_loop has no reverse mode
                    autodiff = by_autodiff(f, parameters, args)
        return _check(cost, parameters, gradient, autodiff, "autodiff" if grad is None else "grad")


def assert_gradient(f: Function, x: Any, *args: Any, grad: Function | None = None) -> GradientCheck:
    """Run `check_gradient`, and raise AssertionError with its report unless the verdict is "ok"."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    check = check_gradient(f, x, *args, grad=grad)
    if not check.ok:
        raise AssertionError(str(check))
    return check


def _check(
    cost: Cost, parameters: Parameters, gradient: Gradient, autodiff: Gradient | None, subject: str
) -> GradientCheck:
    def examine(x: Floats, positions: Any) -> tuple[Differences, list[Findings]]:
        differences = Differences(cost, x)
        if len(x) > DIRECTIONS_ABOVE:
            return differences, judge_directions(differences, x, gradient, autodiff)
        return differences, [judge(differences, Lines(x, positions), gradient, autodiff)]

    differences, evidence = examine(parameters.x, np.arange(len(parameters.x)))
    main, notes = evidence[-1], [_method(len(parameters.x), subject, bool(autodiff))]
    if parameters.fixed:
        notes.append(f"Integer leaves were held fixed: {', '.join(parameters.fixed)}.")
    if any(findings.wrong.any() for findings in evidence):
        return _report(differences, evidence, parameters, notes)

    close = np.abs(main.autodiff - main.reference) <= 1e3 * main.tolerance
    if autodiff and not (close | main.unsure).all():
        notes.append("Autodiff disagrees with the differences: check f again without grad.")
    # At a minimum, any multiple of the gradient is zero too. So step aside and look again.
    if len(level := np.flatnonzero(main.level)):
        there, more = examine(main.lines.moved(level, main.slopes.visible[level]), level)
        if any((findings.wrong & np.isfinite(findings.claimed)).any() for findings in more):
            differences, evidence = there, more
            notes.append("The slope vanishes at x and hides the fault. These values are beside x.")
    return _report(differences, evidence, parameters, notes)


def _method(size: int, subject: str, with_autodiff: bool) -> str:
    against = "finite differences and autodiff" if with_autodiff else "finite differences"
    scope = f"on {size:,} coordinate{'s' * (size > 1)}"
    if size > DIRECTIONS_ABOVE:
        scope = f"along seeded random directions, as there are {size:,} parameters"
    return f"Compared {subject} with {against} {scope}."


def _report(
    differences: Differences, evidence: list[Findings], parameters: Parameters, notes: list[str]
) -> GradientCheck:
    ranked = [(findings, i) for findings in evidence for i in findings.ranking()[:SHOWN]]
    ranked.sort(key=lambda row: (not row[0].wrong[row[1]], not row[0].unsure[row[1]]))
    entries = tuple(_entry(findings, i, parameters) for findings, i in ranked[:SHOWN])
    (findings, worst), verdict, place = ranked[0], entries[0].verdict, entries[0].place
    diagnosis = "the gradient agrees with f"
    if verdict == "wrong":
        diagnosis = name_slip(evidence, parameters)
    elif verdict == "inconclusive":
        diagnosis = name_doubt(findings, worst, place)
    taylor = None
    if np.isfinite(findings.claimed[worst]):
        steps = findings.slopes.step[worst] * np.geomspace(1e-8, 100, 21)
        changes = differences.changes(findings.lines[[worst]], steps[None])[0]
        taylor = np.column_stack([steps, np.abs(changes - steps * findings.claimed[worst])])
    return GradientCheck(verdict, diagnosis, entries, tuple(notes), taylor)


def _entry(findings: Findings, i: int, parameters: Parameters) -> Entry:
    lines = findings.lines
    leaf, index = f"direction {i + 1}", ()
    where = parameters.locate(lines.positions[i]) if lines.directions is None else (leaf, index)
    verdict: Verdict = (
        "wrong" if findings.wrong[i] else "inconclusive" if findings.unsure[i] else "ok"
    )
    columns = findings.claimed, findings.slopes.slope, findings.autodiff, findings.tolerance
    return Entry(*where, verdict, *(float(column[i]) for column in columns))

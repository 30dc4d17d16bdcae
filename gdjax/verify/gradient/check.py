"""Check derivatives with no step and no tolerance from the user.

The rounding noise of f is measured first (`noise`). Central differences on a ladder of steps then
give each derivative with an error bar, and their even part shows any kink (`differences`). A
disagreement counts only if rounding cannot explain it (`judge`, `stairs`), nor the change to
float64. A wrong factor would pass where the slope is 0, so such entries are checked beside x too.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gdjax.arrays import Bools, Floats, Ints, Tree
from gdjax.errors import DataError, refuse_fork
from gdjax.verify.audit import VERDICTS
from gdjax.verify.gradient.calls import Function, Values
from gdjax.verify.gradient.diagnosis import describe, name_doubt, name_slip
from gdjax.verify.gradient.differences import Differences
from gdjax.verify.gradient.directions import judge_directions, judge_faulty_output, output_weights
from gdjax.verify.gradient.judge import Findings, judge
from gdjax.verify.gradient.layout import ShapeMismatch
from gdjax.verify.gradient.lines import Lines
from gdjax.verify.gradient.noise import EPS32
from gdjax.verify.gradient.report import Entry, GradientCheck
from gdjax.verify.gradient.rules import differentiated, pose
from gdjax.verify.gradient.stairs import find_stairs
from gdjax.verify.gradient.subject import DIRECTIONS_ABOVE, Subject

SHOWN = 5  # entries in a report
GROSS = 100  # a gap of this many rounding errors, or tolerances, has some other cause
TAYLOR_STEPS = np.geomspace(1e-8, 100, 21)  # to plot, in units of the step that suits f

Line = tuple[Findings, int]  # and the number of one of their lines


def check_gradient(
    f: Function,
    x: Tree,
    *args: Any,
    grad: Function | bool | None = None,
    jvp: Function | None = None,
    has_aux: bool = False,
    order: int = 1,
) -> GradientCheck:
    """Check the derivatives of `f(x, *args)` against finite differences.

    x and the result of f are numbers, arrays or pytrees, real or complex. Under test are the
    gradient or Jacobian `grad(x, *args)` and the Jacobian-vector product `jvp(x, v, *args)`, which
    may use JAX or NumPy. With neither, it is autodiff, in each mode that f allows.

    With `grad=True`, f returns (value, gradient). With `has_aux`, its value is (value, aux).
    `order=2` checks autodiff of the first derivatives too.

    Each entry of the Jacobian is judged against its own error estimate, in float64 where f allows.
    In a very large one, seeded random sums take the place of the rows or the columns.
    """
    refuse_fork()
    if not callable(f) or not (grad is None or isinstance(grad, bool) or callable(grad)):
        raise DataError("f and grad must be functions, called as f(x, *args) and grad(x, *args)")
    if not (jvp is None or callable(jvp)):
        raise DataError("jvp must be a function, called as jvp(x, v, *args)")
    if order not in (1, 2):
        raise DataError(f"order must be 1 or 2, not {order!r}")
    problem = pose(f, x, args, grad, jvp, has_aux)
    # Steps leave f's domain on purpose, and each is sent from the host.
    transfers = jax.transfer_guard("allow")
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False), transfers:
        subject = Subject(problem, widen=True)
        try:
            check = _check_in_best_precision(subject, nearby=order == 2)
        except ShapeMismatch as mismatch:
            leaf, message = mismatch.args
            entries = (Entry(leaf, (), "wrong"),)
            return GradientCheck("wrong", f"wrong shape or type: {message}", entries)
        return check if order == 1 or check.verdict == "wrong" else _second_order(subject, check)


def assert_gradient(
    f: Function,
    x: Tree,
    *args: Any,
    grad: Function | bool | None = None,
    jvp: Function | None = None,
    has_aux: bool = False,
    order: int = 1,
) -> GradientCheck:
    """Run `check_gradient`, and raise AssertionError with its report unless the verdict is "ok"."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    check = check_gradient(f, x, *args, grad=grad, jvp=jvp, has_aux=has_aux, order=order)
    if not check.ok:
        raise AssertionError(str(check))
    return check


def _second_order(subject: Subject, first: GradientCheck) -> GradientCheck:
    """Check each first derivative as a function of its own. Return the worst of all the checks."""
    checks, refusals = [first], []
    for derivative in subject.derivatives:
        problem = differentiated(subject.problem, subject.outputs, derivative.rule)
        try:
            checks.append(_check_in_best_precision(Subject(problem, widen=True)))
        except DataError as refusal:
            refusals.append(str(refusal))
        if checks[-1].verdict == "wrong":
            break
    if len(checks) == 1:
        raise DataError(refusals[0])
    worst = min(checks, key=lambda check: VERDICTS.index(check.verdict))
    notes = [note for check in checks for note in check.notes] + refusals
    if worst.ok:
        worst = replace(checks[1], diagnosis="the first and second derivatives agree with f")
    return replace(worst, notes=tuple(dict.fromkeys(notes)))


def _check_in_best_precision(wide: Subject, nearby: bool = False) -> GradientCheck:
    check, (findings, i) = _check(wide, nearby)
    wide.release()
    if (as_given := wide.as_given) is None or len(as_given) != wide.outputs.size:
        return check
    # Widening can change f itself: a key draws other numbers, and finfo gives other limits.
    moved = np.abs(as_given - wide.outputs.vector).max() > GROSS * EPS32 * np.abs(as_given).max()
    clear = findings.gap[i] > 2 * findings.estimates.error[i]
    disputed = findings.wrong[i] or (findings.unsure[i] and clear)
    if not (moved or disputed):
        return check
    try:
        if not ((moved and _values_differ(wide)) or (disputed and _explains(wide, findings, i))):
            return check
        given = Subject(wide.problem, widen=False)
        again, _ = _check(given, nearby, "Float64 changes f or grad, so both ran as given.")
    except Exception:  # f or grad works only in float64
        return check
    finally:
        wide.release()
    return again if not check.ok or again.verdict != "inconclusive" else check


def _values_as_given(wide: Subject) -> Values:
    return Values(wide.problem.f, wide.inputs, wide.problem.args, widen=False)


def _values_differ(wide: Subject) -> bool:
    """Whether widening changes f(x) by more than rounding, as when it draws other random bits."""
    x = wide.inputs.vector.astype(np.float32).astype(float)  # a point that both can represent
    value = wide.values.at(x)
    narrow = Differences(_values_as_given(wide), x)
    gap = np.abs(narrow.value - value)
    noise = narrow.noise + EPS32 * np.median(np.abs(narrow.value))
    return bool(((narrow.value != 0) & (gap > GROSS * noise)).any())  # a 0 may be an underflow


def _explains(wide: Subject, findings: Findings, i: int) -> bool:
    """Whether most of the disagreement on line i goes when f and grad run as given."""
    line = findings.lines[[i]]
    claimed = findings.derivative.along(line, line.x, as_given=True)
    if wide.autodiff and abs(findings.autodiff[i] - findings.reference[i]) <= findings.tolerance[i]:
        truth, error = wide.autodiff.along(line, line.x, as_given=True), 2 * EPS32 * abs(claimed)
    else:
        truth, error, *_ = Differences(_values_as_given(wide), line.x, line.weights).estimate(line)
    return bool((abs(claimed - truth) + error)[0] < findings.gap[i] / 2)


def _check(subject: Subject, nearby: bool, *remarks: str) -> tuple[GradientCheck, Line]:
    """The report in one precision, and its worst line. If `nearby`, it holds beside x as well."""
    x, weights = subject.inputs.vector, output_weights(subject)
    evidence = _examine(subject, x, weights, np.arange(len(x)))
    notes = [*describe(subject, summed=weights is not None), *remarks]
    if any(findings.wrong.any() for findings in evidence):
        return _report(subject, evidence, notes)

    main, beside = evidence[-1], []
    if stray := _stray_value(subject, main):
        check, line = _report(subject, evidence, notes)
        return replace(check, verdict="wrong", diagnosis=stray), line
    close = np.abs(main.autodiff - main.reference) <= GROSS * main.tolerance
    if subject.autodiff and not (close | main.unsure).all():
        notes.append("Autodiff disagrees with the differences: check f again without grad.")
    # Where the gradient is zero, so is any multiple of it. So step aside and look again.
    if (again := main.zero | (nearby & ~main.unsure)).any():
        point = main.lines.moved(np.flatnonzero(again), main.estimates.visible[again])
        positions, entries = main.lines.positions[again], None
        if not subject.is_scalar or any(subject.inputs.is_complex):
            positions, entries = np.arange(len(x)), again  # the others give these their scale
        beside = _examine(subject, point, weights, positions, entries)
    if any((findings.wrong & np.isfinite(findings.claimed)).any() for findings in beside):
        reason = (
            "The fault does not show at x" if nearby else "The slope vanishes at x and hides it"
        )
        return _report(subject, beside, [*notes, f"{reason}. These values are beside x."])
    resolved = any(each.resolved.any() for each in evidence + beside)
    # A check that could not have failed confirms nothing. But a derivative may well be constant.
    if not (main.unsure.any() or resolved or subject.problem.first):
        main.unsure[:] = main.zero
    return _report(subject, evidence, notes)


def _stray_value(subject: Subject, main: Findings) -> str | None:
    """Describe a custom rule that returns another value than f, with the right derivative."""
    values, outputs = subject.values, subject.outputs
    if not values.repeats or subject.problem.first:
        return None
    value = values.at(subject.inputs.vector)
    rounding = EPS32 * np.abs(value).max() + main.differences.noise.max()
    for derivative in subject.derivatives:
        if derivative.values is None or derivative.call.wide != values.call.wide:
            continue
        gap = np.abs(derivative.values - value)
        if gap.max() > GROSS * max(1, derivative.epsilon / EPS32) * rounding:
            i = gap.argmax()
            return (
                f"{outputs.locate(i)} is {value[i]:.7g}, but a custom rule returns "
                f"{derivative.values[i]:.7g} for it in {derivative.rule.name}"
            )
    return None


def _examine(
    subject: Subject, x: Floats, weights: Floats | None, positions: Ints, only: Bools | None = None
) -> list[Findings]:
    """Judge at one point, and again whenever a disagreement uncovers more rounding in f.

    Along axes, `only` marks the lines that may convict.
    """
    differences = Differences(subject.values, x, weights)
    while True:
        if len(x) > DIRECTIONS_ABOVE:
            evidence = judge_directions(subject, differences)
        else:
            lines = Lines.grid(x, positions, len(differences.value), weights)
            evidence = [judge(subject, differences, lines)]
            if only is not None:
                evidence[0].wrong[~only] = False
        if weights is not None:  # only the even sum suits any f
            for findings in evidence:
                findings.unsure[findings.lines.outputs > 0] = False
        for rank, (findings, i) in enumerate(_worst(evidence)):
            if findings.wrong[i] and find_stairs(findings, i, walk=rank == 0):
                break
        else:
            return evidence


def _worst(evidence: list[Findings]) -> list[Line]:
    lines = [(findings, int(i)) for findings in evidence for i in findings.ranking()[:SHOWN]]
    lines.sort(key=lambda line: VERDICTS.index(Findings.verdict(*line)))
    return lines[:SHOWN]


def _report(
    subject: Subject, evidence: list[Findings], notes: list[str]
) -> tuple[GradientCheck, Line]:
    lines = _worst(evidence)
    findings, i = lines[0]
    if findings.wrong[i] and findings.lines.weights is not None:
        lines = _worst([judge_faulty_output(subject, findings), *evidence])
    entries = tuple(_entry(subject, findings, i) for findings, i in lines)
    (findings, i), verdict = lines[0], entries[0].verdict
    diagnosis, taylor = f"the {subject.noun} agrees with f", None
    if verdict == "wrong":
        diagnosis = name_slip(subject, evidence, entries[0])
    elif verdict == "inconclusive":
        diagnosis = name_doubt(subject, findings, i, entries[0])
    if np.isfinite(findings.claimed[i]):
        steps = findings.estimates.step[i] * TAYLOR_STEPS
        changes = findings.differences.changes(findings.lines[[i]], steps[None])[0]
        taylor = np.column_stack([steps, np.abs(changes - steps * findings.claimed[i])])
    return GradientCheck(verdict, diagnosis, entries, tuple(notes), taylor), lines[0]


def _entry(subject: Subject, findings: Findings, i: int) -> Entry:
    leaf, index, part = subject.input(findings.lines, i)
    return Entry(
        leaf,
        index,
        findings.verdict(i),
        gradient=float(findings.claimed[i]),
        differences=float(findings.estimates.value[i]),
        autodiff=float(findings.autodiff[i]),
        tolerance=float(findings.tolerance[i]),
        part=part,
        output="" if subject.is_scalar else str(subject.output(findings.lines, i)),
        mode=subject.mode(findings.derivative),
    )

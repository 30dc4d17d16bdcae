"""Check a gradient with no step and no tolerance from the user."""

from functools import partial
from typing import Any

import jax
import numpy as np

from gdjax.arrays import Floats, Ints, Tree
from gdjax.errors import DataError, refuse_fork
from gdjax.verify.audit import VERDICTS
from gdjax.verify.gradient.diagnosis import name_doubt, name_slip
from gdjax.verify.gradient.differences import Differences, Lines
from gdjax.verify.gradient.directions import judge_directions
from gdjax.verify.gradient.functions import Function, Subject
from gdjax.verify.gradient.judge import Findings, judge
from gdjax.verify.gradient.noise import EPS32
from gdjax.verify.gradient.parameters import Parameters, ShapeMismatch
from gdjax.verify.gradient.report import Entry, GradientCheck

DIRECTIONS_ABOVE = 5000  # parameters
SHOWN = 5  # entries in a report
GROSS = 100  # a gap of this many rounding errors, or tolerances, has some other cause
TAYLOR_STEPS = np.geomspace(1e-8, 100, 21)  # to plot, in units of the step that suits f

Line = tuple[Findings, int]  # and the number of one of their lines


def check_gradient(f: Function, x: Tree, *args: Any, grad: Function | None = None) -> GradientCheck:
    """Check `grad(x, *args)` against finite differences of the scalar `f(x, *args)`, and autodiff.

    With no `grad`, check autodiff itself. f and grad may use JAX or NumPy, and x is an array or a
    pytree. Each coordinate is judged against its own error estimate, in float64 where f allows.
    Above 5,000 parameters, seeded random directions take the place of the coordinates.
    """
    refuse_fork()
    if not callable(f) or not (grad is None or callable(grad)):
        raise DataError("f and grad must be functions, called as f(x, *args) and grad(x, *args)")
    subject = partial(Subject, f, grad, Parameters(x), args)
    # Steps leave f's domain on purpose, and each is sent from the host.
    transfers = jax.transfer_guard("allow")
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False), transfers:
        try:
            wide = subject(widen=True)
        except ShapeMismatch as mismatch:
            leaf, message = mismatch.args
            entries = (Entry(leaf, (), "wrong"),)
            return GradientCheck("wrong", f"wrong shape or type: {message}", entries)
        check, (findings, i) = _check(wide)
        # Widening can change f itself: a key draws other numbers, and finfo gives other limits.
        moved = abs(wide.as_given - wide.cost.value) > GROSS * EPS32 * abs(wide.as_given)
        clear = findings.gap[i] > 2 * findings.estimates.error[i]
        disputed = findings.wrong[i] or (findings.unsure[i] and clear)
        if not (moved or disputed):
            return check
        try:
            given = subject(widen=False)
        except Exception:  # f or grad works only in float64
            return check
        if (moved and _values_differ(wide, given)) or (disputed and _explains(given, findings, i)):
            again, _ = _check(given, "Float64 changes f or grad, so both ran as given.")
            if not check.ok or again.verdict != "inconclusive":
                return again
        return check


def assert_gradient(
    f: Function, x: Tree, *args: Any, grad: Function | None = None
) -> GradientCheck:
    """Run `check_gradient`, and raise AssertionError with its report unless the verdict is "ok"."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    check = check_gradient(f, x, *args, grad=grad)
    if not check.ok:
        raise AssertionError(str(check))
    return check


def _values_differ(wide: Subject, given: Subject) -> bool:
    """Whether widening changes f(x) by more than rounding, as when it draws other random bits."""
    x = wide.parameters.x.astype(np.float32).astype(float)  # a point that both can represent
    narrow = Differences(given.cost, x)
    gap = abs(narrow.value - wide.cost(1, lambda i: np.tile(x, (len(i), 1)))[0])
    return bool(narrow.value != 0 and gap > GROSS * narrow.noise)  # a 0 may be an underflow


def _explains(given: Subject, wide: Findings, i: int) -> bool:
    """Whether most of the disagreement on line i goes when f and grad run as given."""
    line = wide.lines[[i]]
    claimed = line.project(given.gradient.at(line.x))
    if given.autodiff and abs(wide.autodiff[i] - wide.reference[i]) <= wide.tolerance[i]:
        truth, error = line.project(given.autodiff.at(line.x)), 2 * EPS32 * abs(claimed)
    else:
        truth, error, *_ = Differences(given.cost, line.x).estimate(line)
    return bool((abs(claimed - truth) + error)[0] < wide.gap[i] / 2)


def _check(subject: Subject, *remarks: str) -> tuple[GradientCheck, Line]:
    """The report in one precision, and its worst line."""
    parameters, x = subject.parameters, subject.parameters.x
    against = "finite differences and autodiff" if subject.autodiff else "finite differences"
    scope = f"on {len(x):,} coordinates" if len(x) > 1 else "on 1 coordinate"
    if len(x) > DIRECTIONS_ABOVE:
        scope = f"along seeded random directions, as there are {len(x):,} parameters"
    notes = [f"Compared {subject.name} with {against} {scope}.", *remarks]
    if parameters.fixed:
        notes.append(f"Integer leaves were held fixed: {', '.join(parameters.fixed)}.")
    evidence = _examine(subject, x, np.arange(len(x)))
    if any(findings.wrong.any() for findings in evidence):
        return _report(evidence, parameters, notes)

    main, beside = evidence[-1], []
    close = np.abs(main.autodiff - main.reference) <= GROSS * main.tolerance
    if subject.autodiff and not (close | main.unsure).all():
        notes.append("Autodiff disagrees with the differences: check f again without grad.")
    # Where the gradient is zero, so is any multiple of it. So step aside and look again.
    if len(zero := np.flatnonzero(main.zero)):
        beside = _examine(subject, main.lines.moved(zero, main.estimates.visible[zero]), zero)
    if any((findings.wrong & np.isfinite(findings.claimed)).any() for findings in beside):
        notes.append("The slope vanishes at x and hides the fault. These values are beside x.")
        return _report(beside, parameters, notes)
    if not main.unsure.any() and not any(each.resolved.any() for each in evidence + beside):
        main.unsure[:] = main.zero  # a check that could not have failed confirms nothing
    return _report(evidence, parameters, notes)


def _examine(subject: Subject, x: Floats, positions: Ints) -> list[Findings]:
    """Judge at one point, and again whenever a disagreement uncovers more rounding in f."""
    differences = Differences(subject.cost, x)
    while True:
        if len(x) > DIRECTIONS_ABOVE:
            evidence = judge_directions(subject, differences)
        else:
            evidence = [judge(subject, differences, Lines(x, positions))]
        for findings, i in _worst(evidence):
            measured = findings.estimates.value[i], findings.estimates.step[i]
            line, claimed = findings.lines[[i]], findings.claimed[i]
            if findings.wrong[i] and differences.find_stairs(line, claimed, *measured):
                break
        else:
            return evidence


def _worst(evidence: list[Findings]) -> list[Line]:
    lines = [(findings, i) for findings in evidence for i in findings.ranking()[:SHOWN]]
    lines.sort(key=lambda line: VERDICTS.index(Findings.verdict(*line)))
    return lines[:SHOWN]


def _report(
    evidence: list[Findings], parameters: Parameters, notes: list[str]
) -> tuple[GradientCheck, Line]:
    lines = _worst(evidence)
    entries = tuple(_entry(findings, i, parameters) for findings, i in lines)
    (findings, i), verdict = lines[0], entries[0].verdict
    diagnosis, taylor = "the gradient agrees with f", None
    if verdict == "wrong":
        diagnosis = name_slip(evidence, parameters)
    elif verdict == "inconclusive":
        diagnosis = name_doubt(findings, i, entries[0].place)
    if np.isfinite(findings.claimed[i]):
        steps = findings.estimates.step[i] * TAYLOR_STEPS
        changes = findings.differences.changes(findings.lines[[i]], steps[None])[0]
        taylor = np.column_stack([steps, np.abs(changes - steps * findings.claimed[i])])
    return GradientCheck(verdict, diagnosis, entries, tuple(notes), taylor), lines[0]


def _entry(findings: Findings, i: int, parameters: Parameters) -> Entry:
    leaf, index = parameters.locate(findings.lines.positions[i])
    if findings.lines.directions is not None:
        leaf, index = f"direction {i + 1}", ()
    columns = findings.claimed, findings.estimates.value, findings.autodiff, findings.tolerance
    return Entry(leaf, index, findings.verdict(i), *(float(column[i]) for column in columns))

"""Name the slip behind a wrong gradient, or the reason for an inconclusive check."""

from collections.abc import Iterator

import numpy as np

from gdjax.arrays import Bools, Floats, Ints
from gdjax.verify.gradient.judge import Findings
from gdjax.verify.gradient.layout import Layout
from gdjax.verify.gradient.report import Entry
from gdjax.verify.gradient.subject import DIRECTIONS_ABOVE, Subject

NAMED = 4  # leaves in a sentence
LARGE = 0.05  # a conjugate changes signs, so it is no cause of a smaller relative error
NEAR_ONE = 1e-5  # a factor this near 1 is printed with more digits


def describe(subject: Subject, summed: bool) -> list[str]:
    """Say what was compared with what, and what was left out."""
    inputs, outputs = subject.inputs, subject.outputs
    tested = " and ".join(subject.mode(derivative) for derivative in subject.derivatives)
    against = "finite differences and autodiff" if subject.autodiff else "finite differences"
    scope = f"on {inputs.size:,} coordinates" if inputs.size > 1 else "on 1 coordinate"
    if inputs.size > DIRECTIONS_ABOVE:
        scope = f"along seeded random directions, as there are {inputs.size:,} parameters"
    if summed:
        scope += f", for seeded random sums of the {outputs.size:,} outputs"
    elif outputs.size > 1:
        scope += f", for each of {outputs.size:,} outputs"
    notes = [f"Compared {tested} with {against} {scope}."]
    if not subject.derivatives[0].by_hand:
        for mode, reason in subject.undefined.items():
            over = f" over {subject.problem.first.name}" if subject.problem.first else ""
            notes.append(f"JAX has no {mode}{over} for f: {reason.split('. ')[0].rstrip('.')}.")
    if inputs.fixed:
        notes.append(f"Integer leaves were held fixed: {', '.join(inputs.fixed)}.")
    return notes


def name_doubt(subject: Subject, findings: Findings, worst: int, entry: Entry) -> str:
    slope, kink = findings.estimates.value[worst], findings.estimates.kink[worst]
    f, place = entry.output or "f", subject.input(findings.lines, worst)
    if findings.differences.stairs[findings.lines.outputs[worst]]:
        return f"{f} changes in steps near x: it rounds, or its terms cancel to rounding error"
    if np.isnan(slope):
        return f"x is on the edge of f's domain along {place}; check just inside it"
    if np.isinf(kink):
        return f"{f} has a jump or a cusp along {place}; check at a point beside it"
    if kink:
        return (
            f"{f} has a kink along {place}: its slope is {slope - kink:.6g} on one side and "
            f"{slope + kink:.6g} on the other; check at a point beside it"
        )
    if findings.zero[worst] or not findings.differences.varies:
        return "f is constant around x, or its noise hides all change; check an f that varies"
    return f"the noise in {f} is above the signal along {place}; remove any offset or randomness"


def name_slip(subject: Subject, evidence: list[Findings], worst: Entry) -> str:
    """Describe the simplest slip that explains the evidence: coordinates, then any directions."""
    slip = next(_slips(subject, evidence))
    if not subject.is_scalar or evidence[0].derivative is not subject.derivatives[0]:
        slip = f"{worst.mode} fails at {worst.place}: {slip}"
    return f"right to first order, but {slip}" if subject.problem.first else slip


def _slips(subject: Subject, evidence: list[Findings]) -> Iterator[str]:
    found, overall, noun = evidence[0], evidence[-1], subject.noun
    claimed, reference, wrong, lines = found.claimed, found.reference, found.wrong, found.lines
    worst = found.ranking()[0]
    place = subject.input(lines, worst)
    if not np.isfinite(claimed[worst]):
        yield (
            f"the {noun} is {'NaN' if np.isnan(claimed[worst]) else 'infinite'} at {place}, "
            "though f is finite. Look for sqrt or a norm at zero, an overflow, or a `where` whose "
            "unused branch is not finite (guard that branch's input with a second `where`)"
        )
    with_one = found.derivative.along(lines[[worst]], lines.x, seed=1.0)[0]
    if abs(with_one - claimed[worst]) > found.gap[worst] / 2:
        seed = found.derivative.rule.seed
        yield f"the rule is not linear in its {seed}: does it forget to multiply by it?"
    if subject.problem.first and place.leaf == subject.inputs.names[-1]:
        yield f"the rule has a wrong derivative by its {subject.problem.first.seed}"
    if found.derivative.rule.kind == "whole" and _breaks_cauchy_riemann(subject, found):
        yield "f is not holomorphic, as with a conjugate, so it has no complex Jacobian: pass jvp"
    yield from _conjugates(subject, found)
    if factor := _constant_factor(overall, ~overall.unsure):
        yield f"the {noun} {factor}"
    along_axes = lines.directions is None and wrong.any()
    alone = along_axes and len(set(lines.positions[wrong])) == 1
    if alone and (found is overall or _explains(found, overall)):
        yield from _one_coordinate(subject, found, worst)
    if subject.is_scalar and not any(subject.inputs.is_complex):
        yield from _penalties(overall)
    is_complex, hint = any(subject.inputs.is_complex + subject.outputs.is_complex), ""
    if is_complex and found.gap[worst] > LARGE * abs(reference[worst]):
        hint = ": look for a missing conjugate, as in a transpose"
    if not along_axes:
        yield f"the {noun} disagrees with f along a random direction{hint}"
    if found is not overall:
        yield f"several coordinates are wrong, among them {place}{hint}"

    owners = subject.inputs.owners(lines.positions)
    leaves = _leaves(subject.inputs, lines.positions[wrong])
    if leaves == place.leaf and (factor := _constant_factor(found, owners == owners[worst])):
        yield f"the {noun} of {leaves} {factor}"
    if not subject.is_scalar and lines.weights is None:
        yield from _patterns(subject, found, worst)
        if not subject.problem.first:
            leaves = f"{_leaves(subject.outputs, lines.outputs[wrong])} by {leaves}"
    order = np.flatnonzero(wrong)[np.argsort(reference[wrong])]
    if (np.abs(np.sort(claimed[wrong]) - reference[order]) <= found.tolerance[order]).all():
        yield f"the right values are in the wrong places in {leaves}: swapped or transposed"
    unit = "coordinates" if subject.is_scalar else "entries"
    slip = f"{wrong.sum():,} of {len(lines):,} {unit} are wrong, in {leaves}"
    yield slip + hint


def _leaves(layout: Layout, positions: Ints) -> str:
    names = [layout.names[owner] for owner in np.unique(layout.owners(positions))]
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return ", ".join(names[:NAMED]) + more


def _breaks_cauchy_riemann(subject: Subject, found: Findings) -> bool:
    """Whether f, from complex numbers to complex numbers, is clearly not holomorphic."""
    shape = subject.inputs.size, subject.outputs.size
    is_complex = all(subject.inputs.is_complex + subject.outputs.is_complex)
    if not is_complex or len(found.lines) != shape[0] * shape[1]:
        return False
    slopes, tolerances = (a.reshape(shape) for a in (found.estimates.value, found.tolerance))
    by_parts = np.ascontiguousarray(slopes).view(np.complex128)
    slack = np.abs(np.ascontiguousarray(tolerances).view(np.complex128))
    return bool((abs(by_parts[1::2] - 1j * by_parts[::2]) > 2 * (slack[1::2] + slack[::2])).any())


def _conjugates(subject: Subject, found: Findings) -> Iterator[str]:
    """A conjugate flips the sign of the columns, or rows, that belong to imaginary parts."""
    lines, rule, inputs = found.lines, found.derivative.rule, subject.inputs
    columns = rows = np.zeros(len(lines), bool)
    among = ~found.unsure
    if lines.directions is None:
        columns, owners = inputs.imaginary(lines.positions), inputs.owners(lines.positions)
        among &= np.isin(owners, owners[found.wrong])
    if lines.weights is None:
        rows, owners = (
            subject.outputs.imaginary(lines.outputs),
            subject.outputs.owners(lines.outputs),
        )
        among &= np.isin(owners, owners[found.wrong])
    result, seed = (rows, columns) if rule.kind == "forward" else (columns, rows)
    slips = [(rows ^ columns, f"the {subject.noun} is the conjugate of the true one")]
    if rule.kind != "whole":
        slips += [(result, "the result is the conjugate of the true one")]
        slips += [(seed, f"the {rule.seed} is used as its conjugate")]
    for flipped, slip in slips:
        gap = np.abs(found.claimed - np.where(flipped, -found.reference, found.reference))
        if flipped[found.wrong].any() and (gap <= 2 * found.tolerance)[among].all():
            yield (
                f"a conjugate is missing or extra: {slip}. By JAX's convention the gradient of "
                "|z|² is 2·conj(z), and a holomorphic f has f′(z) with no conjugate"
            )


def _one_coordinate(subject: Subject, found: Findings, worst: int) -> Iterator[str]:
    lines, place = found.lines, subject.input(found.lines, worst)
    slip = f"only one coordinate, {place}, is wrong"
    if lines.weights is None and not subject.is_scalar:
        if found.wrong.sum() == 1:
            slip = "only one entry is wrong"
        elif factor := _constant_factor(found, lines.positions == lines.positions[worst]):
            yield f"{slip}: its column {factor}"
    ratio, precision = _ratio(found, worst)
    usual = any(abs(ratio - usual) <= precision * abs(usual) for usual in (0, -1, 2, 0.5))
    if usual and found.wrong.sum() == 1:
        yield f"{slip}: it {_describe(ratio, precision)}"
    value, error = lines.x[lines.positions[worst]], (found.claimed - found.reference)[worst]
    at_an_end = not any(place.at) or lines.positions[worst] == len(lines.x) - 1
    if subject.is_scalar and value and at_an_end and not place.part:
        yield (
            f"{slip}, by {error / value:.6g} times its value: is it an intercept "
            "that is penalised in only one of f and the gradient?"
        )
    yield slip


def _patterns(subject: Subject, found: Findings, worst: int) -> Iterator[str]:
    """The slips that only a matrix can have."""
    lines, wrong, outputs = found.lines, found.wrong, subject.outputs
    if outputs.size == subject.inputs.size:
        transposed = found.claimed.reshape(outputs.size, -1).T.ravel()
        if (np.abs(transposed - found.reference) <= 2 * found.tolerance).all():
            yield f"the {subject.noun} is transposed"
    row, owners = lines.outputs == lines.outputs[worst], outputs.owners(lines.outputs)
    if not wrong[~row].any():
        slip = f"only one output, {subject.output(lines, worst)}, is wrong"
        yield f"{slip}: its row {factor}" if (factor := _constant_factor(found, row)) else slip
    leaf = owners == owners[worst]
    if not (wrong[~leaf].any() or subject.problem.first) and (
        factor := _constant_factor(found, leaf)
    ):
        yield f"the Jacobian of {outputs.names[owners[worst]]} {factor}"
    if not found.claimed[wrong].any():
        yield (
            f"{wrong.sum():,} of {len(lines):,} entries are zero where f has a slope: look for "
            "stop_gradient or a term left out"
        )


def _penalties(found: Findings) -> Iterator[str]:
    x, wrong = found.lines.x, found.wrong
    error = (found.claimed - found.reference)[wrong]
    for kind, name, gradient in [("L2", "x", x), ("L1", "sign(x)", np.sign(x))]:
        term = found.lines.project(gradient)[wrong]
        if len(term) > 1 and _proportional(error, term, found.tolerance[wrong]):
            weight = error @ term / (term @ term)
            state = "missing from" if weight < 0 else "extra in"
            yield f"the gradient is off by {weight:.4g}·{name}: an {kind} penalty is {state} it"


def _explains(found: Findings, along: Findings) -> bool:
    """Whether putting the one wrong coordinate right would put every direction right."""
    position = found.lines.positions[found.wrong][0]
    axis = np.zeros(len(found.lines.x))
    axis[position] = 1
    share = along.lines.project(axis)
    same = np.flatnonzero(found.lines.positions == position)[along.lines.outputs]
    left = along.claimed - along.reference - share * (found.claimed - found.reference)[same]
    return not (np.abs(left) > along.tolerance + np.abs(share) * found.tolerance[same]).any()


def _proportional(values: Floats, to: Floats, tolerance: Floats) -> bool:
    sharpest = np.nan_to_num(np.abs(to) / tolerance).argmax()
    ratio = values[sharpest] / to[sharpest]
    slack = tolerance + tolerance[sharpest] * np.abs(to / to[sharpest])
    return bool((np.abs(values - ratio * to) <= 2 * slack).all())


def _constant_factor(found: Findings, among: Bools) -> str | None:
    """Describe the factor between the gradient and the truth, if it is the same on these lines."""
    ratio, precision = _ratio(found, found.ranking()[0])
    tolerance = found.tolerance[among] * max(1, abs(ratio))
    telling = found.wrong[among].sum() >= min(2, len(among))
    if telling and _proportional(found.claimed[among], found.reference[among], tolerance):
        return _describe(ratio, precision)
    return None


def _ratio(found: Findings, line: int) -> tuple[float, float]:
    """The gradient over the truth on one line, and the relative precision of that."""
    truth = found.reference[line]
    return found.claimed[line] / truth, found.tolerance[line] / abs(truth)


def _describe(c: float, precision: float) -> str:
    """Describe a constant factor c, which is known to this relative precision."""

    def near(value: float) -> bool:
        return abs(abs(c) - value) <= 2 * precision * value

    if not precision < 1:
        return "is not zero, though f has no slope"
    if c == 0:
        return "is zero where f has a slope: look for stop_gradient or a term left out"
    if c < 0 and near(1):
        return "has a flipped sign: it is −1 times the true one"
    digits = 12 if abs(c - 1) < NEAR_ONE else 7
    slip = f"is {c:.{digits}g} times the true one, a constant factor"
    if c < 0:
        slip += " and a flipped sign"
    large = max(abs(c), 1 / abs(c))
    m, rows = round(large), round(large / (large - 1)) if large > 1 else 0
    if near(2) or near(1 / 2):
        return f"{slip}: look for a 2 or a 1/2 that is in only one of f and the gradient"
    if m > 2 and (near(m) or near(1 / m)):
        fault = "a missing" if abs(c) > 1 else "an extra"
        return f"{slip}: look for {fault} 1/m with m = {m:,}, as when a sum and a mean are mixed"
    if 2 < rows < 0.1 / precision and (near(rows / (rows - 1)) or near((rows - 1) / rows)):
        return f"{slip}: look for m − 1 and m mixed up, with m = {rows:,}"
    return slip

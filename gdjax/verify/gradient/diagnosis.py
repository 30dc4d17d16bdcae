"""Name the slip behind a wrong gradient, or the reason for an inconclusive check."""

from collections.abc import Iterator

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.verify.gradient.judge import Findings
from gdjax.verify.gradient.parameters import Parameters, label

NAMED = 4  # leaves in a sentence


def name_doubt(findings: Findings, worst: int, place: str) -> str:
    slope, kink = findings.estimates.value[worst], findings.estimates.kink[worst]
    if findings.differences.stairs:
        return "f changes in steps near x: it rounds, or its terms cancel to rounding error"
    if np.isnan(slope):
        return f"x is on the edge of f's domain along {place}; check just inside it"
    if np.isinf(kink):
        return f"f has a jump or a cusp along {place}; check at a point beside it"
    if kink:
        return (
            f"f has a kink along {place}: its slope is {slope - kink:.6g} on one side and "
            f"{slope + kink:.6g} on the other; check at a point beside it"
        )
    if findings.zero[worst] or not findings.differences.varies:
        return "f is constant around x, or its noise hides all change; check an f that varies"
    return f"the noise in f is above the signal along {place}; remove any offset or randomness"


def name_slip(evidence: list[Findings], parameters: Parameters) -> str:
    """Describe the simplest slip that explains the evidence: coordinates, then any directions."""
    return next(_slips(evidence, parameters))


def _slips(evidence: list[Findings], parameters: Parameters) -> Iterator[str]:
    found, overall = evidence[0], evidence[-1]
    claimed, reference, wrong, lines = found.claimed, found.reference, found.wrong, found.lines
    worst = found.ranking()[0]
    leaf, index = parameters.locate(lines.positions[worst])
    place = label(leaf, index)
    if not np.isfinite(claimed[worst]):
        yield (
            f"the gradient is {'NaN' if np.isnan(claimed[worst]) else 'infinite'} at {place}, "
            "though f is finite. Look for sqrt or a norm at zero, an overflow, or a `where` whose "
            "unused branch is not finite (guard that branch's input with a second `where`)"
        )
    if factor := _constant_factor(overall, ~overall.unsure):
        yield f"the gradient {factor}"
    along_axes = lines.directions is None and wrong.any()
    x, error = lines.x[lines.positions], claimed - reference
    if along_axes and wrong.sum() == 1 and (found is overall or _explains(found, worst, overall)):
        slip = f"only one coordinate, {place}, is wrong"
        ratio, precision = _ratio(found, worst)
        if any(abs(ratio - usual) <= precision * abs(usual) for usual in (0, -1, 2, 0.5)):
            yield f"{slip}: it {_describe(ratio, precision)}"
        if x[worst] and (not any(index) or lines.positions[worst] == len(lines.x) - 1):
            yield (
                f"{slip}, by {error[worst] / x[worst]:.6g} times its value: is it an intercept "
                "that is penalised in only one of f and the gradient?"
            )
        yield slip
    yield from _penalties(overall)
    if not along_axes:
        yield "the gradient disagrees with f along a random direction"
    if found is not overall:
        yield f"several coordinates are wrong, among them {place}"

    owners = parameters.owners(lines.positions)
    names = [parameters.names[owner] for owner in np.unique(owners[wrong])]
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    leaves = ", ".join(names[:NAMED]) + more
    if leaves == leaf and (factor := _constant_factor(found, owners == owners[worst])):
        yield f"the gradient of {leaf} {factor}"
    order = np.flatnonzero(wrong)[np.argsort(reference[wrong])]
    if (np.abs(np.sort(claimed[wrong]) - reference[order]) <= found.tolerance[order]).all():
        yield f"the right values are in the wrong places in {leaves}: swapped or transposed"
    yield f"{wrong.sum():,} of {len(lines):,} coordinates are wrong, in {leaves}"


def _penalties(found: Findings) -> Iterator[str]:
    x, wrong = found.lines.x, found.wrong
    error = (found.claimed - found.reference)[wrong]
    for kind, name, gradient in [("L2", "x", x), ("L1", "sign(x)", np.sign(x))]:
        term = found.lines.project(gradient)[wrong]
        if len(term) > 1 and _proportional(error, term, found.tolerance[wrong]):
            weight = error @ term / (term @ term)
            state = "missing from" if weight < 0 else "extra in"
            yield f"the gradient is off by {weight:.4g}·{name}: an {kind} penalty is {state} it"


def _explains(found: Findings, worst: int, along: Findings) -> bool:
    """Whether putting one coordinate right would put every direction right."""
    axis = np.zeros(len(found.lines.x))
    axis[found.lines.positions[worst]] = 1
    share = along.lines.project(axis)
    left = along.claimed - along.reference - share * (found.claimed - found.reference)[worst]
    return not (np.abs(left) > along.tolerance + np.abs(share) * found.tolerance[worst]).any()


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
    slip = f"is {c:.7g} times the true one, a constant factor"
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

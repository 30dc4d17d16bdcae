"""Check a Jacobian that is too large to take one entry at a time.

Random directions stand for the coordinates, and random weighted sums for the outputs. Bisection
then leads from a faulty direction or sum to the coordinate or output at fault.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gdjax.arrays import Floats
from gdjax.verify.gradient.differences import Differences
from gdjax.verify.gradient.judge import Findings, judge
from gdjax.verify.gradient.lines import Lines, random_weights, rows_of
from gdjax.verify.gradient.subject import Derivative, Subject

MOST_OUTPUTS, MOST_ENTRIES = 1000, 250_000  # beyond either, weighted sums stand for the outputs
SUMS = 2
SUSPECTS = 2  # coordinates that are judged on their own
DISPUTE = 1e-8  # a relative gap from autodiff that makes a coordinate a suspect


def output_weights(subject: Subject) -> Floats | None:
    """If there are too many outputs: one even sum of them, and one that favours the small."""
    count = subject.outputs.size
    if count <= SUMS or (count <= MOST_OUTPUTS and count * subject.inputs.size <= MOST_ENTRIES):
        return None
    sizes = _positive(subject.outputs.vector)
    scales: Floats = np.array([np.ones(count), np.median(sizes) / sizes])
    return random_weights(SUMS, count, seed=1) * scales


def judge_directions(subject: Subject, differences: Differences) -> list[Findings]:
    """Judge seeded random directions, then the coordinates that look guilty."""
    x, outputs, weights = differences.x, len(differences.value), differences.weights
    axes = Lines.grid(x, np.arange(len(x)), outputs, weights)

    def judge_axes(positions: list[int]) -> Findings:
        return judge(subject, differences, Lines.grid(x, np.unique(positions), outputs, weights))

    claimed = _entries(subject.derivatives[0], axes)
    if len(broken := np.unique(axes.positions[~np.isfinite(claimed)])):
        return [judge_axes(list(broken[:SUSPECTS]))]
    directions = _directions(x, np.abs(claimed).reshape(len(x), outputs).max(axis=1))
    lines = replace(Lines.grid(x, np.arange(4), outputs, weights), directions=directions)
    along = judge(subject, differences, lines)
    # Only the first two directions suit any x. The others can convict, but cast no doubt.
    along.unsure[lines.positions >= 2] = along.zero[lines.positions >= 2] = False

    suspects: list[int] = []
    if subject.autodiff and claimed.any() and (second := _entries(subject.autodiff, axes)).any():
        gap = np.abs(claimed - second)
        disputed = np.flatnonzero(gap > DISPUTE * np.abs(second))
        for score in (gap[disputed], gap[disputed] / np.abs(second[disputed])):
            suspects += list(axes.positions[disputed[np.argsort(-score)[:1]]])
    if along.wrong.any() and not suspects:
        suspects = [_faulty_coordinate(along)]
    return [judge_axes(suspects), along] if suspects else [along]


def judge_faulty_output(subject: Subject, findings: Findings) -> Findings:
    """Judge on its own the output that adds most to the worst disagreement of a weighted sum."""
    worst, count = findings.ranking()[0], subject.outputs.size
    line = replace(findings.lines[[worst]], outputs=np.arange(1))
    assert findings.lines.weights is not None
    each = Lines.grid(line.x, line.positions, count, None)
    measured = Differences(subject.values, line.x).estimate_at(
        replace(each, directions=line.directions), findings.estimates.step[worst]
    )

    def gap(weights: Floats) -> float:
        claimed = findings.derivative.along(replace(line, weights=weights[None]), line.x)
        return float(claimed[0] - weights @ measured)

    output = _bisect(findings.lines.weights[findings.lines.outputs[worst]], gap)
    alone = rows_of(None, np.array([output]), count)
    return judge(subject, Differences(subject.values, line.x, alone), replace(line, weights=alone))


def _entries(derivative: Derivative, axes: Lines) -> Floats:
    """The claims along every axis, or zeros where that would take a call for each."""
    return np.zeros(len(axes)) if derivative.rule.kind == "forward" else derivative.claims(axes)


def _directions(x: Floats, claimed: Floats) -> Floats:
    """Two directions scaled like x, one even, and one that favours small gradient entries."""
    sizes, entries = _positive(x), _positive(claimed)
    typical = np.median(sizes)
    scales = [sizes, sizes, np.full(len(x), typical), typical * (entries.min() / entries) ** 0.5]
    directions: Floats = random_weights(len(scales), len(x)) * scales
    return directions


def _positive(values: Floats) -> Floats:
    sizes = np.abs(values)
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)


def _faulty_coordinate(along: Findings) -> int:
    worst, lines = along.ranking()[0], along.lines
    assert lines.directions is not None

    def gap(direction: Floats) -> float:
        line = replace(lines[[worst]], positions=np.arange(1), directions=direction[None])
        measured = along.differences.estimate_at(line, along.estimates.step[worst])
        return float((along.derivative.along(line, line.x) - measured)[0])

    return _bisect(lines.directions[lines.positions[worst]], gap)


def _bisect(vector: Floats, gap: Callable[[Floats], float]) -> int:
    """Halve a vector again and again, keeping the half that has more of a gap that is linear."""
    start, stop, whole = 0, len(vector), gap(vector)
    while stop - start > 1:
        middle = (start + stop) // 2
        half = np.zeros(len(vector))
        half[start:middle] = vector[start:middle]
        first = gap(half)
        if abs(first) >= abs(whole - first):
            stop, whole = middle, first
        else:
            start, whole = middle, whole - first
    return start

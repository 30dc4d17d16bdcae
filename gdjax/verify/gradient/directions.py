"""Check a gradient that is too long to take one coordinate at a time."""

import numpy as np

from gdjax.arrays import Floats
from gdjax.verify.gradient.differences import Differences, Lines
from gdjax.verify.gradient.functions import Subject
from gdjax.verify.gradient.judge import Findings, judge

SUSPECTS = 2  # coordinates that are judged on their own
DISPUTE = 1e-8  # a relative gap from autodiff that makes a coordinate a suspect


def judge_directions(subject: Subject, differences: Differences) -> list[Findings]:
    """Judge seeded random directions, then the coordinates that look guilty."""
    x, claimed = differences.x, subject.gradient.at(differences.x)
    if len(broken := np.flatnonzero(~np.isfinite(claimed))):
        return [judge(subject, differences, Lines(x, broken[:SUSPECTS]))]
    directions = _directions(x, claimed)
    along = judge(subject, differences, Lines(x, np.arange(len(directions)), directions))
    # Only the first two directions suit any x. The others can convict, but cast no doubt.
    along.unsure[2:] = along.zero[2:] = False

    suspects: list[int] = []
    if subject.autodiff:
        second = subject.autodiff.at(x)
        gap = np.abs(claimed - second)
        disputed = np.flatnonzero(gap > DISPUTE * np.abs(second))
        for score in (gap[disputed], gap[disputed] / np.abs(second[disputed])):
            suspects += list(disputed[np.argsort(-score)[:1]])
    if along.wrong.any() and not suspects:
        suspects = [_bisect(along, claimed)]
    if not suspects:
        return [along]
    return [judge(subject, differences, Lines(x, np.unique(suspects))), along]


def _directions(x: Floats, claimed: Floats) -> Floats:
    """Two directions scaled like x, one even, and one that favours small gradient entries."""
    sizes, entries = _positive(x), _positive(claimed)
    typical = np.median(sizes)
    scales = [sizes, sizes, np.full(len(x), typical), typical * (entries.min() / entries) ** 0.5]
    draws = np.random.default_rng(0).uniform(-0.5, 0.5, (len(scales), len(x)))
    directions: Floats = (draws + np.copysign(0.5, draws)) * scales
    return directions


def _positive(values: Floats) -> Floats:
    sizes = np.abs(values)
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)


def _bisect(along: Findings, claimed: Floats) -> int:
    """Halve the worst direction again and again, keeping the half that disagrees more."""
    worst = along.ranking()[0]
    differences, step = along.differences, along.estimates.step[worst]
    x, gap = along.lines.x, along.claimed[worst] - along.reference[worst]
    assert along.lines.directions is not None
    start, stop = 0, len(x)
    while stop - start > 1:
        middle = (start + stop) // 2
        half = np.zeros((1, len(x)))
        half[0, start:middle] = along.lines.directions[worst, start:middle]
        line = Lines(x, np.arange(1), half)
        first = line.project(claimed)[0] - differences.estimate_at(line, step)
        if abs(first) >= abs(gap - first):
            stop, gap = middle, first
        else:
            start, gap = middle, gap - first
    return start

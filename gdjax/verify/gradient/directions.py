"""Check a gradient that is too long to take one coordinate at a time."""

import numpy as np

from gdjax.arrays import Floats
from gdjax.verify.gradient.differences import Differences, Lines
from gdjax.verify.gradient.functions import Gradient
from gdjax.verify.gradient.judge import Findings, judge

SUSPECTS = 2


def judge_directions(
    differences: Differences, x: Floats, gradient: Gradient, autodiff: Gradient | None
) -> list[Findings]:
    """Judge seeded random directions, then the coordinates that look guilty."""
    claimed = gradient.at(x)
    if len(broken := np.flatnonzero(~np.isfinite(claimed))):
        return [judge(differences, Lines(x, broken[:SUSPECTS]), gradient, autodiff)]
    directions = _directions(x, claimed)
    along = judge(differences, Lines(x, np.arange(len(directions)), directions), gradient, autodiff)
    # Only the first two directions suit any x. The others can convict, but cast no doubt.
    along.unsure[2:] = along.level[2:] = False

    suspects: list[int] = []
    if autodiff:
        second = autodiff.at(x)
        gap = np.abs(claimed - second)
        disputed = np.flatnonzero(gap > 1e-8 * np.abs(second))
        for score in (gap[disputed], gap[disputed] / np.abs(second[disputed])):
            suspects += list(disputed[np.argsort(-score)[:1]])
    if along.wrong.any() and not suspects:
        suspects = [_bisect(differences, along, claimed)]
    if not suspects:
        return [along]
    return [judge(differences, Lines(x, np.unique(suspects)), gradient, autodiff), along]


def _directions(x: Floats, claimed: Floats) -> Floats:
    """Two directions scaled like x, one even, and one that favours small gradient entries."""
    sizes, slopes = _positive(x), _positive(claimed)
    typical = np.median(sizes)
    scales = [sizes, sizes, np.full(len(x), typical), typical * (slopes.min() / slopes) ** 0.5]
    draws = np.random.default_rng(0).uniform(-0.5, 0.5, (len(scales), len(x)))
    directions: Floats = (draws + np.copysign(0.5, draws)) * scales
    return directions


def _positive(values: Floats) -> Floats:
    sizes = np.abs(values)
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)


def _bisect(differences: Differences, along: Findings, claimed: Floats) -> int:
    """Halve the worst direction again and again, keeping the half that disagrees more."""
    worst = np.argmax(along.excess * along.wrong)
    x, gap = along.lines.x, along.claimed[worst] - along.reference[worst]
    assert along.lines.directions is not None
    start, stop = 0, len(x)
    while stop - start > 1:
        middle = (start + stop) // 2
        half = np.zeros((1, len(x)))
        half[0, start:middle] = along.lines.directions[worst, start:middle]
        line = Lines(x, np.arange(1), half)
        first = line.project(claimed)[0] - differences.slope_at(line, along.slopes.step[worst])
        if abs(first) >= abs(gap - first):
            stop, gap = middle, first
        else:
            start, gap = middle, gap - first
    return start

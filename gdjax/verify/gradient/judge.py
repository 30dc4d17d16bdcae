"""Judge a gradient line by line against the measured slopes."""

from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.verify.gradient.differences import Differences, Flags, Lines, Slopes
from gdjax.verify.gradient.functions import Gradient
from gdjax.verify.gradient.noise import OFFSETS, measure_noise

AGREEMENT = 1e-9  # closer than this, relatively, is equal
RESOLUTION = 0.02  # a slope known less well than this, relatively, confirms nothing
ROUGH_RESOLUTION = 0.15  # unless another one is known that well


class Findings(NamedTuple):
    """One entry in each array for each line."""

    lines: Lines
    slopes: Slopes
    claimed: Floats
    autodiff: Floats  # a second opinion on a hand-written gradient, or NaN
    reference: Floats  # the slope, or autodiff where that is the sharper witness of a fault
    tolerance: Floats
    wrong: Flags
    level: Flags  # right, but only in that the claim and the slope are both about zero
    unsure: Flags

    @property
    def excess(self) -> Floats:
        """The disagreement in units of the tolerance."""
        gap = np.abs(self.claimed - self.reference)
        excess: Floats = np.nan_to_num(np.where(gap == 0, 0, gap / self.tolerance), nan=np.inf)
        return excess

    def ranking(self) -> list[int]:
        """The lines, worst first."""
        keys = [-self.excess, np.isfinite(self.claimed), ~self.unsure, ~self.wrong]
        return list(np.lexsort(keys))


def judge(
    differences: Differences, lines: Lines, gradient: Gradient, autodiff: Gradient | None = None
) -> Findings:
    slopes = differences.slopes(lines)
    claimed = lines.project(gradient.at(lines.x))
    reference = slopes.slope
    # Conventions differ at a kink, so only a claim far outside both slopes is wrong there.
    tolerance = slopes.error + AGREEMENT * np.abs(reference) + 3 * slopes.kink
    gap = np.abs(claimed - reference)
    second = lines.project(autodiff.at(lines.x)) if autodiff else np.full(len(lines), np.nan)
    trusted = (np.abs(second - reference) <= tolerance).all() & (slopes.kink == 0)
    disputed = trusted & (np.abs(claimed - second) > AGREEMENT * np.abs(second))

    # The gradient's own rounding is costly to measure, and matters only where it might excuse.
    rounding = np.zeros(len(lines))
    if (gap > tolerance).any() or disputed.any() or (claimed[slopes.steepest == 0] != 0).any():
        rounding = _rounding(gradient, lines)
        tolerance = np.where(gap > tolerance, tolerance + rounding, tolerance)
    hidden = _hidden_detail(gradient, lines, slopes, claimed, tolerance)
    tolerance = np.where(hidden, tolerance + gap, tolerance)
    wrong = (gap > tolerance) | ~np.isfinite(claimed)
    resolved = tolerance < RESOLUTION * np.abs(reference)
    resolved |= resolved.any() & (tolerance < ROUGH_RESOLUTION * np.abs(reference))

    # Once differences vouch for autodiff, it can convict at a finer tolerance than they can.
    if autodiff and (disputed := disputed & resolved & ~wrong).any():
        sharper = AGREEMENT * np.abs(second) + rounding + _rounding(autodiff, lines)
        disputed &= np.abs(claimed - second) > sharper
        reference = np.where(disputed, second, reference)
        tolerance = np.where(disputed, sharper, tolerance)
        wrong |= disputed

    # Agreement confirms a slope that stands clear of its tolerance. It confirms a zero if f is
    # visibly steeper farther out, or if nobody claims that f depends on the line at all.
    unused = (np.abs(claimed) <= rounding) & ~(np.abs(second) > rounding + np.abs(claimed))
    flat = (tolerance < RESOLUTION * slopes.steepest) & ~hidden
    confirmed = unused | ((resolved | flat) & ~(slopes.drowned.all() & lines.x.any()))
    if differences.random:  # its noise can hide a large slope, which would pass for a zero
        confirmed &= resolved
    unsure = ~wrong & (~confirmed | (slopes.kink > 0) | np.isnan(reference))
    faint = (np.abs(reference) < 1e-4 * slopes.steepest) & (tolerance > 1e-6 * np.abs(reference))
    level = flat & (faint | ~resolved) & ~wrong & ~unsure
    return Findings(lines, slopes, claimed, second, reference, tolerance, wrong, level, unsure)


def _rounding(gradient: Gradient, lines: Lines) -> Floats:
    """How far rounding alone may move the gradient along each line."""
    x = lines.x
    claimed = lines.project(gradient.at(x))

    def sample(move: Floats) -> Floats:
        return np.array([lines.project(gradient(x + offset * move)) for offset in OFFSETS])

    rounding: Floats = 12 * measure_noise(sample, x)[0] + gradient.bias * np.abs(claimed)
    if gradient.epsilon > EPS:
        # Rounded data leaves a fixed error, not noise. It is about as large as the effect of
        # rounding x, or of computing in the precision given.
        rng = np.random.default_rng(0)
        nearby = (x * (1 + gradient.epsilon * rng.normal(size=len(x))) for _ in range(9))
        moved = np.array([lines.project(gradient(point, as_given=True)) for point in nearby])
        rounding += 6 * np.nan_to_num(np.median(np.abs(moved - claimed), axis=0))
    return rounding


def _hidden_detail(
    gradient: Gradient, lines: Lines, slopes: Slopes, claimed: Floats, tolerance: Floats
) -> Flags:
    """Flag the lines where a gradient that disagrees may describe detail that rounding has erased.

    In 1e17 + x² + sin x, the sine leaves no trace in the values. Detail that low can change the
    slope by δ only over a distance of about noise / δ. So the gradient must turn within that
    distance, unlike a parabola, but not at x itself. One line where it does not proves a fault.
    """
    gaps = np.abs(claimed - slopes.slope)
    hidden = np.zeros(len(lines), bool)
    suspects = np.flatnonzero(np.isfinite(gaps) & (gaps > tolerance))
    for i in suspects[np.argsort(tolerance[suspects] / gaps[suspects])]:
        line, beside = lines[[i]], 1e-13 * lines.sizes[i] or 1e-21
        fractions = np.geomspace(0.02, 1, 7)
        reach = 2 * slopes.error[i] * slopes.step[i] / gaps[i]
        pairs = (line.points([0, 0], np.array([d, -d])) for d in [beside, *reach * fractions])
        means = [np.mean([line.project(gradient(point)) for point in pair]) for pair in pairs]
        at_x, *turns = np.array(means) - claimed[i]
        if abs(at_x) > gaps[i] / 4 or np.abs(turns - turns[-1] * fractions**2).max() < gaps[i] / 4:
            break
        hidden[i] = True
    return hidden

"""Judge a gradient line by line against the finite differences."""

from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats
from gdjax.verify.audit import Verdict
from gdjax.verify.gradient.differences import AT_ZERO, Differences, Estimates, Lines
from gdjax.verify.gradient.functions import Gradient, Subject
from gdjax.verify.gradient.noise import OFFSETS, measure_noise

AGREEMENT = 1e-9  # closer than this, relatively, is equal
RESOLUTION = 0.02  # a derivative known less well than this, relatively, confirms nothing
ROUGH_RESOLUTION = 0.15  # unless another one is known that well
NEAR_ZERO, SHARP = 1e-4, 1e-6  # this far below the steepest chord is zero, unless known this well
SAFETY = 12  # standard deviations allowed to a gradient's rounding, as the estimate is itself rough
BESIDE = 1e-13  # a relative step that leaves x, but stays within any smooth detail of f


class Findings(NamedTuple):
    """One entry in each array for each line."""

    differences: Differences
    lines: Lines
    estimates: Estimates
    claimed: Floats
    autodiff: Floats  # a second opinion on a hand-written gradient, or NaN
    reference: Floats  # the differences, or autodiff where that is the sharper witness of a fault
    tolerance: Floats
    wrong: Bools
    resolved: Bools  # the derivative stands clear of its tolerance
    zero: Bools  # right, but only in that the claim and the derivative are both about zero
    unsure: Bools

    @property
    def gap(self) -> Floats:
        return np.abs(self.claimed - self.reference)

    def verdict(self, i: int) -> Verdict:
        return "wrong" if self.wrong[i] else "inconclusive" if self.unsure[i] else "ok"

    def ranking(self) -> list[int]:
        """The lines, worst first."""
        excess = np.nan_to_num(np.where(self.gap == 0, 0, self.gap / self.tolerance), nan=np.inf)
        keys = [-excess, np.isfinite(self.claimed), ~self.unsure, ~self.wrong]
        return list(np.lexsort(keys))


def judge(subject: Subject, differences: Differences, lines: Lines) -> Findings:
    """Compare the gradient under test with the differences, and with any autodiff."""
    gradient, autodiff, estimates = subject.gradient, subject.autodiff, differences.estimate(lines)
    claimed = lines.project(gradient.at(lines.x))
    reference = estimates.value
    # Conventions differ at a kink, so only a claim far outside both sides' is wrong there.
    tolerance = estimates.error + AGREEMENT * np.abs(reference) + 3 * estimates.kink
    gap = np.abs(claimed - reference)
    second = lines.project(autodiff.at(lines.x)) if autodiff else np.full(len(lines), np.nan)
    trusted = (np.abs(second - reference) <= tolerance).all() & (estimates.kink == 0)
    disputed = trusted & (np.abs(claimed - second) > AGREEMENT * np.abs(second))

    # The gradient's own rounding is costly to measure, and matters only where it might excuse.
    rounding = np.zeros(len(lines))
    if (gap > tolerance).any() or disputed.any() or (claimed[estimates.steepest == 0] != 0).any():
        rounding = _rounding(gradient, lines)
        tolerance = np.where(gap > tolerance, tolerance + rounding, tolerance)
    hidden = _hidden_detail(gradient, lines, estimates, claimed, tolerance)
    if not differences.varies:  # rounding may have erased all of f, unless autodiff denies it
        hidden = (gap > tolerance) & ~(np.abs(claimed - second) > gap / 2)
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

    # Agreement confirms a derivative that stands clear of its tolerance. It confirms a zero if f
    # is visibly steeper farther out, or if nobody claims that f depends on the line at all.
    unused = (np.abs(claimed) <= rounding) & ~(np.abs(second) > rounding + np.abs(claimed))
    unused &= np.abs(reference) <= 2 * estimates.error
    flat = (tolerance < RESOLUTION * estimates.steepest) & ~hidden
    confirmed = unused | ((resolved | flat) & ~(estimates.drowned.all() & lines.x.any()))
    if differences.random:  # its noise can hide a large derivative, which would pass for a zero
        confirmed &= resolved
    # Stairs may be meant, as in round(x), and then their trend is not the derivative.
    unsure = ~wrong & (~confirmed | (estimates.kink > 0) | np.isnan(reference) | differences.stairs)
    size = np.abs(reference)
    faint = flat & (size < NEAR_ZERO * estimates.steepest) & (tolerance > SHARP * size)
    zero = (faint | ~resolved) & ~wrong & ~unsure
    evidence = claimed, second, reference, tolerance
    return Findings(differences, lines, estimates, *evidence, wrong, resolved, zero, unsure)


def _rounding(gradient: Gradient, lines: Lines) -> Floats:
    """How far rounding alone may move the gradient along each line."""
    x = lines.x
    claimed = lines.project(gradient.at(x))

    def sample(move: Floats) -> Floats:
        return np.array([lines.project(gradient(x + offset * move)) for offset in OFFSETS])

    rounding: Floats = SAFETY * measure_noise(sample, x)[0] + gradient.bias * np.abs(claimed)
    if gradient.epsilon > EPS:
        # Rounded data leaves a fixed error, not noise. It is about as large as the effect of
        # rounding x as coarsely as the data's sums, or of computing in the precision given.
        rng = np.random.default_rng(0)
        nearby = (x * (1 + gradient.bias / 4 * rng.normal(size=len(x))) for _ in range(9))
        moved = np.array([lines.project(gradient(point, as_given=True)) for point in nearby])
        rounding += SAFETY / 2 * np.nan_to_num(np.median(np.abs(moved - claimed), axis=0))
    return rounding


def _hidden_detail(
    gradient: Gradient, lines: Lines, estimates: Estimates, claimed: Floats, tolerance: Floats
) -> Bools:
    """Flag the lines where a gradient that disagrees may describe detail that rounding has erased.

    In 1e17 + x² + sin x, the sine leaves no trace in the values. Detail that low can change the
    derivative by δ only over a distance of about noise / δ. So the gradient must turn within that
    distance, unlike a parabola, but not at x itself. One line where it does not proves a fault.
    """
    gaps = np.abs(claimed - estimates.value)
    hidden = np.zeros(len(lines), bool)
    suspects = np.flatnonzero(np.isfinite(gaps) & (gaps > tolerance))
    for i in suspects[np.argsort(tolerance[suspects] / gaps[suspects])]:
        line, beside = lines[[i]], BESIDE * lines.sizes[i] or AT_ZERO
        fractions = np.geomspace(0.02, 1, 7)
        reach = 2 * estimates.error[i] * estimates.step[i] / gaps[i]
        pairs = (line.points([0, 0], np.array([d, -d])) for d in [beside, *reach * fractions])
        means = [np.mean([line.project(gradient(point)) for point in pair]) for pair in pairs]
        at_x, *turns = np.array(means) - claimed[i]
        if abs(at_x) > gaps[i] / 4 or np.abs(turns - turns[-1] * fractions**2).max() < gaps[i] / 4:
            break
        hidden[i] = True
    return hidden

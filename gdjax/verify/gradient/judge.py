"""Judge a derivative line by line against the finite differences."""

from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats, Ints
from gdjax.verify.audit import Verdict
from gdjax.verify.gradient.differences import AT_ZERO, Differences, Estimates
from gdjax.verify.gradient.lines import Lines, largest_by, typical_size
from gdjax.verify.gradient.noise import OFFSETS, measure_noise
from gdjax.verify.gradient.subject import Derivative, Subject

AGREEMENT = 1e-9  # closer than this, relatively, is equal
RESOLUTION = 0.02  # a derivative known less well than this, relatively, confirms nothing
ROUGH_RESOLUTION = 0.15  # unless another one is known that well
NEAR_ZERO, SHARP = 1e-4, 1e-6  # this far below the steepest chord is zero, unless known this well
SAFETY = 12  # standard deviations allowed to a gradient's rounding, as the estimate is itself rough
BESIDE = 1e-13  # a relative step that leaves x, but stays within any smooth detail of f
LEAK = 1e-12  # of its row and column, by which rounding may shift an entry, as sin(100π) shows
NEGLIGIBLE = 1e-6  # an entry this far below its row or column need not be resolved
MOST_HIDDEN = 32  # lines that are searched for erased detail, before the others are given the doubt


class Findings(NamedTuple):
    """One entry in each array for each line."""

    derivative: Derivative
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

    def ranking(self) -> Ints:
        """The lines, worst first. A NaN spreads to other outputs, so those that move come first."""
        excess = np.nan_to_num(np.where(self.gap == 0, 0, self.gap / self.tolerance), nan=np.inf)
        finite = np.isfinite(self.claimed)
        keys = [-excess, ~finite & self.estimates.still, finite, ~self.unsure, ~self.wrong]
        return np.lexsort(keys)


def judge(subject: Subject, differences: Differences, lines: Lines) -> Findings:
    """Judge each derivative under test against the differences, and return the worst findings."""
    first, *others = subject.derivatives
    claimed = first.claims(lines)
    estimates = differences.estimate(lines, denied=claimed == 0)
    found = _judge(subject, first, claimed, differences, lines, estimates)
    for other in others:
        if found.wrong.any():
            break
        claimed = other.claims(lines)
        if subject.is_scalar and not other.by_hand:  # a NaN in forward mode spoils no gradient
            claimed = np.where(np.isfinite(claimed), claimed, found.claimed)
        if not (np.abs(claimed - found.reference) <= found.tolerance).all() or subject.autodiff:
            again = _judge(subject, other, claimed, differences, lines, estimates)
            if again.wrong.any() or again.unsure.sum() > found.unsure.sum():
                found = again
    return found


def _judge(
    subject: Subject,
    derivative: Derivative,
    claimed: Floats,
    differences: Differences,
    lines: Lines,
    estimates: Estimates,
) -> Findings:
    """Compare one derivative's claims with the differences, and with any autodiff."""
    autodiff, reference = subject.autodiff, estimates.value
    # Conventions differ at a kink, so only a claim far outside both sides' is wrong there.
    tolerance = estimates.error + AGREEMENT * np.abs(reference) + 3 * estimates.kink
    gap = np.abs(claimed - reference)
    second = autodiff.claims(lines) if autodiff else np.full(len(lines), np.nan)
    trusted = (np.abs(second - reference) <= tolerance).all() & (estimates.kink == 0)
    disputed = trusted & (np.abs(claimed - second) > AGREEMENT * np.abs(second))

    # An entry is a sum of terms as large as those around it, and a zero keeps their rounding.
    rows, columns = _rows_and_columns(subject, lines)
    sizes = np.where(np.isfinite(claimed), np.abs(claimed), 0)
    in_row, in_column = largest_by(rows, sizes), largest_by(columns, sizes)
    around = typical_size(rows, columns, sizes)
    if len(differences.value) > 1:  # an output whose terms cancel, as a total that is conserved
        moves = largest_by(lines.outputs, np.abs(reference) - SAFETY * estimates.error) > 0
        around = np.where(moves, around, in_column)
    leak = max(LEAK, 2 * derivative.epsilon) * around
    rounding = np.where(np.abs(claimed) < around, leak, 0)
    # The rest of its rounding is costly to measure, and matters only where it might excuse.
    disputed &= np.abs(claimed - second) > rounding
    excusable = (gap > tolerance + rounding) | disputed
    if excusable.any() or (np.abs(claimed) > rounding)[estimates.steepest == 0].any():
        excusable |= (claimed != 0) & ~(tolerance < RESOLUTION * np.abs(reference))
        if excusable.any():
            rounding[excusable] += _rounding(derivative, lines[excusable])
    tolerance = np.where(gap > tolerance, tolerance + rounding, tolerance)
    hidden = _hidden_detail(derivative, lines, estimates, claimed, tolerance)
    if not differences.varies:  # rounding may have erased all of f, unless autodiff denies it
        hidden = (gap > tolerance) & ~(np.abs(claimed - second) > gap / 2)
    tolerance = np.where(hidden, tolerance + gap, tolerance)
    wrong = (gap > tolerance) | ~np.isfinite(claimed)
    resolved = tolerance < RESOLUTION * np.abs(reference)
    resolved |= resolved.any() & (tolerance < ROUGH_RESOLUTION * np.abs(reference))

    # Once differences vouch for autodiff, it can convict at a finer tolerance than they can.
    if autodiff and (disputed := disputed & resolved & ~wrong).any():
        sharper = AGREEMENT * np.abs(second) + rounding
        sharper[disputed] += _rounding(autodiff, lines[disputed])
        disputed &= np.abs(claimed - second) > sharper
        reference = np.where(disputed, second, reference)
        tolerance = np.where(disputed, sharper, tolerance)
        wrong |= disputed

    # Agreement confirms a derivative that stands clear of its tolerance. It confirms a zero if f
    # is visibly steeper farther out, or if nobody claims that f depends on the line at all.
    unused = (np.abs(claimed) <= rounding) & ~(np.abs(second) > rounding + np.abs(claimed))
    unused &= np.abs(reference) <= 2 * estimates.error
    flat = (tolerance < RESOLUTION * estimates.steepest) & ~hidden
    drowned = largest_by(lines.outputs, np.where(estimates.drowned, 0.0, 1.0)) == 0
    confirmed = unused | ((resolved | flat) & ~(drowned & lines.x.any()))
    smooth = estimates.kink == 0
    if len(differences.value) > 1:
        scale = np.where(drowned, 0, np.maximum(in_row, in_column))
        negligible = np.abs(claimed) + tolerance < NEGLIGIBLE * scale
        confirmed, smooth = confirmed | negligible, smooth | negligible
    # The noise of a random f can hide a large derivative, which would pass for a zero.
    confirmed &= resolved | ~differences.random[lines.outputs]
    # Stairs may be meant, as in round(x), and then their trend is not the derivative.
    stairs = differences.stairs[lines.outputs]
    unsure = ~wrong & (~confirmed | ~smooth | np.isnan(reference) | stairs)
    size = np.abs(reference)
    faint = flat & (size < NEAR_ZERO * estimates.steepest) & (tolerance > SHARP * size)
    zero = (faint | ~resolved) & ~wrong & ~unsure
    evidence = claimed, second, reference, tolerance
    verdicts = wrong, resolved, zero, unsure
    return Findings(derivative, differences, lines, estimates, *evidence, *verdicts)


def _rows_and_columns(subject: Subject, lines: Lines) -> tuple[Ints, Ints]:
    """Where each entry lies in the Jacobian, with real and imaginary parts counted as one."""
    rows, columns = lines.outputs, lines.positions
    if lines.weights is None:
        rows = rows - np.where(subject.outputs.imaginary(rows), 1, 0)
    if lines.directions is None:
        columns = columns - np.where(subject.inputs.imaginary(columns), 1, 0)
    return rows, columns


def _rounding(derivative: Derivative, lines: Lines) -> Floats:
    """How far rounding alone may move the derivative along each line."""
    x = lines.x
    claimed = derivative.along(lines, x)

    def sample(move: Floats) -> Floats:
        return np.array([derivative.along(lines, x + offset * move) for offset in OFFSETS])

    rounding: Floats = SAFETY * measure_noise(sample, x)[0] + derivative.bias * np.abs(claimed)
    if derivative.epsilon > EPS:
        # Rounded data leaves a fixed error, not noise. It is about as large as the effect of
        # rounding x as coarsely as the data's sums, or of computing in the precision given.
        rng = np.random.default_rng(0)
        nearby = (x * (1 + derivative.bias / 4 * rng.normal(size=len(x))) for _ in range(9))
        moved = np.array([derivative.along(lines, point, as_given=True) for point in nearby])
        rounding += SAFETY / 2 * np.nan_to_num(np.median(np.abs(moved - claimed), axis=0))
    return rounding


def _hidden_detail(
    derivative: Derivative, lines: Lines, estimates: Estimates, claimed: Floats, tolerance: Floats
) -> Bools:
    """Flag the lines where a gradient that disagrees may describe detail that rounding has erased.

    In 1e17 + x² + sin x, the sine leaves no trace in the values. Detail that low can change the
    derivative by δ only over a distance of about noise / δ. So the gradient must turn within that
    distance, unlike a parabola, but not at x itself. One line where it does not proves a fault.
    """
    gaps = np.abs(claimed - estimates.value)
    hidden = np.zeros(len(lines), bool)
    suspects = np.flatnonzero(np.isfinite(gaps) & (gaps > tolerance))
    for i in suspects[np.argsort(tolerance[suspects] / gaps[suspects])][:MOST_HIDDEN]:
        line, beside = lines[[i]], BESIDE * lines.sizes[i] or AT_ZERO
        fractions = np.geomspace(0.02, 1, 7)
        reach = 2 * estimates.error[i] * estimates.step[i] / gaps[i]
        pairs = (line.points([0, 0], np.array([d, -d])) for d in [beside, *reach * fractions])
        means = [np.mean([derivative.along(line, point) for point in pair]) for pair in pairs]
        at_x, *turns = np.array(means) - claimed[i]
        if abs(at_x) > gaps[i] / 4 or np.abs(turns - turns[-1] * fractions**2).max() < gaps[i] / 4:
            return hidden
        hidden[i] = True
    hidden[suspects] = True
    return hidden

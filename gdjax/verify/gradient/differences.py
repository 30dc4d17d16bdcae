"""Derivatives of f along lines through x, each with an error bar, from values of f alone."""

from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats
from gdjax.verify.gradient.calls import Values
from gdjax.verify.gradient.lines import Lines, typical_size
from gdjax.verify.gradient.noise import EPS32, OFFSETS, measure_noise

# A ladder is a geometric series of steps, and each step is a rung. Steps are relative to x.
RATIO = 1 + 2**0.5  # between rungs; irrational, so that no period of f divides them all
SHORTEST, AT_ZERO, FLOOR = 1e-15, 1e-21, 1e-300  # the first rung: a few floats; at 0; the least
LONG, LONGEST = 100, 1e12  # the last rung: of the full ladder, and for a faint derivative
SHORTCUT_ABOVE, SHORTCUT = 100, 3e-3  # with more parameters, try five rungs from about ε^(1/6)
SHORTCUT_ENTRIES = 2500  # and likewise with more entries in the Jacobian
SETTLED, SHORTCUT_SETTLED = 1e-10, 3e-9  # relative errors that make the full ladder needless
FAINT = 1e-7  # a relative error that makes the longest ladder worth its cost
CHUNK = 4096  # ladders that are worked on at once
RANDOM = 1e-4  # repeated calls that differ more, relatively, do not just add in another order
CLEAR, JUMP, VERY_CLEAR = 30, 100, 1e6  # changes of f, in units of its noise
OUTGROWN = 6  # an error bar this far above the least so far comes from truncation
ASIDE, ASIDE_IF_FLAT = 1e-4, 0.1  # the least step away from a zero gradient, and where f is flat
UNIT_AT_ZERO = 1e-2  # stands in for the size of a zero in those steps


class Estimates(NamedTuple):
    """The derivative along each line, and what else the differences show."""

    value: Floats  # NaN at the edge of f's domain
    error: Floats
    kink: Floats  # half the gap between the one-sided derivatives: 0 if smooth, inf at a jump
    step: Floats  # the smallest step behind the value
    steepest: Floats  # the steepest chord from x that is clear of the noise
    visible: Floats  # a signed step that lifts f well clear of its noise
    drowned: Bools  # whether noise hides every change of f over the size of x
    exhausted: Bools  # whether longer steps would not help
    still: Bools  # whether no step changed the output at all


class Differences:
    """Finite differences at x of the outputs of f, or of their sums weighted by each row."""

    def __init__(self, f: Values, x: Floats, weights: Floats | None = None) -> None:
        def sample(move: Floats) -> Floats:
            return f(len(OFFSETS), lambda i: x + np.outer(OFFSETS[i], move), weights)

        self.f, self.x, self.weights = f, x, weights
        self.varies = False  # whether any step has changed f
        repeats = f(3, lambda i: np.tile(x, (len(i), 1)), weights)
        self.value = repeats[0]  # this and the rest have an entry for each output
        self.random = np.ptp(repeats, axis=0) > RANDOM * abs(self.value)  # as with unseeded batches
        self.stairs = np.zeros(len(self.value), bool)  # wide ones, which now count as noise
        absolute, relative = 2 * measure_noise(sample, x)
        self.noise = absolute + f.epsilon * abs(self.value) / 2
        self.epsilon = np.maximum(f.epsilon, relative.clip(max=EPS32))  # how the noise grows with f

    def estimate(self, lines: Lines, denied: Bools | bool = False) -> Estimates:
        """Estimate each derivative, on a ladder as long as that line needs.

        `denied` marks the lines along which the output is claimed not to change.
        """
        sizes, several = lines.sizes, len(self.value) > 1
        lowest = np.where(sizes > 0, np.maximum(SHORTEST * sizes, FLOOR), AT_ZERO)

        def retry(chosen: Bools, reach: float) -> None:
            if chosen.any():
                new = self._climb(lines[chosen], lowest[chosen], reach * sizes[chosen].clip(1))
                for column, values in zip(found, new, strict=True):
                    column[chosen] = values

        if len(lines.x) <= SHORTCUT_ABOVE and len(lines) <= SHORTCUT_ENTRIES:
            # Change no sign unless need be: outside its domain, an iterative f may never return.
            found = self._climb(lines, lowest, lowest / SHORTEST / 2)
            settled = found.error + found.kink < SETTLED * np.abs(found.value)
        else:
            first = SHORTCUT * np.maximum(sizes, np.median(sizes) or 1)
            found = self._climb(lines, first, first * RATIO**4.5)
            settled = found.error + found.kink < SHORTCUT_SETTLED * found.steepest
        if several:  # some entry of nearly every Jacobian is small, and many are zero throughout
            settled |= found.error + found.kink < FAINT * np.abs(found.value)
            slopes = np.abs(found.value) - found.error
            around = typical_size(lines.outputs, lines.positions, slopes)
            is_zero = np.abs(found.value) < 2 * found.error
            settled |= found.error + found.kink < np.where(is_zero, FAINT, SETTLED) * around
            idle = found.still & denied & ~settled
            far = np.copysign(sizes.clip(1), lines.x[lines.positions])[idle, None] * [[1, LONG]]
            settled[idle] = ~(np.abs(self.changes(lines[idle], far)) > 0).any(axis=1)
        retry(~settled, LONG)
        faint = (found.kink == 0) & (found.error > FAINT * np.abs(found.value))
        retry(faint & ~settled & ~found.exhausted, LONGEST)
        return found

    def estimate_at(self, lines: Lines, step: float, start: float = 0.0) -> Floats:
        """Estimate the derivatives at x + start·line, given a step that is known to suit them."""
        steps = np.tile(step * RATIO ** np.arange(3), (len(lines), 1))
        up, down = self.changes(lines, start + steps), self.changes(lines, start - steps)
        return _extrapolate((up - down) / (2 * steps), (2, 4))[:, 0]

    def changes(self, lines: Lines, steps: Floats) -> Floats:
        """f(x + step·line) − f(x), for steps of shape (lines, rungs) padded with NaN.

        Lines at the same position must take the same steps, since they share the calls of f.
        """
        _, first, which = np.unique(lines.positions, return_index=True, return_inverse=True)
        rows, rungs = np.nonzero(np.isfinite(steps[first]))
        owners, taken = first[rows], steps[first[rows], rungs]
        values = np.full((len(first), len(self.value), steps.shape[1]), np.nan)
        values[rows, :, rungs] = self.f(
            len(rows), lambda i: lines.points(owners[i], taken[i]), self.weights
        )
        changes: Floats = values[which, lines.outputs] - self.value[lines.outputs, None]
        self.varies |= bool((abs(changes) > 0).any())
        return changes

    def _climb(self, lines: Lines, lowest: Floats, highest: Floats) -> Estimates:
        chunks = np.array_split(np.arange(len(lines)), -(-len(lines) // CHUNK))
        parts = [self._climb_chunk(lines[i], lowest[i], highest[i]) for i in chunks]
        return Estimates(*map(np.concatenate, zip(*parts, strict=True)))

    def _climb_chunk(self, lines: Lines, lowest: Floats, highest: Floats) -> Estimates:
        rungs = int((np.log(highest) - np.log(lowest)).max() / np.log(RATIO)) + 1
        steps = np.exp(np.log(lowest)[:, None] + np.log(RATIO) * np.arange(rungs))
        steps[steps > highest[:, None]] = np.nan
        sizes = lines.sizes[:, None]
        steps = (sizes + steps) - sizes  # x ± step is then exact
        up, down = self.changes(lines, steps), self.changes(lines, -steps)
        change = np.fmax(np.abs(up), np.abs(down))
        at_x, epsilon = self.noise[lines.outputs], self.epsilon[lines.outputs]
        noise = at_x[:, None] + change * (epsilon[:, None] + EPS * sizes / steps)

        # The odd part of f gives the derivative. The even part has a term in |step| at a kink.
        odd, odd_error = _limits((up - down) / (2 * steps), noise / steps, (2, 4))
        kink, kink_error = _limits((up + down) / (2 * steps), noise / steps, (1, 3))
        error = np.nan_to_num(np.maximum(odd_error, kink_error), nan=np.inf, posinf=np.inf)

        # Once the error rises or the estimate moves, the steps have outgrown the shape of f at x.
        least = np.minimum.accumulate(error, axis=1)
        turned = (error > OUTGROWN * least) | _contradicts(odd, error) | _contradicts(kink, error)
        past = np.logical_or.accumulate(turned, axis=1)
        best = np.arange(len(lines)), np.where(past, np.inf, error).argmin(axis=1)
        seen = np.isfinite(steps[:, 4:])

        gap = np.where(np.abs(kink[best]) > 2 * error[best], np.abs(kink[best]), 0)
        jumps = (change[:, 0] > JUMP * at_x) & (change[:, 0] > change[:, 4] / 10)
        clarity = np.nan_to_num(change / noise)
        units = np.where(sizes > 0, sizes, UNIT_AT_ZERO)
        wide_enough = np.minimum(steps / units / ASIDE, 1)
        rung = best[0], np.nan_to_num(np.minimum(clarity, VERY_CLEAR) * wide_enough).argmax(axis=1)
        visible = np.where(np.abs(up[rung]) == change[rung], steps[rung], -steps[rung])
        steepest = np.where(clarity > CLEAR, change / steps, 0).max(axis=1)
        return Estimates(
            value=odd[best],
            error=error[best],
            kink=np.where(jumps, np.inf, gap),
            step=steps[:, 1:][best],
            steepest=steepest,
            visible=np.where(steepest > 0, visible, ASIDE_IF_FLAT * units[:, 0]),
            drowned=~((clarity > CLEAR) & (steps < 3 * np.maximum(sizes, 1))).any(axis=1),
            exhausted=(past & seen).any(axis=1) | np.isnan(odd[best]),
            still=~(change > 0).any(axis=1) & (odd[best] == 0),
        )


def _extrapolate(chords: Floats, powers: tuple[int, ...]) -> Floats:
    """Richardson's extrapolation to step 0: cancel each power of the step in turn."""
    for power in powers:
        chords = chords[:, :-1] - np.diff(chords, axis=1) / (RATIO**power - 1)
    return chords


def _limits(chords: Floats, noise: Floats, powers: tuple[int, int]) -> tuple[Floats, Floats]:
    """Extrapolate from each rung, with an error bar from the noise and the neighbours."""
    limits = _extrapolate(chords, powers)
    gaps = np.abs(np.diff(limits, axis=1))
    below = gaps[:, :-1].copy()
    for back in (1, 2, 3):  # one pair can agree by luck, but not four
        below[:, back:] = np.fmax(below[:, back:], gaps[:, : -1 - back] / 2**back)
    return limits[:, 1:-1], np.maximum(2 * below, gaps[:, 1:] / 2) + 2.5 * noise[:, 1:-3]


def _contradicts(estimates: Floats, error: Floats) -> Bools:
    """Whether the error bars up to each rung have no value in common."""
    low = np.fmax.accumulate(estimates - 1.5 * error, axis=1)
    return low > np.fmin.accumulate(estimates + 1.5 * error, axis=1)

"""Derivatives of f along lines through x, each with an error bar, from values of f alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats, Ints, matmul
from gdjax.verify.gradient.functions import Cost
from gdjax.verify.gradient.noise import EPS32, FOURTH, OFFSETS, measure_noise

# A ladder is a geometric series of steps, and each step is a rung. Steps are relative to x.
RATIO = 1 + 2**0.5  # between rungs; irrational, so that no period of f divides them all
SHORTEST, AT_ZERO, FLOOR = 1e-15, 1e-21, 1e-300  # the first rung: a few floats; at 0; the least
LONG, LONGEST = 100, 1e12  # the last rung: of the full ladder, and for a faint derivative
SHORTCUT_ABOVE, SHORTCUT = 100, 3e-3  # with more parameters, try five rungs from about ε^(1/6)
SETTLED, SHORTCUT_SETTLED = 1e-10, 3e-9  # relative errors that make the full ladder needless
FAINT = 1e-7  # a relative error that makes the longest ladder worth its cost
RANDOM = 1e-4  # repeated calls that differ more, relatively, do not just add in another order
CLEAR, JUMP, VERY_CLEAR = 30, 100, 1e6  # changes of f, in units of its noise
OUTGROWN = 6  # an error bar this far above the least so far comes from truncation
ASIDE, ASIDE_IF_FLAT = 1e-4, 0.1  # the least step away from a zero gradient, and where f is flat
UNIT_AT_ZERO = 1e-2  # stands in for the size of a zero in those steps
STAIR, STAIR_SHARE = 8, 1e-3  # a stair exceeds the noise, and this share of what it must explain
TREAD = 1e-6  # the relative spacing of samples before a stair: more than float32's
BISECTIONS = 45  # after which a continuous f has no rise left that could pass for a stair


@dataclass(frozen=True)
class Lines:
    """Lines through x: along the axes at `positions`, or along the rows of `directions`."""

    x: Floats
    positions: Ints
    directions: Floats | None = None

    @property
    def sizes(self) -> Floats:
        """How far x lies along each line, in the line's own units."""
        return np.abs(self.x[self.positions]) if self.directions is None else np.ones(len(self))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Bools | list[int]) -> "Lines":
        return Lines(self.x, self.positions[chosen], self.directions)

    def points(self, lines: Ints | list[int], steps: Floats) -> Floats:
        if self.directions is not None:
            points: Floats = self.directions[self.positions[lines]]
            points *= steps[:, None]
            points += self.x[None]
        else:
            points = self.x[None].repeat(len(steps), axis=0)
            points[np.arange(len(steps)), self.positions[lines]] += steps
        return points

    def moved(self, lines: Ints, steps: Floats) -> Floats:
        """x after a step along each of these lines."""
        chosen = self.positions[lines]
        if self.directions is None:
            return self.x + np.bincount(chosen, steps, len(self.x))
        return self.x + matmul(steps, self.directions[chosen])

    def project(self, gradient: Floats) -> Floats:
        return (gradient if self.directions is None else self.directions @ gradient)[self.positions]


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


class Differences:
    """Finite differences of f at x."""

    def __init__(self, cost: Cost, x: Floats) -> None:
        def sample(move: Floats) -> Floats:
            return cost(len(OFFSETS), lambda i: x + np.outer(OFFSETS[i], move))[:, None]

        self.cost, self.x = cost, x
        self.varies = False  # whether any step has changed f
        self.stairs = False  # whether `find_stairs` has raised the noise
        repeats = cost(3, lambda i: np.tile(x, (len(i), 1)))
        self.value = float(repeats[0])
        self.random = bool(np.ptp(repeats) > RANDOM * abs(self.value))  # as with unseeded batches
        absolute, relative = 2 * measure_noise(sample, x)[:, 0]
        self.noise = absolute + cost.epsilon * abs(self.value) / 2
        self.epsilon = max(cost.epsilon, min(relative, EPS32))  # how the noise grows with f

    def estimate(self, lines: Lines) -> Estimates:
        """Estimate each derivative, on a ladder as long as that line needs."""
        sizes = lines.sizes
        lowest = np.where(sizes > 0, np.maximum(SHORTEST * sizes, FLOOR), AT_ZERO)

        def retry(chosen: Bools, reach: float) -> None:
            if chosen.any():
                new = self._climb(lines[chosen], lowest[chosen], reach * sizes[chosen].clip(1))
                for column, values in zip(found, new, strict=True):
                    column[chosen] = values

        if len(lines.x) <= SHORTCUT_ABOVE:
            # Change no sign unless need be: outside its domain, an iterative f may never return.
            found = self._climb(lines, lowest, lowest / SHORTEST / 2)
            settled = found.error + found.kink < SETTLED * np.abs(found.value)
        else:
            first = SHORTCUT * np.maximum(sizes, np.median(sizes) or 1)
            found = self._climb(lines, first, first * RATIO**4.5)
            settled = found.error + found.kink < SHORTCUT_SETTLED * found.steepest
        retry(~settled, LONG)
        faint = (found.kink == 0) & (found.error > FAINT * np.abs(found.value))
        retry(faint & ~settled & ~found.exhausted, LONGEST)
        return found

    def estimate_at(self, line: Lines, step: float) -> float:
        """Estimate one derivative, given a step that is known to suit it."""
        steps = step * RATIO ** np.arange(3)[None]
        chords = (self.changes(line, steps) - self.changes(line, -steps)) / (2 * steps)
        return float(_extrapolate(chords, (2, 4))[0, 0])

    def find_stairs(self, line: Lines, claimed: float, measured: float, step: float) -> bool:
        """Look for rounding that explains a disagreement, and count it as noise from now on.

        Where terms cancel, as in (1e17 + x) − 1e17, f climbs in stairs, and short steps measure
        only one tread. So find where f first leaves the measured tangent, and bisect. A stair is
        a jump there, towards the claimed tangent.
        """
        gap = claimed - measured

        def rise(step: float) -> float:
            """f's departure from the measured tangent, with the even powers cancelled."""
            up, down = self.changes(line, np.array([[step, -step]]))[0]
            return float(((up - down) / 2 - measured * step) * np.sign(gap))

        def on_tread(step: float) -> bool:
            return abs(rise(step)) < abs(gap) * step / 4

        low = high = step
        while high < LONGEST * max(line.sizes[0], 1) and on_tread(high):
            low, high = high, high * RATIO**2
        least = max(STAIR * self.noise, STAIR_SHARE * abs(gap) * high)
        for _ in range(BISECTIONS):
            if not (height := rise(high) - rise(low)) > least:
                return False
            middle = (low + high) / 2
            low, high = (middle, high) if on_tread(middle) else (low, middle)
        # Plain noise grows with the step, and can jump too. But then the tread is as rough.
        up, down = self.changes(line[[0, 0]], np.outer([low, -low], 1 - TREAD * OFFSETS))
        if not height > STAIR * (abs(FOURTH @ (up - down)).mean() + self.epsilon * abs(up).max()):
            return False
        self.noise, self.stairs = 2 * height, True
        return True

    def changes(self, lines: Lines, steps: Floats) -> Floats:
        """f(x + step·line) − f(x), for steps of shape (lines, rungs) padded with NaN."""
        rows, rungs = np.nonzero(np.isfinite(steps))
        taken, values = steps[rows, rungs], np.full(steps.shape, np.nan)
        values[rows, rungs] = self.cost(len(rows), lambda i: lines.points(rows[i], taken[i]))
        self.varies |= bool((abs(values - self.value) > 0).any())
        return np.asarray(values - self.value)

    def _climb(self, lines: Lines, lowest: Floats, highest: Floats) -> Estimates:
        rungs = int((np.log(highest) - np.log(lowest)).max() / np.log(RATIO)) + 1
        steps = np.exp(np.log(lowest)[:, None] + np.log(RATIO) * np.arange(rungs))
        steps[steps > highest[:, None]] = np.nan
        sizes = lines.sizes[:, None]
        steps = (sizes + steps) - sizes  # x ± step is then exact
        up, down = self.changes(lines, steps), self.changes(lines, -steps)
        change = np.fmax(np.abs(up), np.abs(down))
        noise = self.noise + change * (self.epsilon + EPS * sizes / steps)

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
        jumps = (change[:, 0] > JUMP * self.noise) & (change[:, 0] > change[:, 4] / 10)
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

"""Slopes of f along lines through x, each with an error bar, from values of f alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import EPS, Floats
from gdjax.verify.gradient.functions import Cost
from gdjax.verify.gradient.noise import OFFSETS, measure_noise

Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]

RATIO = 1 + 2**0.5  # between steps; irrational, so that no period of f divides them all
SHORTCUT_ABOVE = 100  # parameters


@dataclass(frozen=True)
class Lines:
    """Lines through x: along the axes at `positions`, or along the rows of `directions`."""

    x: Floats
    positions: Positions
    directions: Floats | None = None

    @property
    def sizes(self) -> Floats:
        """How far x lies along each line, in the line's own units."""
        return np.abs(self.x[self.positions]) if self.directions is None else np.ones(len(self))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Any) -> "Lines":
        return Lines(self.x, self.positions[chosen], self.directions)

    def points(self, lines: Any, steps: Any) -> Floats:
        if self.directions is not None:
            points: Floats = self.directions[self.positions[lines]]
            points *= steps[:, None]
            points += self.x[None]
        else:
            points = self.x[None].repeat(len(steps), axis=0)
            points[np.arange(len(steps)), self.positions[lines]] += steps
        return points

    def moved(self, lines: Positions, steps: Floats) -> Floats:
        """x after a step along each of these lines."""
        chosen = self.positions[lines]
        moved: Floats = self.x + (
            np.bincount(chosen, steps, len(self.x))
            if self.directions is None
            else steps @ self.directions[chosen]
        )
        return moved

    def project(self, gradient: Floats) -> Floats:
        return (gradient if self.directions is None else self.directions @ gradient)[self.positions]


class Slopes(NamedTuple):
    """One entry for each line."""

    slope: Floats  # NaN at the edge of f's domain
    error: Floats
    kink: Floats  # half the gap between the two one-sided slopes: 0 if smooth, inf at a jump
    step: Floats  # the smallest step behind the slope
    steepest: Floats  # the steepest chord from x that is clear of the noise
    visible: Floats  # a signed step that lifts f well clear of its noise
    drowned: Flags  # whether noise hides every change of f over the size of x
    exhausted: Flags  # whether longer steps would not help


class Differences:
    """Finite differences of f at x."""

    def __init__(self, cost: Cost, x: Floats) -> None:
        def sample(move: Floats) -> Floats:
            return cost(len(OFFSETS), lambda i: x + np.outer(OFFSETS[i], move))[:, None]

        self.cost = cost
        repeats = cost(3, lambda i: np.tile(x, (len(i), 1)))
        self.value = repeats[0]
        self.random = bool(np.ptp(repeats) > 1e-4 * abs(self.value))  # as with unseeded batches
        absolute, relative = 2 * measure_noise(sample, x)[:, 0]
        self.noise = absolute + cost.epsilon * abs(self.value) / 2
        self.epsilon = max(cost.epsilon, min(relative, 2.0**-23))  # how the noise grows with f

    def slopes(self, lines: Lines) -> Slopes:
        """Estimate each slope on a geometric ladder of steps, as long as that line needs."""
        sizes = lines.sizes
        large = np.maximum(sizes, 1)
        lowest = np.where(sizes > 0, np.maximum(1e-15 * sizes, 1e-300), 1e-21)
        if len(lines.x) <= SHORTCUT_ABOVE:
            # Change no sign unless need be: outside its domain, an iterative f may never return.
            found = self._climb(lines, lowest, 5e14 * lowest)
            rough = ~(found.error + found.kink < 1e-10 * np.abs(found.slope))
        else:
            first = 3e-3 * np.maximum(sizes, np.median(sizes) or 1)
            found = self._climb(lines, first, first * RATIO**4.5)
            rough = ~(found.error + found.kink <= 3e-9 * found.steepest) | (found.steepest == 0)
        if rough.any():
            _update(found, rough, self._climb(lines[rough], lowest[rough], 100 * large[rough]))
        found.exhausted[~rough] = True
        faint = ~found.exhausted & (found.kink == 0)
        faint &= found.error > 1e-7 * np.abs(found.slope)
        if faint.any():
            _update(found, faint, self._climb(lines[faint], lowest[faint], 1e12 * large[faint]))
        return found

    def slope_at(self, line: Lines, step: float) -> float:
        """Estimate one slope, given a step that is known to suit it."""
        steps = step * RATIO ** np.arange(3)[None]
        chords = (self.changes(line, steps) - self.changes(line, -steps)) / (2 * steps)
        return float(_extrapolate(chords, (2, 4))[0, 0])

    def changes(self, lines: Lines, steps: Floats) -> Floats:
        """f(x + step·line) − f(x), for steps of shape (lines, rungs) padded with NaN."""
        rows, rungs = np.nonzero(np.isfinite(steps))
        taken, values = steps[rows, rungs], np.full(steps.shape, np.nan)
        values[rows, rungs] = self.cost(len(rows), lambda i: lines.points(rows[i], taken[i]))
        changes: Floats = values - self.value
        return changes

    def _climb(self, lines: Lines, lowest: Floats, highest: Floats) -> Slopes:
        rungs = int((np.log(highest) - np.log(lowest)).max() / np.log(RATIO)) + 1
        steps = np.exp(np.log(lowest)[:, None] + np.log(RATIO) * np.arange(rungs))
        steps[steps > highest[:, None]] = np.nan
        sizes = lines.sizes[:, None]
        steps = (sizes + steps) - sizes  # x ± step is then exact
        up, down = self.changes(lines, steps), self.changes(lines, -steps)
        change = np.fmax(np.abs(up), np.abs(down))
        noise = self.noise + change * (self.epsilon + EPS * sizes / steps)

        # The odd part of f gives the slope. The even part has a term in |step| only at a kink.
        slope, slope_error = _estimates((up - down) / (2 * steps), noise / steps, (2, 4))
        kink, kink_error = _estimates((up + down) / (2 * steps), noise / steps, (1, 3))
        error = np.nan_to_num(np.maximum(slope_error, kink_error), nan=np.inf, posinf=np.inf)

        # Once the error rises or the estimate moves, the steps have outgrown the shape of f at x.
        least = np.minimum.accumulate(error, axis=1)
        turned = (error > 6 * least) | _contradicts(slope, error) | _contradicts(kink, error)
        past = np.logical_or.accumulate(turned, axis=1)
        best = np.arange(len(lines)), np.where(past, np.inf, error).argmin(axis=1)
        seen = np.isfinite(steps[:, 4:])

        gap = np.where(np.abs(kink[best]) > 2 * error[best], np.abs(kink[best]), 0)
        jumps = (change[:, 0] > 100 * self.noise) & (change[:, 0] > change[:, 4] / 10)
        clarity = np.nan_to_num(change / noise)
        wide_enough = np.minimum(steps / np.where(sizes > 0, 1e-4 * sizes, 1e-6), 1)
        rung = best[0], np.nan_to_num(np.minimum(clarity, 1e6) * wide_enough).argmax(axis=1)
        return Slopes(
            slope=slope[best],
            error=error[best],
            kink=np.where(jumps, np.inf, gap),
            step=steps[:, 1:][best],
            steepest=np.where(clarity > 30, change / steps, 0).max(axis=1),
            visible=np.where(np.abs(up[rung]) == change[rung], steps[rung], -steps[rung]),
            drowned=~((clarity > 30) & (steps < 3 * np.maximum(sizes, 1))).any(axis=1),
            exhausted=(past & seen).any(axis=1) | np.isnan(slope[best]),
        )


def _extrapolate(chords: Floats, powers: tuple[int, ...]) -> Floats:
    """Richardson's extrapolation to step 0: cancel each power of the step in turn."""
    for power in powers:
        chords = chords[:, :-1] - np.diff(chords, axis=1) / (RATIO**power - 1)
    return chords


def _estimates(chords: Floats, noise: Floats, powers: tuple[int, int]) -> tuple[Floats, Floats]:
    """Extrapolate from each rung, with an error bar from the noise and the neighbours."""
    limits = _extrapolate(chords, powers)
    gaps = np.abs(np.diff(limits, axis=1))
    below = gaps[:, :-1].copy()
    for back in (1, 2, 3):  # one pair can agree by luck, but not four
        below[:, back:] = np.fmax(below[:, back:], gaps[:, : -1 - back] / 2**back)
    return limits[:, 1:-1], np.maximum(2 * below, gaps[:, 1:] / 2) + 2.5 * noise[:, 1:-3]


def _contradicts(estimates: Floats, error: Floats) -> Flags:
    """Whether the error bars up to each rung have no value in common."""
    low = np.fmax.accumulate(estimates - 1.5 * error, axis=1)
    contradicts: Flags = low > np.fmin.accumulate(estimates + 1.5 * error, axis=1)
    return contradicts


def _update(slopes: Slopes, chosen: Flags, new: Slopes) -> None:
    for column, values in zip(slopes, new, strict=True):
        column[chosen] = values

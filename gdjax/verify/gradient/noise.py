"""Measure the rounding noise of a function from its values near a point."""

from collections.abc import Callable

import numpy as np

from gdjax.arrays import EPS, Floats

# Unevenly spaced, since even spacing can fall in step with the rounding and hide it.
OFFSETS = np.arange(9.0, 25.0) + np.random.default_rng(0).uniform(-0.3, 0.3, 16)
EPS32 = 2.0**-23
SMALLEST = 1e-9  # smaller parameters are moved as if they had this size, to expose a rounded 1 + x
# Relative moves: the first spans 50 floats, the usual last 200 float32s, the longest 2 bfloat16s.
FIRST, LAST, WIDEST = 1e-14, 2e-5, 2e-2
MOST_EXTRA = 30  # decades of shorter moves, for parameters below SMALLEST
LEVEL = 8  # noise grows less than this when the moves grow tenfold; a kink's trace grows more
SHAPE = 10  # a fourth difference this far above the seventh is f's shape, since noise has no order
BARELY = 1e-2  # a relative change of f that is too small to have exposed all of its rounding


def _differences(order: int) -> Floats:
    """Rows of unit length that send any polynomial of lower degree, at OFFSETS, to zero."""
    weights = np.eye(len(OFFSETS))
    for k in range(1, order + 1):
        weights = np.diff(weights, axis=0) / (OFFSETS[k:] - OFFSETS[:-k])[:, None]
    unit: Floats = weights / np.linalg.norm(weights, axis=1, keepdims=True)
    return unit


FOURTH, SEVENTH = _differences(4), _differences(7)


def measure_noise(sample: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Return the typical rounding error near x of k outputs: absolute and relative, as (2, k).

    `sample(move)` gives the values at x + t·move for t in OFFSETS, with shape (16, k).

    High differences cancel the smooth part of the values and leave the noise, and their median
    ignores a kink. Rounding to float32 shows only once the moves exceed its spacing, so the moves
    grow until the function's own shape shows: then the differences fall with their order.
    """
    size = np.maximum(np.abs(x), SMALLEST)
    direction = np.copysign(size, x) * np.random.default_rng(0).uniform(0.5, 1, len(x))
    tiniest = np.clip(np.abs(x).min(where=x != 0, initial=1) / SMALLEST, 10.0**-MOST_EXTRA, 1)
    spacing = FIRST * 10 ** np.floor(np.log10(tiniest))
    noise, before = np.zeros((2, 1)), np.full((2, 1), np.nan)
    live, stuck = np.ones(1, bool), np.zeros(1, bool)
    while live.any():
        values = sample(spacing * direction)
        changes = values - values[0]
        fourth, seventh = (np.median(np.abs(d @ changes), axis=0) for d in (FOURTH, SEVENTH))
        largest = np.abs(values).max(axis=0)
        smooth = fourth > np.fmax(SHAPE * (seventh + 3 * EPS * largest), 2 * before[0])
        level = np.where(smooth, seventh, fourth)
        now = np.nan_to_num([level, level / largest])
        live = live & np.isfinite(fourth)
        # Noise stays level from one probe to the next. Shape keeps growing, and kinks pass.
        noise = np.where(live & ~(now > LEVEL * before), np.fmin(before, now), noise)

        spacing *= 10
        reach = spacing * min(size.max(), 1)
        barely_moved = np.abs(changes).max(axis=0) < BARELY * np.abs(values[0])
        was_stuck, stuck = stuck, np.median(np.abs(np.diff(values, axis=0)), axis=0) == 0
        wanted = (spacing < LAST) | (barely_moved & (reach < LAST))
        live &= ~smooth & (wanted | ((stuck | was_stuck) & (reach < WIDEST)))
        before = now
    return 1.5 * noise  # from a median to a standard deviation

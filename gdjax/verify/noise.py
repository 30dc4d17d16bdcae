"""Measure the rounding noise of a function from its values near a point."""

from collections.abc import Callable

import numpy as np

from gdjax.verify.oracles import Floats

# Unevenly spaced, since even spacing can fall in step with the rounding and hide it.
OFFSETS = np.arange(1.0, 17.0) + np.random.default_rng(0).uniform(-0.3, 0.3, 16)
GROWTH = 10
# Smaller parameters are moved as if they had this size, to expose a rounded 1 + x.
SMALLEST = 1e-9


def _differences(order: int) -> Floats:
    """Rows of unit length that send any polynomial of lower degree, at OFFSETS, to zero."""
    weights = np.eye(len(OFFSETS))
    for k in range(1, order + 1):
        weights = np.diff(weights, axis=0) / (OFFSETS[k:] - OFFSETS[:-k])[:, None]
    unit: Floats = weights / np.linalg.norm(weights, axis=1, keepdims=True)
    return unit


FOURTH, SEVENTH = _differences(4), _differences(7)


def measure_noise(sample: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Return the typical rounding error, near x, of each of a function's k outputs.

    `sample(move)` gives the values at x + t·move for t in OFFSETS, with shape (16, k).

    High differences cancel the smooth part of the values and leave the noise, and their median
    ignores a kink. Rounding to float32 shows only once the moves exceed its spacing, so the moves
    grow until the function's own shape shows: then the differences fall with their order.
    """
    size = np.maximum(np.abs(x), SMALLEST)
    direction = np.copysign(size, x) * np.random.default_rng(0).uniform(0.5, 1, len(x))
    spacing = 1e-14 * np.clip(np.abs(x).min(where=x != 0, initial=1) / SMALLEST, 1e-30, 1)
    noise, before, live, stuck = (
        np.zeros(1),
        np.full(1, np.inf),
        np.ones(1, bool),
        np.zeros(1, bool),
    )
    while live.any():
        values = sample(spacing * direction)
        changes = values - values[0]
        fourth, seventh = (np.median(np.abs(d @ changes), axis=0) for d in (FOURTH, SEVENTH))
        live = live & np.isfinite(fourth)
        noise = np.where(live, np.minimum(before, fourth), noise)  # noise lasts; kinks pass
        smooth = (fourth > 8 * seventh) & (fourth > 30 * np.where(before < np.inf, before, 0))
        noise = np.where(live & smooth & (before == np.inf), seventh, noise)

        spacing *= GROWTH
        reach = spacing * min(size.max(), 1)
        barely_moved = np.abs(changes).max(axis=0) < 1e-2 * np.abs(values[0])
        was_stuck, stuck = stuck, np.median(np.abs(np.diff(values, axis=0)), axis=0) == 0
        wanted = (spacing < 2e-5) | (barely_moved & (reach < 2e-5))
        live &= ~smooth & (wanted | ((stuck | was_stuck) & (reach < 2e-2)))
        before = fourth
    return 1.5 * noise  # from a median to a standard deviation

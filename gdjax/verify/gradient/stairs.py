"""Look for rounding that explains a disagreement.

Where terms cancel, as in (1e17 + x) − 1e17, f climbs in stairs, and short steps measure only one
tread. A stair is a jump of f towards the claimed tangent, after a smooth tread.
"""

from typing import NamedTuple

import numpy as np

from gdjax.arrays import Floats
from gdjax.verify.gradient.differences import LONGEST, RATIO
from gdjax.verify.gradient.judge import Findings
from gdjax.verify.gradient.noise import FOURTH, OFFSETS

STAIR, STAIR_SHARE = 8, 1e-3  # a stair exceeds the noise, and this share of what it must explain
NARROW = 1e-3  # stairs that are shorter, relative to x, are plain rounding and cast no doubt
TREAD = 1e-6  # the relative spacing of samples before a stair: more than float32's
BISECTIONS = 45  # after which a continuous f has no rise left that could pass for a stair
PIECES, DEGREE = 16, 9  # into which a walk cuts each stretch, and of the curve through their rises
STRIDE = 1.5  # each stretch of a walk ends this many times as far from x as it starts
FARTHEST = 1e6  # the end of a walk, relative to x: it reaches the stairs of a term of 1e22
SAME_FACTOR = 1e-3  # a gradient that keeps its ratio to the truth this well has a wrong factor


class Stair(NamedTuple):
    edge: float  # the step at which the tread ends
    height: float


def find_stairs(findings: Findings, i: int, walk: bool) -> bool:
    """Whether line i has a stair. If so, it counts as noise from now on in each faulty output."""
    differences, line = findings.differences, findings.lines[[i]]
    (output,) = line.outputs
    stair = _leaving_tangent(findings, i) or (_on_a_walk(findings, i) if walk else None)
    if stair is None or not stair.height > STAIR * differences.noise[output]:
        return False
    # Plain noise grows with the step, and can jump too. But then the tread is as rough.
    tread = _changes(findings, i, stair.edge * (1 - TREAD * OFFSETS))
    rough = abs(FOURTH @ tread).mean() + differences.epsilon[output] * abs(tread).max()
    if not stair.height > 2 * STAIR * rough:
        return False
    faulty = findings.lines.outputs[findings.wrong]
    differences.noise[faulty] = differences.noise[faulty].clip(2 * stair.height)
    differences.stairs[faulty] |= stair.height > NARROW * abs(findings.claimed[i]) * line.sizes[0]
    return True


def _changes(findings: Findings, i: int, steps: Floats) -> Floats:
    changes: Floats = findings.differences.changes(findings.lines[[i]], steps[None])[0]
    return changes


def _leaving_tangent(findings: Findings, i: int) -> Stair | None:
    """Find where f first leaves the measured tangent, and bisect."""
    measured, lines = findings.estimates.value[i], findings.lines
    gap = findings.claimed[i] - measured

    def rise(step: float) -> float:
        """f's departure from the measured tangent, with the even powers cancelled."""
        up, down = _changes(findings, i, np.array([step, -step]))
        return float(((up - down) / 2 - measured * step) * np.sign(gap))

    def on_tread(step: float) -> bool:
        return bool(abs(rise(step)) < abs(gap) * step / 4)

    low = high = findings.estimates.step[i]
    longest = LONGEST * max(lines.sizes[i], 1)
    while high < longest and on_tread(high):
        low, high = high, high * RATIO**2
    least = max(STAIR * findings.differences.noise[lines.outputs[i]], STAIR_SHARE * abs(gap) * high)
    for _ in range(BISECTIONS):
        if not (height := rise(high) - rise(low)) > least:
            return None
        middle = (low + high) / 2
        low, high = (middle, high) if on_tread(middle) else (low, middle)
    return Stair(low, height)


def _on_a_walk(findings: Findings, i: int) -> Stair | None:
    """Walk away from zero for as long as the gap lasts, and look for a jump that makes it up.

    This finds stairs beyond the curves of another term, as in ((x + 1e17) − 1e17) + sin x.
    """
    line, step = findings.lines[[i]], findings.estimates.step[i]
    ratio = findings.estimates.value[i] / findings.claimed[i]
    gap, size = findings.claimed[i] - findings.estimates.value[i], line.sizes[0]
    far = np.copysign(step, line.x[line.positions[0]])
    while abs(far) < FARTHEST * max(size, 1):
        near, far = far, far * STRIDE
        if stair := _jump(findings, i, near, far, gap * near / 4):
            return stair
        claimed = findings.derivative.along(line, line.points([0], np.array([far]))[0])[0]
        measured = findings.differences.estimate_at(line, step, far)[0]
        same_factor = abs(measured - ratio * claimed) < SAME_FACTOR * abs(claimed - measured)
        if not (claimed - measured) / gap > 1 / 2 or (same_factor and abs(far) > size):
            break
    return None


def _jump(findings: Findings, i: int, near: float, far: float, least: float) -> Stair | None:
    """A jump of f between two steps, of the sign of `least` and larger."""
    powers = np.vander(np.linspace(-1, 1, PIECES), DEGREE + 1)
    residual_maker = np.eye(PIECES) - powers @ np.linalg.pinv(powers)
    for _ in range(BISECTIONS // 4):
        steps = np.linspace(near, far, PIECES + 1)
        rises = np.diff(_changes(findings, i, steps)) * np.sign(least)
        # The piece that stands out most from a smooth curve, and its gap from the others' curve.
        residuals, freedom = residual_maker @ rises, np.diag(residual_maker)
        piece = (residuals / np.sqrt(freedom)).argmax()
        if not (height := residuals[piece] / freedom[piece]) > abs(least):
            return None
        near, far = steps[piece], steps[piece + 1]
    return Stair(near, height)

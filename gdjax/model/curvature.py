"""The expected Hessian of a loss whose curvature depends on the noise, as Huber's does.

With ψ the loss's derivative, standard errors need E[ψ′]. When the noise is far above Huber's δ,
only the few rows that the fit passes through have any ψ′, and they say nothing of its mean. Each
row's ψ′ is then replaced by (ψ(h + b) − ψ(h − b)) / 2b, over a window b that follows the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Array, Floats, matmul, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.design.design import Design, combine
from gdjax.linalg.double_double import Precise, rounded
from gdjax.solvers.evaluate import differentiate
from gdjax.solvers.gram import root_weights
from gdjax.solvers.problem import LossSums, Minimum

STEADY = 1e-6  # the relative change of curvature with y that is put down to rounding
WINDOW = 2.0  # it holds this times m^⅔ rows, which is Hall and Sheather's rule for a median
WIDEST = 0.7  # the greatest share of the rows in a window, so that it stays out of the tails
NEAR_ENOUGH = 0.1  # the relative error allowed in that share
MOST_PASSES = 20  # in search of the window; doubling strides cover any float64 in fewer
PLENTY = 200  # curved rows for each term, which give a Hessian to a few per cent
CAUTION = 3.0  # a matrix within this many times its squared sampling error of a target is noise


class Curvature(NamedTuple):
    """The mean loss has the expected Hessian mean · shape, in whitened coordinates."""

    mean: float
    shape: Floats  # (r, r), about the identity if all rows have the same noise


class _Sums(NamedTuple):
    """Over rows with whitened columns a, weight w and curvature c."""

    total: Array  # Σwc
    squares: Array  # Σwc²
    hessian: Array  # Σwc·aaᵀ
    moments: Array  # (2, 2), of the products of wc‖a‖² and w‖a‖², for its sampling error


def is_steady(sums: LossSums) -> bool:
    """Whether the Hessian is the same for any noise, as for a squared or a logistic loss."""
    return bool(sums.curvature_change <= STEADY * sums.curvature)


def shrunk(estimate: Floats, target: Floats, noise: float) -> Floats:
    """Keep only as much of estimate − target as stands out from its squared sampling error."""
    distance = np.square(estimate - target).sum()
    if distance <= CAUTION * noise or not distance:
        return target
    return np.asarray(estimate + CAUTION * noise / distance * (target - estimate))


def expected_curvature(minimum: Minimum, sums: LossSums) -> Curvature | None:
    """None if the loss does not curve upwards on average, in any window."""
    rank, rows = minimum.problem.whitening.rank, sums.weight**2 / sums.weight_squared
    wanted = min(WIDEST, (WINDOW * rows ** (2 / 3) + rank) / rows)

    def curved_share(total: Array, squares: Array) -> float:
        """The share of the rows that hold the curvature, were it equal among them."""
        return float(total**2 / squares / sums.weight) if total > 0 else 0.0

    share = curved_share(sums.curvature, sums.curvature_squared)
    if share >= wanted and share * rows >= PLENTY * rank and minimum.hessian is not None:
        mean = sums.curvature / sums.weight
        shape = minimum.hessian / mean
    else:
        found = _in_window(minimum, None) if share >= wanted else _search(minimum, sums, wanted)
        if not (share := curved_share(found.total, found.squares)):
            return None
        mean = float(found.total / sums.weight)
        centring = np.array([1, -mean]) / found.total
        noise = float(centring @ found.moments @ centring)
        shape = shrunk(np.asarray(found.hessian / found.total), np.eye(rank), noise)
    if not np.linalg.eigvalsh(shape)[0] > 0:
        shape = np.eye(rank)
    # Huber's correction for small samples: the fit draws `rank` rows into the curved part.
    return Curvature(mean / (1 + rank / rows * (1 / share - 1)), shape)


def _search(minimum: Minimum, sums: LossSums, share: float) -> _Sums:
    """The window over which ψ rises by `share` of its range, so that it holds that many rows."""
    goal = share * math.sqrt(sums.score_squared * sums.weight)
    width = share * math.sqrt(sums.missed_squared / sums.weight)
    narrow, wide, stride = 0.0, math.inf, 1.0
    best, least_miss = None, math.inf
    for _ in range(MOST_PASSES):
        found = _in_window(minimum, width)
        reached = float(found.total * width / goal)
        miss = abs(math.log(reached)) if reached > 0 else math.inf
        if best is None or miss < least_miss:
            best, least_miss = found, miss
        if miss < NEAR_ENOUGH:
            break
        # If the loss is not convex, ψ falls again, and too wide a window also reaches too little.
        if reached < 1 and (found is best or wide < math.inf) and reached > 0:
            narrow = width
        else:
            wide = width
        if narrow and wide < math.inf:
            width = math.sqrt(narrow) * math.sqrt(wide)
        else:
            width *= math.exp(stride * min(miss, 1) * (1 if narrow else -1))
            stride *= 2
        if wide < narrow * (1 + NEAR_ENOUGH):
            break
    assert best is not None
    return best


def _in_window(minimum: Minimum, width: float | None) -> _Sums:
    problem, whitening = minimum.problem, minimum.problem.whitening
    window = None if width is None else np.asarray(width)
    arguments = problem.design, minimum.end.beta, whitening.whitener, window
    return problem.dataset.exact.reduce(
        _curvature_sums, *arguments, loss=problem.loss, slices=whitening.slices
    )


def _curvature_sums(
    block: Block,
    design: Design,
    beta: Precise,
    whitener: Precise,
    width: Array | None,
    *,
    loss: Loss,
    slices: int,
) -> _Sums:
    block = design.weighed(block)
    terms, weights = design.expand(block.X, slices > 0), root_weights(block) ** 2
    h, columns = (rounded(combine(terms, each, slices)) for each in (beta, whitener))
    if width is None:
        curvatures = differentiate(h[0], block, np.zeros(()), loss, True).curvatures
    else:
        above, below = (
            differentiate(h[0] + move, block, np.zeros(()), loss, False).scores
            for move in (width, -width)
        )
        curvatures = (above - below) / (2 * width)
    xp = namespace(columns)
    sizes = xp.stack([curvatures, weights]) * (columns**2).sum(axis=0)[None]
    return _Sums(
        curvatures.sum(),
        (curvatures**2 / xp.where(weights > 0, weights, 1)).sum(),
        matmul(columns * curvatures[None], columns.T),
        matmul(sizes, sizes.T),
    )

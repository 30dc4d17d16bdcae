"""The expected Hessian of a loss whose curvature depends on the noise, as Huber's does.

With ψ the loss's derivative, standard errors need E[ψ′]. When the noise is far above Huber's δ,
only the few rows that the fit passes through have any ψ′, and they say nothing of its mean. Each
row's ψ′ is then replaced by (ψ(h + b) − ψ(h − b)) / 2b, over a window b that follows the noise.
"""

import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from gdjax.arrays import Array, Floats, matmul, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.design.scaling import SURVEY_ROWS
from gdjax.linalg.double_double import Precise, rounded
from gdjax.solvers.evaluate import CELLS, differentiate
from gdjax.solvers.gram import root_weights
from gdjax.solvers.problem import LossSums, Minimum
from gdjax.solvers.problem import curved_share as curved_share

Found = TypeVar("Found")

STEADY = 1e-6  # the relative change of curvature with y that is put down to rounding
WINDOW = 2.0  # it holds this times m^⅔ rows, which is Hall and Sheather's rule for a median
LEAST_KEPT = 1 / 3  # of a curvature, when that of the rows drawn in by the fit is taken out
WIDEST = 0.5  # the greatest share of the rows in a window, so that it stays out of the tails
NEAR_ENOUGH = 0.1  # the relative error allowed in that share
MOST_PASSES = 20  # in search of the window
LONGEST_STRIDE = 16  # in the logarithm of its width, so that it cannot overflow
PLENTY = 200  # curved rows for each term, which give a Hessian to a few per cent
CAUTION = 3.0  # times its squared sampling error: a Hessian's shape within this is noise
BINS, OCTAVES = 8, 512  # for each doubling of a residual's size, and the doublings each side of 1
TIED = 1e-7  # of a typical residual: a row this near to a quantile lies on it
MOST_OF_SIDE = 0.75  # of the rows on one side of a quantile, for a window to hold
TYPICAL = 0.99  # the share of the rows that a typical residual is the mean of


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
    return bool(sums.curvature_change < STEADY * sums.curvature)


class Window(NamedTuple):
    """The share of the rows that a window should hold."""

    sums: LossSums
    rows: float  # their effective number
    drawn: float  # the share that the fit draws to a residual of 0
    wanted: float
    width: Any = None  # above the fit and below it, if the residuals give them; 0 if none will do

    @staticmethod
    def of(sums: LossSums, rank: int) -> "Window":
        rows = sums.weight**2 / sums.weight_squared
        drawn = rank / max(rows, rank + 1)
        return Window(
            sums, rows, drawn, drawn + (1 - drawn) * min(WIDEST, WINDOW * rows ** (-1 / 3))
        )

    def placed(self, dataset: Dataset, design: Design, beta: Precise, loss: Loss) -> "Window":
        """For a quantile, one pass over the residuals gives the width. Other losses search for it.

        It holds as many rows above the fit as below, besides those that are tied with it, as they
        are where y is discrete.
        """
        if not (loss.kinked and loss.parameter):
            return self
        if (tail := min(loss.parameter, 1 - loss.parameter)) < self.drawn:
            return self._replace(width=0.0)  # the fit passes through more rows than lie beyond it
        shares = _residual_sizes(dataset, design, beta) / self.sums.weight
        ends, both = 2 ** (np.arange(1, shares.shape[1] + 1) / BINS - OCTAVES), shares.sum(axis=0)
        typical = (both * ends)[: np.searchsorted(both.cumsum(), TYPICAL) + 1].sum()
        y = dataset.sample(SURVEY_ROWS).y.astype(float)  # its spread resists many outliers
        apart = ends > TIED * min(typical, np.median(abs(y - np.median(y))) or typical)
        within = (shares * apart).cumsum(axis=1)
        each_side = within[:, -1].sum() * min(WIDEST, _hall_sheather(tail, self.rows)) / 2
        reached = within >= np.minimum(each_side, MOST_OF_SIDE * within[:, -1:])
        return self._replace(width=ends[(reached & apart).argmax(axis=1)])

    @property
    def natural(self) -> float:
        """The share that has curvature with no window."""
        return self.sums.curved_share

    def without_drawn(self, curvature: Floats, share: float) -> Floats:
        """Relative to the mean. For the mean itself, this is Huber's small-sample correction."""
        rest = (curvature - self.drawn / share) / (1 - self.drawn)
        return np.asarray(np.maximum(rest, LEAST_KEPT * curvature))

    def search(self, sums_in: Callable[[float | None], Found]) -> Found:
        """`sums_in(width)` is a pass, whose result has `total` and `squares` as `_Sums` does."""
        if self.width is not None:
            return sums_in(self.width if np.any(self.width) else None)
        if self.natural >= self.wanted:
            return sums_in(None)
        return _search(sums_in, self.sums, self.wanted, self.drawn)


def _hall_sheather(q: float, rows: float) -> float:
    """The share of the rows whose spacing best gives the density at a quantile, for 95% cover."""
    normal = NormalDist()
    z, reach = normal.inv_cdf(q), normal.inv_cdf(0.975)
    return 2 * math.cbrt(1.5 * (reach * normal.pdf(z)) ** 2 / (2 * z**2 + 1) / rows)


def _residual_sizes(dataset: Dataset, design: Design, beta: Precise) -> Floats:
    """The weight of the rows in each bin of log |y − h|, above the fit and below it: (2, bins)."""

    def of_block(block: Block) -> Floats:
        block = design.weighed(block)
        r, count = block.y[:, 0] - design.values(block.X, beta, 0)[0], 2 * BINS * OCTAVES
        bins = (BINS * (np.log2(abs(r)) + OCTAVES)).clip(0, count - 1).astype(int)
        found = np.bincount(np.where(r < 0, bins + count, bins), block.weights, 2 * count)
        return found.reshape(2, count).astype(float)

    return dataset.total(dataset.scan(of_block, CELLS))


def expected_curvature(minimum: Minimum, sums: LossSums) -> Curvature | None:
    """None if the loss does not curve upwards on average, in any window."""
    problem, rank = minimum.problem, minimum.problem.whitening.rank
    window = Window.of(sums, rank)
    window = window.placed(problem.dataset, problem.design, minimum.end.beta, problem.loss)
    share, rows, without_drawn = window.natural, window.rows, window.without_drawn
    if share >= window.wanted and share * rows >= PLENTY * rank and minimum.hessian is not None:
        mean, noise = float(sums.curvature / sums.weight), 0.0
        hessian = minimum.hessian
    else:
        found = window.search(partial(_in_window, minimum))
        if not (share := curved_share(found.total, found.squares, sums.weight)):
            return None
        mean, hessian = float(found.total / sums.weight), np.asarray(found.hessian / sums.weight)
        centring = np.array([1, -mean]) / found.total
        noise = max(float(centring @ found.moments @ centring), 0)  # rounding can go below 0

    # Keep only as much shape as stands out from noise. One with no curvature gets a row's worth.
    values, vectors = np.linalg.eigh(hessian / mean)
    distance = np.square(values - 1).sum()
    noise *= 1 if problem.loss.kinked else CAUTION  # quantiles are for noise that varies with x
    kept = 1 - noise / distance if distance > noise else 0
    level = without_drawn(np.ones(1), share)
    values = without_drawn(np.where(values > STEADY, values, 1 / rows), share) / level
    return Curvature(mean * float(level[0]), vectors * values**kept @ vectors.T)


def _search(sums_in: Callable[[float], Found], sums: LossSums, share: float, drawn: float) -> Found:
    """The window over which ψ rises by `share` of its range, so that it holds that many rows."""
    # A drawn row's ψ lies anywhere in the range, so its mean square is a third of the others'.
    goal = share * math.sqrt(sums.score_squared * sums.weight / (1 - 2 * drawn / 3))
    width = share * math.sqrt(sums.missed_squared / sums.weight)
    narrow, wide, stride, passed_goal = 0.0, math.inf, 1.0, False
    best, least_miss = width, math.inf
    for _ in range(MOST_PASSES):
        found: Any = sums_in(width)
        reached = float(found.total * width / goal)
        beyond_drawn = curved_share(found.total, found.squares, sums.weight) - drawn
        if reached > 1 / 2 and beyond_drawn < (share - drawn) / 4:
            reached = 1 / 2  # with few rows to spare, the drawn rows alone may reach the goal
        miss = abs(math.log(reached)) if reached > 0 else math.inf
        if miss < NEAR_ENOUGH:
            return cast(Found, found)
        if miss <= least_miss and reached > 0:
            best, least_miss = width, miss
        # If the loss is not convex, ψ falls again, and too wide a window also reaches too little.
        if 0 < reached < 1 and (width == best or wide < math.inf):
            narrow = width
        else:
            wide = width
        passed_goal |= reached > 1
        if wide < narrow * (1 + NEAR_ENOUGH):
            break
        if narrow and wide < math.inf:
            width = math.sqrt(narrow) * math.sqrt(wide)
        else:
            width *= math.exp(min(stride * min(miss, 1), LONGEST_STRIDE) * (1 if narrow else -1))
            stride *= 2
    # Where ψ never rises enough, its greatest rise is where it has levelled off: stay inside that.
    return sums_in(best if passed_goal else best / 2)


def _in_window(minimum: Minimum, width: float | None) -> _Sums:
    problem, whitening = minimum.problem, minimum.problem.whitening
    window = None if width is None else np.asarray(width)
    arguments = problem.design, minimum.end.beta, whitening.whitener, window
    return problem.dataset.exact.reduce(
        _curvature_sums, *arguments, loss=problem.loss, slices=whitening.slices
    )


def in_window(h: Array, block: Block, loss: Loss, width: Array | float | None) -> Any:
    """Each row's weighted curvature, averaged over h ± width. Each side may have its own."""
    if width is None:
        return differentiate(h, block, np.zeros(()), loss, True).curvatures
    up, down = namespace(h).broadcast_to(width, (2,))
    above, below = (
        differentiate(h + move, block, np.zeros(()), loss, False).scores for move in (up, -down)
    )
    return (above - below) / (up + down)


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
    curvatures = in_window(h[0], block, loss, width)
    xp = namespace(columns)
    sizes = xp.stack([curvatures, weights]) * (columns**2).sum(axis=0)[None]
    return _Sums(
        curvatures.sum(),
        (curvatures**2 / xp.where(weights > 0, weights, 1)).sum(),
        matmul(columns * curvatures[None], columns.T),
        matmul(sizes, sizes.T),
    )

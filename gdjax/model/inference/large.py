"""Estimating the covariance of many terms, with the rows compact and the Hessian an arrow."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.core import losses
from gdjax.design.matrix import Products
from gdjax.linalg.arrow import Arrow
from gdjax.model.inference import curvature, sandwich
from gdjax.model.inference.arrow import ArrowCovariance
from gdjax.model.inference.covariance import marking_conservative
from gdjax.model.inference.kinds import HAC, Kind, for_rows, lags_of, name_of
from gdjax.model.inference.large_sandwich import Passes, Rows, Sandwich
from gdjax.solvers.large.minimum import Landing
from gdjax.solvers.problem import LossSums, observations

MOST_TESTED = 512  # terms, for Wald's F with robust errors, which needs their whole matrix


def large_covariance(landing: Landing, kind: Kind) -> ArrowCovariance | None:
    """At the minimum of a cost with no penalty. None if the rows are too few to estimate it."""
    problem, design, loss = landing.problem, landing.problem.design, landing.problem.wanted.loss
    rank, sums = landing.gram.rank, landing.end.details
    count = observations(loss, design, int(problem.sums.rows), problem.weight)
    if not sandwich.can_estimate(loss, kind, count, rank):
        return None
    kind = for_rows(kind, int(problem.sums.rows))
    judge = bread = landing.gram
    estimated_as, curved = (
        kind,
        not loss.quadratic and (loss.likelihood or curvature.is_steady(sums)),
    )
    if loss.quadratic:
        variance = sums / (count - rank)
    elif curved:
        judge = bread = _hessian(landing, kind == "classical").factor(landing.free)
        variance = np.array([sums.variance(loss, design.weight_scale, rank)])
    elif expected := _expected_hessian(landing, sums):
        bread = expected.factor(landing.free)
        variance = np.array(
            [sums.score_squared / sums.weight / (count - rank) / expected.diagonal[0]]
        )
        if kind == "classical" and not math.isclose(sums.weight**2 / sums.weight_squared, count):
            estimated_as = "HC2"  # a bounded score does not shrink as its weight grows
    else:
        return None
    if bread.rank < rank:
        return None

    found, passes = Sandwich(), Passes(landing, bool(curved), judge, bread)
    if isinstance(estimated_as, HAC):
        found = passes.by_neighbours(estimated_as.lags or 0)
    elif estimated_as == "clustered":
        found = passes.by_clusters(count)
    elif estimated_as != "classical":
        found = passes.by_rows(estimated_as, count)
    robust, lost, overlap, clusters = found
    at, scales = problem.slots, np.ones(len(robust)) if robust else np.sqrt(variance)
    known = ArrowCovariance(
        name_of(kind),
        count - rank if kind == "classical" and not loss.likelihood else math.inf,
        landing.identified[at][design.first :],
        _wald(landing, variance, found),
        min(clusters) - 1.0 if clusters else count - rank,
        design,
        bread.inverse[at],
        bread.axes[at],
        scales * design.targets.scale,
        tuple(form.take(at) for form in robust),
        lost and lost.take(at),
        tuple(form.take(at) for form in overlap) or None,
        clusters=clusters,
        lags=lags_of(kind),
    )
    return marking_conservative(known)


def _hessian(landing: Landing, classical: bool) -> Any:
    """The expected one for classical errors, and for a Tweedie loss that is not convex."""
    problem, loss = landing.problem, landing.problem.wanted.loss
    if not (loss.dispersion and (classical or (loss.parameter or 2) > 2)):
        return landing.end.curvature
    found, rows = problem.passes.derivatives(landing.beta, np.zeros(()), losses.expected(loss))
    return problem.passes.hessian(found.products, problem.weight, rows)


def _wald(landing: Landing, variance: Floats, found: Sandwich) -> Floats:
    from scipy.sparse import eye_array

    robust, lost, overlap, _ = found
    problem, beta, gram = landing.problem, landing.beta, landing.problem.gram
    slopes, f_value = landing.gram.rank - problem.design.intercept, np.full(len(variance), np.nan)
    if not problem.wanted.loss.quadratic or lost or (robust and slopes > MOST_TESTED):
        return f_value
    assert isinstance(gram, Arrow)
    turned = gram @ beta
    if not robust:
        explained = (beta * turned).sum(axis=0) - problem.design.intercept * turned[0] ** 2
        return np.asarray(explained / variance / slopes)
    tested = np.flatnonzero(landing.free)[int(problem.design.intercept) :]
    spanning = landing.gram.solve(turned)[tested]  # the same fit, by the free columns alone
    rows, axes = eye_array(len(beta), format="csr")[tested], landing.gram.axes
    for j, form in enumerate(robust):
        matrix = form.between(rows, axes) - (overlap[j].between(rows, axes) if overlap else 0)
        sizes = np.sqrt(abs(matrix.diagonal())).clip(np.finfo(float).tiny)
        f_value[j] = sandwich.wald(spanning[:, j] / sizes, matrix / sizes / sizes[:, None])
    return f_value


class _Window(NamedTuple):
    total: Array  # Σwc, of the rows' curvatures c
    squares: Array  # Σwc²
    products: Products


def _expected_hessian(landing: Landing, sums: LossSums) -> Arrow | None:
    """For a loss such as Huber's. Few curved rows for each term say little of its shape."""
    problem, gram = landing.problem, landing.problem.gram
    passes = Passes(landing, False, landing.gram, landing.gram)

    def in_window(width: float | None, rows: Rows) -> _Window:
        found = curvature.in_window(rows.h[0], rows.block, problem.wanted.loss, width)
        return _Window(found.sum(), (found**2 / rows.curvatures).sum(), rows.matrix.sandwich(found))

    fitted = problem.passes.dataset, problem.design, landing.beta[problem.slots]
    window = curvature.Window.of(sums, landing.gram.rank).placed(*fitted, problem.wanted.loss)
    found = window.search(lambda width: passes.total(partial(in_window, width)))
    if not (share := curvature.curved_share(found.total, found.squares, sums.weight)):
        return None
    curved_rows = share * window.rows / landing.gram.rank
    kept, mean = curved_rows / (curved_rows + curvature.PLENTY), found.total / sums.weight
    level, own = window.without_drawn(np.ones(1), share)[0], passes.arrow(found.products)
    assert isinstance(gram, Arrow)
    parts = ((own.diagonal, gram.diagonal), (own.side, gram.side))
    diagonal, side = (level * (kept * a + (1 - kept) * mean * b) for a, b in parts)
    return Arrow(diagonal, side, gram.border)

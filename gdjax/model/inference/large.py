"""Estimating the covariance of many terms, with the rows compact and the Hessian an arrow."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.data.block import Block
from gdjax.data.compact import SciPyMatrix, Sparse
from gdjax.design.matrix import DesignMatrix, Products
from gdjax.linalg.arrow import Arrow, ArrowFactor
from gdjax.model.inference import curvature, sandwich
from gdjax.model.inference.arrow import ArrowCovariance, Form, inverse_hessian
from gdjax.solvers.evaluate import CELLS, differentiate
from gdjax.solvers.large.minimum import Landing
from gdjax.solvers.large.passes import row_weights
from gdjax.solvers.large.problem import SUM_ROUNDING
from gdjax.solvers.problem import LossSums, observations

Sums = TypeVar("Sums")

MOST_TESTED = 512  # terms, for Wald's F with robust errors, which needs their whole matrix
FITTED = 1e-3  # of a typical score: a row with a larger one cannot have leverage 1
EXACT_FIT = 1e-12  # of y's mean square, for a typical score where there is no noise


class _Rows(NamedTuple):
    block: Block
    matrix: DesignMatrix
    h: Floats  # (k, b)
    scores: Floats  # each row's weighted first derivative, (k, b)
    curvatures: Floats  # its weight in the Hessian that leverages are judged by, (b,)


def large_covariance(landing: Landing, kind: str) -> ArrowCovariance | None:
    """At the minimum of a cost with no penalty. None if the rows are too few to estimate it."""
    problem, design, loss = landing.problem, landing.problem.design, landing.problem.wanted.loss
    rank, sums = landing.gram.rank, landing.end.details
    count = observations(loss, design, int(problem.sums.rows), problem.weight)
    if not sandwich.can_estimate(loss, kind, count, rank):
        return None
    judge = bread = landing.gram
    estimated_as, curved = (
        kind,
        not loss.quadratic and (loss.likelihood or curvature.is_steady(sums)),
    )
    if loss.quadratic:
        variance = sums / (count - rank)
    elif curved:
        judge = bread = landing.end.curvature.factor(landing.free)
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

    robust: tuple[Form, ...] = ()
    lost, freedom = None, count - rank
    passes = _Passes(landing, bool(curved), judge, bread)
    if estimated_as == "clustered":
        robust, lost, freedom = passes.by_clusters(count)
    elif estimated_as != "classical":
        robust, lost = passes.by_rows(estimated_as, count)
    at, scales = problem.slots, np.ones(len(robust)) if robust else np.sqrt(variance)
    return ArrowCovariance(
        kind,
        count - rank if kind == "classical" and not loss.likelihood else math.inf,
        landing.identified[at][design.first :],
        _wald(landing, variance, robust, lost),
        freedom,
        design,
        bread.inverse[at],
        bread.axes[at],
        scales * design.targets.scale,
        tuple(form.take(at) for form in robust),
        lost and lost.take(at),
    )


def _wald(
    landing: Landing, variance: Floats, robust: tuple[Form, ...], lost: Form | None
) -> Floats:
    from scipy.sparse import eye_array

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
    for j, form in enumerate(robust):
        matrix = form.between(eye_array(len(beta), format="csr")[tested], landing.gram.axes)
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
    passes = _Passes(landing, False, landing.gram, landing.gram)

    def in_window(width: float | None, rows: _Rows) -> _Window:
        found = curvature.in_window(rows.h[0], rows.block, problem.wanted.loss, width)
        return _Window(found.sum(), (found**2 / rows.curvatures).sum(), rows.matrix.sandwich(found))

    window = curvature.Window.of(sums, landing.gram.rank)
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


class _Passes(NamedTuple):
    landing: Landing
    curved: bool  # whether leverages are by the loss's Hessian, or by the weights alone
    judge: ArrowFactor  # of that matrix
    bread: ArrowFactor  # of the Hessian

    def _rows(self, block: Block) -> _Rows:
        design, loss = self.landing.problem.design, self.landing.problem.wanted.loss
        block = design.weighed(block)
        matrix, weights = design.matrix(block.X), row_weights(block)
        h = matrix.matvec(self.landing.beta)
        if loss.quadratic:
            return _Rows(
                block, matrix, h, (h - design.targets.apply(block.y, False)) * weights, weights
            )
        _, scores, curvatures = map(
            np.asarray, differentiate(h[0], block, np.zeros(()), loss, self.curved)
        )
        return _Rows(block, matrix, h, scores[None], curvatures if self.curved else weights)

    def total(self, work: Callable[[_Rows], Sums]) -> Sums:
        dataset = self.landing.problem.passes.dataset
        return dataset.total(dataset.scan(lambda block: work(self._rows(block)), CELLS))

    def arrow(self, sums: Products) -> Arrow:
        problem = self.landing.problem
        mean = problem.passes.hessian(sums, problem.weight, problem.passes.dataset)
        assert isinstance(mean, Arrow)
        return mean

    @property
    def rounding(self) -> float:
        """Of anything whitened by the judge."""
        hessian = self.landing.end.curvature if self.curved else self.landing.problem.gram
        return float(SUM_ROUNDING * hessian.diagonal @ self.judge.variances)

    def _sandwiched(self, root: SciPyMatrix, turned: Floats) -> Form:
        """H⁻¹·M·H⁻¹, from M·V and a matrix whose square is M within the spine."""
        inverse, axes = self.bread.inverse[:, None], self.bread.axes
        sparse = root.multiply(inverse).tocsr()
        sparse.eliminate_zeros()
        return Form(sparse, inverse * turned + axes @ (axes.T @ turned) / 2)

    def _around(self, meat: Arrow, factor: float) -> Form:
        root = inverse_hessian(meat.diagonal * factor).sparse
        return self._sandwiched(root, meat @ self.bread.axes * factor)

    def by_rows(self, kind: str, count: float) -> tuple[tuple[Form, ...], Form | None]:
        problem, judge, power = self.landing.problem, self.judge, sandwich.LEVERAGE_POWERS[kind]
        design, loss, details = problem.design, problem.wanted.loss, self.landing.end.details
        typical, whitened = 1.0, inverse_hessian(judge.inverse)
        if loss.quadratic:
            typical = math.sqrt(details[0] + EXACT_FIT * problem.sums.squares[0] / problem.weight)
        elif not loss.likelihood:
            typical = math.sqrt(details.score_squared / details.weight)
        error = max(self.rounding, sandwich.leverage_error(self.curved))

        def sums(rows: _Rows) -> list[Products]:
            block, matrix, _, scores, curvatures = rows
            needed = (abs(scores[0]) <= FITTED * typical * row_weights(block)) | bool(power)
            lengths = np.zeros(len(needed))
            if needed.any():
                chosen = design.matrix(block.X[needed]).as_scipy()
                lengths[needed] = whitened.along(chosen, judge.axes)
            shares = curvatures / problem.weight
            scores, alone = sandwich.by_leverage(
                scores, shares, lengths, block, design, loss, power, error
            )
            return [matrix.sandwich(each) for each in (alone * problem.weight, *scores**2)]

        alone, *meats = map(self.arrow, self.total(sums))
        factor = (count / (count - judge.rank) if kind == "HC1" else 1) / problem.weight
        lost = self._around(alone, 1) if alone.diagonal.any() else None
        return tuple(self._around(meat, factor) for meat in meats), lost

    def by_clusters(self, count: float) -> tuple[tuple[Form, ...], Form | None, float]:
        from scipy.sparse import csc_array

        problem, dataset = self.landing.problem, self.landing.problem.passes.dataset
        marks = sandwich.cluster_marks(dataset)
        totals: list[SciPyMatrix] = [0] * self.landing.beta.shape[1]

        def of_block(block: Block) -> tuple[list[SciPyMatrix], tuple[Array, Products, Products]]:
            block, matrix, _, scores, curvatures = self._rows(block)
            groups, columns = np.asarray(block.groups), matrix.as_scipy()
            places, shape = (groups, np.arange(len(groups) + 1)), (len(marks), len(groups))
            sums = [csc_array((score, *places), shape).tocsr() @ columns for score in scores]
            marked = (matrix.sandwich(curvatures * marks[groups] ** power) for power in (1, 2))
            return sums, (np.bincount(groups, minlength=len(marks)), *marked)  # type: ignore[return-value]

        def keeping_totals(found: tuple[list[SciPyMatrix], Sums]) -> Sums:
            totals[:] = [total + own for total, own in zip(totals, found[0], strict=True)]
            return found[1]

        rows, *marked = dataset.total(map(keeping_totals, dataset.scan(of_block, CELLS)))
        shares = dataset.gather(
            [Sparse.of(total) for total in totals if not isinstance(total, int)]
        )
        clusters = int(np.count_nonzero(rows))
        scale = (
            math.sqrt(sandwich.cluster_correction(clusters, count, self.judge.rank))
            / problem.weight
        )
        forms = []
        for own in zip(*filter(None, shares), strict=True):
            root: SciPyMatrix = sum(each.as_scipy(transposed=True) for each in own) * scale
            forms.append(self._sandwiched(root, root @ (root.T @ self.bread.axes)))
        lost, blind = self._within_one_cluster(*map(self.arrow, marked))
        if sandwich.too_few(clusters, self.judge.rank - blind):
            lost = inverse_hessian(self.bread.inverse)
        return tuple(forms), lost, clusters - 1.0

    def _within_one_cluster(self, once: Arrow, twice: Arrow) -> tuple[Form | None, int]:
        """The directions that marks only scale, as in `sandwich.by_clusters`, and their number.

        They are the null space of K₂ − K₁², where Kₙ is the whitened Hessian with the marks to the
        power n. It holds the levels that lie in one cluster, and a few other directions.
        """
        from scipy.sparse import csr_array, hstack

        inverse, axes = self.judge.inverse, self.judge.axes
        spine, r = np.flatnonzero(inverse), axes.shape[1]
        roots = np.sqrt(inverse[spine])[:, None]

        def whitened(marked: Arrow) -> tuple[Floats, Floats, Floats]:
            turned = marked @ axes
            return marked.diagonal[spine] * inverse[spine], roots * turned[spine], axes.T @ turned

        (mean, side, corner), (square, side_twice, corner_twice) = whitened(once), whitened(twice)
        mixed = square - mean**2 > sandwich.ONE_CLUSTER
        variances, side = (square - mean**2)[mixed, None], side[mixed]
        crossed = side_twice[mixed] - mean[mixed, None] * side - side @ corner
        # The other null vectors' parts in the spine lie in this span.
        basis = np.linalg.qr(np.hstack([side, crossed]) / variances)[0]
        side_in, crossed_in = basis.T @ side, basis.T @ crossed
        top = [basis.T @ (variances * basis) - side_in @ side_in.T, crossed_in]
        bottom = [crossed_in.T, corner_twice - side.T @ side - corner @ corner]
        values, vectors = np.linalg.eigh(np.block([top, bottom]))
        null = vectors[:, values < max(sandwich.ONE_CLUSTER, self.rounding)]
        directions = axes @ null[len(null) - r :]
        directions[spine[mixed]] += roots[mixed] * (basis @ null[: len(null) - r])
        levels = inverse_hessian(inverse).sparse[:, spine[~mixed]]
        blind = levels.shape[1] + null.shape[1]
        return Form(
            hstack([levels, csr_array(directions)], format="csr"), 0.0
        ) if blind else None, blind

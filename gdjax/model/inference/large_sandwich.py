"""Sandwich covariances of many terms, with the rows compact and the Hessian an arrow."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from gdjax.arrays import Floats
from gdjax.data.block import Block
from gdjax.data.compact import SciPyMatrix
from gdjax.design.matrix import DesignMatrix, Products
from gdjax.linalg.arrow import Arrow, ArrowFactor
from gdjax.model.inference import sandwich
from gdjax.model.inference.arrow import Form, inverse_hessian
from gdjax.model.inference.dependent import Scored, by_cluster, clustered, newey_west
from gdjax.solvers.evaluate import CELLS, differentiate
from gdjax.solvers.large.minimum import Landing
from gdjax.solvers.large.passes import row_weights
from gdjax.solvers.large.problem import SUM_ROUNDING

Sums = TypeVar("Sums")

FITTED = 1e-3  # of a typical score: a row with a larger one cannot have leverage 1
FEW_LEVELS = 2  # in a typical cluster
EXACT_FIT = 1e-12  # of y's mean square, for a typical score where there is no noise


class Sandwich(NamedTuple):
    """With fields as in `ArrowCovariance`."""

    robust: tuple[Form, ...] = ()
    lost: Form | None = None
    overlap: tuple[Form, ...] = ()
    clusters: tuple[int, ...] = ()


class Rows(NamedTuple):
    block: Block
    matrix: DesignMatrix
    h: Floats  # (k, b)
    scores: Floats  # each row's weighted first derivative, (k, b)
    curvatures: Floats  # its weight in the Hessian that leverages are judged by, (b,)


class Passes(NamedTuple):
    landing: Landing
    curved: bool  # whether leverages are by the loss's Hessian, or by the weights alone
    judge: ArrowFactor  # of that matrix
    bread: ArrowFactor  # of the Hessian

    def _rows(self, block: Block) -> Rows:
        design, loss = self.landing.problem.design, self.landing.problem.wanted.loss
        block = design.weighed(block)
        matrix, weights = design.matrix(block.X), row_weights(block)
        h = matrix.matvec(self.landing.beta)
        if loss.quadratic:
            return Rows(
                block, matrix, h, (h - design.targets.apply(block.y, False)) * weights, weights
            )
        _, scores, curvatures = map(
            np.asarray, differentiate(h[0], block, np.zeros(()), loss, self.curved)
        )
        return Rows(block, matrix, h, scores[None], curvatures if self.curved else weights)

    def total(self, work: Callable[[Rows], Sums]) -> Sums:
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

    def _of_square(self, meat: SciPyMatrix) -> Form:
        """H⁻¹·M·H⁻¹, from a sparse M."""
        from scipy.sparse import csr_array

        inverse = self.bread.inverse[:, None]
        form = self._sandwiched(csr_array((len(inverse), 0)), meat @ self.bread.axes)
        square = meat.multiply(inverse).multiply(inverse.T).tocsr()
        square.eliminate_zeros()
        return form._replace(square=square)

    def _of_totals(self, totals: SciPyMatrix) -> Form:
        """For M = totalsᵀ·totals. Clusters of about one row make a smaller square than factor."""
        root = totals.T.tocsr()
        form = self._sandwiched(root, root @ (totals @ self.bread.axes))
        levels = np.bincount(form.sparse.indices)
        if levels @ levels > FEW_LEVELS * form.sparse.nnz:
            return form
        return Form(form.sparse[:, :0], form.partner, form.sparse @ form.sparse.T)

    def _by_leverage(self, rows: Rows, power: float) -> tuple[Floats, Products]:
        """The scores as in `sandwich.by_leverage`, and the Hessian of the rows of leverage 1."""
        problem, judge = self.landing.problem, self.judge
        design, loss, details = problem.design, problem.wanted.loss, self.landing.end.details
        typical, whitened = 1.0, inverse_hessian(judge.inverse)
        if loss.quadratic:
            typical = math.sqrt(details[0] + EXACT_FIT * problem.sums.squares[0] / problem.weight)
        elif not loss.likelihood:
            typical = math.sqrt(details.score_squared / details.weight)
        block, matrix, _, scores, curvatures = rows
        needed = (abs(scores[0]) <= FITTED * typical * row_weights(block)) | bool(power)
        lengths, error = np.zeros(len(needed)), sandwich.leverage_error(self.curved)
        if needed.any():
            chosen = design.matrix(block.X[needed]).as_scipy()
            lengths[needed] = whitened.along(chosen, judge.axes)
            error = max(self.rounding, error)
        shares = curvatures / problem.weight
        scores, alone = sandwich.by_leverage(
            scores, shares, lengths, block, design, loss, power, error
        )
        return scores, matrix.sandwich(alone * problem.weight)

    def _lost(self, alone: Products) -> Form | None:
        hessian = self.arrow(alone)
        return self._around(hessian, 1) if hessian.diagonal.any() else None

    def by_rows(self, kind: str, count: float) -> Sandwich:
        def sums(rows: Rows) -> list[Products]:
            scores, alone = self._by_leverage(rows, sandwich.LEVERAGE_POWERS[kind])
            return [alone, *map(rows.matrix.sandwich, scores**2)]

        alone, *meats = self.total(sums)
        factor = count / (count - self.judge.rank) if kind == "HC1" else 1
        factor /= self.landing.problem.weight
        forms = (self._around(self.arrow(meat), factor) for meat in meats)
        return Sandwich(tuple(forms), self._lost(alone))

    def _along(self, rows: Rows) -> list[SciPyMatrix]:
        columns, weight = rows.matrix.as_scipy(), self.landing.problem.weight
        return [columns.multiply(score[:, None] / weight).tocsr() for score in rows.scores]

    def by_neighbours(self, lags: int) -> Sandwich:
        def score(block: Block) -> Scored:
            rows = self._rows(block)
            return Scored(self._along(rows), None, self._by_leverage(rows, 0)[1])

        meats, alone = newey_west(self.landing.problem.passes.dataset, score, lags)
        return Sandwich(tuple(map(self._of_square, meats)), self._lost(alone))

    def by_clusters(self, count: float) -> Sandwich:
        from scipy.sparse import hstack

        dataset = self.landing.problem.passes.dataset
        marks_of = sandwich.cluster_marks(dataset.source)

        def score(block: Block) -> Scored:
            block, matrix, _, _, curvatures = rows = self._rows(block)
            ways = marks_of(np.asarray(block.groups))
            marked = [[matrix.sandwich(curvatures * marks**n) for n in (1, 2)] for marks in ways]
            return Scored(self._along(rows), block.groups, marked)

        cells, marked = by_cluster(dataset, score)
        found = clustered(cells, dataset.source, count, self.judge.rank)
        within = hstack([self._within_one_cluster(*map(self.arrow, way)) for way in marked], "csr")
        lost = Form(within, 0.0) if within.shape[1] else None
        if sandwich.too_few(found.clusters, self.judge.rank - within.shape[1]):
            lost = inverse_hessian(self.bread.inverse)
        added, overlap = (tuple(map(self._of_totals, part)) for part in found[:2])
        return Sandwich(added, lost, overlap, found.clusters)

    def _within_one_cluster(self, once: Arrow, twice: Arrow) -> SciPyMatrix:
        """The directions that marks only scale, as in `sandwich.Sample`: (P, j).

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
        return hstack([levels, csr_array(directions)], format="csr")

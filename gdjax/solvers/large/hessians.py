"""The two ways to take Newton's step on many terms: factor an arrow, or iterate on products."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.core.conjugate_gradients import Solved, centred_diagonal, conjugate_gradients
from gdjax.data.compact import SciPyMatrix
from gdjax.linalg.arrow import DEPENDENT, Arrow, ArrowFactor
from gdjax.solvers.large.passes import Diagonal, Passes

LEAST_DAMPING = 10 * DEPENDENT  # of the diagonal, so that a damped step moves every coefficient


@dataclass(frozen=True)
class Factored:
    """For Hessians that are summed whole. The solve is exact, so one step is Newton's."""

    ridge: SciPyMatrix | None  # l2's Hessian
    known: tuple[Arrow, ArrowFactor]  # one that has been factored with l2's and no damping

    def times(self, hessian: Arrow, move: Floats) -> Floats:
        product: Floats = hessian @ move
        return product if self.ridge is None else product + self.ridge @ move

    def solve(self, hessian: Arrow, b: Floats, free: Bools, damping: Floats, _: Any) -> Solved:
        if hessian is self.known[0] and not damping.any():
            return Solved(self.known[1].solve(b), np.inf, np.int32(0))
        whole = hessian if self.ridge is None else hessian.plus(self.ridge)
        extra = np.maximum(damping[:, 0], LEAST_DAMPING * whole.diagonal)
        columns = np.split(b, free.shape[1], axis=1)
        moves = [whole.factor(own, extra).solve(b) for own, b in zip(free.T, columns, strict=True)]
        return Solved(np.hstack(moves), np.inf, np.int32(0))


@dataclass(frozen=True)
class MatrixFree:
    """Conjugate gradients, with a pass for each product and the diagonal as preconditioner."""

    ridge: SciPyMatrix | None
    passes: Passes
    weight: float
    sizes: Floats
    limit: int  # products in one solve

    def times(self, hessian: Diagonal, move: Floats) -> Floats:
        product = self.passes.times(hessian.rows, move) / self.weight
        return product if self.ridge is None else product + self.ridge @ move

    def solve(
        self, hessian: Diagonal, b: Floats, free: Bools, damping: Floats, enough: Floats
    ) -> Solved:
        diagonal = hessian.diagonal[:, None] + damping
        if self.ridge is not None:
            diagonal = diagonal + self.ridge.diagonal()[:, None]
        precondition = centred_diagonal(hessian.totals[:, None], diagonal, free)

        def times(move: Floats) -> Floats:
            return np.asarray((self.times(hessian, move) + damping * move) * free)

        return conjugate_gradients(times, precondition, b, self.sizes, enough, self.limit).found

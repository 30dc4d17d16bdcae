"""The user's own update on a sparse matrix, or on too many terms to compress."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.core.objective import Penalty
from gdjax.core.sparse import Entries
from gdjax.data.block import Block, joined
from gdjax.data.compact import SciPyMatrix, Sparse
from gdjax.design.design import Shift
from gdjax.errors import DivergenceError
from gdjax.solvers.large.problem import LargeProblem
from gdjax.solvers.plain_descent import ARRIVED, PlainDescent, Shared, check_size


@dataclass(frozen=True)
class LargePlainDescent(PlainDescent):
    """The minimiser is not sought first. A run with no other end stops by its own test for one."""

    @property
    def compressed(self) -> bool:
        return False

    @cached_property
    def problem(self) -> LargeProblem:
        return LargeProblem.of(self.dataset, self.specification, factored=False)

    @cached_property
    def data(self) -> tuple[Any, Array, Array | None]:
        from scipy import sparse

        design, dataset = self.problem.design, self.problem.passes.dataset
        if design.dense_columns is None:
            return self.dense_rows()
        ones = np.ones(len(design.terms.degrees))
        plain = replace(design, inputs=Shift.of(0 * ones, ones))

        def expand(block: Block) -> Block:
            block = plain.weighed(block)
            matrix = plain.matrix(block.X)
            columns = matrix.as_scipy()[:, matrix.slots[design.first :]]
            if block.offset is not None:
                columns = sparse.hstack([columns, sparse.csr_array(block.offset[:, None])])
            return block._replace(X=Sparse.of(columns))

        shares = dataset.gather(list(dataset.scan(expand)))
        X, y, weights, *_ = joined([block for share in shares for block in share])
        return (
            _entries(X.as_scipy(), by_rows=bool(self.update.batch_size)),
            y.astype(float),
            weights,
        )

    @cached_property
    def penalty(self) -> Penalty:
        design = self.problem.design
        metric = self.problem.metric[self.problem.slots] / design.units
        return self.specification.penalty_with(metric[design.first :])

    @property
    def shared(self) -> Shared:
        return Shared(self.penalty, None, self.update.tol)

    @property
    def rules(self) -> dict[str, Any]:
        rules = self.update.rules(self.penalty)
        return {"prox": rules.get("prox"), "tol": ARRIVED} if self.update.needs_goal else rules

    def divergence(self, what: str) -> DivergenceError:
        return DivergenceError(f"descent {what}: use a smaller rate, or leave the rate out")


def _entries(matrix: SciPyMatrix, by_rows: bool) -> Entries:
    """Batches need as many entries in each row, so short rows are padded with zeros."""
    lengths, rows = np.diff(matrix.indptr), matrix.tocoo().row
    if not by_rows:
        return Entries(matrix.data, np.column_stack([rows, matrix.indices]))
    check_size(len(lengths) * int(lengths.max()))
    filled = np.arange(lengths.max()) < lengths[:, None]
    values: Floats = np.zeros(filled.shape)
    columns = np.zeros(filled.shape, np.int32)
    values[filled], columns[filled] = matrix.data, matrix.indices
    return Entries(values, columns[..., None])

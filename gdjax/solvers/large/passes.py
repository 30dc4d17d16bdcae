"""Sums over the rows of a `DesignMatrix`, each in a time that follows the values stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import Array, Floats, Ints, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.matrix import DesignMatrix, Products
from gdjax.linalg.arrow import Arrow
from gdjax.solvers.evaluate import CELLS, differentiate
from gdjax.solvers.gram import row_squares

Form: TypeAlias = Literal["none", "diagonal", "arrow"]  # how much of a Hessian to sum
NO_CURVATURE = 1e-100


class Diagonal(NamedTuple):
    """A Hessian's first column and its diagonal, each (P,), and the rows that give the rest."""

    totals: Floats
    diagonal: Floats
    rows: Dataset  # weighted by their curvatures


def row_weights(block: Block) -> Any:
    return namespace(block.y).ones(len(block.y)) if block.weights is None else block.weights


def products(matrix: DesignMatrix, curvatures: Array, form: Form) -> Products | None:
    if form == "diagonal":
        return Products(matrix.diagonal(curvatures), matrix.rmatvec(curvatures[None]))
    return matrix.sandwich(curvatures) if form == "arrow" else None


class SquareSums(NamedTuple):
    """Of the residuals r = y − h of the scaled targets."""

    downhill: Array  # AᵀWr, (P, k)
    squares: Array  # Σwr², (k,)
    products: Products | None  # of AᵀWA
    weight: Array
    rows: Array
    log_weight: Array


def square_sums(block: Block, design: Design, beta: Array | None, form: Form) -> SquareSums:
    block = design.weighed(block)
    matrix, weights = design.matrix(block.X), row_weights(block)
    residuals, xp = design.targets.apply(block.y, exact=False), namespace(weights)
    if beta is not None:
        residuals = residuals - matrix.matvec(beta)
    weighed, squares, log_weight = residuals, row_squares(residuals), xp.zeros(())
    if block.weights is not None:
        weighed, log_weight = residuals * weights[None], xp.log(weights + (weights == 0)).sum()
        squares = (weighed * residuals).sum(axis=1)
    sizes = weights.sum(), xp.count_nonzero(weights), log_weight
    return SquareSums(matrix.rmatvec(weighed), squares, products(matrix, weights, form), *sizes)


class DerivativeSums(NamedTuple):
    of_loss: Array  # `LossSums` as a vector
    gradient: Array  # (P, 1)
    products: Products | None  # of the Hessian, less any downward curvature


def derivative_sums(
    block: Block, design: Design, beta: Array, pivot: Array, loss: Loss, form: Form
) -> DerivativeSums:
    return _derivatives(design.weighed(block), design, beta, pivot, loss, form)[0]


def _derivatives(
    block: Block, design: Design, beta: Array, pivot: Array, loss: Loss, form: Form
) -> tuple[DerivativeSums, Array]:
    matrix = design.matrix(block.X)
    sums, scores, curvatures = differentiate(matrix.matvec(beta)[0], block, pivot, loss, True)
    curvatures = curvatures.clip(0)
    summed = products(matrix, curvatures, form)
    return DerivativeSums(sums, matrix.rmatvec(scores[None]), summed), curvatures


def gram_times(block: Block, design: Design, move: Array) -> Array:
    """AᵀWA·move."""
    block = design.weighed(block)
    matrix = design.matrix(block.X)
    changes = matrix.matvec(move)
    product: Array = matrix.rmatvec(
        changes if block.weights is None else changes * block.weights[None]
    )
    return product


@dataclass(frozen=True)
class Passes:
    """Each method is one pass."""

    dataset: Dataset
    design: Design
    border: Ints | None  # of Hessians that are summed whole; None if only products are taken

    @property
    def form(self) -> Form:
        return "diagonal" if self.border is None else "arrow"

    def hessian(self, sums: Products | None, weight: float, rows: Dataset) -> Arrow | Diagonal:
        assert sums is not None
        diagonal, side = np.asarray(sums.diagonal) / weight, np.asarray(sums.side) / weight
        if self.border is None:
            return Diagonal(side[:, 0], diagonal, rows)
        return Arrow(diagonal, side, self.border)

    def squares(self, beta: Floats | None) -> SquareSums:
        """At β = 0, given None, it also sums the Gram matrix."""
        form = self.form if beta is None else "none"
        return self.dataset.reduce(square_sums, self.design, beta, cells=CELLS, form=form)

    def times(self, rows: Dataset, move: Floats) -> Floats:
        return np.asarray(rows.reduce(gram_times, self.design, move, cells=CELLS))

    def derivatives(
        self, beta: Floats, pivot: Floats, loss: Loss
    ) -> tuple[DerivativeSums, Dataset]:
        """With the rows, which are weighted by their curvatures if products will be taken."""
        arguments = self.design, beta, pivot
        if self.border is not None:
            return self.dataset.reduce(
                derivative_sums, *arguments, loss, cells=CELLS, form=self.form
            ), self.dataset

        def of_block(block: Block) -> tuple[DerivativeSums, Floats]:
            weights = np.array(row_weights(block), float)
            sums, curvatures = _derivatives(self.design.weighed(block), *arguments, loss, self.form)
            # Rows of zero weight would be copied out of the block in every product.
            weights[weights != 0] = curvatures.clip(NO_CURVATURE) * self.design.weight_scale
            return sums, weights

        kept: list[Floats] = [np.zeros(0)]

        def sums_of_blocks() -> Iterator[DerivativeSums]:
            for sums, weights in self.dataset.scan(of_block, CELLS):
                kept.append(weights)
                yield sums

        sums = self.dataset.total(sums_of_blocks(), arguments)
        return sums, _reweighted(self.dataset, np.concatenate(kept))


def _reweighted(dataset: Dataset, weights: Floats) -> Dataset:
    def change(blocks: Iterator[Block]) -> Iterator[Block]:
        seen = 0
        for block in blocks:
            yield block._replace(weights=weights[seen : seen + len(block.y)])
            seen += len(block.y)

    return dataset.changed(change)

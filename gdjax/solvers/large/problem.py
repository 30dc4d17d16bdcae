"""A problem with many terms, made ready by one pass over the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gdjax.arrays import EPS, Bools, Floats, Ints
from gdjax.data.block import Block
from gdjax.data.compact import Coded, SciPyMatrix, Sparse
from gdjax.data.dataset import MOST_CELLS, Dataset
from gdjax.data.shards import row_cells
from gdjax.design.design import Design, Shift
from gdjax.design.scaling import SURVEY_ROWS, check_rows, choose_design, survey, survey_all
from gdjax.design.sparse_shift import shift_matrix
from gdjax.design.terms import Terms, shared_terms
from gdjax.errors import DataError
from gdjax.linalg.arrow import Arrow
from gdjax.solvers.gram import GREATEST_SQUARE, TOO_WIDE_A_RANGE
from gdjax.solvers.large.passes import Diagonal, Passes, SquareSums
from gdjax.solvers.problem import Specification

FAR_OUT = 30  # spreads from 0, beyond which a sparse matrix's column is worth shifting
SUM_ROUNDING = 32 * EPS  # of a sum of products, relative to the sizes of its two columns


def survey_sample(dataset: Dataset) -> Block:
    cells = row_cells(dataset.sample(1))
    return dataset.sample(max(4, min(SURVEY_ROWS, MOST_CELLS // 4 // cells)))


def dense_columns(sample: Block, terms: Terms) -> tuple[int, ...] | None:
    """Of a compact X: its numbers or, if it is sparse, what is curved or lies far from 0."""
    X = sample.X
    if not isinstance(X, Sparse):
        return X.dense_columns if isinstance(X, Coded) else None
    counts = np.bincount(X.columns, minlength=X.width)
    full = np.flatnonzero(counts == len(X))
    values = X.split(tuple(full.tolist()))[0]
    far = full[abs(values.mean(axis=0)) > FAR_OUT * values.std(axis=0)]
    curved = np.flatnonzero(np.greater(terms.degrees, 1) if terms.degree > 1 else False)
    return tuple(np.union1d(far, curved).astype(int).tolist())


def large_design(dataset: Dataset, wanted: Specification, centres_powers: bool) -> Design:
    """Only dense columns are shifted and scaled. Shifting a power mixes it with lower ones."""
    sample, terms = survey_sample(dataset), wanted.terms
    dense = dense_columns(sample, terms)
    at: Any = slice(None) if dense is None else list(dense)

    def numbers(block: Block) -> Block:
        return block if dense is None else block._replace(X=block.X.split(dense)[0])

    def all_numbers(blocks: Iterator[Block]) -> Iterator[Block]:
        return map(numbers, blocks)

    if not (found := survey(numbers(sample))):
        check_rows(dataset, wanted.loss)
        found = survey_all(dataset.changed(all_numbers), wanted.loss)
    own = terms if dense is None else shared_terms(tuple(terms.degrees[j] for j in dense), False)
    design = choose_design(found, own, wanted.intercept, wanted.loss.quadratic)
    centre, scale = np.zeros(len(terms.degrees)), np.ones(len(terms.degrees))
    centre[at], scale[at] = design.inputs.centre, design.inputs.scale
    if terms.degree > 1 and not centres_powers:
        centre[np.greater(terms.degrees, 1)] = 0
    return replace(design, terms=terms, inputs=Shift.of(centre, scale), dense_columns=dense)


@dataclass(frozen=True)
class LargeProblem:
    """Here β and τ have a row for each of the P columns of a `DesignMatrix`."""

    wanted: Specification
    passes: Passes
    slots: Ints
    sums: SquareSums  # at β = 0, without their products
    gram: Arrow | Diagonal

    @staticmethod
    def of(dataset: Dataset, wanted: Specification, factored: bool) -> "LargeProblem":
        """`factored` says whether Hessians are summed whole."""
        by_user_terms = wanted.l1 or (wanted.l2 and wanted.standardize)
        design = large_design(dataset, wanted, factored and not by_user_terms)
        sample = survey_sample(dataset).X
        matrix = design.matrix(sample[:1])
        border = matrix.border if factored else None
        output = matrix.width * (1 if border is None else len(border))
        dataset = dataset.resized(design.row_cells(sample), output).exact
        passes = Passes(dataset, design, border)
        sums = passes.squares(None)
        gram = passes.hessian(sums.products, float(sums.weight), dataset)
        squares = np.append(gram.diagonal, sums.squares)
        if not ((squares < GREATEST_SQUARE).all() and np.isfinite(float(sums.log_weight))):
            check_rows(dataset, wanted.loss)
            raise DataError(TOO_WIDE_A_RANGE)
        return LargeProblem(wanted, passes, matrix.slots, sums._replace(products=None), gram)

    @property
    def design(self) -> Design:
        return self.passes.design

    @property
    def weight(self) -> float:
        return float(self.sums.weight)

    @property
    def penalised(self) -> bool:
        return bool(self.wanted.l2 or self.wanted.l1)

    def placed(self, values: Floats) -> Floats:
        """From a row for each term to one for each column."""
        placed = np.zeros((len(self.gram.diagonal), values.shape[1]))
        placed[self.slots] = values
        return placed

    @cached_property
    def used(self) -> Bools:
        """The columns of the model's terms, (P,)."""
        used = np.zeros(len(self.gram.diagonal), bool)
        used[self.slots[self.design.first :]] = True
        return used

    @cached_property
    def means(self) -> Floats:
        return self.gram.side[:, 0] if isinstance(self.gram, Arrow) else self.gram.totals

    @cached_property
    def spreads(self) -> Floats:
        """Each column's standard deviation, or 0 if it is constant, (P,)."""
        variances = self.gram.diagonal - self.means**2
        return np.sqrt(np.where(variances > SUM_ROUNDING * self.gram.diagonal, variances, 0))

    @cached_property
    def sizes(self) -> Floats:
        """What scales each coefficient, (P, 1)."""
        norms = np.sqrt(self.gram.diagonal)
        sizes = np.where(self.spreads > 0, self.spreads, norms) if self.design.intercept else norms
        return np.where(sizes > 0, sizes, 1)[:, None]

    @cached_property
    def unshift(self) -> SciPyMatrix:
        """T, (P, P), with τ = Tβ + offset."""
        return shift_matrix(self.design)

    @cached_property
    def metric(self) -> Floats:
        """The penalty's weights on τ, (P, 1)."""
        metric = self.placed(self.design.metric)
        if self.wanted.standardize and self.penalised:
            return np.where(self.spreads[:, None] > 0, self.spreads[:, None], metric)
        return metric

    @cached_property
    def ridge(self) -> SciPyMatrix | None:
        """The Hessian of l2 in β."""
        if not self.wanted.l2:
            return None
        rows = self.unshift.multiply(self.metric * np.sqrt(self.wanted.l2)).tocsr()
        return (rows.T @ rows).tocsr()

    def theta(self, beta: Floats) -> Floats:
        tau = (self.unshift @ beta)[self.slots] + self.design.offset
        return self.design.theta(np.asarray(tau))

    def beta(self, theta: Floats) -> Floats:
        tau = self.placed(self.design.tau_of(theta) - self.design.offset)
        return np.asarray(shift_matrix(self.design, inverse=True) @ tau)

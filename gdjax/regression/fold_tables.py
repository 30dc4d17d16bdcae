"""A table for each group of rows, from one pass.

A table is at most p + k rows whose sums of products equal those of the weighted rows [A Y]. It is
a QR factor, where `Gram` holds the products themselves: it keeps twice the digits, and any subset
of the folds, however ill-conditioned, has as good a table as all of them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from gdjax.core.losses import squared
from gdjax.extended import EPS, Array, matmul
from gdjax.regression.basis import Basis
from gdjax.regression.gram import Gram, root_weights
from gdjax.regression.survey import SAMPLE_ROWS, choose_basis, survey, survey_all
from gdjax.regression.terms import Terms
from gdjax.regression.triangles import cholesky
from gdjax.rows.block import Block
from gdjax.rows.passes import Passes

WIDE = 16  # columns from which Cholesky is so much faster than QR that it is worth a try


def merged(*tables: Array) -> Array:
    """One table for the rows of all."""
    rows = np.concatenate(tables) if len(tables) > 1 else tables[0]
    height, width = rows.shape
    if height <= width:
        return rows
    if height > 2 * width >= 2 * WIDE and np.isfinite(square := matmul(rows.T, rows)).all():
        factor, whitener, slack, sizes = cholesky(square, EPS)
        if slack * np.square(sizes[:, None] * whitener).sum() < 1e-10:
            return factor
    return np.linalg.qr(rows, mode="r")


def gram_of(table: Array, basis: Basis, rows: int) -> Gram:
    square, p = table.T @ table, basis.terms.count
    weight = float(square[0, 0])
    square /= weight
    means = square[:p, :p], square[:p, p:], square.diagonal()[p:]
    return Gram(basis, *means, weight, rows, log_weight=0, roundoff=EPS, drift=0)


def tabulate(passes: Passes, basis: Basis, groups: int) -> list[Array]:
    p = basis.terms.count
    width = p + len(basis.targets.scale)

    def of_block(block: Block) -> list[tuple[int, Array]]:
        block = basis.weighed(block)
        codes = np.asarray(block.groups)
        block = block.take(np.argsort(codes, kind="stable"))
        columns = np.empty((width, len(codes)))
        columns[0], columns[1:p] = 1, basis.expand(block.X)
        columns[p:] = basis.targets.apply(block.y, exact=False)
        if block.weights is not None:
            columns *= root_weights(block)
        counts = np.bincount(codes)
        (present,) = counts.nonzero()
        parts = np.split(columns.T, counts[present].cumsum())
        return list(zip(present.tolist(), map(merged, parts[:-1]), strict=True))

    waiting: dict[int, list[Array]] = defaultdict(list)
    for tables in passes.map(of_block):
        for group, table in tables:
            waiting[group].append(table)
            if sum(map(len, waiting[group])) > 8 * width:
                waiting[group] = [merged(*waiting[group])]
    shares = passes.gather([merged(np.empty((0, width)), *waiting[g]) for g in range(groups)])
    return [merged(*tables) for tables in zip(*shares, strict=True)]


def tabulate_afresh(
    passes: Passes, terms: Terms, intercept: bool, groups: int
) -> tuple[Basis, list[Array]]:
    """One pass in a basis chosen from a sample, or three where the sample misleads."""
    if found := survey(passes.sample(SAMPLE_ROWS)):
        basis = choose_basis(found, terms, intercept, shift_targets=True)
        tables = tabulate(passes, basis, groups)
        gram = gram_of(np.concatenate(tables), basis, 0)
        if gram.in_range and gram.centred:
            return basis, tables
    basis = choose_basis(survey_all(passes, squared), terms, intercept, shift_targets=True)
    return basis, tabulate(passes, basis, groups)


def training_tables(tables: Sequence[Array], forward: bool) -> Iterator[Array]:
    """For each fold. Merging from both ends is linear in the folds, and subtracts nothing."""
    if forward:
        return accumulate(tables[:-1], merged)
    nothing = tables[0][:0]
    before = accumulate(tables[:-1], merged, initial=nothing)
    after = list(accumulate(reversed(tables[1:]), merged, initial=nothing))
    return map(merged, before, reversed(after))

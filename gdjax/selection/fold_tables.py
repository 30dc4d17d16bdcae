"""A table for each group of rows, from one pass.

A table is at most p + k rows whose sums of products equal those of the weighted rows [A Y]. It is
a QR factor, where `Gram` holds the products themselves: it keeps twice the digits, and any subset
of the folds, however ill-conditioned, has as good a table as all of them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from gdjax.arrays import EPS, Array, Floats, matmul
from gdjax.core.losses import squared
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.design.scaling import SURVEY_ROWS, choose_design, survey, survey_all
from gdjax.design.terms import Terms
from gdjax.linalg.factors import cholesky
from gdjax.solvers.gram import Gram, root_weights, side_by_side

CELLS = 2**20  # large blocks, since each costs a factorisation for every fold
MOST_PASSES = 32  # over rows on devices; with more groups, the rows come to the host
CHOLESKY_ERROR = 1e-10  # the most at which it may take the place of QR
WIDE = 16  # columns from which Cholesky is so much faster than QR that it is worth a try


def merged(*tables: Floats) -> Floats:
    """One table for the rows of all."""
    rows = np.concatenate(tables) if len(tables) > 1 else tables[0]
    height, width = rows.shape
    if height <= width:
        return rows
    factor = _factor(matmul(rows.T, rows)) if height > 2 * width >= 2 * WIDE else None
    return np.asarray(np.linalg.qr(rows, mode="r")) if factor is None else factor


def _factor(square: Floats) -> Floats | None:
    """Cholesky's, if it keeps enough digits."""
    if not np.isfinite(square).all():
        return None
    factor, whitener, slack, sizes = cholesky(square, EPS)
    return factor if slack * np.square(sizes[:, None] * whitener).sum() < CHOLESKY_ERROR else None


def gram_of(table: Floats, design: Design, rows: int) -> Gram:
    square, p = table.T @ table, design.terms.count
    weight = float(square[0, 0])
    square /= weight
    means = square[:p, :p], square[:p, p:], square.diagonal()[p:]
    return Gram(design, *means, weight, rows, log_weight=0, roundoff=EPS, drift=0)


def _square(block: Block, design: Design, group: Array) -> Array:
    block = design.weighed(block)
    terms, targets = design.expand(block.X), design.targets.apply(block.y, exact=False)
    columns: Array = side_by_side(terms, targets, root_weights(block) * (block.groups == group))
    return matmul(columns.T, columns)


def _in_place(dataset: Dataset, design: Design, groups: int) -> list[Floats] | None:
    """From a pass for each group on the devices, unless a table needs the digits of QR."""
    tables = []
    for group in range(groups):
        table = _factor(np.asarray(dataset.reduce(_square, design, np.array(group))))
        if table is None:
            return None
        tables.append(table)
    return tables


def tabulate(dataset: Dataset, design: Design, groups: int) -> list[Floats]:
    if groups <= MOST_PASSES and dataset.in_place and (found := _in_place(dataset, design, groups)):
        return found
    p = design.terms.count
    width = p + len(design.targets.scale)

    def of_block(block: Block) -> list[tuple[int, Floats]]:
        block = design.weighed(block)
        codes = np.asarray(block.groups)
        block = block.take(np.argsort(codes, kind="stable"))
        columns = np.empty((width, len(codes)))
        columns[0], columns[1:p] = 1, design.expand(block.X)
        columns[p:] = design.targets.apply(block.y, exact=False)
        if block.weights is not None:
            columns *= root_weights(block)
        counts = np.bincount(codes)
        (present,) = counts.nonzero()
        parts = np.split(columns.T, counts[present].cumsum())
        return list(zip(present.tolist(), map(merged, parts[:-1]), strict=True))

    waiting: dict[int, list[Floats]] = defaultdict(list)
    for tables in dataset.scan(of_block, CELLS):
        for group, table in tables:
            waiting[group].append(table)
            if sum(map(len, waiting[group])) > 8 * width:
                waiting[group] = [merged(*waiting[group])]
    shares = dataset.gather([merged(np.empty((0, width)), *waiting[g]) for g in range(groups)])
    return [merged(*tables) for tables in zip(*shares, strict=True)]


def tabulate_afresh(
    dataset: Dataset, terms: Terms, intercept: bool, groups: int
) -> tuple[Design, list[Floats]]:
    """One pass in a design chosen from a sample, or three where the sample misleads."""
    if found := survey(dataset.sample(SURVEY_ROWS)):
        design = choose_design(found, terms, intercept, shift_targets=True)
        tables = tabulate(dataset, design, groups)
        gram = gram_of(np.concatenate(tables), design, 0)
        if gram.in_range and gram.centred:
            return design, tables
    design = choose_design(survey_all(dataset, squared), terms, intercept, shift_targets=True)
    return design, tabulate(dataset, design, groups)


def training_tables(tables: Sequence[Floats], forward: bool) -> Iterator[Floats]:
    """For each fold. Merging from both ends is linear in the folds, and subtracts nothing."""
    if forward:
        return accumulate(tables[:-1], merged)
    nothing = tables[0][:0]
    before = accumulate(tables[:-1], merged, initial=nothing)
    after = list(accumulate(reversed(tables[1:]), merged, initial=nothing))
    return map(merged, before, reversed(after))

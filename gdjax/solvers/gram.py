"""The first pass: all rows compressed into the sums of products of their columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import EPS, Array, Floats, matmul, namespace
from gdjax.core.losses import Loss, squared
from gdjax.data.block import Block
from gdjax.data.compact import Compact
from gdjax.data.cores import single_threaded_blas
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, combine
from gdjax.design.scaling import SURVEY_ROWS, choose_design, drift, survey, survey_all
from gdjax.design.terms import Terms, check_factorable
from gdjax.errors import DataError
from gdjax.linalg.double_double import THIN, dot, rounded
from gdjax.linalg.factors import cholesky
from gdjax.linalg.fusion import fusing
from gdjax.solvers import single
from gdjax.solvers.pilot import Pilot, misled, pilot_of, pilot_rows

LEAST_SQUARE, GREATEST_SQUARE = 1e-200, 1e200  # leave room for the products that follow
TOO_WIDE_A_RANGE = "the values or weights span too wide a range for float64: rescale them"
WORST_ROUGH = 1e-2  # the share of its error that a step with a float32 factor may leave
TPU_LEAST = 1e-10  # the least size whose square, and its low part, lie within float32's range
TPU_OFFSET = 16  # spreads from 0, beyond which a TPU's 48 bits lose more than its roundoff allows
# The most of a column's mean square that its mean may hold. High powers need it nearer to 0.
OFF_CENTRE, HIGH_DEGREE, OFF_CENTRE_IF_HIGH = 0.9999, 8, 0.3


class GramSums(NamedTuple):
    """Weighted sums over some rows. Sums over any rows in one design may be added."""

    terms: Array  # of their products, without the constant: (p − 1, p − 1)
    term_totals: Array
    weight: Array
    cross: Array  # of the terms times the targets
    target_totals: Array
    targets: Array  # of their squares
    rows: Array | int
    log_weight: Array | float


@dataclass(frozen=True)
class Gram:
    """Weighted means of products of the design columns A (m, p) and shifted targets Y (m, k)."""

    design: Design
    square: Floats  # AᵀWA / Σw, (p, p)
    cross: Floats  # AᵀWY / Σw, (p, k)
    targets: Floats  # the diagonal of YᵀWY / Σw, (k,)
    weight: float  # Σw, of the scaled weights
    rows: int  # those whose weight is not zero
    log_weight: float  # Σ log w over those rows, of the scaled weights
    roundoff: float
    drift: float  # see `scaling.drift`
    pilot: Pilot | None = None
    piloted: "Gram | None" = None  # what the pass summed, if it had a pilot

    @staticmethod
    def of(sums: GramSums, design: Design, roundoff: float, drift: float = 0) -> "Gram":
        weight = float(sums.weight)
        square = bordered(sums.terms, sums.term_totals, weight) / weight
        cross = np.concatenate([sums.target_totals[None], sums.cross]) / weight
        targets = np.asarray(sums.targets) / weight
        sizes = weight, int(sums.rows), float(sums.log_weight)
        return Gram(design, square, cross, targets, *sizes, roundoff, drift)

    def unpiloted(self, pilot: Pilot) -> "Gram":
        """The means of the design's own columns and targets, if these are what a pilot left."""
        z, factor = pilot.factor @ pilot.beta, pilot.factor
        cross = self.cross + self.square @ z
        targets = self.targets + (z * (self.cross + cross)).sum(axis=0)
        own = replace(self, square=factor.T @ self.square @ factor, cross=factor.T @ cross)
        return replace(own, targets=targets.clip(0), pilot=pilot, piloted=self)

    @cached_property
    def norms(self) -> Floats:
        """The root mean square of each design column, (p,)."""
        return np.sqrt(self.square.diagonal())

    @cached_property
    def spreads(self) -> Floats:
        """The standard deviation of the column that each τ multiplies, (p,); 0 if constant."""
        reshift = rounded(self.design.reshift)
        centred = self.square - np.outer(self.square[0], self.square[0])
        variances = (centred @ reshift * reshift).sum(axis=0)
        rounding = (16 + self.drift) * self.roundoff * (self.norms[1:] @ abs(reshift[1:])) ** 2
        return np.asarray(np.sqrt(np.where(variances > rounding, variances, 0)))

    def error(self, values: Floats, left: Floats, right: Floats) -> Floats:
        """The likely rounding error in means of products of columns with the given norms."""
        return self.roundoff * (4 * abs(values) + left[:, None] * right * (0.25 + self.drift))

    @property
    def in_range(self) -> bool:
        """Whether nothing is NaN, or has come near to overflow or underflow."""
        squares = np.concatenate([self.square.diagonal(), self.targets])
        vanished = squares < LEAST_SQUARE
        if vanished.any():
            sums = np.concatenate([abs(self.square).sum(axis=0), abs(self.cross).sum(axis=0)])
            vanished &= sums > 0
        return bool((squares < GREATEST_SQUARE).all() and not vanished.any())

    @property
    def rough(self) -> bool:
        """Whether it is from float32 products, which a further pass has found good enough."""
        return self.roundoff == single.ROUNDOFF

    @property
    def held(self) -> bool:
        """Whether a TPU, with 48 bits and float32's range, held the columns to its roundoff."""
        if self.roundoff == EPS or self.rough:
            return True
        design, linear = self.design, np.flatnonzero(self.design.terms.degrees)
        centre = np.concatenate([design.inputs.centre[linear], design.targets.centre])
        scale = np.concatenate([design.inputs.scale[linear], design.targets.scale])
        spread = scale * np.append(self.norms[1 : 1 + len(linear)], np.sqrt(self.targets))
        sizes = np.concatenate([self.norms, np.sqrt(self.targets), spread, [design.weight_scale]])
        return bool((sizes > TPU_LEAST).all() and (abs(centre) <= TPU_OFFSET * spread).all())

    @property
    def centred(self) -> bool:
        """Whether the shift is near enough to the mean. High powers need it nearer."""
        linear = slice(1, 1 + np.count_nonzero(self.design.terms.degrees))
        most = OFF_CENTRE_IF_HIGH if self.design.terms.degree >= HIGH_DEGREE else OFF_CENTRE
        offset = self.square[0, linear] ** 2 > most * self.square.diagonal()[linear]
        return not (self.design.intercept and offset.any())


def bordered(inner: Array, sides: Array, corner: float) -> Floats:
    """The symmetric matrix with the constant's row and column put in front of `inner`."""
    square = np.empty((len(inner) + 1, len(inner) + 1))
    square[0, 0], square[0, 1:], square[1:, 0], square[1:, 1:] = corner, sides, sides, inner
    return square


def root_weights(block: Block) -> Any:
    xp = namespace(block.y)
    return xp.ones(len(block.X)) if block.weights is None else xp.sqrt(block.weights)


def row_squares(x: Array) -> Any:
    """Σx² along each row."""
    return matmul(x, x.T)[0] if len(x) == 1 and not fusing() else (x * x).sum(axis=1)


def gram_of_block(
    block: Block, design: Design, pilot: Pilot | None = None, rough: bool = False
) -> GramSums:
    """With `rough`, the terms are multiplied by each other in float32."""
    block = design.weighed(block)
    terms, targets = design.expand(block.X), design.targets.apply(block.y, exact=False)
    root, xp = root_weights(block), namespace(terms)
    rows: Array | int = len(root)
    log_weight = 0.0
    if block.weights is not None:
        rows, log_weight = (root != 0).sum(), 2 * xp.log(root + (root == 0)).sum()
    few_targets = len(targets) <= len(terms) + THIN
    if fusing() and few_targets and not rough and not _only_shifted(block, design, pilot):
        columns, p = side_by_side(terms, targets, root), len(terms) + 1
        if pilot:
            columns = matmul(columns, pilot.matrix)
        square = matmul(columns.T, columns)
        of_terms = square[1:p, 1:p], square[1:p, 0], square[0, 0], square[1:p, p:]
        return GramSums(*of_terms, square[p:, 0], square.diagonal()[p:], rows, log_weight)

    if pilot:
        targets = targets - combine(terms, pilot.beta, 0)
        terms = terms if pilot.whitener is None else combine(terms, pilot.whitener[:, 1:], 0)
    if block.weights is not None:
        terms, targets = terms * root[None], targets * root[None]
    if fusing():  # one read of the terms gives both
        sides = dot(terms, xp.concatenate([root[:, None], targets.T], axis=1), 0)
        totals, cross = sides[:, 0], sides[:, 1:]
        target_totals = (targets * root[None]).sum(axis=1)
    else:
        totals, cross = matmul(terms, root), matmul(terms, targets.T)
        target_totals = matmul(targets, root)
    return GramSums(
        terms=single.square(terms, terms) if rough else matmul(terms, terms.T),
        term_totals=totals,
        weight=matmul(root, root),
        cross=cross,
        target_totals=target_totals,
        targets=row_squares(targets),
        rows=rows,
        log_weight=log_weight,
    )


def _only_shifted(block: Block, design: Design, pilot: Pilot | None) -> bool:
    """Whether the terms are X less a centre, which XLA computes within a matrix product."""
    whitened = pilot is not None and pilot.whitener is not None
    plain = design.terms.degree < 2 and not isinstance(block.X, Compact)
    return plain and block.weights is None and not whitened


def side_by_side(terms: Array, extra: Array, root: Array) -> Any:
    """[1 terms extra] times each row's root weight, (b, p + j), on a GPU.

    Columns that have to be written out are best written once, and then read by one product.
    """
    xp = namespace(terms)
    return xp.concatenate([xp.ones((len(root), 1)), terms.T, extra.T], axis=1) * root[:, None]


def _pilot(dataset: Dataset, design: Design) -> Pilot | None:
    rows = dataset.rows_at_hand
    if dataset.roundoff > EPS or not (size := pilot_rows(rows, design.terms.count)):
        return None
    with single_threaded_blas():
        gram = Gram.of(gram_of_block(dataset.sample(size), design), design, EPS)
        if not gram.in_range:
            return None
        return pilot_of(gram.square, gram.cross, gram.targets, design.first, size / rows, rows)


def _probed(block: Block, design: Design, directions: Array) -> Array:
    block = design.weighed(block)
    return single.times(design.expand(block.X), root_weights(block) ** 2, directions)


def _rough(dataset: Dataset, design: Design) -> Gram | None:
    """From float32 products, if they prove good enough. Steps on the rows then restore θ."""
    sums = dataset.reduce(gram_of_block, design, most_rows=single.TILE_ROWS, rough=True)
    gram, used = Gram.of(sums, design, single.ROUNDOFF), slice(design.first, None)
    if not (gram.in_range and gram.norms.all()):
        return None
    whitener = np.zeros_like(gram.square[:, used])
    try:
        _, whitener[used], slack, sizes = cholesky(gram.square[used, used], gram.roundoff)
    except ArithmeticError:
        return None
    if slack * np.square(sizes[:, None] * whitener[used]).sum() > WORST_ROUGH:
        return None
    directions = single.probes(whitener)
    exact = np.asarray(dataset.reduce(_probed, design, directions)) / gram.weight
    return gram if single.will_do(gram.square, exact, directions, whitener) else None


def compress(
    dataset: Dataset, terms: Terms, intercept: bool, loss: Loss = squared, piloted: bool = False
) -> Gram:
    """One pass in a design chosen from a sample, or three where the sample misleads."""
    check_factorable(terms)
    sample = dataset.sample(SURVEY_ROWS)

    def in_design(dataset: Dataset, design: Design) -> Gram:
        def summed(pilot: Pilot | None) -> Gram:
            at_once = _only_shifted(sample, design, pilot)
            sums = dataset.reduce(gram_of_block, design, pilot, at_once=at_once)
            gram = Gram.of(sums, design, dataset.roundoff, drift(sample, terms.degree))
            return gram.unpiloted(pilot) if pilot else gram

        if piloted and dataset.slow_float64 and (rough := _rough(dataset, design)):
            return rough
        gram = summed(_pilot(dataset, design) if piloted else None)
        if gram.piloted and gram.in_range and misled(gram.piloted.square, design.first, gram.drift):
            # All the rows make a better pilot. As a share of 0 they always get a whitener.
            better = pilot_of(gram.square, gram.cross, gram.targets, design.first, 0, gram.rows)
            return summed(better) if better else gram
        return gram

    if found := survey(sample):
        gram = in_design(dataset, choose_design(found, terms, intercept, loss.quadratic))
        if gram.in_range and gram.held and gram.centred:
            return gram
    found = survey_all(dataset, loss)
    gram = in_design(dataset.exact, choose_design(found, terms, intercept, loss.quadratic))
    if not (np.isfinite(gram.square).all() and np.isfinite(gram.targets).all()):
        raise DataError(TOO_WIDE_A_RANGE)
    return gram

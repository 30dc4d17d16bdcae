"""Choosing the design from the data, and finding where the data is unusable."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.core.losses import Loss
from gdjax.data.block import Block, Source, outside
from gdjax.data.compact import Compact, densely
from gdjax.data.dataset import Dataset
from gdjax.data.shards import row_cells
from gdjax.design.design import Design, Shift
from gdjax.design.terms import Terms
from gdjax.errors import DataError
from gdjax.linalg.double_double import power_of_two

Result = TypeVar("Result")

NO_WEIGHT = "every weight is 0, so there are no rows to fit"
SURVEY_ROWS = 256
FAR_FROM_ZERO = 1.25  # spreads; a mean beyond it would cost digits if it were not subtracted
SAFE_EXPONENT = 100  # a linear column within 2 to this power of 1 needs no scaling
RUN_LENGTH = 4096  # about how many values the least careful BLAS adds one after another


class Survey(NamedTuple):
    """Of the columns of X and then of y, over rows whose weight is not zero."""

    weight: float  # the largest
    share: float  # Σw, in units of the largest
    mean: Floats
    spread: Floats  # the mean distance from the mean, which unlike a variance cannot overflow
    reach: Floats  # the largest distance from the mean


def survey(block: Block) -> Survey | None:
    if block.weights is not None:
        block = block.take(block.weights != 0)
    if not len(block.X):
        return None
    weights = np.ones(len(block.X)) if block.weights is None else np.asarray(block.weights, float)
    return _summarise(np.concatenate([densely(block.X), block.y], axis=1, dtype=float), weights)


def _summarise(values: Floats, weights: Floats) -> Survey:
    largest = weights.max()
    share = (weights / largest).sum()
    weights = weights / largest / share
    mean = values[0] + weights @ (values - values[0])  # exact for a constant column
    distance = abs(values - mean)
    return Survey(largest, share, mean, weights @ distance, distance.max(axis=0))


def drift(sample: Block, degree: int) -> float:
    """The further error of a long sum, in roundings, where few values repeat.

    Rounding errors mostly cancel, but adding one value again and again repeats one error.
    """
    roots = [] if sample.weights is None else [np.sqrt(sample.weights[:, None], dtype=float)]
    values = np.concatenate([densely(sample.X), sample.y, *roots], axis=1, dtype=float)
    # Whole numbers sum exactly, but their residuals do not: the last column finds repeated rows.
    values = np.sort(np.column_stack([values, values @ np.cos(np.arange(values.shape[1]) + 1)]), 0)
    exact = (values == np.rint(values)) & (abs(values) < 2 ** (19 / max(1, degree)))
    repeats = ((values[1:] == values[:-1]) & ~exact[1:]).sum(axis=0).max()
    return float(RUN_LENGTH * repeats / len(values) / np.sqrt(len(values) - repeats))


def survey_all(dataset: Dataset, loss: Loss) -> Survey:
    """A pass of its own, for when a sample has misled. It raises at the first unusable value."""
    surveys = [found for found in checked(dataset, loss, survey) if found]
    surveys = [each for share in dataset.gather(surveys) for each in share]
    if not surveys:
        raise DataError(NO_WEIGHT)
    return _merge(surveys)


def checked(dataset: Dataset, loss: Loss, work: Callable[[Block], Result]) -> Iterator[Result]:
    """`dataset.scan(work)`, which raises at the first unusable value."""

    def inspect(block: Block) -> tuple[int, tuple[int, str] | None, list[Result]]:
        fault = first_fault(block, dataset.source, loss)
        return len(block.X), fault, [] if fault else [work(block)]

    seen = 0
    for rows, fault, results in dataset.scan(inspect):
        if fault:
            raise DataError(f"row {seen + fault[0]}, {fault[1]}")
        seen += rows
        yield from results


def check_rows(dataset: Dataset, loss: Loss) -> None:
    """Raise at the first unusable value, or if no row has any weight."""
    dataset = dataset.resized(row_cells(dataset.first) + 1 if dataset.first else 1)
    if dataset.in_place:
        sound, rows = dataset.reduce(_sound_rows, np.array(loss.domain))
        if sound == rows > 0:
            return
    counts = list(
        checked(dataset, loss, lambda block: block.weights is None or block.weights.any())
    )
    if not any(dataset.gather(any(counts))):
        raise DataError(NO_WEIGHT)


def _sound_rows(block: Block, domain: Array) -> tuple[Array, Array]:
    """On a device: how many of the rows that count can be used, and how many there are."""
    weights = jnp.ones(len(block.X)) if block.weights is None else block.weights
    parts = [block.X, block.y, *(part[:, None] for part in block[2:] if part is not None)]
    sound = jnp.stack([jnp.isfinite(part).all(axis=1) for part in parts]).all(axis=0)
    sound &= ((block.y >= domain[0]) & (block.y <= domain[1])).all(axis=1)
    return (sound & (weights > 0)).sum(), jnp.count_nonzero(weights)


def _merge(surveys: Iterable[Survey]) -> Survey:
    weight, share, mean, spread, reach = map(np.array, zip(*surveys, strict=True))
    shares = share * (weight / weight.max())
    between = _summarise(mean, shares)
    spread = between.spread + shares @ spread / shares.sum()
    return Survey(weight.max(), shares.sum(), between.mean, spread, between.reach + reach.max(0))


def first_fault(block: Block, rows: Source, loss: Loss) -> tuple[int, str] | None:
    """The first row with a value that cannot be used, and what is wrong with it."""
    X, y, (low, high) = block.X, np.asarray(block.y), loss.domain
    weights = np.ones(len(X)) if block.weights is None else np.asarray(block.weights)
    finite = X.finite_rows() if isinstance(X, Compact) else np.isfinite(X).all(axis=1)
    bad_y = ~np.isfinite(y) | (y < low) | (y > high)
    bad_weight = ~np.isfinite(weights) | (weights < 0)
    bad = (~finite | bad_y.any(axis=1) | bad_weight) & (weights != 0)
    for row in np.flatnonzero(bad)[:1].tolist():
        x, n = densely(X[row : row + 1])[0], X.shape[1]
        column = int(np.concatenate([~np.isfinite(x), bad_y[row], [True]]).argmax())
        value = np.concatenate([x, y[row], weights[row : row + 1]], dtype=float)[column]
        name = (*rows.names, *rows.targets, None)[column]
        if name is None:
            return row, f"weights: {value:g} is not a finite weight of 0 or more"
        place = f"column {column} of X ({name!r})" if column < n else f"target {name!r}"
        if not np.isfinite(value):
            return row, f"{place}: the value is {'NaN' if np.isnan(value) else 'infinite'}"
        return row, f"{place}: {outside(loss.domain, value)}"
    return None


def choose_design(found: Survey, terms: Terms, intercept: bool, shift_targets: bool) -> Design:
    """Shift and scale only where it helps, since doing neither saves a copy of each block."""
    n = len(terms.degrees)
    curved = np.zeros(len(found.mean), bool)
    curved[:n] = np.greater(terms.degrees, 1) if terms.degree > 1 else False
    # A centre of few bits keeps whole numbers exact.
    grain = power_of_two(found.spread) / 16
    centre = np.where(found.spread > 0, np.rint(found.mean / grain) * grain, found.mean)
    centre *= curved | ((abs(found.mean) > FAR_FROM_ZERO * found.spread) & intercept)
    scale = power_of_two(found.reach + abs(found.mean - centre))
    scale[~curved & (abs(np.log2(scale)) < SAFE_EXPONENT)] = 1
    if not shift_targets:
        centre[n:], scale[n:] = 0, 1
    inputs, targets = Shift.of(centre[:n], scale[:n]), Shift.of(centre[n:], scale[n:])
    weight_scale = np.asarray(power_of_two(np.asarray(np.sqrt(found.weight))) ** 2 / 4)
    return Design(terms, intercept, inputs, targets, weight_scale)

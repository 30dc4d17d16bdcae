"""Directions along which a likelihood's cost falls for ever, so that it has no minimum."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Array, Bools, Floats, namespace
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design

FIRST_TEST, TEST_EVERY = 6, 3  # in steps, while progress is slow
UNOPPOSED = 1e-20  # the share of a direction's squared moves that is put down to rounding
NAMED_SHARE = 1e-6  # of the largest term, for a term to be blamed
MOST_NAMED = 4


def is_due(steps: int) -> bool:
    return steps >= FIRST_TEST and steps % TEST_EVERY == 0


def separates(dataset: Dataset, design: Design, loss: Loss, directions: Floats) -> Bools:
    """Whether every row's loss falls for ever, or stays level, along each direction (p, j)."""
    sums = dataset.exact.reduce(_opposition, design, directions, domain=loss.domain)
    return np.asarray((sums.against <= UNOPPOSED * sums.moved) & (sums.moved > 0))


class _Moves(NamedTuple):
    against: Array
    moved: Array


def _opposition(
    block: Block, design: Design, directions: Array, domain: tuple[float, float]
) -> _Moves:
    """A prediction can rise for ever only where y is at its upper end, and likewise fall."""
    block = design.weighed(block)
    moves = design.values(block.X, directions, 0)
    if block.weights is not None:
        moves = moves * (block.weights != 0)[None]
    y = block.y.T
    blocked = namespace(moves).where(moves > 0, y < domain[1], y > domain[0])
    return _Moves((blocked * moves**2).sum(axis=1), (moves**2).sum(axis=1))


def explained(loss: Loss, names: Sequence[str], sizes: Floats) -> str:
    """`sizes` (p,) says how far each term moves along a separating direction."""
    order = np.argsort(-sizes)[:MOST_NAMED]
    leading = [j for j in order if j and sizes[j] > NAMED_SHARE * sizes.max()]
    if not leading:
        return f"the {loss.name} cost has no minimum: every y is the same"
    return (
        f"the {loss.name} cost has no minimum: the data is separable by "
        f"{', '.join(repr(names[j]) for j in leading)}, so θ would grow for ever. Add a penalty "
        "such as l2=1e-4"
    )

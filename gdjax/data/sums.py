"""Adding sums over rows: pytrees, such as NamedTuples, of arrays and `DoubleDouble`s."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeVar

import jax

from gdjax.arrays import Tree
from gdjax.linalg.double_double import DoubleDouble

Sums = TypeVar("Sums")


def _is_double_double(value: object) -> bool:
    return isinstance(value, DoubleDouble)


def each_sum(change: Callable[..., Any], sums: Sums, *others: Tree) -> Sums:
    """`jax.tree.map`, with each double-double kept whole."""
    changed: Sums = jax.tree.map(change, sums, *others, is_leaf=_is_double_double)
    return changed


def add(a: Sums, b: Sums) -> Sums:
    return each_sum(operator.add, a, b)


def pairwise(terms: Iterable[Sums]) -> Sums | None:
    """Add like with like, so that rounding grows with the logarithm of the number of terms."""
    stack: list[Sums] = []
    for count, term in enumerate(terms, 1):
        stack.append(term)
        for _ in range((count & -count).bit_length() - 1):
            stack.append(add(stack.pop(), stack.pop()))
    return reduce(add, reversed(stack)) if stack else None

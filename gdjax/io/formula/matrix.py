"""From factors to the columns of X. A term with a category in it stays a code and a value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, compress, product
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Floats, Ints
from gdjax.data.block import Column
from gdjax.data.compact import Coded
from gdjax.errors import DataError
from gdjax.io.formula.formula import Formula, Term
from gdjax.io.parts import Batch
from gdjax.io.schema import MOST_NAMED_LEVELS


def full_rank(terms: Sequence[tuple[str, ...]], spanning: Sequence[str]) -> list[Term]:
    """Leave out what earlier terms already span, as formulaic does.

    The columns of each `spanning` factor sum to 1.
    """

    def numbers(term: tuple[str, ...]) -> frozenset[str]:
        return frozenset(term).difference(spanning)

    shared = {numbers(term) for term in terms if len(numbers(term)) < len(term)}
    asked = tuple(term for term in terms if numbers(term) in shared)  # no other repeats anything
    answers = dict(zip(asked, _reduced(asked, frozenset(spanning)) if asked else (), strict=True))
    found = (answers.get(term, [[(name, False) for name in term]]) for term in terms)
    return [list(term) for each in found for term in each if term]


@lru_cache(maxsize=32)
def _reduced(terms: tuple[tuple[str, ...], ...], spanning: frozenset[str]) -> list[list[Term]]:
    """What formulaic makes of each term, given two rows of stand-ins for the factors."""
    import formulaic
    import pandas as pd

    factors = list(dict.fromkeys(name for term in terms for name in term))
    short = {name: f"f{at}" for at, name in enumerate(factors)}
    rows = {short[n]: pd.Categorical([0, 1]) if n in spanning else [0.0, 1.0] for n in factors}
    formula = formulaic.Formula([":".join(short[name] for name in term) or "1" for term in terms])
    spec = formula.get_model_matrix(pd.DataFrame(rows), output="numpy").model_spec
    return [
        [
            [(factors[int(each.factor.factor.expr[1:])], each.reduced) for each in scoped.factors]
            for scoped in term.scoped_terms
        ]
        for term in spec.structure
    ]


class _Part(NamedTuple):
    """Columns of X that are one product of numbers, times the indicators of any categories."""

    numbers: list[tuple[str, int]]  # each factor, and which of its columns
    categories: list[tuple[str, bool, int]]  # each, whether it lacks its first level, and its width
    column: Column


def _combinations(choices: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """The first choice varies fastest."""
    return (backwards[::-1] for backwards in product(*choices[::-1]))


def _parts(term: Term, factors: dict[str, Column]) -> Iterator[_Part]:
    columns = [replace(factors[name], reference=reduced) for name, reduced in term]
    categories = [(c.name, c.reference, c.width) for c in columns if c.kind == "category"]
    if (width := math.prod(c.width for c in columns)) > MOST_NAMED_LEVELS:
        name = ":".join(c.name for c in columns)
        raise DataError(f"{name} has {width:,} columns, and a term can have {MOST_NAMED_LEVELS:,}")
    numeric = [c for c in columns if c.kind != "category"]
    for picks in (
        _combinations([range(int(c.reference), c.count) for c in numeric]) if width else ()
    ):
        numbers = [(c.name, j) for c, j in zip(numeric, picks, strict=True)]
        own = {
            c.name: f"{c.name}[{j + 1}]" if c.count > 1 else c.names[0]
            for c, j in zip(numeric, picks, strict=True)
        }
        name = ":".join(own.get(c.name, c.name) for c in columns)
        if len(columns) == 1 and columns[0].count == 1:
            column = columns[0] if categories else factors[columns[0].name]
        elif categories:
            choices = [[own[c.name]] if c.name in own else c.names for c in columns]
            names = tuple(map(":".join, _combinations(choices)))
            column = Column(name, "category", names, reference=False, crossed=True)
        else:
            column = Column(name)
        yield _Part(numbers, categories, column)


class TermLayout:
    """Calling it makes X from a batch, and from the codes of the formula's categories in order."""

    def __init__(self, formula: Formula) -> None:
        self._factors = formula.factors
        self._parts = [part for term in formula.terms for part in _parts(term, formula.factors)]
        self.columns = tuple(part.column for part in self._parts)
        self.categories = tuple(c for c in formula.factors.values() if c.kind == "category")
        starts = accumulate((column.width for column in self.columns), initial=0)
        self._starts = tuple(compress(starts, (part.categories for part in self._parts)))

    def __call__(self, batch: Batch, codes: Sequence[Ints]) -> Floats | Coded:
        levels = dict(zip((c.name for c in self.categories), codes, strict=True))
        values = {
            name: batch.numbers(name, column.kind).reshape(batch.rows, column.count)
            for name, column in self._factors.items()
            if name not in levels
        }

        def products(parts: list[_Part]) -> Floats:
            columns = np.ones((len(parts), batch.rows))
            for part, column in zip(parts, columns, strict=True):
                for name, j in part.numbers:
                    column *= values[name][:, j]
            return columns.T

        numbers = products([part for part in self._parts if not part.categories])
        if not (coded := [part for part in self._parts if part.categories]):
            return numbers
        marks = np.array([_marks(part, levels) for part in coded], np.int32).T
        scales = products(coded) if any(part.numbers for part in coded) else None
        return Coded(numbers, marks, scales, tuple(p.column.width for p in coded), self._starts)


def _marks(part: _Part, levels: dict[str, Ints]) -> Ints:
    """For each row, the number of its indicator from 1, or 0 if it has none."""
    places = [levels[name] - reduced for name, reduced, _ in part.categories]
    strides = accumulate((width for _, _, width in part.categories), mul, initial=1)
    marks = sum(map(mul, places, strides), start=1)
    return np.where(np.min(places, axis=0) >= 0, marks, 0)

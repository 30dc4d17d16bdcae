"""Which products of columns a polynomial model has, and how to compute them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement, compress, groupby, product
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import Bools, Ints
from gdjax.core.arguments import whole_number
from gdjax.data.block import Column, name_at, singly
from gdjax.errors import DataError, suggestion
from gdjax.linalg.double_double import concatenate

Degree: TypeAlias = int | Mapping[Any, int]
Monomial: TypeAlias = tuple[int, ...]  # sorted column numbers: x₀²x₂ is (0, 0, 2)
_Selector: TypeAlias = slice | NDArray[np.int32]

MAX_TERMS = 2**25
MOST_FACTORED = 10_000  # terms; beyond them no terms × terms matrix is formed
MAX_DEGREE = 50
INDICATORS = ("boolean", "category")


@dataclass(frozen=True)
class Terms:
    """The constant, then the monomials in the order of scikit-learn's PolynomialFeatures."""

    degrees: tuple[int, ...]  # for each column of X
    crossed: bool  # whether the columns of degree above 1 also multiply each other

    @cached_property
    def degree(self) -> int:
        return max(self.degrees, default=0)

    @cached_property
    def linear(self) -> Bools:
        """For each column, whether it is a term."""
        return np.frombuffer(bytes(self.degrees), np.uint8) > 0

    def _curved(self, degree: int) -> list[int]:
        return [column for column, highest in enumerate(self.degrees) if highest >= degree]

    @cached_property
    def count(self) -> int:
        if not self.crossed or self.degree < 2:
            return 1 + sum(self.degrees)
        return math.comb(len(self._curved(2)) + self.degree, self.degree) + self.degrees.count(1)

    @cached_property
    def monomials(self) -> list[Monomial]:
        found: list[Monomial] = [()]
        for degree in range(1, self.degree + 1):
            if self.crossed:
                found += combinations_with_replacement(self._curved(degree), degree)
            else:
                found += [(column,) * degree for column in self._curved(degree)]
        return found

    @cached_property
    def index(self) -> dict[Monomial, int]:
        return {monomial: number for number, monomial in enumerate(self.monomials)}

    @cached_property
    def factors(self) -> Bools:
        """For each term above degree 1, the columns that it holds."""
        higher = self.monomials[1 + np.count_nonzero(self.degrees) :]
        holds = np.zeros((len(higher), len(self.degrees)), bool)
        for row, monomial in zip(holds, higher, strict=True):
            row[list(monomial)] = True
        return holds

    @cached_property
    def _levels(self) -> list[tuple[_Selector, _Selector]]:
        """For each degree: every term's parent within the degree below, and its last factor."""
        if self.degree == 1 and self.linear.all():  # there may be millions of columns
            return [(slice(0), slice(len(self.degrees)))]
        levels, start = [], 0
        for _, group in groupby(self.monomials[1:], len):
            level = list(group)
            parents = [self.index[monomial[:-1]] - start for monomial in level]
            levels.append((_selector(parents), _selector([monomial[-1] for monomial in level])))
            start = self.index[level[0]]
        return levels

    def evaluate(self, first: Any, later: Any) -> Any:
        """All terms but the constant, (p − 1, b), from columns (n, b) that may be `DoubleDouble`.

        Each monomial takes its first factor from `first`, and any others from `later`.
        """
        if not self._levels:
            return first[:0]
        levels = [first[self._levels[0][1]]]
        for parents, factors in self._levels[1:]:
            levels.append(levels[-1][parents] * later[factors])
        return concatenate(levels) if len(levels) > 1 else levels[0]

    def monomial(self, term: int) -> Monomial:
        """Without listing them all, if it is linear."""
        if term > len(self._linear_columns):
            return self.monomials[term]
        return (int(self._linear_columns[term - 1]),) if term else ()

    @cached_property
    def _linear_columns(self) -> Ints:
        return np.flatnonzero(self.linear)

    def name(self, term: int, columns: Sequence[Column]) -> str:
        monomial = self.monomial(term)
        return _named(monomial, {at: name_at(columns, at) for at in monomial})

    def names(self, columns: Sequence[str]) -> tuple[str, ...]:
        if self.degree < 2:
            return ("intercept", *compress(columns, self.degrees))
        return tuple(_named(monomial, columns) for monomial in self.monomials)


def _named(monomial: Monomial, columns: Sequence[str] | Mapping[int, str]) -> str:
    powers = Counter(monomial).items()
    factors = (f"{columns[j]}^{power}" if power > 1 else columns[j] for j, power in powers)
    return "*".join(factors) if monomial else "intercept"


def _selector(numbers: list[int]) -> _Selector:
    """A slice where possible, because it copies nothing.

    JAX remembers how it cast an array even after the x64 setting changes, so int32 needs no cast.
    """
    run = range(numbers[0], numbers[0] + len(numbers))
    return slice(run.start, run.stop) if numbers == list(run) else np.array(numbers, np.int32)


@lru_cache(maxsize=32)
def binomial_expansion(terms: Terms, keep_first: bool) -> Ints:
    """Entries (f, e, g, count) such that term e at x + c is Σ count · term f at x · term g at c.

    With `keep_first`, the first factor of each term is not moved by c.
    """
    entries = []
    for number, monomial in enumerate(terms.monomials):
        kept, powers = monomial[:keep_first], Counter(monomial[keep_first:])
        for taken in product(*(range(power + 1) for power in powers.values())):
            at_x = Counter(dict(zip(powers, taken, strict=True)))
            f, g = (*kept, *at_x.elements()), tuple((powers - at_x).elements())
            count = math.prod(map(math.comb, powers.values(), taken))
            entries.append((terms.index[f], number, terms.index[g], count))
    return np.array(entries).T


@lru_cache(maxsize=32)
def shared_terms(degrees: tuple[int, ...], crossed: bool) -> Terms:
    """One object for equal models, so that its tables are built once."""
    return Terms(degrees, crossed)


def choose_terms(columns: Sequence[Column], degree: Degree) -> Terms:
    """The terms that the option `degree` asks for. Indicators are never powered or crossed."""
    inputs = sum(column.width for column in columns)
    if inputs > MAX_TERMS:
        raise DataError(f"there are {inputs:,} inputs, and the limit is {MAX_TERMS:,}")
    if isinstance(degree, Mapping):
        columns = singly(columns)
        wanted = [1] * len(columns)
        for key, value in degree.items():
            at = _position(columns, key)
            wanted[at] = whole_number(f"the degree of {key!r}", value, 0) or 0
            if columns[at].kind in INDICATORS and wanted[at] > 1:
                raise DataError(f"column {key!r} is categorical, so it has no powers")
    elif degree is None:
        raise DataError("degree must be an integer, or a mapping from columns to integers")
    else:
        wanted = [whole_number("degree", degree, 0) or 0] * len(columns)
    degrees: list[int] = []
    for column, highest in zip(columns, wanted, strict=True):
        degrees += [min(highest, 1) if column.kind in INDICATORS else highest] * column.width
    terms = shared_terms(tuple(degrees), not isinstance(degree, Mapping))
    if terms.degree > MAX_DEGREE:
        raise DataError(f"degree {terms.degree} is above the limit of {MAX_DEGREE}")
    if terms.count - 1 > MAX_TERMS:
        raise DataError(
            f"degree {terms.degree} on {len(degrees):,} inputs gives {terms.count:,} terms, and "
            f"the limit is {MAX_TERMS:,}: use fewer inputs, or curve only some, as in "
            f"degree={{{name_at(columns, 0)!r}: 2}}"
        )
    return terms


def check_factorable(terms: Terms) -> None:
    if terms.count - 1 > MOST_FACTORED:
        raise DataError(
            f"there are {terms.count:,} terms, and the limit here is {MOST_FACTORED:,}: only "
            "`fit`, `select`, and `solve` on a sparse X go further"
        )


def _position(columns: Sequence[Column], key: Any) -> int:
    names = [column.name for column in columns]
    for spelling in (str, lambda name: str(name).strip().casefold()):
        matches = [at for at, name in enumerate(names) if spelling(name) == spelling(key)]
        if len(matches) == 1:
            return matches[0]
    if isinstance(key, Integral) and key in range(len(names)) and not any(map(str.isdigit, names)):
        return int(key)
    raise DataError(f"degree names an unknown column {key!r}; {suggestion(str(key), names)}")

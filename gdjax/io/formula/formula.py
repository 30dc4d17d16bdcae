"""A formula with all that it has learnt, which a model keeps as plain data."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from gdjax.data.block import Column, Reading
from gdjax.io.formula.listed import column_of, unlisted
from gdjax.io.formula.syntax import check_formula, refuse_unlisted
from gdjax.io.formula.transforms import State

# A product of factors. Each has its name, and whether its first level or column is left out.
Term: TypeAlias = list[tuple[str, bool]]


@dataclass
class Formula:
    """A factor is a column of the table, or is computed from some by its code."""

    text: str
    codes: dict[str, str] = field(default_factory=dict)  # of each computed factor, by its name
    inputs: dict[str, Column] = field(default_factory=dict)  # the table's columns that it reads
    states: dict[str, State] = field(default_factory=dict)  # of each call that learns, by its code
    factors: dict[str, Column] = field(default_factory=dict)  # those on the right
    terms: list[Term] = field(default_factory=list)  # but for the intercept
    targets: list[str] = field(default_factory=list)
    offset: str | None = None
    dot: list[str] | None = None  # the columns that `.` stands for, if it is used
    own: dict[str, Any] = field(default_factory=dict)  # the caller's functions, and their arguments

    def tree(self, factor: str) -> ast.expr:
        return _tree(self.codes[factor])

    def reads(self, factors: Iterable[str]) -> list[str]:
        """The table's columns that these need."""
        each = (columns_in(self.tree(name)) if name in self.codes else [name] for name in factors)
        return list(dict.fromkeys(name for names in each for name in names))

    def plain(self) -> dict[str, Any]:
        columns = {key: list(map(asdict, vars(self)[key].values())) for key in _COLUMNS}
        return vars(self) | columns

    @staticmethod
    def of(plain: Mapping[str, Any]) -> "Formula":
        def by_name(saved: Iterable[Any]) -> dict[str, Column]:
            return {c["name"]: Column(**c | {"levels": tuple(c["levels"])}) for c in saved}

        return Formula(**{**plain, **{key: by_name(plain[key]) for key in _COLUMNS}})


_COLUMNS = ("inputs", "factors")


@lru_cache(maxsize=1024)
def _tree(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def columns_in(node: ast.AST) -> Iterator[str]:
    return (name for part in ast.walk(node) if (name := column_of(part)) is not None)


def formula_inputs(reading: Reading) -> tuple[Column, ...]:
    """The table's columns that a model with a formula needs to predict.

    Text has some or all of its levels, and so has a number that is also used in `C`.
    """
    assert reading.formula
    formula = Formula.of(reading.formula)
    names = formula.reads([*formula.factors, *filter(None, [formula.offset])])
    return tuple(formula.inputs[name] for name in names)


def check_saved(reading: Reading) -> None:
    """Refuse a model, on its way to or from a file, if its formula could run anything unlisted."""
    if reading.formula is None:
        return
    formula = Formula.of(reading.formula)
    refuse_unlisted(list(formula.own))
    check_formula(formula.text)
    try:
        trees = list(map(formula.tree, formula.codes))
    except (SyntaxError, MemoryError) as error:
        raise ValueError(f"its formula cannot be read: {error}") from None
    refuse_unlisted([name for tree in trees for name in unlisted(tree, names=False)])

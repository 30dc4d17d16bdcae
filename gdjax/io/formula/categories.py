"""The options of `C()`: the order of a category's levels, and which is the reference."""

import ast
from dataclasses import replace
from typing import Any, NamedTuple

from gdjax.data.block import Column
from gdjax.errors import DataError, suggestion
from gdjax.io.formula.evaluate import positions_of
from gdjax.io.formula.listed import TREATMENTS, dotted, function_of
from gdjax.io.formula.names import Binder
from gdjax.io.formula.syntax import label


class Coding(NamedTuple):
    reference: Any = None
    levels: list[Any] | None = None


def coding_of(factor: ast.expr, binder: Binder) -> tuple[ast.expr, Coding | None]:
    """The factor with its names bound and, if it is a call of `C`, with its options taken out."""
    if not (isinstance(factor, ast.Call) and function_of(factor) == "C" and factor.args):
        return binder.bind(factor), None
    refusal = DataError(
        f"{label(factor)} cannot be used: C takes a column, and may take a reference level and "
        "an order, as in C(city, Treatment('Oslo')) or C(size, levels=['S', 'M', 'L'])"
    )
    options = dict(zip(("contrasts", "levels", None), factor.args[1:], strict=False))
    options |= {keyword.arg: keyword.value for keyword in factor.keywords}
    contrasts, levels = options.pop("contrasts", None), options.pop("levels", None)
    given: list[ast.expr] = []
    if isinstance(contrasts, ast.Call):
        given = [*contrasts.args, *(keyword.value for keyword in contrasts.keywords)]
        contrasts = contrasts.func
    if options or len(given) > 1 or (contrasts and dotted(contrasts) not in TREATMENTS):
        raise refusal
    nothing = ast.Constant(None)
    bound = binder.bind(given[0] if given else nothing), binder.bind(levels or nothing)
    try:
        coding = Coding(*map(ast.literal_eval, bound))
    except ValueError:
        raise refusal from None
    if not isinstance(coding.levels, list | tuple | None):
        raise refusal
    return ast.Call(factor.func, [binder.bind(factor.args[0])], []), coding


def ordered(column: Column, coding: Coding | None) -> Column:
    """With the reference first. A listed level that no row has is dropped."""
    if coding is None:
        return column
    order = list(range(len(column.levels)))
    if coding.levels is not None:
        given = [at for at in positions_of(coding.levels, column.levels) if at >= 0]
        for at in sorted(set(order) - set(given)):
            raise DataError(f"{column.name} does not list the level {column.levels[at]!r}")
        order = given
    if coding.reference is not None:
        order = positions_of([coding.reference], column.levels) + order
        if order[0] < 0:
            advice = suggestion(str(coding.reference), column.levels)
            raise DataError(f"{column.name}: no row has the level {coding.reference!r}; {advice}")
    return replace(column, levels=tuple(column.levels[at] for at in dict.fromkeys(order)))

"""The passes in which a formula learns its knots, means and scales, and what its factors are."""

import ast
from collections.abc import Iterator
from contextlib import closing
from functools import reduce
from typing import Any

import numpy as np

from gdjax.data.block import Column, Kind
from gdjax.data.hosts import Gather
from gdjax.data.threads import prefetch
from gdjax.errors import DataError
from gdjax.io.choose import first_batch
from gdjax.io.formula.evaluate import Evaluator
from gdjax.io.formula.formula import Formula, columns_in
from gdjax.io.formula.listed import function_of, unlisted
from gdjax.io.formula.summaries import Learner, Summary
from gdjax.io.formula.syntax import label
from gdjax.io.formula.table import Factors, FormulaTable, computing, labelled_column, sliced
from gdjax.io.formula.transforms import TRANSFORMS, State
from gdjax.io.parts import Batch
from gdjax.io.values import Text

_BLANKS = {
    "category": Text.of(["a"]),
    "date": np.zeros(1, "M8[D]"),
    "duration": np.zeros(1, "m8[D]"),
}
ROUNDING = 1e-6  # the same row may round differently among other rows, even in float32


def _unlearnt(node: ast.AST, formula: Formula) -> Iterator[ast.Call]:
    """The calls that have no state yet, and hold no others that have none."""
    inner = [call for part in ast.iter_child_nodes(node) for call in _unlearnt(part, formula)]
    name = function_of(node)
    if inner or name not in TRANSFORMS or name in formula.own:
        yield from inner
    elif isinstance(node, ast.Call) and ast.unparse(node) not in formula.states:
        yield node


def learn_states(table: FormulaTable, gather: Gather) -> None:
    """Fill in `states`, each from all the rows in which its argument has a value.

    The calls share their passes, but one such as bs(center(x)) waits for what it holds.
    """
    formula = table.formula
    started: dict[str, Learner[State]] = {}
    found: dict[str, Any] = {}
    while calls := {
        ast.unparse(call): call
        for name in formula.codes
        for call in _unlearnt(formula.tree(name), formula)
    }:
        wanted = {}
        for code, call in calls.items():
            with computing(label(call)):
                try:
                    if code not in started:
                        started[code] = _learner(call, formula)
                    wanted[code] = started[code].send(found.get(code))
                except StopIteration as end:
                    formula.states[code] = end.value
                except DataError as error:
                    raise ValueError(error) from None
        if wanted:
            found = _summarised(table, calls, wanted, gather)


def _learner(call: ast.Call, formula: Formula) -> Learner[State]:
    options = [*call.args[1:], *call.keywords]
    if not call.args or any(name for option in options for name in columns_in(option)):
        raise ValueError("it takes one column, as its first argument")
    no_rows: Any = None
    value = Evaluator(no_rows, {}, {}, formula.own, {}).value
    keywords = {str(each.arg): value(each.value) for each in call.keywords}
    try:
        return TRANSFORMS[str(function_of(call))].learn(*map(value, call.args[1:]), **keywords)
    except TypeError as error:
        raise ValueError(str(error).replace(str(error).split()[0], "it", 1)) from None


def _summarised(
    table: FormulaTable, calls: dict[str, ast.Call], wanted: dict[str, Summary], gather: Gather
) -> dict[str, Any]:
    formula = table.formula
    labels = {code: label(calls[code]) for code in wanted}

    def in_batch(batch: Batch) -> dict[str, Any]:
        evaluator, found = Evaluator(batch, formula.inputs, formula.states, formula.own, {}), {}
        for code, summary in wanted.items():
            with computing(labels[code]):
                x = evaluator.vector(calls[code].args[0])
                usable = np.isfinite(x)
                for name in columns_in(calls[code]):
                    usable &= ~evaluator.missing(name)
                if usable.any():
                    found[code] = summary.of(x[usable])
        return found

    def merged(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        return a | {k: wanted[k].merge(a[k], b[k]) if k in a else b[k] for k in b}

    names = [name for code in wanted for name in columns_in(calls[code])]
    written = [name for name in names if formula.inputs[name].kind == "category"]
    with closing(prefetch(in_batch, table.short_batches(names, written))) as batches:
        own: dict[str, Any] = reduce(merged, batches, {})
    found: dict[str, Any] = reduce(merged, gather(own))
    for code in (code for code in wanted if code not in found):
        raise DataError(f"{table.label} has no row in which {labels[code]} has a finite value")
    return found


def find_factors(table: FormulaTable, gather: Gather) -> dict[str, Column]:
    """The kind and width of each computed factor. Only the caller's code needs real rows for it."""
    formula = table.formula
    names = list(formula.codes)
    if not (formula.own or any(any(unlisted(formula.tree(n), names=False)) for n in names)):
        blanks = {name: _BLANKS.get(c.kind, np.zeros(1)) for name, c in formula.inputs.items()}
        batch: Batch | None = Batch(blanks, 1, table.label, 0, table.dialect)
    elif batch := first_batch(table, names):
        for name in (name for name in names if not labelled_column(formula, name)):
            _check_by_row(name, batch, formula)
    found = {name: _factor(name, batch, formula) for name in names} if batch else {}
    return next(filter(None, gather(found)), {})


def _factor(name: str, batch: Batch, formula: Formula) -> Column:
    if labelled_column(formula, name):
        return Column(name, "category")
    tree = formula.tree(name)
    values = _value(name, batch, formula)
    if isinstance(values, Text) or (function_of(tree) == "C" and values.ndim == 1):
        return Column(name, "category")
    if function_of(tree) == "C" or values.dtype.kind not in "biuf" or not values.size:
        raise DataError(f"the formula's {name} must give numbers, or one label for each row")
    kind: Kind = "boolean" if values.dtype == bool else "number"
    return Column(name, kind, count=values.size // batch.rows)


def _value(name: str, rows: Batch, formula: Formula) -> Any:
    return Factors(rows, formula, formula.reads([name]), strict=False)[name]


def _check_by_row(name: str, rows: Batch, formula: Formula) -> None:
    """The caller's code sees a batch at a time, so it must not look from one row to another."""

    def comparable(rows: Batch) -> Any:
        values = _value(name, rows, formula)
        if isinstance(values, Text):
            return np.array(values.distinct, object)[values.codes]
        return values

    whole, half = comparable(rows), rows.rows // 2
    for start, stop in ((0, half), (half, rows.rows), (half, half + 1)) if half else ():
        part, among = comparable(sliced(rows, start, stop)), whole[start:stop]
        if part.shape != among.shape:
            same = False
        elif part.dtype.kind == among.dtype.kind == "f":
            same = np.allclose(part, among, ROUNDING, 0, equal_nan=True)
        else:  # a row with no value may give a column of no type
            same = bool(((part == among) | (part != part)).all())
        if not same:
            raise DataError(
                f"the formula's {name} gives a row a value that depends on the other rows, so new "
                "rows could not be predicted: use center, scale, poly, bs or cr, which remember "
                "what they learn, or compute it as a column of the table"
            )

"""A table and a formula as a `Source`, whose columns are the formula's terms."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gdjax.data.block import MOST_SPANNED, SPANNED_ROWS, Column, Reading, Roles, Source, spans_of
from gdjax.data.hosts import Gather
from gdjax.errors import DataError
from gdjax.io.choose import Chosen, choose, choose_names, first_batch, on_every_host
from gdjax.io.encode import Encoding, Unseen
from gdjax.io.formula.categories import Coding, coding_of, ordered
from gdjax.io.formula.formula import Formula, columns_in, formula_inputs
from gdjax.io.formula.learn import find_factors, learn_states
from gdjax.io.formula.listed import column_of, function_of
from gdjax.io.formula.matrix import TermLayout, full_rank
from gdjax.io.formula.names import Binder, callers_scope
from gdjax.io.formula.syntax import label, sides, terms_of
from gdjax.io.formula.table import COMPLETE, FormulaTable, labelled_column
from gdjax.io.parts import batch_rows, loosely
from gdjax.io.schema import FEW_LEVELS, MOST_LEVELS, Named
from gdjax.io.table import encoding_like, is_table, new_encoding, rows_of, settled_columns


class _Factors:
    """Calling it names a factor, and notes its code in the table's formula."""

    def __init__(self, table: FormulaTable) -> None:
        self._formula, self._binder = table.formula, Binder(table.parts[0], callers_scope())
        self._formula.own = self._binder.own
        self.written: dict[str, str] = {}  # the code of every factor, columns included
        self.codings: dict[str, Coding] = {}

    def __call__(self, written: ast.expr) -> str:
        name = label(written)
        tree, coding = coding_of(written, self._binder)
        name = column_of(tree) or name
        if self.written.setdefault(name, code := ast.unparse(tree)) != code:
            raise DataError(f"{name!r} is both a column and a computed term: rename the column")
        if not any(columns_in(tree)):
            raise DataError(f"the formula's {name} uses no column of the table")
        if column_of(tree) is None:
            self._formula.codes[name] = code
        if coding:
            self.codings[name] = coding
        return name


def open_formula(source: Any, y: Any, wanted: Roles, gather: Gather) -> Source:
    """A table's complete rows, for a fit."""
    formula = Formula(wanted.formula)
    table = FormulaTable(source, formula)
    factors = _Factors(table)
    roles, terms = _choose(table, factors, y, wanted, gather)
    right = list(dict.fromkeys(name for term in terms for name in term))
    used = dict.fromkeys([*right, *formula.targets, *filter(None, [formula.offset])])
    formula.codes = {name: code for name, code in formula.codes.items() if name in used}
    mine = terms, formula.targets, formula.codes
    if any(theirs != mine for theirs in gather(mine)):
        raise DataError("the hosts differ in their formulas, or in how they spell its columns")
    unlisted = set(roles.features if wanted.features is None else ()).difference(factors.written)
    named = Named(_only_labels(formula, used, roles, wanted), unlisted, wanted.labels)

    names = formula.reads(used)
    attached = [key for key in roles.targets if key not in used]
    found = settled_columns(table, names + attached, named.categorical, unlisted, roles, gather)
    formula.inputs = dict(zip(names, found, strict=False))
    learn_states(table, gather)
    known = {column.name: column for column in found} | find_factors(table, gather)
    formula.factors = {name: known[name] for name in right}
    for name in (name for name in used if known[name].count > 1 and name not in right):
        raise DataError(f"the formula's {name} has {known[name].count} columns, and must have one")

    always = wanted.labels == "always"
    targets = [Column(key, "category") if always else known[key] for key in roles.targets]
    categories, named = _categories(formula, named)
    columns = (Column(COMPLETE), *categories)
    encoding = new_encoding(table, columns, targets, roles, wanted.domain, named, gather)
    _keep_levels(formula, encoding.columns[1:], factors.codings)
    formula.terms = full_rank(terms, [name for name in right if _sums_to_one(formula, name)])
    table.dialect.reading.formula = formula.plain()
    table.dialect.reading.spans = _spans(table)
    return _with_terms(table, encoding, roles.targets)


def _choose(
    table: FormulaTable, factors: _Factors, y: Any, wanted: Roles, gather: Gather
) -> tuple[Chosen, list[tuple[str, ...]]]:
    """The roles, with the columns that `.` stands for as the features, and the terms."""
    formula = table.formula
    left, right = sides(formula.text)
    if bool(left) != (y is None):
        raise DataError(
            "the formula names the target, so leave y out"
            if left
            else f"the formula needs a target on the left of ~, as in 'y ~ {formula.text:.60}'"
        )
    if wanted.features is not None and "." not in right:
        raise DataError("with a formula, features says what . stands for, and this one has no .")
    formula.targets = list(map(factors, left))
    features = wanted.features if "." in right else []
    asked = wanted._replace(features=features, categorical=None)
    roles = choose(table, formula.targets or y, asked, formula.reads(formula.targets))
    categorical = [] if wanted.categorical is None else choose_names(table, wanted.categorical)
    roles = roles._replace(features=on_every_host(roles.features, gather), categorical=categorical)
    formula.dot = roles.features if "." in right else None
    terms = [t for t in terms_of(formula.text, factors, roles.features) if t or wanted.intercept]
    for term in list(terms):
        for name in term:
            if name in roles.targets:
                raise DataError(f"{name!r} is both the target and a feature")
            if name in formula.codes and function_of(formula.tree(name)) == "offset":
                if len(term) > 1 or roles.offset:
                    raise DataError(f"{name} must be a term of its own, and the only offset")
                formula.offset, roles = name, roles._replace(offset=name)
                terms.remove(term)
    return roles, terms


def _only_labels(formula: Formula, used: Collection[str], roles: Chosen, wanted: Roles) -> set[str]:
    """The columns that are categories whatever they hold."""
    elsewhere = formula.reads(name for name in used if not labelled_column(formula, name))
    classes = roles.targets if wanted.labels == "always" else ()
    return {*roles.categorical, *classes, *set(formula.reads(used)).difference(elsewhere)}


def _categories(formula: Formula, named: Named) -> tuple[list[Column], Named]:
    """What needs levels. Text that is only compared gets some too, which a plot can offer.

    Only a column that is a term by itself may be refused for looking like an identifier.
    """
    computed = [name for name in formula.factors if not labelled_column(formula, name)]
    columns = {name: formula.inputs[name] for name in formula.reads(computed)} | formula.factors
    sure = {name for name in columns if name in formula.codes or name not in formula.factors}
    categories = [column for column in columns.values() if column.kind == "category"]
    return categories, named._replace(categorical=sure.union(named.categorical))


def _keep_levels(formula: Formula, found: Sequence[Column], codings: dict[str, Coding]) -> None:
    for column in found:
        levels = column.levels[:FEW_LEVELS]
        if column.name in formula.factors:
            formula.factors[column.name] = ordered(column, codings.get(column.name))
            levels = formula.factors[column.name].levels[:MOST_LEVELS]
        read = formula.inputs.get(labelled_column(formula, column.name) or column.name)
        if read and len(levels) > len(read.levels):
            formula.inputs[read.name] = replace(read, levels=levels)


def _spans(table: FormulaTable) -> dict[str, list[float]]:
    numeric = [c for c in formula_inputs(table.dialect.reading) if c.kind != "category"]
    names = [column.name for column in numeric]
    if not (0 < len(names) <= MOST_SPANNED and (batch := first_batch(table, names))):
        return {}
    every = max(1, batch.rows // SPANNED_ROWS)
    return spans_of(names, np.transpose([batch.numbers(c.name, c.kind)[::every] for c in numeric]))


def _sums_to_one(formula: Formula, name: str) -> bool:
    state = formula.states.get(formula.codes.get(name, ""), {})
    return formula.factors[name].kind == "category" or bool(state.get("sums_to_one"))


def _with_terms(table: FormulaTable, encoding: Encoding, targets: dict[str, str]) -> Source:
    terms = TermLayout(table.formula)
    table.height = batch_rows(len(terms.columns) + len(targets))
    columns = (Column(COMPLETE), *terms.categories)
    return rows_of(table, replace(encoding, columns=columns, layout=terms), targets)


def open_formula_like(
    source: Any, reading: Reading, y: Any, wanted: Roles, unseen: Unseen
) -> Source:
    """A table as the terms of an earlier fit.

    Naming the column from which the formula computes its target means that target.
    """
    assert reading.formula
    formula = Formula.of(reading.formula)
    if not is_table(source):
        raise DataError(
            "a model with a formula finds its columns by name: pass a data frame, a file or a dict"
        )
    if isinstance(y, str) and len(formula.targets) == 1:
        read = map(loosely, formula.reads(formula.targets))
        y = formula.targets if loosely(y) in read else y
    table = FormulaTable(source, formula, reading, strict=unseen != "nan")
    if wanted.features:  # these columns of the table, in place of the terms
        columns = (*wanted.features, Column(COMPLETE))
        return rows_of(table, *encoding_like(table, columns, reading, y, wanted, unseen))
    columns = (Column(COMPLETE),)
    return _with_terms(table, *encoding_like(table, columns, reading, y, wanted, unseen))

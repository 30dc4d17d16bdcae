"""The value of a factor on a batch of rows, found by walking its syntax tree."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from gdjax.arrays import Bools, Floats
from gdjax.data.block import Column
from gdjax.io import cells
from gdjax.io.formula.listed import (
    DATE_PARTS,
    NUMERIC,
    OPERATORS,
    column_of,
    dotted,
    function_of,
    operands,
)
from gdjax.io.formula.transforms import TRANSFORMS, State
from gdjax.io.frames import as_column
from gdjax.io.parts import Batch
from gdjax.io.values import Text, as_labels, coder, from_arrow, is_level

MILLISECONDS_IN_A_DAY = 1000 * cells.SECONDS_IN_A_DAY


@dataclass(frozen=True)
class Evaluator:
    """A value is a number, a text, a list of them, or for each row an array or a `Text`."""

    batch: Batch
    inputs: Mapping[str, Column]
    states: Mapping[str, State]  # by the text of the call
    own: Mapping[str, Any]
    _read: dict[str, Any]

    def column(self, name: str) -> Floats | Text:
        if name not in self._read:
            if (kind := self.inputs[name].kind) == "category":
                self._read[name] = self.batch.get(name, as_labels)
            else:
                numbers = self.batch.numbers(name, kind)
                self._read[name] = numbers if numbers.dtype.kind == "f" else numbers.astype(float)
        values: Floats | Text = self._read[name]
        return values

    def missing(self, name: str) -> Bools:
        values = self.column(name)
        if isinstance(values, Text):
            blank = np.array([not is_level(label, values) for label in values.distinct])
            return np.asarray(blank[values.codes])
        for row in np.flatnonzero(np.isinf(values))[:1].tolist():
            raise self.batch.error(name, row, f"{values[row]} is not finite")
        return np.isnan(values)

    def value(self, node: ast.expr) -> Any:
        if (name := column_of(node)) is not None:
            return self.column(name)
        if not self._is_listed(node):
            return _from_own(self._for_own(node))
        match node:
            case ast.Constant():
                return node.value
            case ast.List() | ast.Tuple():
                return [self.value(item) for item in node.elts]
            case ast.UnaryOp():
                return OPERATORS[type(node.op)](self.numbers(node.operand))
            case ast.BinOp():
                return OPERATORS[type(node.op)](self.numbers(node.left), self.numbers(node.right))
            case ast.Compare():
                sides = pairwise(map(self.value, (node.left, *node.comparators)))
                return reduce(np.logical_and, map(_compared, node.ops, sides))
            case ast.Attribute(value=ast.Attribute(value=date)):
                times = self._times(date)
                return np.where(np.isnat(times), np.nan, DATE_PARTS[node.attr](times))
        assert isinstance(node, ast.Call)
        return self._called(str(function_of(node)), node)

    def numbers(self, node: ast.expr) -> Any:
        """As float64, so that no integer overflows or grows without bound."""
        value = self.value(node)
        if isinstance(value, Text | str | list | None):
            what = "holds text" if isinstance(value, Text) else "is not a column or a number"
            raise ValueError(f"{column_of(node) or ast.unparse(node):.80} {what}")
        return np.asarray(value, float)

    def vector(self, node: ast.expr) -> Floats:
        values: Floats = self.numbers(node)
        if values.shape != (self.batch.rows,):
            raise ValueError("its first argument must have one number for each row")
        return values

    def _is_listed(self, node: ast.expr) -> bool:
        shadowed = isinstance(node, ast.Call) and dotted(node.func) in self.own
        return operands(node) is not None and not shadowed

    def _called(self, name: str, call: ast.Call) -> Any:
        if name in TRANSFORMS:
            x = self.vector(call.args[0])
            finite = np.where(np.isfinite(x), x, np.nan)
            return TRANSFORMS[name].apply(finite, **self.states[ast.unparse(call)])
        if call.keywords:
            raise ValueError(f"{name} takes no keywords here")
        match name, call.args:
            case "I" | "C" | "offset", [only]:
                return self.value(only)
            case "isin", [values, ast.List(elts=items) | ast.Tuple(elts=items)]:
                value = self.value(values)
                found = (_compared(ast.Eq(), (value, self.value(item))) for item in items)
                return reduce(np.logical_or, found, np.zeros(self.batch.rows, bool))
            case "where", [condition, *choices] if len(choices) == 2:
                a, b = (_spelt(self.value(choice)) for choice in choices)
                return _from_own(np.where(self.numbers(condition), a, b))
            case _, arguments if name in NUMERIC and len(arguments) <= NUMERIC[name][1]:
                return NUMERIC[name][0](*map(self._optional, arguments))
        raise ValueError(f"these are not the arguments that {name} takes")

    def _optional(self, node: ast.expr) -> Any:
        absent = isinstance(node, ast.Constant) and node.value is None
        return None if absent else self.numbers(node)

    def _times(self, node: ast.expr) -> Any:
        """As datetime64, on the clock of the column's own time zone if its type has one."""
        name = column_of(node)
        if name is None or self.inputs[name].kind != "date":
            raise ValueError(f"{name or ast.unparse(node)} is not a column of dates")
        stored = self.batch.columns[name]
        if getattr(getattr(stored, "type", None), "tz", None):
            import pyarrow.compute as pc

            return from_arrow(pc.local_timestamp(stored))
        return (self.numbers(node) * MILLISECONDS_IN_A_DAY).round().astype("M8[ms]")

    def _for_own(self, node: ast.expr) -> Any:
        """A value as the caller's code expects it, with a column as a pandas series.

        Only here does anything run that is not listed, and a loaded formula never comes here.
        """
        import pandas as pd

        if (name := column_of(node)) is not None and self.inputs[name].kind == "date":
            return pd.Series(self._times(node), name=name)
        if dotted(node) in self.own:
            return self.own[str(dotted(node))]
        match node:
            case ast.List():
                return list(map(self._for_own, node.elts))
            case ast.Tuple():
                return tuple(map(self._for_own, node.elts))
            case _ if self._is_listed(node):
                value = _spelt(self.value(node))
                if np.ndim(value) == 1:
                    return pd.Series(value, name=name, copy=True)
                return value if np.ndim(value) else np.asarray(value).tolist()
            case ast.Attribute():
                return getattr(self._for_own(node.value), node.attr)
            case ast.Subscript():
                return self._for_own(node.value)[self._for_own(node.slice)]
            case ast.Slice():
                parts = node.lower, node.upper, node.step
                return slice(*(part and ast.literal_eval(part) for part in parts))
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                return {key and self._for_own(key): self._for_own(value) for key, value in pairs}
        assert isinstance(node, ast.Call)
        keywords = {str(each.arg): self._for_own(each.value) for each in node.keywords}
        return self._for_own(node.func)(*map(self._for_own, node.args), **keywords)


def _spelt(value: Any) -> Any:
    """A `Text` as an array of objects, with None where it has no value."""
    if not isinstance(value, Text):
        return value
    labels = [label if is_level(label, value) else None for label in value.distinct]
    return np.array(labels, object)[value.codes]


def _from_own(value: Any) -> Any:
    if np.ndim(value) != 1:
        return np.asarray(value) if np.ndim(value) else value
    column = as_column(value if hasattr(value, "iloc") else np.asarray(value))
    return column if isinstance(column, np.ndarray | Text) else from_arrow(column)


def positions_of(values: Sequence[Any], levels: Sequence[str]) -> list[int]:
    """Of numbers, booleans or texts among levels. A position is negative if there is none."""
    return list(coder(levels)(Text(list(map(str, values)), np.arange(len(values)), "text")))


def _compared(op: ast.cmpop, sides: tuple[Any, Any]) -> Any:
    if any(isinstance(side, list | None) for side in sides):
        raise ValueError("only columns, numbers and text can be compared: for a list, use np.isin")
    text, other = sides if isinstance(sides[0], Text) else sides[::-1]
    if not isinstance(text, Text):
        return OPERATORS[type(op)](*map(_comparable, sides))
    if not isinstance(op, ast.Eq | ast.NotEq):
        raise ValueError("text can be compared only with == and !=")
    if isinstance(other, Text):
        return OPERATORS[type(op)](_spelt(text), _spelt(other))
    if np.ndim(other):
        raise ValueError("it compares text with numbers")
    key = cells.as_level if isinstance(other, str) else cells.by_value  # '1.10' is not '1.1'
    wanted, *labels = (
        key(cells.label(cells.plain_spaces(str(s)))) for s in (other, *text.distinct)
    )
    return OPERATORS[type(op)](np.array(labels), wanted)[text.codes]


def _comparable(side: Any) -> Any:
    """A lone number as Python's own, which is rounded to match a float32 column."""
    if isinstance(side, str):
        return _number(side)
    return side if np.ndim(side) else float(side)


def _number(text: str) -> float:
    if cells.YEAR_FIRST.fullmatch(text):
        return cells.days(text, None)
    if text.lower() in cells.BOOLEANS:
        return cells.BOOLEANS[text.lower()]
    if cells.NUMBER.fullmatch(text):
        return float(text)
    raise ValueError(f"it compares numbers with {text!r}, not a number or a date like '2024-01-31'")

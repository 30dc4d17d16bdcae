"""What the names in a formula stand for: columns, or the caller's own values and functions."""

import ast
import builtins
import contextlib
import sys
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from gdjax.errors import DataError, suggestion
from gdjax.io.formula.listed import (
    DATE_PARTS,
    FUNCTIONS,
    column_of,
    dotted,
    function_of,
    operands,
    quoted,
)
from gdjax.io.formula.transforms import MOST_COLUMNS
from gdjax.io.parts import Part

_GIVEN = {"np": np, "numpy": np, "pi": np.pi}
_NAMESAKES = ("patsy", "formulaic", "sklearn", "numpy")  # their `bs` or `scale` is the listed one
_ADVICE = {
    ast.BitXor: "write a power with **",
    ast.BoolOp: "join conditions with & and |, as in (x > 0) & (z > 0)",
    ast.IfExp: "choose with np.where(condition, a, b)",
}


def callers_scope() -> Mapping[str, Any]:
    """The variables of the first caller outside this package."""
    frame: FrameType = sys._getframe()
    while frame.f_back and (
        Path(__file__).parents[2] in Path(frame.f_code.co_filename).parents
        or frame.f_globals is vars(contextlib)
    ):
        frame = frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals, _GIVEN)


class Binder:
    """Rewrites a factor so that it no longer depends on the caller's variables.

    A column becomes `Q("name")`, and a plain value is written in. Anything else goes in `own`.
    """

    def __init__(self, part: Part, scope: Mapping[str, Any]) -> None:
        self._part, self._scope = part, scope
        self.own: dict[str, Any] = {}

    def bind(self, node: ast.expr, in_own: bool = False) -> ast.expr:
        """`in_own` says that the value goes to the caller's code, which must get it as it is."""
        if (name := column_of(node)) is not None:
            return self._column(name)
        if (name := dotted(node)) and (named := self._named(name, in_own)):
            return named
        if name and not (in_own or operands(node)):
            parts = ", ".join(DATE_PARTS)
            raise DataError(
                f"a formula cannot hold {name}: the only attributes are a date's, as in "
                f"day.dt.month ({parts})"
            )
        if isinstance(node, ast.Call):
            if in_own := self._is_own(node):
                node.func = self._function(node.func)
            node.args = [self.bind(each, in_own) for each in node.args]
            for keyword in node.keywords:
                keyword.value = self.bind(keyword.value, in_own)
            return node
        if isinstance(node, ast.Attribute) and (date := operands(node)):
            return ast.Attribute(ast.Attribute(self.bind(date[0]), "dt"), node.attr)
        in_own = operands(node) is None
        if in_own and not isinstance(node, ast.Attribute | ast.Subscript | ast.Dict | ast.Slice):
            advice = _ADVICE.get(type(node)) or _ADVICE.get(type(getattr(node, "op", node)))
            advice = advice or "put it in a function of your own"
            raise DataError(f"a formula cannot hold {ast.unparse(node)}: {advice}")
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.expr):
                setattr(node, field, self.bind(value, in_own))
            elif isinstance(value, list):
                value[:] = [self.bind(v, in_own) if isinstance(v, ast.expr) else v for v in value]
        return node

    def _column(self, name: str) -> ast.expr:
        return quoted(self._part.names[self._part.find(name)])

    def _is_own(self, call: ast.Call) -> bool:
        ours = self._scope.get(dotted(call.func) or "")
        if isinstance(ours, FunctionType) and not str(ours.__module__).startswith(_NAMESAKES):
            return True
        return not function_of(call)

    def _function(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Name):
            return self.bind(node, in_own=True)
        function = self._scope.get(node.id, vars(builtins).get(node.id))
        if not callable(function):
            advice = suggestion(node.id, FUNCTIONS)
            raise DataError(f"the formula calls an unknown function, {node.id!r}; {advice}")
        self.own[node.id] = function
        return node

    def _named(self, name: str, in_own: bool) -> ast.expr | None:
        """None for an attribute of something else, such as `day.dt.month`."""
        root, *attributes = name.split(".")
        if name in self._part.names:
            return quoted(name)
        if root in self._part.names:
            return None
        if root not in self._scope:
            if attributes and self._part.has(root) and not self._part.has(name):
                return None
            if self._part.has(name) or not (in_own and root in vars(builtins)):
                return self._column(name)
        value = self._scope.get(root, vars(builtins).get(root))
        for attribute in attributes:
            if not hasattr(value, attribute):
                raise DataError(f"the formula names {name!r}, which does not exist")
            value = getattr(value, attribute)
        literal = _literal(value)
        if literal and not (in_own and isinstance(literal, ast.List)):
            return literal
        if not in_own:
            return self._column(name)
        self.own[name] = value
        return ast.parse(name, mode="eval").body


def _literal(value: Any) -> ast.expr | None:
    """Of a number, a text or a short list of them."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= MOST_COLUMNS:
        value = value.tolist()
    if isinstance(value, list | tuple | range) and len(value) <= MOST_COLUMNS:
        items = [item for each in value if (item := _literal(each))]
        return ast.List(items) if len(items) == len(value) else None
    if value is None or type(value) in (bool, int, float, str):
        return ast.parse(ast.unparse(ast.Constant(value)), mode="eval").body  # −1 is an operation
    return None

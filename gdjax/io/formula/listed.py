"""The functions and syntax that a saved or configured formula may use. None has a side effect."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gdjax.io.formula.transforms import TRANSFORMS

_UFUNCS = """
    abs absolute sign sqrt cbrt square power mod floor ceil trunc minimum maximum hypot
    exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 radians deg2rad
    sinh cosh tanh arcsinh arccosh arctanh logical_and logical_or logical_not
"""
# Functions of numbers, a row at a time, with the most arguments that each takes.
NUMERIC: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), getattr(np, name).nin) for name in _UFUNCS.split()},
    "clip": (np.clip, 3),
    "round": (lambda x, decimals=0: np.round(x, int(decimals)), 2),
}
IN_NUMPY = (*NUMERIC, "where", "isin")
TREATMENTS = ("Treatment", "contr.treatment")
FUNCTIONS = (*IN_NUMPY, *TRANSFORMS, "I", "C", "Q", "offset", *TREATMENTS)

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


def _since(unit: str, start: str, first: int) -> Callable[[Any], Any]:
    return lambda t: (t.astype(f"M8[{unit}]") - t.astype(f"M8[{start}]")).astype(int) + first


def _weekday(t: Any) -> Any:
    return (t.astype("M8[D]").astype(int) + 3) % 7  # 1970 began on a Thursday, and Monday is 0


# As in pandas' `day.dt.month`, of times in datetime64.
DATE_PARTS: dict[str, Callable[[Any], Any]] = {
    "year": lambda t: t.astype("M8[Y]").astype(int) + 1970,
    "quarter": lambda t: t.astype("M8[M]").astype(int) % 12 // 3 + 1,
    "month": _since("M", "Y", 1),
    "day": _since("D", "M", 1),
    **dict.fromkeys(["day_of_year", "dayofyear"], _since("D", "Y", 1)),
    **dict.fromkeys(["day_of_week", "dayofweek", "weekday"], _weekday),
    "hour": _since("h", "D", 0),
    "minute": _since("m", "h", 0),
}


def dotted(node: ast.AST) -> str | None:
    """The text of a name such as `np.log`, or None for any other node."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def function_of(node: ast.AST) -> str | None:
    """The listed function that a node calls, if any. NumPy's may have `np.` before them."""
    name = (dotted(node.func) or "") if isinstance(node, ast.Call) else ""
    module, _, short = name.partition(".")
    if module in ("np", "numpy") and short in IN_NUMPY:
        return short
    return name if name in FUNCTIONS else None


def column_of(node: ast.AST) -> str | None:
    """The name in `Q("name")`."""
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    return None


def quoted(name: str) -> ast.expr:
    return ast.Call(ast.Name("Q"), [ast.Constant(name)], [])


def operands(node: ast.AST) -> list[ast.expr] | None:
    """The parts of a node that is listed, or None for one that is not."""
    match node:
        case ast.Constant(value=None | int() | float() | str()):
            return []
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return items
        case ast.UnaryOp(op=op) if type(op) in OPERATORS:
            return [node.operand]
        case ast.BinOp(op=op) if type(op) in OPERATORS:
            return [node.left, node.right]
        case ast.Compare(ops=ops) if all(type(op) in OPERATORS for op in ops):
            return [node.left, *node.comparators]
        case ast.Attribute(value=ast.Attribute(value=date, attr="dt")) if node.attr in DATE_PARTS:
            return [date]
        case ast.Call(keywords=keywords) if function_of(node) and all(k.arg for k in keywords):
            return [*node.args, *(keyword.value for keyword in keywords)]
    return None


def unlisted(node: ast.AST, names: bool) -> Iterator[str]:
    """What an expression uses that is not listed. With `names`, columns need no `Q`."""
    if (parts := operands(node)) is not None:
        for part in parts:
            yield from unlisted(part, names)
    elif not (names and (name := dotted(node)) and "._" not in name):
        called = node.func if isinstance(node, ast.Call) else node
        yield ast.unparse(called)

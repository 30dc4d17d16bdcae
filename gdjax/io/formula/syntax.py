"""A formula's text as terms. formulaic does the algebra, and is given nothing that it could run."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

from gdjax.errors import DataError
from gdjax.io.formula.listed import DATE_PARTS, column_of, quoted, unlisted
from gdjax.io.parts import listed

_QUOTED = re.compile(r"""`[^`]*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_MARK = "ǂ"  # a letter, so that a quotation's number between two of them is a name
_MASKED = re.compile(rf"{_MARK}(\d+){_MARK}")


class Sides(NamedTuple):
    """Operators and numbers are text, and each factor is a Python expression."""

    targets: list[ast.expr]
    right: list[str | ast.expr]


@contextmanager
def _parsing(text: str) -> Iterator[None]:
    from formulaic.errors import FormulaicError

    try:
        yield
    except (FormulaicError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        # formulaic's own message would show the stand-ins that it was given.
        why = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
        why = re.sub(r"`f\d+`", "a term", why)
        raise DataError(f"the formula {text!r:.200} cannot be read: {why}") from None


def _tokens(text: str) -> Iterator[str | ast.expr]:
    from formulaic.parser.algos import tokenize

    quotations: list[str] = []

    def masked(found: re.Match[str]) -> str:
        quotations.append(f"Q({found[0][1:-1]!r})" if found[0][0] == "`" else found[0])
        return f"{_MARK}{len(quotations) - 1}{_MARK}"

    for token in tokenize(_QUOTED.sub(masked, text)):
        word, kind = token.token, token.kind and token.kind.value
        if kind == "python" or _MARK in word or word.partition(".dt.")[2] in DATE_PARTS:
            code = _MASKED.sub(lambda found: quotations[int(found[1])], word)
            yield ast.parse(code.strip(), mode="eval").body
        elif kind == "name":
            yield quoted(word)
        elif kind == "operator" and "~" in word:  # it joins those beside it, as in ~ -1
            yield from filter(None, word.partition("~"))
        else:
            yield "%in%" if word == "in" else word


def sides(text: Any) -> Sides:
    if not isinstance(text, str):
        raise DataError(f'formula must be text such as "y ~ x + z", not {text!r:.80}')
    with _parsing(text):
        tokens = list(_tokens(text))
        at = tokens.index("~") if "~" in tokens else -1
        left, right = tokens[: max(at, 0)], tokens[at + 1 :]
        targets = [token for token in left[::2] if not isinstance(token, str)]
        if left and (len(left) != 2 * len(targets) - 1 or set(left[1::2]) - {"+"}):
            raise ValueError("only + may join targets: put arithmetic in I(), as in I(y / n) ~ x")
        if "~" in right or "|" in right or not right:
            raise ValueError("it must be one list of terms after one ~, as in y ~ x + z")
        for token, following in pairwise(right):
            if following in ("**", "^") and not isinstance(token, str):
                name = label(token)
                raise ValueError(f"** and ^ cross terms: for a power, write I({name}**2)")
    return Sides(targets, right)


class _Backquotes(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := column_of(node)) is None:
            return self.generic_visit(node)
        return ast.Name(name if name.isidentifier() else f"`{name}`")


def label(factor: ast.expr) -> str:
    """Its name in a summary."""
    copy = ast.parse(ast.unparse(factor), mode="eval")
    return column_of(factor) or ast.unparse(_Backquotes().visit(copy))


def terms_of(
    text: str, name: Callable[[ast.expr], str], others: Sequence[str]
) -> list[tuple[str, ...]]:
    """The terms as the `name` of each factor, with () for the intercept. `.` means `others`."""
    from formulaic import Formula

    stand_ins: dict[str, str] = {}

    def stand_in(factor: str) -> str:
        return stand_ins.setdefault(factor, f"f{len(stand_ins)}")

    words = [t if isinstance(t, str) else stand_in(name(t)) for t in sides(text).right]
    context = {"__formulaic_variables_available__": list(map(stand_in, others))}
    factors = {short: factor for factor, short in stand_ins.items()}
    with _parsing(text):
        parsed: Any = Formula(" ".join(words), _context=context)
        terms = [[each.expr for each in term.factors if each.expr != "1"] for term in parsed]
        for number in (short for term in terms for short in term if short not in factors):
            raise ValueError(f"{number} is not a term: put arithmetic in I(), as in I(2 * x)")
    return [tuple(map(factors.__getitem__, term)) for term in terms]


def has_intercept(text: Any) -> bool:
    """False for a formula with `- 1` or `+ 0`."""
    return () in terms_of(text, ast.dump, ["."])


def check_formula(text: Any) -> None:
    """Refuse text that is not a formula of only the listed functions. Nothing is evaluated."""
    targets, right = sides(text)
    factors = [*targets, *(token for token in right if not isinstance(token, str))]
    with _parsing(text):
        found = [name for factor in factors for name in unlisted(factor, names=True)]
    refuse_unlisted(found)


def refuse_unlisted(names: Sequence[str]) -> None:
    if names:
        raise DataError(
            f"the formula uses {listed(dict.fromkeys(names))}, but one that is saved, configured "
            "or given at the command line may use only the functions listed in docs/formulas.md: "
            "compute such a term as a column of the table"
        )

"""Each part of the package imports only the parts before it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import gdjax

ORDER = (
    *("errors", "display", "arrays", "core", "linalg", "data", "io", "design", "solvers"),
    *("model", "selection", "verify", "audit", "plot", "sklearn", "cli", "__main__"),
)
# Methods of results that are short for a later part's function, which they import when called.
SHORTCUTS = {"verify": ("verify", "audit"), "plot": ("plot",)}
HOME = Path(gdjax.__file__).parent


def imports(node, package, scope=()):
    """Each part of gdjax that is imported, with the classes and functions around the import."""
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        names = [f"{module}.{alias.name}" for alias in node.names]
    else:
        names = []
    for name in names:
        top, part, *_ = *name.split("."), ""
        if top == "gdjax" and part != "__version__":
            yield part, scope
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        scope = (*scope, node.name)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package, scope)


def out_of_order(text, own):
    """The public names may come from any part, so they rank with the command line."""
    return [
        part
        for part, scope in imports(ast.parse(text), f"gdjax.{own}")
        if ORDER.index(part if part in ORDER else "cli") > ORDER.index(own)
        and not (len(scope) == 2 and part in SHORTCUTS.get(scope[1], ()))
    ]


def test_imports_follow_the_order():
    paths = [path.relative_to(HOME) for path in HOME.rglob("*.py") if path != HOME / "__init__.py"]
    found = {
        str(path): out_of_order((HOME / path).read_bytes(), Path(path.parts[0]).stem)
        for path in paths
    }
    assert {path: parts for path, parts in found.items() if parts} == {}


def test_every_form_of_import_is_seen():
    text = """
import gdjax.model.fit, gdjax.core.losses
from ..io import file
from gdjax import fit, __version__
class Result:
    def plot(self): from gdjax import plot
    def draw(self): from gdjax import plot
"""
    assert out_of_order(text, "data") == ["model", "io", "fit", "plot"]


def test_type_checkers_see_the_same_public_names():
    nodes = ast.walk(ast.parse((HOME / "__init__.py").read_bytes()))
    typed = [node.asname for node in nodes if isinstance(node, ast.alias) and node.asname]
    assert sorted(typed) == gdjax.__all__
    assert all(hasattr(gdjax, name) for name in typed)

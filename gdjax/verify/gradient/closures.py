"""The data that the user's functions close over."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Tree
from gdjax.verify.gradient.layout import epsilon, holds

DEPTH = 4  # of the functions within functions that are searched


def narrow_data(functions: tuple[object, ...]) -> list[Any]:
    """The arrays and numbers with less precision than float64."""
    return [a for f in functions for a in _reached(f, DEPTH) if epsilon(a) > EPS]


def forget_traces(functions: tuple[object, ...]) -> None:
    """Clear the cache of each jitted function that closes over a float64 NumPy array.

    While a trace lives, JAX holds that array in the trace's precision. In the other precision, the
    function then fails, or silently gets the array rounded to float32.
    """
    if jax.enable_x64.value:
        return
    for function in functions:
        for jitted in _reached(function, DEPTH):
            if _is_jitted(jitted) and any(map(_is_wide, _reached(jitted, DEPTH))):
                jitted.clear_cache()


def _is_jitted(thing: object) -> bool:
    return all(hasattr(type(thing), name) for name in ("lower", "clear_cache"))


def _is_wide(a: object) -> bool:
    return isinstance(a, np.ndarray) and a.dtype in (np.float64, np.complex128)


def _reached(thing: Any, depth: int) -> Iterator[Any]:
    """The floats and jitted functions that a function closes over, directly or through others."""
    owner = getattr(thing, "__self__", thing)  # of a method, or a built-in function's module
    if holds(thing, jnp.inexact):
        yield thing
    elif depth and not inspect.ismodule(owner) and not inspect.isclass(owner):
        if _is_jitted(thing):
            yield thing
        if inspect.isfunction(thing):
            with suppress(ValueError):  # a variable that is not yet bound
                scope = inspect.getclosurevars(thing)
                thing = [*scope.nonlocals.values(), *scope.globals.values(), thing.__defaults__]
        elif isinstance(thing, partial):
            thing = [thing.func, thing.args, list(thing.keywords.values())]
        else:
            thing = list(getattr(owner, "__dict__", {}).values())
        for part in _leaves(thing):
            yield from _reached(part, depth - 1)


def _leaves(tree: Tree) -> Iterator[Any]:
    """The leaves of a pytree, even where a dict has keys that JAX could not sort."""
    for leaf in jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, dict)):
        yield from _leaves(list(leaf.values())) if isinstance(leaf, dict) else [leaf]

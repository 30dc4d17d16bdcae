"""Running a step of `core` on small host arrays."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import jax
import numpy as np

from gdjax.arrays import Tree
from gdjax.data.devices import float64_on

Result = TypeVar("Result")

FEW_TERMS = 64  # up to this, optimising a step takes far longer than all its runs


@cache
def _jitted(function: Callable[..., Result], optimised: bool) -> Callable[..., Result]:
    options = None if optimised else {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=options)


def on_host(function: Callable[..., Result], terms: int, *args: Tree) -> Result:
    """`function(*args)`, compiled for the CPU in float64, with NumPy arrays as its results."""
    with float64_on():
        result: Result = jax.tree.map(np.asarray, _jitted(function, terms > FEW_TERMS)(*args))
    return result

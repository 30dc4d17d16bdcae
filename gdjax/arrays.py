"""The types of arrays, and the little that lets one function serve both NumPy and JAX."""

from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.intp]
Bools: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = NDArray[Any] | jax.Array  # for code that runs on the host and on devices
Tree: TypeAlias = Any  # a pytree of arrays

A = TypeVar("A", bound=Array)

EPS = 2.0**-52
TINY = 1e-300  # in place of a divisor of 0
STATIC = {"static": True}  # marks a field of a pytree that is not an array


def namespace(*arrays: Array) -> Any:
    """NumPy, unless one of the arrays belongs to JAX."""
    for array in arrays:
        if not isinstance(array, (np.ndarray, np.generic)):
            return jnp
    return np


def matmul(a: A, b: Array) -> A:
    """a @ b at full precision. `np.dot` lets other threads run, where `@` may not."""
    xp = namespace(a, b)
    product: A = xp.dot(a, b) if xp is np else xp.dot(a, b, precision="highest")
    return product

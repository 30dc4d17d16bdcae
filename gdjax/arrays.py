"""The types of arrays, and the little that lets one function serve both NumPy and JAX."""

from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.intp]
Bools: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = Any
Tree: TypeAlias = Any  # a pytree of arrays

EPS = 2.0**-52


def namespace(*arrays: Array) -> Any:
    """NumPy, unless one of the arrays belongs to JAX."""
    for array in arrays:
        if not isinstance(array, (np.ndarray, np.generic)):
            return jnp
    return np


def matmul(a: Array, b: Array) -> Array:
    """a @ b at full precision. `np.dot` lets other threads run, where `@` may not."""
    return np.dot(a, b) if namespace(a, b) is np else jnp.dot(a, b, precision="highest")

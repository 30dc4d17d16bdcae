"""Checks on the arguments of a descent."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Integral, Real
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gdjax.arrays import Tree
from gdjax.errors import DataError

Schedule: TypeAlias = Callable[[Any], Any]  # the rate after a number of steps

MOST_STEPS = 2**31 - 2**8  # steps are counted in 32 bits


def _plain(value: Any) -> Any:
    """A NumPy or JAX number as Python's, and anything else as it is."""
    lone = getattr(value, "shape", None) == () and isinstance(value.dtype, np.dtype)
    return value.item() if lone else value


def whole_number(name: str, value: Any, least: int, most: int = MOST_STEPS) -> int | None:
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer):
        raise DataError(f"{name} sets array shapes, so it must be static under a JAX transform")
    number = _plain(value)
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise DataError(f"{name} must be an integer, not {value!r}")
    if not least <= int(number) <= most:
        raise DataError(f"{name} must be from {least} to {most:,}, not {value}")
    return int(number)


def real_number(name: str, value: Any, *, zero: bool = False) -> Any:
    """A positive number as a Python float, which leaves θ's dtype alone. Tracers pass through."""
    if value is None or (isinstance(value, jax.core.Tracer) and not value.shape):
        return value
    number = _plain(value)
    if isinstance(number, bool) or not isinstance(number, Real):
        raise DataError(f"{name} must be one number, not {value!r}")
    if not 0 <= float(number) < math.inf or (number == 0 and not zero):
        raise DataError(f"{name} must be finite and {'≥' if zero else '>'} 0, not {value}")
    return float(number)


def hashable(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        hash(function)
    except TypeError:  # it may have changed since the last call, so it is compiled afresh
        return partial(function)
    return function


def rate(value: Any) -> Any:
    """A learning rate: a number, or a schedule as a pytree, so that it can go where numbers do."""
    if not callable(value):
        return real_number("learning_rate", value)
    first = jax.eval_shape(lambda: value(jnp.int32(0)))
    if getattr(first, "shape", None) != () or jnp.iscomplexobj(first):
        raise DataError(f"a learning_rate schedule must return one real number, not {first}")
    return value if isinstance(value, Partial) else Partial(hashable(value))


def is_transformation(optimizer: object) -> bool:
    """Whether this is like `optax.adam(0.01)`, and not like `optax.adam`."""
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")


def check_update(learning_rate: object, optimizer: object) -> None:
    """An optimizer has its own rate, or else is a function that is given `learning_rate`."""
    if optimizer is None:
        return
    if learning_rate is not None:
        if is_transformation(optimizer) or not callable(optimizer):
            raise DataError(
                "give a learning_rate or an optimizer with its own rate, not both. To set the rate "
                "apart, pass the function itself, as in optimizer=optax.adam"
            )
        optimizer = optimizer(learning_rate)
    if not is_transformation(optimizer):
        raise DataError(
            "optimizer must be like optax.adam(0.01), or like optax.adam with a learning_rate, "
            f"not {optimizer!r:.80}"
        )


@lru_cache(maxsize=32)
def takes_a_traced_rate(make: Callable[..., Any]) -> bool:
    """Some makers branch on their rate, as `optax.warmup_cosine_decay_schedule` does."""
    try:
        jax.eval_shape(lambda rate: make(rate).init(jnp.zeros((1, 1))), 1.0)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return False
    return True


def with_fixed_rate(learning_rate: Any, optimizer: Any) -> tuple[Any, Any]:
    """The same pair, but a maker that cannot take a traced rate is given its number now."""
    is_maker = callable(optimizer) and not is_transformation(optimizer)
    if (
        is_maker
        and isinstance(learning_rate, float)
        and not takes_a_traced_rate(hashable(optimizer))
    ):
        return None, optimizer(learning_rate)
    return learning_rate, optimizer


def arrays(name: str, tree: Tree) -> Tree:
    """The tree with leaves that JAX accepts. Large host arrays move now, and so only once."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float | int | jax.Array):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind in "OSUMm":
            raise DataError(f"{name} must hold only numbers and numeric arrays, not {leaf!r:.80}")
        # JAX remembers a cast by the array's identity, even after the x64 setting changes.
        return jax.device_put(array.view()) if array.nbytes > 2**16 else array.view()

    return jax.tree.map(convert, tree)


def parameters(theta0: Tree) -> Tree:
    theta0 = arrays("theta0", theta0)
    leaves = jax.tree.leaves(theta0)
    if not any(map(np.size, leaves)) or any(map(np.iscomplexobj, leaves)):
        raise DataError(f"theta0 must hold at least one number, all real, not {theta0!r:.80}")
    return theta0


def batch_rows(batch_size: Any, data: Tree) -> int | None:
    size = whole_number("batch_size", batch_size, 1)
    if size is None:
        return None
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(data)]
    lengths = {shape[0] for shape in shapes if shape}
    if len(lengths) != 1 or 0 in lengths:
        raise DataError(
            f"batch_size needs data arrays with the same number of rows, not of shapes {shapes}"
        )
    return min(size, *lengths)


def random_key(key: Any) -> Any:
    """A JAX key, from a key of either style or from a seed."""
    try:
        if key is None or (np.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), np.integer)):
            return jax.random.key(0 if key is None else key)
        return jax.random.wrap_key_data(jax.random.key_data(key).reshape(2))
    except (TypeError, ValueError):
        raise DataError(f"key must be one jax.random.key or an integer, not {key!r}") from None


def first_not_finite(name: str, tree: Tree) -> str | None:
    """The place of the first NaN or infinity, such as 'data[0][3, 1] is nan'."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        for index in np.argwhere(~np.isfinite(leaf))[:1]:
            place = f"{name}{jax.tree_util.keystr(path)}{index.tolist() or ''}"
            return f"{place} is {np.asarray(leaf)[tuple(index)]}"
    return None

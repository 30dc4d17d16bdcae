"""Steering XLA's GPU compiler, so that a pass reads X in place and writes no copy of it.

The forms that it fuses best are slower on a CPU, so only the program of a GPU's pass asks for them.
`python -m bench.gpu --compile-only` shows what each of them is worth.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

_wanted = ContextVar("fusing", default=False)


def fusing() -> bool:
    """Whether a pass is being traced for a GPU."""
    return _wanted.get()


@contextmanager
def fused(wanted: bool) -> Iterator[None]:
    before = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(before)


def by_rows(x: jax.Array) -> jax.Array:
    """In row-major order. XLA may otherwise transpose a large array to suit a small result."""
    pinned: jax.Array = with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if fusing() else x
    return pinned


def finished(total: jax.Array) -> jax.Array:
    """A sum that XLA may not merge with the next."""
    return by_rows(lax.optimization_barrier(total))

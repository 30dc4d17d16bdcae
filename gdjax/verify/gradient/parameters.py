"""A pytree of parameters as one float64 vector, and the way back."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats, Ints, Tree
from gdjax.errors import DataError


class ShapeMismatch(Exception):
    """A gradient is not shaped like x. The arguments are the leaf's name and the message."""


def holds(leaf: object, kind: type) -> bool:
    """Whether the leaf is a number or an array of this kind, such as `jnp.floating`."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, kind)
    return isinstance(leaf, int | float | complex) and jnp.issubdtype(type(leaf), kind)


def epsilon(tree: object) -> float:
    """The relative spacing of the narrowest floats in a pytree."""
    dtypes = {getattr(a, "dtype", float) for a in jax.tree.leaves(tree) if holds(a, jnp.floating)}
    return max([EPS, *(float(np.spacing(np.ones((), dtype))) for dtype in dtypes)])


class Parameters:
    """The floating leaves of x. Other leaves stay fixed, unless x has only integers."""

    def __init__(self, x: Tree) -> None:
        named, self._tree = jax.tree.flatten_with_path(x)
        self._all = {"x" + jax.tree_util.keystr(path): leaf for path, leaf in named}
        self._is_sequence = isinstance(x, list | tuple)
        if any(holds(leaf, jnp.complexfloating) for leaf in self._all.values()):
            raise DataError("x is complex: pass its real and imaginary parts as separate leaves")
        self.names = self._holding(jnp.floating) or self._holding(jnp.integer)
        self.fixed = [name for name in self._holding(jnp.integer) if name not in self.names]
        self.leaves = [self._all[name] for name in self.names]
        self.shapes = [np.shape(leaf) for leaf in self.leaves]
        self.starts = np.cumsum([0, *map(np.size, self.leaves)])
        if not self.starts[-1]:
            raise DataError("x holds no numbers: pass an array, a number or a pytree of them")
        self.x = join(self.leaves)
        for position in np.flatnonzero(~np.isfinite(self.x))[:1]:
            raise DataError(f"{label(*self.locate(position))} is {self.x[position]}")

    def _holding(self, kind: type) -> list[str]:
        return [name for name, leaf in self._all.items() if holds(leaf, kind)]

    def split(self, vector: Array) -> list[Array]:
        """Cut a NumPy or JAX vector into the leaves."""
        spans = zip(self.starts[:-1], self.starts[1:], self.shapes, strict=True)
        return [vector[start:stop].reshape(shape) for start, stop, shape in spans]

    def tree(self, leaves: Sequence[Array]) -> Tree:
        """Return x with these leaves in place of its own."""
        named = self._all | dict(zip(self.names, leaves, strict=True))
        return jax.tree.unflatten(self._tree, named.values())

    def match(self, gradient: Tree) -> list[Array]:
        """Pick from a gradient the leaf for each of ours, or raise ShapeMismatch."""
        if self._is_sequence and isinstance(gradient, np.ndarray | jax.Array) and gradient.ndim:
            gradient = list(gradient)
        elif self.names == ["x"] and isinstance(gradient, list | tuple):
            gradient = np.asarray(gradient) if len(set(map(np.shape, gradient))) == 1 else gradient
        named = jax.tree.leaves_with_path(gradient)
        given = {"x" + jax.tree_util.keystr(path): leaf for path, leaf in named}
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in given:
                found = ", ".join(given) or "nothing"
                raise ShapeMismatch(name, f"the gradient has no leaf for {name}; it has {found}")
            if (other := np.shape(given[name])) != shape:
                raise ShapeMismatch(name, f"{name} has shape {shape}, but its gradient has {other}")
            if np.iscomplexobj(given[name]):
                raise ShapeMismatch(name, f"{name} is real, but its gradient is complex")
        for name in sorted(given.keys() - self._all.keys()):
            raise ShapeMismatch(name, f"the gradient has a leaf for {name}, which does not exist")
        return [given[name] for name in self.names]

    def owners(self, positions: Ints) -> Ints:
        """The number of the leaf that holds each position of the vector."""
        return np.searchsorted(self.starts, positions, side="right") - 1

    def locate(self, position: int | np.intp) -> tuple[str, tuple[int, ...]]:
        """The leaf's name and the index within it, for a position of the vector."""
        (leaf,) = self.owners(np.array([position]))
        index = np.unravel_index(position - self.starts[leaf], self.shapes[leaf])
        return self.names[leaf], tuple(map(int, index))


def label(leaf: str, index: tuple[int, ...]) -> str:
    return leaf + (str(list(index)) if index else "")


def join(leaves: Sequence[Array]) -> Floats:
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in leaves])

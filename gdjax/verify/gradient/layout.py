"""A pytree of inputs or outputs as one float64 vector, and the way back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Bools, Floats, Ints, Tree
from gdjax.errors import DataError


class ShapeMismatch(Exception):
    """A derivative has the wrong shape. The arguments are the leaf's name and the message."""


class Place(NamedTuple):
    """One real number in a pytree."""

    leaf: str
    at: tuple[int, ...] = ()
    part: str = ""  # "Re" or "Im" in a complex leaf

    def __str__(self) -> str:
        element = f"{self.leaf}{list(self.at)}" if self.at else self.leaf
        return f"{self.part} {element}" if self.part else element


def holds(leaf: object, kind: type) -> bool:
    """Whether the leaf is a number or an array of this kind, such as `jnp.floating`."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, kind)
    return isinstance(leaf, int | float | complex) and jnp.issubdtype(type(leaf), kind)


def epsilon(tree: object) -> float:
    """The relative spacing of the narrowest floats in a pytree."""
    dtypes = {getattr(a, "dtype", float) for a in jax.tree.leaves(tree) if holds(a, jnp.inexact)}
    return max([EPS, *(float(jnp.finfo(dtype).eps) for dtype in dtypes)])


class Layout:
    """The real and complex leaves of a pytree, end to end in `vector`.

    A complex number takes two positions: its real part, then its imaginary part. Other leaves stay
    fixed, unless the tree has only integers.
    """

    def __init__(self, tree: Tree, root: str, names: Sequence[str] = ()) -> None:
        """Leaves are named by their path from `root`, unless `names` are given."""
        paths, structure = jax.tree.flatten_with_path(tree)
        self._tree: Any = structure
        names = names or [root + jax.tree_util.keystr(path) for path, _ in paths]
        self._all = {name: leaf for name, (_, leaf) in zip(names, paths, strict=True)}
        self._root, self._is_sequence = root, isinstance(tree, list | tuple)
        self.names = self._holding(jnp.inexact) or self._holding(jnp.integer)
        self.fixed = [name for name in self._holding(jnp.integer) if name not in self.names]
        chosen = set(self.names)
        self._chosen = [i for i, name in enumerate(names) if name in chosen]
        self.leaves = [self._all[name] for name in self.names]
        self.shapes = [np.shape(leaf) for leaf in self.leaves]
        self.is_complex = [holds(leaf, jnp.complexfloating) for leaf in self.leaves]
        self._sizes = [int(np.size(leaf)) for leaf in self.leaves]
        self.starts = np.cumsum([0, *np.where(self.is_complex, 2, 1) * self._sizes], dtype=int)
        self.size = int(self.starts[-1])
        if not self.size:
            raise DataError(f"{root} holds no numbers: it must be a number, an array or a pytree")
        self.vector = self.join(self.leaves)[0]
        for position in np.flatnonzero(~np.isfinite(self.vector))[:1]:
            place, value = self.locate(position), self.vector[position]
            raise DataError(f"{place} is {value}, so f has no derivative there")

    def _holding(self, kind: type) -> list[str]:
        return [name for name, leaf in self._all.items() if holds(leaf, kind)]

    def join(self, leaves: Sequence[Array], rows: int = 1) -> Floats:
        """Stack `rows` vectors, from leaves with a leading axis. NaN where a real turns complex."""
        parts = []
        for leaf, size, is_complex in zip(leaves, self._sizes, self.is_complex, strict=True):
            part = np.asarray(leaf).reshape(rows, size)
            if is_complex:
                part = np.ascontiguousarray(part, np.complex128).view(np.float64)
            elif part.dtype.kind == "c":
                part = np.where(part.imag == 0, part.real, np.nan)
            parts.append(part.astype(np.float64, copy=False))
        return np.concatenate(parts, axis=1)

    def split(self, vector: Array) -> list[Array]:
        """Cut a NumPy or JAX vector into the leaves."""
        leaves = []
        for i, shape in enumerate(self.shapes):
            part = vector[self.starts[i] : self.starts[i + 1]]
            if self.is_complex[i] and isinstance(part, jax.Array):
                part = jax.lax.complex(part[::2], part[1::2])
            elif self.is_complex[i]:
                part = np.ascontiguousarray(part).view(np.complex128)
            leaves.append(part.reshape(shape))
        return leaves

    def tree(self, leaves: Sequence[Array]) -> Tree:
        """Return the tree with these leaves in place of its own."""
        named = self._all | dict(zip(self.names, leaves, strict=True))
        return jax.tree.unflatten(self._tree, named.values())

    def select(self, tree: Tree) -> list[Array]:
        """Pick our leaves from another tree of the same structure."""
        leaves = jax.tree.leaves(tree)
        return [leaves[i] for i in self._chosen]

    def branches(self, tree: Tree, noun: str) -> list[Tree]:
        """Pick what a deeper tree has in place of each of our leaves, or raise ShapeMismatch."""
        try:
            found = self._tree.flatten_up_to(tree)
        except ValueError:
            flat = self._is_sequence and len(self._tree.children()) == len(self._all)
            if not (flat and isinstance(tree, list | tuple) and len(tree) == len(self._all)):
                message = f"the {noun} must branch as {self._root} does: {', '.join(self._all)}"
                raise ShapeMismatch(self._root, message) from None
            found = tree  # a list for a tuple, or the reverse
        return [found[i] for i in self._chosen]

    def match(
        self, tree: Tree, noun: str, leading: tuple[int, ...] = (), real: bool = True
    ) -> list[Array]:
        """Pick from a derivative the leaf for each of ours, or raise ShapeMismatch.

        Each has the `leading` axes before our own. If `real`, it is complex only where ours is.
        """
        if self._is_sequence and isinstance(tree, np.ndarray | jax.Array) and tree.ndim:
            tree = list(tree)
        elif self.names == [self._root] and isinstance(tree, list | tuple):
            tree = stacked(tree)
        named = jax.tree.leaves_with_path(tree)
        given = {self._root + jax.tree_util.keystr(path): leaf for path, leaf in named}
        for name, shape, is_complex in zip(self.names, self.shapes, self.is_complex, strict=True):
            if name not in given:
                found = ", ".join(given) or "nothing"
                raise ShapeMismatch(name, f"the {noun} has no leaf for {name}; it has {found}")
            if (other := np.shape(given[name])) != leading + shape:
                message = f"{name} has shape {shape}, but its {noun} has {other}"
                if leading:
                    message = f"the {noun} by {name} has shape {other}, not {leading + shape}"
                raise ShapeMismatch(name, message)
            if real and not is_complex and np.iscomplexobj(given[name]):
                raise ShapeMismatch(name, f"{name} is real, but its {noun} is complex")
        for name in sorted(given.keys() - self._all.keys()):
            raise ShapeMismatch(name, f"the {noun} has a leaf for {name}, which does not exist")
        return [given[name] for name in self.names]

    def owners(self, positions: Ints) -> Ints:
        """The number of the leaf that holds each position of the vector."""
        return np.searchsorted(self.starts, positions, side="right") - 1

    def imaginary(self, positions: Ints) -> Bools:
        """Whether each position holds an imaginary part."""
        owners = self.owners(positions)
        odd: Bools = (positions - self.starts[owners]) % 2 == 1
        return np.asarray(odd & np.array(self.is_complex)[owners])

    def locate(self, position: int | np.intp) -> Place:
        (leaf,) = self.owners(np.array([position]))
        offset, part = position - self.starts[leaf], ""
        if self.is_complex[leaf]:
            offset, part = offset // 2, ("Re", "Im")[offset % 2]
        index = np.unravel_index(offset, self.shapes[leaf])
        return Place(self.names[leaf], tuple(map(int, index)), part)


def stacked(rows: Tree) -> Tree:
    """Nested lists as one array, or as they are if they are ragged."""
    on_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rows))
    try:
        return jnp.asarray(rows) if on_jax else np.asarray(rows)
    except (TypeError, ValueError):
        return rows

"""The well-scaled columns that a fit works in, and the way back to the user's units.

Three sets of coefficients describe one model. β belongs to the design: monomials of the shifted,
scaled columns. τ = Tβ belongs to monomials of the columns scaled but not shifted. θ is τ in the
user's units. All three have shape (p, k), and row 0 is the intercept, which is 0 if there is none.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from gdjax.arrays import STATIC, A, Array, Floats, Ints, namespace
from gdjax.data.block import Block
from gdjax.data.compact import Coded, Compact, densely
from gdjax.design.matrix import DesignMatrix
from gdjax.design.terms import Terms, binomial_expansion, shared_terms
from gdjax.linalg.double_double import (
    MAX_SLICES,
    DoubleDouble,
    Precise,
    dot,
    each_part,
    exact_sum,
    rounded,
    widened,
)

NARROW = 16  # NumPy is slow along rows shorter than this


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shift:
    """u = (x − centre) / scale for each column. Scales are powers of two, so they never round."""

    centre: Any  # (n,), NumPy in `fit` and JAX in `solve`
    scale: Any
    moves: bool = field(default=True, metadata=STATIC)
    scales: bool = field(default=True, metadata=STATIC)

    @staticmethod
    def of(centre: Floats, scale: Floats) -> "Shift":
        return Shift(centre, scale, bool(centre.any()), bool((scale != 1).any()))

    def apply(self, x: Any, exact: bool, move: bool = True, by_columns: bool = False) -> Any:
        """(b, n) of any real type becomes (n, b) floats, or double-double if `exact` needs it."""
        u: Any
        centre, move = self.centre[None], move and self.moves
        if namespace(x, centre) is not np:
            u = x.astype(centre.dtype)
        else:
            order: Any = "F" if by_columns or (move and x.shape[1] < NARROW) else "K"
            if move and not exact:
                u, move = np.subtract(x, centre, dtype=np.float64, order=order), False
            else:
                u = x.astype(np.float64, order=order, copy=not x.flags.forc)
        if move:
            u = exact_sum(u, -centre) if exact else u - centre
        # Transposed last, so that XLA can cancel it against the caller's transpose.
        return (each_part(lambda part: part / self.scale[None], u) if self.scales else u).T

    def undo(self, u: A) -> A:
        """(n, b) back to (b, n)."""
        x: Any = u * self.scale[:, None] if self.scales else u
        undone: A = (x + self.centre[:, None] if self.moves else x).T
        return undone


def _cached_on_host(method: Callable[["Design"], Any]) -> Any:
    """A property that keeps a NumPy result. A traced one would outlive its trace."""
    key = f"_{method.__name__}"

    def get(design: "Design") -> Any:
        if namespace(design.inputs.centre) is not np:
            return method(design)
        if key not in vars(design):
            vars(design)[key] = method(design)
        return vars(design)[key]

    return property(get, doc=method.__doc__)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """Without an intercept, each term keeps one unshifted factor, so it still vanishes at 0."""

    terms: Terms = field(metadata=STATIC)
    intercept: bool = field(metadata=STATIC)
    inputs: Shift
    targets: Shift
    weight_scale: Array  # a power of four
    # If given, the other columns of a compact X stay compact. They are not shifted or scaled.
    dense_columns: tuple[int, ...] | None = field(default=None, metadata=STATIC)

    @property
    def first(self) -> int:
        """The first row of the coefficients that is in use."""
        return 0 if self.intercept else 1

    def weighed(self, block: Block) -> Block:
        """Scale the weights, and make rows of zero weight harmless whatever they hold."""
        if block.weights is None:
            return block
        xp = namespace(block.y, block.weights)
        weights = block.weights.astype(self.weight_scale.dtype) / self.weight_scale
        block = block._replace(weights=weights)
        if xp is np:
            return block if weights.all() else block.take(weights != 0)
        counts = (weights != 0)[:, None]
        X = block.X
        if isinstance(X, Coded):
            centre = self.inputs.centre[np.array(X.dense_columns, np.int32)]
            X = replace(X, numbers=xp.where(counts, X.numbers, centre[None]))
        else:
            X = xp.where(counts, X, self.inputs.centre[None])
        if block.offset is not None:
            block = block._replace(offset=xp.where(counts[:, 0], block.offset, 0))
        return block._replace(X=X, y=xp.where(counts, block.y, self.targets.centre[None]))

    @_cached_on_host
    def dense_part(self) -> Any:
        """The design of the dense columns alone."""
        assert self.dense_columns is not None
        at, inputs = np.array(self.dense_columns, np.int32), self.inputs
        terms = shared_terms(tuple(self.terms.degrees[j] for j in at), self.terms.crossed)
        inputs = replace(inputs, centre=inputs.centre[at], scale=inputs.scale[at])
        return Design(terms, self.intercept, inputs, self.targets, self.weight_scale)

    @_cached_on_host
    def slots(self) -> Any:
        """For each coefficient, its column in a `DesignMatrix`."""
        if self.dense_columns is None:
            return np.arange(self.terms.count)
        linear, dense = self.terms.linear, np.zeros(len(self.terms.degrees), bool)
        dense[list(self.dense_columns)] = True
        count = self.dense_part.terms.count
        slots: Ints = np.where(dense, (dense & linear).cumsum(), count - 1 + (~dense).cumsum())
        return np.concatenate([[0], slots[linear], np.arange(1 + (dense & linear).sum(), count)])

    def matrix(self, X: Array | Compact) -> DesignMatrix:
        """The design's columns, of which those that can stay compact."""
        if self.dense_columns is None or not isinstance(X, Compact):
            dense, count = self.expand(X), self.terms.count
            return DesignMatrix(dense, Coded.without_categories(dense.T), np.arange(count), count)
        numbers, rest = X.split(self.dense_columns)
        dense = self.dense_part.expand(numbers)
        width = 1 + len(dense) + X.shape[1] - len(self.dense_columns)
        return DesignMatrix(dense, rest, self.slots, width)

    def values(self, X: Array | Compact, beta: Precise, slices: int) -> Any:
        """The model's values at the rows X, before the targets' shift is undone: (k, b)."""
        if self.dense_columns is None:
            return rounded(combine(self.expand(X, slices > 0), beta, slices))
        matrix = self.matrix(X)
        return matrix.matvec(matrix.placed(rounded(beta)))

    def row_cells(self, X: Array | Compact | None) -> int:
        """The work space that `values` needs for a row like those of X."""
        if self.dense_columns is None or not isinstance(X, Compact):
            return max(self.terms.count, len(self.terms.degrees)) + len(self.targets.scale)
        return int(self.dense_part.terms.count + X.stored + len(self.targets.scale))

    def expand(self, X: Array | Compact, exact: bool = False) -> Any:
        """The design's columns without the constant, as dense rows: (p − 1, b)."""
        X, curved = densely(X), self.terms.degree > 1
        u = self.inputs.apply(X, exact, by_columns=curved or exact)
        u = widened(u) if exact and curved else u
        if self.intercept or not curved:
            return self.terms.evaluate(u, u)
        x = self.inputs.apply(X, exact, move=False, by_columns=True)
        return self.terms.evaluate(x, u)

    def _moved_by(self, centre: Array) -> Any:
        """The matrix that turns coefficients of monomials of (x + centre) into those of x.

        On the host it is a double-double where the terms are curved.
        """
        xp, p, column = namespace(centre), self.terms.count, centre[:, None]
        if self.terms.degree < 2:
            top = xp.append(xp.ones(1, centre.dtype), self.terms.evaluate(column, column))
            return xp.concatenate([top[None], xp.eye(p - 1, p, 1, dtype=centre.dtype)])
        f, e, g, count = binomial_expansion(self.terms, not self.intercept)
        if xp is not np:
            powers = xp.append(xp.ones(1, centre.dtype), self.terms.evaluate(column, column))
            entries = powers[g] * count.astype(centre.dtype)
            return xp.zeros((p, p), centre.dtype).at[f, e].set(entries)
        powers = self.terms.evaluate(widened(column), widened(column))
        entries = DoubleDouble(np.append(1.0, powers.hi), np.append(0.0, powers.lo))[g]
        entries, matrix = entries * count.astype(float), widened(np.zeros((p, p)))
        matrix.hi[f, e], matrix.lo[f, e] = entries.hi, entries.lo
        return matrix

    @_cached_on_host
    def unshift(self) -> Any:
        """T, (p, p)."""
        return self._moved_by(-self.inputs.centre / self.inputs.scale)

    @_cached_on_host
    def reshift(self) -> Any:
        """T⁻¹, (p, p)."""
        return self._moved_by(self.inputs.centre / self.inputs.scale)

    @_cached_on_host
    def units(self) -> Any:
        """θ = units · τ · the target's scale, (p, 1)."""
        inverse = 1 / self.inputs.scale[:, None]
        xp = namespace(inverse)
        return xp.concatenate(
            [xp.ones((1, 1), inverse.dtype), self.terms.evaluate(inverse, inverse)]
        )

    @_cached_on_host
    def metric(self) -> Any:
        """The weights (p, 1) on τ whose norm is that of θ without its intercept."""
        return namespace(self.units).where(np.arange(self.terms.count)[:, None] > 0, self.units, 0)

    @_cached_on_host
    def offset(self) -> Any:
        """τ = Tβ + offset, since y is shifted too: (p, k)."""
        level = (self.targets.centre / self.targets.scale)[None]
        return namespace(level).where(np.arange(self.terms.count)[:, None] > 0, 0, level)

    def unshifted(self, x: Precise, slices: int) -> Floats:
        """T·x, (p, j), for directions x in the design."""
        if self.terms.degree > 1:
            return np.asarray(rounded(dot(self.unshift, x, slices)))
        return np.concatenate([rounded(dot(self.unshift[:1], x, slices)), rounded(x)[1:]])

    def tau(self, beta: Precise) -> Floats:
        """τ from β, correct to the last digit however much cancels."""
        if not self.inputs.moves:
            return np.asarray(rounded(beta + self.offset))
        if self.terms.degree > 1:
            return np.asarray(rounded(dot(self.unshift, beta, MAX_SLICES) + self.offset))
        if self.offset.shape[1] > NARROW:
            level = dot(self.unshift[:1], beta, MAX_SLICES)
        else:  # quicker for a few targets
            level = (widened(beta) * self.unshift[:1].T).sum()
        return np.concatenate([(level + self.offset[:1]).hi, rounded(beta)[1:]])

    def beta(self, tau: Array, slices: int = 0) -> Any:
        if not self.inputs.moves:
            return (widened(tau) if slices else tau) + -self.offset
        return dot(self.reshift, tau, slices) + -self.offset

    def theta(self, tau: A) -> A:
        """In the user's units, and without row 0 if there is no intercept."""
        theta: A = (tau * self.units * self.targets.scale[None])[self.first :]
        return theta

    def tau_of(self, theta: A) -> A:
        """The inverse of `theta`."""
        xp = namespace(theta)
        whole = xp.concatenate([xp.zeros((self.first, theta.shape[1]), theta.dtype), theta])
        tau: A = whole / self.targets.scale[None] / self.units
        return tau


def combine(terms: Precise, beta: Precise, slices: int) -> Any:
    """The model's values βᵀ[1; terms], (k, b)."""
    if not slices:
        return dot(terms.T, beta[1:], 0).T + rounded(beta)[:1].T
    return dot(beta[1:].T, terms, slices) + beta[:1].T

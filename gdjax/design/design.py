"""The well-scaled columns that a fit works in, and the way back to the user's units.

Three sets of coefficients describe one model. β belongs to the basis: monomials of the shifted,
scaled columns. τ = Tβ belongs to monomials of the columns scaled but not shifted. θ is τ in the
user's units. All three have shape (p, k), and row 0 is the intercept, which is 0 if there is none.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.arrays import namespace
from gdjax.data.block import Block
from gdjax.design.terms import Terms, binomial_expansion
from gdjax.linalg.double_double import DoubleDouble, dot, each_part, exact_sum, rounded, widened

STATIC = {"static": True}
NARROW = 16  # NumPy is slow along rows shorter than this


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shift:
    """u = (x − centre) / scale for each column. Scales are powers of two, so they never round."""

    centre: Array
    scale: Array
    moves: bool = field(metadata=STATIC)
    scales: bool = field(metadata=STATIC)

    @staticmethod
    def of(centre: Array, scale: Array) -> "Shift":
        return Shift(centre, scale, bool(centre.any()), bool((scale != 1).any()))

    def apply(self, x: Array, exact: bool, move: bool = True, by_columns: bool = False) -> Any:
        """(b, n) of any real type becomes (n, b) float64, or double-double if `exact` needs it."""
        u, centre = x.T, self.centre[:, None]
        move = move and self.moves
        if namespace(x, centre) is not np:
            u = u.astype(np.float64)
        else:
            order: Any = "C" if by_columns or (move and len(u) < NARROW) else "K"
            if move and not exact:
                u, move = np.subtract(u, centre, dtype=np.float64, order=order), False
            else:
                u = u.astype(np.float64, order=order, copy=not u.flags.forc)
        if move:
            u = exact_sum(u, -centre) if exact else u - centre
        return each_part(lambda part: part / self.scale[:, None], u) if self.scales else u

    def undo(self, u: Array) -> Array:
        """(n, b) back to (b, n)."""
        u = u * self.scale[:, None] if self.scales else u
        return (u + self.centre[:, None] if self.moves else u).T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """Without an intercept, each term keeps one unshifted factor, so it still vanishes at 0."""

    terms: Terms = field(metadata=STATIC)
    intercept: bool = field(metadata=STATIC)
    inputs: Shift
    targets: Shift
    weight_scale: Array  # a power of four

    @property
    def first(self) -> int:
        """The first row of the coefficients that is in use."""
        return 0 if self.intercept else 1

    def weighed(self, block: Block) -> Block:
        """Scale the weights, and make rows of zero weight harmless whatever they hold."""
        if block.weights is None:
            return block
        xp = namespace(block.X, block.weights)
        weights = block.weights.astype(np.float64) / self.weight_scale
        block = block._replace(weights=weights)
        if xp is np:
            return block if weights.all() else block.take(weights != 0)
        counts = (weights != 0)[:, None]
        return block._replace(
            X=xp.where(counts, block.X, self.inputs.centre[None]),
            y=xp.where(counts, block.y, self.targets.centre[None]),
        )

    def expand(self, X: Array, exact: bool = False) -> Any:
        """The basis columns without the constant, as rows: (p − 1, b)."""
        curved = self.terms.degree > 1
        u = self.inputs.apply(X, exact, by_columns=curved or exact)
        u = widened(u) if exact and curved else u
        if self.intercept or not curved:
            return self.terms.evaluate(u, u)
        x = self.inputs.apply(X, exact, move=False, by_columns=True)
        return self.terms.evaluate(x, u)

    def _moved_by(self, centre: Array) -> Any:
        """The matrix that turns coefficients of monomials of (x + centre) into those of x."""
        column = centre[:, None] if self.terms.degree < 2 else widened(centre[:, None])
        powers = self.terms.evaluate(column, column)
        if self.terms.degree < 2:
            matrix = np.eye(self.terms.count)
            matrix[0, 1:] = powers[:, 0]
            return matrix
        f, e, g, count = binomial_expansion(self.terms, not self.intercept)
        powers = DoubleDouble(np.append(1.0, powers.hi), np.append(0.0, powers.lo))
        entries = powers[g] * count.astype(float)
        wide = widened(np.zeros((self.terms.count, self.terms.count)))
        wide.hi[f, e], wide.lo[f, e] = entries.hi, entries.lo
        return wide

    @cached_property
    def unshift(self) -> Any:
        """T, (p, p)."""
        return self._moved_by(-self.inputs.centre / self.inputs.scale)

    @cached_property
    def reshift(self) -> Any:
        """T⁻¹, (p, p)."""
        return self._moved_by(self.inputs.centre / self.inputs.scale)

    @cached_property
    def units(self) -> Array:
        """θ = units · τ · the target's scale, (p, 1)."""
        inverse = 1 / self.inputs.scale[:, None]
        return np.concatenate([[[1.0]], self.terms.evaluate(inverse, inverse)])

    @cached_property
    def metric(self) -> Array:
        """The weights (p,) on τ whose norm is that of θ without its intercept."""
        return np.append(0, self.units[1:])

    @cached_property
    def _offset(self) -> Array:
        offset = np.zeros((self.terms.count, len(self.targets.centre)))
        offset[0] = self.targets.centre / self.targets.scale
        return offset

    def unshifted(self, x: DoubleDouble | Array, slices: int) -> Array:
        """T·x, (p, j), for directions x in the basis."""
        if self.terms.degree > 1:
            return rounded(dot(self.unshift, x, slices))
        return np.concatenate([rounded(dot(self.unshift[:1], x, slices)), rounded(x)[1:]])

    def tau(self, beta: DoubleDouble | Array) -> Array:
        """τ from β, correct to the last digit however much cancels."""
        if not self.inputs.moves:
            return rounded(beta + self._offset)
        if self.terms.degree > 1:
            return rounded(dot(self.unshift, beta, 3) + self._offset)
        intercept = (widened(beta) * self.unshift[:1].T).sum() + self._offset[:1]
        return np.concatenate([intercept.hi, rounded(beta)[1:]])

    def beta(self, tau: Array, slices: int = 0) -> Any:
        return dot(self.reshift, tau, slices) + -self._offset

    def theta(self, tau: Array) -> Array:
        return tau * self.units * self.targets.scale

    def tau_of(self, theta: Array) -> Array:
        return theta / self.targets.scale / self.units


def combine(terms: DoubleDouble | Array, beta: DoubleDouble | Array, slices: int) -> Any:
    """The model's values βᵀ[1; terms], (k, b)."""
    if not slices:
        return dot(terms.T, beta[1:], 0).T + rounded(beta)[:1].T
    return dot(beta[1:].T, terms, slices) + beta[:1].T

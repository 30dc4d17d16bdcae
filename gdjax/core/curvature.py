"""The Hessian of any cost: as a matrix where θ is small, and as products where it is large.

Everything here is in scaled coordinates z = scale·θ, in which the Hessian's diagonal is about 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import Tree, matmul
from gdjax.core.conjugate_gradients import Search, search
from gdjax.core.implicit import Map
from gdjax.core.matrices import ROUNDINGS, diagonal
from gdjax.core.optimality import largest, oblique, only_if

DENSE_LIMIT = 200  # parameters; an ill-conditioned solve by products takes about as many
TOGETHER = 16  # columns of the Hessian found at once, each with its own copy of J's work space
PROBES = 8  # random products, which give the length of each row to about a quarter
SCALING_ROUNDS = 8  # each halves the logarithm of what is left of the rows' unevenness
STEP_RESIDUAL = 1e-3  # relative; a rougher step than Newton's still gains three digits
STEP_PRODUCTS = 1000  # the most for one step
INVERSE_PRODUCTS = 10  # for each parameter, where exact arithmetic would need one


def has_second_derivative(objective: Callable[[Tree], Array], theta: Tree) -> bool:
    """Whether JAX can differentiate J′, which it cannot through a callback, for example."""

    def products(theta: Tree) -> Tree:
        stacked = jax.tree.map(lambda a: a[None], theta)
        return jax.vmap(jax.vjp(jax.grad(objective), theta)[1])(stacked)

    try:
        jax.eval_shape(products, theta)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


class Hessian(NamedTuple):
    """Multiplies by J″, in θ's own units."""

    times: Map  # one vector
    each_times: Map  # each row of a matrix

    @staticmethod
    def exact(objective: Map, theta: Array) -> "Hessian":
        """Reverse mode twice, because a `custom_vjp` has no forward mode."""
        pull_back = jax.vjp(jax.grad(objective), theta)[1]

        def times(v: Array) -> Array:
            product: Array = pull_back(v)[0]
            return product

        return Hessian(times, lambda vs: lax.map(times, vs, batch_size=min(TOGETHER, len(vs))))

    @staticmethod
    def differenced(objective: Map, theta: Array, reach: Array) -> "Hessian":
        """From J′ on either side of θ, moving no parameter by more than its `reach`."""

        def times(v: Array) -> Array:
            length = largest(v / reach)
            ends = jnp.stack([theta + v / length, theta - v / length])
            grads: Array = lax.map(jax.grad(objective), ends)
            return (grads[0] - grads[1]) * (length / 2)

        return Hessian(times, lambda vs: lax.map(times, vs))

    def unless(self, flag: Array, other: "Hessian") -> "Hessian":
        def either(own: Map, others: Map) -> Map:
            return lambda v: only_if(flag, lambda: others(v), only_if(~flag, lambda: own(v), v))

        return Hessian(*map(either, self, other))

    def scaled(self, z: Array, scale: Array) -> Array:
        return _finite(self.times(z / scale) / scale)

    def matrix(self, scale: Array) -> Array:
        return _finite(self.each_times(jnp.diag(1 / scale)) / scale[None])


def _finite(curvatures: Array) -> Array:
    """One that is not finite, as at a cusp, counts as 0, which leaves the step to the damping."""
    return jnp.where(jnp.isfinite(curvatures), curvatures, 0)


class Dense(NamedTuple):
    """The scaled Hessian, by its eigenvalues."""

    values: Array
    vectors: Array

    @staticmethod
    def of(rows: Array) -> "Dense":
        return Dense(*jnp.linalg.eigh(rows))

    def step(self, grad: Array, damping: Array) -> tuple[Array, Array]:
        """−(|H| + damping)⁻¹·grad, and the fall in J that |H| forecasts for it."""
        slopes = matmul(grad, self.vectors)
        moves = slopes / (abs(self.values) + damping)
        return -matmul(self.vectors, moves), jnp.sum((slopes + damping * moves) * moves) / 2

    def way_out(self) -> Array:
        """A direction in which J curves down or, failing that, is level. Otherwise 0."""
        least = self.values[0]
        chosen = self.values <= jnp.where(least < -self._rounding, least / 2, self._rounding)
        return matmul(self.vectors, jnp.where(chosen, oblique(self.values, 0), 0))

    def inverse_times(self, b: Array) -> Array:
        """A level direction gets no share."""
        shares = matmul(b, self.vectors) / self.values
        return matmul(self.vectors, jnp.where(abs(self.values) > self._rounding, shares, 0))

    @property
    def is_singular(self) -> Array:
        return self.values[0] <= self._rounding

    @property
    def _rounding(self) -> Array:
        return ROUNDINGS * float(jnp.finfo(self.values.dtype).eps) * largest(self.values)


class Products(NamedTuple):
    """`Dense`'s operations by conjugate gradients, in memory for a few vectors."""

    hessian: Hessian
    scale: Array

    def step(self, grad: Array, damping: Array) -> tuple[Array, Array]:
        found = self._solve(-grad, damping, STEP_RESIDUAL, STEP_PRODUCTS)
        # Where the iteration met a direction that curves down, go on as if it curved up.
        line = found.direction / largest(found.direction)
        curvature = abs(jnp.sum(line * self.hessian.scaled(line, self.scale)))
        length = -jnp.sum(grad * line) / (curvature + damping * jnp.sum(line**2))
        z = found.solution + jnp.where(found.positive, 0, length * line)
        return z, jnp.sum((damping * z - grad) * z) / 2

    def way_out(self) -> Array:
        residual = float(jnp.finfo(self.scale.dtype).eps) ** 0.5
        found = self._solve(oblique(self.scale, 0), 0, residual, STEP_PRODUCTS)
        return jnp.where(self._solved(found, residual), 0, found.direction)

    def inverse_times(self, b: Array) -> Array:
        """To half the digits, which one refinement doubles. NaN if that is out of reach."""
        residual = float(jnp.finfo(b.dtype).eps) ** 0.5
        found = self._solve(b, 0, residual, INVERSE_PRODUCTS * b.size)
        return jnp.where(self._solved(found, residual), found.solution, jnp.nan)

    def _solve(self, b: Array, damping: float | Array, residual: float, most: int) -> Search:
        def times(z: Array) -> Array:
            return self.hessian.scaled(z, self.scale) + damping * z

        return search(times, b, residual**2, most)

    @staticmethod
    def _solved(found: Search, residual: float) -> Array:
        return jnp.sum(found.residual**2) <= residual**2


def measure(hessian: Hessian, guess: Array, choose_scale: Map) -> tuple[Dense | Products, Array]:
    """The Hessian in a new scale, and that scale. `guess` is a rough one to measure in.

    `choose_scale` is given √|Hᵢᵢ|, or an estimate that serves as well, and makes it positive.
    """
    if guess.size > DENSE_LIMIT:
        scale = choose_scale(_equilibrated(hessian, guess))
        return Products(hessian, scale), scale
    rows = hessian.matrix(guess)
    scale = choose_scale(guess * jnp.sqrt(abs(diagonal(rows))))
    return Dense.of(rows * (guess / scale)[:, None] * (guess / scale)[None]), scale


def _equilibrated(hessian: Hessian, guess: Array) -> Array:
    """The scale in which every row of the Hessian is of length about 1; 0 for a row of zeros."""

    def rescale(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, scale, _ = carry

        def add(k: Array, lengths: Array) -> Array:
            return jnp.hypot(lengths, hessian.scaled(jnp.sign(oblique(scale, k)), scale))

        growth = jnp.sqrt(lax.fori_loop(0, PROBES, add, jnp.zeros_like(scale)) / PROBES**0.5)
        return rounds + 1, jnp.where(growth > 0, scale * growth, scale), growth

    def uneven(carry: tuple[Array, Array, Array]) -> Array:
        rounds, _, growth = carry
        is_far = (growth > 2) | ((growth > 0) & (growth < 1 / 2))
        return (rounds == 0) | ((rounds < SCALING_ROUNDS) & is_far.any())

    _, scale, growth = lax.while_loop(uneven, rescale, (jnp.int32(0), guess, guess))
    return jnp.where(growth > 0, scale, 0)

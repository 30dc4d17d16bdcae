"""Whether θ is at a minimum, judged in each parameter's own scale.

A small J′ proves nothing: it depends on the units of θ and J, and saddles and the tail of exp(−θ)
have one too. So the test looks around θ. It uses only J and J′, since J″ may not exist.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.arrays import Tree
from gdjax.core.conjugate_gradients import search
from gdjax.core.shuffle import scramble
from gdjax.core.solver import any_in_batch

SCALING_ROUNDS = 12  # half to find the radii, and half to average out the chance in them
MOST_GROWTH = 1e4  # of a radius in one round
MOST_ITERATIONS = 200  # of conjugate gradients
ROUNDING = 8  # the multiple of an expected or measured rounding error that chance may reach
ZERO = 0.01  # a Newton step that leaves less than this share of a parameter is taking it to 0
STRIDE = 4  # the ratio of successive distances along a line
FURTHEST = 64  # the last of those distances, in units of the parameters' scales


class Point(NamedTuple):
    """A θ under test, flattened to a vector."""

    objective: Callable[[Array], Array]
    theta: Array
    cost: Array
    grad: Array
    first_theta: Array  # gives a scale where the minimum is at θ = 0
    tol: Array
    eps: float

    @property
    def reach(self) -> Array:
        """The furthest that any parameter may be from the minimum."""
        return self.tol * (largest(self.theta) + self.tol * largest(self.first_theta))


def is_minimum(point: Point, ended: Array, lowest: Array) -> tuple[Array, Array]:
    """The verdict, and the lowest J now known. A run that has `ended` will come no nearer.

    At a minimum, J is the lowest yet, every entry of J′ turns around near θ, Newton's step is
    within reach, and J falls neither along that step nor where it curves least.
    """
    point = _snap_to_zero(point)
    radius, resolution = _radii(point)
    turns, noise = _probe(point, radius)

    def search() -> tuple[Array, Array]:
        # Newton's step shows how far off the minimum is. The solution for any other right side
        # points where J curves least, as does a direction at which conjugate gradients gave up.
        sides = jnp.stack([-point.grad * (radius / largest(radius)), oblique(point.theta, 0)])
        solutions, directions = lax.map(lambda side: _solve(point, radius, side), sides)
        newton = solutions[0] * radius
        reach = _own_reach(point, radius, newton)
        lines = jnp.concatenate([solutions, directions, -solutions, -directions]) * radius[None]
        lengths, costs = lax.map(lambda line: _walk(point, line, radius, reach, noise), lines)
        # A line that is level for far longer one way than the other is the tail of a slope.
        short, long = lengths.reshape(2, -1).min(axis=0), lengths.reshape(2, -1).max(axis=0)
        is_tail = jnp.any((long > 1) & (long > STRIDE**2 * short))
        # So is a J that has rounded to 0, and stays there further along a long way travelled.
        travel = point.theta - point.first_theta
        ahead = point.objective(point.theta + travel / STRIDE**2)
        is_tail |= (point.cost == 0) & (ahead == 0) & (largest(travel) > largest(point.theta) / 2)
        # A line may also pass nearer to a minimum that is within reach, which proves nothing.
        near = jnp.all(abs(newton) <= reach)
        falls = costs.min() < point.cost - jnp.where(near, abs(jnp.sum(point.grad * newton)), 0)
        found = (near | ended) & ~is_tail & ~falls
        return found, jnp.where(falls, jnp.fmin(costs.min(), lowest), lowest)

    is_lowest = point.cost <= lowest + noise + ROUNDING * resolution
    found: tuple[Array, Array] = only_if(turns & is_lowest, search, (jnp.bool(False), lowest))
    return found


def _snap_to_zero(point: Point) -> Point:
    """Put vanishing parameters at 0, which they would never reach, if J is no higher there."""
    vanishes = abs(point.theta) <= point.tol**2 * largest(point.first_theta)
    theta = jnp.where(vanishes, 0, point.theta)
    cost, grad = jax.value_and_grad(point.objective)(theta)
    better = cost <= point.cost
    return point._replace(
        theta=jnp.where(better, theta, point.theta),
        cost=jnp.where(better, cost, point.cost),
        grad=jnp.where(better, grad, point.grad),
    )


def _own_reach(point: Point, radius: Array, newton: Array) -> Array:
    """How far each parameter may be from the minimum: `tol` of itself, and its rounding error.

    One that is going to 0 has no size of its own, so its radius gives it a scale.
    """
    scale = radius / point.eps**0.5
    is_zero = abs(point.theta + newton) <= ZERO * abs(newton)
    reach = point.tol * jnp.where(is_zero, scale, abs(point.theta)) + point.eps * scale
    return jnp.minimum(reach, point.reach)


def _radii(point: Point) -> tuple[Array, Array]:
    """For each parameter, a small distance that changes J as much as the others' do.

    That change, which is also returned, is ε·J or else that of a move of √ε·θᵢ in the parameter
    that matters most. In units of the radii the Hessian's rows are of one size, whatever the
    units of θ.
    """
    theta, eps = point.theta, point.eps
    size = jnp.maximum(largest(theta), largest(point.first_theta))
    least = jnp.where(theta == 0, eps * abs(point.first_theta), eps**0.5 * abs(theta))
    # A start at θ = 0 with J′ = 0 has shown no scale at all.
    least = jnp.where((size == 0) & (largest(point.grad) == 0), eps**0.5, least)

    def rescale(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        radius, _ = carry
        change = jax.grad(point.objective)(theta + radius * oblique(theta, k + 1)) - point.grad
        stiffness = jnp.sqrt(abs(change)) / jnp.sqrt(radius)
        level = jnp.maximum(largest(stiffness * least), jnp.sqrt(eps * abs(point.cost)))
        growth = jnp.where(stiffness == 0, MOST_GROWTH, level / (stiffness * radius))
        growth = jnp.fmax(jnp.minimum(growth, MOST_GROWTH), 1 / MOST_GROWTH)  # NaN shrinks it
        weight = 1 / jnp.maximum(k + 2 - SCALING_ROUNDS // 2, 1).astype(theta.dtype)
        radius = jnp.clip(
            radius * growth.astype(theta.dtype) ** weight, least, jnp.maximum(size, 1)
        )
        return radius, (level**2).astype(point.cost.dtype)

    first = (
        jnp.where(least > 0, least, eps * jnp.where(size > 0, size, 1)),
        jnp.zeros_like(point.cost),
    )
    radius, resolution = lax.fori_loop(0, SCALING_ROUNDS, rescale, first)
    return radius, resolution


def _probe(point: Point, radius: Array) -> tuple[Array, Array]:
    """Whether every entry of J′ behaves near θ as at a minimum, and the rounding error in J."""
    theta, grad, eps = point.theta, point.grad, point.eps
    own = STRIDE * jnp.maximum(radius, point.tol * abs(theta))
    distances = [own, jnp.full_like(own, STRIDE * point.reach), own / STRIDE**2, radius * eps**0.25]
    lines = jnp.stack([oblique(theta, 0), oblique(theta, 1)])
    moves = jnp.stack(distances)[:, None, None] * jnp.stack([lines, -lines])[None]
    thetas = theta[None, None, None] + moves  # (distance, side, line, parameter)
    anywhere = lines[:1] / STRIDE**2
    costs, grads = lax.map(
        jax.value_and_grad(point.objective),
        jnp.concatenate([thetas.reshape(-1, theta.size), anywhere]),
    )
    idle = (theta == point.first_theta) & (grad == 0)
    unused = idle & jnp.all(grads == 0, axis=0)
    costs, grads = costs[:-1].reshape(moves.shape[:-1]), grads[:-1].reshape(moves.shape)

    # On a plateau or a tail, an entry keeps its sign and fades on one side.
    ahead, behind = grads[:2, 0], grads[:2, 1]
    flips = jnp.sign(ahead) * jnp.sign(behind) < 0
    grows = jnp.minimum(abs(ahead), abs(behind)) > abs(grad)[None, None]
    turns = jnp.any(flips | grows, axis=(0, 1))

    # An idle entry that grows more slowly than in proportion, as in a·b·c at 0, tells the
    # Hessian nothing. It must then push its parameter back.
    far, near = jnp.max(abs(grads[0]), axis=(0, 1)), jnp.max(abs(grads[2]), axis=(0, 1))
    degenerate = idle & (near * STRIDE**3 < far)
    restores = jnp.all(jnp.sign(moves[0]) == jnp.sign(grads[0]), axis=(0, 1))

    # So near θ, what the trapezium rule does not explain is rounding.
    explained = (thetas[3] - theta[None, None]) * (grads[3] + grad[None, None]) / 2
    error = largest(costs[3] - point.cost - explained.sum(axis=-1).astype(costs.dtype))
    error += eps * (abs(point.cost) + jnp.sum(abs(grad * theta)).astype(costs.dtype))
    return jnp.all(unused | (turns & (restores | ~degenerate))), ROUNDING * error


def _solve(point: Point, radius: Array, side: Array) -> tuple[Array, Array]:
    """Solve Hx = `side` by conjugate gradients, for the Hessian H in units of the radii.

    Return x and the last direction, along which J is level or curves down if it does along any.
    """
    theta = point.theta

    def hessian_times(v: Array) -> Array:
        move = radius * (v / largest(v))
        grads: Array = lax.map(jax.grad(point.objective), jnp.stack([theta + move, theta - move]))
        return (grads[0] - grads[1]) * (radius / largest(radius)) * (largest(v) / 2)

    most = min(3 * theta.size, MOST_ITERATIONS)  # rounding makes it need more than one for each
    last = search(hessian_times, side, point.eps ** (2 / 3), most)
    return last.solution, last.direction


def _walk(
    point: Point, line: Array, radius: Array, reach: Array, noise: Array
) -> tuple[Array, Array]:
    """Go ever further along a line, from beyond reach, until J rises by more than its rounding.

    Return how far that was, in units of the parameters' scales, and the lowest J on the way.
    """
    move = line / largest(line / radius) / point.eps**0.5

    def further(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, lowest, _ = carry
        cost = point.objective(point.theta + length * move)
        error = noise * (1 + length).astype(noise.dtype)
        going = (cost - error <= lowest) & (length < FURTHEST)
        return length * STRIDE, jnp.fmin(lowest, cost + error), going

    length = jnp.fmax(2 / largest(move / reach), point.eps)
    first = length, point.cost, jnp.bool(True)
    length, lowest, _ = lax.while_loop(lambda carry: carry[2], further, first)
    return length / STRIDE, lowest


def oblique(theta: Array, k: int | Array) -> Array:
    """The kth of many lines that no symmetry is likely to flatten, with entries of ±(½ to 1)."""
    bits = scramble(jnp.arange(theta.size, dtype=jnp.uint32) + scramble(jnp.uint32(k + 1)))
    size = (0.5 + (bits >> 8).astype(jnp.float32) / 2**25).astype(theta.dtype)
    return jnp.where(bits % 2 == 0, size, -size)


def largest(vector: Array) -> Array:
    return jnp.max(abs(vector))


def only_if(needed: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`lax.cond`, but skipping the work under `vmap` too if no member needs it."""
    computed = lax.cond(any_in_batch(needed), compute, lambda: otherwise)
    return jax.tree.map(lambda a, b: jnp.where(needed, a, b), computed, otherwise)

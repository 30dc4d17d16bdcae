"""The derivatives that can be put under test, each as a plain function of the leaves of x.

A complex number counts as two real ones. JAX pairs a cotangent c with a tangent t as Re(c·t), so
the conjugate of a gradient holds the derivatives by the real and the imaginary parts.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import Array, Tree, namespace
from gdjax.errors import DataError
from gdjax.verify.gradient.calls import Function
from gdjax.verify.gradient.layout import Layout, Place, ShapeMismatch, stacked
from gdjax.verify.gradient.lines import random_weights

WHOLE_UP_TO = 1000  # entries of a Jacobian that are each differentiated again
Leaves = list[Array]


class Rule(NamedTuple):
    """A derivative. Its function returns any outputs of f that it found on the way, and a product.

    forward: function(leaves, tangent, *args) gives J·tangent, shaped like the outputs
    reverse: function(leaves, cotangent, *args) gives cotangent·J, shaped like x
    whole:   function(leaves, *args) gives J, shaped like x after an axis for the outputs
    """

    name: str
    kind: Literal["forward", "reverse", "whole"]
    function: Callable[..., tuple[Leaves, Leaves]]

    @property
    def seed(self) -> str:
        return "tangent" if self.kind == "forward" else "cotangent"


class Problem(NamedTuple):
    """A function to differentiate at a point, and any derivatives that the user wrote."""

    f: Function  # f(leaves, *args)
    inputs: Layout
    args: Tree
    sources: tuple[object, ...]  # the user's functions, which may close over data
    grad: Function | None = None
    jvp: Function | None = None
    has_aux: bool = False
    first: Rule | None = None  # if f is itself a derivative, of this rule
    locate: Callable[[Layout, int], Place] = Layout.locate  # names an output


def pose(
    f: Function,
    x: Tree,
    args: Tree,
    grad: Function | bool | None,
    jvp: Function | None,
    has_aux: bool,
) -> Problem:
    inputs = Layout(x, "x")

    def with_gradient(*given: Any) -> tuple[Any, Any]:
        return _pair(f(*given), "grad=True", "(value, gradient)")

    def value(leaves: Leaves, *args: Any) -> Tree:
        given = inputs.tree(leaves), *args
        result = with_gradient(*given)[0] if grad is True else f(*given)
        return _pair(result, "has_aux=True", "(value, aux)")[0] if has_aux else result

    by_hand = (lambda *given: with_gradient(*given)[1]) if grad is True else grad or None
    return Problem(value, inputs, args, (f, grad, jvp), by_hand, jvp, has_aux)


def _pair(result: Any, option: str, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DataError(f"with {option}, f must return {form}, not {type(result).__name__}")
    return result[0], result[1]


def by_autodiff(problem: Problem, outputs: Layout) -> list[Rule]:
    def bound(args: Tree) -> Callable[[Leaves], Leaves]:
        return lambda leaves: [a * 1.0 for a in outputs.select(problem.f(leaves, *args))]

    def reverse(leaves: Leaves, cotangent: Array, *args: Any) -> tuple[Leaves, Leaves]:
        values, pull = jax.vjp(bound(args), [jnp.asarray(leaf) for leaf in leaves])
        (row,) = pull(_like(values, [a.conj() for a in outputs.split(cotangent)]))
        return values, [a.conj() for a in row]

    def forward(leaves: Leaves, tangent: Array, *args: Any) -> tuple[Leaves, Leaves]:
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        tangents = _like(leaves, problem.inputs.split(tangent))
        values, column = jax.jvp(bound(args), (leaves,), (tangents,))
        return values, column

    return [Rule("reverse mode", "reverse", reverse), Rule("forward mode", "forward", forward)]


def by_hand(problem: Problem, outputs: Layout) -> list[Rule]:
    inputs, rules = problem.inputs, []

    def whole(leaves: Leaves, *args: Any) -> tuple[Leaves, Leaves]:
        assert problem.grad
        found = problem.grad(inputs.tree(leaves), *args)
        try:
            return [], _jacobian(found, inputs, outputs)
        except ShapeMismatch:
            if not (problem.has_aux and isinstance(found, tuple) and len(found) == 2):
                raise
        return [], _jacobian(found[0], inputs, outputs)  # as from jax.grad(f, has_aux=True)

    def forward(leaves: Leaves, tangent: Array, *args: Any) -> tuple[Leaves, Leaves]:
        assert problem.jvp
        tangents = inputs.tree(_like(leaves, inputs.split(tangent)))
        return [], outputs.match(problem.jvp(inputs.tree(leaves), tangents, *args), "jvp")

    if problem.grad:
        rules.append(Rule("grad", "whole", whole))
    if problem.jvp:
        rules.append(Rule("jvp", "forward", forward))
    return rules


def _like(leaves: Leaves, seeds: Leaves) -> Leaves:
    """The seeds, in the dtypes and the array library of the leaves."""
    return [
        np.array(seed, leaf.dtype)
        if namespace(leaf, seed) is np
        else jnp.asarray(seed, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf, seed in zip(leaves, seeds, strict=True)
    ]


def _jacobian(found: Tree, inputs: Layout, outputs: Layout) -> Leaves:
    """For each leaf of x, a row for each real output. `found` is a J with d(output) = J·dx."""
    parts: list[list[Array]] = [[] for _ in inputs.names]
    for blocks, is_complex in zip(_blocks(found, inputs, outputs), outputs.is_complex, strict=True):
        for rows, block in zip(parts, blocks, strict=True):
            if is_complex:  # Im w = Re(−i·w)
                both = namespace(block).stack([block, -1j * block], axis=1)
                block = both.reshape(2 * len(block), *block.shape[1:])
            rows.append(block)
    joined = [namespace(*rows).concatenate(rows) for rows in parts]
    pairs = zip(joined, inputs.is_complex, strict=True)
    return [(a + 0j).conj() if is_complex else a.real for a, is_complex in pairs]


def _blocks(found: Tree, inputs: Layout, outputs: Layout) -> list[Leaves]:
    """Cut a Jacobian by output leaf and input leaf, into blocks of shape (outputs, *input)."""
    heights, widths = ([int(np.prod(s)) for s in side.shapes] for side in (outputs, inputs))
    if hasattr(found, "toarray"):  # SciPy's sparse matrices
        found = found.toarray()
    matrix = found
    if isinstance(found, list) and all(isinstance(row, list) for row in found):
        matrix = stacked(found)
    is_real = not any(outputs.is_complex + inputs.is_complex)
    if getattr(matrix, "shape", None) == (sum(heights), sum(widths)) and not (
        is_real and np.iscomplexobj(matrix)
    ):
        split = namespace(matrix).split
        bands = split(matrix, np.cumsum(heights)[:-1])
        grid = [split(band, np.cumsum(widths)[:-1], axis=1) for band in bands]
    elif outputs.size == 1 and (outputs.names == ["f(x)"] or len(outputs.shapes[0])):
        try:  # one number has a gradient shaped like x, even if it comes as an array
            grid = [inputs.match(found, "gradient")]
        except ShapeMismatch:
            if not outputs.shapes[0]:
                raise
            grid = _by_leaves(found, inputs, outputs)
    else:
        grid = _by_leaves(found, inputs, outputs)
    return [
        [
            (block if isinstance(block, jax.Array) else np.asarray(block)).reshape(height, *shape)
            for block, shape in zip(band, inputs.shapes, strict=True)
        ]
        for band, height in zip(grid, heights, strict=True)
    ]


def _by_leaves(found: Tree, inputs: Layout, outputs: Layout) -> list[Leaves]:
    """Read a Jacobian as `jax.jacobian` lays it out: a tree like x for each output leaf."""
    branches = outputs.branches(found, "Jacobian")
    leaves = zip(branches, outputs.names, outputs.shapes, outputs.is_complex, strict=True)
    return [
        inputs.match(branch, f"Jacobian of {name}", shape, real=not is_complex)
        for branch, name, shape, is_complex in leaves
    ]


def differentiated(problem: Problem, outputs: Layout, rule: Rule) -> Problem:
    """The problem whose function is this derivative, so that its Jacobian is the second derivative.

    Inside a larger function, a rule's tangent or cotangent depends on x too, and the values that
    the rule finds are passed on. So a factor on the former is one more input, and the latter are
    more outputs.
    """
    inputs = problem.inputs
    seeded, other = (inputs, outputs) if rule.kind == "forward" else (outputs, inputs)
    one_by_one = rule.kind == "whole" or inputs.size * outputs.size <= WHOLE_UP_TO
    one_by_one |= seeded.size == 1

    def first(leaves: Leaves, *args: Any) -> Leaves:
        *leaves, factor = leaves
        if rule.kind == "whole":
            return rule.function(leaves, *args)[1]

        def product(seed: Array) -> tuple[Leaves, Leaves]:
            return rule.function(leaves, factor * seed, *args)

        seeds = jnp.asarray(np.eye(seeded.size) if one_by_one else random_weights(1, seeded.size))
        try:
            values, products = jax.vmap(product)(seeds)
        except Exception:  # a callback may have no vmap
            values, products = jax.tree.map(lambda *a: jnp.stack(a), *map(product, seeds))
        return [*products, *(value[0] for value in values)]

    def locate(layout: Layout, position: int) -> Place:
        if position >= (end := layout.starts[len(other.names)]):
            return outputs.locate(position - end)
        (leaf,) = layout.owners(np.array([position]))
        width = other.starts[leaf + 1] - other.starts[leaf]
        row, offset = divmod(position - layout.starts[leaf], width)
        seed = seeded.locate(row) if one_by_one else f"(a random {rule.seed})"
        place = other.locate(other.starts[leaf] + offset)
        return Place(f"∂{place}/∂{seed}" if rule.kind == "forward" else f"∂{seed}/∂{place}")

    leaves = [leaf if np.iscomplexobj(leaf) else leaf * 1.0 for leaf in inputs.leaves]
    more = Layout([*leaves, 1.0], "x", [*inputs.names, f"(the {rule.seed})"])
    return Problem(first, more, problem.args, problem.sources, first=rule, locate=locate)

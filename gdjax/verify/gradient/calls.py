"""Call the user's functions on float64 vectors, in batches and in the best precision they allow."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats, Ints, Tree
from gdjax.verify.gradient.layout import Layout, epsilon, holds

BATCH_BYTES, BATCH_POINTS = 2**25, 64  # the most for one compiled call
BATCH_ABOVE = 16  # calls; fewer do not repay the padding of a batch
COPIES = 8  # of its vectors that a batch is assumed to need
SMALL_BYTES = 2**22  # optimising a program that touches fewer takes longer than all its runs
Function = Callable[..., Any]


class Call:
    """One way to call `function(leaves, *args)`: widened to float64, or in the dtypes given.

    A function that also takes a tangent or cotangent vector has it after the leaves.
    """

    def __init__(
        self, function: Function, inputs: Layout, args: Tree, wide: bool, on_jax: bool
    ) -> None:
        self.function, self.inputs, self.wide, self.on_jax = function, inputs, wide, on_jax
        self.x64 = wide or jax.enable_x64.value
        self.batch = 1
        self._program: Function | None = None
        with jax.enable_x64(self.x64):
            self.args = jax.tree.map(_widen, args) if wide else args

    def __call__(self, point: Floats, *seed: Floats) -> Any:
        with jax.enable_x64(self.x64):
            return self.function(self._leaves(point), *seed, *self.args)

    def on_batch(self, *vectors: Floats) -> Any:
        """Call on each of the `batch` rows of the last vector."""
        if self._program is None:
            return self(*vectors[:-1], vectors[-1][0])
        with jax.enable_x64(self.x64):
            return self._program(*vectors)

    def compile(self, batch: int, *lengths: int) -> None:
        """Compile for vectors of these lengths, with up to `batch` of the last, if JAX can."""
        batch = max(1, min(batch, BATCH_POINTS, BATCH_BYTES // (8 * COPIES * sum(lengths))))
        try:
            self._program, needed = self._compiled(batch, lengths)
            self.batch = batch
        except Exception:  # Python control flow rules out jit, and callbacks vmap
            needed = batch * BATCH_BYTES
        if batch > 1 and needed > BATCH_BYTES:
            self.compile(batch * BATCH_BYTES // (2 * needed), *lengths)

    @property
    def is_compiled(self) -> bool:
        return self._program is not None

    def release(self) -> None:
        """Drop the program. While it lives, JAX holds the NumPy arrays that the function closes
        over in the program's precision, and fails wherever they are used in another."""
        self._program, self.batch = None, 1

    def _compiled(self, batch: int, lengths: tuple[int, ...]) -> tuple[Function, int]:
        """The program, and the bytes that a call of it needs."""
        leaves, tree = jax.tree.flatten(self.args)
        data = {i: a for i, a in enumerate(leaves) if holds(a, jnp.inexact) and np.ndim(a)}

        def many(data: dict[int, Array], *vectors: Array) -> Any:
            args = jax.tree.unflatten(tree, [data.get(i, leaf) for i, leaf in enumerate(leaves)])

            def one(row: Array) -> Any:
                point, *seed = *vectors[:-1], row
                return self.function(self._leaves(point), *seed, *args)

            return jax.vmap(one)(vectors[-1]) if batch > 1 else one(vectors[-1][0])

        examples = [*map(np.zeros, lengths[:-1]), np.zeros((batch, lengths[-1]))]
        with jax.enable_x64(self.x64):
            data = jax.tree.map(jnp.asarray, data)
            lowered = jax.jit(many).lower(data, *examples)
            options: Any = {"xla_backend_optimization_level": 0} if _is_small(lowered) else None
            program = lowered.compile(options)
        needed = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
        return lambda *vectors: program(data, *vectors), needed

    def _leaves(self, vector: Array) -> list[Array]:
        leaves: list[Array] = []
        for new, old in zip(self.inputs.split(vector), self.inputs.leaves, strict=True):
            dtype = new.dtype if self.wide or not hasattr(old, "dtype") else old.dtype
            if self.on_jax or isinstance(old, jax.Array) or isinstance(new, jax.Array):
                leaves.append(jnp.asarray(new, jax.dtypes.canonicalize_dtype(dtype)))
            else:  # a copy, which the function is free to overwrite
                leaves.append(new.astype(dtype) if isinstance(old, np.ndarray) else new[()])
        return leaves


def first_call(
    function: Function, inputs: Layout, args: Tree, widen: bool, attempt: Callable[[Call], Any]
) -> tuple[Call, Any]:
    """Make an attempt in float64, if asked and if the function allows it. The last is as given."""
    for wide, on_jax in [(True, False), (True, True), (False, True)] if widen else []:
        with suppress(Exception):
            call = Call(function, inputs, args, wide, on_jax)
            return call, attempt(call)
    call = Call(function, inputs, args, False, False)
    return call, attempt(call)


def batches(count: int, size: int) -> Iterator[tuple[slice, Ints]]:
    """The numbers below `count`, as slices of `size`. The last number pads the last batch."""
    for start in range(0, count, size):
        yield slice(start, start + size), np.minimum(np.arange(start, start + size), count - 1)


class Values:
    """f's outputs at many points at once: NaN wherever it raises or leaves the real numbers."""

    def __init__(self, function: Function, inputs: Layout, args: Tree, widen: bool) -> None:
        x = inputs.vector
        call, result = first_call(function, inputs, args, widen, lambda call: call(x))
        self.outputs = outputs = Layout(result, "f(x)")
        self.is_jax = any(isinstance(leaf, jax.Array) for leaf in outputs.leaves)
        self.epsilon = epsilon(outputs.leaves)
        self.call = Call(
            lambda *given: outputs.select(function(*given)), inputs, args, call.wide, call.on_jax
        )
        # Compiling would freeze an f that changes from call to call, and hide its noise.
        self.repeats = np.array_equal(outputs.join(self.call(x))[0], outputs.vector)
        if self.is_jax and self.repeats:
            most = BATCH_BYTES // (8 * outputs.size)
            self.call.compile(most if inputs.size > BATCH_ABOVE else 1, inputs.size)

    def __call__(
        self, count: int, points: Callable[[Ints], Floats], weights: Floats | None = None
    ) -> Floats:
        """The outputs at `count` points, or their sums weighted by each row of `weights`.

        `points(numbers)` builds the points, a batch at a time.
        """
        size = self.call.batch
        width = self.outputs.size if weights is None else len(weights)
        values = np.full((count + size, width), np.nan)
        for rows, numbers in batches(count, size):
            batch = points(numbers)
            with suppress(Exception):
                found = self.outputs.join(self.call.on_batch(batch), size)
                values[rows] = found if weights is None else found @ weights.T
        return np.where(np.isfinite(values), values, np.nan)[:count]

    def at(self, x: Floats) -> Floats:
        values: Floats = self(1, lambda i: np.tile(x, (len(i), 1)))[0]
        return values


def _is_small(lowered: jax.stages.Lowered) -> bool:
    """Whether a program does little work. XLA's count of it takes the body of a loop only once."""
    work = (lowered.cost_analysis() or {}).get("bytes accessed", np.inf)
    return bool(work < SMALL_BYTES) and "stablehlo.while" not in lowered.as_text()


def _widen(leaf: Any) -> Any:
    if not (hasattr(leaf, "dtype") and epsilon(leaf) > EPS):
        return leaf
    return leaf.astype(np.complex128 if holds(leaf, jnp.complexfloating) else np.float64)

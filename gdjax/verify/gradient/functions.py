"""The user's cost and gradient as functions of one float64 vector."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats, Ints, Tree
from gdjax.errors import DataError
from gdjax.verify.gradient.parameters import Parameters, epsilon, holds, join

BATCH_BYTES, BATCH_POINTS = 2**25, 64  # the most for one compiled call
BATCH_ABOVE = 16  # parameters; fewer need too few calls to repay a second compilation
Function = Callable[..., Any]


class Call:
    """One way to call `function(leaves, *args)`: widened to float64, or in the dtypes given."""

    def __init__(
        self, function: Function, parameters: Parameters, args: Tree, wide: bool, on_jax: bool
    ) -> None:
        self.function, self.parameters, self.wide, self.on_jax = function, parameters, wide, on_jax
        self.x64 = wide or jax.enable_x64.value
        with jax.enable_x64(self.x64):
            self.args = jax.tree.map(_widen, args) if wide else args

    def __call__(self, vector: Floats) -> Any:
        with jax.enable_x64(self.x64):
            return self.function(self._leaves(vector), *self.args)

    def _leaves(self, vector: Array) -> list[Array]:
        leaves: list[Array] = []
        for new, old in zip(self.parameters.split(vector), self.parameters.leaves, strict=True):
            dtype = np.float64 if self.wide or isinstance(old, float | int) else old.dtype
            if self.on_jax or isinstance(old, jax.Array) or isinstance(new, jax.Array):
                leaves.append(jnp.asarray(new, jax.dtypes.canonicalize_dtype(dtype)))
            else:  # a copy, which the function is free to overwrite
                leaves.append(new.astype(dtype) if isinstance(old, np.ndarray) else new[()])
        return leaves

    def compiled(self, batch: int) -> tuple[Callable[[Floats], Any], int]:
        """Compile for a (batch, n) array of points, and count the bytes that a call needs."""
        leaves, tree = jax.tree.flatten(self.args)
        data = {i: a for i, a in enumerate(leaves) if holds(a, jnp.floating) and np.ndim(a)}

        def one(vector: Array, data: dict[int, Array]) -> Any:
            args = jax.tree.unflatten(tree, [data.get(i, leaf) for i, leaf in enumerate(leaves)])
            return self.function(self._leaves(vector), *args)

        def many(points: Array, data: dict[int, Array]) -> Any:
            return jax.vmap(one, (0, None))(points, data) if batch > 1 else one(points[0], data)

        def run(points: Floats) -> Any:
            with jax.enable_x64(self.x64):
                return program(points, data)

        with jax.enable_x64(self.x64):
            data = jax.tree.map(jnp.asarray, data)
            program = jax.jit(many).lower(np.zeros((batch, len(self.parameters.x))), data).compile()
        return run, getattr(program.memory_analysis(), "temp_size_in_bytes", 0)


class Cost:
    """f at many points at once: NaN wherever it raises or leaves the real numbers."""

    def __init__(self, function: Function, parameters: Parameters, args: Tree, widen: bool) -> None:
        self._call, value = _first_call(function, parameters, args, widen)
        real = holds(value, jnp.floating) or holds(value, jnp.integer)
        if not real or np.size(value) != 1:
            found = f"{value.dtype} of shape {value.shape}" if hasattr(value, "dtype") else value
            raise DataError(f"f must return one real number, but it returned {found}")
        self.value = join([value])[0]
        if not np.isfinite(self.value):
            raise DataError(f"f(x) is {value}, so it has no gradient there")
        self.is_jax, self.epsilon, self.batch = isinstance(value, jax.Array), epsilon(value), 1
        self._run: Callable[[Floats], Any] = lambda points: self._call(points[0])
        # Compiling would freeze a cost that changes from call to call, and hide its noise.
        if self.is_jax and self._call(parameters.x) == value:
            with suppress(Exception):  # Python control flow rules out jit, and callbacks vmap
                self._run, needed = self._call.compiled(1)
                batch = min(BATCH_POINTS, BATCH_BYTES // (needed + 8 * parameters.x.nbytes))
                if batch > 1 and len(parameters.x) > BATCH_ABOVE:
                    self._run, self.batch = self._call.compiled(batch)[0], batch

    def __call__(self, count: int, points: Callable[[Ints], Floats]) -> Floats:
        """Evaluate `count` points. `points(numbers)` builds them, a batch at a time."""
        values = np.full(count + self.batch, np.nan)
        for start in range(0, count, self.batch):
            batch = points(np.minimum(np.arange(start, start + self.batch), count - 1))
            with suppress(Exception):
                result = np.asarray(self._run(batch)).ravel()
                if not np.iscomplexobj(result):
                    values[start : start + self.batch] = result
        return np.where(np.isfinite(values), values, np.nan)[:count]


class Gradient:
    """A gradient under test: its `value` at x, and NaN at other points where it raises."""

    def __init__(
        self, function: Function, parameters: Parameters, args: Tree, widen: bool, *sources: object
    ) -> None:
        """`function(leaves, *args)` returns leaves, and is made from the user's `sources`."""
        self._call, leaves = _first_call(function, parameters, args, widen)
        self.value = join(leaves)
        # Data in float32 may have been combined in float32, which widening x does not undo.
        captured = [a for f in sources for a in _captured(f) if epsilon(a) > EPS]
        self.epsilon = epsilon([leaves, args, captured])
        rows = max((length for a in captured for length in np.shape(a)), default=0)
        self.bias = self.epsilon * (4 + rows**0.5 / 4)  # the relative error of a sum of rows
        self._as_given = Call(function, parameters, args, False, False)
        if epsilon(parameters.leaves) > EPS:
            with suppress(Exception):  # an overflow in the user's own precision is a fault too
                narrow = join(self._as_given(parameters.x))
                self.value = np.where(np.isfinite(narrow), self.value, narrow)

    def at(self, vector: Floats) -> Floats:
        return self.value if vector is self._call.parameters.x else self(vector)

    def __call__(self, vector: Floats, as_given: bool = False) -> Floats:
        with suppress(Exception):
            return join((self._as_given if as_given else self._call)(vector))
        return np.full_like(vector, np.nan)


class Subject:
    """f, the gradient under test, and autodiff if it can be a second opinion; in one precision."""

    def __init__(
        self, f: Function, grad: Function | None, parameters: Parameters, args: Tree, widen: bool
    ) -> None:
        def cost(leaves: list[Array], *args: Any) -> Any:
            return f(parameters.tree(leaves), *args)

        self.parameters, self.name = parameters, "autodiff" if grad is None else "grad"
        self.cost = Cost(cost, parameters, args, widen)
        self.as_given = np.nan  # f(x) in the user's own precision
        with suppress(Exception):
            self.as_given = join([Call(cost, parameters, args, False, False)(parameters.x)])[0]
        self.autodiff: Gradient | None = None
        derived = jax.grad(lambda *given: jnp.reshape(cost(*given), ()) * 1.0)
        if grad is None:
            try:
                self.gradient = Gradient(derived, parameters, args, widen, f)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise DataError(f"JAX cannot differentiate f, so pass grad=. {reason}") from error
            return

        def by_hand(leaves: list[Array], *args: Any) -> list[Array]:
            return parameters.match(grad(parameters.tree(leaves), *args))

        self.gradient = Gradient(by_hand, parameters, args, widen, f, grad)
        if self.cost.is_jax:
            with suppress(Exception):  # a while_loop has no reverse mode
                self.autodiff = Gradient(derived, parameters, args, widen, f)


def _first_call(
    function: Function, parameters: Parameters, args: Tree, widen: bool
) -> tuple[Call, Any]:
    """Call at x, in float64 if asked and if the function allows it. The last try is as given."""
    for wide, on_jax in [(True, False), (True, True), (False, True)] if widen else []:
        with suppress(Exception):
            call = Call(function, parameters, args, wide, on_jax)
            return call, call(parameters.x)
    call = Call(function, parameters, args, False, False)
    return call, call(parameters.x)


def _widen(leaf: Any) -> Any:
    narrow = hasattr(leaf, "dtype") and holds(leaf, jnp.floating) and leaf.dtype.itemsize < 8
    return leaf.astype(np.float64) if narrow else leaf


def _captured(thing: Any, depth: int = 4) -> Iterator[Any]:
    """The floats that a function closes over, directly or through the functions that it calls."""
    if holds(thing, jnp.floating):
        yield thing
    elif depth and not inspect.ismodule(thing) and not inspect.isclass(thing):
        if inspect.isfunction(thing):
            with suppress(ValueError):  # a variable that is not yet bound
                scope = inspect.getclosurevars(thing)
                thing = [*scope.nonlocals.values(), *scope.globals.values(), thing.__defaults__]
        elif isinstance(thing, partial):
            thing = [thing.func, thing.args, list(thing.keywords.values())]
        else:
            thing = list(getattr(getattr(thing, "__self__", thing), "__dict__", {}).values())
        for part in jax.tree.leaves(thing):
            yield from _captured(part, depth - 1)

"""What a check works with: the values of f, and the claims of each derivative, in one precision."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import numpy as np

from gdjax.arrays import EPS, Floats, Ints
from gdjax.errors import DataError
from gdjax.verify.gradient.calls import BATCH_ABOVE, Call, Values, batches, first_call
from gdjax.verify.gradient.closures import forget_traces, narrow_data
from gdjax.verify.gradient.layout import Layout, Place, epsilon
from gdjax.verify.gradient.lines import Lines, rows_of
from gdjax.verify.gradient.rules import Problem, Rule, by_autodiff, by_hand

DIRECTIONS_ABOVE = 5000  # parameters
# Each tangent and cotangent is scaled by this. It is exact, and a rule that ignores its cotangent
# or loses the sign would pass with a 1.
SEED = -0.5


class Derivative:
    """A rule's claims about the Jacobian: NaN at points other than x where the rule raises."""

    def __init__(self, rule: Rule, problem: Problem, outputs: Layout, widen: bool) -> None:
        self.rule, self._inputs, self._outputs = rule, problem.inputs, outputs
        self._problem, self.by_hand = problem, rule.name in ("grad", "jvp")
        self.call, (values, products) = first_call(
            rule.function, problem.inputs, problem.args, widen, self._try
        )
        self.values = outputs.join(values, self.call.batch)[0] if values else None
        self._at_x = self._inputs.join(products, outputs.size) if rule.kind == "whole" else None
        # Data in float32 may have been combined in float32, which widening x does not undo.
        captured = narrow_data(problem.sources)
        self.epsilon = epsilon([products, problem.args, captured])
        rows = max((length for a in captured for length in np.shape(a)), default=0)
        self.bias = self.epsilon * (4 + rows**0.5 / 4)  # the relative error of a sum of rows
        self._may_overflow = self.call.wide and epsilon(problem.inputs.leaves) > EPS

    @property
    def _seed_length(self) -> int:
        return self._inputs.size if self.rule.kind == "forward" else self._outputs.size

    def _compile(self, call: Call) -> None:
        """Compile autodiff, and a jvp that is written in JAX and is called often."""
        x, length = self._inputs.vector, self._seed_length
        if self.rule.kind == "whole" or (self.by_hand and length <= BATCH_ABOVE):
            return
        if not self.by_hand or isinstance(call(x, np.ones(length))[1][0], jax.Array):
            call.compile(length if length <= DIRECTIONS_ABOVE else 1, len(x), length)

    def _try(self, call: Call) -> Any:
        self._compile(call)
        if self.rule.kind == "whole":
            return call(self._inputs.vector)
        return call.on_batch(self._inputs.vector, np.ones((call.batch, self._seed_length)))

    @cached_property
    def _as_given(self) -> Call | None:
        call = Call(self.rule.function, self._inputs, self._problem.args, False, False)
        with suppress(Exception):
            self._compile(call)
            if call.is_compiled or not self.call.is_compiled:
                return call
        return None

    def release(self) -> None:
        self.call.release()
        vars(self).pop("_as_given", None)

    def claims(self, lines: Lines) -> Floats:
        """The derivative along each line. An overflow in the user's precision is a fault too."""
        claimed = self.along(lines, lines.x)
        if self._may_overflow and lines.x is self._inputs.vector and self._as_given:
            with suppress(Exception):
                narrow = self._along(self._as_given, lines, lines.x, SEED)
                return np.where(np.isfinite(narrow), claimed, narrow)
        return claimed

    def along(
        self, lines: Lines, point: Floats, as_given: bool = False, seed: float = SEED
    ) -> Floats:
        """The derivative at this point, in the direction of each line."""
        with suppress(Exception):
            if call := self._as_given if as_given else self.call:
                return self._along(call, lines, point, seed)
        return np.full(len(lines), np.nan)

    def _along(self, call: Call, lines: Lines, point: Floats, seed: float) -> Floats:
        weights = lines.weights
        if self.rule.kind == "forward":
            positions, which = np.unique(lines.positions, return_inverse=True)
            found = self._products(call, point, lines.directions, positions, seed, weights)
            return found[which, lines.outputs]
        outputs, which = np.unique(lines.outputs, return_inverse=True)
        if self.rule.kind == "reverse":
            found = self._products(call, point, weights, outputs, seed, lines.directions)
            return found[which, lines.positions]
        if self._at_x is not None and call is self.call and point is self._inputs.vector:
            found = self._at_x
        else:
            found = self._inputs.join(call(point)[1], self._outputs.size)
        found = found[outputs] if weights is None else weights[outputs] @ found
        if lines.directions is not None:
            found = found @ lines.directions.T
        return found[which, lines.positions]

    def _products(
        self,
        call: Call,
        point: Floats,
        seeds: Floats | None,
        rows: Ints,
        scale: float,
        onto: Floats | None,
    ) -> Floats:
        """The rule's product with these rows of `seeds`, projected on the rows of `onto`."""
        seeded, other = self._inputs, self._outputs
        if self.rule.kind == "reverse":
            seeded, other = other, seeded
        parts = []
        for _, numbers in batches(len(rows), call.batch):
            _, products = call.on_batch(point, scale * rows_of(seeds, rows[numbers], seeded.size))
            found = other.join(products, call.batch)
            parts.append(found if onto is None else found @ onto.T)
        return np.concatenate(parts) / scale


class Subject:
    """f, the derivatives under test, and autodiff if it can be a second opinion on those."""

    def __init__(self, problem: Problem, widen: bool) -> None:
        self.problem, self.inputs, self._widen = problem, problem.inputs, widen
        self.as_given: Floats | None = None  # f(x) in the user's own precision, if it has one
        with suppress(Exception):
            call = Call(problem.f, problem.inputs, problem.args, False, False)
            self.as_given = Layout(call(problem.inputs.vector), "f(x)").vector
        forget_traces(problem.sources)
        self.values = Values(problem.f, problem.inputs, problem.args, widen)
        self.outputs = self.values.outputs
        self.undefined: dict[str, str] = {}  # the modes that JAX refuses, and why

    @cached_property
    def derivatives(self) -> list[Derivative]:
        if rules := by_hand(self.problem, self.outputs):
            return [Derivative(rule, self.problem, self.outputs, self._widen) for rule in rules]
        if modes := list(self._modes()):
            return modes
        reason, first = self.undefined["reverse mode"], self.problem.first
        if first is None:
            raise DataError(f"JAX cannot differentiate f, so pass grad=. {reason}")
        raise DataError(
            f"order=2 needs JAX to differentiate {first.name}, and it cannot. To check a Hessian "
            f"of your own, pass the gradient as f and the Hessian as grad. {reason}"
        )

    @cached_property
    def autodiff(self) -> Derivative | None:
        if self.values.is_jax and (self.problem.grad or self.problem.jvp):
            return next(self._modes(), None)
        return None

    def _modes(self) -> Iterator[Derivative]:
        for rule in by_autodiff(self.problem, self.outputs):
            try:
                yield Derivative(rule, self.problem, self.outputs, self._widen)
            except Exception as error:  # a while_loop has no reverse mode, a custom_vjp no forward
                self.undefined[rule.name] = str(error).partition("\n")[0]

    def release(self) -> None:
        """Drop every compiled program, so that f can run in another precision."""
        self.values.call.release()
        for derivative in filter(None, [*self.derivatives, self.autodiff]):
            derivative.release()
        forget_traces(self.problem.sources)

    @property
    def is_scalar(self) -> bool:
        return self.outputs.size == 1 and self.problem.first is None

    @property
    def noun(self) -> str:
        if self.problem.first:
            return "second derivative"
        return "gradient" if self.is_scalar else "Jacobian"

    def mode(self, derivative: Derivative) -> str:
        """Name a derivative, such as "forward mode over grad" for a second one."""
        first = self.problem.first
        return f"{derivative.rule.name} over {first.name}" if first else derivative.rule.name

    def input(self, lines: Lines, i: int) -> Place:
        if lines.directions is not None:
            return Place(f"direction {lines.positions[i] + 1}")
        return self.inputs.locate(lines.positions[i])

    def output(self, lines: Lines, i: int) -> Place:
        output = lines.outputs[i]
        if lines.weights is not None:
            if len(used := np.flatnonzero(lines.weights[output])) > 1:
                return Place(f"(weighted sum {output + 1})")
            output = used[0]
        return self.problem.locate(self.outputs, output)

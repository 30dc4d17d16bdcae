"""Which of a sweep's optimizers can share one compiled loop, and so each batch of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.arrays import Floats, Ints, Tree
from gdjax.core.arguments import takes_a_traced_rate

MakeOptimizer = Callable[[Any], Any]  # from a rate to an Optax transformation


class Team(NamedTuple):
    """Runs that share a loop: every rate, for each of some optimizers in turn."""

    optimizers: list[int]  # their places in the sweep
    makers: tuple[MakeOptimizer, ...]  # none, for the plain update
    choices: Ints  # for each run, which of the makers is its own
    rates: Floats  # for each run


@dataclass(frozen=True)
class _AtRate:
    """A maker that is given its rate as a number, whatever rate it is called with."""

    make: MakeOptimizer
    rate: float

    def __call__(self, _: Any) -> Any:
        return self.make(self.rate)


def teams(makers: Sequence[MakeOptimizer | None], rates: Floats) -> list[Team]:
    """Every run of a team computes every maker's update, so only cheap updates are put together."""
    found, together = [], []
    for place, make in enumerate(makers):
        if make is None:
            found.append(Team([place], (), np.zeros(len(rates), np.intp), rates))
        elif not takes_a_traced_rate(make):
            each = tuple(_AtRate(make, rate) for rate in rates.tolist())
            found.append(Team([place], each, np.arange(len(rates)), rates))
        elif _searches(make):
            found.append(Team([place], (make,), np.zeros(len(rates), np.intp), rates))
        else:
            together.append((place, make))
    if together:
        places, cheap = zip(*together, strict=True)
        choices = np.repeat(np.arange(len(cheap)), len(rates))
        found.append(Team(list(places), cheap, choices, np.tile(rates, len(cheap))))
    return found


def one_of(makers: tuple[MakeOptimizer, ...], choice: jax.Array, rate: jax.Array) -> Any:
    """The optimizer `makers[choice](rate)`, for a traced choice and rate."""
    import optax

    if len(makers) == 1:
        return makers[0](rate)
    rules = [optax.with_extra_args_support(make(rate)) for make in makers]

    def init(theta: Tree) -> Tree:
        return [rule.init(theta) for rule in rules]

    def update(grad: Tree, states: Tree, theta: Tree, /, **extra: Any) -> tuple[Tree, Tree]:
        pairs = zip(rules, states, strict=True)
        results = [rule.update(grad, state, theta, **extra) for rule, state in pairs]
        moves = [move.astype(grad.dtype) for move, _ in results]
        return lax.select_n(choice.astype(jnp.int32), *moves), [state for _, state in results]

    return optax.GradientTransformationExtraArgs(init, update)


@lru_cache(maxsize=32)
def _searches(make: MakeOptimizer) -> bool:
    from gdjax.core.line_search import has_line_search

    return has_line_search(jax.eval_shape(lambda: make(1.0).init(jnp.zeros((1, 1)))))

"""The axes of a sweep, checked before any row is read."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Floats
from gdjax.core.arguments import hashable, is_transformation, real_number, whole_number
from gdjax.errors import DataError
from gdjax.model.options import listed
from gdjax.selection.optimizers import MakeOptimizer

MAX_HISTORY = 2**27  # runs × steps
MAX_SEED = 2**32 - 1
AXES = ("optimizer", "batch_size", "learning_rate", "seed")


class Grid(NamedTuple):
    """A run for each combination. An axis that was not asked for has one value."""

    optimizers: dict[str, MakeOptimizer | None]
    batch_sizes: list[int | None]
    rates: Floats
    seeds: Sequence[int]
    asked: tuple[str, ...]  # of AXES: those that results have

    @staticmethod
    def of(
        rates: Any, optimizers: Any, batch_sizes: Any, seeds: Any, options: Mapping[str, Any]
    ) -> "Grid":
        """`options` may hold the one value of an axis, such as `batch_size`."""
        given = dict(zip(AXES, (optimizers, batch_sizes, rates, seeds), strict=True))
        for name in ("optimizer", "batch_size"):
            if given[name] is not None and options.get(name) is not None:
                raise DataError(f"give {name} or {name}s, not both")
        rates = [real_number("each learning rate", r) for r in listed("learning_rates", rates)]
        first_seed = whole_number("seed", options.get("seed", 0), 0, MAX_SEED) or 0
        return Grid(
            _optimizers({"": options.get("optimizer")} if optimizers is None else optimizers),
            _batch_sizes([options.get("batch_size")] if batch_sizes is None else batch_sizes),
            np.array(rates),
            _seeds(1 if seeds is None else seeds, first_seed),
            tuple(name for name in AXES if given[name] is not None),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.optimizers), len(self.batch_sizes), len(self.rates), len(self.seeds)

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        values = self.optimizers, self.batch_sizes, self.rates.tolist(), self.seeds
        labels = dict(zip(AXES, map(tuple, values), strict=True))
        return {name: labels[name] for name in self.asked}

    def check_steps(self, steps: Any) -> None:
        runs = math.prod(self.shape)
        if whole_number("steps", steps, 0) is None or runs * max(int(steps), 1) > MAX_HISTORY:
            raise DataError(
                f"steps must be an integer up to {MAX_HISTORY // runs:,} for {runs:,} runs, "
                f"not {steps}"
            )

    def squeezed(self, values: Any, axes: tuple[str, ...] = AXES) -> Any:
        """Drop those of its leading `axes` that were not asked for."""
        return values[tuple(slice(None) if name in self.asked else 0 for name in axes)]


def _optimizers(given: Any) -> dict[str, MakeOptimizer | None]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(n, str) for n in given):
        raise DataError(
            f"optimizers must give each a name, as in {{'adam': optax.adam}}, not {given!r:.80}"
        )
    for name, make in given.items():
        if make is not None and not (callable(make) and is_transformation(make(1.0))):
            which = f"the optimizer {name!r}" if name else "a sweep's optimizer"
            raise DataError(f"{which} must be a function of the rate, such as optax.adam")
    return {name: None if make is None else hashable(make) for name, make in given.items()}


def _batch_sizes(given: Any) -> list[int | None]:
    sizes = list(given) if _is_list(given) else [given]
    if not sizes:
        raise DataError("batch_sizes must list one value or more; None stands for all the rows")
    return [whole_number("batch_size", size, 1) for size in sizes]


def _seeds(given: Any, first: int) -> Sequence[int]:
    if _is_list(given):
        return [
            whole_number("each seed", seed, 0, MAX_SEED) or 0 for seed in listed("seeds", given)
        ]
    count = whole_number("seeds", given, 1, min(MAX_HISTORY, MAX_SEED + 1 - first)) or 0
    return range(first, first + count)


def _is_list(given: Any) -> bool:
    is_scalar = isinstance(given, str) or getattr(given, "ndim", None) == 0
    return isinstance(given, Iterable) and not is_scalar

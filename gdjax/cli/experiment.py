"""Carrying out one experiment of a config."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gdjax.arrays import Floats
from gdjax.cli.config import Experiment, Generator, Optimizer, given
from gdjax.cli.files import source
from gdjax.cli.landscape import Descents
from gdjax.cli.results import Findings, run_task
from gdjax.core.arguments import whole_number
from gdjax.design.terms import MAX_DEGREE
from gdjax.errors import DataError
from gdjax.model.options import Options

BATCH_CELLS = 2**20


def check(experiment: Experiment) -> None:
    """Refuse the options that are wrong whatever the rows are."""
    options = given(experiment.model) | _descent(experiment.optimizer, bool(experiment.sweep))
    options.pop("delta", None)
    if experiment.sweep:  # its optimizer has been checked, and is made anew for each rate
        options.pop("optimizer", None)
        options["learning_rate"] = experiment.sweep.learning_rates[0]
    Options(**options, seed=experiment.seed)
    for degree in given(experiment.select).get("degrees", [options["degree"]]):
        for each in degree.values() if isinstance(degree, dict) else [degree]:
            whole_number("degree", each, 0, MAX_DEGREE)


def carry_out(experiment: Experiment) -> Findings | Descents:
    options = _descent(experiment.optimizer, bool(experiment.sweep))
    if experiment.landscape:
        return Descents(experiment.landscape, options, experiment.device)
    options |= given(experiment.data, experiment.model, experiment.sweep, experiment.select)
    if experiment.select:
        options.setdefault("degrees", [options.pop("degree")])
    X: Any
    y: Any
    if experiment.points:
        X, y = np.array(experiment.points.x), np.array(experiment.points.y)
    elif experiment.generator:
        X, y = generated(experiment.generator, experiment.seed)
    else:
        X, y = source(options.pop("file"), options), options.pop("target")
        y = list(map(str, y)) if isinstance(y, list) else y
    options |= {"seed": experiment.seed, "device": experiment.device}
    return run_task(experiment.task, X, y, experiment.plots or (), **options)


def generated(generator: Generator, seed: int) -> tuple[Any, Any]:
    """X and y, or for more than one batch, a function that yields batches and None."""
    height = max(1, BATCH_CELLS // generator.inputs)
    intercept, *slopes = generator.theta
    by_power = np.reshape(slopes, (-1, generator.inputs))
    low, high = generator.interval

    def batches() -> Iterator[tuple[Floats, Floats]]:
        random = np.random.default_rng(seed)
        for start in range(0, generator.rows, height):
            rows = min(height, generator.rows - start)
            X = low + (high - low) * random.random((rows, generator.inputs))
            curve = sum(X**power @ theta for power, theta in enumerate(by_power, 1))
            yield X, intercept + curve + random.normal(0, generator.noise, rows)

    return (batches, None) if generator.rows > height else next(batches())


def _descent(optimizer: Optimizer, sweeps: bool) -> dict[str, Any]:
    """The table as options of `fit` and `descend`."""
    options = given(optimizer)
    settings, name = options.pop("settings"), options.pop("name", None)
    if name:
        import optax

        rule, rate = partial(getattr(optax, name), **settings), options.pop("learning_rate", None)
        if rate is None and not sweeps and name != "lbfgs":
            raise DataError(f"the optimizer {name} needs a learning_rate")
        try:
            made = rule(rate)
        except (TypeError, ValueError) as error:
            raise DataError(f"optimizer.settings: {error}") from None
        options["optimizer"] = rule if sweeps else made
    return options

"""Carrying out one experiment of a config."""

from dataclasses import replace
from typing import Any

import numpy as np

from gdjax.cli.config import Experiment, Optimizer, Rule, Sweep, given
from gdjax.cli.files import source
from gdjax.cli.generator import generated
from gdjax.cli.landscape import Descents
from gdjax.cli.optimizers import PLAIN, rule
from gdjax.cli.results import Findings, for_library, run_task
from gdjax.cli.widths import Errors
from gdjax.core.arguments import whole_number
from gdjax.design.terms import MAX_DEGREE
from gdjax.errors import DataError
from gdjax.model.options import Options
from gdjax.selection.grid import Grid


def check(experiment: Experiment) -> None:
    """Refuse the options that are wrong whatever the rows are."""
    options = given(experiment.model) | _descent(experiment.optimizer, bool(experiment.sweep))
    options = for_library(options)
    if experiment.sweep:
        sweep, axes = experiment.sweep, _axes(experiment.sweep)
        rules, sizes = axes.get("optimizers"), axes.get("batch_sizes")
        grid = Grid.of(sweep.learning_rates, rules, sizes, sweep.seeds, options)
        grid.check_steps(options.get("steps", 0))
        options["learning_rate"] = sweep.learning_rates[0]
    Options(**options, seed=experiment.seed)
    for degree in given(experiment.select).get("degrees", [options["degree"]]):
        for each in degree.values() if isinstance(degree, dict) else [degree]:
            whole_number("degree", each, 0, MAX_DEGREE)


def carry_out(experiment: Experiment) -> Findings | Descents | Errors:
    options = _descent(experiment.optimizer, bool(experiment.sweep))
    if experiment.landscape:
        return Descents(experiment.landscape, options, experiment.device)
    options |= given(experiment.data, experiment.model, experiment.select)
    options |= {"seed": experiment.seed, "device": experiment.device}
    if experiment.widths and experiment.generator:
        return Errors(experiment.widths, experiment.generator, for_library(options))
    if experiment.sweep:
        options |= _axes(experiment.sweep)
    if experiment.select:
        options.setdefault("degrees", [options.pop("degree")])
    X: Any
    y: Any
    held_out = options.get("validation")
    if experiment.points:
        X, y = np.array(experiment.points.x), np.array(experiment.points.y)
    elif experiment.generator:
        X, y = generated(experiment.generator, experiment.seed)
        if held_out:
            options["validation"] = generated(experiment.generator, experiment.seed, held_out)
    else:
        X, y = source(options.pop("file"), options), options.pop("target", None)
        y = list(map(str, y)) if isinstance(y, list) else y
        if held_out:
            options["validation"] = replace(X, path=held_out)
    return run_task(experiment.task, X, y, experiment.plots or (), **options)


def _axes(sweep: Sweep) -> dict[str, Any]:
    """The table as arguments of `gdjax.sweep`."""
    options, rules = given(sweep), sweep.optimizers
    if rules is not None:
        rules = rules if isinstance(rules, dict) else {name: Rule(name) for name in rules}
        options["optimizers"] = {
            label: rule(each.name, **each.settings) for label, each in rules.items()
        }
    if sweep.batch_sizes:
        options["batch_sizes"] = [None if size == "all" else size for size in sweep.batch_sizes]
    return options


def _descent(optimizer: Optimizer, sweeps: bool) -> dict[str, Any]:
    """The table as options of `fit` and `descend`."""
    options = given(optimizer)
    name = options.pop("name", PLAIN)
    if make := rule(name, **options.pop("settings")):
        rate = options.pop("learning_rate", None)
        if rate is None and not sweeps and name != "lbfgs":
            raise DataError(f"the optimizer {name} needs a learning_rate")
        options["optimizer"] = make if sweeps else make(rate)
    return options

"""Fits on ever more of a generator's inputs, past the number of rows: double descent."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

import gdjax
from gdjax.cli.config import Generator, Widths
from gdjax.cli.generator import generated
from gdjax.cli.results import write_plot
from gdjax.display import Section
from gdjax.errors import RankWarning


class Errors:
    """The mean loss of each fit, (widths, seeds). It reports as `Findings` do, with no model."""

    fit = None

    def __init__(self, widths: Widths, generator: Generator, options: dict[str, Any]) -> None:
        self.inputs, self.rows = widths.inputs, generator.rows
        self.train, self.validation = np.empty((2, len(widths.inputs), widths.seeds))
        for column in range(widths.seeds):
            seed = options["seed"] + column
            trained = generated(generator, seed)
            held_out = generated(generator, seed, widths.validation)
            for row, count in enumerate(widths.inputs):
                with warnings.catch_warnings(action="ignore", category=RankWarning):
                    fit = gdjax.fit(*_first(count, *trained), **options | {"seed": seed})
                self.train[row, column] = fit.score(*_first(count, *trained)).loss
                self.validation[row, column] = fit.score(*_first(count, *held_out)).loss

    def figures(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "train": self.train, "validation": self.validation}

    def text(self) -> str:
        medians = (np.median(losses, axis=1) for losses in (self.train, self.validation))
        rows = [
            (f"{count:,}", f"{train:.4g}", f"{held_out:.4g}")
            for count, train, held_out in zip(self.inputs, *medians, strict=True)
        ]
        notes = [f"mean losses on {self.rows:,} rows; medians over {self.train.shape[1]} seeds"]
        return Section("", list(self.figures()), rows, notes).text()

    def draw(self, kind: str, path: Path) -> None:
        write_plot(path, kind, self.inputs, self.train, self.validation, rows=self.rows)


def _first(count: int, X: Any, y: Any) -> tuple[Any, Any]:
    """The same rows with only their first inputs."""
    if callable(X):
        return lambda: (_first(count, *batch) for batch in X()), None
    return X[:, :count], y

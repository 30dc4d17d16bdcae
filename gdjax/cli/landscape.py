"""Descents from several starts on a config's polynomial cost."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from gdjax.cli.config import Landscape
from gdjax.cli.results import write_plot
from gdjax.core.descent import descend
from gdjax.data.devices import float64_on, named
from gdjax.display import Section


class Descents:
    """It reports as `Findings` do, but has no model."""

    fit = None

    def __init__(self, landscape: Landscape, options: dict[str, Any], device: str | None) -> None:
        self.polynomial, self.starts = landscape.polynomial, landscape.starts
        with float64_on(next(iter(named(device or "cpu")), None)):
            self.runs = [descend(self.cost, at, record_every=1, **options) for at in self.starts]

    def cost(self, theta: jax.Array) -> jax.Array:
        return jnp.polyval(jnp.array(self.polynomial[::-1]), theta)

    def figures(self) -> dict[str, Any]:
        return {
            "start": self.starts,
            "theta": [float(run.theta) for run in self.runs],
            "cost": [float(run.costs[-1]) for run in self.runs],
            "steps": [run.steps for run in self.runs],
            "status": [run.status for run in self.runs],
        }

    def text(self) -> str:
        columns = self.figures()
        rows = [
            (f"{start:g}", f"{theta:.9g}", f"{cost:.9g}", f"{steps:,}", status)
            for start, theta, cost, steps, status in zip(*columns.values(), strict=True)
        ]
        return Section(header=list(columns), rows=rows).text()

    def draw(self, kind: str, path: Path) -> None:
        write_plot(path, kind, self.cost, self.runs)

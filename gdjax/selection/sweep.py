"""Many learning rates on one problem."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdjax.arrays import Bools, Floats, Ints
from gdjax.core.arguments import real_number, whole_number
from gdjax.display import Report, Section
from gdjax.errors import DataError
from gdjax.model.inputs import has_target_axis, opened
from gdjax.model.options import Options, listed
from gdjax.selection.runs import run_rates
from gdjax.solvers.plain_descent import PlainDescent

MAX_HISTORY = 2**27  # rates × steps
ARRIVED = 1e-24  # of the first excess: θ is right to 12 digits, and the rest may be rounding


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """One run for each of n rates. With k targets, `thetas` and `paths` gain a last axis."""

    learning_rates: Floats  # (n,)
    names: tuple[str, ...]
    thetas: Floats  # (n, p)
    costs: Floats  # (n, steps + 1), J after 0, 1, … steps; on a batch, if there are batches
    excess: Floats  # (n, steps + 1), J − J* on all the rows
    paths: Floats | None  # θ after 0, record_every, … steps
    steps: Ints  # (n,), those taken; a run that `tol` stops keeps its last values
    diverged: Bools  # (n,)
    stable_rate: float  # 2/L, for the plain update on the squared loss of all rows; else NaN
    least_cost: float  # J*

    @property
    def best(self) -> float:
        """The rate with the lowest final cost on all the rows; NaN if every run diverged.

        Among runs that end at the minimum to rounding, it is the one that arrived first.
        """
        arrived = self.excess <= ARRIVED * self.excess[:, :1]
        final = np.where(self.diverged, np.inf, np.where(arrived[:, -1], 0, self.excess[:, -1]))
        first = np.lexsort((-arrived.sum(axis=1), final))[0]
        return math.nan if self.diverged.all() else float(self.learning_rates[first])

    def table(self) -> dict[str, Any]:
        """Columns with a row for each rate, as `pandas.DataFrame` and Polars take them."""
        return {
            "learning_rate": self.learning_rates.copy(),
            "steps": self.steps.copy(),
            "cost": self.least_cost + self.excess[:, -1],
            "excess": self.excess[:, -1].copy(),
            "diverged": self.diverged.copy(),
        }

    def plot(self, ax: Any = None) -> Any:
        """The excess against the step, for each rate. Returns axes."""
        from gdjax import plot

        return plot.rates(self, ax=ax)

    def _report(self) -> Report:
        best = self.best
        rows = []
        for rate, steps, cost, excess, diverged in zip(*self.table().values(), strict=True):
            verdict = "diverged" if diverged else "best" if rate == best else ""
            rows.append((f"{rate:g}", f"{steps:,}", f"{cost:.10g}", f"{excess:.3g}", verdict))
        notes = [f"J* = {self.least_cost:.10g}"]
        if not math.isnan(self.stable_rate):
            notes.append(f"rates below {self.stable_rate:.6g} are stable")
        return Report([Section("", ("learning rate", "steps", "J", "J − J*", ""), rows, notes)])

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def sweep(
    X: Any, y: Any = None, learning_rates: Any = (), steps: int = 1000, **options: Any
) -> Sweep:
    """Run `fit(X, y, learning_rate=rate, steps=steps, **options)` for every rate at once.

    A run that diverges is marked, and raises nothing. `optimizer`, if given, is a function that
    makes an Optax transformation from a rate, such as `optax.adam`.
    """
    given = listed("learning_rates", learning_rates)
    rates = np.array([real_number("each learning rate", rate) for rate in given])
    if whole_number("steps", steps, 0) is None or len(rates) * steps > MAX_HISTORY:
        raise DataError(
            f"steps must be an integer up to {MAX_HISTORY // len(rates):,} for {len(rates):,} "
            f"rates, not {steps}"
        )
    optimizer = options.pop("optimizer", None)
    if not (optimizer is None or callable(optimizer)):
        raise DataError("a sweep's optimizer must be a function of the rate, such as optax.adam")
    update = {"optimizer": optimizer(rates[0])} if optimizer else {"learning_rate": rates[0]}
    chosen = Options.of(options, {"learning_rate": "learning_rates"}, steps=steps, **update)

    with opened(X, y, chosen) as (dataset, terms):
        theta0 = chosen.start(terms.count, len(dataset.source.targets))
        plain = PlainDescent(dataset, chosen.specification(terms), theta0, chosen.update)
        runs = run_rates(plain, rates, int(steps), optimizer)
        # 2/L is a true limit only where every step sees the same quadratic.
        stable_rate = plain.stable_rate if plain.compressed and optimizer is None else math.nan
        least_cost = plain.least_cost
    targets = slice(None) if has_target_axis(dataset.source, y) else 0
    return Sweep(
        learning_rates=rates,
        names=terms.names(dataset.source.names)[0 if chosen.intercept else 1 :],
        thetas=runs.thetas[..., targets],
        costs=runs.costs,
        excess=runs.excess,
        paths=None if runs.paths is None else runs.paths[..., targets],
        steps=runs.steps,
        diverged=runs.diverged | (rates >= stable_rate),
        stable_rate=stable_rate,
        least_cost=least_cost,
    )

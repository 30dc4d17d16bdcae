"""Seeded data for the benchmarks, and a comparison that checks the answers."""

import argparse
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bench.timing import Timing, duration, machine, race

HEADER = ("gdjax first", "gdjax warm", "fastest peer", "its time", "speed-up")


def linear(rows: int, columns: int, condition: float = 1, noise: float = 1) -> tuple[Any, Any]:
    """Normal columns, mixed to have this condition number, and a noisy linear target."""
    rng = np.random.default_rng(rows + columns)
    X = rng.standard_normal((rows, columns))
    if condition > 1:
        rotation = np.linalg.qr(rng.standard_normal((columns, columns)))[0]
        X = X @ (np.geomspace(1, 1 / condition, columns)[:, None] * rotation)
    return X, X @ rng.standard_normal(columns) + 2 + noise * rng.standard_normal(rows)


def coefficients(model: Any) -> Any:
    return np.append(model.intercept_, model.coef_)


def distance(answer: Any, reference: Any) -> float:
    return float(np.linalg.norm(answer - reference) / np.linalg.norm(reference))


class Contest(NamedTuple):
    ours: Timing
    peer: str  # the fastest
    theirs: Timing
    timings: dict[str, Timing]

    @property
    def ratio(self) -> float:
        return self.theirs.warm / self.ours.warm

    @property
    def cells(self) -> tuple[str, ...]:
        times = map(duration, (self.ours.first, self.ours.warm))
        return (*times, self.peer, duration(self.theirs.warm), f"{self.ratio:.1f}×")


def contest(
    ours: Callable[[], Any],
    peers: Mapping[str, Callable[[], Any]],
    tolerance: float = 1e-6,
    rounds: int = 3,
    polish: Callable[[Any], Any] = lambda answer: answer,
    **also: Callable[[], Any],
) -> Contest:
    """Race against peers, one of which at least must agree, if need be after `polish`.

    `also` are timed but not compared. The fastest peer counts even if its answer is off, and is
    then marked with its error.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        timings = race({"gdjax": ours, **peers, **also}, rounds)
    answer = timings["gdjax"].result
    errors = {name: distance(timings[name].result, answer) for name in peers}
    if not any(distance(polish(timings[name].result), answer) <= tolerance for name in peers):
        raise SystemExit(f"no peer agrees with gdjax: {errors}")
    fastest = min(peers, key=lambda name: timings[name].warm)
    mark = "" if errors[fastest] <= tolerance else f" (off by {errors[fastest]:.0e})"
    return Contest(timings["gdjax"], fastest + mark, timings[fastest], timings)


def main(sections: Mapping[str, Callable[[], None]]) -> None:
    """Run the sections named on the command line, or all of them."""
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - set(sections):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    print(machine())
    for name in names:
        sections[name]()

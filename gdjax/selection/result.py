"""What `select` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gdjax.arrays import Floats, Ints
from gdjax.data.block import names_in
from gdjax.design.terms import Degree, Terms
from gdjax.display import Report, Section
from gdjax.model.result import Fit


class Scores(NamedTuple):
    """Mean squared errors, or the means of any other loss, with the labels of their axes."""

    train: Floats  # (degree, l2, fold), or along a path (degree, l2, l1, fold)
    validation: Floats  # the same; NaN in a fold with no row to validate on
    degree: tuple[Degree, ...]
    l2: tuple[float, ...]
    fold: tuple[Any, ...]
    l1: tuple[float, ...] = ()  # empty where l1 was one number

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        """The labels, in the order of the axes."""
        path = {"l1": self.l1} if self.l1 else {}
        return {"degree": self.degree, "l2": self.l2, **path, "fold": self.fold}


def scored(errors: Floats) -> Floats:
    """Only the folds that had rows to validate on."""
    return errors[..., ~np.isnan(errors).reshape(-1, errors.shape[-1])[0]]


def degree_name(degree: Degree) -> str:
    """Such as "3", or "hour: 3, day: 2"."""
    if not isinstance(degree, Mapping):
        return str(degree)
    return ", ".join(f"{column}: {each}" for column, each in degree.items()) or "1"


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The best of the candidates, refitted on all the rows, and the scores of all."""

    best: tuple[int, ...]  # its place on each axis of the scores but the folds'
    fit: Fit
    scores: Scores
    unseen: Ints  # for each fold, rows left out for a category that training lacked
    thetas: Floats  # each candidate on all the rows: those axes, and then θ's over `names`
    terms: tuple[Terms, ...]  # for each degree

    @property
    def degree(self) -> Degree:
        return self.degrees[self.best[0]]

    @property
    def l2(self) -> float:
        return self.fit.l2

    @property
    def l1(self) -> float:
        return self.fit.l1

    @property
    def degrees(self) -> tuple[Degree, ...]:
        return self.scores.degree

    @property
    def penalties(self) -> tuple[float, ...]:
        return self.scores.l2

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of every term that some degree has. In `thetas`, a degree that lacks one holds 0."""
        columns, found = names_in(self.fit.model.columns), dict[int, str]()
        for terms, places in zip(self.terms, places_in_union(self.terms), strict=True):
            found.update(zip(places.tolist(), terms.names(columns), strict=True))
        return tuple(found[at] for at in range(self.fit.model.design.first, len(found)))

    @property
    def left_out(self) -> int:
        """Rows that were not validated on, for a missing value or an unseen category."""
        return self.fit.left_out + int(self.unseen.sum())

    def table(self) -> dict[str, Any]:
        """Columns with a row for each candidate: means over the folds, and the folds' spread."""
        *axes, _ = self.scores.axes.values()
        degrees, *penalties = zip(*product(*axes), strict=True)
        plain = not any(isinstance(degree, Mapping) for degree in self.degrees)
        columns: dict[str, Any] = {"degree": list(degrees if plain else map(degree_name, degrees))}
        columns |= dict(zip(("l2", "l1"), map(np.array, penalties), strict=False))
        if self.scores.l1:
            slopes = self.thetas[:, :, :, int(self.fit.intercept) :]
            columns["nonzero"] = np.count_nonzero(slopes.reshape(len(degrees), -1), axis=1)
        validation = scored(self.scores.validation)
        with np.errstate(invalid="ignore", over="ignore"):
            spread = validation.std(axis=-1)
        return columns | {
            "train": scored(self.scores.train).mean(axis=-1).ravel(),
            "validation": validation.mean(axis=-1).ravel(),
            "validation_sd": spread.ravel(),
            "best": np.arange(len(degrees)) == np.ravel_multi_index(self.best, spread.shape),
        }

    def plot(self, ax: Any = None) -> Any:
        """The coefficients along a path of l1, or else the errors by degree. Returns axes."""
        from gdjax import plot

        return (plot.path if len(self.scores.l1) > 1 else plot.degrees)(self, ax=ax)

    def _report(self) -> Report:
        columns, path = self.table(), self.scores.l1
        best = columns.pop("best")
        formats = {"degree": "", "nonzero": ",", "validation_sd": ".2g"}
        cells = [[format(x, formats.get(name, ".6g")) for x in columns[name]] for name in columns]
        rows = list(zip(*cells, np.where(best, "best", "").tolist(), strict=True))
        header = [name.removeprefix("validation_") for name in columns]
        measure = "squared error" if self.fit.loss == "squared" else f"{self.fit.loss} loss"
        title = f"mean {measure} over {len(self.scores.fold):,} folds of {self.fit.rows:,} rows"
        reasons = {
            "missing values": self.fit.left_out,
            "a category that the training folds lack": self.unseen.sum(),
        }
        degree = degree_name(self.degree)
        degree = degree if degree.isdigit() else f"({degree})"
        notes = [f"best: degree {degree}, l2 = {self.l2:g}"]
        if path or self.l1:
            notes[0] += f", l1 = {self.l1:g}"
        if len(path) > 1 and 0 < self.l1 == min(path):
            notes.append("that is the least l1 tried, so a smaller one may do better")
        notes += [f"{count:,} left out for {why}" for why, count in reasons.items() if count]
        return Report([Section(title, (*header, ""), rows, notes)])

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def places_in_union(models: tuple[Terms, ...]) -> list[Ints]:
    """For each model, where its terms lie among those of all, which keep the usual order."""
    if len(set(models)) == 1:  # there may be millions of terms
        return [np.arange(models[0].count)] * len(models)
    union = sorted({m for terms in models for m in terms.monomials}, key=lambda m: (len(m), m))
    place = {monomial: at for at, monomial in enumerate(union)}
    return [np.array([place[monomial] for monomial in terms.monomials]) for terms in models]

"""Choosing the degree and the l2 penalty by cross-validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import Floats
from gdjax.core.arguments import real_number, whole_number
from gdjax.data.dataset import Dataset
from gdjax.design.terms import Degree
from gdjax.display import Report, Section
from gdjax.errors import ConvergenceWarning, DataError, warn
from gdjax.io.frames import is_frame
from gdjax.io.libsvm import libsvm_paths
from gdjax.io.table import is_table
from gdjax.model.fit import fit_rows
from gdjax.model.inference.kinds import groupings
from gdjax.model.inputs import has_target_axis, opened, terms_of, width_of
from gdjax.model.options import Options, listed
from gdjax.model.result import Fit
from gdjax.selection import folds as dealing
from gdjax.selection.validate import Validation
from gdjax.solvers.large.choice import cannot_compress, is_large
from gdjax.solvers.plain_descent import check_size

TIE = 1e-9  # the relative difference below which two scores are equal


class Scores(NamedTuple):
    """Mean squared errors, or the means of any other loss, with the labels of their axes."""

    train: Floats  # (degree, l2, fold)
    validation: Floats  # (degree, l2, fold); NaN in a fold with no row to validate on
    degree: tuple[Degree, ...]
    l2: tuple[float, ...]
    fold: tuple[Any, ...]

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        """The labels, in the order of the axes."""
        return {"degree": self.degree, "l2": self.l2, "fold": self.fold}


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The best of the candidates, refitted on all the rows, and the scores of all."""

    degree: Degree
    l2: float
    fit: Fit
    scores: Scores
    unseen: NDArray[np.int_]  # for each fold, rows left out for a category that training lacked

    @property
    def degrees(self) -> tuple[Degree, ...]:
        return self.scores.degree

    @property
    def penalties(self) -> tuple[float, ...]:
        return self.scores.l2

    @property
    def left_out(self) -> int:
        """Rows that were not validated on, for a missing value or an unseen category."""
        return self.fit.left_out + int(self.unseen.sum())

    def table(self) -> dict[str, Any]:
        """Columns with a row for each candidate: means over the folds, and the folds' spread."""
        candidates = list(product(self.degrees, self.penalties))
        plain = not any(isinstance(degree, Mapping) for degree in self.degrees)
        with np.errstate(invalid="ignore", over="ignore"):
            spread = _scored(self.scores.validation).std(axis=2)
        best = candidates.index((self.degree, self.l2))
        return {
            "degree": [degree if plain else str(degree) for degree, _ in candidates],
            "l2": np.array([l2 for _, l2 in candidates]),
            "train": _scored(self.scores.train).mean(axis=2).ravel(),
            "validation": _scored(self.scores.validation).mean(axis=2).ravel(),
            "validation_sd": spread.ravel(),
            "best": np.arange(len(candidates)) == best,
        }

    def plot(self, ax: Any = None) -> Any:
        """Training and validation error against the degree. Returns axes."""
        from gdjax import plot

        return plot.degrees(self, ax=ax)

    def _report(self) -> Report:
        rows = [
            (str(degree), f"{l2:g}", f"{train:.6g}", f"{held:.6g}", f"{sd:.2g}", "best" * int(best))
            for degree, l2, train, held, sd, best in zip(*self.table().values(), strict=True)
        ]
        measure = "squared error" if self.fit.loss == "squared" else f"{self.fit.loss} loss"
        title = f"mean {measure} over {len(self.scores.fold):,} folds of {self.fit.rows:,} rows"
        reasons = {
            "missing values": self.fit.left_out,
            "a category that the training folds lack": self.unseen.sum(),
        }
        notes = [f"best: degree {self.degree}, l2 = {self.l2:g}"]
        notes += [f"{count:,} left out for {why}" for why, count in reasons.items() if count]
        return Report(
            [Section(title, ("degree", "l2", "train", "validation", "sd", ""), rows, notes)]
        )

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def select(
    X: Any, y: Any = None, degrees: Any = 1, l2: Any = 0.0, folds: Any = 5, **options: Any
) -> Selection:
    """Cross-validate `fit(X, y, degree=…, l2=…, **options)` over all pairs, and refit the best.

    The best has the least validation error, averaged over the folds. A tie goes to the model
    with fewer terms, and then to the larger penalty.

    Args:
        degrees: integers, or mappings such as {"hour": 3}.
        l2: the penalties to try.
        folds: a count, with rows shuffled from `seed`; a label for each row, or the name of a
            column of labels; or "forward", to validate only on rows after the training rows.
    """
    candidates = tuple(listed("degrees", degrees))
    penalties = tuple(real_number("l2", each, zero=True) for each in listed("l2", l2))
    chosen = Options.of(options, {"degree": "degrees"})
    if chosen.theta0 is not None and len(candidates) > 1:
        raise DataError("theta0 suits only one degree: leave it out")
    labels = _labels(X, folds, chosen)

    with opened(X, y, replace(chosen, degree=candidates[0]), labels) as (dataset, _):
        rows = dataset.source
        models = [
            terms_of(rows.columns, len(rows.targets), replace(chosen, degree=degree))
            for degree in candidates
        ]
        largest = max(models, key=lambda terms: terms.count)
        holds_rows = chosen.sets_update and (chosen.batch_size or not chosen.row_loss.quadratic)
        if holds_rows and not cannot_compress(dataset, largest):
            check_size(dataset.rows_at_hand * largest.count)
        in_memory = is_frame(X) or bool(libsvm_paths(X)) or not (is_table(X) or callable(X))
        large = is_large(dataset, largest)
        dataset = replace(dataset, width=max(width_of(rows, terms) for terms in models))
        dealt = (
            dealing.by_label(dataset)
            if labels is not None
            else _deal(dataset, folds, chosen, in_memory)
        )
        validation = Validation(dealt, models, np.array(penalties), chosen, large, in_memory)
        train, held_out = validation.errors()
        scores = Scores(train, held_out, candidates, penalties, dealt.labels)
        i, j = _best(validation, _scored(scores.validation).mean(axis=2))
        chosen, matrix = (
            replace(chosen, degree=candidates[i], l2=penalties[j]),
            has_target_axis(rows, y),
        )
        if labels is None or not groupings(chosen.cov):
            dataset = replace(dataset, width=width_of(rows, models[i]))
            fit = fit_rows(dataset, models[i], chosen, matrix)
        else:  # the rows are grouped by fold, and the standard errors need them by cluster
            features = (
                [column.name for column in rows.columns]
                if is_table(X) and not libsvm_paths(X)
                else None
            )
            with opened(X, y, replace(chosen, features=features)) as (dataset, terms):
                fit = fit_rows(dataset, terms, chosen, matrix)
        return Selection(candidates[i], penalties[j], fit, scores, dealt.unseen)


def _labels(X: Any, folds: Any, options: Options) -> Any:
    """The labels or the column that `folds` gives, if it does."""
    if not isinstance(folds, str):
        return folds if np.ndim(folds) else None
    if folds == "forward":
        return None
    if not is_table(X):
        raise DataError(f"folds must be a count, 'forward' or a label for each row, not {folds!r}")
    if (
        isinstance(options.cov, str)
        and groupings(options.cov)
        and options.cov != folds
        and options.features is None
    ):
        raise DataError("with one column of folds and another of clusters, list the features")
    return folds


def _deal(dataset: Dataset, folds: Any, options: Options, in_memory: bool) -> dealing.Folds:
    if isinstance(folds, str):
        return dealing.forward(dataset)
    count = whole_number("folds", folds, 2)
    if count is None:
        raise DataError("folds must be a count, 'forward' or a label for each row, not None")
    return dealing.shuffled(dataset, count, options.seed or 0, in_memory)


def _scored(errors: Floats) -> Floats:
    """Only the folds that had rows to validate on."""
    return errors[..., ~np.isnan(errors[0, 0])]


def _best(validation: Validation, means: Floats) -> tuple[int, int]:
    least, failures = means.min(), validation.failures
    if failures and least == np.inf:
        raise failures[0]
    if failures:
        warn(f"{len(failures)} fits failed, and score inf: {failures[0]}", ConvergenceWarning)
    tied = np.argwhere(means <= max(least + TIE * abs(least), np.square(validation.floor))).tolist()
    i, j = min(tied, key=lambda at: (validation.models[at[0]].count, -validation.penalties[at[1]]))
    return i, j

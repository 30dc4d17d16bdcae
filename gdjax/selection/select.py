"""Choosing the degree and the penalties by cross-validation."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from gdjax.arrays import Floats
from gdjax.core.arguments import real_number, whole_number
from gdjax.data.compact import Compact
from gdjax.data.dataset import Dataset
from gdjax.design.terms import MOST_FACTORED
from gdjax.errors import ConvergenceWarning, DataError, warn
from gdjax.io.formula.syntax import sides
from gdjax.io.frames import is_frame
from gdjax.io.libsvm import libsvm_paths
from gdjax.io.table import is_table
from gdjax.model.fit import fit_rows
from gdjax.model.inference.kinds import groupings
from gdjax.model.inputs import has_target_axis, opened, terms_of, width_of
from gdjax.model.options import Options, listed
from gdjax.model.result import Fit
from gdjax.selection import folds as dealing
from gdjax.selection.result import Scores, places_in_union, scored
from gdjax.selection.result import Selection as Selection
from gdjax.selection.validate import Validation
from gdjax.solvers.large.choice import cannot_compress, is_large
from gdjax.solvers.plain_descent import check_size

MOST_COMPACT_TABLED = 1024  # terms of categories or sparse columns, which a table expands
TIE = 1e-9  # the relative difference below which two scores are equal


def select(
    X: Any,
    y: Any = None,
    degrees: Any = 1,
    l2: Any = 0.0,
    folds: Any = 5,
    *,
    l1: Any = 0.0,
    **options: Any,
) -> Selection:
    """Cross-validate `fit(X, y, degree=…, l2=…, l1=…, **options)` over all, and refit the best.

    The best has the least validation error, averaged over the folds. A tie goes to the model
    with fewer terms, then to the larger l1, and then to the larger l2.

    Args:
        degrees: integers, or mappings such as {"hour": 3}.
        l2: the penalties to try.
        l1: one penalty for all; or a path, which adds an axis to the results. A path is a list,
            or "auto" for 50 values down from the least at which every slope is 0.
        folds: a count, with rows shuffled from `seed`; a label for each row, or the name of a
            column of labels; or "forward", to validate only on rows after the training rows.
    """
    candidates = tuple(listed("degrees", degrees))
    ridges, lassos = _penalties("l2", l2), _penalties("l1", l1)
    is_path = isinstance(l1, Iterable) and getattr(l1, "ndim", 1) > 0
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
        if large and len(lassos) != 1:  # a whole path repays a table that one fit would not
            compact = isinstance(dataset.sample(1).X, Compact)
            large = largest.count > (MOST_COMPACT_TABLED if compact else MOST_FACTORED)
        dataset = replace(dataset, width=max(width_of(rows, terms) for terms in models))
        dealt = (
            dealing.by_label(dataset)
            if labels is not None
            else _deal(dataset, folds, chosen, in_memory)
        )
        validation = Validation(dealt, models, chosen, large, in_memory)
        lassos = lassos or tuple(validation.l1_path().tolist())
        penalties = np.array(list(product(ridges, lassos)))
        errors = validation.errors(penalties)
        i, j = _best(validation, penalties, scored(errors[1]).mean(axis=2))
        chosen = replace(chosen, degree=candidates[i], l2=penalties[j, 0], l1=penalties[j, 1])
        matrix = has_target_axis(rows, y)
        if labels is None or not groupings(chosen.cov):
            dataset = replace(dataset, width=width_of(rows, models[i]))
            fit = fit_rows(dataset, models[i], chosen, matrix)
        else:  # the rows are grouped by fold, and the standard errors need them by cluster
            features = None
            if rows.reading.formula:
                features = rows.reading.formula["dot"]
            elif is_table(X) and not libsvm_paths(X):
                features = [column.name for column in rows.columns]
            with opened(X, y, replace(chosen, features=features)) as (dataset, terms):
                fit = fit_rows(dataset, terms, chosen, matrix)
        thetas = _thetas(validation, penalties, fit, (i, j))

    if failures := validation.failures:
        warn(f"{len(failures)} fits failed: {failures[0]}", ConvergenceWarning)
    shape = (len(candidates), len(ridges), len(lassos))[: 3 if is_path else 2]
    train, held_out = errors.reshape(2, *shape, -1)
    scores = Scores(train, held_out, candidates, ridges, dealt.labels, lassos if is_path else ())
    best = (i, *divmod(j, len(lassos)))[: len(shape)]
    thetas = thetas.reshape(*shape, -1, *fit.theta.shape[1:])
    return Selection(best, fit, scores, dealt.unseen, thetas, tuple(models))


def _penalties(name: str, given: Any) -> tuple[float, ...]:
    """None at all for an l1 of "auto"."""
    if name == "l1" and isinstance(given, str):
        if given != "auto":
            raise DataError(f"l1 must be a number, a list of numbers or 'auto', not {given!r}")
        return ()
    return tuple(real_number(name, each, zero=True) for each in listed(name, given))


def _thetas(validation: Validation, penalties: Floats, fit: Fit, best: tuple[int, int]) -> Floats:
    """Every candidate on all the rows, over the terms of all: (model, penalty, p, k)."""
    first, places = fit.model.design.first, places_in_union(tuple(validation.models))
    own = fit.theta.reshape(len(fit.theta), -1)
    count = 1 + max(int(each[-1]) for each in places) - first
    thetas = np.zeros((len(places), len(penalties), count, own.shape[1]))
    for model, at in enumerate(places):
        found = validation.thetas(penalties, model, best[1] if model == best[0] else None)
        if model == best[0]:
            found[best[1]] = own
        thetas[model][:, at[first:] - first] = found
    return thetas


def _labels(X: Any, folds: Any, options: Options) -> Any:
    """The labels or the column that `folds` gives, if it does."""
    if not isinstance(folds, str):
        return folds if np.ndim(folds) else None
    if folds == "forward":
        return None
    if not is_table(X):
        raise DataError(f"folds must be a count, 'forward' or a label for each row, not {folds!r}")
    named = {each for each in groupings(options.cov) if isinstance(each, str)}
    takes_the_rest = options.formula is None or "." in sides(options.formula).right
    if named - {folds} and options.features is None and takes_the_rest:
        raise DataError("with one column of folds and another of clusters, list the features")
    return folds


def _deal(dataset: Dataset, folds: Any, options: Options, in_memory: bool) -> dealing.Folds:
    if isinstance(folds, str):
        return dealing.forward(dataset)
    count = whole_number("folds", folds, 2)
    if count is None:
        raise DataError("folds must be a count, 'forward' or a label for each row, not None")
    return dealing.shuffled(dataset, count, options.seed or 0, in_memory)


def _best(validation: Validation, penalties: Floats, means: Floats) -> tuple[int, int]:
    if (least := means.min()) == np.inf and validation.failures:
        raise validation.failures[0]
    tied = np.argwhere(means <= max(least + TIE * abs(least), np.square(validation.floor))).tolist()
    i, j = min(tied, key=lambda at: (validation.models[at[0]].count, *-penalties[at[1], ::-1]))
    return i, j

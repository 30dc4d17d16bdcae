"""Cross-validation: from tables where they are exact enough, and else by fitting each fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS, Bools, Floats, Ints
from gdjax.data.block import joined
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, Shift
from gdjax.design.scaling import check_rows
from gdjax.design.terms import Terms, shared_terms
from gdjax.errors import DataError, DivergenceError
from gdjax.linalg.double_double import rounded
from gdjax.model.fit import fit_predictor
from gdjax.model.inputs import outputs_of
from gdjax.model.options import Options
from gdjax.model.predictor import Predictor
from gdjax.model.score import misses
from gdjax.selection.auto_l1 import path_from, zeroing_l1
from gdjax.selection.candidate import RESOLUTION, Candidate
from gdjax.selection.fold_tables import merged, tabulate, tabulate_afresh, training_tables
from gdjax.selection.folds import Folds
from gdjax.solvers.classes.passes import class_sums
from gdjax.solvers.problem import LossSums


class _Family(NamedTuple):
    """Models whose terms are all among those of one design, with its table for each group."""

    members: list[int]
    design: Design
    tables: list[Floats]


@dataclass
class Validation:
    """Below, `penalties` has a row (l2, l1) for each of n candidates."""

    folds: Folds
    models: Sequence[Terms]
    options: Options
    large: bool  # whether a terms × terms table for each fold would cost too much
    in_memory: bool
    floor: float = 0.0  # the root mean square error that cannot be told from 0
    failures: list[Exception] = field(default_factory=list)

    @cached_property
    def _families(self) -> list[_Family]:
        """The first passes. Where tables cannot serve there are none, and the rows are checked."""
        options, folds, families = self.options, self.folds, []
        default = not options.sets_update and options.steps is None
        if not (options.row_loss.quadratic and default and not self.large):
            check_rows(folds.dataset, options.row_loss)  # names a bad row by its true number
            if options.row_loss.per_class:
                folds.check_classes()
            return []
        # Crossing every column up to the highest degree of any could take far too many terms.
        crossing = any(terms.crossed and terms.degree > 1 for terms in self.models)
        crossed = np.array([terms.crossed and crossing for terms in self.models])
        for family in filter(np.any, (crossed, ~crossed)):
            members = np.flatnonzero(family).tolist()
            highest = np.max([self.models[model].degrees for model in members], axis=0)
            union = shared_terms(tuple(highest.tolist()), bool(crossed[members[0]]))
            found = tabulate_afresh(folds.dataset, union, bool(options.intercept), folds.groups)
            families.append(_Family(members, *found))
            self._set_floor(found[0], np.concatenate(found[1]))
        return families

    @cached_property
    def _on_all_rows(self) -> dict[int, Candidate]:
        """For each model that has tables."""
        found = {}
        for members, design, tables in self._families:
            table, within = merged(*tables), _Subtables(design)
            for model in members:
                found[model] = self._candidate(
                    self.models[model], self.folds.rows, within, table, table
                )
        return found

    def l1_path(self) -> Floats:
        """From the least l1 that leaves no slope in any of the models."""
        tabled, largest = self._on_all_rows, 0.0
        for model, terms in enumerate(self.models):
            least = tabled[model].zeroing_l1() if tabled else np.nan
            if not np.isfinite(least):
                least = zeroing_l1(self.folds.dataset, terms, self.options)
            largest = max(largest, least)
        rows = int(self.folds.training_rows.min())
        return path_from(largest, rows < max(terms.count for terms in self.models))

    def errors(self, penalties: Floats) -> Floats:
        """(2, model, n, fold). A failed fit has inf, and a fold with nothing to validate NaN."""
        folds = self.folds
        errors = np.full((2, len(self.models), len(penalties), len(folds.labels)), np.nan)
        for family in self._families:
            self._from_tables(errors, family, penalties)
        if not (folds.training_rows * folds.validation_rows).any():
            raise DataError("no fold has a row to validate on whose categories were trained on")
        missing = np.isnan(errors[0]) & (folds.validation_rows > 0)
        for fold in np.flatnonzero(missing.any(axis=(0, 1))).tolist():
            training, held = folds.training(fold), folds.validation(fold)
            # Where passes are many, rows in memory are picked out only once.
            if self.in_memory and (self.large or missing[..., fold].sum() > 1):
                training, held = _kept(training), _kept(held)
            for model, terms in enumerate(self.models):
                own, wanted = errors[:, model, :, fold], missing[model, :, fold]
                own[:, wanted] = np.inf
                fits = self._fits(training, folds.terms(fold, terms), penalties, wanted)
                for at, fitted, _ in fits:
                    own[:, at] = _error(fitted, training), _error(fitted, held)
        return errors

    def thetas(self, penalties: Floats, model: int, skip: int | None) -> Floats:
        """Of one model on all the rows, (n, p, k); NaN for a fit that failed, or is to `skip`."""
        terms, dataset = self.models[model], self.folds.dataset
        shape = terms.count - (not self.options.intercept), outputs_of(dataset.source, self.options)
        thetas = np.full((len(penalties), *shape), np.nan)
        wanted = np.arange(len(penalties)) != skip
        if self._families and wanted.any():
            errors, thetas = self._on_all_rows[model].solve(penalties, with_thetas=True)
            thetas[np.isnan(errors[0])] = np.nan
            wanted &= np.isnan(errors[0])
        for at, _, theta in self._fits(dataset, terms, penalties, wanted):
            thetas[at] = theta
        return thetas

    def _from_tables(self, errors: Floats, family: _Family, penalties: Floats) -> None:
        folds, (members, design, tables) = self.folds, family
        held_out = tables
        if folds.training_rows.all() and folds.unseen.any():
            held_out = tabulate(folds.validation(), design, folds.groups)

        def fill(fold: int, within: _Subtables, *pair: Floats) -> None:
            """Replace what NaNs a pair of training and validation tables can."""
            for model in members:
                if (missing := np.isnan(errors[0, model, :, fold])).any():
                    terms, rows = folds.terms(fold, self.models[model]), folds.training_rows[fold]
                    candidate = self._candidate(terms, int(rows), within, *pair)
                    solved = candidate.solve(penalties[missing], with_thetas=False)
                    errors[:, model, :, fold][:, missing] = solved.errors

        shared = _Subtables(design)
        for fold, train in enumerate(training_tables(tables, folds.forward)):
            if not folds.validation_rows[fold]:
                continue
            group = fold + folds.forward
            fill(fold, shared, train, held_out[group])
            if np.isnan(errors[0, members, :, fold]).any():  # a design of its own suits it better
                training = folds.training(fold)
                own, parts = tabulate_afresh(training, design.terms, design.intercept, folds.groups)
                held = tabulate(folds.validation(fold), own, folds.groups)[group]
                fill(fold, _Subtables(own), np.concatenate(parts), held)

    def _set_floor(self, design: Design, table: Floats) -> None:
        spread = np.linalg.norm(table[:, design.terms.count :], axis=0) / np.linalg.norm(
            table[:, 0]
        )
        targets = design.targets
        if (largest := max(spread * targets.scale)) and not 1e-140 < largest < 1e150:
            raise DataError(f"y varies by {largest:.0e}, too extreme to square: rescale it")
        self.floor = max(RESOLUTION * spread * targets.scale + 2 * EPS * abs(targets.centre))

    def _candidate(self, terms: Terms, rows: int, within: "_Subtables", *pair: Floats) -> Candidate:
        design, used = within[terms]
        train, held = (table[:, used] / np.linalg.norm(table[:, 0]) for table in pair)
        columns = self.folds.dataset.source.columns
        return Candidate(design, train, held, rows, columns, self.options.standardize)

    def _fits(
        self, dataset: Dataset, terms: Terms, penalties: Floats, wanted: Bools
    ) -> Iterator[tuple[int, Predictor, Floats]]:
        """Those that succeed, with their places and θ. Along l1, each starts from the last."""
        options, starts = self.options, dict[float, Floats]()
        warm = not options.sets_update and options.steps is None  # or the start changes the end
        order = np.argsort(-penalties[:, 1], kind="stable")
        for at in order[wanted[order]].tolist():
            l2, l1 = penalties[at].tolist()
            theta0 = starts.get(l2, options.theta0) if warm and l1 else options.theta0
            own = replace(options, l2=l2, l1=l1, theta0=theta0, record_every=None)
            try:
                fitted, starts[l2] = fit_predictor(dataset, terms, own)
            except (DataError, DivergenceError) as error:
                if type(error) not in (DataError, DivergenceError):  # another host has stopped
                    raise
                self.failures.append(error)
            else:
                yield at, fitted, starts[l2]


def _kept(dataset: Dataset) -> Dataset:
    if dataset.in_place:
        return dataset
    blocks = list(dataset.read())
    blocks = [joined(blocks)] if blocks else []
    return replace(dataset, source=replace(dataset.source, read=lambda: iter(blocks)))


class _Subtables(dict[Terms, tuple[Design, Ints]]):
    """For a model within a design: its own design, and its columns in the tables."""

    def __init__(self, design: Design) -> None:
        self.design = design

    def __missing__(self, terms: Terms) -> tuple[Design, Ints]:
        whole, inputs = self.design, self.design.inputs
        if not whole.intercept and terms.degree < 2:  # its linear terms are not shifted
            inputs = Shift.of(0 * inputs.centre, inputs.scale)
        targets = whole.terms.count + np.arange(len(whole.targets.scale))
        used = np.append([whole.terms.index[monomial] for monomial in terms.monomials], targets)
        self[terms] = replace(whole, terms=terms, inputs=inputs), used
        return self[terms]


def _error(model: Predictor, dataset: Dataset) -> float:
    """The mean squared error, or the mean of any other loss. An overflow gives inf."""
    if model.loss.per_class:
        rows, beta = model.sized(dataset).exact, rounded(model.beta)
        placed = model.design.matrix(dataset.sample(1).X).placed(beta)
        total, weight, _ = rows.reduce(class_sums, model.design, placed, gauge="none").of_loss
        return float(np.fmin(total / weight, np.inf))
    scale = model.design.targets.scale
    arguments = model.design, model.beta, 0 * scale
    sums = model.sized(dataset).exact.reduce(
        misses, *arguments, loss=model.loss, slices=model.slices
    )
    squares = np.mean(sums.missed * scale * scale)
    error = (squares if sums.of_loss is None else LossSums(*sums.of_loss).loss) / sums.weight
    return np.inf if np.isnan(error) else float(error)

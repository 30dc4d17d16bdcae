"""Cross-validation: from tables where they are exact enough, and else by fitting each fold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gdjax.arrays import EPS, Floats, Ints
from gdjax.data.block import joined
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design, Shift
from gdjax.design.scaling import check_rows
from gdjax.design.terms import Terms, shared_terms
from gdjax.errors import DataError, DivergenceError
from gdjax.model.fit import fit_predictor
from gdjax.model.options import Options
from gdjax.model.predictor import Predictor
from gdjax.model.score import misses
from gdjax.selection.candidate import RESOLUTION, Candidate
from gdjax.selection.fold_tables import tabulate, tabulate_afresh, training_tables
from gdjax.selection.folds import Folds
from gdjax.solvers.problem import LossSums


@dataclass
class Validation:
    folds: Folds
    models: Sequence[Terms]
    penalties: Floats
    options: Options
    large: bool  # whether a terms × terms table for each fold would cost too much
    in_memory: bool
    floor: float = 0.0  # the root mean square error that cannot be told from 0
    failures: list[Exception] = field(default_factory=list)

    def errors(self) -> Floats:
        """(2, model, l2, fold). A failed fit has inf, and a fold with nothing to validate NaN."""
        options, folds = self.options, self.folds
        errors = np.full((2, len(self.models), len(self.penalties), len(folds.labels)), np.nan)
        default = not options.sets_update and options.steps is None
        if options.row_loss.quadratic and default and not self.large:
            # Crossing every column up to the highest degree of any could take far too many terms.
            crossing = any(terms.crossed and terms.degree > 1 for terms in self.models)
            crossed = np.array([terms.crossed and crossing for terms in self.models])
            for family in filter(np.any, (crossed, ~crossed)):
                models = [self.models[i] for i in np.flatnonzero(family).tolist()]
                errors[:, family] = self._from_tables(models, bool(crossed[family][0]))
        else:
            check_rows(folds.dataset, options.row_loss)  # names a bad row by its true number
        if not (folds.training_rows * folds.validation_rows).any():
            raise DataError("no fold has a row to validate on whose categories were trained on")
        missing = np.isnan(errors[0]) & (folds.validation_rows > 0)
        for fold in np.flatnonzero(missing.any(axis=(0, 1))).tolist():
            training = self._training(fold)
            for model, l2 in np.argwhere(missing[..., fold]).tolist():
                errors[:, model, l2, fold] = self._by_fitting(training, model, l2, fold)
        return errors

    def _training(self, fold: int) -> Dataset:
        """A matrix-free fit takes so many passes that rows in memory are picked out only once."""
        training = self.folds.training(fold)
        if not (self.large and self.in_memory):
            return training
        blocks = list(training.read())
        blocks = [joined(blocks)] if blocks else []
        return replace(training, source=replace(training.source, read=lambda: iter(blocks)))

    def _from_tables(self, models: list[Terms], crossed: bool) -> Floats:
        folds, intercept = self.folds, bool(self.options.intercept)
        highest = np.max([terms.degrees for terms in models], axis=0)
        union = shared_terms(tuple(highest.tolist()), crossed)
        design, tables = tabulate_afresh(folds.dataset, union, intercept, folds.groups)
        self._set_floor(design, np.concatenate(tables))
        held_out = tables
        if folds.training_rows.all() and folds.unseen.any():
            held_out = tabulate(folds.validation(), design, folds.groups)

        errors = np.full((2, len(models), len(self.penalties), len(folds.labels)), np.nan)
        shared = _Subtables(design)
        for fold, train in enumerate(training_tables(tables, folds.forward)):
            if not folds.validation_rows[fold]:
                continue
            group = fold + folds.forward
            self._fill(errors[..., fold], models, fold, shared, train, held_out[group])
            if np.isnan(errors[..., fold]).any():  # a design of its own suits a fold better
                own, parts = tabulate_afresh(folds.training(fold), union, intercept, folds.groups)
                held = tabulate(folds.validation(fold), own, folds.groups)[group]
                train = np.concatenate(parts)
                self._fill(errors[..., fold], models, fold, _Subtables(own), train, held)
        return errors

    def _set_floor(self, design: Design, table: Floats) -> None:
        spread = np.linalg.norm(table[:, design.terms.count :], axis=0) / np.linalg.norm(
            table[:, 0]
        )
        targets = design.targets
        if (largest := max(spread * targets.scale)) and not 1e-140 < largest < 1e150:
            raise DataError(f"y varies by {largest:.0e}, too extreme to square: rescale it")
        self.floor = max(RESOLUTION * spread * targets.scale + 2 * EPS * abs(targets.centre))

    def _fill(
        self, errors: Floats, models: list[Terms], fold: int, within: "_Subtables", *tables: Floats
    ) -> None:
        """Replace what NaNs the training and validation tables can, in `errors` (2, model, l2)."""
        rows, columns = int(self.folds.training_rows[fold]), self.folds.dataset.source.columns
        train, held = (table / np.linalg.norm(table[:, 0]) for table in tables)
        for model, terms in enumerate(models):
            if (missing := np.isnan(errors[0, model])).any():
                design, used = within[self.folds.terms(fold, terms)]
                candidate = Candidate(
                    design,
                    train[:, used],
                    held[:, used],
                    rows,
                    columns,
                    self.options.l1,
                    self.options.standardize,
                )
                errors[:, model, missing] = candidate.errors(self.penalties[missing])

    def _by_fitting(self, training: Dataset, model: int, l2: int, fold: int) -> tuple[float, float]:
        options = replace(self.options, l2=float(self.penalties[l2]), record_every=None)
        try:
            fitted = fit_predictor(training, self.folds.terms(fold, self.models[model]), options)
        except (DataError, DivergenceError) as error:
            if type(error) not in (DataError, DivergenceError):  # another host has stopped
                raise
            self.failures.append(error)
            return np.inf, np.inf
        return _error(fitted, training), _error(fitted, self.folds.validation(fold))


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
    scale = model.design.targets.scale
    arguments = model.design, model.beta, 0 * scale
    sums = model.sized(dataset).exact.reduce(
        misses, *arguments, loss=model.loss, slices=model.slices
    )
    squares = np.mean(sums.missed * scale * scale)
    error = (squares if sums.of_loss is None else LossSums(*sums.of_loss).loss) / sums.weight
    return np.inf if np.isnan(error) else float(error)

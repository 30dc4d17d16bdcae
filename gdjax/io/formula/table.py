"""A table in which a formula's computed factors can be read like any other column."""

import ast
import math
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gdjax.arrays import Bools
from gdjax.data.block import Reading
from gdjax.errors import DataError
from gdjax.io.formula.evaluate import Evaluator
from gdjax.io.formula.formula import Formula
from gdjax.io.formula.listed import column_of, function_of
from gdjax.io.parts import Batch, batch_rows
from gdjax.io.scan import Table
from gdjax.io.values import BadCell, Text

COMPLETE = "<complete>"  # a column that is NaN where any that the formula reads has no value
USUAL_WIDTH = 16  # values in a row of terms, until that is known


class FormulaTable(Table):
    """`strict` says whether a factor that is not finite is an error, or becomes NaN."""

    def __init__(
        self, source: Any, formula: Formula, earlier: Reading | None = None, strict: bool = True
    ) -> None:
        self.formula, self.strict = formula, strict
        self.height = batch_rows(USUAL_WIDTH)
        self._whole: tuple[Batch, set[str]] | None = None  # with the columns that are as written
        super().__init__(source, earlier)

    def name(self, name: object) -> str:
        return str(name) if name == COMPLETE or name in self.formula.codes else super().name(name)

    def _reads(self, names: Collection[str]) -> list[str]:
        every = self.formula.factors if COMPLETE in names else ()
        return self.formula.reads(name for name in (*names, *every) if name != COMPLETE)

    def use(self, names: Sequence[str]) -> None:
        known = self.formula.inputs
        read = self._reads(names)
        super().use([name for name in read if name not in known or known[name].kind != "category"])

    def batches(
        self, names: Sequence[str], as_written: Collection[str] = (), nested: bool = False
    ) -> Generator[Batch, None, None]:
        formula, read = self.formula, self._reads(names)
        if COMPLETE not in names and formula.codes.keys().isdisjoint(names):
            yield from self._own_batches(names, as_written, nested)
            return
        inputs = [name for name in read if name in formula.inputs]
        kinds = ("category", "date") if self.dialect.earlier.date_format else ("category",)
        written = [name for name in inputs if formula.inputs[name].kind in kinds]
        written += [labelled_column(formula, name) or name for name in as_written]
        with closing(self.short_batches(read, written, nested)) as batches:
            for batch in batches:
                yield replace(batch, columns=Factors(batch, formula, inputs, self.strict))

    def short_batches(
        self, names: Sequence[str], as_written: Collection[str], nested: bool = False
    ) -> Generator[Batch, None, None]:
        """Of the table's own columns, a few of which may become many."""
        with closing(self._own_batches(names, as_written, nested)) as batches:
            for batch in batches:
                step = math.ceil(batch.rows / math.ceil(batch.rows / self.height))
                yield from (sliced(batch, at, at + step) for at in range(0, batch.rows, step))

    def _own_batches(
        self, names: Sequence[str], as_written: Collection[str], nested: bool
    ) -> Generator[Batch, None, None]:
        """A file of one batch is kept, since parsing it for each pass would take the longest."""
        written = set(names).intersection(as_written)
        if self._whole:
            whole, its_written = self._whole
            if whole.columns.keys() >= set(names) and its_written.intersection(names) == written:
                self.check_unchanged()
                yield replace(whole, dialect=self.dialect)
                return
        count = 0
        with closing(super().batches(names, as_written, nested)) as batches:
            for batch in batches:
                count += 1
                yield batch
        if count == 1 and self.from_files:
            self._whole = batch, written


def labelled_column(formula: Formula, factor: str) -> str | None:
    """The name in `C(name)`. Such a column is read as written, so that a code keeps its digits."""
    tree = formula.tree(factor) if factor in formula.codes else None
    if isinstance(tree, ast.Call) and function_of(tree) == "C":
        return column_of(tree.args[0])
    return None


def sliced(batch: Batch, start: int, stop: int) -> Batch:
    columns = {name: column[start:stop] for name, column in batch.columns.items()}
    rows = min(stop, batch.rows) - start
    return replace(batch, columns=columns, rows=rows, start=batch.start + start)


@contextmanager
def computing(factor: str) -> Iterator[None]:
    """Turn a fault into an error that names the factor."""
    try:
        with np.errstate(all="ignore"):
            yield
    except DataError:
        raise
    except (BadCell, ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        why = error.args[-1] if isinstance(error, BadCell) else error
        raise DataError(f"the formula's {factor} cannot be computed: {why}") from error


class Factors(dict[str, Any]):
    """A batch's columns. A factor is computed when it is first asked for, and so on a thread."""

    def __init__(self, batch: Batch, formula: Formula, inputs: Sequence[str], strict: bool) -> None:
        self._whole: tuple[Batch, set[str]] | None = None  # with the columns that are as written
        super().__init__(batch.columns)
        self._formula, self._inputs, self._strict = formula, inputs, strict
        self.evaluator = Evaluator(batch, formula.inputs, formula.states, formula.own, {})

    @cached_property
    def _missing(self) -> Bools:
        missing = np.zeros(self.evaluator.batch.rows, bool)
        for name in self._inputs:
            missing |= self.evaluator.missing(name)
        return missing

    def __missing__(self, name: str) -> Any:
        if name == COMPLETE:
            self[name] = np.where(self._missing, np.nan, 0.0)
        else:
            column = labelled_column(self._formula, name)
            self[name] = self._computed(name) if column is None else self[column]
        return self[name]

    def _computed(self, name: str) -> Any:
        batch = self.evaluator.batch
        with computing(name):
            values = self.evaluator.value(self._formula.tree(name))
            shape = (len(values),) if isinstance(values, Text) else np.shape(values)
            if shape[:1] != (batch.rows,) or len(shape) > 2 or isinstance(values, list):
                raise ValueError("it must give a value for each row")
        if isinstance(values, Text) or values.dtype.kind != "f" or np.isfinite(values).all():
            return values
        undefined = ~np.isfinite(values).reshape(batch.rows, -1).all(axis=1) & ~self._missing
        if self._strict and undefined.any():
            row, inputs = int(undefined.argmax()), self._formula.reads([name])
            shown = (
                f"{each} = {column[row]:g}"
                for each in inputs
                if not isinstance(column := self.evaluator.column(each), Text)
            )
            value = f"is {values[row]}" if values.ndim == 1 else "is not finite"
            problem = f"{name} {value} where {', '.join(shown) or 'the row has a value'}"
            raise batch.error(inputs[0], row, f"{problem}: change the formula, or drop such rows")
        return np.where(np.isfinite(values), values, np.nan)

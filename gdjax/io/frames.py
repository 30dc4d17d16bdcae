"""pandas, Polars and PyArrow frames, and arrays given beside them, as columns that slice."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gdjax.errors import DataError
from gdjax.io.cells import Spelling
from gdjax.io.parts import Part, Stretches, sliced
from gdjax.io.values import Text

_FRAMES = {
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("polars", "LazyFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
}


def _classes(value: object) -> set[tuple[str, str]]:
    """The library and name of each class of a value, which takes no import to find."""
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}


def _library(value: object) -> str | None:
    libraries = {library for library, _ in _classes(value)}
    return next((name for name in ("pandas", "polars", "pyarrow") if name in libraries), None)


def is_frame(value: object) -> bool:
    return not _FRAMES.isdisjoint(_classes(value))


def frame_part(frame: Any) -> Part:
    names = _names(frame)

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        batches = [frame]
        if ("polars", "LazyFrame") in _classes(frame):
            import polars as pl

            batches = frame.select(pl.nth(positions or [0])).collect_batches(lazy=True)
            positions = range(len(positions))
        for batch in batches:
            yield from sliced(_columns(batch, positions), len(batch))

    return Part("the frame", names, read, first_row=0)


def _names(frame: Any) -> list[str]:
    if _library(frame) == "pandas":
        return [str(name) for name in frame.columns]
    return list(frame.collect_schema() if _library(frame) == "polars" else frame.column_names)


def _columns(frame: Any, positions: Sequence[int]) -> list[Any]:
    if _library(frame) == "pandas":
        return [as_column(frame.iloc[:, i]) for i in positions]
    if _library(frame) == "polars":
        return list(frame[:, list(positions)].to_arrow().columns)
    return [frame.column(i) for i in positions]


def as_column(series: Any) -> Any:
    """A series or a one-dimensional array as something that slices, uncopied if it is numeric."""
    if _library(series) == "pyarrow":
        return series
    if _library(series) == "polars":
        return series.to_arrow()
    if str(series.dtype).startswith("Sparse"):
        series = series.sparse.to_dense()
    elif str(series.dtype) == "category" and series.dtype.categories.dtype.kind == "O":
        series = series.map(str, na_action="ignore").astype("category")  # as pd.cut's intervals
    masked = ("numpy", "MaskedArray") in _classes(series)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind not in "OUST" and not masked:
        return np.asarray(series)
    import pyarrow as pa

    try:
        return pa.array(
            series.astype(str) if series.dtype.kind == "S" else series, from_pandas=True
        )
    except (pa.ArrowException, TypeError, OverflowError):  # such as a word among numbers
        return Text.of(("" if cell is None else str(cell) for cell in series), Spelling())


def named_columns(values: Any, default: str) -> list[tuple[str, Any]]:
    """The columns of an array, series or frame that gives values for each row of a table."""
    if is_frame(values):
        values = values.collect() if ("polars", "LazyFrame") in _classes(values) else values
        names = _names(values)
        return list(zip(names, _columns(values, range(len(names))), strict=True))
    if _library(values):
        name = getattr(values, "name", None)
        return [(default if name in (None, "") else str(name), as_column(values))]
    array = np.asanyarray(values)
    if array.ndim not in (1, 2):
        raise DataError(
            f"{default} must be a column name or have a value for each row, "
            f"but its shape is {array.shape}"
        )
    if array.ndim == 1:
        return [(default, as_column(array))]
    array = array.view(np.ndarray) if isinstance(array, np.matrix) else array
    return [(f"{default}{i}", as_column(column)) for i, column in enumerate(array.T)]

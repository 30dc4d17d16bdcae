"""Data frames, Arrow streams and arrays given beside them, as columns that slice."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from gdjax.data.arrays import from_dlpack
from gdjax.data.threads import in_threads
from gdjax.errors import DataError
from gdjax.io.parts import Part, RawBatches, Request, sliced
from gdjax.io.values import Arrow, Text, Values, as_cell, as_text, from_arrow

Frame: TypeAlias = Any  # of any library
PROBED_ROWS = 2**12


def is_frame(value: object) -> bool:
    """Whether a value has named columns, even behind a proxy. Arrays do not import narwhals."""
    if isinstance(value, dict):
        return not hasattr(value, "tocsr")  # one of SciPy's sparse formats is a dict too
    streams = hasattr(value, "__arrow_c_stream__")
    named = streams or hasattr(value, "collect_schema") or hasattr(value, "columns")
    if not named or getattr(value, "ndim", 2) != 2:
        return False
    import narwhals as nw

    if nw.dependencies.is_into_series(value):
        return False
    return (
        streams
        or nw.dependencies.is_into_dataframe(value)
        or isinstance(nw.from_native(value, pass_through=True), nw.LazyFrame)
    )


def rereadable(frame: Frame) -> Frame:
    """A frame of pandas, Polars or PyArrow. Any other is read once and whole, into Arrow."""
    import narwhals as nw
    from narwhals import dependencies as known

    frame = nw.to_native(frame, pass_through=True)
    polars = known.is_polars_dataframe(frame) or known.is_polars_lazyframe(frame)
    if polars or known.is_pandas_dataframe(frame):
        return frame
    import pyarrow as pa

    if isinstance(frame, dict):
        series = {f"column {n!r}": values for n, values in frame.items() if hasattr(values, "iloc")}
        check_indexes(next(iter(series.values()), None), **series)
        try:
            return pa.table({str(name): _as_arrow(values) for name, values in frame.items()})
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(f"a dict must hold columns of one length and type: {error}") from None
    if not hasattr(frame, "__arrow_c_stream__"):
        return nw.from_native(frame).lazy().collect().to_arrow()
    try:
        return pa.RecordBatchReader.from_stream(frame).read_all()
    except pa.ArrowException as error:
        raise DataError(f"the Arrow stream cannot be read as a table: {error}") from error


def _as_arrow(values: Any) -> Arrow:
    import pyarrow as pa

    if isinstance(values, str):
        raise TypeError(f"{values!r:.40} is not a list of values")
    values = np.asarray(values) if isinstance(values, jax.Array) else values
    return pa.array(values, from_pandas=True)


def frame_part(frame: Frame) -> Part:
    import narwhals as nw

    frame = rereadable(frame)
    digests: dict[tuple[int, ...], bytes] = {}
    ready: dict[int, Values | Arrow] = {}  # since each pass would convert a column again

    def read(request: Request) -> RawBatches:
        if not nw.dependencies.is_polars_lazyframe(frame):
            new = [at for at in dict.fromkeys(request.positions) if at not in ready]
            if new:
                columns = _columns(frame, new)
                coded = in_threads(_coded, columns) if len(frame) > PROBED_ROWS else columns
                ready.update(zip(new, coded, strict=True))
            yield from sliced([ready[at] for at in request.positions], len(frame))
            return
        for batch in _run(frame, tuple(request.positions), digests):
            yield from sliced(_columns(batch, range(len(request.positions))), len(batch))

    index = stored_index(frame.schema) if nw.dependencies.is_pyarrow_table(frame) else ()
    return Part("the frame", list(map(str, names_of(frame))), read, first_row=0, unlisted=index)


def _coded(column: Values | Arrow) -> Values | Arrow:
    """Text of few distinct values as codes. Each batch then looks at all of those values."""
    if "string" not in str(getattr(column, "type", "")).partition("<")[0]:
        return column
    if len(as_text(from_arrow(column[:PROBED_ROWS])).distinct) > PROBED_ROWS // 2:
        return column
    text = as_text(from_arrow(column))
    return text if len(text.distinct) <= 2 * PROBED_ROWS else column


def _run(query: Frame, positions: tuple[int, ...], digests: dict[Any, bytes]) -> Iterator[Frame]:
    """Stream a lazy Polars query, and hold it to the same rows every time."""
    import polars as pl

    digest = hashlib.sha256()
    for batch in query.select(pl.nth(positions or [0])).collect_batches(lazy=True):
        # A categorical's codes may change from run to run.
        digest.update(batch.cast({pl.Categorical: pl.String}).hash_rows().to_numpy().tobytes())
        yield batch
    if digests.setdefault(positions, digest.digest()) != digest.digest():
        raise DataError(
            "this fit needs another pass, but the lazy query gave different rows or another "
            "order: collect it first, or seed and sort it"
        )


def stored_index(schema: Arrow) -> list[str]:
    """The columns in which pandas stored its index."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in index if isinstance(name, str)]


# narwhals refuses a repeated name, which pandas and Arrow allow and which may go unused.
def names_of(frame: Frame) -> list[object]:
    import narwhals as nw

    if nw.dependencies.is_pandas_dataframe(frame):
        return list(frame.columns)
    if nw.dependencies.is_pyarrow_table(frame):
        return list(frame.column_names)
    return list(nw.from_native(frame).collect_schema())


def _columns(frame: Frame, positions: Sequence[int]) -> list[Values | Arrow]:
    import narwhals as nw
    import pyarrow as pa

    if nw.dependencies.is_pandas_dataframe(frame):
        return [as_column(frame.iloc[:, i]) for i in positions]
    if nw.dependencies.is_pyarrow_table(frame):
        return [frame.column(i) for i in positions]
    chosen = nw.from_native(frame, eager_only=True)[:, list(positions)]
    # Arrow has no integers of 128 bits, but it has decimals that are as wide.
    wide = [name for name, dtype in chosen.schema.items() if dtype in (nw.Int128, nw.UInt128)]
    table = chosen.with_columns(chosen[name].cast(nw.String) for name in wide).to_arrow()
    return [table[n].cast(pa.decimal256(40)) if n in wide else table[n] for n in chosen.columns]


def as_column(series: Any) -> Values | Arrow:
    """A pandas series or a NumPy vector as something that slices, uncopied if it is numeric."""
    if str(series.dtype).startswith("Sparse"):
        series = series.sparse.to_dense()
    elif str(series.dtype) == "category" and _are_objects(series.dtype.categories):
        series = series.map(str, na_action="ignore").astype("category")
    masked = np.ma.isMaskedArray(series)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind not in "OUST" and not masked:
        return np.asarray(series)
    import pyarrow as pa

    try:
        return pa.array(
            series.astype(str) if series.dtype.kind == "S" else series, from_pandas=True
        )
    except (pa.ArrowException, TypeError, OverflowError):  # such as a word among numbers
        return Text.of(map(as_cell, series))


def _are_objects(categories: Any) -> bool:
    """Such as the intervals of `pd.cut`."""
    return bool(categories.dtype.kind == "O" and categories.inferred_type != "string")


def named_columns(values: Any, default: str) -> list[tuple[str, Values | Arrow]]:
    """The columns of an array, series or frame that gives values for each row of a table."""
    import narwhals as nw
    import pyarrow as pa

    if is_frame(values):
        frame = rereadable(values)
        frame = frame.collect() if nw.dependencies.is_polars_lazyframe(frame) else frame
        names = list(map(str, names_of(frame)))
        return list(zip(names, _columns(frame, range(len(names))), strict=True))
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return [(default, values)]
    if nw.dependencies.is_into_series(values):
        name = default if values.name in (None, "") else str(values.name)
        native = nw.from_native(values, series_only=True).to_frame().to_native()
        return [(name, _columns(native, [0])[0])]
    array = np.asanyarray(from_dlpack(values, default))
    if array.ndim not in (1, 2):
        raise DataError(
            f"{default} must be a column name or have a value for each row, "
            f"but its shape is {array.shape}"
        )
    if array.ndim == 1:
        return [(default, as_column(array))]
    array = array.view(np.ndarray) if isinstance(array, np.matrix) else array
    return [(f"{default}{i}", as_column(column)) for i, column in enumerate(array.T)]


def check_indexes(X: object, **beside: object) -> None:
    """Values are matched to rows by position, so refuse any that pandas would match otherwise."""
    ours: Any = getattr(X, "index", None)
    for role, values in beside.items():
        theirs: Any = getattr(values, "index", None)
        comparable = hasattr(ours, "isin") and hasattr(theirs, "isin")
        if not comparable or ours.nlevels != theirs.nlevels or len(ours) != len(theirs):
            continue
        if not ours.equals(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise DataError(
                f"{role} has the index labels of X in another order: use .reindex(X.index) to "
                "match by label, or .to_numpy() to match by position"
            )

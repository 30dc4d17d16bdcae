"""A stretch of one column, from NumPy, Arrow or text, as numbers, dates or levels.

Text is interpreted once for each distinct cell. Arrow's buffers are read directly, because its
own conversions import pandas.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from gdjax.arrays import Loose as Array
from gdjax.io import cells
from gdjax.io.cells import Spelling

Kind: TypeAlias = Literal["number", "boolean", "date", "category"]
NO_LEVEL, UNSEEN = -1, -2
_WITH_UNIT = re.compile(r"[-+]?[\d.,]+\s*[^\d\s]{1,8}[23]?")


class BadCell(Exception):
    """Raised with a row of the stretch and its problem; the caller knows the file and column."""


@dataclass(frozen=True)
class Text:
    """Cells as `distinct[codes]`, with "" for a null."""

    distinct: list[str]
    codes: Array
    # In a "file" everything is text, so "NA" is a missing value. A typed source has real nulls,
    # and stores a column as "text" or declares it a "category".
    origin: Literal["file", "text", "category"]
    spelling: Spelling = field(default_factory=Spelling)

    @classmethod
    def of(cls, column: Iterable[str], spelling: Spelling) -> "Text":
        seen: dict[str, int] = {}
        codes = np.array([seen.setdefault(cell, len(seen)) for cell in column], np.intp)
        return cls(list(seen), codes, "file", spelling)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Text":
        return replace(self, codes=self.codes[rows])

    def map(self, meaning: Callable[[str, Spelling], float]) -> Array:
        """Each row's meaning, where `meaning` raises ValueError for a cell that has none."""
        meanings = np.empty(len(self.distinct))
        for code, cell in enumerate(self.distinct):
            try:
                meanings[code] = meaning(cell, self.spelling)
            except ValueError as error:
                if len(rows := np.flatnonzero(self.codes == code)):
                    raise BadCell(rows[0], f"{cell[:80]!r} {error}") from None
        return meanings[self.codes]


Values: TypeAlias = Text | np.ndarray[Any, Any]


def from_arrow(array: Any) -> Values:
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    stored, types = array.type, pa.types
    if types.is_dictionary(stored):
        words = as_text(from_arrow(array.dictionary))
        codes = _buffer(array, stored.index_type.to_pandas_dtype())
        lookup = np.concatenate([words.codes, [len(words.distinct)]])
        if array.null_count:
            codes = np.where(_bits(array, 0), codes.astype(np.intp), -1)
        return Text([*words.distinct, ""], lookup[codes], "category")
    if types.is_string(stored) or types.is_large_string(stored) or types.is_string_view(stored):
        coded = array.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
        distinct = [cell or "" for cell in coded.dictionary.to_pylist()]
        return Text(distinct, _buffer(coded, np.int32), "text")
    if types.is_decimal(stored):
        return _digits(array)
    if types.is_null(stored):
        return np.full(len(array), np.nan)
    if types.is_boolean(stored):
        values = _bits(array, 1)
    elif types.is_date32(stored):
        values = _buffer(array, np.int32).astype("M8[D]")
    elif types.is_timestamp(stored) or types.is_date64(stored):
        values = _buffer(array, f"M8[{getattr(stored, 'unit', 'ms')}]")
    elif types.is_integer(stored) or types.is_floating(stored):
        values = _buffer(array, stored.to_pandas_dtype())
    else:
        raise BadCell(0, _unusable(stored))
    if not array.null_count:
        return values
    if _may_round(values):
        return _digits(array)
    nothing = np.array("NaT", values.dtype) if values.dtype.kind == "M" else np.nan
    return np.where(_bits(array, 0), values, nothing)


def _digits(array: Any) -> Text:
    """Numbers as text, where float64 may not hold them."""
    return Text.of(("" if value is None else str(value) for value in array.to_pylist()), Spelling())


def _buffer(array: Any, dtype: Any) -> np.ndarray[Any, Any]:
    return np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[
        array.offset :
    ]


def _bits(array: Any, buffer: int) -> np.ndarray[Any, Any]:
    """A bitmap: buffer 0 marks the rows that are not null, and buffer 1 holds booleans."""
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[first:]
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def _may_round(values: Array) -> bool:
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return False
    return bool(values.max(initial=0) > 2**53 or values.min(initial=0) < -(2**53))


def _unusable(stored: object) -> str:
    return f"values of type {stored} cannot be used: convert them, or leave the column out"


def as_text(values: Values) -> Text:
    if isinstance(values, Text):
        return values
    distinct, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "M":
        words = np.datetime_as_string(distinct, "auto").tolist()
    elif values.dtype.kind == "f":
        words = [cells.shortest(str(value), Spelling()) for value in distinct]
    else:
        words = [str(value).lower() for value in distinct.tolist()]
    return Text(["" if word in ("nan", "NaT") else word for word in words], codes, "category")


def as_numbers(values: Values) -> Array:
    """Real values that float64 holds exactly, with NaN where there is none."""
    if isinstance(values, Text):
        if _are_booleans(values.distinct):
            return values.map(lambda cell, _: cells.BOOLEANS.get(cell.strip().lower(), np.nan))
        return values.map(cells.number)
    if values.dtype.kind not in "biuf":
        raise BadCell(0, f"numbers are needed here, not values of type {values.dtype}")
    return as_numbers(as_text(values)) if _may_round(values) else values


def _are_booleans(distinct: list[str]) -> bool:
    return all(cell.strip().lower() in cells.BOOLEANS or cells.is_blank(cell) for cell in distinct)


def as_days(values: Values) -> Array:
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return (values - np.datetime64(0, "D")) / np.timedelta64(1, "s") / 86400
    return as_text(values).map(cells.days)


def as_labels(values: Values) -> Text:
    text = as_text(values)
    return replace(text, distinct=[cells.label(cell) for cell in text.distinct])


def is_level(label: str, text: Text) -> bool:
    return label not in cells.MISSING if text.origin == "file" else label != ""


def as_codes(values: Values, levels: Mapping[str, int]) -> Array:
    """Each row's position among the levels, or else NO_LEVEL or UNSEEN."""
    text = as_labels(values)

    def code(label: str) -> int:
        if label in levels:
            return levels[label]
        if not is_level(label, text):
            return NO_LEVEL
        return levels.get(cells.shortest(label, text.spelling), UNSEEN)

    return np.array([code(label) for label in text.distinct], np.intp)[text.codes]


def kind_of(values: Values) -> Kind | None:
    """What a column holds, or None if this stretch has no value to tell by.

    Text that is half numbers, by rows or by distinct cells, is numeric: its words are errors.
    """
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biufM":
            raise BadCell(0, _unusable(values.dtype))
        if np.isnan(values).all():
            return None
        return (
            "date" if values.dtype.kind == "M" else "boolean" if values.dtype == bool else "number"
        )
    text = as_labels(values)
    rows = np.bincount(text.codes, minlength=len(text.distinct)).tolist()
    present = [(cell, count) for cell, count in zip(text.distinct, rows, strict=True) if count]
    if not any(is_level(cell, text) for cell, _ in present):
        return None
    words = [(cell, count) for cell, count in present if not cells.is_blank(cell)][:2000]
    if text.origin == "category" or not words:
        return "category"
    if text.origin == "text" and all(cell.isdigit() for cell, _ in present if cell):
        return "category"  # codes, which were stored as text on purpose
    if _are_booleans([cell for cell, _ in words]):
        return "boolean"

    def mostly(test: Callable[[str], object]) -> bool:
        passed = [bool(test(cell)) for cell, _ in words]
        by_rows = np.average(passed, weights=[count for _, count in words])
        return bool(max(np.mean(passed), by_rows) >= 0.5)

    if mostly(lambda cell: cells.is_date(cell, text.spelling)):
        return "date"
    if mostly(cells.NUMBER_LIKE.fullmatch):
        return "number"
    return "number" if len(words) > 10 and mostly(_WITH_UNIT.fullmatch) else "category"

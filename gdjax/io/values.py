"""A batch of one column, from NumPy, Arrow or text, as numbers, days or levels.

Text is interpreted once for each distinct cell. Arrow's buffers are read directly, because its
own conversions import pandas.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gdjax.arrays import Bools, Floats, Ints
from gdjax.data.block import Kind
from gdjax.io import cells

Arrow: TypeAlias = Any  # an array of PyArrow's, which has no types
NO_LEVEL, UNSEEN = -1, -2
JUDGED_CELLS = 2000  # distinct cells, which are enough to tell what a column holds
_AMOUNT = re.compile(r"[-+]?[\d.,]++(?![-+]|(?:st|nd|rd|th)$)(\s*[^\d\s]{1,8}[23]?)")


class BadCell(Exception):
    """Raised with a row of the batch and its problem; the caller knows the file and column."""


@dataclass(frozen=True)
class Text:
    """Cells as `distinct[codes]`, with "" for a null."""

    distinct: list[str]
    codes: NDArray[np.integer[Any]]
    # In a "file" everything is text, so "NA" is a missing value. A typed source has real nulls,
    # and stores a column as "text" or declares it a "category", which may be "ordered".
    origin: Literal["file", "text", "category", "ordered"] = "file"
    floats: Mapping[int, float] = field(default_factory=dict)  # cells stored as such, by code

    @classmethod
    def of(cls, column: Iterable[str | float]) -> "Text":
        seen: dict[str | float, int] = {}
        codes = np.array([seen.setdefault(cell, len(seen)) for cell in column], np.intp)
        floats = {code: cell for cell, code in seen.items() if not isinstance(cell, str)}
        return cls(list(map(spelt, seen)), codes, "file", floats)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Text":
        return replace(self, codes=self.codes[rows])

    def written(self) -> Iterator[str]:
        """The distinct cells that have a value and were stored as text."""
        for code, cell in enumerate(self.distinct):
            if code not in self.floats and not cells.is_blank(cell):
                yield cell.strip()

    def map(self, meaning: Callable[[str], float], known: Mapping[int, float] = {}) -> Floats:
        """Each row's meaning, where `meaning` raises ValueError for a cell that has none."""
        meanings = np.empty(len(self.distinct))
        for code, cell in enumerate(self.distinct):
            try:
                meanings[code] = known[code] if code in known else meaning(cell)
            except ValueError as error:
                if len(rows := np.flatnonzero(self.codes == code)):
                    raise BadCell(rows[0], f"{cell[:80]!r} {error}") from None
        return np.asarray(meanings[self.codes])


Values: TypeAlias = Text | NDArray[Any]


def as_cell(value: object) -> str | float:
    """A value from a column of mixed types. A float stays one, so no decimal mark can alter it."""
    if isinstance(value, float) and np.isfinite(value):
        return float(value)
    return "" if value is None else str(value).strip()


def spelt(cell: str | float) -> str:
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")


def from_arrow(array: Arrow) -> Values:
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    stored, types = array.type, pa.types
    if types.is_dictionary(stored):
        words = as_text(from_arrow(array.dictionary))
        codes = _buffer(array, str(stored.index_type))
        if array.null_count:
            codes = np.where(_bits(array, 0), codes.astype(np.intp), len(words))
        distinct = [words.distinct[code] for code in words.codes.tolist()]
        return Text([*distinct, ""], codes, "ordered" if stored.ordered else "category")
    if types.is_string(stored) or types.is_large_string(stored) or types.is_string_view(stored):
        coded = array.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
        distinct = [cell or "" for cell in coded.dictionary.to_pylist()]
        return Text(distinct, _buffer(coded, np.int32), "text")
    if types.is_null(stored):
        return np.full(len(array), np.nan)
    if types.is_decimal(stored):  # Arrow rounds correctly from text, but not from a decimal
        values = _buffer(array.cast(pa.string()).cast(pa.float64()), np.float64)
    elif types.is_boolean(stored):
        values = _bits(array, 1)
    elif types.is_date32(stored):
        values = _buffer(array, np.int32).astype("M8[D]")
    elif types.is_timestamp(stored) or types.is_date64(stored):
        values = _buffer(array, f"M8[{getattr(stored, 'unit', 'ms')}]")
    elif types.is_duration(stored) or types.is_time(stored):
        values = _buffer(array, f"i{stored.byte_width}").astype(f"m8[{stored.unit}]")
    elif types.is_integer(stored) or types.is_floating(stored):
        values = _buffer(
            array, str(stored) if types.is_integer(stored) else f"f{stored.byte_width}"
        )
    else:
        raise BadCell(0, _unusable(stored))
    whole = stored.scale == 0 if types.is_decimal(stored) else types.is_integer(stored)
    if whole and (array.null_count or values.dtype.kind == "f") and is_large(values):
        return Text.of(map(as_cell, array.to_pylist()))  # as digits, which float64 may not hold
    if not array.null_count:
        return values
    nothing = np.array("NaT", values.dtype) if values.dtype.kind in "mM" else np.nan
    return np.where(_bits(array, 0), values, nothing)


def _buffer(array: Arrow, dtype: DTypeLike) -> NDArray[Any]:
    values = np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))
    return values[array.offset :]


def _bits(array: Arrow, buffer: int) -> Bools:
    """A bitmap: buffer 0 marks the rows that are not null, and buffer 1 holds booleans."""
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[first:]
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def is_large(values: NDArray[Any]) -> bool:
    """Whether a whole number among these may be one that float64 rounds."""
    if values.dtype.kind not in "iuf" or values.itemsize < 8:
        return False
    low, high = np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)
    return bool(low <= -cells.EXACT_INTEGERS or high >= cells.EXACT_INTEGERS)


def _unusable(stored: object) -> str:
    return f"values of type {stored} cannot be used: convert them, or leave the column out"


def as_text(values: Values) -> Text:
    if isinstance(values, Text):
        return values
    distinct, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "M":
        words = np.datetime_as_string(distinct, "auto").tolist()
    elif values.dtype.kind == "f":
        words = [cells.by_value(str(value)) for value in distinct]
    else:
        distinct = distinct.astype("m8[us]") if values.dtype.kind == "m" else distinct
        words = [str(value).lower() for value in distinct.tolist()]
    return Text(["" if w in ("nan", "NaT", "none") else w for w in words], codes, "category")


def as_numbers(values: Values, decimal: Callable[[], str | None]) -> NDArray[Any]:
    """Real values that float64 holds exactly, with NaN where there is none."""
    if not isinstance(values, Text):
        if values.dtype.kind not in "biuf":
            raise BadCell(0, f"numbers are needed here, not values of type {values.dtype}")
        if values.dtype.kind == "f" or not is_large(values):
            return values
    text = as_text(values)
    if not text.floats and all(cell.lower() in cells.BOOLEANS for cell in text.written()):
        return text.map(lambda cell: cells.BOOLEANS.get(cell.strip().lower(), np.nan))
    mark = decimal() if any(map(cells.has_mark, text.written())) else "."
    currency = cells.CURRENCY.search("".join(text.distinct))

    def number(cell: str) -> float:
        if currency and cells.CURRENCY.findall(cell) not in ([], [currency[1]]):
            raise ValueError(f"is not in {currency[1]}, as the amounts above it are")
        return cells.number(cell, mark)

    return text.map(number, text.floats)


def as_dates(values: Values, date_format: Callable[[], str | None]) -> Floats:
    """In days since 1970-01-01."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return as_durations(values - np.datetime64(0, "D"))
    text = as_text(values)
    form = date_format() if any(text.written()) else None
    return text.map(lambda cell: cells.days(cell, form))


def as_durations(values: Values) -> Floats:
    """In days."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s") / cells.SECONDS_IN_A_DAY)
    return as_text(values).map(cells.duration)


def as_labels(values: Values) -> Text:
    text = as_text(values)
    return replace(text, distinct=[cells.label(cell) for cell in text.distinct])


def is_level(label: str, text: Text) -> bool:
    return label not in cells.MISSING if text.origin == "file" else label != ""


def coder(levels: Sequence[str]) -> Callable[[Values], Ints]:
    """A function that gives each row's position among the levels, or else NO_LEVEL or UNSEEN."""
    # 1.5 is the level 1.50, unless two levels with one value show that they are codes.
    distinct_values = len(set(map(cells.by_value, levels))) == len(levels)
    key = cells.by_value if distinct_values else cells.as_level
    exact = {level: i for i, level in enumerate(levels)}
    similar = {key(level): i for level, i in exact.items()}

    def code(label: str, text: Text) -> int:
        if label in exact:
            return exact[label]
        spaced = cells.plain_spaces(label)
        return similar.get(key(spaced), UNSEEN) if is_level(label, text) else NO_LEVEL

    def codes(values: Values) -> Ints:
        text = as_labels(values)
        return np.asarray(np.array([code(label, text) for label in text.distinct])[text.codes])

    return codes


def kind_of(values: Values, date_format: str | None = None) -> Kind | None:
    """What a column holds, or None if this batch has no value to tell by.

    Text that is half numbers, by rows or by distinct cells, is numeric: its words are errors.
    """
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biufmM":
            raise BadCell(0, _unusable(values.dtype))
        kinds: dict[str, Kind] = {"b": "boolean", "M": "date", "m": "duration"}
        return None if np.isnan(values).all() else kinds.get(values.dtype.kind, "number")
    text = as_labels(values)
    rows = np.bincount(text.codes.astype(np.intp), minlength=len(text.distinct)).tolist()
    present = [(cell, count) for cell, count in zip(text.distinct, rows, strict=True) if count]
    if not any(is_level(cell, text) and cell != "." for cell, _ in present):
        return None
    words = [(cell, count) for cell, count in present if not cells.is_blank(cell)][:JUDGED_CELLS]
    if text.origin in ("category", "ordered") or not words:
        return "category"
    if text.origin == "text" and all(cell.isdigit() for cell, _ in present if cell):
        return "category"  # codes, which were stored as text on purpose
    if all(cell.lower() in cells.BOOLEANS for cell, _ in words):
        return "boolean"

    def mostly(test: Callable[[str], object]) -> bool:
        passed = [bool(test(cell)) for cell, _ in words]
        by_rows = np.average(passed, weights=[count for _, count in words])
        return bool(max(np.mean(passed), by_rows) >= 0.5)

    if mostly(lambda cell: cells.DATE_LIKE.fullmatch(cell) or cells.in_format(cell, date_format)):
        return "date"
    if mostly(cells.DURATION.fullmatch):
        return "duration"
    # Amounts such as 2 kg or 2kg are numbers, and so errors. A few codes such as 1A, 2B are not.
    units = {amount[1] for cell, _ in words if (amount := _AMOUNT.fullmatch(cell))}
    codes = (
        len(words) <= 10
        and len(units) > 1
        and all(unit.isalpha() and unit.isupper() for unit in units)
    )
    numeric = mostly(cells.NUMBER_LIKE.fullmatch) or (mostly(_AMOUNT.fullmatch) and not codes)
    return "number" if numeric else "category"

"""Where the table lies among the first rows of a text file or sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from gdjax.errors import DataError
from gdjax.io.cells import SHEET_ERROR, is_blank, is_value
from gdjax.io.file import File

Row: TypeAlias = list[str]  # stripped cells

HEAD_ROWS = 200  # from which the layout is worked out
FOOTER_ROWS = 10  # in which totals are looked for
_SUBTOTAL = re.compile(r"sub-?totals?\b", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?\b.*|(sum|mean|average|median|count):?", re.IGNORECASE)


class Layout(NamedTuple):
    start: int  # the index of the first row of data
    names: list[str]  # one for each field; "" for an empty column with no name
    numbered: bool  # no header row was found

    @property
    def width(self) -> int:
        """The number of fields, not counting those that trailing separators make."""
        return len(trimmed(self.names))


def trimmed(row: Sequence[str]) -> Row:
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return list(row[:end])


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of fields. Of equally common ones the widest, since titles are short."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_layout(rows: Sequence[Row], file: File, label: str, comment: Sequence[str] = ()) -> Layout:
    """Find the header and the start of the data. `comment` is the last comment above `rows`."""
    width = usual_width(rows)
    if not width:
        raise DataError(f"{label} is empty")
    header = None if file.header is False else _find_header(rows, width, file, label)
    start = 0 if header is None else header + 1
    if header is None and file.skip is None:
        start = next((i for i, row in enumerate(rows) if not _is_title(row, width)), 0)
    names = None if header is None else rows[header]
    if header is None and file.header is not False:
        first = trimmed(rows[start])
        if len(trimmed(comment)) == len(first) and not all(map(is_value, trimmed(comment))):
            names = list(comment)  # as np.savetxt writes them
        elif problem := ragged(rows[start], _filled_width(rows, width)):
            raise DataError(f"{label}, first row: {problem}")
        elif file.header or _counts_columns(rows[start:], label):
            header, names, start = start, rows[start], start + 1

    body = [row for row in rows[start:] if len(row) == width]
    if names is None:
        names = [str(i) for i in range(_filled_width(body, width))]
    named = len(trimmed(names))
    names = names[:named] + [""] * (width - named)
    for i in range(width):
        filled = [row[i] for row in body if row[i]]
        # A few values beyond the last name have spilled out of their rows: they are no column.
        spilled = i >= named and 2 * len(filled) < len(body) and all(map(is_value, filled))
        if filled and not names[i] and not spilled:
            names[i] = f"Unnamed: {i}"
    return Layout(start, names, header is None)


def _filled_width(rows: Sequence[Row], width: int) -> int:
    """The usual width, less the fields that are empty at the end of every such row."""
    return max((len(trimmed(row)) for row in rows if len(row) == width), default=0)


def _is_title(row: Row, width: int) -> bool:
    filled = [cell for cell in row if cell]
    if len(filled) != 1 or width == 1:
        return not filled
    return not (is_value(filled[0]) or is_blank(filled[0]))


def _words_and_values(cells: Iterable[str]) -> tuple[int, int]:
    looks = [
        is_value(cell) for cell in cells if not (is_blank(cell) or SHEET_ERROR.fullmatch(cell))
    ]
    return looks.count(False), looks.count(True)


def numeric_columns(rows: Sequence[Row]) -> list[int]:
    """The columns that mostly hold numbers or times, judged well below any titles and names."""
    numeric = []
    for i, column in enumerate(zip(*rows[len(rows) // 2 :][-20:], strict=False)):
        words, values = _words_and_values(column)
        if values and values >= words:
            numeric.append(i)
    return numeric


def _find_header(rows: Sequence[Row], width: int, file: File, label: str) -> int | None:
    """The index of the row that has words above the columns of numbers and dates."""
    full = [row for row in rows if len(row) == width and any(row)]
    numeric = numeric_columns(full)

    def count(row: Row) -> tuple[int, int]:
        return _words_and_values(row[i] for i in numeric if i < len(row))

    needed = _filled_width(full, width)
    candidates: list[int] = []
    for i, row in enumerate(rows):
        words, values = count(row)
        if values and not words and len(row) == width:
            break
        # A title is alone at the start of its row. A lone name follows an unnamed index.
        if len(row) >= needed and any(row) and not (row[0] and _is_title(row, needed)):
            if not numeric:
                return i
            if words and not values and not any(rows[i - 1]):
                candidates.clear()  # what lay above the gap was a preamble
            if words or (numeric == [0] and not row[0]):
                candidates.append(i)
        if file.skip is not None and any(row):
            break
    if not candidates:
        return None
    # A row of groups above the names has gaps, and a row of data with a stray word has values.
    header = min(candidates, key=lambda i: (count(rows[i])[1] > 0, rows[i][1:width].count("")))

    for row in rows[:header]:
        if len(trimmed(row)) > 1 and all(is_value(cell) or is_blank(cell) for cell in row):
            raise DataError(
                f"{label} has values ({_shown(row)}) above what looks like its header "
                f"({_shown(rows[header])}): set the option skip to the number of lines above "
                "the table"
            )
    if (below := header + 1) in candidates and not count(rows[below])[1]:
        raise DataError(
            f"{label} has two rows of words above its numbers ({_shown(rows[header])} and "
            f"{_shown(rows[below])}): set the option skip to the number of lines above the names, "
            "and delete any row of units"
        )
    words, values = count(rows[header])
    numbers = [cell for cell in rows[header] if is_value(cell)]
    in_order = all(map(str.isdecimal, numbers)) and numbers == sorted(set(numbers), key=int)
    if values >= words and values and not in_order and not file.header:
        raise _header_or_data(rows[header], label)
    return header


def _counts_columns(rows: Sequence[Row], label: str) -> bool:
    """Whether the first row is the header 0, 1, … that pandas writes for unnamed columns."""
    first, *rest = [row for row in rows if any(row)]
    numbers = first if first[0] else first[1:]
    if len(first) < 2 or numbers != [str(i) for i in range(len(numbers))] or not rest:
        return False
    fractions = [any("." in row[i] for row in rest if i < len(row)) for i in range(len(first))]
    if not first[0] or all(fractions):
        return True
    if len(first) == 2 and rest[0][0] == "1":  # x counts up from 0
        return False
    raise _header_or_data(first, label)


def _header_or_data(row: Row, label: str) -> DataError:
    return DataError(
        f"{label}: the first row ({_shown(row)}) could be names or data: "
        "set the option header to true or false"
    )


def _shown(row: Row) -> str:
    return repr(" | ".join(trimmed(row))[:80])


def refuse_totals(rows: Sequence[Row], label: str) -> None:
    """Refuse a table that ends with rows which each have a label of their own, one like Total."""
    rows = [row for row in rows if any(row)]
    labels = [next(filter(None, row)) for row in rows]
    for row in (row for row, first in zip(rows, labels, strict=True) if _SUBTOTAL.match(first)):
        raise DataError(
            f"{label}: the row {_shown(row)} looks like totals: delete all such rows, or set the "
            "option footer to 0 to keep them"
        )
    footer = 0
    for count, first in enumerate(labels[:1:-1][:FOOTER_ROWS], 1):
        if labels.count(first) > 1:
            break
        if _TOTAL.fullmatch(first):
            footer = count
    if footer:
        raise DataError(
            f"{label}: the row {_shown(rows[-footer])} looks like totals: set the option footer "
            f"to {footer} to end the table above it, or to 0 to keep it"
        )


def ragged(row: Row, width: int) -> str | None:
    """What is wrong with a row's number of fields, if anything."""
    if len(row) >= width >= len(trimmed(row)):
        return None
    return (
        f"{_shown(row)} has {len(row)} fields where the table has {width}. If the file is "
        "whole, the options separator, skip and footer say where the table lies"
    )

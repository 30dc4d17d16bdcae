"""Split a chunk of delimited or aligned text into columns.

Arrow parses a chunk if it can. One that it cannot take as it stands (comments, a fault to be
named) is split in Python. So is a small file, which is then read in less time than it takes to
import Arrow.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gdjax.errors import DataError
from gdjax.io import cells
from gdjax.io.layout import Layout, Row, ragged
from gdjax.io.parts import RawBatch, Request
from gdjax.io.text.chunks import Chunk, count
from gdjax.io.values import BadCell, Text, Values, from_arrow, is_large

ALIGNED = " "  # the separator that stands for any run of spaces and tabs
_MARKED = re.compile(rb"[\r\n][ \t]*(%|#(?!N/A))")
_ISO_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?"
_LONG_INTEGER = re.compile(rb"(?<![\d.])\d{16,20}(?![\d.eE])")
_NULLS = [
    space + cell for cell in cells.MISSING | cells.NO_NUMBER | {"None"} for space in ("", " ")
]


@cache
def _field(separator: str) -> re.Pattern[str]:
    """A separator and the field after it: quoted text, its closing quote, and unquoted text."""
    marks = r" \t" if separator == ALIGNED else re.escape(separator)
    before = f"[{marks}]+" if separator == ALIGNED else marks
    return re.compile(rf'{before}(?: *"((?:[^"]++|"")*+)("|\Z))?([^{marks}\r\n]*)')


def split(line: str, separator: str, more: Iterable[str] = (), strict: bool = False) -> Row:
    """The fields of the row that starts on `line`. A quoted line break draws on `more`.

    The csv module would do, but for a limit on a field's length that the whole process shares.
    """
    if '"' not in line:
        return line.split() if separator == ALIGNED else line.rstrip("\r\n").split(separator)

    def fields(text: str) -> list[tuple[str, str, str]]:
        return _field(separator).findall(separator + text)

    def is_open(found: list[tuple[str, str, str]]) -> bool:
        return bool(found[-1][0]) and not found[-1][1]

    found = fields(line.strip() + "\n" if separator == ALIGNED else line)
    if is_open(found):
        lines = [line]
        for following in more:
            lines.append(following)
            if not is_open(fields('"' + following)):
                break
        found = fields("".join(lines))
        # A stray quote would swallow rows, up to the end or to the next field that is quoted.
        if strict and any(text and (rest.strip() or not closed) for text, closed, rest in found):
            raise DataError(f"the quotes in {line[:80]!r} do not pair up")
    return [text.replace('""', '"') + rest for text, _, rest in found]


def is_marked(line: str, separator: str) -> bool:
    """Whether a line starts as a comment does."""
    return line.lstrip(" \t".replace(separator, " ")).startswith(("#", "%"))


def unmarked(text: str) -> str:
    return text.strip().lstrip("#% ")


def likely_type(column: Sequence[str], date_format: str | None) -> str:
    """How Arrow should parse a column that starts with these cells. A miss only costs time."""
    present = [cell for cell in column if not cells.is_blank(cell)][:20]
    if any(cells.in_format(cell, date_format) for cell in present):
        return "text"
    if all(cells.NUMBER.fullmatch(cell.replace(",", ".")) for cell in present):
        return "number"
    if all(re.fullmatch(_ISO_TIME, cell) for cell in present):
        return "time"
    zoned = all(re.fullmatch(_ISO_TIME + r"(Z|[-+]\d\d:?\d\d)", cell) for cell in present)
    return "utc" if zoned else "text"


@dataclass(frozen=True)
class Parser:
    separator: str
    layout: Layout
    types: Sequence[str] | None  # the likely type of each column, or None to do without Arrow
    numeric: Collection[int]  # the columns that hold numbers or times in the first rows
    labels: Collection[str]  # the first cells of those rows

    def parse(self, chunk: Chunk, request: Request) -> RawBatch:
        if self.types and (text := self._for_arrow(chunk.text)):
            types = {i: self.types[i] for i in request.positions}
            types |= dict.fromkeys(request.as_written, "text")
            mark = request.dialect.reading.decimal
            parsed = self._by_arrow(text, types, mark)
            if not parsed and not mark and "number" in types.values():
                parsed = self._by_arrow(text, types, request.dialect.decimal())
            if parsed := parsed or self._by_arrow(text, dict.fromkeys(types, "text"), None):
                return RawBatch(*parsed, chunk.done)
        rows = list(self.rows(chunk.text))
        columns = [Text.of([row[i] for row in rows]) for i in request.positions]
        return RawBatch(columns, len(rows), chunk.done)

    def is_comment(self, line: str) -> bool:
        """Whether a marked line is a comment, and not a row. One that may be either is refused."""
        row = [cell.strip() for cell in split(line, self.separator)]
        if ragged(row, self.layout.width):
            return True
        rest = unmarked(row[0])
        apart = not rest or row[0][-len(rest) - 1] == " "
        others = [row[i] for i in self.numeric if i and not cells.is_blank(row[i])]
        if apart and others and not any(map(cells.is_value, others)):
            return True  # prose that happens to have as many fields
        if cells.SHEET_ERROR.fullmatch(row[0]) and (rest or len(row) > 1):
            return False
        if self.separator == ALIGNED and (apart or 0 in self.numeric):
            return True
        if 0 in self.numeric and (apart or len(row) == 1):
            return True
        if 0 in self.numeric or rest in self.labels or (apart and not cells.is_value(rest)):
            raise DataError(
                f"{line.strip()[:80]!r} could be a row or a comment: delete the line, or put its "
                "first cell in quotes to keep it"
            )
        return False

    def rows(self, text: bytes) -> Iterator[Row]:
        lines = map(bytes.decode, text.splitlines(keepends=True))
        width, at, blanks, ended = self.layout.width, 0, 0, False
        for line in lines:
            try:
                if is_marked(line, self.separator) and self.is_comment(line):
                    # This is how Octave and gnuplot start another table.
                    ended, blanks = ended or (at > 0 and blanks > 1), 0
                    continue
                row = split(line, self.separator, lines, strict=True)
            except DataError as error:
                raise BadCell(at, str(error)) from None
            if len(row) != width:
                if len(row) < 2 and not line.strip():
                    blanks += 1
                    continue
                row = row if "".join(row).strip() else [""] * width
                if problem := ragged(row, width):
                    raise BadCell(at, problem)
            if ended:
                raise BadCell(at, "the file holds two tables, and the second starts here: split it")
            at, blanks = at + 1, 0
            yield row

    def _for_arrow(self, text: bytes) -> bytes | None:
        """The text to give to Arrow, or None if Arrow might read it differently."""
        if b'"' in text and (self.separator == ALIGNED or f'{self.separator} "'.encode() in text):
            return None
        if (b"#" in text or b"%" in text) and _MARKED.search(b"\n" + text):
            return None
        return _squeezed(text) if self.separator == ALIGNED else text

    def _by_arrow(
        self, text: bytes, types: dict[int, str], mark: str | None
    ) -> tuple[list[Values], int] | None:
        """The columns and their length, or None if Arrow cannot read them as these types."""
        import pyarrow as pa
        from pyarrow import csv as arrow

        known = {
            "number": pa.float64(),
            "time": pa.timestamp("us"),
            "utc": pa.timestamp("us", "UTC"),
            "text": pa.dictionary(pa.int32(), pa.string()),
        }
        names = [str(i) for i in range(len(self.layout.names))]
        wanted = {names[i]: known[name] for i, name in types.items()}
        wanted |= dict.fromkeys(names[self.layout.width :], pa.null())
        # In a file of one column, a blank line is how a missing value is written.
        skip_blanks = len(names) > 1 or self.separator == ALIGNED
        try:
            table = arrow.read_csv(
                pa.BufferReader(text),
                arrow.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
                arrow.ParseOptions(delimiter=self.separator, ignore_empty_lines=skip_blanks),
                arrow.ConvertOptions(
                    column_types=wanted,
                    include_columns=list(wanted),
                    null_values=_NULLS,
                    decimal_point=mark or "\x01",  # until it is settled, only whole numbers pass
                ),
            )
        except pa.ArrowInvalid:
            return None
        # Arrow lets a quote that is never closed swallow the rows after it.
        if b'"' in text and (count(text, '"') % 2 or table.num_rows != count(text, "\n")):
            return None
        columns = [from_arrow(table[names[i]]) for i in types]
        for i, values in enumerate(columns):
            if isinstance(values, Text):
                columns[i] = replace(values, origin="file")
            elif is_large(values) and _LONG_INTEGER.search(text):
                return None  # Arrow rounds without a word
        return columns, table.num_rows


def _squeezed(text: bytes) -> bytes:
    """Aligned text with one space between fields and none around them."""
    codes = np.frombuffer(b"\n" + text.replace(b"\t", b" ") + b"\n", np.uint8)
    space, gap = codes == ord(" "), codes <= ord(" ")
    if not (space[1:-1] & (gap[:-2] | gap[2:])).any():
        return text.replace(b"\t", b" ")
    codes = codes[1:][~(space[1:] & gap[:-1])]
    return bytes(codes[:-1][(codes[:-1] != ord(" ")) | (codes[1:] > ord(" "))])

"""Split a chunk of delimited or aligned text into columns.

Arrow parses a chunk if it can. One that it cannot take as it stands (comments, thousands marks,
a fault to be named) goes through Python's csv module. So does a small file, which is then read
in less time than it takes to import Arrow.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from gdjax.io import cells
from gdjax.io.cells import Spelling
from gdjax.io.layout import Layout, Row, ragged
from gdjax.io.parts import Stretch
from gdjax.io.text.chunks import Chunk, count
from gdjax.io.values import BadCell, Text, from_arrow

ALIGNED = " "  # the separator that stands for any run of spaces and tabs
_ISO_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?"
_LONG_INTEGER = re.compile(rb"(?<![\d.])\d{16,20}(?![\d.eE])")
_NULLS = [
    space + cell for cell in cells.MISSING | cells.NO_NUMBER | {"None"} for space in ("", " ")
]


def split(line: str, separator: str, more: Iterable[str] = (), strict: bool = False) -> Row:
    """The fields of the row that starts on `line`. A quoted line break draws on `more`."""
    if '"' not in line:
        return line.split() if separator == ALIGNED else line.rstrip("\r\n").split(separator)
    if separator == ALIGNED:
        line = line.strip().replace("\t", " ") + "\n"
    lines = chain([line], more)
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict))


def is_comment(line: str, separator: str, fields: int, labelled: bool = False) -> bool:
    """Whether a line is a comment, and not a row that starts with a cell like #N/A or #12.

    If the first column holds labels, any full row is data, since "# 12" may be one of them.
    """
    line = line.lstrip(" \t".replace(separator, " "))
    if not line.startswith("#") or line.startswith("#N/A"):
        return False
    spaced = line[1:2] in "# " and not labelled
    return separator == ALIGNED or spaced or len(split(line, separator)) != fields


def likely_type(column: Sequence[str], spelling: Spelling) -> str:
    """How Arrow should parse a column that starts with these cells. A miss only costs time."""
    present = [cell for cell in column if not cells.is_blank(cell)][:20]
    if spelling.date_format and any(cells.is_date(cell, spelling) for cell in present):
        return "text"
    if all(cells.NUMBER.fullmatch(cell.replace(spelling.decimal or ".", ".")) for cell in present):
        return "number"
    if all(re.fullmatch(_ISO_TIME, cell) for cell in present):
        return "time"
    zoned = all(re.fullmatch(_ISO_TIME + r"(Z|[-+]\d\d:?\d\d)", cell) for cell in present)
    return "utc" if zoned else "text"


@dataclass(frozen=True)
class Parser:
    separator: str
    layout: Layout
    spelling: Spelling
    types: Sequence[str] | None  # the likely type of each column, or None to do without Arrow
    labelled: bool  # whether the first of several columns is text

    @property
    def _keeps_blank_lines(self) -> bool:
        """In a file of one column, a blank line is how a missing value is written."""
        return len(self.layout.names) == 1 and self.separator != ALIGNED

    def parse(self, chunk: Chunk, positions: Sequence[int], as_written: Collection[int]) -> Stretch:
        if self.types:
            types = {i: "text" if i in as_written else self.types[i] for i in positions}
            if parsed := self._by_arrow(chunk.text, types):
                return Stretch(*parsed, chunk.done)
        rows = list(self._rows(chunk.text))
        columns = [Text.of([row[i] for row in rows], self.spelling) for i in positions]
        return Stretch(columns, len(rows), chunk.done)

    def _rows(self, text: bytes) -> Iterator[Row]:
        lines = map(bytes.decode, text.splitlines(keepends=True))
        width, fields, at = self.layout.width, len(self.layout.names), 0
        for line in lines:
            if "#" in line and is_comment(line, self.separator, fields, self.labelled):
                continue
            try:
                row = split(line, self.separator, lines, strict=line.count('"') % 2 == 1)
            except csv.Error as error:
                raise BadCell(at, f"the quotes in {line[:80]!r} do not pair up: {error}") from None
            if len(row) != width:
                if len(row) < 2 and not line.strip():
                    continue
                row = row if "".join(row).strip() else [""] * width
                if problem := ragged(row, width):
                    raise BadCell(at, problem)
            at += 1
            yield row

    def _by_arrow(self, text: bytes, types: dict[int, str]) -> tuple[list[Any], int] | None:
        """The columns and their length, or None if Arrow fails or might read them differently."""
        import pyarrow as pa
        from pyarrow import csv as arrow

        quoted = b'"' in text
        if quoted and (self.separator == ALIGNED or f'{self.separator} "'.encode() in text):
            return None
        if self.separator == ALIGNED:
            text = _squeezed(text)
        if b"#" in text and re.search(rb"[\r\n] *#(?!N/A)", b"\n" + text):
            return None
        known = {
            "number": pa.float64(),
            "time": pa.timestamp("us"),
            "utc": pa.timestamp("us", "UTC"),
            "text": pa.dictionary(pa.int32(), pa.string()),
        }
        names = [str(i) for i in range(len(self.layout.names))]
        wanted = {names[i]: known[name] for i, name in types.items()}
        wanted |= dict.fromkeys(names[self.layout.width :], pa.null())
        try:
            table = arrow.read_csv(
                pa.BufferReader(text),
                arrow.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
                arrow.ParseOptions(
                    delimiter=self.separator, ignore_empty_lines=not self._keeps_blank_lines
                ),
                arrow.ConvertOptions(
                    column_types=wanted,
                    include_columns=list(wanted),
                    null_values=_NULLS,
                    decimal_point=self.spelling.decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        # Arrow lets a quote that is never closed swallow the rows after it.
        if quoted and (count(text, '"') % 2 or table.num_rows != count(text, "\n")):
            return None
        columns = [from_arrow(table[names[i]]) for i in types]
        for i, values in enumerate(columns):
            if isinstance(values, Text):
                columns[i] = replace(values, origin="file", spelling=self.spelling)
            elif values.dtype.kind == "f" and _is_large(values) and _LONG_INTEGER.search(text):
                return None  # Arrow rounds without a word
        return columns, table.num_rows


def _is_large(values: Any) -> bool:
    return bool((np.abs(values) >= 2**53).any())


def _squeezed(text: bytes) -> bytes:
    """Aligned text with one space between fields and none around them."""
    codes = np.frombuffer(b"\n" + text.replace(b"\t", b" ") + b"\n", np.uint8)
    space, gap = codes == ord(" "), codes <= ord(" ")
    if not (space[1:-1] & (gap[:-2] | gap[2:])).any():
        return text.replace(b"\t", b" ")
    codes = codes[1:][~(space[1:] & gap[:-1])]
    return bytes(codes[:-1][(codes[:-1] != ord(" ")) | (codes[1:] > ord(" "))])

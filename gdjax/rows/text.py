"""Delimited and aligned text files, cut into chunks of whole rows that are parsed on threads.

Arrow parses a chunk if it can. One that it cannot take as it stands (comments, thousands marks,
a fault to be named) goes through Python's csv module, and so does a small file, which is then
read in less time than it takes to import Arrow.
"""

import bz2
import codecs
import csv
import gzip
import lzma
import os
import re
import zipfile
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from gdjax.errors import DataError
from gdjax.rows import cells
from gdjax.rows.ahead import ahead
from gdjax.rows.cells import Spelling
from gdjax.rows.file import File
from gdjax.rows.layout import (
    SAMPLE_ROWS,
    Layout,
    Row,
    find_decimal,
    find_layout,
    ragged,
    refuse_totals,
    usual_width,
)
from gdjax.rows.parts import PIECE_CELLS, Part, Stretch, Stretches
from gdjax.rows.values import BadCell, Text, from_arrow

SMALL_BYTES = 2**17
_HEAD_BYTES = 2**19
_LONGEST_ROW = 2**26
_UNPACK: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ISO_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?"


def _chunks(path: str, encoding: str, size: int) -> Generator[tuple[bytes, float], None, None]:
    """Whole rows in UTF-8, and the share of the file read, which is 1 for the last chunk only."""
    with ExitStack() as stack:
        stream: Any = stack.enter_context(open(path, "rb"))
        raw, total = stream, os.path.getsize(path)
        suffix = os.path.splitext(path)[1].lower()
        if suffix in _UNPACK:
            stream = stack.enter_context(_UNPACK[suffix](raw))
        elif suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(raw))
            members = [n for n in archive.namelist() if not re.search("^__MACOSX/|/$", n)]
            if len(members) != 1:
                raise DataError(f"{path} holds {len(members)} files, not one: unpack it")
            stream = stack.enter_context(archive.open(members[0]))
        blocks = iter(lambda: stream.read(size), b"")
        if codecs.lookup(encoding).name != "utf-8":
            blocks = codecs.iterencode(codecs.iterdecode(blocks, encoding), "utf-8")

        # Two blocks are held back, so that the last chunk is long enough to hold any footer.
        rest, held = b"", [next(blocks, b"").removeprefix(codecs.BOM_UTF8), next(blocks, b"")]
        for block in blocks:
            data, held = held[0], [held[1], block]
            cut = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
            chunk = b"".join([rest, memoryview(data)[:cut]])
            if cut and not (b'"' in chunk and _ends_in_quotes(chunk)):
                yield chunk, raw.tell() / (total + 1)
                rest = data[cut:]
            elif len(rest := rest + data) > _LONGEST_ROW:
                raise DataError(f"{path} has a row of over 64 MiB, or a quote that never closes")
        yield b"".join([rest, *held]), 1.0


def _count(chunk: bytes, byte: bytes) -> int:
    # Unlike bytes.count, this lets other threads run.
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(byte)))


def _ends_in_quotes(chunk: bytes) -> bool:
    """Whether a quoted field is still open. A quote inside a word, as in 5" disk, opens none."""
    if _count(chunk, b'"') % 2 == 0:
        return False
    return b"\0" in re.sub(rb'(?<![^\s,;|])"(?:[^"]|"")*+("?)', _mark_open, chunk)[-1:]


def _mark_open(field: re.Match[bytes]) -> bytes:
    return b"" if field[1] else b"\0"


def _split(line: str, more: Iterable[str], separator: str, strict: bool = False) -> Row:
    """The fields of the row that starts on `line`. A quoted line break draws on `more`."""
    if '"' not in line:
        return line.split() if separator == " " else line.rstrip("\r\n").split(separator)
    lines = chain([line.strip().replace("\t", " ") + "\n" if separator == " " else line], more)
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict))


def _is_comment(line: str, separator: str, width: int) -> bool:
    """Whether a line is a comment, and not a row that starts with a cell like #N/A or #12."""
    if not (line := line.lstrip(" ")).startswith("#"):
        return False
    return separator == " " or line[1:2] in "# " or len(_split(line, (), separator)) != width


def _sample(lines: Sequence[str], separator: str) -> tuple[list[Row], list[int]]:
    """The first rows, without comments, and the number of the line on which each ends."""
    rows, ends = [], []
    numbered = enumerate(lines, 1)
    for end, line in numbered:
        if line.lstrip().startswith("#") and not line.startswith("#N/A"):
            continue
        taken = [end]
        more = (taken.append(end) or line for end, line in numbered)  # type: ignore[func-returns-value]
        rows.append([cell.strip() for cell in _split(line, more, separator)])
        ends.append(taken[-1])
        if len(rows) == SAMPLE_ROWS:
            break
    return rows, ends


def _find_separator(lines: Sequence[str], path: str) -> str:
    """The separator that gives the most rows of one width, and the most values in them."""

    def merit(separator: str) -> float:
        rows = [row for row in _sample(lines, separator)[0] if any(row)]
        width = usual_width(rows)
        if width < 2 or (separator == " " and ".csv" in path.lower() and len(rows[0]) != width):
            return 0.0
        full = [row for row in rows if len(row) == width]
        fields = [cell for row in full[-10:] for cell in row[:50] if cell]
        values = sum(cells.is_value(cell) or cells.is_blank(cell) for cell in fields)
        share = values / max(len(fields), 1)
        return len(full) / len(rows) * (share if separator == " " else share + 0.2)

    text = "".join(lines[: 4 * SAMPLE_ROWS])
    return max((mark for mark in ",\t;| " if mark in text or mark == ","), key=merit)


def text_part(path: str, file: File) -> Part:
    with closing(_chunks(path, file.encoding, _HEAD_BYTES)) as chunks:
        head, done = next(chunks)
    if b"\0\0" in head[:1024] or head[:1024].count(b"\0") > min(len(head), 1024) / 4:
        raise UnicodeError
    raw = head.splitlines(keepends=True)
    if done == 1 and file.footer:
        raw = head.rstrip().splitlines(keepends=True)[: -file.footer]
    skip, separator = file.skip or 0, file.separator
    if raw and (declared := re.fullmatch(rb'"?sep=(.)"?\s*', raw[0])):  # a hint for Excel
        skip, separator = max(skip, 1), separator or declared[1].decode()
    lines = [line.decode() for line in raw[skip : skip + 25 * SAMPLE_ROWS]]
    separator = separator or _find_separator(lines, os.path.basename(path))
    rows, ends = _sample(lines, separator)
    top = next((end for row, end in zip(rows, ends, strict=True) if any(row)), 1)
    comments = [line.strip() for line in lines[: top - 1] if line.strip("# \t\r\n")]
    comment = _split(comments[-1].lstrip("# "), (), separator) if comments else []
    layout = find_layout(rows, file, path, [cell.strip() for cell in comment])

    body = [row for row in rows[layout.start :] if len(row) >= layout.width and any(row)]
    decimal = file.decimal or find_decimal(body, separator, path)
    spelling = Spelling(decimal, file.date_format)
    types = [_type([row[i] for row in body], spelling) for i in range(layout.width)]
    parser = _Parser(separator, layout, spelling, types, done == 1 and len(head) < SMALL_BYTES)
    above = skip + (ends[layout.start - 1] if layout.start else 0)
    above += len(lines[: top - 1]) if not layout.start else 0
    offset = sum(map(len, raw[:above]))
    cell_bytes = sum(map(len, lines)) / len(lines) / len(layout.names)
    size = int(np.clip(cell_bytes * PIECE_CELLS, 2 * _HEAD_BYTES, 2**22))

    def data() -> Generator[tuple[bytes, float], None, None]:
        with closing(_chunks(path, file.encoding, size)) as chunks:
            for i, (chunk, done) in enumerate(chunks):
                chunk = chunk if i else chunk[offset:]
                yield (_without_footer(chunk, parser, file, path) if done == 1 else chunk), done

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        def parse(item: tuple[bytes, float]) -> Stretch:
            return parser.parse(item[0], positions, as_written)._replace(done=item[1])

        return ahead(parse, data())

    return Part(path, layout.names, read, numbered=layout.numbered)


def _type(column: list[str], spelling: Spelling) -> str:
    """How Arrow should parse a column whose first cells are these."""
    present = [cell for cell in column[:20] if not cells.is_blank(cell)]
    if not present or (spelling.date_format and cells.is_date(present[0], spelling)):
        return "text"
    for name, pattern in (("time", _ISO_TIME), ("utc", _ISO_TIME + r"(Z|[-+]\d\d:?\d\d)")):
        if all(re.fullmatch(pattern, cell) for cell in present):
            return name
    plain = all(
        cells.NUMBER.fullmatch(cell.replace(spelling.decimal or ".", ".")) for cell in present
    )
    return "number" if plain else "text"


def _without_footer(chunk: bytes, parser: "_Parser", file: File, path: str) -> bytes:
    end = len(chunk.rstrip(b"\r\n \x1a"))
    if file.footer:
        end = len(chunk.rstrip(b"\r\n \x1a" + parser.separator.encode()))
        return b"".join(chunk[:end].splitlines(keepends=True)[: -file.footer])
    if file.footer is None:
        lines = chunk[max(end - 2**15, 0) : end].decode(errors="replace").splitlines()
        kept = [line for line in lines[-SAMPLE_ROWS:] if not line.startswith("#")]
        refuse_totals([_split(line, (), parser.separator) for line in kept], path)
    return chunk[:end] + b"\n"


@dataclass(frozen=True)
class _Parser:
    separator: str
    layout: Layout
    spelling: Spelling
    types: list[str]
    small: bool

    def parse(self, chunk: bytes, positions: Sequence[int], as_written: Collection[int]) -> Stretch:
        if not self.small and (parsed := self._by_arrow(chunk, positions, as_written)):
            return parsed
        rows = list(self._rows(chunk))
        return Stretch([Text.of([r[i] for r in rows], self.spelling) for i in positions], len(rows))

    def _rows(self, chunk: bytes) -> Iterator[Row]:
        lines = map(bytes.decode, chunk.splitlines(keepends=True) if chunk.strip() else ())
        width, fields, count = self.layout.width, len(self.layout.names), 0
        for line in lines:
            if _is_comment(line, self.separator, fields):
                continue
            try:
                row = _split(line, lines, self.separator, strict=True)
            except csv.Error as error:
                raise BadCell(
                    count, f"the quotes in {line[:80]!r} do not pair up ({error})"
                ) from None
            if len(row) != width and not "".join(row).strip():
                if len(row) < 2:
                    continue
                row = [""] * width
            if len(row) != width and (problem := ragged(row, self.layout)):
                raise BadCell(count, problem)
            count += 1
            yield row

    def _by_arrow(
        self, chunk: bytes, positions: Sequence[int], as_written: Collection[int]
    ) -> Stretch | None:
        """The columns, or None if Arrow cannot read this chunk or might read it differently."""
        import pyarrow as pa
        from pyarrow import csv as arrow

        quoted = b'"' in chunk
        if b"#" in chunk and re.search(rb"(?m)(^|\r) *#", chunk):
            return None
        if quoted and (self.separator == " " or self.separator.encode() + b' "' in chunk):
            return None
        if self.separator == " ":
            chunk = _squeezed(chunk)
        words = pa.dictionary(pa.int32(), pa.string())
        known = {
            "number": pa.float64(),
            "time": pa.timestamp("us"),
            "utc": pa.timestamp("us", "UTC"),
        }
        types = {
            str(i): words if i in as_written else known.get(self.types[i], words) for i in positions
        }
        fields = len(self.layout.names)
        types |= {str(i): pa.null() for i in range(self.layout.width, fields)}
        try:
            table = arrow.read_csv(
                pa.BufferReader(chunk),
                arrow.ReadOptions(
                    column_names=[str(i) for i in range(fields)],
                    block_size=len(chunk) + 1,
                    use_threads=False,
                ),
                arrow.ParseOptions(
                    delimiter=self.separator, ignore_empty_lines=fields > 1 or self.separator == " "
                ),
                arrow.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=list(cells.MISSING),
                    decimal_point=self.spelling.decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        # Arrow lets a quote that is never closed swallow the rows after it.
        if quoted and (_count(chunk, b'"') % 2 or table.num_rows != _count(chunk, b"\n")):
            return None
        columns = [from_arrow(table[str(i)]) for i in positions]
        for i, values in enumerate(columns):
            if isinstance(values, Text):
                columns[i] = replace(values, origin="file", spelling=self.spelling)
            elif values.dtype.kind == "f" and _has_long_integers(values, chunk):
                return None
        return Stretch(columns, table.num_rows)


def _has_long_integers(values: Any, chunk: bytes) -> bool:
    large = np.fmax.reduce(np.abs(values), initial=0) >= 2**53
    return bool(large and re.search(rb"(?<![\d.])\d{16,20}(?![\d.eE])", chunk))


def _squeezed(chunk: bytes) -> bytes:
    """Aligned text with one space between fields and none around them."""
    codes = np.frombuffer(b"\n" + chunk.replace(b"\t", b" ") + b"\n", np.uint8)
    codes = codes[1:][(codes[1:] != 32) | (codes[:-1] > 32)]
    return bytes(codes[:-1][(codes[:-1] != 32) | (codes[1:] > 32)])

"""Work out from its first lines how a text file is written, and read it in chunks."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from operator import length_hint

from gdjax.io import cells
from gdjax.io.file import File
from gdjax.io.layout import (
    SAMPLE_ROWS,
    Row,
    find_layout,
    find_spelling,
    refuse_totals,
    usual_width,
)
from gdjax.io.parts import PIECE_CELLS, Part, Stretches
from gdjax.io.text.chunks import Chunk, chunks
from gdjax.io.text.fields import ALIGNED, Parser, is_comment, likely_type, split

SMALL_BYTES = 2**17
HEAD_BYTES = 2**19
_THOUSANDS = re.compile(rb"\.(?<=\d\.)(?<!:\d\d\.)\d{3}(?!\d)")  # as in 1.200, but not in a time


def text_part(path: str, file: File, alone: bool) -> Part:
    """`alone` says that the file is the whole table."""
    with closing(chunks(path, file.encoding, HEAD_BYTES)) as first:
        head, done = next(first)
    if head[:64].count(b"\0") > len(head[:64]) / 4:
        raise UnicodeError("NUL bytes")
    raw = (_without_footer(head, file) if done == 1 else head).splitlines(keepends=True)
    skip, separator = file.skip or 0, file.separator
    if declared := re.match(rb'"?sep=(.)"?[\r\n]', head):  # a first line meant for Excel
        skip, separator = max(skip, 1), separator or declared[1].decode()
    lines = [line.decode() for line in raw[skip : skip + 10 * SAMPLE_ROWS]]
    separator = separator or _find_separator(lines, ".csv" in os.path.basename(path).lower())

    rows, spans = _sample(lines, separator)
    top = spans[0].start if spans else 0
    comments = [line.strip().lstrip("# ") for line in lines[:top] if line.strip("# \t\r\n")]
    comment = [cell.strip() for cell in split(comments[-1], separator)] if comments else []
    layout = find_layout(rows, file, path, comment)
    above = skip + (spans[layout.start - 1].stop if layout.start else top)
    offset = sum(map(len, raw[:above]))

    body = [row for row in rows[layout.start :] if len(row) >= layout.width]
    spelling = find_spelling(body, separator, file, path)
    types = [likely_type([row[i] for row in body], spelling) for i in range(layout.width)]
    small = alone and done == 1 and len(head) < SMALL_BYTES
    labelled = len(types) > 1 and types[0] == "text"
    parser = Parser(separator, layout, spelling, None if small else types, labelled)
    cell_bytes = sum(map(len, lines)) // (len(lines) * len(layout.names))
    size = HEAD_BYTES * min(max(cell_bytes * PIECE_CELLS // HEAD_BYTES, 2), 8)

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        with closing(chunks(path, file.encoding, size)) as whole:
            for i, (text, done) in enumerate(whole):
                text = text if i else text[offset:]
                if done == 1:
                    text = _without_footer(text, file)
                    if file.footer is None:
                        last = text[-(2**15) :].decode(errors="replace").splitlines()
                        refuse_totals(_sample(last[-SAMPLE_ROWS:], parser.separator)[0], path)
                if separator == ";" and not spelling.decimal and (late := _THOUSANDS.search(text)):
                    near = text[text.rfind(b"\n", 0, late.start()) + 1 : late.end() + 2**15]
                    later = _sample(near.decode(errors="replace").splitlines(), ";")[0]
                    find_spelling(later, ";", file, path)  # refuses it unless these rows settle it
                yield partial(parser.parse, Chunk(text, done), positions, as_written)

    return Part(path, layout.names, read, numbered=layout.numbered)


def _without_footer(text: bytes, file: File) -> bytes:
    """The end of a file, less its blank lines and its footer, and with a final line end."""
    text = text.rstrip(b"\r\n \x1a")
    if file.footer:
        return b"".join(text.splitlines(keepends=True)[: -file.footer])
    return text and text + b"\n"


def _sample(lines: list[str], separator: str) -> tuple[list[Row], list[range]]:
    """The first rows after any comments and blank lines, and the lines that each takes up."""
    rows: list[Row] = []
    spans = []
    rest = iter(lines)
    for line in rest:
        start = len(lines) - length_hint(rest) - 1
        if is_comment(line, separator, len(rows[-1]) if rows else 0) or not (rows or line.strip()):
            continue
        rows.append([cell.strip() for cell in split(line, separator, rest)])
        spans.append(range(start, len(lines) - length_hint(rest)))
        if len(rows) == SAMPLE_ROWS:
            break
    return rows, spans


def _find_separator(lines: list[str], named_csv: bool) -> str:
    """The separator that gives the most rows of one width, and the most values in them."""

    def merit(separator: str) -> float:
        rows = [row for row in _sample(lines, separator)[0] if any(row)]
        width = usual_width(rows)
        # Spaces are as likely to lie within the cells of a file with one column.
        if width < 2 or (separator == ALIGNED and named_csv and len(rows[0]) != width):
            return 0.0
        full = [row for row in rows if len(row) == width]
        fields = [cell for row in full[-10:] for cell in row[:50] if cell]
        values = sum(cells.is_value(cell) or cells.is_blank(cell) for cell in fields)
        share = values / max(len(fields), 1)
        return len(full) / len(rows) * (share if separator == ALIGNED else share + 0.2)

    text = "".join(lines)
    return max((mark for mark in (",", "\t", ";", "|", ALIGNED) if mark in text + ","), key=merit)

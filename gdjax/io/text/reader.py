"""Work out from its first lines how a text file is written, and read it in chunks."""

import os
import re
from contextlib import closing
from functools import partial
from operator import length_hint

from gdjax.errors import DataError
from gdjax.io import cells
from gdjax.io.file import File
from gdjax.io.layout import (
    HEAD_ROWS,
    Row,
    find_layout,
    numeric_columns,
    refuse_totals,
    usual_width,
)
from gdjax.io.parts import BATCH_CELLS, Part, RawBatches, Request
from gdjax.io.text.chunks import Chunk, chunks
from gdjax.io.text.fields import ALIGNED, Parser, is_marked, likely_type, split, unmarked

SMALL_BYTES = 2**17
HEAD_BYTES = 2**19
TAIL_BYTES = 2**15
MARK_MERIT = 0.2  # a separator other than the space wins unless a fifth more cells are values
# The first bytes of formats that are not text.
_SIGNATURES = {
    b"PAR1\x15": "Parquet",
    b"ARROW1\0": "Feather",
    b"\x93NUMPY": "NumPy",
    b"PK\x03\x04": "zip or .xlsx",
    b"\xd0\xcf\x11\xe0": ".xls",
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"SQLite format 3": "SQLite",
    b"\x89HDF": "HDF5",
    b"CDF\x01": "netCDF",
    b"MATLAB 5.0": "MATLAB",
    b"$FL2": "SPSS",
    b"HEADER RECORD*": "SAS transport",
    b"Obj\x01": "Avro",
    b"ORC\n": "ORC",
    b"ORC\x11": "ORC",
    b"%PDF-": "PDF",
}


def text_part(path: str, file: File, alone: bool) -> Part:
    """`alone` says that the file is the whole table."""
    with closing(chunks(path, file.encoding, HEAD_BYTES)) as first:
        head, done = next(first)
    for name in (name for start, name in _SIGNATURES.items() if head.startswith(start)):
        raise DataError(
            f"{path} is in the {name} format, which is not read under this extension: correct "
            "the extension, or save it as CSV or Parquet"
        )
    if head[:64].count(b"\0") > len(head[:64]) / 4:
        raise UnicodeError("NUL bytes")
    raw = (_without_footer(head, file) if done == 1 else head).splitlines(keepends=True)
    skip, separator = file.skip or 0, file.separator
    if declared := re.match(rb'"?sep=(.)"?[\r\n]', head):  # a first line meant for Excel
        skip, separator = max(skip, 1), separator or declared[1].decode()
    lines = [line.decode() for line in raw[skip : skip + 10 * HEAD_ROWS]]
    separator = separator or _find_separator(lines, ".csv" in os.path.basename(path).lower())

    rows, spans = _sample(lines, separator)
    top = spans[0].start if spans else 0
    if rows and _lacks_a_name_for_row_labels(rows, lines[top], separator):
        rows[0].insert(0, "")
    last_comment = next((line for line in lines[:top][::-1] if unmarked(line)), "")
    comment, spellings = _names_in(last_comment, separator)
    layout = find_layout(rows, file, path, comment)
    above = skip + (spans[layout.start - 1].stop if layout.start else top)
    offset = sum(map(len, raw[:above]))

    body = [row for row in rows[layout.start :] if len(row) >= layout.width]
    types = [likely_type([row[i] for row in body], file.date_format) for i in range(layout.width)]
    small = alone and done == 1 and len(head) < SMALL_BYTES
    numeric = [i for i in numeric_columns(body) if i < layout.width]
    parser = Parser(separator, layout, None if small else types, numeric, {row[0] for row in body})
    cell_bytes = sum(map(len, lines)) // (len(lines) * len(layout.names))
    size = HEAD_BYTES * min(max(cell_bytes * BATCH_CELLS // HEAD_BYTES, 2), 8)

    def read(request: Request) -> RawBatches:
        with closing(chunks(path, file.encoding, size)) as whole:
            for i, (text, done) in enumerate(whole):
                text = text if i else text[offset:]
                if done == 1:
                    text = _without_footer(text, file)
                    if file.footer is None:
                        last = text[-TAIL_BYTES:].decode(errors="replace").splitlines()
                        refuse_totals(_sample(last[-HEAD_ROWS:], parser.separator)[0], path)
                yield partial(parser.parse, Chunk(text, done), request)

    aliases = dict.fromkeys(spellings if layout.names[:1] == comment[:1] else (), 0)
    return Part(path, layout.names, read, 1, layout.numbered, (), separator, body, aliases)


def _lacks_a_name_for_row_labels(rows: list[Row], first_line: str, separator: str) -> bool:
    """As R writes a table: a header one field short, which is quoted or above rows 1, 2, …."""
    header, *body = rows
    labels = [row[0] for row in body if any(row)]
    if any(map(cells.is_value, header)) or usual_width(body) != len(header) + 1:
        return False
    counting = any(labels == [str(i + start) for i in range(len(labels))] for start in (0, 1))
    quoted = first_line.startswith('"') and len(set(labels)) == len(labels)
    # Between commas, a decimal comma would make the same extra field.
    return all(row[-1] for row in body if any(row)) and (quoted or (counting and separator != ","))


def _names_in(comment: str, separator: str) -> tuple[Row, list[str]]:
    """The names that a comment would give as a header, and the first with and without its mark."""
    if not comment:
        return [], []
    names = [cell.strip() for cell in split(unmarked(comment), separator)]
    marked = comment.strip()[: -len(unmarked(comment))] + names[0]
    spellings = [names[0], marked]
    if separator != ALIGNED and marked.startswith(("%", "# of ")):  # the mark is part of the name
        names[0] = marked
    return names, spellings


def _without_footer(text: bytes, file: File) -> bytes:
    """The end of a file, less its blank lines and its footer, and with a final line end."""
    text = text.rstrip(b"\r\n \x1a")
    if file.footer:
        return b"".join(text.splitlines(keepends=True)[: -file.footer])
    return text and text + b"\n"


def _sample(lines: list[str], separator: str) -> tuple[list[Row], list[range]]:
    """The first rows after any blank lines, and the lines that each takes up.

    Of the lines that start like comments, it has only those that are plainly rows, as #f00,1,2.
    """
    plain = next((line for line in lines if line.strip() and not is_marked(line, separator)), "")
    first = [cell.strip() for cell in split(plain, separator)] or [""]
    # Above the first plain line there can be such rows only if that line is one of them.
    labelled_data = not cells.is_value(first[0]) and any(map(cells.is_value, first))
    rows: list[Row] = []
    spans = []
    rest = iter(lines)
    for line in rest:
        start = len(lines) - length_hint(rest) - 1
        if is_marked(line, separator):
            fields = [cell.strip() for cell in split(line, separator)]
            full = len(fields) == len(rows[-1] if rows else first)
            label = (rows or labelled_data) and re.match(r"[#%]\w", fields[0])
            is_cell = label or cells.SHEET_ERROR.fullmatch(fields[0])
            if not (full and is_cell and any(map(cells.is_value, fields))):
                continue
        if rows or line.strip():
            rows.append([cell.strip() for cell in split(line, separator, rest)])
            spans.append(range(start, len(lines) - length_hint(rest)))
        if len(rows) == HEAD_ROWS:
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
        return len(full) / len(rows) * (share if separator == ALIGNED else share + MARK_MERIT)

    text = "".join(lines)
    return max((mark for mark in (",", "\t", ";", "|", ALIGNED) if mark in text + ","), key=merit)

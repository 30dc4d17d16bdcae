"""A text file, packed or not, as chunks of whole rows that can be parsed apart."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import zipfile
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from gdjax.errors import DataError

_UNPACK: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SHORTEST_LAST = 2**16  # so that any footer lies within the last chunk
_LONGEST_ROW = 2**26
# Stops at a quoted field that is not closed. A quote inside a field, as in 5" disk, opens none.
_CLOSED = re.compile(rb'(?:[^"]++|(?<=[^\n\r,;|\t])"|"(?:[^"]++|"")*+")*+')


class Chunk(NamedTuple):
    text: bytes  # in UTF-8
    done: float  # the share of the file that has been read, which is 1 only for the last chunk


def chunks(path: str, encoding: str, size: int) -> Generator[Chunk, None, None]:
    with open(path, "rb") as raw, ExitStack() as stack:
        total = os.path.getsize(path)
        stream = _unpacked(raw, path, stack)
        blocks = iter(lambda: stream.read(size), b"")
        if codecs.lookup(encoding).name != "utf-8":
            blocks = codecs.iterencode(codecs.iterdecode(blocks, encoding), "utf-8")
        rest, block = b"", next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        for following in blocks:
            if len(following) < _SHORTEST_LAST:
                block += following
                continue
            cut = _end_of_line(block, len(block))
            text = b"".join([rest, memoryview(block)[:cut]])  # the only copy, as a rule
            if end := _end_of_rows(text):
                yield Chunk(text[:end], raw.tell() / (total + 1))
            rest, block = text[end:] + block[cut:], following
            if len(rest) > _LONGEST_ROW:
                raise DataError(f"{path} has a row of over 64 MiB, or a quote that never closes")
        yield Chunk(rest + block, 1.0)


def _unpacked(raw: Any, path: str, stack: ExitStack) -> Any:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow as pa

        return stack.enter_context(pa.CompressedInputStream(raw, "zstd"))
    if suffix != ".zip":
        return stack.enter_context(_UNPACK[suffix](raw)) if suffix in _UNPACK else raw
    archive = stack.enter_context(zipfile.ZipFile(raw))
    members = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
    if len(members) != 1:
        raise DataError(f"{path} holds {len(members)} files, not one: unpack it")
    return stack.enter_context(archive.open(members[0]))


def _end_of_line(text: bytes, limit: int) -> int:
    return text.rfind(b"\n", 0, limit) + 1 or text.rfind(b"\r", 0, limit) + 1


def _end_of_rows(text: bytes) -> int:
    """The position after the last line end that is outside quotes, or 0."""
    limit = len(text)
    while True:
        end = _end_of_line(text, limit)
        if b'"' not in text or count(memoryview(text)[:end], '"') % 2 == 0:
            return end
        closed = _CLOSED.match(text, 0, end)
        if closed is None or (limit := closed.end()) == end:
            return end


def count(text: bytes | memoryview, character: str) -> int:
    # Unlike bytes.count, this lets other threads run.
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))

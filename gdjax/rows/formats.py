"""Open a file by its extension, and report whatever goes wrong in it by the file's name."""

import csv
import lzma
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gdjax.errors import DataError
from gdjax.rows.cells import Spelling
from gdjax.rows.file import File
from gdjax.rows.frames import as_column
from gdjax.rows.layout import SAMPLE_ROWS, find_layout, refuse_totals
from gdjax.rows.parts import Part, Stretch, Stretches, listed, piece_rows
from gdjax.rows.text import text_part
from gdjax.rows.values import Text

_FAULTS = (OSError, EOFError, ValueError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@contextmanager
def reading(label: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except UnicodeError as error:
        raise DataError(
            f"{label} is not text in the expected encoding: set the option encoding, "
            "such as 'cp1252' or 'utf-16'"
        ) from error
    except PermissionError as error:
        raise DataError(f"{label} cannot be read: {error.strerror}") from error
    except _FAULTS as error:
        raise DataError(f"{label} is truncated, damaged or in another format: {error}") from error


def file_part(path: str, file: File) -> Part:
    suffix = os.path.splitext(path)[1].lower()
    with reading(path):
        if suffix in (".parquet", ".parq", ".pq"):
            return _parquet_part(path)
        if suffix == ".npy":
            return _npy_part(path)
        if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            return _sheet_part(path, file)
        if suffix in (".json", ".jsonl", ".npz", ".feather", ".arrow", ".pkl", ".h5"):
            raise DataError(f"{path}: {suffix} files are not read; save it as CSV or Parquet")
        return text_part(path, file)


def _parquet_part(path: str) -> Part:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with pa.OSFile(path) as stream:  # given a path, Arrow would follow a URL
        names = ParquetFile(stream).schema_arrow.names

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        wanted = [names[i] for i in positions]
        with pa.OSFile(path) as stream:
            # Read through a small buffer, or memory would grow with the row groups.
            parquet = ParquetFile(
                stream, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True
            )
            done, total = 0, parquet.metadata.num_rows
            for batch in parquet.iter_batches(piece_rows(len(wanted)), columns=wanted):
                done += len(batch)
                yield Stretch([batch.column(name) for name in wanted], len(batch), done / total)
        if done != total:
            raise EOFError(f"it has {done:,} of its {total:,} rows")

    return Part(path, names, read)


def _npy_part(path: str) -> Part:
    def mapped() -> Any:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        if array.ndim != 1 and (array.ndim != 2 or array.dtype.names):
            raise DataError(f"{path} has shape {array.shape}, not that of a table")
        return array if array.ndim == 2 or array.dtype.names else array[:, None]

    array = mapped()
    rows, fields = len(array), array.dtype.names
    names = fields or [str(i) for i in range(array.shape[1])]

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        step = piece_rows(len(names))
        for start in range(0, rows, step):
            # A map of its own for each piece, so that pages leave memory along with it.
            piece = mapped()[start : start + step]
            columns = [as_column(piece[fields[i]] if fields else piece[:, i]) for i in positions]
            yield Stretch(columns, len(piece), (start + len(piece)) / rows)

    return Part(path, names, read, first_row=0)


def _sheet_part(path: str, file: File) -> Part:
    rows = [[_written(cell) for cell in row] for row in _sheet(path, file.sheet)[file.skip :]]
    while rows and not any(rows[-1]):
        rows.pop()
    if file.footer is None:
        refuse_totals(rows, path)
    rows = rows[: len(rows) - (file.footer or 0)]
    # Comments and a margin of empty rows can be longer than the sample.
    top = next((i for i, row in enumerate(rows) if any(row)), 0)
    layout = find_layout(rows[top : top + SAMPLE_ROWS], file, path)
    body = [row for row in rows[top + layout.start :] if any(row)]
    # Numbers were stored as numbers, so the decimal mark only applies to those stored as text.
    spelling = Spelling(None, file.date_format)

    def read(positions: Sequence[int], as_written: Collection[int]) -> Stretches:
        yield Stretch([Text.of([row[i] for row in body], spelling) for i in positions], len(body))

    return Part(path, layout.names, read, numbered=layout.numbered)


def _written(cell: object) -> str:
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()


def _sheet(path: str, name: str | None) -> list[list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if name is not None and name not in book.sheet_names:
                raise DataError(f"{path} has no sheet {name!r}, only {listed(book.sheet_names)}")
            sheets = [book.get_sheet_by_name(n) for n in book.sheet_names if name in (None, n)]
    except CalamineError as error:
        raise ValueError(error) from error
    filled = [sheet for sheet in sheets if sheet.height]
    if len(filled) > 1:
        names = listed(sheet.name for sheet in filled)
        raise DataError(
            f"{path} has several sheets with data: set the option sheet to one of {names}"
        )
    return filled[0].to_python(skip_empty_area=False) if filled else []

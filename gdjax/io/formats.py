"""Open a file by its extension, and report whatever goes wrong in it by the file's name."""

import csv
import lzma
import os
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gdjax.errors import DataError
from gdjax.io.file import File
from gdjax.io.frames import as_column
from gdjax.io.parts import Part, Stretch, Stretches, piece_rows
from gdjax.io.sheets import sheet_part
from gdjax.io.text.reader import text_part

_FAULTS = (
    OSError,
    EOFError,
    ValueError,
    NotImplementedError,
    csv.Error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tokenize.TokenError,  # from the header of a .npy file
)


@contextmanager
def reading(label: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except UnicodeError as error:
        raise DataError(
            f"{label} is not text in the expected encoding: set the option encoding, such as "
            "'cp1252' or 'utf-16', or give it the extension of its format"
        ) from error
    except PermissionError as error:
        raise DataError(f"{label} cannot be read: {error.strerror}") from error
    except _FAULTS as error:
        raise DataError(f"{label} is truncated, damaged or in another format: {error}") from error


def file_part(path: str, file: File, alone: bool) -> Part:
    suffix = os.path.splitext(path)[1].lower()
    with reading(path):
        if suffix in (".parquet", ".parq", ".pq"):
            return _parquet_part(path)
        if suffix == ".npy":
            return _npy_part(path)
        if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            return sheet_part(path, file)
        if suffix in (".json", ".jsonl", ".npz", ".feather", ".arrow", ".pkl", ".h5"):
            raise DataError(f"{path}: {suffix} files are not read; save it as CSV or Parquet")
        return text_part(path, file, alone)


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

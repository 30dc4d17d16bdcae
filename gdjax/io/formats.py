"""Open a file by its extension, and report whatever goes wrong in it by the file's name."""

import lzma
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from gdjax.errors import DataError
from gdjax.io.cells import is_value
from gdjax.io.file import PARQUET, File
from gdjax.io.frames import as_column, stored_index
from gdjax.io.parts import Part, RawBatch, RawBatches, Request, batch_rows, sliced
from gdjax.io.sheets import sheet_part
from gdjax.io.text.chunks import chunks
from gdjax.io.text.reader import text_part
from gdjax.io.values import Arrow, Text

JSON_BYTES = 2**22  # parsed at once
_FAULTS = (
    *(OSError, EOFError, ValueError, NotImplementedError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    tokenize.TokenError,  # from the header of a .npy file
)
_NOT_READ = re.compile(r"\.(json|npz|pkl|pickle|h5|hdf5|rds|rda|rdata|dta|sas7bdat|lz4)")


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


def file_parts(paths: Sequence[str], file: File) -> list[Part]:
    folders = [_partitions(path) for path in paths]
    constant = [
        key for key, value in folders[0].items() if {f.get(key) for f in folders} == {value}
    ]
    parts = [_file_part(path, file, alone=len(paths) == 1) for path in paths]
    return [_with_partitions(p, own, constant) for p, own in zip(parts, folders, strict=True)]


def _file_part(path: str, file: File, alone: bool) -> Part:
    suffix = os.path.splitext(path)[1].lower()
    with reading(path):
        if suffix in PARQUET:
            return _parquet_part(path)
        if suffix in (".feather", ".arrow", ".arrows", ".ipc"):
            return _feather_part(path)
        if suffix == ".npy":
            return _npy_part(path)
        if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            return sheet_part(path, file)
        if re.search(r"\.(jsonl|ndjson)(\.\w+)?$", path.lower()):
            return _json_lines_part(path, file)
        if _NOT_READ.fullmatch(suffix):
            raise DataError(f"{path}: {suffix} files are not read; save it as CSV or Parquet")
        return text_part(path, file, alone)


def _partitions(path: str) -> dict[str, str]:
    """The columns that folders such as year=2024 give to a Parquet file."""
    folders = os.path.dirname(path).split(os.sep) if path.lower().endswith(PARQUET) else []
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _with_partitions(part: Part, folders: dict[str, str], constant: Sequence[str]) -> Part:
    added = {key: value for key, value in folders.items() if key not in part.names}
    values = dict(enumerate(added.values(), len(part.names)))

    def read(request: Request) -> RawBatches:
        own = [i for i in request.positions if i not in values]
        with closing(part.read(request._replace(positions=own))) as batches:
            for batch in batches:
                assert isinstance(batch, RawBatch)
                columns, codes = (
                    dict(zip(own, batch.columns, strict=True)),
                    np.zeros(batch.rows, int),
                )
                for i, value in values.items():
                    columns[i] = Text([value], codes, "file" if is_value(value) else "text")
                yield batch._replace(columns=[columns[i] for i in request.positions])

    unlisted = [*part.unlisted, *(key for key in added if key in constant)]
    return (
        replace(part, names=[*part.names, *added], read=read, unlisted=unlisted) if added else part
    )


def _parquet_part(path: str) -> Part:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with pa.OSFile(path) as stream:  # given a path, Arrow would follow a URL
        schema = ParquetFile(stream).schema_arrow

    def read(request: Request) -> RawBatches:
        wanted = [schema.field(i).name for i in request.positions]
        with pa.OSFile(path) as stream:
            parquet = ParquetFile(
                stream,
                pre_buffer=False,
                buffer_size=2**16,  # small, or memory would grow with the row groups
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds overflow in the year 2262
            )
            done, total = 0, parquet.metadata.num_rows
            for batch in parquet.iter_batches(batch_rows(len(wanted)), columns=wanted):
                done += len(batch)
                yield RawBatch([batch.column(name) for name in wanted], len(batch), done / total)
        if done != total:
            raise EOFError(f"it has {done:,} of its {total:,} rows")

    return Part(path, schema.names, read, unlisted=stored_index(schema))


def _feather_part(path: str) -> Part:
    import pyarrow as pa

    def opened(stream: Arrow) -> tuple[Arrow, Iterator[Arrow]]:
        """The schema and the batches, in Arrow's format for files or in that for streams."""
        if stream.read_at(6, 0) != b"ARROW1":
            stream.seek(0)
            return (batches := pa.ipc.open_stream(stream)).schema, iter(batches)
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, range(file.num_record_batches))

    def read(request: Request) -> RawBatches:
        with pa.OSFile(path) as stream:
            for batch in opened(stream)[1]:
                yield from sliced([batch.column(i) for i in request.positions], len(batch))

    with pa.OSFile(path) as stream:
        schema = opened(stream)[0]
    return Part(path, schema.names, read, unlisted=stored_index(schema))


def _json_lines_part(path: str, file: File) -> Part:
    import pyarrow as pa
    from pyarrow import json

    def parsed(text: bytes) -> Arrow:
        options = json.ReadOptions(use_threads=False, block_size=len(text) + 1)
        return json.read_json(pa.BufferReader(text), options)

    def read(request: Request) -> RawBatches:
        wanted = [names[i] for i in request.positions]
        with closing(chunks(path, file.encoding, JSON_BYTES)) as whole:
            for text, done in whole:
                table = parsed(text)
                found, absent = table.column_names, pa.nulls(len(table))
                yield RawBatch(
                    [table[n] if n in found else absent for n in wanted], len(table), done
                )

    with closing(chunks(path, file.encoding, JSON_BYTES)) as first:
        names = parsed(next(first).text).column_names
    return Part(path, names, read)


def _npy_part(path: str) -> Part:
    def mapped() -> NDArray[Any]:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        if array.ndim != 1 and (array.ndim != 2 or array.dtype.names):
            raise DataError(f"{path} has shape {array.shape}, not that of a table")
        return array if array.ndim == 2 or array.dtype.names else array[:, None]

    array = mapped()
    rows, fields = len(array), array.dtype.names
    names = fields or [str(i) for i in range(array.shape[1])]

    def read(request: Request) -> RawBatches:
        step = batch_rows(len(names))
        for start in range(0, rows, step):
            # A map of its own for each batch, so that pages leave memory along with it.
            batch = mapped()[start : start + step]
            columns = [batch[fields[i]] if fields else batch[:, i] for i in request.positions]
            yield RawBatch(list(map(as_column, columns)), len(batch), (start + len(batch)) / rows)

    return Part(path, names, read, first_row=0)

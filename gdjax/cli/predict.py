"""`gdjax predict`: a saved model's predictions as CSV, TSV or Parquet, block by block."""

import csv
import io
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from gdjax.cli.arguments import UsageError
from gdjax.cli.files import column_names, source
from gdjax.cli.outputs import check_outputs
from gdjax.data.threads import in_threads
from gdjax.io.file import PARQUET
from gdjax.io.table import text_columns
from gdjax.model.saved import load, replacing

SEPARATORS = {"": ",", ".csv": ",", ".txt": ",", ".dat": ",", ".out": ",", ".tsv": "\t"}
FORMULA = r"^(\s*[=+\-@]|[\t\r\n])"
NUMBER = r"^ *[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)? *$"


def predict(
    model: str,
    files: list[str],
    output: str | None = None,
    keep: list[str] | None = None,
    interval: str | None = None,
    level: float | None = None,
    unseen: Literal["error", "nan"] = "error",
    offset: str | float | None = None,
    **reading: Any,
) -> None:
    if level is not None and not interval:
        raise UsageError("--level needs --interval")
    file = source(files, reading)
    check_outputs([output], [model, *file.paths()])
    suffix = Path(output or "").suffix.lower()
    if suffix not in (*SEPARATORS, *PARQUET):
        raise UsageError(f"{suffix} files are not written: end --output in .csv, .tsv or .parquet")
    fit = load(model)
    file = file.as_before(fit.model.reading)
    kept = column_names(file, keep or [])
    names = ["prediction", "lower", "upper"] if interval else ["prediction"]
    outputs = fit.classes if fit.model.loss.per_class else fit.targets
    if len(outputs) > 1:
        names = [f"{name}[{each}]" for each in outputs for name in names]

    blocks = fit.predict_blocks(file, interval, 0.95 if level is None else level, unseen, offset)
    tables = map(_numbers, blocks)
    rows = _beside(text_columns(file, kept), tables) if kept else tables
    if output is not None and suffix in PARQUET:
        types = [(name, pa.string()) for name in kept] + [(name, pa.float64()) for name in names]
        _write_parquet(output, pa.schema(types), rows)
        return
    chunks = in_threads(partial(_lines, separator=SEPARATORS[suffix]), rows)
    first = next(chunks, b"")  # most faults show here, before anything is written
    lines = chain([_header(kept + names, SEPARATORS[suffix]), first], chunks)
    if output is None:
        sys.stdout.buffer.writelines(lines)
    else:
        with replacing(output) as draft, draft.open("wb") as sink:
            sink.writelines(lines)


def _write_parquet(path: str, schema: Any, rows: Iterator[list[Any]]) -> None:
    with (
        replacing(path) as draft,
        draft.open("wb") as sink,
        pyarrow.parquet.ParquetWriter(sink, schema) as writer,
    ):
        for columns in rows:
            writer.write_table(pa.table(columns, schema=schema))


def _numbers(block: Any) -> list[Any]:
    """Columns, target by target, from a block (ends, b) or (ends, b, k). NaN becomes null."""
    by_target = np.moveaxis(np.atleast_3d(block), 2, 0)
    return [pa.array(column, from_pandas=True) for ends in by_target for column in ends]


def _beside(texts: Iterator[Any], tables: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Put each row's text before its numbers. The two arrive in blocks of unrelated sizes."""
    waiting: Any = ()
    for numbers in tables:
        rows = len(numbers[0])
        while len(waiting) < rows:
            more = pa.table(next(texts))
            waiting = pa.concat_tables([waiting, more]) if len(waiting) else more
        yield [*waiting.slice(0, rows).columns, *numbers]
        waiting = waiting.slice(rows)
    next(texts, None)  # ends its pass, which checks the names and that the files did not change


def _inert(text: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    risky = pc.and_not(
        pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, NUMBER)
    )
    return pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def _header(names: list[str], separator: str) -> bytes:
    csv.writer(line := io.StringIO(), delimiter=separator).writerow(
        _inert(pa.array(names)).to_pylist()
    )
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"


def _lines(columns: list[Any], separator: str) -> bytes:
    columns = [_inert(column) if column.type == pa.string() else column for column in columns]
    alone = len(columns) == 1  # readers skip a blank line, so a lone empty field needs quotes
    table = pa.table([columns[0].fill_null(np.nan)] if alone else columns, [""] * len(columns))
    pyarrow.csv.write_csv(
        table,
        sink := io.BytesIO(),
        pyarrow.csv.WriteOptions(include_header=False, delimiter=separator),
    )
    return sink.getvalue().replace(b"nan", b'""') if alone else sink.getvalue()

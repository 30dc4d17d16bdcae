"""Passes over the batches of a frame or of several files."""

import os
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

from gdjax.data.block import Reading
from gdjax.data.threads import prefetch
from gdjax.errors import DataError
from gdjax.io.dialect import Dialect
from gdjax.io.file import File, digest
from gdjax.io.formats import file_parts, reading
from gdjax.io.frames import frame_part, is_frame, named_columns
from gdjax.io.parts import Batch, RawBatch, Request
from gdjax.io.values import Arrow, BadCell, Text, Values

QUIET_SECONDS = 1.0
_Work: TypeAlias = tuple[int, RawBatch | Callable[[], RawBatch]]  # with the number of its part


class Table:
    """The parts of a source, and any arrays given beside it, as one set of named columns."""

    def __init__(self, source: Any, earlier: Reading | None = None) -> None:
        self._beside: dict[str, Values | Arrow] = {}
        self.attached: dict[str, str] = {}  # the name of each array beside the parts, by its key
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._earlier, self._given = earlier or Reading(), Reading()
        self.from_files = not is_frame(source)
        if self.from_files:
            file = (source if isinstance(source, File) else File(source)).as_before(self._earlier)
            paths, options = file.paths(), file.options()
            self._stamps = {path: _stamp(path) for path in paths}
            self.parts = file_parts(paths, file)
            separator, files = self.parts[0].separator, list(map(digest, paths if options else ()))
            self._given = Reading(file.decimal, file.date_format, separator, options, files)
        else:
            self.parts = [frame_part(source)]
        others = len(self.parts) - 1
        self.label = self.parts[0].label + (f" (and {others} more)" if others else "")
        self.use([])

    def use(self, names: Sequence[str]) -> None:
        """Say which columns may hold numbers and dates, since they alone settle the dialect."""

        def scan() -> Iterator[tuple[str, Text]]:
            with closing(self.batches(names, names, nested=True)) as batches:
                for batch in batches:
                    columns = ((name, batch.get(name, lambda values: values)) for name in names)
                    yield from ((name, text) for name, text in columns if isinstance(text, Text))

        first = self.parts[0]
        head = dict(zip(first.names, map(Text.of, zip(*first.head, strict=False)), strict=False))
        used = [self.name(name) for name in names if name not in self._beside]
        self.dialect = Dialect(replace(self._given), self._earlier, head, used, scan)

    def name(self, name: object) -> str:
        """A column's name as the first part spells it."""
        return self.parts[0].names[self.parts[0].find(str(name))]

    def attach(self, values: Any, role: str) -> dict[str, str]:
        """Add columns with a value for each row. Returns their names, by their keys in batches."""
        names = {}
        for name, column in named_columns(values, role):
            key = f"<{name}>" if name == role else f"<{role}: {name}>"
            if key in self._beside:
                raise DataError(f"{role} has two columns named {name!r}")
            self._beside[key], names[key] = column, name
        self.attached |= names
        return names

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise DataError(f"{path} changed while it was being read")

    def batches(
        self, names: Sequence[str], as_written: Collection[str] = (), nested: bool = False
    ) -> Generator[Batch, None, None]:
        """One pass over the named columns. Those in `as_written` are wanted as text.

        A pass that is `nested` within another takes no threads and shows no progress.
        """
        self.check_unchanged()
        beside = {name: self._beside[name] for name in names if name in self._beside}
        own = [name for name in dict.fromkeys(names) if name not in beside]
        total = 0
        rows_read = [0] * len(self.parts)
        work = self._read(own, set(as_written))
        finished = (self._finish(item) for item in work) if nested else prefetch(self._finish, work)
        with closing(finished), _progress(self.label, self.from_files and not nested) as report:
            for index, raw in finished:
                part = self.parts[index]
                row = part.first_row + rows_read[index]
                if isinstance(raw, BadCell):
                    at, problem = raw.args
                    raise DataError(f"{part.label}, row {row + at}: {problem}")
                start, total = total, total + raw.rows
                rows_read[index] += raw.rows
                # If an array is too short, only count the rows that are left, for the message.
                if raw.rows and all(len(column) >= total for column in beside.values()):
                    columns = dict(zip(own, raw.columns, strict=True))
                    columns |= {name: column[start:total] for name, column in beside.items()}
                    yield Batch(columns, raw.rows, part.label, row, self.dialect)
                report((index + raw.done) / len(self.parts))
        self.check_unchanged()
        for name, column in beside.items():
            if len(column) != total:
                raise DataError(
                    f"{self.label} has {total:,} rows, but {name[1:-1]} has {len(column):,} values"
                )

    def _read(self, names: Sequence[str], as_written: set[str]) -> Generator[_Work, None, None]:
        positions = [[part.find(name) for name in names] for part in self.parts]
        for index, (part, wanted) in enumerate(zip(self.parts, positions, strict=True)):
            written = {i for i, name in zip(wanted, names, strict=True) if name in as_written}
            guard = reading(part.label) if self.from_files else nullcontext()
            with guard, closing(part.read(Request(wanted, written, self.dialect))) as batches:
                yield from ((index, raw) for raw in batches)

    def _finish(self, work: _Work) -> tuple[int, RawBatch | BadCell]:
        """Do a part's deferred work. A fault waits for its turn, when its row is known."""
        index, raw = work
        try:
            with reading(self.parts[index].label):
                return index, raw() if callable(raw) else raw
        except BadCell as bad:
            return index, bad


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


@contextmanager
def _progress(label: str, wanted: bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done, and draws a bar once the pass proves slow."""
    shown = wanted and sys.stderr is not None and sys.stderr.isatty()
    started = time.monotonic()
    bar: Any = None

    def report(share: float) -> None:
        nonlocal bar
        if bar is None and shown and time.monotonic() - started >= QUIET_SECONDS:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            bar.add_task(escape(f"Reading {os.path.basename(label)}"), total=1)
            stack.enter_context(bar)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=share)

    with ExitStack() as stack:
        yield report

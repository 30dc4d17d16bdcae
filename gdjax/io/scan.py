"""Passes over the pieces of a frame or of several files."""

import os
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

from gdjax.data.threads import prefetch
from gdjax.errors import DataError
from gdjax.io.file import File
from gdjax.io.formats import file_part, reading
from gdjax.io.frames import frame_part, is_frame, named_columns
from gdjax.io.parts import Piece, Stretch
from gdjax.io.values import BadCell

QUIET_SECONDS = 1.0


class Table:
    """The parts of a source, and any arrays given beside it, as one set of named columns."""

    def __init__(self, source: Any) -> None:
        self._beside: dict[str, Any] = {}
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self.from_files = not is_frame(source)
        if not self.from_files:
            self.parts = [frame_part(source)]
        else:
            file = source if isinstance(source, File) else File(source)
            paths = file.paths()
            self._stamps = {path: _stamp(path) for path in paths}
            self.parts = [file_part(path, file, alone=len(paths) == 1) for path in paths]
        others = len(self.parts) - 1
        self.label = self.parts[0].label + (f" (and {others} more)" if others else "")

    def name(self, name: object) -> str:
        """A column's name as the first part spells it."""
        return self.parts[0].names[self.parts[0].find(str(name))]

    def attach(self, values: Any, role: str) -> dict[str, str]:
        """Add columns with a value for each row. Returns the name of each, by its key in pieces."""
        names = {}
        for name, column in named_columns(values, role):
            key = f"<{name}>" if name == role else f"<{role}: {name}>"
            if key in self._beside:
                raise DataError(f"{role} has two columns named {name!r}")
            self._beside[key], names[key] = column, name
        return names

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise DataError(f"{path} changed while it was being read")

    def pieces(
        self, names: Sequence[str], as_written: Collection[str] = ()
    ) -> Generator[Piece, None, None]:
        """One pass over the named columns. Those in `as_written` are wanted as text."""
        self.check_unchanged()
        beside = {name: self._beside[name] for name in names if name in self._beside}
        own = [name for name in dict.fromkeys(names) if name not in beside]
        total = 0
        rows_read = [0] * len(self.parts)
        stretches = prefetch(self._finish, self._stretches(own, set(as_written)))
        with closing(stretches), _progress(self.label, self.from_files) as report:
            for index, stretch in stretches:
                part = self.parts[index]
                row = part.first_row + rows_read[index]
                if isinstance(stretch, BadCell):
                    at, problem = stretch.args
                    raise DataError(f"{part.label}, row {row + at}: {problem}")
                start, total = total, total + stretch.rows
                rows_read[index] += stretch.rows
                # If an array is too short, only count the rows that are left, for the message.
                if stretch.rows and all(len(column) >= total for column in beside.values()):
                    columns = dict(zip(own, stretch.columns, strict=True))
                    columns |= {name: column[start:total] for name, column in beside.items()}
                    yield Piece(columns, stretch.rows, part.label, row)
                report((index + stretch.done) / len(self.parts))
        self.check_unchanged()
        for name, column in beside.items():
            if len(column) != total:
                raise DataError(
                    f"{self.label} has {total:,} rows, but {name[1:-1]} has {len(column):,} values"
                )

    def _stretches(self, names: Sequence[str], as_written: set[str]) -> Generator[Any, None, None]:
        positions = [[part.find(name) for name in names] for part in self.parts]
        for index, (part, wanted) in enumerate(zip(self.parts, positions, strict=True)):
            written = {i for i, name in zip(wanted, names, strict=True) if name in as_written}
            guard = reading(part.label) if self.from_files else nullcontext()
            with guard, closing(part.read(wanted, written)) as stretches:
                yield from ((index, stretch) for stretch in stretches)

    def _finish(self, item: tuple[int, Any]) -> tuple[int, Stretch | BadCell]:
        """Do a reader's deferred work. A fault waits for its turn, when its row is known."""
        index, stretch = item
        try:
            with reading(self.parts[index].label):
                return index, stretch() if callable(stretch) else stretch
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

"""A file of rows, with the options that settle what its contents leave open."""

import glob
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from datetime import UTC, datetime
from typing import Any, TypeAlias

from gdjax.data.block import Reading
from gdjax.errors import DataError

PathName: TypeAlias = str | os.PathLike[str]
PARQUET = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class File:
    """A path, glob, Parquet folder or list of them. An option left as None is worked out.

    Attributes:
        separator: The character between fields. A space stands for any run of spaces and tabs.
        decimal: The decimal mark, "." or ",". The other one then groups thousands.
        header: Whether the first row names the columns. If not, they are named 0, 1, ….
        skip: The number of lines above the table.
        footer: The number of lines below the table, such as totals.
        sheet: The name of a workbook's sheet.
        encoding: The text encoding, such as "cp1252" or "utf-16".
        date_format: The `strptime` format of dates that do not start with the year.
    """

    path: PathName | Sequence[PathName]
    _: KW_ONLY
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int | None = None
    footer: int | None = None
    sheet: str | None = None
    encoding: str = "utf-8"
    date_format: str | None = None

    def __post_init__(self) -> None:
        if self.separator == r"\t":  # a tab, as typed in a shell
            object.__setattr__(self, "separator", "\t")
        if (mark := self.separator) is not None and (
            len(mark) != 1 or not mark.isascii() or mark in '"\r\n'
        ):
            raise DataError(f"the option separator must be one ASCII character, not {mark!r}")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"the option decimal must be '.' or ',', not {self.decimal!r}")
        if self.header is not None and not isinstance(self.header, bool):
            raise DataError(f"the option header must be true or false, not {self.header!r}")
        for option, lines in (("skip", self.skip), ("footer", self.footer)):
            if lines is not None and (not isinstance(lines, int) or lines < 0):
                raise DataError(f"the option {option} must be a number of lines, not {lines!r}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise DataError(f"{self.encoding!r} is not a known encoding") from None
        try:
            if form := self.date_format:
                datetime.strptime(datetime.now(UTC).strftime(form), form)
        except (ValueError, re.error):
            raise DataError(f"the option date_format is not a strptime format: {form!r}") from None

    def paths(self) -> list[str]:
        """The files meant, in the order given, and sorted within each glob."""
        patterns = [self.path] if isinstance(self.path, str | os.PathLike) else self.path
        if not patterns:
            raise DataError("the list of files is empty")
        return [path for pattern in patterns for path in _matches(os.fspath(pattern))]

    def options(self) -> dict[str, Any]:
        """The options that were given."""
        given = [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        return {name: getattr(self, name) for name in given}

    def as_before(self, earlier: Reading) -> "File":
        """With the options of an earlier fit, if these are files that it read."""
        if earlier.options and set(map(digest, self.paths())) <= set(earlier.files):
            return replace(self, **earlier.options | self.options())
        return self


def digest(path: str) -> str:
    """Recognises a file, under any name, by its size and its start."""
    with open(path, "rb") as file:
        return hashlib.sha256(b"%d " % os.path.getsize(path) + file.read(2**16)).hexdigest()


def _matches(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        # Writers keep their logs and unfinished work under names that start with _ or a dot.
        inside = sorted(glob.glob(os.path.join("**", "*"), root_dir=path, recursive=True))
        found = [os.path.join(path, name) for name in inside if f"{os.sep}_" not in os.sep + name]
        if found := [f for f in found if f.lower().endswith(PARQUET) and os.path.isfile(f)]:
            return found
        example = os.path.join(pattern, "*.csv")
        raise DataError(f"{pattern} is a folder: name its files with a glob, such as {example!r}")
    if os.path.exists(path):
        raise DataError(f"{pattern} is a pipe or device, which cannot be read twice: save it first")
    if found := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        return found
    note = " (only local files are read)" if "://" in pattern else ""
    raise DataError(f"{pattern}: no such file{note}")

"""Results as text for a terminal, and as HTML for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Section(NamedTuple):
    """A titled table whose first column names the rows, with lines of notes under it."""

    title: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        table = [list(map(printable, row)) for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in table
        ]
        return "\n".join(filter(None, [printable(self.title), *lines, *map(printable, self.notes)]))

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = row("th", self.header) + "".join(row("td", cells) for cells in self.rows)
        title = f"<p><b>{escape(self.title)}</b></p>" if self.title else ""
        table = f"<table>{body}</table>" if self.rows else ""
        notes = f"<p>{'<br>'.join(map(escape, self.notes))}</p>" if self.notes else ""
        return title + table + notes


class Report(str):
    """Text that prints without quotes, and that a notebook shows as tables."""

    sections: Sequence[Section]

    def __new__(cls, sections: Sequence[Section]) -> "Report":
        report = super().__new__(cls, "\n".join(section.text() for section in sections))
        report.sections = sections
        return report

    def __getnewargs__(self) -> tuple[Sequence[Section]]:  # type: ignore[override]
        return (self.sections,)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(section.html() for section in self.sections)


def printable(text: str) -> str:
    """Spell out control characters, so that a column's name cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

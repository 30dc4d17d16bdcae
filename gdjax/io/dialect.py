"""The decimal mark and the form of dates, which belong to a whole table.

The first cell in a used column that can be read in only one way settles each. The search starts
only when a cell needs the answer, so a table of whole numbers costs no extra pass.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from gdjax.data.block import Reading
from gdjax.io import cells
from gdjax.io.values import Text, kind_of

_DATE_FORMATS = [
    date + time
    for date in [
        *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
        *("%d %B %Y", "%d %b %Y", "%d-%b-%Y", "%B %d, %Y", "%b %d, %Y"),
    ]
    for time in ("", " %H:%M", " %H:%M:%S")
]


class Dialect:
    """Fills in what the options left open in `reading`.

    Args:
        earlier: how a model's own table was read, which stands where this table is ambiguous.
        head: the first rows of a text file, by column name.
        used: the names of the columns that can settle anything.
        scan: starts a pass that yields those columns' names and text, batch by batch.
    """

    def __init__(
        self,
        reading: Reading,
        earlier: Reading,
        head: dict[str, Text],
        used: Sequence[str],
        scan: Callable[[], Iterable[tuple[str, Text]]],
    ) -> None:
        self.reading, self.earlier, self._head, self._scan = reading, earlier, head, scan
        self._lock, self._searched = threading.Lock(), set[str]()
        shown = (_shown_mark(head[name]) for name in used if name in head)
        reading.decimal = reading.decimal or next(filter(None, shown), None)

    def decimal(self) -> str | None:
        """The decimal mark, or None if the table leaves it open."""
        return self._settled("decimal", self._find_decimal)

    def date_format(self) -> str | None:
        """The format of dates that do not start with the year, or None if it is left open."""
        return self._settled("date_format", self._find_date_format)

    def _settled(self, name: str, find: Callable[[], str | None]) -> str | None:
        with self._lock:
            if getattr(self.reading, name) is None and name not in self._searched:
                setattr(self.reading, name, find())
                self._searched.add(name)
        found: str | None = getattr(self.reading, name)
        return found

    def _find_decimal(self) -> str | None:
        # By column: the most digits in a cell like 123, and before the point in one like 1.234.
        whole, points, commas = Counter[str](), Counter[str](), False
        for name, text in self._scan():
            if mark := _shown_mark(text):
                return mark
            for cell in text.written() if kind_of(text) == "number" else ():
                digits, point, _ = cell.lstrip("+-").partition(".")
                kind, commas = points if point else whole, commas or "," in digits
                kind[name] = max(kind[name], len(digits))
        if self.earlier.decimal and self.earlier.separator == self.reading.separator:
            return self.earlier.decimal
        # Three decimals in every cell of a column are decimals, unless anything hints at thousands.
        european = self.reading.separator == ";" or "," in map(_shown_mark, self._head.values())
        mixed = list(points & whole)
        if self.reading.separator in (",", " "):  # programs write 2 beside 1.125, but seldom 920
            mixed = [name for name in mixed if points[name] < 3 == whole[name]]
        return "." if points and not (commas or mixed or european) else None

    def _find_date_format(self) -> str | None:
        earlier = [self.earlier.date_format] if self.earlier.date_format else []
        fitting = list(dict.fromkeys(earlier + _DATE_FORMATS))
        for _, text in self._scan():
            dates = filter(cells.DATE_LIKE.fullmatch, text.written())
            in_doubt = [date for date in dates if not cells.YEAR_FIRST.fullmatch(date)]
            if in_doubt and kind_of(text) == "date":
                fitting = [f for f in fitting if all(cells.in_format(d, f) for d in in_doubt)]
            if len(fitting) < 2:
                break
        # Formats that name the month cannot disagree.
        settled = len(fitting) == 1 or (fitting and (fitting[0] in earlier or "%B" in fitting[0]))
        return fitting[0] if settled else None


def _shown_mark(text: Text) -> str | None:
    """The decimal mark of the first cell that can have no other, in a column of numbers."""
    for cell in text.written():
        if cells.has_mark(cell) and not cells.EITHER_MARK.fullmatch(cell):
            marks = [mark for mark in ".," if cells.plain(cell, mark)]
            if len(marks) == 1:
                return marks[0] if kind_of(text) == "number" else None
    return None

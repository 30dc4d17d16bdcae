"""What the text of one cell means: a number, a date, a category's level, or nothing."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

# No value, in any column of a text file or workbook.
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"}
)
# No value among numbers or dates, in any letter case. "None" and "Na" can be real categories.
NO_NUMBER = frozenset({cell.lower() for cell in MISSING} | {"none", "-nan", r"\n"})
BOOLEANS = {"false": 0.0, "true": 1.0}

NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)", re.IGNORECASE)
_GROUPED = {
    None: re.compile(r"[-+]?[1-9]\d{0,2}(['’\s]\d{3})+"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
_SWAP_MARKS = str.maketrans(".,", ",.")
# These two match more than can be read, so that an odd spelling is an error and not a category.
NUMBER_LIKE = re.compile(
    r"[-+−($€£¥\s]*([.,]?\d+([.,'’\s]\d{3})*([.,]\d*)?(e[-+]?\d+)?|inf(inity)?)[-%)$€£¥\s]*",
    re.IGNORECASE,
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_LIKE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([T ,]+\d.*)?",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(.*)")
_DATE_FORMATS = [
    date + time
    for date in [
        *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
        *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
    ]
    for time in ("", " %H:%M", " %H:%M:%S")
]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Spelling(NamedTuple):
    """How a source writes numbers and dates."""

    decimal: str | None = None  # None if unknown: a point is then accepted, but no comma
    date_format: str | None = None


def is_blank(cell: str) -> bool:
    """Whether a cell among numbers or dates has no value."""
    return cell.strip().lower() in NO_NUMBER


def is_value(cell: str) -> bool:
    """Whether a stripped cell looks like a number, date or boolean, rather than a name."""
    return bool(
        NUMBER_LIKE.fullmatch(cell) or DATE_LIKE.fullmatch(cell) or cell.lower() in BOOLEANS
    )


def number(cell: str, spelling: Spelling) -> float:
    """A cell's number, or NaN if it has none. A ValueError says what is wrong with any other."""
    if is_blank(cell):
        return math.nan
    digits = cell.strip().replace("−", "-")
    if _GROUPED[spelling.decimal].fullmatch(digits):
        digits = re.sub(rf"[^-\d{spelling.decimal or ''}]", "", digits)
    if spelling.decimal == ",":
        digits = digits.translate(_SWAP_MARKS)
    if not NUMBER.fullmatch(digits):
        if re.fullmatch(r"[-+]?[\d.\s]*\d,[\d,.]+", digits):
            raise ValueError(
                "is not a number as it stands: set the option decimal to ',' or '.', whichever "
                "the file uses as its decimal mark"
            )
        raise ValueError(
            "is not a number: correct it or, for a feature with categories, name it in categorical"
        )
    value = float(digits)
    # Longer runs of digits are how some programs print large floats.
    if 2**53 <= abs(value) <= 2**64 and digits.lstrip("+-").isdigit() and int(digits) != value:
        raise ValueError(
            "is a whole number that float64 would round: subtract an offset or write it as a "
            "float, or leave the column out of features if it is an identifier"
        )
    return value


def days(cell: str, spelling: Spelling) -> float:
    """A cell's date in days since 1970-01-01, taking a time with no zone as UTC."""
    if is_blank(cell):
        return math.nan
    cell = cell.strip()
    year_first = _YEAR_FIRST.fullmatch(cell)
    try:
        try:
            moment = datetime.strptime(cell, spelling.date_format) if spelling.date_format else None
        except ValueError:
            moment = None  # other columns of the same file may start with the year
        if moment is None:
            iso = "{}-{:0>2}-{:0>2}{}".format(*year_first.groups()) if year_first else ""
            moment = datetime.fromisoformat(iso.removesuffix(" UTC"))
    except ValueError:
        raise ValueError(
            f"is not a date of the form {spelling.date_format or '2024-01-31'}: correct it, or "
            "set the option date_format, such as '%d/%m/%Y' or '%m/%d/%Y'"
        ) from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86400


def is_date(cell: str, spelling: Spelling) -> bool:
    try:
        return bool(DATE_LIKE.fullmatch(cell) or (spelling.date_format and days(cell, spelling)))
    except ValueError:
        return False


def find_date_format(sample: Iterable[str]) -> str | None:
    """The format of the dates that end with the year, if the sample leaves no doubt of it."""
    dates = [c for c in set(sample) if DATE_LIKE.fullmatch(c) and not _YEAR_FIRST.fullmatch(c)]
    fitting = []
    for form in _DATE_FORMATS if dates else ():
        with suppress(ValueError):
            if all(datetime.strptime(date, form) for date in dates):
                fitting.append(form)
    return fitting[0] if len(fitting) == 1 else None


def label(cell: str) -> str:
    """A cell as a level: the space around it and the way accents are stored do not count."""
    return unicodedata.normalize("NFC", cell.strip())


def shortest(level: str, spelling: Spelling) -> str:
    """One spelling for a level that is a number, so that 1, 1.0 and 1e0 are all "1".

    Plain digits stay as they are, which keeps leading zeros and long codes.
    """
    if level.lower() in BOOLEANS:
        return level.lower()
    digits = level.translate(_SWAP_MARKS) if spelling.decimal == "," else level
    if not NUMBER.fullmatch(digits) or digits.lstrip("-").isdigit():
        return level
    return repr(float(digits) + 0.0).removesuffix(".0")

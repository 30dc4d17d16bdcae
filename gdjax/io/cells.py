"""What the text of one cell means: a number, a date, a duration, a category's level, or nothing."""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

# No value, in any column of a text file or workbook.
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"}
)
# No value among numbers or dates, in any letter case. "None" and "Na" can be real categories.
NO_NUMBER = frozenset({cell.lower() for cell in MISSING} | {"none", "-nan", r"\n", "."})
BOOLEANS = {"false": 0.0, "true": 1.0}
SHEET_ERROR = re.compile(r"#{3,}|#N/A|#[A-Z/0]+[!?]")  # what a spreadsheet shows for a fault
EXACT_INTEGERS = 2**53  # float64 holds every whole number up to this
SECONDS_IN_A_DAY = 86_400

_PLAIN = r"([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?"
NUMBER = re.compile(rf"[-+]?({_PLAIN})", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([,'’\s][0-9]{3})+(\.[0-9]*)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
EITHER_MARK = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")  # 1.234 and 1,234 could be thousands
_SIGNS = "$€£¥₹₩₽₺₪"
CURRENCY = re.compile(rf"\s*([{_SIGNS}])\s*")

# These match more than can be read, so that an odd spelling is an error and not a category.
NUMBER_LIKE = re.compile(
    rf"([a-z]{{1,2}}\$|(usd|eur|gbp|chf) )?[-+−({_SIGNS}\s]*"
    rf"([.,]?\d++([.,'’\s]\d{{3}})*([.,]\d*)?(e[-+]?\d+)?|inf(inity)?)[-%){_SIGNS}\s]*",
    re.IGNORECASE,
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_LIKE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([T ,]+\d.*)?",
    re.IGNORECASE,
)
DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(-?)(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(.*)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_blank(cell: str) -> bool:
    """Whether a cell among numbers or dates has no value."""
    return cell.strip().lower() in NO_NUMBER


def is_value(cell: str) -> bool:
    """Whether a stripped cell looks like a number, time or boolean, rather than a name."""
    forms = (NUMBER_LIKE, DATE_LIKE, DURATION)
    return any(form.fullmatch(cell) for form in forms) or cell.lower() in BOOLEANS


def has_mark(cell: str) -> bool:
    return ("." in cell or "," in cell) and not is_blank(cell)


def plain(cell: str, mark: str) -> str | None:
    """A number with this decimal mark as Python would write it, or None if it is not one."""
    digits = cell.translate(_SWAP_MARKS) if mark == "," else cell
    if NUMBER.fullmatch(digits):
        return digits
    digits = CURRENCY.sub("", digits, count=1).strip().replace("−", "-")
    percent, digits = digits.endswith("%"), digits.removesuffix("%").rstrip()
    if _GROUPED.fullmatch(digits):
        digits = re.sub(r"[^-\d.]", "", digits)
    if not NUMBER.fullmatch(digits):
        return None
    return str(Decimal(digits).scaleb(-2)) if percent and math.isfinite(float(digits)) else digits


def number(cell: str, mark: str | None) -> float:
    """A cell's number, or NaN if it has none. A ValueError says what is wrong with any other."""
    if is_blank(cell):
        return math.nan
    digits = plain(cell, mark or ".")
    if digits is None or (mark is None and has_mark(cell)):
        if not (plain(cell, ".") or plain(cell, ",")):
            raise ValueError(
                "is not a number: correct it or, for a feature with categories, name it in "
                "categorical"
            )
        if mark:
            raise ValueError(f"does not have the table's decimal mark, {mark!r}: correct it")
        raise ValueError(
            "could have a decimal mark or a thousands mark: set the option decimal to '.' or ','"
        )
    value = float(digits)
    # Longer runs of digits are how some programs print large floats.
    whole = EXACT_INTEGERS <= abs(value) <= 2**64 and digits.lstrip("+-").isdigit()
    if whole and int(digits) != value:
        raise ValueError(
            "is a whole number that float64 would round: subtract an offset or write it as a "
            "float, or leave the column out of features if it is an identifier"
        )
    return value


def in_format(cell: str, date_format: str | None) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(cell, date_format) if date_format else None
    return None


def days(cell: str, date_format: str | None) -> float:
    """A cell's date in days since 1970-01-01, taking a time with no zone as UTC."""
    if is_blank(cell):
        return math.nan
    cell = cell.strip()
    moment = in_format(cell, date_format)
    if moment is None and (year_first := YEAR_FIRST.fullmatch(cell)):
        with suppress(ValueError):
            iso = "{}-{:0>2}-{:0>2}{}".format(*year_first.groups())
            moment = datetime.fromisoformat(iso.removesuffix(" UTC"))
    if moment is None:
        raise ValueError(
            f"is not a date of the form {date_format or '2024-01-31'}: correct it, or "
            "set the option date_format, such as '%d/%m/%Y' or '%m/%d/%Y'"
        )
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / SECONDS_IN_A_DAY


def duration(cell: str) -> float:
    """A cell's duration, or its time since midnight, in days."""
    if is_blank(cell):
        return math.nan
    if not (found := DURATION.fullmatch(cell.strip())):
        raise ValueError("is not a duration such as 1:30:00 or 2 days 01:30:00")
    whole_days, minus, hours, minutes, seconds = found.groups()
    rest = (3600 * int(hours) + 60 * int(minutes) + float(seconds)) / SECONDS_IN_A_DAY
    return int(whole_days or 0) + (-rest if minus else rest)


def label(cell: str) -> str:
    """A cell as a level: the space around it and the way accents are stored do not count."""
    return unicodedata.normalize("NFC", cell.strip())


def plain_spaces(text: str) -> str:
    """Text copied from a web page has no-break spaces, which look like any others."""
    return text.replace("\u00a0", " ")


def by_value(level: str) -> str:
    """One spelling for all that have the same value. Plain digits keep their leading zeros."""
    if level.lower() in BOOLEANS:
        return level.lower()
    digits = level.replace(",", ".")
    if not NUMBER.fullmatch(digits) or digits.lstrip("-").isdigit():
        return level
    return repr(float(digits) + 0.0).removesuffix(".0")


def as_level(label: str) -> str:
    """1, 1.0 and 1e0 are the level "1". A fraction may be a code, so 1.1 and 1.10 stay apart."""
    short = by_value(label)
    return label if "." in short or EITHER_MARK.fullmatch(label) else short

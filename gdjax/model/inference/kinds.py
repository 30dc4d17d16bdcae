"""The kinds of covariance that `cov` can ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gdjax.core.arguments import whole_number
from gdjax.errors import DataError

NAMED = ("classical", "HC0", "HC1", "HC2", "HC3")
SERIAL = ("hac", "nw", "neweywest")  # what other libraries call Newey–West errors
FEW_WAYS = 4  # a list of at most this many names or arrays was meant as ways to cluster
CHOICES = (
    f"cov must be {', '.join(map(repr, NAMED))}, gdjax.HAC(lags), gdjax.Cluster(a, b) or cluster "
    "labels"
)


@dataclass(frozen=True)
class HAC:
    """Newey–West errors, for rows in time order whose noise is correlated up to `lags` rows apart.

    For n rows, `lags` is by default ⌊4·(n / 100)^(2/9)⌋. Noise with a long memory needs more.
    """

    lags: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "lags", whole_number("HAC's lags", self.lags, 0))


@dataclass(frozen=True, eq=False)
class Cluster:
    """Errors for noise that is correlated among rows that share a first label, or a second.

    Each way to cluster is a label for every row, or the name of a table's column.
    """

    first: Any
    second: Any = None

    def __post_init__(self) -> None:
        if self.first is None:
            raise DataError("Cluster needs a label for each row or a column's name, not None")


Kind: TypeAlias = str | HAC  # one of NAMED, or "clustered"


def kind_of(cov: Any) -> Kind:
    """It is "clustered" if `cov` holds labels or names their column."""
    if isinstance(cov, HAC):
        return cov
    spelt = {name.lower(): name for name in NAMED}
    return spelt.get(cov.lower(), "clustered") if isinstance(cov, str) else "clustered"


def for_rows(kind: Kind, rows: int) -> Kind:
    """With any lags set."""
    if not isinstance(kind, HAC):
        return kind
    if kind.lags is None:
        return HAC(min(int(4 * (rows / 100) ** (2 / 9)), rows - 1))
    if kind.lags >= rows:
        raise DataError(f"HAC's lags must be fewer than the {rows:,} rows, not {kind.lags:,}")
    return kind


def name_of(kind: Kind) -> str:
    return "HAC" if isinstance(kind, HAC) else kind


def lags_of(kind: Kind) -> int | None:
    return kind.lags if isinstance(kind, HAC) else None


def groupings(cov: Any) -> tuple[Any, ...]:
    """The labels, or their columns' names, for each way of clustering."""
    if isinstance(cov, Cluster):
        return (cov.first,) if cov.second is None else (cov.first, cov.second)
    return (cov,) if kind_of(cov) == "clustered" else ()


@contextmanager
def explaining(cov: Any, of_table: bool) -> Iterator[None]:
    """Around the opening of rows: a `cov` that does not suit them gets the call that was meant."""
    if cov is HAC or cov is Cluster:
        raise DataError(f"cov needs a call, as in cov=gdjax.{cov.__name__}(…)")
    named = isinstance(cov, str) and bool(groupings(cov))
    if cov is None or isinstance(cov, bool | int | float) or (named and not of_table):
        raise DataError(_advice(cov) or f"{CHOICES}, not {cov!r}")
    try:
        yield
    except DataError as error:
        if type(error) is not DataError or (named and repr(cov) not in str(error)):
            raise
        if advice := _advice(cov):
            raise DataError(advice) from None
        if named:
            raise DataError(f"{error}; {CHOICES}") from None
        raise


def _advice(cov: Any) -> str | None:
    """For the forms that other libraries take."""
    if isinstance(cov, str):
        if "".join(filter(str.isalpha, cov.lower())) not in SERIAL:
            return None
        return f"for Newey–West errors, use cov=gdjax.HAC() or cov=gdjax.HAC(lags), not {cov!r}"
    for ways in groupings(cov):
        listed = isinstance(ways, list | tuple) and 0 < len(ways) <= FEW_WAYS
        if listed and all(isinstance(way, str) for way in ways):
            call = f"gdjax.Cluster({', '.join(map(repr, ways[:2]))})"
            limit = ", which takes at most two" if len(ways) > 2 else ""
            return f"to cluster by columns, use cov={call}{limit}, not the list {list(ways)!r}"
        if (listed and np.ndim(ways[0])) or getattr(ways, "shape", ())[1:] == (2,):
            return "to cluster in two ways, pass each set of labels by itself: gdjax.Cluster(a, b)"
    return None

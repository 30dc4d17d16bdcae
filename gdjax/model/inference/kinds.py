"""The kinds of covariance that `cov` can ask for."""

from dataclasses import dataclass
from typing import Any

NAMED = ("classical", "HC0", "HC1", "HC2", "HC3")


@dataclass(frozen=True, eq=False)
class Cluster:
    """Errors that may be correlated within each group. Each way is labels or a column's name."""

    first: Any
    second: Any = None


def kind_of(cov: Any) -> str:
    """One of NAMED, or "clustered" if `cov` holds labels or names their column."""
    spelt = {name.lower(): name for name in NAMED}
    return spelt.get(cov.lower(), "clustered") if isinstance(cov, str) else "clustered"


def groupings(cov: Any) -> tuple[Any, ...]:
    """The labels, or their columns' names, for each way of clustering."""
    if isinstance(cov, Cluster):
        return (cov.first,) if cov.second is None else (cov.first, cov.second)
    return (cov,) if kind_of(cov) == "clustered" else ()

"""What a fit knows of θ's sampling error, in whichever form suits the number of its terms."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import numpy as np

from gdjax.arrays import Array, Bools, Floats
from gdjax.data.compact import Compact
from gdjax.design.design import Design
from gdjax.errors import DataError

BLIND_SHARE = 1e-3  # of a direction's length, so a millionth of its variance, may go unestimated
CANCELLED = 1e-10  # a two-way variance below this share of its first two terms is only rounding

Known = TypeVar("Known", bound="Covariance")


@dataclass(frozen=True)
class Covariance:
    """Arrays are over the p coefficients in use, and hold NaN where the data cannot tell."""

    kind: str
    degrees_of_freedom: float  # of Student's t; infinite for the normal distribution
    identified: Bools  # (p,), whether the data fixes each θ
    f_value: Floats  # Wald's F that every slope is 0, (k,); NaN except for the squared loss
    f_degrees_of_freedom: float  # of its denominator
    _: KW_ONLY
    clusters: tuple[int, ...] = ()  # how many, for each way of clustering
    lags: int | None = None  # of Newey–West errors
    conservative: Bools | None = None  # (p,), with two ways: see `less_overlap`

    def stderr(self) -> Floats:
        """(p, k)."""
        raise NotImplementedError

    def matrix(self) -> Floats:
        """(p, p, k)."""
        raise NotImplementedError

    def of_predictions(self, design: Design, X: Array | Compact, slices: int) -> Floats:
        """The standard error of h at each row, (b, k)."""
        raise NotImplementedError

    def condition_number(self) -> float:
        """Of the weighted columns in the user's units, given that they are independent."""
        raise NotImplementedError

    @property
    def curves(self) -> bool:
        """Whether the loss curved upwards on average, as any standard error needs."""
        return True


def less_overlap(added: Floats, overlap: Floats) -> Floats:
    """Two-way standard errors, √(added² − overlap²).

    Where that variance is not positive, the overlap stays in. The sum of the two one-way variances
    is then left, which errs on the wide side.
    """
    share = 1 - np.square(np.divide(overlap, added, out=np.zeros_like(added), where=added > 0))
    return added * np.sqrt(np.where(share > CANCELLED, share, 1))


def matrix_less_overlap(added: Floats, overlap: Floats) -> Floats:
    """The same for covariances (p, p, k). A coefficient that keeps its overlap keeps it in all."""
    whole, own = added.diagonal().T, overlap.diagonal().T
    positive = whole - own > CANCELLED * whole
    return added - np.where(positive[:, None] & positive[None], overlap, 0)


def marking_conservative(known: Known) -> Known:
    """For a form that has an `overlap`."""
    if len(known.clusters) < 2:
        return known
    without: dict[str, Any] = {"overlap": None}
    errors = known.stderr()
    kept = (errors > 0) & (errors == replace(known, **without).stderr())
    return replace(known, conservative=kept.any(axis=1))


@dataclass(frozen=True)
class Marginals(Covariance):
    """The standard errors alone, as a saved model of many sparse columns keeps them."""

    errors: Floats

    def stderr(self) -> Floats:
        return self.errors

    def matrix(self) -> Floats:
        return np.where(np.eye(len(self.errors), dtype=bool)[..., None], self.errors**2, np.nan)

    def of_predictions(self, design: Design, X: Array | Compact, slices: int) -> Floats:
        raise DataError(
            "a saved model of so many sparse columns keeps its standard errors but not their "
            "covariances, so it has no intervals: take them before saving"
        )

    def condition_number(self) -> float:
        return np.nan

"""What a fit knows of θ's sampling error, in whichever form suits the number of its terms."""

from dataclasses import dataclass

import numpy as np

from gdjax.arrays import Array, Bools, Floats
from gdjax.data.compact import Compact
from gdjax.design.design import Design
from gdjax.errors import DataError

BLIND_SHARE = 1e-3  # of a direction's length, so a millionth of its variance, may go unestimated


@dataclass(frozen=True)
class Covariance:
    """Arrays are over the p coefficients in use, and hold NaN where the data cannot tell."""

    kind: str
    degrees_of_freedom: float  # of Student's t; infinite for the normal distribution
    identified: Bools  # (p,), whether the data fixes each θ
    f_value: Floats  # Wald's F that every slope is 0, (k,); NaN except for the squared loss
    f_degrees_of_freedom: float  # of its denominator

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

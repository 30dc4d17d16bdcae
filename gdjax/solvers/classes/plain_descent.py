"""The user's own update for the multinomial loss."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.solvers.large.plain_descent import LargePlainDescent
from gdjax.solvers.plain_descent import check_size


@dataclass(frozen=True)
class ClassPlainDescent(LargePlainDescent):
    @property
    def classes(self) -> int:
        return len(self.dataset.source.reading.classes)

    @cached_property
    def data(self) -> tuple[Any, Array, Array | None]:
        """y has a column for each class."""
        X, y, weights = super().data
        check_size(len(y) * self.classes)
        return X, 1.0 * (y == np.arange(self.classes)), weights

    @property
    def start(self) -> Floats:
        shape = len(self.penalty.metric), self.classes
        return np.zeros(shape) if self.theta0 is None else self.theta0

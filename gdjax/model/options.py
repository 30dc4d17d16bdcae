"""The options of a fit, checked before any row is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from gdjax.arrays import A, Floats, namespace
from gdjax.core.arguments import Schedule, check_update, rate, real_number, whole_number
from gdjax.core.losses import Loss, RowLoss, as_loss
from gdjax.data.arrays import as_numbers
from gdjax.data.block import Roles
from gdjax.design.terms import Degree, Terms
from gdjax.errors import DataError, suggestion
from gdjax.io.formula.syntax import has_intercept
from gdjax.model.inference.kinds import Kind, kind_of
from gdjax.solvers.plain_descent import Update
from gdjax.solvers.problem import Specification


def listed(name: str, values: Any) -> list[Any]:
    """The values to try for an option. A lone value is a list of one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    lone = isinstance(values, Mapping | str) or not isinstance(values, Iterable)
    found = [values] if lone else list(values)
    if not found or any(value is None for value in found):
        raise DataError(f"{name} must list one value or more, not {values!r:.80}")
    return [value.item() if isinstance(value, np.generic) else value for value in found]


@dataclass(frozen=True)
class Options:
    """See `fit`."""

    formula: Any = None
    features: Any = None
    categorical: Any = None
    degree: Degree = 1
    intercept: bool = True
    weights: Any = None
    offset: Any = None
    loss: str | RowLoss = "squared"
    l2: float = 0.0
    l1: float = 0.0
    standardize: bool = False
    cov: Any = "classical"
    learning_rate: float | Schedule | None = None
    steps: int | None = None
    tol: float | None = None
    theta0: Any = None
    optimizer: Any = None
    batch_size: int | None = None
    seed: int = 0
    record_every: int | None = None
    device: Any = None

    def __post_init__(self) -> None:
        # Plain Python numbers, since an int8 would overflow and a JAX scalar would round sums.
        keep = partial(object.__setattr__, self)
        keep("loss", as_loss(self.loss))
        keep("learning_rate", rate(self.learning_rate))
        for name in ("tol", "l2", "l1"):
            keep(name, real_number(name, getattr(self, name), zero=True))
        if self.l2 is None or self.l1 is None:
            raise DataError("l2 and l1 must be numbers, not None")
        for name, least in (("steps", 0), ("batch_size", 1), ("record_every", 1)):
            keep(name, whole_number(name, getattr(self, name), least))
        keep("seed", whole_number("seed", self.seed, 0, 2**32 - 1))
        for name in ("intercept", "standardize"):
            if np.ndim(getattr(self, name)) or getattr(self, name) not in (True, False):
                raise DataError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.formula is not None and not has_intercept(self.formula):
            keep("intercept", False)
        if self.batch_size and not self.sets_update:
            raise DataError("batch_size needs a learning_rate or an optimizer")
        check_update(self.learning_rate, self.optimizer)

    @staticmethod
    def of(given: Mapping[str, Any], plurals: Mapping[str, str], **fixed: Any) -> "Options":
        """From keyword arguments. `plurals` names the lists that take the place of options."""
        known = [plurals.get(field.name, field.name) for field in fields(Options)]
        for name in given:
            if name not in known:
                raise DataError(f"unknown option {name!r}; {suggestion(name, known)}")
        return Options(**given, **fixed)

    @property
    def row_loss(self) -> Loss:
        return as_loss(self.loss)

    @property
    def sets_update(self) -> bool:
        """Whether the user chose the update, which then runs on the user's own columns."""
        return self.learning_rate is not None or self.optimizer is not None

    @property
    def covariance(self) -> Kind:
        return kind_of(self.cov)

    def roles(self, groups: tuple[Any, ...]) -> Roles:
        loss, chosen = self.row_loss, (self.features, self.categorical, self.formula)
        beside = self.weights, self.offset, groups
        return Roles(*chosen, *beside, loss.domain, loss.labels, bool(self.intercept))

    def specification(self, terms: Terms) -> Specification:
        intercept, standardize = bool(self.intercept), bool(self.standardize)
        return Specification(terms, intercept, self.row_loss, self.l2, self.l1, standardize)

    @property
    def update(self) -> Update:
        return Update(**{name: getattr(self, name) for name in Update._fields})

    def start(self, terms: int, targets: int) -> Floats | None:
        """θ₀ as a matrix, with a row for each θ in use and a column for each target."""
        if self.theta0 is None:
            return None
        given = np.asarray(as_numbers(self.theta0, "theta0"), float)
        if not np.isfinite(given).all():
            raise DataError(f"theta0 must be finite, not {self.theta0!r:.80}")
        return self.shaped_start(given, terms, targets)

    def shaped_start(self, theta0: A, terms: int, targets: int) -> A:
        rows = terms if self.intercept else terms - 1
        matrix: A = namespace(theta0).reshape(theta0, (-1, 1)) if theta0.ndim < 2 else theta0
        if matrix.shape != (rows, targets):
            shape = (rows,) if targets == 1 else (rows, targets)
            raise DataError(f"theta0 must have shape {shape}, not {theta0.shape}")
        return matrix

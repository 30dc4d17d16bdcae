"""What `fit` returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.data.block import Column, Source, names_in
from gdjax.data.compact import Compact
from gdjax.display import Report
from gdjax.errors import DataError
from gdjax.io.table import is_table
from gdjax.model.inference.covariance import Covariance
from gdjax.model.predictor import Predictor
from gdjax.model.score import Score, score
from gdjax.model.summary import coefficient_table, critical_value, summarise, why_no_errors

PerTarget: TypeAlias = Any  # a number, or (k,) if y had an axis of targets


class Interval(NamedTuple):
    prediction: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. With k targets, each figure that belongs to a target gains a last axis."""

    theta: Floats  # (p,): the intercept first, if any, and then the terms
    targets: tuple[str, ...]
    rows: int  # used, so not counting those of zero weight or with a missing value
    observations: float  # the same, or Σw where weights count repeated rows
    left_out: int  # rows with a missing value
    rank: int
    cost: float  # J on all the rows, penalty included
    costs: Floats  # J after 0, 1, … steps
    path: Floats | None  # θ after 0, record_every, … steps
    steps: int
    converged: bool
    r2: PerTarget
    log_likelihood: PerTarget  # NaN for a loss that is not a likelihood
    deviance: PerTarget  # for the squared loss, Σwr²
    l2: float
    l1: float
    standardize: bool
    device: str
    model: Predictor
    covariance: Covariance | None  # None where standard errors do not apply
    mcfadden_r2: float = math.nan  # for a classifier
    estimated_dispersion: float = math.nan  # for the gamma and Tweedie losses
    durbin_watson: PerTarget = math.nan  # near 2 unless neighbouring residuals are correlated
    durbin_watson_rows: int = 0  # the leading rows that it covers: all, unless there are many
    record_every: int | None = None
    path_costs: Floats | None = None  # J on all the rows at each θ of the path

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of each θ."""
        design = self.model.design
        return design.terms.names(names_in(self.model.columns))[design.first :]

    @property
    def loss(self) -> str:
        return self.model.loss.name

    @property
    def intercept(self) -> bool:
        return self.model.design.intercept

    @property
    def classes(self) -> tuple[Any, ...]:
        """A classifier's labels, in the order of θ's columns. A logistic fit predicts the last."""
        numbered = (0, 1) if self.model.loss.labels == "if text" else ()
        return tuple(self.model.reading.classes) or numbered

    @property
    def parameters(self) -> int:
        """The coefficients that are free, for each target."""
        return self.rank * (len(self.classes) - 1 if self.model.loss.per_class else 1)

    def _by_target(self, values: Floats) -> Any:
        """Drop the last axis if y had none."""
        return values if self.theta.ndim == 2 else values[..., 0][()]

    @property
    def stderr(self) -> Floats:
        """Of each θ; NaN with a penalty, without convergence, or where the data cannot tell."""
        if not self.covariance:
            return np.full_like(self.theta, np.nan)
        return np.reshape(self.covariance.stderr(), self.theta.shape)

    @property
    def cov(self) -> Floats:
        """The covariance of θ, (p, p), with NaN where `stderr` has."""
        if not self.covariance:  # a view, since there may be millions of terms
            return np.broadcast_to(np.nan, (len(self.theta), *self.theta.shape))
        cov: Floats = self._by_target(self.covariance.matrix())
        return cov

    @property
    def residual_sd(self) -> PerTarget:
        """√(Σwr² / (m − rank)), for the squared loss."""
        spare = self.rows - self.rank
        return np.sqrt(self.deviance / (spare if spare and self.model.loss.quadratic else math.nan))

    @property
    def dispersion(self) -> PerTarget:
        """φ, where y has the variance φ·V(mean) / w: Pearson's estimate, or 1 if it is fixed."""
        if self.model.loss.quadratic:
            return self.residual_sd**2
        return 1.0 if self.model.loss.counts_rows else self.estimated_dispersion

    @property
    def adjusted_r2(self) -> PerTarget:
        spare = self.observations - self.rank
        total = self.observations - 1 if self.model.centres_r2 else self.observations
        return 1 - (1 - self.r2) * total / (spare if spare > 0 else math.nan)

    @property
    def aic(self) -> PerTarget:
        return 2 * self.parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> PerTarget:
        return math.log(self.observations) * self.parameters - 2 * self.log_likelihood

    @property
    def condition_number(self) -> float:
        """Of the weighted columns in the user's units; NaN where standard errors do not apply."""
        if not self.covariance:
            return math.nan
        return self.covariance.condition_number() if self.rank == len(self.theta) else math.inf

    def predict(
        self,
        X: Any,
        interval: Literal["mean", "prediction"] | None = None,
        level: float = 0.95,
        *,
        offset: Any = None,
        unseen: Literal["error", "nan"] = "error",
    ) -> Any:
        """The mean response for each row: an array, or an `Interval` of three if one is asked for.

        Columns of a frame or file are matched by name, and a row with a missing value gives NaN.
        A multinomial fit gives a probability for each of `classes`. A "prediction" interval
        is for one new row of weight 1.
        """
        blocks = [np.zeros((1 if interval is None else 3, 0, *self.theta.shape[1:]))]
        blocks += self.predict_blocks(X, interval, level, unseen, offset)
        parts = np.concatenate(blocks, axis=1)
        return parts[0] if interval is None else Interval(*parts)

    def predict_blocks(
        self,
        X: Any,
        interval: str | None = None,
        level: float = 0.95,
        unseen: Literal["error", "nan"] = "error",
        offset: Any = None,
    ) -> Iterator[Floats]:
        """`predict` in flat memory: blocks (1, b), or (3, b) with the interval's two ends."""
        if interval not in (None, "mean", "prediction"):
            raise DataError(f"interval must be 'mean' or 'prediction', not {interval!r}")
        if interval and self.model.loss.per_class:
            raise DataError("the multinomial loss has no intervals for its probabilities")
        if interval == "prediction" and not self.model.loss.quadratic:
            raise DataError(f"the {self.loss} loss has only a 'mean' interval")
        if interval and not self.covariance:
            raise DataError(
                f"an interval needs standard errors, and there are none: {why_no_errors(self)}"
            )
        reach = None
        if interval and (known := self.covariance):
            critical = critical_value(level, known.degrees_of_freedom)
            scatter = self.residual_sd if interval == "prediction" else 0

            def reach(rows: Array | Compact) -> Floats:
                deviations = known.of_predictions(self.model.design, rows, self.model.slices)
                return np.asarray(critical * np.hypot(deviations, scatter))

        for ends in self.model.predictions(X, offset, unseen, reach):
            with np.errstate(over="ignore"):
                means = self.model.loss.mean(ends)
            if interval and self.model.loss.linked:  # a mean may fall as h rises
                means = np.stack([means[0], np.minimum(*means[1:]), np.maximum(*means[1:])])
            yield self._by_target(means)

    def score(self, X: Any, y: Any = None, weights: Any = None, offset: Any = None) -> Score:
        """R², RMSE and the mean loss on any rows. In a table, y defaults to the fitted targets."""
        return score(self.model, self.rows_of(X, y, weights, offset))

    def rows_of(
        self, X: Any, y: Any, weights: Any, offset: Any = None, inputs: tuple[Column, ...] = ()
    ) -> Source:
        """Any source, as the blocks that `score`, `verify` and the plots read."""
        y = list(self.targets) if y is None and is_table(X) else y
        return self.model.labelled(X, y, weights, offset, inputs)

    def table(self, level: float = 0.95) -> dict[str, Any]:
        """Columns with a row for each coefficient, as `pandas.DataFrame` and Polars take them."""
        return coefficient_table(self, level)

    def summary(self, level: float = 0.95) -> Report:
        """The coefficients and the statistics of the fit, as text that a notebook shows as HTML."""
        return summarise(self, level)

    def verify(self, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None) -> Any:
        """Check this fit on its rows against oracles that share no code with it."""
        from gdjax.audit import verify_fit

        return verify_fit(self, X, y, weights=weights, offset=offset)

    def plot(self, X: Any = None, y: Any = None, *, x: Any = None, **options: Any) -> Any:
        """`plot.along` the input x; else `plot.fit` on the rows; else `plot.costs`."""
        from gdjax import plot

        if x is not None:
            return plot.along(self, x, X, y, **options)
        return plot.costs(self, **options) if X is None else plot.fit(self, X, y, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `gdjax.load`."""
        from gdjax.model.saved import save

        save(self, path)

    def __repr__(self) -> str:
        return str(summarise(self, None))

    def _repr_html_(self) -> str:
        return summarise(self, None)._repr_html_()

"""`fit` as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from gdjax.arrays import Floats
from gdjax.core.losses import RowLoss
from gdjax.data.arrays import as_sparse
from gdjax.design.terms import Degree
from gdjax.errors import DataError
from gdjax.io.frames import is_frame, names_of, rereadable
from gdjax.model.fit import fit


class GDRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Linear and polynomial regression by gradient descent. The parameters are `gdjax.fit`'s.

    Attributes:
        coef_: θ without the intercept, (terms,) or (targets, terms).
        intercept_: a number or (targets,); 0.0 for a model with none.
        n_iter_: the steps taken.
        fit_: the whole `Fit`, with the names of the terms and their standard errors.
    """

    def __init__(
        self,
        *,
        degree: Degree = 1,
        intercept: bool = True,
        categorical: Any = None,
        loss: str | RowLoss = "squared",
        l2: float = 0.0,
        l1: float = 0.0,
        standardize: bool = False,
        cov: str = "classical",
        learning_rate: float | None = None,
        steps: int | None = None,
        tol: float | None = None,
        theta0: Any = None,
        optimizer: Any = None,
        batch_size: int | None = None,
        seed: int = 0,
        record_every: int | None = None,
        device: Any = None,
    ) -> None:
        self.degree = degree
        self.intercept = intercept
        self.categorical = categorical
        self.loss = loss
        self.l2 = l2
        self.l1 = l1
        self.standardize = standardize
        self.cov = cov
        self.learning_rate = learning_rate
        self.steps = steps
        self.tol = tol
        self.theta0 = theta0
        self.optimizer = optimizer
        self.batch_size = batch_size
        self.seed = seed
        self.record_every = record_every
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A frame with named columns is read in place, and may hold text and dates."""
        options = self.get_params(deep=False)
        X, names = _with_names(X)
        validate_data(self, X, y, skip_check_array=True)
        if names:  # scikit-learn does not find those of every frame
            self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)
            options["features"] = names
        else:
            X = self._as_array(X)
        y = check_array(y, ensure_2d=False, input_name="y", estimator=self)
        if sample_weight is not None:
            given = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else sample_weight
            sample_weight = check_array(given, ensure_2d=False, input_name="sample_weight")
            if not sample_weight.any():
                raise DataError("every sample weight is zero, so there are no rows to fit")
        result = fit(X, y, weights=sample_weight, **options)
        _refuse_gaps(result.left_out)
        self.fit_, self.n_iter_ = result, result.steps
        self.coef_ = result.theta[int(result.intercept) :].T.copy()
        self.intercept_ = result.theta[0].copy() if result.intercept else 0.0
        return self

    def predict(self, X: Any) -> Floats:
        """The mean response: for the logistic loss, a probability."""
        check_is_fitted(self, "fit_")
        X, names = _with_names(X)
        fitted = list(getattr(self, "feature_names_in_", ()))
        by_name = bool(names and fitted)
        rows = X if by_name else self._as_array(X)
        if not by_name or names != fitted:
            validate_data(self, X if names else rows, skip_check_array=True, reset=False)
            if by_name:
                raise DataError(f"The feature names should match those of the fit: {fitted!r:.200}")
        predictions: Floats = self.fit_.predict(rows)
        if by_name:
            _refuse_gaps(int(np.isnan(predictions).reshape(len(predictions), -1)[:, 0].sum()))
        return predictions

    def _as_array(self, X: Any) -> Any:
        """gdjax finds what is not finite in its own pass."""
        if hasattr(X, "todense") and not issparse(X):  # JAX's
            X = as_sparse(X).as_scipy()  # type: ignore[union-attr]
        return check_array(
            X, accept_sparse="csr", ensure_all_finite=False, input_name="X", estimator=self
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.loss == "squared"
        tags.input_tags.sparse = True
        return tags


def _with_names(X: Any) -> tuple[Any, list[object]]:
    """X in a form that can be read twice, and its column names if all of them are text."""
    if not is_frame(X):
        return X, []
    names = names_of(X := rereadable(X))
    return X, names if all(isinstance(name, str) for name in names) else []


def _refuse_gaps(rows: int) -> None:
    """scikit-learn's estimators leave no row out, where `gdjax.fit` on a frame would."""
    if rows:
        raise DataError(f"X has NaN or a missing value in {rows:,} rows: impute or drop them first")

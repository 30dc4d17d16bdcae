"""`fit` as scikit-learn estimators."""

from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from gdjax.arrays import Floats
from gdjax.core.losses import RowLoss
from gdjax.data.arrays import as_sparse
from gdjax.data.labels import counted
from gdjax.design.terms import Degree
from gdjax.errors import DataError
from gdjax.io.frames import is_frame, names_of, rereadable
from gdjax.model.fit import fit


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """What the two share: checking X as scikit-learn does, and passing it on."""

    def _fit(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> None:
        """A frame with named columns is read in place, and may hold text and dates."""
        options |= self.get_params(deep=False)
        X, names = _with_names(X)
        validate_data(self, X, y, skip_check_array=True)
        if names:  # scikit-learn does not find those of every frame
            self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)
            options["features"] = names
        else:
            X = self._as_array(X)
        y = check_array(y, ensure_2d=False, input_name="y", estimator=self)
        result = fit(X, y, weights=_as_weights(sample_weight, len(y)), **options)
        _refuse_gaps(result.left_out)
        self.fit_, self.n_iter_ = result, result.steps
        self.coef_ = result.theta[int(result.intercept) :].T.copy()
        self.intercept_ = result.theta[0].copy() if result.intercept else 0.0

    def _predict(self, X: Any, linear: bool = False) -> Floats:
        check_is_fitted(self, "fit_")
        X, names = _with_names(X)
        fitted = list(getattr(self, "feature_names_in_", ()))
        by_name = bool(names and fitted)
        rows = X if by_name else self._as_array(X)
        if not by_name or names != fitted:
            validate_data(self, X if names else rows, skip_check_array=True, reset=False)
            if by_name:
                raise DataError(f"The feature names should match those of the fit: {fitted!r:.200}")
        if linear:
            blocks = self.fit_.model.predictions(rows, None, "error", None)
            predictions: Floats = np.concatenate([ends[0] for ends in blocks])
        else:
            predictions = self.fit_.predict(rows)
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
        tags.input_tags.sparse = True
        return tags


class GDRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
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
        if self.loss == "multinomial":
            raise DataError("the multinomial loss is for classes: use GDClassifier")
        self._fit(X, y, sample_weight)
        return self

    def predict(self, X: Any) -> Floats:
        """The mean response: for the logistic loss, a probability."""
        return self._predict(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.loss == "squared"
        return tags


class GDClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic regression for two classes, and multinomial for more.

    The parameters are `gdjax.fit`'s, but l2 is not 0 by default, so that separable data has a fit.
    scikit-learn's C is 1 / (l2 · rows).

    Attributes:
        classes_: the labels, in order.
        coef_: θ without the intercept, (classes, terms); or (1, terms) for the later of two.
        intercept_: (classes,) or (1,).
        n_iter_: the steps taken.
        fit_: the whole `Fit`, whose classes are the positions in `classes_`.
    """

    def __init__(
        self,
        *,
        degree: Degree = 1,
        intercept: bool = True,
        categorical: Any = None,
        l2: float = 1e-4,
        l1: float = 0.0,
        standardize: bool = False,
        cov: str = "classical",
        learning_rate: float | None = None,
        steps: int | None = None,
        tol: float | None = None,
        optimizer: Any = None,
        batch_size: int | None = None,
        seed: int = 0,
        device: Any = None,
    ) -> None:
        self.degree = degree
        self.intercept = intercept
        self.categorical = categorical
        self.l2 = l2
        self.l1 = l1
        self.standardize = standardize
        self.cov = cov
        self.learning_rate = learning_rate
        self.steps = steps
        self.tol = tol
        self.optimizer = optimizer
        self.batch_size = batch_size
        self.seed = seed
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if y is None:
            validate_data(self, X, y, skip_check_array=True)  # raises in scikit-learn's words
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_ = np.unique(y[counted(_as_weights(sample_weight, len(y)), len(y))])
        if len(self.classes_) < 2:
            raise DataError(f"y has only one class, {self.classes_}: a fit needs two or more")
        codes = np.searchsorted(self.classes_, y).clip(0, len(self.classes_) - 1)
        loss = "logistic" if len(self.classes_) == 2 else "multinomial"
        self._fit(X, codes, sample_weight, loss=loss)
        self.coef_ = np.atleast_2d(self.coef_)
        self.intercept_ = self.intercept_ + np.zeros(len(self.coef_))
        return self

    def decision_function(self, X: Any) -> Floats:
        """h for each class, (m, K); or for two, the log odds of the later, (m,)."""
        h = self._predict(X, linear=True)
        return h[:, 0] if h.shape[1] == 1 else h

    def _for_each_class(self, X: Any) -> Floats:
        h = self.decision_function(X)
        return np.column_stack([0 * h, h]) if h.ndim == 1 else h

    def predict_proba(self, X: Any) -> Floats:
        """In the order of `classes_`, (m, K)."""
        return np.asarray(softmax(self._for_each_class(X), axis=1))

    def predict(self, X: Any) -> Any:
        """The most probable label."""
        positions = self._for_each_class(X).argmax(axis=1)
        return self.classes_[positions]


def _as_weights(sample_weight: Any, rows: int) -> Any:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(given, ensure_2d=False, input_name="sample_weight")
    if not weights.any():
        raise DataError("every sample weight is zero, so there are no rows to fit")
    return weights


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

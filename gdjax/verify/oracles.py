"""The textbook formulas, in NumPy float64, against which the fast path is checked."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gdjax.arrays import EPS, Floats
from gdjax.errors import DataError

MOST_FEEDBACK = 0.5  # the bound on an error may depend on that error by at most this share


def hand_gradient(theta: ArrayLike, X: ArrayLike, y: ArrayLike) -> Floats:
    """J′(θ) = Xᵀ(Xθ − y) / m, shaped like θ.

    X is (m, n) and includes any ones column. θ is (n,) for y of shape (m,) or (m, 1), and
    (n, k) for y of shape (m, k).
    """
    X, y = _rows(X, y)
    theta = _finite("theta", theta)
    (m, n), k = X.shape, y.size // len(y)
    if theta.shape != (n, k) and (theta.shape, k) != ((n,), 1):
        raise DataError(
            f"theta has shape {theta.shape}, but X of shape {X.shape} and y of shape {y.shape} "
            f"need {(n, *y.shape[1:])}"
        )
    gradient: Floats = X.T @ (X @ theta.reshape(n, k) - y.reshape(m, k)) / m
    return gradient.reshape(theta.shape)


def normal_equation(X: ArrayLike, y: ArrayLike) -> Floats:
    """Solve XᵀXθ = Xᵀy. X is (m, n); y of shape (m,) gives (n,), and (m, k) gives (n, k)."""
    X, y = _rows(X, y)
    theta, _ = _solve(X, y)
    if np.isnan(theta).any():
        raise DataError(
            f"XᵀX is singular in float64: the {X.shape[1]} columns of X are dependent, or nearly "
            f"so, on its {len(X)} rows. gdjax.fit handles such data"
        )
    return theta


def normal_equation_error(X: ArrayLike, y: ArrayLike) -> Floats:
    """Bound |normal_equation(X, y) − θ| for each coefficient; inf where no digit is certain."""
    return _solve(*_rows(X, y))[1]


def _solve(X: Floats, y: Floats) -> tuple[Floats, Floats]:
    """θ, which is NaN if G = XᵀX is singular, and a bound on its error.

    With column norms d, rounding moves G by at most γddᵀ and b = Xᵀy by at most γd‖y‖. So the
    error e obeys |e| ≤ |G⁻¹|(|b − Gθ| + γd(‖y‖ + dᵀ|θ|) + γd·dᵀ|e|), solved here for |e|.
    """
    (m, n), shape, y = X.shape, (X.shape[1], *y.shape[1:]), y.reshape(len(y), -1)
    # Dividing each column by a power of two prevents overflow, and changes no digit.
    largest = np.concatenate([np.maximum(a.max(axis=0), -a.min(axis=0)) for a in (X, y)])
    exponents = np.frexp(largest)[1]
    # Summing √m blocks of √m rows bounds the rounding by 2√m units, in place of m.
    block = math.isqrt(m) + 1
    gram, moments, y_squares = np.zeros((n, n)), np.zeros((n, y.shape[1])), np.zeros(y.shape[1])
    for start in range(0, m, block):
        rows = np.hstack([X[start : start + block], y[start : start + block]])
        inputs, targets = np.hsplit(np.ldexp(rows, -exponents), [n])
        gram += inputs.T @ inputs
        moments += inputs.T @ targets
        y_squares += (targets**2).sum(axis=0)
    eigenvalues = np.linalg.eigvalsh(gram)
    if eigenvalues[0] <= (n + 8) * EPS * eigenvalues[-1]:
        return np.full(shape, np.nan), np.full(shape, np.inf)

    theta = np.linalg.solve(gram, moments)
    inverse, norms = np.abs(np.linalg.inv(gram)), np.sqrt(np.diag(gram))
    spread = (2 * block + n + 2) * EPS * inverse @ norms
    error = inverse @ np.abs(moments - gram @ theta)
    error += np.outer(spread, np.sqrt(y_squares) + norms @ np.abs(theta))
    if (feedback := norms @ spread) < MOST_FEEDBACK:
        error += np.outer(spread, norms @ error / (1 - feedback))
    else:
        error[:] = np.inf
    unscale = exponents[None, n:] - exponents[:n, None]
    return np.ldexp(theta, unscale).reshape(shape), np.ldexp(error, unscale).reshape(shape)


def _rows(X: ArrayLike, y: ArrayLike) -> tuple[Floats, Floats]:
    X, y = _finite("X", X), _finite("y", y)
    if X.ndim != 2:
        raise DataError(f"X must have shape (rows, columns), not {X.shape}")
    if y.ndim not in (1, 2):
        raise DataError(f"y must have shape (rows,) or (rows, targets), not {y.shape}")
    if len(X) != len(y):
        raise DataError(f"X has {len(X)} rows but y has {len(y)}")
    if X.size == 0 or y.size == 0:
        raise DataError(f"no rows or no columns: X has shape {X.shape} and y has shape {y.shape}")
    return X, y


def _finite(name: str, values: ArrayLike) -> Floats:
    try:
        array = np.asarray(values)
        if array.dtype.kind == "c":
            raise TypeError("it is complex")
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} is not an array of real numbers: {error}") from error
    finite = np.isfinite(array)
    if not finite.all():
        index = np.unravel_index(finite.argmin(), array.shape)
        place = "".join(f", {axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
        raise DataError(f"{name} holds {'NaN' if np.isnan(array[index]) else 'infinity'}{place}")
    return array

"""A multinomial fit against the textbook formulas, in NumPy's float64 on the raw terms."""

from typing import Any

import jax
import numpy as np

from gdjax.arrays import EPS, Floats
from gdjax.core.objective import cost
from gdjax.data.block import Block
from gdjax.data.devices import float64_on
from gdjax.solvers.problem import CONVERGED
from gdjax.verify.audit import Check, Reference
from gdjax.verify.fit.oracle import Oracle, total

MOST_IN_HESSIAN = 1024  # terms × classes; with more, each θ is judged by its own step
GRADIENT_CELLS = 2**22  # of the sample on which autodiff is checked
ROUNDINGS = 256  # of a sum over rows, beside the sum of its terms' sizes
SLACK = 1e-9  # the relative error allowed to J and to the probabilities
FLAT = 1e-12  # a scaled curvature below this is that of a change which moves no prediction


def class_checks(oracle: Oracle) -> tuple[list[Check], int]:
    """With the number of rows."""
    fit, theta = oracle.fit, oracle.scaled(oracle.fit.theta)
    whole = theta.size <= MOST_IN_HESSIAN

    def sums(block: Block) -> tuple[Any, ...]:
        block, A, y, w = oracle.rows(block)
        p, marks, losses = _by_hand(A @ theta, y)
        slip = EPS * len(theta) * (abs(A) @ abs(theta)).max(axis=1, initial=0)  # of h
        missed = abs(fit.model.loss.mean(fit.model.linear(block.X)) - p).sum(axis=1)
        doubt = ROUNDINGS * EPS * abs(p - marks) + 2 * p * slip[:, None]
        derivatives = A.T @ (w[:, None] * (p - marks)), abs(A).T @ (w[:, None] * doubt)
        curvature = _hessian(A, p, w) if whole else (A * A).T @ (w[:, None] * p * (1 - p))
        figures = w @ losses, w @ slip, w @ missed, A.T @ w, (A * A).T @ w
        return len(w), w.sum(), *figures, *derivatives, curvature

    rows, weight, *found = total(oracle.dataset, sums)
    loss, slip, missed, means, squares, gradient, doubt, curvature = (a / weight for a in found)
    spreads = np.sqrt((squares - means**2).clip(0))[:, None]
    real = fit.standardize & (spreads**2 > ROUNDINGS * EPS * squares[:, None])
    metric = np.where(real, spreads, 1 / oracle.term_scales)
    metric[: int(fit.intercept)] = 0
    l2, l1 = fit.l2 * metric**2, fit.l1 * metric
    value = loss + (l2 * theta**2 / 2 + l1 * abs(theta)).sum()

    gradient = gradient + l2 * theta + l1 * np.sign(theta)
    gradient -= np.where(theta == 0, gradient.clip(-l1, l1), 0)
    if whole:
        step, error = _newton_step(curvature, gradient, doubt, l2, (theta != 0) | (l1 == 0))
    else:
        own = np.where(curvature + l2 > 0, curvature + l2, 1)
        step, error = gradient / own, doubt / own
    norms = np.sqrt(np.where(squares > 0, squares, 1))[:, None]
    size = max(abs(norms * theta).max(), 1e-3) / norms
    places = [[f"{name!r} of {label!r}" for label in fit.classes] for name in fit.names if whole]
    best = Reference("Newton step" if whole else "each θ's own step", theta - step, error, size)
    checks = [
        _gradient(oracle, theta),
        Reference("cost on the rows", value, 2 * slip).judge(
            "cost", fit.cost, SLACK * (value + 1e-3)
        ),
        Reference("softmax of Xθ", 1, 2 * slip).judge("predictions", 1 + missed, SLACK),
        best.judge("theta", theta, CONVERGED * size, places),
    ]
    return checks, int(rows)


def _by_hand(h: Floats, y: Floats) -> tuple[Floats, Floats, Floats]:
    """The probabilities, y with a column for each class, and each row's loss."""
    marks, logs = (
        1.0 * (y == np.arange(h.shape[1])),
        h - np.logaddexp.reduce(h, axis=1, keepdims=True),
    )
    return np.exp(logs), marks, -(marks * logs).sum(axis=1)


def _dense(A: Any) -> Floats:
    return A if isinstance(A, np.ndarray) else np.asarray(A.toarray())


def _hessian(A: Any, p: Floats, w: Floats) -> Floats:
    """Σw·aaᵀ ⊗ (diag(p) − ppᵀ), (terms, K, terms, K)."""
    A, (terms, classes) = _dense(A), (A.shape[1], p.shape[1])
    both = (A[:, :, None] * p[:, None]).reshape(len(A), terms * classes)
    hessian = -(both.T @ (w[:, None] * both)).reshape(terms, classes, terms, classes)
    for k in range(classes):
        hessian[:, k, :, k] = A.T @ ((w * p[:, k] * (1 - p[:, k]))[:, None] * A)
    return np.asarray(hessian)


def _newton_step(
    hessian: Floats, gradient: Floats, doubt: Floats, l2: Floats, free: Any
) -> tuple[Floats, Floats]:
    """With a bound on its error. A θ that l1 holds at 0 has only its own curvature."""
    hessian = hessian.reshape(gradient.size, -1) + np.diag(l2.repeat(gradient.shape[1]))
    coupled = np.outer(free, free) | np.eye(gradient.size, dtype=bool)
    sizes = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
    inverse = np.linalg.pinv(hessian * coupled / np.outer(sizes, sizes), FLAT, hermitian=True)
    inverse /= np.outer(sizes, sizes)
    step, error = inverse @ gradient.ravel(), abs(inverse) @ doubt.ravel()
    return step.reshape(gradient.shape), error.reshape(gradient.shape)


def _gradient(oracle: Oracle, theta: Floats) -> Check:
    """On a sample, at a θ that is clear of the optimum."""
    sample = oracle.dataset.sample(max(1, min(256, GRADIENT_CELLS // sum(theta.shape))))
    _, A, y, w = oracle.rows(sample)
    A, away = _dense(A), np.random.default_rng(0).normal(size=theta.shape) / len(theta)
    p, marks, _ = _by_hand(A @ away, y)
    with float64_on():
        found = np.asarray(jax.grad(cost)(away, A, marks, w, oracle.fit.model.loss))
    shares = w[:, None] / w.sum()
    size = abs(A).T @ (shares * abs(p - marks))
    formula = Reference(
        "hand-derived formula", A.T @ (shares * (p - marks)), ROUNDINGS * EPS * size, size
    )
    return formula.judge("gradient", found)

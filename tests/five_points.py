"""The five-point example, and its closed forms in NumPy."""

import numpy as np

X = np.column_stack([np.ones(5), np.arange(1.0, 6)])
Y = np.array([1, 2, 1.3, 3.75, 2.25])
BEST = np.array([0.785, 0.425])
ZERO = np.zeros(2)
HESSIAN = X.T @ X / 5
LARGEST_RATE = 2 / np.linalg.eigvalsh(HESSIAN)[-1]


def iterate(rate, steps, theta0=ZERO, y=Y, l2=0.0):
    """θₖ = θ* + (I − αH)ᵏ(θ₀ − θ*)."""
    hessian = HESSIAN + l2 * np.eye(2)
    best = np.linalg.solve(hessian, X.T @ y / 5)
    return best + np.linalg.matrix_power(np.eye(2) - rate * hessian, steps) @ (theta0 - best)


def cost_of(theta):
    return np.sum((X @ theta - Y) ** 2) / 10

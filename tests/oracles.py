"""Expected values, certified or in exact rational arithmetic, sharing nothing with gdjax."""

import json
import math
from fractions import Fraction
from itertools import combinations_with_replacement

import numpy as np

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{number}" for number in range(1, 6)]


def nist(data, name):
    facts = json.loads((data / "nist" / "certified.json").read_text())[name]
    table = np.genfromtxt(data / "nist" / f"{name}.csv", delimiter=",", names=True)
    X = np.column_stack([table[column] for column in table.dtype.names if column != "y"])
    return X, table["y"], facts


def solve(rows):
    """A⁻¹B from the rows of [A B], for a positive definite A."""
    work = np.array([list(map(Fraction, row)) for row in rows])
    for i in range(len(work)):
        pivot = work[i] / work[i, i]
        work -= np.outer(work[:, i], pivot)
        work[i] = pivot
    return work[:, len(work) :]


def exact_fit(X, y, degree=1, intercept=True, weights=None):
    """θ, the standard errors and the residual sum of squares, each rounded only at the end."""
    X = np.reshape(X, (len(X), -1))
    weights = [Fraction(1)] * len(X) if weights is None else list(map(Fraction, weights.tolist()))
    powers = range(0 if intercept else 1, degree + 1)
    rows = [
        [math.prod(map(Fraction, c)) for d in powers for c in combinations_with_replacement(x, d)]
        + [Fraction(target)]
        for x, target in zip(X.tolist(), np.asarray(y, float).tolist(), strict=True)
    ]
    p = len(rows[0]) - 1
    gram = [
        [sum(w * r[i] * r[j] for w, r in zip(weights, rows, strict=True)) for j in range(p + 1)]
        for i in range(p + 1)
    ]
    solved = solve([gram[i] + [int(i == j) for j in range(p)] for i in range(p)])
    theta = solved[:, 0]
    rss = gram[p][p] - sum(t * g for t, g in zip(theta, gram[p], strict=False))
    spare = max(1, sum(w > 0 for w in weights) - p)
    stderr = [math.sqrt(rss / spare * solved[i, 1 + i]) for i in range(p)]
    return np.array(theta, float), np.array(stderr), float(rss)


def digits(value, truth):
    """Correct digits of the worst entry, by absolute error where the truth is 0."""
    truth = np.asarray(truth, float)
    error = np.max(abs(value - truth) / np.where(truth == 0, 1, abs(truth)))
    return -math.log10(max(error, 1e-16)) if np.isfinite(error) else 0.0


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def conditioned(rng, rows, columns, condition):
    """Columns of like size, with this condition number."""
    left = np.linalg.qr(rng.normal(size=(rows, columns)))[0]
    right = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    return left * np.geomspace(1, 1 / condition, columns) @ right * math.sqrt(rows)

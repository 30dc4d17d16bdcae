"""`descend` against a hand-written jitted scan of the same steps, and on hard curve fits against
Optimistix's Levenberg–Marquardt: python -m bench.descend [scan] [curves]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax
from bench.curves import CURVES
from bench.timing import duration, machine, print_table, race

RATE = 0.01
ADAM = optax.adam(RATE)
# Rows, columns and steps.
PROBLEMS = [(5, 2, 100_000), (64, 8, 100_000), (2**10, 32, 100), (2**10, 32, 5000), (2**18, 32, 50)]


def cost(theta, X, y):
    """The pseudo-Huber cost."""
    return jnp.mean(jnp.sqrt(1 + (jnp.matmul(X, theta, precision="highest") - y) ** 2))


@partial(jax.jit, static_argnums=3)
def plain_scan(theta, X, y, steps):
    def step(theta, _):
        value, grad = jax.value_and_grad(cost)(theta, X, y)
        return theta - RATE * grad, value

    return jax.lax.scan(step, theta, length=steps)


@partial(jax.jit, static_argnums=3)
def adam_scan(theta, X, y, steps):
    def step(carry, _):
        theta, state = carry
        value, grad = jax.value_and_grad(cost)(theta, X, y)
        updates, state = ADAM.update(grad, state)
        return (optax.apply_updates(theta, updates), state), value

    (theta, _), costs = jax.lax.scan(step, (theta, ADAM.init(theta)), length=steps)
    return theta, costs


def compare(rule, scan, options, m, n, steps):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, n))
    arrays = jax.device_put((np.zeros(n), X, X @ rng.normal(size=n) + rng.normal(size=m)))

    def descend(*arrays):
        result = gdjax.descend(cost, *arrays, steps=steps, **options)
        return result.theta, result.costs[:-1]

    runners = {
        "scan": partial(scan, *arrays, steps),
        "eager": partial(descend, *arrays),
        "jit": partial(jax.jit(descend), *arrays),
    }
    scanned, *ours = race(runners, rounds=5).values()
    for timing in ours:
        # Near the minimum Adam amplifies rounding, so only its early costs can agree closely.
        np.testing.assert_allclose(timing.result[1][:50], scanned.result[1][:50], rtol=1e-10)
        np.testing.assert_allclose(timing.result[0], scanned.result[0], atol=RATE)
    ratios = [f"{timing.warm / scanned.warm:.2f}" for timing in ours]
    first = [duration(timing.first) for timing in (scanned, ours[0])]
    return rule, f"{m:,} × {n}", f"{steps:,}", duration(scanned.warm), *ratios, *first


def fit_curve(name, curve):
    """`descend` sees only the scalar cost. Optimistix is given the residuals."""
    import optimistix

    @jax.jit
    def theirs(start):
        solver = optimistix.LevenbergMarquardt(rtol=1e-12, atol=1e-15)
        options = {"args": (curve.x, curve.y), "max_steps": 10_000, "throw": False}
        found = optimistix.least_squares(
            lambda theta, data: curve.residuals(theta, *data), solver, start, **options
        )
        return found.value, found.stats["num_steps"]

    for label, start in zip(["far", "near"], curve.starts, strict=True):
        ours, (theta, steps) = gdjax.descend(curve.cost, start, curve.x, curve.y), theirs(start)
        digits = curve.digits(ours.theta), curve.digits(theta)
        yield name, len(start), label, ours.status, digits[0], ours.steps, digits[1], int(steps)


def curves():
    rows = [row for name, curve in CURVES.items() for row in fit_curve(name, curve)]
    header = ["curve", "parameters", "start", "status", "digits", "steps"]
    print_table(
        f"Hard curve fits, float64 ({machine()})",
        [*header, "Optimistix, digits", "Optimistix, steps"],
        ([f"{cell:.1f}" if isinstance(cell, float) else cell for cell in row] for row in rows),
    )
    ours, theirs = (sum(row[column] >= 6 for row in rows) for column in (4, 6))
    print(f"\nOf {len(rows)}, descend has 6 digits on {ours} and Optimistix on {theirs}.")


def against_scan():
    rules = [
        ("plain", plain_scan, {"learning_rate": RATE}),
        ("Adam", adam_scan, {"optimizer": ADAM}),
    ]
    header = ["rule", "X", "steps", "scan, warm", "descend ÷ scan", "jit(descend) ÷ scan"]
    print_table(
        f"descend against a scan, float64 ({machine()})",
        [*header, "scan, first call", "descend, first call"],
        (compare(*rule, *problem) for rule in rules for problem in PROBLEMS),
    )


if __name__ == "__main__":
    with jax.enable_x64(True):
        for part in sys.argv[1:] or ["scan", "curves"]:
            {"scan": against_scan, "curves": curves}[part]()

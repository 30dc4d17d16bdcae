"""Gradients that are right but hard to confirm, and gradients with planted bugs.

Each formula is written once for an array library `xp`, so that every checker can be given the
same case in the library that it works with.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gdjax


class Case(NamedTuple):
    f: Callable[..., Any]  # f(xp, x, *args)
    grad: Callable[..., Any]  # grad(xp, x, *args)
    x: Any
    args: tuple[Any, ...] = ()
    custom_vjp: bool = False  # whether grad reaches the checker as f's own rule

    def check(self, xp: Any) -> gdjax.GradientCheck:
        """Run gdjax's checker on the case, in NumPy or in JAX."""
        if self.custom_vjp and xp is jnp:
            return gdjax.check_gradient(self.with_rule(), self.x, *self.args)

        def f(*args: Any) -> Any:
            return xp.asarray(self.f(xp, *args))

        return gdjax.check_gradient(f, self.x, *self.args, grad=partial(self.grad, xp))

    def in_dtype(self, dtype: type) -> "Case":
        x, args = jax.tree.map(lambda a: a.astype(dtype), (self.x, self.args))
        return self._replace(x=x, args=args)

    def scaled(self, factor: float, offset: float = 0.0) -> "Case":
        return self._replace(
            f=lambda *a: factor * self.f(*a) + offset,
            grad=lambda *a: jax.tree.map(lambda leaf: factor * leaf, self.grad(*a)),
        )

    def in_units(self, units: np.ndarray) -> "Case":
        """The same problem with x multiplied by `units`."""
        return Case(
            lambda xp, x, units, *args: self.f(xp, x / units, *args),
            lambda xp, x, units, *args: self.grad(xp, x / units, *args) / units,
            self.x * units,
            (units, *self.args),
        )

    def planting(self, slip: Callable[..., Any]) -> "Case":
        """Replace the gradient g with slip(g, x)."""
        return self._replace(grad=lambda xp, x, *args: slip(self.grad(xp, x, *args), x))

    def with_rule(self) -> Callable[..., Any]:
        """f for JAX, with grad as its custom_vjp rule."""

        def f(x: Any, *args: Any) -> Any:
            ruled = jax.custom_vjp(lambda x: self.f(jnp, x, *args))
            ruled.defvjp(
                lambda x: (self.f(jnp, x, *args), x),
                lambda x, up: (jax.tree.map(lambda g: up * g, self.grad(jnp, x, *args)),),
            )
            return ruled(x)

        return f


rng = np.random.default_rng(5)


def squares(xp, theta, X, y):
    return ((X @ theta - y) ** 2).mean() / 2


def squares_gradient(xp, theta, X, y):
    return X.T @ (X @ theta - y) / len(y)


def regression(rows: int, columns: int) -> Case:
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    y = X @ rng.normal(size=columns) + rng.normal(size=rows)
    return Case(squares, squares_gradient, rng.normal(size=columns), (X, y))


def ridge(case: Case, l2: float) -> Case:
    """Penalise all but the intercept in f, leaving the gradient as it was."""
    return case._replace(f=lambda xp, x, *args: case.f(xp, x, *args) + l2 * (x[1:] ** 2).sum() / 2)


def elementwise(f, slope, x) -> Case:
    return Case(lambda xp, x: f(xp, x).sum(), slope, np.array(x, float))


def changing(index: int, change: Callable[..., Any]) -> Callable[..., Any]:
    """A slip that adds change(g, x) at one index."""
    return lambda g, x: g + change(g, x) * (x == x[index])  # the entries of x are all different


def network(xp, p, X, y):
    return ((xp.tanh(X @ p["W"]) @ p["v"] + xp.tanh(X @ p["W"]) ** 2 @ p["u"] - y) ** 2).mean() / 2


def network_gradient(xp, p, X, y):
    hidden = xp.tanh(X @ p["W"])
    residual = (hidden @ p["v"] + hidden**2 @ p["u"] - y) / len(y)
    back = residual[:, None] * (p["v"][None] + 2 * hidden * p["u"][None]) * (1 - hidden**2)
    return {"W": X.T @ back, "v": hidden.T @ residual, "u": (hidden**2).T @ residual}


def rosenbrock_gradient(xp, x):
    valley = 200 * (x[1] - x[0] ** 2)
    return xp.stack([2 * (x[0] - 1) - 2 * x[0] * valley, valley])


small, tall, wide = regression(50, 4), regression(10_000, 4), regression(60, 500)
X, y = small.args
at_minimum = small._replace(x=np.linalg.lstsq(X, y)[0])
units = np.array([1e-6, 1e-2, 1e2, 1e6])
years = np.vander(np.arange(1990.0, 2020.0), 3, increasing=True)
logistic = Case(
    lambda xp, x, X, y: (xp.logaddexp(0 * y, X @ x) - y * (X @ x)).mean(),
    lambda xp, x, X, y: X.T @ (1 / (1 + xp.exp(-(X @ x))) - y) / len(y),
    small.x,
    (X, 1.0 * (y > y.mean())),
)
median = Case(
    lambda xp, x, X, y: xp.abs(X @ x - y).mean(),
    lambda xp, x, X, y: X.T @ xp.sign(X @ x - y) / len(y),
    tall.x,
    tall.args,
)
layers = {"W": rng.normal(size=(4, 4)), "v": rng.normal(size=4), "u": rng.normal(size=4)}
net = Case(network, network_gradient, layers, (X, y))
rosenbrock = Case(
    lambda xp, x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2,
    rosenbrock_gradient,
    np.array([-1.2, 1.0]),
)
sine = elementwise(lambda xp, x: xp.sin(x), lambda xp, x: xp.cos(x), [0.3, -1.1, 2.5])
ripple = elementwise(lambda xp, x: xp.sin(1e5 * x), lambda xp, x: 1e5 * xp.cos(1e5 * x), [0.3, 1.7])
absolute = elementwise(lambda xp, x: xp.abs(x), lambda xp, x: xp.sign(x), [1e-8, -1e-7, 2])
log = elementwise(lambda xp, x: xp.log(x), lambda xp, x: 1 / x, [1e-9, 1, 1e6])
lopsided = Case(
    lambda xp, x: x[0] ** 2 + 1e-9 * xp.sin(x[1]),
    lambda xp, x: xp.stack([2 * x[0], 1e-9 * xp.cos(x[1])]),
    np.array([1.5, 0.4]),
)

RIGHT = {
    "least squares": small,
    "10,000 rows": tall,
    "500 parameters": wide,
    "at zero": small._replace(x=np.zeros(4)),
    "float32": small.in_dtype(np.float32),
    "float32, 10,000 rows": tall.in_dtype(np.float32),
    "float32 logistic": logistic.in_dtype(np.float32),
    "float32 network": net.in_dtype(np.float32),
    "float32 at the minimum": at_minimum.in_dtype(np.float32),
    "float32 with an offset": small.scaled(1, 1e6).in_dtype(np.float32),
    "cost of 1e12": small.scaled(1e12),
    "cost of 1e-12": small.scaled(1e-12),
    "offset of 1e12": small.scaled(1, 1e12),
    "logistic with an offset of 1e9": logistic.scaled(1, 1e9),
    "parameters of 1e-6": logistic.in_units(np.full(4, 1e-6)),
    "parameters of 1e6": logistic.in_units(np.full(4, 1e6)),
    "parameters from 1e-6 to 1e6": logistic.in_units(units),
    "raw powers of years": Case(squares, squares_gradient, small.x[:3], (years, y[:30])),
    "at the minimum": at_minimum,
    "at the minimum of a cost of 1e12": at_minimum.scaled(1e12),
    "Rosenbrock": rosenbrock,
    "Rosenbrock at its minimum": rosenbrock._replace(x=np.ones(2)),
    "next to a kink": absolute,
    "next to a kink at 1": elementwise(
        lambda xp, x: xp.abs(x - 1), lambda xp, x: xp.sign(x - 1), [1 + 1e-9, 1 - 1e-8]
    ),
    "among 10,000 kinks": median,
    "next to log's edge": log,
    "next to sqrt's edge": elementwise(
        lambda xp, x: xp.sqrt(1 - x), lambda xp, x: -0.5 / xp.sqrt(1 - x), [1 - 1e-8, 0.5]
    ),
    "next to a pole": elementwise(lambda xp, x: 1 / x, lambda xp, x: -1 / x**2, [1e-7, -2e-7]),
    "high curvature": ripple,
    "steep exponential": elementwise(
        lambda xp, x: xp.exp(300 * x), lambda xp, x: 300 * xp.exp(300 * x), [1.0, 0.99]
    ),
    "saturated tanh": elementwise(
        lambda xp, x: xp.tanh(x), lambda xp, x: xp.cosh(x) ** -2, [0.5, 12, -25]
    ),
    "sine at 1e6": sine._replace(x=1e6 + sine.x),
    "one tiny slope": lopsided,
    "network": net,
    "right custom_vjp": logistic._replace(custom_vjp=True),
}


def last_row_dropped(xp, x, X, y):
    return X[:-1].T @ (X[:-1] @ x - y[:-1]) / len(y)


def doubled(g, x):
    return 2 * g


def unbiased(g, x):
    return g * 10_000 / 9_999


PLANTED = {
    "missing 1/m": small.planting(lambda g, x: 50 * g),
    "extra 1/m": small.planting(lambda g, x: g / 50),
    "factor of 2": small.planting(doubled),
    "flipped sign": small.planting(lambda g, x: -g),
    "m − 1 at m = 10,000": tall.planting(unbiased),
    "m − 1 in float32": tall.planting(unbiased).in_dtype(np.float32),
    "m − 1 with an offset of 1e9": tall.planting(unbiased).scaled(1, 1e9),
    "dropped last row": tall._replace(grad=last_row_dropped),
    "dropped last row in float32": tall._replace(grad=last_row_dropped).in_dtype(np.float32),
    "forgotten penalty of 1e-4": ridge(small, 1e-4),
    "forgotten penalty of 1e-8": ridge(small, 1e-8),
    "forgotten penalty in float32": ridge(small, 1e-4).in_dtype(np.float32),
    "penalised intercept": ridge(small, 0.1).planting(lambda g, x: g + 0.1 * x),
    "one coordinate of 500": wide.planting(changing(317, lambda g, x: 1e-3 * g)),
    "one coordinate of 500 left at zero": wide.planting(changing(499, lambda g, x: -g)),
    "error in a tiny slope": lopsided.planting(changing(1, lambda g, x: g)),
    "error in a parameter of 1e-6": logistic.planting(changing(0, lambda g, x: g / 100)).in_units(
        units
    ),
    "error in a parameter of 1e6": logistic.planting(changing(3, lambda g, x: g / 100)).in_units(
        units
    ),
    "swapped leaves": net.planting(lambda g, x: g | {"u": g["v"], "v": g["u"]}),
    "transposed leaf": net.planting(lambda g, x: g | {"W": g["W"].T}),
    "one leaf doubled": net.planting(lambda g, x: g | {"v": 2 * g["v"]}),
    "wrong custom_vjp": sine.planting(lambda g, x: 1.001 * g)._replace(custom_vjp=True),
    "wrong custom_vjp, cost of 1e-12": sine.planting(doubled)
    .scaled(1e-12)
    ._replace(custom_vjp=True),
    "factor of 2, cost of 1e-12": small.planting(doubled).scaled(1e-12),
    "zero gradient, cost of 1e-12": small.planting(lambda g, x: 0 * g).scaled(1e-12),
    "factor of 1.0001, cost of 1e12": small.planting(lambda g, x: 1.0001 * g).scaled(1e12),
    "factor of 2, offset of 1e12": small.planting(doubled).scaled(1, 1e12),
    "factor of 2 at the minimum": at_minimum.planting(doubled),
    "wrong side of a kink": absolute.planting(lambda g, x: abs(g)),
    "smoothed sign next to a kink": absolute.planting(lambda g, x: x / (abs(x) + 1e-10)),
    "guard added to log's slope": log.planting(lambda g, x: 1 / (x + 1e-12)),
    "missing chain rule": ripple.planting(lambda g, x: g / 1e5),
    "linear link in logistic": logistic._replace(grad=squares_gradient),
    "NaN in one coordinate": sine.planting(lambda g, x: g * (x - 2.5) / (x - 2.5)),
    "column for a vector": small.planting(lambda g, x: g[:, None]),
}

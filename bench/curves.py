"""Hard curve fits on made-up data, each with a far and a nearer start, and SciPy's answers."""

from collections.abc import Callable
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from numpy import pi
from scipy.optimize import least_squares

from gdjax.arrays import namespace

TINY = 1e-30  # an imaginary step, which gives a derivative with no subtraction


def either(name: str) -> Callable:
    """NumPy's function for SciPy, and JAX's for the solvers under test."""
    return lambda z: getattr(namespace(z), name)(z)


arctan, cos, exp, sin = map(either, ["arctan", "cos", "exp", "sin"])


class Curve:
    """y = model(x, *truth) + noise, at evenly spaced x. The noise is a share of y's range."""

    def __init__(
        self, model: Callable, span, rows: int, noise: float, truth, far, near, misfit=np.zeros_like
    ):
        self.misfit = misfit  # a part of y that the model lacks
        self.model, self.noise, self.x = model, noise, np.linspace(*span, rows)
        self.truth, self.starts = np.array(truth, float), np.array([far, near], float)

    def residuals(self, theta, x, y):
        return self.model(x, *theta) - y

    def cost(self, theta, x, y):
        return jnp.mean(self.residuals(theta, x, y) ** 2) / 2

    @cached_property
    def y(self):
        exact = self.model(self.x, *self.truth) + self.misfit(self.x)
        return exact + self.noise * np.ptp(exact) * np.random.default_rng(0).normal(size=len(exact))

    @cached_property
    def best(self):
        """From the truth, with derivatives by complex steps and not by autodiff."""

        def residuals(shares):
            return self.residuals(shares * self.truth, self.x, self.y)

        def jacobian(shares):
            return np.stack([residuals(shares + TINY * 1j * e).imag / TINY for e in identity], 1)

        identity = np.eye(len(self.truth))
        tight = {"xtol": 1e-15, "ftol": None, "gtol": None}
        shares = least_squares(residuals, np.ones(len(identity)), jacobian, **tight).x
        for _ in range(50):  # SciPy stops once J cannot show a gain, which may be at 8 digits
            shares = shares - np.linalg.lstsq(jacobian(shares), residuals(shares))[0]
        return shares * self.truth

    def digits(self, theta) -> float:
        """Of the worst parameter."""
        error = np.max(abs(np.asarray(theta) / self.best - 1))
        return float(-np.log10(np.nan_to_num(error, nan=1).clip(1e-16, 1)))


def rise(x, a, k):
    return a * (1 - exp(-k * x))


def three_decays(x, a, k, b, m, c, n):
    return a * exp(-k * x) + b * exp(-m * x) + c * exp(-n * x)


def two_peaks(x, a, k, b, at, width, c, at2, width2):
    peaks = b * exp(-(((x - at) / width) ** 2)) + c * exp(-(((x - at2) / width2) ** 2))
    return a * exp(-k * x) + peaks


def cubic_ratio(x, a, b, c, d, e, f, g):
    return (a + x * (b + x * (c + x * d))) / (1 + x * (e + x * (f + x * g)))


def seasons(x, level, a, b, period, c, d, period2, e, f):
    waves = [(12, a, b), (period, c, d), (period2, e, f)]
    return level + sum(u * cos(2 * pi * x / t) + v * sin(2 * pi * x / t) for t, u, v in waves)


# fmt: off
CURVES = {
    "slow rise": Curve(rise, (60, 800), 15, 1e-3, [260, 5e-4], [600, 1e-4], [280, 4e-4]),
    "fast rise": Curve(rise, (1, 10), 7, 0.08, [200, 0.6], [1, 1], [90, 0.8]),
    "hyperbola": Curve(
        lambda x, a, k: a * k * x / (1 + k * x),
        (60, 800), 15, 1e-3, [420, 3e-4], [550, 8e-5], [460, 2.5e-4]),
    "root rise": Curve(
        lambda x, a, k: a * (1 - (1 + 2 * k * x) ** -0.5),
        (60, 800), 15, 1e-3, [650, 2e-4], [450, 8e-5], [600, 2.4e-4]),
    "power": Curve(
        lambda x, a, p: a * x**p, (1.3, 1.7), 7, 0.01, [0.8, 3.7], [1.2, 6], [0.6, 4]),
    "decay": Curve(
        lambda x, a, k, c: a * exp(-k * x) + c,
        (0, 2e4), 40, 0.01, [3e4, 2.5e-4, 500], [100, 2e-3, 0], [1e4, 1e-4, 1000]),
    "damped ratio": Curve(
        lambda x, k, a, b: exp(-k * x) / (a + b * x),
        (0.5, 6), 60, 0.03, [0.18, 6e-3, 0.011], [0.08, 0.012, 0.02], [0.14, 8e-3, 0.01]),
    "ageing": Curve(
        lambda x, a, b, k: a - b * (1 + 60 * sin(7 * x) ** 2) * exp(-k * x),
        (180, 275), 120, 0.04, [2.5, 6e-9, -0.058], [2, 1e-4, -0.01], [2.4, 4e-9, -0.05]),
    "thermistor": Curve(
        lambda x, a, b, c: a * exp(b / (x + c)),
        (45, 125), 17, 1e-4, [6e-3, 6000, 340], [2, 3.5e5, 2.2e4], [0.02, 4200, 260]),
    "shifted power": Curve(
        lambda x, a, b, p: a * (b + x) ** (-1 / p),
        (7, 12.5), 150, 2e-4, [-2400, 45, 0.94], [-1900, 52, 0.8], [-1400, 42, 0.86]),
    "narrow peak": Curve(
        lambda x, a, width, at: a / width * exp(-(((x - at) / width) ** 2) / 2),
        (400, 500), 60, 1e-5, [1.6, 4.2, 452], [1, 10, 498], [1.4, 5, 449],
        misfit=lambda x: 0.01 / (1 + ((x - 452) / 4) ** 2)),
    "resonance": Curve(
        lambda x, a, at, width, c: a / (1 + ((x - at) / width) ** 2) + c,
        (9e5, 1.1e6), 80, 0.01, [0.04, 1.02e6, 8e3, 0.01], [0.01, 9.9e5, 3e4, 0],
        [0.03, 1.01e6, 1e4, 0.02]),
    "logistic": Curve(
        lambda x, a, b, k: a / (1 + exp(b - k * x)),
        (8, 80), 10, 0.015, [75, 2.5, 0.065], [110, 1, 0.11], [70, 2.3, 0.07]),
    "skew sigmoid": Curve(
        lambda x, a, b, k, p: a / (1 + exp(b - k * x)) ** (1 / p),
        (1, 15), 16, 0.025, [720, 5.4, 0.77, 1.3], [100, 10, 1, 1], [680, 5, 0.7, 1.2]),
    "Gompertz": Curve(
        lambda x, a, b, k: a * exp(-b * exp(-k * x)),
        (0, 3000), 30, 0.01, [5e5, 8, 2e-3], [1e4, 1, 1e-2], [3e5, 5, 1e-3]),
    "dose response": Curve(
        lambda x, low, high, half, p: low + (high - low) / (1 + (half / x) ** p),
        (1e-7, 1e-5), 40, 0.01, [20, 900, 2e-6, 2.2], [0, 100, 1e-5, 1], [50, 700, 3e-6, 1.5]),
    "enzyme": Curve(
        lambda x, a, b, c, d: a * (x**2 + b * x) / (x**2 + c * x + d),
        (0.06, 3), 40, 0.01, [0.2, 0.2, 0.13, 0.14], [24, 40, 42, 38], [0.25, 0.4, 0.4, 0.4]),
    "arctangent": Curve(
        lambda x, a, b, c, d: a - b * x - arctan(c / (x - d)) / pi,
        (-4800, -450), 26, 0.01, [0.2, -6e-6, 1250, -190], [0.1, -1e-5, 900, -90],
        [0.22, -5e-6, 1150, -150]),
    "quadratic ratio": Curve(
        lambda x, a, b, c, d, e: (a + b * x + c * x**2) / (1 + d * x + e * x**2),
        (10, 370), 140, 2e-3, [1.7, -0.14, 2.6e-3, -1.7e-3, 2.2e-5],
        [2.1, -0.1, 3.2e-3, -1e-3, 1e-5], [1.4, -0.16, 2.4e-3, -1.5e-3, 2e-5]),
    "two decays": Curve(
        lambda x, c, a, b, k, m: c + a * exp(-k * x) + b * exp(-m * x),
        (0, 330), 34, 2e-3, [0.38, 1.9, -1.45, 0.013, 0.022], [50, 140, -100, 1, 2],
        [0.5, 1.4, -1, 0.01, 0.02]),
    "three decays, exact": Curve(
        three_decays, (0, 1.2), 25, 1e-13, [0.1, 1, 0.85, 3.1, 1.6, 5.1],
        [1.1, 0.3, 5.4, 5.6, 6.6, 7.5], [0.5, 0.7, 3.5, 4.3, 4.1, 6.4]),
    "three decays": Curve(
        three_decays, (0, 1.2), 25, 1e-5, [0.09, 0.95, 0.83, 2.9, 1.55, 5],
        [1.3, 0.35, 5.7, 5.4, 6.4, 7.7], [0.45, 0.65, 3.7, 4.1, 3.9, 6.2]),
    "expansion": Curve(
        cubic_ratio, (15, 850), 200, 4e-3, [1.1, -0.12, 4.1e-3, -1.4e-6, -5.7e-3, 2.4e-4, -1.2e-7],
        [10, -1, 0.05, -1e-5, -0.05, 1e-3, -1e-6], [1, -0.1, 5e-3, -1e-6, -5e-3, 1e-4, -1e-7]),
    "mobility": Curve(
        cubic_ratio, (-3, 2.2), 40, 8e-3, [1300, 1500, 585, 76, 0.97, 0.4, 0.05],
        [1000, 1000, 400, 40, 0.7, 0.3, 0.03], [1320, 1480, 510, 74, 1, 0.4, 0.05]),
    "peaks apart": Curve(
        two_peaks, (1, 250), 200, 0.02, [97, 0.011, 102, 68, 23, 73, 178, 18],
        [92, 0.008, 95, 61, 19, 68, 172, 15], [95, 0.01, 99, 64, 25, 71, 180, 20]),
    "peaks blended": Curve(
        two_peaks, (1, 250), 200, 0.02, [99, 0.011, 101, 111, 23, 74, 148, 20],
        [94, 0.009, 88, 114, 19, 72, 139, 21], [96, 0.01, 80, 109, 25, 75, 140, 25]),
    "seasons": Curve(
        seasons, (1, 170), 170, 0.15, [10.5, 3.1, 0.5, 44, -1.6, 0.5, 27, 0.2, 1.5],
        [11, 3, 0.4, 40, -0.7, -1.2, 25, -0.3, 1.3], [10, 3, 0.4, 43, -1.4, 0.6, 26, -0.1, 1.4]),
}
# fmt: on

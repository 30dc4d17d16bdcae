"""Other losses beside their peers: python -m bench.losses [SECTION…]"""

import warnings
from functools import partial

import jax
import numpy as np
from glum import GeneralizedLinearRegressor
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor
from statsmodels.regression.quantile_regression import QuantReg

import gdjax
from bench.gpu_timings import huber_gradient
from bench.problems import HEADER, coefficients, contest, linear, main
from bench.timing import peak_bytes, print_table
from gdjax.core.losses import huber

SHAPES = [(2**21, 32), (3_000_017, 5), (200_003, 150), (5_000, 10)]


def problem(loss, shape):
    """Correlated columns, with condition number 100."""
    X, h = linear(*shape, condition=100, noise=0)
    h, rng = (h - 2) / h.std() + 0.3, np.random.default_rng(0)
    if loss in ("huber", "median"):
        return X, h + rng.standard_t(2, len(h))
    if loss == "gamma":
        return X, rng.gamma(2, np.exp(h) / 2)
    return X, 1.0 * (
        rng.random(len(h)) < expit(h) if loss == "logistic" else rng.poisson(np.exp(h))
    )


def row(loss, shape, X, y, peers, rounds=2, **more):
    def ours():
        return gdjax.fit(X, y, loss=loss).theta

    result = contest(ours, peers, rounds=rounds, **more)
    return (loss, "{:,} × {}".format(*shape), *result.cells, f"{peak_bytes(ours) / X.nbytes:.1%}")


def likelihoods(losses=("logistic", "poisson"), shapes=SHAPES):
    """Each peer runs at the loosest of its tolerances that is right to 1e-6."""

    def timed(loss, shape):
        X, y = problem(loss, shape)
        family = "binomial" if loss == "logistic" else loss
        newton = {
            "logistic": LogisticRegression(C=np.inf),
            "poisson": PoissonRegressor(alpha=0),
            "gamma": GammaRegressor(alpha=0),
        }[loss]
        models = {
            "glum": (GeneralizedLinearRegressor(family=family, alpha=0), "gradient_tol"),
            "newton-cholesky": (newton.set_params(solver="newton-cholesky"), "tol"),
        }
        theta, peers = gdjax.fit(X, y, loss=loss).theta, {}
        for name, (model, option) in models.items():
            peers[name] = lambda model=model: coefficients(model.fit(X, y))
            for tolerance in (1e-4, 1e-6, 1e-8, 1e-10):
                model.set_params(**{option: tolerance})
                if np.linalg.norm(peers[name]() - theta) <= 1e-6 * np.linalg.norm(theta):
                    break
        return row(loss, shape, X, y, peers)

    rows = (timed(loss, shape) for loss in losses for shape in shapes)
    print_table("Likelihoods", ("loss", "float64", *HEADER, "extra memory over X"), rows)


def gamma():
    likelihoods(["gamma"], SHAPES[:1])


def median():
    """Both give standard errors. They are compared by J, which must agree to 1e-7."""
    X, y = problem("median", shape := (1_000_000, 20))
    A = np.c_[np.ones(len(X)), X]

    def cost(theta):
        return abs(y - A @ theta).mean() / 2

    def ours():
        return cost(gdjax.fit(X, y, loss=gdjax.quantile(0.5)).theta)

    peers = {"QuantReg": lambda: cost(QuantReg(y, A).fit(0.5).params)}
    cells = contest(ours, peers, tolerance=1e-7, rounds=1).cells
    print_table("Median", ("float64", *HEADER), [("{:,} × {}".format(*shape), *cells)])


def robust():
    X, y = problem("huber", SHAPES[0])

    def cost_and_gradient(theta):
        residual = X @ theta[1:] + (theta[0] - y)
        pull = residual.clip(-1, 1)
        return pull @ (residual - pull / 2) / len(y), np.append(pull.sum(), pull @ X) / len(y)

    def lbfgs():
        options = {"ftol": 0, "gtol": 1e-10, "maxiter": 5000}
        start = np.zeros(33)
        return minimize(cost_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x

    def newton_step(theta):
        """Rounding in J stops L-BFGS-B short of 1e-6."""
        near = np.c_[np.ones(len(X)), X][abs(X @ theta[1:] + theta[0] - y) <= 1]
        return theta - np.linalg.solve(near.T @ near / len(y), cost_and_gradient(theta)[1])

    rows = [row("huber", SHAPES[0], X, y, {"L-BFGS-B": lbfgs}, rounds=1, polish=newton_step)]
    print_table("Huber", ("loss", "float64", *HEADER, "extra memory over X"), rows)


def gradient():
    X, y = problem("huber", SHAPES[0])
    theta = np.linspace(-1, 1, 33)
    plain = jax.jit(jax.grad(partial(gdjax.cost, loss=huber())))
    with jax.enable_x64(True):
        ours, data = huber_gradient(X, y, theta), jax.device_put((np.c_[np.ones(len(X)), X], y))
        result = contest(ours, {"jax.grad": lambda: np.asarray(plain(theta, *data))}, rounds=5)
    print_table("One Huber gradient, 2²¹ × 32", HEADER, [result.cells])


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    main({run.__name__: run for run in (likelihoods, gamma, median, robust, gradient)})

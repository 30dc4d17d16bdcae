"""Correct digits on NIST's linear problems: python -m bench.accuracy [FOLDER]"""

import sys
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

import gdjax
from bench.timing import print_table
from tests.oracles import NIST, digits, exact_fit, nist


def row(folder, name):
    X, y, facts = nist(folder, name)
    degree, intercept = facts["degree"], facts["intercept"]
    fit = gdjax.fit(X, y, degree=degree, intercept=intercept)
    A = PolynomialFeatures(degree, include_bias=intercept).fit_transform(X)
    model = LinearRegression(fit_intercept=intercept).fit(A[:, intercept:], y)
    is_curve = intercept and X.shape[1] == 1
    thetas = [
        exact_fit(X, y, degree, intercept)[0],
        fit.theta,
        np.append([model.intercept_] * intercept, model.coef_),
        sm.OLS(y, A).fit().params,
        np.polynomial.Polynomial.fit(X[:, 0], y, degree).convert().coef if is_curve else None,
    ]
    pairs = [(theta, facts["coefficients"]) for theta in thetas]
    pairs += [(fit.stderr, facts["std_errors"]), (fit.residual_sd, facts["residual_sd"])]
    pairs += [(fit.r2, facts["r_squared"])]
    return name, *("" if v is None else f"{np.clip(digits(v, t), 0, 15):.1f}" for v, t in pairs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data = Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data")
    header = ("problem", "exact arithmetic", "gdjax", "LinearRegression", "statsmodels")
    header += ("Polynomial.fit", "gdjax std err", "gdjax residual SD", "gdjax R²")
    print_table("Correct digits of the worst coefficient", header, (row(data, n) for n in NIST))

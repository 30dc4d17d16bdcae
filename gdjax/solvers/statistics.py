"""How well a model fits its rows, from sums over them."""

import math
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Floats
from gdjax.design.design import Design


class Statistics(NamedTuple):
    """Arrays are (k,), and NaN where the loss has no such thing."""

    cost: float
    r2: Floats
    log_likelihood: Floats
    deviance: Floats  # for the squared loss, Σwr²
    mean: Floats | None = None  # of y, for other losses; or each class's share of the rows
    dispersion: Floats | None = None  # φ, for a likelihood that leaves it to be estimated


class Counts(NamedTuple):
    """Of the rows whose weight is not zero, with the weights scaled."""

    rows: int
    weight: float  # Σw
    log_weight: float  # Σ log w


def of_squares(
    cost: float, r2: Floats, mean_square: Floats, design: Design, counts: Counts
) -> Statistics:
    """For the squared loss. `mean_square` is of the residuals of each scaled target."""
    square, scale = mean_square * counts.weight, design.targets.scale
    log_variance = np.log(2 * math.pi * square / counts.rows) + 2 * np.log(scale)
    log_likelihood = (counts.log_weight - counts.rows * (log_variance + 1)) / 2
    return Statistics(cost, r2, log_likelihood, square * design.weight_scale * scale * scale)


def share_explained(missed: Floats, total: Floats) -> Floats:
    """R², from mean squares. A constant y has 1 if it is fitted."""
    return np.asarray(np.where(total > 0, 1 - missed / total, missed == 0))

"""The dispersion φ of a likelihood that leaves it to be estimated, as the gamma's does."""

import math

import numpy as np

from gdjax.arrays import Floats
from gdjax.core.losses import Loss
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.design.design import Design
from gdjax.solvers.problem import LossSums
from gdjax.solvers.statistics import Statistics


def with_dispersion(
    found: Statistics, sums: LossSums, rank: int, dataset: Dataset, design: Design, loss: Loss
) -> Statistics:
    """Add Pearson's estimate of φ, and the log-likelihood given it, which takes a pass over y."""
    if not loss.dispersion:
        return found
    spare, saturated = sums.rows - rank, loss.dispersion.saturated
    scaled = sums.pearson / spare if spare > 0 else math.nan  # φ for the scaled weights
    dispersion, level = np.reshape(scaled * design.weight_scale, 1), math.nan

    def of_block(block: Block) -> Floats:
        assert saturated
        block = design.weighed(block)
        own = dispersion if block.weights is None else scaled / block.weights
        return np.asarray(saturated(np.asarray(block.y[:, 0], float), own).sum())

    if saturated and scaled > 0:
        level = float(dataset.total(dataset.scan(of_block)))
    log_likelihood = -found.deviance / 2 / dispersion - level
    return found._replace(log_likelihood=log_likelihood, dispersion=dispersion)

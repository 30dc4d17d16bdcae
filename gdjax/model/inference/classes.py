"""The covariance of each class's θ, for the multinomial loss."""

import math

import numpy as np

from gdjax.model.inference.whitened import WhitenedCovariance
from gdjax.solvers.classes.descent import ClassMinimum


def class_covariance(found: ClassMinimum, centred: bool, kind: str) -> WhitenedCovariance | None:
    """Of θ less its mean over the classes if `centred`, and else less the first class's."""
    if found.inverse is None:
        return None
    problem, coordinates = found.objective.problem, found.objective.coordinates
    design, (r, classes) = problem.design, found.objective.shaped(found.z).shape
    variance = found.inverse / (problem.weight * design.weight_scale)
    contrasts = np.eye(classes) - (1 / classes if centred else np.eye(classes)[:1])
    blocks = variance.reshape(r, classes, r, classes)
    own = np.einsum("ck,ikjl,cl->cij", contrasts, blocks, contrasts, optimize=True)
    values, vectors = np.linalg.eigh(own)
    whitener = np.asarray(coordinates.whitener @ np.eye(r))
    return WhitenedCovariance(
        kind,
        math.inf,
        found.estimate.identified[design.first :],
        np.full(classes, np.nan),
        math.nan,
        ((problem.unshift @ whitener)[problem.slots] * design.units)[
            design.first :, design.first :
        ],
        whitener[problem.slots, design.first :],
        (vectors * np.sqrt(values.clip(0))[:, None])[:, design.first :],
        None,
    )

"""The rows of a config's generator."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gdjax.arrays import Floats
from gdjax.cli.config import Generator

BATCH_CELLS = 2**20
MODEL, HELD_OUT = 1, 2  # streams of random numbers, apart from that of the rows


def generated(generator: Generator, seed: int, held_out: int | None = None) -> tuple[Any, Any]:
    """X and y, or for more than one batch, a function that yields batches and None.

    With `held_out`, that many further rows of the same model, in place of the generator's own.
    """
    total, height = held_out or generator.rows, max(1, BATCH_CELLS // generator.inputs)
    root, theta = _model(generator, np.random.default_rng([seed, MODEL]))
    by_power = np.reshape(theta[1:], (-1, generator.inputs))
    low, high = generator.interval

    def batches() -> Iterator[tuple[Floats, Floats]]:
        random = np.random.default_rng([seed, HELD_OUT] if held_out else seed)
        for start in range(0, total, height):
            shape = min(height, total - start), generator.inputs
            if root is None:
                X = low + (high - low) * random.random(shape)
            else:
                X = _white(random.normal(size=shape)) @ root
            h = theta[0] + sum(X**power @ slopes for power, slopes in enumerate(by_power, 1))
            if generator.response == "logistic":  # this is true with probability 1 / (1 + e⁻ʰ)
                yield X, (random.logistic(size=len(X)) < h).astype(float)
            else:
                yield X, h + random.normal(0, generator.noise, len(X))

    return (batches, None) if total > height else next(batches())


def _model(generator: Generator, random: np.random.Generator) -> tuple[Floats | None, Floats]:
    """A matrix R whose RᵀR is the covariance of normal inputs, or None for uniform ones; and θ."""
    n, spectrum, root = generator.inputs, generator.spectrum, None
    if generator.condition:
        spectrum = np.geomspace(1, 1 / generator.condition, n).tolist()
    if spectrum:  # on random axes, or an optimizer that scales each θ would have it too easy
        root = np.sqrt(spectrum)[:, None] * np.linalg.qr(random.normal(size=(n, n))).Q
    if generator.theta:
        return root, np.array(generator.theta)
    slopes = random.normal(size=n)
    spreads = slopes * np.ptp(generator.interval) / 12**0.5 if root is None else root @ slopes
    return root, np.append(0, generator.signal * slopes / (np.linalg.norm(spreads) or 1))


def _white(Z: Floats) -> Floats:
    """Columns with means of exactly 0 and a covariance of exactly I, if the rows allow that."""
    if len(Z) <= Z.shape[1]:
        return Z
    Q, R = np.linalg.qr(Z - Z.mean(axis=0))
    white: Floats = Q * np.sign(R.diagonal()) * len(Z) ** 0.5
    return white

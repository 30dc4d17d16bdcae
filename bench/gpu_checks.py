"""Whether the default device gives the right answers, for bench.gpu."""

import jax
import numpy as np

import gdjax
from bench.timing import machine
from tests.oracles import conditioned, digits, exact_fit, with_ones


def on_device(*arrays, **options):
    """Naming the device keeps a CPU from taking its usual way through NumPy."""
    with jax.enable_x64(True):
        arrays = jax.device_put(arrays)
    return gdjax.fit(*arrays, device=jax.devices()[:1], **options)


def comparisons():
    """Yield each check's name, the digits that it needs, its result and the truth."""
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(100_003, 6)) + 10).astype(np.float32)
    y = (X - 10) @ np.arange(1.0, 7) + rng.normal(size=len(X))
    theta = np.linalg.lstsq(with_ones(X), y)[0]
    yield "float32 rows", 10, on_device(X, y).theta, theta
    yield "streamed rows", 10, gdjax.fit(X, y, device=jax.devices()[:1]).theta, theta

    hard = conditioned(rng, 300, 3, 1e10)
    yield "condition 1e10", 14, on_device(hard, y[:300]).theta, exact_fit(hard, y[:300])[0]

    for loss, target in (("huber", y), ("logistic", y + rng.logistic(0, 5, len(y)) > 0)):
        found, host = (fit(X, target, loss=loss, cov="HC1") for fit in (on_device, gdjax.fit))
        pairs = (np.append(fit.theta, fit.stderr) for fit in (found, host))
        yield f"{loss} θ and robust errors, against the host", 8, *pairs

    # Products in TF32 would keep about 4 digits here. Many targets make them matrix products.
    A, B, start = (rng.random((256, 256), np.float32) for _ in range(3))
    found = np.asarray(gdjax.gradient(start, A, B))
    yield "float32 gradient", 5, found, A.T.astype(float) @ (A.astype(float) @ start - B) / 256


def run():
    yield {"name": "machine", "machine": machine()}
    for name, needed, found, truth in comparisons():
        correct = digits(found, truth)
        yield {"name": name, "digits": round(correct, 1), "ok": correct >= needed}

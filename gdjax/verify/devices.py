"""The self-test: problems with known answers, on every device of this host."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from gdjax.arrays import EPS
from gdjax.core.objective import gradient
from gdjax.data.block import Roles
from gdjax.data.dataset import TPU_ROUNDOFF, Dataset
from gdjax.data.devices import Device, float64_on
from gdjax.io.source import open_source
from gdjax.model.fit import fit
from gdjax.verify.audit import Audit, Check, Reference
from gdjax.verify.fit.checks import SLACK, audit
from gdjax.verify.oracles import hand_gradient, normal_equation, normal_equation_error

EXTENDED_SLACK = 1e-13  # float64 alone gets about 8 digits of the quintic


def self_test() -> Audit:
    """Check the arithmetic and the fits of each local device."""
    with float64_on():
        host = jax.numpy.zeros(()).devices()
    devices = list(dict.fromkeys([*jax.local_devices(), *host]))
    tests: dict[str, Callable[[Device], Check]] = {
        "float32 gradient": partial(_gradient, dtype=np.float32),
        "float64 gradient": partial(_gradient, dtype=np.float64),
        "least squares": _least_squares,
        "extended precision": _extended_precision,
        "logistic": _logistic,
    }
    checks = []
    for device in devices:
        for name, test in tests.items():
            try:
                with np.errstate(all="ignore"):
                    check = test(device)
            except (ArithmeticError, RuntimeError, ValueError) as error:
                check = Check(name, "", "wrong", note=f"{type(error).__name__}: {error}")
            checks.append(check._replace(name=f"{device.platform}:{device.id} {name}"))
    kinds = ", ".join(dict.fromkeys(device.device_kind for device in devices))
    return Audit(f"self-test of JAX {jax.__version__} on {kinds}", tuple(checks))


def _gradient(device: Device, dtype: type[np.float32 | np.float64]) -> Check:
    """Every value loses its last part in TF32 or bfloat16, so those errors add up, not cancel."""
    rng, size = np.random.default_rng(0), 32
    values = 1 + rng.integers(16, size=(3, size, size)) / 16
    values += rng.uniform(0.5, 1, values.shape) * 2.0**-11
    theta, X, y = values.astype(dtype)
    with float64_on(device):
        found = np.asarray(gradient(*jax.device_put((theta, X, -y), device)), float)
    expected = hand_gradient(theta, X, -y)  # all of its terms are positive
    roundoff = max(float(np.finfo(dtype).eps), TPU_ROUNDOFF if device.platform == "tpu" else 0)
    formula = Reference("hand-derived formula", expected, (size + 2) * EPS * expected)
    return formula.judge("", found, (size + 2) * roundoff * expected)


def _least_squares(device: Device) -> Check:
    rng = np.random.default_rng(1)
    X, weights = rng.normal(3, 2, (50_000, 4)), rng.uniform(0.5, 2, 50_000)
    y = 5 + X @ [1, -2, 3, -4] + rng.normal(size=len(X))
    rows = np.sqrt(weights)[:, None] * np.column_stack([np.ones(len(X)), X, y])
    best, error = (f(rows[:, :-1], rows[:, -1]) for f in (normal_equation, normal_equation_error))
    found = fit(X, y, weights=weights, device=device).theta
    return Reference("normal equation", best, error).judge("", found, SLACK / 10 * abs(best))


def _extended_precision(device: Device) -> Check:
    """Whole numbers whose quintic is known exactly, though float64 alone loses half its digits."""
    x, best = np.arange(28.0), np.arange(1.0, 7)
    # Sixth differences are orthogonal to every quintic.
    residuals = 1e5 * np.tile([1, -6, 15, -20, 15, -6, 1], 4)
    found = fit(x, np.polyval(best[::-1], x) + residuals, degree=5, device=device).theta
    return Reference("exact answer", best, 0.0).judge("", found, EXTENDED_SLACK * best)


def _logistic(device: Device) -> Check:
    rng = np.random.default_rng(2)
    X = rng.normal(size=(512, 3))
    y = (X @ [1, -2, 0.5] + rng.logistic(size=len(X)) > 1).astype(float)
    result = fit(X, y, loss="logistic", device=device)
    found = audit(result, Dataset(open_source(X, y, Roles()), X.shape[1] + 2, [device]))
    if not result.converged:
        return found["theta"]._replace(verdict="wrong", note="the fit did not converge")
    return next((check for check in found.checks if check.verdict != "ok"), found["theta"])

"""Score gradient checkers on one suite, and time `check_gradient`.

python -m bench.gradient_checkers

Each checker runs with its default settings, on the case written in its own array library. A
checker rejects a gradient by failing or by raising. The peers take the dtypes as given in one row,
and everything widened to float64, as their documentation advises, in another.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import gdjax
from bench.gradient_cases import PLANTED, RIGHT, Case, squares
from bench.timing import duration, machine, print_table, race

Checker = Callable[[Case], bool | None]  # None is "inconclusive"


def by_gdjax(case: Case) -> bool | None:
    verdict = case.check(jnp).verdict
    return None if verdict == "inconclusive" else verdict == "ok"


def by_jax(case: Case) -> bool:
    x, args = jax.tree.map(jnp.asarray, (case.x, case.args))
    check_grads(lambda x: case.with_rule()(x, *args), (x,), order=1, modes=["rev"])
    return True


def by_scipy(case: Case) -> bool:
    """SciPy returns only a distance. It is judged as gradcheck judges: 1e-5 + 1e-3·‖gradient‖."""
    start, unravel = ravel_pytree(case.x)

    def call(function: Callable[..., Any], vector: np.ndarray) -> Any:
        return function(
            np, jax.tree.map(np.asarray, unravel(vector.astype(start.dtype))), *case.args
        )

    def gradient(vector: np.ndarray) -> np.ndarray:
        leaves = call(case.grad, vector)
        return np.asarray(ravel_pytree(leaves)[0] if isinstance(leaves, dict) else leaves)

    x = np.array(start)
    distance = scipy.optimize.check_grad(partial(call, case.f), gradient, x)
    return bool(distance <= 1e-5 + 1e-3 * np.linalg.norm(gradient(x)))


def by_torch(case: Case) -> bool:
    import torch

    leaves, tree = jax.tree.flatten(case.x)
    args = [torch.tensor(a) for a in case.args]

    class Ruled(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *leaves: Any) -> Any:
            context.save_for_backward(*leaves)
            return case.f(torch, tree.unflatten(leaves), *args)

        @staticmethod
        def backward(context: Any, up: Any) -> Any:
            gradient = case.grad(torch, tree.unflatten(context.saved_tensors), *args)
            return tuple(up * leaf for leaf in jax.tree.leaves(gradient))

    inputs = tuple(torch.tensor(leaf, requires_grad=True) for leaf in leaves)
    return torch.autograd.gradcheck(Ruled.apply, inputs, raise_exception=False)


def score(name: str, checker: Checker, widen: bool) -> list[object]:
    def accepts(case: Case) -> bool | None:
        try:
            return checker(case.in_dtype(np.float64) if widen else case)
        except AssertionError:
            return False

    right = [accepts(case) for case in RIGHT.values()]
    planted = []
    for case in PLANTED.values():
        try:
            planted.append(accepts(case))
        except (TypeError, ValueError, RuntimeError):  # refusing a wrong shape counts as a catch
            planted.append(False)
    correct = right.count(True) + planted.count(False)
    unsure = (right + planted).count(None)
    return [name + ", widened" * widen, correct, right.count(False), planted.count(True), unsure]


def scores() -> Iterator[list[object]]:
    yield score("gdjax.check_gradient", by_gdjax, widen=False)
    peers = {"jax.test_util.check_grads": by_jax, "scipy.optimize.check_grad": by_scipy}
    if find_spec("torch"):
        peers["torch.autograd.gradcheck"] = by_torch
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        for name, checker in peers.items():
            yield from (score(name, checker, widen) for widen in (False, True))


def timings() -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    X, y, million = rng.normal(size=(500, 2000)), rng.normal(size=500), rng.normal(size=10**6)
    few = million[:2000]

    def slipped(x: np.ndarray) -> np.ndarray:
        return np.cos(x) * np.where(np.arange(len(x)) == 765_432, 1.01, 1)

    def check(xp: Any, x: np.ndarray, grad: Any) -> Callable[[], gdjax.GradientCheck]:
        return lambda: gdjax.check_gradient(lambda x: xp.sin(x).sum(), x, grad=grad)

    runners = {
        "least squares on 500 rows, 2,000 parameters, JAX": lambda: gdjax.check_gradient(
            lambda *args: jnp.asarray(squares(jnp, *args)), few, X, y
        ),
        "Σ sin x, 2,000 parameters, JAX": check(jnp, few, None),
        "Σ sin x, 2,000 parameters, NumPy": check(np, few, np.cos),
        "Σ sin x, 10⁶ parameters, JAX": check(jnp, million, None),
        "Σ sin x, 10⁶ parameters, NumPy": check(np, million, np.cos),
        "the same, with one coordinate 1% off": check(np, million, slipped),
    }
    for name, (first, warm, result) in race(runners, rounds=1).items():
        yield [name, duration(first), duration(warm), f"{result.verdict}: {result.diagnosis}"]


if __name__ == "__main__":
    print(machine())
    print_table(
        f"{len(RIGHT)} right gradients and {len(PLANTED)} planted bugs",
        ["checker", "correct", "false alarms", "bugs missed", "inconclusive"],
        scores(),
    )
    print_table("Time for one check", ["problem", "first call", "warm", "result"], timings())

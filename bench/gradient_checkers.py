"""Score gradient checkers on two suites, and time `check_gradient`.

python -m bench.gradient_checkers [timings | gradients | jacobians]

Each checker runs with its default settings, on the case written in its own array library. A
checker rejects a derivative by failing or by raising. On gradients, the peers take the dtypes as
given in one row, and everything widened to float64, as their documentation advises, in another. On
Jacobians they take only the latter. PyTorch is left out if it is not installed.
"""

import argparse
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
from bench import gradient_jacobians as jacobians
from bench.gradient_cases import PLANTED, RIGHT, Case, squares
from bench.timing import duration, machine, print_table, race

Checker = Callable[[Case], bool | None]  # None is "inconclusive"
SCORES = ["checker", "correct", "false alarms", "bugs missed", "inconclusive"]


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
    return [f"{name}, widened" if widen else name, *tally(right, planted)]


def tally(right: list[bool | None], planted: list[bool | None]) -> list[int]:
    """The columns of SCORES, from whether each right and each planted case was accepted."""
    correct = right.count(True) + planted.count(False)
    return [correct, right.count(False), planted.count(True), (right + planted).count(None)]


def scores() -> Iterator[list[object]]:
    yield score("gdjax.check_gradient", by_gdjax, widen=False)
    peers = {"jax.test_util.check_grads": by_jax, "scipy.optimize.check_grad": by_scipy}
    if find_spec("torch"):
        peers["torch.autograd.gradcheck"] = by_torch
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        for name, checker in peers.items():
            yield from (score(name, checker, widen) for widen in (False, True))


def jacobian_by_gdjax(case: jacobians.Case) -> bool | None:
    verdict = case.check(jnp).verdict
    return None if verdict == "inconclusive" else verdict == "ok"


def widened(case: jacobians.Case) -> Any:
    return jax.tree.map(lambda a: a.astype(np.result_type(a, np.float64)), case.x)


def jacobian_by_jax(case: jacobians.Case) -> bool:
    modes = ["rev"] if case.vjp else ["fwd", "rev"]
    with jax.enable_x64(True):
        x = jax.tree.map(jnp.asarray, widened(case))
        try:
            check_grads(case.with_rule(), (x,), order=case.order, modes=modes)
        except (AssertionError, NotImplementedError):  # JAX cannot transpose a non-linear rule
            return False
    return True


def jacobian_by_torch(case: jacobians.Case) -> bool:
    """A vjp becomes `backward`, in PyTorch's complex convention. A jvp becomes `jvp` as well."""
    import torch

    leaves, tree = jax.tree.flatten(widened(case))
    inputs = tuple(torch.tensor(leaf, requires_grad=True) for leaf in leaves)
    results = jax.tree.structure(case.f(torch, tree.unflatten(inputs)))

    def plain(*leaves: Any) -> Any:
        return tuple(jax.tree.leaves(case.f(torch, tree.unflatten(leaves))))

    def push(x: Any, *tangents: Any) -> Any:
        return tuple(jax.tree.leaves(case.push(torch, tree.unflatten(x), tree.unflatten(tangents))))

    class Ruled(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *leaves: Any) -> Any:
            context.save_for_backward(*leaves)
            context.save_for_forward(*leaves)
            return tuple(a.clone() for a in plain(*leaves))  # forward mode fails on a view

        @staticmethod
        def jvp(context: Any, *tangents: Any) -> Any:
            return push(context.saved_tensors, *tangents)

        @staticmethod
        def backward(context: Any, *ups: Any) -> Any:
            x = context.saved_tensors
            if not case.vjp:
                return torch.func.vjp(partial(push, x), *map(torch.ones_like, x))[1](ups)
            up = results.unflatten([a.conj() for a in ups])
            return tuple(a.conj() for a in jax.tree.leaves(case.vjp(torch, tree.unflatten(x), up)))

    f = Ruled.apply if case.jacobian or case.jvp or case.vjp else plain
    torch.manual_seed(0)
    if not torch.autograd.gradcheck(
        f, inputs, check_forward_ad=not case.vjp, raise_exception=False
    ):
        return False
    return case.order == 1 or torch.autograd.gradgradcheck(f, inputs, raise_exception=False)


def jacobian_scores() -> Iterator[list[object]]:
    checkers = {"gdjax.check_gradient": jacobian_by_gdjax}
    checkers["jax.test_util.check_grads"] = jacobian_by_jax
    if find_spec("torch"):
        checkers["torch.autograd.gradcheck and gradgradcheck"] = jacobian_by_torch
    for name, checker in checkers.items():
        with warnings.catch_warnings(action="ignore"):
            right = [checker(case) for case in jacobians.RIGHT.values()]
            planted = [checker(case) for case in jacobians.PLANTED.values()]
        yield [name, *tally(right, planted)]


def timings() -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    X, y, million = rng.normal(size=(500, 2000)), rng.normal(size=500), rng.normal(size=10**6)
    few = million[:2000]

    def slipped(x: np.ndarray) -> np.ndarray:
        return np.cos(x) * np.where(np.arange(len(x)) == 765_432, 1.01, 1)

    def check(xp: Any, x: np.ndarray, grad: Any) -> Callable[[], gdjax.GradientCheck]:
        return lambda: gdjax.check_gradient(lambda x: xp.sin(x).sum(), x, grad=grad)

    W, x = (jnp.asarray(a) for a in (X[:100, :100] / 10, y[:100]))
    runners = {
        "100 × 100 Jacobian of tanh(Wx), JAX, both modes": lambda: gdjax.check_gradient(
            lambda x: jnp.tanh(W @ x), x
        ),
        "the same, NumPy, by hand": jacobians.RIGHT["100 × 100"].check,
        "the same, with one entry 0.1% off": jacobians.PLANTED["0.1% in one entry of 10,000"].check,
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
    parser = argparse.ArgumentParser()
    parser.add_argument("part", nargs="?", choices=["timings", "gradients", "jacobians"])
    part = parser.parse_args().part or "timings"
    print(machine())
    if part == "gradients":
        title = f"{len(RIGHT)} right gradients and {len(PLANTED)} planted bugs"
        print_table(title, SCORES, scores())
    elif part == "jacobians":
        title = (
            f"{len(jacobians.RIGHT)} right derivatives and {len(jacobians.PLANTED)} planted bugs"
        )
        print_table(title, SCORES, jacobian_scores())
    else:
        print_table("Time for one check", ["problem", "first call", "warm", "result"], timings())

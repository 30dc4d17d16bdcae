"""What can be checked of GPUs and TPUs without one."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax.data import dataset, devices, program, shards
from tests.oracles import conditioned, digits, exact_fit

PLATFORMS = ("cuda", "tpu")


def precisions(function, platform, *args):
    """What each product in the lowered program asks for."""
    text = function.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    return {"highest" if "[HIGHEST, HIGHEST]" in line else line for line in products}


@cache
def programs():
    """Every kind of pass that a range of fits makes, as the arguments of its device program."""
    found, summed = {}, dataset.Dataset.reduce

    def recording(
        self, work, *args, cells=dataset.BLOCK_CELLS, at_once=False, most_rows=None, **static
    ):
        block = shards.send(self.first.take(slice(64)), jax.devices())
        kind = (work.__name__, bool(static.get("slices")), static.get("second"))
        found[kind] = (dataset._bound(work, **static), block, args)
        return summed(self, work, *args, cells=cells, **static)

    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(20_000, 3)), rng.normal(size=20_000), rng.random(20_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset.Dataset, "reduce", recording)
        gdjax.fit(X.astype(np.float32), y, loss="huber", cov="HC3").score(X, y)
        gdjax.fit(X[:100], y[:100]).verify(X[:100], y[:100])
        hard = conditioned(rng, 200, 3, 1e10)
        gdjax.fit(hard, y[:200], weights=weights[:200], cov="HC2")
        gdjax.fit(hard, y[:200] > 0, loss="logistic")
        with pytest.raises(gdjax.DataError, match="separable"):
            gdjax.fit(X[:200], X[:200, 0] > 0, loss="logistic")
    return found


@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_product_in_a_pass_states_the_highest_precision(platform):
    assert len({name for name, _, _ in programs()}) >= 8, list(programs())
    tiling, found = program.Tiling(4, 2, fuses=platform == "cuda"), set()
    for work, block, args in programs().values():
        with jax.enable_x64(True):
            mesh = shards.mesh_of(block)
            found |= precisions(program.traced, platform, work, block, args, tiling, mesh)
    assert found == {"highest"}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_product_in_descent_states_the_highest_precision(platform):
    def lowered(cost):
        def run(*data):
            return gdjax.descend(cost, jnp.zeros(3), *data, learning_rate=0.1, steps=5).theta

        return precisions(jax.jit(run), platform, jnp.ones((8, 3)), jnp.ones(8))

    assert lowered(gdjax.cost) == {"highest"}
    assert lowered(lambda theta, X, y: jnp.sum((X @ theta - y) ** 2)) - {"highest"}


def as_float32_pair(x):
    """All that a TPU keeps of a float64: 48 bits, and nothing outside float32's range."""
    if jnp.result_type(x) != np.float64:
        return x
    high = jax.lax.reduce_precision(x, 8, 23)
    return high + jax.lax.reduce_precision(x - high, 8, 23)


@cache
def as_on_a_tpu(work):
    """The same work, with every input and every operation's result rounded as a TPU would."""

    def emulated(*arguments):
        program, shape = jax.make_jaxpr(work, return_shape=True)(*arguments)
        names = [*program.jaxpr.constvars, *program.jaxpr.invars]
        inputs = [*program.consts, *jax.tree.leaves(arguments)]
        values = dict(zip(names, map(as_float32_pair, inputs), strict=True))

        def read(name):
            return name.val if hasattr(name, "val") else values[name]

        for step in program.jaxpr.eqns:
            results = step.primitive.bind(*map(read, step.invars), **step.params)
            results = map(as_float32_pair, jax.tree.leaves(results))
            values.update(zip(step.outvars, results, strict=True))
        return jax.tree.unflatten(jax.tree.structure(shape), map(read, program.jaxpr.outvars))

    return emulated


@pytest.fixture
def on_tpu(monkeypatch):
    """Makes the CPU devices act as TPUs, and gives the names of the passes that they run."""
    names, sum_shards = [], devices.sum_shards

    def emulating(work, *rest):
        names.append(work.func.__name__)
        return sum_shards(as_on_a_tpu(work), *rest)

    monkeypatch.setattr(devices, "sum_shards", emulating)
    monkeypatch.setattr(devices, "lacks_float64", lambda device: True)
    return names


def problem(rows=60_000):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(rows, 2))
    return X, X @ [1, 2] + 3 + rng.normal(size=rows)


def test_a_tpu_makes_the_first_pass_and_the_host_any_precise_one(on_tpu, monkeypatch):
    X, y = problem()
    with monkeypatch.context() as patch:
        patch.setattr(dataset.Dataset, "_on_threads", None)  # an easy fit needs no more
        fit = gdjax.fit(X, y, device=jax.devices())
    assert 10 < digits(fit.theta, gdjax.fit(X, y).theta) < 15.5
    logistic = gdjax.fit(X, y > 3, loss="logistic", cov="HC1", device=jax.devices())
    assert digits(logistic.theta[1:], gdjax.fit(X, y > 3, loss="logistic").theta[1:]) > 9
    hard = conditioned(np.random.default_rng(0), 300, 2, 1e9)
    fit = gdjax.fit(hard, y[:300], device=jax.devices())
    assert digits(fit.theta, exact_fit(hard, y[:300])[0]) > 14
    assert set(on_tpu) == {"gram_of_block"}


CHANGES = {f"times {size}": lambda v, size=size: v * size for size in (1e-60, 1e-33, 1e-17, 1e25)}
CHANGES["times 1e60"] = lambda v: v * 1e60
CHANGES["far from 0"] = lambda v: v + 1e12
CHANGES["tiny and rare"] = lambda v: (np.arange(len(v)) == 1) * 1e-60


@pytest.mark.parametrize("column", ["x", "y", "weights"])
@pytest.mark.parametrize("change", CHANGES)
def test_values_that_a_tpu_cannot_hold_still_give_the_right_theta(on_tpu, change, column):
    (X, y), weights = problem(), np.linspace(1, 2, 60_000)
    changed = {"x": X[:, 0], "y": y, "weights": weights}[column]
    changed[:] = CHANGES[change](changed) + (changed * 1e-61 if column == "weights" else 0)
    fit = gdjax.fit(X, y, weights=weights, device=jax.devices())
    assert on_tpu
    assert fit.converged
    assert digits(fit.theta, gdjax.fit(X, y, weights=weights).theta) > 9

"""gdjax as a guest in the user's process: imports, forks, threads and JAX's settings."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import gdjax
from gdjax.data import cores, threads
from gdjax.data.arrays import open_arrays
from gdjax.data.batches import open_batches
from gdjax.data.block import Roles
from gdjax.data.dataset import Dataset
from gdjax.data.hosts import alone

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 3))
Y = X @ [1, -2, 0.5] + rng.normal(size=len(X))
TALL = rng.normal(size=(2**20, 5))
BLAS = ThreadpoolController().select(user_api="blas")


def printed_by(script):
    """The JSON that a script prints in a new process."""
    place = {"cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script], timeout=120, **place)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


IMPORTS = """
import ast, importlib, importlib.util, json, os, pathlib, signal, sys, threading, warnings

# The libraries come first, since what they do at import is their own affair.
home = pathlib.Path(importlib.util.find_spec("gdjax").origin).parent
paths = [path for path in home.rglob("*.py") if path.stem != "__main__"]
for path in paths:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "gdjax" not in ast.unparse(node):
            exec(ast.unparse(node), {})
import jax, matplotlib, numpy, threadpoolctl

def state():
    tasks = "/proc/self/task"
    return {
        "threads": len(os.listdir(tasks)) if os.path.exists(tasks) else threading.active_count(),
        "backend": jax._src.xla_bridge.backends_are_initialized(),
        "jax": repr(jax.config.values),
        "environment": dict(os.environ),
        "warnings": repr(warnings.filters),
        "matplotlib": repr(dict.copy(matplotlib.rcParams)),
        "numpy": repr([numpy.geterr(), numpy.get_printoptions()]),
        "blas": threadpoolctl.threadpool_info(),
        "interrupt": repr(signal.getsignal(signal.SIGINT)),
    }

before = state()
for path in paths:
    parts = path.relative_to(home.parent).with_suffix("").parts
    importlib.import_module(".".join(parts).removesuffix(".__init__"))
after = state()
changed = [name for name in before if before[name] != after[name]]
heap = sys.modules["gdjax.data.threads"].keep_heap.cache_info().misses
print(json.dumps({"changed": changed, "backend": after["backend"], "heap": heap}))
"""


def test_importing_every_module_changes_nothing():
    assert printed_by(IMPORTS) == {"changed": [], "backend": False, "heap": 0}


FORKS = """
import json, multiprocessing, numpy as np, gdjax

x = np.linspace(0, 1, 20)
X, y = x[:, None], 2 * x + np.cos(40 * x)
calls = {
    "fit": lambda: gdjax.fit(x, y, loss="huber"),
    "rate": lambda: gdjax.fit(x, y, learning_rate=0.1, steps=3),
    "select": lambda: gdjax.select(x, y, [1, 2], loss="huber"),
    "solve": lambda: gdjax.solve(X, y),
    "sweep": lambda: gdjax.sweep(x, y, [0.1]),
    "descend": lambda: gdjax.descend(lambda t: t**2, 1.0, learning_rate=0.1),
    "check_gradient": lambda: gdjax.check_gradient(lambda t: t**2, 1.0),
    "cost": lambda: gdjax.cost(np.ones(1), X, y),
    "gradient": lambda: gdjax.gradient(np.ones(1), X, y),
    "verify": lambda: model.verify(x, y),
    "predict": lambda: model.predict(x),
    "first": lambda: gdjax.fit(x, y),
}

def attempt(name):
    try:
        calls[name]()
        return "works"
    except RuntimeError as error:
        return str(error)

def in_a_fork(names):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return dict(zip(names, pool.map_async(attempt, names).get(60)))

gdjax.fit  # imported, but not yet used
found = in_a_fork(["first"])
model = gdjax.fit(x, y)
print(json.dumps(found | in_a_fork([name for name in calls if name != "first"])))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks are usual only on Linux")
def test_a_forked_worker_works_or_names_the_remedy():
    found = printed_by(FORKS)
    assert (found.pop("first"), found.pop("predict")) == ("works", "works")
    assert all('get_context("spawn")' in message for message in found.values()), found


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cores, "_quotas", list)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture
def threaded_blas(eight_cpus):
    """BLAS on three threads."""
    with threadpool_limits(3):
        if blas_threads() != {3}:
            pytest.skip("this BLAS has no threads to set")
        yield


def blas_threads():
    return {library.num_threads for library in BLAS.lib_controllers}


V1 = "3:memory:/a\n2:cpu,cpuacct:/a/b\n1:cpuset:/\n0::/\n"


def v1(folder, quota):
    stem = f"cpu,cpuacct/{folder}/cpu.cfs"
    return {f"{stem}_quota_us": f"{quota}\n", f"{stem}_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "900000 100000\n"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "20000 100000\n", "a/b/cpu.max": "max 100000\n"}, 1),
        (V1, v1("a/b", 200000), 2),
        (V1, v1("a/b", -1), 3),
        (V1, v1(".", 100000), 1),  # a container sees its own group as the root
        (None, {}, 3),
    ],
)
def test_threads_keep_to_a_cgroups_quota(
    tmp_path, monkeypatch, threaded_blas, listing, files, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing} if listing else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_quotas", lambda: QUOTAS(tmp_path))
    assert cores.cores() == expected


QUOTAS = cores._quotas


@pytest.mark.parametrize(("value", "expected"), [("1", 1), ("2,1", 2), ("", 3), ("0", 3)])
def test_threads_keep_to_omp_num_threads(monkeypatch, threaded_blas, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert cores.cores() == expected


def tall_batches():
    return ((rows, rows[:, 0]) for rows in np.split(TALL, 16))


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("function", [False, True])
def test_a_pass_keeps_to_threadpool_limits_and_has_blas_to_itself(threaded_blas, limit, function):
    seen = []

    def work(block):
        seen.append((threading.get_ident(), *blas_threads()))
        return block.X.sum()

    arrays = open_arrays(TALL, TALL[:, 0], Roles(), [], alone)
    dataset = Dataset(open_batches(tall_batches, "never", [], alone) if function else arrays, 8, [])
    with threadpool_limits(limit):
        for run in (dataset.reduce, lambda work: list(dataset.scan(work))):
            seen.clear()
            run(work)
            assert len({thread for thread, _ in seen} - {threading.get_ident()}) <= limit
            assert {count for _, count in seen} == {1}
            assert blas_threads() == {limit}


def test_the_users_code_has_its_own_blas(threaded_blas):
    seen = []

    def batches():
        for rows in np.split(TALL, 16):
            seen.append(blas_threads())
            yield rows[:, 1:], rows[:, 0]

    with cores.single_threaded_blas():  # as in a job of several hosts
        fit = gdjax.fit(batches, cov="HC0")
    seen += [blas_threads() for _ in fit.predict_blocks(TALL[:, 1:])]
    assert len(seen) > 33
    assert all(each == {3} for each in seen)


def test_blas_is_restored_after_a_fault(threaded_blas):
    dataset = Dataset(open_arrays(TALL, TALL[:, 0], Roles(), [], alone), 8, [])
    for run in (dataset.reduce, lambda work: list(dataset.scan(work))):
        with pytest.raises(ZeroDivisionError):
            run(lambda block: 1 / 0)
        assert blas_threads() == {3}


def test_blas_is_restored_by_the_last_of_overlapping_passes():
    before, entered, leave = blas_threads(), threading.Event(), threading.Event()

    def other():
        with cores.single_threaded_blas():
            entered.set()
            leave.wait(10)

    with ThreadPoolExecutor(1) as pool:
        with cores.single_threaded_blas():
            done = pool.submit(other)
            entered.wait(10)
        assert blas_threads() <= {1}
        leave.set()
        done.result()
    assert blas_threads() == before


@pytest.mark.parametrize("rows", [50_000, len(TALL)])
def test_the_bits_do_not_depend_on_the_number_of_threads(threaded_blas, rows):
    def bits(limit):
        with threadpool_limits(limit):
            fit = gdjax.fit(TALL[:rows, 1:], TALL[:rows, 0], cov="HC1")
            return [each.tobytes() for each in (fit.theta, fit.stderr, fit.predict(TALL[:99, 1:]))]

    assert bits(1) == bits(2) == bits(3)


def test_closing_a_prefetch_stops_its_threads_and_its_source():
    before, source = threading.active_count(), (number for number in range(1000))
    squares = threads.prefetch(lambda number: number**2, source)
    assert [next(squares) for _ in range(4)] == [0, 1, 4, 9]
    squares.close()
    assert (threading.active_count(), list(source)) == (before, [])


GUARDS = {
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_transfer_guard": "disallow",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
}


@contextmanager
def guards():
    """Set for the whole process, since JAX's own context managers miss other threads."""
    before = {name: jax.config.values[name] for name in GUARDS}
    try:
        for name, value in GUARDS.items():
            jax.config.update(name, value)
        yield
        assert {name: jax.config.values[name] for name in GUARDS} == GUARDS
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def placed(place, *arrays):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    return arrays if place == "host" else jax.device_put(arrays, rows)


def log_cosh(h, y):
    return jnp.logaddexp(h - y, y - h)


@pytest.mark.parametrize(
    ("place", "y", "options"),
    [
        ("host", Y, {"degree": 2, "l1": 0.1, "l2": 0.1}),
        ("host", Y, {"learning_rate": 0.5}),
        ("host", Y, {"loss": log_cosh}),
        ("host", abs(Y).round(), {"loss": "poisson", "cov": "HC3"}),
        ("devices", Y, {"cov": np.arange(len(Y)) % 9}),
        ("devices", Y > 0, {"loss": "logistic", "l2": 0.1}),
    ],
)
def test_fits_work_under_jaxs_guards(place, y, options):
    rows = placed(place, X, y)

    def use():
        fit = gdjax.fit(*rows, **options)
        return fit, (fit.theta, fit.stderr, fit.predict(rows[0]), str(fit.score(*rows)))

    with guards():
        fit, found = use()
        assert fit.verify(*rows).ok
    np.testing.assert_equal(found, use()[1])


def test_experiments_work_under_jaxs_guards():
    rows = placed("devices", X, Y)

    def use():
        adam = gdjax.fit(*rows, loss="huber", optimizer=optax.adam(0.1), steps=5, batch_size=50)
        return adam.theta, gdjax.select(*rows, [1, 2]).table(), gdjax.sweep(*rows, [0.1, 9]).table()

    with guards():
        found = use()
    np.testing.assert_equal(found, use())
    assert found[2]["diverged"].tolist() == [False, True]

"""One of two hosts on loopback: python -m tests.host_cases PORT HOST FOLDER JOB"""

import os
import pickle
import signal
import sys
from datetime import date
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils
from scipy import sparse

import gdjax
from tests.oracles import conditioned

ROWS, SPLIT = 6000, 4321
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 3)) + np.linspace(0, 3, ROWS)[:, None]
Y = X @ [1, -2, 0.5] + rng.normal(size=ROWS)
WEIGHTS, CLUSTERS = rng.uniform(0.5, 2, ROWS), np.arange(ROWS) // 100
MONTHS = np.arange(ROWS) % 12
SIZES = np.array(["small", "medium", "large"])[np.digitize(Y, [-2, 1])]
DAYS = np.array([date.fromordinal(700_000 + cluster) for cluster in CLUSTERS])
CITIES = np.where(np.arange(ROWS) < 5000, rng.choice(["Oslo", "Rome"], ROWS), "Bern")
HARD = conditioned(rng, ROWS, 3, 1e10)[::30]
WIDE = rng.normal(size=(6000, 150))
WIDE[:, 0] = 1 + WIDE.sum(axis=1)


def shops():
    import pandas as pd

    shop = [f"s{row % 301}" for row in range(ROWS)]
    return pd.DataFrame({"x": X[:, 0], "shop": shop, "cluster": CLUSTERS, "y": Y})


def words():
    return sparse.csr_array((X[:, 0], (np.arange(ROWS), np.arange(ROWS) % 999 * 11)))


def write_table(path, rows):
    lines = (f"{X[i, 0]},{CITIES[i]},{Y[i] if i % 1000 else ''}" for i in range(ROWS)[rows])
    path.write_text("\n".join(["x,city,y", *lines]))
    return path


def spread(array, *spec, shape=(4,)):
    """A global array, of which each host holds only its own shards."""
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)])
    with jax.enable_x64(True):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def cases(host, folder):
    """Each case as the call that this host makes."""
    own = slice(SPLIT, None) if host else slice(SPLIT)
    all_or_none = slice(None) if host else slice(0)
    x, y, fit = X[own], Y[own], gdjax.fit
    table = write_table(folder / f"{host}.csv", own)

    def batches(rows, fails=False):
        yield from (
            (X[rows][i : i + 500], Y[rows][i : i + 500]) for i in range(0, len(X[rows]), 500)
        )
        if fails:
            raise ConnectionError("the database is away")

    def rounding_differently():
        cholesky = np.linalg.cholesky

        def nudged(*args, **options):
            return cholesky(*args, **options) * (1 + host * 2.0**-52)

        with mock.patch.object(np.linalg, "cholesky", nudged):
            return fit(HARD[host::2], Y[:200][host::2])

    return {
        "arrays": lambda: fit(x, y, weights=WEIGHTS[own]),
        "no rows": lambda: fit(X[all_or_none], Y[all_or_none], cov=CLUSTERS[all_or_none]),
        "no batches": lambda: fit(partial(batches, all_or_none)),
        "files": lambda: fit(table, "y"),
        "global": lambda: fit(spread(X, "a"), spread(Y, "a"), weights=WEIGHTS),
        "global, y apart": lambda: fit(
            spread(X, "a"), spread(Y, "b", shape=(2, 2)), cov=spread(CLUSTERS, "a")
        ),
        "replicated": lambda: fit(spread(X), spread(Y)),
        "streamed": lambda: fit(x, y, device=jax.devices()),
        "logistic": lambda: fit(x, y > 0, loss="logistic", cov="HC1"),
        "classes": lambda: fit(x, SIZES[own], loss="multinomial", cov=CLUSTERS[own]),
        "offset": lambda: fit(x, np.exp(y / 9), loss="gamma", offset=WEIGHTS[own]),
        "clustered": lambda: fit(x, y, cov=CLUSTERS[own]),
        "clustered by date": lambda: fit(x, y, cov=DAYS[own]),
        "HAC": lambda: fit(x, y, cov=gdjax.HAC(30), weights=WEIGHTS[own]),
        "HAC, no rows": lambda: fit(X[all_or_none], Y[all_or_none], cov=gdjax.HAC()),
        "two ways": lambda: fit(x, y, cov=gdjax.Cluster(CLUSTERS[own], MONTHS[own])),
        "levels, HAC": lambda: fit(shops()[own], "y", cov=gdjax.HAC(5)),
        "levels": lambda: fit(shops()[own], "y", cov="cluster"),
        "sparse": lambda: fit(words()[own], y > 0, loss="logistic", l2=0.01),
        "textbook": lambda: fit(x, y, learning_rate=0.01, steps=20, batch_size=50),
        "hard": lambda: fit(HARD[host::2], Y[:200][host::2]),
        "nan": lambda: fit(np.where(host & (np.arange(len(x)) == 1000)[:, None], np.nan, x), y),
        "short y": lambda: fit(x, y[host:]),
        "no file": lambda: fit(folder / "absent.csv" if host else table, "y"),
        "source fails": lambda: fit(partial(batches, own, fails=host)),
        "other columns": lambda: fit(x[:, host:], y),
        "some weights": lambda: fit(x, y, weights=WEIGHTS[own] if host else None),
        "same rows": lambda: fit(X, Y),
        "split columns": lambda: fit(spread(X[:, :2], "b", "a", shape=(2, 2)), Y),
        "other loss": lambda: fit(x, y, loss=gdjax.huber(1 + host)),
        "another pass": lambda: fit(x, y, cov="HC0" if host else "classical"),
        "other rounding": rounding_differently,
        "select": lambda: gdjax.select(x[:, 0], y + x[:, 0] ** 2, degrees=[1, 2]).fit,
        "select by label": lambda: gdjax.select(table, "y", features="x", folds="city").table(),
        "select forward": lambda: gdjax.select(x, y, folds="forward").table(),
        "verify": lambda: fit(x, y).verify(x, y).verdict,
        "alone": lambda: fit(x, y, device=jax.local_devices()[0]),
        "predict": lambda: [fit(x, y).predict(spread(X, *spec)) for spec in ("a", ())],
        "messages": lambda: {name: message_sizes(*how(host)) for name, how in MEASURED.items()},
    }


MEASURED = {
    "plain": lambda host: (WIDE[host::2], {}),
    "hard": lambda host: (WIDE[host:2000:2] + 1e6 * WIDE[host:2000:2, 1:2], {}),
    "huber": lambda host: (WIDE[host::2], {"loss": "huber"}),
    "robust": lambda host: (WIDE[host::2], {"cov": "HC0"}),
    "clustered": lambda host: (WIDE[host::2], {"cov": np.arange(len(WIDE) // 2) % 20}),
}


def message_sizes(table, options):
    """The length of each message that this host sends during a fit, without and with padding."""
    gather = multihost_utils.process_allgather
    with mock.patch.object(multihost_utils, "process_allgather", wraps=gather) as spy:
        gdjax.fit(table[:, 1:], table[:, 0], **options)
    sent = [call.args[0] for call in spy.call_args_list]
    return dict(zip(map(int, sent[::2]), map(len, sent[1::2]), strict=True))


def run_cases(host, folder):
    results = {}
    for name, case in cases(host, folder).items():
        try:
            results[name] = case()
        except (gdjax.DataError, ConnectionError) as error:
            results[name] = str(error)
    (folder / f"{host}.pickle").write_bytes(pickle.dumps(results))


def die_in_a_pass(host, folder, dying):
    def batches():
        yield np.tile(X[host::2], (100, 1)), np.tile(Y[host::2], 100)
        if host == dying:
            os.kill(os.getpid(), signal.SIGKILL)

    fit = gdjax.fit(batches)
    (folder / "model").write_bytes(pickle.dumps(fit))


def keep_to_loopback():
    # JAX has no option for the address of its CPU collectives, which would follow the host's name.
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    os.environ.update(no_grpc_proxy="127.0.0.1")


def join(port, host):
    keep_to_loopback()
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=host,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=10,
    )


if __name__ == "__main__":
    port, host, folder, job = sys.argv[1:]
    join(port, int(host))
    if job == "cases":
        run_cases(int(host), Path(folder))
    else:
        die_in_a_pass(int(host), Path(folder), dying=int(job))

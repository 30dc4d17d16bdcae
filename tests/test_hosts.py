"""Two real processes, joined by `jax.distributed` on loopback. The cases are in host_cases.py."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax.data.block import Block, Column
from gdjax.data.messages import decode, encode
from gdjax.linalg.double_double import DoubleDouble
from tests.host_cases import (
    CITIES,
    CLUSTERS,
    HARD,
    ROWS,
    SIZES,
    SPLIT,
    WEIGHTS,
    WIDE,
    X,
    Y,
    shops,
    words,
    write_table,
)
from tests.oracles import digits, exact_fit, with_ones


def run_pair(folder, job, seconds):
    """Each process's exit status and output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    logs, processes = [folder / f"{host}.log" for host in range(2)], []
    try:
        for host, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.host_cases", str(port), str(host), folder, job]
            settings = os.environ | {"JAX_PLATFORMS": "cpu"}
            with log.open("w") as output:
                place = {"cwd": Path(__file__).parents[1], "stdout": output, "stderr": output}
                processes.append(subprocess.Popen(command, env=settings, **place))
        return [process.wait(seconds) for process in processes], [log.read_text() for log in logs]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    statuses, logs = run_pair(folder, "cases", 300)
    assert statuses == [0, 0], logs
    first, second = (pickle.loads((folder / f"{host}.pickle").read_bytes()) for host in range(2))
    return {name: (first[name], second[name]) for name in first}


def agreed(fits):
    """The fit, once it is known to have the same bits on both hosts."""
    assert all(isinstance(fit, gdjax.Fit) for fit in fits), fits
    for name in ("theta", "stderr", "costs", "r2", "rows", "left_out", "names", "converged"):
        np.testing.assert_array_equal(*(getattr(fit, name) for fit in fits))
    return fits[0]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("arrays", {"weights": WEIGHTS}),
        ("no rows", {"cov": CLUSTERS}),
        ("no batches", {}),
        ("global", {"weights": WEIGHTS}),
        ("global, y apart", {"cov": CLUSTERS}),
        ("replicated", {}),
        ("streamed", {}),
        ("logistic", {"y": Y > 0, "loss": "logistic", "cov": "HC1"}),
        ("classes", {"y": SIZES, "loss": "multinomial", "cov": CLUSTERS}),
        ("offset", {"y": np.exp(Y / 9), "loss": "gamma", "offset": WEIGHTS}),
        ("clustered", {"cov": CLUSTERS}),
        ("clustered by date", {"cov": CLUSTERS}),
        ("HAC", {"cov": gdjax.HAC(30), "weights": WEIGHTS}),
        ("HAC, no rows", {"cov": gdjax.HAC()}),
        ("two ways", {"cov": gdjax.Cluster(CLUSTERS, np.arange(ROWS) % 12)}),
        ("textbook", {"learning_rate": 0.01, "steps": 20, "batch_size": 50}),
    ],
)
def test_two_hosts_give_the_fit_of_all_their_rows(results, case, options):
    fit, expected = agreed(results[case]), gdjax.fit(X, **{"y": Y} | options)
    assert fit.rows == ROWS
    for name in ("theta", "stderr", "cost", "durbin_watson"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-9)


def test_levels_and_sparse_columns_are_shared(results):
    levels, words_fit = agreed(results["levels"]), agreed(results["sparse"])
    expected = gdjax.fit(shops(), "y", cov="cluster")
    np.testing.assert_allclose(
        [levels.theta, levels.stderr], [expected.theta, expected.stderr], 1e-8
    )
    expected = gdjax.fit(shops(), "y", cov=gdjax.HAC(5))
    np.testing.assert_allclose(agreed(results["levels, HAC"]).stderr, expected.stderr, 1e-8)
    expected = gdjax.fit(words(), Y > 0, loss="logistic", l2=0.01)
    np.testing.assert_allclose(words_fit.theta, expected.theta, atol=1e-8)


def test_files_share_their_categories_and_count_what_is_left_out(results):
    fit, kept = agreed(results["files"]), np.arange(ROWS) % 1000 > 0
    assert fit.names == ("intercept", "x", "city[Oslo]", "city[Rome]")  # only host 1 has Bern
    columns = np.column_stack([X[:, 0], CITIES == "Oslo", CITIES == "Rome"])
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(with_ones(columns[kept]), Y[kept])[0])
    assert (fit.rows, fit.left_out) == (ROWS - 6, 6)


def test_ill_conditioned_rows_keep_their_digits(results):
    assert digits(agreed(results["hard"]).theta, exact_fit(HARD, Y[:200])[0]) > 14.5


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("nan", "row 1000, column 0"),
        ("short y", "X has 1679 rows, but y has 1678"),
        ("no file", "absent.csv"),
        ("source fails", "the database is away"),
    ],
)
def test_a_fault_on_one_host_is_an_error_on_both(results, case, cause):
    bystander, culprit = results[case]
    assert cause in culprit
    assert bystander == f"on host 1: {culprit}"


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("other columns", "the hosts differ in their columns"),
        ("some weights", "only some of the hosts have weights"),
        ("same rows", "every host has the same rows"),
        ("split columns", "shard X by rows"),
        ("other loss", "out of step"),
        ("another pass", "out of step"),
        ("other rounding", "out of step"),
    ],
)
def test_hosts_that_disagree_both_raise(results, case, cause):
    assert all(cause in str(message) for message in results[case]), results[case]


def test_hosts_select_the_same_model(results):
    fit = agreed(results["select"])
    np.testing.assert_allclose(fit.theta, np.polyfit(X[:, 0], Y + X[:, 0] ** 2, 2)[::-1])


def test_folds_and_checks_span_the_hosts(results, tmp_path):
    table = write_table(tmp_path / "all.csv", slice(None))
    for case, expected in (
        ("select by label", gdjax.select(table, "y", features="x", folds="city")),
        ("select forward", gdjax.select(X, Y, folds="forward")),
    ):
        for found in results[case]:
            np.testing.assert_allclose(found["validation"], expected.table()["validation"])
    assert results["verify"] == ("ok", "ok")


def test_one_device_means_a_fit_of_this_hosts_rows_alone(results):
    for fit, rows in zip(results["alone"], (slice(SPLIT), slice(SPLIT, None)), strict=True):
        np.testing.assert_allclose(fit.theta, np.linalg.lstsq(with_ones(X[rows]), Y[rows])[0])


def test_each_host_predicts_the_rows_that_it_holds(results):
    (top, first), (bottom, second) = results["predict"]
    expected = with_ones(X) @ np.linalg.lstsq(with_ones(X), Y)[0]
    np.testing.assert_allclose([np.concatenate([top, bottom]), first, second], [expected] * 3)


P = WIDE.shape[1]


@pytest.mark.parametrize(
    ("case", "numbers"),
    [
        ("plain", P * (P - 1) + P + 1),
        ("hard", P * P),
        ("hard", 3 * P + 1),
        ("huber", P),
        ("huber", P * P),
        ("robust", P * P),
        ("clustered", P * 20),
    ],
)
def test_passes_send_the_documented_bytes(results, case, numbers):
    sizes = results["messages"][0][case]
    assert any(0 < length - 8 * numbers < 1000 for length in sizes), sizes
    assert all(length < padded <= 2 * length for length, padded in sizes.items() if length > 1e5)


@pytest.mark.parametrize("dying", [0, 1])
def test_when_a_host_dies_the_other_fails_and_writes_nothing(tmp_path, dying):
    statuses, logs = run_pair(tmp_path, str(dying), 90)
    assert statuses[dying] == -signal.SIGKILL, logs
    assert statuses[1 - dying] != 0
    assert not (tmp_path / "model").exists()
    if dying:  # without host 0, JAX may abort the others before Python can raise
        assert "another host stopped answering" in logs[0]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, -(2**70), -0.0, 0.1, np.inf, np.nan, "é\n\udc80", (), {"a": {3}, (1, 2): []}],
        (np.float32(0.1), np.float64(2), np.True_, np.str_("a"), np.datetime64("2020-02-29")),
        Block(np.arange(6.0).reshape(2, 3).T, np.empty((3, 0), ">i2"), None, np.array(5)),
        (np.array([1.5], jnp.bfloat16), np.array([0.1], np.longdouble), np.array([True])),
        (np.array(["a", "bc"]), np.array(["a", 1, (2, 3)], object), np.array([1], "m8[s]")),
        {"city": Column("city", "category", ("Bern", "Oslo"))},
        DoubleDouble(np.ones((1, 2)), np.full((1, 2), 2.0**-80)),
    ],
)
def test_a_message_keeps_its_values_and_their_types(value):
    with np.printoptions(floatmode="unique"):
        assert repr(decode(encode(value) + bytes(9))) == repr(value)


@pytest.mark.parametrize("value", [print, Path(), [object()], np.array([Path()])])
def test_only_plain_data_is_sent(value):
    with pytest.raises(TypeError, match="only arrays and plain data"):
        encode(value)


@pytest.mark.parametrize(
    "header",
    [
        ["pathlib.Path", "a"],
        ["gdjax.errors.warn", "a", None],
        ["gdjax.errors.Path"],
        ["gdjax.data.block.Block", 1],
        ["array", "O", 1],
        ["array", "<f8", 2],
        [],
    ],
)
def test_a_message_of_anything_else_is_refused(header):
    with pytest.raises(gdjax.DataError, match="cannot be read"):
        decode(json.dumps(header).encode() + b"\n" + bytes(8))


def test_a_pickle_is_not_a_message():
    with pytest.raises(gdjax.DataError, match="cannot be read"):
        decode(pickle.dumps([1, 2]))

import csv
import dataclasses
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import gdjax
from gdjax.cli import main
from gdjax.cli.arguments import FIT_PLOTS

GDJAX = [sys.executable, "-m", "gdjax"]
ROWS = "rows.csv --target y"
OF_NUMBERS = [kind for kind in FIT_PLOTS if kind != "calibration"]


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """The rows of rows.csv, in a folder that becomes the current one."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2, 200))
    y = 1 + 2 * x - x**2 + z / 2 + random.normal(size=200) / 10
    rows = pd.DataFrame({"x": x, "z": z, "k": random.integers(1, 4, 200), "y": y})
    rows.to_csv("rows.csv", index=False)
    return rows


@pytest.fixture
def cli(capsys):
    """Run a command given as words, and return its status, output and lines of errors."""

    def run(words, *more):
        status = main([*words.split(), *map(str, more)])
        out, err = capsys.readouterr()
        return status, out, err.splitlines()

    return run


@pytest.fixture
def figures(cli):
    def run(words, *more):
        status, out, err = cli(words, *more, "--json")
        assert (status, err) == (0, [])
        return json.loads(out, parse_constant=pytest.fail)

    return run


def least_squares(y, *columns):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), *columns]), y)[0]


def parsed(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_the_main_job(cli, data):
    status, out, err = cli("fit --target quality", data / "real" / "winequality-red.csv")
    assert (status, err) == (0, [])
    for expected in ("21.9652 ", "alcohol", "0.276198 ", "R² = 0.360552", "1,599 rows"):
        assert expected in out
    assert "steps, converged, on cpu" in out


def test_json(figures, frame):
    found = figures(f"fit {ROWS} --features x,z --degree x=2 --summary")
    theta = least_squares(frame.y, frame.x, frame.z, frame.x**2)
    squares = np.square(frame.y - theta @ [np.ones(200), frame.x, frame.z, frame.x**2]).sum()
    assert found["names"] == found["table"]["name"] == ["intercept", "x", "z", "x^2"]
    assert found["theta"] == pytest.approx(theta, rel=1e-11)
    assert found["cost"] == pytest.approx(squares / 400)
    assert found["r2"] == pytest.approx(1 - squares / 200 / frame.y.var(ddof=0))
    assert (found["rows"], found["converged"]) == (200, True)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--degree 2 --no-intercept", {"degree": 2, "intercept": False}),
        ("--degree x=3,z=2 --degree k=0", {"degree": {"x": 3, "z": 2, "k": 0}}),
        ("--categorical k --cov HC3", {"categorical": "k", "cov": "HC3"}),
        ("--weights k --features z --features x", {"weights": "k", "features": ["z", "x"]}),
        ("--loss huber --delta 0.3", {"loss": gdjax.huber(0.3)}),
        ("--l1 0.1 --l2 0.2 --standardize", {"l1": 0.1, "l2": 0.2, "standardize": True}),
        ("--target z --device cpu", {"y": ["y", "z"]}),
        (
            "--learning-rate 0.1 --steps 7 --batch-size 8 --seed 3 --theta0 1,2,3,4",
            {"learning_rate": 0.1, "steps": 7, "batch_size": 8, "seed": 3, "theta0": [1, 2, 3, 4]},
        ),
    ],
)
def test_options_reach_the_fit(figures, words, options):
    found, expected = figures(f"fit {ROWS} {words}"), gdjax.fit("rows.csv", **{"y": "y"} | options)
    np.testing.assert_array_equal(found["theta"], expected.theta)
    np.testing.assert_array_equal(np.array(found["stderr"], float), expected.stderr)


def test_every_option_of_a_file_is_offered(figures, capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    usage = capsys.readouterr().out
    assert all(
        f"--{f.name.replace('_', '-')} " in usage for f in dataclasses.fields(gdjax.File)[1:]
    )
    text = "é\n01/02/2024:1.200\n03/02/2024:1.400\n06/02/2024:1.700\nend\n"
    Path("odd.txt").write_text(text, encoding="cp1252")
    found = figures(
        "fit odd.txt --target 1 --separator : --decimal , --no-header --skip 1 --footer 1",
        *["--encoding", "cp1252", "--date-format", "%d/%m/%Y"],
    )
    assert found["theta"][1] == pytest.approx(100)


@pytest.mark.parametrize("files", ["part-0.csv part-1.csv", "part-*.csv"])
def test_several_files(figures, frame, files):
    frame[:70].to_csv("part-0.csv", index=False)
    frame[70:].to_csv("part-1.csv", index=False)
    expected = least_squares(frame.y, frame.x, frame.z, frame.k)
    assert figures(f"fit {files} --target y")["theta"] == pytest.approx(expected)


def test_names_stay_text(cli, figures, frame):
    names = ["a,b", "[bold]c[/bold]", "\x1b[2Jd", "price, €"]
    frame.set_axis(names, axis=1).to_csv("odd.csv", index=False)
    command = ["fit odd.csv --target", names[3]]
    assert figures(*command, "--features", "a,b")["names"] == ["intercept", "a,b"]
    found = figures(*command, "--features", f'"a,b",{names[1]}', "--degree", "a,b=2")
    assert found["names"] == ["intercept", *names[:2], "a,b^2"]
    for out in (cli(*command)[1], cli("fit odd.csv")[2][0]):
        assert (names[1] in out, r"\x1b[2Jd" in out, "\x1b" in out) == (True, True, False)


@pytest.mark.filterwarnings("default::gdjax.RankWarning")
def test_a_warning_is_one_line_beside_valid_json(cli, frame):
    frame.assign(twice=2 * frame.x).to_csv("rows.csv", index=False)
    status, out, (warning,) = cli(f"fit {ROWS} --json")
    assert (status, json.loads(out, parse_constant=pytest.fail)["stderr"][1]) == (0, None)
    assert warning.startswith("gdjax: warning: rank 4 of 5")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fitt", "invalid choice"),
        ("fit", "required: FILE"),
        ("fit rows.csv", "name the target"),
        ("fit rows.csv --targte y", "nearest: '--target'"),
        ("fit absent.csv --target y", "absent.csv: no such file"),
        ("fit rows.csv --target yy", "nearest: 'y'"),
        (f"fit {ROWS} --degree -1", "degree must be from 0"),
        (f"fit {ROWS} --degree two", "whole number"),
        (f"fit {ROWS} --degree=", "whole number"),
        (f"fit {ROWS} --degree 1-3", "gdjax select"),
        (f"fit {ROWS} --degree 2 --degree x=3", "not both"),
        (f"fit {ROWS} --steps many", "--steps"),
        (f"fit {ROWS} --theta0 a", "separated by commas"),
        (f"fit {ROWS} --delta 2", "huber"),
        (f"fit {ROWS} --learning-rate 5", "largest stable rate"),
        (f"fit {ROWS} --device abacus", "not available"),
        (f"fit {ROWS} --processes 2", "--coordinator"),
        (f"fit {ROWS} --plot-kind bowl", "needs --plot"),
        (f"fit {ROWS} --plot picture", r".png"),
        (f"select {ROWS} --degrees 3-1", "must rise"),
        (f"sweep {ROWS}", "required: --learning-rates"),
        (f"select {ROWS} --folds 9999", "folds must be at most"),
        ("verify --target y", "name a FILE"),
        ("predict absent.json rows.csv", "absent.json: No such file"),
        ("predict rows.csv rows.csv", "not a gdjax model"),
        ("predict model.json rows.csv --level 0.9", "needs --interval"),
        ("run absent.toml", "absent.toml: No such file"),
    ],
)
def test_bad_input_is_one_line(cli, words, message):
    status, out, (line,) = cli(words)
    assert (status > 0, out) == (True, "")
    assert line.startswith("gdjax: error: ")
    assert message in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--save ./rows.csv", "would overwrite the input"),
        ("--save soft", "would overwrite the input"),
        ("--save hard", "would overwrite the input"),
        ("--save a.png --plot a.png", "would overwrite another output"),
        ("--save absent/model.json", "cannot write"),
        ("--plot rows.csv/a.png", "cannot write"),
        ("--save .", "folder"),
    ],
)
def test_a_bad_output_is_found_before_the_fit(cli, monkeypatch, words, message):
    os.symlink("rows.csv", "soft")
    os.link("rows.csv", "hard")
    monkeypatch.setattr(gdjax, "fit", lambda *args, **options: pytest.fail("it was fitted"))
    status, _, (line,) = cli(f"fit r*.csv --target y {words}")
    assert (status, message in line) == (1, True)
    assert sorted(os.listdir()) == ["hard", "rows.csv", "soft"]


@pytest.mark.parametrize(
    "words",
    [
        *(f"fit --weights k --learning-rate 0.3 --plot-kind {kind}" for kind in OF_NUMBERS),
        "sweep --learning-rates 0.1,3 --steps 20",
        "select --degrees 1-3",
    ],
)
def test_plots(cli, words):
    assert cli(f"{words} {ROWS} --features x --plot plot.png")[::2] == (0, [])
    assert imread("plot.png").std() > 0.05
    assert sorted(os.listdir()) == ["plot.png", "rows.csv"]


def test_sweep(figures, frame):
    found = figures(f"sweep {ROWS} --features x --learning-rates 0.001,0.5,3 --steps 2000")
    assert (found["best"], found["runs"]["diverged"]) == (0.5, [False, False, True])
    assert found["thetas"][1] == pytest.approx(least_squares(frame.y, frame.x))


@pytest.mark.parametrize("folds", ["4", "k", "forward"])
def test_select(figures, frame, folds):
    found = figures(f"select {ROWS} --features x,z --degrees x=1-2,z=0,1 --l2 0,1 --folds {folds}")
    assert (found["degree"], found["l2"]) == ({"x": 2, "z": 1}, 0)
    assert len(found["scores"]["validation"]) == 8
    assert found["theta"] == pytest.approx(least_squares(frame.y, frame.x, frame.z, frame.x**2))


def test_verify_passes_a_good_fit_and_fails_a_bad_one(cli, monkeypatch):
    status, out, _ = cli(f"verify {ROWS} --weights k --degree 2")
    assert (status, out[:3]) == (0, "ok:")
    good = gdjax.fit("rows.csv", "y")
    bad = dataclasses.replace(good, theta=good.theta * 1.001)
    monkeypatch.setattr(gdjax, "fit", lambda *args, **options: bad)
    status, out, _ = cli(f"verify {ROWS}")
    assert (status, out[:6]) == (1, "wrong:")


def test_an_inconclusive_verdict_is_no_failure(cli):
    status, out, _ = cli(f"verify {ROWS} --learning-rate 0.1 --steps 2")
    assert (status, out[:13]) == (0, "inconclusive:")


def test_the_self_test_passes_and_can_fail(cli, monkeypatch):
    import jax

    first = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda **options: first)  # one is quicker
    status, out, _ = cli("verify")
    assert (status, out[:3]) == (0, "ok:")
    monkeypatch.setattr("gdjax.verify.devices.gradient", lambda *args: 2 * gdjax.gradient(*args))
    status, out, _ = cli("verify")
    assert (status, out[:6]) == (1, "wrong:")


def test_predict_keeps_every_row_and_every_digit(cli, frame):
    cli(f"fit {ROWS} --degree 2 --save model.json")
    frame.loc[[0, 7, 199], "x"] = np.nan
    frame.to_csv("new.csv", index=False)
    assert cli("predict model.json new.csv --output out.csv") == (0, "", [])
    assert Path("out.csv").read_text() == cli("predict model.json new.csv")[1]
    _, *rows = parsed(Path("out.csv").read_text())
    found = [float(field or "nan") for (field,) in rows]
    np.testing.assert_array_equal(found, gdjax.load("model.json").predict("new.csv"))
    assert (rows[0], len(pd.read_csv("out.csv"))) == ([""], 200)


def test_predict_gives_intervals_for_each_target(cli):
    cli(f"fit {ROWS} --target z --save model.json")
    out = cli("predict model.json rows.csv --interval prediction --level 0.8")[1]
    header, *rows = parsed(out)
    found = pd.DataFrame([map(float, row) for row in rows], columns=header)
    expected = gdjax.load("model.json").predict("rows.csv", "prediction", 0.8)
    for name, values in expected._asdict().items():
        np.testing.assert_array_equal(found[[f"{name}[y]", f"{name}[z]"]], values)


def test_kept_columns_stay_with_their_rows_across_blocks(cli):
    gdjax.fit([0, 1, 2], [1, 3, 5]).save("model.json")
    for part, x in enumerate(np.split(np.arange(150_000), [70_001, 70_002])):
        pd.DataFrame({"x": x, "label": "r" + pd.Series(x).astype(str)}).to_csv(f"p{part}.csv")
    found = pd.read_csv(io.StringIO(cli("predict model.json p*.csv --keep label,x")[1]))
    np.testing.assert_array_equal(found.x, np.arange(150_000))
    np.testing.assert_array_equal(found.label, "r" + found.x.astype(str))
    np.testing.assert_allclose(found.prediction, 1 + 2 * found.x)


def test_copied_text_cannot_run_in_a_spreadsheet(cli):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "-1e3x", '=A1,"b"\n2']
    harmless = ["-5", "-1.5e-3", "+7", "007", "a=b", "banana", 'say "hi", twice', "", "NA"]
    gdjax.fit([0, 1, 2], [-1, -3, -5]).save("model.json")
    pd.DataFrame({"=cmd": formulas + harmless, "x": 1}).to_csv("new.csv", index=False)
    rows = parsed(cli("predict model.json new.csv --keep =cmd")[1])
    assert [row[0] for row in rows] == [f"'{text}" for text in ["=cmd", *formulas]] + harmless
    assert [float(row[1]) for row in rows[1:]] == pytest.approx([-3] * 16)


def test_a_failed_prediction_leaves_the_output_alone(cli):
    cli(f"fit {ROWS} --features k --categorical k --save model.json")
    Path("a.csv").write_text("k,x\n" + "1,0\n" * 9)
    Path("b.csv").write_text("k,x\n2,0\n9,0\n")
    Path("out.csv").write_text("old")
    status, _, (line,) = cli("predict model.json a.csv b.csv --output out.csv")
    assert (status, "no category '9'" in line, Path("out.csv").read_text()) == (1, True, "old")
    assert len(os.listdir()) == 5
    assert parsed(cli("predict model.json b.csv --unseen nan --keep k")[1])[2] == ["9", ""]
    for taken in ("model.json", "a.csv"):
        assert "would overwrite" in cli(f"predict model.json a.csv --output {taken}")[2][0]


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        ("--help", {"jax", "numpy", "rich"}),
        (f"fit {ROWS}", {"matplotlib", "msgspec", "optax", "pandas", "rich", "scipy"}),
    ],
)
def test_commands_import_only_what_they_need(words, unwanted):
    command = [sys.executable, "-X", "importtime", *GDJAX[1:], *words.split()]
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}  # which has no ²
    lines = subprocess.run(command, capture_output=True, text=True, check=True, env=plain).stderr
    imported = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
    assert imported & {"argparse", *unwanted} == {"argparse"}


@pytest.mark.parametrize(("cause", "status"), [("closed", 141), ("interrupted", 130)])
def test_a_closed_pipe_or_an_interrupt_is_one_line(cause, status):
    gdjax.fit([0, 1, 2], [1, 3, 4]).save("model.json")
    Path("long.csv").write_text("x,z\n" + "0.1,0\n" * 200_000)
    # A test run in the background would pass on its deafness to interrupts.
    script = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); import gdjax.__main__"
    command = [sys.executable, "-c", script, "predict", "model.json", "long.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"prediction\n"
        if cause == "closed":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        (line,) = process.stderr.read().decode().splitlines()
    assert (process.returncode, cause in line) == (status, True)


def listening_at(port):
    """The addresses at which Linux has a TCP listener on this port, once there is one."""
    for _ in range(1200):
        tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
        if found := re.findall(rf": (\w+):{port:04X} \S+ 0A ", "".join(tables)):
            words = [np.frombuffer(bytes.fromhex(each), ">u4").astype("=u4") for each in found]
            addresses = [ip_address(each.tobytes()) for each in words]
            return {str(getattr(each, "ipv4_mapped", None) or each) for each in addresses}
        time.sleep(0.05)
    return set()


def test_two_hosts_fit_their_files_together_and_one_reports(frame):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "import tests.host_cases as c; c.keep_to_loopback(); import gdjax.__main__"
    settings = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    hosts = []
    try:
        for host, rows in enumerate([frame[:30], frame[30:]]):
            rows.to_csv(f"{host}.csv", index=False)
            job = f"--coordinator 127.0.0.1:{port} --processes 2 --process-id {host}"
            words = f"fit {host}.csv --target y --json --save {host}.json {job}".split()
            command = [sys.executable, "-c", script, *words]
            hosts.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=settings))
            if host == 0 and sys.platform == "linux":
                assert listening_at(port) == {"127.0.0.1"}
        first, second = (host.communicate(timeout=120)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    expected = least_squares(frame.y, frame.x, frame.z, frame.k)
    assert json.loads(first)["theta"] == pytest.approx(expected)
    assert (second, [host.returncode for host in hosts]) == (b"", [0, 0])
    assert list(map(str, Path().glob("*.json"))) == ["0.json"]

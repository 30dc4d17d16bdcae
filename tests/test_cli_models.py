"""Formulas, classes, offsets, paths and dependent errors, at the command line and in configs."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gdjax
from tests.test_cli import cli, figures  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x, t = rng.uniform(1, 3, (2, 300))
    rows = pd.DataFrame({"x": x, "t": t, "y": rng.gamma(5, x * np.exp(t) / 5)})
    rows["firm"], rows["year"] = rng.integers(0, 25, (2, 300))
    rows["kind"] = np.array(["=a", "b", "c"])[np.digitize(x + rng.normal(size=300), [1.5, 2.5])]
    rows.to_csv("rows.csv", index=False)
    return rows


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--loss gamma --offset t", lambda: {"loss": "gamma", "offset": "t"}),
        ("--loss tweedie:1.5", lambda: {"loss": gdjax.tweedie(1.5)}),
        ("--loss quantile:0.8", lambda: {"loss": gdjax.quantile(0.8)}),
        ("--cov HAC --lags 7", lambda: {"cov": gdjax.HAC(7)}),
        ("--cov firm,year", lambda: {"cov": gdjax.Cluster("firm", "year")}),
    ],
)
def test_options_are_the_librarys(figures, frame, words, options):
    found = figures(f"fit rows.csv --formula y~np.log(x) {words}")
    expected = gdjax.fit(frame, formula="y ~ np.log(x)", **options())
    assert_allclose([found["theta"], found["stderr"]], [expected.theta, expected.stderr], rtol=1e-6)


def test_score_and_predict_with_classes(cli, figures, frame):
    words = "fit rows.csv --target kind --features x,t --loss multinomial --save m --plot p.png"
    assert figures(words)["classes"] == ["=a", "b", "c"]
    chances = pd.read_csv(io.StringIO(cli("predict m rows.csv")[1]))
    assert list(chances) == ["prediction[=a]", "prediction[b]", "prediction[c]"]
    right = np.array(["=a", "b", "c"])[chances.to_numpy().argmax(axis=1)] == frame.kind
    assert figures("score m rows.csv")["accuracy"] == pytest.approx(right.mean())
    assert f"{right.mean():.6g}" in cli("score m rows.csv")[1]


def test_score_on_held_out_rows(cli, figures, frame):
    cli("fit rows.csv --formula np.log(y)~x --offset t --save m --plot p.png --plot-x x")
    frame[:50].assign(x=frame.x.where(frame.index > 0)).to_csv("new.csv", index=False)
    gaps = (np.log(frame.y) - frame.t - gdjax.load("m").theta @ [np.ones(300), frame.x])[1:50]
    found = figures("score m new.csv")
    assert (found["rows"], found["left_out"]) == (49, 1)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(gaps**2)))
    assert Path("p.png").stat().st_size


def test_a_path(figures, frame):
    found = figures("select rows.csv --target y --features x,t --degrees 1 --l1 auto --plot p.png")
    expected = gdjax.select(frame, "y", features=["x", "t"], degrees=[1], l1="auto")
    assert found["l1"] == pytest.approx(expected.l1)


def test_a_config(cli, frame):
    Path("run.toml").write_text(
        'plot_x = "x"\ndata.file = "rows.csv"\n'
        '[model]\nformula = "y ~ bs(x, df=4) + t"\nloss = "gamma"\ncov = ["firm", "year"]\n'
    )
    assert cli("run run.toml")[::2] == (0, [])
    found = json.loads(Path("runs/run-1/results.json").read_text())["run"]
    options = {"loss": "gamma", "cov": gdjax.Cluster("firm", "year")}
    expected = gdjax.fit(frame, formula="y ~ bs(x, df=4) + t", **options)
    assert_allclose(found["stderr"], expected.stderr, rtol=1e-6)
    assert cli("run runs/run-1/config.json")[0] == 0


@pytest.mark.parametrize("command", ["run run.toml", "fit rows.csv --formula {}"])
def test_a_formula_in_text_runs_only_listed_functions(cli, command):
    formula = "y~I(open('made','w').write('a')+x)"
    Path("run.toml").write_text(f'data.file = "rows.csv"\nmodel.formula = "{formula}"\n')
    status, _, (error,) = cli(command.format(formula))
    assert status == 1
    assert "open" in error
    assert not Path("made").exists()

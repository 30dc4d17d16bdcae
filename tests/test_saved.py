import dataclasses
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gdjax
from gdjax import DataError
from gdjax.model.saved import replacing

VERSION_1 = Path(__file__).parent / "fixtures" / "model-v1.json"


def table(rows=120, seed=0):
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, rows))
    frame = pd.DataFrame(
        {
            "x": x,
            "z": z,
            "twice": 2 * x,
            "year": random.uniform(1990, 2020, rows),
            "city": random.choice(["Oslo", "Łódź", 'a,"b"'], rows),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 99, rows), "D"),
            "w": random.uniform(0.5, 2, rows),
        }
    )
    y = 1 + 2 * x - z + random.normal(size=rows)
    return frame.assign(y=y, y2=y * y, flag=y > 1, count=random.poisson(np.exp(x / 2)), flat=3.0)


KINDS = {
    "plain": {},
    "through the origin": {"intercept": False, "degree": 3},
    "only an intercept": {"degree": 0},
    "no inputs": {"features": []},
    "cancelling powers": {"features": ["year"], "degree": 8},
    "many terms": {"features": ["x", "z", "w"], "degree": 4},
    "categories and dates": {"features": ["x", "city", "day"], "degree": {"x": 2}},
    "all the levels": {"features": ["x", "city", "flag"], "intercept": False},
    "several targets": {"y": ["y", "y2", "count"], "degree": 3},
    "several targets, robust": {"y": ["y", "y2"], "cov": "HC3"},
    "a list of one target": {"y": np.arange(120.0)[:, None]},
    "dependent columns": {"features": ["x", "twice", "z"]},
    "constant target": {"y": "flat"},
    "weighted clusters": {"weights": "w", "cov": "city"},
    "ridge": {"l2": 0.1, "standardize": True},
    "lasso": {"l1": 0.1},
    "huber": {"loss": gdjax.huber(0.5), "cov": "HC1"},
    "logistic": {"y": "flag", "loss": "logistic"},
    "poisson": {"y": "count", "loss": "poisson"},
    "custom": {"loss": lambda h, y: jnp.logaddexp(h - y, y - h)},
    "unfinished": {"learning_rate": 0.1, "steps": 5, "record_every": 2},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_is_the_same_to_the_last_bit(kind, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        fit = gdjax.fit(table(), **{"y": "y", "features": ["x", "z"]} | KINDS[kind])
    fit.save(tmp_path / "model.json")
    loaded = gdjax.load(tmp_path / "model.json")

    assert (repr(loaded), loaded.summary()) == (repr(fit), fit.summary())
    fields = {field.name for field in dataclasses.fields(fit)} - {"model", "covariance"}
    for name in (*fields, "stderr", "cov"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(fit, name), name)
        assert np.shape(getattr(loaded, name)) == np.shape(getattr(fit, name))
    intervals = [None] + ["mean", "prediction"][: 1 + (fit.loss == "squared")] * bool(
        fit.covariance
    )
    for rows in (table(1, seed=1), table(333, seed=2)):
        for interval in intervals:
            expected = fit.predict(rows, interval)
            np.testing.assert_array_equal(loaded.predict(rows, interval), expected, strict=True)
    json.loads((tmp_path / "model.json").read_text(), parse_constant=pytest.fail)


def test_a_version_1_file_still_loads():
    """It was saved from `table()`, with the options used here."""
    fit = gdjax.load(VERSION_1)
    rows, new = table(), table(20, seed=1)

    def design(frame):
        cities = [frame.city == city for city in ('a,"b"', "Łódź")]
        days = (frame.day - pd.Timestamp(0)).dt.days
        return np.column_stack([np.ones(len(frame)), frame.x, *cities, days, frame.x**2])

    X = design(rows)
    theta, (squares,), *_ = np.linalg.lstsq(X, rows.y)
    stderr = np.linalg.norm(np.linalg.pinv(X), axis=1) * np.sqrt(squares / (120 - 6))
    assert fit.names == ("intercept", "x", 'city[a,"b"]', "city[Łódź]", "day[days]", "x^2")
    np.testing.assert_allclose(fit.theta, theta, rtol=1e-7)
    np.testing.assert_allclose(fit.stderr, stderr, rtol=1e-7)
    np.testing.assert_allclose(fit.predict(new), design(new) @ theta, rtol=1e-7)


def test_a_version_1_file_is_saved_again_as_version_2_with_nothing_lost(tmp_path):
    gdjax.load(VERSION_1).save(tmp_path / "model.json")
    old, new = (json.loads(path.read_text()) for path in (VERSION_1, tmp_path / "model.json"))
    assert (old.pop("version"), new.pop("version")) == (1, 2)
    assert all(column.pop("reference") for column in new["columns"])
    assert not any(column.pop("crossed") for column in new["columns"])
    assert all(column.pop("count") == 1 for column in new["columns"])
    assert (new["basis"].pop("dense_columns"), new["uncertainty"].pop("form")) == (None, "whitened")
    assert not any(new.pop("reading").values())
    assert (new.pop("observations"), new["uncertainty"].pop("blind")) == (old["rows"], None)
    assert (new.pop("durbin_watson"), new.pop("durbin_watson_rows")) == ("nan", 0)
    assert not any(map(new["uncertainty"].pop, ("clusters", "lags", "overlap", "conservative")))
    del old["sha256"], new["sha256"]
    assert new == old


def test_a_version_1_model_with_no_intercept_keeps_its_reference_level():
    """It was saved from y = 10·[c is v] + 2x."""
    fit = gdjax.load(VERSION_1.with_name("model-v1-no-intercept.json"))
    assert fit.names == ("c[v]", "x")
    np.testing.assert_allclose(fit.predict(pd.DataFrame({"c": ["u", "v"], "x": [1, 3]})), [2, 16])


def edited(change):
    document = json.loads(VERSION_1.read_text())
    change(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "not a gdjax model"),
        (lambda: b"x,y\n1,2\n", "not a gdjax model"),
        (lambda: b'{"theta": [1]}', "not a gdjax model"),
        (lambda: b"{\xff\xfe\xfd", "damaged"),
        (lambda: VERSION_1.read_bytes()[:-200], "damaged"),
        (lambda: edited(lambda d: d.update(version=3)), "version 3.*upgrade"),
        (lambda: edited(lambda d: d.update(version="one")), "damaged"),
        (lambda: edited(lambda d: d.pop("sha256")), "damaged: it has no 'sha256'"),
        (lambda: edited(lambda d: d.pop("basis")), "damaged.*changed"),
        (lambda: edited(lambda d: d["theta"].pop()), "damaged.*changed"),
        (lambda: edited(lambda d: d["theta"].reverse()), "damaged.*changed"),
        (lambda: edited(lambda d: d["columns"][1]["levels"].reverse()), "damaged.*changed"),
        (lambda: edited(lambda d: d.update(r2=d["r2"] + 1e-15)), "damaged.*changed"),
    ],
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(content())
    with pytest.raises(DataError, match=f"bad.json .*{message}"):
        gdjax.load(tmp_path / "bad.json")


def test_a_json_tool_may_reformat_the_file(tmp_path):
    def shortest(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    document = json.loads(VERSION_1.read_text(), parse_float=shortest)
    text = json.dumps(document, sort_keys=True, ensure_ascii=False, indent=4)
    (tmp_path / "tidy.json").write_text(text, encoding="utf-8", newline="\r\n")
    assert gdjax.load(tmp_path / "tidy.json").summary() == gdjax.load(VERSION_1).summary()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "model.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        gdjax.load(VERSION_1).save(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["model.json"])


def test_replacing_keeps_links_and_permissions(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    with replacing(link) as draft:
        draft.write_text("new")
        assert private.read_text() == ""
    assert (link.is_symlink(), private.read_text()) == (True, "new")
    assert private.stat().st_mode & 0o777 == 0o600


def test_saving_and_loading_need_no_file_libraries(tmp_path):
    script = (
        "import sys; sys.modules.update(msgspec=None, python_calamine=None);"
        "import gdjax; gdjax.load(sys.argv[1]).save(sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, VERSION_1, tmp_path / "copy.json"], check=True)
    assert gdjax.load(tmp_path / "copy.json").summary() == gdjax.load(VERSION_1).summary()

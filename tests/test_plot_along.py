import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib import dates, pyplot
from numpy.testing import assert_allclose

import gdjax
from gdjax import DataError, fit, plot

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def table(rows=200):
    rng = np.random.default_rng(0)
    year, size = np.linspace(1990, 2020, rows), rng.uniform(1, 3, rows)
    town = rng.choice(["Arles", "Bern"], rows)
    y = (year - 2000) ** 2 / 100 + size + (town == "Bern") + rng.normal(size=rows)
    return pd.DataFrame({"town": town, "size": size, "year": year, "y": np.exp(y / 9)})


@pytest.mark.parametrize("with_rows", [False, True])
@pytest.mark.parametrize(
    "formula", ["y ~ town + size + year", "np.log(y) ~ town * np.log(year) + size"]
)
def test_the_curve_and_band_are_those_of_statsmodels(formula, with_rows, tmp_path):
    frame = table()
    (fit(frame, formula=formula) if "log" in formula else fit(frame, "y")).save(tmp_path / "m")
    model, held = gdjax.load(tmp_path / "m"), {"size": 2.0, "town": "Bern"}
    ax = model.plot(frame if with_rows else None, x="year", at=held)
    x, curve = ax.lines[0].get_data()
    expected = smf.ols(formula, frame).fit().get_prediction(pd.DataFrame({"year": x, **held}))
    assert_allclose([x[0], x[-1]], [1987, 2023])
    assert_allclose(curve, expected.predicted_mean, rtol=1e-6)
    band = ax.collections[-1].get_paths()[0].vertices[:, 1]
    ends = expected.conf_int()
    assert_allclose([band.min(), band.max()], [ends.min(), ends.max()], rtol=1e-6)
    if with_rows:
        target = np.log(frame.y) if "log" in formula else frame.y
        assert_allclose(ax.collections[0].get_offsets(), np.column_stack([frame.year, target]))


def test_other_inputs_are_held_at_typical_values():
    frame = table(201)
    model = fit(frame, "y")
    ax = model.plot(x="year", span=(2000, 2050))
    x, curve = ax.lines[0].get_data()
    held = pd.DataFrame({"year": x, "town": "Arles", "size": round(frame["size"].median(), 1)})
    assert (x[0], x[-1]) == (2000, 2050)
    assert_allclose(curve, model.predict(held))
    assert ax.get_title().startswith("at town = Arles, size = ")
    by_town = model.plot(x="town").lines[0].get_ydata()
    assert_allclose(np.diff(by_town), model.theta[1])
    with pytest.raises(DataError, match=r"no input 'yaer'.*'year'"):
        model.plot(x="yaer")


def test_dates_arrays_and_classes():
    frame = table().assign(day=pd.date_range("2020-01-01", periods=200))
    ax = fit(frame, "y", features=["size", "day"]).plot(x="day", span=("2020-06-01", "2021-01-01"))
    assert ax.lines[0].get_xdata()[-1] == dates.date2num(np.datetime64("2021-01-01"))
    X = frame[["size", "year"]].to_numpy()
    ax = fit(X, np.digitize(frame.y, [1.3, 1.5]), loss="multinomial").plot(x="x1")
    assert len(ax.lines) == 3
    assert_allclose(sum(line.get_ydata() for line in ax.lines), 1)


@pytest.mark.parametrize("classes", [2, 3])
def test_calibration(classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    y = (X[:, :classes] + rng.gumbel(size=(20_000, classes))).argmax(axis=1)
    model = fit(X, y, loss="logistic" if classes == 2 else "multinomial")
    _, *lines = model.plot(X, y).lines
    assert len(lines) == (1 if classes == 2 else 3)
    for line in lines:
        assert_allclose(*line.get_data(), atol=0.04)
    predicted, observed = plot.calibration(model, -X, y).lines[1].get_data()
    assert np.corrcoef(predicted, observed)[0, 1] < -0.7

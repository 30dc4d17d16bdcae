import os
import runpy
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import dates, pyplot
from matplotlib.contour import ContourSet

import gdjax
from gdjax import plot
from tests.oracles import with_ones

FIVE = np.arange(1.0, 6), np.array([1, 2, 1.3, 3.75, 2.25])
rng = np.random.default_rng(0)
X = rng.normal(1, 1, (60, 3))
Y = X @ [1, -2, 0.5] + rng.normal(size=60)
WEIGHTS = rng.uniform(0.1, 3, 60)


@pytest.fixture(autouse=True)
def _drawn_and_closed():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).draw_without_rendering()
    pyplot.close("all")


def line(ax, label):
    (found,) = [each for each in ax.lines if each.get_label().startswith(label)]
    return found


def dots(ax):
    return np.asarray(ax.collections[0].get_offsets())


def half_mse(thetas, X, y, weights=None):
    return np.average((np.atleast_2d(thetas) @ X.T - y) ** 2, axis=1, weights=weights) / 2


def contours(ax):
    """Each point of each contour line, and the J that it stands for."""
    (lines,) = [each for each in ax.collections if isinstance(each, ContourSet)]
    points = [path.vertices for path in lines.get_paths()]
    return np.concatenate(points), np.repeat(lines.levels, list(map(len, points)))


def test_the_curve_and_its_band_match_statsmodels():
    x = X[:, 0]
    ax = gdjax.fit(x, Y, degree=2).plot(x, Y)
    grid, curve = line(ax, "fit").get_data()
    expected = sm.OLS(Y, np.vander(x, 3)).fit().get_prediction(np.vander(grid, 3))
    np.testing.assert_array_equal(dots(ax), np.column_stack([x, Y]))
    assert (grid[0], grid[-1]) == (x.min(), x.max())
    np.testing.assert_allclose(curve, expected.predicted_mean, atol=1e-10)
    outline = np.unique(ax.collections[1].get_paths()[0].vertices, axis=0)
    np.testing.assert_allclose(outline[:, 1].reshape(-1, 2), expected.conf_int(), atol=1e-9)


def test_a_logistic_curve_is_a_probability_and_a_penalty_has_no_band():
    fit = gdjax.fit(X[:, 1], Y > 0, loss="logistic", l2=0.1)
    ax = plot.fit(fit, X[:, 1], Y > 0)
    grid, curve = line(ax, "fit").get_data()
    np.testing.assert_allclose(curve, 1 / (1 + np.exp(-with_ones(grid) @ fit.theta)))
    assert len(ax.collections) == 1


def test_several_inputs_and_targets():
    both = np.column_stack([Y, Y**2])
    predicted = with_ones(X) @ np.linalg.lstsq(with_ones(X), Y**2)[0]
    fit = gdjax.fit(X, both)
    ax = plot.fit(fit, X, both, target="y1")
    np.testing.assert_allclose(dots(ax), np.column_stack([predicted, Y**2]))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("predicted y1", "y1")
    ax = plot.residuals(fit, X, both, target=1)
    np.testing.assert_allclose(dots(ax), np.column_stack([predicted, Y**2 - predicted]))


def test_dates_stay_dates_and_names_stay_text():
    days = pd.date_range("2021-03-01", periods=60, freq="10D")
    frame = pd.DataFrame({"$a_$": days, r"$\nope$": Y})
    fit = gdjax.fit(frame, r"$\nope$")
    ax = plot.fit(fit, frame)
    np.testing.assert_allclose(dots(ax)[:, 0], dates.date2num(days))
    assert "2022" in [tick.get_text() for tick in ax.get_xticklabels()]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$a_$", r"$\nope$")
    for draw in (plot.residuals, plot.parabola, plot.bowl):  # mathtext would raise when drawn
        ax = draw(fit, frame)
        assert "$" in ax.get_xlabel() + ax.get_ylabel()


def test_a_file_with_a_category_gaps_and_zero_weights(tmp_path):
    (path := tmp_path / "rows.csv").write_text("kind,y,w\na,1,1\na,3,1\nb,7,1\nb,,1\nb,99,0\n")
    ax = plot.fit(gdjax.fit(path, "y", weights="w"), path, weights="w")
    np.testing.assert_allclose(dots(ax), [[2, 1], [2, 3], [7, 7]])


def test_a_wild_curve_does_not_flatten_the_rows():
    x = np.append(np.linspace(0, 1, 12), 3)
    ax = plot.fit(gdjax.fit(x, Y[:13], degree=10), x, Y[:13])
    assert np.ptp(line(ax, "fit").get_ydata()) > 1000
    assert np.ptp(ax.get_ylim()) == pytest.approx(2 * np.ptp(Y[:13]))


def test_many_rows_keep_their_outliers_in_flat_memory(monkeypatch):
    monkeypatch.setattr("gdjax.data.threads.cores", lambda: 2)
    outliers = [[0.5, 40.0], [-0.25, -9.0], [12.0, 0.0]]

    def batches():
        rng = np.random.default_rng(1)
        for number in range(128):
            x = rng.normal(size=2**16)
            y = x + rng.uniform(-1, 1, len(x))
            if number % 50 == 7:
                x[99], y[99] = outliers[number // 50]
            yield x, y

    fit, ax = gdjax.fit(batches), pyplot.axes()
    fit.predict([0.0], "mean")  # imports are not the plot's memory
    tracemalloc.start()
    peak = plot.fit(fit, batches, ax=ax) and tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(outlier in dots(ax).tolist() for outlier in outliers)
    assert ax.collections[0].get_array().sum() == 2**23
    assert len(dots(ax)) < 10_000
    assert peak < 2**23 * 2 * 8 / 2  # half of the rows


def test_costs_of_a_fit_and_of_a_batch_of_descents():
    ax = gdjax.fit(*FIVE, intercept=False, learning_rate=0.01, steps=3).plot()
    thetas = 35.15 / 55 * (1 - (1 - 0.01 * 11) ** np.arange(4))[:, None]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), half_mse(thetas, FIVE[0][:, None], FIVE[1]))
    runs = jax.vmap(lambda start: gdjax.descend(jnp.square, start, learning_rate=0.25, steps=8))
    ax = plot.costs(runs(jnp.array([1.0, 3.0])))
    drawn = [each.get_ydata() for each in ax.lines]
    np.testing.assert_allclose(drawn, np.outer([1, 9], 0.25 ** np.arange(9)))
    assert ax.get_yscale() == "log"


def test_costs_of_named_runs_are_those_on_all_the_rows_where_they_were_recorded():
    x, y = FIVE
    fit = gdjax.fit(x, y, learning_rate=0.02, steps=9, batch_size=2, record_every=3)
    options = {"learning_rate": 0.02, "steps": 9, "record_every": 4}
    descent = gdjax.descend(gdjax.cost, np.zeros(2), with_ones(x), y, batch_size=2, **options)
    whole = gdjax.fit(x, y, **options)
    ax = plot.costs({"fit": fit, "$descent": descent, "whole": whole})
    for name, run, steps in (("fit", fit, [0, 3, 6, 9]), ("$descent", descent, [0, 4, 8])):
        expected = steps, half_mse(np.asarray(run.path, float), with_ones(x), y)
        np.testing.assert_allclose(line(ax, name).get_data(), expected, rtol=1e-5)
    np.testing.assert_array_equal(line(ax, "whole").get_data(), [range(10), whole.costs])
    assert plot.costs([fit, whole]).get_legend_handles_labels()[1] == ["run 1", "run 2"]


def test_the_parabola_of_the_five_points():
    fit = gdjax.fit(*FIVE, intercept=False, learning_rate=0.15, steps=4, record_every=1)
    ax = plot.parabola(fit, *FIVE)
    for theta, J in (ax.lines[0].get_data(), line(ax, "descent").get_data()):
        np.testing.assert_allclose(J, half_mse(theta[:, None], FIVE[0][:, None], FIVE[1]))
    np.testing.assert_array_equal(line(ax, "descent").get_xdata(), fit.path[:, 0])
    theta, J = ax.lines[0].get_data()
    assert theta[J.argmin()] == pytest.approx(35.15 / 55)
    assert theta[0] < fit.path.min() < fit.path.max() < theta[-1]


@pytest.mark.parametrize("standardize", [False, True])
def test_a_slice_includes_weights_and_penalties(standardize):
    options = {"weights": WEIGHTS, "l1": 0.1, "l2": 0.2, "standardize": standardize}
    fit = gdjax.fit(X, Y, degree={2: 2}, **options)
    theta, J = plot.parabola(fit, X, Y, weights=WEIGHTS, parameter="x2^2").lines[0].get_data()
    terms = np.column_stack([X, X[:, 2] ** 2])
    thetas = np.column_stack([np.tile(fit.theta[:4], (len(theta), 1)), theta])
    spread = np.sqrt(np.cov(terms.T, aweights=WEIGHTS, bias=True).diagonal())
    slopes = thetas[:, 1:] * (spread if standardize else 1)
    penalty = (0.1 * abs(slopes) + 0.1 * slopes**2).sum(axis=1)
    np.testing.assert_allclose(J, half_mse(thetas, with_ones(terms), Y, WEIGHTS) + penalty)


@pytest.mark.parametrize(("rows", "tolerance"), [(300, 1e-12), (40_000, 0.02)])
def test_the_cost_of_another_loss(rows, tolerance):
    rng = np.random.default_rng(2)
    x = np.sort(rng.normal(size=rows))  # the first rows are no fair sample
    y = 1.0 * (x + rng.logistic(size=rows) > 0)
    fit = gdjax.fit(x, y, loss="logistic")
    ax = plot.parabola(fit, x, y)
    theta, J = ax.lines[0].get_data()
    h = fit.theta[0] + np.outer(theta[::10], x)
    np.testing.assert_allclose(J[::10], (np.logaddexp(0, h) - y * h).mean(axis=1), rtol=tolerance)
    assert theta[J.argmin()] == pytest.approx(fit.theta[1])
    assert ("4,096 rows" in ax.get_title()) == (rows > 4096)


def test_contours_are_level_and_carry_the_path():
    fit = gdjax.fit(*FIVE, learning_rate=0.15, steps=30, record_every=1)
    ax = plot.contour(fit, *FIVE)
    points, levels = contours(ax)
    np.testing.assert_allclose(half_mse(points, with_ones(FIVE[0]), FIVE[1]), levels, rtol=1e-3)
    np.testing.assert_array_equal(line(ax, "descent").get_xydata(), fit.path)
    assert (points.min(axis=0) < fit.path).all()
    assert (points.max(axis=0) > fit.path).all()


def test_contours_of_chosen_parameters():
    fit = gdjax.fit(X, Y)
    ax = plot.contour(fit, X, Y, parameters=["x2", 0])
    points, levels = contours(ax)
    thetas = np.tile(fit.theta, (len(points), 1))
    thetas[:, [3, 0]] = points
    np.testing.assert_allclose(half_mse(thetas, with_ones(X), Y), levels, rtol=1e-3)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("θ: x2", "θ: intercept")


def test_the_bowl_and_its_path(monkeypatch):
    ax, surfaces = pyplot.axes(projection="3d"), []
    monkeypatch.setattr(ax, "plot_surface", lambda *mesh, **style: surfaces.append(mesh))
    fit = gdjax.fit(*FIVE, learning_rate=0.15, steps=30, record_every=1)
    assert plot.bowl(fit, *FIVE, ax=ax) is ax
    *thetas, J = map(np.ravel, surfaces[0])
    np.testing.assert_allclose(J, half_mse(np.transpose(thetas), with_ones(FIVE[0]), FIVE[1]))
    np.testing.assert_allclose(line(ax, "descent").get_data_3d(), [*fit.path.T, fit.costs])


@pytest.mark.filterwarnings("ignore::gdjax.RankWarning")
@pytest.mark.filterwarnings("error::UserWarning:matplotlib")
@pytest.mark.parametrize("draw", [plot.fit, plot.residuals, plot.parabola, plot.contour])
@pytest.mark.parametrize(
    ("x", "y"),
    [(FIVE[0], 2 * FIVE[0]), (FIVE[0], 0 * FIVE[0]), (0 * FIVE[0], FIVE[1]), ([2.0], [3.0])],
    ids=["exact", "zero y", "zero x", "one row"],
)
def test_degenerate_data_has_a_finite_view(draw, x, y):
    ax = draw(gdjax.fit(x, y), x, y)
    assert (np.diff([ax.get_xlim(), ax.get_ylim()]) > 0).all()
    assert all(np.isfinite(each.get_xydata()).all() for each in ax.lines)


def test_rates_follow_the_closed_form():
    ax = gdjax.sweep(*FIVE, [5.0, 0.001, 0.05], 400, intercept=False).plot()
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["α = 0.001", "α = 0.05, best", "α = 5, diverges"]
    start = 11 * (35.15 / 55) ** 2 / 2
    for rate, drawn in zip([0.001, 0.05, 5], ax.lines, strict=True):
        expected = start * (1 - 11 * rate) ** (2 * np.arange(3))
        np.testing.assert_allclose(drawn.get_ydata()[:3], expected)
    assert ax.get_yscale() == "log"
    assert ax.get_ylim()[1] < 1e5 * start


def test_a_study_shows_medians_bands_and_best_rates():
    axes = {"optimizers": {"one": None, "two": None}, "batch_sizes": [20, None], "seeds": 3}
    runs = gdjax.sweep(X[:45], Y[:45], [1e-3, 0.1, 9], 12, validation=(X[45:], Y[45:]), **axes)
    batches, whole = runs.plot(against="epochs").figure.axes
    assert whole.get_legend_handles_labels()[1] == ["one, α = 0.1", "two, α = 0.1"]
    assert whole.get_legend().get_title().get_text() == "all rows"
    assert (whole.lines[0].get_xdata()[-1], len(whole.collections)) == (12, 0)
    low, middle, high = np.sort(runs.excess[0, 0, 1], axis=0)
    np.testing.assert_array_equal(line(batches, "one").get_data(), [np.arange(13) / 2, middle])
    assert set(batches.collections[0].get_paths()[0].vertices[:, 1]) == {*low, *high}

    ax = runs.plot(pyplot.figure().add_subplot())
    assert ax.get_legend_handles_labels()[1][0] == "one, batches of 20, α = 0.1"
    ax = plot.validation(runs, optimizer="two", batch_size=None)
    losses = runs.validation[1, 1, 1, 0]
    np.testing.assert_array_equal(line(ax, "α = 0.1, best").get_ydata(), losses)
    assert ax.lines[3].get_xydata().tolist() == [[losses.argmin(), losses.min()]]
    assert ax.get_ylim()[1] < 3 * losses[0]  # whatever the run that diverges does
    with pytest.raises(gdjax.DataError, match="no optimizer 'tow'"):
        runs.plot(optimizer="tow")


def test_degrees_shows_the_mean_over_folds_at_the_chosen_penalty():
    x, folds = X[:, 0], np.arange(60) % 3
    y = x**2 + Y / 10
    ax = gdjax.select(x, y, [3, 1, 2], [1e3, 0.0], folds).plot()

    def error(degree, trained, scored):
        curve = np.polynomial.Polynomial.fit(x[trained], y[trained], degree)
        return np.mean((curve(x[scored]) - y[scored]) ** 2)

    for name, scored in (("training", np.not_equal), ("validation", np.equal)):
        errors = [[error(d, folds != k, scored(folds, k)) for k in range(3)] for d in (1, 2, 3)]
        np.testing.assert_allclose(line(ax, name).get_data(), [[1, 2, 3], np.mean(errors, axis=1)])
    assert line(ax, "chosen").get_xdata()[0] == 1 + np.mean(errors, axis=1).argmin()


def test_degrees_for_each_column_label_the_ticks():
    frame = pd.DataFrame({"$a_$": X[:, 0], "b": X[:, 1], "y": Y})
    ax = plot.degrees(gdjax.select(frame, "y", [1, {"$a_$": 2}]))
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["1", "$a_$: 2"]


def wells(theta, tilt):
    return theta**4 / 4 - theta**2 + tilt * theta


@pytest.mark.parametrize("batched", [False, True])
def test_a_landscape_shows_where_each_start_ends(batched):
    def run(start):
        return gdjax.descend(wells, start, 0.3, learning_rate=0.2, steps=60, record_every=7)

    starts = jnp.array([-1.0, 0.5, 9.0][: 2 + batched])  # alone, a run that diverges raises
    ax = plot.landscape(wells, jax.vmap(run)(starts) if batched else list(map(run, starts)), 0.3)
    left, _, right = np.sort(np.roots([1, 0, -2, 0.3]))
    for label, end in (("from -1 to", left), ("from 0.5 to", right)):
        theta, J = line(ax, label).get_data()
        assert theta[-1] == pytest.approx(end, rel=1e-5)
        np.testing.assert_allclose(J, wells(theta, 0.3))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), wells(ax.lines[0].get_xdata(), 0.3))
    assert ("from 9 diverges" in ax.get_legend_handles_labels()[1]) == batched
    assert ax.get_xlim()[1] < 12


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit: plot.fit(fit, X), "y is missing"),
        (lambda fit: plot.fit(fit, X[:0], Y[:0]), "no rows"),
        (lambda fit: plot.residuals(fit, X, np.append(Y[1:], np.nan)), "row 59, target 'y'"),
        (lambda fit: plot.parabola(fit, X, Y, parameter="x9"), "no parameter 'x9'; nearest"),
        (lambda fit: plot.contour(fit, X, Y, parameters=[1, "x0"]), "2 different"),
        (lambda fit: plot.bowl(fit, X, Y, ax=pyplot.axes()), "projection='3d'"),
        (lambda _: plot.contour(gdjax.fit(*FIVE, intercept=False), *FIVE), "use parabola"),
        (lambda _: plot.landscape(jnp.square, gdjax.descend(jnp.square, 1.0)), "record_every"),
    ],
)
def test_bad_requests_are_refused(draw, message):
    with pytest.raises(gdjax.DataError, match=message):
        draw(gdjax.fit(X, Y))


def test_save_needs_no_display_and_closes_the_figure(tmp_path):
    script = (
        "import gdjax, matplotlib.pyplot as pyplot\n"
        "gdjax.plot.save(gdjax.fit([1, 2, 3], [1, 2, 4]).plot(), 'costs.png')\n"
        "assert not pyplot.get_fignums()"
    )
    hidden = ("MPLBACKEND", "DISPLAY", "WAYLAND_DISPLAY")
    bare = {name: value for name, value in os.environ.items() if name not in hidden}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=bare, check=True)
    assert pyplot.imread(tmp_path / "costs.png").std() > 0


def test_the_readme_picture_is_drawn_and_small(tmp_path):
    runpy.run_path(Path(__file__).parents[1] / "docs/examples/picture.py")["main"](
        tmp_path / "a.png"
    )
    assert 10_000 < (tmp_path / "a.png").stat().st_size < 100_000

"""Formulas, against statsmodels and formulaic's own matrices."""

import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import gdjax
from gdjax import DataError
from gdjax.data.block import Roles
from gdjax.data.compact import Coded
from gdjax.data.messages import decode, encode
from gdjax.io import encode as encoding
from gdjax.io import parts
from gdjax.io.formula import summaries, transforms
from gdjax.io.formula.formula import formula_inputs
from gdjax.io.formula.syntax import check_formula
from gdjax.io.source import open_source
from gdjax.model import saved

RICH = "np.log(y) ~ np.log(x) * g + bs(center(z), df=5) + poly(u, 3) + cr(w, df=4) + C(k):scale(x)"


def table(rows=900, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0.5, 4, rows), rng.normal(size=rows) + np.linspace(0, 2, rows)
    g, h = rng.choice(["a", "b", "c"], rows), rng.choice(["p", "q"], rows)
    y = np.exp(0.3 * x * (g == "b") + np.sin(z) + rng.normal(0, 0.5, rows))
    day = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 30_000, rows), "h")
    others = {"u": rng.lognormal(size=rows), "w": rng.uniform(0.5, 2, rows).round(2), "day": day}
    return pd.DataFrame(dict(y=y, x=x, z=z, g=g, h=h, k=rng.integers(8, 12, rows), **others))


DATA, NEW = table(), table(40, 1).assign(z=np.linspace(-1, 2, 40), x=2.0, w=1.2, u=1.5)


def by_name(names, values):
    """statsmodels writes g[T.b], and counts a spline's columns from 0."""
    names = [name.replace("[T.", "[").replace("Intercept", "intercept") for name in names]
    return dict(zip(names, values, strict=True))


@pytest.mark.parametrize(
    "formula",
    [
        "np.log(y) ~ np.log(x) * g + bs(z, df=5)",
        "y ~ g * h * x",
        "y ~ g:h",
        "y ~ 0 + g:h + x",
        "y ~ x:g - 1",
        "y ~ g / x + (z + u + w)**2",
        "y ~ 1",
        "y ~ C(k) + k:x",
        "y ~ C(g, Treatment(reference='c')) * bs(center(z), df=4, degree=2)",
        "y ~ C(g, levels=['b', 'c', 'a']) + standardize(x) + I(x**2) + np.maximum(z - 1, 0)",
        "y ~ bs(z, knots=[0, 1.5], lower_bound=-9, upper_bound=9)",
        "y ~ bs(z, df=6, include_intercept=True) - 1",
        "y ~ cr(w, df=5) - 1",
        "y ~ cr(w, df=4, constraints='center') + cc(z, df=3, constraints='center')",
        "y ~ I(g == 'b') + np.where((x > 2) & (h != 'p'), z, 0) + C(np.floor(x))",
        "y ~ C(day.dt.month) + np.sin(2 * np.pi * day.dt.day_of_year / 365) + day.dt.day_of_week",
    ],
)
def test_models_are_those_of_statsmodels(formula):
    ours = gdjax.fit(DATA, formula=formula, weights="w")
    theirs = smf.wls(formula, DATA, weights=DATA.w).fit()
    order, their_order = np.argsort(ours.theta), np.argsort(theirs.params.values)
    np.testing.assert_allclose(ours.theta[order], theirs.params.values[their_order], 1e-7)
    np.testing.assert_allclose(ours.stderr[order], theirs.bse.values[their_order], 1e-7)
    np.testing.assert_allclose(ours.predict(NEW), theirs.predict(NEW), 1e-8)


def test_names_and_order_are_those_of_formulaic():
    formula = "y ~ g * h + x:g + poly(u, 4) + scale(z) + bs(x, df=4, degree=2):w + {z**3}"
    y, X = formulaic.model_matrix(formula, DATA.astype({"g": object, "h": object}))
    model = gdjax.fit(DATA, formula=formula)
    expected = by_name(X.columns, np.linalg.lstsq(X.values, y.values[:, 0])[0])
    assert model.names == tuple(expected)
    np.testing.assert_allclose(model.theta, list(expected.values()), 1e-8)


def test_a_spline_that_sums_to_one_gives_up_a_column_to_the_intercept():
    model = gdjax.fit(DATA, formula="y ~ cr(z, df=5)")
    expected = smf.ols("y ~ cr(z, df=5) - 1", DATA).fit()
    far = pd.DataFrame({"z": np.linspace(-9, 9, 7)})
    assert np.isfinite(model.stderr).all()
    np.testing.assert_allclose(model.predict(far), expected.predict(far), 1e-9)


def test_b_splines_go_on_along_their_tangent():
    model, top = gdjax.fit(DATA, formula="y ~ bs(z, df=6)"), DATA.z.max()
    inside, end, near, far = model.predict({"z": top + np.array([-1e-6, 0, 1, 5])})
    np.testing.assert_allclose([near - end, (far - end) / 5], (end - inside) / 1e-6, 1e-4)
    level = gdjax.fit(DATA, formula="y ~ bs(z, df=6, extrapolation='clip')")
    np.testing.assert_allclose(level.predict({"z": [top + 5]}), end)


def test_dates_are_days_and_their_parts_follow_the_clock_of_their_zone():
    days = (DATA.day - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)
    local = DATA.assign(day=DATA.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), t=days)
    ours = "y ~ np.sin(2 * np.pi * day / 365.25) + I(day >= '2021-01-01') + day.dt.hour + day"
    theirs = "y ~ np.sin(2 * np.pi * t / 365.25) + I(1 * (t >= 18628)) + day.dt.hour + t"
    expected = smf.ols(theirs, local).fit().params
    np.testing.assert_allclose(gdjax.fit(local, formula=ours).theta, expected, 1e-7)


def test_derived_and_text_targets():
    data = DATA.assign(big=np.where(DATA.y > 2, "yes", "no"), n=(DATA.y > 2) * 1.0)
    expected = smf.glm("n ~ x * g", data, family=sm.families.Binomial()).fit()
    for target in ("I(y > 2)", "big"):
        model = gdjax.fit(data, formula=f"{target} ~ x * g", loss="logistic")
        np.testing.assert_allclose(model.predict(NEW), expected.predict(NEW), 1e-7)
        assert model.score(data).loss == pytest.approx(-expected.llf / len(data))
    both = gdjax.fit(DATA, formula="np.log(y) + z ~ x")
    assert both.targets == ("np.log(y)", "z")
    np.testing.assert_allclose(both.theta[:, 1], np.polyfit(DATA.x, DATA.z, 1)[::-1])
    given = gdjax.fit(DATA, DATA.z.values, formula="~ x")
    np.testing.assert_allclose(given.theta, both.theta[:, 1])


def test_classes_on_the_left():
    expected = smf.mnlogit("k ~ np.log(x) * h", DATA).fit(disp=0).predict(NEW)
    for target in ("k", "C(k)", "I(k + 1)", "name"):
        data = DATA.assign(name="class " + (DATA.k + 10).astype(str))
        model = gdjax.fit(data, formula=f"{target} ~ np.log(x) * h", loss="multinomial")
        np.testing.assert_allclose(model.predict(NEW), expected, 1e-6)
        assert model.score(data).loss == pytest.approx(model.cost)


def test_comparisons_take_values_as_they_are_stored():
    data = DATA.assign(f=np.float32(DATA.k / 10), code=np.where(DATA.h == "p", "1.1", "1.10"))
    model = gdjax.fit(data, formula="y ~ I(f > 0.8) + I(code == '1.10')", categorical="code")
    np.testing.assert_allclose(model.theta, gdjax.fit(DATA, formula="y ~ I(k > 8) + h").theta)


def test_an_offset_in_the_formula():
    model = gdjax.fit(DATA, formula="y ~ x + g + offset(np.log(u))")
    expected = smf.ols("I(y - np.log(u)) ~ x + g", DATA).fit().predict(NEW)
    np.testing.assert_allclose(model.predict(NEW), expected + np.log(NEW.u))
    np.testing.assert_allclose(model.predict(NEW.drop(columns="u"), offset=0), expected)


def test_the_dot_and_quoted_names():
    data = DATA[["y", "x", "z", "g", "w"]].set_axis(["y", "x (m)", "a.b", "class", "w"], axis=1)
    model = gdjax.fit(data, formula="np.log(y) ~ . - `X (m)` + np.exp(`x (m)`)", weights="w")
    assert model.names == ("intercept", "a.b", "class[b]", "class[c]", "np.exp(`x (m)`)")
    same = "np.log(y) ~ I(a.b) + C(`class`) + np.exp(Q('x (m)'))"
    np.testing.assert_allclose(gdjax.fit(data, formula=same, weights="w").theta, model.theta)


def test_a_missing_value_leaves_its_row_out_even_where_it_is_only_compared():
    data = DATA.copy()
    data.loc[:9, "y"], data.loc[5:19, "x"], data.loc[30:34, "h"] = np.nan, np.nan, None
    data.loc[0, "u"] = 0
    formula = "I(y > 2) ~ I(x > 2) + I(h == 'p') + np.log(u) + g:z"
    model = gdjax.fit(data, formula=formula)
    assert (model.rows, model.left_out) == (875, 25)
    np.testing.assert_allclose(model.theta, gdjax.fit(data.dropna(), formula=formula).theta)
    missing = np.isnan(model.predict(data, unseen="nan"))
    assert np.flatnonzero(missing).tolist() == [0, *range(5, 20), *range(30, 35)]
    splines = "y ~ bs(z, df=5)"  # its knots come from rows that have no y too
    expected = smf.ols(splines, data).fit().params
    np.testing.assert_allclose(gdjax.fit(data, formula=splines).theta, expected, 1e-8)


def test_every_source_and_chunking_gives_one_model(tmp_path, monkeypatch):
    expected = gdjax.fit(DATA, formula=RICH)
    DATA.to_csv(tmp_path / "all.csv", index=False)
    for i, (start, stop) in enumerate([(0, 1), (1, 3), (3, 500), (500, 900)]):
        DATA[start:stop].to_parquet(tmp_path / f"{i}.parquet", row_group_size=97)
    monkeypatch.setattr(parts, "BATCH_CELLS", 1)
    frames = [DATA, pl.from_pandas(DATA).lazy(), pa.table(DATA), DATA.to_dict("list")]
    for source in (*frames, tmp_path / "all.csv", tmp_path / "*.parquet"):
        model = gdjax.fit(source, formula=RICH)
        np.testing.assert_allclose(model.theta, expected.theta, 1e-9)
        np.testing.assert_allclose(model.predict(source), expected.predict(DATA), atol=1e-10)


def test_hosts_learn_from_all_their_rows():
    shares, barrier = [DATA[:0], DATA[DATA.g != "a"], DATA[DATA.g == "a"]], threading.Barrier(3)
    messages = [None] * 3

    def host(at):
        def gather(value, about=None):
            messages[at] = encode(value)
            barrier.wait(20)
            values = list(map(decode, messages))
            barrier.wait(20)
            return values

        source = open_source(shares[at], None, Roles(formula=RICH), gather)
        return source.reading.formula, [block.X.dense() for block in source.read()]

    with ThreadPoolExecutor(3) as pool:
        learnt, blocks = zip(*pool.map(host, range(3)), strict=True)
    assert learnt[0] == learnt[1] == learnt[2]
    (whole,) = open_source(pd.concat(shares), None, Roles(formula=RICH)).read()
    np.testing.assert_allclose(np.vstack(blocks[1] + blocks[2]), whole.X.dense(), atol=1e-12)


@pytest.mark.parametrize("shape", ["normal", "far", "half zeros", "wide"])
def test_knots_are_exact_with_more_values_than_are_held(shape, monkeypatch):
    monkeypatch.setattr(transforms, "MOST_DISTINCT", 999)
    monkeypatch.setattr(summaries, "MOST_TALLIED", 99)
    monkeypatch.setattr(parts, "BATCH_CELLS", 999)
    x = np.random.default_rng(0).normal(size=20_000)
    x = {"normal": x, "far": 1e3 + x, "half zeros": x.clip(0), "wide": x * np.exp(9 * x)}[shape]
    wanted = Roles(formula="y ~ bs(x, df=4, degree=1) + cr(x, df=5)")
    source = open_source({"x": x, "y": x}, None, wanted)
    b_spline, natural = (state["knots"] for state in source.reading.formula["states"].values())
    shares = np.linspace(0, 1, 5)
    np.testing.assert_allclose(b_spline, np.unique(np.quantile(x, shares)), 1e-14)
    np.testing.assert_allclose(natural, np.quantile(np.unique(x), shares), 1e-14)


def test_no_whole_column_is_held(monkeypatch):
    monkeypatch.setattr(parts, "BATCH_CELLS", 2**15)
    monkeypatch.setattr(summaries, "MOST_TALLIED", 2**8)
    monkeypatch.setattr(encoding, "KEEP_BYTES", 0)
    x = np.random.default_rng(0).uniform(1, 2, 2**19)
    wanted = Roles(formula="y ~ bs(x, df=2, degree=1) + np.log(x) * C(k)")
    data = pa.table({"x": x, "y": x**2, "k": np.arange(len(x)) % 7})
    open_source(data[:99], None, wanted)  # for its imports
    tracemalloc.start()
    try:
        assert sum(len(block.X) for block in open_source(data, None, wanted).read()) == len(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()


def test_many_levels_stay_codes():
    data = table(4000).assign(shop=lambda rows: rows.index % 200)
    formula = "y ~ C(shop) * x"
    (block,) = open_source(data, None, Roles(formula=formula)).read()
    assert isinstance(block.X, Coded)
    assert (block.X.stored, block.X.shape[1]) == (3, 399)
    model = gdjax.fit(data, formula=formula)
    lines = np.array([np.polyfit(rows.x, rows.y, 1) for _, rows in data.groupby("shop")])
    slope, level = lines[data.shop].T
    np.testing.assert_allclose(model.predict(data), level + slope * data.x, atol=1e-8)
    assert "C(shop):x[199 levels]" in str(model.summary())


def test_select_sweep_score_and_verify():
    formula, folds = "np.log(y) ~ np.log(x) * g + bs(z, df=4)", np.arange(len(DATA)) % 3
    y, X = formulaic.model_matrix(formula, DATA.astype({"g": object, "h": object}))
    y, X = y.values[:, 0], X.values[:, 1:]
    chosen = gdjax.select(DATA, formula=formula, l2=[0, 0.1], folds=folds)
    expected = gdjax.select(X, y, l2=[0, 0.1], folds=folds)
    np.testing.assert_allclose(chosen.scores.validation, expected.scores.validation, 1e-8)
    few = DATA[["y", "x", "g"]]
    clustered = gdjax.select(few, formula="np.log(y) ~ .", folds="g", cov=DATA.k.values)
    assert clustered.fit.names == ("intercept", "x")
    options = {"learning_rates": [0.01, 0.1], "steps": 5}
    runs = gdjax.sweep(DATA, formula=formula, validation=DATA[:99], **options)
    expected = gdjax.sweep(X, y, validation=(X[:99], y[:99]), **options)
    np.testing.assert_allclose(runs.costs, expected.costs, 1e-8)
    model = gdjax.fit(DATA, formula=formula)
    assert model.verify(DATA).verdict == "ok"
    for target in (None, "y", y):
        assert model.score(DATA, target).r2 == pytest.approx(model.r2)


def test_a_saved_formula_predicts_the_same_and_keeps_the_callers_constants(tmp_path):
    cut, knots = -0.5, np.array([1.0, 2.0])  # noqa: F841
    formula = RICH + " + I(cut**2 < z) + bs(x, knots=knots):I(h == 'p') + C(day.dt.quarter)"
    model = gdjax.fit(DATA, formula=formula)
    model.save(tmp_path / "model.json")
    loaded = gdjax.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(NEW, "mean"), model.predict(NEW, "mean"))
    assert str(loaded.summary()) == str(model.summary())
    written = gdjax.fit(DATA, formula=formula.replace("cut**2", "0.25"))
    np.testing.assert_allclose(loaded.theta, written.theta)
    inputs = {c.name: (c.kind, c.levels) for c in formula_inputs(loaded.model.reading)}
    assert inputs == dict.fromkeys("xzuw", ("number", ())) | {
        "g": ("category", ("a", "b", "c")),
        "h": ("category", ("p", "q")),
        "k": ("category", ("8", "9", "10", "11")),
        "day": ("date", ()),
    }


def test_the_callers_functions_predict_but_are_not_saved(tmp_path):
    def hinge(values, at):
        return (values - at).clip(lower=0)

    def scale(values):  # it takes the place of the listed one
        return values / 10

    for term, name in [
        ("hinge(x, at=2)", "hinge"),
        ("scale(x)", "scale"),
        ("np.sinc(center(z))", "np.sinc"),
        ("x.clip(1, 2)", "x.clip"),
        ("g.map({'a': 1, 'b': 5, 'c': 2})", "g.map"),
        ("pd.cut(x, [0, 1.5, 3, 10])", "pd.cut"),
    ]:
        model = gdjax.fit(DATA, formula=f"y ~ {term}")
        expected = smf.ols(f"y ~ {term}", DATA).fit()
        np.testing.assert_allclose(model.theta, expected.params)
        np.testing.assert_allclose(model.predict(DATA[:5]), expected.fittedvalues[:5])
        with pytest.raises(DataError, match=f"uses '{name}'"):
            model.save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


UNLISTED = [
    "open('made', 'w')",
    "np.save('made', x)",
    "x.tofile('made')",
    "I(np.log(x).tofile('made'))",
    "bs(x, df=len('made'))",
    "np.log(*[x])",
    "I(x.__class__)",
    "I([a for a in x])",
    "I((lambda: x)())",
    "I(f'{x}')",
    "Q(str(1))",
]


@pytest.mark.parametrize("code", UNLISTED)
def test_only_listed_functions_pass_the_check_or_load(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_formula(RICH + " + C(g, contr.treatment('b')) + `a b`:np.sin(np.pi * day.dt.month) + .")
    for formula in (f"y ~ {code}", f"{code} ~ x"):
        with pytest.raises(DataError, match="only the functions listed"):
            check_formula(formula)
    gdjax.fit(DATA[:9], formula="y ~ np.log(x)").save("model.json")
    for change in ({"text": f"y ~ {code}"}, {"codes": {"np.log(x)": code}}, {"own": {"f": 1}}):
        document = json.loads((tmp_path / "model.json").read_text())
        del document["sha256"]
        document["reading"]["formula"] |= change
        document["sha256"] = saved._checksum(document)
        (tmp_path / "changed.json").write_text(json.dumps(document))
        with pytest.raises(DataError, match="only the functions listed"):
            gdjax.load("changed.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["changed.json", "model.json"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ np.log(xx)", "no column 'xx'; nearest: 'x'"),
        ("y ~ . - zz", "no column 'zz'"),
        ("y ~ lgo(x)", "unknown function, 'lgo'; nearest: 'log'"),
        ("y ~ np.lgo(x)", "'np.lgo', which does not exist"),
        ("y ~ np.log(n)", r"row 7, column 'n': np.log\(n\) is -inf where n = 0"),
        ("np.sqrt(n - 1) ~ x", r"row 7, column 'n': np.sqrt\(n - 1\) is nan where n = 0"),
        ("y ~ bs(np.log(n), df=4)", r"row 7, column 'n': .* is not finite where n = 0"),
        ("y ~ np.log(g)", "g holds text"),
        ("y ~ I(g > 'a')", "only with == and !="),
        ("y ~ np.log(x, z)", "not the arguments that log takes"),
        ("y ~ I(x - x.mean())", "depends on the other rows"),
        ("y ~ np.cumsum(x)", "depends on the other rows"),
        ("y ~ x.shift(1)", "depends on the other rows"),
        ("y ~ np.mean(x)", "a value for each row"),
        ("y ~ I(x * DATA)", "no column 'DATA'"),
        ("y ~ x + x**2", r"write I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"write a power with \*\*"),
        ("y - z ~ x", r"put arithmetic in I\(\)"),
        ("y ~ 2:x", r"put arithmetic in I\(\)"),
        ("y ~ (x + z", "cannot be read"),
        ("y ~ x z", "cannot be read"),
        ("y ~ x | g", "one list of terms"),
        ("x + z", "needs a target"),
        ("y ~ y + x", "both the target and a feature"),
        ("y ~ 0", "no terms"),
        ("y ~ bs(x, df=2)", "df must be from 3"),
        ("y ~ bs(x, dof=5)", "unexpected keyword argument 'dof'"),
        ("y ~ cr(x, knots=[9])", "between the bounds"),
        ("y ~ poly(k, 4)", "needs more than 4 distinct values"),
        ("y ~ scale(x * 0)", "no spread"),
        ("y ~ C(g, Treatment('d'))", "no row has the level 'd'"),
        ("y ~ C(g, Sum)", "C takes a column"),
        ("y ~ x.dt.month", "x is not a column of dates"),
        (["y ~ x"], "must be text"),
    ],
)
def test_faults_are_named(formula, message):
    with pytest.raises(DataError, match=message):
        gdjax.fit(DATA.assign(n=np.where(DATA.index == 7, 0, DATA.x + 1)), formula=formula)


def test_faults_in_later_rows_and_in_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "BATCH_CELLS", 1)
    DATA.assign(x=DATA.x.mask(DATA.index == 700, 0)).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(DataError, match=r"a.csv, row 701, column 'x': np.log\(x\) is -inf"):
        gdjax.fit(tmp_path / "a.csv", formula="y ~ np.log(x)")
    model = gdjax.fit(DATA, formula="y ~ np.log(x):g")
    for rows, message in [
        ({"x": [1, -1], "g": ["a", "a"]}, "row 1, column 'x'"),
        ({"x": [1], "g": ["d"]}, "no category 'd'"),
        ({"x": [1]}, "no column 'g'"),
        ({"x": [1, 2], "g": ["a"]}, "one length"),
        ({"x": DATA.x, "g": DATA.g[::-1]}, "column 'g' has the index labels of X in another order"),
        (np.ones((1, 3)), "finds its columns by name"),
    ]:
        with pytest.raises(DataError, match=message):
            model.predict(rows)
    with pytest.raises(DataError, match="leave y out"):
        gdjax.fit(DATA, "y", formula="y ~ x")

"""pandas, Polars and PyArrow frames as blocks of rows."""

import datetime
import decimal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import formulaic
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gdjax
from gdjax import DataError, File
from gdjax.data.block import LeftOut
from gdjax.data.compact import densely
from gdjax.data.hosts import together
from gdjax.io import parts
from gdjax.io.table import is_table, text_columns
from tests.tables import open_like, open_table

LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return LIBRARIES[request.param]


def whole(rows):
    """X and y side by side."""
    return np.vstack([np.hstack([densely(block.X), block.y]) for block in rows.read()])


def test_is_table(frame):
    assert all(map(is_table, [frame({"a": [1]}), "a.csv", Path("a"), File("a"), ["a", Path("b")]]))
    assert not any(map(is_table, [np.ones((2, 2)), [1, 2], [], pd.Series([1]), lambda: None]))


def test_kinds_of_column(frame):
    day, moment = datetime.date(1970, 1, 1), datetime.datetime(1970, 1, 2, 12, tzinfo=datetime.UTC)
    columns = {
        "n": [1, 2, 3, 4, None],
        "city": ["Rome", "NA", "Oslo", "Rome", "Bern"],
        "ok": [True, False, True, None, True],
        "day": [day + datetime.timedelta(i) for i in range(5)],
        "time": [moment] * 4 + [None],
        "y": [0.5, 1.5, 2.5, 3.5, 4.5],
    }
    rows = open_table(frame({name: values * 2 for name, values in columns.items()}), "y")
    assert rows.names == ("n", "city[Oslo]", "city[Rome]", "ok", "day[days]", "time[days]")
    expected = [[1, 0, 1, 1, 0, 1.5, 0.5], [2, 0, 0, 0, 1, 1.5, 1.5], [3, 1, 0, 1, 2, 1.5, 2.5]]
    assert_array_equal(whole(rows), expected * 2)
    assert rows.left_out == LeftOut(missing=4)


@given(seed=st.integers(0, 1000), rows=st.integers(200, 900))
def test_blocks_match_get_dummies(frame, monkeypatch, seed, rows):
    monkeypatch.setattr(parts, "BATCH_CELLS", 1)
    rng = np.random.default_rng(seed)
    columns = {
        "c": rng.choice(np.array(["b", "a", "d", None]), rows).tolist(),
        "x": rng.choice(np.array([1.5, -2.0, None, 7.0]), rows).tolist(),
        "k": np.sort(rng.choice([10, 9, 100], rows)).tolist(),
        "y": rng.choice(np.array([True, False, None]), rows).tolist(),
    }
    expected = pd.get_dummies(pd.DataFrame(columns).dropna(), columns=["c", "k"], drop_first=True)
    found = open_table(frame(columns), "y", categorical=["k"])
    assert found.names == ("c[b]", "c[d]", "x", "k[10]", "k[100]")
    assert_array_equal(whole(found), expected[["c_b", "c_d", "x", "k_10", "k_100", "y"]])
    assert found.left_out.missing == rows - len(expected)
    assert all(len(block.X) and densely(block.X).dtype == np.float64 for block in found.read())


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0, np.inf, 2.0], "row 1, column 'a': inf is not finite"),
        (["1.5", "2", "tall"], "row 2, column 'a': 'tall' is not a number"),
        ([1, 2**53 + 1, 3], "row 1, column 'a': '9007199254740993'.*round"),
        (["u", "v", "w"], "'a' has 3 different values.*identifier"),
        ([[1], [2], [3]], "column 'a': values of type"),
    ],
)
def test_faults_are_named(frame, column, message):
    with pytest.raises(DataError, match=message):
        whole(open_table(frame({"a": column, "y": [1, 2, 3]}), "y"))


@pytest.mark.parametrize(
    ("column", "names", "expected"),
    [
        (pd.Categorical(["v", "u", "v"], ["w", "v", "u"]), ["a[v]"], [1, 0, 1]),
        (pd.Categorical([10, 9, 10]), ["a[10]"], [1, 0, 1]),
        (pd.cut([1, 6, 2], [0, 5, 9]), ["a[(5, 9]]"], [0, 1, 0]),
        (pd.Categorical(["v", "u", "v"], ["w", "v", "u"], ordered=True), ["a[u]"], [0, 1, 0]),
        (pd.cut([11, 6, 12], [5, 10, 20]), ["a[(10, 20]]"], [1, 0, 1]),
        (pd.Categorical([9, 10, 9], [10, 9], ordered=True), ["a[9]"], [1, 0, 1]),
        (["1,5", 1.125, "1.200"], ["a"], [1.5, 1.125, 1200]),
        (["1 days 12:00:00", "-1 days +18:00:00"], ["a[days]"], [1.5, -0.25]),
        (["01", "1", "01"], ["a[1]"], [0, 1, 0]),
        (["1.5", "?", "2"], ["a"], [1.5, 2]),
        ([1, "2.5", None], ["a"], [1, 2.5]),
        ([decimal.Decimal("0.1"), None, decimal.Decimal(2)], ["a"], [0.1, 2]),
        (pd.arrays.SparseArray([0, 0, 3]), ["a"], [0, 0, 3]),
        (pd.array([2**60, None, 1]), ["a"], [2**60, 1]),
        (["1970-01-02", None, "1970-01-04"], ["a[days]"], [1, 3]),
    ],
)
def test_pandas_types(column, names, expected):
    rows = open_table(pd.DataFrame({"a": column, "y": 1}), "y")
    assert list(rows.names) == names
    assert_array_equal(whole(rows)[:, 0], expected)


def test_polars_categories_and_arrow_chunks():
    table = pl.DataFrame({"c": ["v", None, "u", "v"], "y": [1, 2, 3, None]})
    assert_array_equal(whole(open_table(table.cast({"c": pl.Categorical}), "y")), [[1, 1], [0, 3]])
    chunked = pa.concat_tables([table.to_arrow()] * 3).slice(3)
    assert_array_equal(whole(open_table(chunked, "y")), [[1, 1], [0, 3]] * 2)


def test_spacing_follows_the_stored_type(frame):
    rows = open_table(frame({"a": np.float32([0.1, 0.2]), "b": [0.1, 0.2], "y": [1, 2]}), "y")
    assert [column.eps for column in rows.columns] == [2**-23, 2**-52]


@pytest.mark.parametrize("order", "CF")
def test_a_numeric_frame_is_not_copied(order):
    values = np.array(np.random.default_rng(0).normal(size=(300_000, 4)), order=order)
    table = pd.DataFrame(values, copy=False)
    assert all(np.shares_memory(block.X, values) for block in open_table(table, 3).read())
    for features in ([0, 1, 2], [2, 0], [0, 2], [0, 1, 3], []):
        target = min({0, 1, 2, 3} - set(features))
        found = whole(open_table(table, target, features=features))
        assert_array_equal(found, values[:, [*features, target]])


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ([1, 0, None], ("y",)),
        (np.array([1, 0, np.nan]), ("y",)),
        (np.ma.array([1, 0, 5], mask=[0, 0, 1]), ("y",)),
        (pd.Series([True, False, None], name="won", index=[7, 8, 9]), ("won",)),
        (pl.Series("won", [1, 0, None]), ("won",)),
        (pa.array([1, 0, None]), ("y",)),
        (pd.DataFrame({"p": [1, 0, 1], "q": [1, 0, None]}), ("p", "q")),
        (np.array([[1, 1], [0, 0], [1, np.nan]]), ("y0", "y1")),
    ],
)
def test_targets_given_as_values(target, names):
    rows = open_table(pd.DataFrame({"y": [4, 5, 6]}), target)
    assert rows.targets == names
    assert_array_equal(whole(rows), [[4] + [1] * len(names), [5] + [0] * len(names)])


def test_a_target_taken_from_the_frame_is_not_also_a_feature():
    table = pd.DataFrame({"x": [1, 2, 4], "y": [3, 5, 6]})
    assert open_table(table, table["y"]).names == ("x",)
    assert open_table(table[["x"]], 2 * table["x"]).names == ("x",)


def test_weights_and_groups(frame):
    columns = {"x": [1, 2, 3, 4], "w": [1, 0, None, 2], "g": [10, 9, 8, 10], "y": [5, 6, 7, 8]}
    named = open_table(frame(columns), "y", weights="w", groups="g")
    given = open_table(frame(columns), "y", features="x", weights=columns["w"], groups=columns["g"])
    for rows in (named, given):
        (block,) = rows.read()
        assert (rows.names, rows.groups) == (("x",), ("9", "10"))
        assert_array_equal(
            [block.X[:, 0], block.weights, block.groups], [[1, 2, 4], [1, 0, 2], [1, 0, 1]]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "prize"}, "no column 'prize'; nearest: 'price'"),
        ({"target": None}, "name the target"),
        ({"target": "SIZE"}, "2 columns named 'SIZE'"),
        ({"target": [1.0, 2.0]}, "3 rows, but y has 2 values"),
        ({"target": np.ones(4)}, "3 rows, but y has 4 values"),
        ({"target": np.ones((3, 1, 1))}, "shape"),
        ({"features": ["size", "price"]}, "both the target and a feature"),
        ({"features": ["size", "size"]}, "listed 2 times"),
        ({"features": ["size"], "categorical": "Size"}, "not a feature"),
        ({"weights": [1, -1, 1]}, "row 1.*negative"),
        ({"weights": np.ones((3, 2))}, "one value for each row"),
    ],
)
def test_bad_choices(options, message):
    table = pd.DataFrame({"size": [1, 2, 3], "Size": [1, 1, 2], "price": [4, 5, 6]})
    with pytest.raises(DataError, match=message):
        whole(open_table(table, **{"target": " Price"} | options))


def test_reading_like_an_earlier_fit(frame):
    fitted = pd.DataFrame({"x": [1, 2, 3], "c": ["u", "v", "u"], "k": [1, 2, 2], "y": 0})
    columns = open_table(fitted, "y", categorical="k").columns
    new = frame({"K": [2.0, 1.0, 1.0], "y": [7, 8, 9], "c": ["v", "w", "w"], "x": [5, None, 6]})
    expected = [[5, 1, 1], [np.nan] * 3, [np.nan] * 3]
    assert_array_equal(whole(open_like(new, columns, unseen="nan")), expected)
    with pytest.raises(DataError, match=r"""row 2, column 'c'.*'w'.*unseen="nan\""""):
        whole(open_like(new, columns))
    scored = open_like(new, columns, target="y", unseen="skip")
    assert_array_equal(whole(scored), [[5, 1, 1, 7]])
    assert scored.left_out == LeftOut(missing=1, unseen=1)
    with pytest.raises(DataError, match="no column 'c'"):
        open_like(frame({"x": [1]}), columns)
    assert next(text_columns(new, ["x"])).to_pydict() == {"x": ["5", "", "6"]}


def test_with_no_intercept_the_first_category_keeps_all_its_levels():
    x, group, side = np.arange(24.0) % 7, np.arange(24) // 8, np.arange(24) % 2
    table = pd.DataFrame({"x": x, "g": np.array(list("abc"))[group], "s": np.where(side, "v", "u")})
    table["y"] = 100 + 10 * group + 2 * x + 5 * side
    model = gdjax.fit(table, "y", intercept=False)
    assert model.names == ("x", "g[a]", "g[b]", "g[c]", "s[v]")
    assert_allclose(model.theta, [2, 100, 110, 120, 5])
    assert_allclose(model.predict(table[::-1]), table.y[::-1])

    # The indicators span the intercept, so each fold must predict as it does with one.
    table["y"] += np.random.default_rng(0).normal(size=24)
    table["fold"] = np.where(group == 0, 0, np.arange(24) % 3)
    options = {"features": ["x", "g", "s"], "degrees": [1], "folds": "fold"}
    without, ordinary = (gdjax.select(table, "y", intercept=i, **options) for i in (False, True))
    assert_allclose(without.table()["validation"], ordinary.table()["validation"])
    model = gdjax.fit(table, "y", features=["x", "g", "s"], intercept=False)
    assert model.verify(table).verdict == "ok"
    drawn = model.plot(table).collections[0].get_offsets()
    assert_allclose(drawn[:, 0], ordinary.fit.predict(table))


def test_an_enum_keeps_its_order(tmp_path):
    sizes = pl.Series(["M", "L", None, "S", "M"], dtype=pl.Enum(["XS", "S", "M", "L"]))
    table = pl.DataFrame({"c": sizes, "y": 1})
    table.write_parquet(tmp_path / "table.parquet", row_group_size=2)
    for source in (table, table.lazy(), tmp_path / "table.parquet"):
        assert open_table(source, "y").columns[0].levels == ("S", "M", "L")


def test_durations_and_times_are_days(frame):
    took = [datetime.timedelta(hours=36), None, datetime.timedelta(hours=-6)]
    table = frame({"took": took, "at": [datetime.time(6)] * 3, "y": took})
    rows = open_table(table, "y")
    assert rows.names == ("took[days]", "at[days]")
    assert_array_equal(whole(rows), [[1.5, 0.25, 1.5], [-0.25, 0.25, -0.25]])
    assert_array_equal(whole(open_like(table, rows.columns, target="y")), whole(rows))


def test_integers_of_128_bits():
    def table(last):
        return pl.DataFrame({"a": pl.Series([-3, None, last], dtype=pl.Int128), "y": 1})

    assert_array_equal(whole(open_table(table(5), "y"))[:, 0], [-3, 5])
    with pytest.raises(DataError, match=r"row 2, column 'a'.*round"):
        whole(open_table(table(2**53 + 1), "y"))


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda table: formulaic.model_matrix("0 + " + " + ".join(table), table),
        Proxy,
        lambda table: pa.table(table).to_reader(2),
        nw.from_native,
    ],
    ids=["formulaic", "proxy", "stream", "narwhals"],
)
def test_a_frame_in_any_wrapping_is_matched_by_name(wrap):
    table = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [1.0, 0, 5, 2]}, index=[5, 3, 8, 9])
    y = (1 + 2 * table.a + 3 * table.b).to_numpy()
    model = gdjax.fit(wrap(table), y)
    assert model.names == ("intercept", "a", "b")
    assert_allclose(model.predict(wrap(table[["b", "a"]])), y)


def test_arrays_that_offer_only_dlpack():
    def foreign(values):
        return SimpleNamespace(
            __dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__
        )

    x = np.arange(4.0)
    for X in (foreign(x), pd.DataFrame({"x": x})):
        assert_allclose(gdjax.fit(X, foreign(1 + 2 * x)).theta, [1, 2])


@pytest.mark.parametrize("library", [pd, pl])
def test_a_column_passed_as_weights_or_clusters_is_not_also_a_feature(library):
    columns = {"x": [1.0, 2, 4, 8], "w": [1.0, 2, 1, 3], "firm": list("abab"), "y": [3.0, 5, 6, 9]}
    table = library.DataFrame(columns)
    assert open_table(table, "y", weights=table["w"], groups=table["firm"]).names == ("x",)
    assert open_table(table, "y", weights=1 / table["w"], groups="firm").names == ("x", "w")
    views = open_table(table, table["y"].to_numpy(), weights=table["w"].to_numpy(), groups="firm")
    assert views.names == ("x",)


@pytest.mark.parametrize("role", ["y", "weights", "cov"])
def test_a_series_with_the_index_in_another_order_is_refused(role):
    table = pd.DataFrame({"x": [1.0, 2, 4, 8], "y": [3.0, 5, 6, 9]})
    for X in (table[["x"]], table.x):
        with pytest.raises(DataError, match="index labels of X in another order"):
            gdjax.fit(X, **{"y": table.y, role: table.y[::-1]})


@pytest.mark.parametrize("change", [lambda x: x.reverse(), lambda x: x + 1])
def test_a_lazy_query_that_changes_is_caught(change):
    changed = []
    x = pl.col("x").map_batches(lambda x: change(x) if changed else x, pl.Int64)
    rows = open_table(pl.LazyFrame({"x": [1, 2, 4], "y": 1}).with_columns(x), "y")
    assert_array_equal(whole(rows), whole(rows))
    changed.append(True)
    with pytest.raises(DataError, match="different rows or another order"):
        whole(rows)


def on_hosts(*tables):
    """Open each table on a thread of its own, which stands in for a host."""
    barrier, sent, own = threading.Barrier(len(tables), timeout=10), {}, threading.local()

    def exchange(value):
        sent[own.index] = value
        barrier.wait()
        received = [sent[index] for index in range(len(tables))]
        barrier.wait()
        return received

    def host(index):
        own.index = index
        with together(local=False) as gather:
            return open_table(pd.DataFrame(tables[index]), "y", groups="g", gather=gather)

    with (
        patch("gdjax.data.hosts._exchange", exchange),
        patch("jax.process_count", lambda: len(tables)),
        ThreadPoolExecutor(len(tables)) as pool,
    ):
        return [pool.submit(host, index) for index in range(len(tables))]


def test_hosts_agree_on_columns_and_levels():
    hosts = on_hosts(
        {"x": [1, 2], "c": ["v", "v"], "g": ["b", "b"], "y": [1, 2]},
        {"y": [3, 4], "g": ["a", "c"], "C": ["u", "w"], "x": np.float32([3, 4])},
        {"x": [], "c": [], "g": [], "y": []},
    )
    first, second, empty = (host.result() for host in hosts)
    assert first.columns == second.columns == empty.columns
    assert first.groups == second.groups == empty.groups == ("a", "b", "c")
    assert (first.names, first.columns[0].eps) == (("x", "c[v]", "c[w]"), 2**-23)
    assert_array_equal(whole(first), [[1, 1, 0, 1], [2, 1, 0, 2]])
    assert_array_equal(whole(second), [[3, 0, 0, 3], [4, 0, 1, 4]])
    assert not list(empty.read())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": [1], "g": [1]}, "no column 'y'"),
        ({"z": [1], "g": [1], "y": [1]}, "not every host has 'x', 'z'"),
        ({"x": ["u"], "g": [1], "y": [1]}, "differ on what column 'x' holds"),
        ({"x": [np.inf], "g": [1], "y": [1]}, "not finite"),
    ],
)
def test_a_fault_on_one_host_stops_all(other, message):
    for host in on_hosts({"x": [1], "g": [1], "y": [1]}, other):
        with pytest.raises(DataError, match=message):
            host.result()

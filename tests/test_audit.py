import json
import pickle
import tracemalloc
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gdjax
from gdjax.audit import self_test
from gdjax.core.losses import squared
from gdjax.data.block import Roles
from gdjax.data.dataset import Dataset
from gdjax.data.devices import sum_shards
from gdjax.design.scaling import survey_all
from gdjax.io.source import open_source
from gdjax.solvers.least_squares import LeastSquares
from gdjax.verify import devices
from gdjax.verify.fit.minimum import minimum
from gdjax.verify.fit.oracle import Oracle
from tests.oracles import exact_fit

rng = np.random.default_rng(0)
X = rng.normal(2, 1, (128, 3))
H = X @ [1, -0.5, 0.02] - 1
Y = H + rng.normal(size=128)
WEIGHTS = rng.uniform(0.1, 3, 128)
LABELS = 1.0 * (H + rng.logistic(size=128) > 0)

KINDS = {
    "plain": (Y, {}),
    "degree": (Y, {"degree": 2}),
    "one column curved": (Y, {"degree": {0: 3, 1: 0}}),
    "weights": (Y, {"weights": WEIGHTS}),
    "no intercept": (Y, {"intercept": False}),
    "two targets": (np.column_stack([Y, 1e-6 * LABELS]), {}),
    "l2": (Y, {"l2": 0.3}),
    "l1": (Y, {"l1": 0.2}),
    "standardized": (Y, {"l1": 0.1, "l2": 0.1, "standardize": True, "weights": WEIGHTS}),
    "huber": (Y, {"loss": gdjax.huber(0.5)}),
    "logistic": (LABELS, {"loss": "logistic", "l2": 0.01}),
    "poisson": (rng.poisson(np.exp(H)), {"loss": "poisson"}),
    "own loss": (Y, {"loss": lambda h, y: jnp.sqrt(1 + (h - y) ** 2)}),
    "textbook": (Y, {"learning_rate": 0.1}),
}


def failed(audit):
    return {check.name for check in audit.checks if check.verdict == "wrong"}


def moved(fit, change):
    """A consistent model at another θ, as a solver with a fault would return it."""
    basis, theta = fit.model.design, fit.theta + change
    tau = basis.tau_of(theta.reshape(len(theta), -1))
    return replace(fit, theta=theta, model=replace(fit.model, beta=basis.beta(tau, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_fit_passes_until_it_is_moved(kind):
    y, options = KINDS[kind]
    fit, weights = gdjax.fit(X, y, **options), options.get("weights")
    audit = fit.verify(X, y, weights=weights)
    assert audit.ok, audit
    assert min(check.digits for check in audit.checks) > 6
    for at in (0, -1):  # with l1, the last θ is 0
        change = np.zeros_like(fit.theta)
        change[at] = 1e-4
        assert "theta" in failed(moved(fit, change).verify(X, y, weights=weights))


def test_nist_has_no_false_alarm_and_only_filip_is_inconclusive(data):
    certified = json.loads((data / "nist" / "certified.json").read_text())
    verdicts = {}
    for path in (data / "nist").glob("*.csv"):
        options = {name: certified[path.stem][name] for name in ("degree", "intercept")}
        verdicts[path.stem] = gdjax.fit(path, "y", **options).verify(path).verdict
    assert verdicts.pop("Filip") == "inconclusive"
    assert list(verdicts.values()) == ["ok"] * 10


@pytest.mark.filterwarnings("ignore::gdjax.RankWarning")
@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("winequality-red.csv", "quality", {}),
        ("auto-mpg.data", "0", {"features": ["3"], "degree": 2}),
        ("co2_mm_mlo.txt", "3", {"features": ["2"], "degree": 2}),
        ("ENB2012_data.xlsx", "Y1", {"features": [f"X{j}" for j in range(1, 9)]}),
    ],
)
def test_real_files(data, name, target, options):
    audit = gdjax.fit(data / "real" / name, target, **options).verify(data / "real" / name)
    assert audit.ok, audit
    assert audit["theta"].digits > 10


@given(st.integers(0, 999), st.sampled_from([0, 30, 1e3]), st.integers(1, 3), st.booleans())
def test_the_oracles_bound_holds_in_exact_arithmetic(seed, offset, degree, intercept):
    rng = np.random.default_rng(seed)
    x, y, weights = offset + 10 * rng.normal(size=30), rng.normal(size=30), rng.random(30)
    fit = gdjax.fit(x, y, degree=degree, intercept=intercept, weights=weights)
    passes = Dataset(open_source(x, y, Roles(weights=weights)), 8)
    oracle = Oracle(fit, passes, survey_all(passes, squared))
    start = fit.theta * rng.choice([0, 1, 1.001])
    found, bound = minimum(oracle.at(oracle.scaled(start), minimise=True))
    truth = oracle.scaled(exact_fit(x, y, degree, intercept, weights)[0])
    assert np.isfinite(bound).all()
    assert (abs(found - truth) <= bound).all()


@pytest.mark.parametrize("factor", [1 + 1e-5, 0, np.nan])
def test_a_change_to_one_small_coefficient_is_caught(factor):
    y = 1e3 + X @ [100, -50, 1e-4] + 1e-6 * Y
    fit = gdjax.fit(X, y)
    assert fit.verify(X, y).ok
    audit = replace(fit, theta=fit.theta * [1, 1, 1, factor]).verify(X, y)
    assert audit.verdict == audit["theta"].verdict == "wrong"
    assert not audit
    if np.isfinite(factor):
        assert "'x2'" in audit["theta"].note
        assert audit["theta"].digits == pytest.approx(-np.log10(abs(factor - 1)), abs=0.1)


def test_a_changed_theta_is_caught_where_the_normal_equation_cannot_judge(data):
    path = data / "nist" / "Filip.csv"
    fit = gdjax.fit(path, "y", degree=10)
    audit = replace(fit, theta=fit.theta * (1 + 1e-8 * np.eye(11)[10])).verify(path)
    assert audit["theta"].verdict == "inconclusive"
    assert "predictions" in failed(audit)


def test_a_wrong_gradient_is_caught():
    fit = gdjax.fit(X, Y)
    slipped = replace(squared, value=lambda h, y: (h - y) ** 2 / 2 * (1 + 1e-8))
    audit = replace(fit, model=replace(fit.model, loss=slipped)).verify(X, Y)
    assert failed(audit) == {"gradient"}
    assert audit["gradient"].digits == pytest.approx(8, abs=0.1)


def test_a_wrong_derivative_of_the_users_loss_is_caught():
    loss = jax.custom_jvp(lambda h, y: (h - y) ** 2)
    loss.defjvps(lambda t, _, h, y: t * (h - y) * 2.001, None)
    assert "gradient" in failed(gdjax.fit(X, Y, loss=loss).verify(X, Y))


def test_a_wrong_table_is_caught(monkeypatch):
    fit, as_rows = gdjax.fit(X, Y), LeastSquares.as_rows
    monkeypatch.setattr(
        LeastSquares, "as_rows", lambda self: as_rows(replace(self, residual=0 * Y[:1]))
    )
    assert failed(fit.verify(X, Y)) == {"compressed cost"}


def test_other_data_is_caught():
    fit = gdjax.fit(X, Y)
    assert failed(fit.verify(X, Y + 0.01 * np.eye(128)[5])) == {"cost", "theta"}
    assert failed(fit.verify(X, Y, weights=WEIGHTS)) == {"cost", "theta"}
    twice = fit.verify(np.tile(X, (2, 1)), np.tile(Y, 2))
    assert failed(twice) == {"rows"}
    assert "Are these the rows" in str(twice)


def test_a_coefficient_may_end_just_beside_the_kink_of_l1():
    fit = gdjax.fit(X, Y, l1=0.2)
    assert fit.theta[3] == 0
    for side in (1, -1):
        assert moved(fit, side * 1e-10 * np.eye(4)[3]).verify(X, Y).ok


def test_a_run_cut_short_is_inconclusive():
    audit = gdjax.fit(X, Y, learning_rate=0.01, steps=5).verify(X, Y)
    assert [check.name for check in audit.checks if check.verdict != "ok"] == ["theta"]
    assert (audit.verdict, audit.ok) == ("inconclusive", False)
    assert "did not converge" in str(audit)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dependent_columns(dtype):
    dependent = np.column_stack([X[:, :2], X[:, 0] + 2 * X[:, 1]]).astype(dtype)
    with pytest.warns(gdjax.RankWarning):
        fit = gdjax.fit(dependent, Y)
    assert fit.verify(dependent, Y).ok
    assert "theta" in failed(moved(fit, 0.01 * np.eye(4)[3]).verify(dependent, Y))


def test_a_column_that_was_wrongly_called_dependent_is_caught():
    with pytest.warns(gdjax.RankWarning):
        fit = gdjax.fit(X * [1, 1, 0], Y)
    assert "theta" in failed(fit.verify(X, Y))


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e160, 1), (1e-170, 1e-170), (1, 1e120)])
def test_extreme_units(x_unit, y_unit):
    rows = X * x_unit, Y * y_unit
    fit = gdjax.fit(*rows)
    assert fit.verify(*rows).ok
    assert "theta" in failed(replace(fit, theta=fit.theta * (1 + 1e-7)).verify(*rows))


@pytest.mark.parametrize(
    ("x", "y", "weights"),
    [
        ((X * [1, 1e-41, 1]).astype(np.float32), Y, None),
        (np.where(np.arange(128)[:, None] == 77, X, X * [1, 0, 1]) * [1, 1e-41, 1], Y, None),
        (X, (1e-41 * Y).astype(np.float32), None),
        (X, Y, (1e-41 * WEIGHTS).astype(np.float32)),
        (X, 1e-310 * Y, None),
    ],
    ids=["column", "one row of a column", "target", "weights", "float64 target"],
)
def test_subnormals_are_not_read_as_zero(x, y, weights):
    x = x.astype(np.float32)
    fit = gdjax.fit(x, y, weights=weights)
    audit = fit.verify(x, y, weights=weights)
    assert audit.ok, audit
    assert "theta" in failed(replace(fit, theta=1.001 * fit.theta).verify(x, y, weights=weights))


def test_a_frame_with_categories_dates_and_gaps_and_its_saved_model(tmp_path):
    frame = pd.DataFrame({"kind": list("abcd") * 32, "x": X[:, 0], "y": Y, "w": WEIGHTS})
    frame["day"] = pd.date_range("2024-01-01", periods=128)
    frame.loc[3, "x"], frame.loc[4, "w"] = np.nan, 0
    fit = gdjax.fit(frame, "y", weights="w")
    fit.save(tmp_path / "model.json")
    audit = gdjax.load(tmp_path / "model.json").verify(frame, weights="w")
    assert audit.ok, audit
    assert "126 rows" in audit.subject


def test_a_model_that_lost_its_loss_is_inconclusive():
    fit = pickle.loads(pickle.dumps(gdjax.fit(X, Y, **KINDS["own loss"][1])))
    audit = fit.verify(X, Y)
    assert (audit.verdict, audit["predictions"].verdict) == ("inconclusive", "ok")


def test_rows_of_zero_weight_may_hold_anything():
    weights, holed = np.append(np.zeros(9), WEIGHTS[9:]), X.copy()
    holed[:9] = np.nan
    assert gdjax.fit(holed, Y, weights=weights).verify(holed, Y, weights=weights).ok


def test_sharded_rows_are_checked_where_they_lie():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    rows = jax.device_put((X.astype(np.float32), Y.astype(np.float32)), sharding)
    audit = gdjax.fit(*rows).verify(*rows)
    assert audit.ok, audit
    assert audit.subject.endswith("4 × cpu")


def test_batches_are_checked_in_flat_memory(monkeypatch):
    monkeypatch.setattr("gdjax.data.threads.cores", lambda: 2)

    def batches():
        rng = np.random.default_rng(1)
        for _ in range(32):
            x = rng.normal(size=(2**16, 3))
            yield x, x @ [1, 2, 3] + rng.normal(size=len(x))

    fit = gdjax.fit(batches)
    tracemalloc.start()
    audit, peak = fit.verify(batches), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert audit.ok, audit
    assert peak < 32 * 2**16 * 4 * 8 / 2  # half of the rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((X,), "y is missing"),
        ((X[:, :2], Y), "3 input columns"),
        ((X, X), "1 targets, but y has 3"),
        ((X[:0], Y[:0]), "no rows"),
        ((X, np.where(np.arange(128) == 7, np.inf, Y)), "row 7, target 'y'"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(gdjax.DataError, match=message):
        gdjax.fit(X, Y).verify(*rows)


def test_it_prints_escapes_and_pickles():
    frame = pd.DataFrame({"<b>\x1b": X[:, 0], "y": Y})
    fit = gdjax.fit(frame, "y")
    audit = replace(fit, theta=fit.theta * [1, 2]).verify(frame)
    assert str(audit).startswith("wrong: the fit, on 128 rows")
    assert "\x1b" not in str(audit)
    assert "&lt;b&gt;" in audit._repr_html_()
    assert str(pickle.loads(pickle.dumps(audit))) == str(audit)


@pytest.fixture
def one_device(monkeypatch):
    device = jax.local_devices()[0]
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [device])


def test_the_self_test_fits_on_every_device(monkeypatch):
    two, used = jax.local_devices()[:2], set()
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: two)
    monkeypatch.setattr(devices, "fit", lambda *a, **k: used.add(k["device"]) or gdjax.fit(*a, **k))
    audit = self_test()
    assert audit.ok, audit
    assert used == set(two)
    assert len(audit.checks) == 10


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize(
    ("bits", "expected"), [(7, {32, 64}), (10, {32, 64}), (23, {64})], ids=["bf16", "tf32", "f32"]
)
def test_the_self_test_catches_reduced_precision(monkeypatch, bits, expected):
    def reduced(a, b, precision):
        return jax.lax.reduce_precision(a, 8, bits) @ jax.lax.reduce_precision(b, 8, bits)

    self_test()  # so that the compiled passes hold no faulty product afterwards
    monkeypatch.setattr(jnp, "matmul", reduced)
    assert failed(self_test()) >= {f"cpu:0 float{width} gradient" for width in expected}


@pytest.mark.usefixtures("one_device")
def test_the_self_test_catches_a_faulty_pass(monkeypatch):
    def lossy(work, block, *rest):
        return sum_shards(work, block._replace(y=block.y * (1 - 1e-5)), *rest)

    monkeypatch.setattr("gdjax.data.devices.sum_shards", lossy)
    assert failed(self_test()) == {
        "cpu:0 least squares",
        "cpu:0 extended precision",
        "cpu:0 logistic",
    }


@pytest.mark.usefixtures("one_device")
def test_the_self_test_reports_a_device_that_raises(monkeypatch):
    def broken(*args):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(devices, "gradient", broken)
    assert "RuntimeError: out of memory" in self_test()["cpu:0 float32 gradient"].note

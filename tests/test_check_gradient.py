import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.gradient_cases import PLANTED, RIGHT
from gdjax import DataError, assert_gradient, check_gradient

rng = np.random.default_rng(0)
X, y, theta = rng.normal(size=(200, 4)), rng.normal(size=200), rng.normal(size=4)
X32, y32 = X.astype(np.float32), y.astype(np.float32)
many = rng.normal(size=20_000)


def cost(theta, X=X, y=y):
    return ((X @ theta - y) ** 2).mean() / 2


def gradient(theta, X=X, y=y):
    return X.T @ (X @ theta - y) / len(y)


def sines(x):
    return np.sin(x).sum()


@pytest.mark.parametrize("name", RIGHT)
def test_right_gradients_pass(name):
    check = RIGHT[name].check(np)
    assert check.verdict == "ok", check


@pytest.mark.parametrize("name", PLANTED)
def test_planted_bugs_are_caught(name):
    check = PLANTED[name].check(np)
    assert check.verdict == "wrong", check


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "name",
    ["float32", "500 parameters", "right custom_vjp", "wrong custom_vjp", "m − 1 in float32"],
)
def test_jax_costs_whatever_the_flag(name, x64):
    with jax.enable_x64(x64):
        assert (RIGHT | PLANTED)[name].check(jnp).verdict == ("ok" if name in RIGHT else "wrong")
        assert jax.enable_x64.value == x64


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing 1/m", "a missing 1/m with m = 50,"),
        ("extra 1/m", "an extra 1/m with m = 50,"),
        ("factor of 2", "is 2 times the true one"),
        ("factor of 2 at the minimum", "is 2 times the true one"),
        ("flipped sign", "flipped sign"),
        ("m − 1 at m = 10,000", "m − 1 and m mixed up, with m = 10,000"),
        ("forgotten penalty of 1e-4", "-0.0001·x: an L2 penalty is missing"),
        ("penalised intercept", "x[0], is wrong, by 0.1 times its value: is it an intercept"),
        ("one coordinate of 500", "only one coordinate, x[317]"),
        ("swapped leaves", "x['u'], x['v']: swapped"),
        ("one leaf doubled", "the gradient of x['v'] is 2 times"),
        ("zero gradient, cost of 1e-12", "stop_gradient"),
        ("column for a vector", "x has shape (4,), but its gradient has (4, 1)"),
        ("dropped last row", "4 of 4 coordinates are wrong"),
    ],
)
def test_slips_are_named(name, words):
    assert words in PLANTED[name].check(np).diagnosis


@given(st.floats(-30, 30), st.lists(st.floats(-8, 8), min_size=4, max_size=4), st.booleans())
def test_rescaling_changes_no_verdict(cost_digits, parameter_digits, at_zero):
    for case, verdict in [
        (RIGHT["right custom_vjp"], "ok"),
        (RIGHT["right custom_vjp"].planting(lambda g, x: g * [1, 1, 1.00001, 1]), "wrong"),
    ]:
        moved = case._replace(x=0 * case.x) if at_zero else case
        scaled = moved.scaled(10**cost_digits).in_units(10 ** np.array(parameter_digits))
        assert scaled.check(np).verdict == verdict


@pytest.mark.parametrize("x", [theta, np.zeros(4), np.linalg.lstsq(X, y)[0]])
@pytest.mark.parametrize(
    ("f", "grad"),
    [
        (lambda t: cost(t, X32), lambda t: (X32.T @ X32 @ t - X32.T @ y) / 200),
        (lambda t: float(cost(t.astype(np.float32), X32, y32)), gradient),
        (cost, lambda t: gradient(t.astype(np.float32), X32, y32)),
        (
            lambda t: float(cost(t.astype(np.float32), X32, y32)) + t @ t,
            lambda t: gradient(t) + 2 * t,
        ),
    ],
    ids=["closed over", "cast in f", "cast in grad", "cast in one term"],
)
def test_float32_inside(f, grad, x):
    assert_gradient(f, x, grad=grad)
    assert check_gradient(f, x, grad=lambda t: 1.01 * grad(t)).verdict == "wrong"


def test_a_cost_that_accepts_only_float32():
    weights = jnp.asarray(theta, jnp.float32)
    assert_gradient(lambda x: jnp.sum(jax.lax.mul(x, weights) ** 2), weights)


def test_an_overflow_in_float32_is_a_fault():
    check = check_gradient(lambda x: 1 / (1 + jnp.exp(-x)), jnp.float32(-100))
    assert check.verdict == "wrong"
    assert np.isnan(check.worst.gradient)


def test_stop_gradient():
    def f(x):
        return jnp.sum(x * jax.lax.stop_gradient(x))

    assert check_gradient(f, theta).verdict == "wrong"
    assert check_gradient(f, theta, grad=lambda x: x).verdict == "wrong"
    assert "Autodiff disagrees" in str(assert_gradient(f, theta, grad=lambda x: 2 * x))


def test_autodiff_catches_what_is_too_fine_for_differences():
    check = check_gradient(
        lambda x: 1e11 + jnp.sin(x).sum(), theta, grad=lambda x: np.cos(x) + 1e-6
    )
    assert check.verdict == "wrong"
    assert check.worst.autodiff == pytest.approx(np.cos(theta[check.worst.index]), rel=1e-12)


@pytest.mark.parametrize(
    "f", [jnp.linalg.norm, lambda x: jnp.where(x > 1, jnp.sqrt(x - 1), 0).sum()]
)
def test_nan_from_autodiff(f):
    check = check_gradient(f, np.zeros(2))
    assert check.verdict == "wrong"
    assert "NaN at x[0]" in check.diagnosis


@pytest.mark.parametrize(
    ("f", "grad", "words"),
    [
        (lambda x: abs(x - 1), lambda x: np.sign(x - 1), "kink"),
        (lambda x: x * x + 1e-5 * max(x, 1), lambda x: 2 * x + 1e-5 * (x > 1), "kink"),
        (lambda x: x * x + (x > 1), lambda x: 2 * x, "jump"),
        (lambda x: math.sqrt(x - 1) ** 5 + x, lambda x: 2.5 * math.sqrt(x - 1) ** 3 + 1, "edge"),
    ],
)
def test_inconclusive_at_a_break_and_ok_beside_it(f, grad, words):
    check = check_gradient(f, 1.0, grad=grad)
    assert (check.verdict, check.ok) == ("inconclusive", False)
    assert words in check.diagnosis
    assert_gradient(f, 1 + 1e-6, grad=grad)


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(("offset", "noise"), [(1e18, 0), (0, 9)])
def test_noise_above_the_signal(offset, noise, factor):
    draws = np.random.default_rng(0)

    def f(x):
        return offset + sines(x) + noise * draws.normal()

    check = check_gradient(f, theta, grad=lambda x: factor * np.cos(x))
    assert check.verdict == "inconclusive"
    assert "noise" in check.diagnosis


def test_curvature_does_not_excuse_a_slip_near_the_noise():
    check = check_gradient(lambda x: 1e8 + sines(x), theta, grad=lambda x: 1.00003 * np.cos(x))
    assert check.verdict == "wrong"


def test_a_slip_at_one_point_of_a_smooth_cost():
    def softplus(z):
        return jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-jnp.abs(z)))

    assert check_gradient(softplus, 0.0).verdict == "wrong"
    assert_gradient(softplus, 1e-9)


def test_a_numpy_cost_may_overwrite_its_argument_or_raise():
    def f(x):
        if (x <= 0).any():
            raise ValueError("x must be positive")
        return np.log(x, out=x).sum()

    x = np.array([1e-9, 2.0])
    assert_gradient(f, x, grad=lambda x: np.reciprocal(x, out=x))
    assert x.tolist() == [1e-9, 2.0]


def test_pytrees_with_scalars_and_integers():
    x = {"w": np.arange(1.0, 7.0).reshape(2, 3), "b": 0.5, "power": 3, "name": "cube"}

    def f(p):
        return (p["w"] ** p["power"]).sum() * p["b"]

    def slipped(p):
        return {"w": 3 * p["w"] ** 2 * p["b"] + [[0, 0, 0], [0, 0, 1]], "b": (p["w"] ** 3).sum()}

    assert "held fixed: x['power']" in str(assert_gradient(f, x))
    worst = check_gradient(f, x, grad=slipped).worst
    assert (worst.leaf, worst.index, worst.gradient) == ("x['w']", (1, 2), 55)
    assert worst.differences == pytest.approx(54)
    assert "no leaf for x['b']" in check_gradient(f, x, grad=lambda p: {"w": p["w"]}).diagnosis
    assert_gradient(lambda p: p[0] * p[1], [2, 3], grad=lambda p: np.array([p[1], p[0]]))


@pytest.mark.parametrize("xp", [np, jnp])
def test_random_directions_find_the_coordinate(xp):
    def f(x):
        return xp.sin(x).sum()

    assert "random directions" in str(assert_gradient(f, many, grad=np.cos))
    check = check_gradient(f, many, grad=lambda x: np.cos(x) + 1e-3 * (np.arange(len(x)) == 12_345))
    assert check.worst.index == (12_345,)
    assert "only one coordinate" in check.diagnosis


def test_random_directions_name_slips_and_kinks():
    assert "flipped sign" in check_gradient(sines, many, grad=lambda x: -np.cos(x)).diagnosis
    assert "L2" in check_gradient(sines, many, grad=lambda x: np.cos(x) + 1e-3 * x).diagnosis
    assert "kink" in check_gradient(lambda x: abs(x).sum(), np.r_[many, 0], grad=np.sign).diagnosis


def test_the_report_prints_pickles_and_escapes():
    check = check_gradient(lambda p: p["<b>"] ** 2, {"<b>": 3.0}, grad=lambda p: {"<b>": 7.0})
    assert not check
    place, claimed, measured = str(check).splitlines()[3].split()[:3]
    assert (place, claimed, float(measured)) == ("x['<b>']", "7", pytest.approx(6, rel=1e-10))
    assert str(pickle.loads(pickle.dumps(check))) == str(check)
    assert "&lt;b&gt;" in check._repr_html_()
    assert "'<b>" not in check._repr_html_()
    with pytest.raises(AssertionError, match="flipped sign"):
        assert_gradient(sines, theta, grad=lambda x: -np.cos(x))


@pytest.mark.parametrize(("factor", "order"), [(1, 2), (2, 1)])
def test_the_plot_shows_the_order_of_the_remainder(factor, order):
    from matplotlib.figure import Figure

    ax = Figure().subplots()
    assert check_gradient(np.exp, 0.5, grad=lambda x: factor * np.exp(x)).plot(ax) is ax
    steps, remainders = ax.lines[0].get_data()
    clean = (steps > 1e-6) & (steps < 1e-2)
    slope = np.polyfit(np.log(steps[clean]), np.log(remainders[clean]), 1)[0]
    assert slope == pytest.approx(order, abs=0.02)


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lambda x: "text", theta, r"f\(x\) holds no numbers"),
        (sines, np.array([1, np.nan]), r"x\[1\] is nan"),
        (np.log, -1.0, r"f\(x\) is nan"),
        (sines, {}, "no numbers"),
        (sines, theta, "cannot differentiate f, so pass grad="),
        (theta, theta, "must be functions"),
    ],
)
def test_bad_input(f, x, message):
    with pytest.raises(DataError, match=message):
        check_gradient(f, x)


KEY = jax.random.key(0)
POINT = np.array([0.3, -1.2, 0.7, 2.0, -0.4, 1.1, -0.9, 1.6], np.float32)
EPS32 = 2.0**-23


def mask():
    with jax.ensure_compile_time_eval():  # or each check would compile the generator
        return jax.random.bernoulli(KEY, 0.5, POINT.shape)


def normal():
    with jax.ensure_compile_time_eval():
        return jax.random.normal(KEY, POINT.shape)


def functions_that_float64_changes():
    """(f, grad, x). With x64 off, what is drawn here is what f draws."""
    kept, noise = np.asarray(mask()), np.asarray(normal())

    def smoothed(x):
        return jnp.sqrt(x**2 + jnp.finfo(x.dtype).eps).sum()

    return {
        "dropout": (lambda x: (x**2 * mask()).sum(), lambda x: 2 * x * kept, POINT),
        "at zero": (lambda x: (x**2 * mask()).sum(), lambda x: 2 * x * kept, 0 * POINT),
        "in grad": (lambda x: (x**2 * kept).sum(), lambda x: 2 * x * mask(), POINT),
        "noise": (
            lambda x: ((x + 1e-4 * normal()) ** 2).sum(),
            lambda x: 2 * x + 2e-4 * noise,
            POINT,
        ),
        "finfo": (smoothed, lambda x: x / np.sqrt(x**2 + EPS32), POINT / 20),
    }


@pytest.mark.parametrize("name", ["dropout", "at zero", "in grad", "noise", "finfo"])
def test_a_function_that_float64_changes_is_judged_as_given(name):
    with jax.enable_x64(False):
        f, grad, x = functions_that_float64_changes()[name]
        assert "ran as given" in str(assert_gradient(f, x, grad=grad))
        assert check_gradient(f, x, grad=lambda x: 1.01 * grad(x)).verdict == "wrong"


def test_a_gradient_that_is_right_only_in_float64_is_wrong():
    def f(x):
        return np.log(x + np.finfo(x.dtype).eps).sum()

    assert_gradient(f, np.array([1e-6, 1e-5]), grad=np.reciprocal)
    assert check_gradient(f, np.float32([1e-6, 1e-5]), grad=np.reciprocal).verdict == "wrong"


def test_float32_does_not_blunt_the_check_of_a_function_that_stays_the_same():
    with jax.enable_x64(False):
        check = check_gradient(lambda x: jnp.sin(x).sum(), theta, grad=lambda x: np.cos(x) + 1e-8)
    assert check.verdict == "wrong"


@pytest.mark.parametrize(
    ("f", "grad", "x"),
    [
        (lambda x: (np.exp(x32 := x.astype(np.float32)) - 1 - x32).sum(), np.expm1, np.zeros(2)),
        (
            lambda x: (np.log(1 + x.astype(np.float32)) - x).sum(),
            lambda x: -x / (1 + x),
            1e-7 * theta,
        ),
        (lambda x: (x @ x + 1e20) - 1e20, lambda x: 2 * x, theta),
        (lambda x: ((x + 1e20) - 1e20 + x * x).sum(), lambda x: 1 + 2 * x, theta),
        (lambda x: ((x + 1e16) - 1e16 - x).sum(), np.zeros_like, theta),
        (lambda x: (sines(x) + 1e18) - 1e18, np.cos, theta),
        (lambda x: ((x + 1e16) - 1e16).sum(), np.ones_like, many),
    ],
    ids=["exp", "log", "square", "one term", "zero", "all erased", "directions"],
)
def test_cancellation_is_no_fault(f, grad, x):
    assert check_gradient(f, x, grad=grad).verdict != "wrong"


@pytest.mark.parametrize(
    ("f", "grad"),
    [
        (lambda x: (x @ x + 1e17) - 1e17, lambda x: 4 * x),
        (lambda x: np.maximum(x - 9, 0).sum(), np.ones_like),
        (lambda x: np.sign(x).sum(), np.ones_like),
        (lambda x: 0 * jnp.sum(x), np.ones_like),
        (lambda x: ((X @ x) ** 2 - (X[::-1] @ x) ** 2).sum() + x[0], lambda x: [1.0001, 0, 0, 0]),
    ],
    ids=["stairs", "dead", "one jump", "constant", "noise that grows"],
)
def test_cancellation_is_no_excuse(f, grad):
    assert check_gradient(f, theta, grad=grad).verdict == "wrong"


def test_the_trend_of_stairs_is_not_confirmed():
    check = check_gradient(lambda x: np.round(x).sum(), theta, grad=np.ones_like)
    assert check.verdict == "inconclusive"
    assert "changes in steps" in check.diagnosis


def test_a_constant_hides_a_wrong_vjp():
    softmax = jax.custom_vjp(lambda x: jax.nn.softmax(x))
    softmax.defvjp(lambda x: (jax.nn.softmax(x),) * 2, lambda p, up: (7 * p * (up - up @ p),))
    check = check_gradient(lambda x: softmax(x).sum(), theta)
    assert check.verdict == "inconclusive"
    assert "f is constant" in check.diagnosis
    assert "is 7 times" in check_gradient(lambda x: softmax(x) @ y[:4], theta).diagnosis


@pytest.mark.parametrize("x", [theta, np.zeros(4), many], ids=["axes", "zero", "directions"])
@pytest.mark.parametrize(
    "f", [lambda x: 3.0, lambda x: (x - x.mean()).sum(), lambda x: np.floor(x[0] / 99 + 0.5)]
)
def test_a_check_that_could_not_fail_is_inconclusive(f, x):
    assert check_gradient(f, x, grad=np.zeros_like).verdict == "inconclusive"


def test_a_product_at_zero_is_checked_beside_it():
    """f is constant along each axis, but not along both."""

    def f(x):
        return 1 + x[0] * x[1] + x[2]

    assert_gradient(f, np.zeros(3), grad=lambda x: [x[1], x[0], 1])
    assert check_gradient(f, np.zeros(3), grad=lambda x: [7 * x[1], x[0], 1]).verdict == "wrong"


def test_a_clear_slope_keeps_f_on_its_side_of_zero():
    """Heron's iteration for a square root, say, never ends below zero."""
    seen = []

    def root(a):
        seen.append(float(a))
        return math.sqrt(a)

    assert check_gradient(root, 2.0, grad=lambda a: 0.5 / math.sqrt(a)).ok
    assert min(seen) > 0


@pytest.mark.parametrize("factor", [-1, 0, 2])
def test_a_random_cost_never_confirms_a_wrong_gradient(factor):
    draws = np.random.default_rng(0)

    def on_a_batch(theta):
        rows = draws.integers(len(y), size=3)
        return cost(theta, X[rows], y[rows])

    for _ in range(10):
        assert not check_gradient(on_a_batch, theta, grad=lambda t: factor * gradient(t)).ok

"""What is called converged, and what never is."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from gdjax import cost, descend
from gdjax.core.descent import run
from tests.five_points import BEST, LARGEST_RATE, ZERO, X, Y


@pytest.fixture(params=["float32", "float64"])
def accuracy(request):
    """Run in each precision, giving the error to allow in θ."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 1e-5


def scaled(theta, X, y, scale=1.0, offset=0.0):
    return scale * cost(theta, X, y) + offset


def rule(name, rate):
    return {"learning_rate": rate} if name == "plain" else {}


@pytest.mark.parametrize("name", ["plain", "search"])
@pytest.mark.parametrize(
    ("theta0", "y", "scale", "offset", "best"),
    [
        pytest.param(ZERO, Y, 1.0, 0.0, BEST, id="five points"),
        pytest.param(ZERO, Y, 1e-20, 0.0, BEST, id="tiny cost"),
        pytest.param(ZERO, Y, 1e20, 0.0, BEST, id="huge cost"),
        pytest.param(ZERO, Y, 1.0, -1e4, BEST, id="offset cost"),
        pytest.param(ZERO, Y * 1e-9, 1.0, 0.0, BEST * 1e-9, id="tiny theta"),
        pytest.param(ZERO, Y * 1e9, 1.0, 0.0, BEST * 1e9, id="huge theta"),
        pytest.param(ZERO + 1e6, Y, 1.0, 0.0, BEST, id="far start"),
        pytest.param(ZERO, X @ BEST, 1.0, 0.0, BEST, id="zero cost"),
        pytest.param(BEST, Y, 1.0, 0.0, BEST, id="start at minimum"),
        pytest.param(BEST, X @ BEST, 1.0, 0.0, BEST, id="start at zero cost"),
        pytest.param(ZERO + 1, Y - X @ BEST, 1.0, 0.0, ZERO, id="minimum at origin"),
        pytest.param(ZERO, Y - X @ BEST, 1.0, 0.0, ZERO, id="start at origin"),
        pytest.param(ZERO + 1, 0 * Y, 1.0, 0.0, ZERO, id="zero cost at origin"),
        pytest.param(ZERO, 0 * Y, 1.0, 0.0, ZERO, id="all zero"),
    ],
)
def test_the_default_stop_leaves_theta_accurate(accuracy, name, theta0, y, scale, offset, best):
    result = descend(scaled, theta0, X, y, scale, offset, **rule(name, 0.1 / scale))
    assert result.status == "converged"
    assert len(result.costs) == result.steps + 1 < 10_000
    assert_allclose(result.theta, best, rtol=0, atol=accuracy * (best.max() or 1))


def test_tol_bounds_the_error_and_no_steps_are_wasted():
    slowest = 1 - 0.05 * np.linalg.eigvalsh(X.T @ X / 5)[0]
    for tol in (1e-2, 1e-5, 1e-8, 1e-12):
        with jax.enable_x64(True):
            result = descend(scaled, ZERO, X, Y, 1.0, 0.0, learning_rate=0.05, tol=tol)
        error = abs(np.asarray(result.theta) - BEST).max() / BEST.max()
        assert tol * slowest**40 < error < tol * 1.01


def test_with_tol_steps_is_the_limit():
    result = descend(scaled, ZERO, X, Y, 1.0, 0.0, learning_rate=0.05, tol=1e-4, steps=37)
    assert (result.status, result.steps, len(result.costs)) == ("step limit", 37, 38)


def test_the_largest_rate_oscillates_to_the_limit(accuracy):
    result = descend(scaled, ZERO, X, Y, 1.0, 0.0, learning_rate=LARGEST_RATE)
    assert (result.status, result.steps) == ("step limit", 100_000)


@pytest.mark.parametrize("name", ["plain", "search"])
def test_a_narrow_valley_is_not_taken_for_its_end(accuracy, name):
    years = X * [1, 5] + [0, 2000]
    result = descend(scaled, ZERO, years, Y, 1.0, 0.0, steps=3000, tol=1e-6, **rule(name, 2e-7))
    arrived = np.allclose(result.theta, np.linalg.lstsq(years, Y)[0], rtol=1e-3)
    assert result.converged == arrived


def test_dependent_columns_still_converge(accuracy):
    result = descend(scaled, ZERO, X[:, [1, 1]] * [1, 3], Y, 1.0, 0.0, learning_rate=0.005)
    assert result.converged
    assert_allclose(result.theta, np.array([1, 3]) * 35.15 / 550, rtol=accuracy)


def bottomless(theta, X, which):
    logits = X @ theta
    return jax.lax.switch(
        which,
        [
            lambda: theta[0],
            lambda: -jnp.log(theta[0]),
            lambda: jnp.exp(-theta[0]),
            lambda: 1 + jnp.exp(-theta[0]) + (theta[1] - 2) ** 2,
            lambda: jnp.mean(jnp.logaddexp(0, logits) - (X[:, 1] > 2) * logits),
        ],
    )


LBFGS = optax.lbfgs()


@pytest.mark.parametrize("options", [{"learning_rate": 0.1}, {}, {"optimizer": LBFGS}], ids=list)
@pytest.mark.parametrize("which", range(5), ids=["θ", "−log", "exp", "one way", "separable"])
def test_a_cost_with_no_minimum_never_converges(accuracy, options, which):
    # The searches run J′ down to underflow well within these steps.
    limit = {} if "learning_rate" in options else {"steps": 3000, "tol": accuracy}
    result = run(bottomless, np.ones(2), (X, which), **options, **limit)
    assert result.status in ("step limit", "diverged")
    assert not result.costs[-1] >= result.costs[0]


def double_well(theta):
    return (theta**2 - 1) ** 2 + 0.3 * theta


@pytest.mark.parametrize("name", ["plain", "search"])
def test_a_double_well_ends_in_the_nearer_minimum(name):
    left, _, right = np.sort(np.roots([4, 0, -4, 0.3]))
    for theta0, end in [(-2.0, left), (-0.1, left), (0.2, right), (1.3, right)]:
        result = descend(double_well, theta0, **rule(name, 0.02))
        assert result.converged
        assert result.theta == pytest.approx(end, rel=1e-5)


def test_a_maximum_is_not_a_minimum():
    assert descend(jnp.cos, 0.0, learning_rate=0.1).status == "step limit"


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("function", "theta0"),
    [
        (lambda t: t[0] ** 2 - t[1] ** 2, [1.0, 0]),
        (lambda t: t[0] * t[1], [1.0, 1]),
        (lambda t: (t[0] - 2) ** 2 + (t[1] ** 2 - 1) ** 2 + 3 * t[2] ** 2, [0.0, 0, 1]),
    ],
)
def test_a_saddle_is_not_a_minimum(function, theta0, x64):
    with jax.enable_x64(x64):
        result = descend(function, np.array(theta0), learning_rate=0.1, steps=2000, tol=1e-5)
        assert abs(jax.grad(function)(result.theta)).max() < 1e-5
    assert result.status == "step limit"


def test_a_small_parameter_does_not_hide_that_a_large_one_is_far_off():
    def decay(theta, x):
        return jnp.mean((theta[0] * jnp.exp(-theta[1] * x) - 1000 * jnp.exp(-0.003 * x)) ** 2)

    x = np.linspace(0, 1000, 60, dtype="float32")
    result = descend(decay, np.float32([800, 0.002]), x, steps=200, tol=1e-6)
    assert result.converged == np.allclose(result.theta, [1000, 0.003], rtol=1e-3)


x = np.arange(-2, 3, dtype="float32")
NOT_MINIMA = {
    "product": (lambda a, b, c, d: jnp.mean((a * b * x + c - 2 * x) ** 2), [0, 0, 0, 0]),
    "triple": (lambda a, b, c, d: jnp.mean((a * b * c * x + d - 2 * x - 1) ** 2), [0, 0, 0, 0]),
    "abcd": (lambda a, b, c, d: a * b * c * d, [0, 0, 0, 0]),
    "cube": (lambda a, b, c, d: a**3 + (b - 1) ** 2, [0, 0, 0, 0]),
    "oblique cube": (lambda a, b, c, d: (a + b - 2) ** 3 + (a - b) ** 2 + 1, [1.5, 0.5, 0, 0]),
    "rises on every line": (lambda a, b, c, d: (b - a**2) * (b - 2 * a**2), [0, 0, 0, 0]),
    "slight": (lambda a, b, c, d: (a - 1) ** 2 - 1e-6 * b**2 + 1, [0, 0, 0, 0]),
    "saturated": (lambda a, b, c, d: jnp.mean((a + jnp.tanh(b + x) - x) ** 2), [0, 30, 0, 0]),
}
MINIMA = {
    "curved valley": (lambda a, b, c, d: (a * b - 1) ** 2, [1, 0.5, 0, 0]),
    "valley at zero": (lambda a, b, c, d: (a * b) ** 2, [1, 0.5, 0, 0]),
    "quartic": (lambda a, b, c, d: a**4 + (b - 1) ** 2 + 1, [0, 0, 0, 0]),
    "unused": (lambda a, b, c, d: (a - 1) ** 2, [0, 3, 0, 0]),
    "cancelling": (lambda a, b, c, d: a * a - 2.2 * a + 1.21, [0, 0, 0, 0]),
}
STATIONARY = NOT_MINIMA | MINIMA


def stationary(theta, which):
    return jax.lax.switch(which, [function for function, _ in STATIONARY.values()], *theta)


@pytest.mark.parametrize("name", STATIONARY)
def test_only_a_minimum_among_stationary_points_has_converged(accuracy, name):
    theta0, which = tuple(map(float, STATIONARY[name][1])), list(STATIONARY).index(name)
    result = descend(stationary, theta0, which, learning_rate=0.1, steps=2000, tol=accuracy)
    assert_allclose(jax.jit(jax.grad(stationary))(result.theta, which), 0, atol=1e-4)
    assert result.converged == (name in MINIMA)


def test_a_deep_network_started_at_zero_has_not_converged():
    def network(layers):
        h = jnp.asarray(x)[:, None]
        for weights, bias in layers:
            output = h @ weights + bias[None]
            h = jnp.tanh(output)
        return jnp.mean((output[:, 0] - x**2) ** 2)

    layers = [(np.zeros((m, n)), np.zeros(n)) for m, n in pairwise([1, 6, 6, 6, 6, 1])]
    result = descend(network, layers, learning_rate=0.1, steps=300)
    assert result.cost == pytest.approx(np.var(x**2), rel=1e-5)
    assert not result.converged


@pytest.mark.parametrize("least", [-1e-3, 0, 1e-3])
def test_one_direction_among_many_decides(least):
    theta0, curvatures = np.r_[1, np.zeros(999)], np.r_[least, np.linspace(0.1, 1, 999)]
    result = descend(quadratic, theta0, curvatures, learning_rate=1.0, steps=1000, tol=1e-5)
    assert_allclose(result.theta, 1, rtol=2e-5)
    assert result.converged == (least >= 0)


def quadratic(theta, curvatures):
    return jnp.sum(curvatures * (theta - 1) ** 2) / 2 + 1


def meyer(theta, x):
    curve = theta[0] * jnp.exp(theta[1] / (x + theta[2]))
    return jnp.mean((curve - 0.005 * jnp.exp(6000 / (x + 340))) ** 2) / 2


@pytest.mark.parametrize("theta0", [(3, 4e5, 25000), (1, 3e5, 20000), (0.0051, 5990, 341)])
def test_a_curve_fit_has_converged_only_with_every_parameter_right(theta0):
    with jax.enable_x64(True):
        options = {"optimizer": LBFGS, "steps": 3000, "tol": 1e-10}
        result = run(meyer, np.array(theta0), (np.linspace(40, 130, 16),), **options)
    arrived = np.allclose(result.theta, [0.005, 6000, 340], rtol=1e-6, atol=0)
    assert result.converged == arrived
    assert arrived or theta0[0] >= 1


def test_a_minimum_above_an_earlier_cost_has_not_converged():
    # From the far wall of the deeper well, the first step leaps into the shallower one.
    def wells(theta):
        return jnp.minimum(20 * (theta + 1) ** 2, (theta - 1) ** 2 + 1)

    result = descend(wells, -1.1, learning_rate=0.5, steps=50)
    assert result.theta == pytest.approx(1, rel=1e-5)
    assert result.costs[0] < result.cost
    assert not result.converged


def test_a_kink_with_only_a_first_derivative_is_a_minimum():
    @jax.custom_vjp
    def distance(theta):
        return jnp.sum(abs(theta - 1))

    distance.defvjp(lambda t: (distance(t), t), lambda t, g: (g * jnp.where(t < 1, -1, 1),))
    result = descend(distance, np.array([3, -0.3]))
    assert result.converged
    assert_allclose(result.theta, 1, rtol=1e-5)

"""`check_gradient` beyond one real output and the first order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from bench.gradient_jacobians import PLANTED, RIGHT, Case, layer, one_off
from gdjax import DataError, assert_gradient, check_gradient

rng = np.random.default_rng(0)
x, A = np.array([0.3, -1.2, 0.7]), rng.normal(size=(2, 3))
many = rng.normal(size=6000)
# The benchmark runs the other cases that need JAX, since each takes a compilation.
BY_AUTODIFF = ["complex vjp", "second order, linear", "forgotten mask"]


def quick(cases):
    return [name for name, case in cases.items() if case.by_hand or name in BY_AUTODIFF]


@pytest.mark.parametrize("name", quick(RIGHT))
def test_right_derivatives_pass(name):
    check = RIGHT[name].check()
    assert check.verdict == "ok", check


@pytest.mark.parametrize("name", quick(PLANTED))
def test_planted_bugs_are_caught(name):
    check = PLANTED[name].check()
    assert check.verdict == "wrong", check


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("transposed", "the Jacobian is transposed"),
        ("0.1% in one entry of 10,000", "grad fails at ∂f(x)[37]/∂x[62]: only one entry"),
        ("0.1% in an output of 1e-9", "only one output, f(x)[0], is wrong: its row is 1.001 times"),
        ("0.1% in an input of 1e9", "only one coordinate, x[3], is wrong: its column is 1.001"),
        ("0.1% in one of 2,000 residuals", "∂f(x)[1234]/∂x[1]"),
        ("0.1% in one output leaf", "only one output, f(x)['s']"),
        ("only softmax's diagonal", "12 of 16 entries are zero"),
        ("ignored cotangent", "not linear in its cotangent"),
        ("conjugated Jacobian", "the Jacobian is the conjugate of the true one"),
        ("no conjugate in |z|²", "a conjugate is missing"),
        ("conjugated cotangent", "the cotangent is used as its conjugate"),
        ("second order, frozen slope", "right to first order, but"),
        ("second order, frozen cotangent", "a wrong derivative by its cotangent"),
    ],
)
def test_slips_are_named(name, words):
    check = PLANTED[name].check()
    assert check.verdict == "wrong"
    assert words in check.diagnosis


@pytest.mark.parametrize("seed", range(8))
def test_any_entry_is_found_in_any_units(seed):
    draws = np.random.default_rng(seed)
    rows, columns = (10 ** draws.uniform(-8, 8, size) for size in (4, 5))
    case = layer(draws.normal(size=(4, 5)) / columns / 2, draws.normal(size=5) * columns, rows)
    output, coordinate = draws.integers(4), draws.integers(5)
    assert case.check().ok
    worst = case.times(one_off((4, 5), (output, coordinate))).check().worst
    assert (worst.verdict, worst.output, worst.index) == ("wrong", f"f(x)[{output}]", (coordinate,))


def test_each_mode_is_checked_where_it_is_defined():
    def looped(x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] ** 2), (0, x))[1]

    assert "Compared reverse mode and forward mode" in str(assert_gradient(jnp.sin, x))
    assert "JAX has no reverse mode" in str(assert_gradient(looped, x))


def test_a_fault_of_forward_mode_alone():
    """A linear map whose transpose is right, but which doubles a tangent."""

    def doubled(tangent):
        return jax.custom_derivatives.linear_call(lambda _, t: 2 * t, lambda _, t: t, (), tangent)

    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (*xs, doubled(*ts)))
    check = check_gradient(f, 0.5)
    assert (check.verdict, check.worst.mode) == ("wrong", "forward mode")


def test_a_rule_that_returns_another_value():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x) + 1e-3, x), lambda x, up: (up * jnp.cos(x),))
    assert "a custom rule returns" in check_gradient(f, x).diagnosis


def test_a_nan_is_placed_at_the_output_that_causes_it():
    check = check_gradient(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), x)
    assert (check.verdict, check.worst.place) == ("wrong", "∂f(x)[1]/∂x[1]")


def test_a_jacobian_of_pytrees_is_laid_out_as_in_jax():
    def f(p):
        return {"y": A @ p["w"] * p["b"], "count": 3, "z": (p["b"] ** 2,)}

    def jacobian(p, factor=1):
        y = {"w": factor * A * p["b"], "b": A @ p["w"]}
        return {"y": y, "count": None, "z": ({"w": np.zeros(3), "b": 2 * p["b"]},)}

    p = {"w": x, "b": 0.5}
    assert_gradient(f, p, grad=jacobian)
    worst = check_gradient(f, p, grad=lambda p: jacobian(p, one_off((2, 3), (1, 2)))).worst
    assert (worst.output, worst.leaf, worst.index) == ("f(x)['y'][1]", "x['w']", (2,))
    assert worst.differences == pytest.approx(A[1, 2] / 2)
    assert "must branch as" in check_gradient(f, p, grad=lambda p: jacobian(p)["y"]).diagnosis


@pytest.mark.parametrize("form", [np.ndarray.tolist, scipy.sparse.csr_array, list])
def test_a_jacobian_as_scipy_takes_it(form):
    assert_gradient(lambda x: list(A @ x), x, grad=lambda x: form(A))
    assert check_gradient(lambda x: list(A @ x), x, grad=lambda x: form(2 * A)).verdict == "wrong"


def test_a_wrong_shape_is_named():
    assert "shape (3, 2), not (2, 3)" in check_gradient(A.dot, x, grad=lambda x: A.T).diagnosis
    assert "its jvp has (3,)" in check_gradient(A.dot, x, jvp=lambda x, v: v).diagnosis


def test_grad_and_jvp_take_the_arguments_and_are_both_checked():
    def check(factor):
        return check_gradient(
            lambda x, A: A @ x, x, A, grad=lambda x, A: A, jvp=lambda x, v, A: factor * A @ v
        )

    assert check(1).ok
    assert (check(1.001).verdict, check(1.001).worst.mode) == ("wrong", "jvp")


@pytest.mark.parametrize(("factor", "verdict"), [(2, "ok"), (2.002, "wrong")])
def test_gradient_and_aux_from_f(factor, verdict):
    def with_aux(x):
        return x @ x, {"note": "text", "cost": np.nan}

    checks = [
        check_gradient(lambda x: (x @ x, factor * x), x, grad=True),
        check_gradient(lambda x: (with_aux(x), factor * x), x, grad=True, has_aux=True),
        check_gradient(with_aux, x, grad=lambda x: factor * x, has_aux=True),
        check_gradient(with_aux, x, grad=lambda x: (factor * x, "text"), has_aux=True),
    ]
    assert [check.verdict for check in checks] == [verdict] * 4


def test_complex_gradients_keep_to_jax():
    def f(z):
        return abs(z) ** 2

    assert_gradient(f, 1 + 2j, grad=jax.grad(f))
    check = check_gradient(f, 1 + 2j, grad=lambda z: 2 * z)
    assert "a conjugate is missing" in check.diagnosis
    assert check.worst.place == "Im x"
    assert check_gradient(f, 1 + 0j, grad=lambda z: 2 * z).verdict == "wrong"
    assert "not holomorphic" in check_gradient(np.conj, 1j * x, grad=lambda z: np.eye(3)).diagnosis


def test_second_order_of_a_hand_gradient():
    def frozen(x):
        return 3 * x * jax.lax.stop_gradient(x)

    assert_gradient(lambda x: x**3, 0.5, grad=frozen)
    assert_gradient(lambda x: x**3, 0.5, grad=lambda x: 3 * x * x, order=2)
    worst = check_gradient(lambda x: x**3, 0.5, grad=frozen, order=2).worst
    assert (worst.verdict, worst.place) == ("wrong", "∂(∂f(x)/∂x)/∂x")
    assert (worst.gradient, worst.differences) == pytest.approx((1.5, 3))


def test_second_order_sees_a_gradient_that_is_right_only_at_x():
    assert check_gradient(np.sin, 0.0, grad=lambda x: 1 + x, order=2).verdict == "wrong"


def test_one_entry_of_a_huge_jacobian_is_found():
    case = Case(lambda xp, x: xp.sin(x), many, jvp=lambda xp, x, v: v * xp.cos(x))
    assert "random sums of the 6,000 outputs" in str(case.check())
    assert case.check().ok
    assert case.times(one_off(6000, 4321)).check().worst.place == "∂f(x)[4321]/∂x[4321]"


def test_zeros_of_a_jacobian_keep_f_on_its_side_of_zero():
    seen = []

    def root(a):
        seen.append(a.min())
        return np.sqrt(a)

    assert_gradient(root, abs(x), grad=lambda a: np.diag(0.5 / np.sqrt(a)))
    assert min(seen) > 0


def test_zeros_that_are_only_rounding():
    """A round trip through the Fourier transform, and a total that is conserved."""
    centring = np.eye(20) - 1 / 20
    assert_gradient(lambda x: np.fft.ifft(np.fft.fft(x)).real, many[:64], grad=lambda x: np.eye(64))
    assert_gradient(
        lambda x: np.r_[x - x.mean(), (x - x.mean()).sum()],
        many[:20],
        grad=lambda x: np.vstack([centring, centring.sum(axis=0)]),
    )


def test_a_kink_in_one_output_is_named():
    check = check_gradient(abs, np.array([1.0, 0]), grad=lambda x: np.diag(np.sign(x)))
    assert check.verdict == "inconclusive"
    assert "f(x)[1] has a kink along x[1]" in check.diagnosis


@pytest.mark.parametrize("offset", [1e17, 1e20])
def test_a_term_that_rounding_erases_is_no_fault(offset):
    def check(f):
        return check_gradient(f, x, grad=lambda x: np.diag(1 + np.cos(x))).verdict

    assert check(lambda x: ((x + offset) - offset) + np.sin(x)) == "inconclusive"
    assert check(np.sin) == "wrong"


def test_a_jitted_f_may_close_over_numpy_data():
    slopes = A[0]
    f = jax.jit(lambda x: x * slopes)
    with jax.enable_x64(False):
        before = f(x)
        assert_gradient(f, x, grad=lambda x: np.diag(slopes))
        np.testing.assert_array_equal(f(x), before)


def test_f_may_close_over_a_dict_with_keys_of_several_types():
    table = {None: 2.0, "a": 3.0}
    assert_gradient(lambda x: table[None] * x, x, jvp=lambda x, v: 2 * v)


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (np.sqrt, {}, r"f\(x\)\[1\] is nan"),
        (np.sin, {"order": 3}, "order must be 1 or 2"),
        (np.sin, {"jvp": True}, "jvp must be a function"),
        (np.sin, {"grad": True}, r"must return \(value, gradient\)"),
        (np.sin, {"has_aux": True}, r"must return \(value, aux\)"),
        (np.sin, {"jvp": lambda x, v: v * np.cos(x), "order": 2}, "pass the gradient as f"),
    ],
)
def test_bad_input(f, options, message):
    with pytest.raises(DataError, match=message):
        check_gradient(f, x, **options)

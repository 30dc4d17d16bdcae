"""Jacobians, second derivatives and complex derivatives: right ones, and ones with planted bugs.

As in `gradient_cases`, each formula is written once for an array library `xp`. Complex rules keep
JAX's convention.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gdjax


class Case(NamedTuple):
    """A function and at most one rule of its own. With none, autodiff is under test."""

    f: Callable[..., Any]  # f(xp, x)
    x: Any
    jacobian: Callable[..., Any] | None = None  # jacobian(xp, x), for a vector x
    jvp: Callable[..., Any] | None = None  # jvp(xp, x, tangent)
    vjp: Callable[..., Any] | None = None  # vjp(xp, x, cotangent)
    order: int = 1

    @property
    def by_hand(self) -> bool:
        """Whether gdjax is handed the rule, and so needs no JAX."""
        return self.order == 1 and bool(self.jacobian or self.jvp)

    def check(self, xp: Any = np) -> gdjax.GradientCheck:
        if not self.by_hand:
            return gdjax.check_gradient(self.with_rule(), self.x, order=self.order)
        grad, jvp = (rule and partial(rule, xp) for rule in (self.jacobian, self.jvp))
        return gdjax.check_gradient(partial(self.f, xp), self.x, grad=grad, jvp=jvp)

    def push(self, xp: Any, x: Any, tangent: Any) -> Any:
        """The Jacobian times a tangent."""
        if self.jacobian:
            return (self.jacobian(xp, x) * tangent[None]).sum(1)
        return self.jvp(xp, x, tangent)

    def with_rule(self) -> Callable[..., Any]:
        """f for JAX, with the rule as its custom_jvp or custom_vjp."""

        def f(x: Any) -> Any:
            return self.f(jnp, jax.tree.map(jnp.asarray, x))

        if self.vjp:
            ruled = jax.custom_vjp(f)
            ruled.defvjp(lambda x: (f(x), x), lambda x, up: (self.vjp(jnp, x, up),))
        elif self.jacobian or self.jvp:
            ruled = jax.custom_jvp(f)
            ruled.defjvp(lambda xs, ts: (f(*xs), self.push(jnp, *xs, *ts)))
        else:
            ruled = f
        return ruled

    def planting(self, slip: Callable[..., Any]) -> "Case":
        """Replace what the rule returns, d, with slip(xp, d)."""
        name = next(name for name in ("jacobian", "jvp", "vjp") if getattr(self, name))
        rule = getattr(self, name)
        return self._replace(**{name: lambda xp, *given: slip(xp, rule(xp, *given))})

    def times(self, factor: Any) -> "Case":
        """Multiply what the rule returns by a number or a NumPy array."""
        return self.planting(lambda xp, d: d * like(xp, factor, d))


def like(xp, data, x):
    """Constant data in the library and the dtype of x."""
    return xp.asarray(data, dtype=x.dtype)


def frozen(xp, a):
    return jax.lax.stop_gradient(a) if xp is jnp else a.detach()


def one_off(shape, index, factor=1.001):
    factors = np.ones(shape)
    factors[index] = factor
    return factors


def elementwise(f, slope, x) -> Case:
    return Case(f, np.asarray(x), jacobian=lambda xp, x: xp.diag(slope(xp, x)))


def layer(W, x, scale=1.0, offset=0.0) -> Case:
    """scale·tanh(Wx) + offset, where the scale may be one for each output."""
    scale = scale * np.ones(len(W))

    def jacobian(xp, x):
        slopes = like(xp, scale, x) / xp.cosh(like(xp, W, x) @ x) ** 2
        return slopes[:, None] * like(xp, W, x)

    return Case(
        lambda xp, x: like(xp, scale, x) * xp.tanh(like(xp, W, x) @ x) + offset, x, jacobian
    )


def softmax(xp, x):
    e = xp.exp(x - x.max())
    return e / e.sum()


def softmax_jacobian(xp, x):
    p = softmax(xp, x)
    return xp.diag(p) - p[:, None] * p[None]


def softmax_vjp(xp, x, up):
    p = softmax(xp, x)
    return p * (up - up @ p)


def decay(times) -> Case:
    """a·exp(−b·t) + c, with parameters of very different sizes."""

    def jacobian(xp, x):
        t = like(xp, times, x)
        return xp.stack([xp.exp(-x[1] * t), -x[0] * t * xp.exp(-x[1] * t), 1 + 0 * t]).T

    x = np.array([3e5, 2e-3, 1e-2])
    return Case(lambda xp, x: x[0] * xp.exp(-x[1] * like(xp, times, x)) + x[2], x, jacobian)


def unit_vjp(xp, x, up, norm=lambda xp, x: xp.sqrt(x @ x)):
    size = norm(xp, x)
    return up / size - x * (up @ x) / size**3


def branches(xp, p):
    return {"h": xp.tanh(p["W"] @ p["v"]), "s": (p["v"] ** 2).sum() * p["b"]}


def branches_jvp(xp, p, t):
    h = (t["W"] @ p["v"] + p["W"] @ t["v"]) / xp.cosh(p["W"] @ p["v"]) ** 2
    return {"h": h, "s": 2 * (p["v"] @ t["v"]) * p["b"] + (p["v"] ** 2).sum() * t["b"]}


def branches_vjp(xp, p, up):
    back = up["h"] / xp.cosh(p["W"] @ p["v"]) ** 2
    v = p["W"].T @ back + 2 * up["s"] * p["b"] * p["v"]
    return {"W": back[:, None] * p["v"][None], "v": v, "b": up["s"] * (p["v"] ** 2).sum()}


def residual(xp, z):
    return like(xp, C, z) @ z - 1


def squared_norm(xp, z):
    return (residual(xp, z) * residual(xp, z).conj()).real.sum()


def fourier_matrix(n):
    return np.exp(-2j * np.pi * np.outer(np.arange(n), np.arange(n)) / n)


rng = np.random.default_rng(7)
v, W = rng.normal(size=4), rng.normal(size=(4, 4)) / 2
z, C = v + 1j * rng.normal(size=4), W + 1j * rng.normal(size=(4, 4))
sizes = np.array([1e-9, 1e-3, 1e3, 1e9])
dense = layer(W, v)
hundred = layer(rng.normal(size=(100, 100)) / 10, rng.normal(size=100))
narrow = layer(W, v.astype(np.float32))
sine = elementwise(lambda xp, x: xp.sin(x), lambda xp, x: xp.cos(x), v)
diagonal = sine._replace(x=hundred.x)
square = elementwise(lambda xp, x: x * x, lambda xp, x: 2 * x, np.zeros(4))
relu = elementwise(
    lambda xp, x: xp.where(x > 0, x, 0 * x), lambda xp, x: xp.where(x > 0, 1 + 0 * x, 0 * x), v
)._replace(x=np.array([1e-7, -1e-7, 2, -3]))
log = elementwise(lambda xp, x: xp.log(x), lambda xp, x: 1 / x, sizes)
ripple = elementwise(lambda xp, x: xp.sin(1e5 * x), lambda xp, x: 1e5 * xp.cos(1e5 * x), v)
probabilities = Case(softmax, v, softmax_jacobian)
curve = decay(np.linspace(0, 2000, 2000))
inverse = Case(
    lambda xp, A: xp.linalg.inv(A),
    W,
    jvp=lambda xp, A, T: -xp.linalg.inv(A) @ T @ xp.linalg.inv(A),
)
tree = Case(branches, {"W": W, "v": v, "b": np.array(0.7)}, jvp=branches_jvp)
tree_back = tree._replace(jvp=None, vjp=branches_vjp)
softmax_back = Case(softmax, v, vjp=softmax_vjp)
mask = np.array([1.0, 0, 1, 1])
masked = Case(lambda xp, x: x * like(xp, mask, x), v, vjp=lambda xp, x, up: up * like(xp, mask, x))
total = Case(lambda xp, x: xp.sin(x).sum(), v, vjp=lambda xp, x, up: up * xp.cos(x))
unit = Case(lambda xp, x: x / xp.sqrt(x @ x), v, vjp=unit_vjp, order=2)
sine2 = Case(sine.f, v, jvp=lambda xp, x, t: t * xp.cos(x), order=2)
total2 = total._replace(order=2)
cube = elementwise(lambda xp, x: x**3, lambda xp, x: 3 * x**2, z)
exponential = Case(lambda xp, z: xp.exp(z), z, vjp=lambda xp, z, up: up * xp.exp(z))
modulus = Case(lambda xp, z: (z * z.conj()).real, z, jvp=lambda xp, z, t: 2 * (z.conj() * t).real)
norm = Case(squared_norm, z, vjp=lambda xp, z, up: 2 * up * residual(xp, z).conj() @ like(xp, C, z))
phase = Case(lambda xp, x: xp.exp(1j * x), v, jvp=lambda xp, x, t: 1j * xp.exp(1j * x) * t)
fourier = Case(
    lambda xp, z: xp.fft.fft(z),
    rng.normal(size=8) + 1j * rng.normal(size=8),
    lambda xp, z: like(xp, fourier_matrix(8), z),
)

RIGHT = {
    "dense layer": dense,
    "100 × 100": hundred,
    "100 × 100, diagonal": diagonal,
    "float32": narrow,
    "outputs from 1e-9 to 1e9": layer(W, v, sizes),
    "inputs from 1e-9 to 1e9": layer(W / sizes, v * sizes),
    "offset of 1e10": layer(W, v, offset=1e10),
    "saturated layer": layer(20 * W, v),
    "softmax": probabilities,
    "softmax of far logits": probabilities._replace(x=np.array([-40.0, 0, 25, 60])),
    "a Jacobian of zero": square,
    "next to kinks": relu,
    "next to log's edge": log,
    "high curvature": ripple,
    "2,000 residuals": curve,
    "matrix inverse": inverse,
    "pytree jvp": tree,
    "pytree vjp": tree_back,
    "softmax vjp": softmax_back,
    "a constant output": masked,
    "autodiff of a solve": Case(lambda xp, A: xp.linalg.solve(A, like(xp, v, A)), W),
    "second order, vjp": unit,
    "second order, jvp": sine2,
    "second order, scalar": total2,
    "second order, linear": masked._replace(order=2),
    "second order, next to log's edge": Case(log.f, sizes, order=2),
    "holomorphic": cube,
    "holomorphic at 1e-6": elementwise(lambda xp, z: 1 / z, lambda xp, z: -1 / z**2, 1e-6 * z),
    "holomorphic on the real axis": cube._replace(x=v + 0j),
    "complex64": cube._replace(x=z.astype(np.complex64)),
    "complex vjp": exponential,
    "complex to real": modulus,
    "complex least squares": norm,
    "real to complex": phase,
    "Fourier transform": fourier,
    "complex, second order": exponential._replace(order=2),
}


def conjugated(xp, d):
    return d.conj()


def slipped_inside(xp, x):
    """x, but with a derivative that is 0.1% too large."""
    return x + (x - frozen(xp, x)) / 1000


PLANTED = {
    "transposed": dense.planting(lambda xp, J: J.T),
    "0.1% overall": dense.times(1.001),
    "0.1% in one entry of 10,000": hundred.times(one_off((100, 100), (37, 62))),
    "0.1% in one entry of a diagonal": diagonal.times(one_off((100, 100), (41, 41))),
    "0.1% in float32": narrow.times(one_off((4, 4), (2, 1))),
    "0.1% in an output of 1e-9": layer(W, v, sizes).times(one_off((4, 4), 0)),
    "0.1% in an input of 1e9": layer(W / sizes, v * sizes).times(one_off((4, 4), (..., 3))),
    "0.1% with an offset of 1e9": layer(W, v, offset=1e9).times(1.001),
    "0.1% in one of 2,000 residuals": curve.times(one_off((2000, 3), (1234, 1))),
    "0.1% next to log's edge": log.times(one_off((4, 4), (0, 0))),
    "a stray 1e-6 off the diagonal": sine.planting(
        lambda xp, J: J + like(xp, 1e-6 * np.eye(4, k=3), J)
    ),
    "only softmax's diagonal": probabilities.times(np.eye(4)),
    "factor of 2 in a Jacobian of zero": square.times(2),
    "wrong side of a kink": relu._replace(jacobian=lambda xp, x: like(xp, np.diag(v * 0 + 1), x)),
    "factors in the wrong order": inverse._replace(
        jvp=lambda xp, A, T: -xp.linalg.inv(A) @ xp.linalg.inv(A) @ T
    ),
    "0.1% in one output leaf": tree.planting(lambda xp, d: d | {"s": 1.001 * d["s"]}),
    "0.1% in one input leaf": tree_back.planting(lambda xp, d: d | {"b": 1.001 * d["b"]}),
    "softmax vjp with no mean": softmax_back._replace(vjp=lambda xp, x, up: softmax(xp, x) * up),
    "forgotten mask": masked._replace(vjp=lambda xp, x, up: up),
    "ignored cotangent": total._replace(vjp=lambda xp, x, up: xp.cos(x)),
    "tangent without its sign": sine2._replace(jvp=lambda xp, x, t: abs(t) * xp.cos(x), order=1),
    "stop_gradient in one factor": Case(lambda xp, x: x * frozen(xp, x.sum()), v),
    "second order, frozen norm": unit._replace(
        vjp=partial(unit_vjp, norm=lambda xp, x: frozen(xp, xp.sqrt(x @ x)))
    ),
    "second order, frozen slope": sine2._replace(jvp=lambda xp, x, t: t * frozen(xp, xp.cos(x))),
    "second order, 0.1%": total2._replace(vjp=lambda xp, x, up: up * xp.cos(slipped_inside(xp, x))),
    "second order, frozen cotangent": total2._replace(
        vjp=lambda xp, x, up: frozen(xp, up) * xp.cos(x)
    ),
    "second order, right only at x": sine2._replace(x=0 * v, jvp=lambda xp, x, t: t * (1 + x)),
    "conjugated Jacobian": cube.planting(conjugated),
    "0.1% in a complex Jacobian": cube.times(one_off((4, 4), (1, 1))),
    "PyTorch's convention": exponential._replace(vjp=lambda xp, z, up: up * xp.exp(z).conj()),
    "conjugated cotangent": exponential._replace(vjp=lambda xp, z, up: up.conj() * xp.exp(z)),
    "no conjugate in |z|²": modulus._replace(jvp=lambda xp, z, t: 2 * (z * t).real),
    "conjugated gradient": norm.planting(conjugated),
    "no conjugate on the residual": norm._replace(
        vjp=lambda xp, z, up: 2 * up * residual(xp, z) @ like(xp, C, z)
    ),
    "conjugated phase": phase.planting(conjugated),
    "inverse Fourier matrix": fourier.planting(conjugated),
}

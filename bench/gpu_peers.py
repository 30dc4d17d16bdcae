"""Other ways to solve least squares on a device, for bench.gpu.

Each takes JAX arrays, shares their memory, and returns a function that gives θ as NumPy. They
fit no intercept, which spares them a copy of X with a column of ones.
"""

import jax
import jax.numpy as jnp
import numpy as np

OPTAX_STEPS = 5


def torch_lstsq(X, y):
    import torch

    A, b = torch.from_dlpack(X), torch.from_dlpack(y)
    return lambda: torch.linalg.lstsq(A, b[:, None]).solution[:, 0].cpu().numpy()


def torch_normal(X, y):
    import torch

    A, b = torch.from_dlpack(X), torch.from_dlpack(y)
    return lambda: torch.linalg.solve(A.T @ A, A.T @ b).cpu().numpy()


def cupy_normal(X, y):
    import cupy

    A, b = cupy.from_dlpack(X), cupy.from_dlpack(y)
    return lambda: cupy.linalg.solve(A.T @ A, A.T @ b).get()


def jax_lstsq(X, y):
    # The default cutoff grows with the rows, until it drops every singular value.
    solve = jax.jit(lambda X, y: jnp.linalg.lstsq(X, y, rcond=1e-6)[0])
    return lambda: np.asarray(solve(X, y))


def optax_loop(X, y):
    """Plain descent at the best rate for these columns, which are nearly orthonormal."""
    import optax

    optimizer = optax.sgd(1.0)

    @jax.jit
    def solve(X, y):
        def cost(theta):
            return optax.l2_loss(jnp.matmul(X, theta, precision="highest"), y).mean()

        def step(_, carry):
            updates, state = optimizer.update(jax.grad(cost)(carry[0]), carry[1])
            return optax.apply_updates(carry[0], updates), state

        start = jnp.zeros(X.shape[1], X.dtype)
        return jax.lax.fori_loop(0, OPTAX_STEPS, step, (start, optimizer.init(start)))[0]

    return lambda: np.asarray(solve(X, y))


# Those that need the least memory come first.
PEERS = {
    "PyTorch normal equations": torch_normal,
    "CuPy normal equations": cupy_normal,
    f"Optax, {OPTAX_STEPS} steps": optax_loop,
    "torch.linalg.lstsq": torch_lstsq,
    "jnp.linalg.lstsq": jax_lstsq,
}

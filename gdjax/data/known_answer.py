"""A small pass with a known answer, which each device must get right before it is trusted."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gdjax.arrays import Array, matmul
from gdjax.data import program, shards
from gdjax.data.block import Block
from gdjax.data.devices import Device, is_gpu
from gdjax.linalg.double_double import dot
from gdjax.linalg.fusion import fusing

TILE, COLUMNS = 256, 16
ROWS = 2 * TILE  # on each device
# The squares are too long for float32, and the products with y too long for float64.
VALUE_BITS, FACTOR_BITS = 14, 50


_trusted: set[Device] = set()


def check(devices: Sequence[Device]) -> None:
    """One program serves them all, unless one of them has to be named."""
    new = [device for device in devices if device not in _trusted]
    if new and not _is_right(new):
        wrong = [device for device in new if not _is_right([device])] or new
        names = ", ".join(f"{each.platform}:{each.id} ({each.device_kind})" for each in wrong)
        raise ArithmeticError(
            f"a known sum came out wrong on {names} under jax {jax.__version__}, so no fit can be "
            "trusted there: pass device='cpu'"
        )
    _trusted.update(new)


def _sums(block: Block, centre: Array) -> tuple[Array, Any]:
    u = block.X.astype(float) - centre[None]
    return matmul(u.T, u), dot(u.T, block.y, 2) if fusing() else None


def _is_right(devices: list[Device]) -> bool:
    """Whole numbers take the way that real rows do, and Python's integers give their sums."""
    rng, shape, gpu = np.random.default_rng(0), (ROWS * len(devices), COLUMNS), is_gpu(devices[0])
    X, y = rng.integers(2**VALUE_BITS, size=shape), rng.integers(2**FACTOR_BITS, size=shape[0])
    block = shards.send(Block(X.astype(np.float32), y.astype(float)), devices)
    tiling = program.Tiling(TILE, ROWS // TILE, fuses=gpu, at_once=gpu)
    with shards.own_settings():
        sums = program.sum_shards(_sums, block, (-np.ones(COLUMNS),), tiling, shards.mesh_of(block))
        square, cross = jax.device_get(sums)
    u = X + 1
    exact = (u.T.astype(object) @ y.astype(object)).tolist()
    parts = [[float(total), total - int(float(total))] for total in exact]
    precise = cross is None or np.array_equal(np.hstack([cross.hi, cross.lo]), parts)
    return precise and np.array_equal(square, u.T @ u)

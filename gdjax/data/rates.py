"""How fast this machine's host, bus and GPU are. Each is measured once, when it first matters."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np

from gdjax.arrays import matmul
from gdjax.data import shards
from gdjax.data.block import Block
from gdjax.data.cores import single_threaded_blas
from gdjax.data.shards import Device

COMPILING = 2.0  # seconds that a GPU must save, to repay compiling its passes
SLOW_FLOAT64 = 8  # times slower than float32; cards are either near 2, or 32 and more
BUS_CELLS, SIDE = 2**23, 2048  # of the array that is sent, and of the matrix that is squared
NARROW, WIDE, HOST_ROWS = 16, 256, 4096  # of the blocks that the host sums


class HostRates(NamedTuple):
    """Seconds on one core."""

    per_cell: float  # to read and shift a value
    per_product: float  # for each entry of a row's outer product

    def per_row(self, width: int) -> float:
        return width * (self.per_cell + width * self.per_product)


class CardRates(NamedTuple):
    """Seconds."""

    per_byte: float  # sent from the host
    per_product64: float
    per_product32: float


def _seconds(run: Callable[[], object]) -> float:
    """The best of a few runs, of which the first may compile."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def of_host() -> HostRates:
    def per_row(width: int) -> float:
        X = np.ones((HOST_ROWS, width))
        return _seconds(lambda: matmul((u := X - 2).T, u)) / HOST_ROWS

    with single_threaded_blas():
        return HostRates(per_row(NARROW) / NARROW, per_row(WIDE) / WIDE**2)


@cache
def of_card(device: Device) -> CardRates:
    rows, product = Block(np.ones((BUS_CELLS, 1)), np.ones((BUS_CELLS, 0))), jax.jit(matmul)
    per_byte = _seconds(partial(shards.send, rows, [device])) / rows.X.nbytes
    with shards.own_settings():
        squares = (jax.device_put(np.ones((SIDE, SIDE), kind), device) for kind in ("f8", "f4"))
        return CardRates(per_byte, *(_seconds(partial(product, A, A)) / SIDE**3 for A in squares))


def worth_sending(rows: int, row_bytes: int, width: int, cores: int, gpus: list[Device]) -> bool:
    """Whether GPUs would end a pass sooner. They are not touched if the host is quick anyway."""
    on_host = rows * of_host().per_row(width) / cores
    if on_host <= COMPILING:
        return False
    card = of_card(gpus[0])
    per_row = max(row_bytes * card.per_byte, width**2 * card.per_product64)  # these overlap
    return rows * per_row / len(gpus) + COMPILING < on_host


def has_slow_float64(device: Device) -> bool:
    card = of_card(device)
    return card.per_product64 > SLOW_FLOAT64 * card.per_product32

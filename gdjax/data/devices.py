"""Sums over rows on JAX devices: where the rows lie, or streamed there from the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np

from gdjax.data import shards
from gdjax.data.block import Block
from gdjax.data.program import MOST_TEMPORARIES, Tiling, sum_shards
from gdjax.data.shards import Device as Device
from gdjax.data.sums import Sums
from gdjax.errors import DataError

WORK_CELLS = 3 * 2**24  # in a chunk on an accelerator, so that two copies fit in 1 GiB
CHUNK_CELLS = 2**25  # in one transfer to a device
CHUNKS_AHEAD = 2  # sent to each device before the oldest is waited for
LEAST_TILE = 2**12  # rows
ROWS_PER_CELL = 32  # of a tile, for each cell of a row, so that its sums are small beside it
LEAST_CHUNK = 2**8  # rows
PROBED_ROWS = 64
TINY32, TINY64 = 1e-28, 1e-290  # a column's size, below which its last digits are subnormal
KEPT_SHARE = 0.75  # of the free memory of a device, that rows from the host may take


def chunk_height(width: int) -> int:
    """The power of two whose rows of this width about fill a chunk."""
    return max(1, CHUNK_CELLS >> width.bit_length())


def is_gpu(device: Device) -> bool:
    return shards.is_accelerator(device) and not lacks_float64(device)


def tiling(device: Device, width: int, output: int, most_rows: int | None, at_once: bool) -> Tiling:
    """On an accelerator, for rows and sums of so many cells."""
    chunk = max(1, WORK_CELLS // width)
    wanted = min(max(LEAST_TILE, ROWS_PER_CELL * max(width, output // width)), chunk)
    height = 2 ** (min(wanted, most_rows or wanted).bit_length() - 1)
    return Tiling(height, chunk // height, is_gpu(device), at_once and is_gpu(device))


def named(device: str | Device | Sequence[Device]) -> list[Device]:
    """This host's devices among those that `device` means. None of them means NumPy."""
    if isinstance(device, str):
        try:
            return [] if device == "cpu" else list(jax.local_devices(backend=device))
        except RuntimeError as error:
            raise DataError(f"device {device!r} is not available: {error}") from None
    devices: list[Device] = list(device) if isinstance(device, list | tuple) else [device]
    if not all(isinstance(each, jax.Device) for each in devices):
        raise DataError(f"device must be 'cpu', 'gpu', 'tpu' or JAX devices, not {device!r}")
    own = [each for each in dict.fromkeys(devices) if each.process_index == jax.process_index()]
    if len({each.platform for each in own}) != 1:
        raise DataError(f"device must hold devices of this host, all of one kind, not {device!r}")
    return own


def lacks_float64(device: Device) -> bool:
    """A TPU builds float64 from pairs of float32, with fewer digits and float32's range."""
    return bool(device.platform == "tpu")


def would_flush(device: Device, block: Block) -> bool:
    """Whether a column is so small that it matters that XLA's CPU code reads subnormals as 0."""
    if device.platform != "cpu":
        return False
    for part in jax.tree.leaves(shards.spread(block, PROBED_ROWS)):
        sizes = np.abs(part.astype(float)).max(axis=0)
        if ((sizes > 0) & (sizes < (TINY32 if part.itemsize < 8 else TINY64))).any():
            return True
    return False


@contextmanager
def float64_on(device: Device | None = None) -> Iterator[None]:
    """The CPU is the default, because small loops on an accelerator wait on kernel launches."""
    with shards.own_settings(), jax.default_device(device or _host_device()):
        yield


@cache
def _host_device() -> Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out, but this work needs true float64
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client()
        return client.local_devices()[0]


def free_bytes(device: Device) -> int:
    """For rows, beside a pass's own memory. It is 0 where the device does not say, as on a CPU."""
    stats = device.memory_stats() or {}
    free = stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0) - 2 * MOST_TEMPORARIES
    return max(0, int(KEPT_SHARE * free))


class Sender:
    """Brings one source's rows to the devices. If they all fit, they stay for later passes."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Device, ...], list[Block] | None] = {}  # None if they did not fit

    def blocks(
        self, read: Callable[[], Iterable[Block]], devices: Sequence[Device]
    ) -> Iterator[tuple[Block, bool]]:
        """Each block on the devices, and whether its memory is the source's own."""
        key = tuple(devices)
        if kept := self._kept.get(key):
            yield from ((chunk, False) for chunk in kept)
            return
        kept, room = None if key in self._kept else [], min(map(free_bytes, devices)) * len(devices)
        for block in read():
            if shards.lies_on(block, devices):
                kept = None
                yield block, True
                continue
            rows = len(devices) * chunk_height(shards.row_cells(block))
            for chunk in (each for piece in shards.on_host(block) for each in piece.pieces(rows)):
                sent = shards.send(_padded(chunk, len(devices)), devices)
                room -= sum(part.nbytes for part in jax.tree.leaves(sent))
                kept = None if kept is None or room < 0 else [*kept, sent]
                yield sent, False
        self._kept[key] = kept


def sum_blocks(
    work: Callable[..., Sums], blocks: Iterable[tuple[Block, bool]], args: Any, tiling: Tiling
) -> Iterator[Sums]:
    """Sums that together cover the blocks of a `Sender`.

    Dispatch is asynchronous, so the devices receive the next chunk while they work on the last.
    """
    running: deque[Sums] = deque()
    for block, borrowed in blocks:
        with shards.own_settings():
            running.append(sum_shards(work, block, args, tiling, shards.mesh_of(block)))
        while len(running) > (0 if borrowed else CHUNKS_AHEAD):  # a source may reuse its memory
            yield jax.device_get(running.popleft())
    yield from map(jax.device_get, running)


def _padded(block: Block, devices: int) -> Block:
    """Add rows of zero weight until each device has a power of two, so few shapes are compiled."""
    rows = len(block.X)
    extra = devices * max(LEAST_CHUNK, 2 ** ((rows - 1) // devices).bit_length()) - rows
    if not extra:
        return block
    block = block if block.weights is not None else block._replace(weights=np.ones(rows))
    return block.map(lambda part: np.pad(part, [(0, extra), (0, 0)][: part.ndim]))

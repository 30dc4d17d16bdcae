"""Sums over rows on JAX devices: where the rows lie, or streamed there from the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from gdjax.arrays import Array
from gdjax.data import shards
from gdjax.data.block import Block
from gdjax.data.shards import Device as Device
from gdjax.data.sums import Sums, add, each_sum
from gdjax.errors import DataError
from gdjax.linalg.double_double import DoubleDouble, rounded, widened

CHUNK_CELLS = 2**25  # of work space on an accelerator, and of one transfer to it
CHUNKS_AHEAD = 2  # sent to each device before the oldest is waited for
LEAST_CHUNK = 2**8  # rows
PROBED_ROWS = 64
TINY32, TINY64 = 1e-28, 1e-290  # a column's size, below which its last digits are subnormal
BUS_RATE = 10e9  # bytes a second to each GPU


def chunk_height(width: int) -> int:
    """The power of two whose rows of this width about fill a chunk."""
    return max(1, CHUNK_CELLS >> width.bit_length())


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


def worth_sending(rows: int, row_bytes: int, width: int, cores: int, devices: int) -> bool:
    """Whether the host needs longer for a pass than the bus does, and enough to repay compiling."""
    on_host = width * (3 + width / 60) * 1e-9 / cores  # seconds for each row
    return on_host > row_bytes / BUS_RATE / devices and on_host * rows > 1


@contextmanager
def float64_on(device: Device | None = None) -> Iterator[None]:
    """The CPU is the default, because small loops on an accelerator wait on kernel launches."""
    allowed = jax.config.jax_platforms  # type: ignore[attr-defined, unused-ignore]
    if device is None and "cpu" in (allowed or "cpu"):
        device = jax.local_devices(backend="cpu")[0]
    with shards.own_settings(), jax.default_device(device):
        yield


def sum_blocks(
    work: Callable[..., Sums],
    blocks: Iterable[Block],
    args: Any,
    height: int,
    devices: Sequence[Device],
) -> Iterator[Sums]:
    """Sums that together cover the blocks. Rows that lie elsewhere come in chunks.

    Dispatch is asynchronous, so the devices receive the next chunk while they work on the last.
    """

    def start(block: Block) -> Sums:
        with shards.own_settings():
            sums: Sums = sum_shards(work, block, args, height, shards.mesh_of(block))
        return sums

    running: deque[Sums] = deque()
    for block in blocks:
        if shards.lies_on(block, devices):
            yield jax.device_get(start(block))  # before a source can reuse the block's memory
            continue
        rows = len(devices) * chunk_height(shards.row_cells(block))
        for chunk in (chunk for piece in shards.on_host(block) for chunk in piece.pieces(rows)):
            running.append(start(shards.send(_padded(chunk, len(devices)), devices)))
            if len(running) > CHUNKS_AHEAD:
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


@partial(jax.jit, static_argnames=("work", "height", "mesh"))
def sum_shards(work: Callable[..., Sums], block: Block, args: Any, height: int, mesh: Mesh) -> Sums:
    """Sum on each device of a mesh from `shards`, and then across the devices."""

    def of_chunk(chunk: Block, args: Any) -> Sums:
        if mesh.shape["columns"] > 1:
            chunk = chunk._replace(X=lax.all_gather(chunk.X, "columns", axis=1, tiled=True))
        sums: Sums = jax.tree.map(jnp.asarray, work(shards.as_matrices(chunk), *args))
        return sums

    def across(value: Any) -> Any:
        if not isinstance(value, DoubleDouble):
            return lax.psum(value, "rows")
        shares = lax.all_gather(value, "rows")  # psum would round
        return sum((shares[i] for i in range(1, mesh.shape["rows"])), shares[0])

    def on_device(shard: Block, args: Any) -> Sums:
        return each_sum(across, _sum_chunks(partial(of_chunk, args=args), shard, height))

    # Without check_vma, a gradient taken inside `work` is this device's own, not yet summed.
    whole = jax.P()
    specs = (shards.layout(block), whole)
    program = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    sums: Sums = program(block, args)
    return sums


def _sum_chunks(work: Callable[..., Sums], block: Block, height: int) -> Sums:
    """One loop over chunks of rows. Its total is a double-double, so rounding does not grow."""
    rows = len(block.X)
    first = rows % height or height
    head = work(block.take(slice(first)))
    if rows == first:
        return head

    def add_chunk(total: Sums, start: Array) -> tuple[Sums, None]:
        chunk = block.map(lambda part: lax.dynamic_slice_in_dim(part, start, height))
        return add(total, work(chunk)), None

    totals, _ = lax.scan(add_chunk, each_sum(widened, head), jnp.arange(first, rows, height))
    return each_sum(
        lambda like, total: total if isinstance(like, DoubleDouble) else rounded(total),
        head,
        totals,
    )

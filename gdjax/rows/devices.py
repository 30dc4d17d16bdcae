"""Sums over rows on JAX devices: where the rows lie, or streamed there from the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gdjax.errors import DataError
from gdjax.extended import Wide
from gdjax.rows.block import Array, Block

Device: TypeAlias = Any
Sums: TypeAlias = tuple[Any, ...]  # of arrays and `Wide`s

CHUNK_CELLS = 2**25  # of float64 work space, and of one transfer


def add(a: Sums, b: Sums) -> Sums:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def chunk_height(width: int) -> int:
    """The power of two whose rows of this width about fill a chunk."""
    return max(1, CHUNK_CELLS >> width.bit_length())


def named(device: str | Device | Sequence[Device]) -> list[Device]:
    """The devices meant by the option `device`. An empty list means the host, through NumPy."""
    if isinstance(device, str):
        try:
            return [] if device == "cpu" else list(jax.local_devices(backend=device))
        except RuntimeError as error:
            raise DataError(f"device {device!r} is not available: {error}") from None
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(each, jax.Device) for each in devices):
        raise DataError(f"device must be 'cpu', 'gpu', 'tpu' or JAX devices, not {device!r}")
    return devices


@contextmanager
def float64_on(device: Device | None = None) -> Iterator[None]:
    """The CPU is the default, because small loops on an accelerator wait on kernel launches."""
    if device is None and "cpu" in (jax.config.jax_platforms or "cpu"):
        device = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(device), jax.set_mesh(None):
        yield


def _by_rows(devices: Sequence[Device]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec("rows"))


def local_rows(block: Block) -> Block:
    """This process's rows of a block whose X is a JAX array, each part lying with its rows of X."""
    X = block.X
    if X.sharding.shard_shape(X.shape)[1] != X.shape[1]:  # split by columns
        everywhere = sorted(X.devices(), key=lambda device: device.id)
        X = jax.device_put(X, _by_rows(everywhere[: np.gcd(len(X), len(everywhere))]))
    shards = [shard for shard in X.addressable_shards if shard.replica_id == 0]
    shards.sort(key=lambda shard: shard.index[0].start or 0)
    if not shards:
        return Block(np.empty((0, X.shape[1])), np.empty((0, block.y.shape[1])))

    def place(part: Array) -> Array:
        held = {
            (each.device, each.index[0].indices(len(X))): each.data
            for each in getattr(part, "addressable_shards", [])
            if each.data.shape[1:] == part.shape[1:]
        }
        pieces = [
            held[key]
            if (key := (shard.device, shard.index[0].indices(len(X)))) in held
            else jax.device_put(np.asarray(part)[shard.index[0]], shard.device)
            for shard in shards
        ]
        shape = (sum(map(len, pieces)), *part.shape[1:])
        sharding = _by_rows([shard.device for shard in shards])
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

    return Block(*(None if part is None else place(part) for part in (X, *block[1:])))


def sum_rows(work: Callable[..., Sums], block: Block, args: Any, height: int) -> Sums:
    """Sum `work` over a block in chunks of `height` rows, in one loop that copies no rows."""
    rows = len(block.X)
    if rows <= height:
        return work(block, *args)
    first = rows % height or height

    def add_chunk(total: Sums, start: jax.Array) -> tuple[Sums, None]:
        chunk = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, height), block)
        return add(total, work(chunk, *args)), None

    head = work(block.take(slice(first)), *args)
    return lax.scan(add_chunk, head, jnp.arange(first, rows, height))[0]


@partial(jax.jit, static_argnames=("work", "height", "mesh"))
def sum_shards(work: Callable[..., Sums], block: Block, args: Any, height: int, mesh: Mesh) -> Sums:
    """Sum on each device, and then across the devices."""

    def across(value: Any) -> Any:
        if not isinstance(value, Wide):
            return lax.psum(value, "rows")
        shares = lax.all_gather(value, "rows")  # psum would round
        return sum((shares[i] for i in range(1, mesh.size)), shares[0])

    def on_device(shard: Block, args: Any) -> Sums:
        return tuple(map(across, sum_rows(work, shard, args, height)))

    # Without check_vma, a gradient taken inside `work` is this device's own, not yet summed.
    specs = (PartitionSpec("rows"), PartitionSpec())
    program = jax.shard_map(
        on_device, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    sums: Sums = program(block, args)
    return sums


def sum_in_place(work: Callable[..., Sums], block: Block, args: Any, height: int) -> Sums:
    """Sum over a block from `local_rows`."""
    with jax.enable_x64(True), jax.set_mesh(None):
        sums: Sums = jax.device_get(sum_shards(work, block, args, height, block.X.sharding.mesh))
    return sums


_sum_chunk = jax.jit(sum_rows, static_argnames=("work", "height"))


def sum_streamed(
    work: Callable[..., Sums], blocks: Iterable[Block], args: Any, height: int, on: list[Device]
) -> Iterator[Sums]:
    """Deal host blocks to the devices in turn, and yield their sums in order.

    Dispatch is asynchronous, so each device receives its next chunk while it works on the last.
    """
    with jax.enable_x64(True):
        turns = cycle([(device, jax.device_put(args, device)) for device in on])
    running: deque[Sums] = deque()
    for block in blocks:
        for chunk in block.pieces(chunk_height(block.X.shape[1])):
            device, placed_args = next(turns)
            with jax.enable_x64(True), jax.set_mesh(None):
                placed = jax.device_put(_padded(chunk), device)
                running.append(_sum_chunk(work, placed, placed_args, height))
            if len(running) > 2 * len(on):
                yield jax.device_get(running.popleft())
    yield from map(jax.device_get, running)


def _padded(block: Block) -> Block:
    """Add rows of zero weight up to a power of two, so that few shapes are ever compiled."""
    rows = len(block.X)
    extra = 2 ** (rows - 1).bit_length() - rows
    if not extra:
        return block
    block = block if block.weights is not None else block._replace(weights=np.ones(rows))
    padded: Block = jax.tree.map(
        lambda part: np.pad(part, [(0, extra)] + [(0, 0)] * (part.ndim - 1)), block
    )
    return padded

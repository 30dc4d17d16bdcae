"""Blocks of JAX arrays: taking them as they lie, and moving rows to and from the host.

A block on devices lies on a mesh of this host's devices with the axes "rows" and "columns", and
only X is split by columns. Its X and y may have one dimension, since a reshape would copy them.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike, NDArray

from gdjax.arrays import Array
from gdjax.data.block import Block
from gdjax.data.compact import Compact
from gdjax.errors import DataError, refuse_fork

AXES = ("rows", "columns")
FETCH_CELLS = 2**23  # brought to the host at a time
PINNED = "pinned_host"
TRACED = (
    "gdjax cannot fit or predict inside jit, vmap or grad: use gdjax.solve or gdjax.descend there"
)

Device: TypeAlias = Any  # JAX gives it no type


@contextmanager
def own_settings() -> Iterator[None]:
    """Float64, no active mesh and none of JAX's guards, whatever the caller has set.

    gdjax mixes types and moves arrays on purpose, and itself looks for what is not finite.
    """
    refuse_fork()
    try:
        no_mesh = jax.set_mesh(None)
    except ValueError:  # it refuses to run under a transformation
        raise DataError(TRACED) from None
    with (
        no_mesh,
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def as_matrices(block: Block) -> Block:
    X, y = (part[:, None] if part.ndim == 1 else part for part in block[:2])
    return block._replace(X=X, y=y)


def widths(block: Block) -> tuple[int, int]:
    """The numbers of columns of X and of y."""
    return prod(block.X.shape[1:]), prod(block.y.shape[1:])


def row_cells(block: Block) -> int:
    """The values that are stored for each row."""
    inputs, targets = widths(block)
    return (block.X.stored if isinstance(block.X, Compact) else inputs) + targets


def lies_on(block: Block, devices: Collection[Device]) -> bool:
    return isinstance(block.X, jax.Array) and block.X.devices() <= set(devices)


def mesh_of(block: Block) -> Mesh:
    mesh: Mesh = jax.tree.leaves(block.X)[0].sharding.mesh
    return mesh


def layout(block: Block) -> Block:
    """How each part is split over the mesh."""
    return Block._make(
        [P(*AXES[: block.X.ndim]), *block._replace(X=None).map(lambda _: P("rows"))[1:]]
    )


def send(block: Block, devices: Sequence[Device]) -> Block:
    """Start to copy host rows to the devices, an equal share to each."""
    mesh = Mesh(np.array(devices)[:, None], AXES)
    shardings = layout(block).map(partial(NamedSharding, mesh))
    with own_settings():
        block = block.map(_sendable)
        if pins(devices[0]):
            pinned = shardings.map(lambda sharding: sharding.with_memory_kind(PINNED))
            block = jax.device_put(block, pinned)
        sent: Block = jax.device_put(block, shardings)
    return sent


def pins(device: Device) -> bool:
    """Whether rows go by way of page-locked memory, which a card reads while it computes."""
    kinds = (memory.kind for memory in device.addressable_memories())
    return is_accelerator(device) and PINNED in kinds


def is_accelerator(device: Device) -> bool:
    return bool(device.platform != "cpu")


def _sendable(part: Array) -> Array:
    """JAX has no long double, and no foreign byte order."""
    return part if part.dtype.isnative and part.itemsize <= 8 else part.astype(float)


def whole(part: ArrayLike) -> NDArray[Any]:
    """All of an array as NumPy. Every host must ask, if it is spread over several."""
    if isinstance(part, jax.Array) and not (part.is_fully_addressable or part.is_fully_replicated):
        from jax.experimental.multihost_utils import process_allgather

        with own_settings():
            part = process_allgather(part, tiled=True)
    return np.asarray(jax.device_get(part) if isinstance(part, jax.Array) else part)


def own_rows(block: Block, exclusive: bool) -> Block:
    """This host's rows, where X is a JAX array. X stays where it is, and the rest joins it.

    With `exclusive`, rows that several hosts hold belong to only one of them.
    """
    X = block.X
    assert isinstance(X, jax.Array)
    block = Block._make([X, *(_beside(part, X) for part in block[1:])])
    held = (shard for shard in X.addressable_shards if not (exclusive and shard.replica_id))
    tiles = {_bounds(shard.index, X.shape): shard for shard in held}
    if not tiles:
        return as_matrices(block.map(lambda part: np.empty((0, *part.shape[1:]), part.dtype)))
    across = prod(X.shape[1:]) // prod(X.sharding.shard_shape(X.shape)[1:])
    if len(tiles) != across * len({bounds[0] for bounds in tiles}):
        raise DataError("the columns of X are split among hosts: shard X by rows")
    shards = [tiles[bounds] for bounds in sorted(tiles)]
    mesh = Mesh(np.array([shard.device for shard in shards]).reshape(-1, across), AXES)

    def assemble(part: Array, spec: P) -> jax.Array:
        if isinstance(part, jax.Array):
            on = {shard.device: shard.data for shard in part.addressable_shards}
            pieces = [on[shard.device] for shard in shards]
        else:
            pieces = [jax.device_put(_sendable(part[s.index[0]]), s.device) for s in shards]
        shape = (len(pieces[0]) * mesh.shape["rows"], *part.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), pieces)

    with own_settings():
        placed: Block = jax.tree.map(assemble, block, layout(block))
    return placed


def _beside(part: Array | None, X: jax.Array) -> Array | None:
    """As it is if every device, on any host, has the same whole rows of it as of X; else NumPy."""
    if not isinstance(part, jax.Array):
        return part
    at = part.sharding.devices_indices_map(part.shape)
    aligned = all(
        device in at and _bounds(at[device], part.shape) == _bounds(index[:1], part.shape)
        for device, index in X.sharding.devices_indices_map(X.shape).items()
    )
    return part if aligned else whole(part)


def _bounds(index: Sequence[slice], shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
    slices = (*index, *[slice(None)] * (len(shape) - len(index)))
    return tuple(along.indices(size)[:2] for along, size in zip(slices, shape, strict=True))


def beside_rows(part: NDArray[Any], block: Block) -> jax.Array:
    """One value for each row of a block on devices, sent to where that row lies."""
    with own_settings():
        sent: jax.Array = jax.device_put(part, NamedSharding(mesh_of(block), P("rows")))
    return sent


def thinned(block: Block, stride: int) -> Block:
    """Every so many of each device's rows, where they lie."""
    with own_settings():
        found: Block = _thinned(block, stride, mesh_of(block))
    return found


@partial(jax.jit, static_argnames=("stride", "mesh"))
def _thinned(block: Block, stride: int, mesh: Mesh) -> Any:
    take, specs = partial(Block.take, rows=slice(None, None, stride)), layout(block)
    return jax.shard_map(take, mesh=mesh, in_specs=(specs,), out_specs=specs)(block)


def mapped(
    work: Callable[..., jax.Array], X: jax.Array, args: Any, height: int
) -> Iterator[NDArray[Any]]:
    """work(rows, *args) in row order, on the devices that hold whole rows of X."""
    for shard in sorted(X.addressable_shards, key=lambda shard: _bounds(shard.index, X.shape)):
        count = min(height, rows := len(shard.data))
        for start in range(0, rows, count):
            first = min(start, rows - count)  # the last chunk overlaps, so one shape is compiled
            with own_settings():
                found = np.asarray(_on_rows(work, shard.data, first, count, args))
            yield found[start - first :]


@partial(jax.jit, static_argnames=("work", "count"))
def _on_rows(work: Callable[..., jax.Array], X: jax.Array, at: int, count: int, args: Any) -> Any:
    return work(jax.lax.dynamic_slice_in_dim(X, at, count).reshape(count, -1), *args)


def on_host(block: Block) -> Iterator[Block]:
    """The rows in order as NumPy, never many at once from devices."""
    if not isinstance(block.X, jax.Array):
        return iter([block])
    height = max(1, FETCH_CELLS // row_cells(block))
    return (fetch(block, slice(at, at + height)) for at in range(0, len(block.X), height))


def spread(block: Block, count: float) -> Block:
    """About `count` rows as NumPy. An odd stride avoids falling in step with alternating data."""
    return fetch(block, slice(None, None, int(len(block.X) / count) | 1))


def fetch(block: Block, rows: slice) -> Block:
    """Some rows as NumPy. Only those leave their devices."""
    if not isinstance(block.X, jax.Array):
        return block.take(rows)
    wanted = range(len(block.X))[rows]

    def of_part(part: Array) -> Array:
        if not isinstance(part, jax.Array):
            return part[rows]
        found = np.empty((len(wanted), *part.shape[1:]), part.dtype)
        for shard in part.addressable_shards:
            ends = _bounds(shard.index, part.shape)[0]
            low, high = (bisect_left(wanted, end) for end in ends)
            if low < high and not shard.replica_id:
                taken = _take(shard.data, wanted[low] - ends[0], wanted.step, high - low)
                found[low:high, *shard.index[1:]] = taken
        return found

    with own_settings():
        return as_matrices(block.map(of_part))


@partial(jax.jit, static_argnames="count")
def _take(part: jax.Array, start: int, step: int, count: int) -> jax.Array:
    return part[start + step * jnp.arange(count)]

"""Sums over the rows of traced arrays: a block at a time, and on each device where they lie."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from gdjax.arrays import Tree
from gdjax.data.block import Block
from gdjax.data.sums import Sums

CPU_CELLS = 2**17  # of work space, which then stays in a core's cache
ACCELERATOR_CELLS = 2**24  # enough to hide the launch of a kernel
LEAST_HEIGHT = 2**10  # enough rows to keep a matrix product busy


def sum_rows(work: Callable[..., Sums], rows: Block, width: int, *args: Tree) -> Sums:
    """Σ work(block, new, *args) over blocks of rows, with `width` cells of work space for each row.

    All blocks have one shape, so they may overlap: `new` (b,) then marks the rows to count.
    """
    sharding = jax.typeof(rows.X).sharding
    mesh = sharding.mesh
    axes = sharding.spec[0] if mesh.explicit_axes else mesh.auto_axes
    if not axes or (not mesh.explicit_axes and len(rows.X) % mesh.size):
        whole: Sums = _sum(work, width, rows, args)
        return whole

    def on_device(shard: Block, args: Tree) -> Tree:
        return lax.psum(_sum(work, width, shard, args), axes)

    specs = jax.P(axes), jax.P()
    if mesh.explicit_axes:
        rows = jax.reshard(rows, jax.NamedSharding(mesh, specs[0]))
        args = jax.reshard(args, jax.NamedSharding(mesh, specs[1]))
    # Without check_vma, a gradient taken inside `work` is this device's own, not yet summed.
    sharded = jax.shard_map(
        on_device, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False
    )
    sums: Sums = sharded(rows, args)
    return sums


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _cells() -> int:
    return ACCELERATOR_CELLS if on_accelerator() else CPU_CELLS


def _height(rows: Block, width: int) -> int:
    return min(len(rows.X), max(LEAST_HEIGHT, _cells() >> width.bit_length() - 1))


def _in_blocks(
    work: Callable[..., Tree], width: int, rows: Block, args: Tree, scanned: Block
) -> Tree:
    """One loop. Slicing a part copies nothing, but a derivative in it is cheap only if scanned."""
    m = len(rows.X)
    count = math.ceil(m / _height(rows, width))
    # On an accelerator, XLA would copy a block to pad it, unless its height is a power of two.
    height = _height(rows, width) if on_accelerator() else math.ceil(m / count)
    if count == 1:
        return work(rows, None, *args)

    def stacked(part: jax.Array, scan: bool) -> jax.Array | None:
        if not scan:
            return None
        whole = jnp.concatenate([part[: (count - 1) * height], part[m - height :]])
        return whole.reshape(count, height, *part.shape[1:])

    @partial(jax.checkpoint, prevent_cse=False)
    def of_block(start: jax.Array, given: Block) -> Tree:
        first = jnp.minimum(start, m - height)  # the last block overlaps the one before it

        def piece(part: jax.Array, own: jax.Array | None) -> jax.Array:
            return lax.dynamic_slice_in_dim(part, first, height) if own is None else own

        new = jnp.arange(height) >= start - first if m % height else None
        return work(jax.tree.map(piece, rows, given), new, *args)

    def add_block(total: Tree, each: tuple[jax.Array, Block]) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, of_block(*each)), None

    blocks: Tree = np.arange(0, m, height), jax.tree.map(stacked, rows, scanned)
    shapes = jax.eval_shape(of_block, *jax.tree.map(lambda part: part[0], blocks))
    return lax.scan(add_block, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum(work: Callable[..., Sums], width: int, rows: Block, args: Tree) -> Sums:
    """Under `vmap`, only as many members of the batch are taken at once as fill a block."""

    def of_member(rows: Block, args: Tree) -> Tree:
        return _in_blocks(work, width, rows, args, jax.tree.map(lambda _: False, rows))

    def of_batch(size: int, batched: Tree, *inputs: Tree) -> tuple[Tree, Tree]:
        leaves, structure = jax.tree.flatten(inputs)
        flags = jax.tree.leaves(batched)
        group = min(size, max(1, _cells() // (width * _height(rows, width))))
        of_group = jax.vmap(
            of_member, tuple(jax.tree.map(lambda flag: 0 if flag else None, batched))
        )

        def sums_from(start: ArrayLike) -> Tree:
            """As with rows, the last group overlaps the one before it."""
            parts = [
                lax.dynamic_slice_in_dim(leaf, start, group) if flag else leaf
                for leaf, flag in zip(leaves, flags, strict=True)
            ]
            return of_group(*jax.tree.unflatten(structure, parts))

        def fill(sums: Tree, start: jax.Array) -> tuple[Tree, None]:
            put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, sums, sums_from(start)), None

        shapes = jax.eval_shape(sums_from, 0)
        sums = jax.tree.map(lambda each: jnp.zeros((size, *each.shape[1:]), each.dtype), shapes)
        sums = lax.scan(fill, sums, jnp.arange(0, size, group))[0]
        return sums, jax.tree.map(lambda _: True, sums)

    summed = jax.custom_batching.custom_vmap(of_member)
    summed.def_vmap(of_batch)
    sums: Sums = summed(rows, args)
    return sums


@partial(_sum.defjvp, symbolic_zeros=True)
def _(work: Callable[..., Tree], width: int, primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}
    scanned = jax.tree.map(lambda tangent: type(tangent) is not SymbolicZero, tangents[0])

    def summed(moved: dict[int, jax.Array]) -> Tree:
        rows, args = jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(leaves)])
        sums = _in_blocks(work, width, rows, args, scanned)
        # Under vmap this must agree with `of_batch`, where every sum is batched if any input is.
        never = jnp.stack([jnp.any(x[(slice(1),) * x.ndim]) for x in leaves]).sum() < 0
        return jax.tree.map(lambda total: jnp.where(never, 0, total), sums)

    values, changes = jax.jvp(summed, ({i: leaves[i] for i in moving},), (moving,))
    return values, changes

"""One pass as a JAX program: the work on tiles of rows, summed on each device and across them."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from gdjax.arrays import Array, Tree
from gdjax.data import shards
from gdjax.data.block import Block
from gdjax.data.sums import Sums, add, each_sum
from gdjax.linalg.double_double import DoubleDouble, Precise, rounded, total_along, widened
from gdjax.linalg.fusion import fused

MOST_TEMPORARIES = 2**30  # bytes on an accelerator
TALLER = 4  # times, that tiles may grow so that their sums fit
SPARE_TILES = 16  # may be left over from the chunks, to be summed with the last rows

# Tuning tries each product on copies of its operands, which here would be all of X.
AT_ONCE: dict[str, Any] = {"xla_gpu_autotune_level": 0}
if jax.__version_info__[:2] == (0, 11):  # it is always on from 0.12, which refuses the option
    AT_ONCE["xla_gpu_experimental_gemm_fusion_v2"] = True


class Tiling(NamedTuple):
    """The work sees one tile. A chunk of tiles is one batch, and a loop runs over the chunks."""

    height: int  # rows in a tile
    tiles: int = 1  # in a chunk
    fuses: bool = False  # see `linalg.fusion`
    # Whether to try all the tiles as one chunk. Only outside a loop does XLA cast and shift X
    # within a matrix product, and so write no copy of it.
    at_once: bool = False


def sum_shards(
    work: Callable[..., Sums], block: Block, args: Tree, tiling: Tiling, mesh: Mesh
) -> Sums:
    """Σ work(tile, *args), for a block on a mesh from `shards`. It returns before it is done."""
    args = jax.tree.map(np.asarray, args)  # so that they belong to no device
    sums: Sums = compiled(work, block, args, tiling, mesh)(block, args)
    return sums


def compiled(work: Callable[..., Any], block: Block, args: Tree, tiling: Tiling, mesh: Mesh) -> Any:
    """The program that `sum_shards` runs. Shapes with shardings may stand for the arrays."""
    leaves, structure = jax.tree.flatten((block, args))
    shapes = (
        jax.ShapeDtypeStruct(
            jnp.shape(a), jnp.result_type(a), sharding=getattr(a, "sharding", None)
        )
        for a in leaves
    )
    return _compiled(work, structure, tuple(shapes), tiling, mesh)


@lru_cache(maxsize=256)
def _compiled(
    work: Callable[..., Any], structure: Any, shapes: Tree, tiling: Tiling, mesh: Mesh
) -> Any:
    """Fusion is fragile, so chunks shrink until the compiler's own count of memory allows them."""
    block, args = jax.tree.unflatten(structure, shapes)

    def attempt(tiling: Tiling, options: dict[str, Any] | None = None) -> tuple[Any, int]:
        done: Any = traced.lower(work, block, args, tiling, mesh).compile(options)
        return done, done.memory_analysis().temp_size_in_bytes

    for height in (tiling.height, TALLER * tiling.height) if tiling.at_once else ():
        try:
            program, temporaries = attempt(Tiling(height, len(block.y), fuses=True), AT_ONCE)
        except jax.errors.JaxRuntimeError:  # this compiler may not know the options
            break
        if temporaries < MOST_TEMPORARIES:
            return program
        if temporaries > TALLER * MOST_TEMPORARIES:
            break
    while True:
        program, temporaries = attempt(tiling)
        if temporaries < MOST_TEMPORARIES or tiling.tiles == 1:
            return program
        halvings = (temporaries // MOST_TEMPORARIES).bit_length()
        tiling = tiling._replace(tiles=max(1, tiling.tiles >> halvings))


@partial(jax.jit, static_argnames=("work", "tiling", "mesh"))
def traced(work: Callable[..., Sums], block: Block, args: Tree, tiling: Tiling, mesh: Mesh) -> Sums:
    def of_tile(tile: Block, args: Tree) -> Sums:
        if mesh.shape["columns"] > 1:
            tile = tile._replace(X=lax.all_gather(tile.X, "columns", axis=1, tiled=True))
        with fused(tiling.fuses):
            sums: Sums = jax.tree.map(jnp.asarray, work(shards.as_matrices(tile), *args))
        return sums

    def across(value: Any) -> Any:
        if not isinstance(value, DoubleDouble):
            return lax.psum(value, "rows")
        return _total(lax.all_gather(value, "rows"))  # psum would round

    def on_device(shard: Block, args: Tree) -> Sums:
        sums: Sums = _sum_tiles(jax.jit(partial(of_tile, args=args)), shard, tiling)
        return each_sum(across, sums)

    # Without check_vma, a gradient taken inside `work` is this device's own, not yet summed.
    whole = jax.P()
    specs = (shards.layout(block), whole)
    program = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    sums: Sums = program(block, args)
    return sums


def _total(shares: Precise) -> Precise:
    return total_along(shares, 0) if isinstance(shares, DoubleDouble) else shares.sum(axis=0)


def _sum_tiles(work: Callable[[Block], Tree], block: Block, tiling: Tiling) -> Tree:
    """Equal chunks, and then the last rows. As a double-double, no total drifts."""
    rows, height = len(block.y), tiling.height
    if rows <= height:
        return work(block)
    # Of the sizes of chunk that are nearly as good, the first that leaves few tiles over.
    most = min(tiling.tiles, rows // height)
    tiles = min(range(most, most // 2, -1), key=lambda n: max(rows // height % n, SPARE_TILES))
    span = tiles * height
    end = rows - rows % span

    def of_chunk(chunk: Block) -> Tree:
        if tiles == 1:
            return work(chunk)
        stacked = chunk.map(lambda part: part.reshape(tiles, height, *part.shape[1:]))
        # The barrier keeps XLA from merging the sums within tiles with those across them.
        return each_sum(_total, lax.optimization_barrier(jax.vmap(work)(stacked)))

    def add_chunk(total: Tree, start: Array) -> tuple[Tree, None]:
        chunk = block.map(lambda part: lax.dynamic_slice_in_dim(part, start, span))
        return add(total, of_chunk(chunk)), None

    like = jax.eval_shape(lambda block: work(block.take(slice(height))), block)
    if end == span:
        totals = each_sum(widened, of_chunk(block.take(slice(end))))
    else:
        zeros = each_sum(widened, jax.tree.map(jnp.zeros_like, like))
        totals, _ = lax.scan(add_chunk, zeros, jnp.arange(0, end, span))
    if end < rows:
        totals = add(totals, work(lax.optimization_barrier(block.take(slice(end, None)))))
    return each_sum(
        lambda like, total: total if isinstance(like, DoubleDouble) else rounded(total),
        like,
        totals,
    )

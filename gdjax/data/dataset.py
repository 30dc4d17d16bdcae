"""The one way to pass over rows: on threads, devices and hosts alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from itertools import chain
from typing import Any, TypeVar

import jax
import numpy as np

from gdjax.arrays import EPS, Array, Tree
from gdjax.core.losses import Loss
from gdjax.data import devices as on_device
from gdjax.data import known_answer, rates, shards
from gdjax.data.block import Block, Source, joined
from gdjax.data.compact import Sparse
from gdjax.data.cores import cores, single_threaded_blas
from gdjax.data.devices import Device
from gdjax.data.hosts import Gather, alone
from gdjax.data.program import Tiling
from gdjax.data.sums import Sums, add, pairwise
from gdjax.data.threads import in_rounds, in_threads, keep_heap
from gdjax.errors import DataError, claim_jax
from gdjax.linalg.double_double import MOST_TERMS

Result = TypeVar("Result")

BLOCK_CELLS = 2**18  # work space that stays in a core's cache
FEW_CELLS = 2**11  # BLAS gives so little work one thread by itself
TASK_CELLS = 2**20  # enough work to hide the cost of handing it to a thread
HEIGHTS = (2**11, 2**16)  # enough rows to keep BLAS busy; few enough to sum accurately
MOST_CELLS = 2**24  # however few rows that leaves in a block
OUTPUT_SHARE = 4  # a block has at least this many cells for each cell of its sums
FEW_PRODUCTS = 2**32  # in a pass, that any machine is done with before its rates could be measured
THINNED_CELLS, LEAST_STRIDE = 2**25, 7
ROW_COPIES = 8  # that a precise product may hold at once
TPU_ROUNDOFF = 2.0**-44  # a pair of float32 holds 48 bits, and its arithmetic loses a few


@dataclass(frozen=True)
class Dataset:
    """Passes over this host's rows, joined with those of the other hosts."""

    source: Source
    width: int  # cells of work space for each row
    devices: Sequence[Device] | None = None  # None leaves rows where they lie; [] is the host
    gather: Gather = alone
    output: int = 0  # cells in the sums of a block, if they are so many that blocks should be tall

    @cached_property
    def _opened(self) -> list[Iterator[Block]]:
        return [self.source.read()]

    @cached_property
    def first(self) -> Block | None:
        """The first block. Looking at it does not cost a pass, because the next one goes on."""
        block = next(self._opened[0], None)
        self._opened[0] = chain([] if block is None else [block], self._opened[0])
        return block

    def read(self) -> Iterator[Block]:
        """This host's rows, as NumPy blocks."""
        return chain.from_iterable(map(shards.on_host, self.blocks()))

    def blocks(self) -> Iterator[Block]:
        """This host's blocks, wherever they lie."""
        if self.first is None:
            return iter(())
        return self._opened.pop() if self._opened else self.source.read()

    @cached_property
    def placement(self) -> list[Device]:
        """The devices that do the work. None of them means the host, through NumPy."""
        if self.first is None:
            return list(self.devices or [])
        chosen = self._choose(self.first, self.devices)
        if chosen and on_device.would_flush(chosen[0], self.first):
            return []
        known_answer.check(chosen)
        return chosen

    def _choose(self, first: Block, asked: Sequence[Device] | None) -> list[Device]:
        claim_jax()
        if isinstance(first.X, Sparse):
            return []
        if isinstance(first.X, jax.Array) and (asked is None or shards.lies_on(first, asked)):
            return list(shards.mesh_of(first).devices.flat)
        if asked is not None or jax.default_backend() != "gpu":
            return list(asked or [])
        gpus = jax.local_devices()
        row_bytes = sum(part.nbytes for part in jax.tree.leaves(first.take(slice(1))))
        if len(first.X) * self.width**2 < FEW_PRODUCTS:
            return []
        return (
            gpus if rates.worth_sending(len(first.X), row_bytes, self.width, cores(), gpus) else []
        )

    @cached_property
    def _sender(self) -> on_device.Sender:
        return on_device.Sender()

    @property
    def in_place(self) -> Block | None:
        """All the rows, if they are one array on devices with true float64 that work on them."""
        first, whole = self.first, self.gather is alone and not self.source.calls_user
        if not (whole and first and isinstance(first.X, jax.Array)):
            return None
        return first if shards.lies_on(first, self.exact.placement) else None

    @property
    def device(self) -> str:
        count = len(self.placement)
        kind = self.placement[0].device_kind if count else "cpu"
        return f"{count} × {kind}" if count > 1 else kind

    @cached_property
    def roundoff(self) -> float:
        """The relative error of one operation, on the least exact device of any host."""
        emulated = any(map(on_device.lacks_float64, self.placement))
        return TPU_ROUNDOFF if any(self.gather(emulated, "roundoff")) else EPS

    @cached_property
    def slow_float64(self) -> bool:
        """Whether the products of a pass are so many, and so slow, that float32 is worth a try."""
        many = self.rows_at_hand * self.width**2 >= FEW_PRODUCTS and self.roundoff == EPS
        gpus = filter(on_device.is_gpu, self.placement[:1])
        return many and any(self.gather(any(map(rates.has_slow_float64, gpus)), "slow float64"))

    @property
    def exact(self) -> "Dataset":
        """The same passes, on hardware with true float64."""
        return self if self.roundoff == EPS else self._on_host

    @cached_property
    def _on_host(self) -> "Dataset":
        return replace(self, devices=[])

    @cached_property
    def rows_at_hand(self) -> int:
        """In the hosts' first blocks, which for arrays hold all the rows."""
        count: int = sum(self.gather(0 if self.first is None else len(self.first.X), "at hand"))
        return count

    def sample(self, size: int) -> Block:
        """About `size` rows spread over the hosts' first blocks, the same on every host."""
        first, rows = self.first, self.rows_at_hand
        if not rows:
            left_out = self.source.left_out.missing + self.source.left_out.unseen
            why = f": all {left_out} were left out" if left_out else ""
            raise DataError(f"there are no rows{why}")
        if first is not None:
            first = shards.spread(first, size * (len(first.X) / rows))
        shares = [share for share in self.gather(first, "sample") if share is not None]
        if len(shares) > 1:
            _check_shares(shares)
        return joined(shares)

    def of(self, block: Block) -> "Dataset":
        """Passes over only these host rows, such as a sample."""
        return Dataset(replace(self.source, read=lambda: iter([block])), self.width, devices=[])

    def holding(self, block: Block) -> "Dataset":
        """The same passes, over only this block."""
        return replace(self, source=replace(self.source, read=lambda: iter([block])))

    def thinned(self) -> "Dataset | None":
        """A large sample that stays on the accelerators, if the rows there are many times more."""
        if not (block := self.in_place) or not shards.is_accelerator(self.placement[0]):
            return None
        if (stride := len(block.X) * self.width // THINNED_CELLS | 1) < LEAST_STRIDE:
            return None
        return self.holding(shards.thinned(block, stride))

    def changed(self, change: Callable[[Iterator[Block]], Iterable[Block]]) -> "Dataset":
        """Passes over what `change` makes of this host's blocks."""
        source = replace(self.source, read=lambda: iter(change(self.read())))
        return replace(self, source=source)

    def resized(self, width: int, output: int = 0) -> "Dataset":
        """For other work on the same rows. A pass that has been begun goes on."""
        other = replace(self, width=width, output=output)
        kept = ("_opened", "first", "rows_at_hand", "_sender")
        vars(other).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return other

    def reduce(
        self,
        work: Callable[..., Sums],
        *args: Any,
        cells: int = BLOCK_CELLS,
        at_once: Any = False,
        most_rows: Any = None,
        **static: Any,
    ) -> Sums:
        """Σ work(block, *args, **static) over all blocks of all hosts, as NumPy arrays.

        `work` returns a pytree of arrays and double-doubles. It must run in NumPy and under jit,
        where `args` are traced, and must add nothing for a row of zero weight. On the host, a
        block has about `cells` values. On an accelerator it is a tile of at most `most_rows`, and
        `at_once` is as in `Tiling`.
        """
        bound, precise = _bound(work, **static), bool(static.get("slices"))
        height = min(self._height(cells // 2), MOST_TERMS) if precise else self._height(cells)
        if self.placement:
            tiling = Tiling(height)
            if shards.is_accelerator(device := self.placement[0]):
                most_rows = MOST_TERMS if precise else most_rows
                tiling = on_device.tiling(device, self.width, self.output, most_rows, at_once)
            blocks = self._sender.blocks(self.blocks, self.placement)
            sums = on_device.sum_blocks(bound, blocks, args, tiling)
        else:
            sums = self._on_threads(
                lambda pieces: reduce(add, (bound(piece, *args) for piece in pieces)),
                height,
                rounds=self.source.calls_user,
            )
        losses = [each for each in args if isinstance(each, Loss)]  # no leaf names them
        total: Sums = self.total(sums, (args, repr((static, losses))))
        return total

    def of_each_row(self, work: Callable[..., Any], *args: Any, **static: Any) -> Iterator[Array]:
        """work(X, *args, **static) for chunks of the rows `in_place`. Only results leave them."""
        height = max(1, on_device.WORK_CELLS // ROW_COPIES // self.width)
        assert self.first is not None
        return shards.mapped(_bound(work, **static), self.first.X, args, height)

    def total(self, sums: Iterable[Sums], about: Tree = None) -> Sums:
        """Of every host's sums. `about` is what the hosts must agree on."""
        with single_threaded_blas():
            own = pairwise(sums)
        shares: list[Sums | None] = self.gather(own, about)
        return reduce(add, (share for share in shares if share is not None))

    def scan(self, work: Callable[[Block], Result], cells: int = BLOCK_CELLS) -> Iterator[Result]:
        """work(block) for each of this host's blocks in order, computed on the host."""
        height = self._height(cells)
        lists = self._on_threads(lambda pieces: list(map(work, pieces)), height, rounds=True)
        return chain.from_iterable(lists)

    def _height(self, cells: int) -> int:
        bits = self.width.bit_length() - 1
        usual = min(max(cells >> bits, HEIGHTS[0]), HEIGHTS[1], max(1, MOST_CELLS >> bits))
        return max(usual, OUTPUT_SHARE * self.output >> bits)

    def _on_threads(
        self,
        task: Callable[[Iterable[Block]], Result],
        height: int,
        rounds: bool,
    ) -> Iterator[Result]:
        def run(rows: Block) -> Result:
            # Some builds of BLAS have a limit for each thread. Callers look for what is not finite.
            large = len(rows.X) * self.width > FEW_CELLS
            with single_threaded_blas() if large else nullcontext(), np.errstate(all="ignore"):
                return task(rows.pieces(height))

        keep_heap()
        span = height * max(1, round(TASK_CELLS / height / self.width))
        tasks = (rows for block in self.read() for rows in block.pieces(span))
        return in_rounds(run, tasks) if rounds else in_threads(run, tasks)


@lru_cache(maxsize=64)
def _bound(work: Callable[..., Sums], **static: Any) -> Callable[..., Sums]:
    """One object for each set of options, so that `jax.jit` recognises it."""
    return partial(work, **static)


def _check_shares(shares: Sequence[Block]) -> None:
    if len({share.weights is None for share in shares}) > 1:
        raise DataError("only some of the hosts have weights")
    if len({b"".join(part.tobytes() for part in jax.tree.leaves(s[:2])) for s in shares}) == 1:
        raise DataError(
            "every host has the same rows, which would count more than once: give each host its "
            "own, or pass device=jax.local_devices()[0] for a fit on one host"
        )

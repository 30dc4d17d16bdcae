"""Arrays, and functions that yield batches of them, as rows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.errors import DataError
from gdjax.extended import EPS
from gdjax.rows.block import Array, Block, Column, Rows, joined
from gdjax.rows.devices import local_rows
from gdjax.rows.hosts import Gather

BATCH_CELLS = 2**20


def as_numbers(values: Any, name: str) -> Array:
    """A real array, not copied if it already is one."""
    if np.ma.isMaskedArray(values):
        values = values.astype(float).filled(np.nan)
    if hasattr(values, "toarray"):
        raise DataError(f"{name} is sparse: pass {name}.toarray(), or yield dense batches")
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
        array = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise DataError(
            f"{name} must hold real numbers, not {array.dtype}; text and dates need a data frame"
        )
    return array


def as_block(X: Any, y: Any, weights: Any = None, groups: Array | None = None) -> Block:
    """Check shapes, and give X and y two dimensions each. A y of None has no columns."""
    X = as_numbers(X, "X")
    y = np.empty((*X.shape[:1], 0)) if y is None else as_numbers(y, "y")
    weights = None if weights is None else as_numbers(weights, "weights")
    for name, part, dimensions in (("X", X, 2), ("y", y, 2), ("weights", weights, 1)):
        if part is not None and not 1 <= part.ndim <= dimensions:
            shapes = "(m,) or (m, n)" if dimensions == 2 else "(m,)"
            raise DataError(f"{name} must have shape {shapes}, not {part.shape}")
    for name, part in (("y", y), ("weights", weights), ("the labels", groups)):
        if part is not None and len(part) != len(X):
            raise DataError(f"X has {len(X)} rows, but {name} has {len(part)}")
    if isinstance(X, jax.Array) and _numpy_can_view(X):
        X = np.asarray(X)
    if not isinstance(X, jax.Array):
        return Block(*(_matrix(np.asarray(part)) for part in (X, y)), _host(weights), groups)
    with jax.enable_x64(True), jax.set_mesh(None):
        return local_rows(Block(_matrix(X), _matrix(y), weights, groups))


def _matrix(part: Array) -> Array:
    return part[:, None] if part.ndim == 1 else part


def _host(part: Array | None) -> Array | None:
    return None if part is None else np.asarray(part)


def _numpy_can_view(X: jax.Array) -> bool:
    """One CPU device is faster through BLAS, and a platform unknown here may lack float64."""
    platform = next(iter(X.devices())).platform
    return len(X.devices()) == 1 and platform not in ("gpu", "tpu")


def _describe(block: Block) -> tuple[tuple[Column, ...], tuple[str, ...]]:
    floating = jnp.issubdtype(block.X.dtype, jnp.floating)
    eps = max(float(jnp.finfo(block.X.dtype).eps), EPS) if floating else EPS
    n, k = block.X.shape[1], block.y.shape[1]
    columns = tuple(Column("x" if n == 1 else f"x{j}", eps=eps) for j in range(n))
    return columns, ("y",) if k == 1 else tuple(f"y{j}" for j in range(k))


def open_arrays(X: Any, y: Any, weights: Any, labels: Any, gather: Gather) -> Rows:
    """Rows in one block. `labels`, if any, puts each row in a group."""
    codes, groups = None, ()
    if labels is not None:
        labels = np.asarray(labels)
        if (
            labels.ndim != 1
            or (labels != labels).any()
            or (labels.dtype == object and None in labels)
        ):
            raise DataError("the labels must have shape (m,), with none missing")
        known = np.unique(np.concatenate(gather(np.unique(labels))))
        codes, groups = np.searchsorted(known, labels), tuple(map(str, known))
    block = as_block(X, y, weights, codes)
    return Rows(lambda: iter([block] if len(block.X) else []), *_describe(block), groups)


def open_batches(batches: Callable[[], Iterable[Any]]) -> Rows:
    """Rows from a function that returns a fresh iterator of (X, y) or (X, y, weights)."""
    opened = [_checked(batches())]
    first = next(opened[0], None)
    if first is None:
        raise DataError("there are no rows: the function yielded no batches")
    opened[0] = chain([first], opened[0])
    fingerprints: set[tuple[int, bytes]] = set()

    def read() -> Iterator[Block]:
        rows, last = 0, b""
        for block in _regrouped(opened.pop() if opened else _checked(batches())):
            rows, last = rows + len(block.X), np.asarray(block.y[-8:]).tobytes()
            yield block
        fingerprints.add((rows, last))
        if len(fingerprints) > 1:
            raise DataError(
                "this fit needs another pass, but the function gave different rows: each call "
                "must return a fresh iterator over the same batches (seed it inside the function)"
            )

    return Rows(read, *_describe(first))


def _checked(batches: Iterable[Any]) -> Iterator[Block]:
    layout = None
    for number, batch in enumerate(batches):
        try:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise DataError("it must be (X, y) or (X, y, weights)")
            block = as_block(*batch)
            names = list(getattr(batch[0], "columns", []))
            this = (block.X.shape[1], block.y.shape[1], len(batch), names)
            if this != (layout := layout or this):
                raise DataError("its columns differ from those of the first batch")
        except DataError as error:
            raise DataError(f"batch {number}: {error}") from None
        if len(block.X):
            yield block


def _regrouped(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join small batches. Host rows are copied at once, since their buffer may be refilled."""
    held: list[Block] = []
    cells = 0
    for block in blocks:
        if isinstance(block.X, jax.Array):
            yield block
            continue
        for piece in block.pieces(max(1, BATCH_CELLS // (block.X.shape[1] + 1))):
            held.append(Block(*(None if part is None else part.copy("K") for part in piece)))
            cells += piece.X.size + piece.y.size
            if cells >= BATCH_CELLS // 4:
                yield joined(held)
                held, cells = [], 0
    if held:
        yield joined(held)

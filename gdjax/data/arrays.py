"""NumPy and JAX arrays as rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array, Floats
from gdjax.core.sparse import as_bcoo
from gdjax.data import labels, shards
from gdjax.data.block import Block, Column, Reading, Roles, Source, default_names
from gdjax.data.compact import Sparse
from gdjax.data.hosts import Gather, alone
from gdjax.errors import DataError

DLPACK_CPU = 1  # the host's number among DLPack's kinds of device


def from_dlpack(values: Any, name: str) -> Any:
    """Another library's array as NumPy's on the host or JAX's on a GPU. Anything else stays."""
    # Arrow's arrays offer DLPack too, but not for booleans or nulls.
    ours = isinstance(values, np.ndarray | jax.Array) or hasattr(values, "__arrow_c_array__")
    if ours or not hasattr(values, "__dlpack__"):
        return values
    try:
        if values.__dlpack_device__()[0] == DLPACK_CPU:
            return np.from_dlpack(values)
        with jax.enable_x64(True):
            return jnp.from_dlpack(values)
    except (BufferError, RuntimeError, TypeError) as error:
        raise DataError(f"{name} cannot be taken through DLPack: {error}") from None


def refuse_sparse(values: object, name: str) -> None:
    """NumPy would take a JAX sparse matrix apart one value at a time."""
    for method in ("toarray", "todense"):
        if hasattr(values, method):
            raise DataError(f"{name} is sparse, as only X may be: pass {name}.{method}()")


def as_sparse(X: Any) -> Sparse | None:
    """A SciPy or JAX sparse matrix as rows on the host, or None if X is neither."""
    if not hasattr(X, "todense"):
        return None
    from scipy import sparse

    if not 1 <= len(X.shape) <= 2:
        raise DataError(f"X must have shape (m,) or (m, n), not {X.shape}")
    if not sparse.issparse(X):
        with shards.own_settings():
            entries: Any = as_bcoo(X)
        values, places = np.asarray(as_numbers(entries.data, "X")), np.asarray(entries.indices)
        rows, columns = places[:, 0], places[:, -1] * (X.ndim - 1)
        shape = (*X.shape, 1)[:2]
        values = values if values.itemsize >= 4 else values.astype(np.float32)  # as SciPy needs
        inside = (rows < shape[0]) & (columns < shape[1])  # others are padding
        X = sparse.coo_array((values[inside], (rows[inside], columns[inside])), shape)
    if X.dtype.kind not in "biuf":
        raise DataError(f"X must hold real numbers, not {X.dtype}")
    return Sparse.of(X.reshape(-1, 1) if X.ndim == 1 else X)


def as_numbers(values: Any, name: str) -> Array:
    """A real array, not copied if it already is one."""
    if isinstance(values, jax.core.Tracer):
        raise DataError(shards.TRACED)
    refuse_sparse(values, name)
    values = from_dlpack(values, name)
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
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


def as_block(given: Block, gather: Gather) -> Block:
    """This host's rows, with their shapes checked. A y of None has no columns."""
    X, y, weights, groups, offset = given
    sparse = as_sparse(X)
    X = as_numbers(X, "X") if sparse is None else sparse
    y = np.empty((*X.shape[:1], 0)) if y is None else as_numbers(y, "y")
    weights = None if weights is None else as_numbers(weights, "weights")
    offset = None if offset is None else as_numbers(offset, "offset")
    check_shapes(block := Block(X, y, weights, groups, offset))
    if offset is not None:
        _check_offset(shards.whole(offset), weights)
    if _stays_on_devices(X):
        return shards.own_rows(block, exclusive=gather is not alone)
    return shards.as_matrices(block.map(shards.whole))


def _check_offset(offset: Floats, weights: Array | None) -> None:
    for row in np.flatnonzero(~np.isfinite(offset) & labels.counted(weights, len(offset)))[:1]:
        raise DataError(f"row {row}, offset: {offset[row]} is not finite")


def check_shapes(block: Block) -> None:
    X, parts = block.X, dict(zip(("X", "y", "weights", "the labels", "offset"), block, strict=True))
    for name, part in parts.items():
        dimensions = 2 if name in ("X", "y") else 1
        if part is not None and not 1 <= part.ndim <= dimensions:
            shapes = "(m,) or (m, n)" if dimensions == 2 else "(m,)"
            raise DataError(f"{name} must have shape {shapes}, not {part.shape}")
        if part is not None and part.shape[0] != X.shape[0]:
            raise DataError(f"X has {X.shape[0]} rows, but {name} has {len(part)}")


def _stays_on_devices(X: Array | Sparse) -> bool:
    """One CPU device is faster through BLAS, and a platform unknown here may lack float64."""
    if not isinstance(X, jax.Array) or not X.size:
        return False
    devices: list[Any] = list(X.sharding.device_set)
    return len(devices) > 1 or devices[0].platform in ("gpu", "tpu")


def describe(block: Block) -> tuple[tuple[Column, ...], tuple[str, ...]]:
    """The columns and targets of unnamed arrays."""
    eps = EPS
    if jnp.issubdtype(block.X.dtype, jnp.floating):
        eps = max(eps, float(jnp.finfo(block.X.dtype).eps))
    n, k = shards.widths(block)
    return (Column("x", eps=eps, count=n),) if n else (), tuple(default_names("y", k))


def open_arrays(X: Any, y: Any, roles: Roles, classes: list[Any], gather: Gather) -> Source:
    """Rows in one block. `classes` are those of an earlier fit, if it had any."""
    codes = None
    known: list[tuple[str, ...]] = [(), ()]
    for way, values in enumerate(roles.groups):
        own, known[way] = labels.group_codes(values, gather)
        if codes is not None and len(own) != len(codes):
            raise DataError(f"the two sets of labels have {len(codes)} and {len(own)} rows")
        codes = own if codes is None else codes + len(known[0]) * own
    named = roles.labels != "never" and any(gather(labels.names_classes(y, roles.labels)))
    if y is not None and named and not classes:
        y = labels.as_labels(y, "y")
        used = y[labels.counted(roles.weights, len(y))]
        if classes := labels.plain_classes(labels.distinct(used, gather)):
            labels.check_classes(classes, roles.labels, sum(gather(len(used))), "y")
    if y is not None and named:
        y = labels.class_codes(y, classes, roles.weights)
    block = as_block(Block(X, y, roles.weights, codes, roles.offset), gather)
    return Source(
        lambda: iter([block] if len(block.X) else []),
        *describe(block),
        known[0],
        reading=Reading(offset=roles.offset is not None, classes=classes),
        second_groups=known[1],
    )

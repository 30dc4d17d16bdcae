"""NumPy and JAX arrays as rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.arrays import EPS, Array
from gdjax.core.sparse import as_bcoo
from gdjax.data import shards
from gdjax.data.block import Block, Column, Source, default_names
from gdjax.data.compact import Sparse
from gdjax.data.hosts import Gather, alone
from gdjax.data.messages import Plain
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


def as_block(X: Any, y: Any, weights: Any, groups: Array | None, gather: Gather) -> Block:
    """This host's rows, with their shapes checked. A y of None has no columns."""
    sparse = as_sparse(X)
    X = as_numbers(X, "X") if sparse is None else sparse
    y = np.empty((*X.shape[:1], 0)) if y is None else as_numbers(y, "y")
    weights = None if weights is None else as_numbers(weights, "weights")
    check_shapes(block := Block(X, y, weights, groups))
    if _stays_on_devices(X):
        return shards.own_rows(block, exclusive=gather is not alone)
    return shards.as_matrices(block.map(shards.whole))


def check_shapes(block: Block) -> None:
    X, y, weights, groups = block
    for name, part, dimensions in (("X", X, 2), ("y", y, 2), ("weights", weights, 1)):
        if part is not None and not 1 <= part.ndim <= dimensions:
            shapes = "(m,) or (m, n)" if dimensions == 2 else "(m,)"
            raise DataError(f"{name} must have shape {shapes}, not {part.shape}")
    for name, part in (("y", y), ("weights", weights), ("the labels", groups)):
        if part is not None and len(part) != X.shape[0]:
            raise DataError(f"X has {X.shape[0]} rows, but {name} has {len(part)}")


def _stays_on_devices(X: Array) -> bool:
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


def open_arrays(X: Any, y: Any, weights: Any, labels: Any, gather: Gather) -> Source:
    """Rows in one block. `labels`, if any, puts each row in a group."""
    codes, known = None, np.empty(0)
    if labels is not None:
        labels = shards.whole(labels)
        if (
            labels.ndim != 1
            or (labels != labels).any()
            or (labels.dtype == object and None in labels)
        ):
            raise DataError("the labels must have shape (m,), with none missing")
        if (
            gather is not alone
            and labels.dtype == object
            and not all(isinstance(label, Plain | np.generic) for label in labels)
        ):
            labels = np.array(list(map(str, labels)))  # dates and the like travel as text
        shares = [share for share in gather(np.unique(labels), "labels") if len(share)]
        known = np.unique(np.concatenate(shares or [labels]))
        codes = np.searchsorted(known, labels.astype(known.dtype))
    block, groups = as_block(X, y, weights, codes, gather), tuple(map(str, known))
    return Source(lambda: iter([block] if len(block.X) else []), *describe(block), groups)

"""JAX's sparse matrices, which are recognised without importing their package."""

import sys
from typing import Any, NamedTuple, TypeAlias

from gdjax.errors import DataError

BCOO: TypeAlias = Any  # importing it would import SciPy


class Entries(NamedTuple):
    """A BCOO's arrays without its shape, so that a batch can take some of its rows."""

    values: Any
    places: Any

    def as_bcoo(self, rows: int, columns: int) -> BCOO:
        from jax.experimental import sparse

        return sparse.BCOO((self.values, self.places), shape=(rows, columns))


def as_bcoo(X: Any) -> BCOO | None:
    """A sparse matrix as a plain list of entries, or None if X is not sparse."""
    if not hasattr(X, "todense"):
        return None
    package = sys.modules.get("jax.experimental.sparse")
    if package is None or not isinstance(X, package.BCOO | package.BCSR):
        kind = type(X).__name__
        raise DataError(f"X is a sparse {kind}: convert it to a jax.experimental.sparse.BCOO")
    matrix = X.to_bcoo() if isinstance(X, package.BCSR) else X
    if matrix.n_batch or matrix.n_dense:
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    return matrix

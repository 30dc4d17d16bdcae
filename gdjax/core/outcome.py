"""What a descent returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from gdjax.arrays import Tree
from gdjax.core.gradient_descent import State
from gdjax.core.solver import CONVERGED, DIVERGED, RUNNING, STATUSES
from gdjax.errors import DataError


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Status:
    """A traced or batched status: integer codes that compare elementwise with the names."""

    code: Any

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            if other not in STATUSES:
                raise DataError(f"a status is one of {STATUSES}, not {other!r}")
            return self.code == STATUSES.index(other)
        return self.code == (other.code if isinstance(other, Status) else other)

    def __ne__(self, other: object) -> Any:
        return ~jnp.asarray(self == other)

    def __getitem__(self, index: Any) -> "str | Status":
        return status_of(self.code[index])

    def __iter__(self) -> Iterator["str | Status"]:
        return map(status_of, self.code)

    def __len__(self) -> int:
        return len(self.code)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(np.take(STATUSES, np.asarray(self.code)), dtype)

    def __str__(self) -> str:
        return repr(self) if is_traced(self.code) else str(np.asarray(self))


def status_of(code: Any) -> str | Status:
    return Status(code) if isinstance(code, jax.core.Tracer) or np.ndim(code) else STATUSES[code]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Descent:
    """The result of `descend`. It is a pytree, so `jit` and `vmap` can return it.

    Traced histories have room for the step limit, and hold NaN where no step was taken.
    """

    CONVERGED: ClassVar[str] = STATUSES[CONVERGED]
    STEP_LIMIT: ClassVar[str] = STATUSES[RUNNING]
    DIVERGED: ClassVar[str] = STATUSES[DIVERGED]

    theta: Tree  # like theta0
    costs: Any  # (steps + 1,), J after 0, 1, … steps; on a batch, if there are batches
    path: Tree  # θ after 0, record_every, … steps, stacked on a new first axis; or None
    path_costs: Any  # J on all the data at each θ of the path; or None
    steps: Any
    code: Any  # the status, as an index into STATUSES
    state: State  # what `resume` continues from
    record_every: int | None = field(metadata={"static": True})

    @property
    def status(self) -> str | Status:
        """One of "converged", "step limit" and "diverged"."""
        return status_of(self.code)

    @property
    def cost(self) -> jax.Array:
        """J at `theta`; on a batch, if there are batches."""
        return self.state.cost

    @property
    def converged(self) -> Any:
        return self.code == CONVERGED

    def __repr__(self) -> str:
        if not isinstance(self.costs, np.ndarray | jax.Array) or is_traced(self):
            return f"Descent(theta={self.theta}, steps={self.steps})"
        cost = np.take_along_axis(np.asarray(self.costs), np.asarray(self.steps)[..., None], -1)
        theta = jax.tree.map(lambda a: _Text(np.array2string(np.asarray(a))), self.theta)
        return (
            f"Descent(status={np.asarray(self.status).tolist()!r}, steps={self.steps}, "
            f"cost={np.array2string(cost[..., 0])}, theta={theta!r})"
        )


class _Text(str):
    """Text that prints without quotes inside a container."""

    __repr__ = str.__str__

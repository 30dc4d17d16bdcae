"""Exchanges among the processes of a `jax.distributed` job."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import numpy as np

from gdjax.errors import DataError

# Sends one value to every host, and returns all hosts' values in process order.
Gather: TypeAlias = Callable[[Any], list[Any]]


class _PeerError(DataError):
    """Another host failed, and every host already knows."""


def alone(value: Any) -> list[Any]:
    return [value]


@contextmanager
def together(local: bool) -> Iterator[Gather]:
    """Give the way to gather. An error on one host ends the work on all, so that none waits."""
    if local or jax.process_count() == 1:
        yield alone
        return
    try:
        yield _gather
    except (_PeerError, ConnectionError):
        raise
    except Exception as error:
        _exchange(_PeerError(f"on host {jax.process_index()}: {error}"))
        raise
    _gather(None)


def _gather(value: Any) -> list[Any]:
    values = _exchange(value)
    for each in values:
        if isinstance(each, _PeerError):
            raise each
    return values


def _exchange(value: Any) -> list[Any]:
    """Values travel as bytes, so their shapes may differ and float64 survives any x64 flag."""
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(pickle.dumps(value), np.uint8)
    try:
        longest = int(process_allgather(np.uint32(len(message))).max())
        # Few distinct lengths mean few compilations.
        messages = process_allgather(np.pad(message, (0, 2 ** longest.bit_length() - len(message))))
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        raise ConnectionError(f"another host stopped answering: {error}") from error
    return [pickle.loads(each.tobytes()) for each in messages]

"""Exchanges among the processes of a `jax.distributed` job.

Every host runs the whole fit, and only sums over rows travel. The hosts stay in step because they
compute the same bits from the same sums, and every message carries a check that they do.

A message is padded to a power of two and goes to every host. So if each of H hosts sends B bytes,
each receives between (H − 1)·B and 2·(H − 1)·B, however many rows there are.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import jax
import numpy as np

from gdjax.data.cores import single_threaded_blas
from gdjax.data.messages import decode, encode
from gdjax.data.shards import own_settings
from gdjax.errors import DataError, claim_jax


class Gather(Protocol):
    def __call__(self, value: Any, about: Any = None, /) -> list[Any]:
        """Every host's value, in process order. `about` is a pytree that all must agree on.

        The value must be one that `messages.encode` takes.
        """


class _SharedError(DataError):
    """Every host already knows."""


def alone(value: Any, about: Any = None, /) -> list[Any]:
    return [value]


@contextmanager
def together(local: bool) -> Iterator[Gather]:
    """Give the way to gather. An error on one host ends the work on all, so that none waits."""
    claim_jax()
    if local or jax.process_count() == 1:
        yield alone
        return
    try:
        with single_threaded_blas():  # or else rounding would depend on each host's core count
            yield _gather
    except (_SharedError, _HostLostError):
        raise
    except Exception as error:
        _exchange((None, f"on host {jax.process_index()}: {error}"))
        raise
    _gather(None, "the end")


def _gather(value: Any, about: Any = None, /) -> list[Any]:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in jax.tree.leaves(about):
        digest.update(np.asarray(leaf).tobytes())
    digests, values = zip(*_exchange((digest.hexdigest(), value)), strict=True)
    if None in digests:
        raise _SharedError(values[digests.index(None)])
    for host, theirs in enumerate(digests):
        if theirs != digests[0]:
            raise _SharedError(
                f"hosts 0 and {host} are out of step: give every host the same options, and run "
                "them on one kind of CPU with the same libraries, so that they round alike"
            )
    return list(values)


class _HostLostError(ConnectionError):
    """Unlike a source's own ConnectionError, this one cannot be passed on to the other hosts."""


def _exchange(value: Any) -> list[Any]:
    """Values travel as bytes, so their shapes may differ from host to host."""
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(encode(value), np.uint8)
    with own_settings():
        try:
            longest = int(process_allgather(np.int64(len(message))).max())
            padding = 2 ** longest.bit_length() - len(message)  # few lengths, few compilations
            messages = process_allgather(np.pad(message, (0, padding)))
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            raise _HostLostError(f"another host stopped answering: {error}") from error
    return [decode(each.tobytes()) for each in messages]

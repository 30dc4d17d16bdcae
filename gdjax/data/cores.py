"""How many cores gdjax may use, and how it shares them with BLAS."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

_lock = threading.Lock()
_holders: set[int] = set()  # the threads that now keep BLAS to one thread
_usual: list[int] = []  # the user's own limit on each BLAS library, from before they did


def cores() -> int:
    """The least of the CPUs allowed, their quota, OMP_NUM_THREADS and the user's limit on BLAS."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with _lock:
        limits = [cpus or 1, *_quotas(), *(_usual if _holders else _blas_limits())]
    with suppress(ValueError):  # a list there goes on to nested levels
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)


@cache
def _quotas(root: Path = Path("/")) -> list[int]:
    """In cores, for this process's cgroups and their parents. No quota reads as "max" or -1."""
    listing, quotas = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


@cache
def _blas() -> Any:
    """Without any library built with no threads, whose limit of 1 is not the user's wish."""
    from threadpoolctl import ThreadpoolController

    found = ThreadpoolController().select(user_api="blas")
    serial = ("disabled", "sequential")
    paths = [each["filepath"] for each in found.info() if each.get("threading_layer") not in serial]
    return found.select(filepath=paths)


def _blas_limits() -> list[int]:
    return [library.num_threads for library in _blas().lib_controllers]


def _limit_blas(limits: list[int]) -> None:
    if limits == _blas_limits():
        return
    for library, limit in zip(_blas().lib_controllers, limits, strict=True):
        library.set_num_threads(limit)
    with _blas().limit():  # until such a block ends, threadpoolctl lets no other thread set them
        pass


@contextmanager
def single_threaded_blas(wanted: bool = True) -> Iterator[None]:
    """BLAS then rounds alike on any number of cores, and leaves them to our threads.

    With False, the user's own setting is back inside, unless another thread is in a pass.
    """
    before = _hold(wanted)
    try:
        yield
    finally:
        _hold(before)


def _hold(wanted: bool) -> bool:
    """Join or leave the holders. Returns whether this thread was one."""
    thread = threading.get_ident()
    with _lock:
        before = thread in _holders
        if wanted and not before:
            if not _holders:
                _usual[:] = _blas_limits()
            _holders.add(thread)
            _limit_blas([1] * len(_usual))
        elif before and not wanted:
            _holders.remove(thread)
            if not _holders:
                _limit_blas(_usual)
    return before

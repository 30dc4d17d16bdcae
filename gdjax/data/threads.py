"""Work on host blocks, one thread for each core."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

Task = TypeVar("Task")
Result = TypeVar("Result")

# glibc gives freed memory back to the system until it has seen one block this large freed. Until
# then, every temporary array would fault its pages in again, which takes longer than the sums.
np.empty(31 * 2**20, np.uint8)

_lock = threading.Lock()
_limits: list[Any] = []  # one for each running pass; the first remembers the caller's setting


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS from competing with our threads, until the last concurrent pass ends."""
    with _lock:
        _limits.append(_blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


def in_threads(work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Yield the results in order, reading only a few tasks ahead."""
    tasks = iter(tasks)
    head = list(islice(tasks, 2))
    if len(head) < 2:
        yield from map(work, head)
        return
    running: deque[Future[Result]] = deque()
    with single_threaded_blas(), ThreadPoolExecutor(cores()) as pool:
        for task in chain(head, tasks):
            running.append(pool.submit(work, task))
            if len(running) > 2 * cores():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

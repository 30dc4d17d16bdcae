"""`map` on a pool of threads. Results come in order, so they do not depend on the pool's size."""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain, islice
from typing import TypeVar

from gdjax.data.cores import cores, single_threaded_blas

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_READERS = 6  # each holds a piece of a file, so this bounds memory
LARGEST_HEAP_BLOCK = 31 * 2**20  # bytes; just under the most that glibc learns from


def in_threads(
    work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int | None = None
) -> Iterator[Result]:
    """The threads work on while the caller uses a result, by default two tasks ahead each."""
    tasks = iter(tasks)
    head = list(islice(tasks, 2))
    if len(head) < 2:
        yield from map(work, head)
        return
    ahead = ahead or 2 * cores()
    running: deque[Future[Result]] = deque()
    with _pool(min(cores(), ahead)) as pool:
        for task in chain(head, tasks):
            running.append(pool.submit(work, task))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def in_rounds(work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """The threads rest while tasks are made and results used, where the user's code may run.

    BLAS has one limit for the whole process, so only by taking turns can each have its own.
    """
    tasks, threads = iter(tasks), cores()
    with _pool(threads) as pool:
        while len(turn := list(islice(tasks, 2 * threads))) > 1:
            with single_threaded_blas():
                wait(done := [pool.submit(work, task) for task in turn])
            turn.clear()
            yield from (each.result() for each in done)
    yield from map(work, turn)


def prefetch(
    work: Callable[[Task], Result], pieces: Generator[Task, None, None]
) -> Generator[Result, None, None]:
    """`in_threads` for the pieces of a table. Closing it stops the threads and closes `pieces`."""
    keep_heap()
    with closing(pieces):
        yield from map(work, islice(pieces, 1))  # alone, since it may be all that is wanted
        yield from in_threads(work, pieces, min(cores(), MOST_READERS))


@contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(threads, "gdjax")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def keep_heap() -> None:
    """glibc gives freed memory back to the system until it has seen one large block freed.

    Until then, every temporary array faults its pages in again, which takes longer than the sums.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(LARGEST_HEAP_BLOCK))))

"""Work on the next pieces of a table while the caller uses this one."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from gdjax.data.threads import cores

T = TypeVar("T")
U = TypeVar("U")

# Each worker holds a piece, so the cap also bounds memory.
WORKERS = min(cores(), 6)


def ahead(work: Callable[[T], U], items: Generator[T, None, None]) -> Generator[U, None, None]:
    """`map(work, items)` on threads, in order. Closing it stops them and closes `items`."""
    with closing(items):
        # The first item is done at once and alone: it may be all that there is, or is wanted.
        for item in items:
            yield work(item)
            break
        else:
            return
        pool = ThreadPoolExecutor(WORKERS, "gdjax-read")
        pending: deque[Future[U]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) > WORKERS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

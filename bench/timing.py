"""Side-by-side timing, shared by the benchmarks."""

import os
import platform
import time
import tracemalloc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    first: float  # seconds, compilation included
    warm: float  # seconds, the best of the later calls
    result: Any


def race(runners: Mapping[str, Callable[[], Any]], rounds: int = 3) -> dict[str, Timing]:
    """Time the runners in turn, round after round, so that noise falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    results = {}
    for _ in range(rounds + 1):
        for name, run in runners.items():
            if seconds[name] and seconds[name][-1] > 0.01:
                time.sleep(0.15)  # BLAS threads spin after a call, and would slow the next runner
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return {name: Timing(s[0], min(s[1:]), results[name]) for name, s in seconds.items()}


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most memory that Python and NumPy held at once during a call, beyond that before it."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, a row at a time as the rows arrive."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def machine() -> str:
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"jax {jax.__version__}, {jax.devices()[0].device_kind}"
    )

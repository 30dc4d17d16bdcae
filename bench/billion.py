"""A fit of 10⁹ generated rows in flat memory: python -m bench.billion [--rows N]"""

import argparse
import resource
import sys
import time

import numpy as np

import gdjax
from bench.timing import duration, machine, print_table

THETA = np.array([3.0, 1, -2, 0.5, 4, -1, 0.25, 2, -3])
BATCH = 2**16


class Generated:
    """Uniform inputs with unit noise. Each call yields the same batches, and none is kept."""

    def __init__(self, rows):
        self.rows, self.calls, self.seconds = rows, 0, 0.0

    def __call__(self):
        self.calls += 1
        rng = np.random.default_rng(0)
        for at in range(0, self.rows, BATCH):
            start = time.perf_counter()
            X = rng.random((min(BATCH, self.rows - at), len(THETA) - 1))
            y = THETA[0] + X @ THETA[1:] + rng.standard_normal(len(X))
            self.seconds += time.perf_counter() - start
            yield X, y


def measure(rows):
    batches, start = Generated(rows), time.perf_counter()
    fit = gdjax.fit(batches)
    seconds, error = time.perf_counter() - start, abs(fit.theta - THETA)
    assert fit.rows == rows
    assert (error < 5 * fit.stderr).all(), "θ is not the planted one"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, else KiB
    return {
        "rows": f"{rows:,}",
        "passes": batches.calls,
        "time": duration(seconds),
        "of which generating": duration(batches.seconds),
        "million rows/s": f"{rows / seconds / 1e6:.3g}",
        "largest error in θ": f"{error.max():.1e}",
        "in standard errors": f"{(error / fit.stderr).max():.1f}",
        "peak resident MiB": round(peak / (2**20 if sys.platform == "darwin" else 2**10)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e9)
    rows = int(parser.parse_args().rows)
    gdjax.fit(Generated(BATCH))  # imports and compiles
    results = [measure(rows // share) for share in (100, 10, 1)]
    title = f"{len(THETA) - 1} columns from a function; {machine()}"
    print_table(title, list(results[0]), (result.values() for result in results))


if __name__ == "__main__":
    main()

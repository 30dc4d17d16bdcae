"""The programs of `fit` and `solve`, compiled for an H100: python -m bench.gpu --compile-only

A real fit runs on the host, on as many rows as it takes to choose the passes of a long table. Each
of those passes is then compiled for the full number of rows. Nothing runs on a card.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

import gdjax
from bench.gpu_counts import Counts, h100
from bench.timing import print_table
from gdjax.data import devices, program, shards
from gdjax.data.dataset import THINNED_CELLS, Dataset

SHAPES = ((10**8, 32), (2 * 10**7, 128), (90_000_001, 37))
DTYPES = ("float32", "float64")
MEAN = 10  # of each column, so that every pass has to shift them
CELLS = 2**23  # from which least squares chooses the passes of any longer table
LOSS_CELLS = 8 * THINNED_CELLS  # from which another loss has its largest samples


class Table(NamedTuple):
    X: np.ndarray
    signal: np.ndarray  # with a variance of 1/2
    noise: np.ndarray  # logistic

    @staticmethod
    def of(columns, dtype, cells=CELLS, correlation=0.0):
        rng = np.random.default_rng(0)
        X = rng.standard_normal((cells // columns, columns), np.float32).astype(dtype, copy=False)
        signal = X @ (np.cos(np.arange(columns)) / np.sqrt(columns)).astype(dtype)
        if correlation:
            X[:, 1:] = (1 - correlation) * X[:, 1:] + correlation * X[:, :1]
        X += MEAN
        return Table(X, signal, rng.logistic(size=len(X)).astype(dtype))

    @property
    def y(self):
        return MEAN + self.signal + self.noise

    @property
    def classes(self):
        return (self.y > MEAN).astype(self.X.dtype)


def passes_of(X, y, **options):
    """Each pass of a fit over all its rows: the dataset, and the arguments of its `reduce`."""
    return [each for each in _recorded(X, y, **options) if len(each[0].first.X) == len(X)]


def _recorded(X, y, **options):
    found, reduce = [], Dataset.reduce

    def recording(dataset, *args, **static):
        found.append((dataset, args, static))
        return reduce(dataset, *args, **static)

    with patch.object(Dataset, "reduce", recording):
        gdjax.fit(X, y, device="cpu", **options)
    return found


def compile_pass(rows, dataset, args, static, dtype=None):
    """As `Dataset.reduce` would, if this many rows lay on the card."""
    mesh = Mesh(np.array([[h100()]]), shards.AXES)

    def on_card(part, spec):
        shape, sharding = (rows, *part.shape[1:]), NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(shape, dtype or part.dtype, sharding=sharding)

    def compiling(work, _, args, tiling):
        block = jax.tree.map(on_card, dataset.first, shards.layout(dataset.first))
        with shards.own_settings():
            return program.compiled(work, block, args, tiling, mesh)

    with (
        patch.dict(vars(dataset), placement=[h100()]),
        patch.object(devices, "sum_blocks", compiling),
        patch.object(Dataset, "total", lambda self, compiled, about: compiled),
    ):
        return dataset.reduce(*args, **static)


def total(each):
    traffic, launches, temporaries = zip(*each, strict=True)
    return Counts(sum(traffic), sum(launches), max(temporaries))


def counted(rows, passes, dtype=None):
    return total(Counts.of(compile_pass(rows, *one, dtype)) for one in passes)


def least_squares(rows, columns, dtype):
    table = Table.of(columns, dtype)
    return counted(rows, passes_of(table.X, table.y))


def weighted(rows, columns, dtype):
    table = Table.of(columns, dtype)
    return counted(rows, passes_of(table.X, table.y, weights=1 + abs(table.noise)))


def whitened(rows, columns, dtype):
    table = Table.of(columns, dtype, correlation=0.999)
    return counted(rows, passes_of(table.X, table.y))


def refinement(rows, columns, dtype):
    """A small table always gets its last digits, from a pass in double-double."""
    table = Table.of(columns, dtype, cells=4 * columns**2)
    return counted(rows, passes_of(table.X, table.y)[-1:])


def gradient(rows, columns, dtype):
    table = Table.of(columns, dtype)
    return counted(rows, passes_of(table.X, table.classes, loss="logistic")[:1])


@lru_cache(maxsize=1)
def _logistic_passes(rows, columns):
    """Those over the sample that a card would keep, its size, and those over all the rows."""
    table = Table.of(columns, "float32", LOSS_CELLS)
    size = rows // (rows * (columns + 2) // THINNED_CELLS | 1)
    with patch.object(Dataset, "thinned", lambda all: all.holding(all.first.take(slice(size)))):
        found = _recorded(table.X, table.classes, loss="logistic")
    of_sample, of_all = ([p for p in found if len(p[0].first.X) == m] for m in (size, len(table.X)))
    return of_sample, size, of_all


def logistic_fit(rows, columns, dtype):
    of_sample, size, of_all = _logistic_passes(rows, columns)
    copy = Counts(2 * size * (columns + 1) * np.dtype(dtype).itemsize, 2, 0)
    return total([copy, counted(size, of_sample, dtype), counted(rows, of_all, dtype)])


def compile_solve(rows, columns, dtype):
    card = jax.sharding.make_single_device_sharding(h100())
    X, y = (jax.ShapeDtypeStruct(s, dtype, sharding=card) for s in ((rows, columns), (rows,)))
    with patch.object(jax, "default_backend", lambda: "gpu"), jax.enable_x64(dtype == "float64"):
        return jax.jit(gdjax.solve).lower(X, y).compile()


def solve(rows, columns, dtype):
    """Its loops count once: one round of whitening, and one refining step on the rows."""
    return Counts.of(compile_solve(rows, columns, dtype), ("survey_of_all", "whitened_rows"))


PROGRAMS = {
    "least squares": least_squares,
    "with weights": weighted,
    "whitened by a sample": whitened,
    "refinement": refinement,
    "loss and gradient": gradient,
    "a whole logistic fit": logistic_fit,
    "jit(solve)": solve,
}


def measure(name, rows, columns, dtype):
    """With the traffic in multiples of X."""
    counts = PROGRAMS[name](rows, columns, dtype)
    return counts._replace(traffic=counts.traffic / (rows * columns * np.dtype(dtype).itemsize))


def main():
    def lines():
        for name in PROGRAMS:
            for (rows, columns), dtype in product(SHAPES, DTYPES):
                traffic, launches, temporaries = measure(name, rows, columns, dtype)
                figures = f"{traffic:.2f}", f"{launches:,}", f"{temporaries / 2**20:.0f}"
                yield name, f"{rows:,} × {columns}", dtype, *figures

    header = "Program", "X", "Type", "Traffic, in X", "Launches", "Temporaries, MiB"
    print_table(f"Compiled for an H100 by jax {jax.__version__}, and not run", header, lines())

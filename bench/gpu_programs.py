"""The programs of `fit` and `solve`, compiled for an H100: python -m bench.gpu --compile-only

A real fit runs on the host, on as many rows as it takes to choose the passes of a long table. Each
of those passes is then compiled for the full number of rows. Nothing runs on a card.
"""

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
from gdjax.data.dataset import Dataset

SHAPES = ((10**8, 32), (2 * 10**7, 128), (90_000_001, 37))
DTYPES = ("float32", "float64")
MEAN = 10  # of each column, so that every pass has to shift them
CELLS = 2**23  # from which least squares chooses the passes of any longer table
LOSS_CELLS = 2**26  # from which another loss has its largest sample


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


def passes_of(X, y, **options):
    """Each pass of a fit over all its rows: the dataset, and the arguments of its `reduce`."""
    found, reduce = [], Dataset.reduce

    def recording(dataset, *args, **static):
        if len(dataset.first.X) == len(X):
            found.append((dataset, args, static))
        return reduce(dataset, *args, **static)

    with patch.object(Dataset, "reduce", recording):
        gdjax.fit(X, y, device="cpu", **options)
    return found


def compile_pass(rows, dataset, args, static):
    """As `Dataset.reduce` would, if this many rows lay on the card."""
    mesh = Mesh(np.array([[h100()]]), shards.AXES)

    def on_card(part, spec):
        shape = (rows, *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=NamedSharding(mesh, spec))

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


def counted(rows, passes):
    each = [Counts.of(compile_pass(rows, *one)) for one in passes]
    traffic, launches, temporaries = zip(*each, strict=True)
    return Counts(sum(traffic), sum(launches), max(temporaries))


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


def _logistic_passes(columns, dtype, cells):
    table = Table.of(columns, dtype, cells)
    return passes_of(table.X, (table.signal + table.noise > 0).astype(dtype), loss="logistic")


def gradient(rows, columns, dtype):
    return counted(rows, _logistic_passes(columns, dtype, CELLS)[:1])


def logistic_fit(rows, columns, dtype):
    return counted(rows, _logistic_passes(columns, dtype, LOSS_CELLS))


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

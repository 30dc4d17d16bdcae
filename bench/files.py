"""Whole processes, from a file to coefficients: python -m bench.files [SECTION…]"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench.problems import contest, linear, main
from bench.timing import duration, print_table, race

GDJAX = [sys.executable, "-m", "gdjax"]
PEER = """
import json, sys
import pandas as pd
from sklearn.linear_model import LinearRegression
path = sys.argv[1]
frame = pd.read_parquet(path) if path.endswith("parquet") else pd.read_csv(path)
model = LinearRegression().fit(frame.drop(columns="y"), frame["y"])
print(json.dumps({"theta": [model.intercept_, *model.coef_]}))
"""
# A child starts from its parent's peak, so a small go-between starts it and reports.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def theta(*command):
    return np.array(json.loads(output(*command))["theta"])


def write(path, rows):
    import polars as pl

    X, y = linear(rows, 20)
    frame = pl.DataFrame(X).with_columns(y=y)
    frame.write_csv(path) if path.suffix == ".csv" else frame.write_parquet(path)


def fits():
    def row(folder, name, rows):
        write(path := Path(folder, name), rows)
        ours = (*GDJAX, "fit", path, "--target", "y", "--json")
        peer = partial(theta, sys.executable, "-c", PEER, path)
        result = contest(partial(theta, *ours), {"pandas": peer}, rounds=2)
        peak = int(output(sys.executable, "-c", MEASURE, *ours)) / 1024
        times = map(duration, (result.ours.warm, result.theirs.warm))
        size = f"{path.suffix[1:]}, {os.path.getsize(path) / 1e6:.3g} MB"
        return (size, *times, f"{result.ratio:.1f}×", f"{peak:.0f} MiB")

    cases = [("a.csv", 300), ("a.csv", 122_000), ("a.csv", 1_220_000)]
    cases += [("a.parquet", 310_000), ("a.parquet", 3_100_000)]
    header = ("file", "gdjax fit", "pandas + LinearRegression", "speed-up", "gdjax's peak memory")
    with tempfile.TemporaryDirectory() as folder:
        print_table("From a file, 20 columns", header, (row(folder, *case) for case in cases))


def start():
    first_fit = (
        "import time, numpy as np; from gdjax import fit; X = np.random.rand(100, 4); "
        "start = time.perf_counter(); fit(X[:, 1:], X[:, 0]); print(time.perf_counter() - start)"
    )
    first = min(float(output(sys.executable, "-c", first_fit)) for _ in range(3))
    helped = race({"help": partial(output, *GDJAX, "--help")})["help"].warm
    rows = [("`gdjax --help`", duration(helped)), ("first fit of 100 × 3", duration(first))]
    print_table("Start-up", ("in a new process", "time"), rows)


if __name__ == "__main__":
    main({run.__name__: run for run in (start, fits)})

"""A formula on the diamonds table: python -m bench.formulas [SECTION…]"""

import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import gdjax
from bench.files import MEASURE, output
from bench.problems import contest, main
from bench.timing import duration, print_table

FORMULA = "np.log(price) ~ np.log(carat) * cut + bs(depth, df=5)"
DIAMONDS = Path(find_spec("plotnine").origin).parent / "data" / "diamonds.csv"
FIT = """
import sys, time, formulaic, gdjax
start = time.perf_counter()
gdjax.fit(sys.argv[1], formula=sys.argv[2])
print(time.perf_counter() - start, file=open(sys.argv[1] + ".seconds", "w"))
"""


def ours(source):
    """Sorted, since each library orders the terms in its own way."""
    model = gdjax.fit(source, formula=FORMULA)
    return np.sort([model.theta, model.stderr])


def theirs(source):
    model = smf.ols(FORMULA, pd.read_csv(source) if isinstance(source, Path) else source).fit()
    return np.sort([model.params, model.bse])


def resampled(rows):
    """With noise on the depth, so that its knots are quantiles of distinct values."""
    rng = np.random.default_rng(0)
    frame = pd.read_csv(DIAMONDS, usecols=["price", "carat", "cut", "depth"])
    frame = frame.astype({"cut": "category"}).sample(rows, replace=True, random_state=rng)
    return frame.assign(depth=frame.depth + rng.uniform(-0.05, 0.05, rows)).reset_index(drop=True)


def speed():
    def row(title, source, rounds):
        peers = {"statsmodels": partial(theirs, source)}
        return title, *contest(partial(ours, source), peers, rounds=rounds).cells

    frame = pd.read_csv(DIAMONDS)
    cases = [
        ("53,940 rows, cut as a category", frame.astype({"cut": "category"}), 5),
        ("53,940 rows, cut as text", frame, 5),
        ("53,940 rows, from CSV", DIAMONDS, 5),
        ("1,000,000 rows", resampled(10**6), 1),
    ]
    header = ("table", "gdjax, first", "gdjax", "peer", "time", "speed-up")
    print_table(f"`{FORMULA}`", header, (row(*case) for case in cases))


def memory():
    def row(folder, rows):
        path = Path(folder, f"{rows}.parquet")
        resampled(rows).to_parquet(path, row_group_size=2**17)
        fit = (sys.executable, "-c", FIT, path, FORMULA)
        peak = int(output(sys.executable, "-c", MEASURE, *fit)) / 1024
        seconds = float(Path(f"{path}.seconds").read_text())
        return f"{rows:,}", duration(seconds), f"{peak:.0f} MiB"

    header = ("rows", "time", "the process's peak memory")
    with tempfile.TemporaryDirectory() as folder:
        rows = (row(folder, rows) for rows in (1_250_000, 5_000_000, 10_000_000))
        print_table("The same formula, from Parquet", header, rows)


if __name__ == "__main__":
    main({run.__name__: run for run in (speed, memory)})

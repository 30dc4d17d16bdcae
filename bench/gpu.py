"""Correctness checks and then timings on one GPU, as JSON: python -m bench.gpu --json FILE

It ends within 8 minutes. `--small` takes seconds on a CPU, and its timings mean nothing.
Each part runs in a process of its own, so that a peer that crashes, hangs or keeps the card's
memory costs only the rest of that part.

`--compile-only` needs no card, and prints the counts of bench/gpu_programs.py instead.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

SECONDS = 465
CASES = [
    f"{shape}:{dtype}"
    for shape in ("100000000x32", "20000000x128")
    for dtype in ("float32", "float64")
]
SMALL_CASES = ["20000x8:float32"]


def run_part(part, small, seconds):
    """Yield the records that a part printed, and one more if it did not end well."""
    command = [sys.executable, "-m", "bench.gpu", "--part", part, *["--small"] * small]
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # leave the peers memory
    place = {"cwd": Path(__file__).parents[1], "env": settings, "stdout": subprocess.PIPE}
    try:
        done = subprocess.run(command, timeout=seconds, **place)
        output, failure = done.stdout, done.returncode and f"exit status {done.returncode}"
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"stopped after {seconds:.0f} s"
    yield from (json.loads(line) for line in output.splitlines() if line.startswith(b"{"))
    if failure:
        yield {"name": "the rest", "failed": failure}


def run_all(small, path):
    """Whether every check passed and gdjax gave the right answer in every case."""
    parts, report = ["checks", *(SMALL_CASES if small else CASES), "models"], {}
    end = time.monotonic() + SECONDS
    for done, part in enumerate(parts):
        share = 1 / 4 if part == "checks" else 1 / (len(parts) - done)
        report[part] = list(run_part(part, small, share * (end - time.monotonic())))
        print(f"\n{part}", *map(json.dumps, report[part]), sep="\n", flush=True)
        path.write_text(json.dumps(report, indent=1))
        if any("failed" in record or not record.get("ok", True) for record in report["checks"]):
            return False
    ours = [[r for r in report[part] if r["name"].startswith("gdjax")] for part in parts[1:]]
    return all(records and all(record.get("ok") for record in records) for records in ours)


def print_counts():
    if not has_plugin():
        sys.exit("JAX's CUDA plugin is not installed: see docs/accelerators.md")
    os.environ["JAX_PLATFORMS"] = "cpu"  # or else JAX looks for a card
    from bench import gpu_programs

    gpu_programs.main()


def has_plugin():
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default="gpu.json", help="where to write the results")
    parser.add_argument("--small", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--part", help="only 'checks', 'models' or one ROWSxCOLUMNS:DTYPE")
    parser.add_argument("--compile-only", action="store_true", help="counts; needs no card")
    options = parser.parse_args()
    if options.compile_only:
        print_counts()
        return
    if not options.part:
        sys.exit(0 if run_all(options.small, options.json) else 1)

    import jax

    from bench import gpu_checks, gpu_models, gpu_timings

    if jax.default_backend() != "gpu" and not options.small:
        sys.exit("JAX finds no GPU; --small runs on a CPU")
    if options.part == "checks":
        records = gpu_checks.run()
    elif options.part == "models":
        records = gpu_models.run(options.small)
    else:
        records = gpu_timings.run(options.part, options.small)
    for record in records:
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()

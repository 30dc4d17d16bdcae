"""The benchmarks for devices and streams keep working, at sizes too small to time."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from bench import billion, gpu, gpu_peers, gpu_timings


def test_the_small_run_checks_and_then_times_everything(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--small", "--json", tmp_path / "out.json"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    report = json.loads((tmp_path / "out.json").read_text())
    (_, *checks), (rates, *timings), models = report.values()
    assert [record["ok"] for record in models] == [True] * 5
    assert [check["ok"] for check in checks] == [True] * 6
    assert rates["copy_bytes_per_s"] > 0
    ours, peers = timings[:4], timings[4:]
    assert all(record["error"] < 1e-10 and record["floor_s"] > 0 for record in ours)
    assert [record["name"] for record in peers] == list(gpu_peers.PEERS)
    for record in peers:
        assert "skipped" in record or record["error"] < 1e-4, record


def test_a_peer_that_fails_is_absent_or_is_wrong_is_recorded():
    def too_large():
        return lambda: np.empty(2**60, np.uint8)

    truth = np.ones(2)
    assert "MemoryError" in gpu_timings.timed("", too_large, truth)["failed"]
    assert "no_such_peer" in gpu_timings.timed("", lambda: __import__("no_such_peer"), 0)["skipped"]
    assert not gpu_timings.timed("", lambda: lambda: truth * 1.0001, truth)["ok"]


def test_a_part_that_overruns_is_stopped_and_recorded():
    assert list(gpu.run_part("checks", True, 0.01))[-1]["failed"].startswith("stopped")


def test_a_failed_check_ends_the_run_before_any_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "run_part", lambda *_: [{"name": "float32 rows", "ok": False}])
    assert not gpu.run_all(True, tmp_path / "out.json")
    assert list(json.loads((tmp_path / "out.json").read_text())) == ["checks"]


def test_generated_rows_take_one_pass():
    assert billion.measure(200_001)["passes"] == 1

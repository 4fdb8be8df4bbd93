"""The GPU benchmark at toy sizes."""

import json
import sys
from pathlib import Path

from tests.harness import run_command, with_gpus


def test_the_host_waits_for_stock_and_not_for_us():
    command = [sys.executable, "-m", "benchmarks.compare", "gpu_tiny", "gpu_waits", "--smoke", "--out", "out"]
    result = run_command(with_gpus(command), 600, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    assert result.returncode == 0, result.stdout
    waits = json.loads(Path("out/results.json").read_text())["cases"]["gpu_waits"]["samples"]["host_waits"]
    assert waits.pop("ddp")[0] >= 1
    assert waits == {name: [0] for name in ("all_reduce", "reduce_scatter", "overlap", "bf16")}

import sys
from pathlib import Path

import pytest

from tests.harness import run_command

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "packets.py"


@pytest.mark.slow
def test_every_contender_gets_a_count():
    if run_command(["sh", "-c", "unshare --map-root-user --net ip link set lo up"]).returncode:
        pytest.skip("needs a network namespace")
    result = run_command([sys.executable, SCRIPT, "--ranks", 2, "--steps", 5])
    assert result.returncode == 0, result.stdout
    rows = [line.split() for line in result.stdout.partition("Packets per step on 2 ranks\n")[2].splitlines()[:3]]
    assert [row[0] for row in rows] == ["ddp", "all_reduce", "reduce_scatter"]
    assert all(int(row[1]) >= 2 for row in rows)

import sys
from pathlib import Path

from tests.harness import run_command, with_gpus


def test_the_quick_check_passes():
    result = run_command(with_gpus([sys.executable, "-m", "tests.gpu.quick"]), 480, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout

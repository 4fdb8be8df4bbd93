"""The GPU check, over the strict backend, so that it still works when a GPU is at hand."""

import sys
from pathlib import Path

import pytest

from tests.gpu.checks import CHECKS
from tests.harness import run_command

ABSENT = ["hydra", "omegaconf", "pytest", "cloudpickle"]


@pytest.mark.slow
def test_it_passes_with_torch_lightning_and_numpy_alone():
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("tests.gpu.quick", run_name="__main__")
"""
    result = run_command([sys.executable, "-c", program, "strict"], 480, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stdout
    assert [name for name in CHECKS if f" s  {name}\n" not in result.stdout] == []

"""Every test that takes the ``backend`` fixture, again on NCCL. Ranks share one GPU if there are too few."""

import importlib
import inspect
from pathlib import Path

TESTS = Path(__file__).parents[1]

for path in sorted(TESTS.glob("*/test_*.py")):
    if path.parent.name == "gpu" or "backend" not in path.read_text():
        continue
    module = importlib.import_module(f"tests.{path.parent.name}.{path.stem}")
    for name, value in vars(module).items():
        if name.startswith("test_") and inspect.isfunction(value) and "backend" in inspect.signature(value).parameters:
            globals()[f"{path.stem}__{name.removeprefix('test_')}"] = value
        elif type(value).__name__ == "FixtureFunctionDefinition":
            globals()[name] = value

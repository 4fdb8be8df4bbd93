"""Runs ``python -m MODULE ...`` in a fork of the test process, which has already paid for importing torch."""

import os
import re
import runpy
import sys
from pathlib import Path

from tests.harness import launch

QUIET = ("trainer.enable_progress_bar=false", "trainer.enable_model_summary=false", "trainer.num_sanity_val_steps=0")
_LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)


def alone(*arguments, module="lightning_coll", before=None):
    """As from a shell, so the command starts its own ranks. Returns its `Outcome`."""
    return launch(_run, 1, module, arguments, before, _LAUNCHER_VARIABLES, timeout=300)[0]


def launched(world, *arguments, module="lightning_coll", before=None):
    """As under a launcher. Returns each rank's `Outcome`."""
    return launch(_run, world, module, arguments, before, (), timeout=300)


def succeeded(*outcomes):
    """The output of the first of ``outcomes``, all of which must have ended well."""
    assert not any(outcome.code for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    return outcomes[0].output


def final_digest(output):
    (digest,) = re.findall(r"^State digest: ([0-9a-f]{16,}) ", output, re.MULTILINE)
    return digest


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def _run(module, arguments, before, unset):
    for name in unset:
        del os.environ[name]
    if before is not None:
        before()
    sys.argv = [module, *map(str, arguments)]
    sys.modules.pop(module if "." in module else None, None)  # another test may have imported the script
    runpy.run_module(module, run_name="__main__", alter_sys=True)

"""Under Lightning's own launchers, with the watchdog's real time limits."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest

from lightning_coll import CollStrategy
from tests.watchdog.drill import Ending, Scripted, assert_all_end, is_running, loader

ROOT = Path(__file__).parents[2]
SPAWNED = """
import lightning.pytorch as pl
from tests.watchdog.test_launchers import fit_and_test

if __name__ == "__main__":
    fit_and_test("spawn")
"""


def fit_and_test(start_method, fault=None):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_PORT"):
        os.environ.pop(name, None)
    strategy = CollStrategy(start_method=start_method, pin_cpus=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=5, **quiet)
    trainer.fit(Scripted(fault), loader())
    if start_method == "fork":
        trainer.test(Scripted(), loader(), verbose=False)


def run_script(*arguments):
    """Unlike the harness, this kills nothing before it has checked that nothing is left."""
    with Path("console.txt").open("w") as console:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=console,
            stderr=console,
            start_new_session=True,
        )
        try:
            code = process.wait(300)
        finally:
            assert_all_end([pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if _in(pid, process.pid)])
    text = Path("console.txt").read_text()
    print(text)
    return code, text


def _in(pid, session):
    try:
        return is_running(pid) and os.getsid(pid) == session
    except OSError:
        return False


def test_healthy_under_fork():
    Ending(1, lambda: fit_and_test("fork")).assert_healthy()


@pytest.mark.slow
def test_healthy_under_spawn():
    Path("spawned.py").write_text(SPAWNED)
    code, console = run_script("spawned.py")
    assert code == 0
    assert "[watchdog]" not in console
    assert "TCPStore" not in console


def test_an_exception_under_fork_reaches_the_parent():
    def fail(module):
        Path(f"{os.getpid()}.pid").touch()
        if module.global_rank == 1:
            raise ValueError("this batch is malformed")

    ending = Ending(1, lambda: fit_and_test("fork", fail))
    assert "Rank 1 failed with ValueError" in ending.report()
    assert len(ending.workers) == 2
    assert "ValueError: this batch is malformed" in ending.console.partition("ProcessRaisedException")[2]


@pytest.mark.slow
def test_the_example_under_the_subprocess_launcher():
    code, console = run_script(ROOT / "examples" / "faults.py", "killed", "--devices", 2)
    assert code == 1
    assert console.count("[watchdog] Rank 1 was killed or crashed, last seen in") == 1
    assert len(list(Path("outputs/faults").glob("watchdog-*-failure.txt"))) == 1

"""The sweep's handling of its jobs' processes, with a shell script in place of the interpreter."""

import os
import signal
import sys
import threading
from pathlib import Path

from lightning_coll.engines.watchdog.processes import wait_until
from tests.cli.commands import alone, is_running


def sweep(script, *arguments, meanwhile=None):
    Path("job").write_text(f"#!/bin/sh\n{script}\n")
    Path("job").chmod(0o755)

    def before():
        sys.executable = os.path.abspath("job")
        threading.Thread(target=meanwhile, daemon=True).start()

    return alone(*arguments, "--multirun", "seed=1,2", "hydra.sweep.dir=tree", before=before)


def test_the_job_after_a_failed_one_runs_and_returns_its_metric(project):
    script = """case "$*" in *seed=1*) exit 3;; esac; echo '{"value": 0.5}' > tree/1/result.json"""
    outcome = sweep(script, *project, "+hydra.callbacks.note._target_=mine.NoteReturns")
    assert outcome.code == 1 and "Job 0 ended with code 3" in outcome.output, outcome.output
    assert float(Path("tree/1/returned").read_text()) == 0.5


def test_sigterm_reaches_the_job_and_ends_the_sweep_and_what_the_job_left():
    def terminate():
        wait_until(lambda: Path("started").exists() and callable(signal.getsignal(signal.SIGTERM)), 100)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    script = "trap 'touch stopped; exit' TERM; sleep 100 & echo $! > worker; touch started; wait"
    outcome = sweep(script, meanwhile=terminate)
    assert outcome.code == 143, outcome.output
    assert Path("stopped").exists() and not Path("tree/1").exists()
    worker = int(Path("worker").read_text())
    wait_until(lambda: not is_running(worker), 10)
    assert not is_running(worker)

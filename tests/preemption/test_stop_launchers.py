"""A signal from outside, to a script that starts its own ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_coll import CollStrategy
from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from tests.checkpoints.toy import At, Toy, read
from tests.harness import launch, run_command

SCRIPT = """
import pathlib
import lightning.pytorch as pl
from lightning_coll.callbacks import RankZeroCheckpoint
from tests.checkpoints.toy import At, Toy

started = At("on_train_batch_end", 2, lambda trainer: pathlib.Path(f"started{trainer.global_rank}").touch())
trainer = pl.Trainer(
    strategy="coll", accelerator="cpu", devices=2, max_epochs=-1, callbacks=[RankZeroCheckpoint("run"), started]
)
try:
    trainer.fit(Toy(workers=1))
except SystemExit as stop:
    pathlib.Path(f"status{trainer.global_rank}").write_text(str(stop.code))
    raise
"""


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_saves_and_ends_the_script_and_its_ranks():
    Path("train.py").write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with open("output", "w") as output:
        script = subprocess.Popen(
            [sys.executable, "train.py"],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
        )
    try:
        deadline = time.monotonic() + 240
        while not (Path("started0").exists() and Path("started1").exists()):
            assert script.poll() is None and time.monotonic() < deadline, Path("output").read_text()
            time.sleep(0.05)
        os.killpg(script.pid, signal.SIGINT)
        assert script.wait(120) == 130, Path("output").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
        script.wait()
    assert [Path(f"status{rank}").read_text() for rank in (0, 1)] == ["130", "130"]
    assert read("run/last.ckpt")["global_step"] >= 2
    assert "Traceback" not in Path("output").read_text()


def fit_forked(*callbacks):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"):
        del os.environ[name]
    strategy = CollStrategy(start_method="fork", pin_cpus=False)
    Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=-1, callbacks=list(callbacks)).fit(Toy())


def forking(number, target):
    parent = os.getpid()
    send = At("on_train_batch_end", 2, lambda _: os.kill(parent if target == "parent" else os.getpid(), number), [1])
    fit_forked(RankZeroCheckpoint("run"), send)


@pytest.mark.parametrize(
    ("number", "target", "code"),
    [(signal.SIGTERM, "parent", 143), (signal.SIGINT, "parent", 130), (signal.SIGTERM, "rank", 143)],
)
def test_the_parent_of_forked_ranks_passes_the_signal_on_and_exits_as_they_do(number, target, code):
    (outcome,) = launch(forking, 1, number, target)
    assert outcome.code == code, outcome.output
    assert read("run/last.ckpt")["global_step"] >= 2


def failing_when_forked():
    fit_forked(OnExceptionCheckpoint("run"), At("on_train_batch_start", 3, lambda _: 1 / 0, [0]))


def test_a_forked_rank_that_fails_saves_its_training_and_the_parent_does_not_overwrite_it():
    (outcome,) = launch(failing_when_forked, 1)
    assert outcome.code == 1
    assert read("run/on_exception.ckpt")["global_step"] == 3, outcome.output


WARNED = """
import os, signal
import lightning.pytorch as pl
from lightning_coll.callbacks import RankZeroCheckpoint
from tests.checkpoints.toy import At, Toy

warning = At("on_train_batch_start", 2, lambda _: os.kill(os.getpid(), signal.SIGUSR1), [0])
trainer = pl.Trainer(strategy="coll", accelerator="cpu", devices=2, callbacks=[RankZeroCheckpoint("run"), warning])
trainer.fit(Toy(), ckpt_path="last")
"""


@pytest.mark.slow
def test_slurms_one_task_reruns_the_script_for_its_ranks_and_requeues():
    Path("train.py").write_text(WARNED)
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    Path("scontrol").chmod(0o755)
    os.environ["PATH"] = f"{os.getcwd()}{os.pathsep}{os.environ['PATH']}"
    variables = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_STEP_ID"), "0")
    variables |= {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "41", "PYTHONPATH": str(Path(__file__).parents[2])}
    result = run_command([sys.executable, "train.py"], env=variables)
    assert result.returncode == 143, result.stdout
    assert (Path("requests").read_text(), read("run/last.ckpt")["global_step"]) == ("requeue 41\n", 3)

"""The warning that Slurm or submitit gives before it ends a job."""

import faulthandler
import os
import signal
import time
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_coll import CollStrategy
from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.engines.checkpoints import archive
from tests.checkpoints.toy import At, Toy, fit, read
from tests.collectives.helpers import set_launch_variables
from tests.harness import launch, run_ranks

SBATCH = {"SLURM_JOB_ID": 41, "SLURM_JOB_NAME": "train", "SLURM_NTASKS": 1, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SBATCH |= {"SLURM_NODEID": 0}
ONE_TASK = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}


@pytest.fixture(autouse=True)
def scontrol():
    """As the real one, it sends SIGTERM to the job."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> events\nkill -TERM $PPID\n')
    Path("scontrol").chmod(0o755)
    Path("events").touch()
    os.environ["PATH"] = f"{os.getcwd()}{os.pathsep}{os.environ['PATH']}"


def events():
    return Path("events").read_text().splitlines()


def note(event):
    with open("events", "a") as file:
        print(event, file=file)


def warn(number, pid=None, ranks=(1,)):
    return At("on_train_batch_start", 1, lambda _: os.kill(pid or os.getpid(), number), ranks)


def fit_own_ranks(number, ckpt_path="last", **options):
    """The signal goes to the process that Slurm has started, and to no other."""
    callbacks = [RankZeroCheckpoint("run"), warn(number, os.getpid())]
    strategy = CollStrategy(start_method="fork", pin_cpus=False)
    options |= {"accelerator": "cpu", "devices": 2, "max_epochs": -1, "limit_val_batches": 0, "logger": False}
    Trainer(strategy=strategy, callbacks=callbacks, **options).fit(Toy(), ckpt_path=ckpt_path)


@pytest.mark.parametrize(
    ("variables", "ckpt_path", "plugin", "requeues"),
    [
        (ONE_TASK, "last", None, True),
        (SBATCH | {"SLURM_JOB_NAME": "bash"}, "last", None, True),
        (SBATCH | {"SLURM_JOB_NAME": "bash"}, None, None, False),
        (ONE_TASK, "last", {"auto_requeue": False}, False),
        ({}, "last", None, False),
    ],
    ids=["one task", "named bash", "it would start afresh", "no auto_requeue", "no Slurm"],
)
def test_a_task_that_starts_its_own_ranks_saves_on_the_warning(variables, ckpt_path, plugin, requeues):
    def run():
        set_launch_variables(**variables)
        fit_own_ranks(signal.SIGUSR1, ckpt_path, plugins=plugin and [SLURMEnvironment(**plugin)])

    (outcome,) = launch(run, 1)
    assert outcome.code == 143, outcome.output
    assert read("run/last.ckpt")["global_step"] >= 2
    assert events() == ["requeue 41"] * requeues


class Uploader(CSVLogger):
    def after_save_checkpoint(self, checkpoint_callback):
        note("upload")

    def finalize(self, status):
        note(status)


@pytest.mark.parametrize("plugins", [[], [AsyncCheckpointIO]], ids=["default", "AsyncCheckpointIO"])
def test_the_requeue_comes_after_the_write_and_before_uploads_and_any_exit_and_is_no_failure(plugins):
    def run():
        save = archive.save
        archive.save = lambda *args: (time.sleep(0.3), save(*args), note("written"))
        os.environ["SLURM_JOB_ID"] = "41"  # as for torchrun inside srun
        options = {"logger": Uploader("."), "plugins": [kind() for kind in plugins], "max_epochs": -1}
        fit(RankZeroCheckpoint("run"), warn(signal.SIGUSR1), ckpt_path="last", **options)

    outcomes = launch(run, 2)
    assert [outcome.code for outcome in outcomes] == [143, 143], outcomes[0].output
    assert events() == ["written", "requeue 41", "upload", "finished", "finished"]


def test_a_user_signal_that_the_program_uses_stays_its_own():
    def run():
        faulthandler.register(signal.SIGUSR1)
        signal.signal(signal.SIGUSR2, lambda *_: note("own"))
        return fit(warn(signal.SIGUSR1, ranks=[0]), warn(signal.SIGUSR2, ranks=[0]), max_steps=4).global_step

    assert run_ranks(run, 1) == [4]
    assert events() == ["own"]


class Resubmitted:
    def __call__(self):
        pass

    def checkpoint(self):
        import submitit

        note(f"resubmitted after step {read('run/last.ckpt')['global_step']}")
        return submitit.helpers.DelayedSubmission(self)


def enter_submitit(task):
    """What submitit does in a task before it calls the job's function."""
    import submitit

    os.environ.update(SUBMITIT_EXECUTOR="local", SUBMITIT_FOLDER=os.getcwd())
    os.environ.update(SUBMITIT_LOCAL_JOB_ID="7", SUBMITIT_LOCAL_GLOBALID=task)
    job, environment = submitit.helpers.DelayedSubmission(Resubmitted()), submitit.JobEnvironment()
    job.set_timeout(60, 3)
    environment._handle_signals(environment.paths, job)


def test_submitit_requeues_once_its_tasks_have_saved():
    pytest.importorskip("submitit")

    def run():
        enter_submitit(os.environ["RANK"])
        fit(RankZeroCheckpoint("run"), warn(signal.SIGUSR2, ranks=[0, 1]), ckpt_path="last", max_epochs=-1)

    outcomes = launch(run, 2)
    assert [outcome.code for outcome in outcomes] == [144, 143], outcomes[0].output  # 144 asks for the requeue
    assert events() == ["resubmitted after step 2"]


def test_submitit_requeues_once_the_ranks_that_its_task_forked_have_saved():
    pytest.importorskip("submitit")

    def run():
        set_launch_variables()
        enter_submitit("0")
        fit_own_ranks(signal.SIGUSR2)

    (outcome,) = launch(run, 1)
    assert outcome.code == 144, outcome.output
    assert events() == [f"resubmitted after step {read('run/last.ckpt')['global_step']}"]

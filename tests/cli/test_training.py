"""``lightning-coll`` from start to end: its outputs, its resume and its sweeps."""

import json
import math
import os
import pickle
import re
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest

from lightning_coll.cli.report import Report
from lightning_coll.cli.sweep import read_result, write_result
from tests.cli.commands import QUIET, alone, final_digest, is_running, launched, succeeded
from tests.harness import run_command

JOB = """
defaults: [lightning_coll, _self_, {override strategy: reduce_scatter}]
vars: {number: 7}
model: {_target_: mine.Model, lr: "1e-2", die_at: off, note: "${vars.number}"}
data: {_target_: mine.Data}
trainer: {max_epochs: 1}
hydra: {run: {dir: run}}
"""


def seen(folder, rank):
    return json.loads(Path(folder, f"seen{rank}.json").read_text())


def logged_digests(output):
    return dict(re.findall(r"Digest at step (\d+): (\w+)", output))


def test_fixed_folder_resumes_and_digests_show_where_runs_part(project):
    def run(folder, steps, *more):
        arguments = (f"hydra.run.dir={folder}", f"trainer.max_steps={steps}", "digest_every_n_steps=3", *more)
        return succeeded(*launched(2, *project, *QUIET, "strategy=reduce_scatter", *arguments))

    straight, start, rest = run("a", 12), run("b", 5, "callbacks.checkpoint.every_n_train_steps=2"), run("b", 12)
    assert seen("b", 1)["first_step"] == 5
    assert final_digest(rest) == final_digest(straight) != final_digest(start)
    assert logged_digests(start) | logged_digests(rest) == logged_digests(straight)
    assert list(logged_digests(straight)) == ["3", "6", "9", "12"]

    again = run("b", 12, "model.lr=0.2")  # nothing is left to do
    assert final_digest(again) == final_digest(straight)
    assert again.count("changed") == 1 and "hparams.lr" in again
    assert (
        json.loads(Path("b/result.json").read_text())["value"] == json.loads(Path("a/result.json").read_text())["value"]
    )


def test_a_stopped_run_in_the_default_folder_says_how_to_go_on(project):
    Path("stop.py").write_text(
        "import signal, lightning\n"
        "class Stop(lightning.Callback):\n"
        "    def on_train_batch_end(self, *_): signal.raise_signal(signal.SIGTERM)\n"
    )
    arguments = (*project, *QUIET, "trainer.max_steps=4")
    (stopped,) = launched(1, *arguments, "+callbacks.stop._target_=stop.Stop")
    (override,) = re.findall(r"the same command with (\S+)", stopped.output)
    succeeded(*launched(1, *arguments, override))
    assert stopped.code == 143 and seen(override.partition("=")[2], 0)["first_step"] > 0


def test_whole_run_may_be_kept_in_a_file(project):
    Path("conf/config.yaml").write_text(JOB)
    succeeded(*launched(2, "--config-dir", "conf", *QUIET))
    assert (seen("run", 1)["grad_sync"], seen("run", 1)["note"]) == ("reduce_scatter", "7")
    assert Path("run/checkpoints/epoch=0-step=8.ckpt").exists()


@pytest.mark.slow
def test_torchrun_recovers_from_a_killed_rank_unaided(project):
    arguments = (*project, *QUIET, "trainer.max_steps=12", "callbacks.checkpoint.every_n_train_steps=2")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1")
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    command = [*torchrun, *meeting, "-m", "lightning_coll", *arguments, "hydra.run.dir=run", "model.die_at=7"]
    result = run_command(command, timeout=300)
    assert result.returncode == 0, result.stdout
    assert Path("died").exists() and seen("run", 0)["first_step"] == 7  # the survivor has saved it
    assert final_digest(result.stdout) == final_digest(succeeded(*launched(2, *arguments)))


@pytest.mark.parametrize("chdir", [pytest.param(False, marks=pytest.mark.slow), True])
def test_ranks_of_a_launcher_share_one_folder_and_one_time(project, chdir, tmp_path):
    arguments = ("trainer.max_steps=1", "model.note='at ${now:%S.%f}'", f"hydra.job.chdir={chdir}")
    succeeded(*launched(3, *project, *QUIET, *arguments))
    (folder,) = tmp_path.glob("outputs/*/*")
    assert len({seen(folder, rank)["note"] for rank in range(3)}) == 1
    assert {seen(folder, rank)["cwd"] for rank in range(3)} == {str(folder if chdir else tmp_path)}


@pytest.mark.slow
def test_sweep_outlives_a_failed_job_and_returns_the_metric(project):
    noting = "+hydra.callbacks.note._target_=mine.NoteReturns"
    sweep = ("trainer.devices=2,1", "--multirun", "model.die_at=1", "hydra.sweep.dir=a sweep é")
    outcome = alone(*project, *QUIET, noting, "trainer.max_steps=3", *sweep)
    assert outcome.code == 1 and "Job 0 ended with code" in outcome.output, outcome.output
    failed, passed = Path("a sweep é/0"), Path("a sweep é/1")
    assert (seen(failed, 0)["world"], seen(passed, 0)["world"]) == (2, 1)
    assert not any(is_running(seen(failed, rank)["pid"]) for rank in range(2))
    assert (
        float((passed / "returned").read_text())
        == json.loads((passed / "result.json").read_text())["metrics"]["val_loss"]
    )
    assert not Path("outputs").exists() and not Path("multirun").exists()


def test_result_of_a_diverged_job_is_valid_json(tmp_path):
    write_result(tmp_path, "loss", {"loss": math.nan, "norm": math.inf, "lr": 0.5})
    written = json.loads(Path("result.json").read_text(), parse_constant=pytest.fail)
    assert written["metrics"] == {"loss": "nan", "norm": "inf", "lr": 0.5} and math.isnan(read_result(tmp_path))


def test_spawned_rank_is_as_quiet_as_its_parent():
    with warnings.catch_warnings():
        sent = pickle.dumps(Report(None, resumes=True))
    with warnings.catch_warnings(record=True, action="always") as shown:
        pickle.loads(sent)
        warnings.warn("`isinstance(treespec, LeafSpec)` is deprecated", FutureWarning, stacklevel=1)
        warnings.warn("the user's own", FutureWarning, stacklevel=1)
    assert [str(each.message) for each in shown] == ["the user's own"]


def terminate_once_training():
    def watch():
        log = Path("tree/0/rank0.log")
        while not log.exists() or "Digest at step 1" not in log.read_text():  # before that, there is nothing to save
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.slow
def test_sigterm_saves_the_running_job_and_ends_the_sweep(project):
    sweep = ("-m", "seed=1,2", "trainer.devices=1", "trainer.max_steps=1e6", "hydra.sweep.dir=tree")
    outcome = alone(*project, *QUIET, *sweep, "digest_every_n_steps=1", before=terminate_once_training)
    assert outcome.code == 143, outcome.output
    assert Path("tree/0/checkpoints/last.ckpt").exists() and not Path("tree/1").exists()
    assert not is_running(seen("tree/0", 0)["pid"])


def test_a_full_disk_does_not_fail_a_run_that_has_trained(project):
    Path("run").mkdir()
    Path("run/result.json").symlink_to("/dev/full")
    output = succeeded(*launched(1, *project, *QUIET, "hydra.run.dir=run", "trainer.max_steps=1"))
    assert output.count("No space left") == 1 and "Final metrics" in output

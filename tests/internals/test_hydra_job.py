"""What we rely on inside Hydra's ``run_job`` and Lightning's subprocess launcher."""

import os
import subprocess
import sys

import hydra
import lightning.pytorch as pl
from hydra.experimental.callback import Callback
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver

from lightning_coll.strategy.internals.hydra_job import running_job, spare_this_process, steer_children
from tests.harness import launch, run_ranks


class Noting(Callback):
    ended = False

    def on_job_end(self, config, job_return, **kwargs):
        self.ended = True


def look_inside_a_job():
    noting, found = Noting(), []

    def task(cfg):
        job = running_job()
        found.extend([job.task_config is cfg, job.config.hydra.runtime.output_dir])
        job.callbacks.append(noting)

    task.__module__ = "__main__"
    sys.argv = ["app", "hydra.run.dir=run"]
    hydra.main(version_base="1.3")(task)()
    return *found, noting.ended


def test_running_job_has_the_configs_and_the_live_callbacks(tmp_path):
    assert running_job() is None
    assert run_ranks(look_inside_a_job, 1) == [(True, str(tmp_path / "run"), True)]


def test_children_get_the_handover_and_their_list_is_the_launchers(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda command, env, cwd: (command, env))
    strategy, lists = pl.Trainer(accelerator="cpu", devices=3, strategy="ddp", logger=False).strategy, []
    steer_children(strategy, lambda: (["a=1"], {"HANDED": "over"}), lists.append)
    strategy.launcher._call_children_scripts()
    assert lists[0] is strategy.launcher.procs and "HANDED" not in os.environ
    seen = [(command[-1], env["HANDED"], env["LOCAL_RANK"]) for command, env in lists[0]]
    assert seen == [("a=1", "over", "1"), ("a=1", "over", "2")]


def watch_a_failing_child(spared):
    child = subprocess.Popen(["sh", "-c", "read line; exit 3"], stdin=subprocess.PIPE)
    observer = _ChildProcessObserver(os.getpid(), [child], sleep_period=0.01)
    observer.start()
    spare_this_process(lambda: spared)
    child.stdin.close()
    observer.join()


def test_launcher_kills_this_process_unless_it_is_spared():
    assert [launch(watch_a_failing_child, 1, spared)[0].code for spared in (True, False)] == [0, -9]

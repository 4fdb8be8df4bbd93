"""The running job: what we rely on inside Hydra's ``run_job`` and Lightning's subprocess launcher."""

import os
import pickle
import subprocess
import sys

import hydra
import lightning.pytorch as pl
import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from omegaconf import OmegaConf

from lightning_coll import CollError, CollStrategy
from lightning_coll.engines.hydra_jobs.job import Job
from lightning_coll.strategy.hydra_jobs.adapter import spare_this_process
from tests.collectives.helpers import set_launch_variables
from tests.harness import launch, run_ranks


def run_app(task, *arguments):
    """In a forked process: ``task(cfg)`` as a Hydra app that was started from a shell. Returns each job's result."""
    results = []

    def main(cfg):
        results.append(task(cfg))

    set_launch_variables()
    os.environ["HYDRA_FULL_ERROR"] = "1"
    main.__module__, sys.argv = "__main__", ["app", *arguments]
    hydra.main(version_base="1.3")(main)()
    return results


def now():
    return OmegaConf.create(["${now:%M%S.%f}"])[0]


def test_the_job_is_found_once_and_stops_the_clock_until_it_ends(tmp_path):
    def task(cfg):
        job = Job.current()
        return job is Job.current(), job.folder, now() == now()

    assert Job.current() is None
    inside, clock_runs = run_ranks(lambda: (run_app(task, "hydra.run.dir=run"), now() != now()), 1)[0]
    assert inside == [(True, tmp_path / "run", True)] and clock_runs


def test_a_spawned_rank_gets_the_folder_and_the_time(tmp_path):
    def run():
        ((sent, then),) = run_app(lambda _: (pickle.dumps(Job.current().for_spawned()), now()), "hydra.run.dir=run")
        assert not HydraConfig.initialized()
        pickle.loads(sent).enter()
        return HydraConfig.get().runtime.output_dir, now() == then

    assert run_ranks(run, 1) == [(str(tmp_path / "run"), True)]


def three_ranks():
    return pl.Trainer(accelerator="cpu", devices=3, strategy=CollStrategy(), logger=False)


def test_children_get_the_handover_and_their_list_is_the_launchers():
    def task(cfg):
        launcher, command_line = three_ranks().strategy.launcher, sys.argv
        subprocess.Popen = lambda command, env, cwd: (command, env)
        launcher._call_children_scripts()
        assert Job.current().children is launcher.procs
        assert sys.argv is command_line and "LIGHTNING_COLL_HYDRA_JOB" not in os.environ
        return [
            ("+a=1" in words, env["LOCAL_RANK"], "LIGHTNING_COLL_HYDRA_JOB" in env) for words, env in launcher.procs
        ]

    assert run_ranks(run_app, 1, task, "+a=1") == [[[(True, "1", True), (True, "2", True)]]]


def test_a_trainer_that_was_built_in_a_job_can_be_pickled():
    def task(cfg):
        return pickle.loads(pickle.dumps(three_ranks())).num_devices

    assert run_ranks(run_app, 1, task) == [[3]]


def test_a_job_of_a_sweep_fails_with_its_rank_and_leaves_the_process_as_it_was():
    found = []

    def task(cfg):
        found.append((os.environ.get("MASTER_PORT"), torch.get_num_threads()))
        Job.current().children.append(subprocess.Popen(["sh", "-c", f"exit {cfg.code}"]))
        os.environ["MASTER_PORT"] = "1234"
        torch.set_num_threads(torch.get_num_threads() + 1)

    def run():
        with pytest.raises(CollError, match="Local rank 1 ended with code 3"):
            run_app(task, "--multirun", "+code=3,0")
        return found

    ((first, second),) = run_ranks(run, 1)
    assert first == second


def watch_a_failing_child(spared):
    child = subprocess.Popen(["sh", "-c", "read line; exit 3"], stdin=subprocess.PIPE)
    observer = _ChildProcessObserver(os.getpid(), [child], sleep_period=0.01)
    observer.start()
    spare_this_process(lambda: spared)
    child.stdin.close()
    observer.join()


def test_launcher_kills_this_process_unless_it_is_spared():
    assert [launch(watch_a_failing_child, 1, spared)[0].code for spared in (True, False)] == [0, -9]

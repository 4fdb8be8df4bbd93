"""Ranks of a healthy job may finish far apart."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_coll.engines.watchdog.peers import current_peers
from lightning_coll.engines.watchdog.processes import wait_until
from tests.harness import make_trainer
from tests.watchdog.drill import Ending, Scripted, fit, hurry, loader, side_by_side

LONG_S = 8


def upload_on_a_thread():
    def upload():
        with open("/dev/zero", "rb") as file:
            for _ in range(10 * LONG_S):
                file.read(2**20)
                time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        pool.submit(upload).result()


def upload_by_a_command():
    command = f"for i in $(seq {5 * LONG_S}); do head -c 1000000 /dev/zero > /dev/null; sleep 0.2; done"
    subprocess.run(["sh", "-c", command], check=True)


def a_single_call_that_works_may_outlast_the_timeout(upload):
    callback = LambdaCallback(on_fit_end=lambda trainer, _: trainer.is_global_zero and upload())
    Ending(2, lambda: fit(None, {"hang_timeout_s": 5}, callbacks=[callback]) and None).assert_healthy()


def a_clean_exit_lets_another_rank_finish_its_work(slow_rank):
    def leave(module):
        if module.global_rank == slow_rank:
            wait_until(current_peers().processes[1 - slow_rank].has_ended, 100)
            time.sleep(3)
            Path("exported").touch()
        sys.exit(0)

    ending = Ending(2, lambda: fit(leave, timing={"linger_s": 0.5}))
    assert (ending.codes, ending.files) == ([0, 0], [])
    assert Path("exported").exists()


def a_collective_after_a_catch_waits_for_a_late_rank(first_call):
    def prune(module):
        if module.global_rank == 0:
            wait_until(Path("caught").exists, 100)
            time.sleep(2)
        raise KeyError("pruned")

    def run():
        hurry(linger_s=0.2, cleanup_s=0.2)
        trainer = make_trainer(max_steps=5)
        with pytest.raises(KeyError):
            trainer.fit(Scripted(prune), loader())
        Path("caught").touch()
        if first_call == "broadcast":
            return trainer.strategy.broadcast(trainer.global_rank)
        if trainer.is_global_zero:  # the other rank has gone on to its next run
            trainer.save_checkpoint("alone.ckpt")
        return fit().global_step

    assert Ending(2, run).values == [0 if first_call == "broadcast" else 5] * 2


@side_by_side(
    (a_single_call_that_works_may_outlast_the_timeout, upload_on_a_thread),
    (a_single_call_that_works_may_outlast_the_timeout, upload_by_a_command),
    (a_clean_exit_lets_another_rank_finish_its_work, 0),
    (a_clean_exit_lets_another_rank_finish_its_work, 1),
    (a_collective_after_a_catch_waits_for_a_late_rank, "broadcast"),
    (a_collective_after_a_catch_waits_for_a_late_rank, "a save on one rank"),
)
def test_late_ranks(check, variant):
    check(variant)

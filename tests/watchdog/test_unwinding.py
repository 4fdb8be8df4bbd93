"""Once the job has ended, every rank unwinds, under a deadline. The teardown is part of the run."""

import multiprocessing.util
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.engines.checkpoints import archive
from lightning_coll.engines.watchdog import watchdog
from lightning_coll.engines.watchdog.processes import wait_until
from lightning_coll.strategy.watchdog import recovery
from tests.harness import make_trainer
from tests.watchdog.drill import Ending, fit, hurry, line_of, loader, side_by_side
from tests.watchdog.test_catching import Deep, after_some_buckets_on_rank_zero
from tests.watchdog.test_deaths import raising


def as_script(function):
    """Runs the exit handlers that the harness skips, and returns the files that exist when the process would end."""
    multiprocessing.util._finalizer_registry.clear()
    try:
        function()
    finally:
        multiprocessing.util._exit_function()
        Path(f"exit{os.environ['RANK']}").write_text(" ".join(map(str, Path().rglob("*"))))


def peers_run_their_finally_blocks_before_any_rank_exits():
    def fault(module):
        raising(1)(module)
        if module.global_rank == 2:
            time.sleep(1e6)

    def script():
        try:
            fit(fault)
        finally:
            time.sleep(1.0 * (os.environ["RANK"] != "1"))
            Path(f"finally{os.environ['RANK']}").touch()

    ending = Ending(3, lambda: as_script(script))
    assert ending.codes == [1, 1, 1]
    assert {"finally0", "finally1", "finally2"} <= set(Path("exit1").read_text().split())
    assert "Traceback" not in ending.outputs[2]
    assert "TCPStore" not in ending.console


def a_rank_that_cannot_unwind_still_ends():
    def fault(module):
        raising(1)(module)
        if module.global_rank == 2:  # as in native code, no signal reaches it
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 8])
            time.sleep(1e6)

    def script():
        try:
            fit(fault, timing={"settle_s": 0.5, "cleanup_s": 4})
        finally:
            time.sleep(1e6)

    assert Ending(3, script).codes == [1, 1, 1]


def a_write_that_outlasts_every_deadline_is_finished():
    def script():
        save = archive.save
        archive.save = lambda *args: time.sleep(9) or save(*args)
        saver = RankZeroCheckpoint("saved", "slow", every_n_train_steps=2)
        fit(raising(1), timing={"settle_s": 0.5, "cleanup_s": 3}, callbacks=[saver])

    assert Ending(2, lambda: as_script(script)).codes == [1, 1]
    assert "saved/slow.ckpt" in Path("exit1").read_text().split()


def hang_on_rank_one(trainer, *_, **__):
    if trainer.global_rank == 1:
        time.sleep(1e6)


def a_hang_in_the_last_hook_is_reported():
    ending = Ending(2, lambda: fit(None, {"hang_timeout_s": 3}, callbacks=[LambdaCallback(teardown=hang_on_rank_one)]))
    assert f"Rank 1 did not arrive: it is in user code at {line_of(hang_on_rank_one, 'sleep')}" in ending.report()


class Unmovable(Deep):
    def cpu(self):
        time.sleep(1e6)


def a_hang_in_the_teardown_of_a_failed_run_is_reported():
    def script():
        hurry(cleanup_s=2)
        trainer = make_trainer({"hang_timeout_s": 3, "bucket_mb": 1e-4}, max_steps=5)
        trainer.fit(Unmovable(after_some_buckets_on_rank_zero), loader())

    assert "failed with MemoryError, and then hung" in Ending(2, script).report()


def collectives_that_only_some_ranks_launched_are_aborted_before_the_model_moves():
    class Checked(Deep):
        def cpu(self):
            self.found = dist.group.WORLD in aborted
            return self

    def script():
        dist.ProcessGroup.abort = lambda group: aborted.append(group)
        module = Checked(after_some_buckets_on_rank_zero)
        with pytest.raises(MemoryError):
            make_trainer({"bucket_mb": 1e-4}, max_steps=5).fit(module, loader())
        return module.found

    aborted = []
    assert Ending(2, script).values == [True, True]


def weights_that_waited_for_an_aborted_collective_are_not_saved():
    def script():
        recovery._device_wait = lambda *_, **__: threading.Event().wait  # a GPU whose stream never drains
        fit(raising(1), callbacks=[ModelCheckpoint("saved", save_on_exception=True)])

    assert "Rank 0 saves nothing" in Ending(2, script).outputs[0]
    assert not list(Path().rglob("*.ckpt"))


def a_report_that_cannot_be_written_ends_nothing():
    def full_disk(*_, **__):
        Path("tried").touch()
        raise OSError(28, "No space left on device")

    def script():
        watchdog._append = full_disk
        return fit(lambda module: module.global_rank and wait_until(Path("tried").exists, 100), timing={"report_s": 1})

    ending = Ending(2, lambda: script().global_step)
    assert ending.values == [5, 5]
    assert "No space left on device" in ending.console


@side_by_side(
    [peers_run_their_finally_blocks_before_any_rank_exits],
    [a_rank_that_cannot_unwind_still_ends],
    [a_write_that_outlasts_every_deadline_is_finished],
    [a_hang_in_the_last_hook_is_reported],
    [a_hang_in_the_teardown_of_a_failed_run_is_reported],
    [collectives_that_only_some_ranks_launched_are_aborted_before_the_model_moves],
    [weights_that_waited_for_an_aborted_collective_are_not_saved],
    [a_report_that_cannot_be_written_ends_nothing],
)
def test_endings(check):
    check()

"""No alarm, and nothing left behind, where nothing is wrong."""

import faulthandler
import os
import signal
import subprocess
import threading
import time
from ctypes import PyDLL
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_coll import CollStrategy, ConfigError
from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.engines.watchdog.long_work import set_backend_timeouts
from lightning_coll.engines.watchdog.peers import current_peers
from lightning_coll.engines.watchdog.processes import wait_until
from lightning_coll.engines.watchdog.timing import TIMING
from tests.harness import make_trainer
from tests.watchdog.drill import Ending, Scripted, fit, hurry, loader, separate_hosts, side_by_side


def watchdog_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("watchdog")]


def raise_everywhere(module):
    time.sleep(0.2 * module.global_rank)
    raise ValueError("on all ranks")


def several_runs():
    # Any wait that runs to its limit instead of ending on its condition would outlast the launch.
    TIMING.farewell_s = TIMING.linger_s = TIMING.beat_s = 500
    during = []
    module = Scripted(lambda _: during.append("watchdog" in watchdog_threads()))
    first, failing, unwatched, last = (make_trainer({"hang_timeout_s": s}, max_steps=4) for s in (900, 900, None, 900))
    first.fit(module, loader(workers=1))
    first.test(module, loader(), verbose=False)
    TIMING.beat_s = 0.5
    with pytest.raises(ValueError, match="on all ranks"):
        failing.fit(Scripted(raise_everywhere), loader())
    unwatched.fit(module, loader())
    last.fit(module, loader())
    return during, watchdog_threads(), faulthandler.unregister(signal.SIGRTMIN + 7)


@pytest.mark.parametrize("world", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_runs_follow_each_other_and_leave_no_thread_or_handler(world):
    ending = Ending(world, several_runs)
    ending.assert_healthy()
    assert ending.values == [([world > 1, False, world > 1], [], False)] * world


def test_a_healthy_fit_on_each_backend(backend):
    ending = Ending(3, lambda: fit().global_step, backend)
    ending.assert_healthy()
    assert ending.values == [5] * 3


def test_an_agreed_stop_is_no_failure():
    def preempt(module):
        if module.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    ending = Ending(3, lambda: fit(preempt, max_steps=40) and None)
    assert ending.codes == [143] * 3
    assert not ending.files
    assert "[watchdog]" not in ending.console


class SlowTail(pl.Callback):
    """One rank stays in the teardown until the other has exited."""

    def __init__(self, slow_rank, hold_gil):
        self.slow_rank, self.hold_gil = slow_rank, hold_gil

    def on_train_end(self, trainer, module):
        if trainer.global_rank == self.slow_rank:
            trainer.strategy.context.patches.wrap(trainer.strategy.checkpoints, "teardown", self.dawdle)

    def dawdle(self, teardown):
        if self.hold_gil:
            PyDLL(None).sleep(2)
        time.sleep(1.5)
        teardown()


@side_by_side((0, False, False), (1, False, True), (1, True, False))
def test_a_rank_that_finishes_first_is_not_taken_for_dead(slow_rank, hold_gil, apart):
    timing = {"farewell_s": 1.0} if hold_gil else {}  # so that the slow rank misses rank 0's last beat
    ending = Ending(2, lambda: fit(timing=timing, apart=apart, callbacks=[SlowTail(slow_rank, hold_gil)]) and None)
    assert ending.codes == [0, 0]
    assert not ending.files
    if not hold_gil:
        ending.assert_healthy()


class Slow(Scripted):
    """Each piece of slow work on rank 0 would be reported, while rank 1 waits."""

    def dawdle(self):
        if self.global_rank == 0:
            time.sleep(1.5)
            TIMING.report_s = 1.2  # not all the time: on a busy machine, any step may take that long
            time.sleep(0.4)
            TIMING.report_s = 60

    def training_step(self, batch, batch_idx):
        if self.global_step == 1:
            torch.compile(lambda x: x + 1, backend=lambda graph, _: self.dawdle() or graph.forward)(batch)
        if self.global_step == 2:
            self.trainer.save_checkpoint("slow.ckpt")
        if self.global_step == 3:
            with self.trainer.strategy.long_work(600):
                self.dawdle()
        return super().training_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        self.dawdle()


def slow_work():
    hurry()
    separate_hosts()
    trainer = make_trainer({"hang_timeout_s": 600}, max_steps=5)
    module = Slow()
    trainer.fit(module, loader())


def a_slow_compile_checkpoint_or_announced_work_raises_no_alarm():
    Ending(2, slow_work).assert_healthy()
    assert Path("slow.ckpt").exists()


def a_slow_plugin_raises_no_alarm_in_the_background_or_in_the_search_for_last():
    module = Scripted()

    class SlowIO(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            Slow.dawdle(module)
            super().save_checkpoint(*args, **kwargs)

        def load_checkpoint(self, path, **options):
            Slow.dawdle(module)
            return super().load_checkpoint(path, **options)

    def run():
        hurry()
        for _ in range(2):
            saver = RankZeroCheckpoint("saved", every_n_train_steps=2)
            trainer = make_trainer({"checkpoint_io": SlowIO()}, callbacks=[saver], max_steps=2)
            trainer.fit(module, loader(), ckpt_path="last")
        assert trainer.ckpt_path

    Ending(2, run).assert_healthy()


@side_by_side((600, 3.5, 0.5, False), (0, 100, 0, True), (600, 0, 100, True))
def test_long_work_between_two_runs_stops_the_clock_and_its_end_restarts_it(announced_s, inside_s, after_s, reported):
    def work(seconds):
        wait_until(lambda: any(Path().glob("watchdog-*")), seconds)

    def run():
        trainer = fit()
        TIMING.report_s = 2.5
        if trainer.global_rank == 0:
            with trainer.strategy.long_work(announced_s):
                work(inside_s)
            work(after_s)
        trainer.test(Scripted(), loader(), verbose=False)

    ending = Ending(2, run)
    assert ending.codes == [0, 0]
    assert ("Rank 0 did not arrive: outside this run" in ending.console) == reported


def the_backends_own_timeout_does_not_cut_long_work_short():
    def work(module):
        with module.trainer.strategy.long_work(600):
            time.sleep(4.0 * (module.global_rank == 0))

    class Impatient(pl.Callback):
        def setup(self, trainer, module, stage):
            set_backend_timeouts(timedelta(seconds=3))

    Ending(2, lambda: fit(work, callbacks=[Impatient()]) and None).assert_healthy()


def a_job_that_was_suspended_as_a_whole_goes_on():
    def suspend(module):
        if module.global_rank == 1:
            both = " ".join(str(process.pid) for process in current_peers().processes)
            script = f"sleep 0.5; kill -STOP {both}; sleep 6; kill -CONT {both}; sleep 0.5"
            subprocess.run(["sh", "-c", script], check=True)

    Ending(2, lambda: fit(suspend, {"hang_timeout_s": 5}) and None).assert_healthy()


def a_beat_that_fails_is_followed_by_others():
    def run_out_of_threads(module):
        start, refused, peers = threading.Thread.start, [], current_peers()

        def refuse(thread):
            refused.append(thread)
            raise RuntimeError("can't start new thread")

        threading.Thread.start = refuse
        wait_until(lambda: len(refused) > 1, 20)
        threading.Thread.start, sequence = start, peers.last_beat.sequence
        wait_until(lambda: peers.last_beat.sequence > sequence + 1, 20)
        assert peers.last_beat.sequence > sequence + 1

    ending = Ending(2, lambda: fit(run_out_of_threads) and None)
    assert (ending.codes, ending.files) == ([0, 0], [])
    assert ending.console.count("Rank 1 missed a heartbeat (RuntimeError: can't start new thread)") == 1


def a_quiet_rank_upsets_no_count_of_torchs_debug_mode():
    def pause(module):
        if module.global_rank == 1:
            PyDLL(None).sleep(2)

    def run():
        torch.distributed.set_debug_level(torch.distributed.DebugLevel.DETAIL)
        return fit(pause).strategy.broadcast("in step")

    ending = Ending(2, run)
    ending.assert_healthy()
    assert ending.values == ["in step"] * 2


@side_by_side(
    [a_beat_that_fails_is_followed_by_others],
    [a_quiet_rank_upsets_no_count_of_torchs_debug_mode],
    [a_slow_compile_checkpoint_or_announced_work_raises_no_alarm],
    [a_slow_plugin_raises_no_alarm_in_the_background_or_in_the_search_for_last],
    [the_backends_own_timeout_does_not_cut_long_work_short],
    [a_job_that_was_suspended_as_a_whole_goes_on],
)
def test_slow_but_healthy(check):
    check()


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60", None, True])
def test_long_work_refuses_what_is_no_duration(seconds):
    with pytest.raises(ConfigError, match="in seconds"):
        CollStrategy().long_work(seconds)


def test_long_work_outside_any_run_just_runs_the_block():
    with pytest.raises(KeyError), CollStrategy().long_work(60):
        raise KeyError

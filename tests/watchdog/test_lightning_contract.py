"""What the watchdog's adapter takes for granted about Lightning."""

import subprocess
import sys
import threading

import lightning.pytorch as pl
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver

from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.watchdog.loops import batches_done, before_launcher_kills
from tests.harness import run_ranks
from tests.watchdog.drill import Scripted, loader


def count_batches():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=1, max_steps=3, limit_test_batches=2, **quiet)
    trainer.fit(Scripted(), loader())
    after_fit = batches_done(trainer)
    trainer.test(Scripted(), loader(), verbose=False)
    return after_fit, batches_done(trainer)


def test_the_loops_count_finished_batches():
    assert run_ranks(count_batches, 1) == [((3, 0), (3, 2))]


def order_of_endings():
    seen = []

    class Last(pl.Callback):
        def on_test_end(self, trainer, module):
            seen.append("hook")

        def teardown(self, trainer, module, stage):
            seen.append("teardown")

    trainer = pl.Trainer(accelerator="cpu", devices=1, logger=False, callbacks=[Last()], enable_progress_bar=False)
    LoopEvents(trainer, Patches()).all_loops.after(Order.WATCHDOG, lambda: seen.append("action"))
    return list(trainer.test(Scripted(), loader(), verbose=False)[0]), seen


def test_an_action_runs_after_the_loops_hooks_and_keeps_their_results():
    assert run_ranks(order_of_endings, 1) == [(["test_loss"], ["hook", "action", "teardown"])]


def test_the_observer_runs_our_action_before_it_kills():
    failing = subprocess.Popen([sys.executable, "-S", "-c", "input(); raise SystemExit(3)"], stdin=subprocess.PIPE)
    victim = subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE)
    observer = _ChildProcessObserver(main_pid=victim.pid, child_processes=[failing], sleep_period=0.01)
    observer.start()
    seen = []
    before_launcher_kills(Patches(), lambda: seen.append((threading.current_thread(), victim.poll())))
    failing.communicate(b"\n")
    observer.join(60)
    with victim:
        assert victim.wait(60) < 0
    assert seen == [(observer, None)]

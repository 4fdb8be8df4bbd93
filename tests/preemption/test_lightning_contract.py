"""What the preemption adapter takes for granted about Lightning."""

import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.loop_events import LoopEvents
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.preemption import launchers
from tests.checkpoints.toy import At, Toy
from tests.harness import run_ranks


def stock_trainer(*callbacks, **options):
    return Trainer(accelerator="cpu", callbacks=list(callbacks), logger=False, enable_checkpointing=False, **options)


def with_stock_lightning():
    seen = []

    def look(trainer):
        seen.append((signal.getsignal(signal.SIGTERM), names.is_accumulating(trainer)))

    looks = At("on_train_batch_start", 0, look), At("on_validation_start", 6, look)
    trainer = stock_trainer(*looks, max_epochs=1, accumulate_grad_batches=2, limit_val_batches=2)
    events = LoopEvents(trainer, Patches())
    events.install_signal_handlers.skip()
    events.share_sigterm.skip()
    trainer.fit(Toy())
    handler = signal.getsignal(signal.SIGTERM)
    assert seen == [(handler, True), (handler, False)]

    mark = At("on_train_batch_end", 1, lambda trainer: names.received_sigterm.set(trainer, True))
    with pytest.raises(SystemExit):
        stock_trainer(mark, max_epochs=1).fit(Toy())


def test_the_loops_pass_through_the_patched_names():
    run_ranks(with_stock_lightning, 1)


def test_the_requeue_file_is_the_one_that_lightning_looks_for():
    trainer = stock_trainer()
    Path(path := names.requeue_path(trainer, ".")).touch()
    assert trainer._checkpoint_connector._hpc_resume_path == os.path.abspath(path)
    assert names.requeue_path(trainer, ".") != path


@pytest.mark.parametrize("start_method", ["popen", "spawn", "fork"])
def test_launchers_are_told_apart_and_list_their_processes(start_method):
    strategy = stock_trainer(strategy=DDPStrategy(start_method=start_method), devices=2).strategy
    launchers.ForwardingLauncher.replace_stock(strategy)
    assert isinstance(strategy.launcher, names.ForkLauncher) == (start_method != "popen")
    assert getattr(strategy.launcher, "_start_method", "popen") == start_method
    assert strategy.launcher.procs == []

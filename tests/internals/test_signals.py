"""What internals/signals.py takes for granted about Lightning."""

import signal
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_coll.strategy.internals import signals
from lightning_coll.strategy.patches import Patches
from tests.checkpoints.toy import At, Toy
from tests.harness import run_ranks


def stock_trainer(*callbacks, **options):
    return Trainer(accelerator="cpu", callbacks=list(callbacks), logger=False, enable_checkpointing=False, **options)


def with_stock_lightning():
    seen = []

    def look(trainer):
        seen.append((signal.getsignal(signal.SIGTERM), signals.is_accumulating(trainer)))

    looks = At("on_train_batch_start", 0, look), At("on_validation_start", 6, look)
    trainer = stock_trainer(*looks, max_epochs=1, accumulate_grad_batches=2, limit_val_batches=2)
    signals.disable_stock_handling(trainer, Patches())
    signals.watch_evaluation(trainer, Patches(), lambda: seen.append("batch"), lambda: seen.append("end"))
    trainer.fit(Toy())
    validation, handler = ["batch", "batch", "end"], signal.getsignal(signal.SIGTERM)
    assert seen == [*validation, (handler, True), (handler, False), *validation]

    seen.clear()
    model = Toy()
    model.predict_step = lambda batch: batch
    trainer.predict(model, [1, 2])
    assert seen == validation

    with pytest.raises(SystemExit):
        stock_trainer(At("on_train_batch_end", 1, signals.mark_sigterm), max_epochs=1).fit(Toy())


def test_the_loops_pass_through_the_patched_names():
    run_ranks(with_stock_lightning, 1)


def test_the_requeue_file_is_the_one_that_lightning_looks_for():
    trainer = stock_trainer()
    Path(path := signals.requeue_path(trainer)).touch()
    assert trainer._checkpoint_connector._hpc_resume_path == path != signals.requeue_path(trainer)


@pytest.mark.parametrize("start_method", ["popen", "spawn", "fork"])
def test_launchers_are_told_apart_and_list_their_processes(start_method):
    strategy = stock_trainer(strategy=DDPStrategy(start_method=start_method), devices=2).strategy
    signals.forward_signals_to_ranks(strategy)
    assert signals.forks_ranks(strategy) == (start_method != "popen")
    assert getattr(strategy.launcher, "_start_method", "popen") == start_method
    assert strategy.launcher.procs == []

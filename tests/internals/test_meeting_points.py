"""Where our meeting points lie among Lightning's hooks, checked in one process with a stock strategy."""

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import EarlyStopping

from lightning_coll.strategy.internals import meeting_points
from lightning_coll.strategy.patches import Patches
from tests.metrics.scripted import Recorder, Scripted, numbers, plain_trainer

HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_epoch_end", "on_train_epoch_end")


def noting(base, who, events, hooks=HOOKS):
    methods = {hook: lambda *_, hook=hook: events.append(f"{who} {hook.removeprefix('on_')}") for hook in hooks}
    return type(who, (base,), methods)


def test_the_order_of_hooks_and_meeting_points():
    events, patches = [], Patches()
    monitor = noting(EarlyStopping, "monitor", events, ["on_train_epoch_end"])("loss", strict=False)
    trainer = plain_trainer(max_epochs=1, callbacks=[monitor, noting(pl.Callback, "callback", events, HOOKS[1:])()])
    meeting_points.after_training_step(trainer, patches, lambda: events.append("STEP"))
    meeting_points.after_batch_hooks(trainer, patches, lambda: events.append("BATCH"))
    meeting_points.around_epoch_hooks(trainer, patches, lambda: events.append("START"), lambda: events.append("END"))
    trainer.fit(noting(Scripted, "module", events)(), numbers(1), numbers(1))
    assert events == [
        *("module train_epoch_start", "START"),
        *("STEP", "callback train_batch_end", "module train_batch_end", "BATCH"),
        *("START", "BATCH"),
        *("END", "callback validation_epoch_end", "END", "module validation_epoch_end", "END", "END"),
        *("END", "callback train_epoch_end", "END", "module train_epoch_end", "END", "monitor train_epoch_end", "END"),
    ]


@pytest.mark.parametrize(("every", "accumulate"), [(1, 1), (3, 1), (2, 3), (0, 1)])
def test_we_know_which_steps_go_to_the_loggers(every, accumulate):
    logger, predicted = Recorder(), []
    trainer = plain_trainer(max_epochs=1, logger=logger, log_every_n_steps=every, accumulate_grad_batches=accumulate)
    meeting_points.after_batch_hooks(
        trainer, Patches(), lambda: predicted.append(meeting_points.writes_this_step(trainer))
    )
    trainer.fit(Scripted(train=lambda module, _, index: module.log("index", float(index))), numbers(11, 1))
    assert [index for index, writes in enumerate(predicted) if writes] == logger.column("index")

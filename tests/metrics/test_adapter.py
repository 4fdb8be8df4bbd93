"""Where ranks reduce logged values among Lightning's hooks."""

from unittest.mock import patch

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping

from lightning_coll.strategy.metrics.logged_values import LoggedValues
from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, numbers

HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_epoch_end", "on_train_epoch_end")
PLACES = {"the start of the epoch": "START", "the end of the training batch": "STEP", "the end of the epoch": "END"}


def noting(base, who, events, hooks=HOOKS):
    methods = {hook: lambda *_, hook=hook: events.append(f"{who} {hook.removeprefix('on_')}") for hook in hooks}
    return type(who, (base,), methods)


def hooks_and_reductions():
    events = []
    monitor = noting(EarlyStopping, "monitor", events, ["on_train_epoch_end"])("loss", strict=False)
    trainer = make_trainer(max_epochs=1, callbacks=[monitor, noting(pl.Callback, "callback", events, HOOKS[1:])()])
    with patch.object(LoggedValues, "reduce", lambda _, place, **__: events.append(PLACES[place]) or True):
        trainer.fit(noting(Scripted, "module", events)(), numbers(1), numbers(1))
    return events


def test_the_order_of_hooks_and_reductions():
    assert run_ranks(hooks_and_reductions, 1)[0] == [
        *("module train_epoch_start", "START"),
        *("STEP", "callback train_batch_end", "module train_batch_end", "STEP"),
        "START",
        *("END", "callback validation_epoch_end", "END", "module validation_epoch_end", "END", "END"),
        *("END", "callback train_epoch_end", "END", "module train_epoch_end", "END", "monitor train_epoch_end", "END"),
    ]


def reduced_and_written(every, accumulate):
    logger, reduced = Recorder(), set()
    trainer = make_trainer(max_epochs=1, logger=logger, log_every_n_steps=every, accumulate_grad_batches=accumulate)

    def reduce(_, place, **__):
        if PLACES[place] == "STEP":
            reduced.add(trainer.fit_loop.epoch_loop.batch_idx)
        return True

    with patch.object(LoggedValues, "reduce", reduce):
        trainer.fit(Scripted(train=lambda module, _, index: module.log("index", float(index))), numbers(11, 1))
    return reduced, logger.column("index")


def test_with_no_request_ranks_meet_in_the_first_batch_and_in_those_that_go_to_the_loggers():
    (found,) = run_ranks(lambda: [reduced_and_written(*case) for case in [(1, 1), (3, 1), (2, 3), (0, 1)]], 1)
    assert [len(written) for _, written in found] == [11, 3, 2, 0]
    assert all(reduced == {0, *written} for reduced, written in found)

"""How we read Lightning's counters, checked with a stock strategy."""

from dataclasses import astuple

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_coll.strategy.internals.loop_position import LoopFollower, fit_loop_state, guess_position
from lightning_coll.strategy.patches import Patches
from tests.data.kit import Samples, SaveAt, Validated
from tests.metrics.scripted import plain_trainer

HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")


class Quiet:
    position = None

    def on_window_start(self, *_):
        pass

    on_window_end = on_batches_end = on_window_start


def fit(*callbacks, listener=None):
    trainer = plain_trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=list(callbacks))
    if listener:
        LoopFollower(trainer, Patches(), listener)
    trainer.fit(Validated(lambda: DataLoader(Samples(3))))


def test_the_position_in_each_hook():
    listener, seen = Quiet(), []
    noting = {hook: lambda *_: seen.append(astuple(listener.position)) for hook in HOOKS}
    fit(type("Noting", (pl.Callback,), noting)(), listener=listener)
    assert seen == [
        # epoch, stage, done, taken, last, unfinished, validated, total, logger_step
        (0, "before", 0, 0, False, False, -1, 0, 0),
        (0, "within", 0, 0, False, False, -1, 0, 0),
        (0, "within", 2, 2, False, True, -1, 2, 0),
        (0, "within", 3, 3, True, True, -1, 3, 1),
        (0, "within", 3, 3, True, True, 3, 3, 1),
        (0, "within", 3, 3, True, False, 3, 3, 2),
        (1, "before", 0, 0, False, False, -1, 3, 2),
    ]


def test_the_position_of_a_stock_checkpoint_from_each_hook():
    saver = SaveAt("stock", *HOOKS)
    fit(saver)
    guesses = [guess_position(fit_loop_state(torch.load(path)), 2) for path in saver.saved]
    assert [(at.epoch, at.stage, at.done, at.last, at.unfinished, at.validated) for at in guesses] == [
        (0, "before", 0, False, False, -1),
        (0, "within", 0, False, False, -1),
        (0, "within", 2, False, True, -1),
        (0, "within", 3, True, True, -1),
        (0, "within", 3, True, True, 3),
        (0, "after", 0, False, False, -1),
        (1, "before", 0, False, False, -1),
    ]

"""How we read Lightning's counters."""

import torch
from torch.utils.data import DataLoader

from lightning_coll.strategy.resume.old_records import guess_position
from tests.data.kit import Samples, SaveAt, Validated, stock_trainer
from tests.harness import make_trainer, run_ranks

HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")


def checkpoints(make):
    saver = SaveAt("run", *HOOKS)
    make(max_epochs=1, accumulate_grad_batches=2, callbacks=[saver]).fit(Validated(lambda: DataLoader(Samples(3))))
    return [torch.load(path) for path in saver.saved]


def test_the_position_in_each_hook():
    def run():
        return [tuple(file["lightning_coll"]["resume"]["position"].values()) for file in checkpoints(make_trainer)]

    assert run_ranks(run, 1)[0] == [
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
    guesses = [guess_position(file["loops"]["fit_loop"], 2) for file in checkpoints(stock_trainer)]
    assert [(at.epoch, at.stage, at.done, at.last, at.unfinished, at.validated) for at in guesses] == [
        (0, "before", 0, False, False, -1),
        (0, "within", 0, False, False, -1),
        (0, "within", 2, False, True, -1),
        (0, "within", 3, True, True, -1),
        (0, "within", 3, True, True, 3),
        (0, "after", 0, False, False, -1),
        (1, "before", 0, False, False, -1),
    ]

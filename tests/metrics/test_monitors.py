"""Schedulers, early stops and checkpoints act on the value of one process, however it was logged."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, numbers


class Monitored(Scripted):
    """``stepping`` says who steps the scheduler: Lightning, after each "epoch" or "step", or the module."""

    def __init__(self, stepping, **hooks):
        super().__init__(**hooks)
        self.stepping = stepping

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = ReduceLROnPlateau(optimizer, mode="max")
        self.best = lambda: plateau.best
        if self.stepping == "attribute":
            self.plateau = plateau
        self.step_by_hand = lambda value: plateau.step(value)
        if self.stepping in ("attribute", "number"):
            return optimizer
        config = {"scheduler": plateau, "monitor": "key", "interval": self.stepping}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_epoch_end(self):
        if self.stepping == "attribute":
            self.step_by_hand(self.trainer.callback_metrics["key"].item())
        elif self.stepping == "number":
            self.step_by_hand(10.0 * self.global_rank)


class Overrides(Monitored):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(metric)


class Manual(Monitored):
    def setup(self, stage):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step(self.trainer.callback_metrics["key"])


def logs(ranks=(0, 1), op="mean", **options):
    def hook(module, batch, batch_idx):
        if module.global_rank in ranks:
            module.log("key", getattr(torch, op)(batch.float().square()), reduce_fx=op, **options)

    return hook


class Assigns(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            trainer.callback_metrics["key"] = torch.tensor(7.0)


# The squares of 0 to 4 in validation, of which rank 0 has the even ones. In training, rank r has 2r and 2r + 1.
CASES = {
    "unsynced": ({"step": logs()}, 6),
    "a sum": ({"step": logs(op="sum")}, 30),
    "on rank 1": ({"step": logs([1])}, 5),
    "rank_zero_only on rank 0": ({"step": logs([0], rank_zero_only=True)}, 20 / 3),
    "rank_zero_only on all": ({"step": logs(rank_zero_only=True)}, 20 / 3),
    "a training epoch": ({"train": logs(on_step=True, on_epoch=True)}, 3.5),
    "a training step": ({"train": logs()}, 3.5),
    "assigned": ({}, 7),
}


def fit(model, *callbacks, **options):
    trainer = make_trainer(**{"max_epochs": 1, **options}, callbacks=list(callbacks))
    trainer.fit(model, numbers(4, 2), numbers(5, 2))
    return trainer


def monitors(folder):
    for name, (hooks, value) in CASES.items():
        model, stopper, saver = (
            Monitored("epoch", **hooks),
            EarlyStopping("key"),
            ModelCheckpoint(folder, monitor="key"),
        )
        stopper._check_on_train_epoch_end = saver._save_on_train_epoch_end = name == "a training epoch"
        fit(model, stopper, saver, *[Assigns()] * (not hooks))
        found = [model.best(), float(stopper.best_score), float(saver.best_model_score)]
        assert found == pytest.approx([value] * 3), name

    model, logger = Monitored("step", train=logs()), Recorder()
    saver = ModelCheckpoint(folder, monitor="key", every_n_train_steps=1)
    fit(model, saver, logger=logger, log_every_n_steps=1, limit_val_batches=0)
    assert (model.best(), float(saver.best_model_score)) == (3.5, 3.5)
    assert logger.column("key") == [[0.5], [6.5]][model.global_rank], "a logger keeps the rank's own value"
    model = Monitored("step", train=logs([1]))
    fit(model, limit_val_batches=0)
    assert model.best() == 6.5

    for stepping, value in (("attribute", 6), ("number", 5)):
        model = Monitored(stepping, step=logs())
        fit(model)
        assert model.best() == value, stepping
    for kind in (Overrides, Manual):
        model = kind("epoch", step=logs())
        fit(model)
        assert model.best() == 6, kind
    with pytest.raises(ZeroDivisionError):
        fit(Monitored("epoch", train=lambda *_: 1 / 0))
    assert not hasattr(ReduceLROnPlateau.step, "__wrapped__")


def test_every_monitor_acts_on_one_value(tmp_path):
    run_ranks(monitors, 2, tmp_path)


def stopping(hook, ranks, at_step):
    def ask(self, trainer, *_, **__):
        trainer.should_stop |= trainer.global_rank in ranks and trainer.global_step == at_step

    return type("Stopping", (pl.Callback,), {hook: ask})()


def stops():
    for hook, ranks, asked, expected, options in [
        ("on_train_batch_end", [0, 1], 2, 2, {}),
        ("on_train_batch_start", [1], 1, 2, {}),
        ("on_train_batch_end", [1], 2, 3, {}),
        ("on_train_batch_end", [0], 1, 2, {"accumulate_grad_batches": 2}),
        ("on_validation_batch_start", [1], 2, 2, {"val_check_interval": 2}),
        ("on_train_epoch_end", [0], 6, 6, {}),
        ("on_train_epoch_start", [0], 6, 6, {}),
        ("on_fit_start", [1], 0, 0, {}),
        ("on_train_batch_start", [0], 1, 4, {"min_steps": 4, "min_epochs": 0}),
    ]:
        trainer = make_trainer(max_epochs=3, callbacks=[stopping(hook, ranks, asked)], **options)
        trainer.fit(Scripted(), numbers(12, 1), numbers(2))
        assert (trainer.global_step, trainer.should_stop) == (expected, True), (hook, ranks)


def test_should_stop_on_any_rank_stops_all():
    run_ranks(stops, 2)

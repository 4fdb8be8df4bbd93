"""A run with state of every kind, and faults that strike it in a chosen call of a hook."""

import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import torch
from torchmetrics import MeanMetric

from lightning_coll.callbacks import RankZeroCheckpoint
from tests.data.kit import Validated, fit, outcome, plain, rank, shuffled, world
from tests.watchdog.drill import hurry


class Bug(Exception):
    pass


class Stateful(Validated):
    """Three steps of two batches in each epoch. Every hook leaves a trace in what a checkpoint holds."""

    def __init__(self, loader=lambda: shuffled(12 * world()), own_noise=False):
        super().__init__(loader)
        self.seen, self.losses, self.means = 0, MeanMetric(), []
        self.noise = torch.Generator().manual_seed(rank() * own_noise)
        self.register_buffer("ends", torch.zeros(()))

    def training_step(self, batch):
        self.seen += 1
        loss = super().training_step(batch) * (1 + torch.rand((), generator=self.noise)) * (1 + 1 / self.seen)
        self.losses.update(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=2)
        return loss

    def on_train_epoch_end(self):
        self.ends += 1
        self.means.append([self.losses.compute().item(), self.trainer.callback_metrics["loss_epoch"].item()])
        self.losses.reset()

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["mine"] = self.seen, self.means

    def on_load_checkpoint(self, checkpoint):
        super().on_load_checkpoint(checkpoint)
        self.seen, self.means = checkpoint["mine"]


class Counting(pl.Callback):
    def __init__(self):
        self.calls, self.total, self.draws = {}, torch.zeros(()), []

    def count(self, hook):
        self.calls[hook] = self.calls.get(hook, 0) + 1
        self.total += 1

    def on_train_epoch_start(self, *_):
        self.count("epoch start")

    def on_train_batch_start(self, *_):
        self.count("batch start")

    def on_train_batch_end(self, trainer, module, *_):
        self.count("batch end")
        self.draws.append(torch.rand(()).item())

    def on_validation_batch_end(self, *_):
        self.count("validation")

    def on_train_epoch_end(self, *_):
        self.count("epoch end")

    def state_dict(self):
        return {"calls": self.calls, "total": self.total, "draws": self.draws}

    def load_state_dict(self, state_dict):
        vars(self).update(state_dict)


class Fault(pl.Callback):
    """In the first call of ``hook`` after ``step`` steps, the ``victims`` raise or are killed."""

    reads_gradients = False

    def __init__(self, hook, step, victims=(0,), kill=False):
        self.step, self.kill = step, kill
        setattr(self, hook, self.strike if rank() in victims else lambda *_: None)

    def strike(self, trainer, *_):
        if trainer.global_step >= self.step:
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Bug("the model's own bug")


def train(*faults, folder="run", resume=False, model=Stateful, callbacks=list, saver=None, first=False, **options):
    """Inside a rank. With no ``saver`` options, nothing is saved but a rescue."""
    hurry()
    counting, saver = Counting(), RankZeroCheckpoint(folder, **{"save_top_k": 0, **(saver or {})})
    others = [counting, *callbacks()]
    options = {"accumulate_grad_batches": 2, **options}
    chosen = [*faults, *others, saver] if first else [*others, *faults, saver]
    trainer = fit(model(), "last" if resume else None, callbacks=chosen, **options)
    module = trainer.lightning_module
    return {**outcome(trainer), "counts": plain(counting.state_dict()), "seen": module.seen, "means": module.means}


def saved_step(folder="run"):
    files = list(Path(folder).glob("*.ckpt"))
    assert [file.name for file in files] in ([], ["last.ckpt"])
    return torch.load(files[0], weights_only=True)["global_step"] if files else None

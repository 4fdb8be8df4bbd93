"""A user's own model and data, for the tests of the app."""

import json
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    """At step ``die_at``, rank 1 is killed, once for each working folder."""

    def __init__(self, lr: float, die_at: int | None, note: str | None):
        super().__init__()
        self.save_hyperparameters("lr")
        self.die_at, self.note, self.rate = die_at, note, 1 / (1 / lr)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))

    def on_train_start(self):
        seen = {"pid": os.getpid(), "cwd": os.getcwd(), "note": self.note, "first_step": self.global_step}
        seen |= {"world": self.trainer.world_size, "grad_sync": self.trainer.strategy.options.grad_sync}
        Path(HydraConfig.get().runtime.output_dir, f"seen{self.global_rank}.json").write_text(json.dumps(seen))

    def training_step(self, batch):
        if self.global_step == self.die_at and self.global_rank == 1 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch))

    def loss(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


class Data(pl.LightningDataModule):
    points = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.points, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points[:8], 4)


class NoteReturns(Callback):
    """Writes down what a sweeper is given."""

    def on_job_end(self, config, job_return, **kwargs):
        if config.hydra.mode.name == "MULTIRUN" and job_return.status.name == "COMPLETED":
            Path(config.hydra.runtime.output_dir, "returned").write_text(repr(job_return.return_value))

"""The user's script. All its state and randomness end up in the digest."""

import random
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.fault_drill.faults import MODES, Launch, Progress, Trigger
from lightning_coll import CollStrategy
from lightning_coll.callbacks import RankZeroCheckpoint

MICRO_BATCHES, BATCH_SIZE = 6, 4
EPOCH_STEPS, VALIDATE_EVERY, SAVE_EVERY = 6, 3, 4


class Noisy(Dataset):
    """Augments through all three generators."""

    def __init__(self, size: int, trigger: Trigger | None = None) -> None:
        self.rows = torch.randn(size, 32, generator=torch.Generator().manual_seed(size))
        self.trigger = trigger

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        if self.trigger:
            self.trigger.passes("loader")
        return [self.rows[index] + 0.1 * (torch.randn(32) + np.random.rand() + random.random()) for index in indices]

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.__getitems__([index])[0]


class Tally(pl.Callback):
    """State in a callback and in a buffer, which a step changes before its update."""

    reads_gradients = False

    def __init__(self) -> None:
        self.count = 0

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: Any, optimizer: Any) -> None:
        self.count += 1
        module.tally += self.count

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


class Moments(pl.Callback):
    """Tells the trigger where the rank is, and the drill what it has. With ``digests``, it notes one for each step."""

    reads_gradients = False

    def __init__(self, trigger: Trigger, progress: Progress, digests: Path | None) -> None:
        self._trigger, self._progress, self._digests = trigger, progress, digests

    def on_fit_start(self, *_: Any) -> None:
        self._trigger.passes("start-up")

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._progress.finished[trainer.global_rank] = trainer.global_step
        self._progress.first_digest, self._progress.resumed_at = self._digest(trainer), trainer.global_step

    def on_train_batch_start(self, *_: Any) -> None:
        self._trigger.is_training = True

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._trigger.passes("clipping")

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step > self._progress.finished[trainer.global_rank]:
            self._trigger.end_step(trainer.global_step)
            if self._digests:
                self._digest(trainer)
        self._trigger.passes("batch end")

    def on_validation_batch_start(self, *_: Any) -> None:
        self._trigger.passes("validation")

    def on_train_epoch_end(self, *_: Any) -> None:
        self._trigger.passes("epoch end")

    def on_save_checkpoint(self, *_: Any) -> None:
        self._trigger.passes("save")

    def on_train_end(self, *_: Any) -> None:
        self._trigger.end_training()

    def _digest(self, trainer: Any) -> bytes:
        digest = trainer.strategy.state_digest()
        if self._digests:
            with self._digests.open("a") as file:
                print(digest, file=file)
        return digest.encode()


class Model(pl.LightningModule):
    reads_gradients = False

    def __init__(self, trigger: Trigger) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(32, 96), nn.BatchNorm1d(96), nn.GELU(), nn.Dropout(0.1))
        self.rest = nn.Sequential(nn.Linear(96, 96), nn.GELU(), nn.Linear(96, 32))
        self.register_buffer("tally", torch.zeros(()))
        self._trigger = trigger

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        hidden = self.first(batch)
        hidden.register_hook(lambda _: self._trigger.passes("backward"))  # the first bucket has left by then
        self._trigger.passes("forward")
        loss = nn.functional.mse_loss(self.rest(hidden), batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", nn.functional.mse_loss(self.rest(self.first(batch)), batch), sync_dist=True)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        super().configure_gradient_clipping(optimizer, *args, **kwargs)
        self._trigger.begin_update()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(
    folder: Path, launch: Launch, epochs: int, trigger: Trigger, progress: Progress, digests: Path | None
) -> None:
    pl.seed_everything(0, verbose=False)
    invariant = {"deterministic": "invariant", "micro_batches_per_step": MICRO_BATCHES}
    strategy = CollStrategy(**invariant, grad_sync=MODES[launch.mode], bucket_mb=0.04, pin_cpus=False)
    saver = RankZeroCheckpoint(folder / "checkpoints", every_n_train_steps=SAVE_EVERY, save_last=True)
    trainer = pl.Trainer(
        strategy=strategy,
        callbacks=[Tally(), Moments(trigger, progress, digests), saver],
        plugins=[LightningEnvironment()],  # else each launch would start MPI to see whether that launched it
        accelerator="cpu",
        devices=launch.world,
        max_epochs=epochs,
        gradient_clip_val=0.3,
        val_check_interval=VALIDATE_EVERY * MICRO_BATCHES,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=folder,
    )
    samples = Noisy((EPOCH_STEPS * MICRO_BATCHES + 1) * BATCH_SIZE + 1, trigger)
    data = DataLoader(samples, BATCH_SIZE, shuffle=True, num_workers=launch.workers)
    trainer.fit(Model(trigger), data, DataLoader(Noisy(5 * BATCH_SIZE), BATCH_SIZE), ckpt_path="last")
    progress.last_digest = strategy.state_digest().encode()

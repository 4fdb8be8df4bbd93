"""A small model and the few helpers that the checkpoint tests share."""

import os
import threading
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_coll.engines.checkpoints import archive
from tests.harness import make_trainer


class Toy(pl.LightningModule):
    """48 training samples in batches of 4, so six steps an epoch on two ranks."""

    def __init__(self, workers=0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
        self.data = TensorDataset(torch.randn(48, 4), torch.randn(48, 1))
        self.workers = workers

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=4, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.data, batch_size=4)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class At(pl.Callback):
    """Calls ``action(trainer)`` the first time that ``hook`` runs at ``step``, on ``ranks`` or else on all."""

    def __init__(self, hook, step, action, ranks=None):
        self.done = False

        def call(trainer, *args, **kwargs):
            if trainer.global_step == step and not self.done and (ranks is None or trainer.global_rank in ranks):
                self.done = True
                action(trainer)

        setattr(self, hook, call)


class Gate:
    """A disk that is as slow as the test wants: from now on, each write of this process waits for ``open``."""

    def __init__(self):
        self._opened = threading.Event()
        save = archive.save

        def gated(checkpoint, path):
            assert self._opened.wait(60), "training waited for the write"
            save(checkpoint, path)

        archive.save = gated

    def open(self, *_):
        self._opened.set()

    def close(self, *_):
        self._opened.clear()


def toy_trainer(*callbacks, strategy=None, **options):
    if not isinstance(strategy, str):
        strategy = {"seed": 7, **(strategy or {})}
    return make_trainer(strategy, callbacks=list(callbacks), **{"limit_val_batches": 0, **options})


def fit(*callbacks, model=None, ckpt_path=None, **options):
    trainer = toy_trainer(*callbacks, **options)
    trainer.fit(model or Toy(), ckpt_path=ckpt_path)
    return trainer


def weights(trainer):
    return {name: tensor.cpu().clone() for name, tensor in trainer.lightning_module.state_dict().items()}


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, check_device=False)


def read(path):
    return torch.load(path, weights_only=True)


def names(folder):
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def flip(path):
    """Change one bit of the first layer's weights."""
    content = bytearray(Path(path).read_bytes())
    content[content.index(read(path)["state_dict"]["net.0.weight"].numpy().tobytes()) + 5] ^= 1
    Path(path).write_bytes(content)


def between_fits(trainer, action):
    """Have rank 0 tamper with files while the others wait."""
    trainer.strategy.barrier()
    if dist.get_rank() == 0:
        action()
    trainer.strategy.barrier()

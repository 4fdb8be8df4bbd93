"""No false alarms, and no check passed that was not made. Each module has many habits, to spare runs."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchmetrics import MeanSquaredError

from lightning_coll.callbacks import ShardedEMA
from lightning_coll.examples.gan import GAN
from lightning_coll.verify import samples
from tests.verify.kit import Net, Stream, loader, points, ring, verify
from tests.verify.test_faults import Contrastive, SavesItsCount

INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 3}


class Noisy(Dataset):
    def __init__(self, count=70):
        self.data = points(min(count, 100))
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        inputs, target = self.data[index % len(self.data)]
        return inputs + 0.1 * torch.randn(4) + np.random.rand() / 10, (target + random.random() / 10).round()


class Everyday(Net):
    def __init__(self):
        super().__init__()
        torch.seed()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))
        self.unused, self.error = nn.Linear(2, 2), MeanSquaredError()
        torch.manual_seed(0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * (1 + torch.rand(()) / 10), batch[1]]

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        self.logger.experiment.add_scalar("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.error(self.net(batch[0]), batch[1])
        self.log("error", self.error)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": steps, "interval": "step"}, {"scheduler": plateau, "monitor": "error"}]


class Data(pl.LightningDataModule):
    def __init__(self, workers=0):
        super().__init__()
        self.workers = workers

    def setup(self, stage):
        self.noisy = Noisy()

    def train_dataloader(self):
        return DataLoader(self.noisy, 4, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return loader(shuffle=False)


class WrittenForRanks(SavesItsCount):
    """What depends on the ranks here is right."""

    def setup(self, stage):
        self.generator = torch.Generator().manual_seed(self.global_rank)

    def training_step(self, batch, batch_idx):
        loss = super().training_step([batch[0] + torch.randn(4, generator=self.generator), batch[1]], batch_idx)
        return None if batch_idx == 1 and batch[1][0] > 0 else loss

    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    def on_train_batch_end(self, *_):
        self.previous = self.net[0].weight.detach().clone()  # not saved, but no average either

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01 * self.trainer.world_size)


class ClippingGAN(GAN):
    def manual_backward(self, loss):
        super().manual_backward(loss)
        nn.utils.clip_grad_norm_([each for each in self.parameters() if each.requires_grad], 0.05)


class Tokens(Net):
    def training_step(self, batch, batch_idx):
        count = 1 + int((batch[1] > 0).sum()) % len(batch[1])
        return {"loss": self.loss([batch[0][:count], batch[1][:count]]), "tokens": count}

    def configure_optimizers(self):
        matrices, rest = ([each for each in self.parameters() if (each.ndim == 2) == wanted] for wanted in (1, 0))
        return torch.optim.Adafactor([{"params": matrices}, {"params": rest}])


class Endless(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(torch.distributed.get_rank())
        while True:
            yield (inputs := torch.randn(4, generator=generator)), F.relu(inputs.sum(0, keepdim=True))


def healthy(name, build, skipped, *words, quick=False, **options):
    return pytest.param(build, options, skipped, words, id=name, marks=() if quick else pytest.mark.slow)


HEALTHY = [
    healthy(
        "everyday",
        lambda: (Everyday(), Data()),
        [],
        "updates of 4 steps",
        "from step 6, in mid-epoch",
        "1 rank and 2 have the same bits for 10 steps",
        quick=True,
        grad_sync="reduce_scatter",
        gradient_clip_val=0.5,
        callbacks=[LearningRateMonitor(), ModelCheckpoint("kept")],
        **INVARIANT,
    ),
    healthy(
        "bf16 on three ranks",
        lambda: (Everyday(), Data(workers=1)),
        ["world_size"],
        "each of an epoch's 70 samples comes once, with 2 more",
        devices=3,
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        compression="bf16",
    ),
    healthy("written for ranks", lambda: (WrittenForRanks(), loader()), ["world_size"], accumulate_grad_batches=2),
    healthy("manual", lambda: (ClippingGAN(8), ring()), ["world_size"]),
    healthy("gathers", lambda: (Contrastive(), loader()), ["world_size"], "batches joined", grad_sync="torch_ddp"),
    healthy(
        "lean",
        lambda: (Tokens(), DataLoader(Stream(27, extra=9), 4)),
        ["world_size"],
        "each of an epoch's 27 samples comes once",
        grad_sync="reduce_scatter",
        master_weights=True,
        loss_weight_key="tokens",
        accumulate_grad_batches=2,
        callbacks=[ShardedEMA(decay=0.9)],
    ),
    healthy("uneven", lambda: (Net(), DataLoader(Stream(20, extra=12), 4)), ["world_size"], accumulate_grad_batches=2),
    healthy("tiny", lambda: (Net(), loader(3)), ["world_size"], "at an epoch's end"),
    healthy("idle ranks", lambda: (Net(), loader(30)), ["world_size"], micro_batches_per_step=3),
    healthy(
        "huge, with PowerSGD",
        lambda: (Net(), DataLoader(Noisy(10**7), 512, shuffle=True)),
        ["gradients", "world_size"],
        "the rest of the epoch was not read",
        compression="powersgd",
    ),
    healthy(
        "endless, with local SGD",
        lambda: (Net(), DataLoader(Endless(), 512)),
        ["gradients", "replicas", "world_size"],
        "no sample repeats among the first",
        grad_sync="local_sgd",
        sync_every=4,
    ),
    healthy(
        "replacement on one rank",
        lambda: (Net(), loader(sampler=WeightedRandomSampler([1] * 64, 64))),
        ["replicas", "data", "world_size"],
        "draws with replacement",
        devices=1,
    ),
]


@pytest.mark.parametrize(("build", "options", "skipped", "words"), HEALTHY)
def test_passes(build, options, skipped, words, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 4096)
    report = verify(build, **options)
    print(report)
    assert (report.ok, report.failed, report.skipped) == (True, [], skipped)
    assert [word for word in words if word not in str(report)] == []
    assert "_hparams" not in str(report)
    assert list(tmp_path.iterdir()) == []

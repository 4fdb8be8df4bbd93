"""A healthy module and healthy data, into which the tests plant faults."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import lightning_coll
from lightning_coll.verify import checks, same_run
from lightning_coll.verify.report import skipped


def verify(build, devices=2, **options):
    return lightning_coll.verify(build, devices, **{"hang_timeout_s": 120, **options})


def leave_out(monkeypatch, *names):
    """Each of these checks costs a run."""
    places = {
        "gradients": (checks, "check_gradients"),
        "resume": (same_run, "check_resume"),
        "data": (checks, "_check_data"),
    }
    for name in names:
        monkeypatch.setattr(*places[name], lambda *_: skipped("left out"))


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def points(count=64):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def loader(count=64, **options):
    return DataLoader(points(count), **{"batch_size": 4, "shuffle": "sampler" not in options, **options})


def ring():
    return DataLoader([[inputs[:2]] for inputs, _ in points()], 4)


class Stream(IterableDataset):
    """Rank 0 takes ``extra`` samples more than its share."""

    def __init__(self, count=64, by_rank=True, by_worker=True, extra=0):
        self.data, self.by_rank, self.by_worker, self.extra = points(count), by_rank, by_worker, extra

    def __iter__(self):
        indices = list(range(self.extra, len(self.data)))
        if self.by_rank:
            indices = indices[dist.get_rank() :: dist.get_world_size()]
        indices += range(self.extra if dist.get_rank() == 0 else 0)
        if self.by_worker and (worker := get_worker_info()):
            indices = indices[worker.id :: worker.num_workers]
        return (self.data[index] for index in indices)

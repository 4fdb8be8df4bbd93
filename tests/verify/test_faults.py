"""Each module has one planted fault, which the report must find and explain."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, random_split

from lightning_coll.examples.gan import GAN
from tests.verify.kit import Net, Stream, leave_out, loader, points, ring, verify

INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 2}


class Counts(Net):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(batch) * min(self.calls / 20, 1)


class SavesItsCount(Counts):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["calls"] = self.calls

    def on_load_checkpoint(self, checkpoint):
        self.calls = checkpoint["calls"]


class TransientBuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def training_step(self, batch, batch_idx):
        self.scale.mul_(0.9)
        return self.loss(batch) * self.scale.clone()


class SavesRankZerosMean(Net):
    mean = 0.0

    def training_step(self, batch, batch_idx):
        self.mean = 0.9 * self.mean + 0.1 * batch[0].mean().item()
        return self.loss([batch[0] - self.mean, batch[1]])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mean"] = self.mean

    def on_load_checkpoint(self, checkpoint):
        self.mean = checkpoint["mean"]


class Average(Callback):
    def on_fit_start(self, trainer, module):
        self.net = copy.deepcopy(module.net)

    def on_train_batch_end(self, trainer, module, *_):
        for average, weight in zip(self.net.parameters(), module.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)


class HiddenScheduler(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return optimizer

    def on_train_batch_end(self, *_):
        self.schedule.step()


class Reinitialises(Net):
    def on_train_start(self):
        torch.nn.init.zeros_(self.net[2].bias)


class Unseeded(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + random.SystemRandom().random())


class ClipsStaleGradients(GAN):
    def manual_backward(self, loss):
        super().manual_backward(loss)
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.05)


class ScalesByWorldSize(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / self.trainer.world_size


class PenaltyOnRankZero(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.net[2].weight.square().sum() if self.global_rank == 0 else 0)


class ReducesAgain(Net):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            dist.all_reduce(parameter.grad)


class Contrastive(Net):
    sync_grads = True

    def training_step(self, batch, batch_idx):
        codes = self.all_gather(self.net[:2](batch[0]), sync_grads=self.sync_grads).flatten(0, -2)
        return F.cross_entropy(codes @ codes.T, torch.arange(len(codes))) + self.loss(batch)


class GathersWithoutGradient(Contrastive):
    sync_grads = False


class Normalised(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data -= 0.1 * parameter.grad / parameter.grad.norm()
        return loss


class TakesNorms(Net):
    def __init__(self):
        super().__init__()
        self.net[0], self.net[2] = torch.nn.Linear(4, 256), torch.nn.Linear(256, 1)

    def configure_optimizers(self):
        return Normalised(self.parameters())


class MovesAWeightByItsBatch(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step >= 3:
            self.net[2].bias.data += 0.01 * batch[1].mean()


class RateFromOwnLoss(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / (1 + outputs["loss"].item())


class ClipsByOwnBatch(Net):
    def training_step(self, batch, batch_idx):
        self.size = batch[0].abs().mean()
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad *= self.size


class ReadsBatchIndex(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / (1 + batch_idx)


class RaisesOnRankOne(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * [1.0][self.global_rank]


class Spectral(Net):
    def __init__(self):
        super().__init__()
        torch.nn.utils.parametrizations.spectral_norm(self.net[0])


class Diverges(Net):
    def training_step(self, batch, batch_idx):
        return (-self.loss(batch)).sqrt()


class Curriculum(Dataset):
    def __init__(self):
        self.data, self.reads = points(), 0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.reads += 1
        return self.data[index][0] * min(self.reads / 100, 1), self.data[index][1]


class ShardsByHand(Net):
    def train_dataloader(self):
        return DataLoader(Subset(points(), range(self.global_rank, 64, self.trainer.world_size)), 4, shuffle=True)


class SplitsByRank(Net):
    def train_dataloader(self):
        part, _ = random_split(points(), [48, 16], torch.Generator().manual_seed(self.global_rank))
        return DataLoader(part, 4, shuffle=True)


def stream(workers=0, **options):
    return lambda: DataLoader(Stream(**options), 4, num_workers=workers)


def always_rank_zero():
    return loader(sampler=DistributedSampler(points(), num_replicas=2, rank=0))


def fault(module, failed, *words, data=loader, quick=False, **options):
    name = module.__name__ if module is not Net else words[-1]
    return pytest.param(module, data, options, failed, words, id=name, marks=() if quick else pytest.mark.slow)


FAULTS = [
    fault(Counts, ["resume"], "step 7", "net.0.weight", "plain attribute", "Counts.calls", "on_save_check", quick=True),
    fault(TransientBuffer, ["resume"], "step 7", "persistent=False", "TransientBuffer.scale"),
    fault(SavesRankZerosMean, ["resume"], "step 7", "its own SavesRankZerosMean.mean, but", "only rank 0's"),
    fault(Net, ["resume"], "step 7, Average.net.0.weight", "moving average", callbacks=[Average()]),
    fault(HiddenScheduler, ["resume"], "lr of SGD", "scheduler that Lightning does not know of"),
    fault(Reinitialises, ["resume"], "start of step 7, net.2.bias", "on_train_start"),
    fault(ClipsStaleGradients, ["resume"], "critic.0.weight", "earlier step has left", "generator.0", data=ring),
    fault(Unseeded, ["resume"], "no seed reaches", "two plain loops over the same batches differ"),
    fault(Net, ["resume"], "gets other batches", data=lambda: DataLoader(Curriculum(), 4)),
    fault(
        ScalesByWorldSize, ["gradients"], "step 1", "net.0.weight is 0.5 times", "training_step reads the world size"
    ),
    fault(PenaltyOnRankZero, ["gradients"], "step 1", "net.2.weight", "training_step reads the rank"),
    fault(ReducesAgain, ["gradients"], "is 2 times", "on_before_optimizer_step reduces gradients"),
    fault(GathersWithoutGradient, ["gradients"], "step 1", "net.0.weight", "sync_grads=True"),
    fault(
        TakesNorms,
        ["gradients"],
        "the update of",
        "elementwise_optimizers names Normalised",
        grad_sync="reduce_scatter",
        elementwise_optimizers=[Normalised],
    ),
    fault(Diverges, ["gradients"], "net.0.weight is not finite", "proves nothing"),
    fault(MovesAWeightByItsBatch, ["replicas"], "step 4, net.2.bias", "on_train_batch_end changes that"),
    fault(RateFromOwnLoss, ["replicas"], "step 2, lr of SGD", "sets the learning rate"),
    fault(ClipsByOwnBatch, ["gradients", "replicas"], "gradient of net.0.weight", "edits the averaged"),
    fault(RaisesOnRankOne, ["replicas"], "Rank 1: IndexError", "test_faults.py", "the run did not finish"),
    fault(Net, ["data"], "goes to several ranks", "not sharded by rank", data=stream(by_rank=False)),
    fault(Net, ["data"], "64 of 128 samples are repeats", "2 workers", data=stream(2, by_worker=False)),
    fault(Net, ["data"], "DistributedSampler shards by itself", data=always_rank_zero),
    fault(Net, ["data"], "gives some indices more than once", data=lambda: loader(sampler=[*range(32)] * 2)),
    fault(Net, ["data"], "16 of 64 samples reach no rank", "'stop'", data=stream(extra=16), uneven_data="stop"),
    fault(ShardsByHand, ["data"], "32 of 64 samples reach no rank", "sharded twice", data=lambda: None),
    fault(SplitsByRank, ["data"], "goes to ranks 0 and 1", "shuffles or splits alike", data=lambda: None),
    fault(ReadsBatchIndex, ["world_size"], "step 1", "net.0.weight", "reads batch_idx", **INVARIANT),
    fault(SavesItsCount, ["world_size"], "step 1", "rank's own SavesItsCount.calls", "micro_batch_index", **INVARIANT),
    fault(Spectral, ["world_size"], "buffers that change in training_step", **INVARIANT),
]


@pytest.mark.parametrize(("module", "data", "options", "failed", "words"), FAULTS)
def test_fault_is_found_and_explained(module, data, options, failed, words, monkeypatch):
    # Only runs that the fault cannot reach are spared. The healthy modules go through all of them.
    if failed == ["data"]:
        leave_out(monkeypatch, "gradients", "resume")
    elif data in (loader, ring):
        leave_out(monkeypatch, "data", *["resume"] * (failed == ["gradients"]))
    report = verify(lambda: (module(), data()), **options)
    print(report)
    assert report.failed == failed and not report.ok
    assert [word for word in words if word not in str(report)] == []
    assert all(report.checks[name].cause and report.checks[name].fix for name in failed)

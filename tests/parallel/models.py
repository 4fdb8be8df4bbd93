"""A small model with awkward parameters, its data, and two ways to train it on one process."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_coll import ranks
from tests.harness import make_trainer

MODES = ["all_reduce", "reduce_scatter"]
ROWS = 3


def batch(index):
    """Micro-batch ``index`` of the run, counted over all ranks."""
    generator = torch.Generator().manual_seed(index)
    x, y = torch.randn(2, ROWS, 10, generator=generator, dtype=torch.float64)
    return x, y, torch.full((ROWS,), index)


def own_batches(count):
    """This rank's ``count`` micro-batches."""
    rank, world = ranks.get_global_rank(), ranks.get_world_size()
    return DataLoader([batch(i * world + rank) for i in range(count)], batch_size=None)


def joined_batches(count, world):
    """What all ranks see together."""
    rounds = [[batch(i * world + rank) for rank in range(world)] for i in range(count)]
    return DataLoader([tuple(map(torch.cat, zip(*parts, strict=True))) for parts in rounds], batch_size=None)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, weight_decay=0.1)


def momentum(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


class Net(pl.LightningModule):
    """Has tied weights, a layer that few batches use, one that none uses, and a frozen one."""

    def __init__(self, optimizer=adamw, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(10, 37)
        self.middle = nn.Linear(37, 37)
        self.twin = nn.Linear(37, 37)
        self.twin.weight = self.middle.weight
        self.rare = nn.Linear(37, 37)
        self.unused = nn.Linear(9, 9)
        self.frozen = nn.Linear(37, 37).requires_grad_(False)
        self.last = nn.Linear(37, 10)
        self.make_optimizer = optimizer
        self.double()

    def loss(self, batch):
        x, y, index = batch
        hidden = self.twin(self.frozen(self.middle(self.first(x.to(self.dtype)).tanh())).tanh())
        rare = index % 5 == 1
        if rare.any():
            hidden = hidden + self.rare(hidden) * rare[:, None]
        return (self.last(hidden) - y.to(self.dtype)).square().mean()

    def training_step(self, batch, _):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def weights(module):
    return {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}


def fit(module, strategy, batches=6, validate=False, ckpt_path=None, **options):
    """Inside a rank: train with ``strategy``'s options; return the Trainer."""
    options = {"max_epochs": 1, "use_distributed_sampler": False} | options
    trainer = make_trainer({"bucket_mb": 0.004} | strategy, **options)
    trainer.fit(module, own_batches(batches), own_batches(1) if validate else None, ckpt_path=ckpt_path)
    return trainer


def fit_alone(module, world, batches=6, validate=False, **options):
    """Stock Lightning on one device, over the global batches."""
    trainer = make_trainer("auto", **{"max_epochs": 1, "devices": 1, "num_nodes": 1} | options)
    trainer.fit(module, joined_batches(batches, world), joined_batches(1, world) if validate else None)
    return trainer


def plain_loop(module, world, batches=6, accumulate=1, clip_norm=None, clip_value=None):
    """No Lightning at all. Returns the optimizer, and each step's gradient norm after clipping."""
    optimizer, norms = module.make_optimizer(module.parameters()), []
    for first in range(0, batches, accumulate):
        optimizer.zero_grad()
        for index in range(first * world, min(first + accumulate, batches) * world):
            (module.loss(batch(index)) / (accumulate * world)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
        if clip_value:
            nn.utils.clip_grad_value_(module.parameters(), clip_value)
        norms.append(torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]).norm().item())
        optimizer.step()
    return optimizer, norms


def assert_close(actual, expected, tolerance=1e-9, case=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{case}: {text}")

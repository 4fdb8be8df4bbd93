"""What these tests share: the modes, and a tiny module whose step a test can fill in."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from tests.harness import launch

MODES = {
    "all_reduce": {},
    "reduce_scatter": {"grad_sync": "reduce_scatter"},
    "whole gradients": {"grad_sync": "reduce_scatter", "shard_gradients": False},
    "overlap": {"grad_sync": "reduce_scatter", "overlap_param_gather": True},
    "local_sgd": {"grad_sync": "local_sgd", "sync_every": 3},
    "torch_ddp": {"grad_sync": "torch_ddp"},
    "invariant": {"deterministic": "invariant", "micro_batches_per_step": 6},
}


def succeeded(function, world, *args, **options):
    """What each rank has printed."""
    outcomes = launch(function, world, *args, **options)
    assert not any(outcome.code for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    return [outcome.output for outcome in outcomes]


class Tiny(pl.LightningModule):
    def __init__(self, in_step=None, dropout=0.0, dataset=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.Linear(64, 64)
        self.drop = torch.nn.Dropout(dropout)
        self.last = torch.nn.Linear(64, 64)
        self.in_step = in_step
        self.dataset = torch.randn(240, 64) if dataset is None else dataset
        self.seen = []

    def training_step(self, batch, batch_idx):
        if self.in_step is not None:
            self.seen.append(self.in_step(self))
        return self.last(self.drop(self.first(batch))).square().mean()

    def test_step(self, batch, batch_idx):
        if self.in_step is not None:
            self.seen.append(self.in_step(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=2)

    def test_dataloader(self):
        return DataLoader(self.dataset[:8], batch_size=2)

"""A Fabric over the harness's ranks, and small models."""

import os

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn

from lightning_coll.fabric import CollStrategy
from tests.harness import current_backend


def make_fabric(options=None, finds_unused=True, **arguments):
    """``options`` is a dict of ours, or None for stock ``ddp``."""
    backend = {"process_group_backend": current_backend()}
    if options is None:
        strategy = DDPStrategy(find_unused_parameters=finds_unused, **backend)
    else:
        strategy = CollStrategy(**{"pin_cpus": False, "bucket_mb": 0.002, **backend, **options})
    fabric = Fabric(accelerator="cpu", devices=int(os.environ["LOCAL_WORLD_SIZE"]), strategy=strategy, **arguments)
    fabric.launch()
    return fabric


def net(seed, inputs=6, outputs=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 40), nn.Tanh(), nn.Linear(40, outputs))


def batch(fabric, number):
    return torch.randn(5, 6, generator=torch.Generator().manual_seed(100 * number + fabric.global_rank))


def sgd(*models):
    """Unlike Adam, it shows a gradient of the wrong size."""
    return torch.optim.SGD([param for model in models for param in model.parameters()], lr=0.1, momentum=0.9)


def weights(*models):
    return torch.cat([param.detach().flatten() for model in models for param in model.parameters()])

"""Lightning's sampler injection, which comes before ``process_dataloader`` and hides the order that was asked for."""

from collections.abc import Callable, Collection
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, RandomSampler

from lightning_coll.strategy.patches import Patches


def keep_loaders_as_given(trainer: Trainer, patches: Patches, stages: Collection[RunningStage]) -> None:
    """Make the loaders of ``stages`` reach ``process_dataloader`` untouched."""

    def prepare(original: Callable[..., Any], dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        return dataloader if mode in stages else original(dataloader, shuffle=shuffle, mode=mode)

    patches.wrap(trainer._data_connector, "_prepare_dataloader", prepare)


def may_shard(trainer: Trainer) -> bool:
    """The value of ``Trainer(use_distributed_sampler=...)``."""
    return trainer._accelerator_connector.use_distributed_sampler


def with_stock_sampler(trainer: Trainer, loader: DataLoader, stage: RunningStage) -> object:
    """Construct ``loader`` again around a ``DistributedSampler``, as ``ddp`` does, but shuffled only if it was."""
    connector = trainer._data_connector
    return type(connector)._prepare_dataloader(connector, loader, isinstance(loader.sampler, RandomSampler), stage)

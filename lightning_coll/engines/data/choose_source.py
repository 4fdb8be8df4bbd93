"""Which reader a training loader gets."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_coll.engines.data import order
from lightning_coll.engines.data.dataloader_sources import InPlaceSource, IterableDatasetSource, is_torchdata
from lightning_coll.engines.data.loader_copy import can_copy, index_sampler
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.sampler_proxy import SamplerProxy
from lightning_coll.engines.data.sharding import GlobalOrderSource, PreShardedSource
from lightning_coll.engines.data.source import Source
from lightning_coll.errors import ConfigError


def as_given(loader: Any) -> Any:
    """The user's loader behind a copy of ours, such as an earlier fit's ``trainer.train_dataloader``."""
    if isinstance(loader, DataLoader) and isinstance(indices := index_sampler(loader), SamplerProxy):
        return indices._source.given
    return loader


def takes_our_sampler(loader: Any) -> bool:
    """False for other iterables, and for subclasses that make their own batches, hold an iterator or keep a place."""
    if not can_copy(loader) or type(loader).__len__ is not DataLoader.__len__:
        return False
    # After a resume, such a loader would skip its batches from a sampler that has skipped them already.
    keeps_place = hasattr(loader, "load_state_dict") and not is_torchdata(loader)
    return not keeps_place or isinstance(loader.dataset, IterableDataset)


def make_source(loader: Any, plan: Plan, number: int, may_shard: bool) -> Source:
    """The right reader for ``loader``, the ``number``-th of those that are read side by side."""
    if not takes_our_sampler(loader):
        return (InPlaceSource if _streams_in_workers(loader) else Source)(loader, plan, number)
    if isinstance(loader.dataset, IterableDataset):
        return IterableDatasetSource(loader, plan, number)
    sampler = index_sampler(loader)
    if not may_shard or order.is_sharded(sampler):
        return PreShardedSource(loader, plan, number)
    if order.length_of(sampler) is not None:
        return GlobalOrderSource(loader, plan, number)
    if plan.world == 1:
        return PreShardedSource(loader, plan, number)
    raise ConfigError(
        f"The training loader's {type(order.chain(sampler)[-1]).__name__} has no length, so its epoch cannot be "
        "dealt to the ranks. Give it a __len__, or shard it yourself with Trainer(use_distributed_sampler=False)."
    )


def _streams_in_workers(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, IterableDataset):
        return False
    return loader.num_workers > 0 and hasattr(loader, "load_state_dict") and getattr(loader, "backend", "") != "thread"

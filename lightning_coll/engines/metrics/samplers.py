"""Stand-ins for an evaluation loader's samplers, which yield one rank's shard and know which batches are repeats."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from math import ceil
from typing import Any, TypeGuard

import numpy as np
from torch import Generator, Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.data.loader_copy import index_sampler
from lightning_coll.engines.metrics import sharding
from lightning_coll.engines.metrics.sharding import Shard

_ORDER = "the order of the evaluation data"


def sharding_sampler(loader: DataLoader) -> Any | None:
    """The sampler or batch sampler of ``loader`` that already picks one rank's part, if there is one."""
    for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size"))
        if isinstance(sampler, DistributedSampler) or any(isinstance(n, int) and n > 1 for n in counts):
            return sampler
    return None


def can_unpad(loader: DataLoader, rank: int, world: int) -> bool:
    """Whether ``loader`` reads through torch's own ``DistributedSampler``, with no custom code in between."""
    source = index_sampler(loader)
    sampler = source.sampler if type(source) is BatchSampler else source
    return _pads(sampler) and (sampler.rank, sampler.num_replicas) == (rank, world)


def _pads(sampler: object) -> TypeGuard[DistributedSampler]:
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return False
    return type(sampler).__iter__ is DistributedSampler.__iter__


def _portable(index: Any) -> Any:
    """A view of a tensor would be pickled with the whole tensor, once for each sample."""
    if isinstance(index, Tensor):
        return index.clone() if index.ndim else index.item()
    return [_portable(item) for item in index] if isinstance(index, list) else index


def _forward(target: object, name: str) -> Any:
    if name in ("state_dict", "load_state_dict"):
        raise AttributeError(name)
    return getattr(target, name)


class EvaluationSampler:
    """Stands in for the index sampler of ``whole_loader``, and yields one rank's part of what that would yield."""

    def __init__(self, whole_loader: DataLoader, rank: int, world: int, predicting: bool, limit: int | None) -> None:
        self.whole_loader = whole_loader
        self._rank, self._world, self._predicting, self._limit = rank, world, predicting, limit
        source = index_sampler(whole_loader)
        plain = source if type(source) is BatchSampler else None
        self._source: Any = source if plain is None else plain.sampler
        self._batch_size = None if plain is None else plain.batch_size
        self._drop_last = plain is not None and plain.drop_last and not predicting
        self._may_cut = plain is not None and not self._drop_last
        self._shard: Shard | None = None
        self.sampler = _Samples(self)
        """Stands in for the loader's sampler of single samples."""
        self.miscounts = False
        """The user's own split leaves samples out, or repeats some among others that count."""

    def __len__(self) -> int:
        """Never 0 on some ranks only, which Lightning refuses."""
        rounds = self.rounds()  # raises if the sampler has no length
        return rounds if self._shard is None else len(self._shard.batches) or min(rounds, 1)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.shard().batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "whole_loader":
            raise AttributeError(name)
        return _forward(index_sampler(self.whole_loader), name)

    def rounds(self) -> int:
        """The number of batches before any is set apart. Lightning's limits refer to this."""
        count, size = len(self._whole()), self._batch_size or 1  # type: ignore[arg-type]
        return ceil((count // size if self._drop_last else ceil(count / size)) / self._world)

    def shard(self) -> Shard:
        """The batches of this pass."""
        return self._split(self._draw()) if self._shard is None else self._shard

    def is_cut_to_one(self, index: int) -> bool:
        """Whether a batch has one sample only because others were set apart."""
        batches = self.shard().batches
        if self._batch_size in (None, 1) or not 0 <= index < len(batches) or len(batches[index]) != 1:
            return False
        return not hasattr(self._source, "__len__") or len(batches) > self.rounds()

    def size_of(self, index: int) -> int | None:
        """The number of samples in a batch, if the loader makes batches."""
        batch = self.shard().batches[index]
        return len(batch) if self.whole_loader.batch_sampler is not None and hasattr(batch, "__len__") else None

    def load_twice(self, index: int) -> Any:
        """A batch that holds each sample of this one twice."""
        loader, samples = self.whole_loader, [list(self.shard().batches[index]) * 2]
        again = DataLoader(loader.dataset, batch_sampler=samples, collate_fn=loader.collate_fn, generator=Generator())
        return next(iter(again))

    def agree(self, control: ControlChannel) -> None:
        """Fix the next pass. Rank 0's order counts, since a random sampler draws another on each rank."""
        self._shard = self._split(control.broadcast(_ORDER, self._draw()))

    def _whole(self) -> Iterable[Any]:
        source = self._source
        if not _pads(source):
            return source
        whole: DistributedSampler = DistributedSampler(source.dataset, 1, 0, source.shuffle, source.seed)
        whole.set_epoch(source.epoch)
        return whole

    def _draw(self) -> Sequence[Any]:
        whole = self._whole()
        if type(whole) is SequentialSampler:
            return range(len(whole))
        if self._limit is not None and not hasattr(whole, "__len__"):  # it may be endless
            whole = islice(whole, self._limit * self._world * (self._batch_size or 1))
        return [_portable(index) for index in whole]

    def _split(self, order: Sequence[Any]) -> Shard:
        rank, world, size = self._rank, self._world, self._batch_size
        unpadded = self._predicting and not _pads(self._source)
        if size is not None:
            padded = sharding.shard_full_batches if self._drop_last else sharding.shard_samples
            return (sharding.shard_unpadded if unpadded else padded)(order, size, rank, world)
        if unpadded:
            return Shard(list(order[rank::world]))
        if self.whole_loader.batch_sampler is not None:
            return sharding.shard_batches(order, rank, world)
        return sharding.shard_items(order, rank, world)  # with batch_size=None only the dataset knows what an index is


class _UserSplit(EvaluationSampler):
    """For data that the user has split. Each rank keeps its own samples, in their order."""

    def rounds(self) -> int:
        return max(len(index_sampler(self.whole_loader)), 1)  # type: ignore[arg-type]

    def _draw(self) -> Sequence[Any]:
        return [_portable(index) for index in islice(index_sampler(self.whole_loader), self._limit)]

    def _split(self, order: Sequence[Any]) -> Shard:
        return Shard(list(order))


class PreshardedSampler(_UserSplit):
    """The user's sampler picks each rank's part of one dataset. Its padding is found by comparing the parts."""

    def agree(self, control: ControlChannel) -> None:
        drawn, batched = self._draw(), self.whole_loader.batch_sampler is not None
        batches = [list(map(_plain, batch if batched else [batch])) for batch in drawn]
        by_rank, count = control.gather(_ORDER, batches), len(self.whole_loader.dataset)  # type: ignore[arg-type]
        flags = sharding.find_padding(by_rank, count)
        shards = [Shard(own) for own in by_rank]
        if flags is not None:
            cuts = sharding.edges(flags) if self._may_cut else ()
            shards = [sharding.set_apart(*own, cuts) for own in zip(by_rank, flags, strict=True)]
        own = shards[self._rank]
        self._shard = own if self._may_cut and flags else own._replace(batches=list(drawn))
        counted = sum(len(batch) for one in shards for at, batch in enumerate(one.batches) if at not in one.repeats)
        self.miscounts = batched and counted != count and not self._drop_last and len(drawn) != self._limit


class OwnDatasetSampler(_UserSplit):
    """Each rank has a dataset of its own, and evaluates all of it."""

    def agree(self, control: ControlChannel) -> None:
        batches = list(self._draw())
        self._shard = Shard(batches)
        if self._predicting or not self._may_cut:
            return
        own = list(chain.from_iterable(batches))
        counts = control.gather(_ORDER, len(own))
        # Nearly equal parts can come out equal under ddp, and the user's code may count on that.
        if min(counts) > 0 and max(counts) - min(counts) < self._world:
            padded = [own[at % len(own)] for at in range(max(counts))]
            whole = list(BatchSampler(padded, self._batch_size or 1, drop_last=False))
            self._shard = sharding.set_apart(whole, [at >= len(own) for at in range(len(padded))], set(counts))


def _plain(index: Any) -> Any:
    return index.item() if isinstance(index, np.integer) else _portable(index)


class _Samples:
    """The samples of a shard, one by one. Other attributes are those of the user's sampler."""

    def __init__(self, batches: EvaluationSampler) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return sum(map(len, self._batches))

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        loader = self._batches.whole_loader
        return _forward(getattr(loader.batch_sampler, "sampler", loader.sampler), name)

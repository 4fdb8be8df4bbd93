"""Deals evaluation data to the ranks with no padding, and in equally many batches wherever that is possible."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.data.loader_copy import index_sampler
from lightning_coll.errors import ConfigError


def deal_samples(order: Sequence[Any], batch_size: int, rank: int, world: int) -> list[list[Any]]:
    """Batch every ``world``-th sample. A rank that would be one batch short halves its last one."""
    own = order[rank::world]
    batches = [list(own[start : start + batch_size]) for start in range(0, len(own), batch_size)]
    return _split(batches, _ceil(len(order), world * batch_size))


def deal_batches(batches: Sequence[Any], rank: int, world: int) -> list[Any]:
    """Take every ``world``-th batch, after halving the last ones until they go round evenly."""
    return _split(list(batches), _ceil(len(batches), world) * world)[rank::world]


def _split(batches: list[Any], count: int) -> list[Any]:
    """Halve batches, from the end, until there are ``count`` or none can be halved."""
    while len(batches) < count:
        before = len(batches)
        for position in reversed(range(before)):
            if len(batches) < count and len(batch := list(batches[position])) > 1:
                half = _ceil(len(batch), 2)
                batches[position : position + 1] = batch[:half], batch[half:]
        if len(batches) == before:
            break
    return batches


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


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


class Share:
    """Stands in for the index sampler of ``whole_loader``, and yields one rank's part of what that would yield.

    Its length is the number of rounds, which is equal on all ranks even where the last has no batch for this one.
    Lightning's limits then mean the same everywhere, and no rank skips the evaluation.
    """

    def __init__(self, whole_loader: DataLoader, rank: int, world: int, keep_last: bool, limit: int | None) -> None:
        self.whole_loader = whole_loader
        self._rank, self._world, self._limit = rank, world, limit
        source = index_sampler(whole_loader)
        plain = source if type(source) is BatchSampler else None
        self._source: Any = source if plain is None else plain.sampler
        self._per_round = world if plain is None else world * plain.batch_size
        self._batch_size = None if plain is None else plain.batch_size
        self._drop_last = plain is not None and plain.drop_last and not keep_last
        self._batches: list[Any] | None = None

    def __len__(self) -> int:
        return _ceil(self._kept(len(self._whole())), self._per_round)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._deal(self._draw(), self._rank) if self._batches is None else self._batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("whole_loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(index_sampler(self.whole_loader), name)

    def check_sizes(self, control: ControlChannel) -> None:
        """Refuse datasets that differ by rank: dealing them out would leave most samples unseen."""
        dataset: Any = self.whole_loader.dataset
        size = len(dataset) if hasattr(dataset, "__len__") else -1
        largest, negated_smallest = control.vote("the size of the evaluation data", [size, -size])
        if largest != -negated_smallest:
            sizes = zip(control.ranks, control.gather("the size of the evaluation data", size), strict=True)
            table = "\n".join(f"  rank {rank}: {count} samples" for rank, count in sizes)
            raise ConfigError(
                f"The evaluation dataset differs between ranks:\n{table}\nGive every rank the whole dataset. If each "
                "holds its own part on purpose, set Trainer(use_distributed_sampler=False)."
            )

    def agree(self, control: ControlChannel, cycled: bool = False) -> None:
        """Fix the next pass. Rank 0's order counts, since a random sampler draws another on each rank.

        A ``cycled`` share is never empty: that would end the rank's pass over the loaders that it is combined with.
        """
        order = control.broadcast("the order of the evaluation data", self._draw())
        self._batches = self._deal(order, self._rank)
        if cycled and not self._batches:
            self._batches = self._deal(order, 0)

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
            whole = islice(whole, self._limit * self._per_round)
        return [_portable(index) for index in whole]

    def _kept(self, count: int) -> int:
        """How many of ``count`` samples one process would evaluate."""
        return count - count % self._batch_size if self._drop_last and self._batch_size else count

    def _deal(self, order: Sequence[Any], rank: int) -> list[Any]:
        if self._batch_size is not None:
            return deal_samples(order[: self._kept(len(order))], self._batch_size, rank, self._world)
        if self.whole_loader.batch_sampler is not None:
            return deal_batches(order, rank, self._world)
        return list(order[rank :: self._world])  # with batch_size=None only the dataset knows what an index is

"""Which batches a rank evaluates.

Ranks get equally many batches of equal sizes, as under ``ddp``, so some samples are repeated. A repeat never shares a
batch with a sample that counts, which lets metrics leave it out.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from math import ceil
from typing import Any, NamedTuple


class Shard(NamedTuple):
    """One rank's batches."""

    batches: list[Any]
    repeats: frozenset[int] = frozenset()
    """The positions of those that only fill a round."""

    def then(self, other: "Shard") -> "Shard":
        return Shard(self.batches + other.batches, self.repeats | {len(self.batches) + at for at in other.repeats})


class BatchStatus(NamedTuple):
    """How the batch that is being evaluated counts."""

    number: int = -1
    is_repeat: bool = False
    """It only fills a round: its samples count in another batch."""
    follows_counted: bool = False
    """This rank has counted an earlier batch of the loader."""
    is_cut_to_one: bool = False
    """It has one sample, where ``ddp`` would have given more."""
    is_doubled: bool = False
    """It holds that sample twice."""


def shard_samples(order: Sequence[Any], batch_size: int, rank: int, world: int) -> Shard:
    """The samples that ``DistributedSampler`` gives. If they do not go round evenly, the last is a batch by itself."""
    even = len(order) - len(order) % world
    last = shard_items(order, rank, world, start=even)
    return Shard(_cut(order[rank:even:world], batch_size)).then(last._replace(batches=_cut(last.batches, 1)))


def shard_full_batches(order: Sequence[Any], batch_size: int, rank: int, world: int) -> Shard:
    """For ``drop_last=True``: the samples that one process would keep, in full batches only."""
    even = len(order) - len(order) % (world * batch_size)
    kept = _cut(order[: len(order) - len(order) % batch_size], batch_size)
    return Shard(_cut(order[rank:even:world], batch_size)).then(shard_items(kept, rank, world, even // batch_size))


def shard_batches(batches: Sequence[Any], rank: int, world: int) -> Shard:
    """Whole batches. If only the last differs in size, it gets a round to itself."""
    sizes = [len(batch) if hasattr(batch, "__len__") else None for batch in batches]
    if len(set(sizes[:-1])) == 1 and sizes[-1] != sizes[0]:
        return shard_items(batches[:-1], rank, world).then(shard_items(batches[-1:], rank, world))
    return shard_items(batches, rank, world)


def shard_items(items: Sequence[Any], rank: int, world: int, start: int = 0) -> Shard:
    """Every ``world``-th item from ``start``. The first ones fill the last round."""
    places = range(start + rank, start + ceil((len(items) - start) / world) * world, world)
    repeats = frozenset(position for position, place in enumerate(places) if place >= len(items))
    return Shard([items[place % len(items)] for place in places], repeats)


def shard_unpadded(order: Sequence[Any], batch_size: int, rank: int, world: int) -> Shard:
    """For prediction, which ``ddp`` does not pad. A rank that would be one batch short halves its last one."""
    batches = _cut(order[rank::world], batch_size)
    if 0 < len(batches) < ceil(len(order) / (world * batch_size)):
        batches += _cut(batches.pop(), ceil(batch_size / 2))
    return Shard(batches)


def find_padding(by_rank: Sequence[Sequence[Sequence[Any]]], count: int) -> list[list[bool]] | None:
    """Which of each rank's samples are repeats, if its batches cover ``count`` samples with under a round to spare.

    More repeats than that are meant, as for several crops of one image.
    """
    samples = [list(chain.from_iterable(batches)) for batches in by_rank]
    everyone = list(chain.from_iterable(samples))
    largest = max((len(batch) for batches in by_rank for batch in batches), default=1)
    if not all(isinstance(sample, int) for sample in everyone) or set(everyone) != set(range(count)):
        return None
    if len(everyone) - count >= len(by_rank) * largest:
        return None
    seen: set[int] = set()
    flags = [[False] * len(own) for own in samples]
    for position in range(max(map(len, samples))):
        for own, own_flags in zip(samples, flags, strict=True):
            if position < len(own):
                own_flags[position] = own[position] in seen
                seen.add(own[position])
    return flags


def edges(flags_by_rank: Iterable[Sequence[bool]]) -> set[int]:
    """Where any rank goes from samples that count to repeats, or back."""
    return {at for flags in flags_by_rank for at, (this, that) in enumerate(pairwise(flags), 1) if this != that}


def set_apart(batches: Sequence[Sequence[Any]], flags: Sequence[bool], cuts: Iterable[int]) -> Shard:
    """Cut ``batches`` before the samples at ``cuts``, and mark those that then hold only flagged ones."""
    pieces: list[Any] = []
    repeats, start, cuts = set(), 0, sorted(cuts)
    for batch in batches:
        inside = [cut - start for cut in cuts if 0 < cut - start < len(batch)]
        for first, end in pairwise([0, *inside, len(batch)]):
            if first < end and all(flags[start + first : start + end]):
                repeats.add(len(pieces))
            pieces.append(batch[first:end] if inside else batch)
        start += len(batch)
    return Shard(pieces, frozenset(repeats))


def _cut(samples: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(samples[start : start + size]) for start in range(0, len(samples), size)]

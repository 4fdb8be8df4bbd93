"""The global order of an epoch, and how it is dealt to the ranks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from lightning_coll.engines.data.long_draw import LongDraw
from lightning_coll.engines.data.streams import chosen_seed, generators_kept, keys, seed_all

_MARKED = 256
_OVERRUN = 4
"""A sampler's length may be a guess. One that runs to this many times its length is taken to have no end."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which micro-batches of an epoch are this rank's."""

    seed: int
    epoch: int
    rank: int
    world: int
    whole_steps: int | None = None
    """Micro-batches in a step, if the epoch is to be cut to whole steps."""
    seeded_alike: bool = False
    """Whether the user gave all ranks one seed, so that their code may count on ranks shuffling alike."""

    def index(self, done: int) -> int:
        """The global index of the micro-batch that this rank takes after ``done`` others."""
        return done * self.world + self.rank


class Order:
    """The batches of indices that one process would load in an epoch."""

    def __init__(self, items: Any, batch_size: int | None = None, drop_last: bool = False) -> None:
        """``items`` are samples, to be cut every ``batch_size``, or else ready batches."""
        self._items = items
        self._batch_size = batch_size
        self._drop_last = drop_last
        self.items_per_batch = batch_size or 1
        self._full, rest = divmod(len(items), self.items_per_batch)
        self.count = self._full + bool(rest and not drop_last)

    def rounds(self, plan: Plan) -> int:
        """How many batches each rank gets."""
        if plan.whole_steps:
            return self._full // plan.whole_steps * plan.whole_steps // plan.world
        return self.count // plan.world if self._drop_last else -(-self.count // plan.world)

    def samples_per_rank(self, plan: Plan) -> int:
        rounds = self.rounds(plan)
        return min(rounds * self.items_per_batch, -(-len(self._items) // plan.world))

    def without_first(self, count: int) -> "Order":
        return Order(self._items[count:], self._batch_size, self._drop_last) if count else self

    def batch(self, index: int) -> Any:
        """Micro-batch ``index``; past the end, the order starts over."""
        index %= self.count
        size = self._batch_size
        return self._samples(index, index + 1)[0] if size is None else self._samples(index * size, (index + 1) * size)

    def deal(self, plan: Plan, done: int) -> Any:
        """This rank's batch of round ``done``. A short last round is split evenly, filled up from the start."""
        first = plan.index(done) - plan.rank
        if self._batch_size is None or first + plan.world <= self._full:
            return self.batch(first + plan.rank)
        tail = self._samples(first * self._batch_size, len(self._items))
        size = -(-len(tail) // plan.world)
        tail += self._samples(0, plan.world) * plan.world  # repeated, for datasets smaller than the world
        return tail[plan.rank * size : (plan.rank + 1) * size]

    def mark(self) -> int:
        """A hash of the first indices, if a sampler of the user's drew them. Ours are equal on all ranks by design."""
        head = self._items[:_MARKED] if isinstance(self._items, list) else []
        indices = [index for item in head for index in (item if isinstance(item, list) else [item])]
        return hash(tuple(int(index) for index in indices if isinstance(index, Integral))) % 2**61

    def describe_cut(self, plan: Plan) -> str | None:
        """What an epoch of whole steps leaves out, if anything."""
        total, unit = len(self._items), "samples" if self._batch_size else "batches"
        cut = total - self.rounds(plan) * plan.world * self.items_per_batch
        return f"{cut} of {total} {unit}" if cut else None

    def _samples(self, start: int, stop: int) -> list[Any]:
        part = self._items[start:stop]
        return part.tolist() if isinstance(part, torch.Tensor) else list(part)


def outline(sampler: Any) -> Order:
    """An order of the size that ``sampler`` announces. Nothing is drawn."""
    if is_plain_batcher(sampler):
        return Order(range(len(sampler.sampler)), sampler.batch_size, sampler.drop_last)
    return Order(range(len(sampler)), drop_last=_drops_last(sampler))


def draw_order(sampler: Any, seed: int, epoch: int, stream: str) -> Order:
    """Run through ``sampler``, which gives one index per batch, with the same draws on every rank."""
    batched = is_plain_batcher(sampler)
    inner = sampler.sampler if batched else sampler
    items: Any
    if _is_torch_own(inner, "SequentialSampler"):
        items = range(len(inner))
    elif _is_torch_own(inner, "RandomSampler") and not inner.replacement and len(inner) == len(inner.data_source):
        # DistributedSampler's permutation: each step sees the samples that it would see under ddp.
        items = torch.randperm(len(inner), generator=torch.Generator().manual_seed(seed + epoch), device="cpu")
    elif _is_torch_own(inner, "RandomSampler"):
        items = LongDraw(len(inner.data_source), len(inner), inner.replacement, keys(seed, stream, epoch)[0])
    else:
        with generators_kept():
            seed_all(seed, stream, epoch)
            length = len(inner)
            most = _OVERRUN * (length + 1)
            items = [list(item) if isinstance(item, list) else item for item in itertools.islice(inner, most)]
        if len(items) == most:  # it counts on Lightning to stop at its length
            del items[length:]
    if batched:
        return Order(items, sampler.batch_size, sampler.drop_last)
    return Order(items, drop_last=_drops_last(sampler))


class OwnGenerators:
    """The ``generator=`` of a loader and of its samplers. Left alone, each would remember all earlier epochs."""

    def __init__(self, holders: Sequence[Any]) -> None:
        found = [getattr(holder, "generator", None) for holder in holders]
        self._generators = [generator for generator in found if isinstance(generator, torch.Generator)]
        self._states = [generator.get_state() for generator in self._generators]
        self._seeds = [chosen_seed(generator) for generator in self._generators]

    def seed(self, seed: int, stream: str, epoch: int) -> None:
        """Make each a function of the epoch and of the seed it came with, or else of ``seed`` and ``stream``."""
        for generator, own in zip(self._generators, self._seeds, strict=True):
            generator.manual_seed((keys(seed, stream, epoch) if own is None else keys(own, "own", epoch))[1])

    def put_back(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


def chain(sampler: Any) -> list[Any]:
    """``sampler`` and those that it wraps."""
    links = [sampler]
    while (inner := getattr(links[-1], "sampler", None)) is not None and all(inner is not link for link in links):
        links.append(inner)
    return links


def is_sharded(sampler: Any) -> bool:
    """Whether ``sampler`` already gives each rank a share of its own."""
    return any(
        isinstance(link, DistributedSampler)
        or (hasattr(link, "rank") and (hasattr(link, "num_replicas") or hasattr(link, "world_size")))
        for link in chain(sampler)
    )


def is_standard(sampler: Any) -> bool:
    """Whether only torch's samplers take part, which have a true length and remember nothing between epochs."""
    return all(_is_torch_own(link) or isinstance(link, Sequence) for link in chain(sampler))


def is_plain_batcher(sampler: Any) -> bool:
    """Whether it only cuts the samples of another sampler into batches."""
    return _is_torch_own(sampler, "BatchSampler")


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _drops_last(sampler: Any) -> bool:
    return getattr(sampler, "drop_last", False) is True


def _is_torch_own(sampler: Any, name: str | None = None) -> bool:
    kind = type(sampler)
    return kind.__module__.startswith(("torch.utils.data.", "torchdata.")) and name in (None, kind.__name__)

"""The global order of an epoch, and how it is dealt to the ranks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from lightning_coll.engines.data.streams import Alike, chosen_seed, generators_kept, keys, seed_all

_BLOCK = 2**16
_HASHED = 256
_OVERRUN = 4
"""A sampler's length may be a guess. One that runs to this many times its length is taken to have no end."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which micro-batches of an epoch are this rank's."""

    seed: int
    epoch: int
    rank: int
    world: int
    step: int | None = None
    """Micro-batches in a step, if the world size does not divide that. Some ranks then idle in its last round."""
    may_idle: bool = False
    """Whether an epoch has the batches of one process, so that its last round may leave ranks idle."""
    whole_steps: int | None = None
    """Micro-batches in a step, if the epoch is to be cut to whole steps."""
    alike: Alike = (False, False, False)

    @property
    def seeded_alike(self) -> bool:
        """Whether the user gave all ranks one seed, so that their code may count on ranks shuffling alike."""
        return self.alike[0]

    def index(self, done: int) -> int:
        """The global index of the micro-batch that this rank takes after ``done`` others."""
        return done * self.world + self.rank

    def first(self, rounds: int) -> int:
        """How many micro-batches all ranks have trained after so many rounds of the training loop."""
        if self.step is None:
            return rounds * self.world
        steps, rest = divmod(rounds, -(-self.step // self.world))
        return steps * self.step + rest * self.world

    def index_in(self, number: int) -> int:
        """The global index of this rank's first micro-batch from round ``number`` of the training loop on."""
        first = self.first(number)
        return first + (self.rank - first) % self.world

    def rounds_for(self, count: int) -> int:
        """How many rounds of the training loop so many micro-batches take."""
        steps, rest = divmod(count, self.step or self.world)
        return steps * -(-(self.step or 1) // self.world) + -(-rest // self.world)


class SampleOrder:
    """The batches of indices that one process would load in an epoch."""

    was_stopped = False
    """Whether the sampler still had more when it was read for as long as its length allowed."""

    def __init__(self, items: Any, batch_size: int | None = None, drop_last: bool = False) -> None:
        """``items`` are samples, to be cut every ``batch_size``, or else ready batches."""
        self._items = items
        self._batch_size = batch_size
        self._drop_last = drop_last
        self.items = len(items)
        self.items_per_batch = batch_size or 1
        self._full, rest = divmod(len(items), self.items_per_batch)
        self.count = self._full + bool(rest and not drop_last)

    def total(self, plan: Plan) -> int:
        """How many micro-batches all ranks train."""
        if plan.whole_steps:
            return self._full // plan.whole_steps * plan.whole_steps
        if plan.may_idle:
            return self.count
        return (self.count // plan.world if self._drop_last else -(-self.count // plan.world)) * plan.world

    def rounds(self, plan: Plan) -> int:
        """How many batches each rank gets."""
        return -(-self.total(plan) // plan.world)

    def samples_per_rank(self, plan: Plan) -> int:
        rounds = self.rounds(plan)
        return min(rounds * self.items_per_batch, -(-len(self._items) // plan.world))

    def without_first(self, count: int) -> "SampleOrder":
        return SampleOrder(self._items[count:], self._batch_size, self._drop_last) if count else self

    def behind(self, count: int) -> "SampleOrder":
        """This as the rest of an order that has ``count`` more items."""
        items = self._samples(0, self.items)
        return SampleOrder(
            [*itertools.islice(itertools.cycle(items), count), *items], self._batch_size, self._drop_last
        )

    def batch(self, index: int) -> Any:
        """Micro-batch ``index``; past the end, the order starts over."""
        index %= self.count
        size = self._batch_size
        return self._samples(index, index + 1)[0] if size is None else self._samples(index * size, (index + 1) * size)

    def deal(self, plan: Plan, done: int) -> Any:
        """This rank's batch of round ``done``. A short last round is split evenly, filled up from the start."""
        first = plan.index(done) - plan.rank
        if self._batch_size is None or plan.may_idle or first + plan.world <= self._full:
            return self.batch(first + plan.rank)
        tail = self._samples(first * self._batch_size, len(self._items))
        size = -(-len(tail) // plan.world)
        tail += self._samples(0, plan.world) * plan.world  # repeated, for datasets smaller than the world
        return tail[plan.rank * size : (plan.rank + 1) * size]

    def fingerprint(self) -> int:
        """A hash of the first indices, if a sampler of the user's drew them. Ours are equal on all ranks by design."""
        head = self._items[:_HASHED] if isinstance(self._items, list) else []
        indices = [index for item in head for index in (item if isinstance(item, list) else [item])]
        return hash(tuple(int(index) for index in indices if isinstance(index, Integral))) % 2**61

    def describe_cut(self, plan: Plan) -> str | None:
        """What an epoch of whole steps leaves out, if anything."""
        total, unit = len(self._items), "samples" if self._batch_size else "batches"
        cut = total - self.total(plan) * self.items_per_batch
        return f"{cut} of {total} {unit}" if cut else None

    def _samples(self, start: int, stop: int) -> list[Any]:
        part = self._items[start:stop]
        return part.tolist() if isinstance(part, torch.Tensor) else list(part)


class LazyRandomIndices:
    """``count`` numbers below ``size``, drawn a block at a time as slices are asked for, since 1e10 fill the memory."""

    def __init__(self, size: int, count: int, replacement: bool, key: int, first: int = 0) -> None:
        self._size, self._count, self._replacement, self._key, self._first = size, count, replacement, key, first
        self._block = _BLOCK if replacement else size
        self._held: tuple[int, torch.Tensor] | None = None

    def __len__(self) -> int:
        return max(self._count - self._first, 0)

    def __getitem__(self, part: slice) -> Any:
        """A list, or for a slice without an end another draw."""
        at = self._first + part.start
        if part.stop is None:
            return LazyRandomIndices(self._size, self._count, self._replacement, self._key, at)
        end = min(self._first + part.stop, self._count)
        numbers: list[int] = []
        while (missing := end - at - len(numbers)) > 0:
            block, offset = divmod(at + len(numbers), self._block)
            numbers += self._drawn(block)[offset : offset + missing].tolist()
        return numbers

    def _drawn(self, block: int) -> torch.Tensor:
        if self._held is None or self._held[0] != block:
            generator = torch.Generator().manual_seed((self._key + block) % 2**64)
            if self._replacement:
                self._held = block, torch.randint(self._size, (_BLOCK,), generator=generator, device="cpu")
            else:
                self._held = block, torch.randperm(self._size, generator=generator, device="cpu")
        return self._held[1]


def outline(sampler: Any, items: int | None = None) -> SampleOrder:
    """An order of the size that ``sampler`` announces, or of so many ``items``. Nothing is drawn."""
    if is_plain_batcher(sampler):
        return SampleOrder(range(items or len(sampler.sampler)), sampler.batch_size, sampler.drop_last)
    return SampleOrder(range(items or len(sampler)), drop_last=_drops_last(sampler))


def draw_order(sampler: Any, seed: int, stream: str, epoch: int, beyond: int | None = None) -> SampleOrder:
    """Run through ``sampler``, which gives one index per batch, with the same draws on every rank.

    It is read to its end, or for at most ``beyond`` items more than its length.
    """
    stopped, batched = False, is_plain_batcher(sampler)
    inner = sampler.sampler if batched else sampler
    items: Any
    if _is_torch_own(inner, "SequentialSampler"):
        items = range(len(inner))
    elif _is_torch_own(inner, "RandomSampler") and not inner.replacement and len(inner) == len(inner.data_source):
        # DistributedSampler's permutation: each step sees the samples that it would see under ddp.
        items = torch.randperm(len(inner), generator=torch.Generator().manual_seed(seed + epoch), device="cpu")
    elif _is_torch_own(inner, "RandomSampler"):
        items = LazyRandomIndices(len(inner.data_source), len(inner), inner.replacement, keys(seed, stream, epoch)[0])
    else:
        with generators_kept():
            seed_all(seed, stream, epoch)
            length = len(inner)
            most = _OVERRUN * (length + 1) if beyond is None else length + beyond
            items = [list(item) if isinstance(item, list) else item for item in itertools.islice(inner, most)]
        if stopped := len(items) == most:  # it counts on Lightning to stop at its length
            del items[length:]
    drawn = (
        SampleOrder(items, sampler.batch_size, sampler.drop_last)
        if batched
        else SampleOrder(items, None, _drops_last(sampler))
    )
    drawn.was_stopped = stopped
    return drawn


class SamplerGenerators:
    """The ``generator=`` of a loader and of its samplers. Left alone, each would remember all earlier epochs."""

    def __init__(self, holders: Sequence[Any], like: "SamplerGenerators | None" = None) -> None:
        """``like`` holds the originals, if these are copies that were made after those had been seeded."""
        found = [getattr(holder, "generator", None) for holder in holders]
        self._generators = [generator for generator in found if isinstance(generator, torch.Generator)]
        self._states = [generator.get_state() for generator in self._generators]
        self._seeds: list[int | None] = [chosen_seed(generator) for generator in self._generators]
        if like is not None and self._generators:
            self._seeds = like._seeds[-len(self._generators) :]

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

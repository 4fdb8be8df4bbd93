"""Where tensors sit in flat buckets, and which rank owns what. Integers in, integers out."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from operator import add

ALIGNMENT = 64
"""Tensor starts and shard cuts are multiples of this: other cuts change the bits of vectorised optimizers."""
_CRUMBS = 16  # less than this part of a run, as the biases between two large matrices, is not worth a collective


def round_up(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def split(sizes: Sequence[int], capacity: int, end_capacity: int | None = None) -> list[range]:
    """Cut ``sizes`` into runs that fit ``capacity``. A larger tensor shares its run only with crumbs before it.

    Given an ``end_capacity``, runs taper to that at both ends: each holds at most half of what is done and of what
    is left.
    """
    runs: list[range] = []
    start = done = used = 0
    sizes = list(map(round_up, sizes))
    total, limit = sum(sizes), min(end_capacity or capacity, capacity)
    for index, size in enumerate(sizes):
        if index > start and used + size > limit and (size <= limit or used * _CRUMBS > limit):
            runs.append(range(start, index))
            start, done, used = index, done + used, 0
            limit = min(max(end_capacity or capacity, min(done, total - done) // 2), capacity)
        used += size
    return [*runs, range(start, len(sizes))] if sizes else []


@dataclass(frozen=True)
class Layout:
    """One bucket, cut into equal shards."""

    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    shard_size: int
    shards: int

    @classmethod
    def of(cls, sizes: Sequence[int], shards: int) -> "Layout":
        *offsets, end = accumulate(map(round_up, sizes), initial=0)
        return cls(tuple(sizes), tuple(offsets), round_up(end, ALIGNMENT * shards) // shards, shards)

    @property
    def size(self) -> int:
        return self.shard_size * self.shards

    def owned(self, index: int, rank: int) -> range:
        """The elements of tensor ``index`` that lie in the shard of ``rank``, counted from the tensor's start."""
        start = rank * self.shard_size - self.offsets[index]
        return range(max(start, 0), min(start + self.shard_size, self.sizes[index]))

    def touching(self, rank: int) -> range:
        """The tensors that may have elements in the shard of ``rank``. Only the first and the last can be cut."""
        start = rank * self.shard_size
        return range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, start + self.shard_size))

    def place_in_shard(self, index: int, rank: int) -> int:
        """Where those elements start within that shard."""
        return max(self.offsets[index] - rank * self.shard_size, 0)

    def span(self, index: int) -> range:
        """The positions of tensor ``index``, with the padding that aligns the next."""
        return range(self.offsets[index], self.offsets[index] + round_up(self.sizes[index]))

    def in_shard(self, index: int, rank: int) -> range:
        """The part of that span that lies in the shard of ``rank``, counted from the shard's start."""
        span, start = self.span(index), rank * self.shard_size
        return range(max(span.start - start, 0), min(span.stop - start, self.shard_size))

    def holders(self, index: int) -> range:
        """The ranks whose shards have some of tensor ``index``."""
        span = self.span(index)
        return range(span[0] // self.shard_size, span[-1] // self.shard_size + 1)

    def home(self, index: int) -> int:
        """The rank whose shard has the middle of tensor ``index``."""
        return (self.offsets[index] + self.sizes[index] // 2) // self.shard_size

    def padding(self) -> Iterator[int]:
        """The positions that belong to no tensor."""
        return chain.from_iterable(map(range, map(add, self.offsets, self.sizes), (*self.offsets[1:], self.size)))

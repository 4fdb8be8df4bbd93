"""Which rank owns each tensor of an optimizer that needs whole ones, and how a tensor gets there from the shards."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from torch import Tensor

from lightning_coll.engines.parallel.layout import Layout


class Owners(dict[Tensor, int]):
    """Each parameter's rank. It keeps that for good, and its optimizer state lies there.

    Matrices and vectors are balanced apart. A vector weighs next to nothing, so one rank would get all of them, yet
    each costs as many calls as a matrix, and under Adafactor about as much state.
    """

    def add(self, homes: Mapping[Tensor, int], world: int) -> None:
        """Give each new parameter, largest first, to the rank with the least so far.

        Among parameters of one size, each goes to its home where it can, and then does not have to travel.
        """
        by_size = defaultdict(list)
        for param in homes:
            by_size[_is_matrix(param), param.nbytes].append(param)
        for is_matrix in (True, False):
            alike = self._loads((param for param in self if _is_matrix(param) == is_matrix), world)
            queue = sorted(zip(alike, self._loads(self, world), range(world), strict=True))
            for size in sorted((size for kind, size in by_size if kind == is_matrix), reverse=True):
                room: Counter[int] = Counter()
                for _ in by_size[is_matrix, size]:
                    load, total, rank = queue[0]
                    heapq.heapreplace(queue, (load + size, total + size, rank))
                    room[rank] += 1
                self._fill(room, {param: homes[param] for param in by_size[is_matrix, size]})

    def _loads(self, params: Iterable[Tensor], world: int) -> list[int]:
        loads = [0] * world
        for param in params:
            loads[self[param]] += param.nbytes
        return loads

    def _fill(self, room: Counter[int], homes: Mapping[Tensor, int]) -> None:
        for param, home in homes.items():
            if room[home]:
                room[home] -= 1
                self[param] = home
        self.update(zip([param for param in homes if param not in self], room.elements(), strict=True))


def _is_matrix(param: Tensor) -> bool:
    return param.dim() > 1


@dataclass(frozen=True)
class Route:
    """One rank's part in the all-to-all that takes a bucket's tensors from its equal shards to their owners."""

    pieces: dict[int, slice]
    """Where the tensors that leave this rank's shard lie in it, in the order of their owners."""
    to_owners: list[int]
    """How many elements go to each rank."""
    from_shards: list[int]
    """How many come from each."""
    arrivals: dict[int, slice]
    """Where each of this rank's tensors lies in what it receives."""

    @cached_property
    def leaving(self) -> int:
        return sum(self.to_owners)

    @cached_property
    def arriving(self) -> int:
        return sum(self.from_shards)

    @classmethod
    def of(cls, layout: Layout, owners: Mapping[int, int], rank: int) -> "Route | None":
        """``owners`` is by position. A tensor that lies within its owner's shard stays there. None if all do."""
        moving = sorted((owner, i) for i, owner in owners.items() if len(layout.owned(i, owner)) < layout.sizes[i])
        if not moving:
            return None
        pieces, to_owners, from_shards = {}, [0] * layout.shards, [0] * layout.shards
        for owner, i in moving:
            if piece := layout.in_shard(i, rank):
                pieces[i] = slice(piece.start, piece.stop)
                to_owners[owner] += len(piece)
        own = [i for owner, i in moving if owner == rank]
        for i in own:
            span = layout.span(i)
            for holder in range(span[0] // layout.shard_size, span[-1] // layout.shard_size + 1):
                from_shards[holder] += len(layout.in_shard(i, holder))
        starts = list(accumulate((len(layout.span(i)) for i in own), initial=0))
        return cls(pieces, to_owners, from_shards, dict(zip(own, map(slice, starts, starts[1:]), strict=True)))

"""How whole tensors get from the equal shards of their buckets to their owners, in few all-to-alls.

An all-to-all lasts as long as its busiest rank needs, and a bucket may have far fewer tensors than there are ranks. So
each one serves all owners at once: the first brings each its largest parcel, the next its second largest, and so on. A
parcel is an owner's tensors from one bucket, whose pieces arrive in order, with nothing between them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor

from lightning_coll.engines.parallel.buckets import Bucket


class Parcel(NamedTuple):
    owner: int
    bucket: Bucket
    positions: list[int]

    @property
    def size(self) -> int:
        return sum(len(self.bucket.layout.span(i)) for i in self.positions)


class Route:
    """One rank's part in one all-to-all. ``parcels`` are in the order of their owners, and have one dtype."""

    def __init__(self, parcels: Sequence[Parcel], rank: int, world: int) -> None:
        self.buckets = list(dict.fromkeys(parcel.bucket for parcel in parcels))
        self.pieces: list[tuple[Bucket, slice]] = []
        """The stretches of this rank's shards that leave."""
        self.own: list[tuple[Bucket, int]] = []
        """The tensors that come."""
        self.to_owners, self.from_shards = [0] * world, [0] * world
        for owner, bucket, positions in parcels:
            layout = bucket.layout
            for i in positions:
                if piece := layout.in_shard(i, rank):
                    self.pieces.append((bucket, slice(piece.start, piece.stop)))
                    self.to_owners[owner] += len(piece)
                if owner == rank:
                    self.own.append((bucket, i))
                    for holder in layout.holders(i):
                        self.from_shards[holder] += len(layout.in_shard(i, holder))
        self.own_sizes = [len(bucket.layout.span(i)) for bucket, i in self.own]


def plan(buckets: Sequence[Bucket], owners: Mapping[Tensor, int], rank: int, world: int) -> list[Route]:
    """A tensor that lies within its owner's shard does not travel."""
    kinds: dict[tuple, dict[int, list[Parcel]]] = defaultdict(lambda: defaultdict(list))
    for bucket in buckets:
        moving = defaultdict(list)
        for i, param in enumerate(bucket.params):
            if param in owners and len(bucket.layout.owned(i, owners[param])) < bucket.layout.sizes[i]:
                moving[owners[param]].append(i)
        for owner, positions in moving.items():
            kinds[bucket.params[0].dtype, bucket.dtype, bucket.device][owner].append(Parcel(owner, bucket, positions))
    routes = []
    for by_owner in kinds.values():
        queues = [sorted(by_owner[owner], key=lambda parcel: -parcel.size) for owner in sorted(by_owner)]
        routes += [Route(list(filter(None, parcels)), rank, world) for parcels in zip_longest(*queues)]
    return routes

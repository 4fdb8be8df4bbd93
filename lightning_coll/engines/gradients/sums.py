"""Ways to add a bucket over the ranks.

Each is a generator that starts a transfer, yields it, and goes on once it has arrived. `Exchange` drives one.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_coll.comm.backend import Allocate, Transfer, Wire
from lightning_coll.engines.gradients.buckets import Bucket, real

Steps = Iterator[Transfer]


class Exchange:
    """Starts ``steps`` at once, and takes the later ones when asked."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._transfer = next(steps, None)

    def advance(self) -> bool:
        """Wait for the transfer in flight and start the next; return whether there was one."""
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = next(self._steps, None)
        return self._transfer is not None


def finish_all(exchanges: Iterable[Exchange]) -> None:
    """Finish in turns, so that one exchange's transfer runs during another's arithmetic."""
    while exchanges:
        exchanges = [exchange for exchange in exchanges if exchange.advance()]


class Sum:
    """The backend's own sum, in whichever order it likes."""

    is_relayed = False
    """Whether ``all_reduce`` takes several transfers, each of which starts only when the last has been waited for."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.scale = 1 / wire.size
        """Gradients are multiplied by this as they are packed: NCCL's own averaging has a known fault."""

    def all_reduce(self, bucket: Bucket, flat: Tensor) -> Steps:
        """Replace ``flat`` with its sum."""
        yield self.wire.sum(real(flat), bucket.label)

    def reduce_scatter(self, bucket: Bucket, flat: Tensor, shard: Tensor, fresh: bool, allocate: Allocate) -> Steps:
        """Add this rank's slice of the sum to ``shard``, or overwrite it if ``fresh``. Spoils ``flat``."""
        transfer, parts = self._slices(real(flat), bucket.label, allocate)
        yield transfer
        _add_in_order(real(shard), parts, fresh)

    def share_update(self, bucket: Bucket, weights: Tensor) -> Steps:
        """Spread each rank's shard of ``weights``. The first step comes before the update and sends nothing."""
        yield Transfer(bucket.label, self.wire.ranks)
        yield self.wire.all_gather(real(weights), f"weights of {bucket.label}")

    def _slices(self, flat: Tensor, label: str, allocate: Allocate) -> tuple[Transfer, list[Tensor]]:
        return self.wire.sum_slices(flat, label, allocate)


class OrderedSum(Sum):
    """Adds in rank order, on the owner, so the bits do not depend on the world size. The loss carries the scale."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self.scale = 1

    def _slices(self, flat: Tensor, label: str, allocate: Allocate) -> tuple[Transfer, list[Tensor]]:
        return self.wire.trade_slices(flat, label, allocate)


def _add_in_order(total: Tensor, parts: Sequence[Tensor], fresh: bool) -> None:
    if fresh and len(parts) == 1:
        total.copy_(parts[0])
    elif fresh:
        torch.add(parts[0], parts[1], out=total)
    for part in parts[2 if fresh else 0 :]:
        total.add_(part)

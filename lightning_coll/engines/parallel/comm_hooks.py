"""Comm hooks: ways to add a bucket over the ranks.

Each exchange is a generator that starts a transfer, yields it, and goes on once it has arrived. `Exchange` drives one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.backend import Allocate, Communicator, Transfer
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.buckets import Bucket, real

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


class CommHook:
    """The backend's own sum, in whichever order it likes."""

    is_relayed = False
    """Whether ``all_reduce`` takes several transfers, each of which starts only when the last has been waited for."""
    has_error_feedback = False
    """Whether it carries anything from step to step. Only then is ``state_dict`` saved."""
    order: Sequence[int] | None = None
    """The ranks that have a batch in this round, in the order of their batches, unless that is all in rank order."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.scale = 1 / comm.size
        """Gradients are multiplied by this as they are packed: NCCL's own averaging has a known fault."""

    def all_reduce(self, bucket: Bucket, flat: Tensor) -> Steps:
        """Replace ``flat`` with its sum."""
        yield self.comm.sum(real(flat), bucket.label)

    def reduce_scatter(self, bucket: Bucket, flat: Tensor, shard: Tensor, fresh: bool, allocate: Allocate) -> Steps:
        """Add this rank's slice of the sum to ``shard``, or overwrite it if ``fresh``. Spoils ``flat``."""
        transfer, parts = self._slices(real(flat), bucket.label, allocate)
        yield transfer
        _add_in_order(real(shard), parts, fresh)

    def share_update(self, bucket: Bucket, weights: Tensor) -> Steps:
        """Spread each rank's shard of ``weights``. The first step comes before the update and sends nothing."""
        yield Transfer(bucket.label, self.comm.ranks)
        yield self.comm.all_gather(real(weights), f"weights of {bucket.label}")

    def state_dict(self, names: Mapping[Tensor, str], control: ControlChannel) -> dict[str, Any]:
        """What it carries from step to step, under a key of its own; complete on the first rank. Collective."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        """``state`` may be that of another hook, or of another world size."""

    def close(self) -> None:
        """Let go of the device and of the connection. Only ``state_dict`` works afterwards."""
        del self.comm

    def _slices(self, flat: Tensor, label: str, allocate: Allocate) -> tuple[Transfer, list[Tensor]]:
        return self.comm.sum_slices(flat, label, allocate)


class OrderedHook(CommHook):
    """Adds in ``order``, on the owner, so the bits do not depend on the world size. The loss carries the scale."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self.scale = 1

    def _slices(self, flat: Tensor, label: str, allocate: Allocate) -> tuple[Transfer, list[Tensor]]:
        transfer, parts = self.comm.trade_slices(flat, label, allocate)
        # Even the zeros of an idle rank would change bits: -0.0 + 0.0 is 0.0.
        return transfer, parts if self.order is None else [parts[rank] for rank in self.order]


def _add_in_order(total: Tensor, parts: Sequence[Tensor], fresh: bool) -> None:
    if fresh and len(parts) == 1:
        total.copy_(parts[0])
    elif fresh:
        torch.add(parts[0], parts[1], out=total)
    for part in parts[2 if fresh else 0 :]:
        total.add_(part)

"""Collectives on flat, contiguous tensors, each in the form that suits the backend.

Nothing here is checked across ranks. Every backend other than gloo is treated as NCCL is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_coll.comm.calls import waiting

# torch 2.13 renamed both and deprecated the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Transfer:
    """A collective in flight. Its tensors must stay untouched until ``wait``, which is safe to repeat."""

    def __init__(self, label: str, ranks: Sequence[int], works: Sequence[Any] = ()) -> None:
        self._label = label
        self._ranks = ranks
        self._works = works
        self._afterwards: list[Callable[[], object]] = []

    def then(self, action: Callable[[], object]) -> "Transfer":
        """Run ``action`` once, in the first ``wait``, after the data has arrived."""
        self._afterwards.append(action)
        return self

    def wait(self) -> None:
        """On CUDA this orders the current stream behind the transfer; on CPU it blocks."""
        works, self._works = self._works, ()
        if works:
            with waiting(self._label, self._ranks):
                for work in works:
                    work.wait()
        afterwards, self._afterwards = self._afterwards, []
        for action in afterwards:
            action()


class Wire:
    """The data channel of one group, for its members. With no process group there is one rank."""

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        self.ranks = (0,) if process_group is None else tuple(dist.get_process_group_ranks(process_group))
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        self.size = len(self.ranks)
        self.is_gloo = process_group is None or dist.get_backend(process_group) == "gloo"
        self.bytes_sent = 0
        """What this rank has sent, counted as a ring algorithm would send it."""

    def all_reduce(self, flat: Tensor, label: str, op: Any = dist.ReduceOp.SUM) -> Transfer:
        """Reduce ``flat`` in place."""
        return self._start(label, flat, 2, lambda: [dist.all_reduce(flat, op, self.process_group, async_op=True)])

    def broadcast(self, flat: Tensor, root: int, label: str) -> Transfer:
        """Overwrite ``flat`` with that of ``root``, a rank within the group."""
        return self._start(label, flat, 1, lambda: [self._broadcast(flat, root)])

    def all_gather(self, flat: Tensor, label: str) -> Transfer:
        """Fill ``flat`` in place: each rank brings the slice at its own rank, of ``size`` equal ones."""
        slices = flat.view(self.size, flat.numel() // self.size)
        if self.is_gloo:  # its all-gather copies through temporaries and takes three times as long
            return self._start(label, flat, 1, lambda: [self._broadcast(slices[i], i) for i in range(self.size)])
        return self._start(label, flat, 1, lambda: [_all_gather(flat, slices[self.rank], self.process_group, True)])

    def all_to_all(self, received: Tensor, flat: Tensor, label: str) -> Transfer:
        """Send slice ``i`` of ``flat`` to rank ``i``; slice ``i`` of ``received`` comes from rank ``i``."""
        if self.size == 1:
            received.copy_(flat)
        group = self.process_group
        return self._start(label, flat, 1, lambda: [dist.all_to_all_single(received, flat, group=group, async_op=True)])

    def reduce_scatter(self, flat: Tensor, label: str, scratch: Tensor | None = None) -> Transfer:
        """Sum in place into this rank's slice of ``flat``; the other slices are undefined afterwards.

        gloo needs room for a second ``flat``; pass ``scratch`` to save the allocation.
        """
        own = flat.view(self.size, flat.numel() // self.size)[self.rank]
        if not self.is_gloo or self.size == 1:
            op = dist.ReduceOp.SUM
            return self._start(label, flat, 1, lambda: [_reduce_scatter(own, flat, op, self.process_group, True)])
        # gloo's own reduce-scatter is an all-reduce of a copy.
        received = torch.empty_like(flat) if scratch is None else scratch
        others = [part for i, part in enumerate(received.view(self.size, own.numel())) if i != self.rank]
        return self.all_to_all(received, flat, label).then(lambda: [own.add_(part) for part in others])

    def _broadcast(self, flat: Tensor, root: int) -> Any:
        return dist.broadcast(flat, self.ranks[root], self.process_group, async_op=True)

    def _start(self, label: str, flat: Tensor, passes: int, launch: Callable[[], Sequence[Any]]) -> Transfer:
        if self.size == 1 or flat.numel() == 0:
            return Transfer(label, self.ranks)
        self.bytes_sent += passes * flat.nbytes * (self.size - 1) // self.size
        return Transfer(label, self.ranks, launch())

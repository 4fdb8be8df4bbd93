"""Collectives on flat, contiguous tensors, each in the form that suits the backend.

Nothing here is checked across ranks. Every backend other than gloo is treated as NCCL is.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_coll.comm.calls import Turn, take_turn, waiting
from lightning_coll.comm.cargo import Cargo
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.dissemination import timeout_of
from lightning_coll.process.versions import all_gather_single, reduce_scatter_single

_SMALL_BYTES = 2**18  # below this, gloo's all-reduce spends longer on its hand-overs than on the data
_TAG = 0x636F6C6C  # apart from a user's own sends

Allocate = Callable[[int, torch.dtype], Tensor]

_unfinished: "WeakSet[Transfer]" = WeakSet()


def has_transfers() -> bool:
    """Whether any is still in flight."""
    return bool(_unfinished)


def forget_transfers() -> None:
    """Their groups are gone."""
    _unfinished.clear()


def land_transfers() -> None:
    """Wait for the data of all that are in flight. What was to follow each is left to its ``wait``."""
    for transfer in list(_unfinished):
        transfer.land()


class Transfer:
    """A collective in flight. Its tensors must stay untouched until ``wait``, which is safe to repeat."""

    def __init__(self, label: str, ranks: Sequence[int], works: Sequence[Any] = (), turn: Turn | None = None) -> None:
        self._label = label
        self._ranks = ranks
        self._works = works
        self._turn = turn
        self._afterwards: list[Callable[[], object]] = []
        if works:
            _unfinished.add(self)

    def then(self, action: Callable[[], object]) -> "Transfer":
        """Run ``action`` once, in the first ``wait``, after the data has arrived."""
        self._afterwards.append(action)
        return self

    def wait(self) -> None:
        """On CUDA this orders the current stream behind the transfer; on CPU it blocks."""
        self.land()
        afterwards, self._afterwards = self._afterwards, []
        for action in afterwards:
            action()

    def land(self) -> None:
        works, self._works = self._works, ()
        if works:
            _unfinished.discard(self)
            with waiting(self._label, self._ranks, self._turn):
                for work in works:
                    work.wait()


class _Swap(NamedTuple):
    """gloo's sends and receives. Left alone, they keep the timeout that their group was made with."""

    works: list[Any]
    timeout: timedelta

    def wait(self) -> None:
        for work in self.works:
            work.wait(self.timeout)


class _Carried(NamedTuple):
    wait: Callable[[], None]


class Communicator:
    """The data channel of one group, for its members. With no process group there is one rank."""

    total_bytes_sent: ClassVar[int] = 0
    """What this process has sent over all its communicators, counted as a ring algorithm would send it."""

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        self.ranks = (0,) if process_group is None else tuple(dist.get_process_group_ranks(process_group))
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        self.size = len(self.ranks)
        self.is_gloo = process_group is None or dist.get_backend(process_group) == "gloo"
        self.carrier: ControlChannel | None = None
        """While this is set, alike on all members, a small swap goes with that channel's next frame."""

    def all_reduce(self, flat: Tensor, label: str, op: Any = dist.ReduceOp.SUM) -> Transfer:
        """Reduce ``flat`` in place."""
        return self._start(label, flat, 2, lambda: [dist.all_reduce(flat, op, self.process_group, async_op=True)])

    def sum(self, flat: Tensor, label: str) -> Transfer:
        """As ``all_reduce``, but the adding may be left to ``wait``."""
        if self.size != 2 or not self._is_direct(flat) or flat.nbytes > _SMALL_BYTES:
            return self.all_reduce(flat, label)
        theirs = torch.empty_like(flat)
        return self._start(label, flat, 2, lambda: self._swap([flat] * 2, [theirs] * 2)).then(lambda: flat.add_(theirs))

    def broadcast(self, flat: Tensor, root: int, label: str) -> Transfer:
        """Overwrite ``flat`` with that of ``root``, a rank within the group."""
        return self._start(label, flat, 1, lambda: [self._broadcast(flat, root)])

    def all_gather(self, flat: Tensor, label: str) -> Transfer:
        """Fill ``flat`` in place: each rank brings the slice at its own rank, of ``size`` equal ones."""
        slices = flat.view(self.size, flat.numel() // self.size)
        if self._is_direct(flat):
            return self._start(label, flat, 1, lambda: self._swap([slices[self.rank]] * self.size, slices))
        if self.is_gloo:  # its all-gather copies through temporaries and takes three times as long
            return self._start(label, flat, 1, lambda: [self._broadcast(slices[i], i) for i in range(self.size)])
        own = slices[self.rank]
        return self._start(label, flat, 1, lambda: [all_gather_single(flat, own, self.process_group, True)])

    def all_to_all(self, received: Tensor, flat: Tensor, label: str) -> Transfer:
        """Send slice ``i`` of ``flat`` to rank ``i``; slice ``i`` of ``received`` comes from rank ``i``."""
        if self.size == 1:
            received.copy_(flat)
        group = self.process_group
        return self._start(label, flat, 1, lambda: [dist.all_to_all_single(received, flat, group=group, async_op=True)])

    def trade(self, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], label: str) -> Transfer:
        """As ``all_to_all``, with each rank's number of elements given. A rank that has none must call it too."""
        if received.is_complex():
            received, sent = torch.view_as_real(received), torch.view_as_real(sent)
        if self.size == 1:
            received.copy_(sent)
            return Transfer(label, self.ranks)
        Communicator.total_bytes_sent += sent.nbytes - sent[: outgoing[self.rank]].nbytes
        group, turn = self.process_group, take_turn(self.process_group)
        work = dist.all_to_all_single(received, sent, incoming, outgoing, group, async_op=True)
        return Transfer(label, self.ranks, [work], turn)

    def reduce_scatter(self, flat: Tensor, label: str) -> Transfer:
        """Sum in place into this rank's slice of ``flat``; the other slices are undefined afterwards."""
        own = flat.view(self.size, flat.numel() // self.size)[self.rank]
        if not self.is_gloo or self.size == 1:
            op = dist.ReduceOp.SUM
            return self._start(label, flat, 1, lambda: [reduce_scatter_single(own, flat, op, self.process_group, True)])
        # gloo's own reduce-scatter is an all-reduce of a copy.
        transfer, parts = self.trade_slices(flat, label, lambda count, _: flat.new_empty(count))
        del parts[self.rank]
        return transfer.then(lambda: [own.add_(part) for part in parts])

    def trade_slices(self, flat: Tensor, label: str, allocate: Allocate) -> tuple[Transfer, list[Tensor]]:
        """Fetch this rank's slice of every rank's ``flat``, with no arithmetic. The slices are in rank order."""
        slices = flat.view(self.size, -1)
        if self.size > 1 and not self._is_direct(flat):
            received = allocate(flat.numel(), flat.dtype)
            return self.all_to_all(received, flat, label), list(received.view_as(slices))
        # gloo's all-to-all would also copy the slice that stays here.
        parts = list(allocate(flat.numel() - slices.shape[1], flat.dtype).view(self.size - 1, slices.shape[1]))
        parts.insert(self.rank, slices[self.rank])
        return self._start(label, flat, 1, lambda: self._swap(slices, parts)), parts

    def sum_slices(self, flat: Tensor, label: str, allocate: Allocate) -> tuple[Transfer, list[Tensor]]:
        """As ``trade_slices``, but the backend may add some or all of the slices on the way. Spoils ``flat``."""
        if self.is_gloo:
            return self.trade_slices(flat, label, allocate)
        return self.reduce_scatter(flat, label), [flat.view(self.size, -1)[self.rank]]

    def _is_direct(self, flat: Tensor) -> bool:
        """gloo's send and receive copy nothing and keep a link busy both ways, which most of its collectives do not."""
        return self.is_gloo and flat.is_cpu

    def _swap(self, outgoing: Any, incoming: Any) -> list[Any]:
        """Send ``outgoing[peer]`` to each peer, and receive ``incoming[peer]``."""
        if self.carrier is not None and self.carrier.has_room(outgoing[0].nbytes):
            return [_Carried(self.carrier.load(Cargo(outgoing[1 - self.rank], incoming[1 - self.rank])))]
        group, peers = self.process_group, [(self.rank + step) % self.size for step in range(1, self.size)]
        assert group is not None
        receives = [group.recv([incoming[peer]], peer, _TAG) for peer in peers]
        sends = [group.send([outgoing[peer]], peer, _TAG) for peer in peers]
        return [_Swap(receives + sends, timeout_of(group))]

    def _broadcast(self, flat: Tensor, root: int) -> Any:
        return dist.broadcast(flat, self.ranks[root], self.process_group, async_op=True)

    def _start(self, label: str, flat: Tensor, passes: int, launch: Callable[[], Sequence[Any]]) -> Transfer:
        if self.size == 1 or flat.numel() == 0:
            return Transfer(label, self.ranks)
        Communicator.total_bytes_sent += passes * flat.nbytes * (self.size - 1) // self.size
        turn = take_turn(self.process_group)
        return Transfer(label, self.ranks, launch(), turn)

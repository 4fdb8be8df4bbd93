"""Bytes from one rank to another, over a control channel's gloo group."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_coll.comm.calls import take_turn, waiting
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.dissemination import timeout_of

_TAG = 2


class Post:
    """Peers are named by their place in the group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._timeout = group, timeout_of(group)

    def send(self, messages: Mapping[int, bytearray]) -> None:
        """Returns once each peer has its message."""
        parts = [(peer, part) for peer, data in messages.items() for part in (_size(len(data)), *_contents(data))]
        for work in [self._group.send([part], peer, _TAG) for peer, part in parts]:
            work.wait(self._timeout)

    def receive(self, peer: int) -> bytearray:
        self._group.recv([size := _size(0)], peer, _TAG).wait(self._timeout)
        data = bytearray(int(size))
        for part in _contents(data):
            self._group.recv([part], peer, _TAG).wait(self._timeout)
        return data


@contextmanager
def posting(control: ControlChannel, call: str) -> Iterator[Post]:
    """Every member enters, also one that has nothing to send or receive. Unchecked, as ``any_of`` is."""
    assert control.process_group is not None
    with torch.inference_mode(False), waiting(call, control.ranks, take_turn(control.process_group)):
        yield Post(control.process_group)


def _size(count: int) -> Tensor:
    return torch.tensor([count], dtype=torch.int64, device="cpu")


def _contents(data: bytearray) -> list[Tensor]:
    return [torch.frombuffer(data, dtype=torch.uint8)] if data else []

"""The control channel: small host-side messages over gloo, so that agreeing never waits for a GPU.

Every message starts with one frame of a fixed size that carries a hash of the call. Ranks that are in different
calls therefore still exchange matching frames, and all of them raise instead of hanging or mixing data. The frame
also carries requests to stop and to reduce logged values, which thus cost no message of their own.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_coll.comm.calls import take_turn, waiting
from lightning_coll.errors import RankMismatchError
from lightning_coll.process.call_site import user_line

T = TypeVar("T")

_FRAME_SIZE = 16
# Up to this many ranks, each sends its frame straight to the others: a quarter of the cost of gloo's all-reduce.
_DIRECT_RANKS = 4
_FRAME_TAG = 1


class _Frames:
    """Lasting buffers for the exchange of frames, one row per rank."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._group, self._rank, size = process_group, process_group.rank(), process_group.size()
        self._peers = [peer for peer in range(size) if peer != self._rank and size <= _DIRECT_RANKS]
        self._array = np.zeros((1 + len(self._peers), _FRAME_SIZE), dtype=np.int64)
        with torch.inference_mode(False):  # gloo's own thread may not write to an inference tensor
            self._own, *self._others = ([torch.from_numpy(row)] for row in self._array)

    def maximum(self, frame: list[int]) -> list[int]:
        assert len(frame) <= _FRAME_SIZE
        group = self._group
        self._array[0, : len(frame)] = frame
        if self._peers:
            works = [group.recv(row, peer, _FRAME_TAG) for peer, row in zip(self._peers, self._others, strict=True)]
            works += [group.send(self._own, peer, _FRAME_TAG) for peer in self._peers]
        else:
            works = [group.allreduce(self._own, dist.ReduceOp.MAX)]
        for work in works:
            work.wait()
        return list(map(max, zip(*self._array[:, : len(frame)].tolist(), strict=True)))


class ControlChannel:
    """Integers and small objects among ``ranks``. With no process group there is one rank, and nothing is sent."""

    def __init__(self, ranks: Sequence[int], process_group: dist.ProcessGroup | None) -> None:
        self.ranks = tuple(ranks)
        self.process_group = process_group if len(self.ranks) > 1 else None
        self._frames = None if self.process_group is None else _Frames(self.process_group)
        self.stop_request = 0
        """Set to a signal number, from anywhere, to ask all ranks to stop."""
        self.agreed_stop = 0
        """The largest request seen by the last frame: equal on all ranks at the same point of the program."""
        self.log_request = 0
        """Set above zero while this rank has logged values that the others must help to reduce."""
        self.agreed_log = 0
        """As ``agreed_stop``, for ``log_request``."""
        self.frames = 0
        """Frames finished so far."""

    def __reduce__(self) -> tuple:
        return type(None), ()  # a connection cannot travel, but what refers to it may

    def all_max(self, call: str, values: Sequence[int] = (), shown: str | None = None) -> list[int]:
        """Check that all ranks are in ``call``, and return each value's maximum. With no values, a barrier.

        ``shown`` stands for the call and its line in reports; unlike ``call``, it may differ between ranks.
        """
        key = _hash(call)
        frame = [key, -key, self.stop_request, self.log_request, *map(int, values)]
        if self._frames is not None:
            with waiting(shown or call, self.ranks, take_turn(self.process_group)):
                frame = self._frames.maximum(frame)
        largest, negated_smallest, stop, log, *result = frame
        if largest != -negated_smallest:
            raise self._mismatch(call, shown)
        self.agreed_stop, self.agreed_log = stop, log
        self.frames += 1
        return result

    def any_of(self, call: str, flags: Sequence[bool]) -> list[bool]:
        """OR any number of flags. Unchecked: it must directly follow ``all_max``."""
        merged = np.array(flags, dtype=np.uint8)
        if self.process_group is not None:
            with self._blocking(call):
                dist.all_reduce(torch.from_numpy(merged), dist.ReduceOp.MAX, self.process_group)
        return merged.astype(bool).tolist()

    def gather(self, call: str, value: T) -> list[T]:
        """Return every rank's picklable ``value``, in rank order."""
        self.all_max(call)
        return self._gather(call, value)

    def gather_to_first(self, call: str, value: T) -> list[T]:
        """As ``gather``, for large values: the other ranks get an empty list."""
        self.all_max(call)
        if self.process_group is None:
            return [value]
        values: Any = [None] * len(self.ranks) if dist.get_rank() == self.ranks[0] else None
        with self._blocking(call):
            dist.gather_object(value, values, self.ranks[0], self.process_group)
        return values or []

    def broadcast(self, call: str, value: T, root: int = 0) -> T:
        """Return the picklable ``value`` of global rank ``root``."""
        self.all_max(call)
        box = [value]
        if self.process_group is not None:
            with self._blocking(call):
                dist.broadcast_object_list(box, root, group=self.process_group, device=torch.device("cpu"))
        return box[0]

    @contextmanager
    def _blocking(self, call: str) -> Iterator[None]:
        with torch.inference_mode(False), waiting(call, self.ranks, take_turn(self.process_group)):
            yield

    def _gather(self, call: str, value: T) -> list[T]:
        values: list[Any] = [value] * len(self.ranks)
        if self.process_group is not None:
            with self._blocking(call):
                dist.all_gather_object(values, value, group=self.process_group)
        return values

    def _mismatch(self, call: str, shown: str | None) -> RankMismatchError:
        line = user_line()
        places = self._gather(call, shown or (f"{call} at {line}" if line else call))
        table = "\n".join(f"  rank {rank}: {place}" for rank, place in zip(self.ranks, places, strict=True))
        return RankMismatchError(
            f"Ranks are in different calls:\n{table}\n"
            "Every rank must call it, in the same order and with the same shapes, dtypes and ops."
        )


@lru_cache(maxsize=1024)
def _hash(call: str) -> int:
    return int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest(), "big")

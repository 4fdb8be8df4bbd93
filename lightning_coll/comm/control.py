"""The control channel: small host-side messages over gloo, so that agreeing never waits for a GPU.

Every message starts with one frame of a fixed size that carries a hash of the call. Ranks that are in different
calls therefore still exchange matching frames, and all of them raise instead of hanging or mixing data. The frame
also carries stop requests, which thus cost no message of their own.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_coll.comm.calls import waiting
from lightning_coll.errors import RankMismatchError
from lightning_coll.local.call_site import user_line

T = TypeVar("T")

MAX_VALUES = 13


class ControlChannel:
    """Votes and small objects among ``ranks``. With no process group there is one rank, and nothing is sent."""

    def __init__(self, ranks: Sequence[int], process_group: dist.ProcessGroup | None) -> None:
        self.ranks = tuple(ranks)
        self.process_group = process_group if len(self.ranks) > 1 else None
        self.stop_request = 0
        """Set to a signal number, from anywhere, to ask all ranks to stop."""
        self.agreed_stop = 0
        """The largest request seen by the last frame: equal on all ranks at the same point of the program."""
        self.frames = 0
        """Frames finished so far."""

    def start_vote(self, call: str, values: Sequence[int] = ()) -> Callable[[], list[int]]:
        """Start a vote. The returned function waits for it and gives each value's maximum over the ranks."""
        assert len(values) <= MAX_VALUES
        key = _hash(call)
        frame = np.zeros(3 + MAX_VALUES, dtype=np.int64)
        frame[: 3 + len(values)] = (key, -key, self.stop_request, *values)
        work = self._start_max(frame)

        def finish() -> list[int]:
            self._wait(call, work)
            largest, negated_smallest, stop, *result = frame.tolist()
            if largest != -negated_smallest:
                raise self._mismatch(call)
            self.agreed_stop = stop
            self.frames += 1
            return result[: len(values)]

        return finish

    def vote(self, call: str, values: Sequence[int] = ()) -> list[int]:
        """Check that all ranks are in ``call``, and return each value's maximum. With no values, a barrier."""
        return self.start_vote(call, values)()

    def any_of(self, call: str, flags: Sequence[bool]) -> list[bool]:
        """OR any number of flags. Unchecked: it must directly follow a vote."""
        merged = np.array(flags, dtype=np.uint8)
        self._wait(call, self._start_max(merged))
        return merged.astype(bool).tolist()

    def gather(self, call: str, value: T) -> list[T]:
        """Return every rank's picklable ``value``, in rank order."""
        self.vote(call)
        return self._gather(call, value)

    def broadcast(self, call: str, value: T, root: int = 0) -> T:
        """Return the picklable ``value`` of global rank ``root``."""
        self.vote(call)
        box = [value]
        if self.process_group is not None:
            with waiting(call, self.ranks):
                dist.broadcast_object_list(box, root, group=self.process_group, device=torch.device("cpu"))
        return box[0]

    def _start_max(self, array: np.ndarray) -> dist.Work | None:
        if self.process_group is None:
            return None
        return self.process_group.allreduce([torch.from_numpy(array)], dist.ReduceOp.MAX)

    def _wait(self, call: str, work: dist.Work | None) -> None:
        if work is not None:
            with waiting(call, self.ranks):
                work.wait()

    def _gather(self, call: str, value: T) -> list[T]:
        values: list[Any] = [value] * len(self.ranks)
        if self.process_group is not None:
            with waiting(call, self.ranks):
                dist.all_gather_object(values, value, group=self.process_group)
        return values

    def _mismatch(self, call: str) -> RankMismatchError:
        line = user_line()
        places = self._gather(call, f"{call} at {line}" if line else call)
        table = "\n".join(f"  rank {rank}: {place}" for rank, place in zip(self.ranks, places, strict=True))
        return RankMismatchError(
            f"Ranks are in different calls:\n{table}\n"
            "Every rank must call it, in the same order and with the same shapes, dtypes and ops."
        )


@lru_cache(maxsize=1024)
def _hash(call: str) -> int:
    return int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest())

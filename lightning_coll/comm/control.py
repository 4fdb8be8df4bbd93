"""The control channel: small host-side messages over gloo, so that agreeing never waits for a GPU.

Every message starts with one frame of a fixed size that carries a hash of the call. Ranks that are in different
calls therefore still exchange matching frames, and all of them raise instead of hanging or mixing data. The frame
also carries requests to stop and to reduce logged values, which thus cost no message of their own.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_coll.comm.calls import Turn, take_turn, waiting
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
        self.log_request = 0
        """Set above zero while this rank has logged values that the others must help to reduce."""
        self.agreed_log = 0
        """As ``agreed_stop``, for ``log_request``."""
        self.frames = 0
        """Frames finished so far."""

    def start_vote(self, call: str, values: Sequence[int] = (), shown: str | None = None) -> Callable[[], list[int]]:
        """Start a vote. The returned function waits for it and gives each value's maximum over the ranks.

        ``shown`` stands for the call and its line in reports; unlike ``call``, it may differ between ranks.
        """
        assert len(values) <= MAX_VALUES
        key = _hash(call)
        frame = np.zeros(4 + MAX_VALUES, dtype=np.int64)
        frame[: 4 + len(values)] = (key, -key, self.stop_request, self.log_request, *values)
        started = self._start_max(frame)

        def finish() -> list[int]:
            self._wait(shown or call, started)
            largest, negated_smallest, stop, log, *result = frame.tolist()
            if largest != -negated_smallest:
                raise self._mismatch(call, shown)
            self.agreed_stop, self.agreed_log = stop, log
            self.frames += 1
            return result[: len(values)]

        return finish

    def vote(self, call: str, values: Sequence[int] = (), shown: str | None = None) -> list[int]:
        """Check that all ranks are in ``call``, and return each value's maximum. With no values, a barrier."""
        return self.start_vote(call, values, shown)()

    def any_of(self, call: str, flags: Sequence[bool]) -> list[bool]:
        """OR any number of flags. Unchecked: it must directly follow a vote."""
        merged = np.array(flags, dtype=np.uint8)
        self._wait(call, self._start_max(merged))
        return merged.astype(bool).tolist()

    def gather(self, call: str, value: T) -> list[T]:
        """Return every rank's picklable ``value``, in rank order."""
        self.vote(call)
        return self._gather(call, value)

    def gather_to_first(self, call: str, value: T) -> list[T]:
        """As ``gather``, for large values: the other ranks get an empty list."""
        self.vote(call)
        if self.process_group is None:
            return [value]
        values: Any = [None] * len(self.ranks) if dist.get_rank() == self.ranks[0] else None
        with self._blocking(call):
            dist.gather_object(value, values, self.ranks[0], self.process_group)
        return values or []

    def broadcast(self, call: str, value: T, root: int = 0) -> T:
        """Return the picklable ``value`` of global rank ``root``."""
        self.vote(call)
        box = [value]
        if self.process_group is not None:
            with self._blocking(call):
                dist.broadcast_object_list(box, root, group=self.process_group, device=torch.device("cpu"))
        return box[0]

    def _start_max(self, array: np.ndarray) -> tuple[Turn | None, dist.Work] | None:
        if self.process_group is None:
            return None
        with torch.inference_mode(False):  # gloo's own thread may not write to an inference tensor
            tensor = torch.from_numpy(array)
            return take_turn(self.process_group), self.process_group.allreduce([tensor], dist.ReduceOp.MAX)

    def _wait(self, call: str, started: tuple[Turn | None, dist.Work] | None) -> None:
        if started is not None:
            turn, work = started
            with waiting(call, self.ranks, turn):
                work.wait()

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
    return int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest())

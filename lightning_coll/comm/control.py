"""The control channel: small host-side messages over gloo, so that agreeing never waits for a GPU.

Every message starts with one frame of a fixed size that carries a hash of the call. Ranks that are in different
calls therefore still exchange matching frames, and all of them raise instead of hanging or mixing data. The frame
also carries requests to stop and each ``Rider``'s values, which thus cost no message of their own. Between
two ranks, it can carry a ``Cargo`` too.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_coll.comm.calls import take_turn, waiting
from lightning_coll.comm.cargo import CARGO_BYTES, Cargo, Messages
from lightning_coll.comm.dissemination import Dissemination
from lightning_coll.errors import RankMismatchError
from lightning_coll.process.call_site import user_line

T = TypeVar("T")
_AllMax = Callable[[Sequence[int]], list[int]]

_FRAME_SIZE = 24
_SEAT_SIZE = 3


class Seat(IntEnum):
    """Where in a frame a rider's values lie. Fixed, so that frames match whichever riders a rank has."""

    LOGGED_VALUES = 3
    NON_FINITE = LOGGED_VALUES + _SEAT_SIZE


_HEADER_SIZE = max(Seat) + _SEAT_SIZE


class Rider:
    """A few integers that travel with every frame. A rank without the rider counts as zeros."""

    def __init__(self, seat: Seat, read: Callable[[], Sequence[int]]) -> None:
        self._control: ControlChannel | None = None
        self.seat, self.read = seat, read
        """``read`` is called as each frame leaves. It must neither communicate nor wait for a GPU."""
        self.agreed: list[int] = [0] * _SEAT_SIZE
        """The maxima from the last frame: equal on all ranks at the same point of the program."""

    def join(self, control: "ControlChannel") -> None:
        self._control, control.riders[self.seat] = control, self

    def leave(self) -> None:
        control, self._control = self._control, None
        if control is not None:
            control.riders.pop(self.seat, None)


class ControlChannel:
    """Integers and small objects among ``ranks``. With no process group there is one rank, and nothing is sent."""

    def __init__(self, ranks: Sequence[int], process_group: dist.ProcessGroup | None) -> None:
        self.ranks = tuple(ranks)
        self.process_group = process_group if len(self.ranks) > 1 else None
        self._peers = None if self.process_group is None else Dissemination(self.process_group)
        self.stop_request = 0
        """Set to a signal number, from anywhere, to ask all ranks to stop."""
        self.agreed_stop = 0
        """The largest request seen by the last frame: equal on all ranks at the same point of the program."""
        self.riders: dict[Seat, Rider] = {}
        self.frames = 0
        """Frames finished so far."""
        self._cargo: Cargo | None = None
        self._messages = Messages(8 * _FRAME_SIZE) if self._peers is not None and len(self.ranks) == 2 else None

    def __reduce__(self) -> tuple:
        return type(None), ()  # a connection cannot travel, but what refers to it may

    def all_max(self, call: str, values: Sequence[int] = (), shown: str | None = None) -> list[int]:
        """Check that all ranks are in ``call``, and return each value's maximum. With no values, a barrier.

        ``shown`` stands for the call and its line in reports; unlike ``call``, it may differ between ranks.
        """
        cargo, self._cargo = self._cargo, None
        key = _hash(call) + (0 if cargo is None else cargo.outgoing.nbytes)
        frame = [key, -key, self.stop_request, *[0] * (_HEADER_SIZE - 3), *map(int, values)]
        for seat, rider in self.riders.items():
            own = rider.read()
            frame[seat : seat + len(own)] = own
        frame = self._unchecked_max(shown or call, frame, cargo)
        if frame[0] != -frame[1]:
            raise self._mismatch(call, shown)
        self.agreed_stop = frame[2]
        for seat, rider in self.riders.items():
            rider.agreed = frame[seat : seat + _SEAT_SIZE]
        self.frames += 1
        return frame[_HEADER_SIZE:]

    def has_room(self, nbytes: int) -> bool:
        """Whether the next frame can take a cargo of that size."""
        return self._messages is not None and self._cargo is None and nbytes <= CARGO_BYTES

    def load(self, cargo: Cargo) -> Callable[[], None]:
        """Swap ``cargo`` with the next frame. Returns a function that sends that frame, unless it has left."""

        def deliver() -> None:
            if self._cargo is cargo:
                self.all_max("a small transfer")

        self._cargo = cargo
        return deliver

    def any_of(self, call: str, flags: Sequence[bool]) -> list[bool]:
        """OR any number of flags. Unchecked: it must directly follow ``all_max``."""
        bits = np.packbits(np.array(flags, dtype=bool))
        if self._peers is not None and bits.size:
            with self._blocking(call):
                bits = self._peers.merge(bits, np.bitwise_or)
        return np.unpackbits(bits, count=len(flags)).astype(bool).tolist()

    def gather(self, call: str, value: T) -> list[T]:
        """Return every rank's picklable ``value``, in rank order."""
        return self._gather(call, value, partial(self.all_max, call))

    def gather_to_first(self, call: str, value: T) -> list[T]:
        """As ``gather``, for large values: the other ranks get an empty list."""
        self.all_max(call)
        if self._peers is None:
            return [value]
        own = np.frombuffer(bytearray(pickle.dumps(value)), dtype=np.uint8)
        with self._blocking(call):
            arrays = self._peers.gather_to_first(own)
        return [pickle.loads(array.data) for array in arrays]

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

    def _unchecked_max(self, shown: str, values: Sequence[int], cargo: Cargo | None = None) -> list[int]:
        if self._peers is None:
            return list(values)
        frame = np.zeros(_FRAME_SIZE, dtype=np.int64)
        frame[: len(values)] = values
        with waiting(shown, self.ranks, take_turn(self.process_group)):
            if self._messages is None:
                return self._peers.merge(frame, np.maximum)[: len(values)].tolist()
            outgoing, incoming = self._messages.pair(cargo)
            outgoing.frame[:] = frame
            if cargo is not None:
                outgoing.load.copy_(cargo.outgoing)
            self._peers.swap(outgoing.room, incoming.room)
            if cargo is not None:
                cargo.incoming.copy_(incoming.load)
            return np.maximum(frame, incoming.frame)[: len(values)].tolist()

    def _gather(self, call: str, value: T, all_max: _AllMax) -> list[T]:
        if self._peers is None:
            all_max([])
            return [value]
        data = pickle.dumps(value)
        own = np.zeros(all_max([len(data)])[0], dtype=np.uint8)  # unpickling ignores what follows the end
        own[: len(data)] = np.frombuffer(data, dtype=np.uint8)
        with self._blocking(call):
            rows = self._peers.gather(own)
        return [pickle.loads(row.data) for row in rows]

    def _mismatch(self, call: str, shown: str | None) -> RankMismatchError:
        line = user_line()
        own = shown or (f"{call} at {line}" if line else call)
        places = self._gather(call, own, partial(self._unchecked_max, call))
        table = "\n".join(f"  rank {rank}: {place}" for rank, place in zip(self.ranks, places, strict=True))
        return RankMismatchError(
            f"Ranks are in different calls:\n{table}\n"
            "Every rank must call it, in the same order and with the same shapes, dtypes and ops."
        )


@lru_cache(maxsize=1024)
def _hash(call: str) -> int:
    return int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest(), "big")

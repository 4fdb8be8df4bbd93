"""Between two CPU ranks, a message costs more than its bytes, so a control frame may take a small tensor along."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CARGO_BYTES = 2**18  # beyond this, copying costs more than a message of its own


class Cargo(NamedTuple):
    """Flat host tensors of one size and dtype."""

    outgoing: Tensor
    incoming: Tensor


class Message:
    """A frame and the load behind it, as views of the bytes in ``room``."""

    def __init__(self, room: np.ndarray, frame_bytes: int, load_bytes: int, dtype: torch.dtype) -> None:
        self.frame = room[:frame_bytes].view(np.int64)
        with torch.inference_mode(False):  # gloo's own thread may not write to an inference tensor
            self.room = torch.from_numpy(room)
            self.load = self.room[frame_bytes : frame_bytes + load_bytes].view(dtype)


class Messages:
    """Reusable memory. There is always room to receive the largest load, so a frame with one meets a frame without."""

    def __init__(self, frame_bytes: int) -> None:
        room = np.empty(frame_bytes + CARGO_BYTES, np.uint8)
        self._pair = lru_cache(maxsize=4)(partial(_pair, room, frame_bytes))

    def pair(self, cargo: Cargo | None) -> tuple[Message, Message]:
        """The outgoing message and the incoming one."""
        return self._pair(0, torch.uint8) if cargo is None else self._pair(cargo.outgoing.nbytes, cargo.outgoing.dtype)


def _pair(room: np.ndarray, frame_bytes: int, load_bytes: int, dtype: torch.dtype) -> tuple[Message, Message]:
    exact = np.empty(frame_bytes + load_bytes, np.uint8)
    return Message(exact, frame_bytes, load_bytes, dtype), Message(room, frame_bytes, load_bytes, dtype)

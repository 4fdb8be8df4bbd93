"""The handle of a collective in flight, and the CUDA stream that it is ordered on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import torch

from lightning_coll.comm.backend import Transfer
from lightning_coll.process.eager import never_compiled

T = TypeVar("T")


class Handle(Generic[T]):
    """What ``async_op=True`` returns. Leave the input alone until ``wait``, and always call it."""

    _result: T

    def __init__(self, transfer: Transfer, finish: Callable[[], T], stream: torch.cuda.Stream | None) -> None:
        self._pending: tuple[Transfer, Callable[[], T]] | None = (transfer, finish)
        self._stream = stream
        self._inference = torch.is_inference_mode_enabled()

    @never_compiled
    def wait(self) -> T:
        """Return the result, which on CUDA is then ready for the current stream. Safe to repeat."""
        if self._pending is not None:
            transfer, finish = self._pending
            # The buffers belong to the stream, and to the autograd mode, in which the call was made.
            with on_stream(self._stream), torch.inference_mode(self._inference):
                transfer.wait()
                self._result = finish()
            self._pending = None
        if self._stream is not None and (current := torch.cuda.current_stream(self._stream.device)) != self._stream:
            current.wait_stream(self._stream)
            for part in self._result if isinstance(self._result, tuple) else (self._result,):
                if isinstance(part, torch.Tensor) and part.is_cuda:
                    part.record_stream(current)
        return self._result


def on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)

"""Times training batches and their parts, on the clock of the device that runs them."""

import resource
import sys
import time
from typing import Any, NamedTuple

import torch

BATCH, DATA, WAIT = "batch", "data", "wait"


class Span(NamedTuple):
    step: int
    kind: str
    name: str
    start_s: float
    """Since the timer was made."""
    seconds: float


class StepTimer:
    """Collects spans.

    On CUDA a span lies between two events on the current stream, so it is the time that the GPU spent there or stood
    idle for it, and the host does not wait until ``collect``.
    """

    def __init__(self, device: torch.device) -> None:
        self.step = 0
        """The step that new spans belong to."""
        self._device = device
        self._marks: list[tuple[int, str, str, Any, Any]] = []
        self._origin = self.now()

    def now(self) -> Any:
        """A moment, to be handed to ``add``."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add(self, kind: str, name: str, start: Any) -> None:
        """Record a span from ``start`` until now."""
        self._marks.append((self.step, kind, name, start, self.now()))

    def collect(self) -> list[Span]:
        """Hand over the spans that have ended since the last call."""
        marks, self._marks = self._marks, []
        return [
            Span(step, kind, name, _between(self._origin, start), _between(start, end))
            for step, kind, name, start, end in marks
        ]


def _between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    start.synchronize()  # they may be on different streams
    end.synchronize()
    return start.elapsed_time(end) / 1000


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that tensors have taken on a GPU, or that the process has held in the host's memory."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

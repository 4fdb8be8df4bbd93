"""Inside a rank: holds training between two optimizer steps, and measures what the parent asks for."""

import cProfile
import io
import pstats
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Steps:
    """Take ``lead_in`` steps, then ``count`` measured ones, under one of `PROBES` if one is named."""

    count: int
    lead_in: int = 0
    probe: str | None = None


@dataclass(frozen=True)
class Save:
    """Write one checkpoint."""


@dataclass
class Reading:
    """One rank's answer. Times are on the host's monotonic clock, which all ranks share."""

    start: float = 0.0
    end: float = 0.0
    baseline_bytes: int = 0
    peak_bytes: int = 0
    losses: list[float] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    """What the probe saw."""


class Pacer:
    """Create it before the model. Call `start` once the ranks are connected and `step_done` after each step.

    Its first, unasked answer covers the set-up and the first step.
    """

    def __init__(self, pipe: Connection, device: str) -> None:
        self._pipe = pipe
        self._cuda = device == "cuda"
        self._baseline_bytes = 0 if self._cuda else _status_bytes("VmRSS")
        self._losses: list[Tensor] = []

    def start(self, save: Callable[[], object], drain: Callable[[], object]) -> None:
        """``drain`` must finish any transfer that a step leaves in flight."""
        self._script = self._serve(save, drain)
        next(self._script)

    def step_done(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())
        next(self._script)

    def _serve(self, save: Callable[[], object], drain: Callable[[], object]) -> Iterator[None]:
        """Each ``yield`` lets training take one optimizer step."""
        request: Steps | Save = Steps(1)
        while True:
            reading = Reading()
            if isinstance(request, Save):
                reading.start = self._now()
                save()
            else:
                yield from [None] * request.lead_in
                reading.start = self._now()
                with PROBES[request.probe](reading.findings) if request.probe else nullcontext():
                    yield from [None] * request.count
            reading.end = self._now()
            drain()
            self._answer(reading)
            request = self._pipe.recv()

    def _now(self) -> float:
        if self._cuda:  # this stream only: a gather that overlaps the next step must stay in flight
            torch.cuda.current_stream().synchronize()
        return time.monotonic()

    def _answer(self, reading: Reading) -> None:
        reading.losses = [loss.item() for loss in self._losses]
        self._losses.clear()
        reading.baseline_bytes = self._baseline_bytes
        if self._cuda:
            torch.cuda.synchronize()
            reading.peak_bytes = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        else:
            reading.peak_bytes = _status_bytes("VmHWM")
            Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        self._pipe.send(reading)


def _status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


@contextmanager
def _host_waits(findings: list[str]) -> Iterator[None]:
    """One finding, the calling line, for each time the host waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    findings += [f"{Path(warning.filename).name}:{warning.lineno}" for warning in waits]


@contextmanager
def _python_profile(findings: list[str]) -> Iterator[None]:
    with cProfile.Profile() as profile:
        yield
    text = io.StringIO()
    stats = pstats.Stats(profile, stream=text)
    stats.sort_stats("tottime").print_stats(30)
    stats.sort_stats("cumulative").print_stats("lightning_coll", 30)
    findings.append(text.getvalue())


@contextmanager
def _torch_profile(findings: list[str]) -> Iterator[None]:
    with torch.profiler.profile() as profile:
        yield
    findings.append(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=30))


PROBES = {"host_waits": _host_waits, "python": _python_profile, "torch": _torch_profile}

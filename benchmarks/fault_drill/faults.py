"""The seeded plan of faults, and the code in a rank that sets one off."""

import ctypes
import os
import random
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_coll.engines.checkpoints.storage import CompleteWrites

MOST_RANKS = 5
KINDS = ("kill", "exception", "SIGTERM")
MODES = {"replicated": "all_reduce", "sharded": "reduce_scatter"}
IN_A_STEP = ("loader", "forward", "backward", "clipping", "update", "batch end")
NOW_AND_THEN = ("start-up", "validation", "epoch end", "save", "write", "rename")
MOMENTS = (*IN_A_STEP, *NOW_AND_THEN, "any call")
"""The last is one of all the function calls in a step, ours and Lightning's too. For an exception, it is torch's."""


class Planted(RuntimeError):
    pass


class Launch(NamedTuple):
    world: int
    mode: str
    workers: int = 0


class Fault(NamedTuple):
    launch: Launch
    kind: str
    moment: str
    rank: int
    steps: int = 0
    """It waits until the launch has finished this many."""
    fraction: float = 0.0
    """How far into the step or the file."""


def draw_launch(draw: random.Random) -> Launch:
    return Launch(draw.randint(1, MOST_RANKS), draw.choice(list(MODES)), int(draw.random() < 0.15))


def plan(count: int, seed: int, kinds: tuple[str, ...] = KINDS, moments: tuple[str, ...] = MOMENTS) -> list[Fault]:
    """Each pair of a kind and a moment comes equally often, but "any call" three times as often."""
    draw, faults = random.Random(seed), []
    pairs = [(kind, moment) for kind in kinds for moment in moments for _ in range(3 if moment == "any call" else 1)]
    while len(faults) < count:
        for kind, moment in draw.sample(pairs, len(pairs)):
            launch = draw_launch(draw)
            launch = launch._replace(workers=0) if moment == "loader" else launch
            rank = 0 if kind == "exception" and moment in ("write", "rename") else draw.randrange(launch.world)
            faults.append(Fault(launch, kind, moment, rank, draw.randint(0, 3), draw.random()))
    return faults[:count]


class Progress(ctypes.Structure):
    """The ranks write this in shared memory, and the drill reads it."""

    _fields_ = (
        ("pids", ctypes.c_int64 * MOST_RANKS),
        ("finished", ctypes.c_int64 * MOST_RANKS),
        ("updating", ctypes.c_bool * MOST_RANKS),
        ("resumed_at", ctypes.c_int64),
        ("first_digest", ctypes.c_char * 128),
        ("last_digest", ctypes.c_char * 128),
        ("struck", ctypes.c_bool),
        ("in_update", ctypes.c_bool),
        ("in_training", ctypes.c_bool),
        ("place", ctypes.c_char * 200),
    )


class Trigger:
    """Told of each moment that a rank passes. ``file_bytes`` is the size of a checkpoint."""

    def __init__(self, fault: Fault | None, rank: int, progress: Progress, file_bytes: int) -> None:
        in_file = fault is not None and fault.moment in ("write", "rename")
        self._fault = fault if fault and rank == (0 if in_file else fault.rank) else None
        self._progress, self._rank = progress, rank
        self._steps = self._calls = self._written = 0
        self._due_call = self._due_byte = sys.maxsize
        self._passes_left = int(fault.fraction * (6 // fault.launch.world)) if fault else 0
        self.is_training = False
        if self._fault and in_file:
            self._due_byte = int(self._fault.fraction * file_bytes)
            CompleteWrites.write = _then(CompleteWrites.write, self._after_write)
            os.replace = _then(os.replace, lambda *_: self.passes("rename"))

    def passes(self, moment: str) -> None:
        fault = None if self._progress.struck else self._fault  # a rescue undoes the step, and with it `_strike`
        if fault is None or moment != fault.moment or (moment in IN_A_STEP and self._steps < fault.steps):
            return
        if moment in ("loader", "forward", "backward", "batch end") and self._passes_left:
            self._passes_left -= 1  # so that it comes in any of the step's micro-batches
        else:
            self._strike(moment)

    def begin_update(self) -> None:
        self._progress.updating[self._rank] = True
        if self._fault and self._fault.moment == "update" and self._steps >= self._fault.steps:
            sys.setprofile(self._await_first_weight)

    def end_step(self, step: int) -> None:
        self._progress.updating[self._rank], self._progress.finished[self._rank] = False, step
        self._steps += 1
        if (fault := self._fault) is None or fault.moment != "any call":
            return
        if self._steps == max(fault.steps, 1):  # one step to count the calls in
            sys.setprofile(self._count_call)
        elif self._steps > max(fault.steps, 1) and self._due_call == sys.maxsize:
            self._due_call, self._calls = int(fault.fraction * self._calls), 0

    def end_training(self) -> None:
        sys.setprofile(None)  # first, since it is itself a call that the profiler sees
        self._fault, self.is_training = None, False

    def _await_first_weight(self, _: FrameType, event: str, function: Any) -> None:
        if event == "c_return" and function.__name__ == "addcdiv_":  # AdamW has changed one tensor, and no other
            self.passes("update")

    def _count_call(self, frame: FrameType, event: str, function: Any) -> None:
        assert self._fault is not None
        if event == "c_call" and (self._fault.kind != "exception" or _is_torch_operation(function)):
            self._calls += 1
            if self._calls > self._due_call:
                file = "/".join(frame.f_code.co_filename.split("/")[-2:])
                self._strike(f"{function.__name__} in {file}:{frame.f_lineno}")

    def _after_write(self, _: object, data: Any) -> None:
        self._written += memoryview(data).nbytes
        if self._written >= self._due_byte:
            self.passes("write")

    def _strike(self, place: str) -> None:
        fault, progress, self._fault = self._fault, self._progress, None
        assert fault is not None
        if threading.current_thread() is threading.main_thread():
            sys.setprofile(None)
        progress.place, progress.in_update = place.encode()[:199], progress.updating[fault.rank]
        progress.struck, progress.in_training = True, self.is_training
        if fault.kind == "exception":
            raise Planted(f"planted at {place}")
        os.kill(progress.pids[fault.rank], signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)


def _then(function: Callable[..., None], after: Callable[..., None]) -> Callable[..., None]:
    def both(*args: Any) -> None:
        function(*args)
        after(*args)

    return both


def _is_torch_operation(function: Any) -> bool:
    """Such as could run out of memory."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    is_torch = isinstance(owner, torch.Tensor) or getattr(torch, name, None) is function
    return is_torch and hasattr(torch.ops.aten, name)

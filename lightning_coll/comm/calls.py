"""The record of what this process is waiting for. The watchdog reads it from its own thread."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple


class Call(NamedTuple):
    """One wait for other ranks."""

    operation: str
    ranks: Sequence[int]
    """Global ranks that must take part."""
    number: int
    """Count of waits this process has entered; it moves whenever the process makes progress."""
    started: float
    thread: int


_current: Call | None = None
_entered = 0
_waited_s = 0.0


class waiting:
    """Context manager around anything that blocks until ``ranks`` take part. The innermost one is reported."""

    __slots__ = ("_call", "_outer")

    def __init__(self, operation: str, ranks: Sequence[int]) -> None:
        global _entered
        _entered += 1
        self._call = Call(operation, ranks, _entered, time.monotonic(), threading.get_ident())

    def __enter__(self) -> None:
        global _current
        self._outer, _current = _current, self._call

    def __exit__(self, *exception: object) -> None:
        global _current, _waited_s
        _current = self._outer
        if _current is None:
            _waited_s += time.monotonic() - self._call.started


def current() -> Call | None:
    """The wait in progress, if any."""
    return _current


def entered() -> int:
    """How many waits this process has entered."""
    return _entered


def waited_s() -> float:
    """Host seconds spent in finished waits."""
    return _waited_s

"""The record of what this process is waiting for. The watchdog reads it from its own thread."""

import threading
import time
from collections.abc import Callable, Sequence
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
observers: list[Callable[[Call], Callable[[], None]]] = []
"""Each is called when an outermost wait begins, and returns what to call when it ends."""


class waiting:
    """Context manager around anything that blocks until ``ranks`` take part. The innermost one is reported."""

    __slots__ = ("_call", "_endings", "_outer")

    def __init__(self, operation: str, ranks: Sequence[int]) -> None:
        global _entered
        _entered += 1
        self._call = Call(operation, ranks, _entered, time.monotonic(), threading.get_ident())

    def __enter__(self) -> None:
        global _current
        self._outer, _current = _current, self._call
        self._endings = [observe(self._call) for observe in observers] if self._outer is None else []

    def __exit__(self, *exception: object) -> None:
        global _current
        _current = self._outer
        for end in self._endings:
            end()


def current() -> Call | None:
    """The wait in progress, if any."""
    return _current


def entered() -> int:
    """How many waits this process has entered."""
    return _entered

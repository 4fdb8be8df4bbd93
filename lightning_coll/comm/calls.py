"""The record of what this process is waiting for. The watchdog reads it from its own thread.

A group's collectives are matched by their order, so each launch takes a numbered *turn*. A rank that waits for turn
``n`` cannot go on until every member has taken ``n`` turns: that is how a deadlock is told from a slow transfer.
"""

import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist

from lightning_coll.process.call_site import user_line

Turn = tuple[str, int]
"""The name of a process group, and a count of the collectives launched on it."""

_LOST_PEER = re.compile(
    r"(gloo|nccl).*(Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|remote process exit)",
    re.IGNORECASE | re.DOTALL,
)


class Call(NamedTuple):
    """One wait for other ranks."""

    operation: str
    ranks: Sequence[int]
    """Global ranks that must take part."""
    number: int
    """Count of waits this process has entered; it moves whenever the process makes progress."""
    started: float
    thread: int
    turn: Turn | None = None


_current: dict[int, Call] = {}
_turns: dict[str, int] = {}
_entered = 0
_broken: Call | None = None
observers: list[Callable[[Call], Callable[[], None]]] = []
"""Each is called when an outermost wait begins, and returns what to call when it ends."""


def take_turn(process_group: dist.ProcessGroup | None) -> Turn | None:
    """Call this on every member just before launching a collective, and pass the result to ``waiting``."""
    if process_group is None:
        return None
    name = process_group.group_name
    count = _turns[name] = _turns.get(name, 0) + 1
    return name, count


class waiting:
    """Context manager around anything that blocks until ``ranks`` take part. The innermost one is reported."""

    __slots__ = ("_call", "_endings", "_outer")

    def __init__(self, operation: str, ranks: Sequence[int], turn: Turn | None = None) -> None:
        global _entered
        _entered += 1
        self._call = Call(operation, ranks, _entered, time.monotonic(), threading.get_ident(), turn)

    def __enter__(self) -> None:
        call = self._call
        self._outer = _current.get(call.thread)
        self._endings = [observe(call) for observe in observers] if self._outer is None else []
        _current[call.thread] = call

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        global _broken
        if self._outer is not None:
            _current[self._call.thread] = self._outer
            return
        del _current[self._call.thread]
        for end in self._endings:
            end()
        if exception is not None and is_lost_peer(exception):
            _broken = self._call
            line = user_line()
            advice = (
                f"Another rank exited while this one waited in {self._call.operation}{f' at {line}' if line else ''}. "
                "If that rank failed, its own error is the cause. If it simply reached the end of the script, this "
                "call ran on some ranks only: every rank must call it."
            )
            exception.args = (f"{exception}\n{advice}",)


def is_lost_peer(exception: BaseException) -> bool:
    """Whether ``exception`` is the backend's way of saying that another rank's process is gone."""
    return isinstance(exception, RuntimeError) and _LOST_PEER.search(str(exception)) is not None


def in_flight() -> dict[int, Call]:
    """The innermost wait of each thread that is in one."""
    return _current.copy()


def last_broken() -> Call | None:
    """The latest wait that ended because a peer was gone."""
    return _broken


def entered() -> int:
    """How many waits this process has entered."""
    return _entered


def turns() -> dict[str, int]:
    """How many turns this process has taken in each group."""
    return _turns.copy()


def forget_turns() -> None:
    """Start counting anew, on all ranks at once: a new world reuses the names of the old one's groups."""
    _turns.clear()

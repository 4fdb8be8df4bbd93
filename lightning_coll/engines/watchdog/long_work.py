"""Announced long work, and the backend timeouts that would cut it short."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Real
from typing import Any

import torch.distributed as dist

from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog.peers import current_peers
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.errors import ConfigError

_NO_LIMIT = timedelta(days=20)  # below 2**31 milliseconds


@dataclass(eq=False)
class _Allowance:
    seconds: float


_allowances: list[_Allowance] = []


def announced(seconds: float) -> AbstractContextManager[None]:
    """Safe in any process, inside a run or not."""
    length: Any = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
    if isinstance(length, bool) or not isinstance(length, Real) or math.isnan(length) or length < 0:
        raise ConfigError(f"long_work({seconds!r}): expected the longest time the work may take, in seconds.")
    return allowance(float(length))


@contextmanager
def allowance(seconds: float) -> Iterator[None]:
    """It belongs to the process, so it may span several runs."""
    granted = _Allowance(seconds)
    _allowances.append(granted)
    try:
        if (peers := current_peers()) and peers.beat_now:
            peers.beat_now()
        _post_between_runs()
        yield
    finally:
        _allowances.remove(granted)
        _post_between_runs()


def _post_between_runs() -> None:
    """Let the other ranks know of a change in the allowances while no watchdog runs here."""
    peers = current_peers()
    if peers is None or peers.beat_now or peers.last_beat is None:
        return
    # Never zero: outside a run only a negative clock counts, and the end of long work is progress.
    beat = peers.stamp(replace(peers.last_beat, idle_s=-max(spend(), TIMING.beat_s)))
    if not (0 in peers.neighbours and peers.processes[0].has_ended()):  # torch is loud about a closed store
        BackgroundCall(lambda: peers.store.exchange(beat)).wait(TIMING.confirm_s)


def spend(elapsed_s: float = 0.0) -> float:
    """Count time against the open allowances, and return the most that is left of any."""
    left_s = 0.0
    for granted in _allowances.copy():
        granted.seconds -= elapsed_s
        left_s = max(left_s, granted.seconds)
    return left_s


def set_backend_timeouts(timeout: timedelta | None) -> None:
    """For later collectives on our groups. ``None`` leaves the limit to the watchdog.

    The ranks that wait cannot know beforehand that another will announce long work, and a timeout is fixed when its
    collective is launched.
    """
    for group in groups.every_group():
        if group.is_member:
            for process_group in (group.process_group, group.control.process_group):
                if isinstance(process_group, dist.ProcessGroup):
                    with suppress(RuntimeError):  # a backend that cannot change it keeps its own
                        process_group.set_timeout(timeout or _NO_LIMIT)
